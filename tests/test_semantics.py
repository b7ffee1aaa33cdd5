"""What every target computes at the edges, as docs/language.md states it.

Forks, threads and pickles are in runtime/test_processes.py, and graph capture is in targets/cuda/test_launcher.py.
"""

import operator

import ml_dtypes
import numpy as np
import pytest
from onnx import TensorProto
from onnx.helper import make_node

import texpr as tx
from tests.support import (
    assert_close,
    backend_of,
    build,
    normal,
    one_machine_of_each_target,
    onnx_model,
    program_of,
    softmax,
)
from texpr import pipeline
from texpr.artifacts.build import compile_whole
from texpr.targets.registry import Options

f32, i32 = np.float32, np.int32
on_each_family = pytest.mark.parametrize("target", ["cpu", "cpu:avx2", "cuda", "bang", "xpu"], indirect=True)


@tx.op(x="f32[B, H]")
def row_softmax(x):
    return tx.ops.softmax(x)


@tx.op(q="f32[S, D]", k="f32[T, D]", v="f32[T, D]", mask="f32[S, T]")
def attend(q, k, v, mask):
    return tx.ops.softmax(q @ k.T * 0.3 + mask) @ v


@on_each_family
def test_one_compile_serves_every_size(target, monkeypatch):
    module = build(row_softmax, target)
    monkeypatch.delattr(pipeline, "schedule")
    monkeypatch.delattr("texpr.targets.cpu.jit.object_code")
    for rows in (146, 149, 1):
        assert_close(module(normal(rows, 9)), softmax(normal(rows, 9)))


@on_each_family
def test_one_symbol_with_two_sizes(target):
    module = build(tx.op(square="f32[A, A]")(lambda square: square + 1), target)
    with pytest.raises(ValueError, match=r"square must be f32\[A, A\].*\(1, 2\).*size 2, not 1, as A = 1"):
        module(normal(1, 2))


@on_each_family
def test_wrong_dtype(target):
    with pytest.raises(TypeError, match=r"ids must be i32.*int64"):
        build(tx.op(ids="i32[N]")(lambda ids: ids + 1), target)(np.arange(3))


def test_symbolic_broadcast(target):
    module = build(onnx_model([make_node("Add", ["a", "b"], ["y"])], {"a": ["n", 4, 5], "b": [3, 4, 5]}), target)
    for n in (1, 3):
        np.testing.assert_array_equal(module(normal(n, 4, 5), normal(3, 4, 5)), normal(n, 4, 5) + normal(3, 4, 5))
    for n in (0, 2):
        with pytest.raises(ValueError, match=f"n = {n}.*do not broadcast"):
            module(normal(n, 4, 5), normal(3, 4, 5))


def test_two_free_dims_broadcast_either_way(cpu):
    module = build(onnx_model([make_node("Sub", ["a", "b"], ["y"])], {"a": ["n"], "b": ["m"]}), cpu)
    for n, m in [(1, 5), (5, 1), (5, 5), (0, 1), (1, 0)]:
        np.testing.assert_array_equal(module(normal(n), normal(m, seed=1)), normal(n) - normal(m, seed=1))


@on_each_family
def test_anonymous_dims_are_each_their_own(target):
    model = onnx_model([make_node("Neg", ["x"], ["y"])], {"x": [-1, 3, "?", "?"]})
    model.graph.output[0].CopyFrom(model.graph.input[0])
    model.graph.output[0].name = "y"
    model.graph.output[0].type.tensor_type.shape.dim[2].dim_value = 7
    np.testing.assert_array_equal(build(model, target)(normal(1, 3, 48, 192)), -normal(1, 3, 48, 192))


