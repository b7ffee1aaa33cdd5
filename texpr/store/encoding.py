"""Programs, and values that hold parts of them, as sections. Decoding calls only the constructors in `_KINDS`.

The document is `{"nodes": [[kind, field, ...], ...], "root": field}`. A field is null, a boolean, an integer, a string,
a list of fields, or `{"node": n}` for an earlier node. So nothing nests deeply, and what is shared stays shared.

`_KINDS` is the format of saved modules, which every later release must read. A kind may be added. One that has been
released keeps its name, its fields and its meaning, even if the class that it is read into changes.
"""

import bisect
import dataclasses
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from texpr import errors, ranks
from texpr.ir import expr as ex
from texpr.ir import index as ix
from texpr.ir import primitives
from texpr.ir.dtypes import BOOL, I64, Array, DType, dtype_of, precision_of
from texpr.ir.expr import Expr, Stage
from texpr.ir.index import Index, Var
from texpr.ir.program import (
    Collective,
    Compute,
    Constant,
    DataSize,
    Guard,
    Input,
    Loop,
    Outcome,
    Program,
    Scan,
    Scatter,
    compute,
    constant,
    dims_used,
    formulas,
    with_own_dims,
)
from texpr.ir.solve import solution_steps
from texpr.runtime.buffers import address
from texpr.store.sections import Damaged, Section, padded

_REDUCTIONS = (*primitives.COMBINERS, "argmax", "argmin")
_BINARY = "add sub mul div floordiv mod fmod quotient pow max min and or xor shl shr lt le eq ne copysign arctan2 hypot"
_OPERANDS = dict.fromkeys(_BINARY.split(), 2) | dict.fromkeys(("fma", "select", "branch"), 3)
# Files of the first release name the author's folders, which would pass into whatever is saved or exported from them.
_FOLDER = re.compile(r"(?<= \()/.*?/(?=[^/]*:\d+[:)])")


def _require(condition: object, what: str) -> None:
    if not condition:
        raise ValueError(what)


def _index(terms: tuple[tuple[int, tuple[Var | Index, ...]], ...]) -> Index:
    return ix.total(ix.product((coefficient, *factors)) for coefficient, factors in terms)


def _call(name: str, a: Index, b: Index) -> Index:
    _require(name in ("//", "%", "min", "max"), f"there is no function {name!r} of indices")
    return ix.call(name, a, b)


def _op(dtype: DType, name: str, args: tuple[Expr, ...]) -> Expr:
    _require(len(args) == _OPERANDS.get(name, 1), f"{name} has {len(args)} operands")
    if name in ("cast", "bitcast"):
        return (ex.cast if name == "cast" else ex.bitcast)(args[0], dtype)
    _require(name in primitives.EXACT or name in primitives.MATH, f"there is no operation {name!r}")
    _require(name not in ("select", "branch") or args[0].dtype is BOOL, "a condition is not boolean")
    return ex.op(name, *args)


def _loops(axes: tuple[Var, ...]) -> tuple[Var, ...]:
    _require(len(set(axes)) == len(axes) and all(axis.extent is not None for axis in axes), "these are not axes")
    return axes


def _reduce(combine: str, axes: tuple[Var, ...], body: Expr, narrow: DType | None) -> Expr:
    _require(combine in _REDUCTIONS, f"there is no reduction {combine!r}")
    return ex.reduce(combine, _loops(axes), body, narrow)


def _scan(name: str, dtype: DType, source: Stage, axis: int, combine: str) -> Scan:
    _require(combine in primitives.COMBINERS and 0 <= axis < len(source.shape), "there is no such scan")
    return Scan(name, dtype, source.shape, source, axis, combine)


def _scatter(
    name: str,
    target: Stage,
    axes: tuple[Var, ...],
    at: tuple[Index, ...],
    value: Expr,
    combine: str | None,
    where: Expr = ex.TRUE,
    unordered: bool = False,
) -> Scatter:
    _require(combine in (None, *primitives.COMBINERS) and len(at) == len(target.shape), "there is no such scatter")
    _require(where.dtype is BOOL, "a condition is not boolean")
    return Scatter(name, target.dtype, target.shape, target, _loops(axes), at, value, combine, where, unordered)


def _collective(name: str, dtype: DType, shape: tuple[Index, ...], kind: str, *rest: Any) -> Collective:
    _require(kind in ranks.KINDS, f"there is no collective {kind!r}")
    return Collective(name, dtype, shape, kind, *rest)


