"""Every family of GPU tactics compiles with the locked Triton, and with each that `make test` has put in build/."""

import contextlib
import re

import numpy as np
import pytest

import tensorkiln as tk
from tensorkiln.backends.base import FAMILIES
from tensorkiln.backends.code import Source
from tensorkiln.backends.cuda.arch import ARCHITECTURES
from tensorkiln.backends.cuda.backend import CudaBackend
from tensorkiln.backends.cuda.gemm.warp_specialised import WarpSpecialisedGemm
from tensorkiln.backends.cuda.printers.role_printer import RolePrinter
from tensorkiln.backends.cuda.printers.triton_printer import TritonPrinter
from tensorkiln.backends.cuda.tile.conv_geometry import window_of
from tensorkiln.backends.cuda.tile.tma_conv import best_loaders
from tensorkiln.backends.cuda.toolchain import installation
from tensorkiln.backends.cuda.toolchain.compiler import GLUON_OPTION, compile_triton
from tensorkiln.backends.selection import select_backend
from tensorkiln.tuning.compiling import DEADLINE_S
from tensorkiln.tuning.workers.pool import Failure, Job, Pool
from tests.support import real_sizes
from tests.support.paths import ROOT

OLDEST = "{}.{}".format(*installation.OLDEST_TRITON)
RELEASES = sorted({OLDEST, *(path.name.removeprefix("triton-") for path in ROOT.glob("build/triton-*"))})
CPU_FAMILIES = {"winograd", "dots"}
TENSOR_CORES = re.compile(r"\b(mma\.sync|wgmma\.mma_async|tcgen05\.mma)")

ROWS_FROM_ANYWHERE = """
@jit
def kernel(out: "*fp16", eights: "i32"):
    layout: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0])
    buffer = smem.allocate_rows(tl.float16, 168, 64)
    tile = smem.rows(buffer, eights, [64, 64], gl.NVMMASharedLayout(128, 16, 2)).load(layout)
    down, across = gl.arange(0, 64, gl.SliceLayout(1, layout)), gl.arange(0, 64, gl.SliceLayout(0, layout))
    tl.store(out + down[:, None] * 64 + across[None, :], tile)
"""
THREE_ACCUMULATORS = """
@jit
def kernel(data: "*fp16", out: "*fp32", steps: "i32"):
    left = data + tl.arange(0, 128)[:, None] * 16 + tl.arange(0, 16)[None, :]
    right = data + tl.arange(0, 16)[:, None] * 256 + tl.arange(0, 256)[None, :]
    first = tl.zeros((128, 256), tl.float32)
    second = first
    third = first
    for step in range(steps):
        weights = tl.load(right + step * 4096)
        first = tl.dot(tl.load(left + step * 2048), weights, first)
        second = tl.dot(tl.load(left + step * 4096), weights, second)
        third = tl.dot(tl.load(left + step * 8192), weights, third)
    tl.store(out + tl.arange(0, 128)[:, None] * 256 + tl.arange(0, 256)[None, :], first * second * third)
"""


def gemm(net):
    return net.Relu(net.MatMul(net.input(8192, 512, dtype=np.float16), net.weights(512, 1024, dtype=np.float16)))


def int8_gemm(net):
    x = net.DequantizeLinear(net.QuantizeLinear(net.input(8192, 512), 0.1, np.int8(0)), 0.1, np.int8(0))
    return net.MatMul(x, net.DequantizeLinear(net.sample((512, 1024), np.int8), 0.1))


def attention(net):
    queries, keys, values = (net.input(256, 1024, 64, dtype=np.float16) for _ in range(3))
    return net.MatMul(net.Softmax(net.MatMul(queries, net.Transpose(keys, perm=[0, 2, 1]))), values)


@pytest.fixture(scope="module", params=["locked", *RELEASES])
def worker(request):
    """A compiler with that Triton, which is first on this process's path too."""
    with pytest.MonkeyPatch.context() as patch, contextlib.closing(Pool(1)) as pool:
        if request.param != "locked":
            if not (folder := ROOT / "build" / f"triton-{request.param}").exists():
                pytest.skip(f"`make test` installs Triton {request.param}")
            patch.syspath_prepend(folder)
            assert installation.triton_version().startswith(request.param)
        yield pool


def outcome(worker, source, capability):
    return worker.run(Job(compile_triton, (source, capability), DEADLINE_S))


def best_of_each_family(make, capability):
    """For each kind of kernel in the model, and each family that has tactics for it, the one estimated fastest."""
    backend, best = CudaBackend(ARCHITECTURES[capability]), {}
    for kernel in real_sizes.kernels_of(make, backend):
        choices = backend.tactics(kernel)
        for tactic in sorted(choices.others or [choices.reference], key=lambda tactic: tactic.estimate_us()):
            best.setdefault((type(kernel), tactic.family), tactic)
    return list(best.values())