@on_each_family
def test_a_position_table_limits_the_length(target):
    nodes = [
        make_node("Shape", ["x"], ["length"], end=1),
        make_node("Slice", ["table", "zero", "length"], ["positions"]),
        make_node("Add", ["x", "positions"], ["y"]),
    ]
    module = build(onnx_model(nodes, {"x": ["S", 4]}, table=normal(512, 4), zero=[0]), target)
    np.testing.assert_array_equal(module(normal(512, 4, seed=1)), normal(512, 4, seed=1) + normal(512, 4))
    with pytest.raises(ValueError, match="S = 513, but S <= 512"):
        module(normal(513, 4))


@pytest.mark.quick(1)
@one_machine_of_each_target
def test_empty_tensors(target):
    product = build(tx.op(a="f32[M, K]", b="f32[K, N]")(lambda a, b: a @ b), target)
    np.testing.assert_array_equal(product(normal(4, 0), normal(0, 4)), np.zeros((4, 4)))
    assert product(normal(0, 3), normal(3, 4)).shape == (0, 4)
    assert build(tx.op(x="f32[N]")(lambda x: tx.sum(x)), target)(normal(0)) == 0
    np.testing.assert_array_equal(
        build(attend, target)(normal(2, 4), normal(0, 4), normal(0, 4), normal(2, 0)), np.zeros((2, 4))
    )


