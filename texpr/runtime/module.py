"""The public face of a compiled program."""

import os
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from texpr.errors import InvalidType, InvalidValue
from texpr.ir.text import input_types
from texpr.runtime import report, torch_interop
from texpr.runtime.artifact import Artifact
from texpr.runtime.counters import RunCounters
from texpr.runtime.report import KernelInfo

if TYPE_CHECKING:
    from texpr.runtime.estimate import Estimate

_MAPPINGS = (dict, Mapping)  # a dict is known much sooner


def _path(given: Any, wanted: str) -> Path:
    if not isinstance(given, str | os.PathLike):
        raise InvalidType(f"{wanted}, not {type(given).__name__}")
    if not os.fspath(given):
        raise InvalidValue(f"{wanted}, not an empty string")
    return Path(given)


def _names(given: Any, keyword: str) -> list[str]:
    names = list(given) if isinstance(given, list | tuple) else [given]
    if not all(isinstance(name, str) for name in names):
        raise InvalidType(f"{keyword}= takes a name or a list of names, not {given!r}")
    return names


class Module:
    """Runs a program at any sizes. No call depends on an earlier one, so threads may share it."""

    def __init__(self, artifact: Artifact) -> None:
        self._artifact, self._program, self._run = artifact, artifact.program, artifact.call
        self._names = [stage.name for stage in artifact.program.inputs]
        self._name_set = set(self._names)

    @property
    def inputs(self) -> dict[str, str]:
        """The type of each input, by name."""
        return input_types(self._program)

    @property
    def outputs(self) -> dict[str, str]:
        """The type of each output, by name."""
        return self._artifact.output_types

    @property
    def source(self) -> str:
        return "\n".join(part.backend.source for part in self._artifact.parts)

    @property
    def kernels(self) -> list[KernelInfo]:
        """The kernels in launch order. Where variants differ, those for the usual sizes."""
        return report.kernels(self._artifact)

    def explain(self) -> str:
        """What was fused, how it was tiled, and why."""
        return report.explain(self._artifact)

    def estimate(self, dims: Mapping[str, int] | None = None) -> "Estimate":
        """Predicts the launches of a call with these dims, with their times and what bounds them. It runs nothing."""
        from texpr.runtime.estimate import estimate  # every start would otherwise pay for importing the cost model

        return estimate(self._artifact, {} if dims is None else dims)

    @property
    def counters(self) -> RunCounters:
        """What the simulator counted in the last call, from whichever thread that came."""
        if (counted := self._artifact.counters) is None:
            raise InvalidValue(
                f"{self._program.name} has no counters until it has run under a simulator; "
                "compile it for cuda, bang or xpu with simulate=True, and call it"
            )
        return counted

    def export(
        self, folder: str | os.PathLike[str], *, machines: str | Sequence[str] = (), glue: str | Sequence[str] = ()
    ) -> None:
        """Writes a folder that builds and runs without Python: kernels, a C interface, weights and a test.

        On bang and xpu, `machines` adds code for other chips, such as "mlu590", and `glue` adds the source of an
        operator for "torch" or "paddle".
        """
        path = _path(folder, "export takes the path of a folder")
        self._artifact.export(path, _names(machines, "machines"), _names(glue, "glue"))

    def save(self, path: str | os.PathLike[str], *, native: bool = True) -> None:
        """Writes a .txm file: the program and its weights, and with `native` the cpu's machine code too."""
        self._artifact.save(_path(path, "save takes the path of a .txm file"), native)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Takes the inputs by position or by name. Returns the one output, or a tuple of them."""
        if "torch._dynamo" in sys.modules and torch_interop.is_being_compiled():
            return torch_interop.untraced(Module.__call__)(self, *args, **kwargs)
        if kwargs or len(args) != len(self._names):
            args = self._positional(args, kwargs)
        results = self._run(args, {}, True)
        return results[0] if len(results) == 1 else tuple(results)

    def run(
        self, inputs: Mapping[str, Any], out: Mapping[str, Any] | None = None, check: bool = True
    ) -> dict[str, Any]:
        """The outputs by name. `out` supplies buffers for some; `check=False` ignores bad indices."""
        if "torch._dynamo" in sys.modules and torch_interop.is_being_compiled():
            results: dict[str, Any] = torch_interop.untraced(Module.run)(self, inputs, out, check)
            return results
        if not isinstance(inputs, _MAPPINGS) or not (out is None or isinstance(out, _MAPPINGS)):
            raise InvalidType("run takes its inputs, and out=, as dicts by name")
        return dict(zip(self._program.outputs, self._run(self._in_order(inputs), out or {}, bool(check))))

    def _positional(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Any, ...]:
        if len(args) > len(self._names):
            raise InvalidType(f"{self._program.name} takes {len(self._names)} inputs, but {len(args)} were given")
        if twice := kwargs.keys() & self._names[: len(args)]:
            raise InvalidType(f"{self._program.name} got two values for {', '.join(sorted(twice))}")
        return self._in_order({**dict(zip(self._names, args)), **kwargs})

    def _in_order(self, given: Mapping[str, Any]) -> tuple[Any, ...]:
        if given.keys() != self._name_set:
            problems = [f"is missing the input {name}" for name in self._names if name not in given]
            problems += [f"has no input {name!r}" for name in given if name not in self._names]
            raise InvalidType(f"{self._program.name} {' and '.join(problems)}; its inputs are {', '.join(self._names)}")
        return tuple(map(given.__getitem__, self._names))

    def __reduce__(self) -> tuple[Any, ...]:
        return Module, (self._artifact,)

    def __repr__(self) -> str:
        inputs, outputs = (", ".join(f"{k}: {v}" for k, v in side.items()) for side in (self.inputs, self.outputs))
        return f"<Module {self._program.name}({inputs}) -> ({outputs})>"


def artifact_of(module: Module) -> Artifact:
    """Returns what a module wraps. This is for texpr's own code, and is no part of the public API."""
    return module._artifact  # noqa: SLF001
