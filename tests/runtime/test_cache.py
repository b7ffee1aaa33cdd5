import os

import numpy as np
import onnx
import pytest
from onnx.helper import make_node

import texpr as tx
from tests.support import assert_close, normal, onnx_model
from texpr import pipeline
from texpr.runtime import cache


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("TEXPR_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def save(path, weight, **options):
    onnx.save(onnx_model([make_node("MatMul", ["x", "w"], ["y"])], {"x": ["M", 8]}, w=weight), path, **options)
    return path


def test_a_damaged_entry_is_built_again(folder):
    assert cache.cached("key", lambda: b"first") == cache.cached("key", lambda: b"second") == b"first"
    (entry,) = folder.iterdir()
    entry.write_bytes(entry.read_bytes()[:-1])
    assert cache.cached("key", lambda: b"third") == b"third"


def test_an_unusable_folder_only_costs_time(folder):
    folder.write_text("a file is in the way")
    assert tx.compile(tx.op(x="f32[N]")(lambda x: x + 1))([1]).tolist() == [2]


def test_the_entries_used_longest_ago_are_dropped(folder, monkeypatch):
    monkeypatch.setattr(cache, "MOST_BYTES", 5 << 20)
    for number in range(4):
        cache.write(str(number), bytes(2 << 20))
        os.utime(cache._path(str(number)), (number, number))
    assert [cache.read(str(number)) is not None for number in range(4)] == [False, False, True, True]


def test_a_model_file_starts_without_the_compiler(folder, tmp_path, monkeypatch):
    path = save(tmp_path / "model.onnx", normal(8, 20))
    first = tx.compile(tx.load(path))
    with monkeypatch.context() as patch:
        patch.delattr(pipeline, "schedule")
        patch.delattr("texpr.onnx.importer.Importer")
        again = tx.compile(tx.load(path))
        np.testing.assert_array_equal(again(normal(3, 8)), first(normal(3, 8)))
        assert (again.inputs, again.outputs) == (first.inputs, first.outputs)
    assert tx.compile(path, dims={"M": 2}).inputs == {"x": "f32[2, 8]"}
    path.unlink()
    assert (again.source, again.kernels) == (first.source, first.kernels)


@pytest.mark.parametrize("options", [{}, {"save_as_external_data": True, "location": "weights", "size_threshold": 0}])
def test_new_weights_are_never_served_from_the_cache(folder, tmp_path, options):
    for seed in range(2):
        (tmp_path / "weights").unlink(missing_ok=True)
        module = tx.compile(save(tmp_path / "model.onnx", normal(8, 20, seed=seed), **options))
        assert_close(module(normal(3, 8)), normal(3, 8) @ normal(8, 20, seed=seed))
