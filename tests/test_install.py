"""An installed texpr, away from the checkout."""

import fnmatch
import os
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


def test_every_file_of_the_package_is_shipped():
    patterns = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["package-data"]["*"]
    files = [path for path in (ROOT / "texpr").rglob("*") if path.is_file() and path.suffix not in (".py", ".pyc")]
    assert files
    assert not [path for path in files if not any(fnmatch.fnmatch(path.name, pattern) for pattern in patterns)]


@pytest.mark.long
@pytest.mark.parametrize("form", ["wheel", "git"])
def test_a_clean_installation_works(form, tmp_path):
    """It installs what is committed, and needs a package index and the Hugging Face hub."""
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    environment["TEXPR_CACHE_DIR"] = str(tmp_path / "cache")

    def run(*command):
        done = subprocess.run(list(map(str, command)), cwd=tmp_path, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    run("git", "clone", "--quiet", ROOT, "source")
    run(sys.executable, "-m", "venv", "environment")
    python, texpr = (tmp_path / "environment/bin" / name for name in ("python", "texpr"))
    url = f"git+{(tmp_path / 'source').as_uri()}"
    if form == "wheel":
        run(python, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", "dist", "./source")
        url = next((tmp_path / "dist").glob("texpr-*.whl")).as_uri()
    run(python, "-m", "pip", "install", url)
    tracked = run("git", "-C", "source", "ls-files", "texpr").splitlines()
    shutil.copy(tmp_path / "source/examples/embed.py", tmp_path)
    shutil.rmtree(tmp_path / "source")

    site = Path(run(python, "-c", "import texpr; print(texpr.__file__)").strip()).parents[1]
    assert site.is_relative_to(tmp_path / "environment")
    assert not [name for name in tracked if not (site / name).is_file()]
    assert "__mlu_global__" in run(texpr, "compile", "--target", "bang")
    verdicts = run(texpr, "verify", "--target", "all")
    assert all(f" on {family}" in verdicts for family in ("cpu", "cuda", "bang", "xpu"))
    assert "skipped" not in verdicts
    run(python, "-m", "pip", "install", "huggingface_hub", "tokenizers")
    ranked = run(python, "embed.py", "How do I bake bread?", "The train leaves at noon.", "A recipe for a loaf.")
    assert [line.split()[1] for line in ranked.splitlines()] == ["How", "A", "The"]
