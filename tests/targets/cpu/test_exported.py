"""Folders exported for the cpu, called from C: on this host, and for AArch64 under qemu."""

import os
import platform
import shutil
import subprocess
import sysconfig
from pathlib import Path

import numpy as np
import pytest

import texpr as tx
from tests.distributed.launch import passes_on_ranks
from tests.ops.cases import CASES
from tests.support import assert_close, normal, program_of
from tests.targets.exported import make, step
from texpr import ranks
from texpr.targets.export import data

HERE = Path(__file__).parent
STRICT = ["-std=c99", "-pedantic", "-Wall", "-Wextra", "-Werror"]
QEMU = [] if platform.machine() == "aarch64" else ["qemu-aarch64", "-L", "/usr/aarch64-linux-gnu"]
ARM = "aarch64-linux-gnu-gcc"
STATIC = ["build/libf.a", "-lstdc++", "-lm", "-pthread"]
BATCHES = 2


def built(folder, *targets, **variables):
    result = make(folder, *targets, **variables)
    assert result.returncode == 0, result.stderr
    return result.stdout


def link(folder, compiler, source, *libraries):
    assert shutil.which(compiler), f"this test needs {compiler}"
    subprocess.run([compiler, *STRICT, "-I.", HERE / source, *libraries, "-o", "caller"], cwd=folder, check=True)


def call(folder, dims, arrays, emulator=(), **variables):
    given = [np.array(dims, np.int64), *(part for array in arrays for part in (np.int64(array.nbytes), array))]
    text, environment = b"".join(part.tobytes() for part in given), os.environ | variables
    return subprocess.run([*emulator, "./caller"], input=text, cwd=folder, env=environment, capture_output=True)


def unpacked(result, likes):
    assert result.returncode == 0, result.stderr
    assert len(result.stdout) == sum(like.nbytes for like in likes)
    starts = np.cumsum([0, *(like.nbytes for like in likes)])
    return [np.frombuffer(result.stdout, x.dtype, x.size, at).reshape(x.shape) for x, at in zip(likes, starts)]


@pytest.mark.slow
def test_make_check_compares_and_times(tmp_path):
    tx.compile(step).export(tmp_path)
    said = built(tmp_path, "check")
    assert said.count(": ok, relative error") == 5 and " us a run" in said and "PASSED" in said
    built(tmp_path, "clean")
    assert not list((tmp_path / "build").iterdir()) and (tmp_path / "kernels.o").exists()


def test_a_c_program_links_the_shared_library(tmp_path):
    weight = normal(96, 200)

    @tx.op(table="f32[V, 96]", ids="i32[B]")
    def f(table, ids):
        return tx.ops.softmax(tx.ops.embedding(ids, table) @ tx.constant(weight))

    module = tx.compile(f)
    module.export(tmp_path)
    built(tmp_path, "build/libf.so")
    link(tmp_path, "gcc", "pipe.c", "-Lbuild", "-lf", "-Wl,-rpath,build")
    assert b"python" not in subprocess.check_output(["ldd", "caller"], cwd=tmp_path).lower()
    table, ids = normal(9, 96), np.arange(700, dtype=np.int32) % 9
    expected = module(table, ids)
    for threads in ("", "1", "5", "nonsense", "100000"):
        (actual,) = unpacked(call(tmp_path, (9, 700), (table, ids), TEXPR_THREADS=threads), [expected])
        np.testing.assert_array_equal(actual, expected)
    assert b"whose size is V" in call(tmp_path, (8, 700), (table[:8], ids)).stderr


@pytest.mark.emulated
@pytest.mark.skipif(platform.machine() != "x86_64", reason="needs a compiler for x86-64")
def test_a_processor_of_the_wrong_kind_is_an_error(tmp_path):
    tx.compile(tx.parse("op f(x: f32[N]) -> y { y = x + 1 }"), "cpu:avx2").export(tmp_path)
    built(tmp_path, "build/libf.a")
    link(tmp_path, "gcc", "pipe.c", *STATIC)
    result = call(tmp_path, [9], [normal(9)], ["qemu-x86_64", "-cpu", "Nehalem"])
    assert b"this is code for cpu:avx2, but the processor lacks avx2" in result.stderr


@pytest.mark.emulated
@pytest.mark.parametrize("batch", range(BATCHES))
def test_the_operators_on_aarch64(batch, tmp_path, monkeypatch):
    """The cases are the outputs of one program, so that it is built and started once."""
    cases = [(case.name, *case.op()) for case in CASES[batch::BATCHES]]
    cases = [case for case in cases if not program_of(case[1]).sizes]  # those export as several programs
    arrays = [array for _, _, own in cases for array in own]
    types = [text for _, op, _ in cases for text in tx.compile(op, "reference").inputs.values()]

    def f(given):
        outputs = {}
        for number, (name, op, own) in enumerate(cases):
            results = op(*(next(given) for _ in own))
            for part, result in enumerate(results if isinstance(results, tuple | list) else [results]):
                outputs[f"{name}_{number}_{part}"] = result
        return outputs

    names = ", ".join(f"x{number}" for number in range(len(arrays)))
    whole = eval(f"lambda {names}: f(iter([{names}]))", {"f": f})
    whole.__name__ = "f"
    op = tx.op(whole, **dict(zip(names.split(", "), types)))
    expected = dict(zip(program_of(op).outputs, tx.compile(op, "reference")(*arrays)))
    monkeypatch.setattr(data, "check_for", lambda *_: ([], []))  # they are slow to make, and the cases replace them
    tx.compile(op, "cpu:neon").export(tmp_path)
    built(tmp_path, "build/libf.a")
    link(tmp_path, ARM, "pipe.c", *STATIC)
    dims = [int(dim.name[1:]) for dim in program_of(op).dims]  # a case names each dim after its size
    result = call(tmp_path, dims, arrays, QEMU, TEXPR_THREADS="2")
    for (name, wanted), actual in zip(expected.items(), unpacked(result, expected.values())):
        try:
            assert_close(actual, wanted)
        except AssertionError as error:
            raise AssertionError(name) from error


def export_a_rank(folder):
    @tx.op(x="f32[2]")
    def f(x):
        tx.ops.send(x * 2, 0, source=1)
        own = tx.ops.recv(x.shape, "f32", 1, destination=0) + tx.ops.all_reduce(x, "max")
        return tx.ops.all_gather(own + 100 * tx.ops.broadcast(x, 1))

    tx.compile(f).export(Path(folder, str(ranks.rank())))


@pytest.mark.slow
def test_collectives_run_over_mpi(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", sysconfig.get_path("scripts"), prepend=os.pathsep)
    passes_on_ranks(2, export_a_rank, tmp_path)
    for folder in (tmp_path / "0", tmp_path / "1"):
        built(folder, "build/libf.a")
        link(folder, "mpicc", "ranks.c", *STATIC)
    command = ["mpiexec", "-n", "1", "0/caller", ":", "-n", "1", "1/caller"]
    said = subprocess.check_output(command, cwd=tmp_path, stdin=subprocess.DEVNULL, timeout=200)
    assert said == b"206 311 202 305\n" * 2
