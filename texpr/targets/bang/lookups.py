"""Recognises the reads of a small table at places that data chooses, which one instruction does for a whole tile."""

from typing import NamedTuple

from texpr.codegen.buffers import buffer_of
from texpr.ir import expr as ex
from texpr.ir import index as ix
from texpr.ir.dtypes import I32
from texpr.ir.expr import Check, Expr, Load
from texpr.ir.index import Var
from texpr.ir.values import integer_range
from texpr.schedule.strategies.whole_tiles.frames import Frame

_MOST_ENTRIES = 1024
_ENTRY_MULTIPLE = 64  # of the length that the instruction takes


class Table(NamedTuple):
    frame: Frame  # its one axis counts the entries
    entry: Load
    number: Expr  # of the entry that each lane reads


def table_of(read: Load, frame: Frame) -> Table | None:
    """Returns the table of a read that varies only with an integer, all of whose possible values are in range."""
    source, (offset,) = buffer_of(read), read.subscripts
    atoms = [atom for atom in offset.data if not atom.free.isdisjoint(frame.axes[-1:])]
    if len(atoms) != 1 or read.dtype.size > 4:
        return None
    value, (step, start) = atoms[0].value, offset.split(atoms[0])
    number = value.value if isinstance(value, Check) else value
    low, high = integer_range(number)
    if low < 0 or high >= _MOST_ENTRIES or not (step.free | start.free).isdisjoint(frame.axes):
        return None
    if isinstance(value, Check):
        is_safe = ix.nonneg(value.extent - high - 1)
    else:
        is_safe = all(ix.in_range(start + step * end, source.size) for end in (0, high))
    entry = Var("entry", high + 1)
    own = Frame((entry,), ix.round_up(high + 1, _ENTRY_MULTIPLE))
    return Table(own, source.at(start + step * entry), ex.cast(number, I32)) if is_safe else None
