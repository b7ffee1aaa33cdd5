"""Operators as text."""

import gc

import numpy as np
import pytest
from safetensors.numpy import save_file

import texpr as tx
from tests.dsl.test_python import blur, segment_sum
from tests.runtime.test_module import append
from tests.support import assert_close, normal, softmax

TEXT = """# comments run to the end of the line
op rms_norm(x: f32[B, H], w: f32[H], eps = 1e-5) -> y {
  ms[b] = mean[h](x[b, h] * x[b, h])
  y[b, h] = x[b, h] * rsqrt(ms[b] + eps) * w[h]
}

op pool(x: f32[C, N]) -> (top, total) {
  require N >= 2
  top[c, i < N // 2] = max[k < 2](x[c, 2 * i + k])
  total[c] = sum[n](x[c, n])
}

op both(x: f32[C, N]) -> y {
  top, total = pool(rms_norm(x, x[0], eps = 0.5))
  y = softmax(top.T @ top, axis = 0) + sum(total)
}
"""


def test_ops_and_calls_between_them():
    x = normal(3, 7)
    normed = x / np.sqrt((x * x).mean(1, keepdims=True) + 0.5) * x[0]
    top = normed[:, :6].reshape(3, 3, 2).max(2)
    assert_close(tx.compile(tx.parse(TEXT, "rms_norm"), params={"eps": 0.5})(x, x[0]), normed)
    assert_close(tx.parse(TEXT, "both")(x), softmax(top.T @ top, 0) + normed.sum())
    assert list(tx.compile(tx.parse(TEXT, "pool"), "reference").run({"x": x})) == ["top", "total"]
    with pytest.raises(ValueError, match=r"N = 1.*<text>:8"):
        tx.parse(TEXT, "pool")(normal(3, 1))
    with pytest.raises(ValueError, match=r"several ops \(rms_norm, pool, both\)"):
        tx.parse(TEXT)


@pytest.mark.parametrize(
    "op", [blur, segment_sum, append, *(tx.parse(TEXT, name) for name in ("pool", "both"))], ids=repr
)
def test_printing_and_parsing_gives_the_program_back(op):
    assert tx.parse(str(op)) == op


def test_no_word_is_reserved():
    op = tx.parse("""op op(sum: f32[inout], require: f32, `a b`: inout f32[2], inf: f32) -> (f32, `a b`) {
      max = sum[op](sum[op]) * require
      f32[] = cast(max + inf, f32) + where(nan != nan, 1, -1e999)
      `a b`[i] = `a b`[i] + max
    }""")
    for program in (op, tx.parse(str(op))):
        state = np.zeros(2, np.float32)
        assert (program([1, 2], 10, state, 0.5)[0], state.tolist()) == (31.5, [30, 30])


def test_constants(tmp_path):
    save_file({"w": normal(3, 2)}, tmp_path / "weights.safetensors")
    (tmp_path / "op.tx").write_text("""op dense(x: f32[M, 3]) -> y {
      y = x @ constant("weights.safetensors", "w") + constant([1, -inf], f32)
    }""")
    op = tx.load(tmp_path / "op.tx")
    assert "weights.safetensors" in str(op)
    for program in (op, tx.parse(str(op))):
        assert_close(program(normal(4, 3)), normal(4, 3) @ normal(3, 2) + [1, -np.inf])


def test_a_large_constant_is_printed_by_reference():
    op = tx.op(x="f32[300]")(lambda x: x @ tx.constant(normal(300, 40)))
    assert len(str(op)) < 500
    text, expected = str(op), op(normal(300))
    del op
    gc.collect()
    np.testing.assert_array_equal(tx.parse(text)(normal(300)), expected)


def test_shared_values_are_printed_once():
    def doubled(value):
        for _ in range(40):
            value = tx.sin(value) * value
        return value

    op = tx.op(x="f32[N]")(lambda x: tx.compute(lambda i: doubled(x[i])))
    assert len(str(op)) < 2000
    assert tx.parse(str(op)) == op


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_files_as_editors_save_them(tmp_path, encoding):
    path = tmp_path / "my ops.tx"
    path.write_bytes(("# 权重\n" + TEXT).strip().replace("  ", "\t").replace("\n", "\r\n").encode(encoding))
    assert tx.load(f"{path}:pool") == tx.parse(TEXT, "pool")


def test_a_syntax_error_shows_the_line_with_a_caret():
    with pytest.raises(ValueError, match="syntax error") as caught:
        tx.parse("op f(x: f32[N]) -> y {\n  y[i] = x[i] * * 2\n}")
    assert str(caught.value).splitlines() == [
        "<text>:2:17: syntax error: did not expect '*'",
        "    y[i] = x[i] * * 2",
        "                  ^",
    ]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("y[x] = 1", "the index x shadows a tensor"),
        ("y[i] = z[i]", "z is not defined"),
        ("y[i] = x[i + 1]", r"cannot infer the range of i.*\[i < N\]"),
        ("y[i] = total[k](x[k])", "total.* is not a reduction"),
        ("y[i] = where(i > 0 & i < 3, x[i], 0)", "need brackets"),
        ("y = fancy(x)", "no function or op called fancy"),
        ("y = f(x)", "cannot be recursive"),
        ("y = x; y = x", "y is already defined"),
        ("y = x + 1 // 0", "by zero"),
        ("y = x.__class__", "no attribute __class__"),
        ('y = constant("absent.safetensors", "w")', "there is no file"),
    ],
)
def test_a_mistake_names_the_op_and_the_line(body, message):
    with pytest.raises(tx.TexprError, match=rf"op f \(<text>:3\): .*{message}"):
        tx.parse(f"\nop f(x: f32[N]) -> y {{\n  {body}\n}}")
