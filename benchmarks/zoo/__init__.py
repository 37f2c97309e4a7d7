"""A zoo of architectures at their usual sizes, drawn by rule, to find faults and slow kernels before users do."""
