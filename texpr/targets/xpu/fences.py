"""Puts a fence wherever a buffer changes hands between transfers, vector code and scalar code, and nowhere else.

The analysis follows which uses of which buffers no fence has covered yet, along every path.
"""

import enum
from collections.abc import Callable, Iterator, Mapping, Sequence

from texpr.codegen import loop
from texpr.codegen.loop import Statement, lanes_of, with_blocks, without
from texpr.codegen.tile import Buffer, buffer_of
from texpr.ir import index as ix
from texpr.ir.expr import Load
from texpr.ir.index import Facts

FENCE = "mfence"
SWAP = "tx_swap"  # of two buffers' places
CLAIM = "claim"  # not printed: it starts a batch of transfers into a buffer, none of which overlap


class Use(enum.Enum):
    SCALAR_LOAD, VECTOR_LOAD, SCALAR_STORE, VECTOR_STORE, IN, OUT, CLAIM, GLOBAL_READ, GLOBAL_WRITE = range(9)


_STORES = {Use.SCALAR_STORE, Use.VECTOR_STORE}
# The earlier uses that each must wait for.
_WAITS = {
    Use.SCALAR_LOAD: {Use.VECTOR_STORE, Use.IN},
    Use.VECTOR_LOAD: {Use.SCALAR_STORE, Use.IN},
    Use.SCALAR_STORE: {Use.VECTOR_STORE, Use.IN, Use.OUT},
    Use.VECTOR_STORE: {Use.SCALAR_STORE, Use.IN, Use.OUT},
    Use.CLAIM: {Use.SCALAR_LOAD, Use.VECTOR_LOAD, *_STORES, Use.IN, Use.OUT},
    Use.IN: {Use.SCALAR_LOAD, Use.VECTOR_LOAD, *_STORES, Use.OUT},
    Use.OUT: {*_STORES, Use.IN},
    Use.GLOBAL_READ: {Use.GLOBAL_WRITE},
    Use.GLOBAL_WRITE: {Use.GLOBAL_READ},
}

Pending = frozenset[tuple[Buffer, Use]]
_NOTHING: Pending = frozenset()


def _uses(step: Statement) -> Iterator[tuple[Buffer, Use]]:
    """A single element of global memory moves through a helper, which has fences of its own."""
    if isinstance(step, loop.Read) and buffer_of(step.address).local:
        yield buffer_of(step.address), Use.VECTOR_LOAD if step.result.lanes > 1 else Use.SCALAR_LOAD
    elif isinstance(step, loop.Write) and buffer_of(step.address).local:
        yield buffer_of(step.address), Use.VECTOR_STORE if lanes_of(step.value) > 1 else Use.SCALAR_STORE
    elif isinstance(step, loop.Call):
        match [buffer_of(arg) for arg in step.args if isinstance(arg, Load)]:
            case [target]:
                yield target, Use.CLAIM
            case [source, target]:
                yield source, Use.OUT if source.local else Use.GLOBAL_READ
                yield target, Use.IN if target.local else Use.GLOBAL_WRITE
            case [sums, scalars, vectors]:  # of a product
                yield from ((sums, Use.VECTOR_LOAD), (sums, Use.VECTOR_STORE))
                yield from ((scalars, Use.SCALAR_LOAD), (vectors, Use.VECTOR_LOAD))


def _is_call(step: Statement, name: str) -> bool:
    return isinstance(step, loop.Call) and step.name == name


