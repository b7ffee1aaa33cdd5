"""`tx.vjp`, which makes an op of another op's backward pass."""

import sys
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from texpr.dsl.definition import REQUIRED, Definition, Parameter
from texpr.dsl.tensor import Tensor
from texpr.errors import InvalidType, InvalidValue
from texpr.gradients.pullback import distinct, pull_back
from texpr.ir import index as ix
from texpr.ir.index import Index
from texpr.ir.program import Program, TensorType
from texpr.ir.text import Names
from texpr.operator import Op, is_tensor_like, require_op, tracer_of
from texpr.tracer import Settings, Tracer, parse_types


def _gradient_types(program: Program, taken: Sequence[str]) -> dict[str, TensorType]:
    """Returns the name and the type of the gradient of each float output. A size from data becomes a plain dim."""
    names = Names([*taken, *(f"d_{name}" for name in taken)])
    counted = {size.dim for size in program.sizes}
    dims = Names(var.name for var in (*program.dims, *counted))

    def given(size: Index) -> Index:
        return size if counted.isdisjoint(size.free) else ix.index(ix.dim(dims.fresh("length")))

    found = {}
    for name, stage in program.outputs.items():
        if stage.dtype.is_float:
            wanted = f"d_new_{name}" if name in taken else f"d_{name}"
            found[names.fresh(wanted)] = TensorType(stage.dtype, tuple(map(given, stage.shape)))
    if not found:
        raise InvalidType(f"{program.name} has no float output, so it has no gradient")
    return found


class _Backward(Definition):
    def inline(self, arguments: dict[str, Any]) -> Any:
        """Inside another op it gives what a call on arrays does: one gradient, or a tuple of them."""
        first, *others = super().inline(arguments).values()
        return (first, *others) if others else first


class _BackwardTracer(Tracer):
    """Traces the backward pass. Its parameters are those of the op, and the gradients of the op's float outputs."""

    def __init__(self, forward: Tracer, wrt: tuple[str, ...] | None) -> None:
        super().__init__(f"{forward.name}_vjp", self._default_definition)
        self.forward, self.wrt = forward, wrt

    def is_complete(self) -> bool:
        return self.forward.is_complete()

    def _default_definition(self) -> Definition:
        own = self.forward.definition.parameters
        if not self.is_complete():
            return self._definition([Parameter(Names(p.name for p in own).fresh("d_out"), keyword_only=True)])
        types = _gradient_types(self.forward.program(), [p.name for p in own])
        is_fixed = all(p.type is not None for p in own)  # otherwise a parameter may change the outputs' shapes
        return self._definition([Parameter(name, each if is_fixed else None) for name, each in types.items()])

    def _definition(self, gradients: Sequence[Parameter]) -> Definition:
        forward = self.forward.definition
        own = [replace(p, type=p.type and replace(p.type, inout=False)) for p in forward.parameters]
        inputs = [p for p in own if p.type is not None or not self.is_complete()]

        def build(arguments: dict[str, Any]) -> dict[str, Tensor]:
            given = [x for p in gradients for x in _listed(arguments[p.name])]
            return self._backward({p.name: arguments[p.name] for p in own}, given)

        parameters = (*inputs, *gradients, *(p for p in own if p not in inputs))
        return _Backward(self.name, parameters, build, forward.place, rest=forward.rest)

    def _backward(self, arguments: dict[str, Any], gradients: Sequence[Any]) -> dict[str, Tensor]:
        forward, leaves, seen = self.forward.definition, dict[str, Tensor](), set[object]()

        def taken(name: str, value: Any, is_wanted: bool) -> Any:
            if isinstance(value, list | tuple) and any(isinstance(item, Tensor) for item in value):
                return [taken(f"{name}_{position}", item, is_wanted) for position, item in enumerate(value)]
            if isinstance(value, Tensor):
                value = distinct(value) if value.stage in seen or value.weak else value
                seen.add(value.stage)
                leaves.update({f"d_{name}": value} if is_wanted and value.dtype.is_float else {})
            return value

        for name in (*(self.wrt or ()), *(name for name in arguments if name not in (self.wrt or ()))):
            count = len(leaves)
            arguments[name] = taken(name, arguments[name], self.wrt is None or name in self.wrt)
            if name in (self.wrt or ()) and len(leaves) == count:
                raise InvalidType(f"{name} is not a float input of {forward.name}, so it has no gradient")
        if not leaves:
            raise InvalidType(f"{forward.name} has no float input, so it has no gradient")

        def outputs() -> list[Any]:
            return list(forward.named(forward.build(arguments)).values())

        return dict(zip(leaves, pull_back(outputs, list(leaves.values()), gradients)))

    def arguments(
        self, types: Settings, dims: Settings, params: Settings
    ) -> tuple[dict[str, Any], dict[str, TensorType]]:
        """The gradients take their types from the outputs, whatever types and parameters the op is given."""
        names = [p.name for p in self.forward.definition.parameters]
        own = {name: text for name, text in (types or {}).items() if name in names}
        self.definition.check_names({**(types or {}), **(params or {})})
        arguments, declared = self.forward.arguments(own, dims, params)
        declared = {name: replace(each, inout=False) for name, each in declared.items()}
        found = list(_gradient_types(self.forward.program(own, dims, params), names).values())
        wanted = [p.name for p in self.definition.parameters if p.name not in names]
        arguments |= declared | (
            dict(zip(wanted, found)) if len(wanted) == len(found) else dict.fromkeys(wanted, found)
        )
        fixed = {ix.dim(name): size for name, size in (dims or {}).items()}
        given = parse_types({name: text for name, text in (types or {}).items() if name not in names})
        arguments |= {name: each.substituted(fixed) for name, each in given.items()}
        return {p.name: arguments[p.name] for p in self.definition.parameters}, declared


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) and all(map(is_tensor_like, value)) else [value]


