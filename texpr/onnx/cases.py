"""Models that one compilation cannot serve, because a shape, a rank or a branch depends on the call.

The importer asks questions: for the value of an input, or of an expression in the dims. A call answers them, and each
set of answers gets a compilation. A question with a usual answer does not wait for a call: the model is compiled for
that answer behind a guard, and only a call that fails the guard is compiled apart.
"""

from collections import OrderedDict
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from texpr import forks
from texpr.errors import Unsupported, UnusualSize
from texpr.ir import reference
from texpr.ir.dtypes import Array
from texpr.ir.expr import Expr
from texpr.ir.program import Program, compute
from texpr.runtime.arguments import Binder, Shape, checked, is_array, on_gpu, plain
from texpr.runtime.backend import Backend
from texpr.runtime.module import Module

Question: TypeAlias = str | Expr  # the name of an input, or an expression in the dims
Oracle: TypeAlias = Callable[[Question], Array]  # answers questions about one call

_MOST_CASES = 64
_MOST_SHAPES = 512
_LONGEST = 4096  # elements of an input that shapes depend on


class Undecided(Unsupported):
    """The importer has a question that only a call can answer."""


def _shapes(module: Module, values: Sequence[Any]) -> tuple[Shape, ...]:
    return tuple([tuple((x if is_array(x) else module._array(n, x)).shape) for n, x in enumerate(values)])


def _key(answer: Array) -> Hashable:
    return answer.shape, answer.tobytes()


class Cases(Module):
    """Compiles a model for each set of answers. `signature` has the inputs and the names of the outputs."""

    def __init__(
        self, signature: Program, why: str, build: Callable[[Oracle], Module], rebuild: Callable[[], Module]
    ) -> None:
        self._program, self._why, self._build, self._rebuild = signature, why, build, rebuild
        self._names, self._binder = [stage.name for stage in signature.inputs], Binder(signature)
        self._found: OrderedDict[tuple[tuple[Question, Hashable], ...], Module] = OrderedDict()
        self._by_shapes: dict[tuple[Shape, ...], Module] = {}  # the cases that asked only about the dims
        self._lock = forks.lock()

    @property
    def _backend(self) -> Backend:
        raise Unsupported(self._why)

    @property
    def _weight_bytes(self) -> int:
        return 0  # nothing is compiled yet

    @property
    def outputs(self) -> dict[str, str]:
        return dict.fromkeys(self._program.outputs, "?")

    def _run(self, values: Sequence[Any], out: Mapping[str, Any], check: bool) -> list[Any]:
        shapes = _shapes(self, values)
        return (self._by_shapes.get(shapes) or self._case(values, shapes))._run(values, out, check)

    def _case(self, values: Sequence[Any], shapes: tuple[Shape, ...]) -> Module:
        """Returns the module whose questions this call answers alike, and compiles one if there is none."""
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
            matches = (case for case in self._found if all(_key(answer(q)) == key for q, key in case))
            if (case := next(matches, None)) is None:
                module = self._build(oracle)
                case = tuple(asked.items())
                self._found[case] = module
            self._found.move_to_end(case)
            if len(self._found) > _MOST_CASES:
                self._found.popitem(last=False)
                self._by_shapes.clear()
            if len(self._by_shapes) >= _MOST_SHAPES:
                self._by_shapes.clear()
            if all(isinstance(question, Expr) for question, _ in case):
                self._by_shapes[shapes] = self._found[case]
            return self._found[case]

    def _input(self, name: str, values: Sequence[Any]) -> Array:
        stage, value = self._program.inputs[self._names.index(name)], values[self._names.index(name)]
        if on_gpu(value):
            raise Unsupported(f"{self._program.name}: shapes depend on {name}, so it must be on the host")
        array = plain(checked(value, stage.name, stage.dtype, self._program.name), stage.dtype)
        if array.size > _LONGEST:
            raise Unsupported(f"{self._program.name}: a shape depends on the data in {name}")
        return array.copy()


class UsualCase(Module):
    """The module that was compiled for the usual answers. It hands calls with other answers to `others`."""

    def __init__(self, usual: Module, others: Callable[[], Cases]) -> None:
        vars(self).update(vars(usual))
        self._usual, self._make_others = usual, others
        self._others: Cases | None = None  # made when it is needed, since a cached model starts without onnx

    def _run(self, values: Sequence[Any], out: Mapping[str, Any], check: bool) -> list[Any]:
        if self._others is None or _shapes(self, values) not in self._others._by_shapes:
            try:
                return super()._run(values, out, check)
            except UnusualSize:
                self._others = self._others or self._make_others()
        return self._others._run(values, out, check)

    def __reduce__(self) -> tuple[Any, ...]:
        return UsualCase, (self._usual, self._make_others)
