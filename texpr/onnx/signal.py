"""Converters for Fourier transforms, as products with a table of waves or, if they are long, in passes."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from texpr.dsl import functions as fn
from texpr.dsl import shapes
from texpr.dsl.scalar import apply, scalar
from texpr.dsl.shapes import Point
from texpr.dsl.tensor import Tensor, define
from texpr.errors import InvalidValue, Unsupported
from texpr.ir import index as ix
from texpr.ir.dtypes import F32, DType
from texpr.ir.index import Index
from texpr.ir.program import constant
from texpr.onnx import fft
from texpr.onnx.layers import typed
from texpr.onnx.node import Node, converts
from texpr.onnx.values import element_type
from texpr.ops.movement import padded, window
from texpr.ops.windows import over

_LARGEST_TABLE = 1 << 24
_SHORTEST_FFT = 256


def _table(shape: Sequence[Index], length: Index, inverse: bool, dtype: DType) -> Tensor:
    """Returns the waves of a fixed length, computed in f64.

    A wave's zeros are then only very small, as in an FFT. Models that take a phase as `atan(imaginary / real)` count on
    that, since a silent band would otherwise be 0 / 0.
    """
    size = ix.evaluate(length, {})
    n, source, k, part = np.ix_(*(np.arange(ix.evaluate(extent, {})) for extent in shape))
    angles = (n * k % max(size, 1)) * ((2 if inverse else -2) * np.pi / max(size, 1))
    waves = np.where(source == part, np.cos(angles), (part - source) * np.sin(angles))
    if inverse:
        waves = waves * np.where(2 * n % max(size, 1) == 0, 1, 2) / max(size, 1)
    return Tensor(constant("waves", waves.astype(dtype.numpy)))


def _in_passes(x: Tensor, axis: int, terms: Index, length: int, count: Index, inverse: bool) -> Tensor:
    """Returns the first `count` values of the transform of the first `terms` along an axis."""
    order = [*(other for other in range(x.ndim) if other != axis), axis]
    z = window(x.astype(x.dtype.computed).transpose(order), x.ndim - 1, ix.ZERO, terms)
    result: Tensor
    if inverse:  # its real part is that of the forward transform of the conjugate, in which most terms count twice
        weights = np.where(2 * np.arange(length) % length == 0, 1, 2) * np.array([[1], [-1]]) / length
        z = padded(z, [ix.ZERO] * 2, [ix.index(2), ix.index(length)]) * Tensor(
            constant("weights", weights.astype(z.dtype.numpy))
        )
        result = fft.transformed(z, length)[..., 0, :, None]
    elif x.dims[-1] is ix.ONE and count.const == length // 2 + 1 and length % 2 == 0:
        result = fft.half_spectrum(padded(z[..., 0, :], [ix.ZERO], [ix.index(length)]), length)
    else:
        whole = fft.transformed(padded(z, [ix.ZERO] * 2, [ix.index(2), ix.index(length)]), length)
        result = window(whole, x.ndim - 1, ix.ZERO, count).transpose([*range(x.ndim - 2), x.ndim - 1, x.ndim - 2])
    return result.transpose([*range(axis), x.ndim - 2, *range(axis, x.ndim - 2), x.ndim - 1])


def _transform(x: Tensor, axis: int, length: Index, inverse: bool, one_sided: bool) -> Tensor:
    """The last axis holds a real part, and perhaps an imaginary one. An inverse gives a real signal."""
    if x.dims[-1].const not in (1, 2) or axis == x.ndim - 1:
        raise InvalidValue(f"the last axis of {x!r} must have size 1 or 2, and cannot be transformed")
    half = length // 2 + 1
    terms = ix.minimum(x.dims[axis], half if inverse else length)
    count, parts = half if one_sided and not inverse else length, ix.index(1 if inverse else 2)

    if (length.const or 0) >= _SHORTEST_FFT and fft.radices_of(length.const or 0):
        return typed(_in_passes(x, axis, terms, length.const or 0, count, inverse), x)

    def wave(p: Point) -> Any:
        n, source, k, part = p
        # In quarter turns, reduced exactly: from a real part to an imaginary one is a quarter back.
        turns = ((4 if inverse else -4) * n * k + (source - part) * length + 2 * length) % (4 * length) - 2 * length
        value = fn.cos(scalar(turns).astype(x.dtype.computed) / length * (math.pi / 2))
        value = apply("select", apply("eq", turns % (2 * length), length), 0, value)
        return value * apply("select", apply("eq", 2 * n % length, 0), 1, 2) / length if inverse else value

    shape = [terms, x.dims[-1], count, parts]
    is_fixed = length.const is not None and terms.const is not None and terms.const * length.const <= _LARGEST_TABLE
    waves = _table(shape, length, inverse, x.dtype.computed) if is_fixed else define("waves", shape, wave)

    def element(p: Point) -> Any:
        def term(k: Point) -> Any:
            return x.at([*p[:axis], k[0], *p[axis + 1 : -1], k[1]]) * waves.at([*k, p[axis], p[-1]])

        return over("sum", [terms, x.dims[-1]], term)

    return typed(define("dft", [*x.dims[:axis], count, *x.dims[axis + 1 : -1], parts], element), x)


@converts("DFT")
def _dft(node: Node) -> Any:
    x, inverse, one_sided = node.tensor(0), bool(node.attribute("inverse", 0)), bool(node.attribute("onesided", 0))
    given = node.attribute("axis", 1) if node.opset < 20 else node.number(2, "axis") if node.has(2) else -2
    axis = shapes.axis_number(given, x.ndim)
    if inverse and not one_sided:  # its node tests expect the rounding errors of NumPy's FFT
        raise Unsupported("only the one-sided inverse transform is supported")
    usual = 2 * (x.dims[axis] - 1) if inverse else x.dims[axis]
    length = shapes.extent_of(node.sizes(1, "length")[0] if node.has(1) else usual, "its length")
    return _transform(x, axis, length, inverse, one_sided)


@converts("STFT")
def _stft(node: Node) -> Any:
    x, taper, step = node.tensor(0), node.optional(2), node.number(1, "step")
    x = x[..., None] if x.ndim == 2 else x
    if x.ndim != 3 or step < 1:
        raise InvalidValue(f"{x!r} must have three axes, and the step must be positive")
    length = node.sizes(3, "length")[0] if node.has(3) else x.dims[1] if taper is None else taper.dims[0]
    count = shapes.extent_of(x.dims[1] - length, "what is left after one frame") // step + 1
    frames = define("frames", [x.dims[0], count, length, x.dims[2]], lambda p: x.at([p[0], p[1] * step + p[2], p[3]]))
    weighted = frames if taper is None else frames * taper[:, None]
    return _transform(weighted, 2, length, False, bool(node.attribute("onesided", 1)))


@converts("MelWeightMatrix")
def _mel_weights(node: Node) -> Any:
    bins, length, rate, low, high = (node.number(n, "setting") for n in range(5))
    low, high = (2595 * math.log10(1 + hertz / 700) for hertz in (low, high))

    def edge(number: Index) -> Any:
        hertz = 700 * (10 ** ((low + scalar(number).astype(F32) * ((high - low) / (bins + 2))) / 2595) - 1)
        return fn.floor(hertz * (length + 1) / rate)

    def weight(p: Point) -> Any:
        at, (first, top, last) = scalar(p[0]), (edge(p[1] + n) for n in range(3))
        slope = apply("select", at < top, (at - first) / (top - first), (last - at) / (last - top))
        return apply("select", at == top, 1, apply("select", (at >= first) & (at < last), slope, 0))

    weights = define("mel", [shapes.extent_of(size, "a size") for size in (length // 2 + 1, bins)], weight)
    return weights.astype(element_type(node.attribute("output_datatype", 1)))
