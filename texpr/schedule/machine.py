"""All that the scheduler knows about a chip."""

from dataclasses import dataclass

from texpr.ir.dtypes import DType

CACHE_LINE = 64  # bytes


@dataclass(frozen=True)
class MatrixUnit:
    """How contractions run: as a register block, or on a matrix engine."""

    dtypes: tuple[DType, ...]
    rows: int  # rows of the result that are computed at once
    row_bytes: int  # and the width of those rows
    prepacks: bool  # whether it reads constant weights in place, once they are laid out in panels
    most_rows: int  # limits of a tile
    most_columns: int
    most_depth: int
    depth_multiple: int = 1  # operands are padded with zeros to this many terms

    def columns(self, dtype: DType) -> int:
        return self.row_bytes // dtype.size


@dataclass(frozen=True)
class Machine:
    name: str
    vector_bytes: int
    local_bytes: int  # the most memory that a task may hold
    cache_bytes: int  # how much a task can read again and again at no cost
    grain: int  # elements of work that are worth a task
    matrix: MatrixUnit
    unsupported: tuple[DType, ...] = ()
    # Whether arithmetic reaches local memory only, one operation for each tile. Operands are then
    # copied in, and the values inside a formula take up local buffers.
    staged: bool = False
