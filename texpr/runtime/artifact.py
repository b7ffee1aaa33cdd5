"""The interface of a compiled program. `Module` shows part of it to users, and `artifact_of` gives texpr the rest."""

import abc
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from texpr.ir.index import Var
from texpr.ir.program import Program
from texpr.ir.text import output_types
from texpr.runtime.backend import Backend, Launcher
from texpr.runtime.counters import RunCounters

# Takes the inputs in order, the buffers for `out=`, and whether to report bad indices. Returns the outputs in order.
Call = Callable[[Sequence[Any], Mapping[str, Any], bool], Sequence[Any]]
# It is for arguments of certain forms, and returns None if it has done nothing and the `Call` must be used.
SteadyCall = Callable[[Sequence[Any], Mapping[str, Any], bool], Sequence[Any] | None]


class Artifact(abc.ABC):
    """A program that is ready to run, to describe itself and to be saved. It can be pickled."""

    # It has the inputs, outputs, dims and guards. Its formulas may be missing, as they are in a snapshot.
    program: Program
    launcher: Launcher | None = None  # if it takes arrays that lie in a real device's memory
    weight_bytes = 0  # of the weights that it has loaded into this process

    @property
    @abc.abstractmethod
    def call(self) -> Call:
        """The function that runs it. Callers keep this, so that a call does not pass through the artifact."""

    def call_like(self, values: Sequence[Any]) -> SteadyCall:
        """Returns the quickest function for inputs of the same forms as these, with which it has just been called."""
        return self.call

    @property
    @abc.abstractmethod
    def backend(self) -> Backend:
        """All that the compiler made: the schedule, the host program and the source. Asking may compile again."""

    @property
    def parts(self) -> list["Artifact"]:
        """The programs that were compiled for it. There are several if the host reads a size from data on the way."""
        return [self]

    @property
    def outline(self) -> str:
        """How the host strings the parts together, in words. It is empty if the program is compiled whole."""
        return ""

    def parts_at(self, dims: Mapping[Var, int]) -> list[tuple["Artifact", Mapping[Var, int]]]:
        """Returns the parts that a call at some sizes runs, in order, each with its dims."""
        return [(self, dims)]

    def parts_called(self, values: Sequence[Any]) -> list[tuple["Artifact", Sequence[Any]]]:
        """Returns the parts that a call on some host arrays runs, in order, each with its inputs. It may make it."""
        return [(self, values)]

    @property
    def counters(self) -> RunCounters | None:
        """What a simulator counted in the last run, if there was one."""
        return None

    @property
    def output_types(self) -> dict[str, str]:
        return output_types(self.program)

    @abc.abstractmethod
    def export(self, folder: Path, machines: Sequence[str], glue: Sequence[str]) -> None:
        """Writes a folder that builds and runs without Python, with code for more machines and glue for frameworks."""

    @abc.abstractmethod
    def save(self, path: Path, native: bool) -> None:
        """Writes a .txm file, which with `native` holds a snapshot too."""
