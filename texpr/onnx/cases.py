"""Models that cannot be compiled once: a shape comes from an input's values, or a branch from the dims.

Each call answers the questions that the importer asked, and each set of answers gets a compilation.
"""

from collections import OrderedDict
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, TypeAlias

from texpr import forks
from texpr.errors import Unsupported
from texpr.ir import reference
from texpr.ir.expr import Expr
from texpr.ir.program import Program
from texpr.runtime.arguments import Binder, checked, is_array, on_gpu, plain
from texpr.runtime.backend import Backend
from texpr.runtime.module import Module

Question: TypeAlias = str | Expr  # the name of an input, or a condition on the dims
Answers: TypeAlias = Mapping[Question, Any]

_MOST_CASES = 64
_LONGEST = 4096  # elements of an input that shapes depend on


class Undecided(Unsupported):
    def __init__(self, message: str, question: Question = "") -> None:
        super().__init__(message)
        self.question = question


class Cases(Module):
    """`signature` has the inputs and the names of the outputs."""

    def __init__(
        self, signature: Program, first: Undecided, build: Callable[[Answers], Module], rebuild: Callable[[], Module]
    ) -> None:
        self._program, self._build, self._rebuild = signature, build, rebuild
        self._names, self._binder = [stage.name for stage in signature.inputs], Binder(signature)
        self._question, self._why = first.question, str(first)
        self._found: OrderedDict[Hashable, Module | Question] = OrderedDict()  # by the answers so far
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

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        values = self._positional(args, kwargs)
        return self._case(values)(*values)

    def run(
        self, inputs: Mapping[str, Any], out: Mapping[str, Any] | None = None, check: bool = True
    ) -> dict[str, Any]:
        return self._case(self._in_order(inputs)).run(inputs, out, check)

    def _case(self, values: Sequence[Any]) -> Module:
        answers: dict[Question, Any] = {}
        key: tuple[Hashable, ...] = ()
        found: Module | Question = self._question
        while not isinstance(found, Module):
            answer = answers[found] = self._answer(found, values)
            key += (answer if isinstance(answer, bool) else (answer.shape, answer.tobytes()),)
            with self._lock:
                if key not in self._found:
                    try:
                        self._found[key] = self._build(answers)
                    except Undecided as further:
                        self._found[key] = further.question
                self._found.move_to_end(key)
                found = self._found[key]
                if len(self._found) > _MOST_CASES:
                    self._found.popitem(last=False)
        return found

    def _answer(self, question: Question, values: Sequence[Any]) -> Any:
        shapes = [tuple(x.shape if is_array(x) else self._array(n, x).shape) for n, x in enumerate(values)]
        dims = self._binder.bind(shapes)
        if isinstance(question, Expr):
            return reference.holds(question, dims)
        stage, value = self._program.inputs[self._names.index(question)], values[self._names.index(question)]
        if on_gpu(value):
            raise Unsupported(f"{self._program.name}: shapes depend on {question}, so it must be on the host")
        array = plain(checked(value, stage.name, stage.dtype, self._program.name), stage.dtype)
        if array.size > _LONGEST:
            raise Unsupported(f"{self._program.name}: a shape depends on the data in {question}")
        return array.copy()
