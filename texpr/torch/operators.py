"""An op as one torch operator: its kernel, the shapes of its results, its gradient and the inputs that it changes."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from texpr.errors import InvalidValue
from texpr.operator import Op, tracer_of
from texpr.runtime.torch_interop import as_array, as_tensor
from texpr.torch.aten import CONVERTERS
from texpr.torch.fakes import Shapes
from texpr.torch.schemas import Kind, frozen, schema_of

# Takes the names of some inputs, the op's arguments and the gradients of its float outputs. Returns the inputs'.
Gradients = Callable[[tuple[str, ...], dict[str, Any], list[Any]], list[Any]]

_PLAIN = (torch.Tensor, torch.nn.Parameter)


def listed(results: Any) -> list[Any]:
    if isinstance(results, dict):
        return list(results.values())
    return list(results) if isinstance(results, (list, tuple)) else [results]


def tensors_in(value: Any) -> list[Any]:
    return [x for x in (value if isinstance(value, (list, tuple)) else [value]) if isinstance(x, torch.Tensor)]


def _is_watched() -> bool:
    """Returns whether anything wants to see each operator: a tracer, a transform, a mode or the profiler."""
    has_modes = torch._C._len_torch_dispatch_stack() or torch._C._is_torch_function_mode_enabled()
    is_traced = torch._C._are_functorch_transforms_active() or torch._C._is_tracing()
    return bool(has_modes or is_traced or torch._C._autograd._profiler_enabled())


class Operator:
    """An op for arguments of certain kinds. Unless it `mutates`, it returns the new values of its state."""

    def __init__(
        self, name: str, op: Op, kinds: Sequence[Kind], mutates: bool, shapes: Shapes, gradients: Gradients
    ) -> None:
        self.name, self.op, self.mutates, self.shapes, self.gradients = name, op, mutates, shapes, gradients
        tracer = tracer_of(op)
        self.definition, parameters = tracer.definition, tracer.definition.parameters
        self.outputs = list(tracer.program().outputs) if tracer.is_complete() else None
        self.states = self.definition.states
        self.passed = {p.name: kind for p, kind in zip(parameters, kinds) if isinstance(kind, str)}
        self.defaults = {p.name: p.default if isinstance(kind, str) else kind[0] for p, kind in zip(parameters, kinds)}
        self.lists = [name for name, kind in self.passed.items() if kind.endswith("[]")]
        count = None if self.outputs is None else len(self.outputs) - len(self.states) * mutates
        self.schema = schema_of(parameters, kinds, self.states if mutates else (), count)
        self.has_plain_tensors = not mutates and "Tensor[]" not in kinds

    def register(self, definition: Any) -> None:
        self.overload = getattr(torch.ops.texpr, self.name).default
        definition.register_kernel(None)(self.run)
        definition.register_fake(self.fake)
        if not self.mutates:
            definition.register_autograd(self.backward, setup_context=self.save)
            CONVERTERS[self.overload] = self.formula

    def __call__(self, *values: Any) -> Any:
        """Where nobody could tell, it leaves out torch's dispatcher, which takes longer than a small kernel."""
        tensors = [x for x in values if isinstance(x, torch.Tensor)]
        is_plain = self.has_plain_tensors and all(type(x) in _PLAIN and not x.is_meta for x in tensors)
        if not is_plain or _is_watched():
            return self.overload(*values)
        if torch.is_grad_enabled() and any(x.requires_grad for x in tensors):
            return _Recorded.apply(*values, self)
        return self.run(*values)

    def _arguments(self, values: Sequence[Any]) -> dict[str, Any]:
        """torch leaves out the last arguments if they are the defaults, and makes lists of tuples."""
        arguments = self.defaults | dict(zip(self.passed, values))
        for name in self.lists:
            arguments[name] = list(arguments[name]) if self.passed[name] == "Tensor[]" else frozen(arguments[name])
        return arguments

    def _called(self, arguments: dict[str, Any]) -> list[Any]:
        args, kwargs = self.definition.unbound(arguments)
        return listed(self.op(*args, **kwargs))

    def _returned(self, results: list[Any]) -> Any:
        if self.outputs is None:
            return results
        if len(results) != len(self.outputs):
            raise InvalidValue(f"{self.name} was registered with {len(self.outputs)} outputs, but gives {len(results)}")
        if self.mutates:
            results = [x for name, x in zip(self.outputs, results) if name not in self.states]
        return results[0] if len(results) == 1 else tuple(results) or None

    def run(self, *values: Any) -> Any:
        arguments = self._arguments(values)
        for name in () if self.mutates else self.states:
            arguments[name] = arguments[name].clone(memory_format=torch.contiguous_format)
        tensors = {name: x for name, x in arguments.items() if isinstance(x, torch.Tensor)}
        if self.has_plain_tensors and all(x.is_cpu for x in tensors.values()):  # an op checks arrays much sooner
            results = self._called(arguments | {name: as_array(x) for name, x in tensors.items()})
            return self._returned([*map(as_tensor, results)])
        with torch.no_grad():
            return self._returned(self._called(arguments))

    def fake(self, *values: Any) -> Any:
        return self._returned(list(self.shapes.results(self._arguments(values)).values()))

    def formula(self, call: Any, *values: Any) -> Any:
        """In a graph that texpr compiles, the op is fused with its neighbours."""
        return self._called(self._arguments(values))

    def save(self, ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        """Only the inputs are kept. The backward pass computes what else it needs."""
        tensors = [*map(tensors_in, inputs)]
        ctx.save_for_backward(*[x for own in tensors for x in own])
        ctx.inputs = [(len(own), None if own else value) for own, value in zip(tensors, inputs)]
        ctx.is_float = [x.is_floating_point() for x in listed(output)]

    def backward(self, ctx: Any, *gradients: Any) -> tuple[Any, ...]:
        return _backward(self, ctx, gradients[0] if self.outputs is None else gradients)

    def input_gradients(self, ctx: Any, gradients: Sequence[Any]) -> tuple[Any, ...]:
        saved, values = iter(ctx.saved_tensors), list[Any]()
        for kind, (count, other) in zip(self.passed.values(), ctx.inputs):
            values.append(
                [next(saved) for _ in range(count)] if kind == "Tensor[]" else next(saved) if count else other
            )
        needs = dict(zip(self.passed, ctx.needs_input_grad))
        wrt = tuple([name for name, own in needs.items() if (any(own) if isinstance(own, list) else own)])
        given = [x for x, is_float in zip(gradients, ctx.is_float) if is_float]
        found, results = iter(self.gradients(wrt, self._arguments(values), given)), list[Any]()
        for name, value in zip(needs, values):
            own = [next(found) if name in wrt and x.is_floating_point() else None for x in tensors_in(value)]
            results.append(own if self.passed[name] == "Tensor[]" else own[0] if own else None)
        return tuple(results)


# A backward pass that starts inside a compiled function would otherwise be traced.
_backward: Callable[..., tuple[Any, ...]] = torch.compiler.disable(Operator.input_gradients)


class _Recorded(torch.autograd.Function):  # type: ignore[misc]
    """Takes an operator's arguments, and then the operator."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Any:
        *values, ctx.operator = arguments
        results = ctx.operator.run(*values)
        ctx.operator.save(ctx, values, results)
        return tuple(results) if isinstance(results, list) else results

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> tuple[Any, ...]:
        return *_backward(ctx.operator, ctx, gradients), None
