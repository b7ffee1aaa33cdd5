"""Turns a call's arguments into arrays, and their shapes into dims."""

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from texpr.errors import InvalidType, InvalidValue
from texpr.ir import index as ix
from texpr.ir import reference
from texpr.ir.dtypes import BF16, Array, DType, dtype_of
from texpr.ir.index import Var
from texpr.ir.program import Input, Program
from texpr.ir.solve import solution_steps, solve
from texpr.ir.text import Printer

Shape = tuple[int, ...]


def is_array(value: Any) -> bool:
    return isinstance(value, np.ndarray) or (hasattr(value, "__dlpack__") and not isinstance(value, np.generic))


def view(value: Any, name: str) -> Array:
    """A NumPy array over the same memory as an array of any library."""
    if isinstance(value, np.ndarray):
        return np.asarray(value)
    try:
        torch = sys.modules.get("torch")
        if torch is not None and isinstance(value, torch.Tensor):
            value = value.detach().resolve_conj().resolve_neg()
            if value.dtype == torch.bfloat16:  # NumPy's DLPack has no such type
                return np.from_dlpack(value.view(torch.int16)).view(BF16.numpy)
        return np.from_dlpack(value)
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise InvalidType(f"cannot read {name} as an array in host memory: {error}") from error


def element_type(array: Array, name: str) -> DType:
    try:
        return dtype_of(array.dtype)
    except InvalidType:
        raise InvalidType(f"{name} has the dtype {array.dtype}, which texpr does not have") from None


def checked(value: Any, name: str, dtype: DType, op: str) -> Array:
    """`value` as an array of `dtype`. Python numbers and lists are converted; arrays never are."""
    if is_array(value):
        array = view(value, name)
        if array.dtype.name != dtype.long_name:
            short = f" ({dtype_of(array.dtype)})" if array.dtype.kind in "fiu" and array.itemsize <= 8 else ""
            raise InvalidType(f"{op}: {name} must be {dtype} ({dtype.long_name}), but is {array.dtype.name}{short}")
        return array
    try:
        natural = np.array(value)
        kind = "f" if natural.dtype.name == BF16.long_name else natural.dtype.kind
        if kind in {"f": "biuf", "b": "b"}.get(dtype.kind, "biu") or (not natural.size and kind == "f"):
            return np.array(natural.tolist(), dtype.numpy)
    except (ValueError, OverflowError) as error:
        raise InvalidValue(f"{op}: {name} is not a valid {dtype} array: {error}") from None
    raise InvalidType(
        f"{op}: {name} must be {dtype} data, not {type(value).__name__}"
        + (f" of {natural.dtype}" if natural.ndim else "")
    )


def plain(array: Array, dtype: DType) -> Array:
    """The array itself if a kernel can read it as it lies, or else a copy."""
    flags = array.flags
    if flags.c_contiguous and flags.aligned and array.dtype.isnative:
        return array
    return np.array(array, dtype.numpy, order="C")


class Binder:
    """Finds the dims of a call, and checks the shapes and the guards."""

    def __init__(self, program: Program) -> None:
        self.program = program
        self.steps = solution_steps([stage.shape for stage in program.inputs])

    def bind(self, shapes: Sequence[Shape]) -> dict[Var, int]:
        name, inputs = self.program.name, self.program.inputs
        for stage, shape in zip(inputs, shapes):
            if len(shape) != len(stage.shape):
                raise InvalidValue(f"{name}: {_mismatch(stage, shape)}, with {len(shape)} axes for {len(stage.shape)}")
        found = solve(self.steps, [list(map(ix.index, shape)) for shape in shapes])
        dims = {var: ix.evaluate(value, {}) for var, value in found.items()}
        for stage, shape in zip(inputs, shapes):
            for axis, (extent, size) in enumerate(zip(stage.shape, shape)):
                if ix.evaluate(extent, dims) != size or any(dims[var] < 0 for var in extent.free):
                    raise InvalidValue(f"{name}: {_mismatch(stage, shape)}: {self._why(stage, axis, size, dims)}")
        for guard in self.program.guards:
            if not reference.holds(guard.condition, dims):
                values = ", ".join(f"{var} = {dims[var]}" for var in dims if var in guard.condition.free)
                raise guard.error(f"{name}: {values}, but {guard.reason}")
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
