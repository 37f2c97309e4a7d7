"""Giving each of our readers damaged input. A check takes a count, a `random.Random` and a folder to work in.

It returns how many were refused, and raises whatever a reader raises that is not a clean error.
"""

import contextlib
import dataclasses
import itertools
import json
import typing

import click

import tensorkiln as tk
from tensorkiln import trt
from tensorkiln.cli import options
from tensorkiln.cli.page import page
from tensorkiln.cli.trtexec import grammar
from tensorkiln.frontends.onnx import import_model, read_model
from tensorkiln.network.lowering import lower
from tensorkiln.network.profile import input_shapes
from tensorkiln.plan.schema import Plugin, Step
from tensorkiln.trt.wts import read_wts
from tests.cpp import support
from tests.fuzz import damage
from tests.suite import control, convolutions, indexing, tensors, transformers, vision, windows  # noqa: F401
from tests.suite.catalogue import CASES
from tests.support import targets
from tests.support.calibrating import batches, build_int8
from tests.support.onnx_models import Net, assert_matches, reference, small_network

READERS = {}
NET, MODEL = small_network()
_INPUTS = NET.feeds()[1]
_FILES_A_PROCESS = 500
_EXTRAS = {"tensorrt.json": b"{}", "refit/0.bin": b"1234"}


def reader(function):
    READERS[function.__name__] = function
    return function


def _refusals(samples, folder, read, error):
    path, refused = folder / "damaged", 0
    for contents in samples:
        path.write_bytes(contents)
        try:
            read(path)
        except error:
            refused += 1
    return refused


def _natively(samples, folder, add):
    """The results of `add(job, path)` for each, under the sanitizers."""
    while some := list(itertools.islice(samples, _FILES_A_PROCESS)):
        job = support.Job()
        for number, contents in enumerate(some):
            (path := folder / str(number)).write_bytes(contents)
            add(job, path)
        yield from job.results()


def with_extras(engine):
    """An engine runs without these, so their loss would not show in its answers."""
    return tk.Engine(dataclasses.replace(engine._bundle, extras=_EXTRAS))


def _damaged_engines(count, rng, folder):
    engine = with_extras(targets.build_on("cpu", MODEL, shapes=NET.profile))
    whole = support.saved(engine, folder).read_bytes()
    return (damage.cut_or_flipped(whole, rng) for _ in range(count)), engine.run(_INPUTS)


def _changed_plans(count, rng, folder):
    """Between them, the engines have every kind of step but a plugin's, two profiles, and a GPU's programs."""
    made = (CASES[name].make() for name in ("suppression_by_class", "while_loop"))
    engines = [targets.build_on("cpu", model, shapes=net.profile, bounds=net.bounds) for net, model in made]
    engines.append(targets.build_on("cpu,sm_90", MODEL, shapes=[NET.profile, {"image": (9, 3, 12, 12)}]))
    assert {type(step) for engine in engines for step in engine._program.steps} == {*typing.get_args(Step)} - {Plugin}
    wholes = [support.saved(engine, folder).read_bytes() for engine in engines]
    return (damage.with_changed_plan(rng.choice(wholes), rng) for _ in range(count))


@reader
def engines(count, rng, folder):
    def read(path):
        engine = tk.load(path)
        assert_matches(engine.run(_INPUTS), wanted, 0)
        assert engine._bundle.extras == _EXTRAS

    samples, wanted = _damaged_engines(count, rng, folder)
    return _refusals(samples, folder, read, tk.EngineError)


@reader
def engines_in_cpp(count, rng, folder):
    samples, wanted = _damaged_engines(count, rng, folder)
    results = list(_natively(samples, folder, lambda job, path: job.load(path).run(_INPUTS.values())))
    for loaded, outputs in zip(results[::2], results[1::2], strict=True):
        if isinstance(loaded, support.Failure):
            assert (loaded.status, outputs.status) == (support.ENGINE, support.INPUT)
        else:
            support.assert_identical(outputs, wanted)
    return sum(isinstance(loaded, support.Failure) for loaded in results[::2])


