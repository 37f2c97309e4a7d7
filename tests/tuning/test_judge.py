"""Float64 decides which tactics are right, whichever is the reference tactic; and no engine that failed is written."""

import functools
import logging

import numpy as np
import pytest

import tensorkiln as tk
from tensorkiln.backends.base import Choices
from tensorkiln.backends.cpu.backend import CpuBackend
from tensorkiln.backends.cuda.arch import ARCHITECTURES
from tensorkiln.backends.cuda.backend import CudaBackend
from tensorkiln.ir.kernels import LoopKernel
from tensorkiln.runtime.cuda import driver
from tensorkiln.tuning import pdl, tuner
from tensorkiln.tuning.measuring import judge, trial
from tensorkiln.tuning.oracle.evaluator import Oracle
from tensorkiln.tuning.workers.pool import Failure
from tests.support import faults, real_sizes, targets
from tests.support.onnx_models import Net, assert_matches, reference
from tests.tuning.test_timing_keys import NoisyCard

pytestmark = pytest.mark.usefixtures("lasting_compilers")
DEVICES = pytest.mark.parametrize("device", ["cpu", targets.CARD])
WRONG = ["wrong-values", "one-wrong-value", "writes-past-the-end", "leaves-a-gap", "illegal-address"]


def convolution():
    net = Net()
    return net, net.model(net.conv(net.input(1, 1, 24, 24), 1, 16, 1, 1, name="only"))


def offer(monkeypatch, device, change):
    """`change` makes the convolution's choices from its usual ones."""
    backend = CpuBackend if device == "cpu" else CudaBackend
    usual = backend.tactics
    monkeypatch.setattr(
        backend,
        "tactics",
        lambda own, kernel: usual(own, kernel) if isinstance(kernel, LoopKernel) else change(usual(own, kernel)),
    )


def with_wrong_plain(fault, others, usual):
    """It competes, beside that many right tactics."""
    wrong = faults.Faulty(usual.reference, fault)
    return Choices(wrong, [wrong, *sorted(usual.others, key=lambda own: own.estimate_us())[:others]])


@DEVICES
@pytest.mark.parametrize("fault", [*WRONG, "does-not-compile"])
def test_a_wrong_reference_tactic_neither_wins_nor_has_right_ones_rejected(device, fault, monkeypatch, tmp_path):
    offer(monkeypatch, device, functools.partial(with_wrong_plain, fault, 2))
    net, model = convolution()
    engine = tk.build(model, device=device, tf32=False, cache_dir=tmp_path)
    kernel = engine.inspect()["kernels"][-1]
    assert [own["tactic"] for own in kernel["tried"] if own["time_us"] is None] == [f"faulty/{fault}"]
    assert kernel["tactic"].startswith("products/")
    (inputs,) = net.feeds()
    assert_matches(engine.run(inputs), reference(model)(inputs), 1e-5)


@DEVICES
@pytest.mark.parametrize("fault", [fault for fault in WRONG if fault != "one-wrong-value"])
def test_tactics_that_agree_on_a_wrong_result_fail_the_build(device, fault, monkeypatch, tmp_path):
    def change(usual):
        return Choices(faults.Faulty(usual.reference, fault), [faults.Faulty(usual.reference, fault, "twin-")])

    offer(monkeypatch, device, change)
    with pytest.raises(
        tk.BuildError, match=r"No tactic ran right for convolution 'only'\. For the reference tactic, it "
    ):
        tk.build(convolution()[1], device=device, tf32=False, cache_dir=tmp_path)


def test_a_witness_that_was_believed_is_overruled_in_the_cache_too(monkeypatch, tmp_path):
    """Alone, a tactic with one wrong value passes. It is found out once there is another to compare it with."""
    for others in (0, 1, 1):
        with monkeypatch.context() as patch:
            offer(patch, "cpu", functools.partial(with_wrong_plain, "one-wrong-value", others))
            (kernel,) = tk.build(convolution()[1], device="cpu", cache_dir=tmp_path).inspect()["kernels"]
        assert kernel["tactic"].startswith("products/" if others else "faulty/")
        assert [own["time_us"] for own in kernel["tried"]].count(None) == others


def test_measurements_of_another_judge_are_not_believed(monkeypatch, tmp_path, caplog):
    caplog.set_level(logging.DEBUG, "tensorkiln")
    for judge_id, is_cached in (("old", False), ("new", False), ("new", True)):
        caplog.clear()
        monkeypatch.setattr(tuner, "judge_id", lambda own=judge_id: own)
        tk.build(convolution()[1], device="cpu", cache_dir=tmp_path)
        assert ("(cached)" in caplog.text) == is_cached


def half_layer_norm(net):
    x = net.input(3072, 1024, dtype=np.float16)
    return net.LayerNormalization(x, *(net.weights(1024, dtype=np.float16) for _ in range(2)))


def half_group_norm(net):
    scale, shift = (net.weights(32, dtype=np.float16) for _ in range(2))
    x = net.InstanceNormalization(net.Reshape(net.input(2, 320, 64, 64, dtype=np.float16), [2, 32, -1]), scale, shift)
    x = net.Add(net.Reshape(x, [2, 320, 64, 64]), net.weights(320, 1, 1, dtype=np.float16))
    return net.Mul(x, net.Sigmoid(x))


def mean_of_video_frames(net):
    x = net.input(4, 3, 1080, 1920)
    return net.ReduceMean(net.Mul(x, x))


def steps_after_a_sum(net):
    """Which way each goes depends on the order of the sum."""
    x = net.Tanh(net.input(4096, 300))
    return net.Floor(net.Mul(net.ReduceSum(x, [1]), 1e4))


def sorted_running_sums(net):
    return net.TopK(net.CumSum(net.input(3, 700), 1), [300], outputs=2)[1]


