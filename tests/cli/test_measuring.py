"""`texpr profile`, `texpr tune` and files of plans. Nothing here depends on how long anything takes."""

import json
import platform
import re
from pathlib import Path

import numpy as np
import pytest

import texpr as tx
from benchmarks.kernels import formulas
from tests.support import assert_close, build, normal, program_of
from texpr.targets import registry
from texpr.targets.registry import Options
from texpr.tuning import peaks, search
from texpr.tuning.profile import profile

TEXT = """op layer(x: f32[M, K], w: f32[K, 96], table: f32[V, 8], ids: i64[M]) -> (y, picked) {
  y[m, n] = sum[k](x[m, k] * w[k, n])
  picked[m, h] = table[ids[m], h]
}"""
DIMS = {"M": 40, "K": 50, "V": 1000}
SIZES = ["--dim", "M=40", "--dim", "K=50", "--dim", "V=1000"]
FOREIGN_CPU = "cpu:neon" if platform.machine() == "x86_64" else "cpu:avx2"
INPUTS = {"x": normal(40, 50), "w": normal(50, 96), "table": normal(9, 8), "ids": np.arange(40) % 9}


@pytest.fixture
def file(tmp_path):
    (tmp_path / "layer.tx").write_text(TEXT)
    return tmp_path / "layer.tx"


def plans_file(folder, kernels, machine=None):
    data = {"version": 1, "machines": {machine or registry.find("cpu").machine.name: {"layer": kernels}}}
    (folder / "edited.json").write_text(json.dumps(data))
    return folder / "edited.json"


@pytest.mark.slow
def test_a_profile_counts_the_work_of_each_kernel(texpr, file, tmp_path):
    plot, trace = tmp_path / "p.png", tmp_path / "t.json"
    status, text = texpr("profile", file, *SIZES, "--json", "--plot", plot, "--trace", trace)
    report = json.loads(text)
    work = {row["stages"][-1]: (row["calls"], row["flops"], row["bytes"]) for row in report["kernels"]}
    assert (status, report["dims"]) == (0, {"M": 40, "K": 50, "V": 1000})
    assert work == {
        "y": (1, 2 * 40 * 50 * 96, 4 * (40 * 50 + 50 * 96 + 40 * 96)),
        "picked": (1, 0, 40 * (8 + 2 * 8 * 4)),  # only the rows that it reads
    }
    assert plot.read_bytes().startswith(b"\x89PNG")
    assert {event["name"] for event in json.loads(trace.read_text())["traceEvents"]} == {"y", "picked"}
    assert "GFLOP/s" in texpr("profile", file)[1]


def lines_with_figures(report):
    """Those after the title and the line that names the card."""
    return [line for line in report.splitlines()[2:] if re.search(r"\d", line)]


def test_each_line_of_a_measured_profile_says_where_it_comes_from(monkeypatch):
    monkeypatch.setattr(peaks, "peak_flops", lambda *_: 1e9)
    monkeypatch.setattr(peaks, "read_bandwidth", lambda *_: 1e10)
    result = profile(tx.compile(tx.parse(TEXT)), dims=DIMS, budget=0)
    lines = [line for line in lines_with_figures(str(result)) if not line.startswith("What bounds")]
    assert [line.split()[0] for line in lines][:6] == ["measured"] * 2 + ["Measured:"] * 2 + ["Predicted:"] * 2
    assert all(line.startswith("Predicted:") for line in lines[4:])
    limits = {row.stages[-1]: row.limit_seconds for row in result.kernels}
    assert limits == pytest.approx({"y": 2 * 40 * 50 * 96 / 1e9, "picked": 40 * (8 + 2 * 8 * 4) / 1e10})


