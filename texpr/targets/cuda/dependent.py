"""Programmatic dependent launch: a kernel starts while the one before it ends, and waits for it on the GPU.

Such a kernel waits before it touches anything but weights, even if it does not need the kernel before it. That makes
the order transitive: a kernel that has ended has seen all earlier ones end.

Its other inputs cannot be `__restrict__`, so ptxas keeps their loads behind every store. A kernel that would lose more
by that than an early start saves is launched in the plain way.
"""

import itertools
from collections.abc import Sequence
from dataclasses import replace

from texpr.codegen import loop, tile
from texpr.codegen.buffers import Buffer, TensorMap
from texpr.codegen.loop import Function
from texpr.codegen.tile import Kernel
from texpr.ir import index as ix
from texpr.ir.expr import Load
from texpr.ir.program import Constant
from texpr.schedule.packing import Packed
from texpr.schedule.steps import KernelCall, Schedule
from texpr.targets.cuda.library import FUNCTION
from texpr.targets.cuda.machine import VECTOR_BYTES

_LEAST_PREFETCHED = 256 << 10  # bytes of a weight
_MOST_PIECES = (1 << 32) - 1

DEPENDENT_FUNCTIONS = {
    "await_earlier_kernels": f"""\
// Returns once the kernel before this one has ended, and its writes can be seen.
{FUNCTION} void await_earlier_kernels() {{ asm volatile("griddepcontrol.wait;" ::: "memory"); }}""",
    "start_next_kernel": f"""\
// Once every block has called this, the next kernel's blocks may take what room is left.
{FUNCTION} void start_next_kernel() {{ asm volatile("griddepcontrol.launch_dependents;"); }}""",
    "prefetch_share": f"""\
// The first blocks ask L2 for up to 16 KiB each of a weight, which is cut evenly among all blocks. A piece is 16 bytes.
{FUNCTION} void prefetch_share(const void* weight, unsigned pieces) {{
  if (threadIdx.x != 0 || blockIdx.x >= 1024 || pieces < gridDim.x) return;
  const unsigned share = pieces / gridDim.x;
  const char* start = (const char*)weight + 16ull * share * blockIdx.x;
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(start), "r"(16 * min(share, 1024u)));
}}""",
}

DEPENDENT_LAUNCH = (
    "{maps}cudaLaunchKernelEx(Dependent({tasks}, {threads}, {local_bytes}, queue), {kernel}, {arguments});"
)
DEPENDENT_HOST_FUNCTIONS = {
    "Dependent": """\
// The configuration of a launch that may start before the kernel before it has ended.
namespace {
struct Dependent {
  cudaLaunchAttribute attribute = {};
  cudaLaunchConfig_t config = {};
  Dependent(unsigned blocks, unsigned threads, size_t shared_bytes, cudaStream_t queue) {
    attribute.id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attribute.val.programmaticStreamSerializationAllowed = 1;
    config.gridDim = dim3(blocks), config.blockDim = dim3(threads), config.dynamicSmemBytes = shared_bytes;
    config.stream = queue, config.attrs = &attribute, config.numAttrs = 1;
  }
  operator const cudaLaunchConfig_t*() const { return &config; }
};
}  // namespace"""
}


def dependent_kernels(schedule: Schedule) -> list[Function]:
    """Returns the schedule's kernels. Those with `unsettled` parameters may start before the last one has ended."""
    calls: dict[Kernel, list[KernelCall]] = {kernel: [] for kernel in schedule.lowered}
    for call in (call for step in schedule.steps for variant in step.variants for call in variant.launches):
        assert isinstance(call.kernel, Kernel)
        calls[call.kernel].append(call)
    weights = {kernel: _weights(schedule, kernel, own) for kernel, own in calls.items()}
    steps = [{call.kernel for variant in step.variants for call in variant.launches} for step in schedule.steps]
    streaming = {kernel for kernel, own in weights.items() if any(size >= _LEAST_PREFETCHED for size in own.values())}
    # Blocks that start early crowd onto the multiprocessors that are free first, which costs up to 70% on an H100 where
    # they are few. That is worth risking only where they can fetch weights meanwhile.
    leading = {kernel for step, after in itertools.pairwise(steps) if after & streaming for kernel in step}
    return [
        function if _loads_ahead(kernel) else _dependent(kernel, function, weights[kernel], kernel in leading)
        for kernel, function in schedule.lowered.items()
    ]


def _loads_ahead(kernel: Kernel) -> bool:
    """Returns whether a kernel counts on ptxas to start the loads of later steps before an earlier step's stores."""
    steps = tile.statements(kernel.body)
    return any(isinstance(step, tile.Sweep) or (isinstance(step, tile.For) and step.by_thread) for step in steps)


def _weights(schedule: Schedule, kernel: Kernel, calls: Sequence[KernelCall]) -> dict[Buffer, int]:
    """Returns the parameters that are weights in every launch of a kernel, with the least bytes of each."""
    return {
        parameter: min((ix.product(x.shape).const or 0) * schedule.types[x].size for x in stages)
        for parameter, *stages in zip(kernel.parameters, *(call.arguments for call in calls))
        if stages and all(isinstance(stage, Constant | Packed) for stage in stages)
    }


def _dependent(kernel: Kernel, function: Function, weights: dict[Buffer, int], starts_next: bool) -> Function:
    streamed = _read_at_fixed_places(function)
    start: list[loop.Statement] = [
        loop.Call("prefetch_share", (weight, ix.index(min(size // VECTOR_BYTES, _MOST_PIECES))))
        for weight, size in weights.items()
        if size >= _LEAST_PREFETCHED and weight in streamed
    ]
    start.append(loop.Call("await_earlier_kernels", ()))
    # A contraction's block fills its multiprocessor, so the next kernel's blocks would crowd onto the idle ones.
    if starts_next and not any(isinstance(step, tile.Contract) for step in tile.statements(kernel.body)):
        start.append(loop.Call("start_next_kernel", ()))
    tensors = (each for each in function.parameters if isinstance(each, Buffer) and not isinstance(each, TensorMap))
    return replace(function, body=[*start, *function.body], unsettled=frozenset(tensors) - weights.keys())


def _read_at_fixed_places(function: Function) -> set[object]:
    """Returns the buffers that a kernel loads from at no place that data chooses. An embedding table is not one."""
    from_data: set[object] = set()
    loaded, gathered = set[object](), set[object]()
    for step in loop.statements(function.body):
        inputs = loop.inputs_of(step)
        if any(isinstance(part, Load) or not from_data.isdisjoint(loop.needs_of(part)) for part in inputs):
            from_data.add(step.var if isinstance(step, loop.Loop) else loop.defined_by(step))
        for part in inputs:
            if isinstance(part, Load):
                source, *variables = loop.needs_of(part)
                is_gather = isinstance(step, loop.Read) and step.offsets is not None
                (gathered if is_gather or not from_data.isdisjoint(variables) else loaded).add(source)
    return loaded - gathered
