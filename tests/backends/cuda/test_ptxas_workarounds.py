"""Rewriting PTX that ptxas gets wrong. On a card, `test_chains.py` has a kernel that needs its indices apart."""

import numpy as np
import pytest

from tensorkiln.backends.cuda.toolchain.ptxas_workarounds import repaired
from tests.support import targets
from tests.support.onnx_models import Net, relative_error

NEWEST = (13, 4)


def test_pairs_of_small_integers_are_added_a_half_at_a_time():
    floats = "\tadd.rn.f16x2 \t%r4, %r1, %r2;\n"
    first, second = repaired("\tadd.s16x2 \t%r3, %r1, 255;\n" + floats, NEWEST).splitlines(keepends=True)
    assert second == floats
    assert "x2" not in first
    assert first.index("pair, %r1;") < first.index("pair, 255;") < first.index("add.s16 high0, high0, high1;")
    assert first.endswith("mov.b32 %r3, {low0, high0}; }\n")


@pytest.mark.parametrize("use", ["mov.b32 %r3, {%rs1, %rs1};", "@%p1 st.global.v2.b16 [ %rd1 + 0 ], { %rs1, %rs1 };"])
def test_conversions_to_fp8_are_joined_by_an_instruction_of_their_own(use):
    conversion = "cvt.rn.satfinite.e4m3x2.f32 %rs1, %r1, %r2;\n"
    assert "prmt.b32 word0, word0, word1, 0x5410" in repaired(conversion + use, NEWEST)
    assert repaired(conversion + use, NEWEST).endswith("{half0, half1}; }")
    other = conversion + use.replace("%rs1", "%rs2", 1)
    assert repaired(other, NEWEST) == other


@pytest.mark.parametrize(
    "statement",
    ["st.global.u8 [%rd1], %r1;", "@%p1 st.shared.v2.u32 [%r1], {%rd1, %rd2};", "@%p1 add.s16x2 %r3, %r1, %r2;"],
)
def test_an_unsafe_instruction_in_an_unknown_form_is_refused(statement):
    with pytest.raises(RuntimeError, match=r"ptxas may assemble `.*` wrongly"):
        repaired(statement, (12, 9))


def test_stores_that_are_safe_or_mended_are_not_refused():
    whole = "st.global.u8 [%rd1], %rs1;\nst.global.u32 [%rd1], %r1;\n"
    assert repaired(whole, (12, 9)) == whole
    assert "cvt.u16.u32" in repaired("st.global.b8 [%rd1], %r1;", (12, 9))
    assert repaired("st.global.u8 [%rd1], %r1;", NEWEST) == "st.global.u8 [%rd1], %r1;"


@pytest.mark.gpu
def test_a_narrow_chain_in_fp8_pads_with_zeros(monkeypatch):
    monkeypatch.setattr("tensorkiln.tuning.chaining._estimate_us", lambda *_: 1)
    net = Net()
    model = net.model(net.MatMul(net.Relu(net.MatMul(net.input(264, 2), net.weights(2, 9))), net.weights(9, 17)))
    options = {"precision": "fp8", "calibration": net.feeds(), "layer_precisions": {"*": "fp8"}}
    (inputs,), engine = options["calibration"], targets.build_on("cuda", model, **options)
    assert "chain" in [kernel["kind"] for kernel in engine.inspect()["kernels"]]
    (got,), (wanted,) = engine.run(inputs).values(), targets.build_on("cpu", model).run(inputs).values()
    assert not np.isnan(got).any()
    assert relative_error(got, wanted) < 0.15


def test_pascal_gets_atomics_without_an_order():
    atomic = "atom.global.gpu.relaxed.add.f32 %r4, [ %rd4 + 0 ], %r5;"
    assert repaired(f".target sm_61\n{atomic}", NEWEST).endswith("atom.global.add.f32 %r4, [ %rd4 + 0 ], %r5;")
    assert repaired(f".target sm_70\n{atomic}", NEWEST).endswith(atomic)


@pytest.mark.parametrize("kind", ["f16", "bf16"])
def test_only_accumulators_and_their_copies_are_touched_before_they_are_rounded(kind):
    start = "wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16 {%r1,%r2}, %rd1, %rd2, %p1;\nmov.b32 %r3, %r2;\n"
    ptx = repaired(start + "".join(f"cvt.rn.{kind}.f32 %rs1, %r{number};\n" for number in (1, 3, 4)), NEWEST)
    assert ["awaited" in line for line in ptx.splitlines()[2:]] == [True, True, False]
