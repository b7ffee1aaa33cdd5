"""A program's kernels and weights on one GPU."""

import functools
import itertools
import tempfile
from pathlib import Path
from typing import Any

from texpr.errors import OutOfMemory
from texpr.ir.dtypes import Array
from texpr.targets.cuda import arrays, driver, nvrtc

ALIGNMENT = 256
_NO_MEMORY = 2  # cudaErrorMemoryAllocation


def offsets(sizes: list[int]) -> list[int]:
    """Where blocks of these sizes start if laid in a row, and then where the row ends."""
    return [0, *itertools.accumulate(-(-size // ALIGNMENT) * ALIGNMENT for size in sizes)]


@functools.cache  # CuPy never unloads a file, so each text is loaded once
def kernels(cupy: Any, device: int, source: str) -> dict[str, Any]:
    """The RawKernels by name, each allowed all the shared memory there is. `device` must be current."""
    arch, shared_bytes = driver.limits(cupy, device)
    found = {}
    with tempfile.TemporaryDirectory() as folder:
        for number, (image, names) in enumerate(nvrtc.images(source, arch)):
            path = Path(folder, f"{number}.bin")
            path.write_bytes(image)
            module = cupy.RawModule(path=str(path))
            for name in names:
                kernel = found[name] = module.get_function(name)
                kernel.max_dynamic_shared_size_bytes = shared_bytes - kernel.shared_size_bytes
    return found


class Weights:
    """They are not from a pool, since every stream reads them: freeing them waits for the GPU."""

    def __init__(self, cupy: Any, weights: list[Array]) -> None:
        *starts, size = offsets([weight.nbytes for weight in weights])
        try:
            self._memory = cupy.cuda.Memory(size)
        except RuntimeError as error:
            if getattr(error, "status", None) != _NO_MEMORY:
                raise
            raise OutOfMemory(f"cannot allocate {size:,} bytes on the GPU for the weights") from None
        self.pointers = [self._memory.ptr + start for start in starts]
        if weights:
            stream = cupy.cuda.Stream(non_blocking=True)  # the caller's may be capturing
            for pointer, weight in zip(self.pointers, weights):
                arrays.copy_in(cupy, pointer, weight, stream)
            stream.synchronize()
