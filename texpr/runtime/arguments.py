"""Turns a call's arguments into arrays, and their shapes into dims."""

import math
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np

from texpr.errors import InvalidType, InvalidValue, OutOfMemory
from texpr.ir import index as ix
from texpr.ir import limits, reference
from texpr.ir.dtypes import ALL, Array, DType, dtype_of
from texpr.ir.index import Var
from texpr.ir.magnitudes import TOO_LARGE, magnitude
from texpr.ir.masked import refuse_masked
from texpr.ir.program import Input, Program, data_sizes
from texpr.ir.solve import solution_steps
from texpr.ir.text import Printer
from texpr.runtime import torch_interop
from texpr.runtime.buffers import address, addresses
from texpr.runtime.cards import place_of

Shape = tuple[int, ...]
ArrayType = tuple[Shape, np.dtype[Any]]
_KINDS = {dtype.long_name: dtype.kind for dtype in ALL}  # NumPy does not know those of ml_dtypes


@dataclass(slots=True, eq=False)
class DeviceArray:
    """A view of an array in a device's memory."""

    pointer: int
    shape: Shape
    strides: Shape | None  # in bytes; None if it is contiguous
    dtype: np.dtype[Any]
    device: int
    library: Any
    owner: Any
    writeable: bool = True

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def bounds(self) -> tuple[int, int]:
        if self.strides is None or 0 in self.shape:
            return self.pointer, self.pointer + self.nbytes
        reaches = [step * (size - 1) for step, size in zip(self.strides, self.shape)]
        low, high = sum(min(reach, 0) for reach in reaches), sum(max(reach, 0) for reach in reaches)
        return self.pointer + low, self.pointer + high + self.dtype.itemsize

    def layout(self) -> SimpleNamespace:
        """For NumPy to reason about the addresses. Reading one would crash."""
        layout = {"data": (self.pointer, True), "shape": self.shape, "strides": self.strides}
        return SimpleNamespace(__array_interface__=layout | {"typestr": f"|V{self.dtype.itemsize}", "version": 3})


def share_memory(a: DeviceArray | Array, b: DeviceArray | Array) -> bool:
    if isinstance(a, DeviceArray) and isinstance(b, DeviceArray):
        return np.shares_memory(np.asarray(a.layout()), np.asarray(b.layout()))
    return isinstance(a, np.ndarray) and isinstance(b, np.ndarray) and np.shares_memory(a, b)


def _bounds(array: Array) -> tuple[int, int]:
    if array.flags.c_contiguous:  # much quicker
        return (start := address(array)), start + array.nbytes
    return np.lib.array_utils.byte_bounds(array)


def overlaps(arrays: Sequence[DeviceArray | Array | None]) -> Iterator[tuple[int, int]]:
    """The positions of each two arrays whose bounds overlap, the lesser first."""
    bounds = sorted(
        (*(array.bounds() if isinstance(array, DeviceArray) else _bounds(array)), number)
        for number, array in enumerate(arrays)
        if array is not None and 0 not in array.shape
    )
    for place, (_, end, number) in enumerate(bounds):
        for later in range(place + 1, len(bounds)):
            start, _, other = bounds[later]
            if start >= end:
                break
            yield min(number, other), max(number, other)


def lie_apart(arrays: Sequence[Array]) -> bool:
    """Whether no two of these contiguous arrays overlap. It takes no step in Python for each."""
    starts = list(addresses(arrays))
    ends = sorted(map(operator.add, starts, map(operator.attrgetter("nbytes"), arrays)))
    return all(map(operator.le, ends, sorted(starts)[1:]))


def tensor_view(tensor: Any, name: str, library: Any) -> DeviceArray:
    """Describes a torch tensor that is on a device."""
    try:
        dtype = torch_interop.numpy_dtype(tensor.dtype)
        held = tensor.resolve_neg() if tensor.is_neg() else tensor
        strides = None if held.is_contiguous() else tuple(step * dtype.itemsize for step in held.stride())
        pointer, shape = held.data_ptr(), tuple(held.shape)
    except (NotImplementedError, RuntimeError, TypeError, ValueError) as error:
        raise InvalidType(f"cannot read {name} as an array in a device's memory: {error}") from error
    return DeviceArray(pointer, shape, strides, dtype, held.get_device(), library, held, held is tensor)


def is_array(value: Any) -> bool:
    return isinstance(value, np.ndarray) or (hasattr(value, "__dlpack__") and not isinstance(value, np.generic))


def view(value: Any, name: str) -> Array:
    """A NumPy array over the same memory as an array of any library."""
    if isinstance(value, np.ndarray):
        if type(value) is not np.ndarray:
            refuse_masked(value, name)
        return np.asarray(value)
    try:
        return torch_interop.as_array(value) if torch_interop.is_tensor(value) else np.from_dlpack(value)
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        if place := place_of(value):
            raise InvalidType(
                f'{name} is on {place[1]}, which this module cannot use; compile it for "{place[0]}", without '
                "simulate, or copy the array to the host"
            ) from None
        raise InvalidType(f"cannot read {name} as an array in host memory: {error}") from error


def element_type(array: DeviceArray | Array, name: str) -> DType:
    try:
        return dtype_of(array.dtype)
    except InvalidType:
        raise InvalidType(f"{name} has the dtype {array.dtype}, which texpr does not have") from None


