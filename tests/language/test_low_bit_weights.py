"""Language models with `weights=`."""

import numpy as np
import pytest
import torch

import tensorkiln as tk
from tensorkiln.frontends.language.calibration import text_batches
from tensorkiln.generation.interface import Description, Vocabulary
from tensorkiln.network.network import Network
from tests.language.support import PROMPTS, check_logits, stepped, tiny
from tests.support import targets
from tests.support.onnx_models import relative_error

pytestmark = pytest.mark.usefixtures("lasting_compilers")


def test_int4_that_is_fitted_to_tokens():
    model = tiny("llama", tie_word_embeddings=True, num_key_value_heads=4, initializer_range=0.02)
    engine = targets.build_on("cpu", model, weights="int4", calibration=[*PROMPTS, np.arange(100)], max_batch=3)
    assert engine.inspect()["memory"]["weights_bytes"] < 0.9 * model.num_parameters()
    assert "--calibration" in engine._bundle.plan.build_flags
    for prompt, logits in zip(PROMPTS, stepped(engine, PROMPTS, 1)[1], strict=True):
        with torch.no_grad():
            assert relative_error(logits, model(torch.tensor([prompt])).logits[0, -1:].numpy()) < 0.2


def test_fp8_differs_from_transformers_only_by_the_rounding_of_its_weights():
    model = tiny("mixtral", num_local_experts=3, num_key_value_heads=4, tie_word_embeddings=False)
    engine = targets.build_on("cpu", model, weights="fp8", context=32)
    for name, weights in model.named_parameters():
        if weights.ndim > 1 and not name.endswith("gate.weight"):  # The router keeps its floats.
            scales = weights.data.abs().amax(-1, keepdim=True) / 448
            weights.data = (weights.data / scales).to(torch.float8_e4m3fn).float() * scales
    check_logits(engine, model, PROMPTS[:1], count=3)


def test_text_is_cut_into_windows(tmp_path):
    def batches(data, tokeniser=lambda text, **_: type("Encoded", (), {"input_ids": list(text.encode())})):
        found = text_batches(data, tokeniser, Network(), Description(4, 1, 4, Vocabulary(200, [])))
        return [bytes(batch["input_ids"][0].tolist()) for batch in found]

    (path := tmp_path / "text").write_text("abcdef")
    assert batches(path) == batches(["abcd", "ef", ""]) == [b"abcd", b"ef"]
    for data, message in (
        (tmp_path / "absent", "Name a file of text"),
        ([[1, 200]], "tokens from 0 to 199"),
        (3, "texts"),
    ):
        with pytest.raises(tk.BuildError, match=message):
            batches(data)
    with pytest.raises(tk.BuildError, match="no tokeniser"):
        batches(["text"], None)
