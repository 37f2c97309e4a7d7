"""Compilers in processes of their own."""

import importlib.util
import pickle
import subprocess
import sys
from pathlib import Path

from tensorkiln.tuning.pool import Pool

_COMPILE = """
import pickle, sys
from tensorkiln.backends.cuda.triton_compiler import compile_triton
pickle.dump(compile_triton(*pickle.load(sys.stdin.buffer)), sys.stdout.buffer)
"""


def compiled(source, capability):
    """Triton can't compile in a process that has loaded its interpreter."""
    command = [sys.executable, "-c", _COMPILE]
    return pickle.loads(subprocess.check_output(command, input=pickle.dumps((source, capability))))


def ptx_of(source, capability):
    return compiled(source, capability).ptx


def machine_code_of(source, capability, folder):
    (path := folder / "kernel.cubin").write_bytes(compiled(source, capability).cubin)
    tools = Path(importlib.util.find_spec("triton").origin).parent / "backends/nvidia/bin"
    return subprocess.check_output([tools / "nvdisasm", "-c", path], text=True)


class LastingPool(Pool):
    """Compilers that outlive a build, as starting them takes longer than most tests' kernels do."""

    def close(self):
        if self._busy:
            super().close()

    def stand_in(self, size, *, fragile=False):
        return Pool(size, fragile=True) if fragile else self
