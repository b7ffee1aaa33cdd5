"""Architectures of transformers match eager mode in outputs and gradients, at two sizes from one graph."""

import pytest

from tests.torch.architectures import ARCHITECTURES, inputs_of, model_of
from tests.torch.comparing import assert_matches_eager

pytestmark = pytest.mark.models
EVERY_TIME = ["bert", "llama"]


@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=[] if x in EVERY_TIME else pytest.mark.long) for x in ARCHITECTURES]
)
def test_an_architecture(name):
    head, kind, settings = ARCHITECTURES[name]
    cases = inputs_of(kind, 5, 7), inputs_of(kind, 6, 11)
    share, messages = assert_matches_eager(model_of(name, head, settings), *cases, tolerance=2e-4)
    print(f"{name}: {share:.1%} of the nodes are compiled", *messages)
    assert share >= 0.95, messages
