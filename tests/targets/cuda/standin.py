"""A stand-in for `cupy` and the driver, backed by the simulator, so that the real launcher runs without a GPU.

It is as unkind as CUDA may be. A stream does nothing until something waits for it, the pool hands freed memory
straight back to the same stream, and a capture only records. `installed` puts it in CuPy's place.

Its events read a clock of its own, which only the work on its streams advances, so every time is known in advance.
"""

import collections
import contextlib
import ctypes
import functools
import itertools
import math
import os
import re
import subprocess
import sys
import tempfile
import threading
import traceback
import weakref
from pathlib import Path
from types import ModuleType, SimpleNamespace

import numpy as np
import pytest
from cuda import pathfinder

from texpr import ranks
from texpr.targets.cuda import arrays, driver, loaded, nvrtc, simulator

ARCH, SHARED_BYTES, STATIC_BYTES, DEVICES, CAPACITY = 90, 227 << 10, 3 << 10, 2, 1 << 30
MULTIPROCESSORS = 4
BANDWIDTH = 1e12  # bytes that a fill or a copy on the device moves in a second
counts = (
    collections.Counter()
)  # of allocations, uploads, copies, fills, launches, captures, replays, exchanges and waits
kinds_of_launch = collections.Counter()  # "dependent" or "plain", those that are captured too
graphs = weakref.WeakSet()
_lock = threading.RLock()
_blocks = {}  # all device memory, by address
_freed = []
_pinned = weakref.WeakValueDictionary()
_pool = collections.defaultdict(list)
_streams = weakref.WeakValueDictionary()
_busy = set()  # a stream with work outlives its handle
_handles = itertools.count(16)
_by_handle = weakref.WeakValueDictionary()  # kernels and graphs


class _Thread(threading.local):
    def __init__(self):
        self.device, self.streams, self.has_context = 0, collections.defaultdict(list), False


_thread = _Thread()
_clock = SimpleNamespace(seconds=0.0)


def kernel_seconds(name, blocks):
    """How far a launch advances the clock."""
    return blocks * 1e-6


_ERRORS = {
    1: "invalid value",
    2: "out of memory",
    3: "initialisation error",
    201: "invalid context",
    400: "invalid handle",
    600: "not ready",
    719: "launch failed",
    900: "not permitted in a capture",
}


class CUDARuntimeError(RuntimeError):
    def __init__(self, status):
        super().__init__(_ERRORS[status])
        self.status = status


class CUDADriverError(RuntimeError):
    pass


class OutOfMemoryError(MemoryError):
    pass


def _capturing():
    with _lock:
        return [stream for stream in _streams.values() if stream._recording is not None]


def _refuse_in_strict_captures():
    if any(stream._mode == 0 for stream in _capturing()):
        raise CUDARuntimeError(900)


class _Position:
    """The end of the work that a stream has been given so far."""

    def __init__(self, stream):
        self.stream, self.position = stream, stream._done + len(stream._queue)

    def synchronize(self):
        with _lock:
            stream = self.stream
            while stream._done < self.position:
                work = stream._queue.popleft()
                stream._done += 1
                work()
            if not stream._queue:
                _busy.discard(stream)


class Event:
    def __init__(self, block=False, disable_timing=False):
        self._is_timed, self._position, self._seconds = not disable_timing, None, None

    @property
    def done(self):
        return self._seconds is not None

    def synchronize(self):
        self._position.synchronize()


def get_elapsed_time(start_event, end_event):
    for event in (start_event, end_event):
        if not event._is_timed or not event.done:
            raise CUDARuntimeError(600 if event._is_timed else 400)
    return (end_event._seconds - start_event._seconds) * 1e3


