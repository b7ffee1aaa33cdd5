"""GPT-2 and Llama against transformers."""

import json
from pathlib import Path

import numpy as np
import pytest

import texpr as tx
from tests.distributed.launch import mpiexec
from tests.models.checkpoints import llama
from tests.support import softmax
from texpr.models import Generator
from texpr.models.checkpoint import Checkpoint
from texpr.models.generation import decoder_of
from texpr.models.text import Text

pytestmark = [pytest.mark.models, pytest.mark.filterwarnings("error:.*(unused|texpr ignores)")]
GPT2, SMOL = "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS = [
    "The capital of France is",
    "def fibonacci(n):\n",
    "Once upon a time, in a village by the sea,",
    "1, 1, 2, 3, 5, 8,",
    "Größe means size, and 大きさ",
]


def peer(name):
    import torch
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)


def greedy(model, prompt, count):
    import torch

    tokens, past, given = [], None, prompt
    with torch.no_grad():
        for _ in range(count):
            step = model(torch.tensor([given]), past_key_values=past, use_cache=True)
            past, given = step.past_key_values, [int(step.logits[0, -1].argmax())]
            tokens += given
    return tokens


@pytest.mark.parametrize("name", [GPT2, SMOL])
@pytest.mark.parametrize("prompts", [PROMPTS[:1], pytest.param(PROMPTS[1:], marks=pytest.mark.long)])
def test_greedy_tokens_are_those_of_transformers(name, prompts):
    from transformers import AutoTokenizer

    generator, model, tokenizer = Generator(name), peer(name), AutoTokenizer.from_pretrained(name)
    for prompt in prompts:
        assert list(generator.tokens(prompt, 64, stop=())) == greedy(model, tokenizer.encode(prompt), 64)
        assert "".join(generator.stream(prompt, 20, stop=())) == tokenizer.decode(
            list(generator.tokens(prompt, 20, stop=())), skip_special_tokens=True
        )
    if name == SMOL:
        chat = [{"role": "user", "content": "Hello"}]
        assert generator.encode(chat) == tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]


@pytest.mark.parametrize("name", [GPT2, SMOL])
def test_any_tokens_stream_to_the_text_that_transformers_decodes(name):
    from transformers import AutoTokenizer

    text, tokenizer, random = Text(Checkpoint(name)), AutoTokenizer.from_pretrained(name), np.random.default_rng(0)
    prompt = tokenizer.encode("Größe 大きさ 🙂")
    choices = [*prompt, *range(300), tokenizer.eos_token_id]  # the first ids are single bytes
    for answer in random.choice(choices, (500, 12)).tolist():
        assert "".join(text.stream(prompt, answer)) == tokenizer.decode(answer, skip_special_tokens=True)


@pytest.mark.parametrize(
    "rope",
    [
        {"rope_type": "linear", "factor": 4.0},
        {
            "rope_type": "llama3",
            "factor": 8.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 128,
        },
    ],
)
def test_scaled_rope(rope, tmp_path):
    folder = llama(tmp_path, rope_scaling=rope)
    assert list(Generator(folder).tokens([5, 17], 60)) == greedy(peer(folder), [5, 17], 60)


def perplexity(name, weights):
    """On the text of the licence, and the start of the language reference."""
    checkpoint = Checkpoint(name)
    decoder, text = decoder_of(checkpoint, weights), Path("LICENSE").read_text() + Path("docs/language.md").read_text()
    tokens = np.array(Text(checkpoint).encode(text)[:768])
    caches = np.zeros((2 * decoder.layers, 1, decoder.cached_heads, len(tokens), decoder.head_size), np.float32)
    logits = tx.compile(decoder.op(every_token=True))(tokens[None], np.zeros(1, np.int64), *caches)[0][0]
    return np.exp(-np.mean([np.log(softmax(row)[token]) for row, token in zip(logits, tokens[1:])]))


@pytest.mark.long
@pytest.mark.parametrize("name", [GPT2, SMOL])
def test_narrow_weights_keep_the_perplexity(name):
    exact, half, byte = (perplexity(name, weights) for weights in ("f32", "bf16", "i8"))
    print(f"{name}: {exact:.3f}, {half:.3f}, {byte:.3f}")
    assert half <= 1.01 * exact
    assert byte <= 1.02 * exact


@pytest.mark.parametrize(
    ("name", "count"), [(GPT2, 2), *(pytest.param(*case, marks=pytest.mark.long) for case in [(SMOL, 2), (SMOL, 3)])]
)
def test_ranks_print_the_tokens_of_one_process_once(name, count):
    result = mpiexec(count, "-m", "texpr", "generate", name, PROMPTS[2], "--max-tokens", "24", "--json", timeout=600)
    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout)["tokens"] == list(Generator(name).tokens(PROMPTS[2], 24))
    assert result.stderr.count("tokens/s, then") == 1
