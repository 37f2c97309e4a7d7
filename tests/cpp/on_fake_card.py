"""`python -m tests.cpp.on_fake_card RUNNER_MODULE` runs the folder's job with the fake driver as libcuda.so.1.

The folder has `card.pickle`, with the driver's arguments and the source of each cubin. It gets `calls.json`.
"""

import ctypes
import json
import pickle
import subprocess
import sys
from pathlib import Path

from tensorkiln.runtime.cuda.driver import SIGNATURES
from tests.support.fake_driver import FakeDriver


def main():
    options, sources = pickle.loads(Path("card.pickle").read_bytes())
    fake = FakeDriver(**options)
    fake.sources = sources
    # Every parameter is an integer or a pointer, and none has more than six.
    lines = [f"int (*to_{name})(P); int {name}(P) {{ return to_{name}(a, b, c, d, e, f); }}" for name in SIGNATURES]
    Path("driver.c").write_text("\n".join(["#define P long a, long b, long c, long d, long e, long f", *lines]))
    subprocess.run(["cc", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-o", "driver.so", "driver.c"], check=True)
    library = ctypes.CDLL("./driver.so")
    for name in SIGNATURES:
        ctypes.c_void_p.in_dll(library, f"to_{name}").value = ctypes.cast(getattr(fake, name), ctypes.c_void_p).value
    status = ctypes.CDLL(sys.argv[1]).main(3, (ctypes.c_char_p * 3)(b"runner", b"job", b"results"))
    if fake.faults:
        raise fake.faults[0]
    assert (status, fake.depth, fake.allocations, fake.objects) == (0, 0, {}, {}), "something was left behind"
    Path("calls.json").write_text(json.dumps(fake.calls))


if __name__ == "__main__":
    main()
