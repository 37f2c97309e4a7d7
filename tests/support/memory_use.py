"""How much memory this process holds, on Linux."""

import ctypes
import gc
import mmap
from pathlib import Path

from tensorkiln.runtime.cuda import driver, handles


def held_bytes(device):
    """Resident on the host, once what is free has been given back; and for "cuda", in use on the first GPU too."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    resident = int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE
    free, total = ctypes.c_size_t(), ctypes.c_size_t()
    if device == "cuda":
        with handles.primary_context(driver.driver(), 0):
            assert driver.open_library().cuMemGetInfo_v2(ctypes.byref(free), ctypes.byref(total)) == 0
    return resident + total.value - free.value


def growth_bytes(act, turns, device):
    """Over that many calls of `act(turn)`, after a fifth as many in which caches fill."""
    for turn in range(turns // 5):
        act(turns + turn)
    before = held_bytes(device)
    for turn in range(turns):
        act(turn)
    return held_bytes(device) - before
