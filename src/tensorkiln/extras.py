"""Checking for the optional packages of an extra."""

from __future__ import annotations

import importlib.util

from tensorkiln.errors import Error


def advice(extra: str) -> str:
    return f'Install the `{extra}` extra: in a clone of tensorkiln, run pip install ".[{extra}]"'


def require(*packages: str, extra: str, purpose: str, kind: type[Error] = Error) -> None:
    for package in packages:
        if importlib.util.find_spec(package) is None:
            raise kind(f"{purpose} needs the package {package}. {advice(extra)}")
