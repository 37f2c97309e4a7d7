"""The `.wts` weights files of tensorrtx.

A file is text: the number of tensors, and then for each its name, its number of elements, and each element as the
bits of a float32 in hexadecimal. Any whitespace separates them, and there are no shapes.
"""

from __future__ import annotations

import codecs
import io
import itertools
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from tensorkiln import files
from tensorkiln.dtypes import Array
from tensorkiln.errors import ModelError

_CHUNK_CHARACTERS = 1 << 20
_LONGEST_COUNT = 18


def read_wts(path: files.PathLike) -> dict[str, Array]:
    """Each tensor as a flat float32 array. Raises ModelError if the file can't be read or is damaged."""
    if found := files.stand_in_at(path):
        raise ModelError(f"{str(path)!r} is {found}.")
    try:
        with Path(path).open("rb") as file:
            # PowerShell's redirection writes UTF-16.
            is_wide = file.peek(2)[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
            with io.TextIOWrapper(file, "utf-16" if is_wide else "utf-8-sig") as text:
                return _tensors(_words(text))
    except OSError as error:
        raise ModelError(f"The weights file {str(path)!r} can't be read: {error.strerror}.") from None
    except ValueError as error:
        problem = "it is not text" if isinstance(error, UnicodeError) else error
        raise ModelError(f"{str(path)!r} is not a whole .wts file: {problem}. Write it again.") from None


def _words(text: io.TextIOBase) -> Iterator[str]:
    """In chunks, as one line can be hundreds of megabytes."""
    unfinished = ""
    while chunk := text.read(_CHUNK_CHARACTERS):
        words = (unfinished + chunk).split()
        unfinished = "" if chunk[-1].isspace() else words.pop()
        yield from words
    yield from unfinished.split()


def _count(word: str | None, subject: str) -> int:
    if word is None or not word.isdecimal() or len(word) > _LONGEST_COUNT:
        raise ValueError(f"{subject} should come next, but " + ("it ends" if word is None else f"{word[:40]!r} does"))
    return int(word)


def _tensors(words: Iterator[str]) -> dict[str, Array]:
    total = _count(next(words, None), "the number of tensors")
    tensors: dict[str, Array] = {}
    for name in itertools.islice(words, total):
        if name in tensors:
            raise ValueError(f"it has two tensors named {name!r}")
        after = f" (after {next(reversed(tensors))!r})" if tensors else ""
        count = _count(next(words, None), f"the number of elements in {name[:200]!r}{after}")
        tensors[name] = _elements(itertools.islice(words, count), name)
        if tensors[name].size < count:
            raise ValueError(f"it ends after {tensors[name].size} of the {count} elements of {name!r}")
    if len(tensors) < total:
        raise ValueError(f"it ends after {len(tensors)} of its {total} tensors")
    if (extra := next(words, None)) is not None:
        raise ValueError(f"it goes on with {extra[:40]!r} after its {total} tensors")
    return tensors


def _elements(words: Iterator[str], name: str) -> Array:
    def bits(word: str) -> int:
        try:
            number = int(word, 16)
        except ValueError:
            number = -1
        if not 0 <= number < 1 << 32:
            raise ValueError(f"{name!r} has {word[:40]!r} where a float32 in hexadecimal should be")
        return number

    return np.fromiter(map(bits, words), np.uint32).view(np.float32)
