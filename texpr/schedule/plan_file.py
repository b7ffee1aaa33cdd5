"""Plans as JSON that users can edit: by machine, then by program, then by kernel."""

import dataclasses
import json
import os
import warnings
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from texpr.errors import InvalidType, InvalidValue, MissingFile, ParseError, Unsupported
from texpr.schedule.machine import Machine
from texpr.schedule.nest import Nest
from texpr.schedule.plan import UNLIMITED, Plan, axes_misfit, check_plan, default_plan

VERSION = 1
_FIELDS = [field.name for field in dataclasses.fields(Plan)]


def read_plans(path: str | os.PathLike[str] | None) -> str:
    """The file's text, once its form is checked."""
    if path is None:
        return ""
    if not isinstance(path, str | os.PathLike):
        raise InvalidType(f"plans= takes the path of a file, not {type(path).__name__}")
    try:
        return json.dumps(parse_plans(Path(path).read_bytes(), os.fspath(path)))
    except OSError as error:
        raise MissingFile(f"cannot read the plans in {path}: {error.strerror}") from None


def parse_plans(text: str | bytes, path: str = "the plans") -> dict[str, Any]:
    try:
        data = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ParseError(f"{path} is not JSON: {error}") from None
    if not isinstance(data, dict) or not isinstance(data.get("version"), int):
        raise ParseError(f"{path} is not a file of plans, which has a version and machines")
    if data["version"] > VERSION:
        raise Unsupported(f"{path} has version {data['version']}, and this texpr reads up to {VERSION}")
    found = {"machines": data.get("machines")}
    for _ in ("machine", "program", "kernel", "field"):
        if wrong := [place for place, value in found.items() if not isinstance(value, dict)]:
            raise ParseError(f"in {path}, {wrong[0]} must be an object")
        found = {f"{place} / {key}": inner for place, value in found.items() for key, inner in value.items()}  # type: ignore[union-attr]
    for place, value in found.items():
        if (field := place.rpartition(" / ")[2]) not in _FIELDS:
            raise InvalidValue(f"in {path}, {place} is not one of {', '.join(_FIELDS)}")
        sizes = value if isinstance(value, list) else [value]
        if (field == "tiles") != isinstance(value, list) or not all(map(_is_size, sizes)):
            kind = "a list of positive integers" if field == "tiles" else "a positive integer"
            raise InvalidValue(f"in {path}, {place} must be {kind}, or null for no limit, not {json.dumps(value)}")
    return data


def _is_size(value: Any) -> bool:
    return value is None or (type(value) is int and value > 0)


def _sizes(value: Any) -> Any:
    return tuple(map(_sizes, value)) if isinstance(value, list) else min(value or UNLIMITED, UNLIMITED)


def _written(value: Any) -> Any:
    return list(map(_written, value)) if isinstance(value, tuple) else None if value >= UNLIMITED else value


def with_plans(text: str, machine: str, program: str, plans: Mapping[str, Plan]) -> str:
    """What `text` has for other machines, programs and kernels stays."""
    data: Any = json.loads(text) if text else {"version": VERSION, "machines": {}}
    kernels = data["machines"].setdefault(machine, {}).setdefault(program, {})
    kernels |= {name: {field: _written(getattr(plan, field)) for field in _FIELDS} for name, plan in plans.items()}

    def show(value: Any, indent: str) -> str:
        if not isinstance(value, dict) or not any(isinstance(inner, dict) for inner in value.values()):
            return json.dumps(value)  # a plan takes one line
        lines = [f"{indent}  {json.dumps(key)}: {show(inner, indent + '  ')}" for key, inner in value.items()]
        return "{\n" + ",\n".join(lines) + f"\n{indent}}}"

    return show(data, "") + "\n"


class StoredPlans:
    """A planner. What the text leaves out keeps its default."""

    def __init__(self, text: str, machine: Machine, program: str) -> None:
        self.kernels = parse_plans(text)["machines"].get(machine.name, {}).get(program)
        if self.kernels is None:
            warnings.warn(
                f"the plans have none for {program} on {machine.name}, so it takes the defaults", stacklevel=2
            )

    def __call__(self, nest: Nest, machine: Machine) -> Plan:
        given = (self.kernels or {}).get(nest.name, {})
        plan = dataclasses.replace(default_plan(nest, machine), **{key: _sizes(value) for key, value in given.items()})
        try:
            check_plan(plan, nest, machine)
        except InvalidValue as error:
            # A release without chains and runs gave their names to other kernels, and `tune` writes only legal plans.
            is_tuned = len(given) == len(_FIELDS) and axes_misfit(plan, nest, machine)
            if not (is_tuned or nest.online or nest.runs):
                raise InvalidValue(f"the plan for {nest.name} is not legal: {error}") from None
            warnings.warn(f"the plan for {nest.name} is not used: {error}; it may be another release's", stacklevel=2)
            return default_plan(nest, machine)
        return plan

    def check_names(self, kernels: Iterable[str]) -> None:
        """Only a warning, since another release may fuse the program otherwise."""
        if unknown := (self.kernels or {}).keys() - set(kernels):
            warnings.warn(f"the plans name kernels that do not exist: {', '.join(sorted(unknown))}", stacklevel=2)
