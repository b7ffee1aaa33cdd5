"""The whole compiler, from formulas to a module."""

import functools

from texpr import ranks
from texpr.graph.inline import fold_constants, inline
from texpr.graph.integers import fold_quantisation
from texpr.graph.layout import choose_layouts
from texpr.graph.narrow import store_operands_narrow
from texpr.graph.normalize import extract_factors, hoist_reductions, simplify
from texpr.graph.precision import lower_precision
from texpr.graph.reciprocals import multiply_by_reciprocals
from texpr.graph.shard import shard
from texpr.graph.storage import Graph, assign_storage
from texpr.ir.dtypes import I32
from texpr.ir.program import Program
from texpr.runtime.backend import Backend, Reference
from texpr.runtime.module import Module
from texpr.schedule.machine import Machine
from texpr.schedule.plan import default_plan
from texpr.schedule.scheduler import Planner, schedule
from texpr.targets import registry
from texpr.targets.registry import Options


def optimise(program: Program, machine: Machine) -> Graph:
    program = simplify(program)
    if machine.contracts(I32):
        program = fold_quantisation(program, next(((d.a, d.b) for d in machine.matrix.dots if d.a.size == 1), None))
    program = hoist_reductions(program)
    program = extract_factors(program)
    program, fused = inline(program, pads_on_reading=bool(machine.cache_bytes))
    program = fold_constants(program)
    program = choose_layouts(program)
    program = multiply_by_reciprocals(program)
    program = store_operands_narrow(program, [engine.operands for engine in machine.engines])
    return assign_storage(program, fused)


def backend_for(program: Program, target: str, options: Options, planner: Planner = default_plan) -> Backend:
    if options.precision:
        program = lower_precision(program, options.precision)
    if target == "reference":
        return Reference(program)
    chosen = registry.find(target)
    return chosen.backend(schedule(optimise(program, chosen.machine), chosen.machine, planner), options)


def build(program: Program, target: str, options: Options, planner: Planner = default_plan) -> Module:
    rebuild = functools.partial(build, program, target, options, planner)
    if options.shard and ranks.count() > 1:
        copies = target == "reference" or not registry.find(target).machine.matrix.prepacks
        program = shard(program, ranks.rank(), ranks.count(), copies)
    return Module(program, backend_for(program, target, options, planner), rebuild)
