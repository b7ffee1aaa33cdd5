"""Element types."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import numpy.typing as npt

from texpr import forks
from texpr.errors import InvalidType

Array = npt.NDArray[Any]


@dataclass(frozen=True, eq=False, repr=False)
class DType:
    name: str
    kind: str  # "f", "i", "u" or "b"
    size: int  # in bytes

    @property
    def long_name(self) -> str:
        prefix = {"f": "bfloat" if self is BF16 else "float", "i": "int", "u": "uint"}.get(self.kind)
        return f"{prefix}{self.bits}" if prefix else "bool"

    @forks.cached_property
    def numpy(self) -> np.dtype[Any]:
        if self is BF16:
            # It teaches NumPy the name. That takes up to a second, so only programs that need it wait.
            import ml_dtypes  # noqa: F401
        return np.dtype(self.long_name)

    @property
    def bits(self) -> int:
        return 8 * self.size

    @property
    def is_float(self) -> bool:
        return self.kind == "f"

    @property
    def is_int(self) -> bool:
        return self.kind in "iu"

    @property
    def computed(self) -> "DType":
        """The type that arithmetic on this one runs in: narrow floats are only storage."""
        return F32 if self.is_float and self.size == 2 else self

    @property
    def lowest(self) -> int | float:
        return -np.inf if self.is_float else -(1 << self.bits - 1) if self.kind == "i" else 0

    @property
    def highest(self) -> int | float:
        if self.is_float:
            return np.inf
        return 1 if self.kind == "b" else (1 << self.bits - (self.kind == "i")) - 1

    def __eq__(self, other: object) -> bool:
        """Users compare `x.dtype` with any spelling of a type."""
        if isinstance(other, DType):
            return self is other
        try:
            return self is dtype_of(other)
        except InvalidType:
            return False

    __hash__ = object.__hash__

    def __repr__(self) -> str:
        return self.name

    def __reduce__(self) -> tuple[Any, ...]:
        return dtype_of, (self.name,)


F64, F32, F16 = (DType(f"f{bits}", "f", bits // 8) for bits in (64, 32, 16))
BF16 = DType("bf16", "f", 2)
I64, I32, I16, I8 = (DType(f"i{bits}", "i", bits // 8) for bits in (64, 32, 16, 8))
U64, U32, U16, U8 = (DType(f"u{bits}", "u", bits // 8) for bits in (64, 32, 16, 8))
BOOL = DType("bool", "b", 1)
ALL = (F64, F32, F16, BF16, I64, I32, I16, I8, U64, U32, U16, U8, BOOL)

_BY_NAME = {name: dtype for dtype in ALL for name in (dtype.name, dtype.long_name)}


def dtype_of(spelling: Any) -> DType:
    """The type that a short name, a long name or a NumPy dtype stands for."""
    if isinstance(spelling, DType):
        return spelling
    name = spelling
    if isinstance(spelling, np.dtype | type):
        name = np.dtype(spelling).name
    if not isinstance(name, str) or name not in _BY_NAME:
        raise InvalidType(f"unknown dtype {name!r}; the dtypes are {' '.join(d.name for d in ALL)}")
    return _BY_NAME[name]


def promote(a: DType, b: DType) -> DType:
    """The type of arithmetic on `a` and `b`: NumPy's, except that it never brings in f64."""
    if a is b:
        return a
    if a.is_float and b.is_float:
        return F64 if F64 in (a, b) else F32
    if a.is_float or b.is_float:
        return a if a.is_float else b
    result = dtype_of(np.promote_types(a.numpy, b.numpy))
    if result.is_float:
        raise InvalidType(f"no integer type holds both {a} and {b}; convert one with tx.cast")
    return result
