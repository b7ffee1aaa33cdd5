"""Differentiates a function of symbolic tensors, inside the op that is being traced."""

from collections.abc import Callable, Sequence
from typing import Any

from texpr.dsl import shapes, trace
from texpr.dsl.tensor import Tensor, define, tensor
from texpr.errors import InvalidType, InvalidValue
from texpr.gradients.reads import gradient_of
from texpr.gradients.sweep import reads_of_leaves
from texpr.ir import expr as ex
from texpr.ir.program import copy_of


def distinct(x: Tensor) -> Tensor:
    """Returns a tensor with the same values that is a stage of its own, and so has a gradient of its own."""
    return Tensor(copy_of(x.stage, x.stage.name), x.dtype)


def pull_back(
    function: Callable[[], Sequence[Any]], leaves: Sequence[Tensor], gradients: Sequence[Any]
) -> list[Tensor]:
    """Returns the gradients of some tensors that `function` reads, given those of its float results."""
    first = ex.next_serial()
    with trace.differentiating():
        outputs = [x for x in map(tensor, function()) if x.dtype.is_float]
    if len(outputs) != len(gradients):
        raise InvalidType(f"it has {len(outputs)} float outputs, but gradients are given for {len(gradients)}")
    seeds = [(x.stage, _fitted(tensor(gradient), x)) for x, gradient in zip(outputs, gradients)]
    reads = reads_of_leaves([x.stage for x in leaves], first, seeds)
    return [Tensor(gradient_of(x.stage, reads.get(x.stage, [])), x.dtype) for x in leaves]


def _fitted(gradient: Tensor, output: Tensor) -> Tensor:
    """Returns a gradient with the very sizes of its output, which guards make equal to its own."""
    reason = f"the gradient {gradient!r} must have the shape of its output, {shapes.show(output.dims)}"
    if not gradient.dtype.is_float:
        raise InvalidType(f"the gradient {gradient!r} must hold floats")
    if gradient.ndim != output.ndim:
        raise InvalidValue(reason)
    for given, wanted in zip(gradient.dims, output.dims):
        trace.require_equal(given, wanted, reason)
    return gradient if gradient.dims == output.dims else define(gradient.stage.name, output.dims, gradient.at)
