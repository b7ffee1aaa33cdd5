"""Finds the converter of an operator. Importing the modules below fills the table."""

# ruff: noqa: F401

import texpr.onnx.control
import texpr.onnx.distributed
import texpr.onnx.elementwise
import texpr.onnx.indexing
import texpr.onnx.layers
import texpr.onnx.microsoft.attention
import texpr.onnx.microsoft.layers
import texpr.onnx.microsoft.quantised
import texpr.onnx.movement
import texpr.onnx.quantization
import texpr.onnx.random
import texpr.onnx.recurrent
import texpr.onnx.reductions
import texpr.onnx.resize
import texpr.onnx.sampling
import texpr.onnx.selection
import texpr.onnx.sequences
import texpr.onnx.signal
import texpr.onnx.windows
from texpr.onnx.node import ANY_DOMAIN, CONVERTERS, Converter


def find(domain: str, op_type: str) -> Converter | None:
    return CONVERTERS.get((domain, op_type)) or CONVERTERS.get((ANY_DOMAIN, op_type))
