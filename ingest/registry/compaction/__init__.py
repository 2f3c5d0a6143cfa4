"""Stores the tensors of old versions as deltas against those of newer ones."""
