"""Prints loop IR as LLVM IR. Mutable registers become stack slots, which LLVM turns back into registers."""

import contextlib
import itertools
from collections import ChainMap
from collections.abc import Iterator, Sequence
from typing import Any

from texpr.codegen import loop
from texpr.codegen.buffers import Buffer
from texpr.codegen.loop import Argument, Assign, Function, Operand, Reg, dtype_of, lanes_of
from texpr.codegen.tile import WORKERS
from texpr.ir import expr as ex
from texpr.ir import index as ix
from texpr.ir.dtypes import BOOL, F16, F32, F64, I64, U8, DType
from texpr.ir.expr import Const, Load
from texpr.ir.index import Call, Index, Var
from texpr.ir.text import Names, identifier
from texpr.ranks import KINDS
from texpr.targets.cpu.instructions import (
    BINARY,
    INTRINSICS,
    column,
    constant,
    conversion,
    dot_intrinsic,
    suffix,
    type_of,
    vector_of,
)

_FROM_POOL = 3  # a kernel's last parameters, which the pool supplies: first task, last task, worker


class _FunctionPrinter:
    def __init__(self, function: Function, declared: dict[str, str], vector_bits: int) -> None:
        self.declared, self.vector_bits = declared, vector_bits
        self.lines: list[str] = []
        self.outer: list[list[str]] = []  # the lines of the enclosing blocks
        self.slots: list[str] = []
        self.names = Names()
        self.counter = itertools.count()
        self.known: ChainMap[Any, str] = ChainMap()  # registers, variables, buffers and indices in scope
        parameters = []
        for parameter in function.parameters:
            self.known[parameter] = self.named(parameter.name)
            alone = "ptr" if function.kind == "host" else "ptr noalias"
            parameters.append(f"{alone if isinstance(parameter, Buffer) else 'i64'} {self.known[parameter]}")
        self.block(function.body)
        head = f'define internal void @"{function.name}.body"({", ".join(parameters)}) noinline #0 {{'
        self.text = "\n".join([head, *self.slots, *self.lines, "  ret void", "}"])

    def named(self, name: str) -> str:
        return f"%{self.names.fresh(identifier(name))}"

    def put(self, instruction: str) -> str:
        name = f"%.{next(self.counter)}"
        self.lines.append(f"  {name} = {instruction}")
        return name

    def call(self, name: str, result: str, *args: tuple[str, str]) -> str:
        self.declared[name] = f"declare {result} @{name}({', '.join(kind.split(' align')[0] for kind, _ in args)})"
        text = f"call {result} @{name}({', '.join(' '.join(arg) for arg in args)})"
        if result != "void":
            return self.put(text)
        self.lines.append(f"  {text}")
        return ""

    def slot(self, kind: str, name: str) -> str:
        slot = self.named(name)
        self.slots.append(f"  {slot} = alloca {kind}")
        return slot

    @contextlib.contextmanager
    def scope(self) -> Iterator[list[str]]:
        """Collects the lines of a nested block, which the caller then places."""
        self.outer.append(self.lines)
        self.known, self.lines = self.known.new_child(), []
        yield self.lines
        self.known, self.lines = self.known.parents, self.outer.pop()

    @contextlib.contextmanager
    def hoisted(self, x: Call | Index) -> Iterator[None]:
        """Moves out to the block that binds its innermost variable: LLVM would not move a division."""
        known, lines = self.known, self.lines
        depth = next((n for n, bound in enumerate(known.maps) if not x.free.isdisjoint(bound)), 0)
        self.known, self.lines = ChainMap(*known.maps[depth:]), self.outer[-depth] if depth else lines
        outer, self.outer = self.outer, self.outer[: len(self.outer) - depth]
        yield
        self.known, self.lines, self.outer = known, lines, outer

    def index(self, x: Index) -> str:
        if x.const is not None:
            return str(x.const)
        if x not in self.known:
            # What multiplies a product of inner variables is found once, outside all loops.
            factors: dict[ix.Monomial, Index] = {}
            for monomial, coefficient in x.terms:
                inner = tuple(atom for atom in monomial if not atom.free <= self.known.maps[-1].keys())
                factors[inner] = factors.get(inner, ix.ZERO) + ix.product(
                    [coefficient, *(a for a in monomial if a not in inner)]
                )
            # Outer terms come first, so that loop-invariant partial sums can be hoisted.
            order = sorted(
                factors, key=lambda m: (factors[m].const is not None and not m, max((a.key[0] for a in m), default=-2))
            )
            terms = [
                [self.steady(factors[m])] * (factors[m] is not ix.ONE or not m) + [*map(self.atom, m)] for m in order
            ]
            self.known[x] = self.chain("add", [self.chain("mul", term) for term in terms])
        return self.known[x]

    def steady(self, x: Index) -> str:
        """An index of the function's outermost variables. LLVM's loop passes would take seconds to look into it."""
        if x.const is not None or x.atom is not None:
            return str(x.const) if x.atom is None else self.atom(x.atom)
        if x not in self.known:
            with self.hoisted(x):
                terms = [[str(c)] * (c != 1 or not monomial) + [*map(self.atom, monomial)] for monomial, c in x.terms]
                value = self.chain("add", [self.chain("mul", term) for term in terms])
                self.known[x] = self.put(f"freeze i64 {value}") if len(terms) > 1 else value
        return self.known[x]

    def chain(self, op: str, values: list[str]) -> str:
        result = values[0]
        for value in values[1:]:
            result = self.put(f"{op} i64 {result}, {value}")
        return result

    def atom(self, atom: ix.Atom) -> str:
        if isinstance(atom, Call) and atom not in self.known:
            with self.hoisted(atom):
                self.known[atom] = self.index_call(atom)
        return self.known[atom]

    def index_call(self, atom: Call) -> str:
        a, b, divisor = self.index(atom.a), self.index(atom.b), atom.b.const
        if atom.op in ("min", "max"):
            return self.call(f"llvm.s{atom.op}.i64", "i64", ("i64", a), ("i64", b))
        if divisor is not None and not divisor & (divisor - 1):
            return self.put(
                f"ashr i64 {a}, {divisor.bit_length() - 1}" if atom.op == "//" else f"and i64 {a}, {divisor - 1}"
            )
        if not ix.nonneg(atom.a) or not ix.nonneg(atom.b):
            return self.floor_division(atom.op == "%", a, b, 1)
        if divisor is None:  # dividing 0 by 1 gives the 0 that is wanted
            empty = self.put(f"icmp eq i64 {b}, 0")
            a, b = (self.put(f"select i1 {empty}, i64 {usual}, i64 {value}") for usual, value in ((0, a), (1, b)))
        return self.put(f"{'udiv' if atom.op == '//' else 'urem'} i64 {a}, {b}")

    def floor_division(self, remainder: bool, a: str, b: str, lanes: int) -> str:
        """Python's division, with 0 for a divisor of 0."""
        kind, flag = type_of(I64, lanes), type_of(BOOL, lanes)
        zero, one = (constant(ex.const(n, I64), lanes) for n in (0, 1))
        empty = self.put(f"icmp eq {kind} {b}, {zero}")
        a = self.put(f"select {flag} {empty}, {kind} {zero}, {kind} {a}")
        b = self.put(f"select {flag} {empty}, {kind} {one}, {kind} {b}")
        quotient, rest = self.put(f"sdiv {kind} {a}, {b}"), self.put(f"srem {kind} {a}, {b}")
        opposite = self.put(f"icmp slt {kind} {self.put(f'xor {kind} {rest}, {b}')}, {zero}")
        crosses = self.put(f"and {flag} {opposite}, {self.put(f'icmp ne {kind} {rest}, {zero}')}")
        usual = rest if remainder else quotient
        moved = self.put(f"add {kind} {rest}, {b}" if remainder else f"sub {kind} {quotient}, {one}")
        return self.put(f"select {flag} {crosses}, {kind} {moved}, {kind} {usual}")

    def value(self, operand: Operand, lanes: int = 1) -> str:
        if isinstance(operand, Const):
            return constant(operand, lanes)
        if isinstance(operand, Index):
            return self.index(operand)
        if operand.mutable:
            return self.put(f"load {type_of(operand.dtype, operand.lanes)}, ptr {self.known[operand]}")
        return self.known[operand]

    def pointer(self, address: Load) -> str:
        offset = self.index(address.subscripts[0])
        return self.put(
            f"getelementptr {type_of(_stored(address.dtype))}, ptr {self.known[address.stage]}, i64 {offset}"
        )

    def argument(self, argument: Argument) -> tuple[str, str]:
        assert not isinstance(argument, str)
        if isinstance(argument, Load | Buffer):
            return "ptr", self.pointer(argument) if isinstance(argument, Load) else self.known[argument]
        return type_of(dtype_of(argument), lanes_of(argument)), self.value(argument)

    def define(self, result: Reg, value: str) -> None:
        if not result.mutable:
            self.known[result] = value
            return
        kind = type_of(result.dtype, result.lanes)
        if result not in self.known:
            self.known[result] = self.slot(kind, result.name)
        self.lines.append(f"  store {kind} {value}, ptr {self.known[result]}")

    def block(self, body: Sequence[loop.Statement]) -> None:
        for step in body:
            match step:
                case loop.Let(var, value):
                    self.known[var] = self.value(value)
                case Assign():
                    self.define(step.result, self.compute(step))
                case loop.Read():
                    self.define(step.result, self.read(step))
                case loop.Write():
                    self.write(step)
                case loop.Loop():
                    self.counted(step)
                case loop.If():
                    self.conditional(step)
                case loop.Place(placed, within, offset):
                    self.known[placed] = self.put(
                        f"getelementptr i8, ptr {self.known[within]}, i64 {self.index(offset)}"
                    )
                case loop.Call("prefetch", (address,), _):
                    self.call(
                        "llvm.prefetch.p0", "void", self.argument(address), ("i32", "0"), ("i32", "2"), ("i32", "1")
                    )
                case loop.Call(name, args, _):
                    passed = ", ".join(" ".join(self.argument(arg)) for arg in args)
                    self.lines.append(f'  call void @"{name}.body"({passed})')
                case loop.Launch():
                    self.launch(step)
                case loop.Exchange():
                    self.exchange(step)
                case _:
                    assert isinstance(step, loop.Comment), f"LLVM IR has no spelling for {step}"

    def conditional(self, step: loop.If) -> None:
        taken, after = (self.named(word)[1:] for word in ("then", "endif"))
        arms = {taken: step.body} | ({self.named("else")[1:]: step.otherwise} if step.otherwise else {})
        lines = [f"  br i1 {self.value(step.condition)}, label %{taken}, label %{[*arms, after][1]}"]
        for label, body in arms.items():
            with self.scope() as inner:
                self.block(body)
            lines += [f"{label}:", *inner, f"  br label %{after}"]
        self.lines += [*lines, f"{after}:"]

    def counted(self, step: loop.Loop) -> None:
        start, stop, stride = map(self.index, (step.start, step.stop, step.step))
        counter = self.slot("i64", step.var.name)
        head, body, after = (self.named(f"{step.var.name}_{word}")[1:] for word in ("test", "body", "end"))
        with self.scope() as lines:
            self.known[step.var] = current = self.put(f"load i64, ptr {counter}")
            more = self.put(f"icmp slt i64 {current}, {stop}")
            self.lines += [f"  br i1 {more}, label %{body}, label %{after}", f"{body}:"]
            self.block(step.body)
            following = self.put(f"add nsw i64 {current}, {stride}")
        self.lines += [f"  store i64 {start}, ptr {counter}", f"  br label %{head}", f"{head}:", *lines]
        self.lines += [f"  store i64 {following}, ptr {counter}", f"  br label %{head}", f"{after}:"]

    def launch(self, step: loop.Launch) -> None:
        args = [self.argument(arg) for arg in (*step.args, ix.index(WORKERS))]
        table = self.slot(f"[{len(args)} x i64]", "arguments")
        for position, (kind, value) in enumerate(args):
            entry = self.put(f"getelementptr i64, ptr {table}, i64 {position}")
            self.lines.append(f"  store {kind} {value}, ptr {entry}")
        tasks, workers = ("i64", self.index(step.tasks)), ("i64", self.known[WORKERS])
        self.call("texpr.parallel", "void", ("ptr", f'@"kernel.{step.kernel}"'), ("ptr", table), tasks, workers)

    def exchange(self, step: loop.Exchange) -> None:
        function = self.put(f"load ptr, ptr {self.known[step.communicator]}")
        source, target = (self.known[part] if part else "null" for part in (step.source, step.target))
        head, tail = f"i64 {KINDS.index(step.kind)}, i64 {step.peer}", f"i64 {loop.EXCHANGED.index(step.dtype)}"
        self.put(f"call i64 {function}({head}, ptr {source}, ptr {target}, i64 {self.index(step.count)}, {tail})")

    def access(self, step: loop.Read | loop.Write, lanes: int) -> tuple[str, str, tuple[str, str], tuple[str, str]]:
        """For a masked or scattered access: the data's type, the intrinsic's suffix, the pointers, the mask."""
        dtype, pointer = _stored(step.address.dtype), self.pointer(step.address)
        kind, tag = "ptr", "p0"
        if step.offsets is not None:
            offsets = f"{type_of(I64, lanes)} {self.value(step.offsets)}"
            pointer = self.put(f"getelementptr {type_of(dtype)}, ptr {pointer}, {offsets}")
            kind, tag = vector_of("ptr", lanes), f"v{lanes}p0"
        mask = type_of(BOOL, lanes), self.value(step.mask or ex.const(True, BOOL), lanes)
        return type_of(dtype, lanes), f"{suffix(dtype, lanes)}.{tag}", (f"{kind} align {dtype.size}", pointer), mask

    def read(self, step: loop.Read) -> str:
        lanes = step.result.lanes
        kind, tag, pointer, mask = self.access(step, lanes)
        if step.mask is None and step.offsets is None:
            value = self.put(f"load {kind}, ptr {pointer[1]}, align {step.address.dtype.size}")
        else:
            name = f"llvm.masked.{'gather' if step.offsets else 'load'}.{tag}"
            value = self.call(name, kind, pointer, mask, (kind, "zeroinitializer"))
        return self.put(f"icmp ne {kind} {value}, zeroinitializer") if step.result.dtype is BOOL else value

    def write(self, step: loop.Write) -> None:
        lanes, value = lanes_of(step.value), self.value(step.value)
        kind, tag, pointer, mask = self.access(step, lanes)
        if step.address.dtype is BOOL:
            value = self.put(f"zext {type_of(BOOL, lanes)} {value} to {kind}")
        if step.mask is None and step.offsets is None:
            self.lines.append(f"  store {kind} {value}, ptr {pointer[1]}, align {step.address.dtype.size}")
        elif step.offsets is not None:
            self.call(f"llvm.masked.scatter.{tag}", "void", (kind, value), pointer, mask)
        else:
            may_truncate = self.vector_bits == 512 and step.address.dtype.size < 8 and step.address.dtype is not F32
            mask = (mask[0], self.opaque(mask[1], lanes)) if may_truncate else mask
            self.call(f"llvm.masked.store.{tag}", "void", (kind, value), pointer, mask)

    def opaque(self, mask: str, lanes: int) -> str:
        """Returns a mask as a value that LLVM cannot find to be constant.

        With AVX-512, LLVM 22 turns a truncating store of one known lane into a store of the wide element, which
        overwrites what follows it (llvm/llvm-project#179489).
        """
        ones = self.put('call i64 asm "", "=r,0"(i64 -1) nounwind willreturn memory(none)')
        kind = type_of(BOOL, lanes)
        bits = ones if lanes == 64 else self.put(f"{'sext' if lanes > 64 else 'trunc'} i64 {ones} to i{lanes}")
        return self.put(f"and {kind} {mask}, {self.put(f'bitcast i{lanes} {bits} to {kind}')}")

    def compute(self, step: Assign) -> str:
        op, lanes, result = step.op, step.result.lanes, step.result.dtype
        if op in ("splat", "iota", "any", "shuffle"):
            return self.move(step)
        if op.startswith("dot_"):
            return self.dot(step)
        dtype, args = dtype_of(step.args[-1]), [self.value(arg, lanes) for arg in step.args]
        kind, flag = type_of(dtype, lanes), type_of(BOOL, lanes)
        if op == "copy":
            return args[0]
        if op in BINARY:
            return self.put(f"{BINARY[op][column(dtype)]} {kind} {args[0]}, {args[1]}")
        if op == "select":
            return self.put(f"select {flag} {args[0]}, {kind} {args[1]}, {kind} {args[2]}")
        if op in ("cast", "bitcast"):
            return self.cast(op, args[0], dtype, result, lanes)
        if op in ("index_div", "index_mod"):
            return self.floor_division(op == "index_mod", args[0], args[1], lanes)
        if op == "neg":
            return self.put(f"fneg {kind} {args[0]}" if dtype.is_float else f"sub {kind} zeroinitializer, {args[0]}")
        if op == "not":
            ones = ex.const(-1 if dtype.kind == "i" else dtype.highest, dtype)
            return self.put(f"xor {kind} {args[0]}, {constant(ones, lanes)}")
        if op == "abs" and not dtype.is_float:
            return self.call(f"llvm.abs.{suffix(dtype, lanes)}", kind, (kind, args[0]), ("i1", "false"))
        if op in ("min", "max") and dtype.is_float:
            # A failed comparison gives the second operand, so only a NaN in the first needs a test.
            fixed = [isinstance(arg, Const) and arg.value == arg.value for arg in step.args]
            a, b = reversed(args) if fixed[1] else args
            wins = self.put(f"fcmp {'ogt' if op == 'max' else 'olt'} {kind} {a}, {b}")
            best = self.put(f"select {flag} {wins}, {kind} {a}, {kind} {b}")
            if any(fixed):
                return best
            best = self.put(f"freeze {kind} {best}")  # or LLVM would merge the choices, and lose the instruction
            return self.put(f"select {flag} {self.put(f'fcmp uno {kind} {a}, {a}')}, {kind} {a}, {kind} {best}")
        if op in INTRINSICS:
            return self.call(
                f"llvm.{INTRINSICS[op][column(dtype)]}.{suffix(dtype, lanes)}", kind, *((kind, a) for a in args)
            )
        assert dtype is F64, f"{op} of {dtype} was not expanded"
        return self.library(op.replace("arc", "a"), args, lanes)

    def dot(self, step: Assign) -> str:
        lanes, (a, b, total) = step.result.lanes, map(self.argument, step.args)
        name, element, count = dot_intrinsic(step.op, lanes)
        kind = vector_of(element, count)
        operands = [(kind, self.put(f"bitcast {' '.join(x)} to {kind}")) for x in (a, b)]
        if step.op == "dot_pairs":  # LLVM fuses the add where it can
            return self.put(f"add {' '.join(total)}, {self.call(name, total[0], *operands)}")
        return self.call(name, total[0], total, *operands)

    def library(self, name: str, args: list[str], lanes: int) -> str:
        if lanes == 1:
            return self.call(name, "double", *(("double", arg) for arg in args))
        kind, result = type_of(F64, lanes), "poison"
        for lane in range(lanes):
            value = self.library(name, [self.put(f"extractelement {kind} {arg}, i32 {lane}") for arg in args], 1)
            result = self.put(f"insertelement {kind} {result}, double {value}, i32 {lane}")
        return result

    def move(self, step: Assign) -> str:
        lanes, element = step.result.lanes, type_of(step.result.dtype)
        if step.op == "iota":
            return f"<{', '.join(f'{element} {lane}' for lane in range(lanes))}>"
        args = [self.argument(arg) for arg in step.args]
        if step.op == "any":
            return self.call(f"llvm.vector.reduce.or.{suffix(BOOL, lanes_of(step.args[0]))}", "i1", args[0])
        if step.op == "splat":
            kind = vector_of(element, lanes)
            first = self.put(f"insertelement {kind} poison, {' '.join(args[0])}, i32 0")
            return self.put(f"shufflevector {kind} {first}, {kind} poison, <{lanes} x i32> zeroinitializer")
        if lanes == 1:
            return self.put(f"extractelement {' '.join(args[0])}, i32 {step.order[0]}")
        order = ", ".join(f"i32 {lane}" for lane in step.order)
        return self.put(f"shufflevector {' '.join(args[0])}, {' '.join(args[1])}, <{lanes} x i32> <{order}>")

    def saturated(self, value: str, source: DType, target: DType, lanes: int) -> str:
        """Converts floats to integers. LLVM would take its own saturating conversion of a vector lane by lane."""
        old, new, flag = type_of(source, lanes), type_of(target, lanes), type_of(BOOL, lanes)
        result = self.put(f"fpto{'si' if target.kind == 'i' else 'ui'} {old} {value} to {new}")
        for test, limit, then in (
            ("ole", target.lowest, target.lowest),
            ("oge", target.highest, target.highest),
            ("uno", 0, 0),
        ):
            is_beyond = self.put(f"fcmp {test} {old} {value}, {constant(ex.const(limit, source), lanes)}")
            result = self.put(
                f"select {flag} {is_beyond}, {new} {constant(ex.const(then, target), lanes)}, {new} {result}"
            )
        return result

    def cast(self, op: str, value: str, source: DType, target: DType, lanes: int) -> str:
        old, new, half = type_of(source, lanes), type_of(target, lanes), vector_of("half", lanes)
        if op == "bitcast":
            return self.put(f"bitcast {old} {value} to {new}")
        if target is BOOL:
            return self.put(f"{BINARY['ne'][column(source)]} {old} {value}, zeroinitializer")
        if source.is_float and target.is_int and lanes > 1 and source in (F32, F64):
            return self.saturated(value, source, target, lanes)
        if source.is_float and target.is_int:
            name = (
                f"llvm.fpto{'si' if target.kind == 'i' else 'ui'}.sat.{suffix(target, lanes)}.{suffix(source, lanes)}"
            )
            return self.call(name, new, (old, value))
        if source is F16:
            value, old = self.put(f"bitcast {old} {value} to {half}"), half
        value = self.put(f"{conversion(source, target)} {old} {value} to {half if target is F16 else new}")
        return self.put(f"bitcast {half} {value} to {new}") if target is F16 else value


