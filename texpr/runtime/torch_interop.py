"""torch's tensors as host arrays and back, without a copy, and autograd's view of a call. It never imports torch."""

import functools
import sys
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any, cast

import numpy as np

from texpr.errors import InvalidType
from texpr.ir.dtypes import ALL, I4, U4, Array
from texpr.ir.foreign import NARROW_FLOATS, from_dlpack, narrow_float


def is_tensor(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def holds_tensors(value: Any) -> bool:
    """Returns whether a value is a tensor, or a list that starts with one."""
    return is_tensor(value[0] if isinstance(value, (list, tuple)) and value else value)


def __getattr__(name: str) -> Callable[[], bool]:
    """Makes `is_being_compiled`, which says whether torch.compile is reading the code that asks.

    Every call asks, once torch.compile is loaded, and the cache makes that native. torch.compile looks past the cache.
    """
    if name != "is_being_compiled":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    globals()[name] = test = functools.cache(sys.modules["torch.compiler"].is_dynamo_compiling)
    return test


def is_being_exported(values: Sequence[Any]) -> bool:
    """Returns whether torch.export is making a call with its fake tensors."""
    if "torch._dynamo" not in sys.modules or not getattr(sys.modules["torch.compiler"], "is_exporting", bool)():
        return False
    torch = sys.modules["torch"]
    firsts = (value[0] if isinstance(value, list | tuple) else value for value in values if holds_tensors(value))
    return any(type(tensor) not in (torch.Tensor, torch.nn.Parameter) for tensor in firsts)


def untraced(function: Callable[..., Any]) -> Any:
    """Returns a function at whose call torch.compile ends its graph, and runs it as plain Python."""
    return sys.modules["torch"].compiler.disable(function)


@functools.cache
def numpy_dtype(dtype: Any) -> np.dtype[Any]:
    name = str(dtype).removeprefix("torch.")
    return np.dtype(next((each.numpy for each in ALL if each.long_name == name), name))


def torch_dtype(dtype: np.dtype[Any]) -> Any:
    if dtype.name in (I4.long_name, U4.long_name) or not hasattr(sys.modules["torch"], dtype.name):
        raise InvalidType(f"torch has no tensors of {dtype.name}; give this call NumPy arrays")
    return getattr(sys.modules["torch"], dtype.name)


def as_array(tensor: Any) -> Array:
    try:  # this is much quicker, but refuses a tensor that autograd is recording, a lazy negation and narrow floats
        return cast(Array, tensor.numpy())
    except (RuntimeError, TypeError):
        tensor = tensor.detach().resolve_conj().resolve_neg()
    array: Array = from_dlpack(tensor) if tensor.dtype.is_floating_point and narrow_float(tensor) else tensor.numpy()
    return array


def as_tensor(array: Array) -> Any:
    """Returns a tensor over the same memory. torch cannot compute with 4-bit integers, so those stay an array."""
    torch, name = sys.modules["torch"], array.dtype.type.__name__
    if name in NARROW_FLOATS:
        return torch.from_numpy(array.view(f"i{array.itemsize}")).view(getattr(torch, name))
    return array if name in (I4.long_name, U4.long_name) else torch.from_numpy(array)


def note_change(tensor: Any) -> None:
    """Tells autograd of a write in place, so that it refuses a gradient that needs the old value."""
    if not tensor.is_inference():
        sys.modules["torch"].autograd.graph.increment_version(tensor)


def note_changes(tensors: Sequence[Any]) -> None:
    """Does `note_change` for each, in one step where torch can."""
    try:
        sys.modules["torch"].autograd.graph.increment_version(tensors)
    except (RuntimeError, TypeError):  # an older torch takes one tensor, and none that was made for inference
        for tensor in tensors:
            note_change(tensor)


def is_recording() -> bool:
    """Returns whether autograd records operations. An autograd.Function's forward has grad mode off."""
    torch: Any = sys.modules.get("torch")
    return hasattr(torch, "is_grad_enabled") and torch.is_grad_enabled() and not torch.is_inference_mode_enabled()


def expects_gradient(values: Iterable[Any]) -> bool:
    """Returns whether autograd would record an operation on these."""
    return is_recording() and any(getattr(value, "requires_grad", False) is True for value in values)


def warn_of_no_gradient(op: str) -> None:
    """Warns at the nearest line that is not texpr's."""
    frame, level = sys._getframe(), 1
    while frame.f_back is not None and str(frame.f_globals.get("__name__")).partition(".")[0] == "texpr":
        frame, level = frame.f_back, level + 1
    warnings.warn(
        f"{op} was given a tensor that requires grad, but its outputs carry no gradient. Call it under "
        "torch.no_grad(), detach the tensor, or give the op a gradient with texpr.torch.custom_op",
        stacklevel=level,
    )
