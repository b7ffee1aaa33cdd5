"""The GPU benchmark's formulas agree with their peers, and its jobs run, with a processor in place of the card."""

import dataclasses
import functools

import pytest

from benchmarks import networks
from benchmarks.gpu import workloads

pytestmark = pytest.mark.models
# One of each formula, since the others differ only in their sizes and types.
OPERATORS = {each.formula.__name__: each for part in workloads.OPERATORS.values() for each in reversed(part)}


@pytest.fixture
def timed(monkeypatch):
    """Makes each call once, and says that texpr took 1 ms and every peer 2 ms."""
    from benchmarks.gpu import timing

    def compare(engines):
        for calls in engines.values():
            calls[-1]()
        return {name: 1e-3 if name in ("cpu", ("texpr", 0)) else 2e-3 for name in engines}

    monkeypatch.setattr(timing, "compare", compare)
    monkeypatch.setattr(timing, "busy_seconds", lambda calls: 2e-3 * (calls[0]() is not None))
    monkeypatch.setattr(timing, "ROTATED_BYTES", 1)


def small(workload):
    narrow = [text.replace("14336", "96").replace("8192", "320").replace("16384", "96") for text in workload.types]
    narrow = [text.replace("16, S", "1, S") for text in narrow]
    dims = {name: min(size, 2 if name == "B" else 70) for name, size in workload.sizes[0].items()}
    if workload.formula.__name__ == "window_attention":
        dims = {"B": 1, "S": 1100}  # longer than the window
    return dataclasses.replace(workload, types=narrow, sizes=[dims], indexed=min(workload.indexed, 320))


@pytest.mark.parametrize("name", OPERATORS)
def test_an_operator_is_checked_against_torch_and_gives_a_row(name, timed):
    from benchmarks.gpu.operators import OperatorJob

    job = OperatorJob(small(OPERATORS[name]), ["cpu"], with_compile=False, device="cpu")
    (row,) = (dict(zip(job.HEADER, row, strict=True)) for row in job.rows(1e9))
    assert (row["µs"], row["Over eager"]) == ("1,000.0", "2.00x")


def test_a_wrong_operator_is_not_timed(monkeypatch):
    from benchmarks.gpu import operators, peers

    monkeypatch.setitem(peers.EAGER, "add", lambda x, y: x + 1.01 * y)
    with pytest.raises(AssertionError, match="Add is off by"):
        operators.OperatorJob(small(OPERATORS["add"]), ["cpu"], with_compile=False, device="cpu")


def test_a_model_with_state_is_checked_against_torch_and_gives_a_row(timed):
    from benchmarks.gpu.models import ModelJob

    build = functools.partial(networks.llama, 1, cached_heads=1, vocabulary=100)
    model = workloads.Model("Llama", build, [{"B": 1, "S": 1, "T": 16}], streams_weights=True)
    job = ModelJob(model, ["cpu"], with_compile=False, device="cpu")
    (row,) = (dict(zip(job.HEADER, row, strict=True)) for row in job.rows(job.weight_bytes / 0.5e-3))
    assert (row["Weights, of a copy"], row["Over eager"]) == ("50%", "2.00x")


@pytest.mark.parametrize("title", ["`add_rms_norm`", "top 50 of 151,936"])
def test_a_fused_operator_is_checked_against_torch_and_gives_a_row(title, timed):
    from benchmarks.gpu.fused import FUSED, FusedJob

    (fused,) = (each for each in FUSED if each.title == title)
    job = FusedJob(fused, ["cpu"], with_compile=False, device="cpu")
    (row,) = (dict(zip(job.HEADER, row, strict=True)) for row in job.rows(1e9))
    assert (row["µs"], row["Over eager's kernels"]) == ("1,000.0", "2.00x")
    with pytest.raises(AssertionError, match="Not equal"):
        FusedJob(fused._replace(expected=lambda **x: fused.expected(**x)[::-1]), ["cpu"], False, device="cpu")


def test_every_workload_has_a_process_and_models_have_their_own():
    from benchmarks.gpu.__main__ import dealt

    keys = [("rows", n) for n in range(5)] + [("models", n) for n in range(3)]
    assert list(map(dealt(keys, 5).get, keys)) == [3, 4, 3, 4, 3, 0, 1, 2]
    assert set(map(dealt(keys, 2).get, keys)) == {0, 1}
