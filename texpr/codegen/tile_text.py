"""Prints the tile IR, with each access taken apart into coordinates."""

from collections.abc import Iterator, Sequence

from texpr.codegen import tile
from texpr.codegen.buffers import Buffer, buffer_of, dense_strides
from texpr.codegen.channels import Acquire, LoadBox, Release, Signal
from texpr.codegen.spread import Spread, Step
from texpr.codegen.tile import Comment, Contract, Copy, For, If, Kernel, Let, Map, Statement, Sweep
from texpr.ir import expr as ex
from texpr.ir import index as ix
from texpr.ir.expr import Expr, Load, Reduce, Stage
from texpr.ir.index import Var
from texpr.ir.text import Names, Printer


class _Brief(Printer):
    def name(self, thing: Stage | Var) -> str:
        return thing.name.removesuffix(".tile")

    def expr(self, root: Expr, context: int = 0) -> str:
        return self.name(root.stage) if isinstance(root, Load) else super().expr(root, context)


def brief(op: Map | Contract) -> str:
    """Returns an operation without its subscripts, for a comment."""
    text = _Brief()
    if isinstance(op, Contract):
        return f"{text.expr(op.sums)} += {text.expr(op.a)} @ {text.expr(op.b)}"
    if isinstance(op, Copy) and isinstance(op.value, Load):
        return f"copy {op.value.stage.name} to {op.out.stage.name}"
    return f"{text.expr(op.out)} = {text.formula(op.value)}"


def _merged(source: Buffer, accesses: Sequence[Load]) -> Buffer:
    """Returns the buffer as its accesses see it: an axis that none of them uses has merged with the next."""
    coordinates = [source.coordinates(access.subscripts[0]) for access in accesses]
    shape, strides = list(source.shape), list(source.strides)
    for axis in reversed(range(len(shape) - 1)):
        if shape[axis + 1] is ix.ONE and strides[axis] is strides[axis + 1]:
            del shape[axis + 1], strides[axis + 1]
        elif coordinates and all(own[axis] is ix.ZERO for own in coordinates):
            if strides[axis] is shape[axis + 1] * strides[axis + 1]:
                shape[axis : axis + 2] = [shape[axis] * shape[axis + 1]]
                del strides[axis]
    return Buffer(source.name, source.dtype, tuple(shape), tuple(strides), source.space, source.layout)


