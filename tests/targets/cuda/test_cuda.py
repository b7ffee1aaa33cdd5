"""The generated CUDA C, under the simulator, or on the card if TEXPR_TEST_GPU is set."""

import dataclasses
import re

import ml_dtypes
import numpy as np
import pytest

import texpr as tx
from tests.product_ways import block, preferring
from tests.support import ON_GPU, assert_close, assert_matches_reference, backend_of, build, normal
from texpr.errors import SimulationError
from texpr.runtime.module import artifact_of
from texpr.targets.cuda import machine

DTYPES = {"f32": np.float32, "f16": np.float16, "bf16": ml_dtypes.bfloat16, "f64": np.float64, "i32": np.int32}
TOLERANCES = {"f32": 1e-5, "f16": 1e-3, "bf16": 8e-3, "f64": 1e-13, "i32": 0}  # one rounding of a narrow result


@pytest.fixture
def small_gpus(monkeypatch):
    """With one multiprocessor, a few hundred rows are enough for the largest blocks."""
    for name, gpu in machine.GPUS.items():
        monkeypatch.setitem(machine.GPUS, name, machine.Gpu(dataclasses.replace(gpu.machine, cores=1), gpu.arch))


def usable(arch):
    if ON_GPU and arch == 90 and pytest.importorskip("cupy").cuda.Device().compute_capability != "90":
        pytest.skip("needs an sm_90 card")
    return f"cuda:sm_{arch}"


def dense(dtype, turn_a, turn_b):
    types = {"a": f"{dtype}[{'K, M' if turn_a else 'M, K'}]", "b": f"{dtype}[{'N, K' if turn_b else 'K, N'}]"}
    return tx.op(**types, c=f"{dtype}[N]")(lambda a, b, c: (a.T if turn_a else a) @ (b.T if turn_b else b) + c)


def operands(dtype, turn_a, turn_b, m, n, k):
    shapes = [(k, m) if turn_a else (m, k), (n, k) if turn_b else (k, n), (n,)]
    return [(3 * normal(*shape, seed=seed)).astype(DTYPES[dtype]) for seed, shape in enumerate(shapes)]


def lines_that_stream(source):
    """The numbers of the lines inside the loops that fetch and multiply tiles."""
    found, indent = set(), None
    for number, line in enumerate(source.split("\n"), 1):
        if indent is None and (start := re.match(r"( +)for \(\w+ (k_tile|early)\w* = ", line)):
            indent = start[1]
        elif line == f"{indent}}}":
            indent = None
        if indent is not None:
            found.add(number)
    return found


@pytest.mark.quick(2)
@pytest.mark.sampled
@pytest.mark.parametrize(
    ("arch", "dtype", "turn_a", "turn_b"),
    [
        *((90, "f16", a, b) for a in (False, True) for b in (False, True)),
        *((80, "f32", turned, turned) for turned in (False, True)),
        *[(90, "bf16", False, True), (90, "f32", False, True), (90, "f64", True, False), (80, "i32", False, False)],
        *[(80, "f16", True, False), (80, "bf16", False, False), (75, "f16", False, True), (75, "f32", True, False)],
        (75, "bf16", False, False),
    ],
)
def test_products_in_every_block_and_layout(small_gpus, arch, dtype, turn_a, turn_b):
    op = dense(dtype, turn_a, turn_b)
    module, reference = build(op, usable(arch)), tx.compile(op, "reference")
    streaming = lines_that_stream(module.source)
    aligned = [(136, 264, 328), (56, 40, 136), (24, 40, 72), (8, 8, 0)]
    for sizes in [*aligned, (131, 133, 67), (37, 41, 3), (5, 1, 65), (3, 72, 600), (1, 7, 9001), (0, 8, 8)]:
        inputs = operands(dtype, turn_a, turn_b, *sizes)
        assert_close(module(*inputs), reference(*inputs), TOLERANCES[dtype])
        if not ON_GPU and (sizes in aligned or dtype == "f32"):
            assert streaming.isdisjoint(backend_of(module).counters.conflicts_by_line), sizes
    assert len(streaming) > 50
    uses_tensor_cores = dtype == "f16" or (dtype == "bf16" and arch >= 80)
    assert ("mma.sync" in module.source) == uses_tensor_cores
    assert ("wgmma" in module.source) == (uses_tensor_cores and arch == 90)
    assert "tf32" not in module.source


