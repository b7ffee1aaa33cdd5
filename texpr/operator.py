"""Ops: formulas that can be called on arrays, called from other ops, and compiled."""

import collections
import contextlib
import functools
import sys
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, overload

import numpy as np

from texpr.artifacts.build import build
from texpr.dsl import trace
from texpr.dsl.definition import from_function
from texpr.dsl.scalar import Value
from texpr.dsl.tensor import Tensor
from texpr.errors import InvalidType
from texpr.fingerprint import fingerprint
from texpr.ir.dtypes import Array, DType
from texpr.ir.text import program_text
from texpr.runtime import torch_interop
from texpr.runtime.arguments import DeviceArray, element_type, is_array, tensor_view, view
from texpr.runtime.artifact import SteadyCall
from texpr.runtime.cards import card_of, on_gpu
from texpr.runtime.forms import FORMS, NO_FORM, PLAIN, picker
from texpr.runtime.module import Module, artifact_of
from texpr.targets.registry import Options, target_for
from texpr.tracer import Tracer, parse_types

_MOST_CALLS = 1024
_MOST_OBJECTS = 256  # whose modules an op keeps, since one object can change without end


def is_tensor_like(value: Any) -> bool:
    """Returns whether a value is an array of any library, or a symbolic tensor."""
    return isinstance(value, Tensor) or is_array(value)


def _is_arrays(value: Any) -> bool:
    return isinstance(value, list | tuple) and bool(value) and all(map(is_array, value))


def _view(value: Any, name: str) -> DeviceArray | Array:
    if type(value) is np.ndarray:
        return value
    if card := card_of(value):
        return tensor_view(value, name, card)
    if on_gpu(value):
        from texpr.targets.cuda import arrays  # only programs that use a GPU load it

        return arrays.view(value, name) or view(value, name)
    return view(value, name)


def _described(value: Any, name: str) -> tuple[DType, tuple[bool, ...]] | None:
    if not is_array(value):
        return None
    array = _view(value, name)
    return element_type(array, name), tuple(size == 1 for size in array.shape)


def _is_symbolic(value: Any) -> bool:
    return isinstance(value, Value) or (isinstance(value, list | tuple) and any(isinstance(v, Value) for v in value))


def _refuse_nested_arrays(name: str, value: Any) -> None:
    """They were surely meant as inputs, but would be fixed at compile time."""
    waiting, seen = [value], set()
    while waiting:
        if is_array(item := waiting.pop()):
            raise InvalidType(f"{name} holds arrays, so it must be one array or a flat list of nothing else")
        if isinstance(item, list | tuple | dict) and id(item) not in seen:
            seen.add(id(item))
            waiting += item.values() if isinstance(item, dict) else item


def _is_fixed(value: Any) -> bool:
    return type(value) in PLAIN or (type(value) is tuple and all(map(_is_fixed, value)))


class _Place(int):
    """Stands for the argument at this place in a call."""


@dataclass(frozen=True, slots=True)
class _Known:
    """What an op has worked out for the calls whose arguments have certain forms."""

    inputs_of: Callable[[Sequence[Any]], Sequence[Any]]  # picks the inputs from the arguments
    fixed_of: Callable[[Sequence[Any]], Sequence[Any]]  # picks the others, whose values choose the module
    calls: dict[str, SteadyCall]  # by the repr of those


