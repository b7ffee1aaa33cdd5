"""Prints formulas in the .tx syntax."""

import hashlib
import json
import math
import re
import weakref
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from texpr.errors import OutOfRange
from texpr.ir import expr as ex
from texpr.ir import index as ix
from texpr.ir.dtypes import BOOL, F32, I64
from texpr.ir.expr import Apply, Check, Const, Expr, IndexValue, Load, Reduce, Stage
from texpr.ir.index import Atom, Data, Facts, Index, Var
from texpr.ir.program import (
    Collective,
    Compute,
    Constant,
    DataSize,
    Input,
    Loop,
    Outcome,
    Program,
    Scan,
    Scatter,
    TensorType,
    all_stages,
    own_dims,
)

# Python's precedence; a higher number binds tighter.
INFIX = {
    **{op: (symbol, 1) for op, symbol in (("lt", "<"), ("le", "<="), ("eq", "=="), ("ne", "!="))},
    **{"or": ("|", 2), "xor": ("^", 3), "and": ("&", 4), "shl": ("<<", 5), "shr": (">>", 5)},
    **{"add": ("+", 6), "sub": ("-", 6), "mul": ("*", 7), "div": ("/", 7)},
    **{"floordiv": ("//", 7), "mod": ("%", 7)},
}
_UNARY, _ATOM = 8, 9
_FUNCTIONS = {"max": "maximum", "min": "minimum", "pow": "power", "select": "where", "branch": "where"}
_ESCAPES = {"\\": "\\\\", "`": "\\`", "\n": "\\n", "\r": "\\r"}
_LARGEST_LITERAL = 1024
_TALLEST = 64  # operations within each other that are printed without a name

# Large constants that have no file are printed as a digest, which finds them here while they live.
constants_by_digest: "weakref.WeakValueDictionary[str, Constant]" = weakref.WeakValueDictionary()


class Names:
    """Hands out names that are all different."""

    def __init__(self, taken: Iterable[str] = ()) -> None:
        self.taken = set(taken)
        self.tried: Counter[str] = Counter()

    def fresh(self, wanted: str) -> str:
        name = wanted
        while name in self.taken:
            self.tried[wanted] += 1
            name = f"{wanted}_{self.tried[wanted]}"
        self.taken.add(name)
        return name

    def release(self, name: str) -> None:
        self.taken.remove(name)


def identifier(name: str) -> str:
    """A user's name as one that C and LLVM accept."""
    text = re.sub(r"[^A-Za-z0-9]+", "_", name).strip("_")[-48:].lstrip("_")
    return text if text[:1].isalpha() else f"t{text}"


def quote(name: str) -> str:
    if re.fullmatch(r"[^\W\d]\w*", name):
        return name
    return "`" + "".join(_ESCAPES.get(char, char) for char in name) + "`"


