"""A small one-stage object detector in torch, with its post-processing."""

from itertools import pairwise
from typing import Any

import torch
from torch import nn

_CLASSES, _CANDIDATES = 20, 1000


class _Suppress(torch.autograd.Function):
    """Exports as ONNX's NonMaxSuppression. Tracing needs only the type of its result."""

    @staticmethod
    def forward(_: Any, boxes: Any, scores: Any) -> Any:
        return torch.zeros(1, 3, dtype=torch.int64)

    @staticmethod
    def symbolic(graph: Any, boxes: Any, scores: Any) -> Any:
        limits = (graph.op("Constant", value_t=torch.tensor([value])) for value in (100, 0.45))
        return graph.op("NonMaxSuppression", boxes, scores, *limits)


def _layer(inputs: int, outputs: int, stride: int = 1) -> nn.Module:
    convolution = nn.Conv2d(inputs, outputs, 3, stride, 1)
    nn.init.kaiming_normal_(convolution.weight)
    return nn.Sequential(convolution, nn.SiLU())


class Detector(nn.Module):
    """Gives the corners, the score and the class of each box that it finds in one image."""

    def __init__(self) -> None:
        super().__init__()
        self.stem = nn.Sequential(_layer(3, 16, 2), _layer(16, 32, 2), _layer(32, 32))
        widths = (32, 64, 128, 256)
        self.levels = nn.ModuleList(nn.Sequential(_layer(a, b, 2), _layer(b, b)) for a, b in pairwise(widths))
        self.heads = nn.ModuleList(nn.Conv2d(width, 4 + _CLASSES, 1) for width in widths[1:])

    def forward(self, x: Any) -> tuple[Any, Any, Any]:
        x, found = self.stem(x), []
        for number, (level, head) in enumerate(zip(self.levels, self.heads)):
            x = level(x)
            y = head(x)[0].permute(1, 2, 0)
            rows, columns = torch.meshgrid(torch.arange(y.shape[0]), torch.arange(y.shape[1]), indexing="ij")
            centres, reach = torch.stack([columns, rows], -1) + 0.5, 4 * y[..., :4].sigmoid()
            corners = torch.cat([centres - reach[..., :2], centres + reach[..., 2:]], -1) * (8 << number)
            found.append(torch.cat([corners, (8 * y[..., 4:]).sigmoid()], -1).flatten(0, 1))
        every = torch.cat(found)
        scores, places = every[:, 4:].flatten().topk(_CANDIDATES)
        scores, places = scores[scores > 0.5], places[scores > 0.5]
        boxes, classes = every[places // _CLASSES, :4], places % _CLASSES
        # Boxes of different classes are moved apart, so that one pass judges them all.
        kept = _Suppress.apply((boxes + 4096 * classes[:, None])[None], scores[None, None])[:, 2]
        return boxes[kept], scores[kept], classes[kept]
