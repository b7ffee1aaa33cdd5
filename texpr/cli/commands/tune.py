"""`texpr tune`."""

import math
import os
import sys
import time
from pathlib import Path
from typing import Annotated

import typer

from texpr.cli import files
from texpr.cli import options as opt
from texpr.cli.programs import workload
from texpr.errors import InvalidValue
from texpr.runtime.module import artifact_of
from texpr.schedule.plan_file import read_plans, with_plans


def tune(
    file: opt.File,
    inputs: opt.Inputs = None,
    output: Annotated[
        Path, typer.Option("-o", "--output", help="The file of plans. What it has for others is kept.")
    ] = Path("plans.json"),
    budget: Annotated[float, typer.Option(metavar="SECONDS", help="How long to search.")] = 30.0,
    target: opt.Target = "cpu",
    simulate: opt.Predict = False,
    types: opt.Types = None,
    dims: opt.Sizes = None,
    params: opt.Params = None,
    precision: opt.Precision = None,
    plans: opt.Plans = None,
    threads: opt.Threads = None,
    as_json: opt.Json = False,
) -> None:
    """Compare candidate plans, on a device or else by the cost model, and write the best to a file for --plans."""
    from rich.console import Console
    from rich.progress import Progress

    from texpr.tuning import search
    from texpr.tuning.stopwatch import why_untimed

    if not 0 <= budget < math.inf:
        raise InvalidValue(f"--budget takes a number of seconds, not {budget}")
    if not os.access(output.parent, os.W_OK):
        raise InvalidValue(f"cannot write {output}: its folder is missing or read-only")

    def kept() -> str:
        return read_plans(output) if output.exists() and output.stat().st_size else ""

    kept()  # another kind of file is refused before the search, and never overwritten
    # Nothing would run under a simulator, so none is built.
    options, start = opt.settings(False, threads, precision, plans), time.perf_counter()
    work = workload(file, inputs, types, dims, params)
    searcher = search.Search(work.program, target, options)
    if reason := why_untimed(artifact_of(searcher.start).backend, simulate):
        print(f"plans are ranked by their predicted times: {reason}", file=sys.stderr)
        searches = searcher.by_predicting(work.dims)
    else:
        searches = searcher.by_measuring(work.inputs(searcher.start))
    tuned = search.Tuned(searcher.machine.name)
    with Progress(console=Console(stderr=True), transient=True) as bar:
        task = bar.add_task("compiling", total=budget)

        def show(part: search.Tuned) -> None:
            tried = tuned.tried + part.tried
            bar.update(task, completed=time.perf_counter() - start, description=f"{tried} plans tried")

        found = {}
        for number, (own, judge) in enumerate(searches):
            share = (budget - (time.perf_counter() - start)) / (len(searches) - number)
            found[own.program.name] = (part := own.run(judge, share, show)).plans
            tuned.add(part)
    text = kept()
    for name, chosen in found.items():
        text = with_plans(text, tuned.machine, name, chosen)
    files.write(output, text.encode())
    if as_json:
        figures = {"tried": tuned.tried, "wrong": tuned.wrong, "speedups": tuned.speedups}
        origin = {"machine": tuned.machine, "measured": not reason, "why_predicted": reason}
        files.print_json({"plans": str(output), **origin, **figures})
        return
    kind = "predicted" if reason else "measured"
    for name, speedup in sorted(tuned.speedups.items(), key=lambda item: -item[1]):
        print(f"{speedup:5.2f}x {kind}  {name}")
    dropped = f", of which {tuned.wrong} were dropped for a wrong result" if tuned.wrong else ""
    faster = f"{len(tuned.speedups)} of {len(tuned.plans)} kernels are {kind} to be faster"
    print(f"{tuned.tried} plans tried{dropped}; {faster}.")
    print(f"Use them with --plans {output}")
    if reason:
        print(f"None of them has run. `texpr verify` checks their results, given --target {target} and --plans.")
