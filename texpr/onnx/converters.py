"""Finds the converter of an operator. Importing the modules below fills the table."""

# ruff: noqa: F401

import texpr.onnx.arithmetic
import texpr.onnx.movement
from texpr.onnx.node import ANY_DOMAIN, CONVERTERS, Converter


def find(domain: str, op_type: str) -> Converter | None:
    return CONVERTERS.get((domain, op_type)) or CONVERTERS.get((ANY_DOMAIN, op_type))
