"""Scalar expressions. Nodes are interned, so equal expressions are one object and form a DAG."""

import functools
import itertools
import math
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, TypeVar

import numpy as np

from texpr.ir import index as ix
from texpr.ir import primitives
from texpr.ir.dtypes import BOOL, F32, F64, I64, DType
from texpr.ir.index import Data, Facts, Index, IndexLike, Var
from texpr.ir.interning import interned
from texpr.ir.limits import COEFFICIENT, nested

next_serial = itertools.count().__next__


@dataclass(eq=False, repr=False)
class Stage:
    """Anything that a load can read. The kinds of stage are in `program`."""

    name: str
    dtype: DType
    shape: tuple[Index, ...]
    serial: int = field(init=False, default_factory=next_serial)  # it tells which stages a loop's step has made

    @property
    def subscript_count(self) -> int:
        return len(self.shape)

    def __repr__(self) -> str:
        return f"{self.name}: {self.dtype}{list(self.shape)}"


@dataclass(eq=False)
class Expr:
    dtype: DType
    free: frozenset[Var] = field(init=False, repr=False)
    depth: int = field(init=False, repr=False)  # of scopes and indices, which are entered by recursion
    below: tuple[tuple["Expr", ...], ...] = field(init=False, repr=False)  # for `walk`: operands; and all parts

    def operands(self) -> tuple["Expr", ...]:
        """The sub-expressions that are always evaluated."""
        return tuple([atom.value for x in self.indices() for atom in x.data])

    def scoped(self) -> tuple["Expr", ...]:
        """The sub-expressions that are evaluated in a loop or under a condition."""
        return ()

    def indices(self) -> tuple[Index, ...]:
        return ()

    def __post_init__(self) -> None:
        operands, scoped = self.operands(), self.scoped()
        self.below = operands, operands + scoped
        parts: tuple[Expr | Index, ...] = (*operands, *scoped, *self.indices())
        self.free = frozenset().union(*[part.free for part in parts])
        self.depth = max([0, *[part.depth for part in parts]])
        if scoped:
            self.depth = nested(max(self.depth, *[part.depth + 1 for part in scoped]))

    def __reduce__(self) -> tuple[Any, ...]:
        return _intern, (type(self), *(getattr(self, part.name) for part in fields(self) if part.init))


@dataclass(eq=False)
class Const(Expr):
    value: Any


@dataclass(eq=False)
class IndexValue(Expr):
    index: Index

    def indices(self) -> tuple[Index, ...]:
        return (self.index,)


@dataclass(eq=False)
class Load(Expr):
    stage: Stage
    subscripts: tuple[Index, ...]

    def indices(self) -> tuple[Index, ...]:
        return self.subscripts


@dataclass(eq=False)
class Apply(Expr):
    """One of `primitives`, or a cast. Operands have one dtype, but for a select's condition."""

    op: str
    args: tuple[Expr, ...]

    def operands(self) -> tuple[Expr, ...]:
        return self.args[:1] if self.op == "branch" else self.args

    def scoped(self) -> tuple[Expr, ...]:
        return self.args[1:] if self.op == "branch" else ()


@dataclass(eq=False)
class Check(Expr):
    """A subscript that only the run can judge. Outside [0, extent) it is a fault, and gives 0."""

    value: Expr
    extent: Index
    wrap: bool  # whether a negative value counts from the end
    site: str  # the start of the error's message

    def operands(self) -> tuple[Expr, ...]:
        return (self.value,)

    def indices(self) -> tuple[Index, ...]:
        return (self.extent,)


@dataclass(eq=False)
class Reduce(Expr):
    """`combine` is sum, prod, max, min, argmax or argmin. No other node binds the same `axes`."""

    combine: str
    axes: tuple[Var, ...]
    body: Expr
    narrow: DType | None = None  # the formula's own type for the terms, to which a contraction may round its operands

    def scoped(self) -> tuple[Expr, ...]:
        return (self.body,)

    def indices(self) -> tuple[Index, ...]:
        return tuple(axis.size for axis in self.axes)

    def __post_init__(self) -> None:
        super().__post_init__()
        self.free -= set(self.axes)


_Node = TypeVar("_Node", bound=Expr)