def checked_ptx(worker, tactic, capability):
    """Of all its launches, each of which must take what the runtime will give it."""
    texts = []
    for launch in tactic.implement().invocations:
        compiled = outcome(worker, launch.source, capability)
        assert not isinstance(compiled, Failure), f"{tactic.id}: {compiled.reason}"
        assert len(re.findall(r"^\s*\.param .*kernel_param", compiled.ptx, re.MULTILINE)) == len(launch.arguments)
        assert re.search(rf"\.reqntid {compiled.threads}\b", compiled.ptx)
        assert compiled.shared_bytes <= ARCHITECTURES[capability].shared_bytes, tactic.id
        texts.append(compiled.ptx)
    return "".join(texts)


def instructions(worker, make, capability):
    """Those for tensor cores, in the model's best tactics."""
    texts = (checked_ptx(worker, tactic, capability) for tactic in best_of_each_family(make, capability))
    return set(TENSOR_CORES.findall("".join(texts)))


def test_every_family_compiles(worker):
    families = set()
    for make, capability in ((real_sizes.residual_network_on_a_wide_profile, 90), (attention, 90), (gemm, 100)):
        for tactic in best_of_each_family(make, capability):
            assert bool(TENSOR_CORES.search(checked_ptx(worker, tactic, capability))) == (tactic.family != "loops")
            families.add(tactic.family)
    assert families == FAMILIES.keys() - CPU_FAMILIES


@pytest.mark.parametrize(("rows", "wanted"), [(1, "gemv-fma"), (1, "gemv-mma"), (16, "gemv-mma"), (32, "mixed")])
def test_tactics_for_packed_weights_compile(rows, wanted, worker):
    def make(net):
        weights = net.DequantizeLinear(
            np.ones((256, 256), np.uint8), np.ones((8, 256), np.float32), axis=0, block_size=32
        )
        return net.MatMul(net.LayerNormalization(net.input(rows, 256), net.weights(256)), weights)

    backend = CudaBackend(ARCHITECTURES[90])
    tactics = backend.tactics(real_sizes.kernels_of(make, backend, opset=21)[-1]).others
    ptx = checked_ptx(worker, next(own for own in tactics if wanted in own.id), 90)
    assert bool(TENSOR_CORES.search(ptx)) == (wanted != "gemv-fma")


@pytest.mark.parametrize(
    ("options", "wanted"),
    [
        ({"multicast": (2, 1)}, [r"\.multicast::cluster", r"arrive\.shared::cluster", r"\.reqnctapercluster 2"]),
        ({"split_k": 3, "in_cluster": True, "ctas_per_sm": 2}, [r"st\.async", r"\.maxnreg 128", "percluster 3"]),
    ],
)
def test_made_up_instructions_become_real_ones(options, wanted, worker):
    backend = CudaBackend(ARCHITECTURES[90])
    (kernel,) = real_sizes.kernels_of(gemm, backend)
    (loader,) = best_loaders(kernel, window_of(kernel), 64, 64)
    ptx = checked_ptx(worker, WarpSpecialisedGemm(kernel, backend.arch, loader, 96, 1, 1, **options), 90)
    for pattern in (*wanted, r"m64n96k16", r"prefetch\.tensormap"):
        assert re.search(pattern, ptx), pattern
    assert "bar.sync" not in ptx
    assert "tensormap.replace" not in ptx


def test_a_descriptor_that_the_host_cannot_know_is_made_after_the_wait(worker, monkeypatch):
    monkeypatch.setattr(RolePrinter, "tma_descriptor", TritonPrinter.tma_descriptor)
    backend = CudaBackend(ARCHITECTURES[90])
    (kernel,) = real_sizes.kernels_of(gemm, backend)
    (loader,) = best_loaders(kernel, window_of(kernel), 64, 64)
    tactic = WarpSpecialisedGemm(kernel, backend.arch, loader, 96, 1, 1)
    assert re.search(r"box_dim.*0x1, 96;", checked_ptx(worker, tactic, 90))
    for role in tactic.implement().invocations[0].source.text.split("def load_")[1:]:
        assert role.index("griddepcontrol.wait") < role.index("make_tensor_descriptor")


@pytest.mark.parametrize(("block_m", "warpgroups", "consumers"), [(64, 1, 2), (192, 3, 1)])
def test_consumers_share_one_copy_of_their_code(block_m, warpgroups, consumers, worker):
    backend = CudaBackend(ARCHITECTURES[90])
    (kernel,) = real_sizes.kernels_of(gemm, backend)
    (loader,) = best_loaders(kernel, window_of(kernel), block_m, 64)
    ptx = checked_ptx(worker, WarpSpecialisedGemm(kernel, backend.arch, loader, 128, warpgroups, consumers), 90)
    assert f".reqntid {128 * (warpgroups * consumers + 1)}" in ptx
    assert len(re.findall(r"setmaxnreg\.inc", ptx)) == 1
    assert not re.search(r"(?m)bar(rier)?\.sync\s+0\b|^\s*mov\.u32\s+%r\d+, %tid", ptx), "each has its own"


