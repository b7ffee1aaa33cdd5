"""Shapes that a model computes from its dims, against onnxruntime."""

import pickle
import random

import numpy as np
import onnx
import pytest

import texpr as tx
from tests.onnx.arithmetic import assert_matches, data, model_of
from texpr.runtime.module import artifact_of

FEW = [(1 + n % 3, n) for n in (*range(1, 13), 41, 90)]
MANY = [(1 + n % 3, n) for n in range(1, 200)]


def crop(start):
    return f"Slice(x, [{start}], [Add({start}, 4)], [1])"


def filled(size):
    return f"ConstantOfShape([i64({size})])"


CROPS = [
    crop("Div(Sub(N, 4), 2)"),
    crop("i64(Div(f32(Sub(N, 4)), 2.0))"),
    crop("i64(Round(Div(f32(Sub(N, 4)), 2.0)))"),
]
# One program serves every size.
EXACT = [
    crop("Max(Div(Sub(N, 4), 2), 0)"),
    crop("Div(Sub(N, M), 2)"),
    "CenterCropPad(x, [2, 7])",
    "Pad(x, [0, Div(Sub(9, N), 2), 0, Div(Sub(9, N), -3)], mode='constant')",
    "Pad(x, [0, Div(Sub(N, 5), 2), 0, 1], mode='edge')",
    "Pad(x, [0, Mod(Neg(N), 8), 0, Mod(Sub(5, N), 3, fmod=1)])",
    "Pad(x, [0, 0, 0, Sub(i64(Mul(Ceil(Div(f32(N), 8.0)), 8.0)), N)])",
    "Slice(x, [Abs(Sub(N, 6))], [Where(Greater(N, 8), 8, N)], [1])",
    "Slice(x, [Sign(Sub(6, N))], [Neg(Clip(Sub(N, 3), 0, 4))], [1])",
    "Slice(x, [Sub(5, N)], [Sub(N, 9)], [1], [-2])",
    "Slice(x, [1], [Min(N, INT_MAX)], [1])",
    "Slice(x, [1], [INT_MAX], [1], [INT_MAX])",
    "Slice(x, [-2], [INT_MIN], [1], [INT_MIN])",
    "Slice(x, [INT_MAX], [INT_MIN], [1], [-INT_MAX])",
    "Gather(x, Sub(N, 7), axis=1)",
    "Range(0.0, f32(N), 1.0)",
    "Range(0.5, f32(N), 0.7)",
    "Range(f32(N), 0.0, -1.5)",
    "Range(N, 0, Neg(M))",
    "Range(i32(N), int32(0), int32(-2))",
    "Resize(x, '', [1.0, Div(f32(Mul(N, 2)), f32(N))])",
    "Resize(x, '', [1.0, 0.7], mode='linear')",
    filled("Where(Xor(Equal(Mod(N, 3), 1), Not(Less(M, 2))), Add(N, 2), M)"),
    filled("Round(Div(f32(N), 4.0))"),
    filled("Mul(Div(30.0, f32(Min(M, N))), f32(N))"),
    filled("u8(Mul(N, 7))"),
    filled("Greater(Mul(f32(N), 0.5), f32(M))"),
]
# Some of the sizes break an assumption, and get another compilation.
USUAL = [
    *CROPS,
    filled("Mul(f32(N), 1.3)"),  # 116 at 90
    filled("Mul(f64(N), double(0.7))"),  # 62 at 90
    filled("Mul(Div(1.0, f32(N)), f32(N))"),  # 0 at 41
    filled("Mod(i64(Mul(i32(N), int32(2**28))), 7)"),
    "Range(0.0, 1.0, Div(1.0, f32(N)))",
    "Shape(Resize(x, '', [1.0, 1.3]))",
    "Resize(x, '', [1.0, Div(13.0, f32(N))], mode='linear')",
    "Reshape(x, [Where(Greater(N, 5), -1, M), N])",
    "Reshape(x, [Where(Greater(N, 5), 0, N), -1])",
    "Reshape(x, i64([Where(Greater(N, 5), int32(-1), i32(M)), i32(N)]))",
    "Squeeze(x)",
]
# These have no formula, so each value gets a compilation.
APART = [
    filled("Sqrt(f32(N))"),
    filled("Pow(2.0, Ceil(Div(Log(f32(N)), Log(2.0))))"),
    "Resize(x, '', [1.0, Sqrt(f32(M))], mode='linear')",
    "Slice(x, [0], [N], [1], [M])",
    "Slice(x, [1], [Add(M, INT_MAX)], [1])",
    "Slice(x, [Add(INT_MIN, M)], [Sub(INT_MAX, M)], [1])",
    "Slice(x, [1], [Mul(N, 2**62)], [1])",
    "Slice(x, [1], [Where(Greater(N, 5), INT_MAX, 2)], [1])",
    "Range(Sub(INT_MAX, M), INT_MAX, 1)",
    "Concat(Squeeze(x), [1.0], axis=0)",  # valid only where an axis is squeezed
]


