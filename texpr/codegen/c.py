"""Prints scalar loop IR and intrinsic calls as C++. A dialect supplies what differs between chips."""

import collections
import math
import re
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from texpr.codegen import c_indices, loop
from texpr.codegen.buffers import Buffer, Ring, View, buffer_of
from texpr.codegen.c_indices import IndexPrinter
from texpr.codegen.layouts import Fragment
from texpr.codegen.loop import Argument, Assign, Function, Reg, dtype_of
from texpr.codegen.tile import WORKERS
from texpr.ir import index as ix
from texpr.ir.dtypes import BOOL, F32, F64, I32, I64, U8, DType
from texpr.ir.expr import Const, Load
from texpr.ir.index import Index, Var
from texpr.ir.text import Names, identifier

_KEYWORDS = """alignas alignof and and_eq asm auto bitand bitor bool break case catch char class compl concept const
consteval constexpr constinit const_cast continue decltype default delete do double dynamic_cast else enum explicit
export extern false float for friend goto if inline int long mutable namespace new noexcept not not_eq nullptr
operator or or_eq private protected public register reinterpret_cast requires restrict return short signed sizeof
static static_assert static_cast struct switch template this thread_local throw true try typedef typeid typename
typeof union unsigned using virtual void volatile while xor xor_eq assert errno linux unix main std"""

_INFIX = {
    **{"add": "+", "sub": "-", "mul": "*", "div": "/", "quotient": "/", "shl": "<<", "shr": ">>"},
    **{"and": "&", "or": "|", "xor": "^", "lt": "<", "le": "<=", "eq": "==", "ne": "!="},
}

# Each is printed only into a file that calls it. `$` stands for the qualifiers of a function.
_HELPERS = {
    **c_indices.HELPERS,
    "bits_as": "template <typename To, typename From> $ To bits_as(From value) {\n"
    "  union { From from; To to; } both;\n  both.from = value;\n  return both.to;\n}",
    "least": "template <typename T> $ T least(T a, T b) { return a != a || a < b ? a : b; }",
    "greatest": "template <typename T> $ T greatest(T a, T b) { return a != a || a > b ? a : b; }",
}


@dataclass(frozen=True)
class Collectives:
    """How a vendor's library spells them. Each call gives 0 on success."""

    header: str
    communicator: str  # the type of its handle
    calls: Mapping[str, str]  # for "reduce", and for each kind of `loop.Exchange` that is no reduction
    reductions: Mapping[str, str]
    dtypes: Mapping[DType, str]


@dataclass(frozen=True)
class Dialect:
    narrow_floats: Mapping[DType, tuple[str, str, str]]  # the type, and the functions from and to float
    math: Mapping[str, str]
    reserved: tuple[str, ...]
    device_function: str  # qualifiers of a helper that kernels call
    launch: str  # with the fields that `FunctionPrinter.launch_words` fills
    collectives: Collectives
    double_math: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class LaunchSyntax:
    """How a runtime spells the function that puts a program's kernels on a queue."""

    status: str  # the type of its result
    queue: str
    setup: str  # statements that come first
    workers: str
    result: str


Given = Mapping[Var | Buffer, str]  # what a function may use without declaring it


def comment(text: str) -> list[str]:
    """Any text as comment lines. No character of a user's name can end the comment or extend it."""
    lines = textwrap.wrap(ascii(text)[1:-1].replace("??", "? ?").replace("<<<", "<< <"), 110, subsequent_indent="    ")
    return [f"// {line}" + ("." if line.endswith("\\") else "") for line in lines]


