"""Operators whose subscripts or math do not vectorize as they stand, beside torch eager and onnxruntime."""

import functools
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx

import texpr as tx
from benchmarks import method, zoo

Shape = tuple[int, ...]


def exported(function: Callable[..., Any], inputs: list[Any], fixed: int = 1) -> bytes:
    """Returns a function of torch as an ONNX model. Only the axis `fixed` and axes of 2 keep their size."""
    import torch

    class Wrapper(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.function = function

        def forward(self, *values: Any) -> Any:
            return self.function(*values)

    named = {f"x{number}": x for number, x in enumerate(inputs)}
    axes = {
        name: {
            axis: f"{name}_{axis}" if axis else "batch"
            for axis, size in enumerate(x.shape)
            if axis != fixed and size != 2
        }
        for name, x in named.items()
    }
    with tempfile.TemporaryDirectory() as folder:
        return zoo.export(Wrapper(), named, axes, Path(folder, "model.onnx")).read_bytes()


def _quantised(model: bytes, x: Any) -> bytes:
    from onnxruntime import quantization

    class Reader(quantization.CalibrationDataReader):  # type: ignore[misc]
        feeds = iter([{"x0": x.numpy()}])

        def get_next(self) -> Any:
            return next(self.feeds, None)

    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "float.onnx").write_bytes(model)
        quantization.quantize_static(Path(folder, "float.onnx"), Path(folder, "quantised.onnx"), Reader())
        return Path(folder, "quantised.onnx").read_bytes()


def _models() -> Iterator[tuple[str, Callable[..., Any], list[Shape]]]:
    import torch
    from torch import nn
    from torch.nn import functional as f

    def spectrum(length: int, hop: int) -> Callable[[Any], Any]:
        window = torch.hann_window(length)  # the transpose puts the frames first, as they lie in torch's memory
        return lambda x: torch.stft(x, length, hop, window=window, center=False, return_complex=False).transpose(1, 2)

    image = [(1, 64, 112, 112)]
    yield "roll, 64 x 112 x 112", lambda x: x.roll((3, -5), (2, 3)), image
    yield "tile, 64 x 56 x 56, 2 x 3 times", lambda x: x.repeat(1, 1, 2, 3), [(1, 64, 56, 56)]
    yield "reflect padding, 64 x 112 x 112", lambda x: f.pad(x, (3, 3, 3, 3), "reflect"), image
    yield "3 x 3 convolution, 32 groups of 4, 56 x 56", nn.Conv2d(128, 128, 3, 1, 1, groups=32), [(1, 128, 56, 56)]
    yield "3 x 3 convolution, 32 groups of 16, 14 x 14", nn.Conv2d(512, 512, 3, 1, 1, groups=32), [(1, 512, 14, 14)]
    yield "3 x 3 convolution, 4 groups of 64, 28 x 28", nn.Conv2d(256, 256, 3, 1, 1, groups=4), [(1, 256, 28, 28)]
    yield "transposed 4 x 4, 128 to 64, 56 x 56", nn.ConvTranspose2d(128, 64, 4, 2, 1), [(1, 128, 56, 56)]
    yield "transposed 2 x 2, 64 to 32, 112 x 112", nn.ConvTranspose2d(64, 32, 2, 2), image
    yield "transposed 4 x 4, 64 to 3, 112 x 112", nn.ConvTranspose2d(64, 3, 4, 2, 1), image
    yield "transposed 16, 256 to 128, 1,000 long", nn.ConvTranspose1d(256, 128, 16, 8, 4), [(1, 256, 1000)]
    depthwise = nn.ConvTranspose1d(512, 512, 3, 2, 1, 1, groups=512)
    yield "transposed 3, depthwise, 512 x 1,000", depthwise, [(1, 512, 1000)]
    yield "quantised 7 x 7 stem, 224 x 224", nn.Conv2d(3, 64, 7, 2, 3), [(1, 3, 224, 224)]
    yield "quantised 3 x 3 stem, 224 x 224", nn.Conv2d(3, 32, 3, 2, 1), [(1, 3, 224, 224)]
    sample = functools.partial(f.grid_sample, align_corners=False)
    yield "GridSample, 64 x 112 x 112", sample, [*image, (1, 112, 112, 2)]
    yield "GridSample, 3 x 512 x 512", sample, [(1, 3, 512, 512), (1, 512, 512, 2)]
    yield "STFT of 400, 10 s", spectrum(400, 160), [(1, 160000)]
    yield "STFT of 2,048, 10 s", spectrum(2048, 512), [(1, 441000)]


def cases(words: str = "") -> Iterator[tuple[str, Callable[[], Any], dict[str, Callable[[], Any]], float]]:
    """Yields a name, texpr's call, those of the peers, and how far the results may differ, if the name has `words`."""
    import torch

    torch.manual_seed(0)
    for name, function, shapes in (case for case in _models() if words in case[0]):
        tensors = [torch.rand(shape) * 2 - 1 for shape in shapes]
        model, peers = exported(function, tensors, -1 if "STFT" in name else 1), {}
        if is_quantised := name.startswith("quantised"):
            model = _quantised(model, *tensors)
        else:
            peers["torch"] = functools.partial(function, *tensors)
        feed = {f"x{number}": x.numpy() for number, x in enumerate(tensors)}
        module, session = tx.compile(onnx.load_from_string(model), threads=method.THREADS), method.session(model)
        peers["onnxruntime"] = lambda session=session, feed=feed: session.run(None, feed)[0]  # type: ignore[misc]
        yield name, functools.partial(module, *feed.values()), peers, 1e-2 if is_quantised else 1e-4
    a, b = torch.rand(2, 1 << 20) * 2 - 1
    for name, formula, eager in (
        ("tan", lambda a, b: tx.tan(a * 3), lambda a, b: torch.tan(a * 3)),
        ("arcsin", lambda a, b: tx.arcsin(a), lambda a, b: torch.asin(a)),
        ("arctan2", lambda a, b: tx.arctan2(a, b), torch.atan2),
        ("float %", lambda a, b: a % b, torch.remainder),
    ):
        if words in name:
            ours = functools.partial(tx.op(a="f32[N]", b="f32[N]")(formula), a.numpy(), b.numpy())
            yield f"{name}, 2^20 elements", ours, {"torch": functools.partial(eager, a, b)}, 1e-5


def main(rounds: int, words: str = "") -> None:
    import torch

    torch.set_num_threads(method.THREADS)
    method.keep_freed_memory()
    rows = []
    for name, ours, peers, tolerance in cases(words):
        method.progress(name)
        with torch.inference_mode():
            expected = np.asarray(next(iter(peers.values()))())
            np.testing.assert_allclose(ours(), expected, atol=tolerance * np.abs(expected).max())
            times = method.compare({"texpr": ours, **peers}, rounds)
        cells = (
            f"{times[engine] * 1e6:.0f}" if engine in times else "" for engine in ("texpr", "torch", "onnxruntime")
        )
        rows.append([name, *cells, f"{min(map(times.__getitem__, peers)) / times['texpr']:.2f}x"])
    method.report(["Operator", "texpr, µs", "torch eager, µs", "onnxruntime, µs", "Over the faster"], rows)
