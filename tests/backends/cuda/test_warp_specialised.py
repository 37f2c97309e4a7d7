"""Warp-specialised tactics, on problems that are small, and so on a GPU of three SMs."""

import dataclasses

import ml_dtypes
import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

import tensorkiln as tk
from tensorkiln.backends.cuda.attention.flash_sm90 import WarpSpecialisedAttention
from tensorkiln.backends.cuda.gemm.specialised_tiles import block_k_of
from tensorkiln.backends.cuda.gemm.warp_specialised import WarpSpecialisedGemm
from tensorkiln.backends.cuda.tile.conv_geometry import window_of
from tensorkiln.backends.cuda.tile.tma_conv import loaders_for
from tensorkiln.ir import sizes
from tensorkiln.ir.kernels import AttentionKernel, Contraction
from tests.support import targets
from tests.support.onnx_models import Net, assert_matches, reference, relative_error

pytestmark = pytest.mark.usefixtures("lasting_compilers")

GPUS = pytest.mark.parametrize("target", ["interpreter", targets.CARD], indirect=True)


def force(monkeypatch, rows, columns, groups, teams, *, halo=False, kept=False, parts=1, sms=3, **options):
    def pick(tactics):
        kernel, gpu = tactics[0].kernel, dataclasses.replace(tactics[0].arch, sms=sms)
        if not isinstance(kernel, Contraction):
            return tactics[0]
        feeds = [
            own for own in loaders_for(kernel, window_of(kernel), rows, block_k_of(kernel)) if own.has_halo == halo
        ]
        feed = min(feeds, key=lambda own: (sizes.typical(own.tile_count), own.stage_rows))
        return WarpSpecialisedGemm(kernel, gpu, feed, columns, groups, teams, kept, split_k=parts, **options)

    targets.pick_tactics(monkeypatch, pick)


def check(target, net, result):
    model = net.model(result)
    engine = targets.build_on(target, model, precision="fp16", shapes=net.profile)
    for inputs in net.feeds():
        assert_matches(targets.run_guarded(engine, inputs), reference(model)(inputs), 5e-3)


@GPUS
@pytest.mark.parametrize("width", [12, (11, 12, 13)], ids=["passed", "made"])
@pytest.mark.parametrize(
    ("tile", "options"), [((64, 48, 1, 2), {}), ((128, 64, 2, 1), {"multicast": (2, 1), "sms": 4})]
)
def test_tf32_is_rounded_as_it_loads(tile, options, width, target, monkeypatch):
    """Left to truncate, tensor cores would make these sums 0.07% too small."""
    force(monkeypatch, *tile, **options)
    net = Net()
    x = net.Transpose(net.input(2, 12, width, 40), perm=[0, 3, 1, 2])
    y = net.Conv(x, 1 + net.rng.random((44, 40, 3, 3), np.float32), strides=[2, 2], pads=[1] * 4)
    model = net.model(net.Transpose(y, perm=[0, 2, 3, 1]))
    engine = targets.build_on(target, model, tf32=True, shapes=net.profile)
    assert [(own["precision"], own["tactic"][:4]) for own in engine.inspect()["kernels"]] == [("tf32", "spec")]
    inputs = {name: 1 + net.rng.random(own.shape, np.float32) for name, own in net.feeds()[-1].items()}
    for is_finite in (True, False):
        (got,), (wanted,) = targets.run_guarded(engine, inputs).values(), reference(model)(inputs).values()
        np.testing.assert_allclose(got, wanted, 2e-4)
        assert not is_finite or abs((got / wanted).mean() - 1) < 3e-5
        inputs["x0"][0, 0, 0, 0], inputs["x0"][1, 5, 5, 7] = np.nan, np.inf


def strided_convolutions(monkeypatch):
    """Their views start at pixels of 48 bytes, in an input and in the arena."""
    force(monkeypatch, 64, 32, 1, 1)
    net = Net()
    x = net.Transpose(net.input(2, 17, 17, 24, dtype=np.float16), perm=[0, 3, 1, 2])
    for _ in range(2):
        x = net.Conv(x, net.weights(24, 24, 3, 3, dtype=np.float16), strides=[2, 2], pads=[1] * 4)
    return net, net.model(net.Transpose(x, perm=[0, 2, 3, 1]))


@GPUS
def test_descriptors_that_start_inside_a_buffer_follow_it_and_are_stored(target, monkeypatch, tmp_path):
    net, model = strided_convolutions(monkeypatch)
    targets.build_on(target, model).save(tmp_path / "engine")
    (program,) = (engine := tk.load(tmp_path / "engine"))._bundle.plan.programs
    inside = (own.value for step in program.steps for own in step.arguments if own.offset % 64)
    assert {program.regions[own].space for own in inside} == {"input", "arena"}
    for inputs in (net.feeds()[0] for _ in range(3)):
        assert_matches(targets.run_guarded(engine, inputs), reference(model)(inputs), 5e-3)