class Unit:
    """One source file. Host code and device code each get their own copy of a helper."""

    def __init__(
        self, dialect: Dialect, functions: Sequence[Function], printer: "type[FunctionPrinter] | None" = None
    ) -> None:
        self.dialect, self.printer = dialect, printer or FunctionPrinter
        self.functions = {function.name: function for function in functions}
        self.helpers: dict[str, str] = {}
        self.exchanges = False
        self.reserved = {*_KEYWORDS.split(), *dialect.reserved, *(f.name for f in functions)}
        self.reserved |= {*dialect.math.values(), *dialect.double_math.values()}
        self.reserved |= {*_HELPERS, *(f"host_{name}" for name in _HELPERS)}

    def helper(self, name: str, on_host: bool) -> str:
        own = f"host_{name}" if on_host else name
        qualifiers = "static inline" if on_host else self.dialect.device_function
        self.helpers[own] = _HELPERS[name].replace("$", qualifiers).replace(f" {name}(", f" {own}(")
        return own

    def type(self, dtype: DType) -> str:
        if dtype in self.dialect.narrow_floats:
            return self.dialect.narrow_floats[dtype][0]
        return {F32: "float", F64: "double", BOOL: "bool"}.get(dtype, f"{dtype.numpy.name}_t")

    def library_headers(self) -> list[str]:
        """What the launchers that have been printed need."""
        return [f"#include <{self.dialect.collectives.header}>"] * self.exchanges

    def kernel(self, function: Function, qualifiers: str, given: Given) -> str:
        printer = self.printer(self, function, given)
        parameters, copies = printer.parameters()
        declared = (parameter.replace(" ", "\0") for parameter in parameters)
        head = f"{qualifiers} {function.name}({', '.join(declared)}) {{"
        notes = [line for note in function.notes for line in comment(note)]
        head_lines = textwrap.wrap(head, 116, subsequent_indent="    ", break_long_words=False)
        return "\n".join(
            [*notes, *(line.replace("\0", " ") for line in head_lines), *copies, *printer.lines(function.body), "}"]
        )

    def launcher(self, function: Function, words: LaunchSyntax) -> str:
        printer = self.printer(self, function, {WORKERS: words.workers})
        dims = [p for p in function.parameters if isinstance(p, Var) and p.is_dim]
        buffers = [p for p in function.parameters if isinstance(p, Buffer)]
        used = loop.references(function.body)
        handles = {step.communicator for step in loop.statements(function.body) if isinstance(step, loop.Exchange)}
        lines = comment(f"dims: {', '.join(map(printer.name, dims)) or 'none'}")
        place = "all in device memory" + " but the last" * bool(handles)
        lines += comment(f"buffers, {place}: {', '.join(map(printer.name, buffers))}")
        parameters = f"{words.queue} queue, const int64_t* dims, void* const* buffers"
        lines += [f'extern "C" {words.status} {function.name}({parameters}) {{', *words.setup.splitlines()]
        lines += [f"  const {printer.declaration(dim)} = dims[{n}];" for n, dim in enumerate(dims) if dim in used]
        for number, buffer in enumerate(buffers):
            if buffer in used:
                kind = self.dialect.collectives.communicator if buffer in handles else f"{self.type(buffer.dtype)}*"
                lines.append(f"  {kind} {printer.name(buffer)} = ({kind})buffers[{number}];")
        printer.status = words.status
        return "\n".join([*lines, *printer.lines(function.body), f"  return {words.result};", "}"])


