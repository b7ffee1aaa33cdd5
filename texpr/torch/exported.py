"""A `torch.export.ExportedProgram` as an op. Its parameters are constants, so they are folded and prepacked."""

import collections
from typing import Any

import torch
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx import Node

from texpr.dsl import trace
from texpr.dsl.definition import Definition, Parameter
from texpr.dsl.tensor import Tensor, constant
from texpr.errors import Unsupported
from texpr.ir.program import TensorType
from texpr.ir.solve import solution_steps, solve
from texpr.operator import Op
from texpr.torch.aten import decompositions
from texpr.torch.partition import is_work
from texpr.torch.sizes import Symbols, dtype_from
from texpr.torch.translation import Translator, is_part, name_of, require_ranges, value_of
from texpr.tracer import Tracer


def _no_seed() -> Tensor:
    raise Unsupported("it draws random numbers; export the model in eval mode")


class _Importer:
    def __init__(self, exported: Any) -> None:
        composite = torch.export.default_decompositions().materialize()
        own = {operator: rule for operator, rule in composite.items() if _is_composite(operator)}
        self.program = exported.run_decompositions(own | decompositions())
        self.nodes = {node.name: node for node in self.program.graph.nodes}
        signature = self.program.graph_signature
        given = (self.nodes[spec.arg.name] for spec in signature.input_specs if spec.kind is InputKind.USER_INPUT)
        self.inputs = [node for node in given if isinstance(value_of(node), torch.Tensor)]
        self.held = {
            spec.arg.name: spec.target for spec in signature.input_specs if spec.kind is not InputKind.USER_INPUT
        }
        self.results = list(zip(signature.output_specs, self.program.graph.output_node().args[0]))
        if buffers := [spec.target for spec, _ in self.results if spec.kind is OutputKind.BUFFER_MUTATION]:
            raise Unsupported(f"the exported program changes its buffer {buffers[0]}; pass that as an input instead")
        changed = {spec.target for spec, _ in self.results if spec.kind is OutputKind.USER_INPUT_MUTATION}
        symbols = Symbols()
        self.types = {
            node.name: TensorType(dtype_from(x.dtype), symbols.shape(x.shape), node.name in changed)
            for node in self.inputs
            for x in [value_of(node)]
        }

    def definition(self) -> Definition:
        parameters = tuple(Parameter(name, each) for name, each in self.types.items())
        return Definition("exported", parameters, self._build, "the exported program")

    def _build(self, arguments: dict[str, Tensor]) -> dict[str, Tensor]:
        declared = [each.shape for each in self.types.values()]
        symbols = Symbols(solve(solution_steps(declared), [x.dims for x in arguments.values()]))
        translator = Translator(symbols, _no_seed)
        for node in self.inputs:
            symbols.shape(value_of(node).shape)
            translator.values[node] = arguments[node.name]
        # torch.export traces a size as if it were at least 2, but allows 1.
        symbols.ranges = {dim: (1 if least == 2 else least, most) for dim, (least, most) in symbols.ranges.items()}
        require_ranges(symbols)
        weights = collections.ChainMap(self.program.state_dict, self.program.constants)
        for name, node in self.nodes.items():
            if name in self.held:
                with trace.at(name, name):
                    translator.values[node] = constant(weights[self.held[name]].detach().cpu())
            elif is_work(node) or (is_part(node) and node.args[0] in translator.values):
                translator.add(node)
        if translator.failures:
            kinds = {name_of(node): f"{node.name}{why and ': '}{why}" for node, why in translator.failures.items()}
            listed = ", ".join(f"{kind} ({example})" for kind, example in kinds.items())
            raise Unsupported(
                f'texpr has no formula for {listed}; torch.compile with backend="texpr" can run those in torch'
            )
        if unknown := [expr for dim, expr in symbols.meanings.items() if dim not in symbols.values]:
            raise Unsupported(
                f"the exported program uses the number {unknown[0]}, which no formula of its inputs' sizes gives"
            )
        return self._outputs(translator)

    def _outputs(self, translator: Translator) -> dict[str, Tensor]:
        def value(node: Any) -> Any:
            return translator.argument(node) if isinstance(node, Node) else node

        own = [node for spec, node in self.results if spec.kind is OutputKind.USER_OUTPUT and node is not None]
        names = ["out"] if len(own) == 1 else [f"out{position}" for position in range(len(own))]
        states = {spec.target: value(x) for spec, x in self.results if spec.kind is OutputKind.USER_INPUT_MUTATION}
        return dict(zip(names, map(value, own))) | states


def _is_composite(operator: Any) -> bool:
    """Returns whether torch itself defines an operator by others, so that torch.compile never shows it either."""
    return bool(operator.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd))


def from_exported(exported: Any) -> Op:
    return Op(Tracer("exported", _Importer(exported).definition))
