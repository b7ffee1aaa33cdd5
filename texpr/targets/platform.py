"""What a vendor's SDK looks like: how its runtime is spelt, and how code for it is built."""

from dataclasses import dataclass

from texpr.errors import Unavailable
from texpr.targets.simulation import find_compiler


@dataclass(frozen=True)
class Platform:
    card: str  # such as "a Cambricon MLU"
    suffix: str  # of a file of kernels
    largest_buffer: int  # in bytes

    def missing(self) -> str | None:
        """What this host lacks to run on a card."""
        return f"a launcher for {self.card}, which texpr does not have yet"


def missing_to_simulate() -> str | None:
    try:
        find_compiler()
    except Unavailable as error:
        return str(error)
    return None
