"""The content-addressed value store: one zarr v3 array for each distinct tensor."""
