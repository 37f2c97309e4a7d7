import pytest

pytest.register_assert_rewrite("tests.cpp.samples", "tests.cpp.support")