def _intern(kind: type[_Node], *parts: Any) -> _Node:
    key: tuple[Any, ...] = (kind, parts[0], repr(parts[1])) if kind is Const else (kind, *parts)
    return interned(key, kind, *parts)


def const(value: Any, dtype: DType) -> Const:
    with np.errstate(all="ignore"):
        rounded = np.array(value, dtype.numpy)
    return _intern(Const, dtype, float(rounded) if dtype.is_float else rounded.item())


TRUE: Expr = const(True, BOOL)
FALSE: Expr = const(False, BOOL)


def value_of(x: IndexLike) -> Expr:
    x = ix.index(x)
    if x.const is not None:
        return const(x.const, I64)
    if isinstance(x.atom, Data):
        found: Expr = x.atom.value
        return found
    return _intern(IndexValue, I64, x)


def plain_index(e: Expr) -> Index | None:
    """`e` as an index, if it is one. Huge constants are left to wrapping arithmetic."""
    if isinstance(e, Const) and e.dtype is I64 and abs(e.value) < COEFFICIENT:
        return ix.index(e.value)
    return e.index if isinstance(e, IndexValue) else None


def index_of(e: Expr) -> Index:
    """Any integer expression as an index."""
    e = cast(e, I64)
    if isinstance(e, Const):
        return ix.index(e.value)
    return plain_index(e) or ix.data(e, e.extent if isinstance(e, Check) else None)


def load(stage: Stage, subscripts: Sequence[IndexLike]) -> Load:
    assert len(subscripts) == stage.subscript_count, f"{stage} read at {subscripts}"
    return _intern(Load, stage.dtype, stage, tuple(map(ix.index, subscripts)))


def check(value: Expr, extent: Index, wrap: bool, site: str) -> Expr:
    plain = plain_index(value)
    if plain is not None and ix.in_range(plain, extent):
        return value
    return _intern(Check, I64, value, extent, wrap, site)


def reduce(combine: str, axes: Sequence[Var], body: Expr, narrow: DType | None = None) -> Expr:
    dtype = I64 if combine.startswith("arg") else body.dtype
    if isinstance(body, Reduce) and body.combine == combine and combine in primitives.COMBINERS:
        if all(axis.size.is_size for axis in (*axes, *body.axes)):
            inner = [Var(axis.name, axis.size) for axis in body.axes]
            axes, narrow = (*axes, *inner), body.narrow
            body = substitute(body.body, dict(zip(body.axes, inner)))
    return Reduce(dtype, combine, tuple(axes), body, narrow) if axes else body


def cast(e: Expr, dtype: DType) -> Expr:
    if e.dtype is dtype:
        return e
    if isinstance(e, Apply) and e.op == "cast" and _keeps_value(e.args[0].dtype, e.dtype):
        if not e.args[0].dtype.is_float or e.args[0].dtype.computed is e.args[0].dtype or e.args[0].dtype is dtype:
            return cast(e.args[0], dtype)
    if isinstance(e, Apply) and e.op == "select" and all(isinstance(arm, Const) for arm in e.args[1:]):
        if dtype.computed is dtype:
            return op("select", e.args[0], *(cast(arm, dtype) for arm in e.args[1:]))
    # Narrow floats convert only to and from f32, except that an f64 is rounded to 8 bits in one step.
    is_direct = F32 in (e.dtype, dtype) or (e.dtype is F64 and dtype.is_emulated)
    if not is_direct and F32 in (e.dtype.computed, dtype.computed):
        return cast(cast(e, F32), dtype)
    return _make("cast", (e,), dtype)


def bitcast(e: Expr, dtype: DType) -> Expr:
    assert e.dtype.bits == dtype.bits
    return e if e.dtype is dtype else _make("bitcast", (e,), dtype)


def _keeps_value(source: DType, target: DType) -> bool:
    if source.is_float:
        return target.is_float and target.size > source.size
    return target.is_int and target.lowest <= source.lowest and source.highest <= target.highest


def _make(name: str, args: tuple[Expr, ...], dtype: DType) -> Expr:
    values = [np.array(arg.value, arg.dtype.numpy) for arg in args if isinstance(arg, Const)]
    if len(values) == len(args):
        return const(primitives.apply(name, values, dtype), dtype)
    return _intern(Apply, dtype, name, args)


