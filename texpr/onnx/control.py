"""Converters for If, Loop and Scan.

A loop whose number of steps is known ahead, and whose state keeps its shape, is a recurrence. Any other loop stops on a
condition that the host reads. A branch on data is such a loop of one step or none, unless both sides are cheap and
safe.
"""

from collections.abc import Sequence
from typing import Any

from texpr import ops
from texpr.dsl import functions as fn
from texpr.dsl import shapes, trace
from texpr.dsl.loops import counted_loop, stopping_loop
from texpr.dsl.scalar import scalar
from texpr.dsl.tensor import Tensor, define, tensor
from texpr.errors import InvalidType, InvalidValue, ParseError, Unsupported
from texpr.graph.state import has_checks
from texpr.ir import expr as ex
from texpr.ir import index as ix
from texpr.ir.dtypes import BOOL, I64
from texpr.ir.expr import Reduce
from texpr.ir.index import Index
from texpr.ir.program import Compute, Constant, toposort
from texpr.onnx.cases import Undecided
from texpr.onnx.graphs import Graph
from texpr.onnx.node import Node, converts
from texpr.onnx.sizes import condition_of
from texpr.onnx.values import Known, TensorList, Value, as_tensor, known, known_sizes

_MOST_UNROLLED = 256  # steps of a loop that works on a sequence other than by appending


@converts("If")
def _if(node: Node) -> Any:
    branches = node.attribute("then_branch"), node.attribute("else_branch")
    value = node.value(0)
    if ix.product(value.dims).const not in (1, None):
        raise ParseError("its condition must be one bool")
    is_of_dims = isinstance(value, Known) and not node.decisions.needs_the_run(node.expressions(0, "condition")[0])
    if not is_of_dims:
        try:
            return _on_data(node, node.tensor(0).reshape(()).astype(BOOL), branches)
        except (InvalidValue, Unsupported) as error:
            # Branches that cannot both be valid, or that differ in rank, are compiled apart for each value.
            if isinstance(error, Undecided) or not node.can_ask(0):
                raise
    (condition,) = node.expressions(0, "condition", asks=True)
    holds = node.decisions.holds(condition_of(condition, node.decisions, "branch"), "branch")
    return node.run(branches[not holds], [])


def _on_data(node: Node, condition: Tensor, branches: Sequence[Graph]) -> list[Any]:
    tried, is_plain, inner = [], True, set[ix.Var]()
    for branch in branches:
        first = ex.next_serial()
        with trace.stepping() as state:
            tried.append(list(map(as_tensor, node.run(branch, []))))
        own = [stage for stage in toposort(x.stage for x in tried[-1]) if stage.serial > first]
        is_plain &= not state.guards and not state.sizes and all(map(_is_cheap, own))
        inner.update(size.dim for size in state.sizes)
    pairs = list(zip(*tried))
    if len(tried[0]) != len(tried[1]) or any(a.dtype is not b.dtype for a, b in pairs):
        raise InvalidType("its branches must give as many outputs, and of the same types")
    if ranks := [(a, b) for a, b in pairs if a.ndim != b.ndim]:
        raise Unsupported(f"data decides between {ranks[0][0]!r} and {ranks[0][1]!r}, which differ in rank")
    varying = [
        [axis for axis, (m, n) in enumerate(zip(a.dims, b.dims)) if m is not n or not m.free.isdisjoint(inner)]
        for a, b in pairs
    ]
    if is_plain and not any(varying):
        return [fn.where(condition, a, b) for a, b in pairs]
    results = [
        ops.zeros([0 if axis in axes else size for axis, size in enumerate(x.dims)], x.dtype)
        for x, axes in zip(tried[0], varying)
    ]
    for branch, runs in zip(branches, (condition, ~condition)):

        def step(*_: Any) -> list[Any]:
            return [False, *map(as_tensor, node.run(branch, []))]

        (_, *results), _ = stopping_loop(step, [runs, *results], [[], *varying], "branch")
    return results


