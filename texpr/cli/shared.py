"""What several commands do alike."""

import json
import random
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from texpr.api import load
from texpr.cli import options as opt
from texpr.errors import InvalidValue, Unsupported
from texpr.ir.program import Program
from texpr.pipeline import build
from texpr.runtime import samples
from texpr.runtime.sections import write_atomically
from texpr.targets import registry
from texpr.targets.registry import Options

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


def workload(
    file: str, target: str, inputs: list[str] | None, *settings: list[str] | None
) -> tuple[Program, dict[str, Any]]:
    """A program and inputs to time it on. --dim only sizes those, so the code is what a user's compile would give."""
    if registry.find(target).load is None:
        raise Unsupported(f"only cpu can be timed so far, not {target}; a simulator's speed says nothing of a card's")
    types, dims, params = settings
    (program,), (sized,) = (programs(file, types, fixed, params) for fixed in (None, dims))
    given, known = opt.read_inputs(sized, inputs)
    sizes = samples.complete_dims(sized, known, samples.typical_dims(sized, known), random.Random(0))
    values, _ = samples.random_inputs(sized, sizes, given, build(program, target, Options()).run)
    if drawn := [f"{name}{list(values[name].shape)}" for name in values if name not in given]:
        print(f"random inputs: {', '.join(drawn)}", file=sys.stderr)
    return program, values


def write(path: Path, data: bytes) -> None:
    try:
        write_atomically(path.resolve(), [data])
    except OSError as error:
        raise InvalidValue(f"cannot write {path}: {error.strerror}") from None


def print_json(value: Any) -> None:
    print(json.dumps(value, indent=2))
