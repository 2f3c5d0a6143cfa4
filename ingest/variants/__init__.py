"""Makes a graph's variant: with another signature, or at a lower precision and with a known error."""
