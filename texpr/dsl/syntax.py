"""Turns .tx text and type strings into syntax trees."""

import functools
import operator
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from lark import Lark, Token, Tree, UnexpectedCharacters, UnexpectedInput, UnexpectedToken
from lark.lark import PostLex

from texpr.errors import InvalidType, InvalidValue, ParseError
from texpr.ir import index as ix
from texpr.ir import limits
from texpr.ir.dtypes import dtype_of
from texpr.ir.index import Index
from texpr.ir.program import TensorType

Node = Tree[Any]

OPERATORS: dict[str, Callable[[Any, Any], Any]] = {
    **{"+": operator.add, "-": operator.sub, "*": operator.mul, "//": operator.floordiv, "%": operator.mod},
    **{"/": operator.truediv, "**": operator.pow, "@": operator.matmul},
    **{"&": operator.and_, "|": operator.or_, "^": operator.xor, "<<": operator.lshift, ">>": operator.rshift},
    **{"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge},
    **{"==": operator.eq, "!=": operator.ne},
}
_TOKEN_WORDS = {"NAME": "a name", "NUMBER": "a number", "_NL": "the end of the line", "$END": "the end of the text"}


class _JoinBracketedLines(PostLex):
    always_accept = ("_NL",)

    def process(self, stream: Iterator[Token]) -> Iterator[Token]:
        depth = 0
        for token in stream:
            depth += (token in ("(", "[")) - (token in (")", "]"))
            if token.type != "_NL" or depth <= 0:
                yield token


@functools.cache
def _parser() -> Lark:
    grammar = Path(__file__).with_name("grammar.lark").read_text()
    return Lark(grammar, parser="lalr", start=["file", "type"], postlex=_JoinBracketedLines(), propagate_positions=True)


def parse(text: str, start: str, origin: str) -> Node:
    if len(text) > limits.SOURCE:
        raise ParseError(f"{origin} has {len(text):,} characters, but text has at most {limits.SOURCE:,}")
    text = re.sub(r"\r\n?", "\n", text.removeprefix("\ufeff"))
    try:
        tree = _parser().parse(text, start=start)
    except UnexpectedInput as error:
        raise ParseError(_syntax_message(error, text, origin)) from None
    pending = [(tree, 0)]
    while pending:
        node, depth = pending.pop()
        if depth > limits.NESTING:
            raise ParseError(f"{origin}:{node.meta.line}: an expression nests more than {limits.NESTING} deep")
        children = [child for child in node.children if isinstance(child, Tree) and child.children]
        # The left side of `a + b + c` is followed by a loop, so a sum may have any length.
        pending += [(child, depth + (n > 0 or node.data != "binary")) for n, child in enumerate(children)]
    return tree


def terms_of(node: Node) -> tuple[Node, list[tuple[str, Node]]]:
    """The first operand of a chain of binary operators, and each later one with its symbol."""
    later = []
    while node.data == "binary":
        node, symbol, right = node.children
        later.append((symbol_of(symbol), right))
    return node, later[::-1]


def _syntax_message(error: UnexpectedInput, text: str, origin: str) -> str:
    line, column = error.line, error.column
    if isinstance(error, UnexpectedToken):
        found = _TOKEN_WORDS[error.token.type] if error.token.type in ("_NL", "$END") else repr(str(error.token))
        problem = f"did not expect {found}"
        if error.token.type == "$END":
            line, column = error.token.end_line or 1, error.token.end_column or 1
        patterns = {terminal.name: terminal.pattern.value for terminal in _parser().terminals}
        wanted = sorted(error.accepts or error.expected)
        closers = [name for name in wanted if patterns.get(name) in (")", "]")]
        wanted = closers or [name for name in wanted if name not in ("QUOTED", "STRING", "_REQUIRE")]
        if error.token in ("and", "or", "not"):
            problem += "; write & | or ~, with brackets around comparisons"
        elif len(wanted) <= 4:
            problem += "; expected " + " or ".join(_TOKEN_WORDS.get(n) or repr(patterns[n]) for n in wanted)
    else:
        assert isinstance(error, UnexpectedCharacters)
        problem = f"did not expect {error.char!r}"
    source = [*text.split("\n"), ""][line - 1]
    caret = re.sub(r"[^\t]", " ", source[: column - 1]) + "^"
    return f"{origin}:{line}:{column}: syntax error: {problem}\n  {source}\n  {caret}"


def name_of(node: Node) -> str:
    text = str(node.children[0])
    if not text.startswith("`"):
        return text
    return re.sub(r"\\(.)", lambda match: {"n": "\n", "r": "\r"}.get(match[1], match[1]), text[1:-1])


def symbol_of(node: Node) -> str:
    return str(node.children[0])


def dim_of(node: Node) -> Index:
    if node.data == "name":
        return ix.index(ix.dim(name_of(node)))
    if node.data == "number" and symbol_of(node).isdigit() and len(symbol_of(node)) < 100:
        return ix.index(int(symbol_of(node)))
    if node.data == "call" and len(node.children) == 3 and node.children[0].data == "name":
        function, a, b = node.children
        if name_of(function) in ("minimum", "maximum"):
            return ix.call(name_of(function)[:3], dim_of(a), dim_of(b))
    if node.data == "unary" and symbol_of(node) == "-":
        return -dim_of(node.children[1])
    first, later = terms_of(node)
    if later and all(symbol in ("+", "-", "*", "//", "%") for symbol, _ in later):
        return functools.reduce(lambda x, term: ix.index(OPERATORS[term[0]](x, dim_of(term[1]))), later, dim_of(first))
    raise InvalidValue("a dim is a whole number, a name, or those joined by + - * // %, minimum and maximum")


def type_of(node: Node) -> TensorType:
    qualifier, dtype, shape = node.children
    if qualifier not in (None, "inout"):
        raise InvalidValue(f"only inout may stand before a dtype, not {qualifier}")
    sizes = () if shape is None else tuple(map(dim_of, shape.children))
    if any(size.const is not None and size.const < 0 for size in sizes):
        raise InvalidValue(f"the shape {list(sizes)} has a negative size")
    return TensorType(dtype_of(str(dtype)), sizes, qualifier is not None)


def parse_type(text: Any, name: str) -> TensorType:
    if not isinstance(text, str):
        raise InvalidType(f'the type of {name} must be text such as "f32[B, H]", not {text!r}')
    return type_of(parse(text.strip(), "type", f"the type of {name}"))