def _guard(condition: Expr, reason: str, error: str) -> Guard:
    kind = getattr(errors, error, None)
    _require(condition.dtype is BOOL, "a guard is not boolean")
    is_known = isinstance(kind, type) and issubclass(kind, errors.TexprError)
    return Guard(condition, _FOLDER.sub("", reason), kind if is_known and kind else errors.InvalidValue)


def _program(
    name: str,
    inputs: tuple[Input, ...],
    outputs: tuple[tuple[str, Stage], ...],
    guards: tuple[Guard, ...],
    dims: tuple[Var, ...],
    last: Collective | None,
    sizes: tuple[DataSize, ...] = (),
) -> Program:
    program = Program(name, inputs, dict(outputs), guards, dims, last, sizes)
    known = {step.dim for step in solution_steps([stage.shape for stage in inputs])}
    _require(known == set(program.dims) and all(var.is_dim for var in known), "its dims are not those of its inputs")
    _require(outputs and len({stage.name for stage in inputs}) == len(inputs), "its inputs or outputs are wrong")
    _require(all(stage.name in program.outputs for stage in inputs if stage.inout), "a state has no new value")
    return _closed(program)


def _loop(
    name: str,
    step: Var,
    extent: Index,
    inputs: tuple[Input, ...],
    outputs: tuple[Stage, ...],
    guards: tuple[Guard, ...],
    sizes: tuple[DataSize, ...],
    sources: tuple[Stage, ...],
    states: int,
    stops: bool,
    varying: tuple[Var, ...],
) -> Loop:
    pairs = [*zip(inputs, sources, strict=True), *zip(inputs[:states], outputs[:states], strict=True)]
    _require(all(a.dtype is b.dtype and len(a.shape) == len(b.shape) for a, b in pairs), "a loop's types differ")
    _require(step.is_dim and extent.is_size and stops <= states <= len(inputs), "there is no such loop")
    body = Program(name, inputs, {str(number): stage for number, stage in enumerate(outputs)}, guards, sizes=sizes)
    return Loop(name, BOOL, (), step, extent, _closed(with_own_dims(body)), sources, states, stops, varying)


def _loop_fields(loop: Loop) -> tuple[Any, ...]:
    body = loop.body.inputs, tuple(loop.body.outputs.values()), loop.body.guards, loop.body.sizes
    return loop.name, loop.step, loop.extent, *body, loop.sources, loop.states, loop.stops, loop.varying


def _outcome(name: str, shape: tuple[Index, ...], loop: Loop, number: int) -> Outcome:
    return Outcome(name, list(loop.body.outputs.values())[number].dtype, shape, loop, number)


def _closed(program: Program) -> Program:
    inputs, known = program.inputs, {*program.dims, *(size.dim for size in program.sizes)}
    _require(all(guard.condition.free <= known for guard in program.guards), "a guard uses an unknown variable")
    for stage in (*inputs, *program.stages):
        _require(not isinstance(stage, Loop) or dims_used(stage) <= known, "a loop uses an unknown dim")
        parts: list[Index | Expr] = [*formulas(stage), *getattr(stage, "subscripts", ())]
        _require(all(part.free <= known.union(getattr(stage, "axes", ())) for part in parts), "a variable is unbound")
        _require(all(extent.is_size and extent.free <= known for extent in stage.shape), "a size is not of the dims")
        _require(not isinstance(stage, Input) or stage in inputs, f"{stage.name} is not among the inputs")
    return program


class _Kind(NamedTuple):
    holds: type
    fields: Callable[[Any], tuple[Any, ...]]
    types: tuple[Any, ...]  # of the fields; [T] is any number of T, and (S, T) a pair
    make: Callable[..., Any]


def _of(*names: str) -> Callable[[Any], tuple[Any, ...]]:
    return lambda value: tuple(getattr(value, name) for name in names)


