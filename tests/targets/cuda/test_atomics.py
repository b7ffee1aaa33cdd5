"""The simulator's atomic operations: their values, and their races with plain accesses."""

import functools

import numpy as np
import pytest

from tests.targets.cuda.test_simulator import call, source
from texpr import errors
from texpr.targets.cuda.simulator import Simulator

CLEAR = "if (t < 4) s[t] = 0;\n  __syncthreads();\n  "
RIGHT = {
    "in_shared": CLEAR
    + """int* words = (int*)s;
  int old = atomicAdd(words, 1);
  atomicMax(words + 1, t - 9), atomicMin(words + 2, t - 9), atomicMax((unsigned*)words + 3, (unsigned)(t - 1));
  __syncthreads();
  out[t] = old;
  if (t < 4) out[64 + t] = words[t];""",
    "in_global": "atomicAdd(out + t % 2, x[t]);",
}
WRONG = {
    "shared_read": (CLEAR + "atomicAdd(s, 1.0f);\n  if (t == 5) out[blockIdx.x] = s[0];", "race in shared memory"),
    "shared_store": ("if (t == 0) s[0] = 0;\n  atomicAdd(s, 1.0f);", "race in shared memory"),
    "global_store": ("if (t + blockIdx.x == 0) out[0] = 7;\n  else atomicAdd(out, 1.0f);", "another thread"),
    "global_read": ("if (t + blockIdx.x == 0) out[1] = out[0];\n  else atomicAdd(out, 1.0f);", "another thread"),
    "outside": ("atomicAdd(out + 2048, 1.0f);", "out of bounds"),
    "private_word": ("int word = 0;\n  atomicAdd(&word, 1);", "global or shared memory"),
}


@functools.cache
def simulator():
    return Simulator(source(RIGHT | {name: body for name, (body, _) in WRONG.items()}), 80)


def on_zeros(name):
    x, out = np.arange(2048, dtype=np.float32), np.zeros(2048, np.float32)
    simulator().run(f"run_{name}", [0, 2, 64, 64, 0], [x, out, np.zeros(1, np.int32)])
    return out


def test_each_returns_the_old_word_and_stores_the_new():
    out, _ = call(simulator(), "in_shared", threads=64)
    assert (sorted(out[:64]), out[64:68].tolist()) == (list(range(64)), [64, 54, -9, -1])


def test_blocks_may_add_to_one_word():
    assert on_zeros("in_global")[:3].tolist() == [2 * sum(range(0, 64, 2)), 2 * sum(range(1, 64, 2)), 0]


@pytest.mark.parametrize("name", WRONG)
def test_a_wrong_use_is_reported(name):
    with pytest.raises(errors.SimulationError, match=WRONG[name][1]):
        on_zeros(name)
