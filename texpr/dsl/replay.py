"""Builds the stages of a finished program again, inside the op that is being traced."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from texpr.dsl import trace
from texpr.dsl.data_sizes import define_size
from texpr.ir import expr as ex
from texpr.ir import index as ix
from texpr.ir.expr import Stage
from texpr.ir.index import Index, Var
from texpr.ir.program import Collective, DataSize, Program, StageRewriter, own_dims, renamed


def replayed(program: Program, sources: Sequence[Stage], dims: Mapping[Var, Index]) -> dict[str, Stage]:
    """Returns the program's outputs, with `sources` for its inputs and values for some of its dims."""
    new: dict[Stage, Stage] = dict(zip(program.inputs, sources))
    dims = {**dims, **{dim: ix.index(trace.new_dim(dim.name)) for dim in own_dims(program)}}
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
    return {name: new[stage] for name, stage in program.outputs.items()}
