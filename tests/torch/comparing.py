"""Compares a function under the texpr backend with the same one in eager mode."""

import re
import warnings

import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils._pytree import tree_leaves


def tensors_in(results):
    return [x for x in tree_leaves(results) if isinstance(x, torch.Tensor)]


def results_and_gradients(function, args, kwargs, parameters=()):
    """Returns the results, and the gradients of a random sum of them."""
    results, generator = tensors_in(function(*args, **kwargs)), torch.Generator().manual_seed(1)
    leaves = [x for x in (*tensors_in((args, kwargs)), *parameters) if x.requires_grad]
    outputs = [x for x in results if x.requires_grad]
    weights = [torch.randn(x.shape, generator=generator).to(x.dtype) for x in outputs]
    return results, torch.autograd.grad(outputs, leaves, weights, allow_unused=True) if outputs else ()


def assert_all_close(actual, expected, tolerance):
    """Floats agree within `tolerance` of the largest value of each, or of a thousandth of the largest of all."""

    def largest(x):
        return float(x.detach().double().nan_to_num(0, 0, 0).abs().max()) if x is not None and x.numel() else 0

    floor = max([0, *(largest(x) for x in expected if x is not None and x.is_floating_point())]) / 1000
    for got, wanted in zip(actual, expected, strict=True):
        is_float = wanted is not None and wanted.is_floating_point()
        limit = tolerance * max(largest(wanted), floor) if is_float else 0
        torch.testing.assert_close(got, wanted, rtol=0, atol=limit, equal_nan=True)


def assert_matches_eager(function, *cases, tolerance=1e-5, graphs=1, **options):
    """Each case is a tuple or a dict of arguments. Returns the share of nodes that was compiled, and the messages."""
    backend = CompileCounterWithBackend("texpr")
    compiled = torch.compile(function, backend=backend, **{"dynamic": True, "fullgraph": True} | options)
    parameters = list(function.parameters()) if isinstance(function, torch.nn.Module) else ()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for case in cases:
            args, kwargs = ((), case) if isinstance(case, dict) else (case, {})
            actual, expected = (results_and_gradients(f, args, kwargs, parameters) for f in (compiled, function))
            for got, wanted in zip(actual, expected):
                assert_all_close(got, wanted, tolerance)
    assert backend.frame_count == graphs, f"{backend.frame_count} graphs"
    messages = [str(each.message) for each in caught if str(each.message).startswith("texpr compiled")]
    shares = [
        int(done) / int(count) for text in messages for done, count in re.findall(r"compiled (\d+) of (\d+)", text)
    ]
    return min(shares, default=1), messages
