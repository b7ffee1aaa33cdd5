"""The whole compiler, from formulas to a module."""

from texpr.errors import InvalidValue
from texpr.graph.inline import fold_constants, inline
from texpr.graph.normalize import extract_factors, hoist_reductions, simplify
from texpr.graph.storage import Graph, assign_storage
from texpr.ir.program import Program
from texpr.runtime.backend import Backend, Reference
from texpr.runtime.module import Module
from texpr.schedule.plan import default_plan
from texpr.schedule.scheduler import Planner, schedule
from texpr.targets import registry
from texpr.targets.registry import Options


def optimise(program: Program) -> Graph:
    program = simplify(program)
    program = hoist_reductions(program)
    program = extract_factors(program)
    program, fused = inline(program)
    program = fold_constants(program)
    return assign_storage(program, fused)


def backend_for(program: Program, target: str, options: Options, planner: Planner = default_plan) -> Backend:
    if options.threads is not None and (type(options.threads) is not int or options.threads < 1):
        raise InvalidValue(f"threads must be a positive integer, not {options.threads!r}")
    if target == "reference":
        return Reference(program)
    chosen = registry.find(target)
    return chosen.backend(schedule(optimise(program), chosen.machine, planner), options)


def build(program: Program, target: str, options: Options, planner: Planner = default_plan) -> Module:
    return Module(program, backend_for(program, target, options, planner), (build, (program, target, options, planner)))
