"""A padding mask: real tokens keep the model's results, padded ones give zeros, and their work is skipped."""

import ast
import dataclasses
import functools
import itertools

import numpy as np
import onnx
import pytest
from click.testing import CliRunner

import tensorkiln as tk
from tensorkiln.backends.cuda.attention.varlen_sm90 import VarlenAttention
from tensorkiln.backends.cuda.gemm import specialised_tiles
from tensorkiln.backends.selection import select_backend
from tensorkiln.cli import command
from tensorkiln.ir.kernels import AttentionKernel, Contraction
from tensorkiln.plan.schema import Launch
from tensorkiln.runtime.tensors import view_of
from tensorkiln.tuning.measuring import whole
from tests.backends.cuda import test_tile_library as families
from tests.cpp.support import check_identical
from tests.support import targets
from tests.support.onnx_models import Net, assert_matches, reference, relative_error

pytestmark = pytest.mark.usefixtures("lasting_compilers", "no_tactic_is_skipped")
GPUS = pytest.mark.parametrize("target", ["interpreter", targets.CARD], indirect=True)
WIDTH, HEADS, WORDS = 32, 2, 50
GEMMS = families.GEMMS | {
    name: lambda kernel, arch, changes=changes: dataclasses.replace(families.GEMMS["wgmma"](kernel, arch), **changes)
    for name, changes in {
        "multicast": {"multicast": (2, 1)},
        "cluster": {"consumers": 1, "block_n": 96, "split_k": 3, "in_cluster": True},
    }.items()
}
ATTENTIONS = families.ATTENTIONS | {
    name: functools.partial(VarlenAttention, consumers=consumers, block_n=block_n, overlaps=name == "overlap")
    for name, (consumers, block_n) in {"wgmma": (2, 64), "overlap": (2, 64), "four": (4, 32), "one": (1, 128)}.items()
}
LOWEST = np.finfo(np.float32).min


class Encoder(Net):
    """Embeddings with positions, and then whatever a test adds."""

    def __init__(self, batch=3, length=12, width=WIDTH):
        super().__init__()
        self.width = width
        self.words = self.input(batch, length, dtype=np.int64, name="words")
        self.mask = self.input(batch, length, dtype=np.int64, name="mask")
        self.longest = self.profile["mask"][-1][1]
        self.length = self.Shape(self.words, start=1)
        self.is_real = self.Cast(self.mask, to=onnx.TensorProto.BOOL)
        places = self.Slice(self.sample((self.longest, width)), [0], self.length)
        self.x = self.norm(self.Add(self.Gather(self.sample((WORDS, width)), self.words), places))

    def norm(self, x):
        return self.LayerNormalization(x, self.weights(self.width) / 4 + 1, self.weights(self.width) / 4)

    def linear(self, x, width=None, name=None):
        width = width or self.width
        return self.Add(self.MatMul(x, self.weights(width, self.width).T.copy(), name=name), self.weights(width) / 4)

    def adding(self, scores):
        hidden = self.Sub(1.0, self.Cast(self.Unsqueeze(self.mask, [1, 2]), to=onnx.TensorProto.FLOAT))
        return self.Add(scores, self.Mul(hidden, -10000.0))

    def banded(self, first, last):
        def masked(scores):
            places = self.Range(0, self.Squeeze(self.length), 1)
            ahead = self.Sub(places, self.Unsqueeze(places, [1]))
            inside = self.And(self.GreaterOrEqual(ahead, first), self.LessOrEqual(ahead, last))
            return self.Add(scores, self.Where(self.And(inside, self.Unsqueeze(self.is_real, [1, 2])), 0.0, LOWEST))

        return masked

    def biased(self, scores):
        ends = self.Concat(self.length, self.length, axis=0)
        bias = self.Slice(self.sample((HEADS, self.longest, self.longest)), [0, 0], ends, [1, 2])
        return self.adding(self.Add(scores, bias))

    def layer(self, masked=None, weigh=lambda weights: weights):
        def heads(order):
            return self.Transpose(self.Reshape(self.linear(self.x), [0, 0, HEADS, -1]), perm=order)

        scores = self.Mul(self.MatMul(heads([0, 2, 1, 3]), heads([0, 2, 3, 1])), 0.25)
        means = self.MatMul(weigh(self.Softmax((masked or self.adding)(scores))), heads([0, 2, 1, 3]))
        joined = self.Reshape(self.Transpose(means, perm=[0, 2, 1, 3]), [0, 0, -1])
        self.x = self.norm(self.Add(self.x, self.linear(joined)))
        return self.x

    def mean(self):
        weights = self.Cast(self.Unsqueeze(self.mask, [2]), to=onnx.TensorProto.FLOAT)
        total, count = (self.ReduceSum(own, [1], keepdims=0) for own in (self.Mul(self.x, weights), weights))
        return self.Div(total, self.Max(count, 1e-9))

    def token(self, position):
        return self.Tanh(self.linear(self.Gather(self.x, position, axis=1)))