def _stored(dtype: DType) -> DType:
    return U8 if dtype is BOOL else dtype


def _entry(function: Function) -> str:
    """The function as its caller sees it: the arguments come in a table of 64-bit words."""
    direct = _FROM_POOL if function.kind == "kernel" else 0
    kinds = ["i64" if isinstance(parameter, Var) else "ptr" for parameter in function.parameters]
    packed = len(kinds) - direct
    head = ", ".join(["ptr %table", *(f"i64 %a{n}" for n in range(packed, len(kinds)))])
    name = f'internal void @"kernel.{function.name}"' if direct else f'void @"{function.name}"'
    lines = [f"define {name}({head}) #0 {{"]
    for n, kind in enumerate(kinds[:packed]):
        lines += [f"  %p{n} = getelementptr i64, ptr %table, i64 {n}", f"  %a{n} = load {kind}, ptr %p{n}"]
    passed = ", ".join(f"{kind} %a{n}" for n, kind in enumerate(kinds))
    return "\n".join([*lines, f'  call void @"{function.name}.body"({passed})', "  ret void", "}"])


def print_module(functions: Sequence[Function], title: str, vector_bits: int) -> str:
    declared: dict[str, str] = {}
    parts = [f"; {ascii(title)[1:-1]}"]
    for function in functions:
        notes = "".join(f"; {ascii(note)[1:-1]}\n" for note in function.notes)
        parts.append(notes + _FunctionPrinter(function, declared, vector_bits).text)
        if function.kind != "helper":
            parts.append(_entry(function))
    width = f'"min-legal-vector-width"="{vector_bits}" "prefer-vector-width"="{vector_bits}"'
    parts += ["\n".join(declared.values()), f'attributes #0 = {{ nounwind "no-builtins" {width} }}']
    return "\n\n".join(parts) + "\n"
