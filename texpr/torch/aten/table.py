"""How converters are registered, what they are told of their node, and what torch decomposes before they see it."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch._decomp

from texpr.dsl.scalar import Scalar, scalar
from texpr.dsl.shapes import Point, Shape
from texpr.dsl.tensor import Tensor, define
from texpr.ir import index as ix
from texpr.ir.dtypes import DType

Converter = Callable[..., Any]  # takes a `Call`, and then the operator's own arguments
_Function = TypeVar("_Function", bound=Converter)

CONVERTERS: dict[Any, Converter] = {}

# Beyond the core set, torch has these in terms of operators that the table has.
_ALSO_DECOMPOSED = """_native_batch_norm_legit _native_batch_norm_legit_functional
_batch_norm_with_update _batch_norm_with_update_functional _batch_norm_no_update native_batch_norm
native_batch_norm_backward batch_norm_backward native_group_norm_backward _fused_rms_norm
_fused_rms_norm_backward aminmax dist elu glu grid_sampler_2d hardtanh leaky_relu linalg_vector_norm
log_sigmoid_forward native_dropout_backward pixel_shuffle pixel_unshuffle reflection_pad1d reflection_pad2d
reflection_pad3d replication_pad1d replication_pad2d replication_pad3d std std_mean tril_indices triu_indices
unfold_backward upsample_bicubic2d upsample_bilinear2d upsample_linear1d upsample_nearest1d upsample_nearest2d
upsample_nearest3d upsample_trilinear3d _upsample_nearest_exact1d _upsample_nearest_exact2d _upsample_nearest_exact3d
_weight_norm_interface col2im im2col bucketize"""


@dataclass(frozen=True)
class Call:
    """One node of a graph. torch gives the shape and the type of each result, or None for one that is left out."""

    node: Any
    shapes: Sequence[Shape | None]
    dtypes: Sequence[DType | None]
    draw_seed: Callable[[], Tensor]  # gives an integer that each call takes from torch's generator

    @property
    def shape(self) -> Shape:
        assert self.shapes[0] is not None
        return self.shapes[0]

    @property
    def dtype(self) -> DType:
        assert self.dtypes[0] is not None
        return self.dtypes[0]

    def define(self, formula: Callable[[Point], Any]) -> Tensor:
        """Returns the first result, from the formula of its elements."""
        return define(self.node.name, self.shape, lambda point: typed(formula(point), self.dtype))

    def map(self, formula: Callable[..., Any], *operands: Any) -> Tensor:
        """Returns the first result, as a formula of the elements of operands that are broadcast to its shape."""
        return self.define(lambda point: formula(*(element(x, point) for x in operands)))


def element(x: Any, point: Point) -> Any:
    """Returns the element of a tensor that is broadcast to a point. A number stands for itself."""
    if not isinstance(x, Tensor):
        return scalar(x) if isinstance(x, int | float | ix.Index) else x
    return x.at([ix.ZERO if size is ix.ONE else i for i, size in zip(point[len(point) - x.ndim :], x.dims)])


def typed(value: Any, dtype: DType) -> Scalar:
    """Returns a value in a type. One that is computed in f32 for a 16-bit float is not rounded until it is stored."""
    value = scalar(value)
    if value.weak or (value.dtype is not dtype and (dtype.is_emulated or value.dtype is not dtype.computed)):
        return Scalar(value.to(dtype), dtype) if value.weak and dtype.bits == 64 else value.astype(dtype)
    return Scalar(value.expr, dtype)


def converts(names: str) -> Callable[[_Function], _Function]:
    """Registers a converter for `name.overload`, or for all the overloads of `name` that write to no argument."""

    def register(function: _Function) -> _Function:
        for name in names.split():
            space = torch.ops.prims if name.startswith("prims::") else torch.ops.aten
            base, _, chosen = name.removeprefix("prims::").partition(".")
            packet = getattr(space, base, None)  # torch's releases differ
            for overload in ([chosen] if chosen else packet.overloads()) if packet else ():
                if (operator := getattr(packet, overload, None)) is not None and not operator._schema.is_mutable:
                    CONVERTERS[operator] = function
        return function

    return register


@functools.cache
def decompositions() -> dict[Any, Callable[..., Any]]:
    """Returns torch's own decompositions of the operators that have no converter."""
    packets = [getattr(torch.ops.aten, name) for name in _ALSO_DECOMPOSED.split() if hasattr(torch.ops.aten, name)]
    found = {**torch._decomp._core_aten_decompositions_post_autograd(), **torch._decomp.get_decompositions(packets)}
    return {operator: rule for operator, rule in found.items() if operator not in CONVERTERS}
