"""What a language model's engine takes, gives and keeps, which its builder and `generate` agree on."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Mapping
from dataclasses import dataclass, field

INPUT_IDS, PADDING, LOGITS_TO_KEEP = "input_ids", "padding", "logits_to_keep"
TOP_K, TOP_P, TEMPERATURE, SEED = "top_k", "top_p", "temperature", "seed"
TOKEN, LOGITS = "token", "logits"

TOKENISER_FILE, DESCRIPTION_FILE = "tokenizer.json", "generation.json"
"""Among the engine's extras."""


@dataclass(frozen=True)
class Vocabulary:
    size: int
    stop_tokens: list[int]
    chat_template: str | None = None
    special_tokens: Mapping[str, str] = field(default_factory=dict)
    """By the names that chat templates know them by, such as bos_token."""


@dataclass(frozen=True)
class Description:
    context: int
    max_batch: int
    chunk: int
    """The most tokens of each prompt that one run takes."""
    vocabulary: Vocabulary

    def encode(self) -> bytes:
        return json.dumps(dataclasses.asdict(self)).encode()

    @classmethod
    def decode(cls, contents: bytes) -> Description:
        fields = json.loads(contents)
        return cls(**fields | {"vocabulary": Vocabulary(**fields["vocabulary"])})