class _UntypedBackward(Op):
    """The backward pass of an op whose outputs are not known before it is called."""

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """The last argument is a gradient, and so is each array before it that the op could not take there."""
        *own, gradient = tracer_of(self).definition.parameters
        if gradient.name in kwargs or not args:
            return super().__call__(*args, **kwargs)
        count, has_rest = len(args) - 1, tracer_of(self).definition.rest is not None
        takes_tensor = [p.default in (REQUIRED, None) and p.name not in kwargs for p in own if not p.keyword_only]
        while count and not has_rest and is_tensor_like(args[count - 1]) and not any(takes_tensor[count - 1 : count]):
            count -= 1
        given = args[-1] if count == len(args) - 1 else list(args[count:])
        return super().__call__(*args[:count], **kwargs, **{gradient.name: given})


def vjp(op: Op, wrt: str | Sequence[str] | None = None) -> Op:
    """Returns the backward pass of an op, as an op: `(x, w, d_out) -> (d_x, d_w)`.

    It takes the op's inputs, and then the gradient of each float output. It returns the gradients of the inputs that
    `wrt` names, in that order, or of every float input. What it needs of the forward pass, it computes again.
    """
    require_op(op, "tx.vjp")
    names = None if wrt is None else tuple(wrt) if isinstance(wrt, list | tuple) else (wrt,)
    if names is not None:
        if not all(isinstance(name, str) for name in names):
            raise InvalidType(f"wrt= takes the names of inputs, not {wrt!r}")
        if not names or len(set(names)) < len(names):
            raise InvalidValue(f"wrt= must name at least one input, and none twice, but is {wrt!r}")
        tracer_of(op).definition.check_names(dict.fromkeys(names))
    tracer = _BackwardTracer(tracer_of(op), names)
    tracer.check()
    result = Op(tracer) if tracer.is_complete() else _UntypedBackward(tracer)
    result.__module__ = sys._getframe(1).f_globals.get("__name__", __name__)  # `tx.load` finds a file's own ops by this
    return result
