"""By the simulators' counters, kernels move little more than they must, and compute in vectors."""

import pytest

import texpr as tx
from benchmarks.traffic import CASES, MATMUL, TARGETS, Case, measure

LEAST_VECTORISED = {"bang": 0.95, "xpu": 0.8, "cuda": 0}


@pytest.mark.quick(4)
@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("name", CASES)
@pytest.mark.sampled
def test_memory_bound_operators(name, target):
    found = measure(CASES[name], target)
    assert 1 <= found.moved <= 1.15
    assert found.vectorised >= LEAST_VECTORISED[target.split(":")[0]]


@pytest.mark.parametrize("target", ["bang:mlu370", "bang:mlu590"])
def test_matmul_on_the_matrix_unit(target):
    found = measure(MATMUL, target)
    assert found.multiply_adds >= 1024**3
    assert found.moved <= 5


def test_a_scalar_loop_lowers_the_share_in_vectors():
    assert measure(Case((64, 64), lambda x: tx.fmod(x, 0.3) + 1, [(64, 64)]), "bang:mlu370").vectorised < 0.5
