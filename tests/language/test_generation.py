"""Text in and text out, with a tiny Qwen that has a sliding window, a tokeniser and a chat template."""

import collections
import contextlib
import importlib.util
import subprocess
import sys
from unittest import mock

import numpy as np
import pytest
import torch
import transformers
from click.testing import CliRunner
from tokenizers.pre_tokenizers import ByteLevel

import tensorkiln as tk
from tensorkiln.cli import command
from tensorkiln.frontends.language import sources
from tensorkiln.generation.interface import Vocabulary
from tensorkiln.generation.tokeniser import Detokeniser, Tokeniser
from tests.cpp.building import call, program
from tests.language.support import PROMPTS, check_logits, greedy, tiny
from tests.support.onnx_models import small_network
from tests.test_docs import blocks

CONTEXT, CHUNK, BATCH = 48, 4, 64
TEMPLATE = """{% for message in messages %}
  {% if message.role == 'tool' %}{{ raise_exception('no tools') }}{% endif %}
{{ message.role[0] }}{% generation %}{{ message.content | tojson }}{% endgeneration %}{{ eos_token }}
{% endfor %}{% if add_generation_prompt %}a{% endif %}"""

Built = collections.namedtuple("Built", "model tokeniser folder path engine")


def cli(*arguments, **options):
    return CliRunner().invoke(command, list(map(str, arguments)), catch_exceptions=False, **options).stdout


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models") / "tiny-0.1"
    letters = {letter: place for place, letter in enumerate(["<|endoftext|>", *sorted(ByteLevel.alphabet())])}
    tokeniser = transformers.Qwen2Tokenizer(vocab=letters, merges=[], chat_template=TEMPLATE)
    model = tiny("qwen2", vocab_size=len(letters), use_sliding_window=True, sliding_window=6, max_window_layers=0)
    for part in (model, tokeniser):
        part.save_pretrained(folder)
    with mock.patch.object(sources, "_SHORTEST_CHUNK", CHUNK), mock.patch.object(sources, "_PREFILL_TOKENS", 1):  # noqa: SIM117
        with contextlib.chdir(folder.parent):
            cli("build", folder, "--context", CONTEXT, "--max-batch", BATCH, "--device", "cpu", "-O0", "-q")
    path = folder.with_name("tiny-0.1.engine")
    return Built(model, tokeniser, folder, path, tk.load(path, threads=1))


def test_logits_and_tokens_are_those_of_transformers(built):
    engine, wanted = built.engine, [greedy(built.model, prompt, 10) for prompt in PROMPTS]
    assert tk.generate(engine, PROMPTS * 22, max_tokens=10) == wanted * 22, "more prompts than the batch holds"
    assert tk.generate(built.path, np.array(PROMPTS[0]), max_tokens=10) == wanted[0]
    assert list(tk.generate(engine, PROMPTS[:2], max_tokens=2, stream=True)) == [
        (row, [wanted[row][step]]) for step in range(2) for row in range(2)
    ]
    stop = wanted[0][3]
    assert tk.generate(engine, PROMPTS, max_tokens=10, stop_tokens=[stop]) == [
        own[: [*own, stop].index(stop)] for own in wanted
    ]
    for stops in (stop, {stop}, torch.tensor([stop]), [torch.tensor(stop)]):
        assert tk.generate(engine, PROMPTS[0], stop_tokens=stops) == wanted[0][: wanted[0].index(stop)]
    assert len(tk.generate(engine, PROMPTS[0], stop_tokens=())) == CONTEXT - len(PROMPTS[0])
    assert (tk.generate(engine, [1], max_tokens=0), tk.generate(engine, [])) == ([], [])
    assert engine._bundle.plan.build_flags[2:6] == ("--context", "48", "--max-batch", "64")


def test_streams_that_overlap_have_their_own_caches(built):
    streams = [tk.generate(built.engine, prompt, max_tokens=5, stream=True) for prompt in PROMPTS]
    tokens = np.array(list(zip(*streams, strict=True)))[..., 0].T
    assert tokens.tolist() == [greedy(built.model, prompt, 5) for prompt in PROMPTS]


