"""The cost model counts what the simulators count, and its times follow the machine's data."""

import random
from dataclasses import replace

import numpy as np
import pytest

import texpr as tx
from tests.formulas import Formula
from tests.golden import fixed_sizes
from tests.golden.operators import INPUTS, OPERATORS, SM_90_OPERATORS
from tests.schedule.model_kernels import CASES
from tests.support import backend_of, normal, program_of, some_of
from texpr.errors import InvalidValue
from texpr.runtime.arguments import Binder
from texpr.runtime.estimate import launches_at
from texpr.schedule.cost import predict, sampling
from texpr.schedule.rates import VECTOR

TARGETS = ["cuda:sm_80", "bang", "xpu"]


def estimated_and_counted(module, inputs):
    dims = Binder(program_of(module)).bind([array.shape for array in inputs.values()])
    estimate = module.estimate({dim.name: size for dim, size in dims.items()})
    module.run(inputs)
    return estimate, module.counters


def assert_counts_agree(module, inputs):
    estimate, counters = estimated_and_counted(module, inputs)
    assert estimate.global_bytes == pytest.approx(counters.global_bytes, rel=0.1)
    assert estimate.transfers == pytest.approx(counters.transfers, rel=0.1)
    assert estimate.multiply_adds == pytest.approx(counters.multiply_adds, rel=0.1)
    assert len(estimate.launches) == counters.launches


@pytest.mark.quick(3)
@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("name", OPERATORS)
def test_counts_of_the_golden_programs(name, target):
    module = tx.compile(OPERATORS[name], target, simulate=True)
    assert_counts_agree(module, dict(zip(module.inputs, INPUTS[name]())))


@pytest.mark.slow
@pytest.mark.parametrize("name", SM_90_OPERATORS)
def test_counts_of_the_tensor_cores(name):
    module = tx.compile(SM_90_OPERATORS[name], "cuda:sm_90", simulate=True)
    assert_counts_agree(module, dict(zip(module.inputs, INPUTS[name]())))
    assert module.counters.multiply_adds > 0


@pytest.mark.long
@pytest.mark.parametrize("target", ["cuda:sm_90", "bang", "xpu"])
@pytest.mark.parametrize("name", ["dense", "row_softmax", "self_attention", "convolution"])
def test_counts_at_sizes_that_fill_the_machine(name, target):
    module = tx.compile(getattr(fixed_sizes, name), target, simulate=True)
    inputs = {s.name: normal(*(n.const for n in s.shape), dtype=s.dtype.numpy) for s in program_of(module).inputs}
    assert_counts_agree(module, inputs)


@pytest.mark.slow
@pytest.mark.sampled
@pytest.mark.parametrize("target", TARGETS)
@some_of(list(CASES)[::2], long=list(CASES)[1::2], name="name")
def test_counts_of_model_kernels(name, target):
    case = CASES[name]
    module = tx.compile(case.op, target, simulate=True)
    for dims in (case.small, case.larger):
        if target.partition(":")[0] in case.depends_on_data:
            estimate, counters = estimated_and_counted(module, case.inputs(module, dims))
            assert estimate.global_bytes >= 0.9 * counters.global_bytes  # it assumes the worst of the data
        else:
            assert_counts_agree(module, case.inputs(module, dims))


@pytest.mark.quick(4)
@pytest.mark.parametrize("target", ["cpu", *TARGETS])
@pytest.mark.parametrize("seed", range(12))
def test_every_kernel_of_a_random_formula_has_a_time(seed, target):
    formula = Formula(seed)
    module = tx.compile(formula.op, target)
    backend, dims = (
        backend_of(module),
        Binder(program_of(module)).bind([x.shape for x in formula.inputs(random.Random(seed))]),
    )
    functions = {function.name: function for function in backend.functions}
    for kernel in backend.schedule.kernels:
        sizes = {dim: [size, 0, 1, 4096] for dim, size in dims.items()}
        seconds = predict(kernel, functions[kernel.name], backend.schedule.machine, sizes).seconds
        assert np.isfinite(seconds).all() and (seconds >= 0).all()


def predictor(op, target, **sizes):
    """Returns the machine, and a function that predicts the one kernel that runs at these sizes."""
    module = tx.compile(op, target)
    backend, dims = backend_of(module), {dim: sizes[dim.name] for dim in program_of(module).dims}
    (launch,) = launches_at(backend, dims)
    function = next(function for function in backend.functions if function.name == launch.kernel.name)

    def predicted(machine=backend.schedule.machine, **others):
        return predict(
            launch.kernel, function, machine, {dim: others.get(dim.name, size) for dim, size in dims.items()}
        )

    return backend.schedule.machine, predicted


add = tx.op(x="f32[N]", y="f32[N]")(lambda x, y: x + y)
matmul = tx.op(a="f16[M, K]", b="f16[K, N]")(lambda a, b: a @ b)