class _KernelPrinter(Printer):
    def __init__(self, kernel: Kernel) -> None:
        super().__init__()
        self.kernel = kernel
        accesses: dict[Buffer, list[Load]] = {}
        for step in tile.statements(kernel.body):
            for access in (access for e in tile.formulas(step) for access in ex.loads(e)):
                accesses.setdefault(buffer_of(access), []).append(access)
        self.seen = {source: _merged(source, own) for source, own in accesses.items()}
        distinct = Names()
        own: list[Stage | Var] = [*kernel.parameters, *kernel.dims, *(let.var for let in kernel.sizes), *kernel.locals]
        self.names.update((thing, distinct.fresh(thing.name)) for thing in own)

    def name(self, thing: Stage | Var) -> str:
        return super().name(thing).strip("`")

    def expr(self, root: Expr, context: int = 0) -> str:
        if not isinstance(root, Load):
            return super().expr(root, context)
        coordinates = self.seen[buffer_of(root)].coordinates(root.subscripts[0])
        return f"{self.name(root.stage)}[{self.indices(coordinates)}]"

    def declaration(self, declared: Buffer) -> str:
        seen, region = self.seen.get(declared, declared), self.kernel.regions.get(declared)
        parts = [f"{declared.space.value} {self.name(declared)}: {seen.dtype}[{self.indices(seen.shape)}]"]
        parts += [f"strides ({self.indices(seen.strides)})"] if seen.strides != dense_strides(seen.shape) else []
        parts += [str(seen.layout)] if seen.layout else []
        return ", ".join(parts + ([f"at byte {self.index(region.offset)}"] if region else []))

    def lines(self, body: Sequence[Statement], indent: str) -> Iterator[str]:
        for step in body:
            if isinstance(step, If) and step.condition is ex.TRUE:
                yield from self.lines(step.body, indent)
                continue
            yield indent + self.line(step)
            if isinstance(step, tile.Compound):
                yield from self.lines(step.body, indent + "  ")
            elif isinstance(step, tile.PanelContract) and step.epilogue is not None:
                yield from self.lines([If(step.last, [step.epilogue])], indent + "  ")
            elif isinstance(step, Spread):
                yield from (f"{indent}  {self._step(each)}" for each in step.steps)

    def _step(self, step: Step) -> str:
        value = self.formula(step.value)
        value = f"exp({value} - {self.expr(step.against)})" if step.against else value
        value += "" if step.where is ex.TRUE else f", if {self.formula(step.where)}"
        return f"{self.expr(step.out)} = " + (f"{step.combine}({value})" if step.combine else value)

    def line(self, step: Statement) -> str:
        match step:
            case Let(var, value):
                return f"{self.name(var)} = {self.index(value)}"
            case For():
                strided = f" from {self.index(step.start)} by {self.index(step.step)}" * (step.step is not ix.ONE)
                strided += ", one for each thread" * step.by_thread
                has_stages = step.stages > 1 or (not step.rings and any(isinstance(s, Contract) for s in step.body))
                return f"for {self.bind(step.var)}{strided}{f', stages={step.stages}' * has_stages}:"
            case If():
                return f"if {self.expr(step.condition)}:"
            case tile.Barrier():
                return "barrier"
            case Comment(text):
                return f"# {text}"
            case tile.Slot():
                return f"{self.name(step.tile)} = slot {self.index(step.number)} of {self.name(step.ring)}"
            case tile.Start():
                return "start:"
            case tile.Wait():
                return f"wait for {', '.join(map(self.name, step.tiles))}, pending={step.pending}"
            case tile.AwaitProducts():
                names = ", ".join(self.name(own.stage) for own in step.registers)
                return f"wait for {names or 'products'}, pending={step.pending}"
            case tile.Role():
                return "producer:" if step.is_producer else "consumers:"
            case Acquire(channel, slot):
                return f"{self.name(slot)} = acquire {channel.name}" + f", if {self.expr(step.only_if)}" * (
                    step.only_if is not ex.TRUE
                )
            case Release(channel, is_earlier):
                return f"release {channel.name}" + ", the slot before" * is_earlier
            case Signal():
                return "wait for the bulk stores"
            case tile.JoinTeam():
                return f"join {self.expr(step.out)} by {step.combine} in teams of {step.threads}"
            case LoadBox():
                box = f"{self.name(step.source)}[{self.indices(step.corner)}]"
                return f"load box {self.expr(step.out)} = {box}" + ", multicast" * step.is_multicast
            case Spread():
                shares = ", ".join(f"{self.bind(share.axis)} by {share}" for share in step.every_share)
                return f"spread[{shares}]{', in passes' * (not step.is_held)}:"
            case tile.Intrinsic():
                return f"call {step.name}({', '.join(map(self._argument, step.args))})"
            case tile.PanelContract():
                a, b, c = (f"{self.expr(x.start)}:{self.index(x.stride)}" for x in (step.a, step.b, step.c))
                return f"contract panels[{self.indices([step.m, step.n, step.k])}] {c} += {a} @ {b}"
        return self._operation(step, ", ".join(map(self.bind, step.loops)))

    def _operation(self, op: Map | Sweep | Contract | tile.Update, axes: str) -> str:
        if isinstance(op, Contract):
            first = "" if op.first is ex.FALSE else f", from 0 if {self.expr(op.first)}"
            product = f"{self.expr(op.sums)} += {self.expr(op.a)} * {self.expr(op.b)}"
            return f"contract[{axes}] {product}, on {op.unit}{first}" + ", in flight" * op.in_flight
        if isinstance(op, tile.Update):
            pairs = (f"{self.expr(out)} = {self.formula(value)}" for out, value in zip(op.targets, op.operands))
            return f"update[{axes}] {'; '.join(pairs)}"
        out, value = self.expr(op.out), self.formula(op.value)
        if isinstance(op, Sweep):
            return f"sweep[{axes}] {out} = {op.combine or 'in order'}[{', '.join(map(self.name, op.ordered))}]({value})"
        if not isinstance(op, Copy):
            return f"{'reduce' if ex.contains(op.value, Reduce) else 'map'}[{axes}] {out} = {value}"
        is_padded = any(extent is not axis.size for extent, axis in zip(op.padded, op.axes))
        guards = f", where {' and '.join(map(self.expr, op.guards))}" if op.guards else ""
        return f"copy[{axes}] {out} = {value}{guards}" + f", zeros up to [{self.indices(op.padded)}]" * is_padded

    def _argument(self, arg: tile.Argument) -> str:
        if isinstance(arg, tile.Pointer):
            return self.name(arg.at.stage) if arg.at.subscripts[0] is ix.ZERO else f"&{self.expr(arg.at)}"
        return arg if isinstance(arg, str) else self.expr(arg) if isinstance(arg, Expr) else self.index(arg)


def show(kernel: Kernel) -> str:
    text = _KernelPrinter(kernel)
    head = f"kernel {kernel.name}({', '.join([*map(text.name, kernel.parameters), *map(text.name, kernel.dims)])}):"
    parameters, own = ([f"  {text.declaration(each)}" for each in part] for part in (kernel.parameters, kernel.locals))
    own += [f"  {text.declaration(view)}, in boxes of {list(view.box)}" for view in kernel.maps]
    return "\n".join([head, *parameters, *text.lines(kernel.sizes, "  "), *own, *text.lines(kernel.body, "  ")])