class Op:
    """An operator. Call it on arrays to run it where they lie, or on symbolic tensors inside another op."""

    def __init__(self, tracer: Tracer) -> None:
        self._tracer = tracer
        self._modules: dict[Hashable, Module] = {}
        self._known: dict[Hashable, _Known] = {}
        self._for_objects: collections.deque[Hashable] = collections.deque()  # keys of `_modules`, the oldest first
        self.__name__ = tracer.name

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """A call like an earlier one, with arrays and plain values, goes straight to its module."""
        if "torch._dynamo" in sys.modules and torch_interop.is_being_compiled():
            return self._call_under_torch(args, kwargs)
        values = (*args, *kwargs.values()) if kwargs else args
        found: list[Hashable] = [*kwargs]
        try:
            for value in values:  # before Python 3.12, a comprehension is a call
                found.append(FORMS[type(value)](value))
            forms: Hashable = tuple(found)
            known = self._known.get(forms)
        except NO_FORM:
            forms = known = None
        if known is not None:
            call = known.calls.get(repr(known.fixed_of(values)))
            if call and (results := call(known.inputs_of(values), {}, True)) is not None:
                return results[0] if len(results) == 1 else tuple(results)
        return self._call(args, kwargs, forms)

    def _call_under_torch(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """torch.compile and torch.export must not look into the compiler, so they get an operator or a plain call."""
        if not any(map(torch_interop.holds_tensors, (*args, *kwargs.values()))):
            return torch_interop.untraced(Op.__call__)(self, *args, **kwargs)
        from texpr.torch.custom import call_in_graph

        return call_in_graph(self, args, kwargs)

    def _call(self, args: tuple[Any, ...], kwargs: dict[str, Any], forms: Hashable) -> Any:
        if torch_interop.is_being_exported((*args, *kwargs.values())):
            return self._call_under_torch(args, kwargs)
        definition = self._tracer.definition
        arguments = definition.bind(args, kwargs)
        # Outside any op, a tx.constant beside arrays is a weight of this call.
        if any(map(_is_symbolic, arguments.values())) and (
            trace.active() or not any(map(is_array, arguments.values()))
        ):
            return definition.inline(arguments)
        inputs: list[Any] = []
        key: list[Hashable] = []
        fixed: dict[str, Any] = {}
        for parameter in definition.parameters:
            name, value = parameter.name, arguments[parameter.name]
            if parameter.type is not None:
                inputs.append(value)
            elif is_array(value) or _is_arrays(value):
                items = [value] if is_array(value) else value
                arrays = [_view(item, name) for item in items]
                key.append((is_array(value), *((a.dtype, *(size == 1 for size in a.shape)) for a in arrays)))
                inputs += items
            else:
                key.append(fingerprint(value))
                fixed[name] = value
        if not inputs and trace.active():
            return definition.inline(arguments)
        target = target_for(inputs)
        key.append(target)
        module = self._modules.get(tuple(key))
        if module is None:
            for name, value in fixed.items():
                _refuse_nested_arrays(name, value)
            module = self._modules[tuple(key)] = build(
                self._tracer.specialised(arguments, _described), target, Options()
            )
            if not all(map(_is_fixed, fixed.values())):
                self._for_objects.append(tuple(key))
                if len(self._for_objects) > _MOST_OBJECTS:
                    self._modules.pop(self._for_objects.popleft(), None)
        results = module(*inputs)
        if forms is not None and inputs and (known := self._known.get(forms) or self._learn(forms, args, kwargs)):
            if _is_fixed(values := known.fixed_of((*args, *kwargs.values()))):
                if len(known.calls) >= _MOST_CALLS:
                    known.calls.clear()
                known.calls[repr(values)] = artifact_of(module).call_like(inputs)
        return results

    def _learn(self, forms: Hashable, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Known | None:
        """Finds which arguments are inputs. Returns None if the arguments alone do not decide the call."""
        values, definition = (*args, *kwargs.values()), self._tracer.definition
        if any(type(value) is tuple and not _is_fixed(value) for value in values):
            return None
        numbers = [_Place(number) for number in range(len(values))]
        places = definition.bind(numbers[: len(args)], dict(zip(kwargs, numbers[len(args) :])))
        inputs: list[int] = []
        for parameter in definition.parameters:
            place = places[parameter.name]
            if isinstance(place, _Place) or parameter.name == definition.rest:
                given = place if isinstance(place, list) else [place]
                inputs += [n for n in given if parameter.type is not None or is_array(values[n])]
            elif parameter.type is not None or not _is_fixed(place):  # a default that is an input, or may change
                return None
        if len(self._known) >= _MOST_CALLS:
            self._known.clear()
        others = [number for number in range(len(values)) if number not in inputs]
        known = self._known[forms] = _Known(picker(inputs), picker(others), {})
        return known

    def __str__(self) -> str:
        """The program as .tx text, if its parameters say enough."""
        return program_text(self._tracer.program()) if self._tracer.is_complete() else repr(self)

    def __repr__(self) -> str:
        return f"<op {self._tracer.definition.name}({', '.join(p.name for p in self._tracer.definition.parameters)})>"

    def __eq__(self, other: object) -> bool:
        comparable = isinstance(other, Op) and self._tracer.is_complete() and tracer_of(other).is_complete()
        return self is other or (comparable and str(self) == str(other))

    def __hash__(self) -> int:
        return hash(self.__name__)

    def __reduce__(self) -> str:
        """An op is pickled as a function is, by name."""
        return str(getattr(self, "__qualname__", self.__name__))


def require_op(value: Any, caller: str) -> None:
    """Refuses anything but an op, as the argument of the public function `caller`."""
    if not isinstance(value, Op):
        hint = "; decorate the function with tx.op" if callable(value) else ""
        raise InvalidType(f"{caller} takes an op, not {type(value).__name__}{hint}")


def tracer_of(op: Op) -> Tracer:
    """Returns what an op wraps. This is for texpr's own code, and is no part of the public API."""
    return op._tracer  # noqa: SLF001


@overload
def op(function: Callable[..., Any], /, **types: str) -> Op: ...
@overload
def op(**types: str) -> Callable[[Callable[..., Any]], Op]: ...
def op(function: Callable[..., Any] | None = None, /, **types: str) -> Any:
    """Makes a function an op. Each keyword gives a parameter's type, such as `x="f32[B, H]"`."""
    if function is None:
        return functools.partial(op, **types)
    if not callable(function):
        raise InvalidType(f'tx.op takes types by parameter name, as in tx.op(x="f32[B, H]"), not {function!r}')
    with trace.tracing(getattr(function, "__name__", "op")):
        declared = parse_types(types)
    definition = from_function(function, declared)
    result = Op(Tracer(definition.name, lambda: definition))
    functools.update_wrapper(result, function, updated=())
    if types:
        with contextlib.suppress(NameError):  # it may use something that is defined further down
            tracer_of(result).check()
    return result
