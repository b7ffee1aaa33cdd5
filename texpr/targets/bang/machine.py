"""The MLU chips."""

from dataclasses import dataclass

from texpr.ir.dtypes import F32, F64
from texpr.schedule.machine import Machine, MatrixUnit


@dataclass(frozen=True)
class Chip:
    machine: Machine
    arch: int  # the value of __BANG_ARCH__


# __bang_matmul takes columns in multiples of 64, and float terms in multiples of 16.
_MATRIX = MatrixUnit(
    dtypes=(F32,),
    rows=16,
    row_bytes=256,
    prepacks=False,
    most_rows=128,
    most_columns=128,
    most_depth=128,
    depth_multiple=16,
)


def _chip(name: str, arch: int, nram_kib: int) -> Chip:
    usable = (nram_kib - 129) << 10  # 128 KiB is left to the compiler, as in the vendor's kernels; 1 to helpers
    machine = Machine(f"bang:{name}", 128, usable, 0, grain=16384, matrix=_MATRIX, unsupported=(F64,), staged=True)
    return Chip(machine, arch)


CHIPS = {"mlu370": _chip("mlu370", 372, 768), "mlu590": _chip("mlu590", 592, 512)}
