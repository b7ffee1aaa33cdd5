"""The processors that code can be made for, and which of them this host is."""

import functools
from dataclasses import dataclass

import llvmlite.binding as llvm

from texpr.ir.dtypes import F32, F64, I32
from texpr.schedule.machine import Machine, MatrixUnit


@dataclass(frozen=True)
class Processor:
    machine: Machine
    architecture: str
    model: str  # LLVM's name for the oldest processor of the kind
    needs: tuple[str, ...]
    fused_multiply_add: bool = True
    converts_half: bool = True


def _machine(name: str, vector_bytes: int, block_vectors: int, cache_bytes: int) -> Machine:
    # Six rows of accumulators, one row of the second operand and a broadcast fill the registers.
    unit = MatrixUnit(
        dtypes=(F32, F64, I32),
        rows=6,
        row_bytes=block_vectors * vector_bytes,
        prepacks=True,
        most_rows=72,
        most_columns=256,
        most_depth=1024,
    )
    return Machine(f"cpu:{name}", vector_bytes, local_bytes=32 << 20, cache_bytes=cache_bytes, grain=4096, matrix=unit)


_AVX2 = ("avx2", "fma", "f16c", "bmi", "bmi2", "lzcnt", "movbe")
_AVX512 = (*_AVX2, "avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl")

PROCESSORS = {
    "avx512": Processor(_machine("avx512", 64, 4, 1 << 20), "x86_64", "x86-64-v4", _AVX512),
    "avx2": Processor(_machine("avx2", 32, 2, 512 << 10), "x86_64", "x86-64-v3", _AVX2),
    "neon": Processor(_machine("neon", 16, 4, 512 << 10), "aarch64", "generic", ()),
    "baseline": Processor(_machine("baseline", 16, 2, 256 << 10), "", "", (), False, False),
}


@functools.cache
def host_architecture() -> str:
    name: str = llvm.get_process_triple().split("-")[0]
    return {"arm64": "aarch64"}.get(name, name)


@functools.cache
def _host_features() -> dict[str, bool]:
    try:
        return dict(llvm.get_host_cpu_features())
    except RuntimeError:  # LLVM cannot tell on some systems
        return {}


def missing(processor: Processor) -> str | None:
    """What this host lacks to run code for `processor`."""
    if processor.architecture not in ("", host_architecture()):
        return f"an {processor.architecture} processor"
    lacking = [feature for feature in processor.needs if not _host_features().get(feature)]
    return f"a processor with {', '.join(lacking)}" if lacking else None


def host_name() -> str:
    return next(name for name, processor in PROCESSORS.items() if missing(processor) is None)
