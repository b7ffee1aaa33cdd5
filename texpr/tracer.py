"""Turns an op's definition into programs and modules. `Op` wraps one of these, and `tracer_of` gives it to texpr."""

from collections.abc import Callable, Hashable, Mapping
from typing import Any

import numpy as np

from texpr import forks
from texpr.artifacts.build import build
from texpr.dsl.definition import REQUIRED, Definition
from texpr.errors import InvalidType, InvalidValue
from texpr.fingerprint import fingerprint
from texpr.ir import index as ix
from texpr.ir.dtypes import DType
from texpr.ir.index import Var
from texpr.ir.program import Program, TensorType
from texpr.ir.text import Names
from texpr.runtime.module import Module
from texpr.targets.registry import Options

Settings = Mapping[str, Any] | None  # the value of types=, dims= or params=
# Takes a value and its name. If that is an array, it returns its dtype, and whether each of its sizes is 1.
Describe = Callable[[Any, str], tuple[DType, tuple[bool, ...]] | None]


class Tracer:
    """Traces a definition for given types, dims and parameters. ONNX models and saved modules have subclasses."""

    def __init__(self, name: str, define: Callable[[], Definition]) -> None:
        self.name, self._define = name, define
        self._default: tuple[Hashable, Program] | None = None  # and the fingerprint of the defaults that it is for

    @forks.cached_property
    def definition(self) -> Definition:
        return self._define()

    def is_complete(self) -> bool:
        """Returns whether every parameter has a type or a default, so that it can be traced as it stands."""
        return all(p.type is not None or p.default is not REQUIRED for p in self.definition.parameters)

    def check(self) -> None:
        """Traces it if its parameters say enough, so that a mistake is reported now."""
        if self.is_complete():
            self.program()

    def names(self) -> set[str]:
        """Returns the names of its parameters and of its declared dims."""
        parameters = self.definition.parameters
        dims = dims_of({p.name: p.type for p in parameters if p.type is not None})
        return {p.name for p in parameters} | {var.name for var in dims}

    def compile(self, target: str, options: Options, *settings: Settings) -> Module:
        """Returns a module for the program that `settings`, the arguments of `program`, give."""
        return build(self.program(*settings), target, options)

    def program(self, types: Settings = None, dims: Settings = None, params: Settings = None) -> Program:
        """Returns its stages, for the declared types and defaults or the ones that replace them."""
        definition, is_default = self.definition, not (types or dims or params)
        defaults = fingerprint([p.default for p in definition.parameters if p.type is None]) if is_default else None
        if self._default is not None and self._default[0] == defaults:
            return self._default[1]
        arguments, declared = self.arguments(types, dims, params)
        program = definition.program(arguments, dims_of(declared))
        if is_default:
            self._default = defaults, program
        return program

    def specialised(self, arguments: Mapping[str, Any], describe: Describe) -> Program:
        """Returns the program for a call. An untyped array gives its rank, its dtype and its axes of size 1."""
        declared = {p.name: p.type for p in self.definition.parameters if p.type is not None}
        if all(p.type is not None or arguments[p.name] is p.default for p in self.definition.parameters):
            if not any(describe(value, name) for name, value in arguments.items() if name not in declared):
                return self.program()
        names = Names(var.name for var in dims_of(declared))

        def type_of(name: str, value: Any) -> Any:
            if isinstance(value, list | tuple) and value and all(describe(item, name) for item in value):
                return [type_of(f"{name}_{position}", item) for position, item in enumerate(value)]
            if (found := describe(value, name)) is None:
                return value
            sizes = (1 if is_one else ix.dim(names.fresh(f"{name}_{axis}")) for axis, is_one in enumerate(found[1]))
            return TensorType(found[0], tuple(map(ix.index, sizes)))

        types = {name: declared.get(name) or type_of(name, value) for name, value in arguments.items()}
        return self.definition.program(types, dims_of(declared))

    def arguments(
        self, types: Settings, dims: Settings, params: Settings
    ) -> tuple[dict[str, Any], dict[str, TensorType]]:
        """Returns a type or a value for each parameter, and the types among those."""
        definition, fixed = self.definition, dict(params or {})
        definition.check_names({**(types or {}), **fixed})
        declared = {p.name: p.type for p in definition.parameters if p.type is not None} | parse_types(types or {})
        if tensors := fixed.keys() & declared.keys():
            raise InvalidValue(f"{min(tensors)} is an input of {definition.name}, not a compile-time parameter")
        values = _dim_values(dims or {}, declared, definition.name)
        declared = {name: each.substituted(values) for name, each in declared.items()}
        arguments = {p.name: declared.get(p.name, fixed.get(p.name, p.default)) for p in definition.parameters}
        if unknown := [name for name, value in arguments.items() if value is REQUIRED]:
            raise InvalidType(
                f"{definition.name} gives no type or value for {', '.join(unknown)}. Give a tensor its type, as in "
                f'types={{"{unknown[0]}": "f32[B, H]"}} (--type), and any other parameter a value in params= (--param)'
            )
        return arguments, declared


def parse_types(types: Mapping[str, Any]) -> dict[str, TensorType]:
    if not types:
        return {}
    from texpr.dsl.syntax import parse_type  # builds the parser, which untyped ops never need

    return {name: parse_type(text, name) for name, text in types.items()}


def dims_of(types: Mapping[str, TensorType]) -> set[Var]:
    return {var for declared in types.values() for extent in declared.shape for var in extent.free}


def _dim_values(dims: Mapping[str, int], types: Mapping[str, TensorType], op: str) -> dict[Var, int]:
    known = sorted(var.name for var in dims_of(types))
    for name, size in dims.items():
        if name not in known:
            raise InvalidValue(f"{op} has no dim {name!r}; its dims are {', '.join(known) or 'all fixed'}")
        if not isinstance(size, int | np.integer) or size < 0:
            raise InvalidValue(f"the dim {name} must be a whole number, not {size!r}")
    return {ix.dim(name): int(size) for name, size in dims.items()}
