"""Refuses masked arrays. Kernels read only an array's data, so masked elements would count as values."""

from typing import Any

import numpy as np

from texpr.errors import InvalidType

_NUMBERS = {bool, int, float}


def refuse_masked(value: Any, name: str) -> None:
    """Raises if `value` is a masked array, or holds one in lists or tuples at any depth."""
    waiting, seen = [value], set()
    while waiting:
        item = waiting.pop()
        if isinstance(item, np.ndarray) and hasattr(type(item), "mask"):  # numpy.ma is slow to import
            raise InvalidType(
                f"{name} {'is' if item is value else 'holds'} a masked array, and texpr would ignore its mask; "
                "pass its .filled(value), or its .data and its mask as two arrays"
            )
        if isinstance(item, list | tuple) and id(item) not in seen and not _NUMBERS.issuperset(map(type, item)):
            seen.add(id(item))
            waiting += item
