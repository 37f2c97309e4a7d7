"""Compilers in processes of their own."""

import atexit
import importlib.util
import subprocess
from pathlib import Path

from tensorkiln.backends.cuda.toolchain.compiler import compile_triton
from tensorkiln.tuning.compiling import DEADLINE_S
from tensorkiln.tuning.workers.pool import Failure, Job, Pool

_POOL = Pool(1)
atexit.register(_POOL.close)


def compiled(source, capability):
    """Triton can't compile in a process that has loaded its interpreter."""
    result = _POOL.run(Job(compile_triton, (source, capability), DEADLINE_S))
    assert not isinstance(result, Failure), result.reason
    return result


def ptx_of(source, capability):
    return compiled(source, capability).ptx


def machine_code_of(source, capability, folder):
    (path := folder / "kernel.cubin").write_bytes(compiled(source, capability).cubin)
    tools = Path(importlib.util.find_spec("triton").origin).parent / "backends/nvidia/bin"
    return subprocess.check_output([tools / "nvdisasm", "-c", path], text=True)


class _LastingPool(Pool):
    def close(self):
        pass


class LastingWorkers:
    """Compilers and a timer that outlive a build, as starting them takes longer than most tests' kernels do."""

    def __init__(self, compilers):
        self._pools = {False: _LastingPool(compilers), True: _LastingPool(1, fragile=True)}

    def stand_in(self, _size, *, fragile=False):
        return self._pools[fragile]

    def close(self):
        for pool in self._pools.values():
            Pool.close(pool)
