"""Products of 8-bit integers run on the tensor cores, and are exact."""

import numpy as np
import pytest

import texpr as tx
from tests.support import assert_close, assert_matches_reference, build, is_simulated, normal
from texpr.targets.cuda import nvrtc


def integers(dtype, *shape):
    limits = np.iinfo(dtype)
    return np.random.default_rng(shape).integers(limits.min, limits.max, shape, dtype, endpoint=True)


def assert_on_tensor_cores(module):
    assert not is_simulated("cuda") or module.counters.multiply_adds > 0


@tx.op(a="i8[M, K]", b="i8[N, K]", at="i8[K, M]", bt="i8[K, N]")
def both_ways(a, b, at, bt):
    return a @ b.T, at.T @ bt


@pytest.mark.quick(1)
@pytest.mark.parametrize("arch", [75, 80])
def test_operands_may_lie_either_way(arch):
    module = build(both_ways, f"cuda:sm_{arch}")
    for m, n, k in [(48, 80, 160), (33, 67, 131), (5, 9, 0)]:
        a, b = integers("int8", m, k), integers("int8", n, k)
        expected = a.astype(np.int32) @ b.T
        assert_close(module(a, b, a.T, b.T), (expected, expected))
        if k:
            assert_on_tensor_cores(module)


@pytest.mark.slow
def test_unsigned_bytes_and_zero_points_are_folded():
    @tx.op(a="u8[40, 96]", w="u8[96, 72]", zero="u8[72]", scale="f32[72]")
    def layer(a, w, zero, scale):
        return tx.ops.dequantize_linear(a, 0.5, np.uint8(7)) @ tx.ops.dequantize_linear(w, scale, zero)

    inputs = integers("uint8", 40, 96), integers("uint8", 96, 72), integers("uint8", 72), normal(72)
    assert_on_tensor_cores(assert_matches_reference(layer, "cuda", inputs))


@pytest.mark.parametrize("arch", [pytest.param(75, marks=pytest.mark.long), pytest.param(90, marks=pytest.mark.slow)])
def test_nvrtc_compiles_them_without_spills(arch):
    result = nvrtc.compile_source(tx.compile(both_ways, f"cuda:sm_{arch}").source, arch)
    assert result.warnings == []
    assert not any(usage.spilled_bytes for usage in result.usage.values())
    assert f"mma.sync.aligned.{'m8n8k16' if arch == 75 else 'm16n8k32'}.row.col.s32.s8.s8.s32" in result.ptx
    assert ("cp.async.cg" in result.ptx) == (arch >= 80)
