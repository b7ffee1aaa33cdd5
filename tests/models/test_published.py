"""Published models with recurrences, sizes from data or onnxruntime's own operators, each from one compile."""

import runpy
import wave

import numpy as np
import onnxruntime
import pytest

import texpr as tx
from benchmarks import published

pytestmark = pytest.mark.models
CASES = {name: (path, feeds) for name, path, feeds in published.cases()}
LONG = ["Swin-T", "MiniLM, 4 bits"]


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.long] * (name in LONG)) for name in CASES if name != "Kokoro"]
)
def test_against_onnxruntime(name):
    path, feeds = CASES[name]
    module, peer = tx.compile(path()), onnxruntime.InferenceSession(path())
    assert module.kernels  # which a model that compiles for each call does not have
    for feed in feeds.values():
        assert published.difference(module.run(feed), peer.run(None, feed)) < 2e-4


@pytest.mark.long
def test_kokoro_runs():
    """Its phases magnify rounding, so that onnxruntime's own levels of optimisation give different waves."""
    path, feeds = CASES["Kokoro"]
    (feed,) = feeds.values()
    sound, (expected,) = tx.compile(path())(**feed), onnxruntime.InferenceSession(path()).run(None, feed)
    assert sound.shape == expected.shape
    assert 0.5 < np.abs(sound).mean() / np.abs(expected).mean() < 2


@pytest.mark.long
def test_the_example_speaks(tmp_path):
    runpy.run_path("examples/speak.py")["speak"](str(tmp_path / "speech.wav"))
    with wave.open(str(tmp_path / "speech.wav")) as file:
        sound, rate = np.frombuffer(file.readframes(file.getnframes()), "<i2") / 32768, file.getframerate()
    assert 1.5 < len(sound) / rate < 5
    power = np.abs(np.fft.rfft(sound)) ** 2
    assert power[: len(power) // 4].sum() > 0.7 * power.sum() > 0  # speech lies below 3 kHz, and noise would not
