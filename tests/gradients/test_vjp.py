"""What `tx.vjp` takes and gives, and its gradients at the edges: ties, masks, ragged extents and long recurrences."""

import numpy as np
import onnx
import pytest
from onnx import helper

import texpr as tx
from benchmarks.kernels import formulas
from tests.gradients.checking import assert_gradient, assert_gradient_on
from tests.support import arena_bytes, assert_close, build, normal, onnx_model, program_of
from texpr.dsl.scalar import apply
from texpr.gradients.derivatives import RULES
from texpr.ir import primitives
from texpr.ir.program import Scatter, all_stages

NAN, INF = float("nan"), float("inf")
X, W, G = normal(3, 8), normal(8), normal(3, 8, seed=1)


@tx.op(x="f32[B, H]", w="f32[H]")
def rms_norm(x, w, eps=1e-5):
    return x * tx.rsqrt(tx.mean(x * x, axis=-1, keepdims=True) + eps) * w


def rms_norm_gradients(x, w, g, eps=1e-5):
    r = ((x * x).mean(-1, keepdims=True) + eps) ** -0.5
    return r * g * w - x * r**3 * (g * w * x).mean(-1, keepdims=True), (g * x * r).sum(0)


def gradient(function, *values, d_out=None):
    """Returns the gradients of a function of vectors, by default for the sum of its result."""
    op, arrays = tx.op(function), [np.array(x, np.float32 if isinstance(x, list) else None) for x in values]
    return tx.vjp(op)(*arrays, np.ones_like(op(*arrays)) if d_out is None else np.float32(d_out))


def test_it_takes_the_inputs_and_then_the_gradients():
    backward = tx.vjp(rms_norm)
    module = tx.compile(backward)
    assert module.inputs == {"x": "f32[B, H]", "w": "f32[H]", "d_out": "f32[B, H]"}
    assert module.outputs == {"d_x": "f32[B, H]", "d_w": "f32[H]"}
    assert_close(backward(X, W, G), rms_norm_gradients(X, W, G))
    assert_close(backward(X, W, d_out=G, eps=0.5), rms_norm_gradients(X, W, G, 0.5))
    assert_close(tx.compile(backward, params={"eps": 0.5}, dims={"H": 8})(X, W, G), rms_norm_gradients(X, W, G, 0.5))


def test_wrt_chooses_and_orders_the_results():
    d_x, d_w = rms_norm_gradients(X, W, G)
    assert_close(tx.vjp(rms_norm, wrt=("w", "x"))(X, W, G), (d_w, d_x))
    assert_close(tx.vjp(rms_norm, wrt="w")(X, W, G), d_w)


def test_it_prints_saves_and_is_called_from_other_ops(tmp_path):
    backward, expected = tx.vjp(rms_norm), rms_norm_gradients(X, W, G)
    assert_close(tx.compile(tx.parse(str(backward)), "reference")(X, W, G), expected)
    tx.compile(backward).save(tmp_path / "backward.txm")
    assert_close(tx.load(tmp_path / "backward.txm")(X, W, G), expected)
    step = tx.op(lambda x, w, g: w - 0.5 * backward(x, w, g)[1])
    assert_close(step(X, W, G), W - 0.5 * expected[1])


def test_of_text_a_saved_module_and_an_onnx_model(tmp_path):
    tx.compile(rms_norm).save(tmp_path / "norm.txm")
    for op in (tx.parse(str(rms_norm)), tx.load(tmp_path / "norm.txm")):
        assert_close(tx.compile(tx.vjp(op), "reference")(X, W, G), rms_norm_gradients(X, W, G))
    onnx.save(onnx_model([helper.make_node("Mul", ["x", "w"], ["y"])], {"x": ["B", 8]}, w=W), tmp_path / "scale.onnx")
    assert_close(tx.vjp(tx.load(tmp_path / "scale.onnx"))(X, G), G * W)