@reader
def plans(count, rng, folder):
    def read(path):
        engine = tk.load(path, device="cpu")
        json.dumps([engine.inspect(), repr(engine), repr(engine.inputs + engine.outputs)])
        page(engine.inspect())
        engine.context().output_shapes({item["name"]: item["opt"] for item in engine.inspect()["inputs"]})

    return _refusals(_changed_plans(count, rng, folder), folder, read, tk.Error)


@reader
def plans_in_cpp(count, rng, folder):
    results = _natively(_changed_plans(count, rng, folder), folder, lambda job, path: job.load(path, "cpu"))
    statuses = [result.status for result in results if isinstance(result, support.Failure)]
    assert set(statuses) <= {support.ENGINE, support.DEVICE}
    return len(statuses)


def _garbled_json(text, count, rng):
    return (rng.choice([damage.garbled, damage.changed_json])(text, rng) for _ in range(count))


@reader
def tactic_files(count, rng, folder):
    def read(path):
        engine = targets.build_on("cpu", MODEL, shapes=NET.profile, load_tactics=path)
        assert_matches(engine.run(_INPUTS), wanted, 2e-5)

    wanted = reference(MODEL)(_INPUTS)
    targets.build_on("cpu", MODEL, shapes=NET.profile, save_tactics=folder / "whole")
    return _refusals(_garbled_json((folder / "whole").read_bytes(), count, rng), folder, read, tk.BuildError)


@reader
def timing_caches(count, rng, folder):
    verdicts = {"a" * 64: {"time_us": 1.5, "failure": None}, "b" * 64: {"time_us": None, "failure": "it hung"}}
    whole = json.dumps({"format": "tensorkiln timings", "version": 1, "verdicts": verdicts}).encode()
    return _refusals(
        _garbled_json(whole, count, rng),
        folder,
        lambda path: trt.ITimingCache(path.read_bytes()).serialize(),
        ValueError,
    )


@reader
def calibration_caches(count, rng, folder):
    net = Net()
    model = net.model(net.MatMul(net.Relu(net.MatMul(net.input(64, 8), net.weights(8, 8))), net.weights(8, 8)))
    everywhere = {"layer_precisions": {"*": "int8"}}
    build_int8(net, model, calibration=batches(net), calibration_cache=folder / "whole", **everywhere)
    whole = (folder / "whole").read_bytes()
    samples = (damage.garbled(whole, rng) for _ in range(count))
    return _refusals(
        samples, folder, lambda path: build_int8(net, model, calibration_cache=path, **everywhere), tk.BuildError
    )


@reader
def weights_files(count, rng, folder):
    whole = b"2\nconv.weight 3 3f800000 bf000000 0\nconv.bias 1 3e4ccccd\n"
    return _refusals((damage.garbled(whole, rng) for _ in range(count)), folder, read_wts, tk.ModelError)


@reader
def shape_flags(count, rng, folder):
    def read(path):
        text = path.read_bytes().decode(errors="surrogateescape")
        with contextlib.suppress(ValueError):
            grammar.SHAPES.parse(text.replace(":", "x").replace("=", ":"))
        lower(network, input_shapes(network, *options.parse_profiles(None, None, [text])))

    network, whole = import_model(MODEL, None), b"image=1x3x12x12:2x3x12x12:4x3x12x12"
    return _refusals((damage.garbled(whole, rng) for _ in range(count)), folder, read, (click.BadParameter, tk.Error))


@reader
def models(count, rng, folder):
    """As far as the checked graph, past which nothing depends on the file."""

    def read(path):
        network = import_model(*read_model(path))
        lower(network, input_shapes(network, profiles[-1]))

    def samples():
        for _ in range(count):
            profile, whole = rng.choice(wholes)
            profiles.append(profile)
            yield damage.garbled(whole, rng)

    made = (case.make() for case in rng.sample(list(CASES.values()), min(len(CASES), count // 20 + 1)))
    wholes, profiles = [(net.profile, model.SerializeToString()) for net, model in made], []
    return _refusals(samples(), folder, read, tk.Error)
