"""Answers questions about all models of a registry, from one listing and what is cached of its objects."""
