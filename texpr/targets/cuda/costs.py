"""What each call and primitive of a CUDA kernel does, for the cost model.

The lengths of the math functions are round figures for their usual paths, and are not counted from machine code.
"""

import dataclasses
import functools
import re
from collections.abc import Sequence

import numpy as np

from texpr.codegen.buffers import buffer_of
from texpr.codegen.loop import Call, Reg
from texpr.ir import index as ix
from texpr.ir.dtypes import F64, Array, DType, precision_of
from texpr.ir.expr import Const, Load
from texpr.ir.primitives import APPROXIMATE, MATH
from texpr.schedule.instructions import (
    INSTANCE,
    THREAD,
    Derived,
    Effect,
    InstructionSet,
    LoadStore,
    Mode,
    MultiplyAdds,
    Result,
    Transfer,
    Wait,
    Work,
    address_at,
)
from texpr.targets.cuda.bulk_costs import bulk_calls
from texpr.targets.cuda.spread_calls import spread_costs

ISSUE, SPECIAL, DOUBLE, SHARED = "instruction issue", "special-function units", "f64 units", "shared memory"
_WARP = 32
_COPY_ASYNC = r"copy_async(\d)?"
_MMA = r"mma_(\w+)(?:<\d>)?"

# The instructions that each takes in f32, and how many of those go to the special-function units.
_LONG = {
    **dict.fromkeys(MATH, (24, 1)),
    **{"exp": (8, 1), "exp2": (4, 1), "rsqrt": (4, 1), "sqrt": (8, 1), "div": (9, 1), "tanh": (16, 2), "pow": (60, 2)},
    **dict.fromkeys(("floordiv", "mod", "fmod", "quotient", "index_div", "index_mod"), (24, 3)),
    **dict.fromkeys(("floor", "ceil", "round", "trunc", *APPROXIMATE), (1, 1)),
}


def _primitive(op: str, source: DType, result: DType, lanes: int) -> Sequence[Effect]:
    if op in ("copy", "splat", "bitcast"):
        return ()
    instructions, special = _LONG.get(op, (1, 0))
    if op == "cast":  # a 16-bit float is converted by the ordinary units
        is_slow = F64 in (source, result) or (source.is_int != result.is_int and (source.is_float or result.is_float))
        return [Work(ISSUE), *[Work(SPECIAL)] * is_slow]
    if source is F64:
        instructions *= 3 if op in _LONG else 1
        return [Work(ISSUE, cost=instructions), Work(DOUBLE, cost=instructions)]
    # An i64 takes two instructions, but many indices are printed in 32 bits.
    cost = instructions * (1.5 if source.size == 8 else 1)
    return [Work(ISSUE, cost=cost), *[Work(SPECIAL, cost=special)] * bool(special)]


def _access(address: Load, lanes: int, is_store: bool) -> Sequence[Effect]:
    size = lanes * address.dtype.size
    if buffer_of(address).local:
        return [Work(ISSUE), Work(SHARED, cost=max(size / 4, 1))]
    return [Work(ISSUE, cost=2), Transfer(address, size, Mode.NEVER if is_store else Mode.ON_USE)]


