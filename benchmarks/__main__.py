"""The cpu benchmarks, as the tables of docs/performance.md."""

import argparse
from pathlib import Path

from benchmarks import awkward, chart, matmul, method, models, operators, published, sequences, starting

SECTIONS = {
    "f32": models.in_f32,
    "bf16": models.in_bf16,
    "i8": models.quantised,
    "threads": models.threads,
    "operators": operators.main,
    "awkward": awkward.main,
    "sequences": sequences.main,
    "published": published.main,
    "matmul": matmul.main,
    "starting": starting.main,
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("sections", nargs="*", help=f"any of {', '.join(SECTIONS)}; by default all")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--chart", type=Path, help="draw the models' speed-ups in this picture")
    options = parser.parse_args()
    if unknown := set(options.sections) - SECTIONS.keys():
        parser.error(f"there is no section {min(unknown)}")
    print(method.hardware(), end="\n\n")
    results = {name: SECTIONS[name](options.rounds) for name in options.sections or SECTIONS}
    if options.chart:
        chart.draw({name: results[name] for name in ("f32", "bf16") if name in results}, options.chart)


main()
