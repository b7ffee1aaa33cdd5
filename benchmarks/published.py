"""Models with recurrences, sizes from data or onnxruntime's own operators, beside onnxruntime."""

import functools
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

import texpr as tx
from benchmarks import method, models, zoo

Feeds = dict[str, dict[str, Any]]  # by a description of their size


def _speech(frames: int) -> dict[str, Any]:
    state = np.zeros((1, 1, 128), np.float32)
    return {"input": np.random.default_rng(0).normal(0, 0.1, (frames, 576)).astype(np.float32), "h": state, "c": state}


def _phonemes(count: int) -> dict[str, Any]:
    ids = np.random.default_rng(0).integers(3, 100, (1, count))
    return {"input": ids, "input_lengths": np.array([count]), "scales": np.array([0, 1, 0], np.float32)}


def _image(height: int, width: int) -> dict[str, Any]:
    return {"x": np.random.default_rng(0).random((1, 3, height, width), np.float32)}


def _styled_phonemes(count: int) -> dict[str, Any]:
    rng = np.random.default_rng(0)
    ids, style = np.array([[0, *rng.integers(20, 150, count), 0]]), rng.normal(0, 0.1, (1, 256)).astype(np.float32)
    return {"input_ids": ids, "style": style, "speed": np.ones(1, np.float32)}


def cases() -> Iterator[tuple[str, Callable[[], Path], Feeds]]:
    names = ("input_ids", "attention_mask", "token_type_ids")
    tokens = {
        f"{batch} x {length}": models.inputs(names, (batch, length)) for batch, length in ((1, 16), (1, 128), (8, 128))
    }
    yield "Silero VAD", zoo.voice_detector, {f"{count} frames": _speech(count) for count in (30, 1000)}
    yield "Detector with NMS", zoo.box_detector, {f"{h} x {w}": _image(h, w) for h, w in ((320, 320), (480, 640))}
    yield "MiniLM, optimised", zoo.optimised_minilm, tokens
    yield "MiniLM, 4 bits", zoo.minilm_in_4_bits, tokens
    yield "Piper", zoo.piper, {f"{count} phonemes": _phonemes(count) for count in (20, 100)}
    yield "Swin-T", zoo.swin, {f"{h} x {w}": _image(h, w) for h, w in ((250, 270), (314, 398))}
    yield "Kokoro", zoo.kokoro, {"20 phonemes": _styled_phonemes(20)}


def difference(ours: dict[str, Any], theirs: list[Any]) -> float:
    """Returns the largest difference in any output, as a share of that output's largest value."""
    assert [a.shape for a in ours.values()] == [b.shape for b in theirs]
    return max(float(np.abs(a - b).max() / np.abs(b).max()) for a, b in zip(ours.values(), theirs))


def main(rounds: int) -> None:
    rows = []
    for name, path, feeds in cases():
        session, start = method.session(str(path())), time.perf_counter()
        with method.empty_cache():
            module = tx.compile(path(), threads=method.THREADS)
        compiling = time.perf_counter() - start
        for size, feed in feeds.items():
            method.progress(f"{name} at {size}")
            error = difference(module.run(feed), session.run(None, feed))
            engines = {"texpr": functools.partial(module.run, feed), "peer": functools.partial(session.run, None, feed)}
            ours, theirs = method.compare(engines, rounds).values()
            times = (f"{seconds * 1e3:.2f}" for seconds in (ours, theirs))
            rows.append([name, size, *times, f"{theirs / ours:.2f}x", f"{error:.0e}", f"{compiling:.0f}"])
    method.report(["Model", "Input", "texpr, ms", "onnxruntime, ms", "Speed-up", "Difference", "Compile, s"], rows)