def test_an_intermediate_of_narrow_floats_reaches_the_tensor_cores():
    op = tx.op(x="f16[M, 64]", v="f16[64, 96]", w="f16[96, 32]")(lambda x, v, w: tx.ops.gelu(x @ v / 8) @ w)
    inputs = [normal(*shape, dtype=np.float16) for shape in [(40, 64), (64, 96), (96, 32)]]
    module = assert_matches_reference(op, "cuda", inputs, tolerance=2e-3)
    assert "f32 products" not in module.explain()
    widened = tx.op(x="f16[M, 64]", v="f16[64, 96]")(lambda x, v: (x.astype("f32") + 0.001) @ v)
    assert "f16 products" not in assert_matches_reference(widened, "cuda", inputs[:2]).explain()


@pytest.mark.quick(1)
@pytest.mark.parametrize("dtype", ["f32", "f16", "i8", "i64"])
def test_reductions_by_teams(dtype):
    def reductions(x):
        first = [reduce(x, axis) for reduce in (tx.argmax, tx.argmin) for axis in (1, 2)]
        return *first, tx.max(x, 2), tx.min(x, 1), tx.sum(x, (0, 2)), tx.sum(x, 1), tx.max(x), tx.sum(x, 2)

    cases = []
    for shape in [(1, 1, 1), (3, 40, 136), (2, 701, 7), (1, 3, 17000), (70, 5, 33)]:
        values = np.rint(3 * normal(*shape))  # with many ties, and sums that are exact
        if dtype[0] == "f" and values.size > 1:
            values.reshape(-1)[5 :: values.size // 3] = np.nan
        cases.append([values.astype({"i8": np.int8, "i64": np.int64, **DTYPES}[dtype])])
    assert_matches_reference(tx.op(x=f"{dtype}[A, B, C]")(reductions), "cuda", *cases, tolerance=0)


def test_few_long_rows_are_split_between_blocks():
    module = assert_matches_reference(tx.op(x="f32[B, N]")(lambda x: tx.sum(x, 1)), "cuda", [normal(2, 100001)])
    assert "_parts" in module.explain()


@pytest.mark.parametrize(("dtype", "combine"), [("f32", "sum"), ("f32", "max"), ("i32", "prod"), ("i8", "min")])
def test_scans(dtype, combine):
    op = tx.op(x=f"{dtype}[A, B]")(lambda x: (tx.scan(x, 0, combine), tx.scan(x, 1, combine)))
    cases = [[(9 * normal(*shape)).astype(DTYPES.get(dtype, np.int8))] for shape in [(1, 3001), (3, 300), (70, 9)]]
    assert_matches_reference(op, "cuda", *cases)


@pytest.mark.skipif(ON_GPU, reason="needs the simulator's counters")
@pytest.mark.parametrize("dtype", ["f32", "f16"])
def test_a_transpose_uses_whole_sectors(dtype):
    x = normal(192, 320, dtype=DTYPES[dtype])
    counters = backend_of(assert_matches_reference(tx.op(x=f"{dtype}[M, N]")(lambda x: x.T), "cuda", [x])).counters
    assert counters.sectors_read == counters.sectors_written == x.nbytes // 32


@pytest.mark.quick(1)
@pytest.mark.skipif(ON_GPU, reason="needs the simulator's checks")
@pytest.mark.parametrize(
    "call", ["__syncthreads", "await_copies<1>", "fence_for_wgmma", "begin_wgmma", "await_wgmma<0>", "await_wgmma<1>"]
)
def test_each_wait_of_a_product_is_needed(small_gpus, call):
    types = {"a": "f16[128, 448]", "b": "f16[448, 128]"}
    with preferring(block(128, 64)):
        module = build(tx.op(**types)(lambda a, b: a @ b), "cuda:sm_90")
    inputs, backend = operands("f16", False, False, 128, 128, 448)[:2], backend_of(module)
    expected, source = module(*inputs), backend.source
    places = [match.start() for match in re.finditer(rf"(?<=  ){call}\(\);", source)]
    assert places
    for place in places:
        backend.source = f"{source[:place]}//{source[place:]}"
        backend.simulator = backend.make_simulator()
        artifact_of(module).caller._prepared.clear()  # noqa: SLF001
        with pytest.raises(SimulationError if call != "await_wgmma<0>" else (SimulationError, AssertionError)):
            assert_close(module(*inputs), expected)


def test_offsets_have_64_bits_wherever_they_need_them():
    """Even with every size fixed, where small indices alone are multiplied."""
    source = tx.compile(tx.op(x="u8[70000, 40000]")(lambda x: x.T + 1), "cuda").source
    accesses = re.findall(r"\bx\[.*|store\d+\(add .*", re.sub("//.*", "", source))
    assert len(accesses) == 2
    assert all("(int64_t)" in access for access in accesses)
