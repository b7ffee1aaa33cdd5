"""Networks whose weights are inputs, as under torch.compile, get the kernels that those with constant weights do."""

import pytest

import texpr as tx
from tests.support import assert_matches_reference, backend_of, normal


def stored_stages(module):
    return backend_of(module).schedule.graph.program.stages


def test_a_projection_of_merged_heads_is_a_plain_product():
    @tx.op(**dict.fromkeys("qkv", "f32[4, S, 16]"), mask="f32[S]", w="f32[48, 64]")
    def layer(q, k, v, mask, w):
        return tx.ops.linear(tx.ops.attention(q, k, v, mask).transpose(1, 0, 2).reshape(-1, 64), w)

    inputs = *(normal(4, 21, 16, seed=seed) for seed in range(3)), normal(21), normal(48, 64)
    plans = [kernel.plan for kernel in assert_matches_reference(layer, "cpu", inputs).kernels]
    assert len(plans) == 2 and all("blocks of" in plan and "stream past" not in plan for plan in plans)


def test_a_sum_over_a_batch_of_products_is_not_streamed():
    @tx.op(**dict.fromkeys("qkv", "f32[B, S, 16]"), bias="f32[S, S]")
    def attend(q, k, v, bias):
        return tx.ops.softmax(q @ k.transpose(0, 2, 1) + bias) @ v

    inputs = *(normal(3, 21, 16, seed=seed) for seed in range(3)), normal(21, 21), normal(3, 21, 16)
    kernels = assert_matches_reference(tx.vjp(attend, "bias"), "cpu", inputs).kernels
    assert not any("stream past" in kernel.plan for kernel in kernels)


def test_images_keep_their_channels_last_through_pointwise_convolutions():
    @tx.op(x="f32[B, 16, H, W]", a="f32[32, 16, 3, 3]", b="f32[48, 32, 1, 1]", c="f32[16, 48, 3, 3]")
    def block(x, a, b, c):
        return tx.ops.conv2d(tx.ops.relu(tx.ops.conv2d(tx.ops.relu(tx.ops.conv2d(x, a)), b)), c)

    inputs = normal(2, 16, 9, 8), normal(32, 16, 3, 3), normal(48, 32, 1, 1), normal(16, 48, 3, 3)
    stages = stored_stages(assert_matches_reference(block, "cpu", inputs))
    between = [x for x in stages if x.shape[0].const is None and {32, 48} & {size.const for size in x.shape}]
    assert [x.shape[-1].const for x in between] == [32, 48]


def test_rows_with_a_stride_in_flat_memory_are_no_sliding_window():
    @tx.op(flat="f32[96 * S]", w="f32[40, 32]")
    def project(flat, w):
        rows = flat.shape[0] // 96
        return tx.compute(lambda i, n: tx.sum(lambda k: flat[96 * i + k] * w[n, k], extent=32), shape=(rows, 40))

    assert len(assert_matches_reference(project, "cpu", (normal(96 * 7), normal(40, 32))).kernels) == 1


@pytest.mark.quick(1)
@pytest.mark.parametrize("shape", [(5, 70, 33), (300, 600, 270), (700, 9, 1)])
def test_a_first_operand_that_is_transposed(shape, cpu):
    terms, rows, columns = shape
    op = tx.op(x="f32[K, M]", g="f32[K, N]")(lambda x, g: x.T @ g)
    assert_matches_reference(op, cpu, (normal(terms, rows), normal(terms, columns)))


def test_a_window_of_any_size_has_a_weight_gradient():
    op = tx.op(x="f32[B, C, H, W]", w="f32[N, C, P, Q]")(lambda x, w: tx.ops.conv2d(x, w, stride=(2, 1), padding=1))
    assert_matches_reference(tx.vjp(op, "w"), "cpu", (normal(2, 3, 6, 7), normal(4, 3, 3, 3), normal(2, 4, 3, 7)))
