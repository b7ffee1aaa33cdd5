"""A scan along consecutive elements of local memory: a prefix within each vector, and a carry from one to the next."""

import contextlib

from texpr.codegen.tile import Sweep
from texpr.ir import expr as ex
from texpr.ir import index as ix
from texpr.ir.primitives import COMBINERS, identity
from texpr.targets.xpu.core import Core
from texpr.targets.xpu.forms import first_obstacle
from texpr.targets.xpu.lanes import Lanes
from texpr.targets.xpu.machine import LANES

_DISTANCES = (1, 2, 4, 8)


def lower_scan(core: Core, op: Sweep) -> None:
    """The result has 32 bits, and each lane can store its own."""
    assert op.combine is not None
    builder, (axis,), combine, dtype = core.builder, op.ordered, COMBINERS[op.combine], op.out.dtype
    if (why := first_obstacle(core, op.value, axis)) is not None:
        core.remark(f"{op.out.stage.name.removesuffix('.lm')} takes a scalar loop for an operand: {why}")
    with contextlib.ExitStack() as blocks:
        for row in op.axes:
            blocks.enter_context(builder.loop(row, 0, row.size))
        emitter = blocks.enter_context(Lanes(core.context, core=core).hoisted([op.value], axis, axis.size))
        carry = builder.variable("carry", ex.const(identity(op.combine, dtype), dtype), 1)
        blocks.enter_context(builder.loop(axis, 0, axis.size, LANES))
        strip = emitter.vectors(axis, axis.size)
        prefix = builder.variable("prefix", strip.value(op.value), LANES)
        for distance in _DISTANCES:
            grown = builder.op(combine, strip.slid("vsllp", prefix, distance), prefix)
            prefix = builder.op("select", strip.first_lanes(ix.index(distance)), prefix, grown)
        last = builder.op(combine, carry, prefix)
        strip.store(op.out, last)
        for distance in _DISTANCES:
            last = strip.slid("vsrlp", last, distance)
        builder.assign(carry, strip.first_lane(last, "last"))
