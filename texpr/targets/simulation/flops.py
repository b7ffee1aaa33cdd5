"""Makes a program count its own scalar float operations, by adding to its assembly.

One operation is an add, subtract, multiply, divide, square root, minimum, maximum, comparison, rounding, change of
sign or conversion that the host compiler emits at -O1, or a call of a math function or of a 16-bit conversion.
"""

import platform
import re

COUNTER = "sim_scalar_flops"

_ARITHMETIC = re.compile(
    r"v?(?:add|sub|mul|div|sqrt|rsqrt|rcp|min|max|round|u?comi|cmp[a-z_]*|(?P<fused>fn?m(?:add|sub)\d+))(?P<form>[sp][sd])"
)
_MATH = """acos acosh asin asinh atan atan2 atanh cbrt ceil copysign cos cosh erf erfc exp exp10 exp2 expm1 fabs fdim
floor fma fmax fmin fmod hypot ldexp lgamma llrint llround log log10 log1p log2 logb lrint lround nearbyint pow
remainder rint round scalbn sin sincos sinh sqrt tan tanh tgamma trunc"""
_CALLED = re.compile(rf"(?:(?:{'|'.join(_MATH.split())})f?|_ZN3sim\d+(?:to|from)_(?:half|bfloat16)E\w)(?:@PLT)?")
# It leaves the flags and every register as they were.
_ADD = """\
\tmovq %rax, .Lsim_spill(%rip)
\tmovq .Lsim_count(%rip), %rax
\tleaq {}(%rax), %rax
\tmovq %rax, .Lsim_count(%rip)
\tmovq .Lsim_spill(%rip), %rax"""
_DATA = f"\t.data\n\t.p2align 3\n\t.globl {COUNTER}\n{COUNTER}:\n.Lsim_count:\n\t.quad 0\n.Lsim_spill:\n\t.quad 0\n"


def _operations(mnemonic: str, operands: str) -> int:
    if match := _ARITHMETIC.fullmatch(mnemonic):
        lanes = {"ps": 4, "pd": 2}.get(match["form"], 1)
        return lanes * (2 if match["fused"] else 1)
    if mnemonic.startswith(("call", "jmp")):
        return bool(_CALLED.fullmatch(operands))
    # A register is cleared by xor with itself; any other xor negates, and an and takes the magnitude.
    if re.fullmatch(r"v?(?:xor|and)p[sd]", mnemonic):
        return len(set(operands.split(", "))) > 1
    return mnemonic.startswith(("cvt", "vcvt"))


def add_counting(assembly: str) -> str:
    """Add to the counter once in each basic block that has float operations. Only x86-64 is understood."""
    if platform.machine() != "x86_64":
        return assembly
    lines = assembly.split("\n")
    counts: dict[int, int] = {}
    first = None
    for number, line in enumerate(lines):
        mnemonic, operands = [*line.partition("#")[0].split(None, 1), "", ""][:2]
        if count := _operations(mnemonic, operands.strip()):
            first = number if first is None else first
            counts[first] = counts.get(first, 0) + count
        if mnemonic.startswith(("j", "ret")) or mnemonic.endswith(":"):
            first = None
    for number, count in counts.items():
        lines[number] = f"{_ADD.format(count)}\n{lines[number]}"
    return "\n".join([*lines, _DATA])