def masks(batch, length):
    generator = np.random.default_rng(0)
    right = np.arange(length) < np.append(generator.integers(1, length + 1, batch - 1), length)[:, None]
    holes = generator.random((batch, length)) < 0.5
    holes[:, length // 2] = True
    empty = right & (np.arange(batch) != batch // 2)[:, None]
    return {"right": right, "left": right[:, ::-1], "holes": holes, "empty": empty, "none": right & False}


def feed(mask):
    return {"words": np.random.default_rng(1).integers(0, WORDS, mask.shape), "mask": mask.astype(np.int64)}


def build(net, model, target="cpu", **options):
    return targets.build_on(target, model, shapes=net.profile, padding_mask="mask", **options)


def check(engine, model, mask, tolerance=1e-5, **others):
    """Outputs of three dimensions have tokens. The others mean nothing for a sequence that has none."""
    got, wanted = targets.run_guarded(engine, feed(mask) | others), reference(model)(feed(mask) | others)
    for name, array in got.items():
        assert np.isfinite(array).all()
        compared = mask if array.ndim == 3 else mask.any(1)
        assert array.ndim < 3 or not array[~mask].any()
        assert not compared.any() or relative_error(array[compared], wanted[name][compared]) <= tolerance


def packed(engine, kind):
    return ["tokens" in kernel["result"] for kernel in engine.inspect()["kernels"] if kernel["kind"] == kind]


@targets.on_each_backend
def test_any_padding_leaves_real_tokens_and_poolers_as_they_were(target):
    net = Encoder(("batch", 1, 3, 5), ("length", 2, 12, 20))
    model = net.model(net.layer(), net.mean(), net.token(0), net.token(-1))
    engine = build(net, model, target)
    assert packed(engine, "matmul") == [True, True, False, False]
    assert packed(engine, "attention") == [True]
    assert len(engine.inspect()["host_waits"]) == (target == "cpu")
    for mask in masks(3, 12).values():
        check(engine, model, mask)
    for batch, length in dict.fromkeys(net.profile["mask"]):
        check(engine, model, masks(batch, length)["left"])


@pytest.mark.parametrize("band", [(-99, 0), (-2, 3)], ids=["causal", "window"])
def test_a_band_counts_the_models_positions_across_holes(band):
    net = Encoder(("batch", 1, 3, 5), ("length", 2, 12, 20))
    net.layer(net.banded(*band))
    engine = build(net, model := net.model(net.layer(net.banded(*band))))
    assert packed(engine, "attention") == [True, True]
    for mask in masks(4, 17).values():
        check(engine, model, mask)


@targets.on_each_backend
def test_a_bias_is_gathered_at_the_models_positions(target):
    net = Encoder(("batch", 1, 3, 500), ("length", 2, 12, 20))
    engine = build(net, model := net.model(net.layer(net.biased)), target)
    assert packed(engine, "attention") == [True]
    assert engine.inspect()["memory"]["arena_bytes"] < (500 * 20) ** 2
    for kind in ("left", "holes"):
        check(engine, model, masks(3, 12)[kind])


def with_a_bias_from_the_tokens(net):
    net.layer(
        lambda scores: net.Add(
            scores, net.adding(net.Transpose(net.Unsqueeze(net.linear(net.x, 1), [1]), perm=[0, 1, 3, 2]))
        )
    )
    return net.token(0)


def with_quantised_weights(net):
    net.layer(weigh=lambda weights: net.DequantizeLinear(net.QuantizeLinear(weights, 2.0**-7), 2.0**-7))
    return net.x


def pooled_by_a_matmul(net):
    weights = net.Cast(net.Unsqueeze(net.mask, [1]), to=onnx.TensorProto.FLOAT)
    return net.Squeeze(net.MatMul(weights, net.layer()), [1])


def pooled_by_a_softmax(net):
    scores = net.Where(net.Unsqueeze(net.is_real, [2]), net.linear(net.layer(), 1), -1e9)
    return net.ReduceSum(net.Mul(net.Softmax(scores, axis=1), net.x), [1], keepdims=0)


@pytest.mark.parametrize(
    "write", [with_a_bias_from_the_tokens, with_quantised_weights, pooled_by_a_matmul, pooled_by_a_softmax]
)
def test_what_gives_padded_tokens_no_weight_takes_them_unpacked(write, caplog):
    net = Encoder()
    net.layer()
    engine = build(net, model := net.model(write(net)))
    assert packed(engine, "attention")[0]
    assert "still take work" not in caplog.text
    for mask in masks(3, 12).values():
        check(engine, model, mask)


def convolved(net):
    rows = net.Transpose(net.x, perm=[0, 2, 1])
    net.x = net.Transpose(net.conv(rows, WIDTH, WIDTH, 3, pads=[1, 1], name="mixes"), perm=[0, 2, 1])


def summed(net):
    net.x = net.CumSum(net.x, 1, name="mixes")


def centred(net):
    net.x = net.Sub(net.x, net.ReduceMean(net.x, [1], name="mixes"))


def recurrent(net):
    weights = (net.weights(1, 4 * WIDTH, WIDTH) for _ in range(2))
    steps = net.LSTM(net.Transpose(net.x, perm=[1, 0, 2]), *weights, hidden_size=WIDTH, name="mixes")
    net.x = net.Transpose(net.Squeeze(steps, [1]), perm=[1, 0, 2])


def summed_after_a_causal_layer(net):
    net.layer(net.banded(-99, 0))
    summed(net)


def shuffled(net):
    net.x = net.Add(net.x, net.Gather(net.x, net.rng.permutation(12), axis=1, name="mixes"))


def unmasked(net):
    net.layer(lambda scores: scores)


def mildly_masked(net):
    net.layer(lambda scores: net.Add(scores, net.Where(net.Unsqueeze(net.is_real, [1, 2]), 0.0, -3.0)))


def hiding_itself(net):
    net.layer(net.banded(-99, -1))


@pytest.mark.parametrize(
    "mix",
    [
        convolved,
        summed,
        centred,
        recurrent,
        shuffled,
        summed_after_a_causal_layer,
        unmasked,
        mildly_masked,
        hiding_itself,
    ],
)
def test_padded_tokens_that_reach_real_ones_are_computed_with_a_warning(mix, caplog):
    net = Encoder()
    net.layer()
    mix(net)
    engine = build(net, model := net.model(net.layer()))
    first, *_, last = packed(engine, "attention")
    assert (first, last) == (False, True)
    assert "Padded tokens still take work in" in caplog.text
    assert (
        mix not in (convolved, summed, centred, recurrent, shuffled)
        or "layer 'mixes' may depend on them" in caplog.text
    )
    for kind in ("right", "left", "holes"):
        check(engine, model, masks(3, 12)[kind])


def test_dimensions_with_no_names_are_the_masks_if_their_ranges_are():
    net = Encoder((1, 3, 5), (2, 12, 20))
    model = net.model(net.layer())
    engine = build(net, model)
    assert packed(engine, "attention") == [True]
    check(engine, model, masks(3, 12)["right"])
    net.profile["mask"][-1] = (5, 30)
    with pytest.raises(tk.BuildError, match="no other input has those sequences and positions"):
        build(net, model)


@pytest.mark.parametrize("length", [12, ("length", 2, 12, 20)], ids=["fixed", "dynamic"])
def test_a_decoders_tokens_are_not_the_masks_though_they_are_as_many(length, caplog):
    net, mask = Encoder(3, length), masks(3, 12)["right"]
    net.x = net.Add(net.x, net.input(3, length, WIDTH, name="kinds"))
    queries, encoded = net.linear(net.input(3, length, WIDTH, name="decoder")), net.layer()
    scores = net.Unsqueeze(net.MatMul(queries, net.Transpose(encoded, perm=[0, 2, 1])), [1])
    model = net.model(net.linear(net.MatMul(net.Squeeze(net.Softmax(net.adding(scores)), [1]), encoded)), encoded)
    inputs = feed(mask) | {name: net.sample((3, 12, WIDTH)) for name in ("kinds", "decoder")}
    got, wanted = (list(run(inputs).values()) for run in (build(net, model).run, reference(model)))
    assert relative_error(got[0], wanted[0]) <= 1e-5
    assert relative_error(got[1], wanted[1] * mask[..., None]) <= 1e-5
    assert "still take work" not in caplog.text


def test_a_width_that_equals_the_length_is_not_taken_for_it():
    net = Encoder(WIDTH, WIDTH)
    model = net.model(net.layer(), net.mean(), net.token(0))
    check(build(net, model), model, masks(WIDTH, WIDTH)["left"])


def test_a_mask_whose_ones_mark_the_padding():
    net = Encoder()
    model = net.model(net.layer(lambda scores: net.Where(net.Unsqueeze(net.is_real, [1, 2]), -np.inf, scores)))
    engine, is_real = build(net, model), masks(3, 12)["right"]
    (got,), (wanted,) = engine.run(feed(~is_real)).values(), reference(model)(feed(~is_real)).values()
    assert packed(engine, "attention") == [True]
    assert relative_error(got, wanted * is_real[..., None]) <= 1e-5


@pytest.mark.parametrize("is_added", [False, True])
def test_a_mask_in_the_form_of_the_scores(is_added):
    net = Encoder()
    given = net.input(3, 1, 1, 12, name="wide")
    bias = given if is_added else net.Mul(net.Sub(given, 1.0), 1e4)
    model, is_real = net.model(net.layer(lambda scores: net.Add(scores, bias))), masks(3, 12)["holes"]
    engine, wide = targets.build_on("cpu", model, padding_mask="wide"), is_real[:, None, None].astype(np.float32)
    if is_added:
        with pytest.raises(tk.InputError, match="must hold only 0 and 1"):
            engine.run(feed(is_real) | {"wide": (wide - 1) * 1e4})
    else:
        check(engine, model, is_real, wide=wide)
        assert packed(engine, "attention") == [True]


@pytest.mark.parametrize("length", [12, ("length", 2, 12, 20)], ids=["fixed", "dynamic"])
@pytest.mark.parametrize("extra", [0, 1], ids=["lengths", "longer"])
def test_a_model_that_reduces_the_mask_to_lengths_needs_padding_on_the_right(length, extra):
    net = Encoder(3, length)
    lengths = net.ReduceSum(net.Cast(net.Equal(net.mask, 1), to=onnx.TensorProto.INT32), [1])
    lengths = net.Cast(net.Unsqueeze(lengths, [1, 2]), to=onnx.TensorProto.INT64)
    is_seen = net.Less(net.Range(0, net.Squeeze(net.length), 1), net.Add(lengths, extra) if extra else lengths)
    engine = build(net, model := net.model(net.layer(lambda scores: net.Add(scores, net.Where(is_seen, 0.0, -1e4)))))
    assert packed(engine, "attention") == [not extra]
    check(engine, model, masks(3, 12)["empty"])
    if not extra:
        with pytest.raises(tk.InputError, match="a real token comes after a padded one"):
            engine.run(feed(masks(3, 12)["left"]))


def test_a_token_that_data_pick_must_be_real():
    net = Encoder()
    last = net.Sub(net.ReduceSum(net.mask, [1]), 1)
    model = net.model(net.GatherND(net.layer(), last, batch_dims=1, name="pick"))
    engine = build(net, model)
    assert all(packed(engine, "matmul"))
    check(engine, model, masks(3, 12)["empty"])
    with pytest.raises(tk.InputError, match="a token that the mask marks as padding, at layer 'pick'"):
        engine.run(feed(np.arange(12) >= np.array([[0], [9], [0]])))


def test_padded_words_are_not_looked_up_and_other_masks_are_refused():
    net = Encoder()
    engine, inputs = build(net, net.model(net.layer())), feed(masks(3, 12)["right"])
    assert_matches(
        engine.run(inputs | {"words": np.where(inputs["mask"], inputs["words"], -100)}), engine.run(inputs), 0
    )
    with pytest.raises(tk.InputError, match="The padding mask 'mask' must hold only 0 and 1"):
        engine.run(inputs | {"mask": 2 * inputs["mask"]})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"padding_mask": "attention_mask"}, "names 'attention_mask', which is not an input. They are 'words', 'mask'"),
        ({"padding_mask": "other"}, r"needs an input of \[sequences, positions\], but 'other' is float32\[4\]"),
        ({"padding_mask": True}, "must be an input's name"),
        ({"padding_mask": "mask", "state": {"other": "next"}}, "not for state"),
    ],
)
def test_what_is_no_padding_mask_is_refused(options, message):
    net = Encoder()
    with pytest.raises(tk.BuildError, match=message):
        targets.build_on("cpu", net.model(net.layer(), net.Neg(net.input(4, name="other"))), **options)


