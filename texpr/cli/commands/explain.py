"""`texpr explain`."""

import dataclasses
from typing import Annotated

import typer

from texpr.artifacts.build import compile_whole
from texpr.cli import files
from texpr.cli import options as opt
from texpr.cli.programs import at_sizes, programs
from texpr.ir.text import input_types, output_types
from texpr.runtime import report
from texpr.runtime.module import artifact_of


def explain(
    file: opt.File,
    ir: Annotated[str | None, typer.Option("--ir", metavar="LEVEL", help=f"One of {', '.join(report.LEVELS)}.")] = None,
    target: opt.Target = "cpu",
    simulate: opt.Simulate = False,
    types: opt.Types = None,
    dims: opt.Dims = None,
    params: opt.Params = None,
    precision: opt.Precision = None,
    plans: opt.Plans = None,
    threads: opt.Threads = None,
    as_json: opt.Json = False,
) -> None:
    """Show the kernels, tiles and memory, or with --dim what runs at those sizes; or one level of the compiler."""
    (sized,) = programs(file, types, dims, params)
    # A level is that of the program with its dims fixed, as `compile` makes it.
    program, known = (sized, None) if ir or not dims else at_sizes(sized, file, types, dims, params)
    module = compile_whole(program, target, opt.settings(simulate, threads, precision, plans))
    artifact = artifact_of(module)
    text = report.explain(artifact, known) if ir is None else report.level(program, artifact, ir)
    if as_json:
        kernels = [dataclasses.asdict(kernel) for kernel in report.kernels(artifact, known)]
        inputs, outputs = input_types(sized), output_types(sized)
        files.print_json({"op": program.name, "inputs": inputs, "outputs": outputs, "kernels": kernels, "text": text})
    else:
        print(text.rstrip("\n"))
