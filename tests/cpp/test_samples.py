"""The samples, under the sanitizers on the CPU, and as a user builds them on a card."""

import os
import sys
from pathlib import Path

import pytest

from tests.cpp import samples
from tests.cpp.building import call, installed, program
from tests.support import targets


@pytest.mark.parametrize("device", ["cpu", targets.CARD])
@pytest.mark.parametrize("check", samples.ALL)
def test_sample(check, device, tmp_path):
    """They find Python by the `tensorkiln` on PATH."""
    settings = {"TENSORKILN_DEVICE": device, "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}

    def run(name, *arguments):
        path = (
            program(f"sample_{name}")
            if device == "cpu"
            else installed(samples=True).with_name("build") / f"bin/sample_{name}"
        )
        printed = call(path, *arguments, cwd=tmp_path, env=os.environ | settings)
        assert ("GPU" in printed) == (device == "cuda" and name != "run")
        return printed

    check(run, tmp_path)
