"""Calling a module: arguments, supplied buffers, state and faults."""

import numpy as np
import pytest

import texpr as tx
from tests.support import build, normal


@tx.op(x="f32[N]", scale="f32")
def scaled(x, scale, offset=0):
    return {"reversed": x[::-1] * scale + offset, "total": tx.sum(x)}


@tx.op(cache="inout f16[B, T, D]", new="f32[B, S, D]", pos="i32[B]")
def append(cache, new, pos):
    cache = tx.scatter(cache, new, lambda b, s, d: (b, pos[b] + s, d))
    return {"total": tx.sum(cache.astype("f32"), (1, 2)), "cache": cache}


class Foreign:
    """An array of some other library."""

    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


def test_ways_to_pass_arguments():
    module, x = tx.compile(scaled, params={"offset": 1}), np.array([1, 2], np.float32)
    assert module.inputs == {"x": "f32[N]", "scale": "f32[]"}
    assert module.outputs == {"reversed": "f32[N]", "total": "f32[]"}
    calls = [
        module(x, 2),
        module(x, scale=2.0),
        module(scale=np.float64(2), x=[1, 2]),
        module(Foreign(x), np.array(2, "f")),
    ]
    assert [(flipped.tolist(), total) for flipped, total in calls] == [([5, 3], 3)] * 4
    assert list(module.run({"scale": 2, "x": x})) == ["reversed", "total"]


@pytest.mark.parametrize(
    ("args", "kwargs", "error", "message"),
    [
        ((normal(2),), {}, TypeError, "missing the input scale"),
        ((normal(2), 1, 1), {}, TypeError, "takes 2 inputs"),
        ((normal(2), 1), {"x": 1}, TypeError, "two values for x"),
        ((normal(2), 1), {"y": 1}, TypeError, "no input 'y'"),
        ((normal(2, 2), 1), {}, ValueError, r"x must be f32\[N\], but has shape \(2, 2\)"),
        (("text", 1), {}, TypeError, "x must be f32 data"),
        (([[1], [1, 2]], 1), {}, ValueError, "x is not a valid f32 array"),
    ],
)
def test_bad_arguments(args, kwargs, error, message):
    with pytest.raises(error, match=message) as caught:
        tx.compile(scaled)(*args, **kwargs)
    assert isinstance(caught.value, tx.TexprError)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target": "tpu"}, "unknown target 'tpu'"),
        ({"target": "cpu:avx3"}, "the machines are avx512"),
        ({"threads": 0}, "positive integer"),
        ({"dims": {"M": 3}}, "no dim 'M'; its dims are N"),
        ({"dims": {"N": -3}}, "whole number"),
        ({"params": {"x": 3}}, "x is an input"),
        ({"types": {"z": "f32"}}, "no parameter 'z'"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(tx.TexprError, match=message):
        tx.compile(scaled, **options)


def test_types_and_dims_can_be_replaced():
    module = tx.compile(scaled, types={"x": "i32[2 * M]", "scale": "i32"}, dims={"M": 2})
    assert module.inputs == {"x": "i32[4]", "scale": "i32[]"}
    assert module([1, 2, 3, 4], 2)[0].tolist() == [8, 6, 4, 2]


def test_supplied_buffers_may_be_strided_or_overlap_an_input():
    module, x = tx.compile(scaled), normal(100)
    strided = np.zeros(200, np.float32)[::2]
    assert module.run({"x": x, "scale": 1}, out={"reversed": strided})["reversed"] is strided
    module.run({"x": x, "scale": 1}, out={"reversed": x})
    np.testing.assert_array_equal([strided, x], [normal(100)[::-1]] * 2)
    with pytest.raises(ValueError, match=r"has shape \(100,\), but its buffer has \(3,\)"):
        module.run({"x": x, "scale": 1}, out={"reversed": normal(3)})


def test_a_scatter_updates_state_in_place(target):
    module, cache, new = build(append, target), np.zeros((2, 5, 3), np.float16), np.ones((2, 2, 3), np.float32)
    total, returned = module(cache, new, [0, 3])
    assert returned is cache
    assert (total.tolist(), cache[:, :, 0].tolist()) == ([6, 6], [[1, 1, 0, 0, 0], [0, 0, 0, 1, 1]])
    assert not any("copy" in stage or "update" in stage for kernel in module.kernels for stage in kernel.stages)


def test_a_bad_index_leaves_state_as_it_was(target):
    cache = np.zeros((2, 5, 3), np.float16)
    with pytest.raises(IndexError, match="axis 1 of cache"):
        build(append, target)(cache, np.ones((2, 2, 3), np.float32), [0, 4])
    assert not cache.any()


def test_states_may_be_swapped_and_read_out_of_order(target):
    @tx.op(a="inout f32[N]", b="inout f32[N]")
    def shuffle(a, b):
        return {"a": b, "b": a[::-1] + b, "old": a}

    a, b = normal(9000), normal(18000)[::2]
    old_a, old_b = a.copy(), b.copy()
    *_, old = build(shuffle, target)(a, b)
    np.testing.assert_array_equal([a, b, old], [old_b, old_a[::-1] + old_b, old_a])


def test_state_must_be_writable_and_unshared():
    module = tx.compile(tx.op(a="inout f32[N]", b="inout f32[N]")(lambda a, b: {"a": a + 1, "b": b + 1}))
    x = normal(4)
    with pytest.raises(ValueError, match="read-only"):
        module(np.frombuffer(x.tobytes(), np.float32), x)
    with pytest.raises(ValueError, match="share memory"):
        module(x, x)
    with pytest.raises(TypeError, match="must be an array"):
        module([1.0], x[:1])


def test_the_check_of_indices_can_be_skipped():
    module = tx.compile(tx.ops.take, types={"x": "f32[N]", "indices": "i64[M]"})
    assert module.run({"x": [1, 2], "indices": [1, 9]}, check=False)["out"][0] == 2
    assert module([1, 2], [0]).tolist() == [1]


def test_an_impossible_allocation_is_an_error():
    module = tx.compile(tx.op(x="f32[N]")(lambda x: x[:, None, None] + x[:, None] + x))
    with pytest.raises(MemoryError, match="cannot allocate") as caught:
        module(normal(1 << 20))
    assert isinstance(caught.value, tx.TexprError)


def test_one_scatter_may_be_the_new_value_of_two_states(target):
    @tx.op(a="inout f32[N]", b="inout f32[N]")
    def both(a, b):
        updated = tx.scatter(a, 9, lambda: 0)
        return {"b": updated, "a": updated}

    states = np.array([1, 2], np.float32), np.zeros(2, np.float32)
    assert [state.tolist() for state in build(both, target)(*states)] == [[9, 2], [9, 2]]
