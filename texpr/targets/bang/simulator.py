"""Runs BANG C text on the host under the rules of a Cambricon MLU.

It shows that the logic is right and that the rules are kept. It shows neither that cncc accepts the text
nor how fast it runs.
"""

import ctypes
from collections.abc import Sequence
from enum import IntEnum
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from texpr import errors
from texpr.targets.simulation import Counters, Program, Span, load_runtime, rewrite_launches

__all__ = ["ARCHS", "Counters", "Simulator"]

ARCHS = (372, 592)
_FOLDER = Path(__file__).with_name("sim")


# These four mirror sim/machine.h.
class _Space(IntEnum):
    GDRAM = 0
    NRAM = 1
    WRAM = 2
    CONSTANT = 3


class _Region(ctypes.Structure):
    _fields_ = (
        ("begin", ctypes.c_void_p),
        ("size", ctypes.c_uint64),
        ("name", ctypes.c_char_p),
        ("space", ctypes.c_int32),
        ("item_size", ctypes.c_int32),
        ("writable", ctypes.c_bool),
        ("scratch", ctypes.c_bool),
        ("floating", ctypes.c_bool),
        ("writers", ctypes.c_void_p),
    )


class _Report(ctypes.Structure):
    _fields_ = (
        ("gdram_read", ctypes.c_uint64),
        ("gdram_written", ctypes.c_uint64),
        ("vector_elements", ctypes.c_uint64),
        ("multiply_adds", ctypes.c_uint64),
        ("address", ctypes.c_uint64),
        ("line", ctypes.c_int32),
        ("task", ctypes.c_int32),
        ("kernel", ctypes.c_char * 256),
        ("message", ctypes.c_char * 512),
    )


class _Run(ctypes.Structure):
    _fields_ = (
        ("entry", ctypes.c_void_p),
        ("dims", ctypes.POINTER(ctypes.c_int64)),
        ("buffers", ctypes.POINTER(ctypes.c_void_p)),
        ("regions", ctypes.POINTER(_Region)),
        ("region_count", ctypes.c_int32),
        ("arch", ctypes.c_int32),
        ("seed", ctypes.c_uint64),
    )


class Simulator:
    """One BANG C file, built for the host. `seed` chooses the order in which tasks run."""

    def __init__(self, source: str, arch: int, seed: int = 0) -> None:
        if arch not in ARCHS:
            raise errors.InvalidValue(f"the BANG C simulator knows arch 372 and 592, not {arch!r}")
        self.source = source
        self.arch = arch
        self.seed = seed
        # The newest arch has every overload, so one runtime serves all.
        self._runtime = load_runtime(_FOLDER, [f"-D__BANG_ARCH__={max(ARCHS)}"])
        text = rewrite_launches(source, "::bangsim::launch")
        self._program = Program(self._runtime, text, [f"-D__BANG_ARCH__={arch}"])
        self._regions = [*self._arrays(_Space.NRAM), *self._arrays(_Space.WRAM), *self._constants()]

    def run(
        self, entry: str, dims: Sequence[int], buffers: Sequence[NDArray[Any]], scratch: Sequence[int] = ()
    ) -> Counters:
        """Call `extern "C" cnrtRet_t entry(cnrtQueue_t, const int64_t* dims, void* const* buffers)`.

        Each buffer is a GDRAM allocation, used in place. Those at the positions in `scratch` count as
        uninitialised, and are first overwritten with a NaN pattern.
        """
        address = self._program.function(entry)
        if address is None:
            raise errors.SimulationError(f'the source defines no extern "C" function named {entry}')
        for position in scratch:
            if not 0 <= position < len(buffers) or not buffers[position].flags.writeable:
                raise errors.InvalidValue(f"scratch position {position} is not that of a writable buffer")
        regions = [*self._regions, *(_gdram(i, array, i in scratch) for i, array in enumerate(buffers))]
        run = _Run(
            address,
            (ctypes.c_int64 * len(dims))(*dims),
            (ctypes.c_void_p * len(buffers))(*(array.ctypes.data for array in buffers)),
            (_Region * len(regions))(*regions),
            len(regions),
            self.arch,
            self.seed,
        )
        report = _Report()
        with self._runtime.lock:
            self._runtime.library.bangsim_run(ctypes.byref(run), ctypes.byref(report))
        if report.message:
            raise errors.SimulationError(self._describe(entry, report))
        return Counters(report.gdram_read, report.gdram_written, report.vector_elements, report.multiply_adds)

    def _arrays(self, space: _Space) -> list[_Region]:
        arrays = self._program.variables(f"bangsim_{space.name.lower()}")
        for array in arrays:
            if ctypes.string_at(array.address, array.size) != bytes(array.size):
                raise errors.SimulationError(f"{array.name}: initialised on-chip arrays are not simulated")
        return [_region(array, f"the array {array.name}", space) for array in arrays]

    def _constants(self) -> list[_Region]:
        section = self._program.sections.get(".rodata")
        return [_region(section, "a constant", _Space.CONSTANT)] if section else []

    def _describe(self, entry: str, report: _Report) -> str:
        kernel = report.kernel.decode(errors="replace")
        place = [f"kernel {kernel}" if kernel else f"launcher {entry}"]
        line = report.line or self._program.line_at(report.address)
        lines = self.source.split("\n")
        quoted = ""
        if line and line <= len(lines):
            place.append(f"line {line}")
            quoted = f"\n    {lines[line - 1].strip()}"
        if report.task >= 0:
            place.append(f"task {report.task}")
        return f"{', '.join(place)}: {report.message.decode(errors='replace')}{quoted}"


def _region(span: Span, name: str, space: _Space) -> _Region:
    return _Region(span.address, span.size, name.encode(), space, writable=space != _Space.CONSTANT)


def _gdram(position: int, array: NDArray[Any], scratch: bool) -> _Region:
    if not isinstance(array, np.ndarray) or array.dtype.hasobject:
        raise errors.InvalidType(f"buffer {position} is not a NumPy array of numbers")
    if not array.flags.c_contiguous:
        raise errors.InvalidValue(f"buffer {position} is not contiguous")
    return _Region(
        array.ctypes.data,
        array.nbytes,
        f"buffer {position}".encode(),
        _Space.GDRAM,
        array.itemsize,
        writable=array.flags.writeable,
        scratch=scratch,
        floating=array.dtype.name in ("float32", "float16", "bfloat16"),
    )
