"""One object for each index and each expression, so that identity is equality, whichever thread made them."""

import weakref
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

from texpr import forks

_T = TypeVar("_T")
_table: "weakref.WeakValueDictionary[Hashable, Any]" = weakref.WeakValueDictionary()
lock = forks.lock()  # a weak dictionary's setdefault is not atomic


def interned(key: Hashable, make: Callable[..., _T], *parts: Any) -> _T:
    """The live object with this key, or else `make(*parts)`."""
    found: _T | None = _table.get(key)
    if found is not None:
        return found
    made = make(*parts)
    with lock:
        first: _T = _table.setdefault(key, made)
    return first
