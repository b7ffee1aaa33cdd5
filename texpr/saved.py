"""A saved module as an op, which can also be given narrower shapes, or be called inside another op."""

import functools
from dataclasses import replace
from pathlib import Path
from typing import Any

from texpr.artifacts import txm
from texpr.dsl import trace
from texpr.dsl.data_sizes import define_size
from texpr.dsl.definition import Definition, Parameter
from texpr.dsl.tensor import Tensor
from texpr.ir import expr as ex
from texpr.ir import index as ix
from texpr.ir.expr import Stage
from texpr.ir.program import Collective, DataSize, Program, StageRewriter, TensorType, own_dims, renamed
from texpr.ir.solve import solution_steps, solve
from texpr.tracer import Settings, Tracer


def _replay(program: Program, arguments: dict[str, Any]) -> dict[str, Tensor]:
    """Builds the program's stages again, over tensors of its inputs' types."""
    new: dict[Stage, Stage] = {stage: arguments[stage.name].astype(stage.dtype).stage for stage in program.inputs}
    dims = solve(solution_steps([stage.shape for stage in new]), [stage.shape for stage in new.values()])
    dims |= {dim: ix.index(trace.new_dim(dim.name)) for dim in own_dims(program)}
    for guard in program.guards:
        trace.require(ex.substitute(guard.condition, dims), guard.reason, guard.error)
    state = trace.current()
    for stage in program.stages:
        if stage not in new:
            new[stage] = made = StageRewriter(new, dims).stage(stage)
            if isinstance(made, Collective):
                new[stage] = state.collective = replace(made, after=state.collective)
    for size in program.sizes:
        define_size(DataSize(renamed(size.dim, dims), new[size.source], size.most and ix.substitute(size.most, dims)))
    return {name: Tensor(new[stage]) for name, stage in program.outputs.items()}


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