def op(name: str, *args: Expr, facts: Facts = ()) -> Expr:
    """Applies a primitive, with the simplifications that never change a value."""
    values = args[1:] if name in ("select", "branch") else args
    dtype = values[0].dtype
    assert all(value.dtype is dtype for value in values), f"{name} of {[a.dtype for a in args]}"
    if name in ("select", "branch"):
        if isinstance(args[0], Const):
            return args[1] if args[0].value else args[2]
        if args[1] is args[2]:
            return args[1]
    elif len(args) == 2 and (simpler := _simplify(name, args[0], args[1], facts)) is not None:
        return simpler
    elif name == "neg" and (plain := plain_index(args[0])) is not None:
        return value_of(-plain)
    return _make(name, args, BOOL if name in primitives.COMPARISONS else dtype)


def fold(name: str, operands: Iterable[Expr]) -> Expr:
    """A primitive applied from the left, along at least one operand."""
    return functools.reduce(functools.partial(op, name), operands)


def _simplify(name: str, a: Expr, b: Expr, facts: Facts) -> Expr | None:
    x, y = plain_index(a), plain_index(b)
    if x is not None and y is not None and (result := _on_indices(name, x, y, facts)) is not None:
        return result
    if isinstance(a, Const) and not isinstance(b, Const) and name in ("add", "mul", "and", "or"):
        return _simplify(name, b, a, facts)
    if not isinstance(b, Const) or isinstance(a, Const):
        return None
    if a.dtype is BOOL and name in ("and", "or"):
        return a if b.value == (name == "and") else b
    if b.value == 1 and name in ("mul", "div", "pow"):
        return a
    if b.value == 0 and name in ("add", "sub") and a.dtype.is_int:
        return a
    if name == "pow" and b.value in (2, 3):
        square = op("mul", a, a)
        return square if b.value == 2 else op("mul", square, a)
    if name == "pow" and a.dtype.is_float and b.value in (0.5, -1):
        return op("sqrt", a) if b.value == 0.5 else op("div", const(1, a.dtype), a)
    if name == "div" and a.dtype in (F32, F64) and 1e-30 < b.value < 1e30 and math.frexp(b.value)[0] == 0.5:
        return op("mul", a, const(1 / b.value, a.dtype))
    return None


def _on_indices(name: str, x: Index, y: Index, facts: Facts) -> Expr | None:
    if name in ("add", "sub", "mul"):
        result = x + y if name == "add" else x - y if name == "sub" else x * y
        return value_of(result) if all(abs(c) < COEFFICIENT for _, c in result.terms) else None
    if name in ("floordiv", "mod") and not y.is_size and not ix.nonneg(y - 1, facts):
        return None  # the index algebra does not expect a divisor of 0
    if name in ("floordiv", "mod", "min", "max"):
        return value_of(ix.call({"floordiv": "//", "mod": "%"}.get(name, name), x, y, facts))
    if name in ("lt", "le"):
        gap = y - x - (name == "lt")
        return TRUE if ix.nonneg(gap, facts) else FALSE if ix.nonneg(-gap - 1, facts) else None
    if name in ("eq", "ne"):
        if ix.equal(x, y, facts):
            return const(name == "eq", BOOL)
        if ix.nonneg(x - y - 1, facts) or ix.nonneg(y - x - 1, facts):
            return const(name == "ne", BOOL)
    return None


def compare(name: str, a: IndexLike, b: IndexLike, facts: Facts = ()) -> Expr:
    return op(name, value_of(a), value_of(b), facts=facts)


def facts_of(condition: Expr, holds: bool = True) -> Facts:
    """What a condition, or its negation, says about indices."""
    if not isinstance(condition, Apply):
        return ()
    if condition.op == "not":
        return facts_of(condition.args[0], not holds)
    if condition.op == ("and" if holds else "or"):
        return facts_of(condition.args[0], holds) + facts_of(condition.args[1], holds)
    if condition.op not in primitives.COMPARISONS:
        return ()
    a, b = map(plain_index, condition.args)
    if a is None or b is None:
        return ()
    if condition.op in ("lt", "le"):
        gap = b - a - (condition.op == "lt")
        return (gap if holds else -gap - 1,)
    if holds == (condition.op == "eq"):
        return (a - b, b - a)
    return tuple(gap - 1 for gap in (a - b, b - a) if ix.nonneg(gap))


