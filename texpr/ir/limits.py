"""Limits far above real use. They keep the compiler within Python's stack, and the reference within NumPy's ranks."""

from texpr.errors import Unsupported

AXES = 16  # of a tensor
INDICES = 32  # in scope at once: a stage's axes, and those of the reductions around a term
NESTING = 100  # of brackets in text, and of reductions, choices, subscripts, quotients, minima and maxima in a formula
CALLS = 32  # of ops in text that call each other
ELEMENTS = 1 << 56  # the product of a tensor's fixed sizes
COEFFICIENT = 1 << 40  # a constant of this size does not enter the index algebra through a user's arithmetic
MAGNITUDE = 1 << 62  # of size arithmetic, which leaves room in 64 bits for rounding up to whole tiles
SOURCE = 1 << 24  # characters of text


def nested(depth: int) -> int:
    if depth > NESTING:
        raise Unsupported(f"a formula or a size nests more than {NESTING} deep; split it into several stages")
    return depth
