"""A pass makes many objects that live on, and Python's collector would look at each again and again."""

import contextlib
import gc
from collections.abc import Iterator

_ALLOCATIONS = 100_000  # between collections


@contextlib.contextmanager
def collecting_rarely() -> Iterator[None]:
    """Only a call that raised the threshold lowers it again, so calls may nest or overlap."""
    before, *older = gc.get_threshold()
    if not 0 < before < _ALLOCATIONS:
        yield
        return
    gc.set_threshold(_ALLOCATIONS, *older)
    try:
        yield
    finally:
        gc.set_threshold(before, *older)