@pytest.mark.parametrize("target", ["cpu", *TARGETS])
def test_many_sizes_at_once_give_what_each_does_alone(target):
    _, predicted = predictor(OPERATORS["softmax"], target, B=4096, H=128)
    rows, lengths = [1, 37, 4096, 100_000], [128, 5, 200, 77]
    together = predicted(B=np.array(rows), H=np.array(lengths))
    alone = [predicted(B=count, H=length) for count, length in zip(rows, lengths)]
    np.testing.assert_allclose(together.seconds, [one.seconds[0] for one in alone], rtol=1e-9)
    assert together.bounds == [one.bounds[0] for one in alone]


@pytest.mark.parametrize("target", ["cuda:sm_90", "bang"])
def test_a_large_sum_takes_its_bytes_over_the_bandwidth(target):
    machine, predicted = predictor(add, target, N=1 << 26)
    link = machine.rates.memory
    assert predicted().bounds == ["memory bandwidth"]
    assert predicted().seconds[0] == pytest.approx((12 << 26) / link.bandwidth / link.efficiency, rel=0.03)
    slower = replace(machine, rates=replace(machine.rates, memory=replace(link, bandwidth=link.bandwidth / 4)))
    assert predicted(slower).seconds[0] == pytest.approx(4 * predicted().seconds[0], rel=0.03)
    assert predicted(N=8).bounds == ["launch"]


def test_transfers_that_overlap_arithmetic_take_the_longer_side():
    machine, predicted = predictor(add, "bang", N=1 << 24)

    def seconds(slower):
        units = machine.rates.units | {VECTOR: replace(machine.rates.units[VECTOR], efficiency=1 / slower)}
        memory = replace(machine.rates.memory, bandwidth=1e15)
        return predicted(replace(machine, rates=replace(machine.rates, units=units, memory=memory))).seconds[0]

    assert seconds(8) == pytest.approx(seconds(1), rel=0.02)  # the sums hide behind the transfers
    assert seconds(200) == pytest.approx(2 * seconds(100), rel=0.03)  # and then the transfers behind the sums


def test_the_last_wave_counts_whole():
    machine, predicted = predictor(
        tx.op(a="f32[M, 4096]", b="f32[4096, 128]")(lambda a, b: a @ b), "cuda:sm_90", M=1 << 15
    )
    full, one_more, two = predicted(M=128 * np.array([machine.cores, machine.cores + 1, 2 * machine.cores])).seconds
    assert one_more == pytest.approx(two, rel=0.01) and two == pytest.approx(2 * full, rel=0.02)


def test_the_size_of_the_cache_decides_what_comes_from_memory():
    machine, predicted = predictor(matmul, "cuda:sm_90", M=8192, K=4096, N=4096)

    def from_memory(capacity):
        memories = tuple(replace(m, capacity=capacity) if m.space is None else m for m in machine.memories)
        traffic = predicted(replace(machine, memories=memories)).traffic
        return {tensor.name: part.from_memory[0] for tensor, part in traffic.items()}

    large, small = from_memory(50 << 20), from_memory(1 << 20)
    assert large["b"] == 2 * 4096 * 4096 and large["a"] <= 2 * 2 * 8192 * 4096
    # The model lets each of the 8 waves read it again, but not each of the 64 rows of tiles.
    assert 2 * large["b"] < small["b"] <= 8 * large["b"] and small["a"] <= 2 * 2 * 8192 * 4096


def test_a_core_that_holds_fewer_tasks_hides_less_latency():
    machine, predicted = predictor(add, "cuda:sm_90", N=1 << 26)
    # One block keeps enough loads in flight for the real latency, so this memory is farther away.
    rates = replace(machine.rates, memory=replace(machine.rates.memory, latency=4e-6))
    one_block = replace(rates, occupancy=replace(rates.occupancy, threads=predicted().counts.threads))
    roomy, cramped = (predicted(replace(machine, rates=each)) for each in (rates, one_block))
    assert (roomy.bounds, cramped.bounds) == (["memory bandwidth"], ["memory latency"])
    assert cramped.seconds[0] > 1.1 * roomy.seconds[0]


def test_a_machine_needs_sound_rates():
    machine, predicted = predictor(add, "bang", N=8)
    with pytest.raises(InvalidValue, match="bang:mlu370 needs rates"):
        predicted(replace(machine, rates=None))
    with pytest.raises(InvalidValue, match="every rate must be above 0"):
        replace(machine.rates, memory=replace(machine.rates.memory, bandwidth=0))


@pytest.mark.parametrize("most", [1, 2, 3, 5, 8, 40])
def test_samples_stand_for_every_iteration(most):
    trips = np.array([0, 1, 2, 7, 40, 41, 1000, 10**9])
    parent, iteration, weight = sampling.choose(trips, np.full(len(trips), most))
    np.testing.assert_allclose(np.bincount(parent, weight), trips)
    assert ((iteration >= 0) & (iteration < trips[parent])).all()
    assert len(set(zip(parent, iteration))) == len(parent) == np.minimum(trips, most).sum()
