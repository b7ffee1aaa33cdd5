"""All that the scheduler knows about a chip."""

from collections.abc import Callable
from dataclasses import dataclass

from texpr.codegen.tile import WORKERS, Block
from texpr.ir import index as ix
from texpr.ir.dtypes import DType
from texpr.ir.index import Index

CACHE_LINE = 64  # bytes


@dataclass(frozen=True)
class MatrixUnit:
    """How contractions run as a register block, on operands that lie in panels."""

    dtypes: tuple[DType, ...]
    rows: int  # rows of the result that are computed at once
    row_bytes: int  # and the width of those rows
    prepacks: bool  # whether it reads constant weights in place, once they are laid out in panels
    most_rows: int  # limits of a tile
    most_columns: int
    most_depth: int

    def columns(self, dtype: DType) -> int:
        return self.row_bytes // dtype.size


NO_MATRIX_UNIT = MatrixUnit((), 1, 8, False, 1, 1, 1)


@dataclass(frozen=True)
class Engine:
    """How contractions run where a tile of sums stays in place, and slabs of the operands stream past it."""

    operands: DType
    unit: Block  # every block is a multiple of this one
    blocks: tuple[Block, ...]  # from the most efficient down to the one that makes the most tasks
    online_blocks: tuple[Block, ...]  # the same, for rows that are rescaled as they stream
    work_bytes: Callable[[Block], int]  # the local memory that the slabs take
    in_registers: bool = False  # whether the sums take no local memory
    rowwise_unit: Block | None = None  # the smallest block whose rows can be rescaled online without leaving registers
    fewest_rows: int = 1  # with fewer, dot products are faster


@dataclass(frozen=True)
class Machine:
    name: str
    vector_bytes: int
    local_bytes: int  # the most memory that a task may hold
    cache_bytes: int  # how much a task can read again and again at no cost; 0 where local memory is a scratchpad
    grain: int  # elements of work that are worth a task
    matrix: MatrixUnit = NO_MATRIX_UNIT
    engines: tuple[Engine, ...] = ()
    unsupported: tuple[DType, ...] = ()
    # Whether arithmetic reaches local memory only, one operation for each tile. Operands are then
    # copied in, and the values inside a formula take up local buffers.
    staged: bool = False
    # Whether arithmetic runs in registers, but on local memory only, and on vectors only where they are aligned.
    # The target then streams global operands through the local memory that a task does not hold.
    streams: bool = False
    cores: int | None = None  # how many tasks a usual card runs at once; None if only the run knows
    threads: int = 1  # how many share each operation of a task
    least_grain: int | None = None  # how far the grain may shrink to give every core a task
    splits: tuple[int, int] | None = None  # terms in a part of a long reduction: along memory, and across it

    @property
    def workers(self) -> Index:
        return ix.index(self.cores or WORKERS)

    def engine(self, operands: DType | None) -> Engine | None:
        return next((engine for engine in self.engines if engine.operands is operands), None)

    def contracts(self, dtype: DType) -> bool:
        return dtype in self.matrix.dtypes or self.engine(dtype) is not None
