"""The CuPy launcher. Tests that take `cupy` run on a GPU if there is one, and on the stand-in otherwise."""

import gc
import inspect
import os
import pickle
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import texpr as tx
from tests.support import assert_close, normal
from tests.targets.cuda import standin as standin_module
from texpr.ir.dtypes import BF16
from texpr.targets.cuda import driver, graphs, launcher, loaded

WEIGHTS = [normal(24, 24, seed=seed) / 5 for seed in range(2)]
LAYERS = 12


@tx.op(x="f32[N]", scale="f32")
def scaled(x, scale):
    return x[::-1] * scale


@tx.op(x="f32[M, N]", y="f32[M, N]")
def pair(x, y):
    return {"sum": x + y, "difference": x - y}


@tx.op(x="f32[N]", indices="i64[M]")
def gather(x, indices):
    return tx.compute(lambda m: x[indices[m]])


@tx.op(cache="inout f32[T, D]", new="f32[S, D]", position="i32")
def append(cache, new, position):
    return {"cache": tx.scatter(cache, new, lambda s, d: (position + s, d))}


@tx.op(x="f32[M, 24]", ids="i32[M]", calls="inout i32[1]")
def model(x, ids, calls):
    """Many launches, weights, an arena, state, and a subscript that is checked."""
    rows = x
    x = tx.compute(lambda m, h: rows[ids[m], h] + tx.constant(WEIGHTS[0][0])[h])
    for _ in range(LAYERS):
        x = tx.scan(x, 1, "max") - tx.constant(WEIGHTS[1][0])
    return {"y": x, "calls": calls + 1}


def expected_of_model(x, ids):
    x = x[ids] + WEIGHTS[0][0]
    for _ in range(LAYERS):
        x = np.maximum.accumulate(x, 1) - WEIGHTS[1][0]
    return x


def model_inputs(rows, seed=0):
    return normal(rows, 24, seed=seed), np.random.default_rng(seed).integers(0, rows, rows, np.int32)


@tx.op(x="f32[N]", calls="inout i32[1]")
def short(x, calls):
    """Enough launches for a graph, but too few to pay for staging."""
    return {"y": tx.scan(tx.scan(x, 0, "max"), 0, "min"), "calls": calls + 1}


@pytest.fixture
def torch():
    if not driver.present_gpus():
        pytest.skip("needs a GPU")
    return pytest.importorskip("torch")


def cuda(op, **options):
    return tx.compile(op, "cuda", **options)


def equal(actual, expected):
    np.testing.assert_array_equal(actual if isinstance(actual, np.ndarray) else actual.get(), expected)


def zero(cupy):
    return cupy.asarray(np.zeros(1, np.int32))


# Arrays in and out


def test_results_are_of_the_inputs_kind(cupy):
    module, x = cuda(scaled), normal(1001)
    on_host = [module(x, 2), module(x[::2], np.float32(2)), module(x.astype(">f4"), 2), module(x.tolist(), 2)]
    assert {type(result) for result in on_host} == {np.ndarray}
    two = cupy.asarray(np.float32(2))
    on_device = [module(cupy.asarray(x), 2), module(cupy.asarray(x), two), module(x, two)]
    assert {type(result) for result in on_device} == {cupy.ndarray}
    equal(on_host.pop(1), x[::2][::-1] * 2)
    for result in on_host + on_device:
        equal(result, x[::-1] * 2)


@pytest.mark.parametrize(
    "view",
    [lambda a: a.T, lambda a: a[::-1, ::2], lambda a: a[1:], lambda a: a[:, 3:4], lambda a: a[:0], lambda a: a[:, :0]],
    ids=["transposed", "reversed", "misaligned", "column", "no rows", "no columns"],
)
def test_inputs_in_any_layout(cupy, view):
    x, y = normal(9, 13), normal(9, 13, seed=1)
    total, difference = cuda(pair)(view(cupy.asarray(x)), view(cupy.asarray(y)))
    equal(total, view(x + y))
    equal(difference, view(x - y))


def test_a_broadcast_input(cupy):
    x, row = normal(9, 13), normal(13)
    equal(cuda(pair)(cupy.asarray(x), cupy.broadcast_to(cupy.asarray(row), x.shape))[0], x + row)


