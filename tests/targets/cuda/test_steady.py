"""Calls like earlier ones, which take a shorter way. Each test first makes calls that open that way."""

import gc
import sys
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import texpr as tx
from tests.support import backend_of, normal
from tests.targets.cuda.test_launcher import (
    append,
    cuda,
    equal,
    expected_of_model,
    gather,
    model,
    model_inputs,
    pair,
    scaled,
    short,
    zero,
)
from texpr.ir import index as ix
from texpr.targets.cuda import driver
from texpr.targets.cuda.flat_host import FlatHost


def texpr_calls(function, *args, **kwargs):
    """Returns the names of texpr's functions that a call runs, once it is steady."""
    for _ in range(3):
        function(*args, **kwargs)
    frames = []
    sys.setprofile(lambda frame, event, _: frames.append(frame) if event == "call" else None)
    try:
        function(*args, **kwargs)
    finally:
        sys.setprofile(None)
    return [frame.f_code.co_name for frame in frames if frame.f_globals["__name__"].startswith("texpr.")]


def warm(function, *args, **kwargs):
    assert "run_steady" in (names := texpr_calls(function, *args, **kwargs)) and "_enqueue" not in names
    return function


def test_a_steady_call_runs_little_python(cupy):
    x, calls, untyped = cupy.asarray(normal(4, 24)), zero(cupy), tx.op(lambda x, y, axes: (x + y).transpose(axes))
    assert len(texpr_calls(cuda(pair), x, x)) <= 7
    assert len(texpr_calls(untyped, x, x, axes=(1, 0))) <= 6
    given = {"x": x, "ids": cupy.asarray(np.zeros(4, np.int32)), "calls": calls}
    assert len(texpr_calls(cuda(model).run, given, check=False)) <= 9


def test_an_op_tells_fixed_arguments_from_numbers_that_are_inputs(cupy):
    op, host = tx.op(x="f32[N]", scale="f32")(lambda x, scale, shift=0: x * scale + shift), normal(8)
    warm(op, x := cupy.asarray(host), 1.0, shift=1)
    for scale, shift in [(2.0, 1), (4.0, 2), (8.0, 1), (2, 2)]:
        equal(op(x, scale, shift=shift), host * np.float32(scale) + shift)
    equal(op(x, shift=3, scale=2.0), host * 2 + 3)
    assert isinstance(op(host, 1.0, shift=1), np.ndarray)


def test_arrays_of_the_same_form_may_lie_anywhere(cupy):
    module, host = cuda(scaled), normal(64)
    whole, one = cupy.asarray(host), cupy.asarray(np.float32(1))
    warm(module, whole[:16], one)
    for start in (16, 1, 32, 47):
        equal(module(whole[start : start + 16], one), host[start : start + 16][::-1])
    equal(module(whole[::4], one), host[::4][::-1])


@pytest.mark.parametrize("start", [0, 4, 2996, 3000, 3001])
def test_a_buffer_that_overlaps_an_input_or_is_misaligned(cupy, start):
    module, host = cuda(scaled), normal(9000)
    whole = cupy.asarray(host)
    warm(module.run, {"x": whole[3000:6000], "scale": 1.0}, out={"out": cupy.asarray(host[:3000])})
    module.run({"x": whole[3000:6000], "scale": 2.0}, out={"out": whole[start : start + 3000]})
    host[start : start + 3000] = host[3000:6000][::-1] * 2
    equal(whole, host)


def test_buffers_that_overlap_each_other_are_refused(cupy):
    module, x, both = cuda(pair), cupy.asarray(normal(4, 4)), cupy.asarray(normal(8, 4))
    warm(module.run, {"x": x, "y": x}, out={"sum": both[:4], "difference": both[4:]})
    with pytest.raises(ValueError, match="share memory"):
        module.run({"x": x, "y": x}, out={"sum": both[:4], "difference": both[3:7]})
    module.run({"x": x, "y": x}, out={"difference": both[:4], "sum": both[4:]})
    equal(both, np.concatenate([x.get() * 0, x.get() * 2]))


