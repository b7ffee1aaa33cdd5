"""Saved modules: what comes back from a .txm file, and what happens to one that is wrong."""

import copy
import dataclasses
import json
import os
import pickle
import random
import sys
from pathlib import Path

import numpy as np
import pytest
from onnx.helper import make_node

import texpr as tx
from tests.formulas import Formula
from tests.ops.cases import CASES
from tests.support import assert_close, normal, onnx_model, program_of
from texpr import cli, pipeline, ranks
from texpr.artifacts import snapshot, txm
from texpr.artifacts.build import build
from texpr.ir import primitives
from texpr.store import cache, encoding
from texpr.store.sections import Section, read_section
from texpr.targets.cpu import jit
from texpr.targets.registry import Options

# Written once by texpr 0.1.0 from `everything`, with precision={"y": "bf16"}. Never write it again.
VERSION_1 = Path(__file__).with_name("version1.txm")
WEIGHT = np.arange(-60, 60, dtype=np.float32).reshape(6, 20) / 4


@tx.op(x="f32[B, 6]", rows="i32[R]", log="inout f32[2 * T + 1]")
def everything(x, rows, log, exchange=True):
    tx.require(x.shape[0] <= 100)
    y = x[rows] @ tx.constant(WEIGHT)
    best = tx.compute(lambda r: tx.argmax(lambda n: y[r, n]))
    half = tx.compute(lambda i: tx.where(i > 0, log[i - 1], -np.inf) + i // 2, shape=log.shape)
    running = tx.ops.all_reduce(tx.scan(y, 1)) if exchange else tx.scan(y, 1)
    return {"running": running, "best": best, "half": half, "log": tx.scatter(log, y[:, 0], lambda r: rows[r], "sum")}


def check_everything(module):
    x, rows, log = np.arange(18, dtype=np.float32).reshape(3, 6) - 9, np.array([2, 0, 2], np.int32), np.ones(5, "f")
    running, best, half, state = module(x, rows, log)
    y = x[rows] @ WEIGHT
    np.testing.assert_array_equal(running, y.cumsum(1))
    assert (best.tolist(), half.tolist()) == (y.argmax(1).tolist(), [-np.inf, 1, 2, 2, 3])
    assert state is log
    assert log.tolist() == [1 + y[1, 0], 1, 1 + 2 * y[0, 0], 1, 1]
    with pytest.raises(IndexError, match="axis 0 of x"):
        module(x, rows + 1, log)
    with pytest.raises(ValueError, match="B <= 100"):
        module(normal(101, 6), rows, log)


@tx.op(x="f32[B, 96]")
def dense(x):
    return x @ tx.constant(normal(96, 200))


@pytest.fixture
def path(tmp_path):
    return tmp_path / "a model.txm"


@pytest.fixture
def no_compiler(monkeypatch):
    return lambda: monkeypatch.delattr(pipeline, "schedule")


def sections_of(path):
    with path.open("rb") as file:
        preamble, found = file.read(12), []
        while file.peek():
            found.append(read_section(file))
    return preamble, found


def rewrite(path, preamble, sections):
    path.write_bytes(b"".join([preamble, *(piece for section in sections for piece in section.pieces())]))


def test_a_version_1_file_still_opens():
    check_everything(module := tx.compile(VERSION_1))
    assert module.inputs == {"x": "f32[B, 6]", "rows": "i32[R]", "log": "inout f32[2 * T + 1]"}
    assert "bf16" in module.explain()
    kinds = {node[0] for node in sections_of(VERSION_1)[1][1].document["nodes"]}
    assert len(kinds) == 22  # all that version 1 has
    assert kinds <= {*encoding._KINDS, "array"}  # noqa: SLF001


def test_a_new_operation_needs_a_new_version():
    """And, if it takes several operands, its place in `encoding._OPERANDS`."""
    counts = (len(primitives.EXACT), len(primitives.MATH), len(encoding._KINDS), len(ranks.KINDS))  # noqa: SLF001
    assert (txm.VERSION, counts) == (3, (32, 25, 27, 8))


def test_native_code_starts_without_the_compiler(path, no_compiler, monkeypatch):
    first = tx.compile(everything, threads=2)
    first.save(path)
    no_compiler()
    check_everything(again := tx.compile(path, threads=1))
    check_everything(tx.load(path))
    monkeypatch.undo()
    assert (again.inputs, again.outputs, again.source) == (first.inputs, first.outputs, first.source)
    again.save(path.with_name("again.txm"))
    assert path.with_name("again.txm").read_bytes() == path.read_bytes()
    check_everything(pickle.loads(pickle.dumps(again)))


def test_the_weights_are_stored_once(path, no_compiler):
    tx.compile(wide := tx.op(x="f32[B, 512]")(lambda x: x @ tx.constant(normal(512, 1000)))).save(path)
    assert path.stat().st_size < 1.1 * 512 * 1000 * 4
    expected = wide(normal(3, 512))
    no_compiler()
    module = tx.compile(path)
    path.write_bytes(b"")
    np.testing.assert_array_equal(module(normal(3, 512)), expected)


@pytest.mark.parametrize("change", ["compiler", "processor", "target", "precision", "load", "save"])
def test_native_code_is_left_alone_unless_it_fits(path, monkeypatch, change):
    tx.compile(dense).save(path, native=change != "save")
    if change == "compiler":
        monkeypatch.setattr(cache, "code_digest", lambda *_: "a later release")
    if change == "processor":
        monkeypatch.setattr(jit, "identity", lambda processor: f"another {processor}")
    monkeypatch.delattr(snapshot, "restore")
    options = {"target": {"target": "cpu:baseline"}, "precision": {"precision": "f32"}}.get(change, {})
    module = tx.compile(tx.load(path, native=change != "load"), **options)
    assert_close(module(normal(3, 96)), normal(3, 96) @ normal(96, 200))


@pytest.mark.parametrize("family", ["reference", "cuda", "bang", "xpu"])
def test_every_target_saves_and_loads(path, family):
    first = tx.compile(everything, family, params={"exchange": False})
    first.save(path)
    assert tx.compile(path, family).source == first.source
    check_everything(tx.compile(path, "reference"))


@pytest.mark.slow
def test_every_operator_and_random_formulas_come_back_the_same(path):
    for op in [*(case.op()[0] for case in CASES), *(Formula(seed).op for seed in range(60))]:
        tx.compile(op, "reference").save(path)
        assert str(tx.load(path)) == str(op)


@pytest.mark.parametrize("dtype", ["bool", "u8", "i64", "u64", "f16", "bf16", "f64"])
def test_weights_of_any_type_and_layout(path, dtype):
    values = tx.op(lambda x: x.astype(dtype))(np.abs(normal(4, 6)) * 9)
    arrays = values.T, values[::-1, ::2], values[:0], values[1, 1, ...]
    tx.compile(tx.op(x="f32")(lambda x: tuple(map(tx.constant, arrays))), "reference").save(path)
    for actual, expected in zip(tx.compile(path, "reference")(0), arrays, strict=True):
        assert (actual.dtype, actual.shape, actual.tolist()) == (expected.dtype, expected.shape, expected.tolist())


def test_a_long_chain_needs_no_recursion(path):
    def chain(x):
        for _ in range(1500):
            x = x + 1
        return x

    tx.compile(tx.op(x="i32[N]")(chain), "reference").save(path)
    assert tx.compile(path, "reference")([1]).tolist() == [1501]


def test_an_onnx_model_with_its_precision(path, tmp_path, no_compiler):
    model = onnx_model([make_node("MatMul", ["in:0", "w"], ["y"])], {"in:0": ["M", 64]}, w=normal(64, 40))
    (tmp_path / "model.onnx").write_bytes(model.SerializeToString())
    _, first = (tx.compile(tmp_path / "model.onnx", precision="i8") for _ in range(2))  # the second is from the cache
    first.save(path)
    x = normal(5, 64)
    np.testing.assert_array_equal(tx.compile(tx.load(path, native=False))(x), first(x))
    np.testing.assert_array_equal(tx.compile(path, dims={"M": 5})(x), first(x))
    assert_close(tx.compile(path, precision="f32")(x), x @ normal(64, 40))
    assert not np.allclose(first(x), x @ normal(64, 40), atol=1e-3)
    no_compiler()
    np.testing.assert_array_equal(tx.compile(path).run({"in:0": x})["y"], first(x))


def test_a_model_that_is_compiled_for_each_call_is_refused(path):
    model = onnx_model([make_node("Reshape", ["x", "shape"], ["y"])], {"x": ["N"], "shape": (7, [2])})
    with pytest.raises(NotImplementedError, match="shape"):
        tx.compile(model).save(path)
    tx.compile(model, params={"shape": np.array([2, -1])}).save(path)
    assert tx.compile(path)(normal(6)).shape == (2, 3)


def test_every_option_but_those_of_the_host_is_saved(path):
    options = Options(simulate=True, threads=3, reuse_memory=False, precision=(("*", tx.ir.dtypes.F16),), shard=True)
    build(program_of(dense), "reference", options).save(path)
    loaded = txm.without_file(program_of(tx.load(path)), Options())[1]
    assert loaded == dataclasses.replace(options, simulate=False, threads=None)


def test_a_saved_op_takes_narrower_shapes_and_joins_other_ops(path):
    tx.compile(everything, "reference").save(path)
    saved = tx.load(path)
    check_everything(tx.compile(saved, "reference", types={"rows": "i32[3]"}, dims={"T": 2}))
    outer = tx.op(x="f32[R, 6]", rows="i32[B]", log="inout f32[5]")(lambda x, rows, log: saved(x, rows, log))
    with pytest.raises(ValueError, match="R = 101"):
        tx.compile(outer, "reference")(normal(101, 6), [0], normal(5))
    assert_close(outer(normal(3, 6), [1], normal(5)), everything(normal(3, 6), [1], normal(5)))
    with pytest.raises(TypeError, match=r"takes x: f32\[B, 6\]"):
        tx.compile(saved, types={"x": "f16[B, 6]"})


def test_collectives_keep_their_number_of_ranks(path, monkeypatch):
    tx.compile(everything, "reference").save(path)
    monkeypatch.setattr(ranks, "count", lambda: 2)
    with pytest.raises(ValueError, match="between 1 ranks, but there are 2"):
        tx.load(path)


def test_a_failed_save_keeps_the_old_file(path, monkeypatch):
    def full(_):
        raise OSError(28, "No space left on device")

    module = tx.compile(dense)
    path.write_bytes(b"old")
    monkeypatch.setattr(os, "fsync", full)
    for place, message in [(path, "No space"), (path / "inner.txm", "cannot save"), (path.with_suffix(".npz"), ".txm")]:
        with pytest.raises(tx.TexprError, match=message):
            module.save(place)
    assert [(file, file.read_bytes()) for file in path.parent.iterdir()] == [(path, b"old")]


def test_files_that_cannot_be_read_say_why(path):
    good = VERSION_1.read_bytes()
    for content, message in [
        (b"", "not a saved module"),
        (b"version https://git-lfs", "Git LFS"),
        (good[:8] + b"\4" + good[9:], "format version 4"),
        (good[:2000], "damaged: it ends too soon"),
        (good[:-40] + b"?" + good[-39:], "native=False"),
    ]:
        path.write_bytes(content)
        with pytest.raises(tx.TexprError, match=message):
            tx.load(path)
    check_everything(tx.compile(tx.load(path, native=False)))


def test_any_damage_is_noticed(path):
    rng, good = random.Random(0), VERSION_1.read_bytes()
    for trial in range(300):
        at = trial if trial < 64 else rng.randrange(len(good))
        flipped = bytes([good[at] ^ 1 << rng.randrange(8)])
        path.write_bytes(good[:at] + rng.choice([flipped + good[at + 1 :], b"", flipped + good[at:-1]]))
        with pytest.raises(tx.TexprError):
            tx.load(path)


def mutate(document, rng):
    places = [(document, key) for key in document]
    for holder, key in places:
        if isinstance(value := holder[key], dict | list):
            places += [(value, inner) for inner in (value if isinstance(value, dict) else range(len(value)))]
    (holder, key), (other, its) = rng.choice(places), rng.choice(places)
    odd = rng.choice([None, True, -1, 0, 1 << 70, 0.5, "", "add", "program", [], {}, [[[]]]])
    if isinstance(holder[key], int) and rng.random() < 0.7:
        holder[key] += rng.choice([-3, -2, -1, 1])
    elif rng.random() < 0.2:
        del holder[key]
    else:
        holder[key] = copy.deepcopy(rng.choice([odd, other[its]]))


@pytest.mark.parametrize("seeds", [range(400), pytest.param(range(400, 20_000), marks=pytest.mark.long)], ids=str)
def test_nonsense_with_good_checksums_is_refused_or_is_a_program(path, seeds):
    preamble, (head, portable, _) = sections_of(VERSION_1)
    outcomes = set()
    for seed in seeds:
        rng, documents = random.Random(seed), json.loads(json.dumps([head.document, portable.document]))
        for _ in range(rng.randint(1, 2)):
            if document := documents[rng.random() > 0.03]:
                mutate(document, rng)
        rewrite(path, preamble, [Section(documents[0]), Section(documents[1], portable.arrays)])
        try:
            outcomes.add(bool(tx.compile(tx.load(path, native=False), "reference").source))
        except tx.TexprError as error:
            outcomes.add(type(error).__name__)
    assert {True, "ParseError"} <= outcomes


def test_the_commands_write_and_take_saved_modules(path, tmp_path, monkeypatch, capsys, no_compiler):
    def texpr(*args):
        monkeypatch.setattr(sys, "argv", ["texpr", *map(str, args)])
        with pytest.raises(SystemExit) as caught:
            cli.main()
        assert not caught.value.code
        return capsys.readouterr().out

    assert texpr("compile", "examples/matmul.tx", "--precision", "bf16", "-o", path) == f"{path}\n"
    assert "bf16" in texpr("explain", path, "--dim", "K=4")
    assert "__mlu_global__" in texpr("compile", f"{path}:matmul", "--target", "bang")
    assert json.loads(texpr("verify", path, "--target", "cpu", "--json"))["ok"]
    texpr("compile", path, "-o", tmp_path / "plain.txm", "--no-native")
    assert len(sections_of(tmp_path / "plain.txm")[1]) == 2
    expected = texpr("run", path, "--no-native")
    no_compiler()
    assert texpr("run", path) == expected
