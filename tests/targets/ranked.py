"""What each rank does in the tests of collectives."""

import json
import os

import ml_dtypes
import numpy as np

import texpr as tx
from tests.support import assert_close, normal
from tests.targets.cuda import standin
from texpr import ranks
from texpr.models import Generator
from texpr.runtime.communicator import Communicator

SIMULATED = ("cuda:sm_80", "bang", "xpu")
PROMPT, NEW_TOKENS = [3, 41, 17, 8, 29], 7


@tx.op(x="f32[N]", whole="i32[3]", long="i64[3]", half="bf16[N]")
def in_groups(x, whole, long, half):
    results = {name: tx.ops.all_reduce(x, name) for name in ("sum", "prod", "min", "max", "avg")}
    results |= {"wholes": tx.ops.all_reduce(whole, "prod"), "longs": tx.ops.all_reduce(long)}
    return results | {"all": tx.ops.all_gather(half), "last": tx.ops.broadcast(x + 1, ranks.count() - 1)}


def in_pairs(x):
    tx.ops.send(x * 2, 0, source=1)
    return tx.ops.all_reduce(tx.ops.recv(x.shape, "f32", 1, destination=0) + x)


def _inputs(rank, size):
    x, whole = normal(size, seed=rank), np.array([2, -3, 7], np.int32) + rank
    return x, whole, whole.astype(np.int64) << 40, x.astype(ml_dtypes.bfloat16)


def check_collectives(target, simulate, sizes=(37, 0)):
    groups = tx.compile(in_groups, target, simulate=simulate)
    pairs = tx.compile(tx.op(in_pairs, x="f32[N]"), target, simulate=simulate) if ranks.count() == 2 else None
    for size in sizes:
        x, whole, long, half = map(np.stack, zip(*(_inputs(rank, size) for rank in range(ranks.count()))))
        reduced = (x.sum(0), x.prod(0), x.min(0), x.max(0), x.mean(0), whole.prod(0), long.sum(0))
        assert_close(groups(*_inputs(ranks.rank(), size)), (*reduced, half, x[-1] + 1))
        if pairs:
            assert_close(pairs(x[ranks.rank()]), x[0] + 3 * x[1])


def every_collective():
    for target in SIMULATED:
        check_collectives(target, True)
    with standin.installed() as cupy:
        check_collectives("cuda:sm_90", False, (37, 37, 37, 0))
        assert cupy.counts["exchanges"] == 3 * (9 + 2 * (ranks.count() - 1)) + 2
        assert (cupy.counts["captures"], cupy.counts["replays"]) == (1, 2)

        # Rank 1 changes its addresses when rank 0 does not.
        module = tx.compile(tx.op(x="f32[N]")(lambda x: tx.ops.all_reduce(x)), "cuda:sm_90")
        with cupy.Device(ranks.rank()):
            x, y, out = (cupy.asarray(np.full(5, value, np.float32)) for value in (1, 10, 0))
            for turn in (0, 0, 0, 1, 1, 0, 1, 1):
                module.run({"x": y if turn and ranks.rank() else x}, out=dict.fromkeys(module.outputs, out))
                assert_close(out.get(), np.full(5, 1 + (10 if turn else 1) * (ranks.count() - 1), np.float32))


def tokens(folder, target, simulate=False):
    return list(Generator(folder, target, simulate=simulate, capacity=16).tokens(PROMPT, NEW_TOKENS))


def check_llama(folder, expected, target):
    if target != "standin":
        assert tokens(folder, target, simulate=True) == expected, target
        return
    with standin.installed() as cupy:
        assert tokens(folder, "cuda:sm_90") == expected
        # The prompt and the first step are launched directly.
        assert (cupy.counts["captures"], cupy.counts["replays"]) == (1, NEW_TOKENS - 2)
        assert cupy.counts["exchanges"] >= 4 * NEW_TOKENS * (ranks.count() - 1)


def llama(folder, expected, target):
    check_llama(folder, json.loads(expected), target)


def on_card(target):
    """The stand-in SDK finds the transport of its simulator in the environment."""
    communicator = Communicator()
    os.environ["FAKE_TRANSPORT"] = str(communicator.table[0])
    check_collectives(target, False)
