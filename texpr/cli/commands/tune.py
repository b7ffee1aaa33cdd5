"""`texpr tune`."""

import math
import os
import time
from pathlib import Path
from typing import Annotated

import typer

from texpr.cli import files
from texpr.cli import options as opt
from texpr.cli.programs import workload
from texpr.errors import InvalidValue
from texpr.schedule.plan_file import read_plans, with_plans


def tune(
    file: opt.File,
    inputs: opt.Inputs = None,
    output: Annotated[
        Path, typer.Option("-o", "--output", help="The file of plans. What it has for others is kept.")
    ] = Path("plans.json"),
    budget: Annotated[float, typer.Option(metavar="SECONDS", help="How long to search.")] = 30.0,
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
    """Measure candidate plans, check each, and write the best to a file for --plans."""
    from rich.console import Console
    from rich.progress import Progress

    from texpr.tuning import search

    if not 0 <= budget < math.inf:
        raise InvalidValue(f"--budget takes a number of seconds, not {budget}")
    if not os.access(output.parent, os.W_OK):
        raise InvalidValue(f"cannot write {output}: its folder is missing or read-only")

    def kept() -> str:
        return read_plans(output) if output.exists() and output.stat().st_size else ""

    kept()  # another kind of file is refused before the search, and never overwritten
    options, start = opt.settings(simulate, threads, precision, plans), time.perf_counter()
    program, values = workload(file, target, inputs, types, dims, params)
    with Progress(console=Console(stderr=True), transient=True) as bar:
        task = bar.add_task("compiling", total=budget)

        def show(tuned: search.Tuned) -> None:
            bar.update(task, completed=time.perf_counter() - start, description=f"{tuned.tried} plans tried")

        tuned = search.tune(program, target, options, values, budget - (time.perf_counter() - start), show)
    files.write(output, with_plans(kept(), tuned.machine, program.name, tuned.plans).encode())
    if as_json:
        figures = {"tried": tuned.tried, "wrong": tuned.wrong, "speedups": tuned.speedups}
        files.print_json({"plans": str(output), "machine": tuned.machine, **figures})
        return
    for name, speedup in sorted(tuned.speedups.items(), key=lambda item: -item[1]):
        print(f"{speedup:5.2f}x  {name}")
    dropped = f", of which {tuned.wrong} were dropped for a wrong result" if tuned.wrong else ""
    print(f"{tuned.tried} plans tried{dropped}; {len(tuned.speedups)} of {len(tuned.plans)} kernels are faster.")
    print(f"Use them with --plans {output}")