@GPUS
@pytest.mark.parametrize(("gemm", "attention"), list(zip(GEMMS, itertools.cycle(ATTENTIONS), strict=False)))
def test_every_family_of_tactics_stops_at_the_count(gemm, attention, target, monkeypatch):
    def pick(tactics):
        kernel, arch = tactics[0].kernel, dataclasses.replace(tactics[0].arch, sms=4)
        make = {Contraction: GEMMS[gemm], AttentionKernel: ATTENTIONS[attention]}.get(type(kernel))
        return make(kernel, arch) if make else tactics[-1]

    targets.pick_tactics(monkeypatch, pick)
    net = Encoder(3, 90, width=96)
    engine = build(net, model := net.model(net.layer()), target, precision="fp16")
    for kind in ("empty", "none"):
        check(engine, model, masks(3, 90)[kind], 5e-3)


BANDS = (None, (-99, 0), (-9, 9))


@pytest.mark.parametrize(
    ("target", "attention", "band"),
    [
        *(("cpu", None, band) for band in BANDS),
        *(("interpreter", *own) for own in zip(ATTENTIONS, itertools.cycle(BANDS), strict=False)),
        *(pytest.param("cuda", *own, marks=pytest.mark.gpu) for own in itertools.product(ATTENTIONS, BANDS)),
    ],
    indirect=["target"],
    ids=str,
)
def test_a_nan_or_an_infinity_stays_in_its_own_sequence(target, attention, band, monkeypatch):
    def pick(tactics):
        if attention and isinstance(kernel := tactics[0].kernel, AttentionKernel):
            return ATTENTIONS[attention](kernel, dataclasses.replace(tactics[0].arch, sms=3))
        return min(tactics, key=lambda tactic: tactic.estimate_us())

    targets.pick_tactics(monkeypatch, pick)
    net, mask = Encoder(5, 140), np.arange(140) < np.array([[9], [140], [3], [20], [70]])
    net.x = net.Add(net.x, net.input(5, 140, WIDTH, name="added"))
    engine = build(net, model := net.model(net.layer(band and net.banded(*band))), target, precision="fp16")
    inputs = feed(mask) | {"added": np.zeros((5, 140, WIDTH), np.float32)}
    inputs["added"][0, 0, 0], inputs["added"][3, 19, 5] = np.nan, np.inf
    (got,), (wanted,) = targets.run_guarded(engine, inputs).values(), reference(model)(inputs).values()
    assert packed(engine, "attention") == [True]
    assert relative_error(got[[1, 2, 4]], (wanted * mask[..., None])[[1, 2, 4]]) <= 5e-3
    assert np.isnan(got[0, :9]).all()
    assert np.isnan(got[3, 19 if band else 0 : 20]).all()


