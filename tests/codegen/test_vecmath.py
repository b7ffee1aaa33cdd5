import functools
import math

import numpy as np
import pytest

from texpr.codegen import rare_math, vecmath
from texpr.ir import expr as ex
from texpr.ir import index as ix
from texpr.ir import primitives, program, reference
from texpr.ir.dtypes import F32, F64, Array

NAMES = [
    "exp",
    "exp2",
    "expm1",
    "sigmoid",
    "tanh",
    "erf",
    "log",
    "log2",
    "log10",
    "log1p",
    "sin",
    "cos",
    "rsqrt",
    *("tan", "arcsin", "arccos", "arctan", "sinh", "cosh", "arcsinh", "arccosh", "arctanh", "cbrt"),
]
LARGEST = float(np.finfo(np.float32).max)


@pytest.fixture(params=["fused", "unfused"])
def fma(request: pytest.FixtureRequest, monkeypatch: pytest.MonkeyPatch) -> None:
    if request.param == "unfused":
        monkeypatch.setitem(primitives.EXACT, "fma", lambda a, b, c: a * b + c)


def formula(name: str, size: int = 1) -> tuple[program.Input, program.Compute]:
    source = program.Input("x", F32, (ix.index(size),))
    axes = program.axes_for(source.shape)
    body = rare_math.expand(name, [ex.load(source, axes)])
    assert body is not None and body.dtype is F32
    return source, program.compute(name, axes, body)


def evaluate(name: str, values: Array | list[float]) -> Array:
    source, stage = formula(name, len(values))
    return reference.evaluate_stage(stage, {source: np.asarray(values, np.float32)}, {})


@functools.cache
def points() -> Array:
    """All of f32 evenly, the range where the functions vary, and the neighbours of hard cases."""
    rng = np.random.default_rng(0)
    spread = (np.arange(1 << 20) << 12) + rng.integers(0, 1 << 12, 1 << 20)
    edges = [
        0,
        1e-42,
        2**-126,
        2**-25,
        0.5,
        0.5**0.5,
        1,
        4,
        10,
        20,
        88.72284,
        89.41599,
        103.97208,
        128,
        150,
        39000,
        1e30,
        math.inf,
    ]
    hard = np.concatenate([edges, np.arange(1, 25000) * math.pi / 2]).astype(np.float32)
    near = (hard.view(np.uint32)[:, None] + np.arange(-1, 2)).ravel()
    bits = np.concatenate([spread, near, near ^ (1 << 31)]).astype(np.uint32)
    busy = np.concatenate([rng.uniform(-5, 5, 1 << 16), rng.uniform(-155, 130, 1 << 16)])
    return np.concatenate([bits.view(np.float32), busy.astype(np.float32)])


@functools.lru_cache(maxsize=1)
def exact(name: str) -> Array:
    with np.errstate(all="ignore"):
        return primitives.apply(name, [points()], F64)


@pytest.mark.usefixtures("fma")
@pytest.mark.parametrize("name", NAMES)
def test_accuracy(name: str) -> None:
    got, want = evaluate(name, points()), exact(name)
    with np.errstate(all="ignore"):
        rounded = want.astype(np.float32)
    special = ~np.isfinite(rounded) | (want == 0)
    np.testing.assert_array_equal(got[special], rounded[special])
    signed = ~np.isnan(want)
    np.testing.assert_array_equal(np.signbit(got[signed]), np.signbit(want[signed]))
    got, want = got[~special], want[~special]
    error = np.abs(got - want) / np.ldexp(1.0, np.maximum(np.frexp(want)[1] - 24, -149))
    assert error.max() < 3.6, f"{name}({points()[~special][error.argmax()]!r})"
    if name in ("sigmoid", "tanh", "erf", "sin", "cos"):
        assert np.abs(got).max() <= 1


