"""A pytest plugin that saves each program that the tests compile, as `<recording>/programs/<machine>/<name>.txm`.

A .txm file holds the program and its options, and every release opens it. It cannot hold a planner or a machine that
a test has made up, so such a program is replayed with the default planner on the machine of the same name.
"""

import functools
import hashlib
import os
import re
import sys
import uuid
from pathlib import Path

from tests.replay.recording import VARIABLE, programs_of
from texpr import pipeline
from texpr.artifacts import txm
from texpr.targets import registry


def pytest_configure():
    """Every compile passes through `backend_for`, so that is the one function to wrap."""
    folder, original = programs_of(Path(os.environ[VARIABLE])), pipeline.backend_for

    @functools.wraps(original)
    def recording(program, target, options, *rest, **named):
        backend = original(program, target, options, *rest, **named)
        if target != "reference":
            save(folder, program, target, options)
        return backend

    # Some modules have already imported it by name.
    for name, module in list(sys.modules.items()):
        if name.startswith("texpr.") and vars(module).get(original.__name__) is original:
            setattr(module, original.__name__, recording)


def save(folder, program, target, options):
    """The file is named after its content, so a program that many tests compile is kept once."""
    folder /= registry.find(target).machine.name.replace(":", "-")
    folder.mkdir(parents=True, exist_ok=True)
    draft = folder.parent / f"{uuid.uuid4().hex}.txm"
    txm.write(program, target, options, None, draft)
    with draft.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    name = re.sub(r"\W", "_", program.name, flags=re.ASCII)[:40]
    path = draft.replace(folder / f"{name}-{digest[:12]}.txm")
    path.with_suffix(".test").write_text(os.environ.get("PYTEST_CURRENT_TEST", "").removesuffix(" (call)"))
