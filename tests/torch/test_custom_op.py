"""Ops as torch's operators: in eager mode, under torch.compile and in torch.export."""

import copy
import runpy
import subprocess
import sys
import warnings

import numpy as np
import pytest
import torch
from torch.nn import functional

import texpr as tx
from tests.torch.comparing import assert_all_close, results_and_gradients
from texpr.torch import custom_op

pytestmark = pytest.mark.models
each_backend = pytest.mark.parametrize("backend", ["texpr", "aot_eager"])


@tx.op(x="f32[B, H]", w="f32[H]")
def rms_norm(x, w, eps=1e-5):
    return x * tx.rsqrt(tx.mean(x * x, axis=-1, keepdims=True) + eps) * w


@tx.op(total="inout f32[H]", x="f32[B, H]", rate="f32")
def accumulate(total, x, rate):
    return {"total": total * total + rate * tx.sum(x, 0), "best": tx.argmax(x, 1), "scaled": x * total}


def accumulate_in_torch(total, x, rate):
    old = total.clone()
    return total.copy_(old * old + rate * x.sum(0)), x.argmax(1), x * old


@tx.op(x="f32[N]")
def positive(x):
    return tx.ops.compress(x > 0, x * x)


def leaves(*shapes, dtype=torch.float32):
    return tuple(torch.randn(shape, dtype=dtype, requires_grad=True) for shape in shapes)


def assert_same(function, expected, *args, **kwargs):
    for got, wanted in zip(*(results_and_gradients(f, args, kwargs) for f in (function, expected))):
        assert_all_close(got, wanted, 1e-5)


def norm_in_torch(x, w, eps=1e-5):
    return functional.rms_norm(x, w.shape, w, eps)


def test_it_is_called_like_the_op_and_has_gradients():
    norm, (x, w) = custom_op(rms_norm), leaves((5, 8), (8,))
    assert_same(norm, norm_in_torch, x, w)
    assert_same(norm, norm_in_torch, x, w=w.detach(), eps=0.5)
    assert_same(norm, norm_in_torch, x.T, x[:, 0], 1)
    assert_same(getattr(torch.ops.texpr, norm._name), norm_in_torch, x, w)
    assert custom_op(rms_norm) is norm is copy.deepcopy(norm)


def test_an_op_without_types_takes_any_arguments():
    x, w = leaves((2, 3, 6, 7), (4, 3, 3, 3))
    assert_same(custom_op(tx.ops.conv2d), functional.conv2d, x, w, stride=(2, 1), padding=1)
    assert_same(custom_op(tx.ops.concatenate), torch.cat, [x, x, x.detach()], 1)
    assert_same(custom_op(tx.ops.topk), torch.topk, x, 2)
    assert_same(custom_op(tx.ops.einsum), torch.einsum, "abcd,ebfg->ae", x, w)
    assert_same(lambda x: custom_op(tx.ops.pad)(x, ((0, 0), (1, 2))), lambda x: functional.pad(x, (1, 2)), x[0, 0])
    assert torch.autograd.gradgradcheck(custom_op(tx.ops.softmax), leaves((2, 3), dtype=torch.float64))


@pytest.mark.parametrize(
    ("op", "arguments"),
    [
        (rms_norm, lambda: leaves((5, 8), (8,))),
        (rms_norm, lambda: (*leaves((1, 8), (8,)), 0.5)),
        (tx.vjp(rms_norm), lambda: leaves((5, 8), (8,), (5, 8))),
        (tx.ops.attention, lambda: leaves(*[(2, 5, 8)] * 3)),
        (accumulate, lambda: (torch.randn(8), torch.randn(5, 8), torch.tensor(0.5))),
        (positive, lambda: leaves((9,))),
    ],
)
def test_opcheck(op, arguments):
    assert set(torch.library.opcheck(custom_op(op), arguments()).values()) == {"SUCCESS"}


@pytest.mark.parametrize("backend", ["texpr", "aot_eager", pytest.param("inductor", marks=pytest.mark.long)])
def test_one_graph_serves_every_size(backend):
    norm, convolve = custom_op(rms_norm), custom_op(tx.ops.conv1d)

    def model(x, w, kernel):
        return convolve(norm(x.tanh(), w, eps=0.25)[None], kernel, stride=2).sum(-1)

    def expected(x, w, kernel):
        return functional.conv1d(norm_in_torch(x.tanh(), w, 0.25)[None], kernel, stride=2).sum(-1)

    compiled = torch.compile(model, backend=backend, fullgraph=True, dynamic=True)
    assert_same(compiled, expected, *leaves((5, 12), (12,), (4, 5, 3)))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_same(compiled, expected, *leaves((6, 21), (21,), (4, 6, 3)))


