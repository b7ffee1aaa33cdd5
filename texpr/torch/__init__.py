"""texpr inside PyTorch: ops as its operators, and a backend for `torch.compile`. Importing this imports torch."""

from texpr.torch.custom import custom_op

__all__ = ["custom_op"]
