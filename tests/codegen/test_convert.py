from collections.abc import Callable

import numpy as np
import pytest

from texpr.codegen import convert
from texpr.ir import expr as ex
from texpr.ir import program, reference
from texpr.ir.dtypes import BF16, F16, Array, DType

Conversion = Callable[[ex.Expr], ex.Expr]


def check(conversion: Conversion, values: Array, dtype: np.dtype) -> None:
    source = program.constant("x", values)
    axes = program.axes_for(source.shape)
    got = reference.evaluate_stage(program.compute("y", axes, conversion(ex.load(source, axes))), {}, {})
    assert got.dtype == dtype
    with np.errstate(all="ignore"):
        want = values.astype(dtype)
        nan = np.isnan(want)
        np.testing.assert_array_equal(np.isnan(got), nan)
    bits = f"u{dtype.itemsize}"
    np.testing.assert_array_equal(got[~nan].view(bits), want[~nan].view(bits))


def every(dtype: DType) -> Array:
    return np.arange(1 << 16, dtype=np.uint16).view(dtype.numpy)


@pytest.mark.parametrize(("widen", "dtype"), [(convert.half_to_float, F16), (convert.bfloat_to_float, BF16)])
def test_widening(widen: Conversion, dtype: DType) -> None:
    check(widen, every(dtype), np.dtype(np.float32))


@pytest.mark.parametrize(("narrow", "dtype"), [(convert.float_to_half, F16), (convert.float_to_bfloat, BF16)])
def test_narrowing(narrow: Conversion, dtype: DType) -> None:
    # In either type, every value and every tie is an f32 whose low 12 bits are 0.
    bits = (np.arange(1 << 20) << 12)[:, None] + np.array([-1, 0, 1])
    check(narrow, bits.ravel().astype(np.uint32).view(np.float32), dtype.numpy)
