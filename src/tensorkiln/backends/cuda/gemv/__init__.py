"""GEMV: a GEMM of few rows, which is bound by how fast its weights stream from memory."""
