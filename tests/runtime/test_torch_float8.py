"""torch's 8-bit floats pass in and out without a conversion."""

import pytest

import texpr as tx

pytestmark = pytest.mark.models


@pytest.mark.parametrize("name", ["float8_e4m3fn", "float8_e5m2"])
def test_tensors_are_inputs_constants_state_and_results(name):
    import torch

    dtype = getattr(torch, name)
    x, weight, state = (torch.randn(6, 5, generator=torch.Generator().manual_seed(n)).to(dtype) for n in range(3))

    @tx.op(x=f"{name}[5, 6]", state=f"inout {name}[6, 5]")
    def op(x, state):
        return {"state": state + x.T, "scaled": x.T * tx.constant(weight)}

    expected = [(state.float() + x.float()).to(dtype), (x.float() * weight.float()).to(dtype)]
    for got, wanted in zip([state, op(x.T, state)[1]], expected):
        assert got.dtype is dtype
        assert torch.equal(got.view(torch.uint8), wanted.view(torch.uint8))
