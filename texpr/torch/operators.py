"""Registers an op with torch: its kernel, the shapes of its results, its gradient and the inputs that it changes."""

from collections.abc import Sequence
from typing import Any

import torch
from torch._library.custom_ops import CustomOpDef

from texpr import forks
from texpr.errors import InvalidType, InvalidValue
from texpr.gradients.vjp import vjp
from texpr.ir.text import Names, identifier
from texpr.operator import Op, tracer_of
from texpr.runtime import torch_interop
from texpr.torch.aten import CONVERTERS
from texpr.torch.fakes import Shapes
from texpr.torch.schemas import Kind, frozen, kind_of, schema_of, usual_kind
from texpr.torch.sizes import dtype_to

_lock = forks.lock()
_names = Names()
# torch never forgets an operator, so this holds each op for good, by its id. As a number, torch.compile would trace that.
_by_key: dict[str, "CustomOp"] = {}


def _listed(results: Any) -> list[Any]:
    values = results.values() if isinstance(results, dict) else results
    return list(values) if isinstance(results, dict | list | tuple) else [results]


def _tensors(value: Any) -> list[Any]:
    return [x for x in (value if isinstance(value, list | tuple) else [value]) if isinstance(x, torch.Tensor)]


class _Operator:
    """One torch operator: an op for arguments of certain kinds. Unless it `mutates`, it returns new values of state."""

    def __init__(self, owner: "CustomOp", kinds: Sequence[Kind], mutates: bool) -> None:
        self.owner, self.kinds, self.mutates = owner, kinds, mutates
        self.definition = tracer_of(owner.op).definition
        self.passed = [p.name for p, kind in zip(self.definition.parameters, kinds) if isinstance(kind, str)]
        self.name = _names.fresh(owner.name + "_" * mutates)
        self.count = None if owner.outputs is None else len(owner.outputs) - len(owner.states) * mutates
        self.schema = schema_of(self.definition.parameters, kinds, owner.states if mutates else (), self.count)

    def register(self, definition: Any) -> None:
        definition.register_kernel(None)(self.run)
        definition.register_fake(self.fake)
        if not self.mutates:
            definition.register_autograd(self.backward, setup_context=self.save)
            CONVERTERS[getattr(torch.ops.texpr, self.name).default] = self.formula

    def _arguments(self, values: Sequence[Any]) -> dict[str, Any]:
        """torch leaves out the last arguments if they are the defaults."""
        given = dict(zip(self.passed, values))
        return {
            p.name: (frozen(value) if kind in ("int[]", "float[]") else value) if isinstance(kind, str) else kind[0]
            for p, kind in zip(self.definition.parameters, self.kinds)
            for value in [given.get(p.name, p.default)]
        }

    def _called(self, arguments: dict[str, Any]) -> list[Any]:
        args, kwargs = self.definition.unbound(arguments)
        return _listed(self.owner.op(*args, **kwargs))

    def _returned(self, results: list[Any]) -> Any:
        outputs = self.owner.outputs
        if outputs is None:
            return results
        if len(results) != len(outputs):
            raise InvalidValue(
                f"{self.owner.name} was registered with {len(outputs)} outputs, but gives {len(results)}"
            )
        results = [x for name, x in zip(outputs, results) if not self.mutates or name not in self.owner.states]
        return results[0] if len(results) == 1 else tuple(results) or None

    def run(self, *values: Any) -> Any:
        arguments = self._arguments(values)
        for name in () if self.mutates else self.owner.states:
            arguments[name] = arguments[name].clone(memory_format=torch.contiguous_format)
        with torch.no_grad():
            return self._returned(self._called(arguments))

    def fake(self, *values: Any) -> Any:
        return self._returned(list(self.owner.shapes.results(self._arguments(values)).values()))

    def formula(self, call: Any, *values: Any) -> Any:
        """In a graph that texpr compiles, the op is fused with its neighbours."""
        return self._called(self._arguments(values))

    def save(self, ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        ctx.save_for_backward(*(x for value in inputs for x in _tensors(value)))
        ctx.others = [None if _tensors(value) else value for value in inputs]
        ctx.is_float = [x.is_floating_point() for x in _listed(output)]
        ctx.counts = [len(_tensors(value)) for value in inputs]

    def backward(self, ctx: Any, *gradients: Any) -> tuple[Any, ...]:
        saved, values = iter(ctx.saved_tensors), []
        for kind, other, count in zip((kind for kind in self.kinds if isinstance(kind, str)), ctx.others, ctx.counts):
            tensors = [next(saved) for _ in range(count)]
            values.append(tensors if kind == "Tensor[]" else tensors[0] if tensors else other)
        wrt = tuple(name for name, needs in zip(self.passed, ctx.needs_input_grad) if any(_listed(needs)))
        given = [x for x, is_float in zip(gradients[0] if self.count is None else gradients, ctx.is_float) if is_float]
        found = iter(self.owner.gradients(wrt, self._arguments(values), given))
        results = []
        for name, value in zip(self.passed, values):
            own = [next(found) if name in wrt and x.is_floating_point() else None for x in _tensors(value)]
            results.append(own if isinstance(value, list) and own else own[0] if own else None)
        return tuple(results[: len(ctx.needs_input_grad)])


class CustomOp(CustomOpDef):  # type: ignore[misc]
    """An op as torch knows it. It is itself the operator for the usual kinds of arguments, and registers any others."""

    def __init__(self, op: Op, name: str) -> None:
        tracer = tracer_of(op)
        definition, self.op, self.name, self.shapes = tracer.definition, op, name, Shapes(tracer)
        self.outputs = list(tracer.program().outputs) if tracer.is_complete() else None
        self.states = [p.name for p in definition.parameters if p.type is not None and p.type.inout]
        # What a call needs is in plain values, which torch.compile can trace.
        self.key, self.bind = str(id(op)), definition.bind
        self.optional = [p.default is None for p in definition.parameters]
        self.dtypes = [p.type and dtype_to(p.type.dtype) for p in definition.parameters]
        function = getattr(op, "__wrapped__", None)
        kinds = tuple(usual_kind(p, function, p.name == definition.rest) for p in definition.parameters)
        usual = _Operator(self, kinds, mutates=bool(self.states) and self.outputs is not None)
        super().__init__("texpr", usual.name, usual.schema, usual.run, ())
        usual.register(self)
        self._registered = {(kinds, usual.mutates): usual.name}
        self._backward: dict[tuple[str, ...], CustomOp] = {}
        self.__name__, self.__doc__ = op.__name__, op.__doc__

    def operator_name(self, kinds: tuple[Kind, ...], mutates: bool) -> str:
        if (kinds, mutates) not in self._registered:
            with _lock:
                found = _Operator(self, kinds, mutates)
                found.register(CustomOpDef("texpr", found.name, found.schema, found.run, ()))
                self._registered.setdefault((kinds, mutates), found.name)
        return self._registered[kinds, mutates]

    def gradients(self, wrt: tuple[str, ...], arguments: dict[str, Any], given: list[Any]) -> list[Any]:
        """Returns the gradients of some inputs, from an operator that is the op's backward pass."""
        if wrt not in self._backward:
            self._backward[wrt] = custom_op(vjp(self.op, wrt))
        backward = self._backward[wrt]
        definition = tracer_of(backward.op).definition
        names = [p.name for p in definition.parameters if p.name not in arguments]
        arguments = arguments | (dict(zip(names, given)) if self.outputs is not None else {names[0]: given})
        return _listed(backward.call({p.name: arguments[p.name] for p in definition.parameters}))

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
        mutates = bool(states) and self.outputs is not None and not _needs_gradient(arguments)
        if not mutates:
            arguments = arguments | {name: state.clone() for name, state in states.items()}
        operator = getattr(torch.ops.texpr, _operator_name(self.key, kinds, mutates)).default
        results = operator(*[value for value, kind in zip(arguments.values(), kinds) if isinstance(kind, str)])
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
    return torch.is_grad_enabled() and any(x.requires_grad for value in arguments.values() for x in _tensors(value))


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _operator_name(key: str, kinds: tuple[Kind, ...], mutates: bool) -> str:
    return _by_key[key].operator_name(kinds, mutates)


def custom_op(op: Op, name: str | None = None) -> CustomOp:
    """Registers an op as `torch.ops.texpr.NAME`, and returns something to call just as the op is called.

    It has autograd, from `tx.vjp`. `torch.compile` and `torch.export` know the shapes of its results, and that it
    writes to its `inout` inputs. The name is by default the op's own, with a number if that is taken.
    """
    if not isinstance(op, Op):
        hint = "; decorate the function with tx.op" if callable(op) else ""
        raise InvalidType(f"custom_op takes an op, not {type(op).__name__}{hint}")
    with _lock:
        if (key := str(id(op))) not in _by_key:
            tracer = tracer_of(op)
            if not tracer.is_complete() and any(p.type and p.type.inout for p in tracer.definition.parameters):
                raise InvalidType(f"{op.__name__} has state, so each of its parameters needs a type or a default")
            _by_key[key] = CustomOp(op, identifier(op.__name__ if name is None else name))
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