@pytest.mark.parametrize("multicast", [(1, 1), (2, 1)])
def test_a_mainloop_of_one_lap_makes_no_arrival_that_triton_could_delete(multicast, worker):
    def shallow(net):
        return net.MatMul(net.input(8192, 128, dtype=np.float16), net.weights(128, 64, dtype=np.float16))

    backend = CudaBackend(ARCHITECTURES[90])
    (kernel,) = real_sizes.kernels_of(shallow, backend)
    (loader,) = best_loaders(kernel, window_of(kernel), 64, 64)
    ptx = checked_ptx(worker, WarpSpecialisedGemm(kernel, backend.arch, loader, 64, 1, 1, multicast=multicast), 90)
    assert ptx.count("mbarrier.arrive.shared") == 2 * multicast[0], "one for each step, in each CTA"


def gated_layer(net):
    x, scales = net.RMSNormalization(net.input(16, 1024), net.weights(1024)), np.ones((32, 2304), np.float32)
    codes = (np.full((1024, 2304), own, np.uint8) for own in (1, 2))
    gate, up = (net.DequantizeLinear(own, scales, axis=0, block_size=32) for own in codes)
    return net.Mul(net.Relu(net.MatMul(x, gate)), net.MatMul(x, up))


def experts(net):
    return net.Where(net.input(12, 1, 1, dtype=bool), net.MatMul(net.input(12, 1, 256), net.weights(12, 256, 64)), 0.0)


def few_queries(net):
    queries, keys, values = (net.input(8, rows, 64, dtype=np.float16) for rows in (4, 1024, 1024))
    return net.MatMul(net.Softmax(net.MatMul(queries, net.Transpose(keys, perm=[0, 2, 1]))), values)


@pytest.mark.parametrize(("make", "wanted"), [(gated_layer, "ahead"), (experts, "experts"), (few_queries, "split8")])
def test_tactics_for_decoding_compile(make, wanted, worker):
    backend = CudaBackend(ARCHITECTURES[90])
    tactics = backend.tactics(real_sizes.kernels_of(make, backend, opset=23)[-1]).others
    ptx = checked_ptx(worker, min((own for own in tactics if wanted in own.id), key=lambda own: own.estimate_us()), 90)
    assert ("reqnctapercluster 8" in ptx) == (make is few_queries)


def test_pascal_builds_and_turing_keeps_its_tensor_cores(worker):
    assert instructions(worker, gemm, 61) == set()
    assert instructions(worker, gemm, 75) == instructions(worker, int8_gemm, 75) == {"mma.sync"}


def test_int8_on_blackwell_is_costed_by_the_instruction_that_it_gets(worker):
    expected = "tcgen05.mma" if installation.has_tcgen05_int8(100) else "mma.sync"
    assert instructions(worker, int8_gemm, 100) == {expected}


def test_thor_builds_where_ptxas_knows_it(worker):
    if installation.triton_release() == (3, 6):
        with pytest.raises(tk.BuildError, match=r"sm_110 is unknown to the ptxas of CUDA 12\.9.* Triton 3\.7"):
            select_backend("sm_110")
    else:
        assert select_backend("sm_110").target.driver_version == 13000
        assert instructions(worker, gemm, 110) == {"tcgen05.mma"}


@pytest.mark.parametrize("capability", [86, 90, 120])
def test_an_engine_asks_for_the_driver_that_its_cubins_need(capability, worker):
    source = Source('@jit\ndef kernel(out: "*i32"):\n    tl.store(out, 1)\n')
    compiled, backend = outcome(worker, source, capability), CudaBackend(ARCHITECTURES[capability])
    # Triton writes the newest version of PTX that its ptxas knows: 8 for CUDA 12, and 9 for CUDA 13.
    cuda = int(re.search(r"\.version (\d+)", compiled.ptx)[1]) + 4
    assert backend.target.driver_version // 1000 == cuda
    assert cuda == 12 or capability >= 100
    assert f"triton {installation.triton_version()} and ptxas {cuda}." in backend.compiler_id


def test_a_view_of_shared_memory_starts_at_any_eight_rows(worker):
    compiled = outcome(worker, Source(ROWS_FROM_ANYWHERE, ((GLUON_OPTION, 1),)), 90)
    assert compiled.shared_bytes == 168 * 64 * 2
    (eights,) = re.findall(r"(%r\d+), \[kernel_param_1\]", compiled.ptx)
    (shift,) = re.findall(rf"shl\.b32\s+%r\d+, {eights}, (\d+);", compiled.ptx)
    assert 1 << int(shift) == 8 * 64 * 2


def test_a_kernel_that_overfills_tensor_memory_is_refused(worker):
    failure = outcome(worker, Source(THREE_ACCUMULATORS, (("num_warps", 8),)), 100)
    assert re.search(r"it needs \d+ columns of tensor memory, of 512", failure.reason)
