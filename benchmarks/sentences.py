"""English sentences as MiniLM's inputs. They are those of Python's own manual, which comes with Python."""

import re
from collections.abc import Iterator, Sequence
from pydoc_data.topics import topics

import numpy as np

LONGEST = 64


def sentences() -> list[str]:
    text = " ".join(" ".join(topics[topic] for topic in sorted(topics)).split())
    return list(dict.fromkeys(re.findall(r"(?<=\. )[A-Z][A-Za-z ,;'()-]{40,200}\.", text)))


def tokenised(texts: Sequence[str], batch: int = 8) -> Iterator[dict[str, np.ndarray]]:
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")
    tokenizer.enable_padding()
    tokenizer.enable_truncation(LONGEST)
    for start in range(0, len(texts), batch):
        encoded = tokenizer.encode_batch(texts[start : start + batch])
        fields = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}
        yield {name: np.array([getattr(one, field) for one in encoded], np.int64) for name, field in fields.items()}


def embeddings(inputs: dict[str, np.ndarray], states: np.ndarray) -> np.ndarray:
    """The mean over each sentence's tokens, at unit length."""
    sums = (states * inputs["attention_mask"][..., None]).sum(1)
    return sums / np.linalg.norm(sums, axis=1, keepdims=True)