@DEVICES
@pytest.mark.usefixtures("no_tactic_is_skipped")
@pytest.mark.parametrize(
    "make", [half_layer_norm, half_group_norm, mean_of_video_frames, steps_after_a_sum, sorted_running_sums]
)
def test_no_right_tactic_is_rejected_for_its_rounding(device, make, tmp_path):
    net = Net()
    engine = tk.build(net.model(make(net)), device=device, precision="fp16", cache_dir=tmp_path)
    for kernel in engine.inspect()["kernels"]:
        assert kernel["tried"]
        assert all(own["time_us"] for own in kernel["tried"])


@pytest.mark.parametrize("make", [*real_sizes.MODELS, mean_of_video_frames, half_group_norm])
def test_the_oracle_does_bounded_work_and_is_sharp_at_real_sizes(make):
    for kernel in real_sizes.kernels_of(make, CudaBackend(ARCHITECTURES[90])):
        scales = trial._weight_scales(kernel)
        oracle = Oracle(
            kernel, {at: trial._pattern(own.dtype, at, scales.get(at, 1)) for at, own in enumerate(kernel.slots)}
        )
        _, *sample = judge.Judge(oracle, kernel.store.buffer, 0, 0)._sample
        assert oracle.work < 1 << 25
        for own in sample:
            assert not np.any(own.allowed.is_unknown)
            assert np.all(own.allowed.high - own.allowed.low <= 1 + 0.05 * np.abs(own.allowed.high))
        offsets = np.concatenate([own.offsets for own in sample])[:2]
        assert sorted(oracle.at_offsets(kernel.store.buffer, offsets)[0]) == list(range(len(offsets)))


class FailingCard(NoisyCard):
    """Every trial passes, but the whole program fails if it overlaps, or if it runs as far as the kernel `broken`."""

    broken = None

    def _answer(self, job):
        if job.function is pdl._run_up_to:
            return (
                Failure("an illegal address") if self.broken is not None and job.arguments[2] >= self.broken else None
            )
        return Failure("an illegal address") if job.function is pdl._savings_us else super()._answer(job)


def softmaxes():
    net = Net()
    x = net.input(4, 8, 16)
    for number in range(5):
        x = net.Softmax(x, axis=number % 2 + 1, name=f"layer{number}")
    return net.model(x)


@pytest.mark.usefixtures("fake_driver")
@pytest.mark.parametrize("broken", [0, 3, 4])
def test_an_engine_that_faults_when_it_is_timed_whole_fails_the_build(broken, monkeypatch, tmp_path):
    monkeypatch.setattr(tuner, "Pool", FailingCard)
    monkeypatch.setattr(FailingCard, "broken", broken)
    with pytest.raises(tk.BuildError, match=f"run whole, in reduce 'layer{broken}' .*: an illegal address"):
        tk.build(softmaxes(), device="cuda", cache_dir=tmp_path)


@pytest.mark.usefixtures("fake_driver")
def test_one_that_faults_only_with_pdl_is_built_without(monkeypatch, tmp_path, caplog):
    monkeypatch.setattr(tuner, "Pool", FailingCard)
    (program,) = tk.build(softmaxes(), device="cuda", cache_dir=tmp_path)._bundle.plan.programs
    assert not any(step.overlap for step in program.steps)
    assert "it doesn't use PDL" in caplog.text


@pytest.mark.gpu
def test_on_a_card_an_untimed_kernel_that_faults_fails_the_build(monkeypatch, tmp_path):
    usual = CudaBackend.tactics

    def tactics(backend, kernel):
        choices = usual(backend, kernel)
        return Choices(faults.Faulty(choices.reference, "illegal-address")) if getattr(kernel, "steps", ()) else choices

    monkeypatch.setattr(CudaBackend, "tactics", tactics)
    net = Net()
    x = net.ScatterND(net.Exp(net.input(8, 4)), net.integers(0, 8, 2, 1), net.input(2, 4), reduction="mul", name="bad")
    if driver.find_card(0).capability < 90:
        pytest.skip("engines are timed whole from sm_90 on")
    with pytest.raises(tk.BuildError, match=r"run whole, in scatter .*bad"):
        tk.build(net.model(net.Softmax(x)), device="cuda", cache_dir=tmp_path)


@pytest.mark.usefixtures("fake_driver")
def test_a_card_with_no_memory_to_try_tactics_fails_the_build_with_advice(monkeypatch, tmp_path):
    class FullCard(NoisyCard):
        def _answer(self, job):
            return super()._answer(job) if job.function.__name__ == "compile" else Failure("no room", lasting=False)

    monkeypatch.setattr(tuner, "Pool", FullCard)
    with pytest.raises(tk.BuildError, match=r"No tactic ran right for reduce 'layer0'.* optimization_level=0"):
        tk.build(softmaxes(), device="cuda", cache_dir=tmp_path)
    assert not list(tmp_path.glob("timings*/*"))


def softmax_over_a_vocabulary(net):
    return net.Softmax(net.input(1, 30_000))


def test_zeros_do_not_pass_for_a_result_that_is_tiny_throughout():
    (kernel,) = real_sizes.kernels_of(softmax_over_a_vocabulary, CudaBackend(ARCHITECTURES[90]))
    oracle = Oracle(kernel, {at: trial._pattern(own.dtype, at) for at, own in enumerate(kernel.slots)})
    stored = np.full(30_002, np.frombuffer(bytes([judge.POISON] * 4), np.float32)[0])
    stored[1:-1] = 0
    own = judge.Judge(oracle, kernel.store.buffer, 30_000, 1e-3)
    assert "wrong values" in own.sampled_fault(lambda offset, count: stored[offset + 1 :][:count])
