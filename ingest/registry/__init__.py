"""Immutable numbered versions of models. Opening a registry loads neither NumPy nor the IR."""
