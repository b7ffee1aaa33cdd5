"""How the tasks of a kernel share a scatter's elements, where two of those may be written to one place.

An *element* here is all that the scatter writes with one set of subscripts from data: a scalar, or a whole row. The
elements are numbered in order along one axis. `scatter_ways.py` chooses among these, and `scatter_tiles.py` tiles them.
"""

from dataclasses import dataclass

from texpr.codegen.buffers import Buffer
from texpr.ir.index import Index, Var


@dataclass(frozen=True)
class Owners:
    """Each task owns some of the target's rows, and applies the elements that fall in them, in order."""

    element: Var
    rows: tuple[Var, ...]
    table: Buffer  # the owner of each element
    count: Index
    width: Index  # tasks also divide the first of `rows`, into slices of this length


@dataclass(frozen=True)
class PrivateCopies:
    """Each task combines a part of the elements into a local copy of a window of the target, and then stores that."""

    element: Var
    rows: tuple[Var, ...]
    copies: Buffer  # a copy of the whole target for each part
    part: Index  # the elements in a part
    window: Index
    is_atomic: bool  # whether the task's threads combine their elements at the same time


@dataclass(frozen=True)
class AnyOrder:
    """Tasks divide the elements as they would a map's. Those that combine do so with atomic operations."""


Sharing = Owners | PrivateCopies | AnyOrder
