"""Text that is decoded one token at a time."""

import contextlib
import io
import json
import random

import pytest
from tokenizers import Tokenizer

from tests.models.checkpoints import byte_fallback, byte_level, edited, llama, write
from texpr.cli.commands.generate import generate
from texpr.models import Generator
from texpr.models.checkpoint import Checkpoint
from texpr.models.text import Text

SAMPLE = "a é 世界 x  x🙂\n"


def text_of(folder, tokenizer):
    return Text(Checkpoint(write(folder, {"config.json": {"model_type": "llama"}, "tokenizer.json": tokenizer})))


@pytest.fixture(params=[byte_fallback, byte_level])
def text(request, tmp_path):
    return text_of(tmp_path, request.param())


def ids(data):
    return [3 + byte for byte in (data.encode() if isinstance(data, str) else data)]


@pytest.mark.parametrize("prompt", ["", "a", "你好吗", "🙂🙂🙂", "\ufffd"])
def test_each_character_comes_with_its_last_byte(text, prompt):
    answer = iter(ids("世é🙂!"))
    pieces = [(piece, answer.__length_hint__()) for piece in text.stream([1, *ids(prompt)], answer)]
    assert pieces == [("世", 7), ("é", 5), ("🙂", 1), ("!", 0)]


def test_a_prompt_may_end_at_any_token(text):
    tokens = text.encode(SAMPLE)
    for cut in range(len(tokens)):
        assert text.decode(tokens[:cut]).rstrip("\ufffd") + "".join(text.stream(tokens[:cut], tokens[cut:])) == SAMPLE


@pytest.mark.parametrize(
    ("prompt", "answer", "expected"),
    [
        (ids("好"), ids("世界")[:4], "世\ufffd"),
        (ids("好"), ids(b"\xff" + "世".encode() + b"\x80a"), "\ufffd世\ufffda"),
        (ids("好"), ids("\ufffda\ufffd"), "\ufffda\ufffd"),
        (ids("好")[:1], ids("a"), "a"),
        (ids("好"), [*ids("世")[:1], 2, 9999, *ids("世")[1:], 2], "世"),
        ([*ids("a"), *[2] * 20], [261, 2, 261], " x x"),
    ],
)
def test_invalid_bytes_and_skipped_tokens_spoil_nothing_else(text, prompt, answer, expected):
    assert "".join(text.stream(prompt, answer)) == expected


@pytest.mark.parametrize("make", [byte_fallback, byte_level])
def test_the_pieces_join_to_a_whole_decode(make, tmp_path):
    text, library, choose = text_of(tmp_path, make()), Tokenizer.from_str(json.dumps(make())), random.Random(0)
    library = getattr(library, "compile", lambda: library)()
    parts = [[1], [259], [260], [261], *map(ids, "a é世🙂\ufffd")]
    for _ in range(300):
        prompt, answer = ([n for part in choose.choices(parts, k=choose.randrange(8)) for n in part] for _ in range(2))
        prompt += ids(".") * bool(prompt)
        assert library.decode(prompt) + "".join(text.stream(prompt, answer)) == library.decode(prompt + answer)
        choose.shuffle(answer)
        assert text.decode(prompt) + "".join(text.stream(prompt, answer)) == text.decode(prompt + answer)


def reciting(folder, chain):
    """Returns a model that follows each byte of `chain`, which must all differ, with the next."""

    def recite(weights):
        weights = {name: array * 0 + (array.ndim == 1) for name, array in weights.items()}
        for column, (token, after) in enumerate(zip(ids(chain), ids(chain)[1:])):
            weights["model.embed_tokens.weight"][token, column] = weights["lm_head.weight"][after, column] = 1
        return weights

    return write(edited(llama(folder, 1, 2, 2, vocabulary=262), recite), {"tokenizer.json": byte_fallback()})


def test_a_generator_streams_after_a_prompt_of_byte_tokens(tmp_path):
    generator = Generator(reciting(tmp_path, "吗世界".encode()[2:]), "reference")
    assert list(generator.stream("你好吗", 6)) == ["世", "界"]


def test_the_command_escapes_what_stdout_cannot_encode(tmp_path):
    with contextlib.redirect_stdout(io.TextIOWrapper(io.BytesIO(), "cp1252", write_through=True)) as stdout:
        generate(str(reciting(tmp_path, "aé世")), "a", max_tokens=5, target="reference")
    assert stdout.buffer.getvalue().strip() == b"\xe9\\u4e16"
