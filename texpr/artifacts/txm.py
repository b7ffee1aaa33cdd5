"""Saved modules. docs/deployment.md gives the format, which every later release must read."""

import dataclasses
import itertools
import struct
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO

from texpr import ranks
from texpr.artifacts import snapshot
from texpr.dsl.bounds import rechecked
from texpr.errors import InvalidValue, ParseError, Unsupported
from texpr.ir.dtypes import Array
from texpr.ir.program import Program
from texpr.runtime.backend import Backend
from texpr.store.drafts import write_atomically
from texpr.store.encoding import decode, encode
from texpr.store.sections import Damaged, Section, read_section
from texpr.targets.registry import Options

MAGIC = b"\x89TXM\r\n\x1a\n"  # which a transfer as text would change
VERSION = 3  # raised with each new kind of node or operation, so that an older texpr knows why it cannot read a file
_PREAMBLE = struct.Struct("<8sI")
_OF_THE_HOST = ("simulate", "threads")  # options that say how to run here, and are therefore not saved


@dataclass(frozen=True)
class Shortcut:
    key: str
    snapshot: Section
    lent: Sequence[Array]


@dataclass(eq=False)
class SavedProgram(Program):
    """A program with the rest of its file. A pass that makes another program from it leaves that behind."""

    options: dict[str, Any] = field(init=False, default_factory=dict)
    shortcut: Shortcut | None = field(init=False, default=None)


def _fields(program: Program) -> list[Any]:
    return [getattr(program, part.name) for part in dataclasses.fields(Program) if part.init]


def with_file(program: Program, options: dict[str, Any], shortcut: Shortcut | None = None) -> SavedProgram:
    saved = SavedProgram(*_fields(program))
    saved.options, saved.shortcut = options, shortcut
    return saved


def without_file(program: Program, options: Options) -> tuple[Program, Options]:
    """The plain program, and the options that it was saved with wherever `options` has a default."""
    if not isinstance(program, SavedProgram):
        return program, options
    return Program(*_fields(program)), Options(**program.options | _chosen(options))


def _chosen(options: Options) -> dict[str, Any]:
    return {name: value for name, value in vars(options).items() if value != getattr(Options(), name)}


def write(program: Program, target: str, options: Options, backend: Backend | None, path: Path) -> None:
    """The file also holds a snapshot of `backend`, if there is one."""
    if path.suffix.lower() != ".txm":
        raise InvalidValue(f"cannot save to {path}: the name must end in .txm")
    kept = {name: value for name, value in _chosen(options).items() if name not in _OF_THE_HOST}
    portable, key = encode((program, kept)), snapshot.key(target, options) if backend else None
    taken = snapshot.take(program, backend, portable.arrays) if backend and key else None
    head = {"ranks": ranks.count() if program.collective else None, "native": key if taken else None, "checked": True}
    sections = [Section(head), portable, *([taken] if taken else [])]
    pieces = itertools.chain([_PREAMBLE.pack(MAGIC, VERSION)], *(section.pieces() for section in sections))
    try:
        write_atomically(path.resolve(), pieces, durable=True)
    except OSError as error:
        raise InvalidValue(f"cannot save to {path}: {error.strerror or error}") from None


def read(path: Path, native: bool) -> SavedProgram:
    """Without `native`, the section that holds machine code is not even read."""
    try:
        with path.open("rb") as file:
            return _read(file, path, native)
    except Damaged as error:
        raise ParseError(f"{path} is damaged: {error}") from None
    except OSError as error:
        raise InvalidValue(f"cannot read {path}: {error.strerror or error}") from None


def _read(file: BinaryIO, path: Path, native: bool) -> SavedProgram:
    magic, version = _PREAMBLE.unpack(file.read(_PREAMBLE.size).ljust(_PREAMBLE.size, b"\0"))
    if magic != MAGIC or not version:
        hint = "; it is a Git LFS pointer, so run `git lfs pull`" if magic == b"version " else ""
        raise ParseError(f"{path} is not a saved module{hint}")
    if version > VERSION:
        raise Unsupported(f"{path} has format version {version}, but this texpr reads up to {VERSION}; upgrade it")
    head = read_section(file).document
    match head, decode(read_section(file)):
        case {"ranks": int() | None as count, "native": str() | None as key}, [
            [Program() as program, dict(kept)],
            lent,
        ]:
            pass
        case _:
            raise Damaged("it holds no program")
    for name, value in kept.items():
        if name not in vars(Options()) or name in _OF_THE_HOST:
            raise Unsupported(f"{path} was saved with the option {name}, which this texpr cannot take; upgrade it")
        if type(value) is not type(default := getattr(Options(), name)) and default is not None:
            raise Damaged(f"the option {name} is {value!r}")
    try:
        Options(**kept)
    except (TypeError, ValueError) as error:
        raise Damaged(f"its options are not valid ({error})") from None
    if count is not None and count != ranks.count():
        raise InvalidValue(f"{path} exchanges data between {count} ranks, but there are {ranks.count()}")
    if not head.get("checked"):  # the first release did not check the reads of its own operators
        program = rechecked(program, str(path))
    try:
        return with_file(program, kept, Shortcut(key, read_section(file), lent) if key and native else None)
    except Damaged as error:
        raise Damaged(f"in its native code, {error}; native=False (--no-native) loads it without that") from None
