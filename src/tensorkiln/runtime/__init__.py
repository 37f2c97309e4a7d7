"""Running engines. This needs NumPy and, for a GPU, the driver; it never imports the compiler."""
