"""The Python package on a Windows Python, installed as a user would, in a folder whose name code page 1252 lacks."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pip
import pytest

import tensorkiln as tk
from tensorkiln.backends.cpu.isa import INSTRUCTION_SETS
from tensorkiln.runtime import cpu
from tests.support.onnx_models import Net, assert_matches, reference
from tests.support.tiny_drivers import compile_driver
from tests.windows.wine import FOLDER, ROOT, windows_path

NET = Net()
_IMAGE = NET.input(("batch", 1, 2, 8), 3, 48, 48, name="图 é")
MODEL = NET.model(NET.Softmax(NET.Relu(NET.conv(_IMAGE, 3, 32, 3, 3, name="卷积"), name="é"), axis=1, name="结果"))
INPUTS = {_IMAGE: NET.sample((8, 3, 48, 48))}
SHAPE = "图 é=1x3x48x48:2x3x48x48:8x3x48x48"
CODE_PAGE = {"PYTHONIOENCODING": ""}


def checked(result, code=0):
    assert result.returncode == code, result.stdout + result.stderr
    assert "Traceback" not in result.stderr
    return result


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("windows") / "José's 模型 (1)"
    folder.mkdir()
    onnx.save(MODEL, folder / "le modèle.onnx")
    np.savez(folder / "输入.npz", **INPUTS)
    tk.build(MODEL, device="cpu", shapes=NET.profile, optimization_level=0).save(folder / "from linux.engine")
    return folder


@pytest.fixture(scope="module")
def scripts(wine, windows_python, folder):
    """The programs of a virtual environment that has tensorkiln's wheel."""
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", folder], cwd=ROOT, check=True)
    (wheel,) = folder.glob("*.whl")
    checked(wine(windows_python, "-m", "venv", "--without-pip", "--system-site-packages", "venv", cwd=folder))
    install = [windows_path(Path(pip.__file__).parent), "--isolated", "install", "--no-index", "--no-deps"]
    checked(wine(folder / "venv/Scripts/python.exe", *install, "--no-compile", windows_path(wheel)))
    return folder / "venv/Scripts"


@pytest.fixture
def tensorkiln(wine, scripts, folder):
    def run(*arguments, code=0, env=None):
        return checked(wine(scripts / "tensorkiln.exe", *arguments, env=env, cwd=folder), code)

    return run


@pytest.fixture
def python(wine, scripts, folder):
    """Runs a script, and gives what it prints."""
    return lambda script: checked(wine(scripts / "python.exe", "-c", script, cwd=folder)).stdout


def test_an_engine_built_there_is_right_on_both_systems(tensorkiln, folder):
    model, engine = (windows_path(folder / name) for name in ("le modèle.onnx", "引擎 1.engine"))
    built = tensorkiln("build", model, "-o", engine, "--shape", SHAPE, "-O", "1", "--verbose")
    assert "Building for the CPU" in built.stderr
    assert "skipped" not in built.stderr
    assert "warning" not in built.stderr
    tensorkiln("run", engine, "--input", "输入.npz", "--output", "输出.npz")
    outputs = dict(np.load(folder / "输出.npz"))
    assert_matches(outputs, reference(MODEL)(INPUTS), 1e-4)
    on_linux = tk.load(folder / "引擎 1.engine")
    assert_matches(on_linux.run(INPUTS), outputs, 0)
    assert all(kernel["time_us"] for kernel in on_linux.inspect()["kernels"])


def test_an_engine_built_on_linux_gives_the_same_bits_on_many_threads(python, folder):
    python("""
import numpy as np, tensorkiln as tk
engine, inputs = tk.load("from linux.engine", threads=8), dict(np.load("输入.npz"))
np.save("runs.npy", [engine.run(inputs)["结果:0"] for _ in range(20)])
""")
    wanted = tk.load(folder / "from linux.engine").run(INPUTS)["结果:0"]
    assert {run.tobytes() for run in np.load(folder / "runs.npy")} == {wanted.tobytes()}


def test_it_sees_the_same_processor_as_linux(python):
    features = sorted({feature for isa in INSTRUCTION_SETS for feature in isa.features} | {"ASIMD", "ASIMDDP"})
    script = f"from tensorkiln.runtime.cpu import *; print(processor_name()); print(*missing_features({features}))"
    name, missing = python(script).splitlines()
    assert missing.split() == cpu.missing_features(features)
    assert {"ASIMD", "ASIMDDP"} <= set(missing.split())
    assert name.startswith(cpu.processor_name().partition(" (family")[0])


def test_letters_that_the_code_page_lacks_are_spelled_out(tensorkiln):
    assert r"\u56fe \xe9" in tensorkiln("inspect", "from linux.engine", env=CODE_PAGE).stdout


def test_a_suggested_command_is_quoted_for_windows(tensorkiln):
    assert '--shape "图 é=1x3x48x48"' in tensorkiln("build", "le modèle.onnx", code=1).stderr


def test_quoted_arguments_arrive_whole(python):
    arguments = ["plain", "", "two words", "a&b|c^(d)", "sm_75,cpu", 'say "so"', 'back\\"slash', "C:\\a folder\\"]
    script = f"""
import subprocess, sys
from tensorkiln import shell
subprocess.run(shell.join([sys.executable, "-c", "import sys; print(sys.argv[1:])", *{arguments}]), shell=True)
"""
    assert python(script) == f"{arguments}\n"