@pytest.mark.usefixtures("fma")
@pytest.mark.parametrize(
    ("name", "cases"),
    [
        ("exp", {0: 1, -200: 0, -3e38: 0, -math.inf: 0, 89: math.inf}),
        ("exp2", {n: 2.0**n for n in range(-149, 128)}),
        ("expm1", {-20: -1, -math.inf: -1}),
        ("log", {1: 0}),
        ("log2", {2.0**n: n for n in range(-149, 128)}),
        ("log10", {10.0**n: n for n in range(11)}),
        ("sigmoid", {0: 0.5, 20: 1, math.inf: 1, -200: 0, -math.inf: 0}),
        ("tanh", {sign * x: sign for x in (10, LARGEST, math.inf) for sign in (1, -1)}),
        ("erf", {sign * x: sign for x in (4, LARGEST, math.inf) for sign in (1, -1)}),
        ("cos", {0: 1, math.pi: -1}),
        ("sin", {math.pi / 2: 1}),
    ],
)
def test_exact_values(name: str, cases: dict[float, float]) -> None:
    assert evaluate(name, list(cases)).tolist() == list(cases.values())


@pytest.mark.parametrize("name", ["exp", "exp2", "sigmoid"])
def test_masked_scores_do_not_underflow(name: str, monkeypatch: pytest.MonkeyPatch) -> None:
    def multiply(a: Array, b: Array) -> Array:
        with np.errstate(under="raise"):
            return np.multiply(a, b)

    monkeypatch.setitem(primitives.EXACT, "mul", multiply)
    monkeypatch.setitem(primitives.EXACT, "fma", lambda a, b, c: multiply(a, b) + c)
    assert not evaluate(name, [-1e4, -1e9, -LARGEST, -math.inf]).any()


@pytest.mark.parametrize(("name", "limit"), [("exp", 15), ("sigmoid", 15), ("tanh", 15), ("erf", 20)])
def test_hot_functions_are_short(name: str, limit: int) -> None:
    ops = [node.op for node in ex.walk(formula(name)[1].body) if isinstance(node, ex.Apply)]
    assert len(ops) - ops.count("bitcast") <= limit
    assert "branch" not in ops and ops.count("div") <= 1


@pytest.mark.usefixtures("fma")
@pytest.mark.parametrize(("name", "limit"), [("arctan2", 3.6), ("hypot", 2), ("pow", 0.501), ("fmod", 0)])
def test_accuracy_with_two_operands(name: str, limit: float) -> None:
    rng = np.random.default_rng(0)
    edges = np.array([0, 1e-45, 1e-30, 0.5, 1, 2, 3, 2**24 + 2, 1e30, math.inf, math.nan])
    grid = np.meshgrid(*[np.concatenate([edges, -edges])] * 2)
    usual, whole = rng.uniform(-9, 9, (2, 1 << 16)), rng.integers(-20, 20, (2, 1 << 12))
    near_one = [1 + rng.normal(0, 1e-3, 1 << 14), rng.uniform(-3e4, 3e4, 1 << 14)]
    divisors = rng.uniform(0.1, 9, 1 << 16).astype(np.float32)
    multiples = [divisors * rng.integers(0, 1 << rng.integers(1, 30, 1 << 16)), divisors]
    parts = zip((side.ravel() for side in grid), usual, whole, near_one, multiples, rng.choice(points(), (2, 1 << 17)))
    with np.errstate(all="ignore"):
        arrays = [np.concatenate(side).astype(np.float32) for side in parts]
        sources = [program.Input(side, F32, (ix.index(len(arrays[0])),)) for side in "ab"]
        axes = program.axes_for(sources[0].shape)
        stage = program.compute(name, axes, rare_math.expand(name, [ex.load(source, axes) for source in sources]))
        got, want = reference.evaluate_stage(stage, dict(zip(sources, arrays)), {}), primitives.apply(name, arrays, F64)
        special = ~np.isfinite(rounded := want.astype(np.float32)) | (want == 0)
    np.testing.assert_array_equal(got[special], rounded[special])
    np.testing.assert_array_equal(np.signbit(got[want == want]), np.signbit(want[want == want]))
    got, want = got[~special], want[~special]
    assert (np.abs(got - want) / np.ldexp(1.0, np.maximum(np.frexp(want)[1] - 24, -149))).max() <= limit


def test_f64_is_left_to_libm() -> None:
    assert vecmath.expand("exp", [ex.const(1, F64)]) is None
    assert rare_math.expand("arctan2", [ex.const(1, F64)] * 2) is None