class Stream:
    def __init__(self, null=False, non_blocking=False):
        self.ptr, self.device_id, self._blocking = 0 if null else next(_handles), _thread.device, not non_blocking
        self._queue, self._done, self._recording, self._mode = collections.deque(), 0, None, None
        with _lock:
            _streams[self.ptr, self.device_id] = self

    @classmethod
    def from_external(cls, obj):
        version, handle = obj.__cuda_stream__()
        assert (version, type(handle)) == (0, int)
        return _stream(handle)

    def __enter__(self):
        assert self.device_id == _thread.device
        _thread.streams[self.device_id].append(self)
        return self

    def __exit__(self, *args):
        _thread.streams[self.device_id].pop()

    def _put(self, work):
        with _lock:
            if self._recording is not None:
                return self._recording.append(work)
            # The default stream and the blocking ones wait for each other.
            for other in list(_busy):
                if other is not self and other.device_id == self.device_id:
                    if other._blocking and self._blocking and 0 in (self.ptr, other.ptr):
                        self._queue.append(_Position(other).synchronize)
            self._queue.append(work)
            _busy.add(self)

    def synchronize(self):
        _refuse_in_strict_captures()
        if self._recording is not None:
            raise CUDARuntimeError(900)
        counts["waits"] += 1
        self.record().synchronize()

    def record(self, event=None):
        event = event or Event(disable_timing=True)
        with _lock:
            self._put(lambda: setattr(event, "_seconds", _clock.seconds))
            event._position = _Position(self)
        return event

    def wait_event(self, event):
        self._put(event.synchronize)

    def is_capturing(self):
        return self._recording is not None

    def begin_capture(self, mode=None):
        if not self.ptr or self._recording is not None:
            raise RuntimeError("cannot capture on this stream")
        self._capturer, self._mode, self._recording = threading.get_ident(), mode, []

    def end_capture(self):
        counts["captures"] += 1
        graph, self._recording = Graph(self._recording), None
        return graph


class Graph:
    def __init__(self, work):
        self._work, self.graphExec = work, next(_handles)
        _by_handle[self.graphExec] = self
        graphs.add(self)

    def launch(self, stream=None):
        stream = stream or get_current_stream()
        if stream.is_capturing():
            raise CUDARuntimeError(900)
        counts["replays"] += 1
        for work in self._work:
            stream._put(work)


def _default_stream(device):
    _thread.device, current = device, _thread.device
    stream, _thread.device = Stream(null=True), current
    return stream


_defaults = [_default_stream(device) for device in range(DEVICES)]
Stream.null = _defaults[0]


def _stream(handle):
    return _streams[handle, _thread.device]


def get_current_stream(device_id=-1):
    device = _thread.device if device_id == -1 else device_id
    return (_thread.streams[device] or [_defaults[device]])[-1]


def has_work():
    return any(stream._queue for stream in _busy)


def deviceSynchronize():
    """The newest stream goes first, so that one which does not wait for an older one always shows that."""
    for stream in sorted(_busy, key=lambda stream: -stream.ptr):
        _Position(stream).synchronize()


def _new_block(size):
    block = simulator.allocate(size)
    _blocks[block.ctypes.data] = (block, _thread.device)
    return block.ctypes.data


def _count_allocation():
    """A capture must not take memory from another stream's pool. CuPy's relaxed mode leaves other threads free."""
    captures = any(stream._capturer == threading.get_ident() for stream in _capturing())
    if captures and not get_current_stream().is_capturing():
        raise CUDARuntimeError(900)
    counts["allocations"] += 1


class Memory:
    """From cudaMalloc."""

    def __init__(self, size):
        self.ptr, self.device_id = 0, _thread.device
        if size > CAPACITY:
            raise CUDARuntimeError(2)
        if size:
            _refuse_in_strict_captures()
            _count_allocation()
            self.ptr = _new_block(size)
            weakref.finalize(self, _freed.append, self.ptr)


class _Pooled:
    def __init__(self, size):
        self.ptr, self.device_id = 0, _thread.device
        if size > CAPACITY:
            raise OutOfMemoryError(size)
        if size:
            _count_allocation()
            free = _pool[self.device_id, get_current_stream().ptr, size]
            with _lock:
                self.ptr = free.pop() if free else _new_block(size)
            weakref.finalize(self, free.append, self.ptr)


def using_allocator(allocator=None):
    """It changes nothing, since each array has a block of its own even in the pool."""
    return contextlib.nullcontext()


class UnownedMemory:
    def __init__(self, ptr, size, owner, device_id=-1):
        self.ptr, self.device_id = ptr, device_id


class MemoryPointer:
    def __init__(self, mem, offset):
        self.mem, self.ptr, self.device_id = mem, mem.ptr + offset, mem.device_id


def _bytes(pointer, size):
    """Device memory, which must lie in one allocation."""
    for start, (block, _) in _blocks.copy().items():
        if start <= pointer and pointer + size <= start + block.size:
            return block[pointer - start :][:size]
    raise CUDARuntimeError(1)


def _on_host(pointer, size):
    return np.frombuffer((ctypes.c_char * size).from_address(pointer), np.uint8)


def _taking(seconds, work):
    def run():
        work()
        _clock.seconds += seconds

    return run


