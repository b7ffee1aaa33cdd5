"""Programs: a DAG of pure stages, with named inputs and outputs and guards on the dims."""

import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from texpr.errors import InvalidValue, TexprError
from texpr.ir import expr as ex
from texpr.ir import index as ix
from texpr.ir.collector import collecting_rarely
from texpr.ir.dtypes import BF16, F16, F32, Array, DType, dtype_of
from texpr.ir.expr import Expr, Load, Rewriter, Stage
from texpr.ir.index import Facts, Index, IndexLike, Var


@dataclass(frozen=True)
class TensorType:
    dtype: DType
    shape: tuple[Index, ...]
    inout: bool = False

    def substituted(self, dims: Mapping[Var, IndexLike]) -> "TensorType":
        return replace(self, shape=tuple(ix.substitute(size, dims) for size in self.shape))


@dataclass(eq=False, repr=False)
class Input(Stage):
    inout: bool = False


@dataclass(eq=False, repr=False)
class Constant(Stage):
    array: Array
    source: tuple[str, str] | None = None  # the safetensors file and key that it came from


@dataclass(eq=False, repr=False)
class Compute(Stage):
    axes: tuple[Var, ...]
    body: Expr
    narrow: DType | None = None  # the formula's own type for an f32 stage, to which it may be rounded if it is stored

    def at(self, subscripts: Sequence[IndexLike]) -> Expr:
        return ex.substitute(self.body, dict(zip(self.axes, subscripts)))


@dataclass(eq=False, repr=False)
class Scan(Stage):
    source: Stage
    axis: int
    combine: str


@dataclass(eq=False, repr=False)
class Scatter(Stage):
    """`target` with `value` written at `subscripts`, for each point of `axes` in order at which `where` holds.

    Its formulas are safe to evaluate at every point, so one that needs `where` to be safe is a branch on it. The
    subscripts are sure to be in range only where it holds.
    """

    target: Stage
    axes: tuple[Var, ...]
    subscripts: tuple[Index, ...]
    value: Expr
    combine: str | None
    where: Expr = ex.TRUE
    unordered: bool = False  # whether a float sum may take its terms in an order that differs from call to call


@dataclass(eq=False, repr=False)
class Collective(Stage):
    """An exchange between ranks. It follows `after`, since every rank must take them in one order."""

    kind: str  # one of `ranks.KINDS`
    source: Stage | None
    peer: int  # the root, or the other end
    after: "Collective | None"


@dataclass(eq=False, repr=False)
class Loop(Stage):
    """Runs `body` for each value of `step` below `extent`. It has no value of its own: `Outcome`s read its results.

    The body's inputs stand for `sources`. The first `states` of those are the initial state, and as many of the body's
    outputs are the next state. Its other outputs are kept for every step.

    A loop that `stops` runs while its first state, a bool, is true. Its extent is then a size from data.
    """

    step: Var  # a dim of the body
    extent: Index
    body: "Program"
    sources: tuple[Stage, ...]
    states: int
    stops: bool = False
    varying: tuple[Var, ...] = ()  # the body's dims for the sizes of the state that change, in a loop that stops


@dataclass(eq=False, repr=False)
class Outcome(Stage):
    """The last value of a loop's state, or all the values of an output that it keeps, along a new first axis."""

    loop: Loop
    number: int  # among the outputs of the body


@dataclass(frozen=True)
class DataSize:
    """A dim that only the run can know: the value of an i64, or the extent or a size of a loop that stops."""

    dim: Var
    source: Stage  # that integer, that loop, or the outcome that has the size
    most: Index | None = None  # its capacity. A value above this or below 0 is an error

    def checked(self, value: int, program: str, dims: Mapping[Var, int]) -> int:
        most = None if self.most is None else ix.evaluate(self.most, dims)
        if value < 0 or (most is not None and value > most):
            limits = "at least 0" if most is None else f"from 0 to {most}"
            raise InvalidValue(f"{program}: the data makes the size {self.dim} {value}, but it must be {limits}")
        return value


def constant(name: str, array: Array, source: tuple[str, str] | None = None) -> Constant:
    return Constant(name, dtype_of(array.dtype), tuple(map(ix.index, array.shape)), array, source)


