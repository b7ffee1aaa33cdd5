"""The processes that `mpiexec` started, and exchanges between them in host memory. Alone, a process is rank 0 of 1."""

import functools
import os
import sys
from typing import Any, TypeVar

import numpy as np
import numpy.typing as npt

from texpr.errors import Unavailable

REDUCTIONS = ("sum", "prod", "min", "max")
KINDS = (*REDUCTIONS, "gather", "broadcast", "send", "recv")
_SIZES = ("PMI_SIZE", "OMPI_COMM_WORLD_SIZE")  # that launchers set
_Value = TypeVar("_Value")


@functools.cache
def _mpi() -> Any:
    """None in a process that runs alone."""
    is_launched = any(os.environ.get(name, "1") != "1" for name in _SIZES) or "PMIX_RANK" in os.environ
    if not is_launched and "mpi4py.MPI" not in sys.modules:
        return None
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        raise Unavailable(
            f'running under mpiexec needs pip install ".[mpi]" and an MPI, such as mpich: {error}'
        ) from None
    if MPI.COMM_WORLD.size == 1:
        if any(os.environ.get(name, "1") != "1" for name in _SIZES):
            raise Unavailable("mpiexec belongs to another MPI than the one that mpi4py loaded")
        return None
    report = sys.excepthook

    def fail_and_report(*error: Any) -> None:
        fail()
        report(*error)

    sys.excepthook = fail_and_report
    _groups(MPI)  # every rank must make them, even one that takes part in no exchange
    return MPI


@functools.cache
def _groups(mpi: Any) -> tuple[Any, Any]:
    """All the ranks, and those of this host. They are texpr's own, so that its messages never meet the program's."""
    return mpi.COMM_WORLD.Dup(), mpi.COMM_WORLD.Split_type(mpi.COMM_TYPE_SHARED)


def _world() -> Any:
    return _groups(_mpi())[0]


def rank() -> int:
    return int(_mpi().COMM_WORLD.rank) if _mpi() else 0


def count() -> int:
    return int(_mpi().COMM_WORLD.size) if _mpi() else 1


def on_this_host() -> tuple[int, int]:
    """This process's number among those of its host, and how many those are."""
    local = _groups(_mpi())[1] if _mpi() else None
    return (local.rank, local.size) if local else (0, 1)


def fail() -> None:
    """Makes this process's exit end the whole job. Otherwise the others would wait for it forever."""
    if "mpi4py.MPI" in sys.modules:
        from mpi4py.run import set_abort_status

        set_abort_status(1)


def agreed(value: _Value) -> _Value:
    """Rank 0's."""
    return _world().bcast(value) if _mpi() else value


def exchange(kind: str, peer: int, source: npt.NDArray[Any], target: npt.NDArray[Any]) -> None:
    """On flat arrays. `peer` is the root, or the other end."""
    mpi = _mpi()
    if kind == "send":
        _world().Send(source.view(np.uint8), peer)
    elif kind == "recv":
        _world().Recv(target.view(np.uint8), peer)
    elif mpi is None:
        target[:] = source
    elif kind == "gather":
        _world().Allgather(source.view(np.uint8), target.view(np.uint8))
    elif kind == "broadcast":
        target[:] = source
        _world().Bcast(target.view(np.uint8), peer)
    else:
        _world().Allreduce(source, target, getattr(mpi, kind.upper()))