class Printer:
    """Prints expressions. A subclass may rename stages and variables."""

    def __init__(self) -> None:
        self.names: dict[Stage | Var, str] = {}
        self.shared: dict[Expr, str] = {}

    def name(self, thing: Stage | Var) -> str:
        return quote(self.names.get(thing, thing.name))

    def bind(self, axis: Var) -> str:
        return f"{self.name(axis)} < {self.index(axis.size)}"

    def type(self, of: Stage | TensorType) -> str:
        prefix = "inout " if getattr(of, "inout", False) else ""
        return f"{prefix}{of.dtype}[{self.indices(of.shape)}]"

    def index(self, x: Index) -> str:
        return self.formula(x.atom.value) if isinstance(x.atom, Data) else ix.show(x, self._atom)

    def indices(self, xs: Sequence[Index]) -> str:
        return ", ".join(map(self.index, xs))

    def subscripts(self, stage: Stage, xs: Sequence[Index]) -> str:
        return self.indices(xs)

    def _atom(self, atom: Atom) -> str | None:
        if isinstance(atom, Data):
            return self.expr(atom.value, _ATOM)
        return self.name(atom) if isinstance(atom, Var) else None

    def literal(self, value: Any, dtype: Any) -> str:
        if dtype is BOOL:
            return "true" if value else "false"
        return str(np.float32(value)) if dtype.computed is F32 else repr(value)

    def expr(self, root: Expr, context: int = 0) -> str:
        if root in self.shared:
            return self.shared[root]
        text, level = self._expr(root)
        return text if level >= context else f"({text})"

    def _expr(self, node: Expr) -> tuple[str, int]:
        if isinstance(node, Const):
            text = self.literal(node.value, node.dtype)
            if node.dtype not in (F32, I64, BOOL):
                return f"cast({text}, {node.dtype})", _ATOM
            return text, _UNARY if text[0] == "-" else _ATOM
        if isinstance(node, IndexValue):
            return self.index(node.index), _ATOM if node.index.var else 6
        if isinstance(node, Load):
            return f"{self.name(node.stage)}[{self.subscripts(node.stage, node.subscripts)}]", _ATOM
        if isinstance(node, Check):
            return self._expr(node.value)
        if isinstance(node, Reduce):
            return f"{node.combine}[{', '.join(map(self.bind, node.axes))}]({self.formula(node.body, False)})", _ATOM
        assert isinstance(node, Apply)
        if node.op in ("cast", "bitcast"):
            return f"{node.op}({self.expr(node.args[0])}, {node.dtype})", _ATOM
        if node.op in ("neg", "not"):
            return "-~"[node.op == "not"] + self.expr(node.args[0], _UNARY), _UNARY
        if node.op in INFIX:
            symbol, level = INFIX[node.op]
            a, b = node.args
            return f"{self._operand(a, level + (level == 1))} {symbol} {self._operand(b, level + 1)}", level
        return f"{_FUNCTIONS.get(node.op, node.op)}({', '.join(map(self.expr, node.args))})", _ATOM

    def _operand(self, node: Expr, context: int) -> str:
        """A literal beside a typed operand takes that type, so it needs no cast."""
        if isinstance(node, Const):
            return self.literal(node.value, node.dtype)
        return self.expr(node, context)

    def definition(self, stage: Stage) -> str:
        if isinstance(stage, Compute):
            axes = f"[{', '.join(map(self.bind, stage.axes))}]"
            return f"{self.name(stage)}{axes} = {self.formula(stage.body)}"
        if isinstance(stage, Scan):
            return f'{self.name(stage)} = scan({self.name(stage.source)}, {stage.axis}, "{stage.combine}")'
        if isinstance(stage, Scatter):
            return self._scatter(stage)
        if isinstance(stage, Collective):
            return f"{self.name(stage)} = ops.{self._exchange(stage)}"
        if isinstance(stage, Loop):
            return f"{self.name(stage)} = {self.loop_head(stage)}"
        if isinstance(stage, Outcome):
            return f"{self.name(stage)} = {self.name(stage.loop)}[{stage.number}]"
        assert isinstance(stage, Constant)
        return f"{self.name(stage)} = constant({self._contents(stage)}, {self.type(stage)})"

    def loop_head(self, loop: Loop) -> str:
        states = loop.body.inputs[: loop.states]
        arguments = [f"{self.name(state)} = {self.name(start)}" for state, start in zip(states, loop.sources)]
        if not loop.stops:
            return f"recur[{self.name(loop.step)} < {self.index(loop.extent)}]({', '.join(arguments)})"
        axes = [[axis for axis, size in enumerate(state.shape) if size.var in loop.varying] for state in states]
        return f"repeat[{self.name(loop.step)}]({', '.join(arguments)}, {axes})"

    def _scatter(self, stage: Scatter) -> str:
        def when_written(e: Expr) -> Expr:
            """A parser adds the branch on the condition again."""
            return e.args[1] if isinstance(e, Apply) and e.op == "branch" and e.args[0] is stage.where else e

        head = f"{self.name(stage)} = scatter[{', '.join(map(self.bind, stage.axes))}]"
        at = [ex.index_of(when_written(x.atom.value)) if isinstance(x.atom, Data) else x for x in stage.subscripts]
        value = when_written(stage.value)
        arguments = [self.name(stage.target), self.formula(value), f"[{self.subscripts(stage, at)}]"]
        arguments += [f'"{stage.combine}"'] if stage.combine else []
        arguments += [] if stage.where is ex.TRUE else [f"where={self.formula(stage.where)}"]
        arguments += [f"unordered={self.literal(True, BOOL)}"] if stage.unordered else []
        return f"{head}({', '.join(arguments)})"

    def _exchange(self, stage: Collective) -> str:
        if stage.source is None:
            return f'recv([{self.indices(stage.shape)}], "{stage.dtype}", {stage.peer})'
        if stage.kind in ("send", "broadcast"):
            return f"{stage.kind}({self.name(stage.source)}, {stage.peer})"
        source = self.name(stage.source)
        return f"all_gather({source})" if stage.kind == "gather" else f'all_reduce({source}, "{stage.kind}")'

    def formula(self, root: Expr, shares: bool = True) -> str:
        """`let` names its tall parts, and with `shares` the large ones that it uses twice, so text stays linear."""
        sizes: dict[Expr, int] = {}
        uses: Counter[Expr] = Counter()
        for node in ex.walk(root):
            children = (*node.operands(), *node.scoped())
            uses.update(children)
            sizes[node] = min(1 + sum(sizes[child] for child in children), 100)
        bindings: list[str] = []
        outer = self.shared
        self.shared = dict(outer)
        heights = dict.fromkeys(outer, 0)
        for node in ex.walk(root, done=outer):
            heights[node] = 1 + max((heights[child] for child in (*node.operands(), *node.scoped())), default=0)
            is_named = heights[node] > _TALLEST or (shares and uses[node] > 1 and sizes[node] > 12)
            if is_named and node.free <= root.free and not isinstance(node, Check):
                text, heights[node] = self.expr(node), 0
                self.shared[node] = self.temporary(len(self.shared))
                bindings.append(f"{self.shared[node]} = {text}")
        text = self.expr(root)
        self.shared = outer
        return f"let({', '.join(bindings)}, {text})" if bindings else text

    def temporary(self, number: int) -> str:
        return f"v{number}"

    def _contents(self, stage: Constant) -> str:
        if stage.source is not None:
            return ", ".join(map(json.dumps, stage.source))
        if stage.array.size <= _LARGEST_LITERAL:
            values = stage.array.astype(stage.dtype.computed.numpy).ravel().tolist()
            return f"[{', '.join(self.literal(value, stage.dtype) for value in values)}]"
        digest = hashlib.sha256(f"{stage.dtype}{stage.shape}".encode() + stage.array.tobytes()).hexdigest()
        constants_by_digest[digest] = stage
        return f'"sha256:{digest}"'