@pytest.mark.parametrize("name", ["cuda", "bang", "xpu", FOREIGN_CPU])
def test_without_a_device_the_profile_is_the_estimate(texpr, file, name):
    """The inputs would take terabytes, so this also shows that none is made."""
    status, text = texpr("profile", file, "--target", name, "--simulate", *SIZES[:4], "--dim", f"V={1 << 40}")
    table, _, reason = text.rpartition("\n\nNothing was measured: ")
    assert (status, table) == (0, str(tx.compile(file, name).estimate(DIMS | {"V": 1 << 40}))) and reason.strip()
    assert len(lines := lines_with_figures(table)) >= 3
    assert all(line.lower().startswith("predicted") for line in lines)


@pytest.mark.slow
def test_a_prediction_has_every_form_of_a_profile(texpr, file, tmp_path):
    plot, trace = tmp_path / "p.svg", tmp_path / "t.json"
    report = json.loads(texpr("profile", file, "--target=bang", *SIZES, "--json", "--plot", plot, "--trace", trace)[1])
    estimate = tx.compile(file, "bang").estimate(DIMS)
    assert (report["measured"], report["seconds"], report["dims"]) == (False, estimate.seconds, DIMS)
    rows = {row["name"]: (row["measured"], row["seconds"], row["bound"]) for row in report["kernels"]}
    assert rows == {launch.kernel: (False, launch.seconds, launch.bound) for launch in estimate.launches}
    assert all(0 < row["limit_seconds"] < row["seconds"] for row in report["kernels"])
    assert "bang:mlu370, predicted" in plot.read_text()
    assert [event["args"]["time"] for event in json.loads(trace.read_text())["traceEvents"]] == ["predicted"] * 2


def test_a_prediction_takes_its_sizes_from_the_inputs():
    result = profile(tx.compile(tx.parse(TEXT), "xpu"), INPUTS)
    assert (result.measured, result.estimate.dims) == (False, DIMS | {"V": 9})


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "needs a size for M"),
        ({"inputs": INPUTS, "dims": DIMS}, "either the inputs or dims="),
        ({"inputs": list(INPUTS.values())}, "as a dict by name"),
        ({"inputs": {"x": INPUTS["x"]}}, "has the inputs x, w, table, ids, not x"),
        ({"inputs": INPUTS | {"w": normal(51, 96)}}, "51"),
    ],
)
def test_a_profile_needs_a_whole_call(arguments, message):
    with pytest.raises(tx.TexprError, match=message):
        profile(tx.compile(tx.parse(TEXT), "xpu"), **arguments)


@pytest.mark.slow
def test_without_a_device_tune_ranks_plans_by_the_estimate(texpr, file, tmp_path):
    slow, plans = plans_file(tmp_path, {"layer_picked": {"grain": 8}}, "bang:mlu370"), tmp_path / "plans.json"
    dims = DIMS | {"M": 100_000}
    sizes = [f"--dim={name}={size}" for name, size in dims.items()]
    status, text = texpr("tune", file, "--target=bang", *sizes, "--plans", slow, "--budget=0", "-o", plans)
    before, after = (
        next(x.seconds for x in tx.compile(file, "bang", plans=path).estimate(dims).launches if "picked" in x.stages)
        for path in (slow, plans)
    )
    assert status == 0 and before > 1.1 * after
    assert f"{before / after:5.2f}x predicted  layer_picked" in text and "None of them has run" in text
    assert_close(build(file, "bang", plans=plans)(**INPUTS), tx.compile(file, "reference")(**INPUTS))


def test_tuned_plans_join_those_of_other_machines_and_can_be_used(texpr, file, tmp_path):
    plans = plans_file(tmp_path, {"layer_y": {"depth": 7}}, "cpu:elsewhere")
    status, text = texpr("tune", file, *SIZES, "--budget", "0", "-o", plans, "--json")
    machines = json.loads(plans.read_text())["machines"]
    assert (status, json.loads(text)["tried"], json.loads(text)["wrong"]) == (0, 2, 0)
    assert machines.pop("cpu:elsewhere") == {"layer": {"layer_y": {"depth": 7}}}
    assert [list(programs["layer"]) for programs in machines.values()] == [["layer_y", "layer_picked"]]
    assert_close(tx.compile(file, plans=plans)(**INPUTS), tx.compile(file, "reference")(**INPUTS))


