"""Real models against onnxruntime."""

import subprocess
import sys

import numpy as np
import onnxruntime
import pytest

import texpr as tx

pytestmark = pytest.mark.models
LAYERS = 6


@pytest.fixture(scope="module")
def path():
    from huggingface_hub import hf_hub_download

    return hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")


def padded_batch(batch, length):
    """Rows of different lengths. Of three or more, the last is all padding."""
    rng = np.random.default_rng([batch, length])
    lengths = np.array([length, *rng.integers(1, length + 1, batch - 1)])
    lengths[-1] *= batch < 3
    mask = (np.arange(length) < lengths[:, None]).astype(np.int64)
    ids, kinds = rng.integers(0, 30522, mask.shape) * mask, rng.integers(0, 2, mask.shape)
    return {"input_ids": ids, "attention_mask": mask, "token_type_ids": kinds}


def largest_difference(module, path, shapes):
    peer, feeds = onnxruntime.InferenceSession(path), (padded_batch(*shape) for shape in shapes)
    return np.max([np.abs(module(**feed) - peer.run(None, feed)[0]).max() for feed in feeds])


@pytest.mark.parametrize("target", ["cpu", "cpu:wide"])
def test_minilm_matches_at_any_size(path, target):
    module = tx.compile(path, target)
    shapes = [(1, 1), (1, 16), (3, 5), (2, 127), (8, 128), (33, 17), (5, 257), (1, 511), (2, 352), (3, 512)]
    assert largest_difference(module, path, shapes) < 1e-4
    assert len(module.kernels) <= 8 * LAYERS
    with pytest.raises(ValueError, match="sequence_length = 513, but sequence_length <= 512"):
        module(**padded_batch(1, 513))


@pytest.mark.long
def test_minilm_matches_at_every_length(path):
    assert largest_difference(tx.compile(path), path, [(1 + n % 3, n) for n in range(1, 513)]) < 1e-4


def test_minilm_survives_printing_and_parsing(path):
    program = tx.load(path)
    assert tx.parse(str(program)) == program


def test_the_example_ranks_similar_sentences_first():
    sentences = ["A cat sleeps on the sofa.", "Interest rates rose again.", "A kitten naps on the couch."]
    run = subprocess.run([sys.executable, "examples/embed.py", *sentences], capture_output=True, text=True, check=True)
    assert sentences[2] in run.stdout.splitlines()[1]
