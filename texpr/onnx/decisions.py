"""How the importer learns what the model's graph leaves to each call. See `cases` for the calling side."""

from collections.abc import Container

from texpr.dsl import trace
from texpr.dsl.data_sizes import data_size
from texpr.dsl.scalar import Scalar
from texpr.errors import Unsupported, UnusualSize
from texpr.ir import expr as ex
from texpr.ir import index as ix
from texpr.ir import limits
from texpr.ir.dtypes import I64, Array
from texpr.ir.expr import Apply, Const, Expr, Load, Stage
from texpr.ir.index import Index
from texpr.onnx.cases import Oracle, Question, Undecided

_ZERO = ex.const(0, I64)
_REMEDY = "a saved, exported or inlined model needs these dims fixed with dims= (--dim)"


class Decisions:
    """Asks `oracle`, which is None before there is a call. Each `what` names the thing that needs the answer."""

    def __init__(self, oracle: Oracle | None, inputs: Container[Stage] = ()) -> None:
        self.oracle, self.inputs = oracle, inputs  # it can be asked for the values of these
        self.has_assumed = False  # whether it took the usual side of some condition

    def needs_the_run(self, e: Expr) -> bool:
        """Returns whether a value depends on data, on a size from data or on the step of a loop."""
        return ex.contains(e, Load) or not e.free.isdisjoint(trace.current().own_dims)

    def data_size(self, e: Expr) -> Index:
        """Returns a dim that has the value of an integer, or is 0 where that is negative."""
        is_clamped = isinstance(e, Apply) and e.op == "max" and e.args[1] is _ZERO
        value = e if is_clamped else ex.op("max", e, _ZERO)
        found: Index = trace.remembered(value, lambda: data_size(Scalar(value), name="size"))
        return found

    def ask(self, question: Question, what: str) -> Array:
        """Returns the value of an input, or of an expression in the dims."""
        if isinstance(question, Expr) and self.needs_the_run(question):
            raise Unsupported(f"its {what} must follow from constants and shapes, but it depends on data")
        if self.oracle is not None:
            return self.oracle(question)
        if isinstance(question, str):
            raise Undecided(
                f"its {what} comes from the input {question}, so each value is compiled apart; "
                f'fix one with params={{"{question}": ...}} (--param)'
            )
        dims = " and ".join(sorted(var.name for var in question.free))
        raise Undecided(
            f"{dims} may change its {what}, so each case is compiled apart; fix those dims with dims= (--dim)"
        )

    def holds(self, condition: Expr, what: str, usual: bool | None = None) -> bool:
        """Returns whether a condition holds, which the rest of the import may then rely on."""
        condition = ex.Rewriter(facts=trace.current().facts).expr(condition)
        if isinstance(condition, Const):
            return bool(condition.value)
        if usual is not None and self.needs_the_run(condition):
            trace.require(condition if usual else ex.op("not", condition), f"the program assumes this for the {what}")
            return usual
        if self.oracle is None and usual is not None:
            answer, self.has_assumed = usual, True
        else:
            answer = bool(self.ask(condition, what))
        fact = condition if answer else ex.op("not", condition)
        trace.require(fact, f"the program assumes this for the {what}; {_REMEDY}", UnusualSize)
        return answer

    def value(self, e: Expr, what: str) -> int:
        """Returns the value of an integer or a bool, which the rest of the import may then rely on."""
        e = ex.cast(e, I64)
        if isinstance(e, Const):
            return int(e.value)
        answer = int(self.ask(e, what))
        # The model's arithmetic may wrap, but a guard's may not, so huge numbers stay out of the guards.
        fixed = map(ex.value_of, sorted(e.free, key=lambda var: var.name)) if _holds_huge_number(e) else [e]
        for part in fixed:
            is_same = ex.op("eq", part, ex.const(int(self.ask(part, what)), I64))
            trace.require(is_same, f"the program assumes this for the {what}", UnusualSize)
        return answer

    def corrected(self, guess: Index, exact: Expr, what: str) -> Index:
        """Returns an index that equals `exact`, given one that does unless the model's arithmetic rounds or wraps.

        The error has few values, mostly 0 and 1 or -1, so it takes few compilations to cover all sizes.
        """
        exact = ex.cast(exact, I64)
        if self.needs_the_run(exact):
            trace.require(ex.op("eq", exact, ex.value_of(guess)), f"rounding must not change the {what}")
            return guess
        if self.oracle is not None:
            return guess + int(self.oracle(ex.op("sub", exact, ex.value_of(guess))))
        reason = f"the program assumes that rounding and wrapping do not change the {what}; {_REMEDY}"
        trace.require(ex.op("eq", exact, ex.value_of(guess)), reason, UnusualSize)
        return guess


def _holds_huge_number(e: Expr) -> bool:
    nodes = list(ex.walk(e))
    numbers = [node.value for node in nodes if isinstance(node, Const) and node.dtype.is_int]
    numbers += [coefficient for node in nodes for x in node.indices() for _, coefficient in x.terms]
    return any(abs(number) >= limits.COEFFICIENT for number in numbers)


def holds_when_large(x: Index) -> bool:
    """Returns whether `x >= 0` is proved once all of its dims are large."""
    return ix.nonneg(x, tuple(var - (1 << 16) for var in sorted(x.free, key=lambda var: var.name)))
