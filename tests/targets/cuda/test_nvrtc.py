"""What NVIDIA's own compiler makes of the generated source. It needs no GPU."""

import re
import struct

import pytest

import texpr as tx
from benchmarks.kernels import formulas
from tests.golden.operators import OPERATORS
from texpr.errors import DeviceError
from texpr.targets.cuda import nvrtc

ARCHS = [75, 80, 90]
_WIDE = r"\.global\S*\.(?:v4\.[a-z]32|v2\.[a-z]64)"
WIDE_LOAD, WIDE_STORE = re.compile(rf"\bld{_WIDE}|cp\.async\.c[ag]\.shared\S*global.*, 16"), re.compile(rf"\bst{_WIDE}")
STREAMING = ["broadcast", "bias_gelu", "softmax", "rms_norm", "layer_norm", "column_sum", "embedding"]


@tx.op(x="f16[M, K]", w="f16[K, N]")
def matmul_f16(x, w):
    return x @ w


def compiled(name, arch):
    return nvrtc.compile_source(tx.compile(OPERATORS.get(name, matmul_f16), f"cuda:sm_{arch}").source, arch)


def assert_clean(result):
    assert result.warnings == []
    assert result.usage.keys() == set(re.findall(r"\.entry (\w+)", result.ptx))
    assert {kernel: usage for kernel, usage in result.usage.items() if usage.spilled_bytes} == {}


@pytest.mark.quick(4)
@pytest.mark.parametrize("name", [*OPERATORS, "matmul_f16"])
@pytest.mark.parametrize("arch", ARCHS)
def test_the_machine_code_is_what_the_plan_promised(name, arch):
    result = compiled(name, arch)
    assert_clean(result)
    assert "tf32" not in result.ptx
    kernels = {kernel: result.ptx_of(kernel) for kernel in result.usage}
    if name in STREAMING:
        assert [kernel for kernel, ptx in kernels.items() if not WIDE_LOAD.search(ptx)] == []
        assert WIDE_STORE.search(result.ptx) or name == "column_sum"  # which stores one value for each column
    if name.endswith("_f16"):
        blocked = [ptx for ptx in kernels.values() if "mma" in ptx]
        assert blocked
        for ptx in blocked:
            assert ("mma.sync" in ptx and "ldmatrix" in ptx) or (arch == 90 and "wgmma.mma_async" in ptx)
            assert ("cp.async" in ptx) == (arch >= 80)


def kernel(body, bounds=""):
    return f'extern "C" __global__ void {bounds} k(float* x, int n) {{ {body} }}'


def test_arithmetic_is_neither_fused_nor_flushed():
    ptx = nvrtc.compile_source(kernel("x[0] = x[1] * x[2] + x[3] / x[4];"), 80).ptx
    assert "mul.rn.f32" in ptx and "div.rn.f32" in ptx and "fma" not in ptx and "ftz" not in ptx


def test_warnings_spills_and_errors_are_noticed():
    assert "unused" in nvrtc.compile_source(kernel("int unused; x[0] = 1;"), 80).warnings[0]
    each = '_Pragma("unroll") for (int i = 0; i < 99; ++i)'
    greedy = f"""float v[99]; {each} v[i] = ((volatile float*)x)[i];
        while (n--) {each} v[i] *= v[(i + 7) % 99] + threadIdx.x;
        {each} x[i] = v[i];"""
    usage = nvrtc.compile_source(kernel(greedy, "__launch_bounds__(1024)"), 80).usage["k"]
    assert usage.registers == 64 and usage.spilled_bytes > 0
    with pytest.raises(DeviceError, match='"nothing" is undefined'):
        nvrtc.compile_source(kernel("x[0] = nothing;"), 80)


def test_an_image_is_whole_and_compiled_once(monkeypatch):
    source = kernel("x[0] = n;")
    image = nvrtc.image(source, 86)
    program_headers, section_headers = struct.unpack_from("2Q", image, 32)
    sizes = struct.unpack_from("4H", image, 54)
    assert image[:4] == b"\x7fELF"
    assert len(image) == max(program_headers + sizes[0] * sizes[1], section_headers + sizes[2] * sizes[3])
    monkeypatch.delattr(nvrtc, "compile_source")
    assert nvrtc.image(source, 86) == image


def test_a_gpu_that_is_newer_than_nvrtc_gets_ptx():
    assert b".entry k(" in nvrtc.image(kernel("x[0] = n;"), 990)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("op", "dims"),
    [(formulas.selective_scan, {"N": 16}), (formulas.gated_delta_rule, {"K": 128})],
    ids=["scan", "rule"],
)
def test_a_small_state_stays_in_registers(op, dims):
    result = nvrtc.compile_source(tx.compile(op, "cuda:sm_90", dims=dims).source, 90)
    assert_clean(result)
    loops = [result.ptx_of(kernel) for kernel in result.usage if kernel.endswith(("loop", "teams"))]
    assert loops and not re.search(r"\.shared|\.local|bar\.sync", "".join(loops))
