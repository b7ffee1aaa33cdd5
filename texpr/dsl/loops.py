"""Loops: `recur`, and the loop that stops on a condition, which imported models use.

A step is traced once, like an op of its own. What it reads of the op around it becomes an input of its body.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import Any

from texpr.dsl import shapes, trace
from texpr.dsl.bounds import direction_of
from texpr.dsl.data_sizes import needed_by
from texpr.dsl.scalar import scalar
from texpr.dsl.tensor import Tensor, outside_op, rounded_stage, tensor
from texpr.errors import InvalidType, InvalidValue, OutOfRange
from texpr.ir import expr as ex
from texpr.ir import index as ix
from texpr.ir.bodies import closed_body
from texpr.ir.dtypes import BOOL
from texpr.ir.expr import Apply, Expr, Stage
from texpr.ir.index import Index, Var
from texpr.ir.program import (
    Constant,
    DataSize,
    Input,
    Loop,
    Outcome,
    Program,
)

# Takes the number of the step and the state. Returns the next state, and then the values to keep.
Step = Callable[[Index, list[Tensor]], Sequence[Any]]


def recur(step: Callable[[Any, Any], Any], initial: Any, extent: Any) -> tuple[Any, Any]:
    """Runs `state, kept = step(t, state)` for each `t` below `extent`, from the initial state.

    Returns the last state, and the kept values stacked along a new first axis. The state and the kept value are each a
    tensor or a tuple of tensors, and the kept value may be None. `step` is traced once, so `extent` may be symbolic.
    """
    if not callable(step):
        raise InvalidType(f"tx.recur takes a function of the step and the state first, not {step!r}")
    if not trace.active():
        raise outside_op("recur")
    starts, kept = _flat(initial), list[Any]()

    def flat_step(t: Index, state: list[Tensor]) -> list[Any]:
        returned = step(scalar(t), _like(initial, state))
        if not isinstance(returned, tuple | list) or len(returned) != 2:
            raise InvalidValue("a step returns two things: the next state, and what to keep of the step, or None")
        if len(_flat(returned[0])) != len(starts):
            raise InvalidValue(f"the state has {len(starts)} tensors, but the step returns {len(_flat(returned[0]))}")
        kept.append(returned[1])
        return [*_flat(returned[0]), *_flat(returned[1])]

    results = counted_loop(flat_step, starts, shapes.extent_of(extent, "the extent of a recurrence"))
    return _like(initial, results[: len(starts)]), _like(kept[0], results[len(starts) :])


def _flat(value: Any) -> list[Any]:
    return list(value) if isinstance(value, tuple | list) else [] if value is None else [value]


def _like(pattern: Any, values: Sequence[Tensor]) -> Any:
    return tuple(values) if isinstance(pattern, tuple | list) else None if pattern is None else values[0]


def counted_loop(step: Step, initial: Sequence[Any], extent: Index, counter: str = "t") -> list[Tensor]:
    """Returns the last state and the kept values of a loop with a known number of steps."""
    starts, t = [rounded_stage(tensor(x)) for x in initial], trace.new_dim(counter)
    states = [Input("state", start.dtype, start.shape) for start in starts]
    body, sources = _body(step, t, states, (extent - 1 - t,))
    _lift_guards(body, t, extent)
    loop = Loop(trace.stage_name("recur"), BOOL, (), t, extent, body, (*starts, *sources), len(starts))
    return _outcomes(loop, [state.shape for state in states])


def stopping_loop(
    step: Step, initial: Sequence[Any], varying: Sequence[Collection[int]], counter: str = "t"
) -> tuple[list[Tensor], Index]:
    """Returns the results of a loop that runs while its first state is true, and its number of steps.

    `varying` has the axes of each state whose sizes may change from step to step.
    """
    starts, t = [rounded_stage(tensor(x)) for x in initial], trace.new_dim(counter)
    if not starts or starts[0].dtype is not BOOL or starts[0].shape:
        raise InvalidType("the first state of a loop that stops must be one bool")
    if len(varying) != len(starts):
        raise InvalidValue(f"the loop has {len(starts)} states, but varying axes for {len(varying)}")

    def with_new_dims(name: str) -> tuple[list[tuple[Index, ...]], list[tuple[int, Var]]]:
        """Returns the shapes of the states with a new dim on each varying axis, and whose each of those is."""
        sizes, made = [list(start.shape) for start in starts], []
        for number, (shape, axes) in enumerate(zip(sizes, varying)):
            for axis in shapes.axis_numbers(list(axes), len(shape)):
                made.append((number, dim := trace.new_dim(name)))
                shape[axis] = ix.index(dim)
        return list(map(tuple, sizes)), made

    inner, changing = with_new_dims("size")
    own = tuple(dim for _, dim in changing)
    body, sources = _body(step, t, [Input("state", x.dtype, shape) for x, shape in zip(starts, inner)], (), own)
    steps, (final, defined) = trace.new_dim("steps"), with_new_dims("length")
    loop = Loop(
        trace.stage_name("repeat"), BOOL, (), t, ix.index(steps), body, (*starts, *sources), len(starts), True, own
    )
    results = _outcomes(loop, final)
    trace.current().sizes += [DataSize(steps, loop), *(DataSize(dim, results[n].stage) for n, dim in defined)]
    return results, loop.extent


def _outcomes(loop: Loop, final: Sequence[tuple[Index, ...]]) -> list[Tensor]:
    outputs, inner = list(loop.body.outputs.values()), {loop.step, *loop.varying, *(s.dim for s in loop.body.sizes)}
    for stage in outputs[loop.states :]:
        if any(not size.free.isdisjoint(inner) for size in stage.shape):
            raise InvalidValue(
                f"the kept values are stacked, so the shape of {stage!r} cannot change from step to step"
            )
    sizes = [*final, *((loop.extent, *stage.shape) for stage in outputs[loop.states :])]
    names = (f"{loop.name}.{'last' if number < loop.states else 'kept'}" for number in range(len(outputs)))
    return [
        Tensor(Outcome(name, x.dtype, shape, loop, n)) for n, (name, x, shape) in enumerate(zip(names, outputs, sizes))
    ]


def _body(
    step: Step, t: Var, states: list[Input], facts: ix.Facts, varying: Collection[Var] = ()
) -> tuple[Program, list[Stage]]:
    """Traces a step. Returns its program, and the stages of the op around it that its further inputs stand for."""
    first = ex.next_serial()
    with trace.stepping(facts, (t,)) as state:
        outputs = [rounded_stage(tensor(x)) for x in step(ix.index(t), list(map(Tensor, states)))]
        if not outputs:
            raise InvalidValue("a loop needs a state, or a value to keep")
        for old, new in zip(states, outputs):
            reason = f"the state is {old.dtype}{shapes.show(old.shape)}, but the step makes it {new.dtype}"
            reason += shapes.show(new.shape)
            if new.dtype is not old.dtype:
                raise InvalidType(f"{reason}; give the initial state that type, or convert with tx.cast")
            if len(new.shape) != len(old.shape):
                raise InvalidValue(reason)
            for before, after in zip(old.shape, new.shape):
                if before.var not in varying:
                    trace.require_equal(before, after, reason)
        guards, sizes = needed_by(outputs, state)

    def is_outside(stage: Stage) -> bool:
        return stage.serial < first or isinstance(stage, Constant | Input)

    return closed_body(state.op, states, outputs, is_outside, guards, sizes)


def _lift_guards(body: Program, t: Var, extent: Index) -> None:
    """Makes the guards of a step guards of the op, where that is possible. The host checks the others at each step."""
    inner = {size.dim for size in body.sizes}
    for guard in body.guards:
        if guard.condition.free.isdisjoint(inner) and holds_between_ends(guard.condition, t):
            ends = [ex.substitute(guard.condition, {t: end}) for end in (ix.ZERO, extent - 1)]
            condition = ends[0] if ends[0] is ends[1] else ex.op("and", *ends)
            if t in guard.condition.free or guard.error is OutOfRange:  # nothing is read if there is no step
                condition = ex.op("or", condition, ex.compare("eq", extent, 0))
            trace.restate(replace(guard, condition=condition))


def holds_between_ends(condition: Expr, t: Var) -> bool:
    """Returns whether a condition that holds at two steps is sure to hold at all between them."""
    if t not in condition.free:
        return True
    if not isinstance(condition, Apply):
        return False
    if condition.op in ("and", "or"):
        is_convex = condition.op == "and" or any(t not in arg.free for arg in condition.args)
        return is_convex and all(holds_between_ends(arg, t) for arg in condition.args)
    a, b = (ex.plain_index(condition.args[side]) for side in (0, -1))
    return condition.op in ("lt", "le", "eq") and a is not None and b is not None and direction_of(b - a, t) is not None