def compute(name: str, axes: Sequence[Var], body: Expr, narrow: DType | None = None) -> Compute:
    """`narrow` is kept only if it is a 16-bit float and the body is an f32."""
    narrow = narrow if body.dtype is F32 and narrow in (F16, BF16) else None
    return Compute(name, body.dtype, tuple(axis.size for axis in axes), tuple(axes), body, narrow)


def rebound(name: str, axes: Sequence[Var], body: Expr, narrow: DType | None = None) -> Compute:
    """A stage with axes of its own, made from a part of another's formula."""
    fresh = Rewriter()
    return compute(name, fresh.bind(axes), fresh.expr(body), narrow)


def axes_for(shape: Sequence[Index]) -> tuple[Var, ...]:
    return tuple(Var(f"i{position}", extent) for position, extent in enumerate(shape))


def copy_of(stage: Stage, name: str) -> Compute:
    axes = axes_for(stage.shape)
    return compute(name, axes, ex.load(stage, axes))


def formulas(stage: Stage) -> list[Expr]:
    if isinstance(stage, Scatter):
        condition = [] if stage.where is ex.TRUE else [stage.where]
        return [*condition, *(atom.value for x in stage.subscripts for atom in x.data), stage.value]
    return [stage.body] if isinstance(stage, Compute) else []


def dims_used(stage: Stage) -> set[Var]:
    parts: list[Expr | Index] = [*stage.shape, *formulas(stage)]
    if isinstance(stage, Scatter):
        parts += [*stage.subscripts, *(axis.size for axis in stage.axes)]
    found = {var for part in parts for var in part.free if var.is_dim}
    return found | stage.extent.free | outer_dims(stage) if isinstance(stage, Loop) else found


def outer_dims(loop: Loop) -> set[Var]:
    """Returns the dims that a loop's body takes from the program around it."""
    return set(loop.body.dims) - {loop.step, *loop.varying}


def taken_whole(stage: Stage) -> list[Stage]:
    """What it reads other than through a formula. Those must be stored as they are."""
    if isinstance(stage, Loop | Outcome):
        return list(stage.sources) if isinstance(stage, Loop) else [stage.loop]
    source = (
        stage.source if isinstance(stage, Scan | Collective) else stage.target if isinstance(stage, Scatter) else None
    )
    return [source] if source else []


_READ: "weakref.WeakKeyDictionary[Expr, list[Stage]]" = weakref.WeakKeyDictionary()


def producers(stage: Stage) -> list[Stage]:
    whole = ([stage.after] if isinstance(stage, Collective) and stage.after else []) + taken_whole(stage)
    return list(dict.fromkeys(whole + [source for e in formulas(stage) for source in _stages_read(e)]))


def _stages_read(formula: Expr) -> list[Stage]:
    """Every pass asks this of every stage, most of them several times."""
    if (found := _READ.get(formula)) is None:
        found = _READ[formula] = [read.stage for read in ex.loads(formula)]
    return found


def toposort(roots: Iterable[Stage], within: Callable[[Stage], bool] | None = None) -> list[Stage]:
    """Returns all that some stages need, producers first. The search ends at a stage that is not `within`."""
    order: list[Stage] = []
    seen: set[Stage] = set()
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        stage, expanded = stack.pop()
        if expanded:
            order.append(stage)
        elif stage not in seen and (within is None or within(stage)):
            seen.add(stage)
            stack += [(stage, True), *((source, False) for source in reversed(producers(stage)))]
    return order


@dataclass(frozen=True)
class Guard:
    """A condition on the dims, checked at each call. `reason` says what needs it, and where."""

    condition: Expr
    reason: str
    error: type[TexprError] = InvalidValue

    def failure(self, program: str, dims: Mapping[Var, int]) -> TexprError:
        values = ", ".join(f"{var} = {dims[var]}" for var in dims if var in self.condition.free)
        return self.error(f"{program}: {values}, but {self.reason}")


