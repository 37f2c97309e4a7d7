"""PyTorch's operators against eager. `python -m tests.opinfo` runs all of torch's OpInfo database."""

import math
import random

import pytest

import tensorkiln as tk

torch = pytest.importorskip("torch")
pytest.importorskip("onnxscript")

functional, tensor = torch.nn.functional, torch.tensor
attend = functional.scaled_dot_product_attention
INF, NAN = math.inf, math.nan


@pytest.fixture(autouse=True)
def inference(lasting_compilers):
    torch.manual_seed(0)
    with torch.no_grad():
        yield


class Function(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *x):
        return self.function(*x)


def build(function, *examples, **options):
    return tk.build(Function(function), example_inputs=examples, device="cpu", optimization_level=0, **options)


def run(engine, *inputs):
    results = engine.run({port.name: own for port, own in zip(engine.inputs, inputs, strict=True)})
    return {name: torch.from_numpy(array.copy()) for name, array in results.items()}


def ramp(*shape):
    return torch.arange(float(math.prod(shape))).view(shape).sin()


def broadcast_copy(x):
    return x.new_zeros(2, 3).copy_(x).sum(0)


MISEXPORTED = {
    "scatter_mean": (
        lambda x: x.new_ones(3).scatter_reduce(0, tensor([0, 0, 1]), x, "mean", include_self=False),
        tensor([2.0, 4, 5]),
    ),
    "scatter_max": (
        lambda x: x.new_ones(2).scatter_reduce(0, tensor([0]), x, "amax", include_self=False),
        tensor([-INF]),
    ),
    "logsigmoid": (functional.logsigmoid, tensor([-120.0, 30])),
    "logaddexp": (lambda x: torch.logaddexp(x, x), tensor([100.0, -120, -INF])),
    "logcumsumexp": (lambda x: x.logcumsumexp(0), tensor([-200.0, -199, 50, 3, 51])),
    "divisor_override": (lambda x: functional.avg_pool2d(x, 3, 2, 1, True, divisor_override=2), ramp(1, 4, 5) + 2),
    "label_smoothing": (lambda x: functional.cross_entropy(x, tensor([0]), label_smoothing=0.2), tensor([[4.0, 0, 0]])),
    "log1p": (torch.log1p, tensor([1e-8])),
    "mixed_cat": (lambda x: torch.cat([torch.concat([x.half(), x]), torch.stack([x.int(), x])[0]]), tensor([1.001])),
    "expm1": (torch.expm1, tensor([1e-8])),
    "erfc": (torch.erfc, tensor([-3.0, 0, 5, 8, INF])),
    "log_ndtr": (torch.special.log_ndtr, tensor([-30.0, 1])),
    "hamming_window": (lambda x: torch.hamming_window(4) * x, torch.ones(4)),
    "atan2": (lambda x: torch.atan2(x, x.flip(0)), tensor([0.0, INF, -0.0, -0.0, -INF, -1])),
    "remainder": (lambda x: x % 0.001, tensor([1e4, -3])),
    "floor_divide": (lambda x: x // 0.1, tensor([1.0, -1])),
    "divide_integers": (lambda x: x.div(3, rounding_mode="floor"), tensor([2**40 + 1, -7])),
    "sign": (lambda x: x.sign() + x.nan_to_num().signbit(), tensor([NAN, -0.0])),
    "byte": (lambda x: x.byte(), tensor([256.0, 300])),
    "xlogy": (lambda x: torch.xlogy(0, x), tensor([NAN, 0])),
    "ignored_term": (lambda x: torch.addmm(x, ramp(1, 2), ramp(2, 1), beta=0), tensor([NAN])),
    "norm_keepdim": (lambda x: torch.linalg.vector_norm(x, keepdim=True), ramp(2, 2)),
    "diagonal": (lambda x: x.diagonal(), tensor([[1.0, INF], [NAN, 2]])),
    "idle_squeeze": (lambda x: x.squeeze(0).squeeze((0, 1)).squeeze(), ramp(2, 2)),
    "selection": (lambda x: x[x > 0], ramp(6)),
    "power": (lambda x: x[:3] ** x[3:], tensor([-0.0, -INF, -INF, -1, 1.5, -1.5])),
    "half_sum": (lambda x: x.abs().sum(0) + 1, tensor([-1.0, 2]).half()),
    "broadcast_copy": (broadcast_copy, ramp(3)),
    "negative_scale": (lambda x: attend(x, x, x, scale=-0.5), ramp(3, 4)),
    "nearest": (lambda x: functional.interpolate(x, scale_factor=0.7), ramp(1, 1, 90)),
    "nearest_exact": (lambda x: functional.interpolate(x, 7, mode="nearest-exact"), ramp(1, 1, 5)),
    "linear": (lambda x: functional.interpolate(x, scale_factor=1.3, mode="linear"), ramp(1, 1, 90) + 2),
    "bilinear": (lambda x: functional.interpolate(x, scale_factor=(1.05, 0.7), mode="bilinear"), ramp(1, 1, 9, 90) + 2),
}


def test_calls_that_torchs_exporter_gets_wrong_match_eager():
    def function(*inputs):
        return {name: own(x) for (name, (own, _)), x in zip(MISEXPORTED.items(), inputs, strict=True)}

    inputs = [x for _, x in MISEXPORTED.values()]
    got, wanted = run(build(function, *inputs), *inputs), function(*inputs)
    torch.testing.assert_close(got, wanted, rtol=5e-5, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: functional.interpolate(x, 2, mode="bilinear", antialias=True, align_corners=True), "align_corners"),
        (lambda x: functional.multi_margin_loss(x[0, 0], tensor([0, 1, 2, 3])), "multi_margin_loss"),
        (lambda x: torch.linspace(x.min(), x.max(), 1), "linspace"),
        (lambda x: torch.complex(x, x), "complex tensor"),
    ],
)
def test_calls_that_an_engine_cannot_match_are_refused(function, message):
    with pytest.raises(tk.ModelError, match=message):
        build(function, ramp(1, 1, 4, 4))


