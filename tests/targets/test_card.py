"""The path to a real card, through stand-ins for the vendors' SDKs whose card is the simulator."""

import json
import os

import pytest

import texpr as tx
from tests.distributed.launch import passes_on_ranks
from tests.targets import ranked
from tests.targets.exported import make, step, step_inputs
from tests.targets.sdk.build import fake_sdk, play, python

TARGETS = ["bang", "xpu"]
WITH_TENSORS = ["no_copy_and_no_wait", "faults", "layouts", "mistakes", "second_card"]
CALL = """
import sys
import texpr as tx
from tests.targets.exported import step, step_inputs
tx.compile(step, sys.argv[1])(*step_inputs(2))
"""


@pytest.fixture(params=TARGETS)
def sdk(request):
    return request.param, *fake_sdk(request.param)


@pytest.mark.slow
def test_a_module_runs_on_the_card_with_arrays_or_tensors(sdk):
    target, root, _ = sdk
    play(target, "host_arrays", *WITH_TENSORS)
    commands = (root / "commands").read_text()
    assert {"bang": "--bang-mlu-arch=mtp_372", "xpu": "--xpu-arch=xpu3"}[target] in commands
    play(target, "host_arrays")
    assert (root / "commands").read_text() == commands  # the library came from the cache


@pytest.mark.slow
@pytest.mark.parametrize("sdk", ["xpu", pytest.param("bang", marks=pytest.mark.long)], indirect=True)
def test_an_op_finds_the_target_of_its_tensors(sdk):
    play(sdk[0], "plain_op")


@pytest.mark.long
def test_an_op_finds_the_machine_of_its_tensors(sdk):
    target, root, _ = sdk
    arch, flag = {"bang": ("592", "mtp_592"), "xpu": ("2", "xpu2")}[target]
    play(target, "other_chip", FAKE_ARCH=arch)
    assert flag in (root / "commands").read_text().splitlines()[-1]


@pytest.mark.slow
def test_llama_decodes_with_its_caches_on_the_card(sdk):
    play(sdk[0], "llama_decodes")


@pytest.mark.long
def test_the_real_torch_does_the_same(sdk):
    play(sdk[0], *WITH_TENSORS, "plain_op", "example_model", "compiled_model", torch="real_torch")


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
    assert result.returncode == 0 and f"on {target} (on the device): ok" in result.stdout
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
    result = python("-c", CALL, target, **variables, FAKE_NO_CARD="1", PATH=str(tmp_path))
    assert "finds none) and make and a C++ compiler such as g++; " in result.stderr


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
