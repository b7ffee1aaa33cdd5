"""How a tensor with any strides is passed to a program or taken from one, without a copy.

A program's arrays are contiguous. So it is given a contiguous view of the same memory, and its first stage says where
each element of the tensor lies in that.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from texpr.dsl.shapes import Shape
from texpr.dsl.tensor import Tensor, define
from texpr.ir import index as ix
from texpr.ir.index import Index, Var
from texpr.torch.sizes import Symbols

View = Callable[[Any], Any]


@dataclass(frozen=True)
class Layout:
    shape: Shape
    strides: Shape
    order: tuple[int, ...]  # the axes from the longest stride to the shortest
    is_dense: bool  # whether its elements fill their memory, apart from the axes along which it is broadcast

    @staticmethod
    def of(value: Any, symbols: Symbols) -> "Layout":
        shape, strides = symbols.shape(value.shape), symbols.shape(value.stride())
        moving = [axis for axis, size in enumerate(shape) if size is not ix.ONE and strides[axis] is not ix.ZERO]
        ranked = sorted(moving, key=lambda axis: -symbols.hint(strides[axis]))
        order = tuple(ranked[moving.index(axis)] if axis in moving else axis for axis in range(len(shape)))
        steps = [ix.product(shape[later] for later in ranked[place + 1 :]) for place in range(len(ranked))]
        # A stride that only happens to be dense is spelled in other symbols, and may not be dense in the next call.
        is_dense = all(
            symbols.hint(step) == symbols.hint(strides[axis]) and strides[axis].free <= step.free
            for axis, step in zip(ranked, steps)
        )
        may_be_empty = any(not symbols.least(size) for size in shape)
        return Layout(shape, strides, order, is_dense or may_be_empty)

    @property
    def held(self) -> Shape:
        """The shape with 1 for each axis that is broadcast."""
        return tuple(
            ix.ONE if stride is ix.ZERO and size is not ix.ZERO else size
            for size, stride in zip(self.shape, self.strides)
        )

    @property
    def passed(self) -> Shape:
        """The shape of the view that a program takes."""
        if self.is_dense:
            return tuple(self.held[axis] for axis in self.order)
        return (ix.total((size - 1) * stride for size, stride in zip(self.shape, self.strides)) + 1,)

    @property
    def _is_plain(self) -> bool:
        return self.order == tuple(range(len(self.order)))

    def read(self, view: Tensor) -> Tensor:
        """Returns the tensor, from the input that its view is."""
        name = view.stage.name
        if not self.is_dense:
            return define(name, self.shape, lambda p: view.at([ix.total(i * step for i, step in zip(p, self.strides))]))
        if self._is_plain and self.held == self.shape:
            return view
        return define(
            name, self.shape, lambda p: view.at([ix.ZERO if self.held[a] is ix.ONE else p[a] for a in self.order])
        )

    def written(self, x: Tensor) -> Tensor:
        """Returns the output that holds a tensor in this order."""
        return x if self._is_plain else x.transpose(self.order)

    def view_of_input(self, dims: Mapping[Var, int]) -> View | None:
        """Returns the function that gives a tensor's view at some sizes, or None if the tensor is its own."""
        shape, strides, passed = (_numbers(sizes, dims) for sizes in (self.shape, self.strides, self.passed))
        if not self.is_dense:
            return lambda x: _with_strides(x, shape, strides).as_strided(passed, (1,))
        if self.held != self.shape:
            first = tuple(slice(0, 1) if size is ix.ONE else slice(None) for size in self.held)
            return lambda x: x[first].permute(self.order)
        return None if self._is_plain else lambda x: x.permute(self.order)

    def view_of_output(self, dims: Mapping[Var, int]) -> View | None:
        """Returns the function that gives an output the strides that torch expects, or None if it has them."""
        shape, strides = _numbers(self.shape, dims), _numbers(self.strides, dims)
        back = tuple(map(self.order.index, range(len(shape))))
        own = torch.empty([shape[axis] for axis in self.order], device="meta").permute(back).stride()
        if self._is_plain and own == strides:
            return None
        if 0 in shape or all(size == 1 or a == b for size, a, b in zip(shape, own, strides)):
            return lambda x: x.as_strided(shape, strides)
        return lambda x: _with_strides(x.permute(back), shape, strides)


def _numbers(sizes: tuple[Index, ...], dims: Mapping[Var, int]) -> tuple[int, ...]:
    return tuple(ix.evaluate(size, dims) for size in sizes)


def _with_strides(x: Any, shape: tuple[int, ...], strides: tuple[int, ...]) -> Any:
    """Returns a tensor, or a copy if an operator has not given it the strides that torch traced."""
    if all(size == 1 or a == b for size, a, b in zip(shape, x.stride(), strides)):
        return x
    copy = x.new_empty_strided(shape, strides)
    first = tuple(slice(0, 1) if not stride else slice(None) for stride in strides)
    copy[first].copy_(x[first])
    return copy