_KINDS = {
    "float": _Kind(float, lambda x: (x.hex(),), (str,), float.fromhex),
    "dict": _Kind(dict, lambda x: (tuple(x.items()),), ([(object, object)],), dict),
    "dtype": _Kind(DType, _of("name"), (str,), precision_of),
    # A variable is a dim, which has only a name, or else is distinct from all others.
    "var": _Kind(
        Var,
        lambda x: (x.name, x.is_dim, x.extent, not x.nonnegative),
        (str, bool, Index | None, bool),
        lambda name, is_dim, extent, signed: ix.dim(name) if is_dim else Var(name, extent, signed),
    ),
    "index_call": _Kind(ix.Call, _of("op", "a", "b"), (str, Index, Index), _call),
    "index_data": _Kind(ix.Data, _of("value", "extent"), (Expr, Index | None), ix.data),
    "index": _Kind(Index, lambda x: (tuple((c, m) for m, c in x.terms),), ([(int, [Var | Index])],), _index),
    "const": _Kind(ex.Const, _of("value", "dtype"), (int | float, DType), ex.const),
    "index_value": _Kind(ex.IndexValue, _of("index"), (Index,), ex.value_of),
    "load": _Kind(ex.Load, _of("stage", "subscripts"), (Stage, [Index]), ex.load),
    "op": _Kind(ex.Apply, _of("dtype", "op", "args"), (DType, str, [Expr]), _op),
    "check": _Kind(
        ex.Check,
        _of("value", "extent", "wrap", "site"),
        (Expr, Index, bool, str),
        lambda value, extent, wrap, site: ex.check(ex.cast(value, I64), extent, wrap, _FOLDER.sub("", site)),
    ),
    "reduce": _Kind(ex.Reduce, _of("combine", "axes", "body", "narrow"), (str, [Var], Expr, DType | None), _reduce),
    "input": _Kind(Input, _of("name", "dtype", "shape", "inout"), (str, DType, [Index], bool), Input),
    "constant": _Kind(Constant, _of("name", "array"), (str, np.ndarray), constant),
    "compute": _Kind(
        Compute,
        _of("name", "axes", "body"),
        (str, [Var], Expr),
        lambda name, axes, body: compute(name, _loops(axes), body),
    ),
    "compute_narrow": _Kind(
        Compute,
        _of("name", "axes", "body", "narrow"),
        (str, [Var], Expr, DType | None),
        lambda name, axes, body, narrow: compute(name, _loops(axes), body, narrow),
    ),
    "scan": _Kind(Scan, _of("name", "dtype", "source", "axis", "combine"), (str, DType, Stage, int, str), _scan),
    "scatter": _Kind(
        Scatter,
        _of("name", "target", "axes", "subscripts", "value", "combine"),
        (str, Stage, [Var], [Index], Expr, str | None),
        _scatter,
    ),
    "scatter_where": _Kind(
        Scatter,
        _of("name", "target", "axes", "subscripts", "value", "combine", "where", "unordered"),
        (str, Stage, [Var], [Index], Expr, str | None, Expr, bool),
        _scatter,
    ),
    "collective": _Kind(
        Collective,
        _of("name", "dtype", "shape", "kind", "source", "peer", "after"),
        (str, DType, [Index], str, Stage | None, int, Collective | None),
        _collective,
    ),
    "guard": _Kind(Guard, lambda x: (x.condition, x.reason, x.error.__name__), (Expr, str, str), _guard),
    "program": _Kind(
        Program,
        lambda x: (x.name, x.inputs, tuple(x.outputs.items()), x.guards, x.dims, x.collective),
        (str, [Input], [(str, Stage)], [Guard], [Var], Collective | None),
        _program,
    ),
    "loop": _Kind(
        Loop, _loop_fields, (str, Var, Index, [Input], [Stage], [Guard], [DataSize], [Stage], int, bool, [Var]), _loop
    ),
    "outcome": _Kind(Outcome, _of("name", "shape", "loop", "number"), (str, [Index], Loop, int), _outcome),
    "data_size": _Kind(DataSize, _of("dim", "source", "most"), (Var, Stage, Index | None), DataSize),
    "program_sizes": _Kind(
        Program,
        lambda x: (x.name, x.inputs, tuple(x.outputs.items()), x.guards, x.dims, x.collective, x.sizes),
        (str, [Input], [(str, Stage)], [Guard], [Var], Collective | None, [DataSize]),
        _program,
    ),
}


def _kinds(records: Iterable[type]) -> dict[str, _Kind]:
    """With a kind for each of these dataclasses. Their fields may change, so only this release can read those."""
    kinds = dict(_KINDS)
    for record in records:
        names = [field.name for field in dataclasses.fields(record) if field.init]
        kinds[record.__name__] = _Kind(record, _of(*names), (object,) * len(names), record)
    return kinds


def _nodes_in(value: Any) -> Iterator[Any]:
    if isinstance(value, tuple | list):
        for item in value:
            yield from _nodes_in(item)
    elif not isinstance(value, int | str | None):
        yield value


