"""Tiny language models with random weights, and stepping an engine beside transformers."""

import numpy as np
import torch
import transformers

from tensorkiln.generation import decoding
from tensorkiln.generation.interface import DESCRIPTION_FILE, Description

SIZES = {
    "vocab_size": 300,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 64,
    "initializer_range": 0.2,
    "bos_token_id": 0,
    "eos_token_id": 0,
    "pad_token_id": 0,
}
PROMPTS = [[5, 6, 7, 8, 9, 10, 11, 12, 3], [9], [100, 20, 30]]


def tiny(family, **changes):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **SIZES | changes)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    for weights in model.parameters():  # Biases and norms start alike.
        weights.data += 0.05 * torch.randn_like(weights)
    return model


def greedy(model, prompt, count):
    """transformers' own tokens, less the one that stops them."""
    ids = torch.tensor([prompt])
    tokens = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=count, do_sample=False)
    return [token for token in tokens[0, len(prompt) :].tolist() if token != model.generation_config.eos_token_id]


def stepped(engine, prompts, count, sampling=None, chunk=5):
    """The tokens, as [row, step], and the logits that each came from."""
    own = Description.decode(engine._bundle.extras[DESCRIPTION_FILE])
    runs = decoding.runs(Description(own.context, own.max_batch, chunk, own.vocabulary), prompts)
    settings = (sampling or decoding.Sampling()).inputs(own.vocabulary.size, 0) | {"logits_to_keep": np.array(1)}
    context, chunks = engine.context(), (max(map(len, prompts)) - 1) // chunk
    outputs = [context.run(next(runs) | settings) for _ in range(chunks + count)][chunks:]
    return [np.concatenate([step[name] for step in outputs], 1) for name in ("token", "logits")]


def check_logits(engine, model, prompts, count=8, tolerance=1e-5, chunk=5):
    """Against each whole sequence alone, with no cache and no padding."""
    for prompt, tokens, logits in zip(prompts, *stepped(engine, prompts, count, chunk=chunk), strict=True):
        with torch.no_grad():
            wanted = model(torch.tensor([prompt + tokens[:-1].tolist()])).logits[0, -count:].numpy()
        assert np.abs(logits - wanted).max() <= tolerance * np.abs(wanted).max()
        assert tokens.tolist() == logits.argmax(1).tolist()
