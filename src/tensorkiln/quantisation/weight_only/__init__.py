"""Weight-only quantisation of a float model."""