def test_the_command_finds_it_in_a_file(tmp_path, texpr):
    lines = "import texpr as tx", "square = tx.op(x='f32[N]')(lambda x: x * x)", "backward = tx.vjp(square)"
    (tmp_path / "ops.py").write_text("\n".join(lines))
    status, source = texpr("compile", f"{tmp_path / 'ops.py'}:backward", "--target", "bang")
    assert status == 0 and "d_out" in source


def test_an_op_without_types():
    backward, expected = tx.vjp(tx.ops.rms_norm), rms_norm_gradients(X, W, G)
    assert_close(backward(X, W, G), expected)
    assert_close(backward(X, W, 1e-5, G), expected)
    assert_close(tx.compile(backward, "reference", types={"x": "f32[B, H]", "weight": "f32[H]"})(X, W, G), expected)
    assert_close(backward(X, G), rms_norm_gradients(X, 1, G)[0])
    assert_close(tx.vjp(tx.ops.split)(X, 2, 1, G[:, :4], G[:, 4:]), G)
    assert_close(tx.vjp(tx.ops.concatenate)([X[:1], X[1:]], G), (G[:1], G[1:]))
    assert_close(tx.vjp(tx.ops.einsum)("ij,j->i", X, W, G[:, 0]), (G[:, :1] * W, G[:, 0] @ X))


def test_one_tensor_given_twice_has_two_gradients():
    both = tx.op(lambda x, g: tx.vjp(tx.op(lambda a, b: a * a * b))(x, x, g))
    assert_close(both(X, G), (2 * X * X * G, X * X * G))


def test_state_is_a_plain_input_and_integer_outputs_take_no_gradient():
    @tx.op(total="inout f32[H]", x="f32[B, H]")
    def accumulate(total, x):
        return {"best": tx.argmax(x, 1), "total": total * 2 + tx.sum(x, 0)}

    module = tx.compile(tx.vjp(accumulate), "reference")
    assert module.inputs == {"total": "f32[H]", "x": "f32[B, H]", "d_new_total": "f32[H]"}
    assert_close(module(W, X, G[0]), (2 * G[0], np.broadcast_to(G[0], X.shape)))


def test_second_derivatives():
    masked = tx.op(x="f32[B, H]", w="f32[H]")(lambda x, w: tx.where(x > 0, tx.tanh(tx.ops.rms_norm(x, w)), 0))
    assert_gradient(tx.vjp(masked), (X, W, G), (X, W, 0 * G))


@pytest.mark.parametrize(
    ("mistake", "error", "message"),
    [
        (lambda: tx.vjp(lambda x: x), TypeError, "decorate the function"),
        (lambda: tx.vjp(rms_norm, wrt=("y",)), TypeError, "no parameter 'y'"),
        (lambda: tx.vjp(rms_norm, wrt=("eps",)), TypeError, "eps is not a float input"),
        (lambda: tx.vjp(rms_norm, wrt=("x", "x")), ValueError, "none twice"),
        (lambda: tx.vjp(rms_norm, wrt=()), ValueError, "at least one"),
        (lambda: tx.vjp(rms_norm, wrt=(0,)), TypeError, "names of inputs"),
        (lambda: tx.vjp(tx.op(n="i32[N]")(lambda n: n / 2)), TypeError, "no float input"),
        (lambda: tx.vjp(rms_norm)(X, W, G[:2]), ValueError, "shape"),
        (lambda: tx.vjp(tx.ops.split)(X, 2, 1, G), TypeError, "2 float outputs"),
        (lambda: tx.vjp(tx.op(x="f32[N]")(lambda x: tx.ops.all_reduce(x))), NotImplementedError, "between ranks"),
    ],
)
def test_mistakes(mistake, error, message):
    with pytest.raises(error, match=message) as caught:
        mistake()
    assert isinstance(caught.value, tx.TexprError)


def test_every_smooth_primitive_has_a_rule():
    constant = {"floordiv", "quotient", "floor", "ceil", "round", "trunc", "and", "or", "xor", "not", "shl", "shr"}
    assert {*primitives.MATH, *primitives.EXACT} - {*RULES} == {*constant, *primitives.COMPARISONS, "select", "branch"}


