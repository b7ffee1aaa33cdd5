"""NVIDIA's CUDA toolkit."""

import ctypes
from collections.abc import Mapping
from pathlib import Path

from texpr.targets.cuda.machine import architecture_flag
from texpr.targets.cuda.simulator import Simulator
from texpr.targets.platform import Build, Part, Platform, Runtime, ask

_CARD = "an NVIDIA GPU"
_NVCC = '"$(CUDA_HOME)/bin/nvcc"'

_RUNTIME = Runtime(
    header="cuda_runtime.h",
    queue="cudaStream_t",
    status="cudaError_t",
    create_queue="cudaStreamCreate(queue)",
    destroy_queue="cudaStreamDestroy(queue)",
    wait="cudaStreamSynchronize(queue)",
    allocate="cudaMalloc(pointer, bytes)",
    release="cudaFree(pointer)",
    # From pageable memory, cudaMemcpy may return before the data has arrived.
    upload="cudaMemcpy(to, from, bytes, cudaMemcpyHostToDevice) ? cudaGetLastError() : cudaStreamSynchronize(0)",
    download="cudaMemcpy(to, from, bytes, cudaMemcpyDeviceToHost)",
    clear="cudaMemsetAsync(to, 0, bytes, queue)",
)


def _missing_card(folders: Mapping[str, Path]) -> str | None:
    driver = ctypes.CDLL("libcuda.so.1")
    return None if not driver.cuInit(0) and ask(driver.cuDeviceGetCount) else f"{_CARD} (the driver finds none)"


def platform(arch: int) -> Platform:
    return Platform(
        card=_CARD,
        suffix=".cu",
        largest_buffer=(1 << 40) - 1,
        alignment=16,
        runtime=_RUNTIME,
        parts=(Part("CUDA_HOME", "the nvcc compiler", "bin/nvcc", ("/usr/local/cuda",), on_path=True),),
        build=Build(
            kernels=f"{_NVCC} {architecture_flag(arch)} -O3 -std=c++17 --fmad=false -Xcompiler -fPIC -c $< -o $@",
            host=f"{_NVCC} -arch=sm_{arch} -O2 -std=c++17 -Xcompiler -fPIC -c $< -o $@",
            link=f"{_NVCC} -arch=sm_{arch}",
            libraries='-L"$(CUDA_HOME)/lib"',  # where pip's nvcc keeps the runtime
        ),
        missing_card=_missing_card,
        standalone=lambda: Simulator.standalone(arch),
    )