class _ProgramPrinter(Printer):
    """Renames whatever would clash, so that the text parses back."""

    def __init__(self, program: Program) -> None:
        super().__init__()
        self.given = {stage.name for stage in program.inputs}
        self.names = {stage: stage.name for stage in program.inputs}
        for name, stage in program.outputs.items():
            if name not in self.given:
                self.names.setdefault(stage, name)
        self.given |= program.outputs.keys()
        self.tensors = Names(self.given | {"inf", "nan", "true", "false"})
        self._name([*program.dims, *own_dims(program)])
        self._name_stages(program)
        self.local: set[str] = set()
        self.facts: Facts = ()

    def _name(self, things: Iterable[Var | Stage]) -> None:
        for thing in things:
            if thing not in self.names:
                self.names[thing] = self.tensors.fresh(thing.name)

    def _name_stages(self, program: Program) -> None:
        """What a loop's body reads from outside goes by the name that it has there."""
        self._name(stage for stage in program.stages if not isinstance(stage, Loop))
        for loop in (stage for stage in program.stages if isinstance(stage, Loop)):
            self._name(loop.body.inputs[: loop.states])
            for inner, outer in zip(loop.body.inputs, loop.sources):
                self.names.setdefault(inner, self.names[outer])
            self._name_stages(loop.body)

    def statements(self, program: Program) -> list[str]:
        """Each requirement and each size from data comes as soon as all that it names is defined."""
        # The guards that keep subscripts in range follow from the formulas, so a parser finds them again.
        required = [guard.condition for guard in program.guards if guard.error is not OutOfRange]
        undefined, lines, outer = {size.dim for size in program.sizes}, [], self.facts
        defined: set[Stage] = set(program.inputs)
        sizes = list(program.sizes)
        for stage in (None, *(stage for stage in program.stages if not isinstance(stage, Input | Outcome))):
            if isinstance(stage, Loop):
                outcomes = {x.number: x for x in program.stages if isinstance(x, Outcome) and x.loop is stage}
                lines += self._loop(stage, outcomes)
                defined.update([stage, *outcomes.values()])
            elif stage is not None:
                lines.append(self.definition(stage))
                defined.add(stage)
            while sizes and sizes[0].source in defined:
                undefined.remove((size := sizes.pop(0)).dim)
                lines += self._size(size)
            for condition in [condition for condition in required if undefined.isdisjoint(condition.free)]:
                required.remove(condition)
                lines.append(f"require {self.expr(condition)}")
                self.facts += ex.facts_of(condition)
        self.facts = outer
        return lines

    def _size(self, size: DataSize) -> list[str]:
        name, source = self.name(size.dim), size.source
        if isinstance(source, Loop):
            return []  # the statement of the loop names it
        if source.shape:
            return [f"{name} = {self.name(source)}.shape[{source.shape.index(ix.index(size.dim))}]"]
        capacity = "" if size.most is None else f", {self.index(size.most)}"
        return [f"{name} = size_from({self.name(source)}{capacity})"]

    def _loop(self, loop: Loop, outcomes: Mapping[int, Stage]) -> list[str]:
        body = loop.body
        numbers = range(len(body.outputs))
        targets = [self.name(outcomes[n]) if n in outcomes else self.tensors.fresh("unused") for n in numbers]
        targets += [self.index(loop.extent)] if loop.stops else []
        outputs = ", ".join(map(self.name, body.outputs.values()))
        lines = [
            f"{self.index(size)} = {self.name(state)}.shape[{axis}]"
            for state in body.inputs[: loop.states]
            for axis, size in enumerate(state.shape)
            if size.var in loop.varying
        ]
        head = f"{', '.join(targets)} = {self.loop_head(loop)} -> ({outputs}) {{"
        return [head, *(f"  {line}" for line in (*lines, *self.statements(body))), "}"]

    def subscripts(self, stage: Stage, xs: Sequence[Index]) -> str:
        """A parser counts a negative size from the end, which must not happen to these a second time."""

        def spelled(x: Index, extent: Index) -> str:
            if not x.is_size or ix.counts_from_start(x, extent, self.facts):
                return self.index(x)
            return self.index(x - extent) if ix.nonneg(extent - 1 - x) else f"from_start({self.index(x)})"

        return ", ".join(map(spelled, xs, stage.shape))

    def _local(self, wanted: str) -> str:
        name, count = wanted, 0
        while name in self.local or name in self.tensors.taken:
            count += 1
            name = f"{wanted}{count}"
        self.local.add(name)
        return name

    def bind(self, axis: Var) -> str:
        self.names[axis] = self._local(axis.name)
        return super().bind(axis)

    def temporary(self, number: int) -> str:
        return self._local(super().temporary(number))

    def definition(self, stage: Stage) -> str:
        self.local = set()
        return super().definition(stage)

    def literal(self, value: Any, dtype: Any) -> str:
        text = super().literal(value, dtype)
        if text.lstrip("-") not in self.given:
            return text
        if dtype is BOOL:
            return f"(0 == {int(not value)})"
        return "(1e999 - 1e999)" if math.isnan(value) else text.replace("inf", "1e999")