@pytest.mark.parametrize("name", sorted(RULES.keys() - {"fma"}))
def test_a_primitive(name):
    arity, rng = len(RULES[name]), np.random.default_rng(0)
    signs = 1 if name in ("pow", "sqrt", "rsqrt", "arccosh") or "log" in name else rng.choice([-1, 1], (2, 30))
    a, b = rng.uniform(0.1, 0.9, (2, 30)) * signs + (name == "arccosh")
    op = tx.op(a="f64[N]", b="f64[N]")(lambda a, b: tx.compute(lambda i: apply(name, *[a[i], b[i]][:arity])))
    assert_gradient(op, (a, b))


@pytest.mark.parametrize(
    ("function", "x", "expected"),
    [
        (lambda x: tx.max(x), [1, 3, 3, 2], [0, 0.5, 0.5, 0]),
        (lambda x: tx.min(x), [1, 1, 1, 1], [0.25] * 4),
        (lambda x: tx.maximum(x, 1), [0, 1, 2], [0, 0.5, 1]),
        (lambda x: tx.ops.relu(x), [-1, 0, 2], [0, 0, 1]),
        (lambda x: tx.ops.leaky_relu(x, 0.25), [-1, 0, 2], [0.25, 0.25, 1]),
        (lambda x: tx.clip(x, 0, 1), [-1, 0, 1, 2], [0, 1, 1, 0]),
        (lambda x: tx.abs(x), [-1, 0, 2], [-1, 0, 1]),
        (lambda x: tx.ops.max_pool1d(x[None], 2, 1), [5, 5, 5, 1], [1, 1, 1, 0]),
        (lambda x: tx.ops.adaptive_max_pool1d(x[None], 1), [2, 5, 5, 1], [0, 1, 0, 0]),
        (lambda x: tx.scan(x, 0, "max"), [1, 3, 3, 2], [1, 1, 2, 0]),
        (lambda x: tx.prod(x), [2, 0, 3], [0, 6, 0]),
        (lambda x: tx.prod(x), [2, 0, 0], [0, 0, 0]),
        (lambda x: tx.scan(x, 0, "prod"), [2, 0, 3, 0, 5], [1, 8, 0, 0, 0]),
        (lambda x: tx.ops.sort(x) * tx.ops.arange(3), [4, 4, 1], [1, 2, 0]),
        (lambda x: x ** tx.cast(0, "f32") + x**2.5, [0, 1], [0, 2.5]),
        (lambda x: tx.scatter(x[:1], x[1:], lambda i: i * 0, "max"), [3, 3, 1, 3], [1 / 3, 1 / 3, 0, 1 / 3]),
        (lambda x: tx.scatter(x[:1], x[1:], lambda i: i * 0, "prod"), [2, 0, 3], [0, 6, 0]),
        (lambda x: tx.scatter(x[:1], x[1:], lambda i: i * 0), [1, 2, 3], [0, 0, 1]),
    ],
)
def test_ties_and_zeros_are_as_in_torch(function, x, expected):
    np.testing.assert_allclose(gradient(function, x), expected, rtol=1e-6)


