"""One object for each index and each expression, so that identity is equality, whichever thread made them."""

import os
import threading
import weakref
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

_T = TypeVar("_T")
_table: "weakref.WeakValueDictionary[Hashable, Any]" = weakref.WeakValueDictionary()
lock = threading.RLock()  # a weak dictionary's setdefault is not atomic
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)


def interned(key: Hashable, make: Callable[..., _T], *parts: Any) -> _T:
    """The live object with this key, or else `make(*parts)`."""
    found: _T | None = _table.get(key)
    if found is not None:
        return found
    made = make(*parts)
    with lock:
        first: _T = _table.setdefault(key, made)
    return first
