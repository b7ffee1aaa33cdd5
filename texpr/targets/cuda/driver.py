"""What this host has: CuPy, a driver and GPUs."""

import ctypes
import functools
import importlib
import sys
from typing import Any

from texpr.errors import DeviceError, Unavailable
from texpr.targets.cuda.machine import GPUS, Gpu
from texpr.targets.platform import ask

INSTALL = 'pip install ".[cuda]" in a checkout of texpr'
_MAJOR, _MINOR, _SHARED_BYTES = 75, 76, 97  # device attributes; the last is what a block may opt in to
_MULTIPROCESSORS = 16
_NOT_INITIALISED = 3
_HOPPER = 90  # no later chip has its wgmma
FORKED = 'a process that was not forked after CUDA started (use the "spawn" start method)'


def limits(cupy: Any, device: int) -> tuple[int, int]:
    """A GPU's compute capability, such as 86, and the shared memory that a block can have."""
    major, minor, shared = (cupy.cuda.runtime.deviceGetAttribute(n, device) for n in (_MAJOR, _MINOR, _SHARED_BYTES))
    return 10 * major + minor, shared


def multiprocessors(cupy: Any, device: int) -> int:
    return int(cupy.cuda.runtime.deviceGetAttribute(_MULTIPROCESSORS, device))


def suits(gpu: Gpu, arch: int, shared_bytes: int) -> bool:
    return (arch == gpu.arch if gpu.arch == _HOPPER else arch >= gpu.arch) and gpu.machine.local_bytes <= shared_bytes


def best_machine(present: list[tuple[int, int]]) -> str:
    """The newest machine whose code runs on all of these GPUs, leaving out those that none runs on."""
    usable = [found for found in present if any(suits(gpu, *found) for gpu in GPUS.values())]
    names = [name for name, gpu in GPUS.items() if all(suits(gpu, *found) for found in usable)]
    return names[-1] if usable else "sm_80"


def default_machine() -> str:
    """What a bare `cuda` means here."""
    return best_machine(present_gpus())


@functools.cache
def library() -> ctypes.CDLL:
    """Returns the driver, or raises OSError. It is the one that CuPy and torch load."""
    return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")


def describe(status: int) -> str:
    """Returns the name of a driver's error, and what it means."""
    name, meaning = ctypes.c_char_p(), ctypes.c_char_p()
    library().cuGetErrorName(status, ctypes.byref(name))
    library().cuGetErrorString(status, ctypes.byref(meaning))
    return f"{(name.value or b'').decode() or status}: {(meaning.value or b'an unknown error').decode()}"


def failure(program: str, reason: str) -> DeviceError:
    hint = "; call it once before capturing it" if "capture" in reason.lower() else ""
    return DeviceError(f"{program} failed on the GPU: {reason}{hint}")


@functools.cache
def primary_context(device: int) -> int:
    """Returns the context in which CuPy and torch use a GPU."""
    handle, context = ctypes.c_int(), ctypes.c_void_p()
    status = library().cuDeviceGet(ctypes.byref(handle), device)
    if status := status or library().cuDevicePrimaryCtxRetain(ctypes.byref(context), handle):
        raise DeviceError(f"GPU {device} cannot be used: {describe(status)}")
    return context.value or 0


@functools.cache
def present_gpus() -> list[tuple[int, int]]:
    """The limits of each GPU. It asks the driver itself, as importing CuPy takes a second or two."""
    try:
        driver = library()
    except OSError:
        return []

    count = 0 if driver.cuInit(0) else ask(driver.cuDeviceGetCount) or 0
    devices = [ask(driver.cuDeviceGet, number) or 0 for number in range(count)]
    answers = [[ask(driver.cuDeviceGetAttribute, n, d) or 0 for n in (_MAJOR, _MINOR, _SHARED_BYTES)] for d in devices]
    return [(10 * major + minor, shared) for major, minor, shared in answers]


def missing(gpu: Gpu | None = None) -> str | None:
    """What this host lacks to run code for `gpu`, or for any machine."""
    try:
        cupy = importlib.import_module("cupy")
    except ImportError as error:
        broken = "" if error.name == "cupy" else ", which is installed but cannot be imported"
        return f"CuPy{broken} ({INSTALL})" + ("" if present_gpus() else " and an NVIDIA GPU with its driver")
    try:
        present = [limits(cupy, device) for device in range(cupy.cuda.runtime.getDeviceCount())]
    except RuntimeError as error:
        if getattr(error, "status", None) == _NOT_INITIALISED:
            return f"{FORKED}, or else a driver that starts ({error})"
        return f"an NVIDIA GPU with a driver that is recent enough for the installed CuPy ({error})"
    if not present:
        return "an NVIDIA GPU"
    return None if gpu is None or any(suits(gpu, *found) for found in present) else mismatch(gpu, *present[0])


def mismatch(gpu: Gpu, arch: int, shared_bytes: int) -> str:
    later = " or later" * (gpu.arch != _HOPPER)
    return (
        f"a GPU of sm_{gpu.arch}{later} with {gpu.machine.local_bytes >> 10} KiB of shared memory for a block, "
        f"not sm_{arch} with {shared_bytes >> 10} KiB (the target cuda chooses a machine that suits this host)"
    )


def unavailable(gpu: Gpu | None, lacks: str) -> Unavailable:
    name = gpu.machine.name if gpu else "cuda"
    return Unavailable(f"running on {name} needs {lacks}; simulate=True (--simulate) runs its source here")


def require(gpu: Gpu | None = None) -> Any:
    """CuPy, if it can run anything."""
    if lacks := missing(gpu):
        raise unavailable(gpu, lacks)
    return importlib.import_module("cupy")
