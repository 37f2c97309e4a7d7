import pytest


@pytest.fixture(autouse=True)
def on_the_cpu(monkeypatch, lasting_compilers):
    monkeypatch.setenv("TENSORKILN_DEVICE", "cpu")
