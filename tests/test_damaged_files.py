"""A short, seeded run of `make fuzz` over the readers."""

import random

import pytest

from tests.fuzz.readers import READERS

pytestmark = pytest.mark.usefixtures("lasting_compilers")

THOSE_THAT_BUILD = ("tactic_files", "calibration_caches")


@pytest.mark.parametrize("name", READERS)
def test_damage_gets_a_clean_error_or_the_right_answer(name, tmp_path):
    count = 30 if name in THOSE_THAT_BUILD else 300
    assert READERS[name](count, random.Random(0), tmp_path) > count / 4
