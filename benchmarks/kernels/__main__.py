"""The operators of language and vision models on every target, as tables of docs/performance.md."""

import argparse

from benchmarks import method
from benchmarks.kernels import accelerators, cpu
from benchmarks.kernels.workloads import WORKLOADS

SECTIONS = {
    "cpu": lambda options: cpu.operators(options.rounds, options.only),
    "masks": lambda options: cpu.masks(options.rounds),
    "traffic": lambda options: accelerators.traffic(options.only),
    "products": lambda options: accelerators.products(options.only),
    "predictions": lambda options: accelerators.predictions(options.only),
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.kernels", description=__doc__)
    parser.add_argument("sections", nargs="*", help=f"any of {', '.join(SECTIONS)}; by default all")
    parser.add_argument("--only", nargs="+", default=[], choices=WORKLOADS, metavar="OPERATOR")
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    if unknown := set(options.sections) - SECTIONS.keys():
        parser.error(f"there is no section {min(unknown)}")
    print(method.hardware(), end="\n\n")
    for name in options.sections or SECTIONS:
        SECTIONS[name](options)


main()
