import json
import os
import signal
import subprocess
import sys

import numpy as np
import onnx
import pytest
from onnx.helper import make_node

import texpr as tx
from tests.models.checkpoints import llama
from tests.support import assert_close, normal, onnx_model
from texpr import pipeline
from texpr.models import Generator
from texpr.store import cache


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("TEXPR_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def save(path, weight, **options):
    onnx.save(onnx_model([make_node("MatMul", ["x", "w"], ["y"])], {"x": ["M", 8]}, w=weight), path, **options)
    return path


def python(script, *args):
    command = [sys.executable, "-c", f"import os, sys\nfrom texpr.store import cache\n{script}", *map(str, args)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, text=True)


def test_a_damaged_entry_is_built_again(folder):
    assert cache.cached("key", lambda: b"first") == cache.cached("key", lambda: b"second") == b"first"
    (entry,) = folder.iterdir()
    good = entry.read_bytes()
    cache.write("other", b"other")
    flipped = [good[:at] + bytes([good[at] ^ 64]) + good[at + 1 :] for at in range(len(good))]
    for damaged in (b"", good[:-1], bytes(len(good)), cache._path("other").read_bytes(), *flipped):  # noqa: SLF001
        entry.write_bytes(damaged)
        assert cache.cached("key", lambda: b"first") == b"first"
        assert entry.read_bytes() == good


def test_a_second_process_finds_all_that_the_first_stored(folder, tmp_path):
    script = "import texpr as tx\ntx.compile(sys.argv[1])\nprint(sorted(cache.entries()))"
    model = save(tmp_path / "model.onnx", normal(8, 8))
    first, second = (python(script, model).communicate()[0] for _ in range(2))
    assert ".bin" in first and second == first


def test_other_code_never_reads_an_entry(folder, tmp_path):
    sources = [(tmp_path / name,) for name in ("old", "new")]
    for (source,) in sources:
        source.mkdir()
        (source / "pool.ll").write_text(source.name)
    assert [cache.cached("key", given[0].name.encode, given) for given in sources * 2] == [b"old", b"new"] * 2


def test_processes_share_entries_while_they_trim_them(folder):
    script = """cache.MOST_BYTES = 2 << 20
for n in range(300):
    value = bytes([n * int(sys.argv[1]) % 23]) * 200_000
    assert cache.cached(str(value[0]), lambda: value) == value"""
    assert [process.wait() for process in [python(script, step) for step in (1, 2, 3)]] == [0] * 3
    assert 0 < sum(path.stat().st_size for path in folder.iterdir()) <= 2 << 20


def test_a_killed_writer_leaves_the_entry_as_it_was(folder):
    script = """cache.write("key", b"old")
def pieces(section):
    yield bytes(100_000)
    os.kill(os.getpid(), 9)
cache.Section.pieces = pieces
cache.write("key", b"new")"""
    assert python(script).wait() == -signal.SIGKILL
    assert cache.read("key") == b"old"
    (draft,) = folder.glob(".*.tmp")
    os.utime(draft, (0, 0))
    cache.write("other", b"")
    assert not draft.exists()


def test_a_full_disk_only_costs_time(folder):
    script = """import resource, texpr as tx
resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))
print(tx.compile(tx.op(x="f32[N]")(lambda x: x + 1))([1]))"""
    assert python(script).communicate()[0] == "[2.]\n"
    assert not list(folder.iterdir())


def test_a_read_only_folder_is_still_read(folder, monkeypatch):
    def refuse(*_, **__):
        raise OSError(30, "Read-only file system")

    cache.write("old", b"old")
    for name in ("utime", "mkdir", "replace"):  # permissions would not stop root
        monkeypatch.setattr(os, name, refuse)
    assert [cache.cached(key, lambda: b"new") for key in ("old", "new")] == [b"old", b"new"]


def test_small_entries_are_bounded_too_and_other_files_are_left(folder, monkeypatch):
    monkeypatch.setattr(cache, "MOST_BYTES", 1 << 20)
    folder.mkdir()
    (folder / "notes.bin").write_text("not texpr's")
    for number in range(30):
        cache.write(str(number), b"")
    cache.write("huge", bytes(1 << 20))
    assert (len(cache.entries()), cache.read("huge")) == (8, None)
    command = [sys.executable, "-m", "texpr", "cache", "--clear", "--json"]
    assert json.loads(subprocess.check_output(command)) == {"directory": str(folder), "entries": 0, "bytes": 0}
    assert [path.name for path in folder.iterdir()] == ["notes.bin"]


@pytest.mark.slow
def test_a_language_model_starts_without_the_compiler_or_a_copy_of_its_weights(folder, tmp_path, monkeypatch):
    model = llama(tmp_path / "llama", layers=1, size=32, inner=2048)

    def generated():
        return list(Generator(model).tokens([1, 2], 8))

    expected = generated()
    weights = model / "model.safetensors"
    assert sum(path.stat().st_size for path in folder.iterdir()) < weights.stat().st_size / 8
    monkeypatch.delattr(pipeline, "schedule")
    assert generated() == expected
    weights.write_bytes(weights.read_bytes()[:-4] + bytes(4))
    with pytest.raises(NameError, match="schedule"):
        generated()


def test_an_unusable_folder_only_costs_time(folder):
    folder.write_text("a file is in the way")
    assert tx.compile(tx.op(x="f32[N]")(lambda x: x + 1))([1]).tolist() == [2]


def test_the_entries_used_longest_ago_are_dropped(folder, monkeypatch):
    monkeypatch.setattr(cache, "MOST_BYTES", 5 << 20)
    for number in range(4):
        cache.write(str(number), bytes(2 << 20))
        os.utime(cache._path(str(number)), (number, number))  # noqa: SLF001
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
