"""The shapes and types of an op's results, for the fake tensors with which torch traces a program."""

from collections.abc import Hashable
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import guard_or_false, statically_known_true

from texpr.errors import InvalidType, InvalidValue
from texpr.fingerprint import fingerprint
from texpr.ir.dtypes import DType
from texpr.ir.index import Var
from texpr.ir.program import Program
from texpr.ir.solve import solution_steps
from texpr.ir.text import Printer
from texpr.torch.sizes import dtype_from, dtype_to, evaluated
from texpr.tracer import Tracer


def _described(value: Any, name: str) -> tuple[DType, tuple[bool, ...]] | None:
    if not isinstance(value, torch.Tensor):
        return None
    return dtype_from(value.dtype), tuple(guard_or_false(size == 1) for size in value.shape)


class Shapes:
    def __init__(self, tracer: Tracer) -> None:
        self.tracer = tracer
        self._programs: dict[Hashable, Program] = {}

    def _program(self, arguments: dict[str, Any]) -> Program:
        def key(value: Any) -> Hashable:
            return tuple(map(key, value)) if isinstance(value, list) else _described(value, "") or fingerprint(value)

        if (keys := tuple(map(key, arguments.values()))) not in self._programs:
            self._programs[keys] = self.tracer.specialised(arguments, _described)
        return self._programs[keys]

    def results(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """Returns an empty tensor for each output. The guards are left to the call."""
        program = self._program(arguments)
        given = (x for value in arguments.values() for x in (value if isinstance(value, list) else [value]))
        tensors = [x for x in given if isinstance(x, torch.Tensor)]
        dims = _dims_of(program, tensors)
        used = {dim for x in program.outputs.values() for size in x.shape for dim in size.free}
        for size in (size for size in program.sizes if size.dim in used):
            most = evaluated(size.most, dims) if size.most is not None and size.most.free <= dims.keys() else None
            dims[size.dim] = torch.library.get_ctx().new_dynamic_size(max=most if isinstance(most, int) else None)
        device = next((x.device for x in tensors if x.device.type != "cpu"), "cpu")
        return {
            name: torch.empty([evaluated(size, dims) for size in x.shape], dtype=dtype_to(x.dtype), device=device)
            for name, x in program.outputs.items()
        }


def _dims_of(program: Program, tensors: list[Any]) -> dict[Var, Any]:
    def mismatch(number: int) -> str:
        stage, x = program.inputs[number], tensors[number]
        return f"{program.name}: {stage.name} must be {Printer().type(stage)}, but is {x.dtype}{list(x.shape)}"

    for number, (stage, x) in enumerate(zip(program.inputs, tensors, strict=True)):
        if x.dtype != dtype_to(stage.dtype) or x.ndim != len(stage.shape):
            raise (InvalidValue if x.dtype == dtype_to(stage.dtype) else InvalidType)(mismatch(number))
    dims: dict[Var, Any] = {}
    for step in solution_steps([stage.shape for stage in program.inputs]):
        size, scale = tensors[step.argument].shape[step.axis] - evaluated(step.rest, dims), evaluated(step.scale, dims)
        dims[step.dim] = 0 if statically_known_true(scale == 0) else size // scale
    for number, (stage, x) in enumerate(zip(program.inputs, tensors)):
        for declared, size in zip(stage.shape, x.shape):
            if not statically_known_true(fits := evaluated(declared, dims) == size):
                torch._check_value(fits, lambda: mismatch(number))
    return dims
