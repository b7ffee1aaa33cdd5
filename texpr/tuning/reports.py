"""A profile as a table, a roofline plot and a Chrome trace."""

import io
import json

from texpr.errors import InvalidValue, Unavailable
from texpr.tuning.profile import Profile

_NAME_WIDTH = 72


def _shortened(text: str) -> str:
    return text if len(text) <= _NAME_WIDTH else f"...{text[3 - _NAME_WIDTH :]}"


def table(profile: Profile) -> str:
    total = sum(row.seconds for row in profile.kernels) or 1
    lines = [f"{'time, us':>10} {'share':>6} {'calls':>5} {'GFLOP/s':>8} {'GB/s':>7} {'roofline':>8}  computes"]
    for row in profile.kernels:
        rates = f"{row.flops / row.seconds / 1e9:8.1f} {row.bytes / row.seconds / 1e9:7.1f}"
        lines.append(
            f"{row.seconds * 1e6:10.1f} {row.seconds / total:6.1%} {row.calls:5} {rates} "
            f"{row.limit_seconds / row.seconds:8.0%}  {_shortened(', '.join(row.stages))}"
        )
    least = sum(row.limit_seconds for row in profile.kernels)
    lines += ["", f"A call takes {profile.seconds * 1e3:.3f} ms; at the roofline it would take {least * 1e3:.3f} ms."]
    lines.append(
        f"{profile.machine}, {profile.threads} thread{'s' * (profile.threads > 1)}: "
        f"{profile.peak_flops / 1e9:.0f} GFLOP/s in f32, and {profile.bandwidth / 1e9:.0f} GB/s at this size."
    )
    return "\n".join(lines)


def trace(profile: Profile) -> bytes:
    events = [
        {"name": span.stages[-1], "cat": span.kernel, "ph": "X", "pid": 0, "tid": 0, "args": {"stages": span.stages}}
        | {"ts": span.start * 1e6, "dur": span.seconds * 1e6}
        for span in profile.spans
    ]
    return json.dumps({"traceEvents": events, "displayTimeUnit": "ms"}).encode()


def plot(profile: Profile, suffix: str) -> bytes:
    try:
        from matplotlib.figure import Figure
    except ImportError:
        raise Unavailable('a plot needs pip install ".[plot]" in a checkout of texpr') from None
    figure = Figure(figsize=(8, 5), layout="constrained")
    if (kind := suffix[1:].lower()) not in figure.canvas.get_supported_filetypes():
        raise InvalidValue(f"a plot's name must end in a picture's suffix, such as .png or .svg, not {suffix!r}")
    axes, rows = figure.subplots(), [row for row in profile.kernels if row.flops and row.bytes]
    total, ridge = sum(row.seconds for row in profile.kernels), profile.peak_flops / profile.bandwidth
    points = [(row.flops / row.bytes, row.flops / row.seconds / 1e9) for row in rows]
    across = [min([ridge, *(x for x, _ in points)]) / 4, ridge, max([ridge, *(x for x, _ in points)]) * 4]
    axes.plot(across, [min(x * profile.bandwidth, profile.peak_flops) / 1e9 for x in across], color="gray")
    for rank, (row, point) in enumerate(zip(rows, points)):
        axes.scatter(*point, s=15 + 600 * row.seconds / total, alpha=0.6)
        if rank < 8:
            name = row.stages[-1][-32:]
            axes.annotate(name, point, (6, -10 - rank % 4 * 8), textcoords="offset points", size=7, parse_math=False)
    axes.set(xscale="log", yscale="log", xlabel="FLOPs per byte", ylabel="GFLOP/s")
    axes.set_title(f"Kernels on {profile.machine}; a larger dot takes more time")
    figure.savefig(picture := io.BytesIO(), format=kind)
    return picture.getvalue()
