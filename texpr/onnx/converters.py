"""Finds the converter of an operator. Importing the modules below fills the table."""

# ruff: noqa: F401

import texpr.onnx.distributed
import texpr.onnx.elementwise
import texpr.onnx.indexing
import texpr.onnx.layers
import texpr.onnx.movement
import texpr.onnx.quantization
import texpr.onnx.recurrent
import texpr.onnx.reductions
import texpr.onnx.resize
import texpr.onnx.sampling
import texpr.onnx.signal
import texpr.onnx.windows
from texpr.onnx.node import ANY_DOMAIN, CONVERTERS, Converter

_LOOPS, _SHAPES = "it loops", "the shape of its result depends on data"
# Why some standard operators are refused, though they may have a function body.
REFUSED = {
    **dict.fromkeys(["Loop", "Scan", "LinearAttention"], _LOOPS),
    **dict.fromkeys(["Compress", "NonMaxSuppression", "NonZero", "Unique"], _SHAPES),
    **dict.fromkeys(["Bernoulli", "Multinomial", "RandomNormal", "RandomNormalLike"], "it is random"),
    **dict.fromkeys(["RandomUniform", "RandomUniformLike"], "it is random"),
    "SequenceMap": "it takes a sequence",
}


def find(domain: str, op_type: str) -> Converter | None:
    return CONVERTERS.get((domain, op_type)) or CONVERTERS.get((ANY_DOMAIN, op_type))
