"""The device functions that multiply 8-bit integers on tensor cores."""

from texpr.targets.cuda.library import FUNCTION

_PERMUTE = """\
$ uint32_t permute_bytes(uint32_t low, uint32_t high, uint32_t selector) {
  asm("prmt.b32 %0, %0, %1, %2;" : "+r"(low) : "r"(high), "r"(selector));
  return low;
}"""

_LOAD_TRANSPOSED = """\
// Loads 32 terms of 16 rows or columns from a tile whose lines are terms. ldmatrix transposes only pairs of bytes, so
// each pair is then divided between the fragments of the even and the odd positions, which are `gap` registers apart.
template <int gap> $ void load_bytes_trans(uint32_t* to, const void* line) {
  uint32_t pairs[4];
  load_matrix_x4_trans(pairs, line);
  const uint32_t order = threadIdx.x & 2 ? 0x4444 : 0;  // these lanes get their later terms first
  #pragma unroll
  for (int part = 0; part < 2; ++part) {
    to[part * (3 - gap)] = permute_bytes(pairs[2 * part], pairs[2 * part + 1], 0x6420 ^ order);
    to[part * (3 - gap) + gap] = permute_bytes(pairs[2 * part], pairs[2 * part + 1], 0x7531 ^ order);
  }
}"""


def _mma(arch: int) -> str:
    """Before sm_80 an instruction takes only 8 rows and 16 terms."""
    upper, lower = ('"+r"(upper[0]), "+r"(upper[gap])', '"+r"(lower[0]), "+r"(lower[gap])')
    if arch >= 80:
        shape, registers = "m16n8k32", "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3}"
        steps = [(f"{upper}, {lower}", ["a[0]", "a[1]", "a[2]", "a[3]", "b[0]", "b[1]"])]
    else:
        shape, registers = "m8n8k16", "{%0, %1}, {%2}, {%3}, {%0, %1}"
        steps = [((upper, lower)[n % 2], [f"a[{n}]", f"b[{n // 2}]"]) for n in range(4)]
    lines = [
        "// Adds the product of 16 x 32 and 32 x 8 fragments. In each of two rows a thread has two sums, `gap` apart.",
        "template <int gap> $ void mma_i8(int32_t* upper, int32_t* lower, const uint32_t* a, const uint32_t* b) {",
    ]
    for sums, words in steps:
        factors = ", ".join(f'"r"({word})' for word in words)
        lines.append(
            f'  asm volatile("mma.sync.aligned.{shape}.row.col.s32.s8.s8.s32 {registers};" : {sums} : {factors});'
        )
    return "\n".join([*lines, "}"])


def integer_library(arch: int) -> dict[str, str]:
    """Returns the text of each function by name, with those that others call first."""
    texts = {"permute_bytes": _PERMUTE, "load_bytes_trans": _LOAD_TRANSPOSED, "mma_i8": _mma(arch)}
    return {name: text.replace("$", FUNCTION) for name, text in texts.items()}