def factors(e: Expr) -> list[Expr]:
    """The operands of a product, however it is bracketed."""
    found: list[Expr] = []
    pending = [e]
    while pending:
        node = pending.pop()
        if isinstance(node, Apply) and node.op == "mul" and len(found) + len(pending) < 16:
            pending += reversed(node.args)
        else:
            found.append(node)
    return found


def walk(root: Expr, *, scopes: bool = True, done: Container[Expr] = ()) -> Iterator[Expr]:
    """Each node once, operands first, without recursion. `scopes` enters loops and branches."""
    seen = {root}
    stack = [] if root in done else [(root, iter(root.below[scopes]))]
    while stack:
        for child in stack[-1][1]:
            if child not in seen and child not in done:
                seen.add(child)
                stack.append((child, iter(child.below[scopes])))
                break
        else:
            if (node := stack.pop()[0]) not in done:
                yield node


def loads(root: Expr) -> list[Load]:
    return [node for node in walk(root) if isinstance(node, Load)]


def reductions(root: Expr) -> list[Reduce]:
    """Returns the reductions in `root` that are always evaluated, and are not within another."""
    return [node for node in walk(root, scopes=False) if isinstance(node, Reduce)]


def contains(root: Expr, kind: type[Expr]) -> bool:
    return any(isinstance(node, kind) for node in walk(root))


def cost(root: Expr) -> int:
    """Roughly how many instructions one evaluation takes, loads aside."""
    return sum(primitives.cost(node.op) for node in walk(root) if isinstance(node, Apply))


class Rewriter:
    """Rebuilds expressions with variables replaced. Subclasses override `visit` to do more."""

    def __init__(self, values: Mapping[Var, IndexLike] | None = None, facts: Facts = ()) -> None:
        self.values = dict(values or {})
        self.facts = facts
        self.done: dict[Expr, Expr] = {}

    def expr(self, root: Expr) -> Expr:
        if root not in self.done:
            for node in walk(root, scopes=False, done=self.done):
                self.done[node] = self.visit(node)
        return self.done[root]

    def index(self, x: Index) -> Index:
        return x if x.const is not None else ix.replace(x, self._leaf, self.facts)

    def _leaf(self, atom: Var | Data) -> IndexLike:
        return self.values.get(atom, atom) if isinstance(atom, Var) else index_of(self.expr(atom.value))

    def bind(self, axes: Sequence[Var]) -> tuple[Var, ...]:
        """Fresh variables, with rewritten extents, to stand for `axes`."""
        fresh = []
        for axis in axes:
            fresh.append(Var(axis.name, self.index(axis.size)))
            self.values[axis] = 0 if fresh[-1].size is ix.ONE else fresh[-1]
        return tuple(fresh)

    def visit(self, node: Expr) -> Expr:
        if isinstance(node, Apply):
            first = self.expr(node.args[0])
            if node.op in ("cast", "bitcast"):
                return (cast if node.op == "cast" else bitcast)(first, node.dtype)
            if node.op == "branch" and isinstance(first, Const):
                return self.expr(node.args[1 if first.value else 2])
            return op(node.op, first, *map(self.expr, node.args[1:]), facts=self.facts)
        if isinstance(node, Load):
            return load(node.stage, [self.index(x) for x in node.subscripts])
        if isinstance(node, IndexValue):
            return value_of(self.index(node.index))
        if isinstance(node, Check):
            return check(self.expr(node.value), self.index(node.extent), node.wrap, node.site)
        if isinstance(node, Reduce):
            axes = self.bind(node.axes)
            return reduce(node.combine, axes, self.expr(node.body), node.narrow)
        return node


class _Substitution(Rewriter):
    def visit(self, node: Expr) -> Expr:
        return node if node.free.isdisjoint(self.values) else super().visit(node)


def substitute(e: Expr, values: Mapping[Var, IndexLike]) -> Expr:
    return _Substitution(values).expr(e)


def substitute_index(x: Index, values: Mapping[Var, IndexLike]) -> Index:
    return x if x.free.isdisjoint(values) else _Substitution(values).index(x)


def replace(e: Expr, nodes: Mapping[Expr, Expr]) -> Expr:
    """`e` with some of its nodes, none of which depends on a reduction's axis, swapped for others."""
    rewriter = Rewriter()
    rewriter.done.update(nodes)
    return rewriter.expr(e)