def test_subnormals_survive_and_nothing_is_fused(cupy):
    op = tx.op(x="f32[N]", y="f32[N]", z="f32[N]")(lambda x, y, z: x * y + z)
    x, y, z = np.array([[1e-40, 1 + 2**-12], [2, 1 + 2**-12], [1e-41, -1]], np.float32)
    equal(cuda(op)(*map(cupy.asarray, (x, y, z))), x * y + z)


def test_bf16_in_strides(cupy):
    x = normal(40).astype(BF16.numpy)
    equal(cuda(tx.op(x="bf16[N]")(lambda x: x + x))(cupy.asarray(x)[::2]), (x + x)[::2])


class Foreign:
    """An array of some other library."""

    def __init__(self, array):
        self.array, self.__dlpack__, self.__dlpack_device__ = array, array.__dlpack__, array.__dlpack_device__


def test_any_array_with_dlpack(cupy):
    class Standard(Foreign):
        from_dlpack = Foreign

        def __array_namespace__(self):
            return type(self)

    module, x = cuda(scaled), normal(50)
    equal(module(Foreign(cupy.asarray(x)), 3), x[::-1] * 3)
    equal(module(Standard(cupy.asarray(x)), cupy.asarray(np.float32(3))).array, x[::-1] * 3)


def test_an_op_runs_where_its_arrays_lie(cupy):
    untyped, x = tx.op(lambda parts, k=1: parts[0] + parts[1] * k), normal(5, 7)
    result = untyped([cupy.asarray(x), x], 2)
    assert isinstance(result, cupy.ndarray)
    equal(result, x + x * 2)
    assert isinstance(untyped([x, x], 2), np.ndarray)
    typed = tx.parse(str(scaled))
    assert isinstance(typed(cupy.asarray(x[0]), 2), cupy.ndarray)
    assert isinstance(typed(x[0], 2), np.ndarray)


@pytest.mark.parametrize("target", ["cpu", "reference"])
def test_a_module_on_the_host_refuses_them(cupy, target):
    with pytest.raises(TypeError, match=r'x is on a GPU.*compile it for "cuda"') as caught:
        tx.compile(scaled, target)(cupy.asarray(normal(3)), 1)
    assert isinstance(caught.value, tx.TexprError)


def test_a_pinned_input_may_change_after_the_call(standin):
    x = standin.empty_pinned(4, np.float32)
    x[:] = 1
    result = cuda(scaled)(x, standin.asarray(np.float32(2)))
    x[:] = 0
    equal(result, [2] * 4)


# Supplied buffers and state


def test_supplied_buffers_may_be_strided_on_the_host_or_overlap_an_input(cupy):
    module, host = cuda(scaled), normal(3000)
    x, wide, back = cupy.asarray(host), cupy.asarray(np.zeros(6000, np.float32)), np.zeros(6000, np.float32)
    for buffer in (wide[::2], back[::2], x):
        assert module.run({"x": x, "scale": 1}, out={"out": buffer})["out"] is buffer
        equal(buffer, host[::-1])
    assert not wide.get()[1::2].any() and not back[1::2].any()
    module.run({"x": host, "scale": 2}, out={"out": x})
    equal(x, host[::-1] * 2)


def test_supplied_buffers_may_interleave(cupy):
    x, y, both = normal(3, 5), normal(3, 5, seed=1), cupy.asarray(np.zeros((3, 10), np.float32))
    cuda(pair).run({"x": x, "y": y}, out={"sum": both[:, ::2], "difference": both[:, 1::2]})
    equal(both, np.stack([x + y, x - y], -1).reshape(3, 10))