def reloaded(module, folder):
    """A saved module holds one program, and cannot compile another."""
    module.save(folder / "model.txm")
    return tx.compile(folder / "model.txm", "reference")


@pytest.mark.parametrize("text", EXACT)
def test_one_program_serves_every_size(text, tmp_path):
    model = model_of(text)
    assert_matches(reloaded(tx.compile(model, "reference"), tmp_path), model, FEW)


@pytest.mark.parametrize("text", USUAL)
def test_an_unusual_size_is_compiled_apart_or_refused_by_a_saved_module(text, tmp_path):
    module = tx.compile(model := model_of(text), "reference")
    assert_matches(module, model, FEW)
    with pytest.raises(ValueError, match=r"assumes.*dims="):
        assert_matches(reloaded(module, tmp_path), model, FEW)


@pytest.mark.parametrize(("text", "shape"), [("Squeeze(x)", (90,)), ("Resize(x, '', [1.0, 1.3])", (1, 116))])
def test_the_command_takes_an_unusual_size(text, shape, texpr, tmp_path):
    onnx.save(model_of(text), model := tmp_path / "model.onnx")
    np.save(tmp_path / "x.npy", data(1, 90))
    given = ("--input", f"x={tmp_path / 'x.npy'}")
    assert texpr("run", model, *given, "-o", tmp_path / "y.npy")[0] == 0
    assert np.load(tmp_path / "y.npy").shape == shape
    assert texpr("verify", model, *given, "--target", "cpu")[0] == 0
    assert texpr("profile", model, *given)[0] == 0
    assert texpr("profile", model, "--dim", "M=1", "--dim", "N=90")[0] == 0


@pytest.mark.parametrize("text", APART)
def test_a_size_without_a_formula_is_compiled_for_each_value(text):
    module = tx.compile(model := model_of(text), "reference")
    assert_matches(module, model, FEW)
    with pytest.raises(NotImplementedError, match="dims="):
        module.explain()


def test_a_size_that_a_kernel_computes_needs_one_compile():
    module = tx.compile(model := model_of(filled("ReduceSum(Range(0, M, 1), keepdims=0)")), "reference")
    assert_matches(module, model, FEW)
    assert "in parts" in module.explain()


@pytest.mark.parametrize("text", CROPS)
def test_a_centre_crop_has_a_fixed_size(text):
    assert list(tx.compile(model_of(text), "reference").outputs.values()) == ["f32[M, 4]"]


@pytest.mark.parametrize(
    ("width", "mode", "size"),
    [
        ("Mod(Sub(4, Mod(N, 4)), 4)", "constant", "4 * ((N + 3) // 4)"),
        ("Mod(Neg(N), 4)", "reflect", "4 * ((N + 3) // 4)"),
        ("Mod(N, 2)", "edge", "2 * ((N + 1) // 2)"),
        ("Sub(4, Mod(N, 4))", "constant", "4 * (N // 4) + 4"),
        ("Sub(8, Mod(N, 4))", "constant", "N + 8 - N % 4"),
        ("Mod(N, 4)", "constant", "N + N % 4"),
    ],
)
def test_a_size_padded_to_a_multiple_is_written_as_one(width, mode, size):
    model = model_of(f"Pad(x, [0, Div({width}, 2), 0, Sub({width}, Div({width}, 2))], mode='{mode}')")
    assert_matches(module := tx.compile(model, "reference"), model, FEW)
    assert list(module.outputs.values()) == [f"f32[M, {size}]"]


def test_a_rounding_error_costs_one_compilation_for_all_the_sizes_that_have_it():
    module = tx.compile(model := model_of(filled("Mul(f64(N), double(0.7))")), "reference")
    assert_matches(module, model, [(1, n) for n in (89, 90, 170, 180, 330, 340)])
    assert len(artifact_of(module).others.found) == 1


def test_arithmetic_that_is_only_data_assumes_nothing():
    module = tx.compile(model := model_of("Add(x, f32(Div(Sub(i64(Mul(f32(N), 1.3)), 9), 2)))"))
    assert "requires" not in module.explain()
    assert_matches(module, model, FEW)


