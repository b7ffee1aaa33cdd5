"""Arrays of other libraries as NumPy's, in the types that NumPy has only through ml_dtypes too."""

import sys
from typing import Any

import numpy as np

from texpr.ir.dtypes import ALL, Array, DType

NARROW_FLOATS = {dtype.long_name: dtype for dtype in ALL if dtype.is_float and not dtype.is_numpys_own}


def narrow_float(value: Any) -> DType | None:
    """Returns the type of a torch tensor, if it is a float that torch cannot give to NumPy."""
    library, _, name = str(getattr(value, "dtype", "")).partition(".")
    return NARROW_FLOATS.get(name) if library == "torch" else None


def from_dlpack(value: Any) -> Array:
    """Returns an array over the same memory."""
    if (dtype := narrow_float(value)) is None:
        return np.from_dlpack(value)
    words = value.detach().view(getattr(sys.modules["torch"], f"int{dtype.bits}"))
    array: Array = words.numpy().view(dtype.numpy)
    return array
