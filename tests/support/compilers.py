"""Compilers in processes of their own."""

import pickle
import subprocess
import sys

from tensorkiln.tuning.pool import Pool

_PRINT_PTX = """
import pickle, sys
from tensorkiln.backends.cuda.triton_compiler import compile_triton
print(compile_triton(*pickle.load(sys.stdin.buffer)).ptx)
"""


def ptx_of(source, capability):
    """Triton can't compile in a process that has loaded its interpreter."""
    return subprocess.check_output(
        [sys.executable, "-c", _PRINT_PTX], input=pickle.dumps((source, capability))
    ).decode()


class LastingPool(Pool):
    """Compilers that outlive a build, as starting them takes longer than most tests' kernels do."""

    def close(self):
        if self._busy:
            super().close()

    def stand_in(self, size, *, fragile=False):
        return Pool(size, fragile=True) if fragile else self
