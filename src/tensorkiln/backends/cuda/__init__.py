"""The CUDA back end: generated Triton, compiled ahead of time to cubins."""
