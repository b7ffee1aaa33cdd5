"""Converters for the operators that onnxruntime's optimiser and quantisers write."""

DOMAIN = "com.microsoft"
# The values at which some attributes that no converter reads ask for nothing. For the others that is 0.
DEFAULTS = {"scale": 1.0, "causal": 1, "k_quant_type": "NONE", "v_quant_type": "NONE"}
