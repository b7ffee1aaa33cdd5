"""`custom_op`, which lets an op be called as ever while torch sees one of its own operators."""

from typing import Any

import torch
from torch._library.custom_ops import CustomOpDef

from texpr import forks
from texpr.errors import InvalidType
from texpr.gradients.vjp import vjp
from texpr.ir.text import Names, identifier
from texpr.operator import Op, require_op, tracer_of
from texpr.runtime import torch_interop
from texpr.torch.fakes import Shapes
from texpr.torch.operators import Operator, listed, tensors_in
from texpr.torch.schemas import Kind, kind_of, usual_kind
from texpr.torch.sizes import dtype_to

_lock = forks.lock()
_names = Names()
# torch never forgets an operator, so this holds each op for good. A key is text, which torch.compile never traces.
_by_key: dict[str, "CustomOp"] = {}


class CustomOp(CustomOpDef):  # type: ignore[misc]
    """An op as torch knows it. It is itself the operator for the usual kinds of arguments, and registers any others."""

    def __init__(self, op: Op, key: str, name: str) -> None:
        tracer = tracer_of(op)
        definition, self.op, self.name, self.shapes = tracer.definition, op, name, Shapes(tracer)
        self.states = definition.states
        # What a call needs is in plain values, which torch.compile can trace.
        self.key, self.bind = key, definition.bind
        self.optional = [p.default is None for p in definition.parameters]
        self.dtypes = [p.type and dtype_to(p.type.dtype) for p in definition.parameters]
        function = getattr(op, "__wrapped__", None)
        kinds = tuple(usual_kind(p, function, p.name == definition.rest) for p in definition.parameters)
        usual = self._new_operator(kinds, mutates=bool(self.states))
        self.outputs = usual.outputs
        super().__init__("texpr", usual.name, usual.schema, usual.run, ())
        usual.register(self)
        self._registered = {(kinds, usual.mutates): usual}
        self._backward: dict[tuple[str, ...], tuple[CustomOp, list[str]]] = {}
        self.__name__, self.__doc__ = op.__name__, op.__doc__

    def _new_operator(self, kinds: tuple[Kind, ...], mutates: bool) -> Operator:
        name = _names.fresh(self.name + "_" * mutates)
        return Operator(name, self.op, kinds, mutates, self.shapes, self._gradients)

    def operator(self, kinds: tuple[Kind, ...], mutates: bool) -> Operator:
        if (kinds, mutates) not in self._registered:
            with _lock:
                found = self._new_operator(kinds, mutates)
                found.register(CustomOpDef("texpr", found.name, found.schema, found.run, ()))
                self._registered.setdefault((kinds, mutates), found)
        return self._registered[kinds, mutates]

    def _gradients(self, wrt: tuple[str, ...], arguments: dict[str, Any], given: list[Any]) -> list[Any]:
        """Returns the gradients of some inputs, from an operator that is the op's backward pass."""
        if wrt not in self._backward:
            made = vjp(self.op, wrt)
            self._backward[wrt] = custom_op(made), [p.name for p in tracer_of(made).definition.parameters]
        backward, names = self._backward[wrt]
        gradients = iter(given if self.outputs is not None else [given])
        return listed(
            backward.call({name: arguments[name] if name in arguments else next(gradients) for name in names})
        )

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.call(self.bind(args, kwargs))

    def call(self, arguments: dict[str, Any]) -> Any:
        """Takes every argument by name, in the order of the parameters."""
        for name, dtype in zip(list(arguments), self.dtypes):
            if dtype is not None and not isinstance(arguments[name], torch.Tensor):
                arguments[name] = torch.tensor(arguments[name], dtype=dtype)
        kinds = tuple([kind_of(value, is_optional) for value, is_optional in zip(arguments.values(), self.optional)])
        states = {name: arguments[name] for name in self.states}
        # torch differentiates no operator that writes in place. So then the new state is a result, which is copied.
        mutates = bool(states) and not _needs_gradient(arguments)
        if states and not mutates:
            arguments = arguments | {name: state.clone() for name, state in states.items()}
        values = [value for value, kind in zip(arguments.values(), kinds) if isinstance(kind, str)]
        if torch.compiler.is_dynamo_compiling():
            results = getattr(torch.ops.texpr, _operator_name(self.key, kinds, mutates)).default(*values)
        else:
            results = self.operator(kinds, mutates)(*values)
        if states:
            results = self._with_states(results, states, mutates)
        return results if isinstance(results, torch.Tensor) else results[0] if len(results) == 1 else tuple(results)

    def _with_states(self, results: Any, states: dict[str, Any], are_written: bool) -> list[Any]:
        assert self.outputs is not None
        others = [] if results is None else [results] if isinstance(results, torch.Tensor) else list(results)
        if are_written:
            return [states[name] if name in states else others.pop(0) for name in self.outputs]
        return [states[name].copy_(x) if name in states else x for name, x in zip(self.outputs, others)]

    def __reduce__(self) -> tuple[Any, ...]:
        return custom_op, (self.op,)

    def __deepcopy__(self, memo: Any) -> "CustomOp":
        return self


def _needs_gradient(arguments: dict[str, Any]) -> bool:
    return torch.is_grad_enabled() and any(x.requires_grad for value in arguments.values() for x in tensors_in(value))


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _operator_name(key: str, kinds: tuple[Kind, ...], mutates: bool) -> str:
    return _by_key[key].operator(kinds, mutates).name


def custom_op(op: Op, name: str | None = None) -> CustomOp:
    """Registers an op as `torch.ops.texpr.NAME`, and returns something to call just as the op is called.

    It has autograd, from `tx.vjp`. `torch.compile` and `torch.export` know the shapes of its results, and that it
    writes to its `inout` inputs. The name is by default the op's own, with a number if that is taken.
    """
    require_op(op, "custom_op")
    with _lock:
        if (key := f"{name} {id(op)}") not in _by_key:
            tracer = tracer_of(op)
            if not tracer.is_complete() and tracer.definition.states:
                raise InvalidType(f"{op.__name__} has state, so each of its parameters needs a type or a default")
            _by_key[key] = CustomOp(op, key, identifier(op.__name__ if name is None else name))
        return _by_key[key]


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _key_of(op: Op, loses_gradient: bool) -> str:
    if loses_gradient:
        torch_interop.warn_of_no_gradient(op.__name__)
    return custom_op(op).key


def call_in_graph(op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Puts the call of a plain op into the graph that torch is tracing. Its results carry no gradient, as ever."""
    key = _key_of(op, _needs_gradient({"args": [*args, *kwargs.values()]}))
    with torch.no_grad():
        return _by_key[key](*args, **kwargs)
