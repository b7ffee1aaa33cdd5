"""Sizes from data: trimmed outputs, programs that run in parts, and the tools on them."""

import pickle
import subprocess

import numpy as np
import pytest

import texpr as tx
from tests.support import assert_close, build, normal, one_machine_of_each_target
from texpr.runtime.module import artifact_of


@tx.op(x="f32[N]")
def positive(x):
    return tx.ops.compress(x > 0, x) * 2


@tx.op(x="f32[N, 8]", durations="i32[N]")
def stretched(x, durations):
    """Repeats each row, as a synthesiser does. No capacity bounds the result."""
    ends = tx.scan(durations, 0)
    frames = tx.size_from(tx.sum(durations))
    row = tx.compute(lambda t: tx.sum(lambda n: tx.cast(ends[n] <= t, "i32")), shape=(frames,))
    return tx.tanh(x[row])


X, DURATIONS = normal(5, 8), np.array([2, 0, 3, 1, 4], np.int32)


@one_machine_of_each_target
def test_an_output_is_trimmed_to_its_count(target):
    module = build(positive, target)
    for x in (normal(300), -np.ones(4, "f"), np.ones(65, "f"), np.zeros(0, "f")):
        assert_close(module(x), x[x > 0] * 2)
    assert len(artifact_of(module).parts) == 1


@one_machine_of_each_target
def test_the_host_reads_a_size_that_has_no_capacity(target):
    module = build(stretched, target)
    for durations in (DURATIONS, DURATIONS * 0, DURATIONS * 9):
        assert_close(module(X, durations), np.tanh(np.repeat(X, durations, 0)))
    assert len(artifact_of(module).parts) == 2


@pytest.mark.parametrize("target_name", ["reference", "cpu"])
@pytest.mark.parametrize(("count", "message"), [(-1, "makes the size n -1"), (6, "must be from 0 to 5")])
def test_a_size_out_of_range_is_an_error(count, message, target_name):
    @tx.op(x="f32[N]", count="i64[]")
    def first(x, count):
        n = tx.size_from(count, x.shape[0])
        return x[:n]

    with pytest.raises(ValueError, match=message):
        tx.compile(first, target_name)(normal(5), np.array(count))


def test_a_buffer_must_have_the_size_that_the_data_gives():
    module, x = tx.compile(positive), np.float32([1, -1, 2])
    (name,) = module.outputs
    assert module.run({"x": x}, out={name: (room := np.zeros(2, "f"))})[name] is room
    assert room.tolist() == [2, 4]
    with pytest.raises(ValueError, match="with this data"):
        module.run({"x": x}, out={name: np.zeros(3, "f")})


def test_it_is_printed_saved_and_pickled(tmp_path):
    module, expected = tx.compile(stretched), np.tanh(np.repeat(X, DURATIONS, 0))
    module.save(tmp_path / "stretched.txm")
    assert tx.parse(str(stretched)) == stretched
    for again in (tx.compile(tmp_path / "stretched.txm"), pickle.loads(pickle.dumps(module))):
        assert_close(again(X, DURATIONS), expected)


def test_reports_cover_every_part():
    module = build(stretched, "bang")
    module(X, DURATIONS)
    assert "the host runs it in parts" in module.explain()
    assert all(kernel.name in module.source for kernel in module.kernels)
    assert len(module.estimate({"N": 5, "frames": 10}).launches) == module.counters.launches
    with pytest.raises(ValueError, match="needs a size for frames"):
        module.estimate({"N": 5})


def test_an_estimate_takes_a_size_at_its_capacity():
    module = tx.compile(tx.op(x="f32[N, 512]")(lambda x: tx.ops.compress(x[:, 0] > 0, x, 0) @ x.T), "cuda:sm_80")
    whole, few = module.estimate({"N": 4096}), module.estimate({"N": 4096, "count": 64})
    assert whole.seconds > 5 * few.seconds


@pytest.mark.slow
@pytest.mark.parametrize("op", [positive, stretched], ids=lambda op: op.__name__)
def test_the_commands(op, texpr, tmp_path):
    tx.compile(op, "reference").save(path := tmp_path / "op.txm")
    assert texpr("run", path)[0] == texpr("verify", path, "--target", "cpu")[0] == 0
    assert "GFLOP/s" in texpr("profile", path)[1]
    sizes = ["--dim", "frames=900"] * (op is stretched)
    assert "predicted" in texpr("profile", path, "--target", "xpu", *sizes)[1]
    assert texpr("tune", path, "--budget", 0, "-o", tmp_path / "plans.json")[0] == 0
    assert texpr("compile", path, "--plans", tmp_path / "plans.json", "-o", tmp_path / "out")[0] == 0
    folders = [folder for folder in (tmp_path / "out").iterdir() if folder.is_dir()]
    assert len(folders) == 1 + (op is stretched)
    for folder in folders:
        assert folder.name in (tmp_path / "out/README.txt").read_text()
        subprocess.run(["make", "-s", "check"], cwd=folder, check=True)