@GPUS
@pytest.mark.parametrize(
    ("groups", "teams", "columns", "options"), [(1, 2, 77, {}), (2, 1, 76, {"kept": True}), (2, 1, 76, {"parts": 5})]
)
def test_matmuls(groups, teams, columns, options, target, monkeypatch):
    force(monkeypatch, 128, 64, groups, teams, **options)
    net, rows = Net(), ("rows", 1, 130, 650 // options.get("parts", 1))
    product = net.MatMul(net.input(rows, 312), net.weights(312, columns) / 3)
    check(target, net, net.Add(net.Relu(net.Add(product, net.weights(columns))), net.input(rows, columns)))


@GPUS
@pytest.mark.parametrize("rows", [150, ("rows", 1, 130, 200)], ids=["fixed", "dynamic"])
@pytest.mark.parametrize(
    ("tile", "columns", "options"),
    [
        ((64, 96, 1, 1), 168, {"ctas_per_sm": 2}),
        ((128, 80, 2, 1), 77, {}),
        ((128, 96, 2, 1), 168, {"parts": 2, "in_cluster": True}),
        ((128, 32, 1, 1), 40, {"parts": 4, "in_cluster": True}),
        ((64, 32, 1, 2), 120, {"multicast": (1, 2), "sms": 4}),
        ((64, 32, 1, 2), 120, {"multicast": (2, 2), "sms": 4}),
    ],
    ids=["uneven", "uneven-odd", "cluster-of-2", "cluster-of-4", "multicast-1x2", "multicast-2x2"],
)
def test_uneven_tiles_and_clusters(rows, tile, columns, options, target, monkeypatch):
    force(monkeypatch, *tile, **options)
    net = Net()
    product = net.MatMul(net.input(rows, 504), net.weights(504, columns) / 3)
    check(target, net, net.Add(net.Relu(net.Add(product, net.weights(columns))), net.input(rows, columns)))


@GPUS
@pytest.mark.parametrize(
    ("shape", "taps", "attributes", "tile"),
    [
        (((1, 2, 3), 32, 13, (8, 9, 17)), (3, 3), {"pads": [1] * 4}, {"rows": 128, "halo": True, "kept": True}),
        ((3, 48, 17, 22), (3, 3), {"pads": [1] * 4, "strides": [2, 2]}, {"rows": 64, "halo": True}),
        ((1, 16, 21, 30), (3, 2), {"pads": [2, 0, 1, 3], "dilations": [2, 3]}, {"rows": 192, "halo": True}),
        ((2, 3, 30, 34), (7, 7), {"pads": [3] * 4, "strides": [2, 2]}, {"rows": 128, "halo": True, "kept": True}),
        ((5, 32, 7, 7), (3, 3), {"pads": [1] * 4}, {"rows": 192}),
        ((2, 16, 3, 9, 10), (2, 3, 2), {"pads": [1] * 6}, {"rows": 64, "halo": True}),
        ((2, 48, 9, 10), (3, 1), {"pads": [1, 0] * 2, "group": 2}, {"rows": 64, "halo": True}),
        ((1, 128, 8, 8), (3, 3), {"pads": [1] * 4}, {"rows": 64, "halo": True, "parts": 2}),
        ((1, 128, 8, 9), (3, 3), {"pads": [1] * 4}, {"rows": 64, "halo": True, "parts": 2, "in_cluster": True}),
        ((1, 64, 16, 9), (3, 3), {"pads": [1] * 4}, {"rows": 64, "halo": True, "multicast": (2, 1), "sms": 2}),
    ],
    ids=["dynamic", "strided", "dilated", "stem", "no-halo", "3-d", "grouped", "split", "cluster", "multicast"],
)
def test_convolutions(shape, taps, attributes, tile, target, monkeypatch):
    force(monkeypatch, columns=32, groups=1, teams=2, **tile)
    net = Net()
    check(target, net, net.Relu(net.conv(net.input(*shape), shape[1], 40, *taps, **attributes)))


@GPUS
@pytest.mark.parametrize("is_transposed", [False, True])
def test_phases_of_an_enlarged_result(is_transposed, target, monkeypatch):
    force(monkeypatch, 64, 32, 1, 2, halo=not is_transposed)
    net = Net()
    x, same = net.input(1, 16, 7, 9), {"pads": [1] * 4}
    if is_transposed:
        check(target, net, net.deconv(x, 16, 24, 3, 3, strides=[2, 2], output_padding=[1, 1], **same))
    else:
        check(target, net, net.conv(net.Resize(x, None, [1.0, 1, 2, 2]), 16, 24, 3, 3, **same))


@pytest.mark.parametrize(
    ("target", "dtype"),
    [
        ("interpreter", np.int8),
        *(pytest.param("cuda", dtype, marks=targets.CARD.marks) for dtype in (np.int8, ml_dtypes.float8_e4m3fn)),
    ],
    indirect=["target"],
)
def test_quantised_gemms(dtype, target, monkeypatch):
    force(monkeypatch, 64, 64, 1, 3)
    net, zero = Net(), np.zeros((), dtype)

    def through(x, scale):
        return net.DequantizeLinear(net.QuantizeLinear(x, scale, zero), scale, zero)

    x = through(net.input(400, 256, sample=lambda shape: net.rng.integers(-8, 9, shape) / 4), 2**-2)
    weights = net.DequantizeLinear(net.rng.integers(-8, 9, (256, 128)).astype(dtype), 2**-4)
    model = net.model(through(net.MatMul(x, weights), 2**-2))
    engine, (inputs,) = targets.build_on(target, model), net.feeds()
    (wanted,), (got,) = ReferenceEvaluator(model).run(None, inputs), targets.run_guarded(engine, inputs).values()
    assert targets.gemm_precisions(engine) == ["int8" if dtype is np.int8 else "fp8"]
    assert relative_error(got, wanted) < 1e-2


@GPUS
@pytest.mark.parametrize(
    ("tokens", "depth", "is_masked"), [(170, 24, False), (130, 72, False), (("tokens", 1, 64, 140), 128, True)]
)
def test_attention(tokens, depth, is_masked, target, monkeypatch):
    def pick(tactics):
        kernel, gpu = tactics[0].kernel, dataclasses.replace(tactics[0].arch, sms=3)
        if not isinstance(kernel, AttentionKernel):
            return tactics[0]
        picked.append(kernel)
        return WarpSpecialisedAttention(kernel, gpu, consumers=2, block_n=64)

    targets.pick_tactics(monkeypatch, pick)
    net, picked = Net(), []
    queries, keys, values = (
        net.Transpose(net.input(2, tokens, 2, depth, dtype=np.float16), perm=order)
        for order in ([0, 2, 1, 3], [0, 2, 3, 1], [0, 2, 1, 3])
    )
    scores = net.Mul(net.MatMul(queries, keys), np.float16(1 / 8))
    scores = net.Add(scores, net.input(2, 1, 1, tokens, dtype=np.float16)) if is_masked else scores
    check(target, net, net.Transpose(net.MatMul(net.Softmax(scores), values), perm=[0, 2, 1, 3]))
    assert picked


@GPUS
@pytest.mark.parametrize("overlaps", [False, True])
@pytest.mark.parametrize("speculates", [True, False], ids=["lazy", "eager"])
def test_attention_whose_scores_outgrow_those_of_earlier_keys(speculates, overlaps, target, monkeypatch):
    monkeypatch.setattr(WarpSpecialisedAttention, "_speculates", speculates)

    def pick(tactics):
        kernel, gpu = tactics[0].kernel, dataclasses.replace(tactics[0].arch, sms=3)
        if not isinstance(kernel, AttentionKernel):
            return tactics[0]
        return WarpSpecialisedAttention(kernel, gpu, consumers=2, block_n=64, overlaps=overlaps)

    targets.pick_tactics(monkeypatch, pick)
    net, places = Net(), np.arange(270)
    shapes = {"q": (6, 70, 16), "k": (6, 16, 270), "v": (6, 270, 16)}
    q, k, v = (net.input(*shape, name=name) for name, shape in shapes.items())
    model = net.model(net.MatMul(net.Softmax(net.Add(net.MatMul(q, k), net.input(6, 1, 270, name="bias"))), v))
    inputs = {name: net.rng.integers(-4, 5, shape).astype(np.float32) / 4 for name, shape in shapes.items()}
    inputs["q"][5, 20] *= 64  # Only one warp has to start again.
    masked = (np.where(places < 130, fill, -50) for fill in (-np.inf, -3e38))
    inputs["bias"] = np.float32([places // 64 * 4, places // 64 * 12, places // 64 * -12, *masked, 0 * places])[:, None]
    (got,) = targets.run_guarded(targets.build_on(target, model, precision="fp16"), inputs).values()
    np.testing.assert_allclose(got, *reference(model)(inputs).values(), atol=2e-3)


@pytest.mark.parametrize(("function", "is_offered"), [("Tanh", True), ("Sin", False)])
def test_an_epilogue_that_would_take_minutes_to_compile_is_left_to_other_tactics(function, is_offered):
    class Watcher(tk.Selector):
        def select(self, kernel, tactics):
            raise LookupError("specialised" in {tactic.source for tactic in tactics})

    net = Net()
    product = net.MatMul(net.input(32768, 512, dtype="float16"), net.weights(512, 512, dtype="float16"))
    with pytest.raises(tk.BuildError, match=str(is_offered)):
        tk.build(net.model(getattr(net, function)(product)), device="sm_90", selector=Watcher())


@pytest.mark.parametrize("patch", [14, 16])
def test_a_patch_embedding_is_a_gemm_that_tma_loads(patch):
    net = Net()
    model = net.model(net.conv(net.input(8, 3, 224, 224), 3, 768, patch, patch, strides=[patch] * 2))
    copy, gemm = tk.build(model, device="sm_90", precision="fp16").inspect()["kernels"][:2]
    assert copy["result"].startswith(f"float16[8, {-(-3 * patch**2 // 8) * 8}, ")
    assert gemm["tactic"].startswith("specialised/")
