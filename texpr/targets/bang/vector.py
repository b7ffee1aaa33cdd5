"""A formula over a tile of rows and columns as BANG intrinsics: one call for each operation."""

import collections
from collections.abc import Sequence
from dataclasses import dataclass

from texpr.codegen import loop
from texpr.codegen.loop import Operand
from texpr.codegen.maps import Lowering
from texpr.codegen.tile import Buffer, buffer, buffer_of, shifted
from texpr.codegen.vectorize import Emitter
from texpr.ir import expr as ex
from texpr.ir import index as ix
from texpr.ir.dtypes import BF16, BOOL, F16, F32, I8, I16, I32, U8, DType
from texpr.ir.expr import Const, Expr, Load, Op
from texpr.ir.index import Index, Var

_NATIVE = {
    "abs": "abs",
    "sqrt": "sqrt",
    "rsqrt": "rsqrt",
    "exp2": "pow2",
    "log2": "log2",
    "floor": "floor",
    "not": "not",
}
_LIBRARY = {name: f"__cn_vector_{name}_f32" for name in ("exp", "log", "tanh", "erf", "sin", "cos", "ceil", "pow")}
_LIBRARY["div"] = "__cn_vector_div_f32_rn"  # a multiply by __bang_recip can overflow, and is not rounded right
_PAIRWISE = {"max": "maxequal", "min": "minequal", **{n: n for n in ("and", "or", "xor", "lt", "le", "eq")}}
# The conversion, and whether it takes a power-of-two scale.
_TO_FLOAT = {
    **{F16: ("half2float", False), BF16: ("bfloat162float", False), U8: ("uchar2float", False)},
    **{I32: ("int322float_rn", True), I16: ("int162float", True), I8: ("int82float", True)},
}
_FROM_FLOAT = {F16: "float2half_rn", BF16: "float2bfloat16_rn", BOOL: "float2uchar_tz"}


class NoIntrinsic(Exception):
    """Says why a map must run as a scalar loop."""


@dataclass(frozen=True)
class Tile:
    """Dense values in NRAM, which vary along `axes`. A condition is held as 0.0 or 1.0."""

    address: Load
    axes: tuple[Var, ...]

    @property
    def count(self) -> Index:
        return ix.product(axis.size for axis in self.axes)


