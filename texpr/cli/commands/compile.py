"""`texpr compile`."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from texpr.artifacts.build import compile_whole
from texpr.artifacts.compiled import Built
from texpr.cli import options as opt
from texpr.cli.programs import programs
from texpr.errors import InvalidValue
from texpr.ir.text import Names, identifier
from texpr.runtime.module import artifact_of
from texpr.store.export_folders import write_folders
from texpr.targets import registry


def compile(
    file: opt.OptionalFile = None,
    output: Annotated[
        str | None,
        typer.Option("-o", "--output", metavar="PATH", help="Save a .txm file, or export a folder for C."),
    ] = None,
    target: opt.Target = "cpu",
    simulate: opt.Simulate = False,
    types: opt.Types = None,
    dims: opt.Dims = None,
    params: opt.Params = None,
    precision: opt.Precision = None,
    plans: opt.Plans = None,
    threads: opt.Threads = None,
    no_native: opt.NoNative = False,
    machines: Annotated[
        list[str] | None, typer.Option("--machine", metavar="NAME", help="Export for this chip too, in one library.")
    ] = None,
    glue: Annotated[
        list[str] | None, typer.Option("--glue", metavar="NAME", help="Export an operator for torch or paddle too.")
    ] = None,
) -> None:
    """Print the source, save the module, or export it. Of several ops, each is exported to its own subfolder."""
    if output == "":
        raise InvalidValue("-o takes the path of a .txm file or of a folder")
    saves = output is not None and output.lower().endswith(".txm")
    if saves and not file:
        raise InvalidValue("a .txm file holds one op, so name a FILE")
    if (machines or glue) and (output is None or saves):
        raise InvalidValue("--machine and --glue add to an exported folder, so name one with -o")
    chosen = programs(file, types, dims, params, every=output is not None and not saves)
    modules = [compile_whole(program, target, opt.settings(simulate, threads, precision, plans)) for program in chosen]
    if output is None:
        print("\n".join(module.source for module in modules), end="")
        return
    if saves:
        modules[0].save(output, native=not no_native)
        print(output)
        return
    names, folders = Names(), {}
    for program, module in zip(chosen, modules):
        folder = Path(output, names.fresh(identifier(program.name)) if len(chosen) > 1 else "")
        artifact = artifact_of(module)
        assert isinstance(artifact, Built)
        folders[folder] = artifact.exported(machines or (), glue or ())
    write_folders(folders)
    print("\n".join(map(str, folders)))
    without = "; without a card, `make sim` does" * bool(registry.find(target).missing_to_simulate)
    print(f"In each folder: `make check` builds and checks it{without}.", file=sys.stderr)