def test_text_and_chats(built):
    messages = [{"role": "user", "content": "é?"}]
    chat = built.tokeniser.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    # A character that is cut short at the end is held back.
    answer, text = (
        built.tokeniser.decode(greedy(built.model, ids, 20)).rstrip("\N{REPLACEMENT CHARACTER}")
        for ids in (chat, built.tokeniser("é?").input_ids)
    )
    assert answer != text != ""
    assert tk.generate(built.engine, ["é?", messages], max_tokens=20) == [text, answer]
    assert "".join(tk.generate(built.engine, "é?", chat=True, max_tokens=20, stream=True)) == answer
    assert cli("generate", built.path, "-", "--max-tokens", 20, input="é?") == text + "\n"
    flags = ["--chat", "--temperature", 2, "--top-k", 9, "--top-p", 0.9, "--seed", 1]
    drawn = tk.generate(built.engine, messages, temperature=2, top_k=9, top_p=0.9, seed=1)
    assert cli("generate", built.path, "é?", *flags).replace("\r", "") == drawn.replace("\r", "") + "\n"


def test_pieces_are_whole_characters_and_keep_their_spaces(built):
    pieces = {own: place for place, own in enumerate(["<unk>", "▁", "a", "▁a", *(f"<0x{n:02X}>" for n in range(256))])}
    for own in (built.tokeniser, transformers.LlamaTokenizer(vocab=pieces, merges=[("▁", "a")])):
        tokeniser = Tokeniser(own.backend_tokenizer.to_str().encode(), Vocabulary(0, []))
        prompt, whole = tokeniser.encode("a日本語"), tokeniser.encode("a日本語 a🙂 é a")
        reader = Detokeniser(tokeniser, prompt)
        assert "".join(map(reader.add, whole[len(prompt) :])) == " a🙂 é a"


def test_whole_characters_do_not_wait_for_one_that_their_token_starts():
    letters = ByteLevel(add_prefix_space=False, use_regex=False).pre_tokenize_str("a日本語")[0][0]
    vocabulary = {letters[start:stop]: token for token, (start, stop) in enumerate([(0, 2), (2, 3), (3, 8), (8, 10)])}
    definition = transformers.Qwen2Tokenizer(vocab=vocabulary, merges=[]).backend_tokenizer.to_str()
    reader = Detokeniser(Tokeniser(definition.encode(), Vocabulary(0, [])), ())
    assert [reader.add(token) for token in (0, 1, 2, 3, 0)] == ["a", "", "日本", "語", "a"]


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 0.5},
        {"top_k": 5},
        {"top_p": 0.3},
        {"temperature": 3.0, "top_k": 100},
        {"temperature": 0.7, "top_k": 20, "top_p": 0.6},
        {"top_k": 10**9, "top_p": 1e-9},
    ],
    ids=str,
)
def test_draws_follow_the_distribution_of_transformers(built, options):
    with torch.no_grad():
        scores = built.model(torch.tensor([[9]])).logits[:, -1] / options.get("temperature", 1)
    scores = transformers.TopKLogitsWarper(options.get("top_k", 10**9))(None, scores)
    wanted = transformers.TopPLogitsWarper(options.get("top_p", 1.0))(None, scores).softmax(-1)[0].numpy()
    count = 4000
    drawn = tk.generate(built.engine, [[9]] * count, max_tokens=1, seed=0, stop_tokens=(), **options)
    found = np.bincount(np.ravel(drawn), minlength=len(wanted))
    assert not found[wanted == 0].any()
    assert (np.abs(found - count * wanted) <= 4.5 * np.sqrt(count * wanted * (1 - wanted)) + 2).all()


def test_a_seed_repeats_the_draws(built):
    def draw(seed, temperature=100):
        return tk.generate(built.engine, [9], max_tokens=30, temperature=temperature, seed=seed, stop_tokens=())

    assert draw(1) == draw(1) != draw(2)
    assert draw(None) != draw(None)
    assert len(set(draw(1))) > 20, "each step draws another number"
    assert draw(1, temperature=0)[:5] == greedy(built.model, [9], 5)


def test_a_sliding_window_across_chunks(built):
    check_logits(built.engine, built.model, PROMPTS, chunk=CHUNK)