@pytest.mark.parametrize(
    "call",
    [
        lambda put, xp: ({"x": put(normal(2, 3, dtype=np.float64))}, {}),
        lambda put, xp: ({"x": put(normal(3))}, {}),
        lambda put, xp: ({"x": put(normal(2, 4))}, {}),
        lambda put, xp: ({"x": "text"}, {}),
        lambda put, xp: ({}, {"total": put(normal(2, 3))}),
        lambda put, xp: ({}, {"sum": put(normal(3, 2))}),
        lambda put, xp: ({}, {"sum": put(normal(2, 3, dtype=np.float16))}),
        lambda put, xp: ({}, {"sum": [[0.0] * 3] * 2}),
        lambda put, xp: ({}, {"sum": xp.broadcast_to(put(normal(3)), (2, 3))}),
        lambda put, xp: ({}, {"sum": (a := put(normal(3, 3)))[1:], "difference": a[:2]}),
    ],
)
def test_errors_are_those_of_the_host(cupy, call):
    errors = []
    for target, xp in (("reference", np), ("cuda", cupy)):
        inputs, out = call(xp.asarray, xp)
        with pytest.raises(tx.TexprError) as caught:
            tx.compile(pair, target).run({"x": normal(2, 3), "y": xp.asarray(normal(2, 3))} | inputs, out)
        errors.append((type(caught.value), str(caught.value)))
    assert errors[0] == errors[1]


@pytest.mark.parametrize("layout", ["plain", "strided", "host"])
def test_state_is_updated_in_place_unless_an_index_is_bad(cupy, layout):
    module, new, expected = cuda(append), normal(2, 3), np.zeros((5, 3), np.float32)
    cache = {"plain": cupy.asarray(expected), "strided": cupy.asarray(expected.T.copy()).T, "host": expected.copy()}[
        layout
    ]
    assert module(cache, cupy.asarray(new), 1) is cache
    expected[1:3] = new
    equal(cache, expected)
    with pytest.raises(IndexError, match="axis 0 of cache"):
        module(cache, cupy.asarray(new), 4)
    equal(cache, expected)
    module(cache, cache[1:3], 2)
    expected[2:4] = new
    equal(cache, expected)


# Faults


def test_a_fault_belongs_to_its_own_call(cupy):
    module, x = cuda(gather), cupy.asarray(np.arange(5, dtype=np.float32))
    for _ in range(2):
        with pytest.raises(IndexError, match="size is 5"):
            module(x, [5])
        equal(module(x, [-1, 2]), [4, 2])
        equal(module.run({"x": x, "indices": [1, 9]}, check=False)["out"][:1], [1])
        equal(module(x, [3]), [3])
    with pytest.raises(IndexError, match="size is 0"):
        module(x[:0], [0])
    equal(module(x[:0], np.zeros(0, np.int64)), [])


def test_an_unchecked_fault_does_not_block_the_next_update(cupy):
    module, cache = cuda(append), cupy.asarray(np.zeros((2, 1), np.float32))
    for position in (7, 1):
        module.run({"cache": cache, "new": [[3]], "position": position}, check=False)
    equal(cache, [[0], [3]])


def test_only_a_checked_call_that_can_fault_waits(standin):
    x, indices, one = map(standin.asarray, (normal(5), np.array([1]), np.float32(1)))
    safe, unsafe = cuda(scaled), cuda(gather)
    safe(x, one), safe(x, 1), unsafe.run({"x": x, "indices": indices}, check=False)
    assert standin.counts["waits"] == 0
    unsafe(x, indices)
    assert standin.counts["waits"] == 1


def test_an_impossible_allocation_is_an_error(cupy):
    module = cuda(tx.op(x="f32[N]")(lambda x: x[:, None] + x))
    with pytest.raises(MemoryError, match="cannot allocate") as caught:
        module(cupy.asarray(normal(1 << 19)))
    assert isinstance(caught.value, tx.TexprError)
    equal(module(cupy.asarray(np.ones(1, np.float32))), [[2]])


def test_weights_that_do_not_fit_are_an_error(standin, monkeypatch):
    module, inputs = cuda(model), (*model_inputs(2), np.zeros(1, np.int32))
    with monkeypatch.context() as patch, pytest.raises(MemoryError, match="for the weights"):
        patch.setattr(standin, "CAPACITY", 64)
        module(*inputs)
    equal(module(*inputs)[0], expected_of_model(*inputs[:2]))


# Steady calls and graphs


def test_a_steady_call_allocates_only_its_results(standin):
    module, x = cuda(pair), standin.asarray(normal(4, 5))
    module(x, x)
    standin.counts.clear()
    module(x, x)
    assert standin.counts == {"allocations": 2, "launches": 1}


