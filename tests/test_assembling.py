"""Staying within what ptxas accepts, and saying why when it refuses."""

import contextlib

import numpy as np

from tensorkiln.backends.base import Choices, Source
from tensorkiln.backends.cuda.backend import CudaBackend
from tensorkiln.backends.cuda.triton_compiler import compile_triton
from tensorkiln.tuning.pool import Job, Pool
from tests.support import targets
from tests.support.onnx_models import Net

UNKNOWN_INSTRUCTION = """
@jit
def kernel(out: "*i32"):
    tl.store(out, tl.inline_asm_elementwise("conjure.b32 $0;", "=r", [], tl.int32, False, 1))
"""


def test_the_plain_tactic_compiles_for_a_block_with_megabytes_of_weights(monkeypatch):
    offer = CudaBackend.tactics
    monkeypatch.setattr(CudaBackend, "tactics", lambda *call: Choices(offer(*call).plain))
    net, depth = Net(), 1 << 16
    model = net.model(net.MatMul(net.input(1, depth, dtype=np.float16), net.weights(depth, 16, dtype=np.float16)))
    (kernel,) = targets.build_on("sm_90", model, precision="fp16").inspect()["kernels"]
    assert kernel["tactic"].startswith("products/")


def test_a_refusal_gives_the_assemblers_own_words():
    with contextlib.closing(Pool(1)) as pool:
        ((_, failure),) = pool.run([Job(compile_triton, (Source(UNKNOWN_INSTRUCTION), 90), 60)])
    assert "ptxas: Not a name of any known instruction: 'conjure'" in failure.reason