def test_a_file_that_is_open_is_replaced_once_it_is_closed_or_else_kept(python, folder):
    printed = python("""
import threading, tensorkiln as tk
engine = tk.load("from linux.engine")
def save(path):
    try:
        engine.save(path)
        print("saved")
    except tk.EngineError as error:
        print(error)
with open("held.engine", "wb", buffering=0) as held:
    held.write(b"earlier")
    save("held.engine")
    print(open("held.engine", "rb").read())
    threading.Timer(0.1, held.close).start()
    save("held.engine")
save("at 12:00.engine")
save("NUL")
""").splitlines()
    assert "another program has it open" in printed[0]
    assert printed[1:3] == ["b'earlier'", "saved"]
    assert "a file's name can't hold any of" in printed[3]
    assert "Can't write the engine to 'NUL'" in printed[4]
    assert (folder / "held.engine").read_bytes() == (folder / "from linux.engine").read_bytes()
    assert not list(folder.glob(".*"))


def test_paths_are_told_apart_as_windows_does(tensorkiln):
    result = tensorkiln("build", "le modèle.onnx", "-o", "same", "--save-tactics", "SAME", code=1)
    assert "would both be 'same'" in result.stderr
    assert "it is a folder" in tensorkiln("inspect", "venv", code=1).stderr


def test_workers_carry_any_bytes_and_may_hang_or_crash(python):
    printed = python("""
import faulthandler, os, tempfile, time
from tensorkiln.tuning.workers.pool import Job, Pool
pool, data = Pool(1), bytes(range(256)) * 1000 + b"\\r\\n"
def call(function, *arguments, deadline_s=60):
    return pool.run(Job(function, arguments, deadline_s))
print(call(bytes, data) == data)
folder = call(tempfile.gettempdir)
call(os.chdir, folder)
print(call(time.sleep, 600, deadline_s=1).reason)
print(call(faulthandler._read_null).reason)
print(call(abs, -1))
pool.close()
print(os.path.exists(folder))
""").splitlines()
    assert printed[:2] == ["True", "it did not finish in 1 s"]
    assert "access violation" in printed[2]
    assert printed[3:] == ["1", "False"]


def test_a_program_under_the_shim_finds_tensorrt_and_trtexec(tensorkiln, scripts, folder):
    INPUTS[_IMAGE][:1].tofile(folder / "one 图.bin")
    flags = ["--loadEngine=from linux.engine", f"--loadInputs=图 é:{windows_path(folder / 'one 图.bin')}"]
    flags += ["--iterations=2", "--duration=0", "--warmUp=0", "--exportOutput=输出.json"]
    script = f"""
import subprocess, sys, tensorrt as trt
trt.Logger().log(trt.Logger.ERROR, "图 " + sys.argv[1])
subprocess.run(["trtexec", *{flags}], check=True)
sys.exit(7)
"""
    command = [windows_path(scripts / "python.exe"), "-c", script, "*.onnx"]
    lines = tensorkiln("shim", "--trt", "8", "--", *command, code=7, env=CODE_PAGE).stdout.splitlines()
    assert lines[0].endswith(r"[TRT] [E] \u56fe *.onnx")
    assert lines[-1].startswith("&&&& PASSED TensorRT.trtexec [TensorRT v8601]")
    (output,) = json.loads((folder / "输出.json").read_bytes())
    np.testing.assert_allclose(output["values"], reference(MODEL)(INPUTS)["结果:0"][0].ravel(), rtol=1e-3)


def test_without_an_installed_command_trtexec_is_a_batch_file(wine, windows_python):
    assert "--loadEngine=FILE" in checked(wine(windows_python, "-m", "tensorkiln", "shim", "trtexec", "--help")).stdout


def test_the_doctor_finds_a_healthy_machine(tensorkiln):
    report = json.loads(tensorkiln("doctor", "from linux.engine", "--json").stdout)
    found = {finding["check"]: finding for finding in report["checks"]}
    assert [name for name, finding in found.items() if finding["status"] != "ok"] == ["driver", "triton"]
    assert found["cache"]["facts"]["folder"].endswith("caché de 模型")
    assert found["llvmlite"]["files"][0].endswith("llvmlite.dll")
    assert {"trial cpu", "engine"} <= set(found)


def test_the_driver_is_loaded_from_system32_only(python, folder):
    library = compile_driver(folder / "nvcuda.dll", "x86_64-w64-mingw32-gcc")
    printed = python("""
import os
from tensorkiln.cli.doctor import probes
os.environ["PATH"] = os.getcwd() + ";" + os.environ["PATH"]
os.add_dll_directory(os.getcwd())
print(probes.load_driver().summary)
""")
    assert printed.startswith("No NVIDIA driver is installed")
    installed = shutil.move(library, FOLDER / "prefix/drive_c/windows/system32/nvcuda.dll")
    try:
        printed = python("from tensorkiln.cli.doctor import probes; print(probes.start_driver())")
    finally:
        installed.unlink()
    assert "cuda:0 is Tiny GPU, sm_86" in printed
    assert r"c:\\windows\\system32\\nvcuda.dll" in printed.lower()
