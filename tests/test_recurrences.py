"""`tx.recur`: its values, the kernels that it becomes, its mistakes, and the tools on it."""

import numpy as np
import pytest

import texpr as tx
from benchmarks.kernels import formulas
from tests.support import assert_close, build, is_simulated, normal, one_machine_of_each_target


@tx.op(a="f32[B, L, D]", b="f32[B, L, D]")
def gated(a, b):
    def step(t, h):
        h = a[:, t] * h + b[:, t]
        return h, h

    batch, length, width = a.shape
    last, every = tx.recur(step, tx.ops.zeros((batch, width), "f32"), extent=length)
    return every.transpose(1, 0, 2), last


def gated_in_numpy(a, b):
    h, every = np.zeros((a.shape[0], a.shape[2])), np.empty(a.shape)
    for t in range(a.shape[1]):
        every[:, t] = h = a[:, t] * h + b[:, t]
    return every, h


INPUT_WEIGHTS, STATE_WEIGHTS = normal(20, 48) / 4, normal(48, 48) / 7


@tx.op(x="f32[L, B, 20]")
def elman(x):
    def step(t, h):
        return tx.tanh(x[t] @ tx.constant(INPUT_WEIGHTS) + h @ tx.constant(STATE_WEIGHTS)), None

    return tx.recur(step, tx.ops.zeros((x.shape[1], 48)), x.shape[0])[0]


@tx.op(x="f32[L, D]")
def mixing(x):
    """A scan in the step needs a kernel of its own, so the host loops."""
    return tx.recur(lambda t, h: (tx.tanh(tx.scan(h, 0) / 4 + x[t]), None), x[0], x.shape[0])[0]


@one_machine_of_each_target
def test_one_compile_serves_every_length(target):
    module = build(gated, target)
    for shape in ((2, 9, 70), (1, 1, 3), (3, 0, 5), (0, 4, 5)):
        a, b = normal(*shape) / 2, normal(*shape, seed=1)
        assert_close(module(a, b), gated_in_numpy(a, b))


@one_machine_of_each_target
def test_the_selective_scan(target):
    u, dt, b, c = normal(2, 11, 70), np.abs(normal(2, 11, 70, seed=1)) / 4, normal(2, 11, 16), normal(2, 11, 16, seed=1)
    decays, h, expected = -np.abs(normal(70, 16)), 0, np.empty(u.shape)
    for t in range(11):
        h = np.exp(dt[:, t, :, None] * decays) * h + (dt[:, t] * u[:, t])[..., None] * b[:, t, None]
        expected[:, t] = (h * c[:, t, None]).sum(-1)
    for dims in ({}, {"N": 16}):
        assert_close(build(formulas.selective_scan, target, dims=dims)(u, dt, decays, b, c), expected)


@one_machine_of_each_target
def test_the_gated_delta_rule(target):
    q, k, v = normal(2, 7, 3, 16) / 4, normal(2, 7, 3, 16, seed=1) / 4, normal(2, 7, 3, 40)
    g, beta, state, expected = -np.abs(normal(2, 7, 3)), np.abs(normal(2, 7, 3, seed=1)) / 2, 0, np.empty(v.shape)
    for t in range(7):
        state = (state + np.zeros((2, 3, 16, 40))) * np.exp(g[:, t])[..., None, None]
        delta = (v[:, t] - np.einsum("bhkv,bhk->bhv", state, k[:, t])) * beta[:, t, :, None]
        state = state + k[:, t, :, :, None] * delta[:, :, None]
        expected[:, t] = np.einsum("bhkv,bhk->bhv", state, q[:, t])
    for dims in ({}, {"K": 16}):
        assert_close(build(formulas.gated_delta_rule, target, dims=dims)(q, k, v, g, beta), expected)


