"""torch's tensors on the host."""

import runpy

import numpy as np
import pytest

import texpr as tx

pytestmark = pytest.mark.models


@pytest.fixture(scope="module")
def torch():
    import torch

    return torch


@pytest.mark.parametrize("name", ["float32", "float16", "bfloat16", "float64", "int64", "uint8", "uint16", "bool"])
def test_tensors_give_tensors(torch, name):
    x = torch.arange(12).reshape(3, 4).to(getattr(torch, name))
    transposed = tx.op(lambda x: (x.T, x[1, 2]))
    for given in (x, x.T, x[:, 1:]):
        matrix, element = transposed(given)
        assert (type(matrix), matrix.dtype, element.shape) == (torch.Tensor, x.dtype, ())
        assert (matrix.tolist(), element.item()) == (given.T.tolist(), given[1, 2].item())


def test_one_tensor_among_the_inputs_is_enough(torch):
    module = tx.compile(tx.op(x="f32[N]", w="f32[N]", scale="f32")(lambda x, w, scale: x * w * scale))
    weight, x = torch.nn.Parameter(torch.ones(2)), np.array([1, 2], np.float32)
    for _ in range(2):
        assert type(module(x, x, 2)) is np.ndarray
        assert torch.equal(module.run({"x": x, "w": weight, "scale": 2})["out"], torch.tensor([2.0, 4.0]))
    assert module(torch.ones(0), x[:0], 1).shape == (0,)
    for wrong, message in [(weight.double(), "must be f32"), (weight.to("meta"), "cannot read w")]:
        with pytest.raises(tx.TexprError, match=message):
            module(x, wrong, 2)


def test_state_is_written_in_place_and_autograd_knows(torch):
    step = tx.op(state="inout bf16[N]")(lambda state: {"state": state + 1})
    state, weight = torch.zeros(6, dtype=torch.bfloat16), torch.ones(6, requires_grad=True, dtype=torch.bfloat16)
    loss = (state * weight).sum()
    assert step(state) is state
    step(state[::2])
    assert state.tolist() == [2, 1] * 3
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    with torch.inference_mode():
        assert step(torch.zeros(1, dtype=torch.bfloat16)).tolist() == [1]


def test_the_example_swaps_an_op_into_a_model(torch):
    from transformers import LlamaConfig, LlamaForCausalLM

    example = runpy.run_path("examples/torch_op.py")
    torch.manual_seed(0)
    sizes = {"hidden_size": 48, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
    tokens = torch.randint(100, (2, 9))
    for dtype, tolerance in [(torch.float32, 1e-5), (torch.bfloat16, 3e-2)]:
        model = LlamaForCausalLM(LlamaConfig(vocab_size=100, **sizes)).to(dtype).eval().requires_grad_(False)
        for parameter in model.parameters():
            parameter += torch.randn_like(parameter) / 8
        expected = model(tokens).logits
        assert example["swap"](model) == 5
        torch.testing.assert_close(model(tokens).logits, expected, rtol=0, atol=tolerance * expected.abs().max().item())
    assert len(example["rms_norm"]._modules) == 2
    torch.library.opcheck(example["registered"], (torch.randn(2, 9, 48), torch.randn(48), 1e-5))
