"""How the importer learns what the model's graph leaves to each call. See `cases` for the calling side."""

from texpr.dsl import trace
from texpr.errors import UnusualSize
from texpr.ir import expr as ex
from texpr.ir import index as ix
from texpr.ir import limits
from texpr.ir.dtypes import I64, Array
from texpr.ir.expr import Const, Expr
from texpr.ir.index import Index
from texpr.onnx.cases import Oracle, Question, Undecided

_REMEDY = "a saved, exported or inlined model needs these dims fixed with dims= (--dim)"


class Decisions:
    """Asks `oracle`, which is None before there is a call. Each `what` names the thing that needs the answer."""

    def __init__(self, oracle: Oracle | None) -> None:
        self.oracle = oracle
        self.has_assumed = False  # whether it took the usual side of some condition

    def ask(self, question: Question, what: str) -> Array:
        """Returns the value of an input, or of an expression in the dims."""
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