@pytest.mark.parametrize("is_additive", [False, True])
def test_attention_gives_zeros_for_a_masked_row_keeps_nan_and_stays_fused(is_additive):
    def function(x, mask):
        return attend(x, x[:, :2] * 2, x[:, 2:], mask, enable_gqa=True)

    x, mask = torch.randn(2, 4, 6, 8), torch.ones(2, 1, 6, 6, dtype=torch.bool).tril()
    mask[1, ..., :2] = False
    mask = mask.float().log() if is_additive else mask
    engine = build(function, x, mask)
    kinds = [kernel["tactic"].split("/")[0] for kernel in engine.inspect()["kernels"]]
    assert kinds.count("attention") == 1
    assert "products" not in kinds
    assert not run(engine, x, mask)["output"][1, :, :2].any()
    x[0, 3, 0, 0] = NAN
    got, wanted = run(engine, x, mask)["output"], function(x, mask)
    assert got[0, 3, 0].isnan().all()
    torch.testing.assert_close((got[1], got[0, :2]), (wanted[1], wanted[0, :2]))


def test_dynamic_sizes_are_rounded_as_in_python():
    def function(x):
        return {
            "nearest": functional.interpolate(x, scale_factor=0.7),
            "linear": functional.interpolate(x, scale_factor=1.3, mode="linear"),
            "blocks": x.new_ones(-(-x.shape[2] // 4)),
        }

    engine = build(function, ramp(1, 1, 20), shapes={"x_0": [(1, 1, 8), (1, 1, 20), (1, 1, 89)]})
    for length in (8, 10, 33, 70):
        torch.testing.assert_close(run(engine, ramp(1, 1, length)), function(ramp(1, 1, length)), rtol=0, atol=1e-4)
    # 90 * 0.7 is 62.99999999999999.
    with pytest.raises(tk.ModelError, match=r"another path for 'x_0' \[1, 1, 90\]"):
        build(function, ramp(1, 1, 20), shapes={"x_0": [(1, 1, 8), (1, 1, 20), (1, 1, 99)]})


def test_a_slice_of_torchs_own_operator_database():
    pytest.importorskip("expecttest")
    from tests.opinfo import cases

    names = random.Random(0).sample(sorted(cases.OPERATORS), 12)
    outcomes = cases.judge([case for name in names for case in cases.cases_of(name, torch.float32, 2)])
    failures = (cases.Outcome.WRONG, cases.Outcome.CRASHED)
    assert {str(case): detail for case, (outcome, detail) in outcomes.items() if outcome in failures} == {}
    assert sum(outcome is cases.Outcome.MATCHED for outcome, _ in outcomes.values()) >= 10
