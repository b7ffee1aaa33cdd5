"""Device functions for what takes more than one intrinsic. A file gets those that its kernels call."""

import re
from collections.abc import Iterable

SCRATCH_BYTES = 2 * 2048 * 4

_FIXED = {
    "lanes": "__nram__ float lanes[2048];",
    "turned": "__nram__ float turned[2048];",
    "nan_or_zero": """\
// Maxima and minima skip a NaN, but a clamp keeps it. Adding this to their result puts the NaN back.
__mlu_func__ void nan_or_zero(float* dst, const float* src, int n) {
  __bang_maxeq_scalar(dst, src, -0.0f, n);
  __bang_mineq_scalar(dst, dst, -0.0f, n);
}""",
    "iota": """\
// 0, 1, 2 and so on.
__mlu_func__ void iota(int32_t* dst, int n) {
  for (int i = 0; i < 8 && i < n; ++i) dst[i] = i;
  for (int done = 8; done < n; done *= 2) __bang_add_scalar(dst + done, dst, done, done < n - done ? done : n - done);
}""",
    "int2int64": """\
// Interleaves the values with their signs.
__mlu_func__ void int2int64(int64_t* dst, const int32_t* src, int n) {
  int32_t* words = (int32_t*)lanes;
  for (int first = 0; first < n; first += 1024) {
    const int count = n - first < 1024 ? n - first : 1024;
    __memcpy(words, src + first, 4 * count, NRAM2NRAM);
    __bang_sra(words + count, words, 31, count);
    __bang_transpose((int32_t*)(dst + first), words, 2, count);
  }
}""",
    "join_words": """\
__mlu_func__ void join_words(int64_t* dst, const int32_t* low, const int32_t* high, int n) {
  int32_t* words = (int32_t*)lanes;
  for (int first = 0; first < n; first += 1024) {
    const int count = n - first < 1024 ? n - first : 1024;
    __memcpy(words, low + first, 4 * count, NRAM2NRAM);
    __memcpy(words + count, high + first, 4 * count, NRAM2NRAM);
    __bang_transpose((int32_t*)(dst + first), words, 2, count);
  }
}""",
    "high_words": """\
__mlu_func__ void high_words(int32_t* dst, const int64_t* src, int n) {
  for (int first = 0; first < n; first += 1024) {
    const int count = n - first < 1024 ? n - first : 1024;
    __bang_transpose((int32_t*)lanes, (int32_t*)(src + first), count, 2);
    __memcpy(dst + first, lanes + count, 4 * count, NRAM2NRAM);
  }
}""",
    "int642int": """\
// The low words.
__mlu_func__ void int642int(int32_t* dst, const int64_t* src, int n) {
  for (int first = 0; first < n; first += 1024) {
    const int count = n - first < 1024 ? n - first : 1024;
    __bang_transpose((int32_t*)lanes, (int32_t*)(src + first), count, 2);
    __memcpy(dst + first, lanes, 4 * count, NRAM2NRAM);
  }
}""",
    "int642float": """\
// Converts the low words. Only where a high word is more than a sign does it go element by element.
__mlu_func__ void int642float(float* dst, const int64_t* src, int n) {
  int32_t* words = (int32_t*)lanes;
  for (int first = 0; first < n; first += 1024) {
    const int count = n - first < 1024 ? n - first : 1024;
    __bang_transpose(words, (int32_t*)(src + first), count, 2);
    __bang_int322float_rn(dst + first, words, count, 0);
    __bang_sra(words, words, 31, count);
    __bang_ne(words, words, words + count, count);
    __bang_int322float_rn(lanes, words, count, 0);
    if (__bang_count(lanes, count) == 0) continue;
    for (int i = first; i < first + count; ++i) dst[i] = (float)src[i];
  }
}""",
    "rows_fill": """\
// Fills each row of n elements with its own value. Short rows are made as columns, as many at a time as fit.
template <typename T> __mlu_func__ void rows_fill(T* dst, const T* values, int rows, int n) {
  if (n >= 32) {
    for (int row = 0; row < rows; ++row) __bang_write_value(dst + row * n, n, values[row]);
    return;
  }
  for (int first = 0, most = 2048 / n; first < rows; first += most) {
    const int count = rows - first < most ? rows - first : most;
    __memcpy(turned, values + first, 4 * count, NRAM2NRAM, 4 * count, 0, n - 1);
    __bang_transpose(dst + first * n, (T*)turned, n, count);
  }
}""",
}