def test_a_cached_pickled_or_directly_called_model_still_takes_unusual_sizes(tmp_path):
    onnx.save(model := model_of(CROPS[0]), path := tmp_path / "model.onnx")
    first, cached = tx.compile(path), tx.compile(path)
    np.testing.assert_array_equal(first(data(1, 9)), [[3, 4, 5, 6]])
    assert "define" in cached.source
    for module in (cached, pickle.loads(pickle.dumps(tx.compile(model, "reference"))), tx.load(path)):
        assert_matches(module, model, [(1, 9), (1, 2), (1, 8)])


def test_a_huge_step_writes_its_output():
    module = tx.compile(model_of("Slice(x, [1], [INT_MAX], [1], [INT_MAX])"))
    (name,) = module.outputs
    assert module.run({"x": data(1, 5)}, out={name: np.full((1, 1), -7, np.float32)})[name] == 2


def test_a_bound_that_overflows_is_refused():
    module = tx.compile(model := model_of("Slice(x, [1], [Mul(Mul(Mul(N, N), Mul(N, N)), 2**39)], [1])"), "reference")
    assert_matches(module, model, [(1, 5)])
    with pytest.raises(tx.TexprError, match="too large"):
        module(data(1, 64))


def test_a_long_chain_of_choices_compiles_quickly():
    size = "N"
    for number in range(30):
        size = f"Abs(Sub({size}, {number % 5}))"
    module = tx.compile(model := model_of(filled(size)), "reference")
    assert_matches(module, model, [(1, 3), (1, 90)])


@pytest.mark.parametrize("use", ["{}", "i64(Mul(f32({}), 2.0))"])
def test_the_size_of_a_tensor_may_have_a_long_formula(use, tmp_path):
    size = "N"
    for divisor in range(3, 11):
        size = f"(lambda n, Add=Add, Div=Div: Add(n, Div(n, {divisor})))({size})"
    model = model_of(filled(use.format(f"Size({filled(size)})")))
    assert_matches(reloaded(tx.compile(model, "reference"), tmp_path), model, [(1, 2), (1, 9)])


@pytest.mark.long
@pytest.mark.parametrize("text", EXACT + USUAL + APART)
def test_many_sizes_on_the_cpu(text):
    assert_matches(tx.compile(model := model_of(text)), model, MANY)


def random_size(rng, depth, kind="int"):
    def part(kind=kind):
        return random_size(rng, depth - 1, kind)

    if kind == "bool":
        operands = rng.choice(["int", "int", "float"])
        return f"{rng.choice(['Less', 'GreaterOrEqual', 'Equal'])}({part(operands)}, {part(operands)})"
    if depth <= 0:
        constant = rng.randint(-9, 9) if kind == "int" else rng.choice([0.5, 0.7, 1.3, -2.5, 3.0, 0.1])
        return rng.choice([str(constant), *(dim if kind == "int" else f"f32({dim})" for dim in "NNM")])
    divisor = rng.choice([2, 3, -2, 8, "N", "M", "Neg(M)"])
    divisor = divisor if kind == "int" else f"f32({divisor})"
    unary = ["Abs", "Neg", "Sign", *(["Floor", "Ceil", "Round"] if kind == "float" else [])]
    forms = [
        lambda: f"{rng.choice(['Add', 'Sub', 'Sub', 'Mul', 'Min', 'Max'])}({part()}, {part()})",
        lambda: f"Sub({part()}, {random_size(rng, 0, kind)})",
        lambda: f"{rng.choice(unary)}({part()})",
        lambda: f"Div({part()}, {divisor})",
        lambda: f"Mod({part()}, {divisor}, fmod={1 if kind == 'float' else rng.randrange(2)})",
        lambda: f"Where({part('bool')}, {part()}, {part()})",
        lambda: f"i64({part('float')})" if kind == "int" else f"f32({part('int')})",
        lambda: f"i64(i32({part('float')}))" if kind == "int" else f"Mul({part()}, {random_size(rng, 0, kind)})",
    ]
    return rng.choice(forms)()


@pytest.mark.long
@pytest.mark.parametrize("seed", range(300))
def test_random_arithmetic(seed):
    rng = random.Random(seed)
    a, b = (random_size(rng, rng.randint(2, 4)) for _ in range(2))
    uses = [
        f"Slice(x, [{a}], [{b}], [1], [{rng.choice([1, 2, -1, -3])}])",
        f"Pad(x, [0, Clip({a}, -1, 50), 0, Clip({b}, 0, 50)])",
        f"Range(Clip({a}, -500, 500), Clip({b}, -500, 500), {rng.choice([1, -2])})",
    ]
    model = model_of(rng.choice(uses))
    assert_matches(tx.compile(model, "reference" if seed % 10 else "cpu"), model, MANY[:100] if seed % 10 else FEW)
