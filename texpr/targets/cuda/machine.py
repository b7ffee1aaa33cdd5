"""The GPU architectures."""

import itertools
from dataclasses import dataclass, replace

from texpr.codegen.boxes import CopyEngine
from texpr.codegen.buffers import Space
from texpr.codegen.layouts import WARP
from texpr.codegen.tile import Block
from texpr.ir.dtypes import BF16, F16, F32, F64, I8, I32, TF32, U32, DType
from texpr.schedule.machine import Dispatch, Machine, MatrixUnit, Memory
from texpr.schedule.strategies.simt.strategy import Simt
from texpr.targets.cuda.costs import HOPPER_INSTRUCTIONS, INSTRUCTIONS
from texpr.targets.cuda.rates import RATES

THREADS, MOST_THREADS = 256, 1024  # of a block: unless its tiler says otherwise, and at most
VECTOR_BYTES = 16
_DEPTH_BYTES = 128  # of each row of an operand's tile: one access to every bank
_FOR_REDUCTIONS = 3 << 10  # static shared memory that partial results pass through


# The rows, the columns and the bytes of terms of the larger blocks for tensor cores. Where shared memory is short they
# take fewer terms, and so have more stages.
_TENSOR_BLOCKS = {
    75: ((128, 128, 64), (64, 64, 128)),
    80: ((128, 256, 64), (128, 128, 64), (128, 64, 64), (64, 64, 128)),
    90: ((128, 256, 128), (128, 192, 128), (128, 128, 128), (128, 64, 128), (64, 64, 128)),
}
_F32_BLOCKS = {75: ((128, 64),), 80: ((128, 128),), 90: ((128, 256), (128, 64))}


@dataclass(frozen=True)
class Gpu:
    machine: Machine
    arch: int
    launches_early: bool = False  # whether a kernel may start before the one before it has ended


def architecture_flag(arch: int) -> str:
    """For nvcc. Only code for exactly sm_90 may use `wgmma`."""
    return "-gencode=arch=compute_90a,code=sm_90a" if arch == 90 else f"-arch=sm_{arch}"


def _blocks(dtype: DType, *sides: tuple[int, int]) -> tuple[Block, ...]:
    return tuple(Block(*side, _DEPTH_BYTES // dtype.size) for side in sides)


def _larger_blocks(arch: int, dtype: DType) -> tuple[Block, ...]:
    return tuple(Block(rows, columns, size // dtype.size) for rows, columns, size in _TENSOR_BLOCKS[arch])


def _multiply_adds(dtype: DType, stages: int, *larger: tuple[int, int]) -> MatrixUnit:
    blocks = _blocks(dtype, *larger, (64, 64), (32, 32))
    online, rowwise = _blocks(dtype, (64, 64), (32, 64)), blocks[-1] if dtype is F32 else None
    return MatrixUnit("fma", dtype, blocks[-1], blocks, online, Space.REGISTERS, rowwise, stages=stages)


def _tensor_cores(dtype: DType, stages: int, larger: tuple[Block, ...]) -> MatrixUnit:
    blocks, online = (*larger, Block(32, 32, 128)), _blocks(dtype, (128, 128), (64, 64))
    return MatrixUnit("mma", dtype, Block(32, 32, 32), blocks, online, Space.REGISTERS, online[-1], WARP, stages)


def _tf32_tensor_cores(stages: int, larger: tuple[Block, ...]) -> MatrixUnit:
    blocks = (*larger, Block(32, 32, 64))
    return MatrixUnit("mma", TF32, Block(32, 32, 16), blocks, (), Space.REGISTERS, threads=WARP, stages=stages)


def _integer_tensor_cores(stages: int, larger: tuple[Block, ...]) -> MatrixUnit:
    """Each warp takes a multiple of 16 columns, which is the least that a transposing load of bytes gives."""
    blocks, online = (*larger, Block(32, 64, 128)), _blocks(I8, (64, 64), (32, 64))
    return MatrixUnit("mma", I8, Block(32, 64, 64), blocks, online, Space.REGISTERS, threads=WARP, stages=stages)


def _warp_groups(dtype: DType) -> MatrixUnit:
    blocks = _larger_blocks(90, dtype)
    return MatrixUnit("wgmma", dtype, blocks[-1], blocks, sums_space=Space.REGISTERS, threads=4 * WARP, stages=6)


def _gpu(arch: int, multiprocessors: int, shared_kib: int, l2_mib: int, *narrow: DType) -> Gpu:
    shared = (shared_kib << 10) - _FOR_REDUCTIONS
    plain_stages, tensor_stages = (3, 6) if arch >= 80 else (2, 2)  # before sm_80 no copy is asynchronous
    units = [
        _multiply_adds(F32, plain_stages, *_F32_BLOCKS[arch]),
        *(_multiply_adds(dtype, plain_stages) for dtype in (F64, I32)),
        *(_tensor_cores(dtype, tensor_stages, _larger_blocks(arch, dtype)) for dtype in narrow),
        _integer_tensor_cores(tensor_stages, _larger_blocks(arch, I8)),
        *([_tf32_tensor_cores(tensor_stages, _larger_blocks(arch, TF32))] if arch >= 80 else []),
        *(_warp_groups(dtype) for dtype in (*narrow, I8, TF32) if arch == 90),
    ]
    machine = Machine(
        f"cuda:sm_{arch}",
        Simt(grain=4096, least_grain=4 * THREADS, splits=(8192, 256)),
        Dispatch.GRID,
        memories=(
            Memory("shared memory", Space.LOCAL, shared, alignment=128),
            Memory("L2", None, l2_mib << 20, per_core=False),
            Memory("device memory", Space.GLOBAL, per_core=False),
        ),
        vector_bytes=VECTOR_BYTES,
        cores=multiprocessors,
        threads=THREADS,
        matrix_units=tuple(units),
        atomics=(*itertools.product(("sum", "max", "min"), (I32, U32)), ("sum", F32), ("sum", F64)),
        rates=RATES[arch],
        instructions=HOPPER_INSTRUCTIONS if arch == 90 else INSTRUCTIONS,
    )
    return Gpu(machine, arch)


# The newest comes last. sm_80 keeps to the shared memory that every later chip has.
GPUS = {
    "sm_75": _gpu(75, 40, 64, 4, F16),
    "sm_80": _gpu(80, 108, 99, 40, F16, BF16),
    "sm_90": _gpu(90, 132, 227, 50, F16, BF16),
}
COPY_ENGINE = CopyEngine(VECTOR_BYTES, 5, 256, 128, ("wgmma",), group=4 * WARP, registers=64 << 10, cluster=2)
GPUS["sm_90a"] = Gpu(
    replace(GPUS["sm_90"].machine, name="cuda:sm_90a", copy_engine=COPY_ENGINE), 90, launches_early=True
)