def test_a_model_replays_one_graph_at_any_addresses(standin):
    module, calls, kept = cuda(model), zero(standin), []
    for seed in range(4):
        kept.append(inputs := [*map(standin.asarray, model_inputs(3, seed))])
        standin.counts.clear()
        kept.append(module(*inputs, calls))
    assert standin.counts == {"allocations": 1, "copies": 3, "replays": 1, "downloads": 1, "waits": 1}


@pytest.mark.parametrize("own_stream", [False, True])
def test_graphs_change_no_result_and_no_state(cupy, own_stream):
    module, results = cuda(model), []
    with cupy.cuda.Stream(non_blocking=True) if own_stream else cupy.cuda.Stream.null:
        calls = zero(cupy)
        for seed, rows in enumerate([3, 3, 3, 40, 3, 40, 3, 40, 3]):
            inputs = model_inputs(rows, seed)
            x, ids = map(cupy.asarray, inputs)
            results.append((module.run({"x": x, "ids": ids, "calls": calls}, check=False)["y"], inputs))
        equal(calls, [9])
        for result, inputs in results:
            equal(result, expected_of_model(*inputs))


def test_a_replayed_graph_reports_faults(cupy):
    module, calls, (x, ids) = cuda(model), np.zeros(1, np.int32), model_inputs(3)
    for _ in range(3):
        with pytest.raises(IndexError):
            module(x, ids + 3, calls)
        equal(module(x, ids, calls)[0], expected_of_model(x, ids))


def test_graphs_follow_addresses_that_are_not_staged(standin):
    module, calls = cuda(short), zero(standin)
    inputs = [standin.asarray(normal(9, seed=seed)) for seed in range(6)]
    kept = [module(x, calls)[0] for x in inputs]
    assert standin.counts["captures"] == 0  # no address came twice
    for x in inputs[:2] * 3:
        equal(module(x, calls)[0], [x.get()[0]] * 9)
    assert (standin.counts["captures"], standin.counts["replays"], standin.counts["copies"]) == (2, 4, 0)
    equal(calls, [12])
    for x, result in zip(inputs, kept):
        equal(result, [x.get()[0]] * 9)


def test_the_graph_that_was_used_longest_ago_is_dropped(standin, monkeypatch):
    monkeypatch.setattr(graphs, "MOST_GRAPHS", 2)
    gc.collect()
    module, calls, before = cuda(short), np.zeros(1, np.int32), len(standin.graphs)

    def replays(size):
        standin.counts.clear()
        equal(module(np.arange(size, dtype=np.float32) + 1, calls)[0], [1] * size)
        return standin.counts["replays"]

    assert [replays(size) for size in (9, 9, 8, 8, 9, 7, 7, 9, 7, 8)] == [0, 1, 0, 1, 1, 0, 1, 1, 1, 0]
    assert (len(standin.graphs) - before, calls[0]) == (2, 10)


def test_captures_become_rare_when_too_many_keys_take_turns(standin):
    kept, stream, runs = graphs.Graphs(standin), standin.cuda.Stream(), []
    keys = [*range(graphs.MOST_GRAPHS + 1)] * 500
    for key in keys:
        kept.run(key, lambda on: on._put(lambda key=key: runs.append(key)), stream)  # noqa: SLF001
    stream.synchronize()
    assert runs == keys
    assert standin.counts["captures"] < len(keys) / 50


def test_a_call_can_be_captured_by_its_caller(cupy):
    module, double, stream = cuda(model), cuda(scaled), cupy.cuda.Stream(non_blocking=True)
    with stream:
        (x, ids), calls = map(cupy.asarray, model_inputs(3)), zero(cupy)
        stream.begin_capture()
        with pytest.raises(NotImplementedError, match="check=False"):
            module(x, ids, calls)
        with pytest.raises(NotImplementedError, match="x must be on the GPU"):
            double(normal(3), 2)
        y = module.run({"x": x, "ids": ids, "calls": calls}, check=False)["y"]
        z = double(y[:, 1], 2.5)
        graph = stream.end_capture()
        equal(calls, [0])
        for seed in (1, 2):
            inputs = model_inputs(3, seed)
            x.set(inputs[0]), ids.set(inputs[1])
            module(*model_inputs(50), np.zeros(1, np.int32))  # has an arena of its own
            graph.launch(stream)
            equal(y, expected_of_model(*inputs))
            equal(z, expected_of_model(*inputs)[::-1, 1] * np.float32(2.5))
        equal(calls, [2])