class TileEvaluator:
    """`axes` is a tile's columns, or its rows and columns."""

    def __init__(self, lowering: Lowering, temporaries: Sequence[Buffer], axes: Sequence[Var]) -> None:
        self.lowering, self.builder, self.axes = lowering, lowering.builder, tuple(axes)
        self.free = list(reversed(temporaries))
        self.emitter = Emitter(lowering.context)
        self.held: collections.Counter[Buffer] = collections.Counter()
        self.views: dict[Buffer, Buffer] = {}
        self.scratch: list[Buffer] = []
        self.target: Tile | None = None  # where the next result of that shape should go

    def evaluate(self, root: Expr, into: Tile | None = None) -> Tile:
        """The value at every point, in `into` if that is given."""
        nodes = self._varying(root)
        uses = collections.Counter(operand for node in nodes for operand in _operands(node))
        values: dict[Expr, Tile | Operand] = {}
        for node in nodes:
            args = [values[arg] if arg in values else self._scalar(arg) for arg in _operands(node)]
            self.target = into if node is root else None
            values[node] = result = self._read(node) if isinstance(node, Load) else self._apply(node, args)
            self.held[self._owner(result)] += uses[node] + (node is root)
            self.held.subtract(self._owner(arg) for arg in args if isinstance(arg, Tile))
            self.free += [temporary for temporary in reversed(self.scratch) if not self.held[temporary]]
            self.scratch = [temporary for temporary in self.scratch if self.held[temporary]]
        self.target = into
        result = self._spread(values[root] if nodes else self._scalar(root), self.axes)
        if into is not None and result.address is not into.address:
            self.builder.call(
                "__memcpy", into.address, result.address, into.count * into.address.dtype.size, "NRAM2NRAM"
            )
        return into or result

    def _owner(self, tile: Tile) -> Buffer:
        return self.views.get(buffer_of(tile.address), buffer_of(tile.address))

    def spare(self) -> Load:
        return self._new(self.axes).address

    def _varying(self, root: Expr) -> list[Expr]:
        fixed = {node for node in ex.walk(root) if node.free.isdisjoint(self.axes)}
        nodes = list(ex.walk(root, scopes=False, done=fixed))
        for node in nodes:
            if not isinstance(node, Load | Op) or node.scoped() or (isinstance(node, Load) and node.operands()):
                raise NoIntrinsic("it uses an index as a value, a condition on a read, or a subscript from data")
        return nodes

    def _scalar(self, e: Expr) -> Operand:
        return self.emitter.value(self.lowering.expanded(ex.cast(e, F32) if e.dtype is BOOL else e))

    def _new(self, axes: Sequence[Var], final: bool = False) -> Tile:
        if final and self.target is not None and self.target.axes == tuple(axes) and self.target.address.dtype is F32:
            return self.target
        if not self.free:
            raise NoIntrinsic("it needs more temporaries than were set aside")
        self.scratch.append(self.free.pop())
        return Tile(self.scratch[-1].at(0), tuple(axes))

    def _viewed(self, tile: Tile, dtype: DType) -> Load:
        if tile.address.dtype is dtype:
            return tile.address
        source = buffer_of(tile.address)
        view = buffer(f"{source.name}.{dtype}", dtype, 0, local=True)
        self.builder.emit(loop.Place(view, source, tile.address.subscripts[0] * source.dtype.size))
        self.views[view] = source
        return view.at(0)

    def _read(self, node: Load) -> Tile:
        offset, axes = node.subscripts[0], tuple(axis for axis in self.axes if axis in node.free)
        strides = [offset.stride(axis) for axis in axes]
        if not buffer_of(node).local or node.dtype.size > 4 or None in strides or strides[-1] is not ix.ONE:
            raise NoIntrinsic(f"no vector instruction reads {node.stage.name} as {node.dtype} in that order")
        tile = Tile(buffer_of(node).at(self.emitter.index(ex.substitute_index(offset, dict.fromkeys(axes, 0)))), axes)
        if len(axes) == 2 and strides[0] is not axes[1].size:
            assert strides[0] is not None
            if node.dtype is not F32:
                raise NoIntrinsic(f"the rows of {node.stage.name} are not dense")
            dense, width = self._new(axes, final=True), axes[1].size * 4
            self.builder.call(
                "__memcpy", dense.address, tile.address, width, "NRAM2NRAM", width, strides[0] * 4, axes[0].size - 1
            )
            return dense
        return self._widened(tile, U8) if node.dtype is BOOL else tile

    def _widened(self, tile: Tile, dtype: DType) -> Tile:
        name, scaled = _TO_FLOAT[dtype]
        result = self._new(tile.axes, final=True)
        self.builder.call(f"__bang_{name}", result.address, self._viewed(tile, dtype), tile.count, *[ix.ZERO] * scaled)
        return result

    def _spread(self, value: Tile | Operand, axes: tuple[Var, ...]) -> Tile:
        """A value broadcast to `axes`."""
        if isinstance(value, Tile) and value.axes == axes:
            return value
        dtype = value.address.dtype if isinstance(value, Tile) else loop.dtype_of(value)
        if dtype is not F32:
            raise NoIntrinsic(f"it broadcasts {dtype} values")
        builder, result = self.builder, self._new(axes, final=True)
        if not isinstance(value, Tile):
            builder.call("__bang_write_value", result.address, result.count, value)
        elif value.axes[0] is axes[1]:
            width = value.count * 4
            builder.call(
                "__memcpy", result.address, value.address, width, "NRAM2NRAM", width, ix.ZERO, axes[0].size - 1
            )
        else:
            with builder.loop(row := Var("row"), 0, axes[0].size):
                each = builder.read(shifted(value.address, ix.index(row)))
                builder.call("__bang_write_value", shifted(result.address, row * axes[1].size), axes[1].size, each)
        return result

    def _apply(self, node: Expr, args: list[Tile | Operand]) -> Tile:
        assert isinstance(node, Op)
        axes, op = tuple(axis for axis in self.axes if axis in node.free), node.op
        if op == "cast":
            assert isinstance(args[0], Tile)
            return self._cast(args[0], node.args[0].dtype, node.dtype)
        if node.args[-1].dtype not in (F32, BOOL):
            raise NoIntrinsic(f"it computes in {node.args[-1].dtype}")
        target, self.target = self.target, None  # steps on the way to a result must not use its place
        if op in ("neg", "add", "sub", "mul"):
            return self._arithmetic(op, args, axes, target)
        if op in ("max", "min") and isinstance(bound := args[1], Const) and bound.value == bound.value:
            return self._call(f"__bang_{op}eq_scalar", [self._spread(args[0], axes), bound], axes, target)
        if op == "div" and isinstance(args[0], Const) and args[0].value == 1:
            return self._call("__bang_recip", args[1:], axes, target)
        if op in ("lt", "le", "eq") and not isinstance(args[1], Tile):
            return self._call(f"__bang_{op}_scalar", args, axes, target)
        tiles = [self._spread(arg, axes) for arg in args]
        if op == "select":
            return self._select(*tiles)
        if op == "ne":  # __bang_ne is false for NaN
            return self._call("__bang_not", [self._call("__bang_eq", tiles, axes)], axes, target)
        if op in ("max", "min"):  # these keep a NaN of the first operand only
            best = self._call(f"__bang_{_PAIRWISE[op]}", tiles, axes)
            return self._select(self._call("__bang_eq", [tiles[1]] * 2, axes), best, tiles[1])
        if op not in {*_NATIVE, *_PAIRWISE, *_LIBRARY}:
            raise NoIntrinsic(f"there is no vector {op}")
        return self._call(_LIBRARY.get(op) or f"__bang_{(_NATIVE | _PAIRWISE)[op]}", tiles, axes, target)

    def _call(
        self, name: str, args: Sequence[Tile | Operand], axes: tuple[Var, ...], target: Tile | None = None
    ) -> Tile:
        self.target = target
        result = self._new(axes, final=True)
        self.target = None
        operands = [result.address, *(arg.address if isinstance(arg, Tile) else arg for arg in args)]
        self.builder.call(name, *([result.count, *operands] if name.startswith("__cn") else [*operands, result.count]))
        return result

    def _arithmetic(self, op: str, args: list[Tile | Operand], axes: tuple[Var, ...], target: Tile | None) -> Tile:
        builder, minus = self.builder, ex.const(-1, F32)
        if op == "neg":
            return self._call("__bang_mul_scalar", [args[0], minus], axes, target)
        a, b = args
        if not (isinstance(a, Tile) and a.axes == axes) and isinstance(b, Tile) and b.axes == axes:
            a, b, op = (self._call("__bang_mul_scalar", [b, minus], axes), a, "add") if op == "sub" else (b, a, op)
        a = self._spread(a, axes)
        if not isinstance(b, Tile) or b.axes == axes:
            return self._call(f"__bang_{op}" if isinstance(b, Tile) else f"__bang_{op}_scalar", [a, b], axes, target)
        self.target = target
        result, columns = self._new(axes, final=True), axes[1].size
        if b.axes[0] is axes[1]:
            builder.call(f"__bang_cycle_{op}", result.address, a.address, b.address, result.count, columns)
        else:
            with builder.loop(row := Var("row"), 0, axes[0].size):
                rows = [shifted(tile.address, row * columns) for tile in (result, a)]
                builder.call(f"__bang_{op}_scalar", *rows, builder.read(shifted(b.address, ix.index(row))), columns)
        return result

    def _select(self, condition: Tile, yes: Tile, no: Tile) -> Tile:
        """Multiplies the bit patterns by 0 and 1 as integers, which is exact for infinities and NaN too."""
        call, count, result = self.builder.call, condition.count, self._new(condition.axes)
        chosen, mask = self._viewed(result, I32), self._viewed(self._new(condition.axes), I32)
        call("__bang_float2int32_tz", mask, condition.address, count, ix.ZERO)
        call("__bang_mul", chosen, self._viewed(yes, I32), mask, count)
        call("__bang_not", mask, mask, count)
        call("__bang_mul", mask, self._viewed(no, I32), mask, count)
        call("__bang_add", chosen, chosen, mask, count)
        return result

    def _cast(self, tile: Tile, source: DType, dtype: DType) -> Tile:
        if dtype is F32 and (source is BOOL or source in _TO_FLOAT):
            return tile if source is BOOL else self._widened(tile, source)
        if source is F32 and dtype in (F16, BF16):
            narrow = Tile(self._viewed(self._new(tile.axes), dtype), tile.axes)
            self.builder.call(f"__bang_{_FROM_FLOAT[dtype]}", narrow.address, tile.address, tile.count)
            return narrow
        if source is not F32 or dtype is not BOOL:
            raise NoIntrinsic(f"there is no vector conversion from {source} to {dtype}")
        is_zero = self._call("__bang_eq_scalar", [tile, ex.const(0, F32)], tile.axes)
        return self._call("__bang_not", [is_zero], tile.axes)

    def store(self, value: Expr, out: Tile) -> None:
        dtype = out.address.dtype
        narrows = isinstance(value, Op) and value.op == "cast" and value.args[0].dtype is F32
        if dtype is F32:
            reads_out = any(read.stage is out.address.stage for read in ex.loads(value))
            result = self.evaluate(value, None if reads_out else out)
            if reads_out:
                self.builder.call("__memcpy", out.address, result.address, out.count * 4, "NRAM2NRAM")
        elif dtype is BOOL or (dtype in _FROM_FLOAT and narrows):
            result = self.evaluate(value if dtype is BOOL else value.operands()[0])
            place = self._viewed(out, U8 if dtype is BOOL else dtype)
            self.builder.call(f"__bang_{_FROM_FLOAT[dtype]}", place, result.address, out.count)
        else:
            raise NoIntrinsic(f"it computes in {dtype}")


def _operands(node: Expr) -> tuple[Expr, ...]:
    return node.args if isinstance(node, Op) else ()
