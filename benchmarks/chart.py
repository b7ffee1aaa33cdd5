"""The chart of docs/performance.md."""

from collections.abc import Mapping
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

_LABELS = {"f32": "f32, over the faster of onnxruntime and OpenVINO", "bf16": "bf16, over OpenVINO's bf16"}


def draw(series: Mapping[str, Mapping[str, float]], path: Path) -> None:
    figure = Figure(figsize=(8, 4.5), layout="constrained")
    axes, height = figure.subplots(), 0.8 / len(series)
    for number, (name, ratios) in enumerate(series.items()):
        places = [row + (number - (len(series) - 1) / 2) * height for row in range(len(ratios))]
        axes.bar_label(axes.barh(places, list(ratios.values()), height, label=_LABELS[name]), fmt=" %.2f", size=8)
        axes.set_yticks(range(len(ratios)), list(ratios))
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xlabel("texpr's speed-up")
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=2, frameon=False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "texpr"}):
        figure.savefig(path, metadata={"Date": None})
