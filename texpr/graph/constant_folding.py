"""Constant folding: a stage that depends on constants alone is computed at compile time, by the reference.

It runs after inlining, so that a weight that is better kept narrow, and widened where it is used, is no longer a stage.
"""

import numpy as np

from texpr.ir import reference
from texpr.ir.expr import Stage
from texpr.ir.program import Collective, Constant, Loop, Program, constant, dims_used, producers, relinked, transform
from texpr.mapped import release


def fold_constants(program: Program) -> Program:
    """Computes now each stored stage that depends on constants alone."""

    def rebuild(stage: Stage, new: dict[Stage, Stage]) -> Stage:
        result = relinked(stage, new)
        sources = producers(result)
        if not sources or not all(isinstance(source, Constant) for source in sources):
            return result
        if isinstance(stage, Collective | Loop) or dims_used(result):
            return result
        folded = constant(stage.name, np.require(reference.evaluate_stage(result, {}, {}), requirements=["C", "O"]))
        release(source.array for source in sources if isinstance(source, Constant))
        return folded

    return transform(program, rebuild)
