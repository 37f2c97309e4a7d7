"""The commands, on an engine with state."""

import json
import shlex

import numpy as np
import onnx
import pytest
from click.testing import CliRunner

import tensorkiln as tk
from tensorkiln.cli import command
from tests.support.stateful import STATE, assert_runs_match, genai_decoder, hub_decoder, tokens, wanted_outputs

pytestmark = pytest.mark.usefixtures("lasting_compilers")


def tensorkiln(line, exit_code=0):
    result = CliRunner().invoke(command, shlex.split(line))
    assert result.exit_code == exit_code, (result.output, result.exception)
    return result.output or str(result.exception)


@pytest.fixture
def decoder(tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    caplog.set_level("WARNING", "tensorkiln")  # So that it is put back after a command sets it.
    net, model = hub_decoder()
    onnx.save(model, "m.onnx")
    shapes = "--shape batch=1:1:2 --shape new=1:1:5 --shape past=0:6:12"
    tensorkiln(f"build m.onnx -o e --device cpu -O0 --state 'past*=present*' {shapes}")
    return net, model


def test_inspect_run_and_bench(decoder):
    net, model = decoder
    shown = " ".join(tensorkiln("inspect e").split())
    assert "State past_key_values.0.key = present.0.key float32[batch, 2, past, 16] axis 2 grows to 12" in shown
    assert json.loads(tensorkiln("inspect e --json"))["memory"]["state_bytes"] == 2 * 2 * 2 * 16 * 16 * 4
    np.savez("in", **(runs := tokens(net, 3))[0])
    tensorkiln("run e -i in.npz -o out.npz")
    assert_runs_match([dict(np.load("out.npz"))], wanted_outputs(tk.load("e"), model, runs))
    assert "State:   [1, 2, 6, 16] before each run" in tensorkiln("bench e --seconds 0")
    assert "[2, 2, 11, 16]" in tensorkiln("bench e --seconds 0 --layers --shape past=11 --shape batch=2")
    assert "past its capacity of 12" in tensorkiln("bench e --shape past=12", 1)
    assert "Use `tensorkiln bench`" in tensorkiln("trtexec --loadEngine=e", 1)
    tensorkiln(f"build m.onnx --device cpu -o again {shlex.join(tk.load('e')._bundle.plan.build_flags)}")
    assert tk.load("again").inspect()["state"] == tk.load("e").inspect()["state"]


def test_verify_compares_the_next_state_too(decoder):
    net, model = decoder
    assert "'present.0.value': " in tensorkiln("verify m.onnx --engine e")
    np.savez("fresh", **tokens(net, 3)[0])
    np.savez("later", **net.feeds()[1])
    for name in ("fresh", "later"):
        assert "The engine matches" in tensorkiln(f"verify m.onnx --engine e -i {name}.npz")
    model.graph.initializer[0].raw_data = bytes(len(model.graph.initializer[0].raw_data))
    errors = tk.verify(model, tk.load("e")).errors
    assert errors["present.0.value"] < 1e-5 < errors["present.0.key"]
    net, model = genai_decoder(do_rotary=1)
    for state in (STATE, None):
        assert tk.verify(model, shapes=net.profile, state=state, device="cpu", optimization_level=0).passed


def test_state_is_not_served_and_a_wrong_flag_is_explained(decoder):
    payload = pytest.importorskip("tensorkiln.ray.engine_payload")
    with pytest.raises(tk.EngineError, match="keeps state from run to run"):
        payload.Model("e", device=None, plugins=(), batch_size=None, vouched=True)
    assert "should be like 'past*=present*'" in tensorkiln("build m.onnx -o e --state past", 2)
