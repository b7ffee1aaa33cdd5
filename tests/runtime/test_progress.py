"""A long compile shows what it is doing on a terminal, and nowhere else."""

import io
import sys
import time

import pytest

import texpr as tx
from texpr import pipeline, progress


@pytest.mark.parametrize(("is_terminal", "delay", "shows"), [(True, 0, True), (True, 600, False), (False, 0, False)])
def test_progress(is_terminal, delay, shows, monkeypatch, tmp_path):
    screen, schedule = io.StringIO(), pipeline.schedule
    screen.isatty = lambda: is_terminal

    def slowly(*arguments):
        end = time.monotonic() + (30 if shows else 0.4)
        while time.monotonic() < end and "scheduling" not in screen.getvalue():
            time.sleep(0.01)
        return schedule(*arguments)

    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("TEXPR_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(sys, "stderr", screen)
    monkeypatch.setattr(progress, "DELAY", delay)
    monkeypatch.setattr(pipeline, "schedule", slowly)
    tx.compile(tx.op(x="f32[N]")(lambda x: x + 1))
    assert "compiling: scheduling" in screen.getvalue() if shows else not screen.getvalue()
