"""The path to a real card, through stand-ins for the vendors' SDKs whose card is the simulator.

A standalone simulator takes over its process, so whatever loads one runs in a process of its own.
"""

import json
import os
import subprocess
import sys

import pytest

import texpr as tx
from tests.distributed.launch import passes_on_ranks
from tests.targets import ranked
from tests.targets.exported import WEIGHT, fake_sdk, make, step, step_inputs

TARGETS = ["bang", "xpu"]

CALLS = """
import gc, sys
from concurrent.futures import ThreadPoolExecutor
import pytest
import texpr as tx
from tests.support import assert_close
from tests.targets.exported import step, step_inputs

module, reference = tx.compile(step, sys.argv[1]), tx.compile(step, "reference")

def check(rows):
    inputs = step_inputs(rows)
    actual = module(*inputs)
    assert actual[1] is inputs[2]
    assert_close(actual, reference(*step_inputs(rows)), 1e-3)

check(5), check(70)
print("warm", file=sys.stderr, flush=True)
check(70), check(1)
for vocabulary in (2, 0):
    with pytest.raises(IndexError, match=f"whose size is {vocabulary}"):
        module(*step_inputs(5, vocabulary))
list(ThreadPoolExecutor(3).map(check, [3, 9, 4, 20]))
del module
gc.collect()
print("done")
"""


@pytest.fixture(scope="module", params=TARGETS)
def sdk(request, tmp_path_factory):
    root = tmp_path_factory.mktemp("an sdk")
    return request.param, root, fake_sdk(root, request.param)


def python(*arguments, **variables):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)


@pytest.mark.slow
def test_a_module_runs_on_the_card_and_keeps_its_memory(sdk):
    target, root, variables = sdk
    result = python("-c", CALLS, target, **variables)
    assert result.stdout == "done\n", result.stderr
    cold, warm = (part.splitlines() for part in result.stderr.split("warm\n"))
    (upload,) = [line for line in cold if line.startswith("copy")][:1]
    assert int(upload.split()[1]) >= WEIGHT.nbytes and cold.count(upload) == 1
    assert upload not in warm and not [line for line in warm if "malloc" in line]

    commands = (root / "commands").read_text()
    assert {"bang": "--bang-mlu-arch=mtp_372", "xpu": "--xpu-arch=xpu3"}[target] in commands
    assert python("-c", CALLS, target, **variables).stdout == "done\n"
    assert (root / "commands").read_text() == commands  # the library came from the cache


@pytest.mark.long
def test_two_ranks_exchange_through_the_vendors_library(sdk, monkeypatch):
    target, _, variables = sdk
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    passes_on_ranks(2, ranked.on_card, target)


@pytest.mark.slow
def test_verify_uses_the_card_and_says_so(sdk):
    target, _, variables = sdk
    verify = ["-m", "texpr", "verify", "examples/rms_norm.py", "--target", target]
    rejected = python(*verify, **variables, FAKE_REJECTS="no such intrinsic")
    assert rejected.returncode == 1 and "no such intrinsic" in rejected.stderr and "Traceback" not in rejected.stderr
    result = python(*verify, **variables)
    assert result.returncode == 0 and f"on {target} (on the device): ok" in result.stdout and "copy" in result.stderr
    result = python(*verify, **variables, FAKE_NO_CARD="1")
    assert f"on {target} (simulated): ok" in result.stdout and "finds none" in result.stderr


@pytest.mark.slow
def test_make_check_compares_and_times(sdk, tmp_path):
    target, _, variables = sdk
    tx.compile(step, target).export(tmp_path)
    result = make(tmp_path, "all", "check", **variables)
    assert result.returncode == 0, result.stderr
    assert " us a run" in result.stdout and "matches the reference on the device" in result.stdout
    assert (tmp_path / "build" / "libstep.so").exists()


@pytest.mark.slow
def test_what_is_missing_is_named(sdk, monkeypatch, tmp_path):
    target, _, variables = sdk

    def complaint(**changes):
        with monkeypatch.context() as patch, pytest.raises(RuntimeError, match="simulate=True") as caught:
            for name, value in (variables | changes).items():
                patch.setenv(name, value)
            tx.compile(step, target)(*step_inputs(2))
        return str(caught.value)

    for name in variables.keys() - {"XCCL_PATH"}:
        assert f"{name} is {tmp_path}, which has no " in complaint(**{name: str(tmp_path)})
    assert "finds none); " in complaint(FAKE_NO_CARD="1")
    assert "needs make and a C++ compiler" in complaint(PATH=str(tmp_path))


@pytest.mark.slow
@pytest.mark.parametrize("sdk", ["bang"], indirect=True)
def test_the_sdk_is_found_on_the_path_and_the_card_is_told_apart(sdk, tmp_path):
    variables = {"PATH": f"{sdk[1]}/bin:{os.environ['PATH']}", "FAKE_ARCH": "592"}
    rows = json.loads(python("-m", "texpr", "targets", "--json", **variables).stdout)["targets"]
    status = {row["name"]: row["status"] for row in rows}
    assert "the card here takes bang:mlu590" in status["bang:mlu370"]
    assert status["bang:mlu590"].startswith("runs here")
    verify = python("-m", "texpr", "verify", "examples/matmul.tx", "--target", "bang", **variables, FAKE_REJECTS="x")
    assert "building matmul for bang:mlu590 failed" in verify.stderr
    tx.compile(step, "bang").export(tmp_path)
    assert f"{sdk[1]}/bin/cncc" in make(tmp_path, "-n", **variables).stdout