def test_numbers_and_faults_belong_to_their_own_calls(cupy):
    module, cache, new = cuda(append), cupy.asarray(np.zeros((6, 4), np.float32)), cupy.asarray(normal(1, 4))
    assert warm(module, cache, new, 0)(cache, new, 2) is cache
    with pytest.raises(IndexError, match="axis 0 of cache"):
        module(cache, new, 6)
    with pytest.raises(ValueError, match="position is not a valid i32"):
        module(cache, new, 1 << 31)
    with pytest.raises(TypeError, match="position must be i32"):
        module(cache, new, 1.0)
    for position in (9, 5):
        module.run({"cache": cache, "new": new, "position": position}, check=False)
    equal(cache, new.get() * np.array([1, 0, 1, 0, 0, 1], np.float32)[:, None])


def test_the_fault_word_is_cleared_only_when_it_must_be(standin):
    module, x = cuda(gather), standin.asarray(normal(5))
    good, bad = (standin.asarray(np.array([index])) for index in (1, 5))
    warm(module, x, good)
    standin.counts.clear()
    module(x, good)
    assert standin.counts == {"allocations": 1, "launches": 1, "downloads": 1, "waits": 1}
    module.run({"x": x, "indices": bad}, check=False)
    equal(module(x, good), x.get()[1:2])
    with pytest.raises(IndexError):
        module(x, bad)
    equal(module(x, good), x.get()[1:2])
    assert standin.counts["fills"] == 2


def test_small_inputs_on_the_host_share_one_upload_that_clears_the_fault_word(standin):
    module, calls = cuda(model), zero(standin)
    warm(module, *model_inputs(3), calls)
    inputs = [model_inputs(3, seed) for seed in (1, 2)]
    standin.counts.clear()
    results = [module.run({"x": x, "ids": ids, "calls": calls}, check=False)["y"] for x, ids in inputs]
    assert standin.counts == {"allocations": 2, "uploads": 2, "replays": 2, "copies": 2}
    for result, each in zip(results, inputs):
        equal(result, expected_of_model(*each))


def test_a_graph_is_replayed_only_at_its_own_addresses(cupy):
    module, calls = cuda(short), zero(cupy)
    inputs = [cupy.asarray(np.full(9, number, np.float32)) for number in range(3)]
    outs = [cupy.asarray(np.zeros(9, np.float32)) for _ in range(2)]
    for x, y in [(0, 0)] * 3 + [(1, 0), (0, 1), (2, 1), (1, 0), (0, 0), (1, 0)]:
        equal(module.run({"x": inputs[x], "calls": calls}, out={"y": outs[y]})["y"], [x] * 9)
    equal(calls, [9])


def test_a_larger_call_moves_the_workspace(cupy):
    module, calls, small = cuda(model), zero(cupy), model_inputs(3)
    given = [*map(cupy.asarray, small), calls]
    warm(module, *given)(*map(cupy.asarray, model_inputs(70)), calls)
    equal(module(*given)[0], expected_of_model(*small))


def test_a_capture_on_a_stream_that_has_had_steady_calls(cupy):
    module, stream, inputs = cuda(model), cupy.cuda.Stream(non_blocking=True), model_inputs(3)
    with stream:
        given = dict(zip(("x", "ids"), map(cupy.asarray, inputs)), calls=zero(cupy))
        warm(module.run, given, check=False)
        stream.begin_capture()
        with pytest.raises(NotImplementedError, match="check=False"):
            module.run(given)
        y = module.run(given, check=False)["y"]
        graph = stream.end_capture()
        equal(given["calls"], [4])
        graph.launch(stream)
        equal(y, expected_of_model(*inputs))


def test_a_steady_call_follows_the_stream_the_device_and_the_thread(standin):
    module, x, stream = cuda(scaled), standin.asarray(np.ones(4, np.float32)), standin.cuda.Stream(non_blocking=True)
    out = standin.asarray(np.zeros(4, np.float32))
    standin.deviceSynchronize()  # the new stream does not wait for the uploads
    with stream:
        warm(module.run, {"x": x, "scale": 0}, out={"out": out})
    warm(module.run, {"x": x, "scale": 0}, out={"out": out})
    standin.deviceSynchronize()
    with stream:
        module.run({"x": x, "scale": 2}, out={"out": out})
    equal(out, [0] * 4)
    stream.synchronize()
    equal(out, [2] * 4)
    warm(module, x, 1)
    with standin.cuda.Device(1):
        assert module(x, 3).data.device_id == 0
    with ThreadPoolExecutor(1) as pool:  # whose thread has no context
        equal(pool.submit(module, x, 4).result(), [4] * 4)


