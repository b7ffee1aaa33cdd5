import sys

import pytest

from texpr import cli


@pytest.fixture
def texpr(monkeypatch, capsys):
    """Runs the command, and returns its exit status (or its message) and its output."""

    def run(*args):
        monkeypatch.setattr(sys, "argv", ["texpr", *map(str, args)])
        with pytest.raises(SystemExit) as caught:
            cli.main()
        return caught.value.code or 0, capsys.readouterr().out

    return run