@dataclass(eq=False)
class Program:
    name: str
    inputs: tuple[Input, ...]
    outputs: dict[str, Stage]
    guards: tuple[Guard, ...] = ()
    dims: tuple[Var, ...] = ()  # those of the inputs as they were declared, which passes keep
    collective: Collective | None = None  # the last; it runs even if no output needs it
    sizes: tuple[DataSize, ...] = ()  # each comes after those that its source depends on
    feeds_jump: bool = False  # whether it is a loop's step, whose results reach a jump outside the loop
    stages: list[Stage] = field(init=False)  # all that the outputs need, producers first

    def __post_init__(self) -> None:
        effects = [*(size.source for size in self.sizes), *([self.collective] if self.collective else [])]
        self.stages = toposort([*effects, *self.outputs.values()])
        sizes = (sorted(x.free, key=lambda var: var.name) for stage in self.inputs for x in stage.shape)
        self.dims = self.dims or tuple(dict.fromkeys(var for free in sizes for var in free))

    def __getstate__(self) -> dict[str, object]:
        """Producers and operands come first, so that pickle does not recurse deeply."""
        parts = [([node for e in formulas(stage) for node in ex.walk(e)], stage) for stage in self.stages]
        return {"parts": parts} | vars(self)

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update({name: value for name, value in state.items() if name != "parts"})

    @property
    def facts(self) -> Facts:
        return tuple(fact for guard in self.guards for fact in ex.facts_of(guard.condition))

    @property
    def call_guards(self) -> list[Guard]:
        """The guards that the shapes of a call settle. The others wait for a size from data."""
        counted = {size.dim for size in self.sizes}
        return [guard for guard in self.guards if counted.isdisjoint(guard.condition.free)]

    def consumers(self) -> dict[Stage, list[Stage]]:
        found: dict[Stage, list[Stage]] = {stage: [] for stage in (*self.inputs, *self.stages)}
        for stage in self.stages:
            for source in producers(stage):
                found[source].append(stage)
        return found


def weights_of(program: Program) -> set[Stage]:
    """The stages that follow from constants and dims alone."""
    found: set[Stage] = set()
    for stage in program.stages:
        if not isinstance(stage, Input | Collective | Loop) and all(source in found for source in producers(stage)):
            found.add(stage)
    return found


def all_stages(program: Program) -> Iterator[Stage]:
    """Yields the stages of a program and of the bodies of its loops."""
    for stage in program.stages:
        yield stage
        yield from all_stages(stage.body) if isinstance(stage, Loop) else ()


def own_dims(program: Program) -> list[Var]:
    """Returns the dims that a program defines for itself, in its loops too: steps, and sizes from data."""
    loops = [stage for stage in program.stages if isinstance(stage, Loop)]
    inner = (dim for loop in loops for dim in (loop.step, *loop.varying, *own_dims(loop.body)))
    return [*(size.dim for size in program.sizes), *inner]


def data_sizes(program: Program) -> Iterator[DataSize]:
    """Yields the sizes from data of a program and of the bodies of its loops."""
    yield from program.sizes
    for loop in (stage for stage in program.stages if isinstance(stage, Loop)):
        yield from data_sizes(loop.body)


def dims_in(stages: Iterable[Stage], guards: Iterable[Guard], sizes: Sequence[DataSize]) -> tuple[Var, ...]:
    """Returns the dims that some stages and guards need to be given, in a fixed order."""
    parts: list[Expr | Index] = [guard.condition for guard in guards]
    parts += [size.most for size in sizes if size.most is not None]
    used = set[Var]().union(*map(dims_used, stages), *(part.free for part in parts))
    return tuple(sorted(used - {size.dim for size in sizes}, key=lambda var: var.name))


def with_own_dims(body: Program) -> Program:
    """Returns the body of a loop with just the dims that it uses, since its inputs alone do not give them all."""
    body.dims = dims_in((*body.inputs, *body.stages), body.guards, body.sizes)
    return body


