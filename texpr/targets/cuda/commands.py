"""Scripts of calls to the CUDA driver, which commands.ll runs in one foreign call.

A script never changes. All that does is in a table of 64-bit words, from which it takes its arguments.
"""

import ctypes
import functools
import itertools
import struct
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from texpr.targets.cuda import driver

# Every table starts with a word of 0, the address of the row that a command's values are laid in, and its own address.
ZERO, ROW, TABLE = range(FIRST_FREE := 3)
_ARGUMENTS = 12  # that every function is called with, which is as many as cuTensorMapEncodeTiled takes
_HELPERS = ("texpr.store", "texpr.stop", "texpr.check_arrays")
_FAST_CALL = 0x80  # METH_FASTCALL

# Takes a table's address, a finished script, and any words to set first, from FIRST_FREE on. Returns a status.
Run = Callable[..., int]


class Operand(NamedTuple):
    """The sum of two words of the table and a constant."""

    word: int = ZERO
    other: int = ZERO
    constant: int = 0


Value = Operand | int
Argument = Value | Sequence["Argument"]  # a sequence is laid out as words, and its address is passed
Script = list[int]


def address_of(word: int) -> Operand:
    return Operand(TABLE, constant=8 * word)


def pair(low: int, high: int) -> int:
    """Returns the word that holds two 32-bit fields of a structure."""
    return low | high << 32


class _MethodDefinition(ctypes.Structure):
    """Python's PyMethodDef."""

    _fields_ = (
        ("name", ctypes.c_char_p),
        ("function", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("documentation", ctypes.c_char_p),
    )


@functools.cache
def _native() -> tuple[Any, Run]:
    """Returns the addresses of the functions of commands.ll, and the one that runs a script."""
    from texpr.targets import linker  # a program that only prints its source does not start LLVM

    with linker.lock:
        code = linker.assembled(Path(__file__).with_name("commands.ll").read_text())
        library = linker.link_for_ever(code, ["texpr.run", *_HELPERS])
    definition = _MethodDefinition(b"run_script", library["texpr.run"], _FAST_CALL, None)
    make = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)
    # The definition is also the function's `self`, which keeps it in memory.
    return library, make(("PyCFunction_NewEx", ctypes.pythonapi))(ctypes.addressof(definition), definition, None)


class Commands:
    """Writes scripts that call one library. It notes how long a row they need."""

    def __init__(self) -> None:
        self._driver, self.row_words = driver.library(), _ARGUMENTS
        self._helpers, self.run = _native()

    def call(self, function: str, *arguments: Argument) -> Script:
        """Returns a command that calls a function of the driver or of commands.ll."""
        row = list(arguments)
        for place, argument in enumerate(row):  # which grows as it is walked
            if not isinstance(argument, Operand | int):
                row[place] = Operand(ROW, constant=8 * len(row))
                row += argument
        self.row_words = max(self.row_words, len(row))
        if function in _HELPERS:
            return _command(self._helpers[function], row)
        return _command(ctypes.cast(getattr(self._driver, function), ctypes.c_void_p).value or 0, row)


def _command(function: int, values: Sequence[Any]) -> Script:
    operands = (value if isinstance(value, Operand) else Operand(constant=value) for value in values)
    return [function, len(values), *itertools.chain.from_iterable(operands)]


def if_different(a: Value, b: Value, body: Script, otherwise: Script | None = None) -> Script:
    if otherwise:
        body = body + _command(0, [0, 0, len(otherwise)])
    return _command(0, [a, b, len(body)]) + body + (otherwise or [])


def until_equal(body: Script, a: Value, b: Value) -> Script:
    """Returns a script that runs `body`, and then again until two values are equal."""
    jump = len(_command(0, [0, 0, 0]))
    return body + if_different(a, b, _command(0, [0, 0, -len(body) - 2 * jump]))


def if_set(word: int, body: Script, otherwise: Script | None = None) -> Script:
    """Returns a script that runs `body` unless a word is 0."""
    return if_different(Operand(word), 0, body, otherwise)


def finished(script: Script) -> bytes:
    return struct.pack(f"{len(script) + 2}q", *script, 0, 0)
