"""Flattens the host program into a list of steps, and compiles its arithmetic into one Python function.

The steps are the same at every size. They name each number by its position in the tuple that the function returns, so
a new size costs one call of that function.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from texpr.codegen import loop
from texpr.codegen.buffers import Buffer, TensorMap
from texpr.ir import index as ix
from texpr.ir.expr import Const
from texpr.ir.index import Atom, Index, Var
from texpr.schedule.host import Host

Number: TypeAlias = int  # a position in the tuple of numbers

_COMPARISONS = {"lt": "<", "le": "<=", "eq": "==", "ne": "!="}
_CALLS = {
    "min": "{0} if {0} < {1} else {1}",
    "max": "{0} if {0} > {1} else {1}",
    "//": "{1} and {0} // {1}",
    "%": "{1} and {0} % {1}",
}


class Address(NamedTuple):
    buffer: int  # counting the host program's buffers: inputs, results, weights, the arena and the fault word
    offset: Number


class MapArgument(NamedTuple):
    """What cuTensorMapEncodeTiled takes, innermost axis first. The kernel takes its 128 bytes by value."""

    address: Address
    element_bytes: int
    sizes: tuple[Number, ...]
    strides: tuple[Number, ...]  # in bytes, of every axis but the first
    box: tuple[int, ...]


@dataclass(frozen=True)
class GridLaunch:
    runs: Number  # 1 if it is launched, and otherwise 0
    kernel: str
    blocks: Number
    threads: int
    shared_bytes: Number
    arguments: tuple[Address | Number, ...]
    maps: tuple[MapArgument, ...]  # the kernel's last arguments


@dataclass(frozen=True)
class CollectiveCall:
    runs: Number
    step: loop.Exchange
    count: Number
    arguments: tuple[Address, ...]  # the source, the target, or both


@dataclass(frozen=True)
class Repetition:
    """Launches that run `extent` times. The launcher counts the rounds in the number `counter`, which starts at 0."""

    runs: Number
    counter: Number
    extent: Number
    steps: tuple["GridLaunch | Repetition", ...]


FlatStep: TypeAlias = GridLaunch | CollectiveCall | Repetition


def taken(steps: Sequence[FlatStep], numbers: Sequence[int]) -> Iterator[GridLaunch | CollectiveCall]:
    """Yields the launches and the collectives that run, given the numbers. Those in a loop come once."""
    for step in steps:
        if numbers[step.runs]:
            yield from taken(step.steps, numbers) if isinstance(step, Repetition) else [step]


class _Arithmetic:
    """Writes Python with one assignment for each distinct expression. No name in it comes from the program."""

    def __init__(self, parameters: Sequence[Var]) -> None:
        self._parameters = [f"p{number}" for number in range(len(parameters))]
        self.names: dict[Var | loop.Reg, str] = dict(zip(parameters, self._parameters))
        self._assigned: dict[str, str] = {}
        self._returned: dict[str, Number] = {}

    def named(self, text: str) -> str:
        if text.isalnum():
            return text
        return self._assigned.setdefault(text, f"v{len(self._assigned)}")

    def cell(self) -> str:
        """Returns a name for 0 that nothing else has, so that the launcher may change its number."""
        return self.named(f"0 * {len(self._assigned)}")

    def value(self, operand: loop.Operand) -> str:
        if isinstance(operand, Index):
            terms = (self._term(monomial, coefficient) for monomial, coefficient in operand.terms)
            return self.named(" + ".join(terms) or "0")
        return self.named(str(int(operand.value))) if isinstance(operand, Const) else self.names[operand]

    def _term(self, monomial: ix.Monomial, coefficient: int) -> str:
        return " * ".join([*map(self._atom, monomial), *[str(coefficient)] * (coefficient != 1)]) or "1"

    def _atom(self, atom: Atom) -> str:
        if isinstance(atom, ix.Call):
            return self.named(_CALLS[atom.op].format(self.value(atom.a), self.value(atom.b)))
        assert isinstance(atom, Var)
        return self.names[atom]

    def returned(self, name: str) -> Number:
        return self._returned.setdefault(name, len(self._returned))

    def number(self, operand: loop.Operand) -> Number:
        return self.returned(self.value(operand))

    def compiled(self) -> tuple[Callable[..., tuple[int, ...]], int]:
        """Returns the function, and how many numbers it gives."""
        lines = [f"def numbers({', '.join(self._parameters)}):"]
        lines += [f"    {name} = {text}" for text, name in self._assigned.items()]
        lines.append(f"    return ({''.join(f'{name}, ' for name in self._returned)})")
        scope: dict[str, Any] = {}
        exec(compile("\n".join(lines), "<host program>", "exec"), {}, scope)
        return scope["numbers"], len(self._returned)


class FlatHost:
    """`numbers` takes the dims and then the card's multiprocessors, each of which gets a block of a persistent kernel.

    `wanted` are further functions of the dims for it to give.
    """

    def __init__(self, host: Host, wanted: Sequence[Index]) -> None:
        parameters = host.function.parameters
        self._arithmetic = arithmetic = _Arithmetic([each for each in parameters if isinstance(each, Var)])
        buffers = [each for each in parameters if isinstance(each, Buffer)]
        self._places = {buffer: (number, "0") for number, buffer in enumerate(buffers)}  # and the offset in that one
        self.steps: list[FlatStep] = []
        for let in host.interface.sizes:
            arithmetic.names[let.var] = arithmetic.value(let.value)
        self.arena_bytes = arithmetic.number(host.interface.arena_bytes)
        self.wanted = list(map(arithmetic.number, wanted))
        self._flatten(host.function.body, "1")
        self.numbers, self.count = arithmetic.compiled()

    def _flatten(self, body: Sequence[loop.Statement], runs: str) -> None:
        arithmetic = self._arithmetic
        value, number = arithmetic.value, arithmetic.number
        for statement in body:
            match statement:
                case loop.Let(var, operand):
                    arithmetic.names[var] = value(operand)
                case loop.Assign(result, name, (a, b)):
                    arithmetic.names[result] = arithmetic.named(f"{value(a)} {_COMPARISONS[name]} {value(b)}")
                case loop.Place(buffer, within, offset):
                    self._places[buffer] = self._within(within, offset)
                case loop.If(condition, inner, otherwise):
                    self._flatten(inner, arithmetic.named(f"{runs} and {value(condition)}"))
                    if otherwise:
                        self._flatten(otherwise, arithmetic.named(f"{runs} and not {value(condition)}"))
                case loop.Loop(counter, _, extent, _, inner):
                    arithmetic.names[counter] = arithmetic.cell()
                    outer, self.steps = self.steps, []
                    self._flatten(inner, repeats := arithmetic.named(f"{runs} and {value(extent)} > 0"))
                    launches = tuple(step for step in self.steps if not isinstance(step, CollectiveCall))
                    numbers = arithmetic.returned(repeats), number(ix.index(counter)), number(extent)
                    self.steps = [*outer, Repetition(*numbers, launches)]
                case loop.Launch(kernel, tasks, passed, local_bytes, threads, maps):
                    arguments = tuple(self._address(x) if isinstance(x, Buffer) else number(x) for x in passed)
                    grid = number(tasks), threads, number(local_bytes)
                    described = tuple(map(self._described, maps))
                    self.steps.append(GridLaunch(arithmetic.returned(runs), kernel, *grid, arguments, described))
                case loop.Exchange(_, _, source, target, count):
                    ends = tuple(self._address(part) for part in (source, target) if part)
                    self.steps.append(CollectiveCall(arithmetic.returned(runs), statement, number(count), ends))
                case _:
                    assert isinstance(statement, loop.Comment), statement

    def _within(self, buffer: Buffer, offset: Index) -> tuple[int, str]:
        (outer, start), further = self._places[buffer], self._arithmetic.value(offset)
        return outer, self._arithmetic.named(" + ".join(part for part in (start, further) if part != "0") or "0")

    def _address(self, buffer: Buffer, offset: Index = ix.ZERO) -> Address:
        outer, start = self._within(buffer, offset)
        return Address(outer, self._arithmetic.returned(start))

    def _described(self, view: TensorMap) -> MapArgument:
        number, size = self._arithmetic.number, view.dtype.size
        sizes, strides = tuple(map(number, view.shape[::-1])), tuple(number(x * size) for x in view.strides[-2::-1])
        return MapArgument(self._address(view.tensor, view.offset * size), size, sizes, strides, view.box[::-1])