def test_a_first_call_in_a_strict_capture_says_what_to_do(standin):
    module, stream = cuda(model), standin.cuda.Stream()
    given = dict(zip(("x", "ids"), map(standin.asarray, model_inputs(3))), calls=zero(standin))
    stream.begin_capture(mode=0)
    with stream, pytest.raises(tx.TexprError, match="call it once before capturing"):
        module.run(given, check=False)
    stream.end_capture()
    equal(module.run(given)["y"], expected_of_model(*model_inputs(3)))


# Streams, threads, devices and processes


def test_kernels_run_on_the_current_stream(standin):
    module, stream = cuda(scaled), standin.cuda.Stream(non_blocking=True)
    x, out = standin.asarray(np.ones(4, np.float32)), standin.asarray(np.zeros(4, np.float32))
    equal(out, [0] * 4)
    with stream:
        module.run({"x": x, "scale": 2}, out={"out": out})
    equal(out, [0] * 4)
    stream.synchronize()
    equal(out, [2] * 4)


@pytest.mark.parametrize("own_streams", [False, True])
def test_threads_share_a_module(cupy, monkeypatch, own_streams):
    monkeypatch.setattr(launcher, "MOST_STREAMS", 2)
    module = cuda(model)

    def work(seed):
        with cupy.cuda.Stream(non_blocking=True) if own_streams else cupy.cuda.Stream.null:
            inputs, calls = model_inputs(2 + seed, seed), zero(cupy)
            given = dict(zip(("x", "ids"), map(cupy.asarray, inputs)), calls=calls)
            for result in [module.run(given, check=False)["y"] for _ in range(3)]:
                equal(result, expected_of_model(*inputs))
            equal(calls, [3])

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(work, range(3)))


def test_a_thread_may_call_while_another_captures(cupy):
    module, inputs = cuda(model), model_inputs(3)
    given = *map(cupy.asarray, inputs), zero(cupy)
    module(*given)
    stream = cupy.cuda.Stream(non_blocking=True)
    stream.begin_capture()
    try:
        with ThreadPoolExecutor(1) as pool:
            y, _ = pool.submit(module, *given).result()
    finally:
        stream.end_capture()
    equal(y, expected_of_model(*inputs))


def test_a_call_runs_on_the_device_of_its_arrays(cupy):
    if cupy.cuda.runtime.getDeviceCount() < 2:
        pytest.skip("needs two GPUs")
    module, (x, ids) = cuda(model), model_inputs(3)
    for device in (1, 0):
        with cupy.cuda.Device(device):
            inputs = cupy.asarray(x), cupy.asarray(ids), zero(cupy)
        y, _ = module(*inputs)
        assert (y.data.device_id, cupy.cuda.runtime.getDevice()) == (device, 0)
        equal(y, expected_of_model(x, ids))
    with cupy.cuda.Device(1), pytest.raises(ValueError, match="GPUs 0 and 1"):
        module(*inputs[:2], zero(cupy))


def test_kernels_may_be_compiled_apart(cupy, monkeypatch):
    monkeypatch.setattr(loaded, "affinity", lambda: 2)
    equal(cuda(short)(np.array([2, 1, 3], np.float32), np.zeros(1, np.int32))[0], [2, 2, 2])


def test_large_shared_memory_is_opted_into(cupy):
    module, x = cuda(tx.op(x="f16[M, M]")(lambda x: x @ x)), normal(40, 40, dtype=np.float16)
    assert_close(module(cupy.asarray(x)).get(), x.astype(np.float32) @ x, 1e-3)


def test_a_used_module_can_be_pickled(cupy):
    module, x = cuda(scaled), normal(5)
    module(x, 1)
    equal(pickle.loads(pickle.dumps(module))(cupy.asarray(x), 2), x[::-1] * 2)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize("on_gpu", [False, True])
def test_a_forked_child_is_told_to_spawn(cupy, on_gpu):
    module, x = cuda(scaled), cupy.asarray(normal(5)) if on_gpu else normal(5)
    module(x, 1), module(x, 1)
    if not (child := os.fork()):
        try:
            module(x, 1)
        except tx.TexprError as error:
            os._exit(0 if "spawn" in str(error) else 1)
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0
    equal(module(x, 1), normal(5)[::-1])


