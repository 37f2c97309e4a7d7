"""From text and chats to token ids, and back piece by piece, with the engine's own tokeniser and chat template."""

from __future__ import annotations

import datetime
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import jinja2
import jinja2.sandbox
import tokenizers

from tensorkiln.errors import InputError
from tensorkiln.generation.interface import Vocabulary

_LOOKBACK = 8
_TRAINING_TAG = re.compile(r"(\{%-?\s*)(end)?generation(\s*-?%\})")
"""transformers' own tag, which marks the assistant's words and changes no text."""


class Tokeniser:
    def __init__(self, definition: bytes, vocabulary: Vocabulary) -> None:
        self._backend = tokenizers.Tokenizer.from_buffer(definition)
        self._backend.no_padding()
        self._backend.no_truncation()
        self._vocabulary = vocabulary

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        whole = text.encode(errors="replace").decode()  # A command line may hold bytes that are not Unicode.
        return list(self._backend.encode(whole, add_special_tokens=add_special_tokens).ids)

    def encode_chat(self, messages: Sequence[Mapping[str, Any]]) -> list[int]:
        """Up to where the assistant's answer starts."""
        if (template := self._vocabulary.chat_template) is None:
            raise InputError("This model has no chat template. Give it plain text, or build an instruction-tuned one.")
        if not all("role" in message and "content" in message for message in messages):
            raise InputError("Each message of a chat must be like {'role': 'user', 'content': 'Hello'}.")
        template = _TRAINING_TAG.sub(lambda tag: tag[1] + ("endif" if tag[2] else "if true") + tag[3], template)
        try:
            text = (
                _environment()
                .from_string(template)
                .render(self._vocabulary.special_tokens, messages=messages, add_generation_prompt=True, tools=None)
            )
        except (jinja2.TemplateError, TypeError) as error:
            raise InputError(f"The model's chat template refuses these messages: {error}") from None
        return self.encode(text, add_special_tokens=False)

    def decode(self, tokens: Sequence[int]) -> str:
        return str(self._backend.decode(tokens, skip_special_tokens=True))


class Detokeniser:
    """A token's text depends on those before it, and a character may take several tokens."""

    def __init__(self, tokeniser: Tokeniser, earlier: Sequence[int]) -> None:
        self._decode = tokeniser.decode
        self._shown, self._held = list(earlier[-_LOOKBACK:]), list[int]()
        self._given = 0
        """Characters of the held tokens' text."""

    def add(self, token: int) -> str:
        """The text that is now complete."""
        self._held.append(token)
        before, after = self._decode(self._shown), self._decode(self._shown + self._held)
        # Half of a character at the start would spoil the bytes after it.
        text = after[len(before) :] if after.startswith(before) else self._decode(self._held)
        whole = text.rstrip("\N{REPLACEMENT CHARACTER}")
        piece = whole[self._given :]
        if whole == text:
            self._shown, self._held, self._given = self._held if text else self._shown, [], 0
        else:
            self._given += len(piece)
        return piece


def _environment() -> jinja2.Environment:
    """With what transformers gives its templates."""

    def refuse(message: str) -> NoReturn:
        raise jinja2.TemplateError(message)

    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = lambda item, **options: json.dumps(item, **{"ensure_ascii": False} | options)
    environment.globals |= {"raise_exception": refuse, "strftime_now": datetime.datetime.now().strftime}
    return environment