class StageRewriter(Rewriter):
    """Rebuilds a stage over the stages that replace its producers. Passes override `read`."""

    def __init__(
        self, new: Mapping[Stage, Stage], values: Mapping[Var, IndexLike] | None = None, facts: Facts = ()
    ) -> None:
        super().__init__(values, facts)
        self.new = new

    def visit(self, node: Expr) -> Expr:
        if isinstance(node, Load):
            return self.read(node.stage, tuple(map(self.index, node.subscripts)))
        return super().visit(node)

    def read(self, stage: Stage, subscripts: tuple[Index, ...]) -> Expr:
        return ex.load(self.new.get(stage, stage), subscripts)

    def stage(self, old: Stage) -> Stage:
        if isinstance(old, Compute):
            axes = self.bind(old.axes)
            return compute(old.name, axes, self.expr(old.body), old.narrow)
        if isinstance(old, Scan):
            source = self.new.get(old.source, old.source)
            return replace(old, shape=source.shape, source=source)
        if isinstance(old, Scatter):
            target, axes = self.new.get(old.target, old.target), self.bind(old.axes)
            where, at, value = self.expr(old.where), tuple(map(self.index, old.subscripts)), self.expr(old.value)
            return replace(old, shape=target.shape, target=target, axes=axes, subscripts=at, value=value, where=where)
        if isinstance(old, Loop):
            return self._loop(old)
        shape = tuple(map(self.index, old.shape))
        if isinstance(old, Outcome):
            loop = self.new.get(old.loop, old.loop)
            assert isinstance(loop, Loop)
            return replace(old, shape=shape, loop=loop)
        if isinstance(old, Collective):
            moved, after = (part and self.new.get(part, part) for part in (old.source, old.after))
            return replace(old, shape=shape, source=moved, after=after if isinstance(after, Collective) else None)
        return old if shape == old.shape else replace(old, shape=shape)

    def _loop(self, old: Loop) -> Loop:
        """Only dims and facts reach into the body. Whatever else a pass does, it must do there itself."""
        sources, body = tuple(self.new.get(source, source) for source in old.sources), old.body
        values = {var: value for var, value in self.values.items() if var.is_dim}
        step, *varying = (renamed(var, values) for var in (old.step, *old.varying))
        body = with_own_dims(substituted(body, values, self.facts)) if values or self.facts else body
        return replace(old, step=step, extent=self.index(old.extent), body=body, sources=sources, varying=(*varying,))


def renamed(dim: Var, values: Mapping[Var, IndexLike]) -> Var:
    """Returns the dim that replaces one which a program defines for itself."""
    found = ix.index(values.get(dim, dim)).var
    assert found is not None
    return found


def substituted(program: Program, values: Mapping[Var, IndexLike], facts: Facts = ()) -> Program:
    """Returns a program with values for some dims, and simplified by some facts. Its own dims may only be renamed."""
    result = transform(program, lambda stage, new: StageRewriter(new, values, facts).stage(stage))
    guards = tuple(replace(guard, condition=ex.substitute(guard.condition, values)) for guard in program.guards)
    sizes = tuple(
        DataSize(renamed(size.dim, values), size.source, size.most and ex.substitute_index(size.most, values))
        for size in result.sizes
    )
    return replace(result, guards=guards, sizes=sizes)


class _Relinker(StageRewriter):
    def index(self, x: Index) -> Index:
        return super().index(x) if x.data or not x.free.isdisjoint(self.values) else x

    def bind(self, axes: Sequence[Var]) -> tuple[Var, ...]:
        is_same = all(self.index(axis.size) is axis.size for axis in axes)
        return tuple(axes) if is_same else super().bind(axes)


def relinked(stage: Stage, new: Mapping[Stage, Stage]) -> Stage:
    """A stage that a pass leaves as it is, over the stages that replace its producers. It keeps its axes."""
    return _Relinker(new).stage(stage)


@collecting_rarely()
def transform(program: Program, rebuild: Callable[[Stage, dict[Stage, Stage]], Stage]) -> Program:
    """Maps each stage, producers first. `rebuild` also gets the stages that are mapped already."""
    new: dict[Stage, Stage] = {}
    for stage in (*program.inputs, *program.stages):
        if stage not in new:
            new[stage] = rebuild(stage, new)
    inputs = tuple(stage for stage in map(new.get, program.inputs) if isinstance(stage, Input))
    outputs = {name: new[stage] for name, stage in program.outputs.items()}
    last = new[program.collective] if program.collective else None
    last = last if isinstance(last, Collective) else None
    sizes = tuple(replace(size, source=new[size.source]) for size in program.sizes)
    return replace(program, inputs=inputs, outputs=outputs, collective=last, sizes=sizes)