@pytest.mark.parametrize("combine", [None, "sum", "prod", "max", "min"])
def test_a_scatter(combine):
    @tx.op(x="f32[V, H]", y="f32[T, H]", ids="i32[T]")
    def scatter(x, y, ids):
        return tx.scatter(tx.tanh(x), y * 2, lambda t, h: (ids[t], h), combine, lambda t, h: ids[t] < 99)

    case = normal(4, 3), normal(7, 3), np.int32([0, -1, 3, 99, 0, 0, 1])
    assert_gradient(scatter, case)
    assert_gradient_on("cpu", scatter, case)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: tx.where(x > 0, tx.sqrt(x), 0),
        lambda x: tx.where(~(x > 0), 0, 2 * tx.log(x) - tx.sqrt(x) * 3),
        lambda x: tx.compute(lambda i: tx.where(x[i] > 0, tx.sqrt(x[i]), 0)),
        lambda x: tx.where(x > 0, tx.sum(tx.sqrt(x)[:, None] * tx.constant([[0.25, 0.75]]), 1), 0),
        lambda x: tx.where(x > 0, (tx.sqrt(x)[:, None] @ tx.constant([[1.0]]))[:, 0], 0),
        lambda x: tx.sum(tx.where(x[:, None] * tx.constant([1.0, 0.0]) > 0, tx.sqrt(x)[:, None], 0), 1),
        lambda x: tx.where(x[::-1] > 0, tx.sqrt(x)[::-1], 0),
        lambda x: tx.compute(lambda: tx.sum(lambda k: tx.sqrt(x)[k], extent=tx.cast(x[0], "i32"))),
    ],
)
def test_a_branch_that_is_not_chosen_gives_no_nan(function):
    np.testing.assert_array_equal(gradient(function, [1, 0, -4, NAN]), [0.5, 0, 0, 0])


def test_rows_that_are_not_chosen_give_no_nan_in_a_product():
    masked = tx.op(lambda x, w, keep: tx.where(keep[:, None], x @ w, 0))
    x, w, keep = X.copy(), normal(8, 8), np.array([True, False, True])
    x[1] = NAN
    assert_close(tx.vjp(masked)(x, w, keep, G), (G * keep[:, None] @ w.T, x[keep].T @ G[keep]))


def test_a_nan_in_a_chosen_branch_stays():
    assert np.isnan(gradient(lambda x: tx.where(x < 1, tx.sqrt(x), 0), [-1, 2])).tolist() == [True, False]


def test_a_query_with_no_key_and_keys_that_no_query_sees():
    q, k, v, g = (normal(1, 4, 8, seed=seed) for seed in range(4))
    mask = np.arange(4)[:, None] > np.arange(4)
    backward = tx.vjp(tx.ops.attention)
    d_q, d_k, d_v = backward(q, k, v, mask, g)
    expected = backward(q[:, 1:], k[:, :3], v[:, :3], mask[1:, :3], g[:, 1:])
    assert_close((d_q[:, 1:], d_k[:, :3], d_v[:, :3]), expected)
    assert not (d_q[:, 0].any() or d_k[:, 3].any() or d_v[:, 3].any())


def test_ragged_and_paged_attention():
    q, kc, vc = normal(2, 4, 8), normal(5, 16, 1, 8), normal(5, 16, 1, 8, seed=1)
    case = q, kc, vc, np.int32([[3, 1], [0, 99]]), np.int32([20, 7])
    assert_gradient(formulas.paged_decode, case)
    kc[2] = vc[2] = kc[0, 7:] = vc[0, 7:] = NAN
    assert all(np.isfinite(x).all() for x in tx.vjp(formulas.paged_decode)(*case, q))
    packed = *(normal(9, 2, 4, seed=seed) for seed in range(3)), np.int32([0, 4, 9])
    assert_gradient(formulas.varlen_attention, packed)


MOVES = {
    "convolution": lambda x, w: tx.ops.conv2d(x, w, padding=1),
    "strided": lambda x, w: tx.ops.conv2d(x, w, stride=(2, 3), padding=(1, 0)),
    "dilated": lambda x, w: tx.ops.conv2d(x, w, stride=(2, 3), dilation=2, padding=2),
    "grouped": lambda x, w: tx.ops.conv2d(x, w[:, :2], groups=2),
    "transposed": lambda x, w: tx.ops.conv_transpose2d(x, w, stride=2),
    "pools": lambda x, w: tx.ops.avg_pool2d(tx.ops.max_pool2d(x, 3, 2, 1), 2, 1, 1),
    "slices": lambda x, w: x[:, 1:, ::-2, 1::3] * 2 + x[:, :1, ::2, 1::3],
    "reshapes": lambda x, w: x.transpose(0, 2, 1, 3).reshape(-1, 2, 2 * x.shape[3]),
    "repeats": lambda x, w: tx.ops.tile(tx.ops.interpolate(x, scale_factor=2), (1, 2, 1, 1)),
    "rope": lambda x, w: tx.ops.rope(x.transpose(0, 2, 3, 1)),
    "diagonal": lambda x, w: tx.ops.einsum("iijk->ik", w),
}