def test_tune_does_not_overwrite_another_kind_of_file(texpr, file):
    assert "is not JSON" in texpr("tune", file, "-o", file)[0]
    assert file.read_text() == TEXT


@pytest.mark.parametrize("is_wrong", [False, True])
def test_a_faster_plan_is_kept_only_if_its_results_are_right(is_wrong, monkeypatch):
    monkeypatch.setattr(search, "_speedups", lambda old, new: {"layer_y": 2.0, "layer_picked": 1.01})
    monkeypatch.setattr(search, "differs", lambda *_: is_wrong)
    searcher = search.Search(program_of(tx.parse(TEXT)), "cpu", Options())
    tuned = searcher.run(search.ByMeasuring(searcher.start, INPUTS, ()), 0)
    assert (tuned.speedups, tuned.wrong) == (({}, 2) if is_wrong else ({"layer_y": 2.0}, 0))


def test_an_edited_plan_changes_the_kernel_and_is_saved_with_it(texpr, file, tmp_path):
    plans = plans_file(tmp_path, {"layer_y": {"depth": 7, "tiles": [12, None]}})
    module = tx.compile(file, plans=plans)
    assert "7 terms at a time" in module.kernels[0].plan
    assert "7 terms at a time" in texpr("explain", file, "--plans", plans)[1]
    assert_close(module(**INPUTS), tx.compile(file, "reference")(**INPUTS))
    module.save(tmp_path / "layer.txm")
    assert tx.compile(tmp_path / "layer.txm").source == module.source


def test_a_file_of_version_1_opens(file):
    module = tx.compile(file, "cpu:avx2", plans=Path(__file__).with_name("plans_version1.json"))
    assert "m < M by at most 36, n < 96 by at most 128; blocks of 4 x 16, 300 terms" in module.kernels[0].plan


@pytest.mark.parametrize(
    ("plan", "message"),
    [
        ({"depth": 0}, "must be a positive integer"),
        ({"depth": 2.5}, "must be a positive integer"),
        ({"tiles": 8}, "must be a list"),
        ({"tiles": [8]}, "plan for layer_y is not legal"),
        ({"block_rows": 99}, "rows together"),
        ({"dept": 8}, "is not one of tiles"),
        ([8], "must be an object"),
    ],
)
def test_an_illegal_plan_is_refused(plan, message, file, tmp_path):
    with pytest.raises(tx.TexprError, match=message):
        tx.compile(file, plans=plans_file(tmp_path, {"layer_y": plan}))


@pytest.mark.parametrize(
    ("op", "kernel", "plan"),
    [
        (formulas.rms_norm_backward, "mul_4", {"tiles": [8, 64], "grain": 64, "depth": 64, "step": 1, "block_rows": 1}),
        (formulas.paged_decode, "out", {"tiles": [1, 4]}),
        (formulas.grouped_gemm, "out", {"tiles": [4]}),
    ],
    ids=["tuned", "a chain", "runs"],
)
def test_a_plan_for_the_axes_that_a_kernel_had_in_the_first_release(op, kernel, plan, tmp_path):
    machines = {"cpu:avx2": {op.__name__: {f"{op.__name__}_{kernel}": plan}}}
    (tmp_path / "plans.json").write_text(json.dumps({"version": 1, "machines": machines}))
    with pytest.warns(UserWarning, match="is not used: the plan has . tile sizes|do not exist"):
        assert tx.compile(op, "cpu:avx2", plans=tmp_path / "plans.json").source == tx.compile(op, "cpu:avx2").source


def test_plans_that_do_not_apply_give_a_warning(file, tmp_path):
    with pytest.warns(UserWarning, match="do not exist: layer_z"):
        tx.compile(file, plans=plans_file(tmp_path, {"layer_z": {}}))
    with pytest.warns(UserWarning, match="have none for layer"):
        tx.compile(file, plans=plans_file(tmp_path, {}, "cpu:elsewhere"))
