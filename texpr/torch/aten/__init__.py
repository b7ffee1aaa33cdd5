"""The table from ATen's operators to formulas. Importing this fills it."""

from texpr.torch.aten import elementwise, indexing, layers, movement, reductions  # noqa: F401
from texpr.torch.aten.table import CONVERTERS, Call, decompositions

__all__ = ["CONVERTERS", "Call", "decompositions"]
