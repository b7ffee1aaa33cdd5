"""Real models against onnxruntime."""

import subprocess
import sys

import numpy as np
import onnxruntime
import pytest

import texpr as tx
from tests.support import ON_GPU, build
from tests.targets.cuda import standin
from tests.targets.cuda.test_nvrtc import ARCHS, WIDE_LOAD, assert_clean
from texpr.targets.cuda import nvrtc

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


@pytest.mark.parametrize("target", ["bang", "bang:mlu590", "xpu", "xpu:xpu2", "cuda"])
def test_minilm_matches_on_accelerators(path, target):
    assert largest_difference(build(path, target), path, [(1, 3), (2, 7)]) < 1e-3


@pytest.mark.skipif(ON_GPU, reason="the real CuPy is in use")
def test_minilm_matches_by_direct_launch_and_by_replay_on_cuda(path):
    with standin.installed() as cupy:
        module = tx.compile(path, "cuda")
        for number, shape in enumerate([(1, 3), (2, 5)]):
            for replays in (0, 1):
                assert largest_difference(module, path, [shape]) < 1e-3
                assert cupy.counts["replays"] == number + replays


@pytest.mark.parametrize("arch", ARCHS)
def test_nvrtc_compiles_minilm_cleanly_for_cuda(path, arch):
    result = nvrtc.compile_source(tx.compile(path, f"cuda:sm_{arch}").source, arch)
    assert_clean(result)
    assert WIDE_LOAD.search(result.ptx)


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
