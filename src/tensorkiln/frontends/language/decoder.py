"""A causal language model's network, from whichever source."""

from __future__ import annotations

from dataclasses import dataclass

from tensorkiln.network.network import Network

POSITION_IDS, ATTENTION_MASK = "position_ids", "attention_mask"
PAST, PRESENT = "past_key_values.", "present."
"""How the names of the cache's inputs and outputs start."""


@dataclass(frozen=True)
class Decoder:
    """Its inputs have the names that are usual on the hub. Its first output is the last position's logits."""

    network: Network
    vocabulary_size: int
    stop_tokens: list[int]
    longest_context: int | None


def token_list(tokens: int | list[int] | None) -> list[int]:
    """Configurations have one stop token, several or none."""
    return [] if tokens is None else [tokens] if isinstance(tokens, int) else list(tokens)