def _move(call: Call, match: re.Match[str]) -> Sequence[Effect]:
    sides = address_at(call, 0), address_at(call, 1)
    return [LoadStore(side, int(match[1]) // side.dtype.bits, n == 0) for n, side in enumerate(sides)]


def _copy_async(call: Call, match: re.Match[str], cost: float = 1.0) -> Sequence[Effect]:
    valid, size = call.args[2], int(match[1] or 16)
    assert isinstance(valid, Reg | Const)
    return [
        Work(ISSUE, cost=4),
        Work(SHARED, cost=cost * size / 4),
        Transfer(address_at(call, 1), size, Mode.ASYNCHRONOUS, guard=valid),
    ]


def _load_or_zero(call: Call, match: re.Match[str]) -> Sequence[Effect]:
    valid = call.args[2]
    assert isinstance(valid, Reg | Const)
    return [Work(ISSUE, cost=3), Transfer(address_at(call, 1), int(match[1]) // 8, Mode.ON_USE, guard=valid)]


def _bits_for(count: Array) -> Array:
    return np.asarray(np.ceil(np.log2(np.clip(count, 1, 1024))), np.int64)


def _team_size(threads: Array, items: Array, groups: Array, least: Array) -> Array:
    spare = np.maximum(_bits_for(threads) - _bits_for(groups), _bits_for(least))
    return np.asarray(1 << np.minimum(np.minimum(_bits_for(items), _bits_for(threads)), spare))


def _shuffles(team: Array, width: Array) -> Array:
    return np.asarray(np.maximum(_bits_for(np.minimum(team * width, _WARP)) - _bits_for(width), 0))


def _exchanges(team: Array, width: Array) -> Array:
    """Returns the shuffles, barriers and accesses to shared memory that a thread takes to join a team's values."""
    through_memory = (team * width > _WARP) & (team > 1)
    return np.asarray(_shuffles(team, width) + through_memory * (3 + team * width // np.maximum(width, _WARP)))


def _team(call: Call, match: re.Match[str]) -> Sequence[Effect]:
    steps = Derived(_exchanges, call.args[1:] if match[1] == "team" else (call.args[2], ix.ONE))
    return [Work(ISSUE, steps, cost=4), Work(SHARED, steps, instructions=steps)]


def _warp_matrix(call: Call, match: re.Match[str], cost: float = 1.0) -> Sequence[Effect]:
    dtype = precision_of(match[1])
    return [Work(ISSUE), MultiplyAdds(dtype, 16 * 8 * 32 // dtype.size // _WARP, cost)]


def _warp_group_matrix(call: Call, match: re.Match[str]) -> Sequence[Effect]:
    """It reads 32 bytes of terms for each column from shared memory, and for each row unless those are in registers."""
    dtype, columns, threads = precision_of(match[1]), int(match[2]), 4 * _WARP
    words = (columns + (0 if match[3] else 64)) * 8 // threads
    return [
        Work(ISSUE, cost=4),
        Work(SHARED, words),
        MultiplyAdds(dtype, 64 * columns * 32 // dtype.size // threads),
    ]


INSTRUCTIONS = InstructionSet(
    calls={
        **spread_costs(ISSUE, SHARED),
        r"(?:load|store|share)(\d+)": _move,
        r"load_or_zero(\d+)": _load_or_zero,
        _COPY_ASYNC: _copy_async,
        r"atomic(Add|Max|Min)": lambda call, match: [LoadStore(address_at(call, 0), 1, True)],
        r"await_copies<(\d+)>": lambda call, match: [Wait(int(match[1]))],
        "await_all_copies": lambda call, match: [Wait()],
        "__syncthreads": lambda call, match: [Work(ISSUE), Work(SHARED, 0, instructions=1)],
        "team_size": lambda call, match: [Work(ISSUE, cost=16), Result(Derived(_team_size, call.args))],
        r"(team|scan)_\w+": _team,
        r"load_matrix_x(\d)\w*": lambda call, match: [Work(ISSUE), Work(SHARED, cost=int(match[1]))],
        r"load_bytes_trans<\d>": lambda call, match: [Work(ISSUE, cost=5), Work(SHARED, cost=4)],
        _MMA: _warp_matrix,
        r"wgmma_([a-z]+\d+)_(\d+)(_held)?<.*>": _warp_group_matrix,
        r"round_to_tf32<(\d+)>": lambda call, match: [Work(ISSUE, cost=2 * int(match[1]))],
        r"describe|commit_copies|\w+_wgmma(<\d>)?": lambda call, match: [Work(ISSUE)],
        "transpose_pairs": lambda call, match: [Work(ISSUE, cost=16), Work(SHARED, cost=4)],
        "advanced|end_block": lambda call, match: [Work(ISSUE, cost=2)],
        "uniform": lambda call, match: [Work(ISSUE), Result(Derived(np.asarray, call.args))],
        "await_earlier_kernels|start_next_kernel": lambda call, match: [Work(ISSUE)],
        "prefetch_share": lambda call, match: [Work(ISSUE, cost=4)],  # it moves only bytes that are loaded later
        r"pin_\w+<\d+>": lambda call, match: [],
        **bulk_calls(ISSUE, SHARED),
    },
    primitive=_primitive,
    access=_access,
    variables={"blockIdx.x": ix.index(INSTANCE), "threadIdx.x": ix.index(THREAD)},
    warp=_WARP,
    arrays_in_registers=True,
    default_unroll=4,
)

HOPPER_INSTRUCTIONS = dataclasses.replace(
    INSTRUCTIONS,
    calls={
        **INSTRUCTIONS.calls,
        # On an H100 only wgmma reaches the peak. Luo et al. (arXiv:2501.12084) measured 62.9% of it for mma.sync.
        _MMA: functools.partial(_warp_matrix, cost=1 / 0.629),
        # This is fitted to the times of large products with and without bulk copies.
        _COPY_ASYNC: functools.partial(_copy_async, cost=1.5),
    },
)