def encode(root: Any, records: Iterable[type] = (), lent: Sequence[Array] = ()) -> Section:
    """An array that lies within one of `lent` is not stored, so `decode` must be lent the same ones."""
    # Where several kinds hold one class, the last is written. The others are read from older files.
    kinds = {kind.holds: (name, kind.fields) for name, kind in _kinds(records).items()}
    starts = sorted((address(x), x.nbytes, number) for number, x in enumerate(lent) if x.flags.c_contiguous)
    described: dict[int, tuple[str, tuple[Any, ...]]] = {}

    def describe(value: Any) -> tuple[str, tuple[Any, ...]]:
        if isinstance(value, np.ndarray):
            before = bisect.bisect(starts, (address(value) + 1,))
            for start, size, number in starts[before - 1 : before] if value.flags.c_contiguous else ():
                if (offset := address(value) - start) + value.nbytes <= size:
                    return "lent", (number, offset, dtype_of(value.dtype), value.shape)
            return "array", (dtype_of(value.dtype), value.shape)
        name, fields = kinds[Program if isinstance(value, Program) else type(value)]
        return name, fields(value)

    def in_order(roots: Iterable[Any]) -> list[Any]:
        """Each node once, after those that it refers to."""
        order, seen, stack = [], set(), [(node, False) for node in reversed(list(roots))]
        while stack:
            node, expanded = stack.pop()
            if expanded:
                order.append(node)
            elif id(node) not in seen:
                seen.add(id(node))
                if id(node) not in described:
                    described[id(node)] = describe(node)
                stack += [(node, True), *[(part, False) for part in _nodes_in(described[id(node)][1])][::-1]]
        return order

    def field(value: Any) -> Any:
        if isinstance(value, tuple | list):
            return [field(item) for item in value]
        return value if isinstance(value, int | str | None) else {"node": numbers[id(value)]}

    # The terms of an index are sorted by the age of their atoms. Making those in the same order gives the same code.
    atoms = sorted((x for x in in_order(_nodes_in(root)) if isinstance(x, Var | ix.Data)), key=lambda x: x.key)
    order = in_order([*atoms, *_nodes_in(root)])
    numbers = {id(node): number for number, node in enumerate(order)}
    nodes = [[described[id(node)][0], *field(described[id(node)][1])] for node in order]
    arrays = [node for node in order if described[id(node)][0] == "array"]
    return Section({"nodes": nodes, "root": field(root)}, arrays)


def _fits(value: Any, wanted: Any) -> bool:
    if isinstance(wanted, list):
        return isinstance(value, tuple) and all(_fits(item, wanted[0]) for item in value)
    if isinstance(wanted, tuple):
        return isinstance(value, tuple) and len(value) == len(wanted) and all(map(_fits, value, wanted))
    return isinstance(value, wanted)


def decode(section: Section, records: Iterable[type] = (), lent: Sequence[Array] = ()) -> tuple[Any, list[Array]]:
    """The root, with tuples for lists, and the stored arrays, which lie in the data in the order of their nodes."""
    (data,), start = section.arrays, 0
    nodes: dict[int, Any] = {}
    arrays: list[Array] = []

    def array(dtype: DType, shape: tuple[int, ...]) -> Array:
        nonlocal start
        _require(min(shape, default=0) >= 0, "a size is negative")
        arrays.append(np.ndarray(shape, dtype.numpy, data[start:]))
        start += padded(arrays[-1].nbytes)
        return arrays[-1]

    def part(number: int, offset: int, dtype: DType, shape: tuple[int, ...]) -> Array:
        return np.ndarray(shape, dtype.numpy, lent[number].reshape(-1).view(np.uint8), offset)

    def field(stored: Any) -> Any:
        if isinstance(stored, list):
            return tuple(map(field, stored))
        return nodes[stored["node"]] if isinstance(stored, dict) else stored

    kinds = {name: (kind.types, kind.make) for name, kind in _kinds(records).items()}
    kinds |= {"array": ((DType, [int]), array), "lent": ((int, int, DType, [int]), part)}
    try:
        for name, *stored in section.document["nodes"]:
            _require(name in kinds, f"{name!r} is no kind of node")
            (types, make), fields = kinds[name], field(stored)
            _require(_fits(fields, types), f"these are not the fields of the kind {name}")
            nodes[len(nodes)] = make(*fields)
        return field(section.document["root"]), arrays
    # The constructors of the IR take their arguments on trust, and fail in any of these ways.
    except (ArithmeticError, AssertionError, LookupError, RecursionError, TypeError, ValueError) as error:
        raise Damaged(f"node {len(nodes)} is not valid ({error})") from None
