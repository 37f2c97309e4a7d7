"""`tensorkiln.generate`: prompts in, continuations out."""

from __future__ import annotations

import functools
import logging
import numbers
import weakref
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from tensorkiln import extras, files
from tensorkiln.errors import EngineError, InputError
from tensorkiln.generation import decoding
from tensorkiln.generation.interface import DESCRIPTION_FILE, TOKENISER_FILE, Description
from tensorkiln.interfaces import check_count, option
from tensorkiln.runtime.context import Context
from tensorkiln.runtime.engine import Engine, load

if TYPE_CHECKING:
    from tensorkiln.generation.tokeniser import Tokeniser

log = logging.getLogger(__name__)

_RUNS_AHEAD_OF_A_GPU = 2


def generate(
    engine: Engine | files.PathLike,
    prompt: Any,
    *,
    max_tokens: int | None = None,
    chat: bool = False,
    temperature: float | None = None,
    top_k: int | None = None,
    top_p: float | None = None,
    seed: int | None = None,
    stop_tokens: Collection[int] | None = None,
    stream: bool = False,
) -> Any:
    """Continue a prompt with a language model's engine. Any number of threads may call it.

    Args:
        prompt: text, a chat as a list of {"role": ..., "content": ...}, or a list of token ids; or a list of such
            prompts, of any lengths. Ids give ids, the others give text, and a list gives a list.
        max_tokens: the most new tokens. The default is as many as the engine's context has room for.
        chat: whether text is a user's message, to be put in the model's chat template.
        temperature: 0 is greedy. That is the default, unless `top_k` or `top_p` is given; then it is 1.
        top_k: draw only from this many of the likeliest tokens.
        top_p: draw only from the fewest of those whose probabilities add up to this.
        seed: makes the draws repeatable.
        stop_tokens: the ids that end a continuation, and are left out of it. The default is the model's own.
        stream: whether to return an iterator of pieces as they come. For a list of prompts it gives (index, piece).

    Raises:
        EngineError: the engine is not a language model's.
        InputError: a prompt or a setting is wrong, or a prompt does not fit in the context.
    """
    sampling = decoding.Sampling(temperature, top_k, top_p, seed)
    check_count("max_tokens", max_tokens, 0, InputError)
    engine = engine if isinstance(engine, Engine) else load(engine)
    model = _models.get(engine) or _models.setdefault(engine, _Model(engine))
    prompt = _plain(prompt)
    is_batch = isinstance(prompt, list) and (not prompt or isinstance(prompt[0], str | list))
    given = prompt if is_batch else [prompt]
    given = [[{"role": "user", "content": own}] if chat and isinstance(own, str) else own for own in given]
    prompts = [model.encode(own) for own in given]
    readers = [model.reader(own, tokens) for own, tokens in zip(given, prompts, strict=True)]
    stops = _stops(model.description.vocabulary.stop_tokens if stop_tokens is None else stop_tokens)
    tokens = model.continuations(engine, prompts, sampling, max_tokens, stops)
    pieces = ((row, piece) for row, token in tokens if (piece := readers[row](token)))
    if stream:
        return pieces if is_batch else (piece for _, piece in pieces)
    results: list[Any] = [[] if _is_ids(own) else "" for own in given]
    for row, piece in pieces:
        results[row] += piece
    return results if is_batch else results[0]


