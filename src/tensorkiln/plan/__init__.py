"""What an engine holds, and its file. The runtime reads these; the compiler writes them."""
