"""Starts Python on several ranks."""

import os
import shutil
import subprocess
import sys
import sysconfig


def mpiexec(count, *arguments, timeout=200):
    launcher = shutil.which("mpiexec", path=os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]]))
    assert launcher, "this test needs mpiexec, as the mpich wheel has it"
    command = [launcher, "-n", str(count), sys.executable, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=timeout, stdin=subprocess.DEVNULL)


def on_ranks(count, function, *arguments):
    """Calls a test module's function on every rank, with strings."""
    path = sys.modules[function.__module__].__file__
    call = f"import runpy, sys; runpy.run_path({path!r})[{function.__name__!r}](*sys.argv[1:])"
    return mpiexec(count, "-c", call, *arguments)


def passes_on_ranks(count, function, *arguments):
    result = on_ranks(count, function, *arguments)
    assert result.returncode == 0, result.stderr
