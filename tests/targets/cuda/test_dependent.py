"""Programmatic dependent launch, and tensor maps through the launcher. Both are of `cuda:sm_90a` alone."""

import re

import numpy as np
import pytest

import texpr as tx
from tests.bulk import MACHINE, preferring_bulk
from tests.support import ON_GPU, assert_close, backend_of, normal, program_of
from tests.targets.cuda.test_launcher import equal, expected_of_model, model, model_inputs, zero
from tests.targets.cuda.test_nvrtc import assert_clean
from tests.targets.exported import make
from texpr.artifacts.build import compile_whole
from texpr.errors import SimulationError
from texpr.targets.cuda import driver, nvrtc
from texpr.targets.cuda.machine import GPUS
from texpr.targets.registry import Options

TABLE, WEIGHT = normal(600, 320), normal(512, 320) / 16


@tx.op(ids="i32[1]")
def decode(ids):
    table = tx.constant(TABLE)
    x = tx.scan(tx.compute(lambda m, h: table[ids[m], h]), 1, "max")
    return x @ tx.constant(WEIGHT).T


@tx.op(x="f16[M, 128]", w="f16[128, 128]")
def thrice(x, w):
    """Its maps are of an input at an offset, of an input, of the arena, of a weight and of the result."""
    y = tx.scan(x[8:] @ w, 1, "max")
    return tx.scan(y @ tx.constant(WEIGHT[:128, :128].astype(np.float16)), 1, "max") @ w


@pytest.fixture
def hopper(cupy):
    if lacks := driver.missing(GPUS["sm_90a"]):
        pytest.skip(f"needs {lacks}")
    return cupy


def test_only_sm_90a_launches_early():
    assert not re.search("griddepcontrol|cudaLaunchKernelEx", tx.compile(decode, "cuda:sm_90").source)
    assert "<<<" not in tx.compile(decode, MACHINE).source


def test_every_kernel_waits_first_and_reads_only_weights_past_the_cache():
    module = tx.compile(decode, MACHINE)
    binary = nvrtc.compile_source(module.source, 90)
    assert_clean(binary)
    before_the_product = backend_of(module).schedule.steps[-2]
    leading = {launch.kernel.name for variant in before_the_product.variants for launch in variant.launches}
    for function in backend_of(module).lowered:
        early, late = binary.ptx_of(function.name).split("griddepcontrol.wait")
        assert not re.search(r"\b(ld|st|atom|red)\.global|cp\.async\.c|launch_dependents", early)
        assert ("launch_dependents" in late) == (function.name in leading)
    assert re.findall(r"  prefetch_share\(\w+, (\d+)\)", module.source) == [str(WEIGHT.nbytes // 16)]  # not the table
    assert "cp.async.bulk.prefetch.L2" in binary.ptx
    without_weights = tx.compile(tx.op(x="f16[M, 64]")(lambda x: tx.ops.softmax(x @ x.T) @ x), MACHINE)
    assert "ld.global.nc" not in nvrtc.compile_source(without_weights.source, 90).ptx


@pytest.mark.skipif(ON_GPU, reason="needs the simulator's checks")
def test_the_launches_of_the_c_source_need_the_wait():
    module, ids = tx.compile(decode, MACHINE, simulate=True), np.array([7], np.int32)
    assert_close(module(ids), np.maximum.accumulate(TABLE[ids], 1) @ WEIGHT.T)
    backend = backend_of(module)
    backend.source = backend.source.replace("  await_earlier_kernels();", "")
    backend.simulator = backend.make_simulator()
    with pytest.raises(SimulationError, match=r"before griddepcontrol\.wait"):
        backend.prepare(())([ids, np.empty((1, len(WEIGHT)), np.float32)])


@pytest.mark.slow
@pytest.mark.parametrize("goal", ["all", pytest.param("sim", marks=pytest.mark.long)])
def test_an_exported_folder_builds(goal, tmp_path, nvcc):
    tx.compile(decode, MACHINE).export(tmp_path)
    result = make(tmp_path, goal)
    assert (result.returncode, result.stderr) == (0, ""), result.stdout


def test_python_launches_early_directly_and_in_graphs(hopper):
    module, calls = tx.compile(model, MACHINE), zero(hopper)
    for seed in range(3):
        inputs = model_inputs(3, seed)
        equal(module(*map(hopper.asarray, inputs), calls)[0], expected_of_model(*inputs))
    if not driver.present_gpus():
        assert hopper.kinds_of_launch == {"dependent": 2 * hopper.counts["launches"]}  # directly, and captured


def in_bulk(op, cluster=1):
    with preferring_bulk(cluster=cluster):
        return compile_whole(program_of(op), MACHINE, Options())


@pytest.mark.slow
@pytest.mark.parametrize("cluster", [1, pytest.param(2, marks=[] if ON_GPU else pytest.mark.long)])
def test_tensor_maps_follow_their_tensors_directly_in_graphs_and_in_captures(hopper, cluster):
    module, reference = in_bulk(thrice, cluster), tx.compile(thrice, "reference")
    w = normal(128, 128, dtype=np.float16) / 8
    assert module.source.count("CUtensorMap ") >= 6
    hosts = [normal(rows, 128, dtype=np.float16, seed=seed) for seed, rows in enumerate([150, 150, 140])]
    with hopper.cuda.Stream(non_blocking=True) as stream:
        *inputs, weight = map(hopper.asarray, [*hosts, w])
        outs = [hopper.asarray(np.zeros((len(x) - 8, 128), np.float16)) for x in hosts]
        for number in (0, 1, 0, 1, 0, 2, 0):  # the third call captures a graph, and the fifth replays it
            outs[number].set(np.zeros_like(hosts[number][8:]))
            module.run({"x": inputs[number], "w": weight}, out={"out": outs[number]})
            assert_close(outs[number].get(), reference(hosts[number], w), 5e-3)
        stream.begin_capture()
        results = [module(x, weight) for x in inputs[:2]]
        graph = stream.end_capture()
        module(inputs[2], weight)
        graph.launch(stream)
        for result, x in zip(results, hosts):
            assert_close(result.get(), reference(x, w), 5e-3)
    assert driver.present_gpus() or (hopper.counts["maps"] and hopper.counts["replays"] >= 3)


def test_a_tensor_map_is_encoded_again_only_for_a_new_address_or_size(standin):
    module = in_bulk(tx.op(x="f16[M, 64]", w="f16[64, 64]")(lambda x, w: x @ w))
    hosts = [normal(rows, 64, dtype=np.float16, seed=seed) for seed, rows in enumerate([64, 64, 8, 64])]
    a, b, short, w = map(standin.asarray, hosts)
    out = standin.asarray(np.zeros((64, 64), np.float16))

    def encoded(x):
        standin.counts.clear()
        result = module.run({"x": x, "w": w}, out={"out": out[: x.shape[0]]})["out"]
        assert_close(result.get(), x.get().astype(np.float32) @ hosts[-1], 2e-3)
        return standin.counts["maps"]

    every = encoded(a)
    assert every >= 2 and [encoded(x) for x in (a, b, b, short, b, a)] == [0, 1, 0, every, 0, 1]
