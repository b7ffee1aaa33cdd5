"""The tile IR: loops around operations on whole tiles.

An operation's axes range over the valid part of a tile, whose extent may be known only at run time, while its
buffers have room for a full tile. A buffer whose uses all lie in one loop carries nothing from one iteration to the
next, unless its machine has room to spare. `tile_text.py` prints this IR.
"""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import astuple, dataclass, field
from typing import Any, TypeAlias, TypeVar

from texpr.codegen.buffers import Buffer, Ring, TensorMap, buffer_of, shifted
from texpr.codegen.channels import Acquire, LoadBox, Signal
from texpr.codegen.spread import Spread
from texpr.ir import expr as ex
from texpr.ir import index as ix
from texpr.ir.dtypes import DType
from texpr.ir.expr import Check, Expr, Load
from texpr.ir.index import Facts, Index, Var

WORKERS = Var("workers")  # how many cores run the tasks of a kernel
WORKER = Var("worker")  # the number of this core, where cores stride over the tasks
NEIGHBOURS = 8  # places of a sliding window that a processor computes together


@dataclass(frozen=True)
class Block:
    """The capacity of a contraction's tiles: the size of its sums, and the terms that are taken at a time."""

    rows: int
    columns: int
    depth: int

    def rounded_to(self, unit: "Block") -> "Block":
        return Block(*(-(-size // step) * step for size, step in zip(astuple(self), astuple(unit))))


# Control flow.


@dataclass(frozen=True)
class Let:
    var: Var
    value: Index


@dataclass(frozen=True)
class For:
    """Runs `body` for `var` from `start`, which is less than `step`, up to the variable's extent.

    With several `stages` it asks for a software pipeline. The pipelining pass turns that into `rings`.
    """

    var: Var
    body: Sequence["Statement"]
    stages: int = 1
    start: Index = ix.ZERO
    step: Index = ix.ONE
    rings: tuple[Ring, ...] = ()  # those that move on by one slot with each iteration
    continues: bool = False  # whether its pipeline runs on from one iteration of the loop around it into the next
    lag: int = 0  # for how many later iterations the products of one may still be reading its slots
    likely: int | None = None  # how many iterations an estimate should count, where data decides and its bound is far
    by_thread: bool = False  # whether each thread takes one iteration, and runs all of its body alone


@dataclass(frozen=True)
class If:
    condition: Expr
    body: Sequence["Statement"]


@dataclass(frozen=True)
class Role:
    """The part of a task that its producer runs, or its consumers. The two run side by side: see `roles.py`."""

    is_producer: bool
    body: Sequence["Statement"]


@dataclass(frozen=True)
class Barrier:
    """Waits for every core of the cluster. Each then sees what the others have written to the cluster's memory.

    In a kernel that has one, the cores of a cluster take consecutive tasks.
    """


@dataclass(frozen=True)
class Comment:
    text: str


# Operations. Each has the loops that it binds, the accesses that it writes, and the formulas that it evaluates.


@dataclass(frozen=True)
class Map:
    """`out = value` at each point of `axes`, in any order. The value may hold reductions."""

    axes: tuple[Var, ...]
    out: Load
    value: Expr
    remark: str = field(default="", kw_only=True)  # why it is slow, if a user should know

    @property
    def loops(self) -> tuple[Var, ...]:
        return self.axes

    @property
    def targets(self) -> tuple[Load, ...]:
        return (self.out,)

    @property
    def operands(self) -> tuple[Expr, ...]:
        return (self.value,)


@dataclass(frozen=True)
class JoinTeam(Map):
    """Combines a scalar that each of a few neighbouring threads has in a register. Each then holds the total."""

    combine: str
    threads: int


@dataclass(frozen=True)
class Copy(Map):
    """A map that moves a tile. Where the value is more than a read, that is a prologue evaluated on the way."""

    padded: tuple[Index, ...] = ()  # for each axis, the extent up to which the tile is filled out with zeros
    guards: tuple[Expr, ...] = ()  # it moves only the elements for which all of these hold

    @property
    def operands(self) -> tuple[Expr, ...]:
        return (self.value, *self.guards, *map(ex.value_of, self.padded))


@dataclass(frozen=True)
class Sweep:
    """A map that also loops over `ordered`, in order. With `combine`, it stores the running result.

    With nothing `ordered`, `combine` is an atomic operation on `out`. A value that is `branch(condition, new, out)`
    touches `out` only where the condition holds.
    """

    axes: tuple[Var, ...]
    ordered: tuple[Var, ...]
    out: Load
    value: Expr
    combine: str | None

    @property
    def loops(self) -> tuple[Var, ...]:
        return (*self.axes, *self.ordered)

    @property
    def targets(self) -> tuple[Load, ...]:
        return (self.out,)

    @property
    def operands(self) -> tuple[Expr, ...]:
        return (self.value,)


@dataclass(frozen=True)
class Update:
    """At each point, evaluates all the values and then stores them. An axis that a result lacks runs in order."""

    loops: tuple[Var, ...]
    targets: tuple[Load, ...]
    operands: tuple[Expr, ...]
    name: str  # of the stage that it is a part of


@dataclass(frozen=True)
class Contract:
    """`sums[i, j] += a[i, k] * b[k, j]` on a matrix unit. All three are tiles of this task."""

    loops: tuple[Var, Var, Var]  # i, j and k
    sums: Load
    a: Load
    b: Load
    unit: str
    first: Expr = ex.FALSE  # where this holds, the sums start from 0 whatever they held
    is_ragged: bool = False  # whether the rows often fall far short of the tile, so that it pays to skip the rest
    in_flight: bool = False  # whether it is only started, and an `AwaitProducts` follows

    @property
    def targets(self) -> tuple[Load, ...]:
        return (self.sums,)

    @property
    def operands(self) -> tuple[Expr, ...]:
        return (self.sums, self.a, self.b, self.first)


@dataclass(frozen=True)
class AwaitProducts:
    """Waits until only the latest `pending` contractions are in flight. The others' `registers` are then free."""

    pending: int
    registers: tuple[Load, ...]  # the first element of each tile
    after: tuple[Load, ...] = ()  # other tiles, whose arithmetic should run beside the products and so before the wait

    @property
    def loops(self) -> tuple[Var, ...]:
        return ()

    @property
    def targets(self) -> tuple[Load, ...]:
        return ()

    @property
    def operands(self) -> tuple[Expr, ...]:
        return (*self.registers, *self.after)


@dataclass(frozen=True)
class Matrix:
    """Rows that are `stride` elements apart, from `start`."""

    start: Load
    stride: Index


@dataclass(frozen=True)
class Scales:
    """The factors of a second operand's terms. They lie in panels as it does, a row for each `run` terms."""

    values: Matrix
    run: int
    first: Index  # the number of the first term that is taken


@dataclass(frozen=True)
class PanelContract:
    """`c += a @ b` in blocks of vector registers, where `c` is `m` by `n` and there are `k` terms.

    The operands may be read in place. `b` is in panels of `block[1]` columns, which are `b.stride` apart and padded
    with zeros, and it may be of a narrower type than `c`. The `first` terms overwrite `c`. After the `last`, the
    `epilogue` runs on each block while that is still in the nearest cache, and reads the sum as `result`.
    With no epilogue, the sums stay in `c`.
    """

    m: Index
    n: Index
    k: Index
    a: Matrix
    b: Matrix
    c: Matrix
    block: tuple[int, int]  # rows and columns that are computed at once
    first: Expr
    dot: str | None  # the instruction that takes several narrow terms at once; then `k` counts those groups
    last: Expr = ex.FALSE
    epilogue: Map | None = None
    upcoming: Load | None = None  # the part of a global `b` that is likely to be needed next
    scales: Scales | None = None
    # What to prefetch of the next tile of `a`: a variable for its rows, and each row's first and last element.
    soon: tuple[Var, Load, Load] | None = None

    @property
    def result(self) -> Load:
        i, j = self.loops
        return shifted(self.c.start, i * self.c.stride + j)

    @property
    def loops(self) -> tuple[Var, ...]:
        return self.epilogue.axes if self.epilogue else ()

    @property
    def targets(self) -> tuple[Load, ...]:
        return (self.c.start, *(self.epilogue.targets if self.epilogue else ()))

    @property
    def operands(self) -> tuple[Expr, ...]:
        own = (self.a.start, self.b.start, self.first, self.last, *map(ex.value_of, (self.m, self.n, self.k)))
        return (*(self.epilogue.operands if self.epilogue else ()), *own)


@dataclass(frozen=True)
class Pointer:
    """Where an intrinsic's operand starts, and the type that the intrinsic takes it for."""

    at: Load
    dtype: DType


Argument: TypeAlias = Pointer | Expr | Index | str


@dataclass(frozen=True)
class Intrinsic:
    """One instruction of the target on whole tiles, which instruction selection has chosen."""

    name: str
    args: tuple[Argument, ...]
    out: Load  # it writes from here onwards
    sources: tuple[Expr, ...]  # where the tiles that it reads start, and the scalars that it reads
    in_place: tuple[Load, ...] = ()  # the sources that `out` may coincide with
    note: str = ""  # the formula that it is a part of
    scratch: tuple[Load, ...] = ()  # what it overwrites on the way

    @property
    def loops(self) -> tuple[Var, ...]:
        return ()

    @property
    def targets(self) -> tuple[Load, ...]:
        return (self.out, *self.scratch)

    @property
    def operands(self) -> tuple[Expr, ...]:
        return (*self.sources, *(ex.value_of(x) for x in self.args if isinstance(x, Index) and x.const is None))


# What the pipelining pass adds.


@dataclass(frozen=True)
class Slot:
    """For the rest of its block, `tile` is one slot of a ring."""

    tile: Buffer
    ring: Ring
    number: Index
    lead: int | None  # how many iterations ahead of this one that slot is; None outside the loop


@dataclass(frozen=True)
class Start:
    """Starts the copies in `body` as one group, and does not wait for them."""

    body: Sequence["Statement"]
    ahead_of: Var | None = None  # the loop for whose later iteration it loads


@dataclass(frozen=True)
class Wait:
    """Waits until `tiles` have arrived. The latest `pending` groups of copies may still be on their way.

    With no tiles, it waits for every copy just here, and not merely before one is needed.
    """

    tiles: tuple[Buffer, ...]
    pending: int


Operation: TypeAlias = (
    Map | Sweep | Spread | Update | Contract | AwaitProducts | PanelContract | Intrinsic | Signal | LoadBox
)
Compound: TypeAlias = For | If | Start | Role
Statement: TypeAlias = Let | Barrier | Comment | Slot | Wait | Compound | Operation


@dataclass(frozen=True)
class Region:
    """The bytes of local memory that are set aside for a buffer, which starts at `offset`."""

    start: Index
    end: Index
    offset: Index  # `start`, rounded down to the memory's alignment


@dataclass(eq=False)
class Kernel:
    """`body` has one loop over `task`, whose iterations may run on any core and in any order."""

    name: str
    parameters: tuple[Buffer, ...]
    sizes: tuple[Let, ...]  # tile sizes and counts, from the dims
    task: Var
    locals: tuple[Buffer, ...]  # in every space but the global one
    body: Sequence[Statement]
    dims: tuple[Var, ...] = ()
    notes: tuple[str, ...] = ()  # the formulas and the plan, for whoever reads the generated code
    facts: Facts = ()  # what holds wherever its variables have values
    threads: int = 1  # how many share each operation of a task
    producers: int = 0  # further threads, of which one starts the bulk copies
    is_persistent: bool = False  # whether each task is a block that stays on its core, and takes many tiles in turn
    cluster: int = 1  # how many neighbouring tasks share boxes
    sharers: int = 1  # how many tasks of a wave read each part of a tensor, at least, where many tasks read it
    resident: int = 1  # how many tasks a core's registers must have room for
    maps: tuple[TensorMap, ...] = ()  # those of its bulk copies
    exact: bool = False  # whether its divisions must be correctly rounded
    approximate: bool = False  # whether its math is rounded to 16 bits, so that a target may use short forms
    data_bound: Index | None = None  # what an estimate should take for an extent from data, if the tiler knows that
    regions: Mapping[Buffer, Region] = field(default_factory=dict)  # from the placement pass
    local_bytes: Index = ix.ZERO
    as_tiled: "Kernel | None" = None  # its form before legalizing, pipelining and placement

    def numbers(self) -> tuple[Var, ...]:
        """Returns the dims and sizes that its tasks use."""
        parts: list[Expr | Index] = [region.offset for region in self.regions.values()]
        for step in statements(self.body):
            parts += [] if isinstance(step, For) and step.var is self.task else formulas(step)
        used = {var for part in parts for var in part.free}
        return tuple(var for var in (*self.dims, *(let.var for let in self.sizes)) if var in used)

    def without_idle_sizes(self) -> "Kernel":
        extents = [self.task.size, self.local_bytes, *(x for own in self.locals for x in (*own.shape, *own.strides))]
        extents += [x for view in self.maps for x in view.numbers]
        wanted = {*self.numbers(), *(var for x in extents for var in x.free)}
        return dataclasses.replace(self, sizes=tuple(needed(self.sizes, wanted)))

    def checks(self) -> list[Check]:
        found = (node for step in statements(self.body) for e in formulas(step) for node in ex.walk(e))
        return [node for node in found if isinstance(node, Check)]


def statements(body: Sequence[Statement]) -> Iterator[Statement]:
    for statement in body:
        yield statement
        if isinstance(statement, Compound):
            yield from statements(statement.body)


def with_body(step: Statement, change: Callable[[Sequence[Statement]], Sequence[Statement]]) -> Statement:
    return dataclasses.replace(step, body=change(step.body)) if isinstance(step, Compound) else step


def _evaluated(step: Statement) -> list[Expr]:
    """Returns what a statement itself evaluates, apart from the addresses that it writes."""
    match step:
        case Let(_, value) | Slot(_, _, value, _):
            return [ex.value_of(value)]
        case For():
            return [ex.value_of(x) for x in (step.var.size, step.start, step.step)]
        case If():
            return [step.condition]
        case Barrier() | Comment() | Start() | Wait() | Role():
            return []
    return [*step.operands, *(ex.value_of(axis.size) for axis in step.loops if axis.size.const is None)]


def formulas(step: Statement) -> list[Expr]:
    return [*(step.targets if isinstance(step, Operation) else ()), *_evaluated(step)]


def variables(step: Statement) -> frozenset[Var]:
    """Returns the variables that a statement itself takes from the code around it."""
    used = frozenset[Var]().union(*(e.free for e in formulas(step)))
    return used.difference(step.loops) if isinstance(step, Operation) else used


def needed(lets: Sequence[Let], wanted: Iterable[Var]) -> list[Let]:
    """Returns the definitions that the wanted variables depend on."""
    waiting, kept = set(wanted), []
    for let in reversed(lets):
        if let.var in waiting:
            waiting |= let.value.free
            kept.append(let)
    return kept[::-1]


def reads(step: Statement) -> list[Buffer]:
    """Returns the buffers that a statement itself reads."""
    addresses = [e for out in step.targets for e in out.operands()] if isinstance(step, Operation) else []
    return [buffer_of(read) for e in (*_evaluated(step), *addresses) for read in ex.loads(e)]


def read(body: Sequence[Statement]) -> list[Buffer]:
    return [source for step in statements(body) for source in reads(step)]


def written(body: Sequence[Statement]) -> list[Buffer]:
    return [buffer_of(out) for step in statements(body) if isinstance(step, Operation) for out in step.targets]


def accessed(body: Sequence[Statement]) -> list[Buffer]:
    return [*read(body), *written(body)]


_Part = TypeVar("_Part")


class Renaming(ex.Rewriter):
    """Rebuilds statements with some variables given values, and some buffers replaced by others."""

    def __init__(self, buffers: Mapping[Buffer, Buffer], values: Mapping[Var, ix.IndexLike] | None = None) -> None:
        super().__init__(values)
        self.buffers = buffers

    def visit(self, node: Expr) -> Expr:
        result = super().visit(node)
        if isinstance(result, Load) and result.stage in self.buffers:
            return ex.load(self.buffers[buffer_of(result)], result.subscripts)
        return result

    def statement(self, step: Statement) -> Statement:
        if isinstance(step, Compound):
            step = dataclasses.replace(step, body=[self.statement(inner) for inner in step.body])
            return If(self.expr(step.condition), step.body) if isinstance(step, If) else step
        if self.buffers.keys().isdisjoint(accessed([step])) and variables(step).isdisjoint(self.values):
            return step
        for axis in step.loops if isinstance(step, Operation) else ():
            if axis not in self.values and (size := self.index(axis.size)) is not axis.size:
                self.values[axis] = Var(axis.name, size)
        return self._part(step)

    def _part(self, part: _Part) -> _Part:
        new: Any = part
        if isinstance(part, Expr | Index):
            new = self.expr(part) if isinstance(part, Expr) else self.index(part)
        elif isinstance(part, Var):
            new = self.values.get(part, part)
        elif isinstance(part, tuple):
            new = tuple(map(self._part, part))
        elif isinstance(part, Let | Pointer | Operation):
            new = dataclasses.replace(part, **{name: self._part(value) for name, value in vars(part).items()})
        result: _Part = new
        return result


def moved(body: Sequence[Statement], homes: Mapping[Buffer, Buffer]) -> list[Statement]:
    """Returns the statements with each buffer's contents kept in its home instead."""
    return list(map(Renaming(homes).statement, body)) if homes else list(body)


def verify(kernel: Kernel) -> None:
    """Asserts that each variable is bound before it is used, that each buffer is the kernel's, and that types agree."""

    def check(body: Sequence[Statement], bound: set[Var], buffers: set[Buffer]) -> set[Var]:
        for step in body:
            assert variables(step) <= bound, f"{kernel.name}: {set(variables(step) - bound)} is not bound"
            if isinstance(step, Compound):
                check(step.body, bound | {step.var} if isinstance(step, For) else bound, buffers)
            used = set(reads(step) if isinstance(step, Compound) else accessed([step]))
            assert used <= buffers, f"{kernel.name}: {used - buffers} are not among its buffers"
            if isinstance(step, Map | Sweep | Update):
                assert all(out.dtype is value.dtype for out, value in zip(step.targets, step.operands)), kernel.name
            elif isinstance(step, Contract):
                assert step.a.dtype is step.b.dtype and all(b.local for b in used), f"{kernel.name}: {step}"
            elif isinstance(step, Let):
                bound = bound | {step.var}
            elif isinstance(step, Acquire):
                bound = bound | {step.slot}
            elif isinstance(step, Slot):
                buffers = buffers | {step.tile}
        return bound

    given = {*kernel.parameters, *kernel.locals}
    check(kernel.body, check(kernel.sizes, {*kernel.dims, WORKER, WORKERS}, given), given)
