"""Shapes that warn when `==` says False about sizes that may be equal.

sympy's `==` compares how two expressions are spelled, so `x.shape == y.shape` is False for `[N]` and `[M]` whatever
the sizes of a call. `Tensor.shape` therefore holds subclasses of tuple and of sympy's classes, which give the same
answers and hashes as their bases, and add the warning.
"""

import functools
import numbers
import operator
import sys
import warnings
from collections.abc import Callable, Iterable
from typing import Any

from texpr.dsl import trace
from texpr.dsl.dims import is_sympy, to_sympy
from texpr.dsl.scalar import size
from texpr.errors import TexprError
from texpr.ir import expr as ex
from texpr.ir import index as ix
from texpr.ir.index import Index


def shape_of(dims: Iterable[Index]) -> tuple[Any, ...]:
    """Returns the sizes as users see them: ints, and sympy expressions for those that are symbolic."""
    return _shape(_dim(to_sympy(extent)) for extent in dims)


def _shape(sizes: Iterable[Any]) -> tuple[Any, ...]:
    items = tuple(sizes)
    return _Shape(items) if any(map(is_sympy, items)) else items


def _may_be_equal(a: Any, b: Any) -> bool:
    try:
        x, y = size(a, "a size"), size(b, "a size")
    except TexprError:
        return False
    state = trace.current()
    for one, other in ((x, y), (y, x)):
        if one is ix.ONE and other.var is not None and other.var not in state.may_be_one:
            return False  # an untyped op is traced again for an axis of size 1
    return ex.compare("eq", x, y, state.facts) is not ex.FALSE


def _compared(a: Any, b: Any) -> bool:
    """Returns Python's answer to `a == b`. If sizes could make it wrong, the caller of `==` or `!=` is warned."""
    is_shape = isinstance(a, tuple)
    left, right = (tuple(map(_plain, side if is_shape else [side])) for side in (a, b))
    if left == right:
        return True
    if trace.active() and trace.is_users(sys._getframe(2)) and len(left) == len(right):
        if all(x == y or _may_be_equal(x, y) for x, y in zip(left, right)):
            warnings.warn(
                f"{a} and {b} are spelled differently, so == is False and != is True even for sizes that make them "
                "equal. Compare symbolic dims with tx.equal, as in tx.require(tx.equal(a, b))",
                stacklevel=3,
            )
    return False


class _Shape(tuple[Any, ...]):
    __slots__ = ()
    __hash__ = tuple.__hash__

    def __eq__(self, other: object) -> bool:
        return _compared(self, other) if isinstance(other, tuple) else NotImplemented

    def __ne__(self, other: object) -> bool:
        return not _compared(self, other) if isinstance(other, tuple) else NotImplemented

    def __getitem__(self, key: Any) -> Any:
        found = super().__getitem__(key)
        return _shape(found) if isinstance(key, slice) else found

    def __add__(self, other: Any) -> Any:
        return _shape((*self, *other)) if isinstance(other, tuple) else NotImplemented

    def __radd__(self, other: Any) -> Any:
        return _shape((*other, *self)) if isinstance(other, tuple) else NotImplemented


def _arithmetic(function: Callable[[Any, Any], Any], reflected: bool = False) -> Callable[[Any, Any], Any]:
    def method(self: Any, other: Any) -> Any:
        a, b = _plain(self), _plain(other)
        return _dim(function(b, a) if reflected else function(a, b))

    return method


class _Dim:
    """Precedes a sympy class among the bases of a dim. It holds no state, because sympy makes instances too."""

    __slots__ = ()

    @property
    def plain(self) -> Any:
        """The same expression as an instance of sympy's own class."""
        return _recast(self, type(self).__bases__[1])

    def __eq__(self, other: object) -> Any:
        return _compared(self, other) if _is_size(other) else self.plain == other

    def __ne__(self, other: object) -> Any:
        return not _compared(self, other) if _is_size(other) else self.plain != other

    def __hash__(self) -> int:
        return hash(self.plain)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _dim, (self.plain,)

    @property
    def func(self) -> Any:
        return self.plain.func

    __add__, __radd__ = _arithmetic(operator.add), _arithmetic(operator.add, True)
    __sub__, __rsub__ = _arithmetic(operator.sub), _arithmetic(operator.sub, True)
    __mul__, __rmul__ = _arithmetic(operator.mul), _arithmetic(operator.mul, True)
    __floordiv__, __rfloordiv__ = _arithmetic(operator.floordiv), _arithmetic(operator.floordiv, True)
    __mod__, __rmod__ = _arithmetic(operator.mod), _arithmetic(operator.mod, True)


def _is_size(value: Any) -> bool:
    return isinstance(value, numbers.Integral) or is_sympy(value)


def _plain(value: Any) -> Any:
    return value.plain if isinstance(value, _Dim) else value


@functools.cache
def _subclass(base: type) -> type:
    """Returns the class of the dims that stand for instances of `base`."""
    # sympy sorts and prints by the name of the class.
    return type(base)(base.__name__, (_Dim, base), {"__slots__": ()})


def _recast(value: Any, kind: type) -> Any:
    """Returns a copy of a sympy expression as an instance of another class."""
    copy: Any = object.__new__(kind)
    slots = (name for base in kind.__mro__ for name in vars(base).get("__slots__", ()))
    for name in (*slots, *getattr(value, "__dict__", ())):
        if hasattr(value, name):
            setattr(copy, name, getattr(value, name))
    # sympy adds deductions to this table in place, unless it is the one that the instance's own class shares.
    copy._assumptions = value._assumptions.copy()
    return copy


def _dim(value: Any) -> Any:
    if not is_sympy(value) or isinstance(value, _Dim) or not value.free_symbols:
        return value
    base: Any = type(value)
    return _recast(value, _subclass(base))
