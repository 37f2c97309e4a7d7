"""What the compiler works on: sizes, the tensor graph, and the kernels that it is fused into."""
