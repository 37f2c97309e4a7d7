"""Back ends: each offers tactics for a kernel, and turns their source into machine code."""