def memcpyAsync(dst, src, size, kind, stream):
    if not size:
        return
    counts[{1: "uploads", 2: "downloads", 3: "copies"}[kind]] += 1
    target, source = (_on_host if kind == 2 else _bytes)(dst, size), (_on_host if kind == 1 else _bytes)(src, size)
    if kind != 3 and _stream(stream).is_capturing():
        raise CUDARuntimeError(900)
    if kind == 1 and src not in _pinned:
        source = source.copy()
    _stream(stream)._put(_taking((1 + (kind == 3)) * size / BANDWIDTH, lambda: np.copyto(target, source)))


def memsetAsync(ptr, value, size, stream):
    target = _bytes(ptr, size)
    counts["fills"] += 1
    _stream(stream)._put(_taking(size / BANDWIDTH, lambda: target.fill(value)))


def empty_pinned(shape, dtype=float):
    array = np.empty(shape, dtype)
    _pinned[array.ctypes.data] = array
    return array


def alloc_pinned_memory(size):
    return empty_pinned(size, np.uint8).data


class ndarray:
    def __init__(self, shape, dtype=float, memptr=None, strides=None):
        self.shape, self.dtype, self._process = tuple(shape), np.dtype(dtype), os.getpid()
        self.data = memptr or MemoryPointer(_Pooled(math.prod(shape) * self.dtype.itemsize), 0)
        layout = {"data": (self.data.ptr or 256, False), "shape": self.shape, "strides": strides, "version": 3}
        raw = np.asarray(SimpleNamespace(__array_interface__=layout | {"typestr": f"|V{self.dtype.itemsize}"}))
        self._host = raw.view(self.dtype)
        self.strides, self._c_contiguous = self._host.strides, self._host.flags.c_contiguous

    def _viewed(self, host):
        pointer = MemoryPointer(self.data.mem, host.ctypes.data - self.data.mem.ptr)
        return ndarray(host.shape, host.dtype, pointer, host.strides)

    def __getitem__(self, index):
        return self._viewed(self._host[index])

    def __setitem__(self, index, value):
        copyto(self[index], value)

    def __int__(self):
        return int(self.get())

    def __bool__(self):
        return bool(self.get())

    def copy(self):
        copyto(result := ndarray(self.shape, self.dtype), self)
        return result

    @property
    def T(self):
        return self._viewed(self._host.T)

    def get(self):
        with Device(self.data.device_id):
            get_current_stream().synchronize()
        return self._host.copy()

    def set(self, arr):
        target, source = self._host, np.array(arr)
        get_current_stream()._put(lambda: np.copyto(target, source))

    def __dlpack_device__(self):
        if os.getpid() != self._process:  # CuPy asks the runtime, which does not work after a fork
            raise CUDARuntimeError(3)
        return 2, self.data.device_id

    def __dlpack__(self, **options):
        if "dl_device" in options:
            raise BufferError("the array is not in host memory")
        return self


def from_dlpack(array):
    return array.__dlpack__()


def asarray(a):
    a = np.asarray(a)
    array = ndarray(a.shape, a.dtype)
    array.set(a)
    return array


def zeros(shape, dtype=float):
    return asarray(np.zeros(shape, dtype))


def broadcast_to(array, shape):
    return array._viewed(np.broadcast_to(array._host, shape))


def copyto(dst, src):
    counts["copies"] += 1
    target, source = dst._host, src._host
    for low, high in map(np.lib.array_utils.byte_bounds, (target, source)):
        _bytes(low, high - low)
    get_current_stream()._put(lambda: np.copyto(target, source))


class RawKernel:
    shared_size_bytes = STATIC_BYTES
    max_dynamic_shared_size_bytes = None

    def __init__(self, program, name):
        self._program, self._name, self._device = program, name, _thread.device
        self.kernel = Function(next(_handles))
        _by_handle[self.kernel.ptr] = self
        # The driver too learns the sizes of the parameters from the kernel.
        declared = re.search(rf"__global__[^;{{]*?\b{name}\(([^)]*)\)", program.source)[1].split(",")
        self._sizes = [
            128 if "CUtensorMap" in each else 4 if re.match(r"\s*int(32_t)? ", each) else 8 for each in declared
        ]

    def _launch(self, stream, parameters, shared_bytes, is_dependent, *shape):
        assert self._device == _thread.device == stream.device_id
        counts["launches"] += not stream.is_capturing()
        kinds_of_launch["dependent" if is_dependent else "plain"] += 1
        pointers = (ctypes.c_void_p * len(self._sizes)).from_address(parameters)
        words = list(map(ctypes.string_at, pointers, self._sizes))
        program, name, device, limit = self._program, self._name, self._device, self.max_dynamic_shared_size_bytes

        def run():
            memory = [block for block, where in _blocks.copy().values() if where == device]
            program.launch(name, shape[:3], shape[3:], words, memory, shared_bytes, limit, bool(is_dependent))

        stream._put(_taking(kernel_seconds(name, shape[0]), run))


