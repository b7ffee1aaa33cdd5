"""A saved module as an op, which can also be given narrower shapes, or be called inside another op."""

import functools
from dataclasses import replace
from pathlib import Path
from typing import Any

from texpr.artifacts import txm
from texpr.dsl.definition import Definition, Parameter
from texpr.dsl.replay import replayed
from texpr.dsl.tensor import Tensor
from texpr.ir.program import Program, TensorType
from texpr.ir.solve import solution_steps, solve
from texpr.tracer import Settings, Tracer


def _replay(program: Program, arguments: dict[str, Any]) -> dict[str, Tensor]:
    """Builds the program's stages again, over tensors of its inputs' types."""
    sources = [arguments[stage.name].astype(stage.dtype).stage for stage in program.inputs]
    dims = solve(solution_steps([stage.shape for stage in program.inputs]), [stage.shape for stage in sources])
    return {name: Tensor(stage) for name, stage in replayed(program, sources, dims).items()}


class SavedTracer(Tracer):
    """Gives the program of a .txm file."""

    def __init__(self, path: Path, native: bool) -> None:
        self._saved = program = txm.read(path, native)
        parameters = tuple(Parameter(x.name, TensorType(x.dtype, x.shape, x.inout)) for x in program.inputs)
        exact = Definition(program.name, parameters, functools.partial(_replay, program), str(path))
        # Unlike a formula, it cannot take other dtypes or ranks. `inline` refuses those.
        super().__init__(program.name, lambda: replace(exact, build=exact.inline))

    def program(self, types: Settings = None, dims: Settings = None, params: Settings = None) -> Program:
        if types or dims or params:
            return txm.with_file(super().program(types, dims, params), self._saved.options)
        return self._saved