def _is_cheap(stage: ex.Stage) -> bool:
    is_map = not isinstance(stage, Compute) or not ex.contains(stage.body, Reduce)
    return is_map and not has_checks(stage) and isinstance(stage, Compute | Constant)


class _Uncounted(Exception):
    """A trace of a loop's body has shown that it needs a more general kind of loop."""


class _Loop:
    def __init__(self, node: Node) -> None:
        self.node, self.body, self.starts = node, node.attribute("body"), node.inputs[2:]
        if len(self.body.inputs) != len(node.inputs) or len(self.body.outputs) <= len(self.starts):
            raise ParseError("its body does not fit its inputs")
        self.tensors = [as_tensor(x) for x in self.starts if x is not None and not isinstance(x, TensorList)]
        self.varying = [set[int]() for _ in self.tensors]
        self.outer_dims = set(trace.current().own_dims)
        self.appends: list[int] = []  # how many items a step adds to each sequence

    def step(self, t: Index, state: Sequence[Tensor]) -> tuple[Value, list[Tensor], list[Tensor]]:
        """Returns whether to go on, the next state, and what to keep: new items of sequences, and scan outputs."""
        given = iter(state)
        carried = [TensorList((), is_open=True) if isinstance(x, TensorList) else next(given) for x in self.starts]
        go_on, *results = self.node.run(self.body, [known_sizes(t), known(True), *carried])
        lists = [new for old, new in zip(self.starts, results) if isinstance(old, TensorList)]
        if not all(isinstance(new, TensorList) and new.is_open for new in lists):
            raise Unsupported("a loop whose number of steps is not fixed can only append to a sequence")
        added = [new.items for new in lists if isinstance(new, TensorList)]
        self.appends = list(map(len, added))
        following = [as_tensor(new) for old, new in zip(self.starts, results) if not isinstance(old, TensorList)]
        before, facts = sum(map(len, self.varying)), trace.current().facts
        for axes, old, new in zip(self.varying, state, following):
            axes.update(axis for axis, (m, n) in enumerate(zip(old.dims, new.dims)) if not ix.equal(m, n, facts))
        if sum(map(len, self.varying)) > before:
            raise _Uncounted
        kept = [*(item for items in added for item in items), *results[len(self.starts) :]]
        inner = trace.current().own_dims - self.outer_dims
        if changing := [x for x in map(as_tensor, kept) if any(not size.free.isdisjoint(inner) for size in x.dims)]:
            raise Unsupported(f"the shape of what it collects, {changing[0]!r}, may change from step to step")
        return go_on, following, list(map(as_tensor, kept))

    def counted(self) -> list[Tensor]:
        node = self.node
        if not node.has(0):
            raise _Uncounted
        (most,) = node.expressions(0, "number of steps", asks=False)
        (starts,) = node.expressions(1, "condition", asks=False) if node.has(1) else [ex.TRUE]
        count = ex.op(
            "select", ex.cast(starts, BOOL), ex.op("max", ex.cast(most, I64), ex.const(0, I64)), ex.const(0, I64)
        )
        if isinstance(count, ex.Const) and count.value >= I64.highest // 2:  # which exporters write for "no limit"
            raise _Uncounted

        def step(t: Index, state: list[Tensor]) -> list[Any]:
            go_on, following, kept = self.step(t, state)
            if node.has(1) and not (isinstance(go_on, Known) and not go_on.is_symbolic and go_on.array.all()):
                raise _Uncounted
            return [*following, *kept]

        return counted_loop(step, self.tensors, node.size_of(count, "number of steps"))

    def stopping(self) -> list[Tensor]:
        node = self.node
        most = node.single(0)

        def goes_on(condition: Any, t: Index) -> Any:
            holds = as_tensor(condition).reshape(()).astype(BOOL) if node.has(1) else tensor(True)
            return holds if most is None else holds & (most > scalar(t))

        def step(t: Index, state: list[Tensor]) -> list[Any]:
            go_on, following, kept = self.step(t, state[1:])
            return [goes_on(go_on, t + 1), *following, *kept]

        if most is None and not node.has(1):
            raise InvalidValue("it has neither a number of steps nor a condition, so it would never end")
        while True:
            try:
                starts = [goes_on(node.inputs[1], ix.ZERO), *self.tensors]
                return stopping_loop(step, starts, [[], *map(sorted, self.varying)])[0][1:]
            except _Uncounted:
                continue

    def outputs(self, results: list[Tensor]) -> list[Any]:
        last, kept, counts = iter(results), iter(results[len(self.tensors) :]), iter(self.appends)

        def extended(start: TensorList) -> TensorList:
            added = [next(kept) for _ in range(next(counts))]
            return (
                start.with_stack(ops.stack(added, 1).reshape(-1, *added[0].dims[1:]) if added[1:] else added[0])
                if added
                else start
            )

        return [*[extended(x) if isinstance(x, TensorList) else next(last) for x in self.starts], *kept]


