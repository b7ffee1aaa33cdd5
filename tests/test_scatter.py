"""Scatters with a condition, with one number for all their values, and with an unordered sum."""

import numpy as np
import pytest

import texpr as tx
from tests.support import build, program_of, some_of
from texpr.testing.verify import check_for

on_each_target = some_of(["cpu", "cuda", "bang", "xpu"], ["cpu:avx2", "bang:mlu590", "xpu:xpu2"])


@tx.op(k="f16[T, H, D]", cache="inout f16[P, 4, H, D]", slot="i64[T]")
def write_cache(k, cache, slot):
    def place(t, h, d):
        return slot[t] // 4, slot[t] % 4, h, d

    return {"cache": tx.scatter(cache, k, place, where=lambda t, h, d: slot[t] >= 0)}


@tx.op(x="f32[N]", counts="i32[B]")
def histogram(x, counts):
    def is_inside(i):
        return (x[i] >= 0) & (x[i] < 1)

    return tx.scatter(counts, 1, lambda i: tx.cast(x[i] * counts.shape[0], "i32"), "sum", where=is_inside)


@tx.op(x="f32[N]", y="f32[M]", mask="bool[N]")
def masked(x, y, mask):
    shifted = tx.scatter(y, x, lambda i: i + 2, "sum", where=lambda i: mask[i], unordered=True)
    return shifted, tx.scatter(x, -1, lambda i: i, where=lambda i: mask[i])


@on_each_target
def test_a_slot_of_minus_one_skips_its_token(target):
    module = build(write_cache, target)
    k, cache = np.arange(5 * 6, dtype=np.float16).reshape(5, 2, 3), np.full((3, 4, 2, 3), -7, np.float16)
    expected = cache.copy()
    expected.reshape(12, 2, 3)[[9, 0]] = k[[4, 2]]
    module(k, cache, np.array([9, -1, 0, -1000, 9]))
    np.testing.assert_array_equal(cache, expected)
    with pytest.raises(IndexError, match="axis 0 of cache"):
        module(k + 1, cache, np.array([1, -1, 12, 2, 3]))
    np.testing.assert_array_equal(cache, expected)
    module(k, cache[:0], np.full(5, -1))


@on_each_target
def test_one_number_takes_its_range_from_the_subscripts(target):
    x = np.array([0.1, 7, -3, np.nan, 0.9, 0.15, 1], np.float32)
    assert build(histogram, target)(x, np.ones(4, np.int32)).tolist() == [3, 1, 1, 2]


@on_each_target
def test_a_skipped_element_is_not_checked(target):
    module, x, y = build(masked, target), np.arange(1, 6, dtype=np.float32), np.ones(5, np.float32)
    shifted, replaced = module(x, y, np.array([1, 0, 1, 0, 0], bool))
    assert (shifted.tolist(), replaced.tolist()) == ([1, 1, 2, 1, 4], [-1, 2, -1, 4, 5])
    with pytest.raises(IndexError):
        module(x, y, np.array([1, 0, 1, 1, 0], bool))


@on_each_target
def test_narrow_state_is_rounded_once(target):
    @tx.op(state="inout f16[V, H]", dy="f32[T, H]", ids="i32[T]", keep="bool[T]")
    def accumulate(state, dy, ids, keep):
        return {"state": tx.scatter(state, dy, lambda t, h: (ids[t], h), "sum", where=lambda t, h: keep[t])}

    state, dy = np.full((3, 2), 2048, np.float16), np.full((20, 2), 1, np.float32)
    ids, keep = np.array([0, 99, *[0] * 16, 2, -99], np.int32), np.array([0, 0, *[1] * 16, 0, 0], bool)
    build(accumulate, target)(state, dy, ids, keep)
    assert state.astype(np.float32).tolist() == [[2064] * 2, [2048] * 2, [2048] * 2]


@pytest.mark.parametrize("op", [write_cache, histogram, masked])
def test_text_and_saved_modules_hold_the_options(op, tmp_path):
    text = str(op)
    assert ("where=" in text, "unordered=true" in text) == (True, op is masked)
    assert str(tx.parse(text)) == text
    tx.compile(op).save(tmp_path / "op.txm")
    assert str(tx.load(tmp_path / "op.txm")) == text


def test_the_inputs_of_a_check_are_both_skipped_and_written():
    slots = np.concatenate([sample.inputs["slot"] for sample in check_for(program_of(write_cache), (), {}, {}).samples])
    assert 0.02 < np.mean(slots < 0) < 0.5


def test_rows_of_untyped_arrays_are_matched_by_a_guard():
    @tx.op
    def put(table, rows, ids):
        return tx.scatter(table, rows, lambda t, h: (ids[t], h), where=lambda t, h: ids[t] >= 0)

    table, ids = np.zeros((2, 2), np.float32), np.array([-1, 0])
    assert put(table, np.ones((2, 2), np.float32), ids).tolist() == [[1, 1], [0, 0]]
    with pytest.raises(IndexError, match="runs from 0"):
        put(table, np.ones((2, 3), np.float32), ids)


def test_a_read_in_the_value_is_made_only_where_the_condition_holds():
    op = tx.parse("op f(x: f32[N]) -> y { y = scatter[i < N](x, x[i + 1], [i], where=i + 1 < N) }")
    assert op(np.arange(4, dtype=np.float32)).tolist() == [1, 2, 3, 3]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ('x, x[i], [i], "max", unordered=true', 'goes with combine="sum"'),
        ('x, x[i], [i], "sum", unordered=3', "True or False"),
        ("x, x[i], [i], where=true, where=false", "a scatter is"),
        ("x, x[i], where=true", "a scatter is"),
    ],
)
def test_bad_options_are_refused(arguments, message):
    with pytest.raises(tx.TexprError, match=message):
        str(tx.parse(f"op f(x: f32[N]) -> y {{ y = scatter[i]({arguments}) }}"))
