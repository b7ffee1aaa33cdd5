"""texpr inside PyTorch: ops as registered operators, and a backend for `torch.compile`. Importing this imports torch."""

from texpr.torch.operators import custom_op

__all__ = ["custom_op"]
