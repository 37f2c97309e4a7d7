"""Compiled plugins in Python. Each test has a process of its own, as a library is never unloaded."""

import os
import sys

import numpy as np
import onnx
import pytest

from tensorkiln import trt
from tensorkiln.cli.options import run_plugins
from tensorkiln.errors import PluginError
from tests.cpp.building import call, program

MODEL = """<ir_version: 9, opset_import: ["": 19, "mine": 1]> g (float[4] x) => (float[4] left, float[n] taken) {
    doubled = mine.Times <factor = 2.0> (x)
    left, taken = mine.Skim <limit = 4.0> (doubled)
}"""
SCRIPT = """
import ctypes, sys
import numpy as np
import pytest
import tensorkiln as tk
import tensorkiln.trt as trt

registry = trt.get_plugin_registry()
assert not registry.all_creators
ctypes.CDLL(sys.argv[1])
[times] = registry.plugin_creator_list
assert (times.name, [field.name for field in times.field_names]) == ("Times", ["factor"])
with pytest.raises(tk.PluginError, match="createPlugin returned null"):
    times.create_plugin("times", trt.PluginFieldCollection())
handle = registry.load_library(sys.argv[1])
assert registry.get_creator("Times", "1") is times

builder = trt.Builder(logger := trt.Logger())
network, config = builder.create_network(), builder.create_builder_config()
assert trt.OnnxParser(network, logger).parse_from_file("model.onnx")
plugin = times.create_plugin("times", [trt.PluginField("factor", np.float32([-1]), trt.PluginFieldType.FLOAT32)])
network.mark_output(network.add_plugin_v2([network.get_output(1)], plugin).get_output(0))
config.builder_optimization_level = 0
open("engine", "wb").write(builder.build_serialized_network(network, config))
print([array.tolist() for array in tk.load("engine").run({"x": np.float32([1, 5, 2, 3])}).values()])

registry.deregister_library(handle)
assert registry.deregister_creator(times) and not registry.all_creators
with pytest.raises(tk.PluginError, match="no IPluginCreator for the plugin 'Times'.*load its library"):
    tk.load("engine").run({"x": np.float32([1, 5, 2, 3])})
"""


@pytest.fixture
def python(tmp_path):
    onnx.save(onnx.parser.parse_model(MODEL), tmp_path / "model.onnx")
    return lambda *words: call(sys.executable, *words, cwd=tmp_path, env=os.environ | {"TENSORKILN_DEVICE": "cpu"})


@pytest.fixture
def library():
    return program("plugin_library", "plain").with_suffix(".so")


def test_a_library_registers_its_plugins_however_it_is_loaded(python, library):
    assert python("-c", SCRIPT, library) == "[[2.0, 7.0, 4.0, 7.0], [10.0, 6.0], [-10.0, -6.0]]\n"


def test_commands_take_a_library(python, library, tmp_path):
    np.savez(tmp_path / "in.npz", x=np.float32([1, 5, 2, 3]))
    python("-m", "tensorkiln", "build", "model.onnx", "-o", "engine", "--device", "cpu", "--plugins", library)
    python("-m", "tensorkiln", "run", "engine", "--input", "in.npz", "-o", "out.npz", "--plugins", library)
    with np.load(tmp_path / "out.npz") as outputs:
        assert (outputs["left"].tolist(), outputs["taken"].tolist()) == ([2, 7, 4, 7], [10, 6])
    flags = ["--loadEngine=engine", f"--staticPlugins={library}", "--duration=0", "--warmUp=0"]
    assert "&&&& PASSED" in python("-m", "tensorkiln", "trtexec", *flags)


def test_a_library_for_nvidias_runtime_must_be_recompiled(tmp_path):
    (library := tmp_path / "libtheirs.so").write_bytes(b"\x7fELF\0libnvinfer.so.10\0getPluginRegistry\0")
    with pytest.raises(PluginError, match=r"built for NVIDIA's own runtime\. Recompile it"):
        run_plugins([str(library)])
    assert trt.get_plugin_registry().load_library(library) is None
