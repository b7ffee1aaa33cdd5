"""What several commands do alike."""

import json
from typing import Annotated, Any

import typer

from texpr.api import load
from texpr.cli import options as opt
from texpr.ir.program import Program

NoNative = Annotated[bool, typer.Option("--no-native", help="Leave out the machine code of a .txm file.")]


def is_saved(file: str) -> bool:
    return file.lower().endswith(".txm")


def programs(file: str | None, *settings: list[str] | None, every: bool = False, native: bool = False) -> list[Program]:
    """As `options.programs`. Only a command that runs a saved module has any use for its `native` code."""
    types, dims, params = settings
    if file and (is_saved(file) or is_saved(file.rpartition(":")[0])):
        saved: Any = load(file, native=native)
        return opt.programs(saved, types, dims, params)
    return opt.programs(file, types, dims, params, every)


def print_json(value: Any) -> None:
    print(json.dumps(value, indent=2))
