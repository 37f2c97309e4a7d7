"""Advice is spelled for the interface in use."""

import dataclasses

import onnx
import pytest
from click.testing import CliRunner

import tensorkiln as tk
import tensorkiln.trt as trt
from tensorkiln import interfaces
from tensorkiln.cli import command
from tensorkiln.cli.trtexec import flags
from tensorkiln.config import BuildConfig
from tensorkiln.interfaces import Interface, option, using
from tests.support.onnx_models import Net, small_network
from tests.trt import support


@pytest.mark.parametrize(
    ("interface", "level", "sources"),
    [
        (Interface.PYTHON, "optimization_level=0", "tactic_sources='-chains'"),
        (Interface.COMMAND_LINE, "--optimization-level 0", "--tactic-sources=-chains"),
        (Interface.TRTEXEC, "--builderOptimizationLevel=0", "`tensorkiln build --tactic-sources=-chains`"),
        (Interface.TENSORRT, "config.builder_optimization_level = 0", "`tensorkiln build --tactic-sources=-chains`"),
    ],
)
def test_spellings(interface, level, sources):
    with using(interface):
        assert (option("optimization_level", 0), option("tactic_sources", "-chains")) == (level, sources)
    assert interfaces.current() is Interface.PYTHON


def test_every_spelling_is_an_option_that_exists():
    known = {flag for parameter in command.commands["build"].params for flag in parameter.opts}
    keywords = {key.partition("=")[0] for key in (*interfaces._FLAGS, *interfaces._TENSORRT_SPELLINGS)}
    assert keywords <= {field.name for field in dataclasses.fields(BuildConfig)}
    with using(Interface.COMMAND_LINE):
        assert set(map(option, keywords)) <= known
    listed = " ".join(flags.help_lines())
    for flag, _ in interfaces._TENSORRT_SPELLINGS.values():
        assert flag.split()[0].partition("=")[0] in listed


def test_one_fault_from_three_interfaces(tmp_path, monkeypatch):
    monkeypatch.setenv("TENSORKILN_DEVICE", "cpu")
    _, model = small_network()
    onnx.save(model, path := tmp_path / "model.onnx")
    with pytest.raises(tk.BuildError, match="Give sample inputs with `calibration`") as caught:
        tk.build(model, device="cpu", precision="int8", shapes={"image": (1, 3, 12, 12)})
    assert "--" not in str(caught.value)
    line = ["build", str(path), "--device", "cpu", "--precision", "int8", "--shape", "image=1x3x12x12"]
    assert "Give sample inputs with --calibration" in str(CliRunner().invoke(command, line).exception)
    builder, network, config = support.start(trt)
    assert trt.OnnxParser(network, builder.logger).parse_from_file(path)
    profile = builder.create_optimization_profile()
    profile.set_shape("image", *[(1, 3, 12, 12)] * 3)
    config.add_optimization_profile(profile)
    config.set_flag(trt.BuilderFlag.INT8)
    assert builder.build_serialized_network(network, config) is None
    assert "Set config.int8_calibrator" in builder.logger.errors


def test_many_unsupported_nodes_take_a_line_for_each_operator():
    net = Net()
    x = net.Rare(net.input(2), name="rare")
    for number in range(40):
        x = net.Common(x, name=f"n{number}")
    with pytest.raises(tk.ModelError) as caught:
        tk.build(net.model(x), device="cpu")
    assert str(caught.value).splitlines()[1:-1] == [
        "  40 x Common: the operator is not supported ('n0', 'n1', 'n2', ...)",
        "  1 x Rare: the operator is not supported ('rare')",
    ]
    builder, network, _ = support.start(trt)
    parser = trt.OnnxParser(network, builder.logger)
    assert not parser.parse(net.model(x).SerializeToString())
    assert (parser.num_errors, len(builder.logger.records)) == (41, 2)
    assert builder.logger.errors.endswith("(40 x Common: 'n0', 'n1', 'n2', ...)")
