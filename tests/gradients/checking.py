"""Compares a gradient with finite differences of the op itself."""

import numpy as np

import texpr as tx
from tests.support import build

STEP = 2e-8  # so small that hardly any element crosses a corner


def listed(results):
    return list(results) if isinstance(results, tuple) else [results]


def in_f64(op):
    """Returns the `types` that give an op f64 for each float input."""
    inputs = tx.compile(op, "reference").inputs
    return {name: text.replace("f32", "f64").replace("f16", "f64") for name, text in inputs.items()}


def gradients_for(outputs, rng):
    """Returns a random gradient for each float output. It is 0 where the output is not finite."""
    floats = [x for x in listed(outputs) if x.dtype.kind not in "iub"]
    return [np.where(np.isfinite(x), rng.standard_normal(x.shape), 0).astype(x.dtype) for x in floats]


def assert_gradient(op, *cases, target="reference", tolerance=1e-6):
    """In f64, each input's gradient gives the slope of the op along random directions. Returns the backward module."""
    types, rng = in_f64(op), np.random.default_rng(0)
    forward, backward = tx.compile(op, "reference", types=types), build(tx.vjp(op), target, types=types)
    for case in cases:
        inputs = [np.array(x, np.float64 if np.asarray(x).dtype.kind == "f" else None) for x in case]

        def outputs(arrays):
            return [x for x in listed(forward(*map(np.copy, arrays))) if x.dtype.kind == "f"]

        weights = gradients_for(tuple(outputs(inputs)), rng)
        floats = [number for number, x in enumerate(inputs) if x.dtype.kind == "f"]
        for number, gradient in zip(floats, listed(backward(*inputs, *weights)), strict=True):
            assert (gradient.shape, gradient.dtype) == (inputs[number].shape, np.float64)
            for _ in range(2):
                direction = rng.standard_normal(gradient.shape)
                moved = (
                    [*inputs[:number], inputs[number] + sign * STEP * direction, *inputs[number + 1 :]]
                    for sign in (1, -1)
                )
                with np.errstate(invalid="ignore"):
                    parts = [np.where(w != 0, (a - b) * w, 0) for a, b, w in zip(*map(outputs, moved), weights)]
                slope = sum(part.sum() for part in parts) / (2 * STEP)
                scale = max(np.sqrt(sum(np.square(part).sum() for part in parts)) / STEP, np.linalg.norm(gradient), 1)
                message = f"input {number} of {[x.shape for x in inputs]}"
                np.testing.assert_allclose((gradient * direction).sum(), slope, 0, tolerance * scale, False, message)
    return backward


def assert_gradient_on(target, op, *cases, tolerance=2e-5):
    """In the op's own types, a target gives the gradients that the reference does. Returns its module."""
    backward, rng = tx.vjp(op), np.random.default_rng(0)
    forward, reference, module = tx.compile(op, "reference"), tx.compile(backward, "reference"), build(backward, target)
    for inputs in cases:
        weights = gradients_for(forward(*map(np.copy, inputs)), rng)
        for actual, expected in zip(*(listed(each(*inputs, *weights)) for each in (module, reference)), strict=True):
            assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
            actual, expected = actual.astype(np.float64), expected.astype(np.float64)
            # A gradient that is 0 is often a difference of terms near 1.
            np.testing.assert_allclose(actual, expected, 0, tolerance * np.abs(expected).max(initial=1))
    return module
