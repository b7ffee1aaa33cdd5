"""An op before it is compiled: its parameters, and a function that builds its stages."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from texpr.dsl import trace
from texpr.dsl.data_sizes import needed_by
from texpr.dsl.scalar import Scalar, Value
from texpr.dsl.tensor import Tensor, rounded_stage, tensor
from texpr.errors import InvalidType, InvalidValue
from texpr.ir import expr as ex
from texpr.ir import index as ix
from texpr.ir.collector import collecting_rarely
from texpr.ir.expr import Stage
from texpr.ir.index import Var
from texpr.ir.program import Input, Program, StageRewriter, TensorType, dims_used, transform
from texpr.ir.solve import solution_steps, solve
from texpr.ir.text import Names, Printer

REQUIRED = inspect.Parameter.empty


@dataclass(frozen=True)
class Parameter:
    name: str
    type: TensorType | None = None
    default: Any = REQUIRED
    keyword_only: bool = False


@dataclass(frozen=True)
class Definition:
    name: str
    parameters: tuple[Parameter, ...]
    build: Callable[[dict[str, Any]], Any]  # from arguments by name to a tensor, a tuple or a dict
    place: str  # where it is written
    output_names: tuple[str, ...] | None = None  # for a tuple; by default out, or out0, out1, ...
    rest: str | None = None  # the parameter that takes any further positional arguments, as a list

    def __post_init__(self) -> None:
        with trace.tracing(self.name):
            solution_steps([p.type.shape for p in self.parameters if p.type is not None])

    def bind(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        """The arguments of a call, by name and in the order of the parameters."""
        positional = [p.name for p in self.parameters if not p.keyword_only and p.name != self.rest]
        given = dict(zip(positional, args))
        if self.rest is not None:
            given[self.rest] = list(args[len(positional) :])
        elif len(args) > len(positional):
            raise InvalidType(f"{self.name} takes {len(positional)} arguments, but {len(args)} were given")
        self.check_names(kwargs)
        if twice := given.keys() & kwargs.keys():
            raise InvalidType(f"{self.name} got two values for {', '.join(sorted(twice))}")
        given.update(kwargs)
        if missing := [p.name for p in self.parameters if p.name not in given and p.default is REQUIRED]:
            raise InvalidType(f"{self.name} is missing {', '.join(missing)}")
        return {p.name: given.get(p.name, p.default) for p in self.parameters}

    @property
    def states(self) -> list[str]:
        """The names of the parameters that are declared `inout`."""
        return [p.name for p in self.parameters if p.type is not None and p.type.inout]

    def unbound(self, arguments: Mapping[str, Any]) -> tuple[list[Any], dict[str, Any]]:
        """Returns the positional and the keyword arguments of the call that `bind` gives these for."""
        positional = [arguments[p.name] for p in self.parameters if not p.keyword_only and p.name != self.rest]
        keywords = {p.name: arguments[p.name] for p in self.parameters if p.keyword_only}
        return [*positional, *(arguments[self.rest] if self.rest else ())], keywords

    def check_names(self, names: Mapping[str, Any]) -> None:
        known = [p.name for p in self.parameters]
        if unknown := [name for name in names if name not in known]:
            raise InvalidType(f"{self.name} has no parameter {unknown[0]!r}; it has {', '.join(known)}")

    def inline(self, arguments: dict[str, Any]) -> Any:
        """Builds its stages into the op that calls it, after checking the declared types."""
        typed = [(p.name, p.type) for p in self.parameters if p.type is not None]
        for name, declared in typed:
            value = arguments[name]
            is_number = isinstance(value, int | float | np.generic) or (isinstance(value, Scalar) and value.weak)
            given = arguments[name] = tensor(value).astype(declared.dtype) if is_number else tensor(value)
            if given.dtype is not declared.dtype or given.ndim != len(declared.shape):
                raise InvalidType(f"{self.name} takes {name}: {Printer().type(declared)}, but got {given!r}")
        actual = [arguments[name].dims for name, _ in typed]
        dims = solve(solution_steps([declared.shape for _, declared in typed]), actual)
        for (name, declared), sizes in zip(typed, actual):
            reason = f"{self.name} takes {name}: {Printer().type(declared)}, but got {arguments[name]!r}"
            for extent, size in zip(declared.shape, sizes):
                trace.require_equal(ix.substitute(extent, dims), size, reason)
        for var, value in dims.items():
            trace.require(ex.compare("le", 0, value), f"{var} of {self.name} is {value}, which is negative")
        return self.build(arguments)

    @collecting_rarely()
    def program(self, arguments: Mapping[str, Any], declared_dims: set[Var]) -> Program:
        """Traces it. An argument that is a type, or a list of types, is an input.

        `x[n - 3:]` has three elements only where its bound is not negative. If the op cannot do without that number,
        as when it loops over the slice or compares its shape, it is traced again with guards that fix the signs of
        such bounds.
        """
        first, second = (trace.Trace(self.name, may_be_one=declared_dims, fixes_signs=fixes) for fixes in (False, True))
        try:
            program = self._traced(arguments, first)
        except Exception:
            if first.has_open_signs and (fixed := self._attempt(arguments, second)) is not None:
                return fixed
            raise
        if first.doubts and (fixed := self._attempt(arguments, second)) is not None and second.doubts < first.doubts:
            return fixed
        return program

    def _attempt(self, arguments: Mapping[str, Any], state: trace.Trace) -> Program | None:
        """Returns the program, or None if the op fails, since the first trace has the error that the user needs."""
        try:
            return self._traced(arguments, state)
        except Warning:
            raise
        except Exception:
            return None

    def _traced(self, arguments: Mapping[str, Any], state: trace.Trace) -> Program:
        inputs: list[Input] = []

        def symbolic(name: str, value: Any) -> Any:
            if isinstance(value, TensorType):
                inputs.append(Input(name, value.dtype, value.shape, value.inout))
                return Tensor(inputs[-1])
            if isinstance(value, list | tuple) and value and all(isinstance(v, TensorType) for v in value):
                return [symbolic(f"{name}_{position}", item) for position, item in enumerate(value)]
            return value

        with trace.tracing(self.name, state):
            values = {name: symbolic(name, value) for name, value in arguments.items()}
            state.dim_names = Names(step.dim.name for step in solution_steps([stage.shape for stage in inputs]))
            result = self.build(values)
            with trace.at(self.place, None):
                outputs, effects = self._outputs(result, inputs), [state.collective] if state.collective else []
                guards, sizes = needed_by([*outputs.values(), *effects], state)
                program = Program(self.name, tuple(inputs), outputs, guards, (), state.collective, sizes)
                _check_closed(program)
        # Earlier stages gain from later guards, so a program does not depend on where those were stated. But a guard
        # on a size from data is checked only after some stages have run.
        facts = tuple(fact for fact in program.facts if fact.free.isdisjoint(state.own_dims))
        if not facts:
            return program
        return transform(
            program, lambda s, new: s if isinstance(s, Input) else StageRewriter(new, None, facts).stage(s)
        )

    def named(self, result: Any) -> dict[str, Any]:
        """Returns what `build` gave as outputs by name."""
        if not isinstance(result, dict):
            many = isinstance(result, tuple | list) and len(self.output_names or ()) != 1
            values = list(result) if many else [result]
            names = [f"out{position}" for position in range(len(values))] if many else ["out"]
            result = dict(zip(self.output_names or names, values))
        if not result or any(value is None or _is_nested(value) for value in result.values()):
            raise InvalidValue("an op must return a tensor, a tuple of tensors or a dict of them")
        return {str(name): value for name, value in result.items()}

    def _outputs(self, result: Any, inputs: list[Input]) -> dict[str, Stage]:
        outputs = {name: rounded_stage(tensor(value)) for name, value in self.named(result).items()}
        for state in inputs:
            if not state.inout:
                continue
            if state.name not in outputs:
                raise InvalidValue(f"{state.name} is inout, so return its new value as the output of that name")
            new = outputs[state.name]
            reason = f"the new value of {state!r} is {new.dtype}{list(new.shape)}"
            if new.dtype is not state.dtype or len(new.shape) != len(state.shape):
                raise InvalidType(reason)
            for old_size, new_size in zip(state.shape, new.shape):
                trace.require_equal(old_size, new_size, reason)
        return outputs


def _is_nested(value: Any) -> bool:
    return isinstance(value, dict) or (isinstance(value, tuple | list) and any(isinstance(v, Value) for v in value))


def _check_closed(program: Program) -> None:
    dims = {*program.dims, *(size.dim for size in program.sizes)}
    for stage in program.stages:
        if isinstance(stage, Input) and stage not in program.inputs:
            raise InvalidValue(f"{stage!r} belongs to another op, or to the step of a loop; pass it or return it")
        if unknown := sorted(var.name for var in dims_used(stage) - dims):
            raise InvalidValue(f"{stage.name} uses the dim {unknown[0]}, which no input has")


def from_function(function: Callable[..., Any], types: Mapping[str, TensorType]) -> Definition:
    name = getattr(function, "__name__", "op").strip("<>")
    found = list(inspect.signature(function).parameters.values())
    if any(p.kind is p.VAR_KEYWORD for p in found):
        raise InvalidType(f"op {name} cannot take **keywords: each parameter needs a name")
    rest = next((p.name for p in found if p.kind is p.VAR_POSITIONAL), None)
    parameters = [Parameter(p.name, types.get(p.name), p.default, p.kind is p.KEYWORD_ONLY) for p in found]

    def build(arguments: dict[str, Any]) -> Any:
        args, kwargs = definition.unbound(arguments)
        return function(*args, **kwargs)

    code = getattr(function, "__code__", None)
    place = f"{code.co_filename}:{code.co_firstlineno}" if code else name
    definition = Definition(name, tuple(parameters), build, place, rest=rest)
    definition.check_names(types)
    return definition
