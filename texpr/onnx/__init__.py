"""Imports ONNX models as formulas."""
