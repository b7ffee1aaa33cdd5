"""The manual's examples run, and its lists are complete."""

import re
import runpy
from pathlib import Path

import pytest

import texpr as tx
from texpr.dsl import functions
from texpr.onnx.converters import CONVERTERS

PAGES = [Path("README.md"), *sorted(Path("docs").glob("*.md"))]
BLOCKS = [(page, *found) for page in PAGES for found in re.findall(r"```(python|tx)\n(.*?)```", page.read_text(), re.S)]


@pytest.mark.parametrize(("page", "language", "code"), BLOCKS, ids=[f"{page}-{kind}" for page, kind, _ in BLOCKS])
def test_example(page, language, code, tmp_path):
    if language == "tx":
        ops = [tx.parse(code, name) for name in re.findall(r"^op (\w+)", code, re.M)]
    else:
        (tmp_path / "example.py").write_text(code)
        ops = [value for value in runpy.run_path(tmp_path / "example.py").values() if isinstance(value, tx.Op)]
    assert ops
    assert all(tx.compile(op).kernels for op in ops if op._is_complete())


def test_every_function_and_operator_is_listed():
    words = set(re.findall(r"\w+", " ".join(page.read_text() for page in PAGES)))
    assert {*functions.BY_NAME, *tx.ops.__all__, *(name for _, name in CONVERTERS)} <= words