_ROWS = """\
// Each row of n elements meets its own value. Short rows are turned into columns, as many at a time as fit.
template <typename T> __mlu_func__ void rows_OP(T* dst, const T* src, const T* values, int rows, int n) {
  if (n >= 32) {
    for (int row = 0; row < rows; ++row) __bang_OP_scalar(dst + row * n, src + row * n, values[row], n);
    return;
  }
  for (int first = 0, most = 2048 / n; first < rows; first += most) {
    const int count = rows - first < most ? rows - first : most;
    __bang_transpose((T*)turned, src + first * n, count, n);
    __bang_cycle_OP((T*)turned, (T*)turned, values + first, count * n, count);
    __bang_transpose(dst + first * n, (T*)turned, n, count);
  }
}"""

_ROW = """\
// The OP of each row of n elements. A long row is first pooled into 32 lanes; then 64 rows finish together.
__mlu_func__ void row_OP(float* dst, const float* src, int rows, int n, int pitch) {
  for (int first = 0; first < rows; first += 64) {
    const int count = rows - first < 64 ? rows - first : 64, width = n < 32 ? n : 32;
    const float* part = src + first * pitch;
    if (n <= 32) {
      __memcpy(lanes, part, 4 * n, NRAM2NRAM, 4 * n, 4 * pitch, count - 1);
    } else {
      for (int row = 0; row < count; ++row, part += pitch) {
        float* own = lanes + 32 * row;
        __bang_OPpool(own, part, 32, n / 32, 1, n / 32, 1, 1, 1);
        if (n % 32) __bang_PAIR(own, own, part + n / 32 * 32, n % 32);
      }
    }
    __bang_transpose(turned, lanes, count, width);
    __bang_OPpool(dst + first, turned, count, width, 1, width, 1, 1, 1);
  }
}"""

_COLUMN = """\
// The OP of the n rows of each group. They are pooled 128 at a time, and that many fit in NRAM only if narrow.
__mlu_func__ void column_OP(float* dst, const float* src, int groups, int n, int width) {
  for (int group = 0; group < groups; ++group, dst += width, src += n * width) {
    for (int first = 0; first < n; first += 128) {
      const int count = n - first < 128 ? n - first : 128;
      __bang_OPpool(first ? lanes : dst, src + first * width, width, count, 1, count, 1, 1, 1);
      if (first) __bang_PAIR(dst, dst, lanes, width);
    }
  }
}"""

_FOLD = """\
// Combines the n rows of each group by halving, where no pooling does. It overwrites src.
template <typename T> __mlu_func__ void fold_OP(T* dst, T* src, int groups, int n, int width) {
  for (int group = 0; group < groups; ++group, src += n * width) {
    for (int left = n; left > 1; left -= left / 2) {
      __bang_OP(src, src, src + (left - left / 2) * width, left / 2 * width);
    }
    __memcpy(dst + group * width, src, 4 * width, NRAM2NRAM);
  }
}"""

_SCAN = """\
// Combines each of n rows with all before it, doubling the reach in each round. It overwrites src.
template <typename T> __mlu_func__ void scan_OP(T* dst, T* src, int n, int width) {
  __memcpy(dst, src, 4 * n * width, NRAM2NRAM);
  for (int reach = width; reach < n * width; reach *= 2) {
    const int rest = n * width - reach;
    __bang_OP(dst + reach, dst + reach, src, rest);
    if (reach < rest) __memcpy(src, dst, 4 * (rest - reach), NRAM2NRAM);
  }
}"""

_BITWISE = """\
__mlu_func__ void bitwise_OP(int32_t* dst, const int32_t* a, const int32_t* b, int n) {
  __bang_bOP((char*)dst, (char*)a, (char*)b, 4 * n);
}"""

_PAIRWISE = {"sum": "add", "max": "maxequal", "min": "minequal"}
_COMBINING = ("add", "mul", "maxequal", "minequal")

HELPERS = {
    **_FIXED,
    **{f"rows_{op}": _ROWS.replace("OP", op) for op in ("add", "sub", "mul")},
    **{f"row_{op}": _ROW.replace("OP", op).replace("PAIR", pair) for op, pair in _PAIRWISE.items()},
    **{f"column_{op}": _COLUMN.replace("OP", op).replace("PAIR", pair) for op, pair in _PAIRWISE.items()},
    **{f"fold_{op}": _FOLD.replace("OP", op) for op in _COMBINING},
    **{f"scan_{op}": _SCAN.replace("OP", op) for op in _COMBINING},
    **{f"bitwise_{op}": _BITWISE.replace("OP", op) for op in ("and", "or", "xor")},
}


def definitions(called: Iterable[str]) -> list[str]:
    """Returns the source of each helper that is called, after the scratch arrays that they use."""
    names = HELPERS.keys() & set(called)
    code = re.sub(r"//.*", "", "\n".join(HELPERS[name] for name in names))
    names |= {"lanes", "turned"}.intersection(re.findall(r"\w+", code))
    return [text for name, text in HELPERS.items() if name in names]
