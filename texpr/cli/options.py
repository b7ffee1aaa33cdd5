"""The options that commands share, and reading what they name."""

import ast
import os
import sys
import tempfile
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

from texpr.api import as_op, load_all
from texpr.errors import InvalidValue, MissingFile, ParseError
from texpr.graph.precision import rules_of
from texpr.ir import index as ix
from texpr.ir.dtypes import BF16, Array
from texpr.ir.index import Var
from texpr.ir.program import Program
from texpr.ir.solve import known_dims
from texpr.runtime.arguments import checked
from texpr.schedule.plan_file import read_plans
from texpr.targets.registry import Options

_FILE = "A .tx, .py, .onnx or .txm file. FILE:name chooses one of several ops."
File = Annotated[str, typer.Argument(help=_FILE, metavar="FILE")]
OptionalFile = Annotated[str | None, typer.Argument(help=f"{_FILE} By default, bundled examples.", metavar="[FILE]")]
Target = Annotated[
    str, typer.Option("--target", help="A target, with an optional machine: cpu, cpu:avx2, bang:mlu590.")
]
Simulate = Annotated[bool, typer.Option("--simulate", help="Run an accelerator's source here, under the simulator.")]
Types = Annotated[
    list[str] | None, typer.Option("--type", metavar="NAME=TYPE", help="Give or replace an input's type.")
]
Dims = Annotated[list[str] | None, typer.Option("--dim", metavar="NAME=SIZE", help="Fix a dim.")]
Params = Annotated[
    list[str] | None, typer.Option("--param", metavar="NAME=VALUE", help="Set a compile-time parameter.")
]
Inputs = Annotated[
    list[str] | None, typer.Option("--input", metavar="NAME=FILE", help="An input: .npy, .npz or a number.")
]
Precision = Annotated[
    list[str] | None,
    typer.Option("--precision", metavar="[PATTERN=]TYPE", help="Let contractions use bf16, f16 or i8. Later ones win."),
]
Plans = Annotated[Path | None, typer.Option("--plans", metavar="FILE", help="Plans that `texpr tune` wrote.")]
Threads = Annotated[int | None, typer.Option("--threads", help="CPU threads. By default, the usable cores.")]
Json = Annotated[bool, typer.Option("--json", help="Report as JSON.")]


def _pairs(flag: str, items: list[str] | None) -> dict[str, str]:
    pairs: dict[str, str] = {}
    for item in items or ():
        name, equals, value = (part.strip() for part in item.partition("="))
        if not equals or not name or not value:
            raise InvalidValue(f"{flag} takes NAME=VALUE, not {item!r}")
        if pairs.setdefault(name, value) != value:
            raise InvalidValue(f"{flag} gives {name} two values")
    return pairs


def _literal(text: str) -> Any:
    """A Python literal, or else the text itself."""
    try:
        return ast.literal_eval({"true": "True", "false": "False"}.get(text, text))
    except (ValueError, SyntaxError, TypeError):
        return float(text) if text.lstrip("+-") in ("inf", "nan") else text


def settings(simulate: bool, threads: int | None, precision: list[str] | None, plans: Path | None) -> Options:
    pairs = (item.rpartition("=") for item in precision or ())
    rules = tuple(rule for pattern, _, name in pairs for rule in rules_of({pattern or "*": name}))
    return Options(simulate, threads, precision=rules, plans=read_plans(plans))


def programs(
    file: str | None, types: list[str] | None, dims: list[str] | None, params: list[str] | None, every: bool = False
) -> list[Program]:
    """The op that `file` names; with `every`, or for the examples, all of them."""
    given = (
        _pairs("--type", types),
        *(
            {k: _literal(v) for k, v in _pairs(flag, items).items()}
            for flag, items in (("--dim", dims), ("--param", params))
        ),
    )
    ops = load_all(file or Path(__file__).with_name("examples.tx")).values() if every or not file else [as_op(file)]
    if len(ops) == 1:
        return [op._program(*given) for op in ops]
    # Among several ops, each takes the options that apply to it.
    if unused := [name for option in given for name in option if not any(name in op._names() for op in ops)]:
        raise InvalidValue(f"no op has a parameter or a dim called {unused[0]}")
    chosen = []
    for op in ops:
        own = [{k: v for k, v in option.items() if k in op._names()} for option in given]
        if op._is_complete() or any(own) or not any(other._is_complete() for other in ops):
            chosen.append(op._program(*own))
        else:
            print(f"skipping {op.__name__}, whose parameters have no types", file=sys.stderr)
    return chosen


def _read_array(name: str, text: str) -> Any:
    if not os.path.exists(text):
        if isinstance(value := _literal(text), int | float | list):
            return value
        raise MissingFile(f"there is no file {text}, for the input {name}")
    try:
        loaded = np.load(text)
        if isinstance(loaded, np.ndarray):
            return loaded
        with loaded:
            if name not in loaded.files and len(loaded.files) != 1:
                raise InvalidValue(f"it has no array called {name}, only {', '.join(loaded.files)}")
            return loaded[name if name in loaded.files else loaded.files[0]]
    except Exception as error:  # NumPy passes on whatever zipfile, zlib or the parser of a header raises
        cause = "it is not a .npy or .npz file of numbers" if "pickle" in str(error) else error
        raise ParseError(f"cannot read {text}: {cause}") from None


def read_inputs(program: Program, items: list[str] | None) -> tuple[dict[str, Array], dict[Var, int]]:
    """The inputs that the user gave, and the dims that follow from their shapes."""
    declared = {stage.name: stage for stage in program.inputs}
    arrays = {}
    for name, text in _pairs("--input", items).items():
        if name not in declared:
            raise InvalidValue(f"{program.name} has no input {name!r}; its inputs are {', '.join(declared)}")
        value = _read_array(name, text)
        if declared[name].dtype is BF16 and getattr(value, "dtype", None) == np.dtype("V2"):
            value = value.view(BF16.numpy)  # .npy has no name for bfloat16
        arrays[name] = checked(value, name, declared[name].dtype, program.name)
    sizes = [list(map(ix.index, array.shape)) for array in arrays.values()]
    return arrays, known_dims([declared[name].shape for name in arrays], sizes)


def write_outputs(path: Path, outputs: Mapping[str, Array]) -> None:
    """Replaces the file only once all of it is written."""
    if path.suffix not in (".npy", ".npz") or (path.suffix == ".npy" and len(outputs) > 1):
        raise InvalidValue(f"cannot write {path}: the name must end in .npz, or in .npy for one output")
    try:
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            draft = Path(folder, path.name)
            if path.suffix == ".npy":
                np.save(draft, next(iter(outputs.values())))
            else:
                with zipfile.ZipFile(draft, "w") as archive:  # np.savez would mistake an output called `file`
                    for name, array in outputs.items():
                        with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                            np.save(member, array)
            draft.replace(path)
    except OSError as error:
        raise InvalidValue(f"cannot write {path}: {error.strerror}") from None
