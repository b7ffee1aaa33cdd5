"""Gives back to the system what only compiling needed. That is more than a small model takes to run."""

import contextlib
import ctypes
import gc
import mmap
from pathlib import Path

_LIBRARY = "libllvmlite"


def _unwritten_ranges() -> list[tuple[int, int]]:
    """The parts of LLVM's library that are still as they are in its file."""
    ranges, current = [], None
    for line in Path("/proc/self/smaps").read_text(errors="replace").splitlines():
        first, second, *_ = [*line.split(maxsplit=2), ""]
        if not first.endswith(":"):
            current = first if _LIBRARY in line and "w" not in second else None
        elif first == "Anonymous:" and current and second == "0":
            start, _, end = current.partition("-")
            ranges.append((int(start, 16), int(end, 16) - int(start, 16)))
    return ranges


def tidy() -> None:
    """Frees the heap's unused pages, and unmaps LLVM's, which the next compile would map again."""
    gc.collect()
    with contextlib.suppress(AttributeError, OSError):  # only Linux with glibc has all this
        libc = ctypes.CDLL(None)
        for start, size in _unwritten_ranges():
            libc.madvise(ctypes.c_void_p(start), ctypes.c_size_t(size), mmap.MADV_DONTNEED)
        libc.malloc_trim(0)
