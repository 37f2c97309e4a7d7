"""These tests are collected only when their folder is named, as `make test-windows` does."""

import pytest

from tests.windows.wine import PYTHON, run, running, windows_path

__all__ = ["windows_path"]


@pytest.fixture(scope="session")
def windows_python():
    """The path of a python.exe that imports tensorkiln from this tree."""
    if not PYTHON.exists():
        pytest.fail("There is no Windows Python yet. Run these tests with `make test-windows`.", pytrace=False)
    return PYTHON


@pytest.fixture(scope="session")
def wine(tmp_path_factory):
    """`wine(program, *arguments, env=None, cwd=None)` gives a CompletedProcess. `env` adds variables."""
    cache = {"TENSORKILN_CACHE_DIR": windows_path(tmp_path_factory.mktemp("wine") / "caché de 模型")}
    with running():
        yield lambda program, *arguments, env=None, cwd=None: run(program, *arguments, env=cache | (env or {}), cwd=cwd)
