"""Models that one compilation cannot serve, because a shape, a rank or a branch depends on the call.

The importer asks questions: for the value of an input, or of an expression in the dims. A call answers them, and each
set of answers gets a compilation. A question with a usual answer does not wait for a call: the model is compiled for
that answer behind a guard, and only a call that fails the guard is compiled apart.
"""

from collections import OrderedDict
from collections.abc import Callable, Hashable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from texpr import forks
from texpr.errors import Unsupported, UnusualSize
from texpr.ir import reference
from texpr.ir.dtypes import Array
from texpr.ir.expr import Expr
from texpr.ir.index import Var
from texpr.ir.program import Program, compute
from texpr.runtime.arguments import Binder, Shape, shapes_of
from texpr.runtime.artifact import Artifact, Call
from texpr.runtime.backend import Backend
from texpr.runtime.calls import host_input
from texpr.runtime.cards import place_of
from texpr.runtime.counters import RunCounters

Question: TypeAlias = str | Expr  # the name of an input, or an expression in the dims
Oracle: TypeAlias = Callable[[Question], Array]  # answers questions about one call

_MOST_CASES = 64
_MOST_SHAPES = 512
_LONGEST = 4096  # elements of an input that shapes depend on


class Undecided(Unsupported):
    """The importer has a question that only a call can answer."""


def _key(answer: Array) -> Hashable:
    return answer.shape, answer.tobytes()


class Cases(Artifact):
    """Compiles a model for each set of answers. `signature` has the inputs and the names of the outputs."""

    def __init__(
        self, signature: Program, why: str, build: Callable[[Oracle], Artifact], rebuild: Callable[[], "Cases"]
    ) -> None:
        self.program, self._why, self._build, self._rebuild = signature, why, build, rebuild
        self._names, self._binder = [stage.name for stage in signature.inputs], Binder(signature)
        self.found: OrderedDict[tuple[tuple[Question, Hashable], ...], Artifact] = OrderedDict()
        self._by_shapes: dict[tuple[Shape, ...], Artifact] = {}  # the cases that asked only about the dims
        self._lock = forks.lock()
        self._last: Artifact | None = None  # the case that ran last

    @property
    def call(self) -> Call:
        return self._run

    @property
    def backend(self) -> Backend:
        raise Unsupported(self._why)

    @property
    def counters(self) -> RunCounters | None:
        return None if self._last is None else self._last.counters

    @property
    def output_types(self) -> dict[str, str]:
        return dict.fromkeys(self.program.outputs, "?")

    def export(self, folder: Path, machines: Sequence[str], glue: Sequence[str]) -> None:
        raise Unsupported(self._why)

    def save(self, path: Path, native: bool) -> None:
        raise Unsupported(self._why)

    def __reduce__(self) -> tuple[Any, ...]:
        return self._rebuild, ()

    def knows(self, values: Sequence[Any]) -> bool:
        """Returns whether it has a case for inputs of these shapes, whatever their values."""
        return shapes_of(self.program, values) in self._by_shapes

    def _run(self, values: Sequence[Any], out: Mapping[str, Any], check: bool) -> Sequence[Any]:
        shapes = shapes_of(self.program, values)
        self._last = case = self._by_shapes.get(shapes) or self._case(values, shapes)
        return case.call(values, out, check)

    def _case(self, values: Sequence[Any], shapes: tuple[Shape, ...]) -> Artifact:
        """Returns the case whose questions this call answers alike, and compiles one if there is none."""
        dims = self._binder.bind(shapes)
        answers: dict[Question, Array] = {}
        asked: dict[Question, Hashable] = {}

        def answer(question: Question) -> Array:
            if question not in answers:
                answers[question] = (
                    np.asarray(reference.evaluate_stage(compute("answer", (), question), {}, dims))
                    if isinstance(question, Expr)
                    else self._input(question, values)
                )
            return answers[question]

        def oracle(question: Question) -> Array:
            asked[question] = _key(answer(question))
            return answer(question)

        with self._lock:
            matches = (case for case in self.found if all(_key(answer(q)) == key for q, key in case))
            if (case := next(matches, None)) is None:
                built = self._build(oracle)
                case = tuple(asked.items())
                self.found[case] = built
            self.found.move_to_end(case)
            if len(self.found) > _MOST_CASES:
                self.found.popitem(last=False)
                self._by_shapes.clear()
            if len(self._by_shapes) >= _MOST_SHAPES:
                self._by_shapes.clear()
            if all(isinstance(question, Expr) for question, _ in case):
                self._by_shapes[shapes] = self.found[case]
            return self.found[case]

    def _input(self, name: str, values: Sequence[Any]) -> Array:
        number = self._names.index(name)
        if place_of(values[number]):
            raise Unsupported(f"{self.program.name}: shapes depend on {name}, so it must be on the host")
        array = host_input(self.program, number, values[number])
        if array.size > _LONGEST:
            raise Unsupported(f"{self.program.name}: a shape depends on the data in {name}")
        return array.copy()


class UsualCase(Artifact):
    """The artifact that was compiled for the usual answers. It hands calls with other answers to `others`."""

    def __init__(self, usual: Artifact, make_others: Callable[[], Cases]) -> None:
        self.program, self.launcher, self.weight_bytes = usual.program, usual.launcher, usual.weight_bytes
        self._usual, self._run_usual, self._make_others = usual, usual.call, make_others
        self.others: Cases | None = None  # made when it is needed, since a cached model starts without onnx
        self._last = usual  # whichever ran last

    @property
    def call(self) -> Call:
        return self._run

    @property
    def backend(self) -> Backend:
        return self._usual.backend

    @property
    def parts(self) -> list[Artifact]:
        return self._usual.parts

    @property
    def outline(self) -> str:
        return self._usual.outline

    def parts_at(self, dims: Mapping[Var, int]) -> list[tuple[Artifact, Mapping[Var, int]]]:
        return self._usual.parts_at(dims)

    def parts_called(self, values: Sequence[Any]) -> list[tuple[Artifact, Sequence[Any]]]:
        return self._usual.parts_called(values)

    @property
    def counters(self) -> RunCounters | None:
        return self._last.counters

    def export(self, folder: Path, machines: Sequence[str], glue: Sequence[str]) -> None:
        self._usual.export(folder, machines, glue)

    def save(self, path: Path, native: bool) -> None:
        self._usual.save(path, native)

    def __reduce__(self) -> tuple[Any, ...]:
        return UsualCase, (self._usual, self._make_others)

    def _run(self, values: Sequence[Any], out: Mapping[str, Any], check: bool) -> Sequence[Any]:
        if self.others is None or not self.others.knows(values):
            try:
                self._last = self._usual
                return self._run_usual(values, out, check)
            except UnusualSize:
                self.others = self.others or self._make_others()
        self._last = self.others
        return self.others.call(values, out, check)
