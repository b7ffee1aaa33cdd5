"""Matrix products."""

import functools
import operator
import re
from collections.abc import Sequence
from typing import Any

from texpr.dsl import functions as fn
from texpr.dsl import shapes, trace
from texpr.dsl.scalar import Scalar
from texpr.dsl.shapes import Point
from texpr.dsl.tensor import Tensor, define, reduced, tensor
from texpr.errors import InvalidValue
from texpr.ir import index as ix
from texpr.ir.index import Index, Var
from texpr.operator import op
from texpr.ops import activations

_ACTIVATIONS = {"gelu": activations.gelu, "relu": activations.relu, "silu": activations.silu, "tanh": fn.tanh}
_Labelled = tuple[Tensor, Sequence[str]]


@op
def matmul(a: Tensor, b: Tensor) -> Any:
    return tensor(a) @ b


@op
def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
    """`x @ weight.T + bias`."""
    product = tensor(x) @ tensor(weight).T
    return product if bias is None else product + bias


@op
def ffn(
    x: Tensor, w1: Tensor, b1: Tensor | None, w2: Tensor, b2: Tensor | None = None, activation: str = "gelu"
) -> Any:
    """`activation(x @ w1 + b1) @ w2 + b2`, with any intermediate size."""
    if activation not in _ACTIVATIONS:
        raise InvalidValue(f"activation must be one of {', '.join(_ACTIVATIONS)}, not {activation!r}")
    function: Any = _ACTIVATIONS[activation]
    return linear(function(linear(x, tensor(w1).T, b1)), tensor(w2).T, b2)


def _labels(term: str, dotted: int) -> list[str]:
    """The axes that "..." stands for are numbered from the right, as they broadcast."""
    before, dots, after = term.partition("...")
    return [*before, *(f".{n}" for n in reversed(range(dotted if dots else 0))), *after]


def _parse(equation: str, operands: Sequence[Tensor]) -> tuple[list[_Labelled], list[str]]:
    left, arrow, right = equation.replace(" ", "").partition("->")
    terms = left.split(",")
    if len(terms) != len(operands) or not all(re.fullmatch(r"[A-Za-z]*(\.{3})?[A-Za-z]*", t) for t in (*terms, right)):
        raise InvalidValue(f"{equation!r} is not an einsum equation for {len(operands)} operands")
    labelled: list[_Labelled] = [(x, _labels(term, x.ndim - len(term) + 3)) for x, term in zip(operands, terms)]
    for term, (x, labels) in zip(terms, labelled):
        if len(labels) != x.ndim:
            raise InvalidValue(f"the subscripts {term!r} do not fit {x!r}")
    every = [label for _, labels in labelled for label in labels]
    single = "".join(sorted(label for label in every if label.isalpha() and every.count(label) == 1))
    result = _labels(right if arrow else f"...{single}", len({label for label in every if not label.isalpha()}))
    if len(set(result)) < len(result) or not set(result) <= set(every):
        raise InvalidValue(f"each subscript of the result of {equation!r} must occur once there, and in an operand")
    return labelled, result


def _contract(factors: Sequence[_Labelled], kept: Sequence[str]) -> Tensor:
    sizes: dict[str, Index] = {}
    for x, labels in factors:
        for label, size in zip(labels, x.dims):
            trace.require_equal(x.dims[labels.index(label)], size, f"{x!r} has no diagonal along {label}")
            (sizes[label],) = shapes.broadcast([(sizes.get(label, ix.ONE),), (size,)])

    def formula(point: Point) -> Scalar:
        summed = {label: Var(label.replace(".", "k"), size) for label, size in sizes.items() if label not in kept}
        at = dict(zip(kept, point)) | {label: ix.index(axis) for label, axis in summed.items()}
        terms = (x.broadcast_at([at[n] for n in labels], tuple(sizes[n] for n in labels)) for x, labels in factors)
        term: Scalar = functools.reduce(operator.mul, terms)
        return reduced("max" if term.dtype == "bool" else "sum", list(summed.values()), term) if summed else term

    return define("einsum", [sizes[label] for label in kept], formula)


@op
def einsum(equation: str, *operands: Tensor) -> Any:
    """NumPy's einsum. The operands are contracted in pairs, from the left."""
    if not isinstance(equation, str):
        raise InvalidValue('einsum takes the equation first, as in einsum("ij,jk->ik", a, b)')
    pending, result = _parse(equation, [tensor(x) for x in operands])
    while len(pending) > 2:
        pair, pending = pending[:2], pending[2:]
        needed = {*result, *(label for _, labels in pending for label in labels)}
        kept = list(dict.fromkeys(label for _, labels in pair for label in labels if label in needed))
        pending.insert(0, (_contract(pair, kept), kept))
    return _contract(pending, result)
