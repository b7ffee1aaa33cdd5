"""Whole models beside onnxruntime and OpenVINO."""

import functools
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np

import texpr as tx
from benchmarks import method, zoo

Shape = tuple[int, ...]
MODELS: dict[str, tuple[Callable[[], Path], list[Shape]]] = {
    "MiniLM": (zoo.minilm, [(1, 16), (1, 128), (8, 128), (1, 512)]),
    "BERT-base": (zoo.bert, [(1, 16), (1, 128), (1, 384)]),
    "ResNet-50": (zoo.resnet, [(1, 3, 224, 224)]),
    "Detector": (zoo.detector, [(1, 3, 640, 640)]),
}


def inputs(names: Iterable[str], shape: Shape) -> dict[str, Any]:
    rng = np.random.default_rng(0)
    if len(shape) == 4:
        return {"x": _page(shape, rng)}
    ids = rng.integers(1000, 30000, shape)
    feed = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
    return {name: feed[name] for name in names}


def _page(shape: Shape, rng: np.random.Generator) -> np.ndarray:
    """Lines of print. In noise the detector finds nothing, and its result would be rounding error alone."""
    from PIL import Image, ImageDraw, ImageFont

    image = Image.new("RGB", (shape[3], shape[2]), "white")
    for top in range(10, shape[2] - 30, 44):
        words = "".join(rng.choice(list("etaoinshrdlucm   "), 48))
        ImageDraw.Draw(image).text((12, top), words, "black", ImageFont.load_default(24))
    return np.ascontiguousarray(np.broadcast_to(np.asarray(image, np.float32).transpose(2, 0, 1) / 127.5 - 1, shape))


def _request(path: Path, precision: str) -> Any:
    import openvino

    settings = {
        "INFERENCE_PRECISION_HINT": precision,
        "INFERENCE_NUM_THREADS": method.THREADS,
        "PERFORMANCE_HINT": "LATENCY",
        "ENABLE_HYPER_THREADING": True,
    }
    return openvino.Core().compile_model(path, "CPU", settings).create_infer_request()


def _times(calls: Iterable[Callable[[Any], Any]], feed: dict[str, Any], rounds: int) -> list[float]:
    return [*method.compare({str(n): functools.partial(call, feed) for n, call in enumerate(calls)}, rounds).values()]


def _row(name: str, shape: Shape, times: Iterable[float], *ratios: float) -> list[str]:
    return [name, " x ".join(map(str, shape)), *(f"{t * 1e3:.1f}" for t in times), *(f"{r:.2f}x" for r in ratios)]


def _cosine(a: np.ndarray, b: np.ndarray) -> float:
    a, b = a.astype(np.float64), b.astype(np.float64)
    return float(np.vdot(a, b) / np.linalg.norm(a) / np.linalg.norm(b))


def in_f32(rounds: int) -> dict[str, float]:
    rows, ratios = [], {}
    for name, (path, shapes) in MODELS.items():
        module, session = tx.compile(path(), threads=method.THREADS), method.session(str(path()))
        calls = (module.run, functools.partial(session.run, None), _request(path(), "f32").infer)
        for shape in shapes:
            method.progress(f"{name} at {shape}")
            feed = inputs(module.inputs, shape)
            error = np.abs(module(**feed) - session.run(None, feed)[0]).max()
            assert error < 2e-4, f"texpr differs from onnxruntime by {error}"
            ours, *theirs = _times(calls, feed, rounds)
            rows.append(_row(name, shape, (ours, *theirs), min(theirs) / ours))
            ratios[", ".join(rows[-1][:2])] = min(theirs) / ours
    head = ["Model, f32", "Input", "texpr, ms", "onnxruntime, ms", "OpenVINO, ms", "Over the faster"]
    method.report(head, rows, [*ratios.values()])
    return ratios


def in_bf16(rounds: int) -> dict[str, float]:
    rows, ratios = [], {}
    for name, (path, shapes) in MODELS.items():
        module, session = tx.compile(path(), precision="bf16", threads=method.THREADS), method.session(str(path()))
        request = _request(path(), "bf16")
        for shape in shapes:
            method.progress(f"{name} in bf16 at {shape}")
            feed = inputs(module.inputs, shape)
            exact = session.run(None, feed)[0]
            cosines = [f"{_cosine(result, exact):.5f}" for result in (module(**feed), request.infer(feed)[0])]
            ours, theirs = _times((module.run, request.infer), feed, rounds)
            rows.append(_row(name, shape, (ours, theirs), theirs / ours) + cosines)
            ratios[", ".join(rows[-1][:2])] = theirs / ours
    head = ["Model, bf16", "Input", "texpr, ms", "OpenVINO, ms", "Speed-up", "Cosine to f32", "OpenVINO's cosine"]
    method.report(head, rows, [*ratios.values()])
    return ratios


def quantised(rounds: int) -> None:
    path, shape = zoo.minilm("model_quantized.onnx"), (1, 128)
    method.progress("quantised MiniLM")
    module, session = tx.compile(path, threads=method.THREADS), method.session(str(path))
    feed = inputs(module.inputs, shape)
    exact = method.session(str(zoo.minilm())).run(None, feed)[0]
    cosines = [f"{_cosine(result, exact):.3f}" for result in (module(**feed), session.run(None, feed)[0])]
    ours, theirs = _times((module.run, functools.partial(session.run, None)), feed, rounds)
    head = ["Model, quantised", "Input", "texpr, ms", "onnxruntime, ms", "Speed-up", "Cosine to f32", "onnxruntime's"]
    method.report(head, [_row("MiniLM", shape, (ours, theirs), theirs / ours) + cosines])


def threads(rounds: int) -> None:
    method.progress("one thread and two")
    modules, shape = [tx.compile(zoo.bert(), threads=count) for count in (1, 2)], (1, 128)
    one, two = _times([module.run for module in modules], inputs(modules[0].inputs, shape), rounds)
    head = ["Model, f32", "Input", "One thread, ms", "Two threads, ms", "Speed-up"]
    method.report(head, [_row("BERT-base", shape, (one, two), one / two)])