@pytest.mark.parametrize(
    ("prompt", "options", "cause"),
    [
        ("x" * CONTEXT, {}, "48 tokens, which leaves no room in this engine's context of 48. .* larger `context`"),
        ("", {}, "is empty"),
        ([[1], []], {}, "is empty"),
        ([1, 257], {}, "token id 257, but the model's go from 0 to 256"),
        ([1.5], {}, "A prompt is text"),
        (None, {}, "A prompt is text"),
        ([{"text": "x"}], {}, "must be like"),
        ([{"role": "tool", "content": "x"}], {}, "refuses these messages: no tools"),
        ([1], {"temperature": float("nan")}, "`temperature` must be"),
        ([1], {"stop_tokens": ["\n"]}, "`stop_tokens` must be token ids"),
        ([1], {"stop_tokens": "."}, "`stop_tokens` must be token ids"),
        ([1], {"top_k": 0}, "`top_k` must be"),
        ([1], {"top_p": 0}, "`top_p` must be"),
        ([1], {"max_tokens": -1}, "`max_tokens` must be"),
    ],
)
def test_wrong_prompts_and_settings_are_explained(built, prompt, options, cause):
    with pytest.raises(tk.InputError, match=cause):
        tk.generate(built.engine, prompt, stream=True, **options)


def test_wrong_models_and_engines_are_explained(built, tmp_path, monkeypatch):
    _, model = small_network()
    with pytest.raises(tk.BuildError, match="are for a language model"):
        tk.build(model, context=10)
    with pytest.raises(tk.EngineError, match="not a language model's"):
        tk.generate(tk.build(model, shapes=(1, 3, 12, 12), optimization_level=0), "x")
    with pytest.raises(tk.BuildError, match="64 positions, so `context` can't be 65"):
        tk.build(built.folder, context=65)
    with pytest.raises(tk.BuildError, match="takes no `shapes`"):
        tk.build(built.folder, shapes=(1, 2))
    with pytest.raises(tk.BuildError, match="choose weights='int8', which needs no data"):
        tk.build(built.folder, precision="int8")
    for family, kind in (("resnet", "type 'resnet'"), ("bert", "type 'bert'"), ("whisper", "encoder-decoder model")):
        (tmp_path / "config.json").write_text(f'{{"model_type": "{family}"}}')
        with pytest.raises(tk.ModelError, match=f"{kind}, not a causal language model.*example_inputs"):
            tk.build(tmp_path)
    (tmp_path / "config.json").write_text('{"model_type": "llama"}')
    with pytest.raises(tk.ModelError, match="as a causal language model"):
        tk.build(tmp_path)
    with pytest.raises(tk.ModelError, match="has a reference only for an ONNX"):
        tk.verify(built.folder, tk.load(built.path))
    with pytest.raises(tk.EngineError, match="build an engine from it first, with `tensorkiln build`"):
        tk.generate("nobody/nothing", "x")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.raises(tk.ModelError, match="'nobody/nothing' is neither a path here nor a model that the hub gives"):
        tk.build("nobody/nothing")
    monkeypatch.setattr(importlib.util, "find_spec", lambda _: None)
    with pytest.raises(
        tk.BuildError, match=r'needs the package transformers.*`transformers` extra.*install "\.\[transformers]"'
    ):
        tk.build(built.folder)
    with pytest.raises(tk.Error, match=r"needs the package tokenizers.*`text` extra"):
        tk.generate(built.path, "x")


def test_generating_needs_no_torch_and_no_compiler(built):
    script = f"""import sys, tensorkiln as tk
assert tk.generate({str(built.path)!r}, "x", chat=True, max_tokens=9)
assert not {{"torch", "transformers", "onnx", "llvmlite"}} & sys.modules.keys()"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_the_loop_in_cpp(built):
    printed = call(program("sample_generate"), built.path, 10, *PROMPTS[0])
    assert list(map(int, printed.split())) == greedy(built.model, PROMPTS[0], 10)


def test_the_manual(built, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(tk, "build", lambda *_, **options: tk.builder.BuildConfig(**options) and built.engine)
    names = {"tk": tk}
    for block in blocks("language-models.md", "python"):
        exec(block, names)
    assert len(names["answers"]) == 2
