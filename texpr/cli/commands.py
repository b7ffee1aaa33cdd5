"""The commands. Results go to stdout and progress to stderr."""

import dataclasses
import json
import math
import random
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

from texpr import ranks
from texpr.cli import options as opt
from texpr.errors import InvalidValue, Unavailable, Unsupported
from texpr.ir.dtypes import dtype_of
from texpr.ir.text import Names, identifier
from texpr.pipeline import build
from texpr.runtime import report, samples
from texpr.runtime.folders import write_folders
from texpr.targets import registry
from texpr.testing.verify import verify as verify_program

app = typer.Typer(
    help="Compile tensor formulas and ONNX models for CPUs and accelerators.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

_DEFAULT_SIZE = 8


def _print_json(value: Any) -> None:
    print(json.dumps(value, indent=2))


def _number(value: float) -> float | str:
    return value if math.isfinite(value) else str(value)  # JSON has no infinity


def _for_this_host(name: str) -> str:
    """A bare target means the machine of the card that is here, if its default one does not run on that."""
    if name not in registry.FAMILIES or not registry.find(name).missing():
        return name
    machines = registry.FAMILIES[name]()[0]
    return next((f"{name}:{machine}" for machine, target in machines.items() if not target.missing()), name)


@app.command()
def compile(
    file: opt.OptionalFile = None,
    output: Annotated[
        str | None,
        typer.Option("-o", "--output", metavar="DIR", help="Export a folder that builds and runs without Python."),
    ] = None,
    target: opt.Target = "cpu",
    simulate: opt.Simulate = False,
    types: opt.Types = None,
    dims: opt.Dims = None,
    params: opt.Params = None,
    precision: opt.Precision = None,
    threads: opt.Threads = None,
) -> None:
    """Print the generated source, or export it. Of several ops, each is exported to its own subfolder."""
    if output is not None and output.lower().endswith(".txm"):
        raise Unsupported("texpr cannot write .txm files yet; -o takes a folder to export to")
    if output == "":
        raise InvalidValue("-o takes the path of a folder")
    programs = opt.programs(file, types, dims, params, every=output is not None)
    modules = [build(program, target, opt.settings(simulate, threads, precision)) for program in programs]
    if output is None:
        print("\n".join(module.source for module in modules), end="")
        return
    names, folders = Names(), {}
    for program, module in zip(programs, modules):
        folder = Path(output, names.fresh(identifier(program.name)) if len(programs) > 1 else "")
        folders[folder] = module._backend.exported(program)
    write_folders(folders)
    print("\n".join(map(str, folders)))
    print("In each folder: `make sim` checks it here, and `make check` on a card.", file=sys.stderr)


@app.command()
def run(
    file: opt.File,
    inputs: opt.Inputs = None,
    output: Annotated[
        Path | None, typer.Option("-o", "--output", help="Write the outputs to this .npz or .npy file.")
    ] = None,
    target: opt.Target = "cpu",
    simulate: opt.Simulate = False,
    types: opt.Types = None,
    dims: opt.Dims = None,
    params: opt.Params = None,
    precision: opt.Precision = None,
    threads: opt.Threads = None,
    as_json: opt.Json = False,
) -> None:
    """Run an op or a model. Inputs that are left out are random, and sized by --dim."""
    (program,) = opt.programs(file, types, dims, params)
    given, known = opt.read_inputs(program, inputs)
    module = build(program, target, opt.settings(simulate, threads, precision))
    sizes = samples.complete_dims(program, known, dict.fromkeys(program.dims, _DEFAULT_SIZE), random.Random(0))
    values, results = samples.random_inputs(program, sizes, given, module.run)
    if drawn := [f"{name}{list(values[name].shape)}" for name in values if name not in given]:
        print(f"random inputs: {', '.join(drawn)}", file=sys.stderr)
    if output is not None:
        opt.write_outputs(output, results)
    summary = {
        name: {"dtype": str(dtype_of(array.dtype)), "shape": list(array.shape)} for name, array in results.items()
    }
    if as_json:
        _print_json({"outputs": summary})
        return
    for name, array in results.items():
        print(f"{name}: {summary[name]['dtype']}{summary[name]['shape']}")
        if output is None:
            print(np.array2string(array, threshold=100, precision=6))


@app.command()
def verify(
    file: opt.OptionalFile = None,
    inputs: opt.Inputs = None,
    target: Annotated[str, typer.Option("--target", help="A target, or all of them.")] = "all",
    simulate: opt.Simulate = False,
    types: opt.Types = None,
    dims: opt.Dims = None,
    params: opt.Params = None,
    precision: opt.Precision = None,
    threads: opt.Threads = None,
    as_json: opt.Json = False,
) -> None:
    """Compare targets with the NumPy reference, simulating where there is no device."""
    rows, skipped, explained = [], [], set()
    names = list(registry.FAMILIES) if target == "all" else [target]
    names = names if simulate else list(map(_for_this_host, names))
    for program in opt.programs(file, types, dims, params, every=not inputs):
        given, known = opt.read_inputs(program, inputs)
        for name in names:
            chosen = None if name == "reference" else registry.find(name)
            simulated = bool(chosen and chosen.missing_to_simulate and (simulate or chosen.missing()))
            print(f"checking {program.name} on {name}", file=sys.stderr)
            if chosen and simulated and not simulate and name not in explained:
                explained.add(name)
                print(f"simulating {name}, because running on it needs {chosen.missing()}", file=sys.stderr)
            try:
                trials = list(verify_program(program, name, opt.settings(simulated, threads, precision), given, known))
            except (Unsupported, Unavailable) as refusal:
                if target != "all":
                    raise
                skipped.append({"op": program.name, "target": name, "reason": str(refusal)})
                if not as_json:
                    print(f"{program.name} on {name}: skipped: {refusal}")
                continue
            if not trials:
                raise InvalidValue(f"found no inputs that {program.name} accepts; give some with --input")
            failures = [{"dims": trial.dims, "reason": trial.failure} for trial in trials if trial.failure]
            error = max(trial.error for trial in trials)
            rows.append(
                {"op": program.name, "target": name, "simulated": simulated, "ok": not failures}
                | {"sizes": [trial.dims for trial in trials], "error": _number(error), "failures": failures}
            )
            if not as_json:
                verdict = "FAILED" if failures else "ok"
                on_card = chosen and chosen.missing_to_simulate
                where = f"{name} (simulated)" if simulated else f"{name} (on the device)" if on_card else name
                print(f"{program.name} on {where}: {verdict}, {len(trials)} sets of sizes, relative error {error:.1e}")
                for trial in (trial for trial in trials if trial.failure):
                    sizes = ", ".join(f"{dim} = {size}" for dim, size in trial.dims.items())
                    print(f"  at {sizes or 'its fixed sizes'}: {trial.failure}")
    passed = all(row["ok"] for row in rows)
    if as_json:
        _print_json({"ok": passed, "results": rows, "skipped": skipped})
    raise typer.Exit(0 if passed else 1)


@app.command()
def explain(
    file: opt.File,
    ir: Annotated[str | None, typer.Option("--ir", metavar="LEVEL", help=f"One of {', '.join(report.LEVELS)}.")] = None,
    target: opt.Target = "cpu",
    simulate: opt.Simulate = False,
    types: opt.Types = None,
    dims: opt.Dims = None,
    params: opt.Params = None,
    precision: opt.Precision = None,
    threads: opt.Threads = None,
    as_json: opt.Json = False,
) -> None:
    """Show the kernels, tiles and memory; or the program at one level of the compiler."""
    (program,) = opt.programs(file, types, dims, params)
    module = build(program, target, opt.settings(simulate, threads, precision))
    text = module.explain() if ir is None else report.level(program, module._backend, ir)
    if as_json:
        kernels = [dataclasses.asdict(kernel) for kernel in module.kernels]
        _print_json(
            {"op": program.name, "inputs": module.inputs, "outputs": module.outputs, "kernels": kernels, "text": text}
        )
    else:
        print(text.rstrip("\n"))


@app.command()
def generate(
    model: Annotated[str, typer.Argument(help="A Hugging Face name, or a folder, of a GPT-2 or Llama model.")],
    prompt: str,
    max_tokens: Annotated[int, typer.Option(help="The most new tokens.")] = 128,
    weights: Annotated[str, typer.Option(help="f32, bf16 or i8.")] = "f32",
    temperature: Annotated[float, typer.Option(help="0 takes the likeliest token.")] = 0.0,
    top_k: Annotated[int | None, typer.Option(help="Sample from this many of the likeliest.")] = None,
    top_p: Annotated[float, typer.Option(help="Sample from the likeliest that have this share.")] = 1.0,
    seed: Annotated[int | None, typer.Option(help="Makes sampling repeatable.")] = None,
    chat: Annotated[bool, typer.Option("--chat", help="Put the prompt in the model's chat template.")] = False,
    stop: Annotated[list[int] | None, typer.Option(metavar="ID", help="A further token that ends the text.")] = None,
    capacity: Annotated[
        int | None, typer.Option(help="The tokens that the KV cache holds; at most 4096 by default.")
    ] = None,
    target: opt.Target = "cpu",
    simulate: opt.Simulate = False,
    threads: opt.Threads = None,
    as_json: opt.Json = False,
) -> None:
    """Stream text from a language model. Under mpiexec, each process takes a share of it."""
    from texpr.models import Generator

    generator = Generator(model, target, weights=weights, capacity=capacity, simulate=simulate, threads=threads)
    given = generator.encode([{"role": "user", "content": prompt}] if chat else prompt)
    ends = generator.stop_tokens | set(stop or ())
    chosen = generator.tokens(
        given, max_tokens, temperature=temperature, top_k=top_k, top_p=top_p, seed=seed, stop=ends
    )
    tokens, times, pieces = [], [time.perf_counter()], []

    def noted() -> Iterator[int]:
        for token in chosen:
            tokens.append(token)
            times.append(time.perf_counter())
            yield token

    speaks = ranks.rank() == 0
    for piece in generator._text.stream(given, noted()):
        pieces.append(piece)
        if speaks and not as_json:
            print(piece, end="", flush=True)
    if speaks:
        print(json.dumps({"tokens": tokens, "text": "".join(pieces)}) if as_json else "")
    if speaks and tokens:
        pace = f", then {(len(tokens) - 1) / (times[-1] - times[1]):.1f} tokens/s" if tokens[1:] else ""
        print(
            f"{len(tokens)} tokens; the prompt at {len(given) / (times[1] - times[0]):.0f} tokens/s{pace}",
            file=sys.stderr,
        )


@app.command()
def targets(as_json: opt.Json = False) -> None:
    """List what can run on this machine, and what is missing for the rest."""
    rows: list[dict[str, Any]] = []
    for family, describe in registry.FAMILIES.items():
        machines, default = describe()
        for name, target in machines.items():
            lacks, simulator = target.missing(), target.missing_to_simulate
            status = f"needs {lacks}" if lacks else "runs here"
            if simulator is not None:
                status += f"; cannot be simulated: {problem}" if (problem := simulator()) else "; runs under --simulate"
            row: dict[str, Any] = {"name": f"{family}:{name}", "default": name == default, "runs": not lacks}
            rows.append(row | {"simulates": simulator is not None and not simulator(), "status": status})
    rows.append(
        {"name": "reference", "default": False, "runs": True, "simulates": False, "status": "runs here, in NumPy"}
    )
    if as_json:
        _print_json({"targets": rows})
        return
    for row in rows:
        print(f"{row['name'] + ' (default)' * row['default']:24}{row['status']}")
    print("Source can be generated for all of them.")