@pytest.mark.quick(4)
@pytest.mark.parametrize("name", MOVES)
def test_an_affine_read_becomes_a_gather(name):
    op = tx.op(x="f32[B, 4, H, W]", w="f32[4, 4, 3, 3]")(MOVES[name])
    assert not any(isinstance(stage, Scatter) for stage in all_stages(program_of(tx.vjp(op))))
    assert_gradient(op, *((normal(*shape), normal(4, 4, 3, 3)) for shape in [(2, 4, 7, 8), (1, 4, 4, 5)]))


def _heads(length, heads=2):
    return [normal(1, heads, length, 32, seed=seed) for seed in range(3)]


KERNELS = {
    "rms norm": (rms_norm, (normal(70, 96), normal(96))),
    "rope": (tx.op(x="f32[B, N, S, 32]")(lambda x: tx.ops.rope(x)), _heads(20)[:1]),
    "convolution": (
        tx.op(x="f32[B, 16, H, W]", w="f32[24, 16, 3, 3]")(lambda x, w: tx.ops.conv2d(x, w, stride=2, padding=1)),
        (normal(2, 16, 9, 12), normal(24, 16, 3, 3)),
    ),
    "attention": (
        tx.op(**dict.fromkeys("qkv", "f32[B, N, S, 32]"))(lambda q, k, v: tx.ops.attention(q, k, v, causal=True)),
        _heads(70),
    ),
}


@pytest.mark.quick(2)
@pytest.mark.parametrize("name", KERNELS)
@pytest.mark.parametrize("target", ["cpu", "cuda", "bang", "xpu"])
def test_on_every_target(name, target):
    assert_gradient_on(target, *KERNELS[name], tolerance=1e-4)


@pytest.mark.sampled
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("dtype", ["f32", "f16"])
@pytest.mark.parametrize("target", ["cpu", "cuda", "bang", "xpu"])
def test_attention_stores_nothing_of_the_square_of_its_length(target, dtype, causal):
    op = tx.op(**dict.fromkeys("qkv", f"{dtype}[B, N, S, 64]"))(
        lambda q, k, v: tx.ops.attention(q, k, v, causal=causal)
    )
    assert arena_bytes(build(tx.vjp(op), target), {"B": 1, "N": 2, "S": 8192}) < 8192**2 // 2


def test_each_pass_of_masked_attention_skips_dead_tiles():
    kernels = tx.compile(tx.vjp(KERNELS["attention"][0])).kernels
    assert len(kernels) == 3 and all("dead terms are skipped" in kernel.plan for kernel in kernels)


def test_a_gradient_whose_shape_has_a_maximum_prints_and_parses():
    backward = tx.vjp(tx.op(x="f32[N]")(lambda x: x[2:] * 3))
    assert_close(tx.compile(tx.parse(str(backward)), "reference")(W, W[2:]), np.append([0, 0], W[2:] * 3))


def _scan_inputs(length):
    u, dt, b, c = (normal(2, length, width, seed=seed) for seed, width in enumerate((3, 3, 4, 4)))
    return u, np.abs(dt) / 4, -np.abs(normal(3, 4)), b, c


@pytest.mark.slow
def test_a_recurrence_with_a_large_state_keeps_it_only_for_each_chunk():
    assert_gradient(formulas.selective_scan, *map(_scan_inputs, (0, 5, 64, 150)))
    module = assert_gradient_on("cpu", formulas.selective_scan, _scan_inputs(150))
    assert arena_bytes(module, {"B": 1, "L": 8192, "D": 256, "N": 128}) < 8192 * 256 * 128 * 4 // 8