class Function:
    def __init__(self, ptr):
        self.ptr = ptr


def _encode_map(*arguments):
    counts["maps"] += 1
    if simulator.tensor_map_encoder()(*arguments) is not None:
        raise CUDARuntimeError(1)


def _set_word(address, value):
    ctypes.c_int64.from_address(address).value = value


# What standin_driver.cc hands over. Its contexts are 100 and up.
DRIVER = {
    "launch": lambda function, stream, *rest: _by_handle[function]._launch(_stream(stream), *rest),
    "replay": lambda graph, stream: _by_handle[graph].launch(_stream(stream)),
    "encode": _encode_map,
    "copy": memcpyAsync,
    "fill": memsetAsync,
    "wait": lambda stream: _stream(stream).synchronize(),
    "is_capturing": lambda stream, answer: _set_word(answer, _stream(stream).is_capturing()),
    "get_context": lambda answer: _set_word(answer, 100 + _thread.device if _thread.has_context else 0),
    "set_context": lambda context: setDevice(context - 100),
}


@ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_char_p, ctypes.POINTER(ctypes.c_int64), ctypes.c_int)
def handle_driver_call(name, words, count):
    try:
        if not _thread.has_context and not name.endswith(b"context"):
            raise CUDARuntimeError(201)
        DRIVER[name.decode()](*words[:count])
    except CUDARuntimeError as error:
        return error.status
    except BaseException:  # ctypes would ignore it
        traceback.print_exc()
        return 719
    return 0


@functools.cache
def driver_library():
    headers, source = pathfinder.find_nvidia_header_directory("cudart"), Path(__file__).with_name("standin_driver.cc")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "libcuda.so")
        subprocess.run(["g++", "-std=c++17", "-O1", "-shared", "-fPIC", f"-I{headers}", source, "-o", path], check=True)
        library = ctypes.CDLL(str(path))
    library.standin_set_handler(handle_driver_call)
    return library


@functools.cache
def _simulator(source):
    return simulator.Simulator(source, ARCH, count=False, lazy=True)


class RawModule:
    def __init__(self, *, path=None):
        self._program = _simulator(Path(path).read_text(encoding="utf-8"))

    def get_function(self, name):
        if name not in self._program.kernels:
            raise CUDADriverError(f"no kernel {name}")
        return RawKernel(self._program, name)


def getDevice():
    return _thread.device


def setDevice(device):
    _thread.device, _thread.has_context = device, True


def getDeviceCount():
    return DEVICES