# torch


def test_a_lost_gradient_is_reported_once(standin, monkeypatch):
    module, torch = cuda(pair), standin.torch_on(standin.cuda.Stream())
    torch.is_grad_enabled, torch.is_inference_mode_enabled = lambda: True, lambda: False
    monkeypatch.setitem(sys.modules, "torch", torch)
    tensor = torch.Tensor(standin.asarray(normal(4, 4)))
    tensor.requires_grad = True
    with pytest.warns(UserWarning, match="carry no gradient") as caught:
        module(tensor, tensor)
        module(tensor, tensor)
    assert [warning.filename for warning in caught] == [__file__]


def test_each_library_keeps_its_own_stream_in_order(standin, monkeypatch):
    module, x, theirs = cuda(pair), normal(4, 4), standin.cuda.Stream(non_blocking=True)
    torch = standin.torch_on(theirs)
    monkeypatch.setitem(sys.modules, "torch", torch)
    with theirs:
        tensor = torch.Tensor(standin.asarray(x).T)
    array = standin.asarray(x * 2)
    total, _ = module(tensor, array)
    array.set(x)  # must wait for the call
    equal(array, x)
    with theirs:
        equal(total.array, x.T + x * 2)
        tensor.array.set(x)
    equal(module(array, tensor)[0], x + x)


def test_torch_tensors_on_torchs_stream(torch):
    module, x, stream = cuda(pair), normal(300, 500), torch.cuda.Stream()
    with torch.cuda.stream(stream):
        a = torch.zeros(x.shape, device="cuda")
        b = torch.from_numpy(x).cuda()
        torch.cuda._sleep(50_000_000)  # any other stream would run ahead and read zeros
        a += b
        total, difference = module(a.requires_grad_(), b.T.contiguous().T)
        assert isinstance(total, torch.Tensor)
        equal(total.cpu().numpy(), x + x)
        assert not difference.any()


def test_torch_dtypes_state_and_ops(torch):
    x = torch.arange(10, device="cuda", dtype=torch.bfloat16)
    assert torch.equal(tx.op(lambda x: x + x)(x[1::2]), x[1::2] * 2)
    cache = torch.zeros(4, 2, device="cuda")
    assert cuda(append)(cache, torch.ones(1, 2), 3) is cache
    assert cache.sum(1).tolist() == [0, 0, 0, 2]
    with pytest.raises(TypeError, match="must be f32"):
        cuda(scaled)(x, 1)


def test_torch_and_cupy_in_one_call(torch, cupy):
    module, x = cuda(pair), normal(30, 50)
    module(x, x)
    with torch.cuda.stream(torch.cuda.Stream()), cupy.cuda.Stream(non_blocking=True):
        theirs, ours = torch.from_numpy(x).cuda(), cupy.asarray(x)
        torch.cuda._sleep(50_000_000)
        equal(module(ours, theirs * 2)[0], x + x * 2)


def test_torch_can_capture_a_call(torch):
    module, graph = cuda(model), torch.cuda.CUDAGraph()
    x, ids = (torch.from_numpy(array).cuda() for array in model_inputs(3))
    given = {"x": x, "ids": ids, "calls": torch.zeros(1, dtype=torch.int32, device="cuda")}
    module.run(given)
    with torch.cuda.graph(graph):
        y = module.run(given, check=False)["y"]
    x *= 2
    graph.replay(), graph.replay()
    equal(y.cpu().numpy(), expected_of_model(x.cpu().numpy(), ids.cpu().numpy()))
    assert given["calls"].item() == 3


# What is missing, and which machine


@pytest.mark.parametrize(
    ("present", "machine"),
    [
        ([], "sm_80"),
        ([(70, 96)], "sm_80"),
        ([(75, 64)], "sm_75"),
        ([(80, 163)], "sm_80"),
        ([(89, 99)], "sm_80"),
        ([(90, 227)], "sm_90a"),
        ([(100, 227)], "sm_80"),
        ([(120, 99)], "sm_80"),
        ([(90, 227), (75, 64)], "sm_75"),
        ([(61, 48), (90, 227)], "sm_90a"),
    ],
)
def test_the_default_machine(present, machine):
    assert driver.best_machine([(arch, kib << 10) for arch, kib in present]) == machine


