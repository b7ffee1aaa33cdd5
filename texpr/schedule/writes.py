"""Takes a scatter's node apart again, into its condition, its combiner and its term.

A node holds only a place and a value, so a scatter's value is `branch(where, combine(old, term), old)`. Its formula
reads its target nowhere else, which is how `old` is recognised after the node has been rewritten.
"""

from dataclasses import dataclass

from texpr.ir import expr as ex
from texpr.ir.expr import Apply, Const, Expr, Load
from texpr.ir.primitives import COMBINERS


def _uncast(e: Expr) -> Expr:
    while isinstance(e, Apply) and e.op == "cast":
        e = e.args[0]
    return e


def _is_old(e: Expr, out: Load) -> bool:
    return isinstance(read := _uncast(e), Load) and read.stage is out.stage


@dataclass(frozen=True)
class Write:
    """`out = value` wherever `where` holds."""

    out: Load
    value: Expr
    where: Expr

    @staticmethod
    def of(out: Load, value: Expr) -> "Write":
        if _is_old(value, out):
            return Write(out, value, ex.FALSE)
        choice = _uncast(value)
        if isinstance(choice, Apply) and choice.op == "branch" and _is_old(choice.args[2], out):
            return Write(out, ex.cast(choice.args[1], out.dtype), choice.args[0])
        return Write(out, value, ex.TRUE)

    @property
    def formula(self) -> Expr:
        """The value that `of` takes apart."""
        return ex.op("branch", self.where, self.value, self.out)

    @property
    def combination(self) -> tuple[str, Expr] | None:
        """The combiner and the term, if the value combines a term with the old element."""
        value = _uncast(self.value)
        if not isinstance(value, Apply) or not _is_old(value.args[0], self.out):
            return None
        return next(((combine, value.args[1]) for combine, op in COMBINERS.items() if op == value.op), None)

    def rewritten(self, rewriter: ex.Rewriter) -> "Write":
        out = rewriter.expr(self.out)
        assert isinstance(out, Load)
        return Write(out, rewriter.expr(self.value), rewriter.expr(self.where))

    def when_taken(self) -> "Write":
        """Returns the write without its condition, for code that runs only where that holds."""
        if isinstance(self.where, Const):
            return self
        rewriter = ex.Rewriter()
        rewriter.done[self.where] = ex.TRUE
        return self.rewritten(rewriter)
