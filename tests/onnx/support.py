"""Which operators run on which target. `python -m tests.onnx.support` writes the table in the docs."""

import collections
import functools
from pathlib import Path

import numpy as np

from tests.onnx.node_tests import Case, cases, judge
from texpr.errors import Unsupported
from texpr.onnx import backend

PAGE, HEAD = Path("docs/onnx.md"), "| Operator | Node tests on cpu | cuda | bang | xpu |"
SIMULATED = ["cuda", "bang", "xpu"]


@functools.cache
def by_operator():
    found = collections.defaultdict(list)
    for case in cases():
        if case.operator and not case.model.graph.node[0].domain:
            found[case.operator].append(case)
    return dict(sorted(found.items()))


@functools.cache
def _imports(name):
    case = next(case for case in cases() if case.name == name)
    try:
        backend.prepare(case.model, target="reference").run(case.data[0][0])
    except Unsupported:
        return False
    return True


def _awkwardness(case: Case):
    arrays = [np.asarray(array) for side in case.data[0] for array in side if isinstance(array, np.ndarray)]
    size = sum(array.size for array in arrays)
    return any(array.dtype == np.float64 or not array.size for array in arrays), size > 5000, -size, case.name


def sample(operator):
    """The largest of its small cases that imports, if any does."""
    return next((case for case in sorted(by_operator()[operator], key=_awkwardness) if _imports(case.name)), None)


def row(operator):
    group, chosen = by_operator()[operator], sample(operator)
    passed = sum(judge(case)[0] == "pass" for case in group)
    marks = [{"pass": "yes", "random": "yes", "refused": "no"}[judge(chosen, target)[0]] for target in SIMULATED]
    return f"| {operator} | {passed} of {len(group)} | {' | '.join(marks)} |"


def documented():
    """The cells of each operator's row."""
    rows = PAGE.read_text().partition(HEAD)[2].strip().split("\n\n")[0].splitlines()[1:]
    return {cells[0]: cells[1:] for cells in ([cell.strip() for cell in row.strip("|").split("|")] for row in rows)}


def main():
    from concurrent.futures import ProcessPoolExecutor

    operators = [operator for operator in by_operator() if sample(operator)]
    with ProcessPoolExecutor() as pool:
        table = "\n".join([HEAD, "| --- " * 5 + "|", *pool.map(row, operators)])
    PAGE.write_text(f"{PAGE.read_text().partition(HEAD)[0]}{table}\n")


if __name__ == "__main__":
    main()