def test_a_tile_of_queries_takes_one_path_through_its_wgmmas(monkeypatch):
    """Given two, ptxas 12.8 made the queries' descriptor on the first alone, and the second gave wrong values."""
    offered, net = [], Encoder(("batch", 1, 256, 1024), 384, 128)
    targets.pick_tactics(monkeypatch, lambda tactics: offered.extend(tactics) or tactics[0])
    build(net, net.model(net.layer()), "sm_90", precision="fp16")
    varlen = [tactic for tactic in offered if isinstance(tactic, VarlenAttention)]
    assert varlen
    for tactic in varlen:
        (launch,) = tactic.implement().invocations
        branches = (own for own in ast.walk(ast.parse(launch.source.text)) if isinstance(own, ast.If))
        counts = {ast.unparse(own).count("warpgroup_mma(") for own in branches}
        assert counts == {0, launch.source.text.count("warpgroup_mma(")}


def test_it_is_one_graph_whose_first_reader_of_the_count_does_not_overlap(fake_driver):
    net = Encoder(("batch", 1, 3, 5), ("length", 2, 12, 20))
    engine = build(net, net.model(net.layer()), "interpreter")
    context = engine.context()
    for kind in ("right", "none"):
        context.run(feed(masks(3, 12)[kind]))
    assert fake_driver.calls["cuGraphInstantiateWithFlags"] == 1
    kernels, steps = engine.inspect()["kernels"], engine._program.steps
    first = next(place for place, kernel in enumerate(kernels) if "tokens" in kernel["result"])
    assert [step.kernel for step in steps if isinstance(step, Launch) and not step.overlap] == [first]


