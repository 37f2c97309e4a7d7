"""Using Triton's own ptxas as it comes, staying within what it accepts, and saying why when it refuses."""

import contextlib
import os
import sys

import numpy as np
import pytest

import tensorkiln as tk
from tensorkiln.backends.code import Source
from tensorkiln.backends.cuda.arch import ARCHITECTURES
from tensorkiln.backends.cuda.backend import CudaBackend
from tensorkiln.backends.cuda.toolchain.compiler import compile_triton
from tensorkiln.backends.cuda.toolchain.installation import ptxas_release, without_triton_settings
from tensorkiln.backends.selection import select_backend
from tensorkiln.passes.graph import decompose
from tensorkiln.tuning.workers.pool import Job, Pool
from tests.support import targets
from tests.support.onnx_models import Net

UNKNOWN_INSTRUCTION = """
@jit
def kernel(out: "*i32"):
    tl.store(out, tl.inline_asm_elementwise("conjure.b32 $0;", "=r", [], tl.int32, False, 1))
"""


def assembler(path, release, shell="/bin/sh"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!{shell}\necho 'Cuda compilation tools, release {release}'\n")
    path.chmod(0o755)
    return str(path)


def test_the_reference_tactic_compiles_for_a_block_with_megabytes_of_weights(monkeypatch):
    targets.pick_tactics(monkeypatch, lambda tactics: tactics[0])
    net, depth = Net(), 1 << 16
    monkeypatch.setattr(decompose, "_LONGEST_DEPTH", depth)
    model = net.model(net.MatMul(net.input(1, depth, dtype=np.float16), net.weights(depth, 16, dtype=np.float16)))
    (kernel,) = targets.build_on("sm_90", model, precision="fp16").inspect()["kernels"]
    assert kernel["tactic"].startswith("products/")


def test_a_refusal_gives_the_assemblers_own_words():
    with contextlib.closing(Pool(1)) as pool:
        failure = pool.run(Job(compile_triton, (Source(UNKNOWN_INSTRUCTION), 90), 60))
    assert "ptxas: Not a name of any known instruction: 'conjure'" in failure.reason


@pytest.mark.skipif(os.name == "nt", reason="The other assembler is a shell script.")
def test_tritons_environment_variables_leave_the_engine_as_it_is(monkeypatch, tmp_path):
    net = Net()
    model = net.model(net.MatMul(net.input(64, 64), net.weights(64, 64)))

    def built(name):
        targets.build_on("sm_90", model, precision="fp16", cache_dir=tmp_path / name).save(tmp_path / "engine")
        return (tmp_path / "engine").read_bytes()

    usual = built("usual")
    monkeypatch.setenv("TRITON_PTXAS_PATH", assembler(tmp_path / "ptxas", "13.0"))
    monkeypatch.setenv("TRITON_OVERRIDE_ARCH", "sm80")
    for name in ("TRITON_INTERPRET", "TRITON_DEBUG", "DISABLE_MMA_V3", "DISABLE_PTXAS_OPT"):
        monkeypatch.setenv(name, "1")
    assert built("with settings") == usual


@pytest.mark.skipif(os.name == "nt", reason="The other assemblers are shell scripts.")
@pytest.mark.parametrize("own", ["missing", "unable to run"])
def test_an_assembler_in_place_of_tritons_is_in_the_keys_and_the_requirements(own, monkeypatch, tmp_path):
    def marks():
        backend = CudaBackend(ARCHITECTURES[90])
        return backend.compiler_id, backend.target.driver_version

    (tmp_path / "triton").mkdir()
    (tmp_path / "triton" / "__init__.py").touch()
    if own == "unable to run":
        assembler(tmp_path / "triton/backends/nvidia/bin/ptxas", "12.8", shell="/absent")
    monkeypatch.syspath_prepend(tmp_path)
    kept = {"TRITON_PTXAS_PATH": "/opt/cuda/bin/ptxas", "TRITON_BACKENDS_IN_TREE": "1", "CUDA_VISIBLE_DEVICES": "1"}
    assert without_triton_settings(kept | {"TRITON_DEBUG": "1"}) == kept
    found = []
    for release in ("12.6", "12.9", "13.0"):
        monkeypatch.setenv("TRITON_PTXAS_PATH", assembler(tmp_path / release, release))
        found.append(marks())
    ids, drivers = zip(*found, strict=True)
    assert (len(set(ids)), drivers) == (3, (12000, 12000, 13000))


def test_a_triton_with_no_ptxas_is_an_error_that_names_the_variable(monkeypatch, tmp_path):
    (tmp_path / "triton").mkdir()
    (tmp_path / "triton" / "__init__.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PATH", "")
    monkeypatch.delenv("TRITON_PTXAS_PATH", raising=False)
    with pytest.raises(tk.BuildError, match=r"has no ptxas that runs here\. Reinstall it, or set TRITON_PTXAS"):
        select_backend("sm_86")


@pytest.mark.skipif(os.name == "nt", reason="The assemblers are shell scripts.")
def test_on_windows_tritons_one_assembler_serves_every_gpu(monkeypatch, tmp_path):
    assembler(tmp_path / "triton/backends/nvidia/bin/ptxas.exe", "12.8")
    (tmp_path / "triton" / "__init__.py").touch()
    other = assembler(tmp_path / "toolkit" / "ptxas", "13.0")
    monkeypatch.setenv("TRITON_PTXAS_BLACKWELL_PATH", other)
    monkeypatch.setenv("TRITON_PTXAS.EXE_PATH", other)
    monkeypatch.setattr(sys, "platform", "win32")
    monkeypatch.syspath_prepend(tmp_path)
    assert (ptxas_release(90), ptxas_release(120)) == ((12, 8), (12, 8))
    assert "TRITON_PTXAS.EXE_PATH" not in without_triton_settings(os.environ)
    (tmp_path / "toolkit" / "triton").mkdir()
    (tmp_path / "toolkit" / "triton" / "__init__.py").touch()
    monkeypatch.syspath_prepend(tmp_path / "toolkit")
    assert (ptxas_release(90), ptxas_release(120)) == ((13, 0), (13, 0))
    assert "TRITON_PTXAS.EXE_PATH" in without_triton_settings(os.environ)
