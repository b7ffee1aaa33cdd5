"""The whole compiler: the passes in order, from formulas to a backend."""

from texpr import progress, ranks
from texpr.flow.capacity import with_even_steps
from texpr.flow.hoisting import move_work
from texpr.graph.activations import keep_wide_outputs_exact
from texpr.graph.constant_folding import fold_constants
from texpr.graph.groups import join_narrow_groups
from texpr.graph.inline import inline
from texpr.graph.integers import fold_quantisation
from texpr.graph.layout import choose_layouts
from texpr.graph.means import shift_means
from texpr.graph.narrow import narrow_exact_products, store_operands_narrow, store_weights_narrow
from texpr.graph.normalize import extract_factors, hoist_reductions, simplify
from texpr.graph.powers import shift_powers_of_two
from texpr.graph.precision import lower_precision
from texpr.graph.reciprocals import multiply_by_reciprocals
from texpr.graph.shard import shard
from texpr.graph.state_views import dissolve_state_views
from texpr.graph.steps import add_step, step_program
from texpr.graph.storage import Graph, assign_storage, with_own_starts
from texpr.graph.storage_types import lower_storage_types
from texpr.graph.tables import select_from_tables
from texpr.graph.winograd import use_winograd
from texpr.ir.dtypes import I32, TF32
from texpr.ir.magnitudes import magnitude
from texpr.ir.program import Loop, Program
from texpr.runtime.backend import Backend, Reference
from texpr.schedule.kernels import Planner
from texpr.schedule.machine import Machine
from texpr.schedule.plan import default_plan
from texpr.schedule.plan_file import StoredPlans
from texpr.schedule.scheduler import schedule
from texpr.targets import registry
from texpr.targets.registry import Options


def optimise(program: Program, machine: Machine, is_step: bool = False) -> Graph:
    """Runs the graph passes, which decide what is stored, and in which type and layout."""
    program = dissolve_state_views(program)
    program = with_own_starts(program)
    program = simplify(program)
    if machine.contracts(I32):
        program = fold_quantisation(program, machine.byte_operands)
    program = hoist_reductions(program)
    strategy = machine.strategy
    program = extract_factors(program, past_casts=strategy.stores_narrow)
    program, fused = inline(program, strategy.pads_on_reading, strategy.stores_narrow, strategy.gathers_operands)
    program = shift_means(program)
    program = fold_constants(program)
    program = choose_layouts(program, strategy.gathers_operands)
    if machine.strategy.shuffles_lanes:
        program = join_narrow_groups(program, machine.vector_bytes)
    if machine.strategy.uses_winograd:
        program = use_winograd(program)
    program = multiply_by_reciprocals(program)
    program = narrow_exact_products(program, [unit.operands for unit in machine.matrix_units])
    program = store_operands_narrow(program, machine.operand_types)
    if machine.strategy.stores_narrow:
        program = store_weights_narrow(program)
    program = shift_powers_of_two(program)
    if machine.threads == 1 and not machine.looks_up:  # threads that share an operation each look up their own
        program = select_from_tables(program)
    program = lower_storage_types(program)
    graph = assign_storage(program, fused, is_step)
    for loop in (stage for stage in graph.program.stages if isinstance(stage, Loop)):
        add_step(graph, loop, optimise(step_program(loop, graph.program), machine, is_step=True))
    return graph


def planner_for(program: Program, target: str, options: Options) -> Planner:
    """Returns the plans that the options give, or else the default ones."""
    return StoredPlans(options.plans, registry.find(target).machine, program.name) if options.plans else default_plan


def backend_for(program: Program, target: str, options: Options, planner: Planner | None = None) -> Backend:
    """Lowers the precision, optimises and schedules. The target's backend then lowers and prints the kernels."""
    magnitude(program)  # refuses constants that no printer could write
    machine = None if target == "reference" else registry.find(target).machine
    if machine or options.precision:
        program = move_work(with_even_steps(program))
    if machine and machine.strategy.stores_narrow:
        program = keep_wide_outputs_exact(program)
    if options.precision:
        units = machine.matrix_units if machine else ()
        program = lower_precision(program, options.precision, any(unit.operands is TF32 for unit in units))
    if target == "reference":
        return Reference(shift_means(program))
    chosen, planner = registry.find(target), planner or planner_for(program, target, options)
    with progress.doing(f"simplifying the {len(program.stages):,} stages of {program.name}"):
        graph = optimise(program, chosen.machine)
    with progress.doing(f"scheduling {program.name} for {chosen.machine.name}"):
        scheduled = schedule(graph, chosen.machine, planner, chosen.lower)
    if isinstance(planner, StoredPlans):
        planner.check_names(kernel.name for kernel in scheduled.kernels)
    with progress.doing(f"generating the {len(scheduled.kernels):,} kernels of {program.name}"):
        backend = chosen.backend(scheduled, options)
    backend.precision = options.precision
    return backend


def compile_program(
    program: Program, target: str, options: Options, planner: Planner | None = None
) -> tuple[Program, Backend]:
    """Returns this rank's share of the program, and the backend that runs it."""
    if options.shard and ranks.count() > 1:
        copies = target == "reference" or not registry.find(target).machine.strategy.blocked_types
        program = shard(program, ranks.rank(), ranks.count(), copies)
    return program, backend_for(program, target, options, planner)
