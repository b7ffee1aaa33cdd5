"""A module among threads, forks and pickles."""

import concurrent.futures
import multiprocessing
import pickle
import subprocess
import sys
import time

import numpy as np
import pytest

import texpr as tx
from tests.support import normal
from texpr.ir import expr as ex
from texpr.ir import index as ix

WEIGHT = normal(96, 200)


@tx.op(x="f32[B, 96]", rows="i64[R]")
def layer(x, rows):
    tx.require(x.shape[0] <= 1000)
    return tx.ops.softmax(x[rows] @ tx.constant(WEIGHT))


def arguments(size):
    return normal(size, 96), np.arange(size)[::-1]


def test_eight_threads_share_a_module(cpu):
    module, sizes = tx.compile(layer, cpu, threads=3), [1, 50, 300, 777]
    expected = {size: module(*arguments(size)) for size in sizes}

    def agrees(size):
        return np.array_equal(module(*arguments(size)), expected[size])

    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        assert all(pool.map(agrees, sizes * 40))


@pytest.fixture
def restless_threads():
    """Four, which Python switches between as often as it can."""
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        yield pool
    sys.setswitchinterval(interval)


@pytest.mark.slow
def test_threads_that_write_the_same_formula_get_the_same_objects(restless_threads):
    def written(_):
        sizes = [ix.dim(f"N{n}") * 2 // 3 for n in range(3000)]
        return sizes + [ex.compare("lt", size, 7) for size in sizes]

    for same in zip(*restless_threads.map(written, range(4))):
        assert len({*map(id, same)}) == 1


def test_threads_compile_at_once(restless_threads):
    def compiled(scale):
        op = tx.op(x="f32[Rows, Width]")(lambda x: tx.ops.softmax(x * scale)[1:] + 1)
        return tx.compile(op)(WEIGHT)

    for scale, result in enumerate(restless_threads.map(compiled, range(4))):
        powers = np.exp(WEIGHT[1:].astype(np.float64) * scale)
        np.testing.assert_allclose(result, powers / powers.sum(-1, keepdims=True) + 1, rtol=1e-5)


def test_a_module_works_on_both_sides_of_a_fork(cpu):
    module = tx.compile(layer, cpu, threads=2)
    expected = module(*arguments(300))
    child = multiprocessing.get_context("fork").Process(
        target=lambda: sys.exit(not all(np.array_equal(module(*arguments(300)), expected) for _ in range(20)))
    )
    child.start()
    child.join(120)
    child.kill()
    assert child.exitcode == 0
    np.testing.assert_array_equal(module(*arguments(300)), expected)


def test_a_pickled_module_runs_in_another_process(cpu):
    module = tx.compile(layer, cpu)
    script = "import pickle as p, sys; f, a = p.load(sys.stdin.buffer); p.dump((f(*a), f.source), sys.stdout.buffer)"
    run = subprocess.run(
        [sys.executable, "-c", script], input=pickle.dumps((module, arguments(30))), capture_output=True, check=True
    )
    result, source = pickle.loads(run.stdout)
    np.testing.assert_array_equal(result, module(*arguments(30)))
    assert source == module.source


def test_idle_threads_sleep():
    tx.compile(layer, threads=4)(*arguments(900))
    for _ in range(40):  # a busy machine may take a while to let them finish spinning
        before = time.process_time()
        time.sleep(0.25)
        if (used := time.process_time() - before) < 0.02:
            break
    assert used < 0.02
