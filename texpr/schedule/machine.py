"""All that the scheduler knows about a chip."""

from collections.abc import Callable
from dataclasses import dataclass

from texpr.codegen.tile import WORKERS, Block
from texpr.ir import index as ix
from texpr.ir.dtypes import DType
from texpr.ir.expr import Expr, Op
from texpr.ir.index import Index

CACHE_LINE = 64  # bytes


def unwidened(e: Expr) -> Expr:
    """What `e` was before it was cast from a type of one or two bytes."""
    is_widened = isinstance(e, Op) and e.op == "cast" and e.args[0].dtype.size <= 2 < e.dtype.size
    return e.operands()[0] if is_widened else e


def _holds(dtype: DType, other: DType) -> bool:
    return dtype is other or (
        dtype.is_int and other.is_int and dtype.lowest <= other.lowest <= other.highest <= dtype.highest
    )


@dataclass(frozen=True)
class Dot:
    """An instruction that adds to each lane the products of all the narrow terms that fit in it."""

    name: str
    a: DType
    b: DType
    sums: DType

    @property
    def group(self) -> int:
        return self.sums.size // self.a.size


@dataclass(frozen=True)
class MatrixUnit:
    """How contractions run as a register block, on operands that lie in panels."""

    dtypes: tuple[DType, ...]
    vector_bytes: int
    rows: tuple[int, ...]  # of a block that is 1, 2, ... vectors wide
    prepacks: bool  # whether it reads constant weights in place, once they are laid out in panels
    most_rows: int  # limits of a tile
    most_columns: int
    most_depth: int
    dots: tuple[Dot, ...] = ()  # the fastest first

    def block(self, columns: Index, dtype: DType) -> tuple[int, int]:
        """The rows and columns that waste least of a result so wide. A narrower block loads more for its work."""
        lanes, widths = self.vector_bytes // dtype.size, range(len(self.rows), 0, -1)
        count = columns.const or lanes * widths[0]
        best = min(widths, key=lambda width: -(-count // (width * lanes)) * (width + 0.25))
        return self.rows[best - 1], best * lanes

    def dot(self, a: Expr, b: Expr) -> Dot | None:
        fits = (dot for dot in self.dots if _holds(dot.a, unwidened(a).dtype) and _holds(dot.b, unwidened(b).dtype))
        return next((dot for dot in fits if dot.sums is a.dtype), None)


NO_MATRIX_UNIT = MatrixUnit((), 8, (1,), False, 1, 1, 1)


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

    @property
    def operand_types(self) -> list[DType]:
        """Those that it has instructions to multiply."""
        return [*(engine.operands for engine in self.engines), *(dot.a for dot in self.matrix.dots)]

    def engine(self, operands: DType | None) -> Engine | None:
        return next((engine for engine in self.engines if engine.operands is operands), None)

    def contracts(self, dtype: DType) -> bool:
        return dtype in self.matrix.dtypes or self.engine(dtype) is not None
