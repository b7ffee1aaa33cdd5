"""NVIDIA's CUDA toolkit."""

import ctypes
from collections.abc import Mapping
from pathlib import Path

from texpr.targets.cuda.machine import architecture_flag
from texpr.targets.cuda.simulator import Simulator
from texpr.targets.platform import Build, Collectives, Group, Part, Platform, Runtime, ask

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

_NCCL = Collectives(
    Group(
        header="nccl.h",
        communicator="ncclComm_t",
        id="ncclUniqueId",
        count_devices="cudaGetDeviceCount(count)",
        use_device="cudaSetDevice(device)",
        new_id="ncclGetUniqueId(id)",
        join="ncclCommInitRank(communicator, ranks, *id, rank)",
        leave="ncclCommDestroy(communicator)",
        rank="ncclCommUserRank(communicator, rank)",
        ranks="ncclCommCount(communicator, ranks)",
    ),
    parts=(Part("NCCL_HOME", "the NCCL library", "include/nccl.h", ("$CUDA_HOME", "/usr/local/cuda", "/usr")),),
    includes='-I"$(NCCL_HOME)/include"',
    libraries='-L"$(NCCL_HOME)/lib" -Xlinker -rpath="$(NCCL_HOME)/lib" -l:libnccl.so.2',  # pip's has no other name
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
        collectives=_NCCL,
        missing_card=_missing_card,
        standalone=lambda: Simulator.standalone(arch),
    )
