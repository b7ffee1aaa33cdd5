"""Language models, written with `tx.ops`, and text generation with them."""

from texpr.models.generation import Generator

__all__ = ["Generator"]
