"""Matrix products."""

from typing import Any

from texpr.dsl.tensor import Tensor, tensor
from texpr.operator import op


@op
def matmul(a: Tensor, b: Tensor) -> Any:
    return a @ b


@op
def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
    """`x @ weight.T + bias`."""
    product = x @ tensor(weight).T
    return product if bias is None else product + bias
