"""The operator library, written as formulas.

Each function takes symbolic tensors inside an op, or arrays directly. Names and arguments follow
NumPy, or else `torch.nn.functional`, with `axis` for `dim`.
"""

from texpr.ops.activations import gelu, log_softmax, relu, silu, softmax
from texpr.ops.linear import linear, matmul
from texpr.ops.movement import broadcast_to, concatenate, embedding, expand_dims, squeeze, take
from texpr.ops.norms import layer_norm, rms_norm

__all__ = [
    "broadcast_to",
    "concatenate",
    "embedding",
    "expand_dims",
    "gelu",
    "layer_norm",
    "linear",
    "log_softmax",
    "matmul",
    "relu",
    "rms_norm",
    "silu",
    "softmax",
    "squeeze",
    "take",
]