@pytest.mark.parametrize(("machine", "arch"), [("sm_90", 86), ("sm_90a", 86), ("sm_90a", 100)])
def test_a_machine_that_the_gpu_cannot_run(standin, monkeypatch, machine, arch):
    monkeypatch.setattr(standin, "ARCH", arch)
    module = tx.compile(scaled, f"cuda:{machine}")
    for x in ([1], standin.asarray(normal(1))):
        with pytest.raises(RuntimeError, match=rf"running on cuda:{machine} needs a GPU of sm_90 with.*not sm_{arch}"):
            module(x, 1)


def test_running_without_cupy_says_how_to_get_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    module = cuda(scaled)
    assert "__global__" in module.source
    with pytest.raises(tx.TexprError, match=r'needs CuPy \(pip install "\.\[cuda\]".*simulate=True'):
        module([1], 1)


def test_source_needs_no_cupy_and_running_needs_a_gpu():
    script = """
import sys, texpr as tx
module = tx.compile(tx.op(x="f32[N]")(lambda x: x + 1), "cuda")
assert module.source and "cupy" not in sys.modules
try:
    module([1])
except tx.TexprError as error:
    print(error)
"""
    said = subprocess.check_output([sys.executable, "-c", script], env=os.environ | {"CUDA_VISIBLE_DEVICES": ""})
    assert re.search(r"needs an NVIDIA GPU.*simulate=True", said.decode())


def _parameters(function, name):
    """Cython's functions give their signature only in the first line of their documentation."""
    found = re.match(rf"\s*(?:\w+\.)?(?:{name}|__init__)\((.*)\)", function.__doc__ or "")
    if not found:
        return [parameter for parameter in inspect.signature(function).parameters if parameter != "self"]
    words = [re.split("[=:]", part)[0].split()[-1] for part in re.sub(r"\(.*?\)", "", found[1]).split(",") if part]
    return [word for word in words if word not in ("self", "cls", "*")]


def test_the_stand_in_has_cupys_signatures():
    import cupy

    def pairs(ours, theirs, names):
        for name in names:
            mine, real = getattr(ours, name), getattr(theirs, name)
            if not callable(mine):
                if hasattr(mine, "__dict__") and not isinstance(mine, property | standin_module.Stream):
                    yield from pairs(mine, real, vars(mine))
                continue
            if isinstance(mine, type):
                yield from pairs(mine, real, [member for member in vars(mine) if not member.startswith("_")])
            # Their constructors are not for users.
            if name not in ("Graph", "RawKernel") and not name.endswith("Error"):
                yield name, mine, real

    names = ["RawKernel", "RawModule", "asarray", "broadcast_to", "copyto", "cuda", "from_dlpack", "ndarray"]
    found = list(pairs(standin_module, cupy, names))
    assert len(found) > 25
    for name, mine, real in found:
        ours, theirs = inspect.signature(mine).parameters, _parameters(real, name)
        positional = [key for key, p in ours.items() if key != "self" and p.kind is not p.KEYWORD_ONLY]
        assert positional == theirs[: len(positional)], name
        assert ours.keys() <= {"self", *theirs}, name
    assert hasattr(cupy.RawKernel, "kernel") and hasattr(cupy.cuda.Function, "ptr")
    assert hasattr(cupy.cuda.Graph, "graphExec")
    assert all(hasattr(cupy.ndarray, name) for name in ("_c_contiguous", "data", "strides"))
    assert all(hasattr(cupy.cuda.MemoryPointer, name) for name in ("ptr", "device_id"))
    assert hasattr(cupy.cuda.Event, "done")
    runtime = cupy.cuda.runtime
    assert (runtime.memcpyHostToDevice, runtime.memcpyDeviceToHost, runtime.memcpyDeviceToDevice) == (1, 2, 3)
    assert (runtime.cudaDevAttrMaxSharedMemoryPerBlockOptin, runtime.streamPerThread) == (97, 2)
    assert runtime.cudaDevAttrMultiProcessorCount == 16
