"""Spelling things in C++, and filling in the templates."""

import re
from collections.abc import Iterable
from pathlib import Path

_TEMPLATES = Path(__file__).with_name("templates")
_SECTION = re.compile(r"^@(IF|UNLESS) ([A-Z_]+)@\n(.*?)^@END@\n", re.MULTILINE | re.DOTALL)


def fill(template: str, /, **values: object) -> str:
    """A template with each @KEY@ replaced. What is put in is not searched again.

    The lines from `@IF KEY@`, or `@UNLESS KEY@`, to `@END@` are kept or dropped first. These do not nest.
    """
    text = (_TEMPLATES / template).read_text(encoding="utf-8")
    text = _SECTION.sub(lambda match: match[3] * (bool(values[match[2]]) == (match[1] == "IF")), text)
    return re.sub(r"@([A-Z_]+)@", lambda match: str(values[match[1]]), text)


def string(text: str) -> str:
    """Any text as a string literal, in UTF-8."""
    encoded = text.encode(errors="backslashreplace").replace(b"\0", b"\\0")
    return '"' + "".join(chr(b) if 32 <= b < 127 and chr(b) not in '"\\?' else f"\\{b:03o}" for b in encoded) + '"'


def table(kind: str, name: str, items: Iterable[object]) -> str:
    rows = [f"    {item},\n" for item in items]
    body = f"{{{{\n{''.join(rows)}}}}}" if rows else "{}"
    return f"constexpr std::array<{kind}, {len(rows)}> {name} = {body};"