class _Fences:
    def __init__(self, overlap: Callable[[Buffer, Buffer], bool], twins: Mapping[Buffer, Buffer], facts: Facts) -> None:
        self.overlap, self.twins, self.facts = overlap, twins, facts
        self.known: dict[tuple[int, Pending], tuple[Statement, Pending | None]] = {}

    def through(self, body: Sequence[Statement], pending: Pending | None) -> Pending | None:
        """What is pending after a block, or None if it lacks a fence."""
        for step in body:
            if pending is None:
                break
            if (id(step), pending) not in self.known:
                self.known[id(step), pending] = step, self._after(step, pending)
            pending = self.known[id(step), pending][1]
        return pending

    def _after(self, step: Statement, pending: Pending) -> Pending | None:
        if isinstance(step, loop.If):
            a, b = self.through(step.body, pending), self.through(step.otherwise, pending)
            return None if a is None or b is None else a | b
        if isinstance(step, loop.Loop):
            entering = pending
            while (left := self.through(step.body, entering)) is not None:
                if left <= entering or self._runs_once(step):
                    return left if ix.nonneg(step.stop - step.start - 1, self.facts) else left | pending
                entering |= left
            return None
        if _is_call(step, FENCE):
            return _NOTHING
        if isinstance(step, loop.Call) and step.name == SWAP:
            return self._swapped(pending, step.args[0])
        if isinstance(step, loop.Place):  # twins start again from their first places, whichever they had
            return pending | self._swapped(pending, step.buffer)
        uses = set(_uses(step))
        for target, use in uses:
            if any(earlier in _WAITS[use] and self.overlap(target, other) for other, earlier in pending):
                return None
        return pending | uses

    def _swapped(self, pending: Pending, first: object) -> Pending:
        if not isinstance(first, Buffer) or first not in self.twins:
            return pending
        other = {first: self.twins[first], self.twins[first]: first}
        return frozenset((other.get(target, target), use) for target, use in pending)

    def _runs_once(self, step: loop.Loop) -> bool:
        return ix.nonneg(step.start + step.step - step.stop, self.facts)

    def placed(self, body: Sequence[Statement], repeats: bool = False) -> list[Statement]:
        """Inner blocks come first. A fence for what precedes a block goes ahead of it, and not into its loop."""
        steps: list[Statement] = []
        for step in body:
            again = isinstance(step, loop.Loop) and not self._runs_once(step)
            steps.append(with_blocks(step, lambda block, again=again: self.placed(block, again)))  # type: ignore[misc]
        entering = _NOTHING
        while True:
            pending, position = entering, 0
            while position < len(steps):
                after = self.through(steps[position : position + 1], pending)
                if after is None:
                    assert pending, "a block that has its own fences lacks one"
                    step = steps[position]
                    if position and isinstance(step, loop.If) and isinstance(steps[position - 1], loop.Compute):
                        position -= 1  # a test stays next to its block
                    steps.insert(position, loop.Call(FENCE, ()))
                pending, position = _NOTHING if after is None else after, position + 1
            if not repeats or pending <= entering:
                return steps
            entering |= pending

    def is_complete(self, body: Sequence[Statement]) -> bool:
        left = self.through(body, _NOTHING)
        return left is not None and not any(use in (Use.IN, Use.OUT) for _, use in left)


def place_fences(
    body: Sequence[Statement], overlap: Callable[[Buffer, Buffer], bool], twins: Mapping[Buffer, Buffer], facts: Facts
) -> list[Statement]:
    fences = _Fences(overlap, twins, facts)
    result = [*fences.placed(body), loop.Call(FENCE, ())]
    # A fence that was put in later may have made an earlier one needless.
    for fence in [step for step in loop.statements(result) if _is_call(step, FENCE)][::-1]:
        fewer = _dropping(result, fence)
        result = fewer if fences.is_complete(fewer) else result
    return without(result, lambda step: _is_call(step, CLAIM))


def _dropping(body: Sequence[Statement], fence: Statement) -> list[Statement]:
    """Blocks that do not hold the fence stay the same objects, so what is known of them is used again."""

    def changed(step: Statement) -> Statement:
        holds = any(inner is fence for inner in loop.statements([step]))
        return with_blocks(step, lambda block: _dropping(block, fence)) if holds else step

    return [changed(step) for step in body if step is not fence]
