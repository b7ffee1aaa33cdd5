"""Gives .tx text its meaning, by calling the same builders as the Python form."""

import contextlib
import functools
import inspect
import json
import math
import operator
import re
from collections import ChainMap
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from texpr.dsl import build, constants, functions, loops, shapes, syntax, trace
from texpr.dsl.data_sizes import size_from
from texpr.dsl.definition import REQUIRED, Definition, Parameter
from texpr.dsl.scalar import Scalar, Value, scalar
from texpr.dsl.syntax import Node, name_of, symbol_of
from texpr.dsl.tensor import FromStart, Tensor, bitcast, tensor
from texpr.errors import InvalidType, InvalidValue, ParseError
from texpr.ir import dtypes, limits
from texpr.ir.index import Index
from texpr.ir.solve import solution_steps, solve

Library = Mapping[str, Callable[..., Any]]

_LITERALS = {"inf": math.inf, "nan": math.nan, "true": True, "false": False, "None": None}
_LITERALS |= {"True": True, "False": False}
_BUILDERS: Library = {
    **functions.BY_NAME,
    **build.REDUCTIONS,
    **{"scan": build.scan, "equal": build.equal, "from_start": FromStart, "size_from": size_from},
}
_LOOP_FORM = "a loop is `last, every = recur[t < N](h = start) -> (next_h, kept) { ... }`"
_ATTRIBUTES = ("T", "ndim", "dtype", "reshape", "transpose", "astype")
_UNARY: dict[str, Callable[[Any], Any]] = {"-": operator.neg, "+": operator.pos, "~": operator.invert}


class Source:
    """The ops of one text. They may call each other, and the functions of `library`."""

    def __init__(self, text: str, origin: str, folder: Path, library: Library) -> None:
        self.origin, self.folder, self.library = origin, folder, library
        tree = syntax.parse(text, "file", origin)
        self.lines = re.split(r"\r\n?|\n", text)
        self.ops: dict[str, Definition] = {}
        for node in tree.children:
            name = name_of(node.children[0])
            with trace.tracing(name), trace.at(self.place(node), None):
                if name in self.ops:
                    raise ParseError("an op of this name is already defined")
                parameters = tuple(self._parameter(child) for child in node.children[1:-2] if child is not None)
                outputs = tuple(map(name_of, node.children[-2].children))
                for names in ([p.name for p in parameters], outputs):
                    if len(set(names)) < len(names):
                        raise ParseError(f"a name stands twice in ({', '.join(names)})")
                steps = solution_steps([p.type.shape for p in parameters if p.type is not None])
                if twice := {step.dim.name for step in steps} & {p.name for p in parameters}:
                    raise ParseError(f"{min(twice)} is both a parameter and a dim")
            run = functools.partial(self._run, name, node)
            self.ops[name] = Definition(name, parameters, run, self.place(node), outputs)

    def line(self, node: Node) -> str:
        return self.lines[node.meta.line - 1].strip()

    def place(self, node: Node) -> str:
        return f"{self.origin}:{node.meta.line}"

    def _parameter(self, node: Node) -> Parameter:
        name, declared, default = node.children
        value = REQUIRED if default is None else _Scope(self, {}, ()).value(default)
        return Parameter(name_of(name), None if declared is None else syntax.type_of(declared), value)

    def _run(self, name: str, node: Node, arguments: dict[str, Any], callers: tuple[str, ...] = ()) -> Any:
        definition = self.ops[name]
        typed = [(p.type.shape, arguments[p.name].dims) for p in definition.parameters if p.type is not None]
        for p in definition.parameters:
            if p.type is not None and len(p.type.shape) != arguments[p.name].ndim:
                raise InvalidValue(f"{p.name} is declared with {len(p.type.shape)} axes, but is {arguments[p.name]!r}")
        dims = solve(solution_steps([shape for shape, _ in typed]), [actual for _, actual in typed])
        names = {var.name: scalar(value) if value.const is None else value.const for var, value in dims.items()}
        scope = _Scope(self, names | arguments, (*callers, name))
        outputs = definition.output_names or ()
        scope.replaceable = set(outputs) & arguments.keys()
        for statement in node.children[-1].children:
            scope.execute(statement)
        with trace.at(definition.place, None):
            if missing := [output for output in outputs if output not in scope.names]:
                raise InvalidValue(f"the output {missing[0]} is never defined")
        results = tuple(scope.names[output] for output in outputs)
        return results[0] if len(results) == 1 else results

    def call(self, name: str, callers: tuple[str, ...], *args: Any, **kwargs: Any) -> Any:
        if name in callers:
            raise InvalidValue(f"ops cannot be recursive: {' calls '.join((*callers, name))}")
        if len(callers) > limits.CALLS:
            raise InvalidValue(f"ops call each other more than {limits.CALLS} deep")
        op = self.ops[name]
        assert isinstance(op.build, functools.partial)
        nested = Definition(name, op.parameters, functools.partial(op.build, callers=callers), op.place)
        return nested.inline(op.bind(args, kwargs))


