"""Turns one segment of a graph into a program, and calls that with torch's tensors."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from texpr.dsl import trace
from texpr.dsl.definition import Definition, Parameter
from texpr.dsl.tensor import Tensor
from texpr.ir import index as ix
from texpr.ir.dtypes import I64, U8
from texpr.ir.index import Var
from texpr.ir.program import Program, TensorType
from texpr.ir.solve import solvable
from texpr.ir.text import Names
from texpr.runtime.module import Module, artifact_of
from texpr.runtime.torch_interop import as_array, as_tensor
from texpr.torch.layouts import Layout, View
from texpr.torch.partition import Segment, Source, symbol_values
from texpr.torch.sizes import SYMBOLIC, Symbols, dtype_from
from texpr.torch.translation import Translator, require_ranges, tensors_of, value_of

_MOST_SIZES = 1024  # sets of them that a segment remembers


class Untranslated(Exception):
    """Some nodes have no formula. This holds the reason for each."""

    def __init__(self, reasons: dict[Node, str]) -> None:
        self.reasons = reasons


class Traced:
    """A segment's program. It takes the segment's tensors, an empty tensor for each other dim, and any random seeds."""

    def __init__(self, name: str, segment: Segment, sources: Mapping[Any, Source], device: Any) -> None:
        self.segment, self.device, self.symbols = segment, device, Symbols()
        self.inputs = [Layout.of(value_of(node), self.symbols) for node in segment.inputs]
        self.outputs = [Layout.of(value_of(node), self.symbols) for node in segment.outputs]
        self._find_dims()
        needs = [symbol_values(sources, expr) for expr in self.symbols.meanings.values()]
        if None in needs:
            raise Untranslated(dict.fromkeys(segment.nodes, "no input gives one of its sizes"))
        self.given = list(dict.fromkeys(expr for own in needs for expr in own or ()))  # the numbers that a call passes
        solved = solvable([layout.passed for layout in self.inputs])
        self.carried = [ix.index(dim) for dim in self.symbols.meanings if dim not in solved]
        if not self.carried and not any(value_of(node).device == device for node in segment.inputs):
            self.carried = [ix.ONE]  # a program runs where its arguments lie
        self.seeds = sum(node.target is torch.ops.aten.native_dropout.default for node in segment.nodes)
        self.program = self._program(name)

    def _find_dims(self) -> None:
        for node in self.segment.nodes:
            for x in tensors_of(node):
                self.symbols.shape(x.shape)
            for number in (value_of(each) for each in node.all_input_nodes):
                if isinstance(number, SYMBOLIC):
                    self.symbols.number(number)

    def _program(self, name: str) -> Program:
        nodes, names = self.segment, Names(node.name for node in (*self.segment.inputs, *self.segment.nodes))
        types = {
            x.name: TensorType(dtype_from(value_of(x).dtype), each.passed) for x, each in zip(nodes.inputs, self.inputs)
        }
        types |= {names.fresh("size"): TensorType(U8, (ix.ZERO, size)) for size in self.carried}
        types |= {names.fresh("seeds"): TensorType(I64, (ix.index(self.seeds),))} if self.seeds else {}

        def build(arguments: dict[str, Tensor]) -> dict[str, Tensor]:
            require_ranges(self.symbols)
            seeds = iter([*arguments.values()][-1] if self.seeds else ())
            translator = Translator(self.symbols, lambda: next(seeds))
            for node, layout in zip(nodes.inputs, self.inputs):
                with trace.at(node.name, node.name):
                    translator.values[node] = layout.read(arguments[node.name])
            for node in nodes.nodes:
                translator.add(node)
            if translator.failures:
                raise Untranslated(translator.failures)
            return {x.name: layout.written(translator.values[x]) for x, layout in zip(nodes.outputs, self.outputs)}

        parameters = tuple(Parameter(key, each) for key, each in types.items())
        return Definition(name, parameters, build, name).program(types, set())


@dataclass(frozen=True)
class _AtSizes:
    """What a call at some sizes does around the module."""

    inputs: list[tuple[int, View]]
    carriers: list[Any]
    outputs: list[tuple[int, View]]


class SegmentCall:
    """Takes the values of a segment's symbols and then its tensors, and returns its outputs."""

    def __init__(self, traced: Traced, module: Module) -> None:
        self.__name__, self.module, self._run = traced.program.name, module, artifact_of(module).call
        self._inputs, self._outputs, self._carried = traced.inputs, traced.outputs, traced.carried
        self._given, self._meanings = traced.given, traced.symbols.meanings
        self._device, self._seeds = traced.device, traced.seeds
        self._known: dict[tuple[int, ...], _AtSizes] = {}

    def _at(self, numbers: tuple[int, ...]) -> _AtSizes:
        dims: dict[Var, int] = {dim: evaluate(expr, self._given, *numbers) for dim, expr in self._meanings.items()}
        inputs = [(n, view) for n, layout in enumerate(self._inputs) if (view := layout.view_of_input(dims))]
        outputs = [(n, view) for n, layout in enumerate(self._outputs) if (view := layout.view_of_output(dims))]
        carriers = [torch.empty(0, ix.evaluate(x, dims), dtype=torch.uint8, device=self._device) for x in self._carried]
        if len(self._known) >= _MOST_SIZES:
            self._known.clear()
        self._known[numbers] = found = _AtSizes(inputs, carriers, outputs)
        return found

    def __call__(self, numbers: tuple[int, ...], tensors: Sequence[Any]) -> list[Any]:
        sizes = self._known.get(numbers) or self._at(numbers)
        values = [*tensors, *sizes.carriers]
        for number, view in sizes.inputs:
            values[number] = view(values[number])
        if self._seeds:
            values.append(torch.randint(1 << 62, (self._seeds,), device=self._device))
        if self._device.type == "cpu":  # a module checks arrays much sooner than tensors
            results = [*map(as_tensor, self._run([*map(as_array, values)], {}, True))]
        else:
            with torch.no_grad():
                results = [*self._run(values, {}, True)]
        for number, view in sizes.outputs:
            results[number] = view(results[number])
        return results


def evaluate(expr: Any, given: Sequence[Any], *numbers: int) -> int:
    """Returns the value of one of torch's sizes, from those of some others."""
    known = dict(zip(given, numbers))
    return known[expr] if expr in known else int(expr.xreplace(known))