def test_an_error_of_the_driver_is_reported_and_passes(standin, monkeypatch):
    def fail(*arguments):
        raise standin.CUDARuntimeError(719)

    module, x = cuda(scaled), standin.asarray(normal(4))
    warm(module, x, 1)
    with monkeypatch.context() as patch, pytest.raises(tx.TexprError, match=r"scaled failed.*CUDA_ERROR_LAUNCH_FAILED"):
        patch.setitem(standin.DRIVER, "launch", fail)
        module(x, 1)
    with monkeypatch.context() as patch, pytest.raises(MemoryError, match="cannot allocate 16 bytes"):
        patch.setattr(standin, "CAPACITY", 8)
        module(x, 1)
    equal(module(x, 1), x.get()[::-1])


def test_a_module_gives_back_its_memory_without_a_collection(cupy):
    module = warm(cuda(model), *map(cupy.asarray, model_inputs(3)), zero(cupy))
    launcher = weakref.ref(backend_of(module).launcher)
    gc.collect()  # of what compiling left
    gc.disable()
    try:
        del module
        assert launcher() is None
    finally:
        gc.enable()


def test_torch_gives_its_own_stream_and_its_own_tensors(standin, monkeypatch):
    module, x, theirs = cuda(pair), normal(4, 4), standin.cuda.Stream(non_blocking=True)
    monkeypatch.setitem(sys.modules, "torch", torch := standin.torch_on(theirs))
    with theirs:
        tensor = torch.Tensor(standin.asarray(x))
    total, _ = warm(module, tensor, tensor)(tensor, tensor)
    with theirs:
        equal(total.array, x + x)


def test_the_compiled_arithmetic_is_that_of_indices():
    module = tx.compile(pair, "cuda")
    m, n = dims = backend_of(module).schedule.graph.program.dims
    wanted = [(m - 7) // n, (m - 7) % n, ix.minimum(m, 2 * n) * ix.maximum(3 - m, n - 2) - 5, ix.index(-3), ix.ZERO]
    flat = FlatHost(backend_of(module).host, wanted)
    for sizes in [(0, 0), (3, 0), (2, 3), (50, 7), (1 << 40, 5)]:
        numbers = flat.numbers(*sizes, 1)
        assert [numbers[each] for each in flat.wanted] == [ix.evaluate(each, dict(zip(dims, sizes))) for each in wanted]


@pytest.fixture
def tensor():
    """Makes real tensors of torch. Without a card they lie on the host, and no kernel runs."""
    torch = pytest.importorskip("torch")
    if driver.present_gpus():
        yield lambda *shape: torch.ones(shape, device="cuda")
        return
    from benchmarks.host import idle_gpu

    with idle_gpu():
        yield lambda *shape: torch.ones(shape)


@pytest.mark.models
def test_what_torch_must_know_of_a_steady_call(tensor):
    import torch

    module, x = cuda(pair), tensor(3, 4)
    total, _ = warm(module, x, x)(x, x)
    assert (type(total), total.shape, total.stride(), total.dtype) == (torch.Tensor, x.shape, x.stride(), x.dtype)
    assert "run_steady" not in texpr_calls(module, x, torch._neg_view(x))  # noqa: SLF001

    state = warm(cuda(append), cache := tensor(5, 4), x, 0)
    version = cache._version  # noqa: SLF001
    assert state(cache, x, 1)._version > version  # noqa: SLF001

    weight = torch.nn.Parameter(tensor(3, 4))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for mode in (torch.no_grad, torch.inference_mode):
            with mode():
                warm(module, x, weight)
    with pytest.warns(UserWarning, match="carry no gradient") as caught:
        warm(module, x, weight)
    assert len(caught) == 1
    with pytest.raises(tx.TexprError):
        module(x, x.to_sparse())


@pytest.mark.models
def test_the_benchmark_runs():
    pytest.importorskip("torch")
    from benchmarks import host

    assert len(host.measure(rounds=1)) >= 8
