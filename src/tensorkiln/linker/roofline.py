"""A kernel's roofline: its MACs and bytes at the opt shapes, and its least time at the device's peak rates."""

from __future__ import annotations

import math

from tensorkiln.backends.base import Backend
from tensorkiln.ir.kernels import AttentionKernel, Contraction, FusedKernel, GemvKernel, Kernel
from tensorkiln.plan.schema import Work


def work_of(kernel: Kernel, backend: Backend) -> Work:
    moved_bytes = kernel.typical_bytes
    multiply_adds, floor_us = 0, moved_bytes / backend.peak_bytes_per_us
    if isinstance(kernel, Contraction | AttentionKernel | FusedKernel):
        multiply_adds = _multiply_adds(kernel)
        floor_us = max(floor_us, multiply_adds / backend.peak_macs_per_us(kernel.arithmetic))
    return Work(multiply_adds, moved_bytes, round(floor_us, 3))


def _multiply_adds(kernel: Contraction | AttentionKernel | FusedKernel) -> int:
    if isinstance(kernel, FusedKernel):
        return sum(map(_multiply_adds, kernel.gemms))
    *outer, depth, width = kernel.typical_extents
    depth *= 2 if isinstance(kernel, GemvKernel) and kernel.side else 1
    return math.prod(outer) * (depth * width if isinstance(kernel, Contraction) else depth + width)
