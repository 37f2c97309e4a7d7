"""`tk.build` and the command line have the options and defaults of `BuildConfig`."""

import dataclasses
import inspect

import tensorkiln as tk
from tensorkiln.cli import command
from tensorkiln.config import BuildConfig

DEFAULTS = dataclasses.asdict(BuildConfig())


def test_build_has_the_configurations_defaults():
    keywords = {name: own.default for name, own in inspect.signature(tk.build).parameters.items()}
    del keywords["model"], keywords["example_inputs"]
    assert keywords.items() <= DEFAULTS.items()


def test_so_does_the_command():
    given = command.commands["build"].make_context("build", ["model.onnx"]).params
    assert given.keys() - DEFAULTS.keys() == {"model", "output", "plugins", "verbose", "quiet"}
    differing = {name: given[name] for name in given.keys() & DEFAULTS.keys() if given[name] != DEFAULTS[name]}
    assert differing == {
        "shapes": [{}],
        "frames": [{}],
        "io_types": {},
        "bounds": {},
        "layer_precisions": {},
        "ranges": {},
    }