def _unrolled(node: Node) -> list[Any] | None:
    """Returns the outputs of a short loop over sequences, whose items may then differ in shape."""
    fixed = [x for x in node.inputs[:2] if isinstance(x, Known) and not x.is_symbolic]
    if (
        not node.has(0)
        or len(fixed) < 1 + node.has(1)
        or not 0 < (count := int(fixed[0].array.flat[0])) <= _MOST_UNROLLED
    ):
        return None
    go_on, carried, kept = node.inputs[1] or known(True), node.inputs[2:], list[Any]()
    for number in range(count):
        if node.has(1) and not (isinstance(go_on, Known) and not go_on.is_symbolic and go_on.array.all()):
            return None
        go_on, *results = node.run(node.attribute("body"), [known(number), known(True), *carried])
        carried, kept = results[: len(carried)], [*kept, results[len(carried) :]]
    return [*carried, *(ops.stack(list(map(as_tensor, each))) for each in zip(*kept))]


@converts("Loop")
def _loop(node: Node) -> Any:
    if any(isinstance(x, TensorList) for x in node.inputs) and (outputs := _unrolled(node)) is not None:
        return outputs
    loop = _Loop(node)
    try:
        return loop.outputs(loop.counted())
    except _Uncounted:
        return loop.outputs(loop.stopping())


@converts("Scan")
def _scan(node: Node) -> Any:
    if node.opset < 9:
        raise Unsupported("Scan is supported from opset 9")
    body, count = node.attribute("body"), node.attribute("num_scan_inputs")
    states = len(node.inputs) - count
    if count < 1 or states < 0 or len(body.inputs) != len(node.inputs) or len(body.outputs) < states:
        raise ParseError("its body does not fit its inputs")
    given = list(map(node.tensor, range(len(node.inputs))))

    def settings(side: str, number: int) -> list[tuple[int, int]]:
        axes, directions = (node.attribute(f"scan_{side}_{name}", [0] * number) for name in ("axes", "directions"))
        if not len(axes) == len(directions) == number:
            raise ParseError(f"it needs an axis and a direction for each of its {number} scan {side}s")
        return list(zip(axes, directions))

    lines = []
    for x, (axis, is_reversed) in zip(given[states:], settings("input", count)):
        axis = shapes.axis_number(axis, x.ndim)
        turned = x.transpose([axis, *(other for other in range(x.ndim) if other != axis)])
        lines.append(ops.flip(turned, 0) if is_reversed else turned)
        trace.require_equal(lines[0].dims[0], turned.dims[0], "its scan inputs must have one length")

    def step(t: Index, state: list[Tensor]) -> list[Any]:
        rows = [define("row", x.dims[1:], lambda p: x.at([t, *p])) for x in lines]
        return list(map(as_tensor, node.run(body, [*state, *rows])))

    results = counted_loop(step, given[:states], lines[0].dims[0])
    for number, (axis, is_reversed) in enumerate(settings("output", len(results) - states), states):
        y = ops.flip(results[number], 0) if is_reversed else results[number]
        order = list(range(1, y.ndim))
        order.insert(shapes.axis_number(axis, y.ndim), 0)
        results[number] = y.transpose(order)
    return results