def test_a_whole_engine_is_timed_on_as_many_tokens_as_its_kernels_are(fake_driver, monkeypatch):
    monkeypatch.setattr(whole, "opened_device", lambda backend: backend.open_device())
    net, mask = Encoder(("batch", 1, 3, 5), ("length", 2, 12, 20)), np.empty((3, 12), np.int64)
    bundle = build(net, net.model(net.layer()), "interpreter")._bundle
    given = select_backend("cuda"), bundle.plan.programs, bundle.modules, bundle.weights.size
    with whole.on_made_up_data(*given) as (device, stream, (segment,)):
        arguments = zip(segment.launches[0].arguments, segment.launch_list.current(0).arguments, strict=True)
        address = next(address for own, address in arguments if (own.type, own.value) == ("buffer", 1))
        device.read(view_of(mask, "", None), address, stream)
    assert mask.sum(1).tolist() == [12, 8, 4]


@pytest.mark.parametrize(
    ("target", "precision", "tolerance"),
    [
        ("cpu", "int8", 0.04),
        ("interpreter", "fp8", 0.1),
        *(pytest.param("cuda", *own, marks=pytest.mark.gpu) for own in (("int8", 0.04), ("fp8", 0.1))),
    ],
    indirect=["target"],
)
def test_calibration_sees_only_real_tokens(target, precision, tolerance):
    net = Encoder(width=64)
    net.x = net.Where(net.Unsqueeze(net.is_real, [2]), net.x, 300.0)
    net.x = net.linear(net.x, name="first")
    model, mask = net.model(net.layer()), masks(3, 12)["right"]
    options = {"calibration": [feed(mask)], "calibration_method": "minmax", "layer_precisions": {"first": precision}}
    engine = build(net, model, target, precision=precision, **options)
    assert targets.gemm_precisions(engine)[0] == precision
    check(engine, model, mask, tolerance)