class FunctionPrinter:
    """A value that is used once, straight away, is written in place."""

    tests_divisions = False  # whether a division of 64 bits should first try 32, which some compilers do unasked

    def __init__(self, unit: Unit, function: Function, given: Given) -> None:
        self.unit, self.function = unit, function
        self.names = Names(unit.reserved)
        self.known: dict[object, str] = dict(given.items())
        self.inlined: dict[Reg, str] = {}
        self.status = "int"  # the type of a launcher's result
        self.declared: set[object] = set()
        narrows = function.kind != "host"
        self.indices = IndexPrinter(function.facts, self.name, self.helper, narrows, narrows and self.tests_divisions)
        for var in (*given, *function.parameters):
            if isinstance(var, Var):
                self.indices.declare(var)
        everything = list(loop.statements(function.body))
        self.uses = collections.Counter(a for step in everything for a in loop.inputs_of(step) if isinstance(a, Reg))

    def name(self, thing: Reg | Var | Buffer) -> str:
        if isinstance(thing, View) and thing.of is not None:
            return f"({self.unit.type(thing.dtype)}*){self.name(thing.of)}"
        if thing not in self.known:
            word = identifier(thing.name)
            might_be_taken = re.fullmatch(
                r"[A-Z][A-Z0-9_]{2,}|.*_t|(M_|FP_|cnrt|cncl|mlu|xpu|bkcl|BKCL|cuda|nccl).*", word
            )
            self.known[thing] = self.names.fresh(f"{word}_" if might_be_taken else word)
        return self.known[thing]

    def declaration(self, parameter: Buffer | Var) -> str:
        kind = f"{self.unit.type(parameter.dtype)}*" if isinstance(parameter, Buffer) else "int64_t"
        return f"{kind} {self.name(parameter)}"

    def array(self, array: Buffer) -> str:
        """Of a tile that is spread over threads, each declares its own part."""
        count = math.prod(array.layout.counts) if isinstance(array.layout, Fragment) else array.size.const
        return f"{self.unit.type(array.dtype)} {self.name(array)}[{count}];"

    def helper(self, name: str, *args: str) -> str:
        return f"{self.unit.helper(name, self.function.kind == 'host')}({', '.join(map(bare, args))})"

    def index(self, x: Index) -> str:
        return self.indices.spelled(x).text

    def parameters(self) -> tuple[list[str], list[str]]:
        """Returns the declarations of the parameters, and statements that copy the small sizes into an `int`."""
        declared, copies, used = [], [], loop.references(self.function.body)
        for parameter in self.function.parameters:
            declared.append(self.declaration(parameter))
            if self.function.kind == "kernel" and parameter in self.indices.shorts and parameter in used:
                name = self.name(parameter)
                given = self.names.fresh(f"{name.rstrip('_')}_given")
                declared[-1] = declared[-1].removesuffix(name) + given
                copies.append(f"  const int {name} = (int){given};")
        return declared, copies

    def constant(self, value: Const) -> str:
        dtype, number = value.dtype, value.value
        if dtype.is_float:
            text = "NAN" if math.isnan(number) else "INFINITY" if math.isinf(number) else ""
            if dtype is F64:
                text = f"(double){text}" if text else repr(abs(number))
            text = text or f"{np.float32(abs(number))!s}f"
            text = f"(-{text})" if math.copysign(1, number) < 0 else text
            return text if dtype.computed is dtype else f"{self.unit.dialect.narrow_floats[dtype][1]}({bare(text)})"
        if dtype is BOOL:
            return "true" if number else "false"
        text = f"({number + 1} - 1)" if number == dtype.lowest < 0 else f"({number})" if number < 0 else str(number)
        return (
            text
            if dtype is I32 or (dtype is I64 and abs(number) < I32.highest)
            else f"({self.unit.type(dtype)}){text}{'u' * (number > I64.highest)}"
        )

    def value(self, argument: Argument) -> str:
        """Text that binds tightly."""
        if isinstance(argument, Index):
            text = self.index(argument)
            return text if re.fullmatch(r"\w+", text) else f"({text})"
        if isinstance(argument, Load):
            base, offset = self.name(buffer_of(argument)), argument.subscripts[0]
            return base if offset is ix.ZERO else f"({base} + {self.index(offset)})"
        if isinstance(argument, Const):
            return self.constant(argument)
        if isinstance(argument, Reg) and argument in self.inlined:
            return self.inlined[argument]
        return argument if isinstance(argument, str) else self.name(argument)

    def element(self, address: Load) -> str:
        return f"{self.name(buffer_of(address))}[{self.index(address.subscripts[0])}]"

    def compute(self, step: Assign) -> str:
        op, args, dtype = step.op, [self.value(arg) for arg in step.args], step.result.dtype
        source, kind, dialect = dtype_of(step.args[-1]), self.unit.type(dtype), self.unit.dialect
        if op == "copy":
            return args[0]
        if op == "select":
            return f"({args[0]} ? {args[1]} : {args[2]})"
        if op == "bitcast" and {source.is_float, dtype.is_float} == {True, False}:
            return f"{self.unit.helper('bits_as', False)}<{kind}>(({self.unit.type(source)}){args[0]})"
        if op in ("cast", "bitcast"):
            if dtype in dialect.narrow_floats or source in dialect.narrow_floats:
                convert = dialect.narrow_floats[dtype][1] if source is F32 else dialect.narrow_floats[source][2]
                return f"{convert}({bare(args[0])})"
            return f"({kind}){args[0]}"
        if op in ("min", "max"):
            return self.helper(
                "least" if op == "min" else "greatest", *(f"({kind})" * dtype.is_int + arg for arg in args)
            )
        if dtype.is_int:
            return self._integer(op, args, dtype)
        if op in _INFIX:
            symbol = {"and": "&&", "or": "||", "xor": "!="}.get(op, _INFIX[op])
            return f"({args[0]} {symbol} {args[1]})"
        if op in ("neg", "not"):
            return f"({'-' if op == 'neg' else '!'}{args[0]})"
        return f"{(dialect.double_math if dtype is F64 else dialect.math)[op]}({', '.join(map(bare, args))})"

    def _integer(self, op: str, args: list[str], dtype: DType) -> str:
        """Arithmetic is unsigned, because only that is sure to wrap."""
        kind, wide = self.unit.type(dtype), "uint64_t" if dtype.size == 8 else "uint32_t"
        if op == "abs":
            return self.helper("greatest", f"({kind}){args[0]}", self._integer("neg", args, dtype))
        if op in ("neg", "not"):
            return f"({kind})({'-' if op == 'neg' else '~'}({wide}){args[0]})"
        first = f"({wide}){args[0]}" if op in ("add", "sub", "mul", "shl") else args[0]
        first = f"({kind}){first}" if op == "shr" and dtype.size == 8 else first  # it may be spelled as an `int`
        return f"({kind})({first} {_INFIX[op]} {args[1]})"

    def _is_used_next(self, result: Reg, following: Sequence[loop.Statement]) -> bool:
        if result.mutable or self.uses[result] != 1:
            return False
        for step in following:
            if any(argument is result for argument in loop.inputs_of(step)):
                return True
            if not isinstance(step, Assign | loop.Read) or step.result.mutable:
                break
        return False

    def launch_template(self, step: loop.Launch) -> str:
        return self.unit.dialect.launch

    def launch_words(self, step: loop.Launch) -> dict[str, str]:
        """Returns what the fields of the dialect's launch stand for."""
        arguments = ", ".join(bare(self.value(arg)) for arg in step.args)
        sizes = {"tasks": self.index(step.tasks), "local_bytes": self.index(step.local_bytes)}
        return {"kernel": step.kernel, "arguments": arguments, "threads": str(step.threads), **sizes}

    def _block(self, body: Sequence[loop.Statement], indent: str) -> Iterator[str]:
        """The names that it declares are free again after it."""
        outer = set(self.known)
        yield from self.lines(body, indent + "  ")
        for step in body:
            if (thing := loop.defined_by(step)) in self.known and thing not in outer:
                self.names.release(self.known.pop(thing))
                self.declared.discard(thing)

    def lines(self, body: Sequence[loop.Statement], indent: str = "  ") -> Iterator[str]:
        bound: dict[Var, str] = {}  # the variables that this block has declared, each with its first name
        for position, step in enumerate(body):
            match step:
                case loop.Comment(text):
                    yield from (indent + line for line in comment(text))
                case loop.Let(var, value):
                    text = bare(self.value(value))
                    kind = self.indices.declare(var, value if isinstance(value, Index) else None)
                    if var in bound:  # a condition that always holds has no braces to keep two bindings apart
                        del self.known[var]
                    bound.setdefault(var, self.name(var))
                    yield f"{indent}const {kind} {self.name(var)} = {text};"
                case loop.Declare(array):
                    yield indent + self.array(array)
                case loop.Write(address, value, _, _):
                    yield f"{indent}{self.element(address)} = {bare(self.value(value))};"
                case loop.Loop(var, start, stop, stride, inner, unroll):
                    if unroll is not None:
                        yield f"{indent}#pragma unroll {unroll or ''}".rstrip()
                    kind = self.indices.declare_counter(var, start, stop, stride)
                    i, start_at = self.name(var), self.index(start)
                    advance = f"++{i}" if stride is ix.ONE else f"{i} += {self.index(stride)}"
                    yield f"{indent}for ({kind} {i} = {start_at}; {i} < {self.index(stop)}; {advance}) {{"
                    yield from self._block(inner, indent)
                    yield f"{indent}}}"
                    self.names.release(self.known.pop(var))
                case loop.If(condition, inner, otherwise) if otherwise and not inner:
                    yield f"{indent}if (!({bare(self.value(condition))})) {{"
                    yield from self._block(otherwise, indent)
                    yield f"{indent}}}"
                case loop.If(condition, inner, otherwise):
                    yield f"{indent}if ({bare(self.value(condition))}) {{"
                    yield from self._block(inner, indent)
                    if otherwise:
                        yield f"{indent}}} else {{"
                        yield from self._block(otherwise, indent)
                    yield f"{indent}}}"
                case loop.Place(placed, within, offset) if isinstance(within, Ring):
                    slot = self.value(within.at(offset // within.dtype.size))
                    slot = slot if placed.dtype is within.dtype else f"({self.unit.type(placed.dtype)}*){slot}"
                    yield f"{indent}{self.declaration(placed)} = {bare(slot)};"
                case loop.Place(placed, within, offset):
                    base = (
                        self.name(within) if within.dtype is U8 or offset is ix.ZERO else f"(char*){self.name(within)}"
                    )
                    base = base if offset is ix.ZERO else f"({base} + {self.index(offset)})"
                    yield f"{indent}{self.declaration(placed)} = ({self.unit.type(placed.dtype)}*){base};"
                case loop.Launch():
                    text = self.launch_template(step).format(**self.launch_words(step))
                    yield from (indent + line for line in text.split("\n"))
                case loop.Exchange():
                    yield from (indent + line for line in self._exchange(step))
                case loop.LibraryCall(name, args):
                    passed = ", ".join(bare(self.value(arg)) for arg in args)
                    yield from (indent + line for line in self.checked(f"{name}(queue, {passed})"))
                case Assign() | loop.Read() | loop.Call():
                    yield from (indent + line for line in self._assignment(step, body[position + 1 :]))
        self.known.update(bound.items())

    def _exchange(self, step: loop.Exchange) -> list[str]:
        words, self.unit.exchanges = self.unit.dialect.collectives, True
        call = words.calls["reduce" if step.kind in words.reductions else step.kind].format(
            source=step.source and self.name(step.source),
            target=step.target and self.name(step.target),
            count=self.index(step.count),
            dtype=words.dtypes[step.dtype],
            combine=words.reductions.get(step.kind),
            peer=step.peer,
            communicator=self.name(step.communicator),
        )
        return self.checked(call)

    def checked(self, call: str) -> list[str]:
        """Returns a launcher's call of a library, which gives 0 on success."""
        self.names.release(error := self.names.fresh("error"))
        return [f"if (const int {error} = {call})", f"  return ({self.status}){error};"]

    def _assignment(self, step: Assign | loop.Read | loop.Call, following: Sequence[loop.Statement]) -> Iterator[str]:
        if isinstance(step, loop.Call):
            text = f"{step.name}({', '.join(bare(self.value(arg)) for arg in step.args)})"
        else:
            text = self.compute(step) if isinstance(step, Assign) else self.element(step.address)
        result = step.result
        if result is None:
            yield f"{text};"
        elif len(text) < 80 and self._is_used_next(result, following) and _may_wait(step, following[0]):
            self.inlined[result] = text
        else:
            kind = (
                "" if result in self.declared else f"{'const ' * (not result.mutable)}{self.unit.type(result.dtype)} "
            )
            self.declared.add(result)
            yield f"{kind}{self.name(result)} = {bare(text)};"


def _may_wait(step: loop.Statement, following: loop.Statement) -> bool:
    """A call may have effects, so it moves only into a definition that is sure to evaluate it."""
    return not isinstance(step, loop.Call) or (isinstance(following, loop.Let) and following.value is step.result)


def bare(text: str) -> str:
    """The text without brackets around all of it."""
    depth = 0
    for position, char in enumerate(text):
        depth += (char == "(") - (char == ")")
        if not depth:
            return text[1:-1] if position == len(text) - 1 and position else text
    return text