class _Scope:
    def __init__(self, source: Source, names: Any, callers: tuple[str, ...]) -> None:
        self.source, self.names, self.callers = source, names, callers
        self.replaceable: set[str] = set()  # inputs that are also outputs, and the states of a loop
        self.defining: str | None = None  # the tensor whose formula is being read

    def execute(self, statement: Node) -> None:
        if statement.data == "require":
            with trace.at(self.source.place(statement), None):
                condition = self.value(statement.children[0])
                if condition is False:
                    raise InvalidValue(f"`{self.source.line(statement)}` does not hold for the sizes that are fixed")
                build.require(condition)
            return
        targets, sources = (side.children for side in statement.children[:2])
        heads = [target.children[0] if target.data == "subscript" else target for target in targets]
        with trace.at(self.source.place(statement), None):
            if any(head.data != "name" for head in heads) or (heads != targets and len(targets + sources) > 2):
                raise ParseError("the left side must be one name with indices, or a list of names")
            names = [name_of(head) for head in heads]
            trace.current().stage_name = names[0]
            if statement.data == "loop":
                if heads != targets or len(sources) > 1:
                    raise ParseError(_LOOP_FORM)
                values = self._loop(names, sources[0], *statement.children[2:])
            elif heads != targets:
                self.defining = names[0]
                indices, sizes, formula = self._binder(targets[0], sources[0])
                values = [build.compute_named(indices, sizes, formula, names[0], "its range, as in [i < N]")]
            else:
                values = [self.value(source) for source in sources]
                if len(values) == 1 and len(names) > 1 and isinstance(values[0], tuple | list):
                    values = list(values[0])
            if len(values) != len(names):
                raise InvalidValue(f"{len(names)} names are given {len(values)} values")
            for name, value in zip(names, values):
                if name in self.names and name not in self.replaceable:
                    raise InvalidValue(f"{name} is already defined")
                self.replaceable.discard(name)
                self.names[name] = value
        self.defining = None

    def _inner(self, names: Mapping[str, Any]) -> "_Scope":
        inner = _Scope(self.source, ChainMap(dict(names), self.names), self.callers)
        inner.defining = self.defining
        return inner

    def _loop(self, targets: list[str], call: Node, outputs: Node, body: Node) -> list[Any]:
        """Builds `recur[t < N](h = h0) -> (next, kept) {...}`, or `repeat`, which also gives its number of steps."""
        head, *arguments = call.children if call.data == "call" else [call]
        kind = name_of(head.children[0]) if head.data == "subscript" and head.children[0].data == "name" else None
        counters, extents = self._indices(head) if kind in ("recur", "repeat") else ([], [])
        states = {name_of(a.children[0]): self.value(a.children[1]) for a in arguments if a.data == "keyword"}
        stops = kind == "repeat"
        if len(counters) != 1 or (extents[0] is None) != stops or len(arguments) != len(states) + stops:
            raise ParseError(_LOOP_FORM)
        if len(outputs.children) < len(states):
            raise InvalidValue(f"the loop has {len(states)} states, so `->` must name at least as many next values")

        def step(t: Index, state: list[Tensor]) -> list[Any]:
            scope = self._inner({counters[0]: scalar(t), **dict(zip(states, state))})
            scope.replaceable = set(states)
            for statement in body.children:
                scope.execute(statement)
            return list(map(scope.value, outputs.children))

        if stops:
            results, steps = loops.stopping_loop(step, list(states.values()), self.value(arguments[-1]), counters[0])
        else:
            extent = shapes.extent_of(extents[0], "the extent of a recurrence")
            results = loops.counted_loop(step, list(states.values()), extent, counters[0])
        for name, result in zip(targets, results):
            result.stage.name = name
        return [*results, *([scalar(steps)] if stops else [])]

    def _indices(self, head: Node) -> tuple[list[str], list[Any]]:
        """The names and extents in `[i, j < N]`."""
        names: list[str] = []
        sizes = []
        for item in head.children[1:]:
            bounded = item.data == "compare" and len(item.children) == 3 and symbol_of(item.children[1]) == "<"
            index = item.children[0] if bounded else item
            if index.data != "name":
                raise ParseError("an index is declared as `i` or as `i < extent`")
            name = name_of(index)
            if name in self.names or name in names:
                kind = "a tensor" if isinstance(self.names.get(name), Tensor) else "another name"
                raise InvalidValue(f"the index {name} shadows {kind}")
            names.append(name)
            sizes.append(self.value(item.children[2]) if bounded else None)
        return names, sizes

    def _binder(self, head: Node, body: Node) -> tuple[list[str], list[Any], Callable[..., Any]]:
        names, sizes = self._indices(head)
        return names, sizes, lambda *indices: self._inner(dict(zip(names, indices))).value(body)

    def value(self, node: Node | None) -> Any:
        return None if node is None else getattr(self, f"_{node.data}")(*node.children)

    def _name(self, token: str) -> Any:
        name = name_of(Node("name", [token]))
        if name in self.names:
            return self.names[name]
        if name in _LITERALS:
            return _LITERALS[name]
        with contextlib.suppress(InvalidType):
            return dtypes.dtype_of(name)
        if name == self.defining:
            raise InvalidValue(
                f"the formula of {name} reads {name} itself; for a value that follows from the one before it, "
                "write `last, every = recur[t < N](h = start) -> (h, h) { h = ... }`"
            )
        raise InvalidValue(f"{name} is not defined")

    def _number(self, token: str) -> int | float:
        return int(token) if token.isdigit() and len(token) < 100 else float(token)

    def _string(self, token: str) -> Any:
        try:
            return json.loads(token) if token[0] == '"' else token[1:-1]
        except ValueError as error:
            raise ParseError(f"the string {token} has a bad escape") from error

    def _sequence(self, *items: Node) -> list[Any]:
        return [self.value(item) for item in items]

    def _slice(self, *parts: Node | None) -> slice:
        return slice(*map(self.value, parts))

    def _ellipsis(self) -> Any:
        return ...

    def _keyword(self, name: Node, value: Node) -> None:
        raise ParseError(f"did not expect {name_of(name)}= here")

    def _unary(self, symbol: Node, operand: Node) -> Any:
        value = self.value(operand)
        return _UNARY[symbol_of(symbol)](scalar(value) if isinstance(value, bool) else value)

    def _binary(self, left: Node, symbol: Node, right: Node) -> Any:
        first, later = syntax.terms_of(left)
        result = self.value(first)
        for sign, term in [*later, (symbol_of(symbol), right)]:
            other = self.value(term)
            if sign in ("**", "<<") and isinstance(other, int) and other > 64:
                result = result if isinstance(result, Value) else scalar(result)  # not a huge Python integer
            result = syntax.OPERATORS[sign](result, other)
        return result

    def _compare(self, *parts: Node) -> Any:
        if any(part.data == "binary" and symbol_of(part.children[1]) in "&|^" for part in parts[2:-1:2]):
            raise ParseError("& | and ^ bind tighter than comparisons, which need brackets: (a < b) & (c < d)")
        values = [self.value(part) for part in parts[::2]]
        if len(values) == 2 and isinstance(values[1], Scalar):
            values[0] = values[0] if isinstance(values[0], Value) else scalar(values[0])  # keeps their order
        tests = (syntax.OPERATORS[symbol_of(s)](a, b) for a, s, b in zip(values, parts[1::2], values[1:]))
        return functools.reduce(operator.and_, tests)

    def _subscript(self, base: Node, *items: Node) -> Any:
        value, key = self.value(base), tuple(map(self.value, items))
        if isinstance(value, Scalar) and not key:
            return value
        return value[key if isinstance(value, Tensor) or len(key) != 1 else key[0]]

    def _attribute(self, base: Node, name: str) -> Any:
        value = self.value(base)
        if isinstance(value, Tensor) and name == "shape":
            return [scalar(extent) if extent.const is None else extent.const for extent in value.dims]
        if not isinstance(value, Value) or name not in _ATTRIBUTES or not hasattr(value, name):
            raise InvalidValue(f"{value!r} has no attribute {name}")
        return getattr(value, name)

    def _call(self, callee: Node, *arguments: Node) -> Any:
        if callee.data == "subscript" and callee.children[0].data == "name":
            return self._reduction(name_of(callee.children[0]), callee, arguments)
        name = name_of(callee) if callee.data == "name" else None
        if name not in self.source.ops or name in self.callers:
            if name == "let" and arguments:
                return self._let(arguments)
            if name == "constant":
                return self._constant(arguments)
            if name in ("cast", "bitcast") and len(arguments) == 2 and arguments[1].data == "name":
                word = name_of(arguments[1])
                bound = self.names.get(word, word)
                convert = functions.cast if name == "cast" else bitcast
                return convert(self.value(arguments[0]), word if isinstance(bound, Value) else bound)
        function = self._function(callee) if name is None else self._named_function(name)
        args = [self.value(argument) for argument in arguments if argument.data != "keyword"]
        keywords = {name_of(a.children[0]): self.value(a.children[1]) for a in arguments if a.data == "keyword"}
        return function(*args, **keywords)

    def _function(self, callee: Node) -> Any:
        if callee.data == "attribute" and callee.children[0].data == "name":
            owner, name = name_of(callee.children[0]), str(callee.children[1])
            if owner == "ops" and owner not in self.names and name in self.source.library:
                return self.source.library[name]
        function = self.value(callee)
        if not inspect.ismethod(function):
            raise InvalidType(f"{function!r} cannot be called")
        return function

    def _named_function(self, name: str) -> Any:
        # Inside `op softmax`, a call of softmax means the library's.
        if name in self.source.ops and (name not in self.callers or name not in {*_BUILDERS, *self.source.library}):
            return functools.partial(self.source.call, name, self.callers)
        if name not in _BUILDERS and name not in self.source.library:
            raise InvalidValue(f"there is no function or op called {name}")
        return _BUILDERS.get(name) or self.source.library[name]

    def _let(self, arguments: tuple[Node, ...]) -> Any:
        scope = self._inner({})
        for binding in arguments[:-1]:
            if binding.data != "keyword":
                raise ParseError("let takes name = value pairs, then one expression")
            scope.names[name_of(binding.children[0])] = scope.value(binding.children[1])
        return scope.value(arguments[-1])

    def _constant(self, arguments: tuple[Node, ...]) -> Tensor:
        declared = None
        if len(arguments) > 1 and arguments[-1].data in ("name", "subscript"):
            *rest, last = arguments
            head, *sizes = last.children if last.data == "subscript" else [last]
            shape = [syntax.dim_of(extent).const for extent in sizes] if last.data == "subscript" else None
            declared, arguments = (dtypes.dtype_of(name_of(head)), shape), tuple(rest)
        return constants.read([self.value(argument) for argument in arguments], declared, self.source.folder)

    def _reduction(self, name: str, head: Node, arguments: tuple[Node, ...]) -> Any:
        if name == "scatter":
            return self._scatter(head, arguments)
        if name not in build.REDUCTIONS:
            raise InvalidValue(f"{name}[...](...) is not a reduction; they are {', '.join(build.REDUCTIONS)}")
        if len(arguments) != 1:
            raise ParseError(f"{name}[...] takes one expression")
        return build.reduce_named(name, *self._binder(head, arguments[0]), "its range, as in [k < N]")

    def _scatter(self, head: Node, arguments: tuple[Node, ...]) -> Tensor:
        options = {name_of(a.children[0]): a.children[1] for a in arguments if a.data == "keyword"}
        plain = [a for a in arguments if a.data != "keyword"]
        is_repeated = len(plain) + len(options) < len(arguments)
        where, unordered = options.pop("where", None), options.pop("unordered", None)
        plain += options.values()  # the combiner may have any keyword
        if is_repeated or len(plain) not in (3, 4):
            raise ParseError(
                'a scatter is scatter[i](target, values[i], [places[i]]), with an optional "sum", where= and unordered='
            )
        names, sizes, formula = self._binder(head, plain[1])
        return build.scatter_named(
            tensor(self.value(plain[0])),
            names,
            sizes,
            formula,
            self._binder(head, plain[2])[2],
            self.value(plain[3]) if plain[3:] else None,
            None if where is None else self._binder(head, where)[2],
            unordered is not None and self.value(unordered),
        )