class _Model:
    """What is kept with an engine between calls: its tokeniser, and idle contexts with their CUDA graphs."""

    def __init__(self, engine: Engine) -> None:
        self._extras = engine._bundle.extras
        if DESCRIPTION_FILE not in self._extras:
            raise EngineError(
                f"The engine of {engine._bundle.plan.model!r} is not a language model's, so it can't generate. Build "
                "one from a hub name or a model's folder, such as HuggingFaceTB/SmolLM2-135M-Instruct."
            )
        self.description = Description.decode(self._extras[DESCRIPTION_FILE])
        self._idle: list[Context] = []

    @functools.cached_property
    def _tokeniser(self) -> Tokeniser:
        if TOKENISER_FILE not in self._extras:
            raise InputError(
                "This engine has no tokeniser. Give token ids to `tensorkiln.generate`, or build it from a hub name "
                "or a folder that has a tokenizer.json."
            )
        extras.require("tokenizers", "jinja2", extra="text", purpose="A prompt in text")
        from tensorkiln.generation.tokeniser import Tokeniser

        return Tokeniser(self._extras[TOKENISER_FILE], self.description.vocabulary)

    def encode(self, prompt: Any) -> list[int]:
        if isinstance(prompt, str):
            tokens = self._tokeniser.encode(prompt)
        elif _is_ids(prompt):
            tokens = prompt
        elif isinstance(prompt, list) and all(isinstance(message, Mapping) for message in prompt):
            tokens = self._tokeniser.encode_chat(prompt)
        else:
            raise InputError(f"A prompt is text, a list of messages or a list of token ids, not {prompt!r:.60}.")
        size, context = self.description.vocabulary.size, self.description.context
        if not tokens:
            raise InputError("The prompt is empty. Give at least one token.")
        if outside := [token for token in tokens if not 0 <= token < size]:
            raise InputError(f"The prompt has the token id {outside[0]}, but the model's go from 0 to {size - 1}.")
        if len(tokens) >= context:
            raise InputError(
                f"The prompt has {len(tokens):,} tokens, which leaves no room in this engine's context of {context:,}. "
                f"Shorten it, or build the engine with a larger {option('context')}."
            )
        return tokens

    def reader(self, prompt: Any, tokens: Sequence[int]) -> Callable[[int], str | list[int]]:
        """From each new token to the piece of the result that it completes."""
        if _is_ids(prompt):
            return lambda token: [token]
        from tensorkiln.generation.tokeniser import Detokeniser

        return Detokeniser(self._tokeniser, tokens if isinstance(prompt, str) else ()).add

    def continuations(
        self,
        engine: Engine,
        prompts: Sequence[Sequence[int]],
        sampling: decoding.Sampling,
        max_tokens: int | None,
        stops: Collection[int],
    ) -> Iterator[tuple[int, int]]:
        """As many prompts at a time as the engine takes."""
        description = self.description
        try:
            context = self._idle.pop()
        except IndexError:
            context = engine.context()
        ahead = 0 if engine.device.startswith("cpu") else _RUNS_AHEAD_OF_A_GPU
        try:
            for first in range(0, len(prompts), description.max_batch):
                batch = prompts[first : first + description.max_batch]
                room = description.context - max(map(len, batch))
                if max_tokens is not None and max_tokens > room:
                    log.warning("The context of %d tokens has room for only %d new ones.", description.context, room)
                count = room if max_tokens is None else min(max_tokens, room)
                settings = sampling.inputs(description.vocabulary.size, first)
                for row, token in decoding.continuations(context, description, batch, settings, count, stops, ahead):
                    yield first + row, token
        finally:
            self._idle.append(context)


_models = weakref.WeakKeyDictionary[Engine, _Model]()


def _stops(tokens: Any) -> frozenset[int]:
    """One id will do, as that is what a configuration's `eos_token_id` often is."""
    tokens = _plain(tokens)
    ids = list(map(_plain, tokens)) if isinstance(tokens, Collection) and not isinstance(tokens, str) else [tokens]
    if not _is_ids(ids):
        raise InputError(f"{option('stop_tokens')} must be token ids, not {tokens!r:.60}.")
    return frozenset(ids)


def _plain(prompt: Any) -> Any:
    """With lists in the place of tuples, arrays and tensors."""
    if hasattr(prompt, "tolist"):
        return prompt.tolist()
    return list(map(_plain, prompt)) if isinstance(prompt, list | tuple) else prompt


def _is_ids(prompt: Any) -> bool:
    return isinstance(prompt, list) and all(isinstance(token, numbers.Integral) for token in prompt)
