"""A back end that writes a model as a NumPy module, with the public API alone."""
