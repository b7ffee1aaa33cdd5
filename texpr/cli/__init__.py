"""The `texpr` command."""

import os
import sys
import traceback

from texpr import ranks
from texpr.cli.commands import app
from texpr.errors import TexprError


def _in_users_file(error: Exception) -> str | None:
    """Where an error arose, if that was while a Python file of the user's ran."""
    frames = list(traceback.walk_tb(error.__traceback__))
    own = [(frame, line) for frame, line in frames if frame.f_globals.get("__name__", "").startswith("texpr_loaded_")]
    if not own or frames[-1][0].f_globals.get("__name__", "").startswith("texpr."):
        return None
    return f"{own[-1][0].f_code.co_filename}:{own[-1][1]}"


def main() -> None:
    try:
        _run()
    except BaseException as error:
        if not isinstance(error, SystemExit) or error.code:
            ranks.fail()
        raise


def _run() -> None:
    try:
        app(prog_name="texpr")
    except TexprError as error:
        sys.exit(f"texpr: {error}")
    except MemoryError as error:
        sys.exit(f"texpr: out of memory: {error}")
    except BrokenPipeError:  # the reader, such as `head`, has had enough
        ranks.fail()
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except Exception as error:
        if (place := _in_users_file(error)) is None:
            raise
        sys.exit(f"texpr: {place}: {type(error).__name__}: {error}")
