"""Collectives on cpu. The functions that are not tests run on every rank."""

import os
import signal

import ml_dtypes
import numpy as np
import pytest
from onnx import TensorProto, helper

import texpr as tx
from tests.distributed.launch import on_ranks, passes_on_ranks
from tests.support import onnx_model
from texpr import ranks

COMBINED = {"sum": np.sum, "prod": np.prod, "min": np.min, "max": np.max, "avg": np.mean}


def everyones(shape, dtype=np.float32):
    """Every rank's data, in which each sum, product and mean is exact."""
    return (3 * np.random.default_rng(0).integers(-1, 2, (ranks.count(), *shape))).astype(dtype)


def in_the_dsl():
    def exchange(x):
        passed = tx.ops.recv(x.shape, x.dtype, 1, destination=0)
        tx.ops.send(x + x, 0, source=1)
        reduced = [tx.ops.all_reduce(x, combine) for combine in COMBINED]
        return *reduced, tx.ops.all_gather(x), tx.ops.broadcast(x, 1), passed

    for dtype, target in [("f32", "cpu"), ("f32", "reference"), ("bf16", "cpu"), ("i8", "cpu"), ("f64", "cpu")]:
        module = tx.compile(tx.op(x=f"{dtype}[M, N]")(exchange), target)
        for shape in [(3, 5), (0, 2), (300, 200)]:
            data = everyones(shape, {"bf16": ml_dtypes.bfloat16, "i8": np.int8, "f64": float}.get(dtype, np.float32))
            wanted = [combine(data.astype(float), 0) for combine in COMBINED.values()]
            wanted += [data, data[1], 2 * data[1] * (ranks.rank() == 0)]
            for result, expected in zip(module(data[ranks.rank()]), wanted, strict=True):
                assert result.dtype == data.dtype
                np.testing.assert_array_equal(result.astype(float), expected.astype(float))


def as_onnx_nodes():
    gathered, ends = [f"of{rank}" for rank in range(ranks.count())], {"source": 0, "destination": 1}
    nodes = [
        *(helper.make_node(f"AllReduce{name.title()}", ["x"], [name]) for name in COMBINED),
        helper.make_node("ReduceSum", ["x"], ["summed"], noop_with_empty_axes=1, communicator=0),
        helper.make_node("AllGather", ["x"], gathered),
        helper.make_node("Broadcast", ["x"], ["told"], root=1),
        helper.make_node("Send", ["x"], [], **ends),
        helper.make_node("Recv", [], ["passed"], shape=[2, 3], dataType=TensorProto.FLOAT, **ends),
    ]
    data = everyones((2, 3))
    module = tx.compile(onnx_model(nodes, {"x": [2, 3]}, [*COMBINED, "summed", *gathered, "told", "passed"]))
    wanted = [*(combine(data, 0) for combine in COMBINED.values()), data.sum(0), *data, data[1]]
    np.testing.assert_array_equal(module(data[ranks.rank()]), [*wanted, data[0] * (ranks.rank() == 1)])


def every_collective():
    pair = tx.op(x="f32[N]")(lambda x: tx.ops.send(x, 1, source=0) + tx.ops.recv(x.shape, "f32", 0, destination=1))
    assert pair(np.ones(3, np.float32)).tolist() == [1 + (ranks.rank() == 1)] * 3  # the third rank has no part in it
    in_the_dsl()
    as_onnx_nodes()


@pytest.mark.slow
def test_every_collective():
    passes_on_ranks(3, every_collective)


def one_rank_fails(how):
    tx.ops.all_reduce(x := np.ones(4, np.float32))
    if ranks.rank() == 1:
        os.kill(os.getpid(), signal.SIGKILL) if how == "killed" else tx.ops.all_reduce(x, "median")
    tx.ops.all_reduce(x)


@pytest.mark.slow
@pytest.mark.parametrize("how", ["killed", "raises"])
def test_a_rank_that_fails_ends_the_job(how):
    result = on_ranks(2, one_rank_fails, how)
    assert result.returncode != 0
    assert ("combine must be one of" in result.stderr) == (how == "raises")


def test_a_lone_process_is_a_world_of_one():
    x = np.arange(6.0)
    np.testing.assert_array_equal(tx.ops.all_reduce(x, "avg"), x)
    np.testing.assert_array_equal(tx.ops.all_gather(x), [x])
    with pytest.raises(ValueError, match="start more with mpiexec"):
        tx.ops.broadcast(x, 1)
