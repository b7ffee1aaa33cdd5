"""torch's tensors in host memory, as arrays and back, without a copy. texpr never imports torch itself."""

import sys
from typing import Any

import numpy as np

from texpr.ir.dtypes import BF16, Array


def is_tensor(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def as_array(tensor: Any) -> Array:
    torch, tensor = sys.modules["torch"], tensor.detach().resolve_conj().resolve_neg()
    is_bfloat = tensor.dtype is torch.bfloat16  # which torch cannot give to NumPy, nor take from it
    array: Array = tensor.view(torch.int16).numpy().view(BF16.numpy) if is_bfloat else tensor.numpy()
    return array


def as_tensor(array: Array) -> Any:
    torch = sys.modules["torch"]
    if array.dtype.type.__name__ == BF16.long_name:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def note_change(tensor: Any) -> None:
    """Tells autograd of a write in place, so that it refuses a gradient that needs the old value."""
    if not tensor.is_inference():
        sys.modules["torch"].autograd.graph.increment_version(tensor)
