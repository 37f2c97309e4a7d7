"""Using Triton's own ptxas as it comes, staying within what it accepts, and saying why when it refuses."""

import contextlib
import os

import numpy as np
import pytest

from tensorkiln.backends.base import Source
from tensorkiln.backends.cuda.triton_compiler import compile_triton
from tensorkiln.backends.cuda.triton_settings import without_triton_settings
from tensorkiln.tuning.pool import Job, Pool
from tests.support import targets
from tests.support.onnx_models import Net

UNKNOWN_INSTRUCTION = """
@jit
def kernel(out: "*i32"):
    tl.store(out, tl.inline_asm_elementwise("conjure.b32 $0;", "=r", [], tl.int32, False, 1))
"""


def test_the_plain_tactic_compiles_for_a_block_with_megabytes_of_weights(monkeypatch):
    targets.pick_tactics(monkeypatch, lambda tactics: tactics[0])
    net, depth = Net(), 1 << 16
    model = net.model(net.MatMul(net.input(1, depth, dtype=np.float16), net.weights(depth, 16, dtype=np.float16)))
    (kernel,) = targets.build_on("sm_90", model, precision="fp16").inspect()["kernels"]
    assert kernel["tactic"].startswith("products/")


def test_a_refusal_gives_the_assemblers_own_words():
    with contextlib.closing(Pool(1)) as pool:
        ((_, failure),) = pool.run([Job(compile_triton, (Source(UNKNOWN_INSTRUCTION), 90), 60)])
    assert "ptxas: Not a name of any known instruction: 'conjure'" in failure.reason


@pytest.mark.skipif(os.name == "nt", reason="The other assembler is a shell script.")
def test_tritons_environment_variables_leave_the_engine_as_it_is(monkeypatch, tmp_path):
    net = Net()
    model = net.model(net.MatMul(net.input(64, 64), net.weights(64, 64)))

    def built(name):
        targets.build_on("sm_90", model, precision="fp16", cache_dir=tmp_path / name).save(tmp_path / "engine")
        return (tmp_path / "engine").read_bytes()

    usual = built("usual")
    (other := tmp_path / "ptxas").write_text("#!/bin/sh\necho 'Cuda compilation tools, release 13.0'\n")
    other.chmod(0o755)
    monkeypatch.setenv("TRITON_PTXAS_PATH", str(other))
    monkeypatch.setenv("TRITON_OVERRIDE_ARCH", "sm80")
    for name in ("TRITON_INTERPRET", "TRITON_DEBUG", "DISABLE_MMA_V3", "DISABLE_PTXAS_OPT"):
        monkeypatch.setenv(name, "1")
    assert built("with settings") == usual


def test_a_triton_with_no_assembler_keeps_the_path_to_one(monkeypatch, tmp_path):
    (tmp_path / "triton").mkdir()
    (tmp_path / "triton" / "__init__.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    kept = {"TRITON_PTXAS_PATH": "/opt/cuda/bin/ptxas", "CUDA_VISIBLE_DEVICES": "1"}
    assert without_triton_settings(kept | {"TRITON_DEBUG": "1"}) == kept