@pytest.mark.parametrize("backend", [None, "texpr", "aot_eager"])
@pytest.mark.parametrize("needs_gradient", [False, True])
def test_state_is_changed_in_place(backend, needs_gradient):
    operator = custom_op(accumulate)
    assert operator._opoverload._schema.arguments[0].alias_info.is_write

    def using(step):
        def model(start, x):
            total = start * 1
            new, best, scaled = step(total, x, 0.5)
            return total * 2, new + 1, best, scaled

        return model

    model = torch.compile(using(operator), backend=backend, fullgraph=True) if backend else using(operator)
    assert_same(model, using(accumulate_in_torch), *(x.requires_grad_(needs_gradient) for x in leaves((8,), (5, 8))))


@each_backend
def test_a_caller_sees_the_new_state(backend):
    operator, total, x = custom_op(accumulate), torch.randn(8), torch.randn(5, 8)
    expected = accumulate_in_torch(total.clone(), x, 2)[0]
    torch.compile(lambda total, x: operator(total, x, 2.0)[2], backend=backend, fullgraph=True)(total, x)
    torch.testing.assert_close(total, expected)


class Normed(torch.nn.Module):
    def __init__(self, norm):
        super().__init__()
        self.norm, self.weight = norm, torch.nn.Parameter(torch.randn(8), requires_grad=False)

    def forward(self, x):
        return self.norm(x, self.weight) + 1


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("wrap", [custom_op, lambda op: op], ids=["custom", "plain"])
def test_export(wrap, strict):
    model, x = Normed(wrap(rms_norm)), torch.randn(11, 8)
    exported = torch.export.export(model, (x[:5].clone(),), dynamic_shapes=({0: torch.export.Dim("B")},), strict=strict)
    expected = norm_in_torch(x, model.weight) + 1
    torch.testing.assert_close(exported.module()(x), expected)
    torch.testing.assert_close(tx.compile(exported)(x), expected)
    assert tx.compile(exported, "reference", dims={"B": 11}).inputs == {"x": "f32[11, 8]"}


@each_backend
def test_a_plain_op_under_torch_compile(backend):
    fresh = tx.op(lambda x, shift: tx.ops.relu(x) + shift)
    compiled = torch.compile(lambda x: fresh(x * 2, 1.5).sin(), backend=backend, fullgraph=True)
    x = torch.randn(4, 3)
    torch.testing.assert_close(compiled(x), ((x * 2).relu() + 1.5).sin())
    with pytest.warns(UserWarning, match="carry no gradient"):
        assert not compiled(x.requires_grad_()).requires_grad


def test_modules_and_arrays_under_torch_compile():
    module, x, w = tx.compile(rms_norm), torch.randn(4, 8), torch.randn(8)

    def model(x, w):
        again = torch.from_numpy(tx.ops.negative(np.ones(8, np.float32)))
        return module(x + 1, w) + module.run({"x": x, "w": w})["out"] + again

    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        result = torch.compile(model, backend="aot_eager")(x, w)
    torch.testing.assert_close(result, norm_in_torch(x + 1, w) + norm_in_torch(x, w) - 1)


def test_mistakes():
    with pytest.raises(TypeError, match="decorate the function"):
        custom_op(lambda x: x)
    with pytest.raises(ValueError, match="w must be f32\\[H\\]"):
        custom_op(rms_norm)(torch.randn(2, 3), torch.randn(4))
    with pytest.raises(Exception, match=r"x must be f32\[B, H\], but is torch\.float64"):
        torch.compile(custom_op(rms_norm), backend="eager", fullgraph=True)(torch.randn(2, 3).double(), torch.randn(3))


def test_texpr_does_not_import_torch_and_torch_finds_the_backend():
    code = "import sys, numpy, texpr as tx; tx.vjp(tx.ops.relu)(*numpy.ones((2, 3))); assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)
    code = "import torch; assert torch.compile(lambda x: x + 1, backend='texpr')(torch.ones(2)).sum() == 4"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_the_example_trains_as_eager_mode_does():
    losses, expected = runpy.run_path("examples/train.py")["both_losses"](40)
    np.testing.assert_allclose(losses, expected, rtol=1e-2, atol=1e-4)
    assert losses[-1] < losses[0] / 10


@each_backend
def test_calls_from_code_that_torch_compile_leaves_alone(backend):
    """It gives up on a loop with a graph break, but still reads each function that the loop calls."""
    norm, module, (x, w) = custom_op(rms_norm), tx.compile(rms_norm), leaves((4, 8), (8,))

    def model(x, w):
        for _ in range(2):
            torch._dynamo.graph_break()
            x = norm(x, w) + rms_norm(x.detach(), w.detach()) - module(x.detach(), w.detach())
        x.sum().backward()
        return x

    torch.testing.assert_close(torch.compile(model, backend=backend)(x, w), norm_in_torch(norm_in_torch(x, w), w))
    assert w.grad is not None
    torch.testing.assert_close(torch.compile(tx.ops.relu, backend=backend)(w.detach()), w.relu())
