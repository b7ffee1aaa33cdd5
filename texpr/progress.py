"""Shows on a terminal what a long compile is doing."""

import contextlib
import contextvars
import sys
import threading
import time
from collections.abc import Iterator

DELAY = 2.0  # seconds before anything is shown
_doing: contextvars.ContextVar[list[str] | None] = contextvars.ContextVar("doing", default=None)


def _show(doing: list[str], done: threading.Event) -> None:
    start = time.monotonic()
    if done.wait(DELAY):
        return
    from rich.console import Console
    from rich.live import Live
    from rich.text import Text

    def line() -> Text:
        names = ": ".join(dict.fromkeys(doing))
        return Text(f"texpr, {time.monotonic() - start:.0f} s: {names}", no_wrap=True, overflow="ellipsis")

    console = Console(stderr=True)
    with Live(console=console, get_renderable=line, transient=True, redirect_stdout=False, redirect_stderr=False):
        done.wait()


@contextlib.contextmanager
def doing(what: str) -> Iterator[None]:
    """Names the work within. If the outermost takes long, a line shows the names of all that is under way."""
    with contextlib.ExitStack() as stack:
        if (names := _doing.get()) is None:
            stack.callback(_doing.reset, _doing.set(names := []))
            if sys.stderr is not None and sys.stderr.isatty():
                (shower := threading.Thread(target=_show, args=(names, done := threading.Event()), daemon=True)).start()
                stack.callback(shower.join)
                stack.callback(done.set)
        names.append(what)
        stack.callback(names.pop)
        yield