def wrong_dtype(given: np.dtype[Any], name: str, dtype: DType, op: str) -> InvalidType:
    short = f" ({dtype_of(given)})" if _KINDS.get(given.name, "b") != "b" else ""
    return InvalidType(f"{op}: {name} must be {dtype} ({dtype.long_name}), but is {given.name}{short}")


def checked(value: Any, name: str, dtype: DType, op: str) -> Array:
    """`value` as an array of `dtype`. Python numbers and lists are converted; arrays never are."""
    if is_array(value):
        array = view(value, name)
        if array.dtype is not dtype.numpy and array.dtype.name != dtype.long_name:
            raise wrong_dtype(array.dtype, name, dtype, op)
        return array
    if isinstance(value, list | tuple):
        refuse_masked(value, name)
    try:
        is_integer = type(value) is int and dtype.numpy.kind in "iu" and value.bit_length() < 64
        if is_integer or (type(value) is float and dtype.is_float):  # much quicker
            return np.array(value, dtype.numpy)
        natural = np.array(value)
        kind = _KINDS.get(natural.dtype.name, natural.dtype.kind)
        if kind in {"f": "biuf", "b": "b"}.get(dtype.kind, "biu") or (not natural.size and kind == "f"):
            if dtype.bits < 8 and not np.array_equal(natural.astype(dtype.numpy).astype(np.int8), natural):
                raise OverflowError(f"it has a number outside {dtype.lowest} to {dtype.highest}")
            return np.array(natural.tolist(), dtype.numpy)
    except (OverflowError, RuntimeError, TypeError, ValueError) as error:
        raise InvalidValue(f"{op}: {name} is not a valid {dtype} array: {error}") from None
    raise InvalidType(
        f"{op}: {name} must be {dtype} data, not {type(value).__name__}"
        + (f" of {natural.dtype}" if natural.ndim else "")
    )


def plain(array: Array, dtype: DType | None = None) -> Array:
    """The array itself if a kernel can read it as it lies, or else a copy."""
    flags = array.flags
    if flags.c_contiguous and flags.aligned and array.dtype.isnative:
        return array
    return np.array(array, dtype.numpy if dtype else array.dtype.newbyteorder("="), order="C")


def shapes_of(program: Program, values: Sequence[Any]) -> tuple[Shape, ...]:
    """Returns the shapes of a call's arguments, wherever they lie."""
    pairs = zip(values, program.inputs)
    return tuple([tuple((x if is_array(x) else checked(x, s.name, s.dtype, program.name)).shape) for x, s in pairs])


class Binder:
    """Finds the dims of a call, and checks the shapes and the guards."""

    def __init__(self, program: Program) -> None:
        self.program = program
        self.steps = solution_steps([stage.shape for stage in program.inputs])
        self.guards = program.call_guards
        self.magnitude = ix.ZERO if any(data_sizes(program)) else magnitude(program)  # each part then checks its own

    def bind(self, shapes: Sequence[Shape]) -> dict[Var, int]:
        name, inputs = self.program.name, self.program.inputs
        for stage, shape in zip(inputs, shapes):
            if len(shape) != len(stage.shape):
                raise InvalidValue(f"{name}: {_mismatch(stage, shape)}, with {len(shape)} axes for {len(stage.shape)}")
        dims: dict[Var, int] = {}
        for step in self.steps:
            size, scale = shapes[step.argument][step.axis], ix.evaluate(step.scale, dims)
            dims[step.dim] = (size - ix.evaluate(step.rest, dims)) // scale if scale else 0
        seen = set()  # a model has many inputs of one shape
        for stage, shape in zip(inputs, shapes):
            if (stage.shape, shape) in seen:
                continue
            seen.add((stage.shape, shape))
            for axis, (extent, size) in enumerate(zip(stage.shape, shape)):
                if ix.evaluate(extent, dims) != size or any(dims[var] < 0 for var in extent.free):
                    raise InvalidValue(f"{name}: {_mismatch(stage, shape)}: {self._why(stage, axis, size, dims)}")
        if (reach := ix.evaluate(self.magnitude, dims)) > limits.MAGNITUDE:
            values = ", ".join(f"{var} = {size}" for var, size in dims.items())
            raise OutOfMemory(f"{name}: with {values}, its size arithmetic reaches about {reach}, {TOO_LARGE}")
        for guard in self.guards:
            if not reference.holds(guard.condition, dims):
                raise guard.failure(name, dims)
        return dims

    def _why(self, stage: Input, axis: int, size: int, dims: dict[Var, int]) -> str:
        extent, inputs = stage.shape[axis], self.program.inputs
        sources = [step for step in self.steps if step.dim in extent.free]
        others = [step for step in sources if (inputs[step.argument], step.axis) != (stage, axis)]
        known = " and ".join(f"{s.dim} = {dims[s.dim]} from axis {s.axis} of {inputs[s.argument].name}" for s in others)
        if len(others) < len(sources):
            return f"axis {axis} has size {size}, which {extent} cannot be" + (f", as {known}" if known else "")
        return f"axis {axis} has size {size}, not {ix.evaluate(extent, dims)}" + (f", as {known}" if known else "")


def _mismatch(stage: Input, shape: Shape) -> str:
    return f"{stage.name} must be {Printer().type(stage)}, but has shape {shape}"
