"""AArch64 engines, run by the C++ runtime under qemu-user."""

import re
import shutil
import subprocess

import numpy as np
import pytest

from tests.backends.cpu import test_low_bit as low_bit
from tests.backends.test_suite import CASES, STRICT
from tests.cpp.support import run_natively
from tests.passes import test_quantised_models as quantised
from tests.plan.test_several_targets import SAMPLE
from tests.support import targets
from tests.support.onnx_models import Net, assert_matches, reference
from tests.support.paths import FORMATS

pytestmark = pytest.mark.usefixtures("lasting_compilers", "no_tactic_is_skipped")


def check(engine, feeds, right_answers, tolerance, folder):
    engine.save(path := folder / "model.engine")
    for inputs in feeds:
        assert_matches(run_natively(path, inputs, platform="aarch64"), right_answers(inputs), tolerance)


@pytest.mark.parametrize(
    "name", ["residual_block", "deconv_2d", "gathers", "top_k_of_many", "encoder_with_fully_masked_rows"]
)
def test_cases_of_the_catalogue(name, tmp_path):
    net, model = CASES[name].make()
    engine = targets.build_on("cpu:neon", model, shapes=net.profile, bounds=net.bounds)
    check(engine, net.feeds(), reference(model), STRICT, tmp_path)


@pytest.mark.parametrize("name", ["unsigned_and_asymmetric_with_padding", "extreme_values_do_not_saturate"])
@pytest.mark.parametrize(("device", "family"), [("cpu:neon", "products/"), ("cpu:neondot", "dots/")])
def test_int8_is_exact(name, device, family, tmp_path):
    net, model = quantised.made(name)
    engine = targets.build_on(device, model, shapes=net.profile)
    assert set(targets.gemm_precisions(engine)) == {"int8"}
    assert any(kernel["tactic"].startswith(family) for kernel in engine.inspect()["kernels"])
    check(engine, net.feeds(), quantised.exact_answers(model), 1e-6, tmp_path)


@pytest.mark.parametrize(("device", "family"), [("cpu:neon", "products/"), ("cpu:neondot", "dots/")])
def test_packed_weights(device, family, tmp_path):
    net, model, right = low_bit.model_and_reference()
    engine = targets.build_on(device, model, shapes=net.profile)
    assert all(kernel["tactic"].startswith(family) for kernel in engine.inspect()["kernels"])
    check(engine, net.feeds()[1:], right, 2e-5, tmp_path)


def test_constants_are_found_beyond_a_kernels_first_page(tmp_path):
    """The long chain of functions makes more than a page of code, and the padding is read from a row of zeros."""
    net = Net()
    padded = net.conv(net.input(1, 1500, 3, 3), 1500, 6, 3, 3, pads=[1] * 4)
    activations = padded
    for _ in range(12):
        activations = net.Erf(net.Log(net.Add(net.Exp(net.Tanh(activations)), 0.5)))
    model = net.model(padded, activations)
    check(targets.build_on("cpu:neon", model), net.feeds(), reference(model), STRICT, tmp_path)


def test_an_engine_for_several_devices_runs_its_aarch64_part():
    with np.load(FORMATS / "sample.npz") as sample:
        outputs = run_natively(SAMPLE, {"image": sample["image"]}, platform="aarch64")
        assert_matches(outputs, {"scores:0": sample["scores"]}, STRICT)


@pytest.mark.skipif(not shutil.which("aarch64-linux-gnu-objdump"), reason="AArch64's binutils are not installed")
def test_the_code_leaves_x18_alone_and_counts_no_pages(tmp_path):
    net, model = CASES["residual_block"].make()
    (blob,) = targets.build_on("cpu:neon", model, shapes=net.profile)._bundle.modules.values()
    (path := tmp_path / "blob").write_bytes(blob)
    text = subprocess.check_output(["aarch64-linux-gnu-objdump", "-Dbbinary", "-maarch64", path], text=True)
    assert re.search(r"\bx19\b", text)
    assert re.search(r"\badr\b", text)
    assert not re.search(r"\b([wx]18|adrp)\b", text)
