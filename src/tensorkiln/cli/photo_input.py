"""A photo as an engine's input. Reading one needs Pillow, which running an engine otherwise does not."""

from __future__ import annotations

import importlib.util
from pathlib import Path

import numpy as np

from tensorkiln import files, photos
from tensorkiln.dtypes import Array, DType
from tensorkiln.errors import InputError
from tensorkiln.photos import Preprocess
from tensorkiln.runtime.engine import Engine


def is_photo(path: str) -> bool:
    if Path(path).suffix.lower() in (".npy", ".npz") or importlib.util.find_spec("PIL") is None:
        return False
    return Path(path).suffix.lower() in photos.suffixes() or photos.is_recognised(Path(path))


def read_photo(path: str, engine: Engine, preprocess: str | None) -> dict[str, Array]:
    """It is repeated to fill the least batch that the engine takes."""
    report = engine.inspect()
    if len(report["inputs"]) != 1:
        raise InputError(f"A photo fills one input, but the engine has {len(report['inputs'])}. Give an .npz.")
    (port,) = report["inputs"]
    own = port["preprocess"]
    if own is not None and preprocess is not None:
        raise InputError(f"This engine preprocesses its frames itself, with {own}. Leave out --preprocess.")
    if own is None and preprocess is None:
        raise InputError(
            "A photo must be prepared as the model expects. Build the engine with --frames, or say how here; for most "
            f"ImageNet models, that is --preprocess {photos.IMAGENET}"
        )
    steps, dtype, shape = Preprocess.parse(str(own or preprocess)), DType(port["dtype"]), tuple(port["opt"])
    if own is None:
        steps.check(port["name"], dtype, shape)
    if found := files.stand_in_at(path):
        raise InputError(f"{path!r} is {found}.")
    try:
        sample = steps.read(Path(path), dtype, shape) if own is None else steps.read_frame(Path(path), shape[3])
    except (OSError, ValueError) as error:
        reason = files.explain(error) if isinstance(error, OSError) else error
        raise InputError(f"Can't read the photo {path!r}: {reason}.") from None
    return {port["name"]: np.stack([sample.astype(dtype.numpy)] * max(port["min"][0], 1))}
