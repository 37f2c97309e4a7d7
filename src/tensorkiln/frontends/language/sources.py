"""From a hub name, a folder or a model of transformers to the network of a generation step, and its tokeniser."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from tensorkiln import extras
from tensorkiln.config import DEFAULT_CONTEXT, PRECISIONS, BuildConfig
from tensorkiln.errors import BuildError, Error, ModelError
from tensorkiln.frontends.language import genai, steps
from tensorkiln.frontends.language.calibration import text_batches
from tensorkiln.frontends.language.decoder import Decoder
from tensorkiln.generation.interface import DESCRIPTION_FILE, TOKENISER_FILE, Description, Vocabulary
from tensorkiln.interfaces import option
from tensorkiln.network.network import Network

_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_FILE_SUFFIXES = (".onnx", ".pt2", ".engine")
_PREFILL_TOKENS, _SHORTEST_CHUNK = 2048, 128
"""Of all the rows together, which bounds the memory of a run; and of one row."""


class LanguageModel(NamedTuple):
    name: str
    network: Network
    config: BuildConfig
    """With the profiles and the state."""
    extras: dict[str, bytes]


def is_language_model(source: Any) -> bool:
    """Whether it is a model of transformers, a folder with a configuration, or like OWNER/NAME and no path here."""
    if not isinstance(source, str | os.PathLike):
        transformers = sys.modules.get("transformers")
        return transformers is not None and isinstance(source, transformers.GenerationMixin)
    if any(os.path.isfile(Path(source, name)) for name in ("config.json", genai.CONFIG_FILE)):  # noqa: PTH113
        return True
    is_like_name = isinstance(source, str) and _HUB_NAME.fullmatch(source) and not source.endswith(_FILE_SUFFIXES)
    return bool(is_like_name) and not os.path.lexists(source)


def import_language_model(source: Any, config: BuildConfig) -> LanguageModel:
    for keyword, is_given in (("shapes", any(config.profiles)), ("bounds", config.bounds), ("state", config.state)):
        if is_given:
            raise BuildError(
                f"A language model takes no {option(keyword)}. Give {option('context')} and {option('max_batch')}."
            )
    extras.require("transformers", extra="transformers", purpose="Building a language model", kind=BuildError)
    is_stored = isinstance(source, str | os.PathLike)
    name, max_batch = os.fspath(source) if is_stored else type(source).__name__, config.max_batch or 1
    with _quietly(progress=config.progress):
        decoder = _decoder(name if is_stored else source, config, is_padded=max_batch > 1)
        tokeniser = _tokeniser(name) if is_stored else None
    context = _context(config, decoder.longest_context)
    chunk = min(context, max(_PREFILL_TOKENS // max_batch, _SHORTEST_CHUNK))
    description = Description(context, max_batch, chunk, _vocabulary(decoder, tokeniser))
    kept = {DESCRIPTION_FILE: description.encode()}
    kept |= {} if tokeniser is None else {TOKENISER_FILE: tokeniser.backend_tokenizer.to_str().encode()}
    config = dataclasses.replace(config, context=context, max_batch=max_batch, **steps.build_options(description))
    network = steps.generation_step(decoder, description)
    if config.calibration is not None:
        config = dataclasses.replace(
            config, calibration=text_batches(config.calibration, tokeniser, network, description)
        )
    return LanguageModel(Path(name).absolute().name, network, config, kept)


def _decoder(source: Any, config: BuildConfig, *, is_padded: bool) -> Decoder:
    if isinstance(source, str) and Path(source, genai.CONFIG_FILE).is_file():
        if is_padded:
            raise BuildError(
                "onnxruntime-genai's models take no padding on the left, which a batch of prompts needs. "
                f"Leave out {option('max_batch')}, or build from the model's hub name."
            )
        return genai.read_decoder(Path(source))
    has_ranges = config.calibration is not None or config.calibration_cache is not None or config.ranges
    if PRECISIONS[config.precision].bits == 8 and not has_ranges:
        raise BuildError(
            f"{option('precision', config.precision)} quantises activations too, so it needs a file of text as "
            f"{option('calibration')}. In its place, choose {option('weights', config.precision)}, which needs no data."
        )
    extras.require("torch", "onnxscript", extra="transformers", purpose="Exporting a language model", kind=BuildError)
    from tensorkiln.frontends.language import exporting

    if isinstance(source, str):
        with _loading(source):
            source = exporting.load_model(source)
    if getattr(source, "is_quantized", False):
        raise ModelError(
            "This checkpoint is already quantised. Build from the model that it was made from, with "
            f"{option('weights', 'int4')}."
        )
    _context(config, exporting.longest_context(source))  # A wrong one need not wait for the export.
    return exporting.export_decoder(source, config.precision, is_padded=is_padded)


def _context(config: BuildConfig, longest: int | None) -> int:
    if config.context is None:
        return min(longest or DEFAULT_CONTEXT, DEFAULT_CONTEXT)
    if longest and config.context > longest:
        raise BuildError(f"The model has {longest:,} positions, so {option('context')} can't be {config.context:,}.")
    return config.context


def _tokeniser(source: str) -> Any:
    import transformers

    if Path(source).is_dir() and not any(own.name.startswith(("tokenizer", "vocab")) for own in Path(source).iterdir()):
        return None
    with _loading(source):
        tokeniser = transformers.AutoTokenizer.from_pretrained(source, trust_remote_code=False)
    return tokeniser if hasattr(tokeniser, "backend_tokenizer") else None


def _vocabulary(decoder: Decoder, tokeniser: Any) -> Vocabulary:
    if tokeniser is None:
        return Vocabulary(decoder.vocabulary_size, decoder.stop_tokens)
    template = tokeniser.get_chat_template() if tokeniser.chat_template else None
    return Vocabulary(decoder.vocabulary_size, decoder.stop_tokens, template, tokeniser.special_tokens_map)


@contextlib.contextmanager
def _loading(source: str) -> Iterator[None]:
    try:
        yield
    except (Error, MemoryError):
        raise
    except Exception as error:  # Each library that reads a part of it has its own.
        reason = str(error).strip().partition("\n")[0].rstrip(".")
        if isinstance(error, OSError) and not Path(source).is_dir():
            raise ModelError(
                f"{source!r} is neither a path here nor a model that the hub gives: {reason}. "
                "Check the name and the network, and for a gated model run `hf auth login`. If it has ONNX files, "
                "get one with `hf download` and give its path."
            ) from error
        raise ModelError(f"transformers can't load {source!r} as a causal language model: {reason}.") from error


@contextlib.contextmanager
def _quietly(*, progress: bool) -> Iterator[None]:
    from transformers.utils import logging

    verbosity, hides_bars = logging.get_verbosity(), logging.is_progress_bar_enabled() and not progress
    logging.set_verbosity_error()
    if hides_bars:
        logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if hides_bars:
            logging.enable_progress_bar()