def test_zeroing_the_outputs_leaves_the_residuals_in_8_bits():
    net = Encoder(width=64)
    net.layer()
    model, data = net.model(net.layer()), [feed(masks(3, 12)["right"])]
    kernels = build(net, model, precision="int8", calibration=data).inspect()["kernels"]
    norms = [own["result"] for own in kernels if own["kind"] == "reduce" and "tokens" in own["result"]]
    assert norms[:2] == ["int8[1, tokens, 64]"] * 2


@pytest.mark.parametrize("target", ["cpu", targets.CARD])
def test_the_tuner_times_and_checks_packed_kernels(target, monkeypatch):
    monkeypatch.setattr(specialised_tiles, "_FEWEST_MACS", 1)
    monkeypatch.setattr(specialised_tiles, "_LARGE_MACS", 1)
    net = Encoder(*((4, 40) if target == "cpu" else (("batch", 1, 256, 1024), 384, 128)))
    engine = build(
        net, model := net.model(net.layer()), target, precision="fp16", optimization_level=1 + 2 * (target != "cpu")
    )
    timed = [kernel for kernel in engine.inspect()["kernels"] if kernel["kind"] in ("matmul", "attention")]
    assert all(own["time_us"] > 0 for kernel in timed for own in kernel["tried"])
    assert all(kernel["tried"] for kernel in timed)
    for batch, length in dict.fromkeys(net.profile["mask"]):
        check(engine, model, masks(batch, length)["holes"], 5e-3)


def test_the_commands_and_the_cpp_runtime(tmp_path):
    net, inputs = Encoder(), feed(masks(3, 12)["left"])
    onnx.save(net.model(net.layer(), net.token(0)), model := tmp_path / "model.onnx")
    np.savez(data := tmp_path / "inputs.npz", **inputs)
    path, flags = tmp_path / "model.engine", ["--device", "cpu", "--optimization-level", "0", "--padding-mask", "mask"]
    for arguments in (["build", model, "-o", path, *flags], ["verify", model, "--engine", path, "--input", data]):
        result = CliRunner().invoke(command, list(map(str, arguments)))
        assert result.exit_code == 0, result.output
    assert "padding mask" in CliRunner().invoke(command, ["inspect", str(path)]).output
    check_identical(tk.load(path), [inputs, feed(masks(3, 12)["empty"])], tmp_path)
