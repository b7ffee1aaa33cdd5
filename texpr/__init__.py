"""texpr: write a tensor operator once, as a formula, and compile it for CPUs and accelerators."""

from texpr import ops
from texpr.api import compile, load, parse
from texpr.dsl.build import sum, mean, prod, max, min, argmax, argmin, compute, equal, require, scan, scatter
from texpr.dsl.functions import abs, arccos, arccosh, arcsin, arcsinh, arctan, arctan2, arctanh, cast, cbrt, ceil, clip, copysign, cos, cosh, erf, exp, exp2, expm1, floor, fmod, hypot, isfinite, isinf, isnan, log, log1p, log2, log10, maximum, minimum, power, reciprocal, rint, round, rsqrt, sigmoid, sign, sin, sinh, sqrt, square, tan, tanh, trunc, where
from texpr.dsl.tensor import Tensor, constant
from texpr.errors import TexprError
from texpr.operator import Op, op
from texpr.runtime.module import Module

__all__ = ['Module', 'Op', 'Tensor', 'TexprError', 'abs', 'arccos', 'arccosh', 'arcsin', 'arcsinh', 'arctan', 'arctan2', 'arctanh', 'argmax', 'argmin', 'cast', 'cbrt', 'ceil', 'clip', 'compile', 'compute', 'constant', 'copysign', 'cos', 'cosh', 'equal', 'erf', 'exp', 'exp2', 'expm1', 'floor', 'fmod', 'hypot', 'isfinite', 'isinf', 'isnan', 'load', 'log', 'log10', 'log1p', 'log2', 'max', 'maximum', 'mean', 'min', 'minimum', 'op', 'ops', 'parse', 'power', 'prod', 'reciprocal', 'require', 'rint', 'round', 'rsqrt', 'scan', 'scatter', 'sigmoid', 'sign', 'sin', 'sinh', 'sqrt', 'square', 'sum', 'tan', 'tanh', 'trunc', 'where']
