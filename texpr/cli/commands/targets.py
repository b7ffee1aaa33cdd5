"""`texpr targets`."""

from typing import Any

from texpr.cli import files
from texpr.cli import options as opt
from texpr.targets import registry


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
        files.print_json({"targets": rows})
        return
    for row in rows:
        print(f"{row['name'] + ' (default)' * row['default']:24}{row['status']}")
    print("Source can be generated for all of them.")