def test_integer_division(target):
    a, b = np.array([8, -8, 7, -7], i32), np.array([-3, 3, -2, 2], i32)
    assert build(tx.op(a="i32[N]", b="i32[N]")(lambda a, b: a // b), target)(a, b).tolist() == [-3, -3, -4, -4]
    assert build(tx.op(lambda: tx.constant(a) // tx.constant(b)), target)().tolist() == [-3, -3, -4, -4]
    nodes, vector = [make_node("Div", ["a", "b"], ["y"])], (TensorProto.INT32, ["n"])
    assert build(onnx_model(nodes, {"a": vector, "b": vector}), target)(a, b).tolist() == [-2, -2, -3, -3]
    for times in (1, 50):  # evaluated as sizes, and folded as a weight
        folded = onnx_model(nodes, {}, a=np.tile(a, times), b=np.tile(b, times))
        assert build(folded, target)().tolist() == [-2, -2, -3, -3] * times


@pytest.mark.quick(5)
@pytest.mark.parametrize("dtype", ["int8", "int32", "int64", "uint16", "uint64"])
@pytest.mark.sampled
def test_integer_traps(target, dtype):
    limits = np.iinfo(dtype)
    values = np.array([limits.min, limits.max, 0, 1, 2, 7, 64, *([-1, -7] if limits.min else [])], dtype)
    a, b = (side.ravel() for side in np.meshgrid(values, values))

    def everything(a, b):
        return a // b, a % b, a << b, a >> b, a + b, a * b, -a, abs(a), a ** (b & 7)

    with np.errstate(all="ignore"):
        assert_close(build(tx.op(a=f"{dtype}[N]", b=f"{dtype}[N]")(everything), target)(a, b), everything(a, b))


def test_index_arithmetic_floors(target):
    module = build(tx.op(x="f32[N]")(lambda x: tx.compute(lambda i: (i - 3) // 2 * 10 + (i - 3) % 2, x.shape)), target)
    np.testing.assert_array_equal(module(normal(40)), [(i - 3) // 2 * 10 + (i - 3) % 2 for i in range(40)])


def test_more_than_two_billion_elements(cpu):
    module = build(tx.op(x="u8[R, C]")(lambda x: (tx.sum(x, 1), x[-1, -3:] + 1, tx.argmax(x))), cpu)
    x = np.zeros((2**15 + 1, 2**16), np.uint8)  # pages that are never written take no memory
    x[-1, -2], x[2**14, 5] = 9, 4
    totals, corner, position = module(x)
    assert (totals[-1], totals[2**14], totals.sum(), corner.tolist(), position) == (9, 4, 13, [1, 10, 1], x.size - 2)


def test_an_offset_beyond_two_billion(accelerator):
    x = np.zeros((2**15 + 1, 2**16), np.uint8)
    x[-1, -2] = 9
    module = build(tx.op(x="u8[R, C]")(lambda x: x[-1, -3:] + 1), accelerator)
    if accelerator == "bang":
        with pytest.raises(tx.TexprError, match="cannot address a tensor, or intermediates, of 2 GiB"):
            module(x)
    else:
        assert module(x).tolist() == [1, 10, 1]


def test_indices_read_from_data(target):
    module = build(tx.op(x="f32[N]", at="i64[M]")(lambda x, at: tx.compute(lambda i: x[at[i]])), target)
    x = np.array([1, 2, 3, 4, 5], f32)
    for bad in (5, -6, 2**62, -(2**63)):
        with pytest.raises(IndexError, match="axis 0 of x, whose size is 5"):
            module(x, np.array([0] * 20 + [bad]))
    with pytest.raises(IndexError):
        module(x[:0], np.array([0]))
    assert module(x, np.array([-1, -3, 0])).tolist() == [5, 3, 1]


def test_subscripts(target):
    with pytest.raises(IndexError, match=r"i \+ 1 runs from 1 to N, but axis 0 of x has size N"):
        tx.op(x="f32[N]")(lambda x: tx.compute(lambda i: x[i + 1], x.shape))
    shifted = build(tx.op(x="f32[N]", y="f32[M]")(lambda x, y: tx.compute(lambda i: y[i] + x[i + 1])), target)
    np.testing.assert_array_equal(shifted(normal(4), normal(3)), normal(3) + normal(4)[1:])
    with pytest.raises(IndexError, match="N = 3, M = 3"):
        shifted(normal(3), normal(3))

    @tx.op(x="f32[N]", at="i32[N]")
    def guarded(x, at):
        (n,) = x.shape
        return tx.compute(lambda i: tx.where(i + 1 < n, x[i + 1], 0) + tx.where(at[i] < n, x[at[i]], 100))

    assert build(guarded, target)(np.array([1, 2, 3], f32), np.array([2, 99, 0], i32)).tolist() == [5, 103, 1]


def test_nan_propagates(target):
    @tx.op(a="f32[N]", b="f32[N]")
    def extremes(a, b):
        pairs = tx.maximum(a, b), tx.maximum(b, a), tx.minimum(a, b), tx.minimum(b, a), tx.ops.relu(a)
        return *pairs, tx.max(a), tx.min(a), tx.argmax(a), tx.argmin(a), a != a

    module = build(extremes, target)
    for n, at in [(2, 0), (2, 1), (100, 0), (100, 37), (100, 99)]:
        a, b = normal(n), np.ones(n, f32)
        a[at] = np.nan
        high, low = np.maximum(a, b), np.minimum(a, b)
        assert_close(module(a, b), (high, high, low, low, np.maximum(a, 0), np.nan, np.nan, at, at, np.isnan(a)), 0)


def test_masked_rows(target):
    q, k, v, mask = normal(9, 8), normal(700, 8), normal(700, 8, seed=1), np.zeros((9, 700), f32)
    mask[1, :690] = mask[4] = -np.inf
    result = build(attend, target)(q, k, v, mask)
    assert np.isnan(result[4]).all()
    others = np.arange(9) != 4
    assert_close(result[others], softmax((q @ k.T * 0.3 + mask)[others]) @ v)


@one_machine_of_each_target
def test_padded_rows(target):
    q, k, v, mask = normal(3, 8), normal(40, 8), normal(40, 8, seed=1), np.zeros((3, 40), f32)
    mask[1] = -3.4e38
    assert_close(build(attend, target)(q, k, v, mask)[1], v.mean(0))
    scaled = build(tx.op(x="f32[B, H]")(lambda x: tx.ops.softmax(x * 0.3)), target)
    assert_close(scaled(mask), np.full((3, 40), 1 / 40))


def test_rows_beyond_an_extent_are_not_read(target):
    @tx.op(weights="f32[T]", cache="f32[T, D]", used="i32")
    def prefix(weights, cache, used):
        return tx.compute(lambda d: tx.sum(lambda t: weights[t] * cache[t, d], extent=used))

    weights, cache = normal(50), normal(50, 19)
    weights[21:] = cache[21:] = np.nan
    assert_close(build(prefix, target)(weights, cache, 21), weights[:21] @ cache[:21])


def test_rows_beyond_an_extent_cost_nothing(accelerator):
    @tx.op(cache="f32[T, 64]", used="i32")
    def prefix(cache, used):
        return tx.compute(lambda d: tx.sum(lambda t: cache[t, d], extent=used))

    module, counters = tx.compile(prefix, accelerator, simulate=True), []
    for capacity in (2048, 8192):
        assert (module(np.ones((capacity, 64), f32), 21) == 21).all()
        counters.append(backend_of(module).counters)
    assert counters[0] == counters[1]


def test_variance_is_taken_about_the_mean(target):
    module = build(tx.ops.layer_norm, target, types={"x": "f32[N]"})
    assert_close(module(np.arange(40000, 40004, dtype=f32)), [-1.3416, -0.4472, 0.4472, 1.3416], 1e-4)


@pytest.mark.parametrize("length", [8, 300_000])  # fused, and in several kernels
@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_narrow_floats_are_computed_in_f32(target, dtype, length):
    module = build(tx.ops.rms_norm, target, types={"x": f"{np.dtype(dtype).name}[B, H]"})
    result = module(np.full((1, length), 1000, dtype))
    assert result.dtype == dtype
    assert (result == 1).all()


def test_narrow_integers_are_summed_in_i32(target):
    module = build(tx.op(a="i8[M, K]", b="u8[K, N]")(lambda a, b: (a @ b, tx.sum(a, 1), tx.scan(b, 0), a * a)), target)
    a, b = np.full((7, 300), -128, np.int8), np.full((300, 20), 255, np.uint8)
    results = module(a, b)
    assert [result.dtype for result in results] == [i32, i32, i32, np.int8]
    assert_close(results, (a.astype(i32) @ b, a.sum(1), b.cumsum(0), a * a))


@pytest.mark.parametrize(
    ("formula", "shape"),
    [
        (lambda x: tx.sum(x), (10**7,)),
        (lambda x: tx.mean(x) * 1e7, (10**3, 10**4)),
        (lambda x: tx.sum(x, 0), (10**7, 2)),
        (lambda x: tx.sum(x[:, :5]), (2 * 10**6, 8)),
        (lambda x: tx.sum(x, 0) * 10, (10**6, 16)),
        (lambda x: tx.scan(x, 0)[-1], (10**7,)),
        (lambda x: x.T @ (x * 0 + 1), (10**7, 4)),
    ],
)
def test_long_sums(cpu, formula, shape):
    module = build(tx.op(x=f"f32[{', '.join('AB'[: len(shape)])}]")(formula), cpu)
    np.testing.assert_allclose(module(np.full(shape, 0.1, f32)), 1e6, rtol=1e-5)


@pytest.mark.quick(7)
@pytest.mark.parametrize("machine", ["cpu", "cpu:wide", "cpu:baseline", "xpu", "cuda"])
@pytest.mark.parametrize("name", ["exp", "log", "tanh", "erf", "sigmoid", "sin", "cos"])
def test_math_is_within_four_ulp(machine, name):
    spread = (
        np.arange(1 << 20, dtype=np.uint32) << 12 | np.random.default_rng(0).integers(0, 4096, 1 << 20, np.uint32)
    ).view(f32)
    x = np.concatenate([spread, np.array([0, -0.0, 1, -1, np.inf, -np.inf, np.nan, 1e-45, 3.4e38, np.pi, 88.7], f32)])
    function = tx.op(x="f32[N]")(lambda x: getattr(tx, name)(x))
    actual, expected = build(function, machine)(x), tx.compile(function, "reference")(x)
    finite = np.isfinite(expected)
    np.testing.assert_array_equal(actual[~finite], expected[~finite])
    error = np.abs(actual[finite].astype(np.float64) - expected[finite])
    assert (error <= 4 * np.spacing(np.minimum(np.abs(expected[finite]), f32(3e38)))).all()


def test_ties_go_to_even(target):
    module = build(tx.op(x="f32[N]")(lambda x: (tx.round(x), tx.cast(tx.round(x * 3 / 3), "i8"))), target)
    x = np.array([0.5, 1.5, 2.5, -0.5, -1.5, 99.5] * 5, f32)
    assert_close(module(x), (np.round(x), np.round(x).astype(np.int8)), 0)


@on_each_family
def test_quantising_sends_ties_to_even(target):
    nodes = [make_node("QuantizeLinear", ["x", "scale", "zero"], ["y"])]
    module = build(onnx_model(nodes, {"x": ["n"]}, scale=f32(3), zero=np.int8(1)), target)
    assert module(np.array([1.5, 4.5, 7.5, -1.5, -4.5] * 5, f32)).tolist() == [1, 3, 3, 1, -1] * 5


def test_a_float_saturates_when_it_becomes_an_integer(target):
    module = build(tx.op(x="f32[N]")(lambda x: (x.astype("i32"), x.astype("u8"))), target)
    wide, narrow = module(np.array([np.nan, np.inf, -np.inf, 3e9, -1.9, 255.9], f32))
    assert (wide.tolist(), narrow.tolist()) == ([0, 2**31 - 1, -(2**31), 2**31 - 1, -1, 255], [0, 255, 0, 255, 0, 255])


def test_results_belong_to_the_caller(target):
    @tx.op(x="f32[N]")
    def shares(x):
        y = x * 2
        return x, x.reshape(1, -1), y, y, tx.constant(np.ones(2, f32))

    module, inputs = build(shares, target), [normal(5, seed=seed) for seed in range(3)]
    results = [module(x) for x in inputs]
    results[0][-1][:] = 7
    arrays = [*inputs, *(array for result in results for array in result)]
    assert not any(np.shares_memory(a, b) for n, a in enumerate(arrays) for b in arrays[:n])
    for seed, (x, result) in enumerate(zip(inputs, results)):
        np.testing.assert_array_equal(x, normal(5, seed=seed))
        assert_close(result[:4], (x, x[None], 2 * x, 2 * x), 0)
    assert module(inputs[0])[-1].tolist() == [1, 1]


def test_reshaped_branches_survive_memory_reuse(target):
    @tx.op(x="f32[N, 6]")
    def branches(x):
        a, b, c = (tx.scan(tx.scan(x * k, 0), 1).reshape(-1, 3) for k in (1, 2, 3))
        return tx.scan(tx.scan(a, 0) + b, 0) * c + a * b

    reusing, apart = (
        compile_whole(program_of(branches), target, Options(True, reuse_memory=on)) for on in (True, False)
    )
    assert len(backend_of(reusing).host.slots) < len(backend_of(apart).host.slots)
    np.testing.assert_array_equal(reusing(normal(9, 6)), apart(normal(9, 6)))
    assert_close(reusing(normal(9, 6)), tx.compile(branches, "reference")(normal(9, 6)))


def test_a_fused_intermediate_can_be_an_output(target):
    @tx.op(x="f32[B, H]")
    def both(x):
        e = tx.exp(x)
        total = tx.sum(e, 1, keepdims=True)
        return e / total, e, total

    module, x = build(both, target), normal(37, 41)
    assert len(module.kernels) == 1
    assert_close(module(x), (softmax(x), np.exp(x), np.exp(x).sum(1, keepdims=True)))


def test_state_is_updated_once(target):
    state = np.zeros(40, f32)
    assert build(tx.op(s="inout f32[N]")(lambda s: {"s": s + 1}), target)(state) is state
    assert (state == 1).all()


@pytest.mark.parametrize(("opset", "shape"), [(11, (2, 12)), (13, (6, 4))])
def test_softmax_follows_its_opset(target, opset, shape):
    module = build(onnx_model([make_node("Softmax", ["x"], ["y"])], {"x": [2, 3, 4]}, opset=opset), target)
    assert_close(module(normal(2, 3, 4)), softmax(normal(2, 3, 4).reshape(shape)).reshape(2, 3, 4))


def test_unsupported_nodes_are_listed_together():
    nodes = [
        make_node(kind, [a], [b], name=f"my_{kind}") for kind, a, b in zip(["Foo", "StringSplit", "Bar"], "xab", "aby")
    ]
    with pytest.raises(tx.TexprError, match=r"(?s)Foo: my_Foo.*StringSplit.*: my_StringSplit.*Bar: my_Bar"):
        tx.compile(onnx_model(nodes, {"x": [2]}))


@on_each_family
def test_any_strides(target):
    module, x = build(row_softmax, target), normal(12, 20)
    unaligned = np.frombuffer(bytearray(b"\0" + x.tobytes()), f32, offset=1).reshape(x.shape)
    read_only = np.frombuffer(x.tobytes(), f32).reshape(x.shape)
    for view in (x.T, x[::2, ::-3], np.broadcast_to(x[0], (5, 20)), unaligned, read_only, x.astype(">f4")):
        np.testing.assert_array_equal(module(view), module(np.array(view, f32, order="C")))


@pytest.mark.quick(6)
@pytest.mark.parametrize(
    "name",
    ["int", "min", "a.b/0", "权重", "q\"u'o`te", "*/ x", "two\nlines\\", "nram", "NAN", "<<<a>>>(", "%0", "self"],
)
def test_a_name_is_only_ever_text(target, name):
    nodes = [
        make_node("Softmax", [name], [f"{name}2"], name=name),
        make_node("Add", [f"{name}2", f"w{name}"], [f"{name}3"]),
    ]
    model = onnx_model(nodes, {name: [f"{name}n", 3]}, [f"{name}3"], **{f"w{name}": normal(3)})
    model.graph.name = name
    assert_close(build(model, target)(**{name: normal(2, 3)}), softmax(normal(2, 3)) + normal(3))


def test_repeatability(cpu):
    inputs = normal(150, 64), normal(333, 64), normal(333, 64, seed=1), normal(150, 333)
    modules = [build(attend, cpu, threads=threads) for threads in (1, 2, 5)]
    for module in modules:
        assert len({module(*inputs).tobytes() for _ in range(10)}) == 1
        assert_close(module(*inputs), modules[0](*inputs))


def test_repeatability_on_an_accelerator(accelerator):
    module, inputs = build(attend, accelerator), (normal(9, 8), normal(70, 8), normal(70, 8, seed=1), normal(9, 70))
    assert module(*inputs).tobytes() == module(*inputs).tobytes()


def test_long_sums_on_an_accelerator(accelerator):
    module = build(tx.op(x="f32[N]")(lambda x: tx.sum(x)), accelerator)
    np.testing.assert_allclose(module(np.full(10**7, 0.1, f32)), 1e6, rtol=1e-5)


@pytest.mark.parametrize(
    "formula",
    [
        lambda x: tx.sum(x[:, ::-1]),
        lambda x: tx.sum(x[:, :1]) * 2,
        lambda x: tx.scan(x.reshape(-1), 0)[-1],
        lambda x: tx.sum(lambda k: x[k, 0] * 2, extent=tx.cast(x[0, 0] > 0, "i32") * x.shape[0]),
    ],
)
def test_long_sums_without_f64(formula):
    module, x = build(tx.op(x="f32[A, 2]")(formula), "bang"), np.full((100_000, 2), 0.1, f32)
    np.testing.assert_allclose(module(x), 2e4, rtol=1e-5)
    x[7, 0] = np.inf
    assert module(x) == np.inf


def test_an_index_divided_by_zero(target):
    tiled = build(tx.op(x="f32[N]", y="f32[M]")(lambda x, y: tx.compute(lambda i: x[i] + y[i % y.shape[0]])), target)
    assert tiled([0, 0, 0], [1, 2]).tolist() == [1, 2, 1]
    with pytest.raises(IndexError, match="divides by M"):
        tiled([0, 0, 0], [])
    table = build(tx.op(lambda: tx.compute(lambda i, j: i * j // j + i % j, (3, 2))), target)
    assert table().tolist() == [[0, 0], [0, 1], [0, 2]]


def test_a_reduction_as_a_subscript_of_a_fused_stage(target):
    @tx.op(x="f32[N, 1]")
    def least(x):
        both = tx.ops.concatenate([x, -x], 1)
        at = tx.argmin(both, 0)
        return tx.compute(lambda j: both[at[j], j])

    assert build(least, target)([[2], [-3], [5]]).tolist() == [-3, -5]


def test_a_scan_along_one_element(target):
    module = build(tx.op(x="f32[B, 1, S]")(lambda x: tx.scan(x, 1)), target)
    np.testing.assert_array_equal(module(normal(3, 1, 18)), normal(3, 1, 18))


def test_a_run_time_scalar_can_guard_a_read(target):
    op = tx.op(on="bool", x="f32[N]", at="i32")(lambda on, x, at: tx.where(on, x[at], -1))
    for module in (build(op, target), build(op, "reference")):
        assert (module(False, [5], 99), module(True, [5], 0)) == (-1, 5)


def attention_of_repeated_heads(q, k, v, start):
    k, v = (x.repeat(q.shape[1] // x.shape[1], 1) for x in (k, v))
    hidden = np.triu(np.full((q.shape[2], k.shape[2]), -np.inf), start + 1)
    return softmax(q @ k.swapaxes(2, 3) / q.shape[3] ** 0.5 + hidden) @ v


def both_attentions(heads):
    """Attends with a cache and without one. `heads` is the dim of the KV heads."""
    new, cache = f"f32[B, {heads}, S, 8]", f"inout f32[B, {heads}, T, 8]"

    @tx.op(q="f32[B, 4, S, 8]", k=new, v=new, keys=cache, values=cache, position="i64[B]")
    def attentions(q, k, v, keys, values, position):
        cached, keys, values = tx.ops.cached_attention(q, k, v, keys, values, position)
        return {"cached": cached, "plain": tx.ops.attention(q, k, v, causal=True), "keys": keys, "values": values}

    return attentions


@pytest.mark.quick(1)
@pytest.mark.sampled
@pytest.mark.parametrize("heads", [1, "H"])
@pytest.mark.parametrize("target", ["cpu", "cuda", "bang", "xpu"])
def test_any_number_of_kv_heads(heads, target):
    module = build(both_attentions(heads), target)
    for count in (1, 2, 3, 4, 8) if heads == "H" else (1,):
        q, k, v = (normal(2, n, 3, 8, seed=seed) for seed, n in enumerate((4, count, count)))
        keys, values = (normal(2, count, 6, 8, seed=seed) for seed in (3, 4))
        if 4 % count:
            with pytest.raises(ValueError, match="must be a multiple"):
                module(q, k, v, keys, values, [2, 2])
            continue
        known = [np.concatenate([cache[:, :, :2], new], 2) for cache, new in ((keys, k), (values, v))]
        cached, plain, *_ = module(q, k, v, keys, values, [2, 2])
        assert_close(cached, attention_of_repeated_heads(q, *known, 2))
        assert_close(plain, attention_of_repeated_heads(q, k, v, 0))


FITTING = {"q": (2, 4, 3, 8), "k": (2, 2, 3, 8), "v": (2, 2, 3, 5), "keys": (2, 2, 6, 8), "values": (2, 2, 6, 5)}


@pytest.mark.parametrize(
    "changes",
    [
        {"q": (2, 1, 3, 8)},
        {"q": (3, 4, 3, 8)},
        {"q": (2, 4, 2, 8)},
        {"q": (2, 4, 3, 9)},
        {"v": (1, 2, 3, 5), "values": (1, 2, 6, 5)},
        {"k": (1, 2, 3, 8), "keys": (1, 2, 6, 8)},
        {"v": (2, 3, 3, 5), "values": (2, 3, 6, 5)},
        {"v": (2, 2, 2, 5)},
        {"keys": (2, 1, 6, 8)},
        {"values": (2, 2, 5, 5)},
    ],
    ids=str,
)
def test_shapes_that_do_not_fit_a_cached_attention(changes):
    shapes = FITTING | changes
    fixed = {name: f"f32{list(shape)}" for name, shape in shapes.items()}
    symbolic = {name: f"f32[{name}0, {name}1, {name}2, {name}3]" for name in shapes}
    for types in (fixed, symbolic):
        with pytest.raises(ValueError, match=r"fit|multiple|capacity"):
            module = tx.compile(tx.ops.cached_attention, "reference", types=types | {"position": "i64"})
            module(*(normal(*shape) for shape in shapes.values()), 0)


@pytest.mark.sampled
@pytest.mark.parametrize("huge", [2**31, 2**32 + 1, 2**50, 2**63 - 1, 10**30])
@on_each_family
def test_huge_steps_and_bounds(huge, target):
    def slices(x):
        return x[1::huge] + 1, x[-huge:huge, ::-huge], x[huge:-huge:-1]

    x, module = normal(5, 6), build(tx.op(x="f32[M, N]")(slices), target)
    out = {f"out{number}": np.full_like(y, np.nan) for number, y in enumerate(slices(x))}
    assert_close(tuple(module.run({"x": x}, out=out).values()), slices(x), 0)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: tx.ops.pad(x, (2**63 - 1, 0))[-3:],
        lambda x: tx.ops.tile(x, 2**62)[-3:],
        lambda x: tx.ops.max_pool1d(x[None], 2, 2**63 - 1),
        lambda x: tx.ops.conv1d(x[None], np.ones((1, 1, 1), f32), stride=2**63 - 1, padding=2**62),
        lambda x: x[:: 2**39][:: 2**39],
        lambda x: x * (x.shape[0] * 2**62),
        lambda x: x * x.shape[0] ** 4,
        lambda x: tx.sum(lambda k: x[0], extent=x.shape[0] ** 4),
        lambda x: tx.ops.broadcast_to(x, x.shape * 4).reshape(-1)[-2:],
    ],
)
@pytest.mark.parametrize("target", ["reference", "cpu"])
def test_size_arithmetic_that_would_overflow_is_refused(function, target):
    with pytest.raises(tx.TexprError, match="too large for 64-bit indices"):
        build(tx.op(x="f32[N]")(function), target)(np.ones(2**16, f32))


@pytest.mark.sampled
@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
@on_each_family
def test_a_narrow_float_compared_with_a_number(dtype, target):
    def comparisons(m, x):
        tests = [operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge]
        either_side = [result for test in tests for result in (test(x, 0.1), test(0.3, x))]
        return *either_side, x == 2049, x >= 1e-50, x * 3 == 0.3, m.maximum(x, 0.1) == x, x // 0.1 == 1

    x = np.array([0, 0.0997, 0.1, 0.1003, 0.3, 0.5, 2048, np.inf, np.nan], dtype)
    op = tx.op(x=f"{x.dtype.name}[N]")(lambda x: comparisons(tx, x))
    with np.errstate(all="ignore"):
        assert_close(build(op, target)(x), comparisons(np, x))
        assert_close(tx.compile(tx.parse(str(op)), "reference")(x), comparisons(np, x))


def test_a_wide_sum_of_narrow_floats_keeps_its_range_in_a_comparison():
    assert tx.op(lambda x: tx.sum(x * x) > 1e5)(np.full(8, 1000, np.float16))
