"""Plain products on a GPU: each way to run one is forced in turn, and checked within the error that `verify` allows."""

import re

import numpy as np
import pytest

import texpr as tx
from tests.product_ways import block, one_launch, preferring, split, stored
from tests.support import backend_of, program_of
from texpr.artifacts.build import compile_whole
from texpr.checks import tolerance
from texpr.checks.samples import Oracle
from texpr.graph.precision import rules_of
from texpr.ir import index as ix
from texpr.targets.cuda import nvrtc
from texpr.targets.registry import Options


def checked(op, arch, is_wanted, *sizes, precision=None):
    """Runs the wanted way at some sizes, and returns the module."""
    program, rules, rng = program_of(op), rules_of(precision), np.random.default_rng(0)
    with preferring(is_wanted):
        module = compile_whole(program, f"cuda:sm_{arch}", Options(simulate=True, precision=rules), None)
    oracle = Oracle(program, rules, stores_narrow=True)
    for given in sizes or [{}]:
        dims, inputs = {dim: given[dim.name] for dim in program.dims}, {}
        for stage in program.inputs:
            shape = [ix.evaluate(extent, dims) for extent in stage.shape]
            dtype = stage.dtype
            values = rng.uniform(-1, 1, shape) if dtype.is_float else rng.integers(dtype.lowest, dtype.highest, shape)
            inputs[stage.name] = values.astype(dtype.numpy)
        expected, allowed, _ = oracle.judged(dims, {name: x.copy() for name, x in inputs.items()})
        for name, actual in module.run(inputs).items():
            assert not tolerance.exceeds(actual, expected[name], allowed[name]), (name, given)
    return module


def machine_code(module, arch):
    """Returns the PTX, which must compile with no spill and no serialised wgmma."""
    result = nvrtc.compile_source(module.source, arch)
    assert not result.warnings and "Performance Loss" not in result.log
    assert not any(usage.spilled_bytes for usage in result.usage.values())
    return result.ptx


def test_tiles_in_bands_cover_a_result_whose_last_band_is_lower():
    op = tx.op(a="f16[M, 8]", b="f16[N, 8]")(lambda a, b: a @ b.T)
    module = checked(op, 75, block(64, 64), {"M": 64 * 9 + 3, "N": 130})
    assert "band_rows" in module.source


@pytest.mark.quick(1)
@pytest.mark.parametrize("arch", [90, 80, 75])
def test_an_epilogue_reads_its_operands_and_writes_its_results_in_whole_sectors(arch):
    @tx.op(x="f16[M, 448]", w="f16[128, 448]", bias="f16[128]", scale="f32[M]", r="f16[M, 128]", t="f16[128, M]")
    def layer(x, w, bias, scale, r, t):
        y = (x @ w.T + bias) * scale[:, None] + r
        return y.astype("f16"), tx.ops.gelu(y + t.T).astype("f16")

    module = checked(layer, arch, one_launch, {"M": 67}, {"M": 128})
    assert backend_of(module).counters.sectors_written == 2 * 128 * 128 * 2 // 32
    assert "_values[" in module.source or arch < 90  # where there is room for all those tiles


def test_an_epilogue_that_looks_up_its_sums_leaves_the_registers():
    op = tx.op(x="i8[M, 64]", w="i8[40, 64]", table="f32[16]")(
        lambda x, w, table: tx.compute(lambda i, j: table[(x.astype("i32") @ w.astype("i32").T)[i, j] & 15])
    )
    checked(op, 90, one_launch, {"M": 37})


@pytest.mark.quick(1)
@pytest.mark.parametrize("arch", [80, 90])
def test_siblings_load_their_common_operand_once(arch):
    op = tx.op(x="bf16[M, 512]", g="bf16[128, 512]", u="bf16[128, 512]")(
        lambda x, g, u: tx.ops.silu(x @ g.T) * (x @ u.T)
    )
    module = checked(op, arch, one_launch, {"M": 33}, {"M": 128})
    assert backend_of(module).counters.sectors_read == 3 * 128 * 512 * 2 // 32
    assert ("wgmma.wait_group.sync.aligned 2" in machine_code(module, arch)) == (arch == 90)


