"""The schema of an op for torch. Each argument of a call has a *kind*, and each set of kinds is one torch operator."""

import inspect
import keyword
import re
from collections.abc import Sequence
from typing import Any, TypeAlias

import torch

from texpr.dsl.definition import REQUIRED, Parameter
from texpr.ir.text import Names, identifier

# A type in a schema; or, for a value that no schema can hold, a tuple of that value, which the operator then has fixed.
Kind: TypeAlias = str | tuple[Any]

_PLAIN = {"bool": (bool,), "int": (int, torch.SymInt), "float": (float, torch.SymFloat), "str": (str,)}


def kind_of(value: Any, is_optional: bool) -> Kind:
    """torch.compile traces this function."""
    if value is None or isinstance(value, torch.Tensor):
        return "Tensor?" if is_optional or value is None else "Tensor"
    for kind, types in _PLAIN.items():
        if isinstance(value, types):
            return kind
    if isinstance(value, (list, tuple)) and value:
        first = kind_of(value[0], False)
        if first in ("Tensor", "int", "float") and all(kind_of(item, False) == first for item in value):
            return f"{first}[]"
    return (frozen(value),)


def frozen(value: Any) -> Any:
    return tuple([frozen(item) for item in value]) if isinstance(value, (list, tuple)) else value


def usual_kind(parameter: Parameter, function: Any, is_rest: bool) -> Kind:
    """Returns the kind that a parameter's type, its default or its annotation suggests."""
    if parameter.type is not None or is_rest:
        return "Tensor[]" if is_rest else "Tensor"
    if parameter.default is not REQUIRED:
        return kind_of(parameter.default, parameter.default is None)
    annotation = inspect.get_annotations(function).get(parameter.name) if function else None
    name = str(getattr(annotation, "__name__", annotation))
    return name if name in _PLAIN else "Tensor"


def _default(parameter: Parameter, kind: Kind) -> str | None:
    value = parameter.default
    if value is REQUIRED or kind_of(value, value is None) != kind:
        return None
    text = repr(value)
    return text.replace("'", '"') if re.fullmatch(r"None|True|False|-?\d[\d.e+-]*|'[A-Za-z0-9_]*'", text) else None


def schema_of(parameters: Sequence[Parameter], kinds: Sequence[Kind], mutated: Sequence[str], count: int | None) -> str:
    """Returns the schema of an operator that writes to some parameters, and returns `count` tensors or else a list."""
    names, texts, has_default = Names([*keyword.kwlist]), list[str](), True
    for number, (parameter, kind) in reversed(list(enumerate(zip(parameters, kinds)))):
        if isinstance(kind, str):
            default = _default(parameter, kind) if has_default else None
            has_default = default is not None
            written = f"(a{number}!)" * (parameter.name in mutated)
            texts.insert(0, f"{kind}{written} {names.fresh(identifier(parameter.name))}" + f"={default}" * has_default)
    results = "Tensor[]" if count is None else "Tensor" if count == 1 else f"({', '.join(['Tensor'] * count)})"
    return f"({', '.join(texts)}) -> {results}"
