"""Moving work above a kernel's wait for the launch before it."""

import contextlib
import re

import numpy as np
import pytest

from tensorkiln.backends.cuda.toolchain.compiler import compile_triton
from tensorkiln.backends.cuda.toolchain.pdl_hoist import hoisted
from tensorkiln.tuning.workers.pool import Job, Pool
from tests.support import targets
from tests.support.onnx_models import Net

pytestmark = pytest.mark.usefixtures("lasting_compilers")

START = ["ld.param.b64 %rd1, [kernel_param_0];", "ld.param.b64 %rd2, [kernel_param_1];"]
WAIT = "griddepcontrol.wait;"
WEIGHTS, INPUT = "ld.global.b32 %r1, [%rd1];", "ld.global.b32 %r2, [%rd2];"
COPY = "cp.async.cg.shared.global [%r9], [%rd1], 16;"


@pytest.mark.parametrize(
    ("lines", "moved"),
    [
        ([INPUT, "add.s64 %rd3, %rd1, 4;", "ld.global.b32 %r1, [%rd3];"], [1, 2]),
        ([INPUT, "mad.wide.s32 %rd3, %r2, 4, %rd1;", "ld.global.b32 %r1, [%rd3];"], []),
        (["selp.b64 %rd3, %rd1, %rd2, %p1;", "ld.global.b32 %r1, [%rd3];"], [0]),
        (["st.global.b32 [%rd2], %r1;", WEIGHTS], []),
        (["@%p1 bra $next;", WEIGHTS], []),
        (["$loop:", WEIGHTS], []),
        ([INPUT, "cp.async.commit_group;", "bar.sync 0;", COPY], [3]),
        (["ld.shared.b32 %r3, [%r9];", "bar.sync 0;", COPY], []),
        (["cp.async.wait_group 0;", COPY], []),
    ],
)
def test_only_what_needs_no_input_moves_above_the_wait(lines, moved):
    got = hoisted("".join(f"{line}\n" for line in (*START, WAIT, *lines)), weights={0}, inputs={1}).splitlines()
    stayed = [line for place, line in enumerate(lines) if place not in moved]
    assert got == [*START, *(lines[place] for place in moved), WAIT, *stayed]


def test_a_gemm_copies_its_first_weights_before_it_waits_and_its_input_after(monkeypatch):
    chosen = []

    def pick(tactics):
        chosen.append(next(own for own in tactics if own.id == "products/64x32x64-w4-s3"))
        return chosen[-1]

    targets.pick_tactics(monkeypatch, pick)
    net = Net()
    model = net.model(net.MatMul(net.input(64, 512, dtype=np.float16), net.weights(512, 32, dtype=np.float16)))
    targets.build_on("sm_90", model, precision="fp16")
    with contextlib.closing(Pool(1)) as pool:  # This process may have made Triton an interpreter.
        compiled = pool.run(Job(compile_triton, (chosen[0].implement().invocations[0].source, 90), 60))
    before, after = compiled.ptx[: compiled.ptx.index("cp.async.wait_group")].split(WAIT)
    # Two stages, in which each of 128 threads copies 8 numbers at a time.
    assert [len(re.findall(r"cp\.async\.cg", part)) for part in (before, after)] == [2 * 32 // 16, 2 * 64 // 16]