class _Text(str):
    """Keeps alive the constants that its digests refer to."""

    constants: list[Stage]

    def __reduce__(self) -> tuple[Any, ...]:
        return str, (self[:],)


def input_types(program: Program) -> dict[str, str]:
    return {stage.name: Printer().type(stage) for stage in program.inputs}


def output_types(program: Program) -> dict[str, str]:
    return {name: f"{stage.dtype}[{Printer().indices(stage.shape)}]" for name, stage in program.outputs.items()}


def program_text(program: Program) -> str:
    printer = _ProgramPrinter(program)
    inputs = ", ".join(f"{printer.name(stage)}: {printer.type(stage)}" for stage in program.inputs)
    outputs = ", ".join(map(quote, program.outputs))
    lines = printer.statements(program)
    aliases = {name: stage for name, stage in program.outputs.items() if printer.names[stage] != name}
    if aliases:
        lines.append(f"{', '.join(map(quote, aliases))} = {', '.join(map(printer.name, aliases.values()))}")
    outputs = outputs if len(program.outputs) == 1 else f"({outputs})"
    text = _Text("\n  ".join([f"op {quote(program.name)}({inputs}) -> {outputs} {{", *lines]) + "\n}\n")
    text.constants = [stage for stage in all_stages(program) if isinstance(stage, Constant)]
    return text


def show(e: Expr) -> str:
    return Printer().formula(e)
