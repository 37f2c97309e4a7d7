"""The C++ library and its samples, from mingw, under wine. They build through the Windows Python."""

import pytest

import tensorkiln as tk
from tests.cpp import samples
from tests.cpp.building import program
from tests.cpp.support import Job, assert_identical, in_order
from tests.suite import control, convolutions, indexing  # noqa: F401
from tests.suite.catalogue import CASES
from tests.windows.wine import windows_path


@pytest.fixture
def folder(tmp_path):
    (folder := tmp_path / "José's 模型 (1)").mkdir()
    return folder


@pytest.mark.parametrize("check", samples.ALL)
def test_sample(check, wine, windows_python, folder):
    def run(name, *paths):
        settings = {"TENSORKILN_PYTHON": windows_path(windows_python)}
        done = wine(program(f"sample_{name}", "windows"), *map(windows_path, paths), env=settings, cwd=folder)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    check(run, folder)


@pytest.mark.parametrize(
    ("python", "said"), [("", "Can't start 'tensorkiln'"), (r"C:\windows\system32\hostname.exe", "before it answered")]
)
def test_without_python_there_is_no_builder(python, said, wine):
    done = wine(program("sample_plugin", "windows"), env={"TENSORKILN_PYTHON": python})
    assert done.returncode == 1
    assert said in done.stderr


def test_engines_from_linux_give_the_same_bits(wine, folder):
    job, wanted = Job(), []
    for name in ("residual_block", "compress_and_unique", "deep_and_narrow"):
        net, model = CASES[name].make()
        engine = tk.build(model, device="cpu", shapes=net.profile, bounds=net.bounds, optimization_level=0)
        engine.save(path := folder / f"{name} é.engine")
        job.load(windows_path(path))
        for inputs in net.feeds():
            job.run(in_order(path, inputs), threads=3)
            wanted += [engine.run(inputs)] * 3
    runner = program("runner", "windows")
    results = job.results(start=lambda own: wine(runner, "job", "results", cwd=own).check_returncode())
    for got, expected in zip((own for own in results if not isinstance(own, str)), wanted, strict=True):
        assert_identical(got, expected)
    assert runner.with_name("tensorkiln.dll").stat().st_size < 2_000_000