@pytest.mark.parametrize(
    ("op", "dims"),
    [
        (gated, {"B": 4, "D": 4096}),
        (formulas.selective_scan, {"B": 2, "D": 1536, "N": 16}),
        (formulas.gated_delta_rule, {"B": 4, "H": 16, "K": 32, "V": 128}),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
@one_machine_of_each_target
def test_a_state_that_fits_takes_one_kernel_and_linear_time(op, dims, target):
    module = tx.compile(op, target)
    short, long = (module.estimate(dims | {"L": length}) for length in (500, 4000))
    assert len(short.launches) == len(long.launches) <= 2
    assert 6 < long.seconds / short.seconds < 10


def test_the_input_product_leaves_the_loop():
    module, x, h = tx.compile(elman), normal(30, 5, 20), np.zeros((5, 48))
    for row in x:
        h = np.tanh(row @ INPUT_WEIGHTS + h @ STATE_WEIGHTS)
    assert_close(module(x), h)
    product, loop = module.kernels
    assert "each task loops" in loop.plan
    assert "each task loops" not in product.plan


def test_the_host_repeats_what_one_kernel_cannot(accelerator):
    module, x = build(mixing, accelerator), normal(6, 50)
    h = x[0]
    for row in x:
        h = np.tanh(np.cumsum(h) / 4 + row)
    assert_close(module(x), h)
    launches = len(module.estimate({"L": 6, "D": 50}).launches)
    assert launches > 6 and (not is_simulated(accelerator) or launches == module.counters.launches)
    assert "for each t < L" in module.explain()


def test_states_are_swapped_at_once():
    def fibonacci(n):
        return tx.recur(lambda _, pair: ((pair[1], pair[0] + pair[1]), pair[0]), (n[0], n[1]), n.shape[0])[1]

    assert tx.op(n="i64[N]")(fibonacci)(np.arange(8)).tolist() == [0, 1, 1, 2, 3, 5, 8, 13]


def test_a_read_beyond_the_steps_is_refused():
    ahead = tx.op(x="f32[L]", y="f32[M]")(lambda x, y: tx.recur(lambda t, h: (h + y[t], None), x[0], x.shape[0])[0])
    assert ahead(np.ones(3, "f"), np.ones(3, "f")) == 4
    with pytest.raises(IndexError):
        ahead(np.ones(4, "f"), np.ones(3, "f"))


def test_a_division_in_a_step_is_exact_if_a_jump_follows_the_loop(target):
    op = tx.op(x="f32[2, N]")(lambda x: tx.floor(tx.recur(lambda t, h: (h / x[t], None), x[0] * x[1] * 7, 2)[0]))
    x = np.random.default_rng(0).integers(1, 1000, (2, 500)).astype("f")
    assert (build(op, target)(x) == 7).all()


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (lambda t, h: h, "returns two things"),
        (lambda t, h: (h[:2], None), "the step makes it"),
        (lambda t, h: (h.astype("i32"), None), "give the initial state that type"),
        (lambda t, h: ((h, h), None), "the state has 1 tensors"),
        (lambda t, h: (h, tx.ops.zeros((t + 1,))), "cannot change from step to step"),
    ],
)
def test_mistakes(step, message):
    with pytest.raises(tx.TexprError, match=message):
        tx.compile(tx.op(x="f32[3]")(lambda x: tx.recur(step, x, 4)[0]))


@pytest.mark.parametrize("op", [gated, elman, mixing], ids=lambda op: op.__name__)
@pytest.mark.quick(1)
def test_the_commands(op, texpr, tmp_path):
    tx.compile(op, "reference").save(path := tmp_path / "op.txm")
    assert texpr("verify", path, "--target", "cpu")[0] == 0
    assert "GFLOP/s" in texpr("profile", path)[1]
    assert "predicted" in texpr("profile", path, "--target", "bang")[1]
    assert texpr("tune", path, "--budget", 0, "-o", tmp_path / "plans.json")[0] == 0
    assert texpr("compile", path, "--plans", tmp_path / "plans.json", "-o", tmp_path / "out")[0] == 0
