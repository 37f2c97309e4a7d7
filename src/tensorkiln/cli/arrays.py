"""Reading and writing named arrays as NumPy files."""

from __future__ import annotations

import tokenize
import zipfile
import zlib
from collections.abc import Mapping, Sequence

import numpy as np

from tensorkiln import files
from tensorkiln.dtypes import Array, DType
from tensorkiln.errors import Error, InputError
from tensorkiln.runtime.engine import TensorInfo

_DAMAGE = (ValueError, EOFError, NotImplementedError, zipfile.BadZipFile, zlib.error, tokenize.TokenError)


def read_inputs(path: str, inputs: Sequence[TensorInfo]) -> dict[str, Array]:
    """The arrays of an .npz by name; or the array of an .npy, for an engine with one input."""
    if found := files.stand_in_at(path):
        raise InputError(f"{path!r} is {found}.")
    try:
        loaded = np.load(path, allow_pickle=False)
        if isinstance(loaded, np.ndarray):
            if len(inputs) != 1:
                raise InputError(f"{path!r} holds one array, but the engine has {len(inputs)} inputs. Give an .npz.")
            arrays = {inputs[0].name: loaded}
        else:
            with loaded:
                arrays = dict(loaded)
    except OSError as error:
        raise InputError(f"Can't read the inputs {path!r}: {files.explain(error)}. Check the path.") from None
    except _DAMAGE:
        raise InputError(f"{path!r} is not a whole .npz or .npy file of numbers. Write it with numpy.savez.") from None
    for info in inputs:
        # NumPy's files can only say of bfloat16 that it is two bytes.
        if info.dtype == DType.BFLOAT16.value and getattr(arrays.get(info.name), "dtype", None) == "V2":
            arrays[info.name] = arrays[info.name].view(DType.BFLOAT16.numpy)
    return arrays


def check_destination(path: str) -> None:
    with files.writing("the outputs", path, Error):
        files.check_writable(path)


def write_outputs(path: str, outputs: Mapping[str, Array]) -> None:
    """As `numpy.savez` would, which can't take every name as a keyword."""
    if odd := [name for name in outputs if "\0" in name]:
        raise Error(f"The name of output {odd[0]!r} has a NUL, which an .npz can't hold. Rename it in the model.")
    with (
        files.writing("the outputs", path, Error),
        files.replacing(path) as stream,
        zipfile.ZipFile(stream, "w") as archive,
    ):
        for name, array in outputs.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array, allow_pickle=False)
