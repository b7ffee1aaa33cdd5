"""Takes a quantised operand apart: the small integer that differs for each element, and what groups of them share."""

from dataclasses import dataclass

from texpr.ir import expr as ex
from texpr.ir import index as ix
from texpr.ir.dtypes import I8, I32, U8
from texpr.ir.expr import Expr, Load
from texpr.ir.index import Index, Var
from texpr.ir.values import integer_range

_SHORTEST_GROUP = 16  # terms that share a scale; fewer that share a read are packed in one word


def run_of(read: Load, k: Var) -> Index:
    """Returns how many neighbouring terms read the same element."""
    if k not in read.free:
        return k.size
    for run in (call.b for call in read.subscripts[0].calls() if call.op == "//" and call.b.const):
        within = Var("within", run)
        if within not in ex.substitute(read, {k: Var("run") * run + within}).free:
            return run
    return ix.ONE


def weight_reads(value: Expr, k: Var, n: Var) -> list[Load]:
    """Returns the reads that hold the elements of an operand, as opposed to its scales and its tables."""
    reads = (read for read in ex.loads(value) if {k, n} <= read.free and not read.operands())
    return [read for read in reads if (run_of(read, k).const or 1) < _SHORTEST_GROUP]


@dataclass(frozen=True)
class Code:
    """An integer of which `value - bias` has at most `bits` bits."""

    value: Expr
    bits: int
    bias: int

    @property
    def per_byte(self) -> int:
        return 8 // self.bits

    def byte(self, k: Var, number: Var) -> Expr:
        """Returns the byte that holds the codes of some neighbouring terms, the first in its lowest bits."""
        if self.bits == 8 and self.bias == I8.lowest:
            return ex.substitute(ex.cast(self.value, I8), {k: number})
        code = ex.op("sub", ex.cast(self.value, I32), ex.const(self.bias, I32))
        terms = (ix.minimum(number * self.per_byte + place, k.size - 1) for place in range(self.per_byte))
        parts = (ex.op("shl", ex.substitute(code, {k: x}), ex.const(n * self.bits, I32)) for n, x in enumerate(terms))
        return ex.cast(ex.fold("or", parts), U8)

    def unpacked(self, byte: Expr, k: Var) -> Expr:
        """Returns `value` again, from the byte that holds the code of term `k`."""
        if byte.dtype is I8:
            return ex.cast(byte, self.value.dtype)
        code = ex.cast(byte, I32)
        if self.bits < 8:
            shifted = ex.op("shr", code, ex.cast(ex.value_of(k % self.per_byte * self.bits), I32))
            code = ex.op("and", shifted, ex.const((1 << self.bits) - 1, I32))
        return ex.cast(ex.op("add", code, ex.const(self.bias, I32)), self.value.dtype)


def code_of(value: Expr, k: Var, n: Var) -> Code | None:
    """Returns the narrowest integer through which all the weights pass; among equals, the one nearest the result."""
    weights, best = set(weight_reads(value, k, n)), None
    for node in ex.walk(value, scopes=False) if weights else ():
        if node.dtype.is_int and node.dtype.size <= 4 and weights.isdisjoint(ex.walk(value, done={node})):
            low, high = integer_range(node)
            bits = next((bits for bits in (1, 2, 4, 8) if high - low < 1 << bits), None)
            if bits and high <= I32.highest and (best is None or bits <= best.bits):
                best = Code(node, bits, low)
    return best