@pytest.mark.quick(2)
@pytest.mark.parametrize(
    ("arch", "channels", "taps", "stride"),
    [(90, 64, 3, 1), (80, 3, 7, 2), (90, 3, 7, 2), (80, 24, 3, 2), (90, 20, 3, 1), (75, 32, 3, 1), (90, "C", 3, 1)],
)
def test_a_convolution_reads_its_padding_in_place_in_one_pipeline(arch, channels, taps, stride):
    op = tx.op(x=f"f16[B, {channels}, H, W]", w=f"f16[64, {channels}, {taps}, {taps}]")(
        lambda x, w: tx.ops.conv2d(x, w, stride=stride, padding=taps // 2)
    )
    sizes = [{"B": 2, "C": 72, "H": 9, "W": 8}, {"B": 1, "C": 13, "H": 1, "W": 5}]
    module = checked(op, arch, one_launch, *sizes)
    assert not any("padded" in launch.kernel for launch in module.estimate(dims_of(op, sizes[0])).launches)
    hot = re.search(r"\n  for \(int k_tile = 0;.*?\n  }\n", module.source, re.DOTALL)
    assert hot and "mma" in hot[0] and len(re.findall("floordiv|floormod", hot[0])) <= 2 * (channels == "C")


def test_an_image_that_comes_with_its_channels_last_is_copied_by_vectors():
    op = tx.op(x="f16[1, 9, 8, 32]", w="f16[64, 32, 3, 3]")(
        lambda x, w: tx.ops.conv2d(x.transpose(0, 3, 1, 2), w, padding=1)
    )
    assert "load_or_zero" not in checked(op, 80, one_launch).source


def dims_of(op, sizes):
    return {dim.name: sizes[dim.name] for dim in program_of(op).dims}


@pytest.mark.quick(1)
@pytest.mark.parametrize(("arch", "dtype"), [(90, "f16"), (80, "bf16"), (80, "f32"), (90, "i8")])
def test_few_tiles_are_split_into_parts_that_fill_the_chip(arch, dtype):
    wide = "i32" if dtype == "i8" else dtype
    op = tx.op(a=f"{dtype}[M, K]", b=f"{dtype}[40, K]")(lambda a, b: a.astype(wide) @ b.astype(wide).T + 1)
    module = checked(op, arch, split, {"M": 9, "K": 1031}, {"M": 33, "K": 2048})
    parts, join = module.estimate({"M": 64, "K": 1 << 17}).launches
    assert 100 <= parts.tasks <= 132 and "join" in join.kernel


@pytest.mark.slow
def test_a_join_of_few_parts_has_a_small_team():
    module = tx.compile(tx.op(a="f16[M, K]", b="f16[K, N]")(lambda a, b: (a @ b).astype("f16")), "cuda:sm_90")
    for sizes, team in [({"M": 16, "N": 4096, "K": 4096}, 2), ({"M": 64, "N": 64, "K": 65536}, 16)]:
        _, join = module.estimate(sizes).launches
        assert re.search(rf"teams of {team} share part[^;]*\b{join.kernel}\(", module.source)


def nibbles(x, q, scales):
    weight = tx.compute(
        lambda k, n: (((q[k // 8, n] >> (4 * (k % 8))) & 15) - 8) * scales[k // 128, n], shape=(384, 72)
    )
    return x @ weight


PROLOGUES = {
    "nibbles": tx.op(x="f16[M, 384]", q="i32[48, 72]", scales="f16[3, 72]")(nibbles),
    "bytes": tx.op(x="f16[M, K]", q="i8[72, K]", s="f16[72]")(lambda x, q, s: x @ (q.astype("f16") * s[:, None]).T),
    "fp8": tx.op(x="bf16[M, 64]", q="f8e4m3[64, 80]")(lambda x, q: x @ q.astype("bf16")),
}


@pytest.mark.quick(2)
@pytest.mark.parametrize("arch", [90, 80])
@pytest.mark.parametrize("way", [one_launch, stored])
@pytest.mark.parametrize("name", PROLOGUES)
def test_packed_weights_are_fetched_as_they_are_or_else_stored_unpacked(name, way, arch):
    module = checked(PROLOGUES[name], arch, way, {"M": 17, "K": 336}, {"M": 9, "K": 37})
    assert ("_stored" in module.source) == (way is stored)
    assert way is stored or "q_raw" in module.source


@pytest.mark.quick(1)
@pytest.mark.parametrize(("terms", "copy"), [(132, "8"), (130, "4")])
def test_a_pitch_that_is_no_whole_vectors_is_copied_in_smaller_pieces(terms, copy):
    op = tx.op(a=f"f16[M, {terms}]", b=f"f16[72, {terms}]")(lambda a, b: a @ b.T)
    assert f"], {copy}," in machine_code(checked(op, 90, one_launch, {"M": 70}), 90)


@pytest.mark.quick(1)
@pytest.mark.parametrize("second", ["72, 131", "131, 72", "131, 75"])
def test_operands_of_an_odd_pitch_may_be_stored_aligned(second):
    op = tx.op(a="f16[M, 131]", b=f"f16[{second}]")(lambda a, b: a @ (b.T if second.endswith("131") else b))
    assert "a_stored" in checked(op, 90, stored, {"M": 70}).source


def test_bytes_that_lie_along_their_terms_are_multiplied_by_wgmma():
    op = tx.op(a="i8[M, 656]", b="i8[72, 656]")(lambda a, b: a.astype("i32") @ b.astype("i32").T)
    assert "k32.s32.s8.s8" in machine_code(checked(op, 90, one_launch, {"M": 70}), 90).partition("wgmma.mma_async")[2]


def test_narrow_floats_that_are_cast_to_f32_are_multiplied_exactly_by_tensor_cores():
    op = tx.op(a="f16[K, M]", b="f16[K, 40]")(lambda a, b: a.astype("f32").T @ b.astype("f32"))
    assert "f16 products" in checked(op, 80, one_launch, {"M": 40, "K": 72}).explain()


def product_of_floats(turn_a, turn_b):
    types = {"a": "f32[200, M]" if turn_a else "f32[M, 200]", "b": "f32[72, 200]" if turn_b else "f32[200, 72]"}
    return tx.op(**types)(lambda a, b: (a.T if turn_a else a) @ (b.T if turn_b else b))


@pytest.mark.quick(2)
@pytest.mark.parametrize(
    ("arch", "way", "turn_a", "turn_b"),
    [
        (80, one_launch, False, False),
        (90, stored, True, False),
        (80, one_launch, True, True),
        (90, one_launch, False, True),
    ],
)
def test_tf32_rounds_its_operands_to_the_nearest(arch, way, turn_a, turn_b):
    module = checked(product_of_floats(turn_a, turn_b), arch, way, {"M": 37}, precision="tf32")
    instruction = "m64n128k8.f32.tf32.tf32" if way is stored else "m16n8k8.row.col.f32.tf32.tf32.f32"
    assert instruction in machine_code(module, arch)
    # Each row has one term, which is just under a tie, a tie, the largest f32, or a NaN that only its last bit marks.
    a, b = np.zeros((40, 200), np.uint32), np.ones((200, 72), np.float32)
    a[:4, 77] = 0x3F800FFF, 0xBF801000, 0x7F7FFFFF, 0x7F800001
    a = a.view(np.float32)
    result = module(np.ascontiguousarray(a.T) if turn_a else a, np.ascontiguousarray(b.T) if turn_b else b)
    np.testing.assert_array_equal(result[:4, 5], np.float32([1, -1 - 2.0**-10, np.inf, np.nan]))


@pytest.mark.parametrize("target", ["cuda:sm_75", "cpu"])
def test_tf32_is_f32_where_no_unit_takes_it(target):
    op = product_of_floats(False, False)
    assert tx.compile(op, target, precision="tf32").source == tx.compile(op, target).source


def test_tf32_is_saved_with_a_module(tmp_path):
    op = tx.op(a="f32[64, 64]", b="f32[64, 64]")(lambda a, b: a @ b)
    tx.compile(op, "cuda:sm_80", precision="tf32").save(path := tmp_path / "product.txm")
    assert "tf32" in tx.compile(path, "cuda:sm_80").source
    assert "tf32" not in tx.compile(path, "cuda:sm_80", precision="f32").source


def test_rows_that_choose_their_weights_by_data_reach_the_tensor_cores():
    op = tx.op(x="bf16[T, 256]", w="bf16[8, 256, 512]", expert="i32[T]")(
        lambda x, w, expert: tx.compute(lambda t, n: tx.sum(lambda k: x[t, k] * w[expert[t], k, n]))
    )
    assert tx.compile(op, "cuda:sm_90").estimate({"T": 8192}).multiply_adds >= 8192 * 256 * 512 * 0.9
