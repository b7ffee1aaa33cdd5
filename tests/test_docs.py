"""The manual's examples run, its links lead somewhere, and its lists are complete."""

import os
import re
import runpy
import subprocess
import sysconfig
from pathlib import Path

import pytest

import texpr as tx
from texpr.dsl import functions
from texpr.onnx.converters import CONVERTERS
from texpr.operator import tracer_of

PAGES = [Path("README.md"), *sorted(Path("docs").glob("*.md"))]
SETS_UP = ("pip install", "apt install", "make demo", "make test", "make bench")  # as .ci/run or the Makefile does
MARKS = {
    r"model\.onnx |HuggingFaceTB/|openai-community/|import torch": pytest.mark.models,
    "texpr generate": pytest.mark.long,
    "qemu-": pytest.mark.emulated,
}
APP = '#include "matmul.h"\nint main(void) { return !matmul_error(); }\n'


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", Path(page).read_text(), re.S)


def case(page, code):
    return pytest.param(page, code, id=page.stem, marks=[mark for cue, mark in MARKS.items() if re.search(cue, code)])


@pytest.mark.parametrize(("page", "code"), [case(page, code) for page in PAGES for code in blocks(page, "python")])
def test_python(page, code, tmp_path, capsys):
    (tmp_path / "example.py").write_text(code)
    ops = [value for value in runpy.run_path(str(tmp_path / "example.py")).values() if isinstance(value, tx.Op)]
    assert ops or capsys.readouterr().out
    assert all(tx.compile(op).kernels for op in ops if tracer_of(op).is_complete())


@pytest.mark.parametrize(("page", "code"), [case(page, code) for page in PAGES for code in blocks(page, "tx")])
def test_text(page, code):
    kernels = [tx.compile(tx.parse(code, name)).kernels for name in re.findall(r"^op (\w+)", code, re.M)]
    assert kernels and all(kernels)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("page", "code"), [case(page, "".join(blocks(page, "sh"))) for page in PAGES if blocks(page, "sh")]
)
def test_commands(page, code, tmp_path):
    """Those of one page run in order, in one folder."""
    (tmp_path / "examples").symlink_to(Path("examples").resolve())
    (tmp_path / "gated.tx").write_text(blocks("docs/tutorial.md", "tx")[0])
    (tmp_path / "app.c").write_text(APP)
    if "model.onnx " in code:
        from benchmarks import zoo

        (tmp_path / "model.onnx").symlink_to(zoo.minilm())
    script = "\n".join(line for line in code.splitlines() if not line.startswith(SETS_UP))
    environment = os.environ | {"PATH": os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])}
    done = subprocess.run(
        ["bash", "-exc", script],
        cwd=tmp_path,
        env=environment,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize(
    "transcript",
    [part for page in PAGES for block in blocks(page, "console") for part in re.split(r"(?m)^\$ texpr ", block)[1:]],
    ids=lambda transcript: transcript.partition("\n")[0],
)
def test_commands_print_what_is_shown(texpr, transcript):
    """A line of three dots stands for any number of lines."""
    command, *lines = transcript.splitlines()
    status, text = texpr(*command.split())
    assert status == 0
    assert re.fullmatch("".join(r"(?:.*\n)*?" if line == "..." else re.escape(line) + "\n" for line in lines), text)


def test_the_readme_shows_lines_that_are_generated():
    generated = iter(line.strip() for line in tx.compile("examples/rms_norm.py", "bang").source.splitlines())
    assert all(line in generated for line in blocks("README.md", "cpp")[0].splitlines())


def test_the_file_of_plans(tmp_path):
    (tmp_path / "plans.json").write_text(blocks("docs/tuning.md", "json")[0])
    assert "300 terms" in tx.compile("examples/matmul.tx", "cpu:avx2", plans=tmp_path / "plans.json").explain()


@pytest.mark.parametrize("page", PAGES, ids=str)
def test_links(page):
    for name, anchor in re.findall(r"\]\(([\w./]*\w)?(?:#([\w-]+))?\)", re.sub("(?s)```.*?```", "", page.read_text())):
        linked = page.parent / name if name else page
        assert linked.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_every_function_and_operator_is_listed():
    words = set(re.findall(r"\w+", " ".join(page.read_text() for page in PAGES)))
    assert {*functions.BY_NAME, *tx.ops.__all__, *(name for _, name in CONVERTERS)} <= words
