"""Tensor parallelism: each rank takes a share of a contraction's terms, and an all-reduce adds the results.

What only those terms need is cut down with them, back to the columns of earlier weights. In a transformer that finds
the heads and the FFN's width. Cutting is exact whatever it reaches; the share's size only keeps ranks from overlapping.
"""

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from texpr.ir import expr as ex
from texpr.ir import index as ix
from texpr.ir.expr import Expr, Load, Reduce, Stage
from texpr.ir.index import Call, Index, IndexLike, Var
from texpr.ir.program import (
    Collective,
    Compute,
    Constant,
    Input,
    Program,
    Scatter,
    StageRewriter,
    axes_for,
    compute,
    constant,
    formulas,
    weights_of,
)

Box = tuple[range | None, ...]  # None for a whole axis
_PANEL = 64  # columns that a share is best a multiple of
_FEW_WEIGHTS = 1 << 20


def _bounds(x: Index, known: Mapping[Var, range]) -> tuple[int, int] | None:
    """The least and the greatest value, where constants give them."""
    low = high = 0
    for monomial, coefficient in x.terms:
        ends = (1, 1) if not monomial else _bounds_of(monomial[0], known) if len(monomial) == 1 else None
        if ends is None:
            return None
        low, high = low + min(coefficient * end for end in ends), high + max(coefficient * end for end in ends)
    return low, high


def _bounds_of(atom: ix.Atom, known: Mapping[Var, range]) -> tuple[int, int] | None:
    if isinstance(atom, Var):
        values = known.get(atom) or (range(atom.extent.const) if atom.extent and atom.extent.const else None)
        return (values[0], values[-1]) if values else None
    if not isinstance(atom, Call) or (a := _bounds(atom.a, known)) is None or not (b := atom.b.const):
        return None
    if atom.op == "%" and a[0] // b != a[1] // b:
        return 0, b - 1
    first, last = (ix.call(atom.op, ix.index(end), atom.b).const or 0 for end in a)
    return first, last


def _box_read(read: Load, known: Mapping[Var, range]) -> Box:
    def along(x: Index, size: int | None) -> range | None:
        if not size or x.free.isdisjoint(known) or (ends := _bounds(x, known)) is None:
            return None
        first = min(max(ends[0], 0), size - 1)  # a branch may keep a read from the rest
        found = range(first, max(min(ends[1] + 1, size), first + 1))
        return found if len(found) < size else None

    return tuple(along(x, size.const) for x, size in zip(read.subscripts, read.stage.shape))


def _ranges(stage: Compute | Scatter, box: Box) -> dict[Var, range] | None:
    """The part of its loops that makes the box."""
    axes = [x.var for x in stage.subscripts] if isinstance(stage, Scatter) else stage.axes
    pairs = [(axis, part) for axis, part in zip(axes, box) if part is not None]
    return {axis: part for axis, part in pairs if axis} if all(axis in stage.axes for axis, _ in pairs) else None


@dataclass
class _Region:
    """The sum of `root` over `terms`, and the boxes of the stages that only it needs."""

    root: Compute
    terms: range
    boxes: dict[Stage, list[Box]] = field(default_factory=dict)


