"""Runs XPU C text on the host under the rules of a Kunlunxin XPU2 or XPU3.

It shows that the logic is right and that the rules are kept. It shows neither that XTDK accepts the text
nor how fast it runs.
"""

import dataclasses
from collections.abc import Iterable
from pathlib import Path

from texpr import errors
from texpr.targets.simulation import BaseSimulator, Counters, Standalone
from texpr.targets.xpu.declarations import SED_RULES, place_arrays

__all__ = ["ARCHS", "STRICT_RULES", "Counters", "Simulator"]

ARCHS = (2, 3)
# The ordering rules that some of the vendor's own kernels break. sim/machine.h lists all eleven.
STRICT_RULES = ("R4", "R6", "R7", "R9", "R10", "R11")
_LM_SIZE = 8192


class Simulator(BaseSimulator):
    """One XPU C file, built for the host.

    `seed` chooses the order of clusters and cores, and whether the vector min and max drop a NaN (even) or keep
    it (odd), which is not documented. `relax` names strict rules to leave unchecked. `lm_budget` is how many bytes
    of a core's 8192 its arrays may take; the rest is for the stack.
    """

    folder = Path(__file__).with_name("sim")
    launcher = "::xpusim::launch"

    @classmethod
    def kernel_flags(cls, arch: int) -> tuple[str, ...]:
        return ("-D__xpu__", f"-D__arch_xpu{arch}__", f"-D__xpu_subarch__={arch}")

    @classmethod
    def standalone(cls, arch: int) -> Standalone:
        recipe = super().standalone(arch)
        return dataclasses.replace(recipe, sed=f"{recipe.sed};{SED_RULES}")

    def __init__(self, source: str, arch: int, seed: int = 0, relax: Iterable[str] = (), lm_budget: int = 6144) -> None:
        if arch not in ARCHS:
            raise errors.InvalidValue(f"the XPU C simulator knows arch 2 and 3, not {arch!r}")
        if not 0 < lm_budget <= _LM_SIZE:
            raise errors.InvalidValue(f"lm_budget must be from 1 to {_LM_SIZE}, the size of LM, not {lm_budget}")
        options = lm_budget << 16
        for rule in relax:
            if rule not in STRICT_RULES:
                raise errors.InvalidValue(f"only {', '.join(STRICT_RULES)} can be relaxed, not {rule!r}")
            options |= 1 << int(rule[1:])
        super().__init__(source, arch, seed, options)

    def translate(self, source: str) -> str:
        return super().translate(place_arrays(source))