def deviceGetAttribute(attrib, device):
    return {75: ARCH // 10, 76: ARCH % 10, 97: SHARED_BYTES, 16: MULTIPROCESSORS}[attrib]


def getDeviceProperties(device):
    return {"name": b"Stand-in %d" % device}


class Device:
    def __init__(self, device=None):
        self.id = device

    def __enter__(self):
        self._outer, _thread.device = _thread.device, self.id

    def __exit__(self, *args):
        _thread.device = self._outer


class NcclError(RuntimeError):
    pass


_NCCL_TYPES = {1: "uint8", 2: "int32", 4: "int64", 7: "float32", 8: "float64"}
_NCCL_OPS = ("sum", "prod", "max", "min")


def _of_every_rank(*numbers):
    found = np.empty((ranks.count(), len(numbers)), np.int64)
    ranks.exchange("gather", 0, np.array(numbers, np.int64), found.reshape(-1))
    return found


class NcclCommunicator:
    """Over MPI. As in NCCL, each rank needs its own GPU, and all ranks of a collective capture it or none does."""

    def __init__(self, ndev, commId, rank):
        assert (ndev, commId, rank) == (ranks.count(), get_unique_id(), ranks.rank())
        self._device = _thread.device
        if len(np.unique(_of_every_rank(self._device))) < ndev:
            raise NcclError("NCCL_ERROR_INVALID_USAGE")

    def _put(self, kind, peer, source, target, count, datatype, stream):
        assert self._device == _thread.device
        dtype, captured = np.dtype(_NCCL_TYPES[datatype]), _stream(stream).is_capturing()
        sizes = count, count * (ranks.count() if kind == "gather" else 1)
        ends = [at and _bytes(at, size * dtype.itemsize).view(dtype) for at, size in zip((source, target), sizes)]

        def run():
            counts["exchanges"] += 1
            if source and target:
                assert len(np.unique(_of_every_rank(captured))) == 1
            ranks.exchange(kind, peer, *ends)

        _stream(stream)._put(_taking(1e-3, run))

    def allReduce(self, sendbuf, recvbuf, count, datatype, op, stream):
        self._put(_NCCL_OPS[op], 0, sendbuf, recvbuf, count, datatype, stream)

    def allGather(self, sendbuf, recvbuf, count, datatype, stream):
        self._put("gather", 0, sendbuf, recvbuf, count, datatype, stream)

    def broadcast(self, sendbuff, recvbuff, count, datatype, root, stream):
        self._put("broadcast", root, sendbuff, recvbuff, count, datatype, stream)

    def send(self, sendbuf, count, datatype, peer, stream):
        self._put("send", peer, sendbuf, None, count, datatype, stream)

    def recv(self, recvbuf, count, datatype, peer, stream):
        self._put("recv", peer, None, recvbuf, count, datatype, stream)


def get_unique_id():
    return bytes(128)


def _namespace(*members, **others):
    return SimpleNamespace(**{member.__name__: member for member in members}, **others)


cuda = _namespace(
    *(Device, Event, Graph, Memory, MemoryPointer, Stream, UnownedMemory, get_current_stream, get_elapsed_time),
    *(alloc_pinned_memory, using_allocator),
    driver=_namespace(CUDADriverError),
    runtime=_namespace(
        *(CUDARuntimeError, deviceGetAttribute, deviceSynchronize, getDevice, getDeviceCount, setDevice),
        *(getDeviceProperties, memcpyAsync, memsetAsync),
    ),
)
nccl = _namespace(
    *(NcclCommunicator, NcclError, get_unique_id),
    available=True,
    **{f"NCCL_{name.upper()}": number for number, name in (*_NCCL_TYPES.items(), *enumerate(_NCCL_OPS))},
)


_TorchDevice = collections.namedtuple("_TorchDevice", "type index")


def torch_on(stream):
    """As much of torch as the launcher uses, with `stream` as its current one."""

    class Tensor:
        is_cuda, __dlpack__, requires_grad = True, None, False

        def __init__(self, array):
            self.array, self.shape, self.dtype = array, array.shape, f"torch.{array.dtype.name}"
            self.device, self.is_inference = _TorchDevice("cuda", array.data.device_id), lambda: True
            self.is_neg, self.is_contiguous = lambda: False, lambda: array._c_contiguous
            self.get_device = lambda: array.data.device_id
            self.stride = lambda: [step // array.dtype.itemsize for step in array.strides]

        def data_ptr(self):
            return self.array.data.ptr

    def empty(shape, *, dtype, device):
        with Device(getDevice() if device == "cuda" else device), stream:
            return Tensor(ndarray(shape, dtype.removeprefix("torch.")))

    current = SimpleNamespace(cuda_stream=stream.ptr)
    cuda = _namespace(OutOfMemoryError, current_stream=lambda device: current, current_device=getDevice)
    torch = ModuleType("torch")
    vars(torch).update(Tensor=Tensor, empty=empty, cuda=cuda, device=lambda kind, index: index, _C=None)
    torch.float32, torch.uint8 = "torch.float32", "torch.uint8"
    torch.nn = SimpleNamespace(Parameter=type("Parameter", (Tensor,), {}))
    return torch


@contextlib.contextmanager
def installed():
    """Inside it, `import cupy` gives this module, and modules for cuda that are first run there run on it."""
    driver.present_gpus()  # which remembers what the real driver says
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "cupy", sys.modules[__name__])
        patch.setitem(sys.modules, "cupy.cuda.nccl", nccl)
        patch.setattr(nvrtc, "image", lambda source, arch: source.encode())
        patch.setattr(loaded, "affinity", lambda: 1)
        patch.setattr(arrays, "_libraries", {})
        patch.setattr(driver, "library", driver_library)
        patch.setattr(driver, "primary_context", driver.primary_context.__wrapped__)
        counts.clear()
        kinds_of_launch.clear()
        yield sys.modules[__name__]
        deviceSynchronize()
        while _freed:
            del _blocks[_freed.pop()]
