"""Chooses the next token."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from texpr import ops
from texpr.errors import InvalidValue
from texpr.ir.dtypes import Array


@dataclass(frozen=True)
class Sampling:
    temperature: float = 0.0  # 0 takes the likeliest token
    top_k: int | None = None
    top_p: float = 1.0

    def __post_init__(self) -> None:
        if not 0 <= self.temperature < math.inf:
            raise InvalidValue(f"the temperature must be 0 or more, not {self.temperature}")
        if not 0 < self.top_p <= 1 or (self.top_k is not None and self.top_k < 1):
            raise InvalidValue(f"top_p must be in (0, 1] and top_k at least 1, not {self.top_p} and {self.top_k}")

    def draw(self, logits: Array, random: Any) -> int:
        if not self.temperature:
            return int(np.argmax(logits))
        order = (
            np.argsort(-logits, kind="stable")[: self.top_k] if self.top_k or self.top_p < 1 else np.arange(len(logits))
        )
        shares = ops.softmax(((logits[order] - logits.max()) / max(self.temperature, 1e-20)).astype(np.float32))
        running = ops.cumsum(shares)
        kept = min(int(np.searchsorted(running, self.top_p)) + 1, len(order))  # the fewest that reach top_p
        return int(order[ops.sampling_id(shares[:kept], np.array(random.random() * running[kept - 1], np.float32))])