class _Planner:
    def __init__(self, program: Program) -> None:
        self.program, self.readers = program, program.consumers()
        self.order = {stage: number for number, stage in enumerate(program.stages)}
        self.fixed, self.all_weights = weights_of(program), _weights(program.stages)
        self.states = {stage: program.outputs[stage.name] for stage in program.inputs if stage.inout}
        self.results = [stage for stage in program.outputs.values() if stage not in self.states.values()]

    def weighs(self, stage: Stage) -> bool:
        """Whether it is a sum over one axis of data times weights."""
        if not isinstance(stage, Compute) or not isinstance(total := stage.body, Reduce) or stage in self.fixed:
            return False
        weights = any(read.stage in self.fixed and total.axes[0] in read.free for read in ex.loads(total))
        return total.combine == "sum" and len(total.axes) == 1 and weights and total.dtype.size >= 4

    def region(self, root: Compute, terms: range) -> _Region:
        assert isinstance(root.body, Reduce)
        region, asked = _Region(root, terms), dict[Stage, list[Box]]()

        def ask(stage: Stage, known: Mapping[Var, range], box: Box) -> None:
            reads = [(read.stage, _box_read(read, known)) for e in formulas(stage) for read in ex.loads(e)]
            for source, part in reads + ([(stage.target, box)] if isinstance(stage, Scatter) else []):
                asked.setdefault(source, []).append(part)

        ask(root, {root.body.axes[0]: terms}, ())
        while asked:
            boxes = list(dict.fromkeys(asked.pop(stage := max(asked, key=self.order.__getitem__))))
            if self._cuts(stage, boxes, region):
                region.boxes[stage] = boxes
                for box in boxes if isinstance(stage, Compute | Scatter) else ():
                    ask(stage, _ranges(stage, box) or {}, box)  # type: ignore[arg-type]
        return region

    def _cuts(self, stage: Stage, boxes: list[Box], region: _Region) -> bool:
        def is_private(stage: Stage, *also: Stage) -> bool:
            inside = all(reader in region.boxes or reader in (region.root, *also) for reader in self.readers[stage])
            return inside and stage not in self.results

        if not all(map(any, boxes)) or not (stage in self.fixed or is_private(stage)):
            return False
        if isinstance(stage, Scatter):  # only an update of state, which then shrinks too
            is_update = self.states.get(stage.target) is stage and is_private(stage.target, stage)  # type: ignore[call-overload]
            return is_update and len(boxes) == 1 and _ranges(stage, boxes[0]) is not None
        if isinstance(stage, Input):
            return self.states.get(stage) in region.boxes
        return isinstance(stage, Compute | Constant) and stage not in self.states.values()

    def unit(self, root: Compute, length: int, likely: int) -> int | None:
        """The fewest terms whose needs do not overlap those of the next so many."""
        sizes = [size for size in range(1, length // 2 + 1) if not length % size]

        def pays(boxes: Mapping[Stage, list[Box]]) -> bool:
            """One exchange must serve two layers of weights, or a layer that is a large part of them all."""
            return any(map(self.weighs, boxes)) or _weights(boxes) > max(self.all_weights // 8, _FEW_WEIGHTS)

        if not sizes or not pays(self.region(root, range(sizes[-1])).boxes):
            return None
        for size in sorted(sizes, key=lambda size: size != likely):
            first, second = (self.region(root, range(start, start + size)).boxes for start in (0, size))
            pairs = (pair for stage in first for pair in itertools.product(first[stage], second.get(stage, ())))
            if pays(first) and all(_apart(*pair) for pair in pairs):
                return size
        return None


def _weights(stages: Iterable[Stage]) -> int:
    return sum(stage.array.size for stage in stages if isinstance(stage, Constant))


def _apart(a: Box, b: Box) -> bool:
    return any(x and y and (x.stop <= y.start or y.stop <= x.start) for x, y in zip(a, b))


def _share(length: int, unit: int, rank: int, count: int) -> range | None:
    sizes = (size for size in range(unit, _PANEL + 1, unit) if not length % size and length // size >= 4 * count)
    unit = max(sizes, default=unit)
    first, last = (-(-number * (length // unit) // count) * unit for number in (rank, rank + 1))
    return range(first, last) if length // unit >= count else None


class _Cutter(StageRewriter):
    def __init__(
        self, new: Mapping[Stage, Stage], known: Mapping[Var, range], cut: Callable[[Stage, Box], Stage | None]
    ) -> None:
        super().__init__(new)
        self.known, self.cut = known, cut

    def bind(self, axes: Sequence[Var]) -> tuple[Var, ...]:
        fresh = list(super().bind(axes))
        for position, axis in enumerate(axes):
            if (part := self.known.get(axis)) is not None:
                fresh[position] = Var(axis.name, len(part))
                moved: IndexLike = part.start + (fresh[position] if len(part) > 1 else 0)
                self.values[axis] = moved
        return tuple(fresh)

    def visit(self, node: Expr) -> Expr:
        if isinstance(node, Load) and (part := self.cut(node.stage, box := _box_read(node, self.known))) is not None:
            return ex.load(part, _within([*map(self.index, node.subscripts)], box))
        return super().visit(node)


def _within(subscripts: Sequence[Index], box: Box) -> list[Index]:
    return [x - part.start if part else x for x, part in zip(subscripts, box)]


class _Sharder:
    def __init__(self, copies: bool) -> None:
        self.copies = copies
        self.new: dict[Stage, Stage] = {}

    def _part(self, stage: Stage, box: Box, cut: Callable[[Stage, Box], Stage | None]) -> Stage:
        shape = tuple(ix.index(len(part)) if part else size for part, size in zip(box, stage.shape))
        if isinstance(stage, Input):
            self.new[stage] = replace(stage, shape=shape)
            return self.new[stage]
        if isinstance(stage, Constant):
            view = stage.array[tuple(slice(part.start, part.stop) if part else slice(None) for part in box)]
            if view.flags.c_contiguous or self.copies:
                return constant(stage.name, view if view.flags.c_contiguous else view.copy())
            axes = axes_for(shape)
            return compute(
                stage.name, axes, ex.load(stage, [x + (part.start if part else 0) for x, part in zip(axes, box)])
            )
        assert isinstance(stage, Compute | Scatter)
        target = cut(stage.target, box) if isinstance(stage, Scatter) else None
        result = _Cutter(self.new, _ranges(stage, box) or {}, cut).stage(stage)
        if isinstance(result, Scatter) and target is not None:
            result = self.new[stage] = replace(
                result, shape=shape, target=target, subscripts=tuple(_within(result.subscripts, box))
            )
        return result

    def summed(self, region: _Region, after: Collective | None) -> Collective:
        parts: dict[tuple[Stage, Box], Stage] = {}

        def cut(stage: Stage, box: Box) -> Stage | None:
            return parts.get((stage, box))

        for stage in reversed(region.boxes):
            parts |= {(stage, box): self._part(stage, box, cut) for box in region.boxes[stage]}
        root = region.root
        assert isinstance(root.body, Reduce)
        own = _Cutter(self.new, {root.body.axes[0]: region.terms}, cut).stage(root)
        return Collective(f"{root.name}.all", root.dtype, root.shape, "sum", own, 0, after)


def shard(program: Program, rank: int, count: int, copies: bool) -> Program:
    """Without `copies`, a share of a weight that is not contiguous is read where it lies, as it is packed."""
    planner, regions, taken = _Planner(program), dict[Stage, _Region](), set[Stage]()
    units: dict[int, int] = {}
    for stage in reversed(program.stages):
        if isinstance(stage, Compute) and stage not in taken and planner.weighs(stage):
            length = stage.body.axes[0].size.const or 0  # type: ignore[attr-defined]
            unit = planner.unit(stage, length, units.get(length, 0))
            if unit is not None and (terms := _share(length, unit, rank, count)) is not None:
                units[length], regions[stage] = unit, planner.region(stage, terms)
                taken.update(regions[stage].boxes)
    sharder, last = _Sharder(copies), None
    new = sharder.new
    for stage in dict.fromkeys((*program.inputs, *program.stages)):
        if stage in regions:
            new[stage] = last = sharder.summed(regions[stage], last)
        elif isinstance(result := StageRewriter(new).stage(stage), Collective):
            new[stage] = last = replace(result, after=last)
        else:
            new[stage] = result
    inputs = tuple(stage for stage in map(new.get, program.inputs) if isinstance(stage, Input))
    return replace(
        program, inputs=inputs, outputs={name: new[s] for name, s in program.outputs.items()}, collective=last
    )
