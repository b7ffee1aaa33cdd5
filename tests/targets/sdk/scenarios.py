"""Uses of a card, which check themselves. Each runs in a process whose environment leads to the stand-in SDK.

Usage: python -m tests.targets.sdk.scenarios TARGET TORCH SCENARIO...
TORCH is a module here whose `install` gives the torch to use.
"""

import contextlib
import importlib
import os
import re
import runpy
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import texpr as tx
from tests.models.checkpoints import llama
from tests.support import assert_close, normal
from tests.targets.exported import WEIGHT, step, step_inputs
from tests.targets.sdk import card
from texpr.models import Generator

PROMPT = [5, 17, 99, 3]


class Bench:
    def __init__(self, target, torch):
        self.target, self.torch, self.kind = target, torch, {"bang": "mlu", "xpu": "cuda"}[target]
        self.api = getattr(torch, self.kind)
        self.reference = tx.compile(step, "reference")

    def put(self, array, index=0):
        return self.torch.from_numpy(np.array(array)).to(f"{self.kind}:{index}")

    def inputs(self, *sizes, index=0):
        return [self.put(array, index) for array in step_inputs(*sizes)]

    def events(self):
        return card.events(self.target)

    def queue(self):
        return getattr(self.api.current_stream(), f"{self.kind}_stream")

    def check(self, outputs, rows):
        assert_close(tuple(map(get, outputs)), self.reference(*step_inputs(rows)), 1e-3)


def get(tensor):
    return tensor if isinstance(tensor, np.ndarray) else tensor.cpu().numpy()


def version_of(tensor):
    return tensor._version  # noqa: SLF001


def named(module, inputs):
    return dict(zip(module.inputs, inputs))


def sizes(events, *kinds):
    return [size for kind, size, *_ in events if kind in kinds]


def host_arrays(bench):
    """Weights are uploaded once, and buffers are kept."""
    module = tx.compile(step, bench.target)

    def check(rows):
        inputs = step_inputs(rows)
        actual = module(*inputs)
        assert actual[1] is inputs[2]
        bench.check(actual, rows)

    check(5), check(70)
    cold = bench.events()
    check(70), check(1)
    warm, weight = bench.events(), sizes(cold, "upload")[0]
    assert weight >= WEIGHT.nbytes and sizes(cold, "upload").count(weight) == 1
    assert weight not in sizes(warm, "upload") and not sizes(warm, "malloc")
    for vocabulary in (2, 0):
        with pytest.raises(IndexError, match=f"whose size is {vocabulary}"):
            module(*step_inputs(5, vocabulary))
    list(ThreadPoolExecutor(3).map(check, [3, 9, 4, 20]))


def no_copy_and_no_wait(bench):
    module = tx.compile(step, bench.target)
    bench.check(module(*bench.inputs(3)), 3)
    for rows in (70, 2):
        with bench.api.stream(bench.api.Stream()):
            inputs = bench.inputs(rows)
            pointer, version, _ = inputs[2].data_ptr(), version_of(inputs[2]), bench.events()
            outputs = module.run(named(module, inputs), check=False)
            assert (events := bench.events()) == [("run", bench.queue(), 0)] and bench.queue(), events
            assert outputs["cache"] is inputs[2] and inputs[2].data_ptr() == pointer and version_of(inputs[2]) > version
            assert all(each.device == inputs[0].device for each in outputs.values())
            bench.check(outputs.values(), rows)

    # A number goes up without a wait, and a check brings back only its flag.
    inputs = [*bench.inputs(4)[:4], 3.0]
    bench.events()
    module.run(named(module, inputs), check=False)
    assert bench.events() == [("upload", 4), ("run", bench.queue(), 0)]
    outputs = module(*inputs)
    assert sizes(bench.events(), "download", "copy") == [4]
    bench.check(outputs, 4)

    # The weights outlive the kernels that read them.
    bench.events()
    del module
    kinds = [kind for kind, *_ in bench.events()]
    assert kinds[0] == "wait" and set(kinds[1:]) == {"free"}


def faults(bench):
    module = tx.compile(step, bench.target)
    for vocabulary in (2, 0):
        with pytest.raises(IndexError, match=f"whose size is {vocabulary}"):
            module(*bench.inputs(5, vocabulary))
    module.run(named(module, bench.inputs(5, 2)), check=False)
    bench.check(module(*bench.inputs(5)), 5)
    bench.check(module(*step_inputs(5)), 5)
    list(ThreadPoolExecutor(3).map(lambda rows: bench.check(module(*bench.inputs(rows)), rows), [3, 9, 4, 20]))


def layouts(bench):
    """Strides, offsets, overlaps and arrays on the host all give the right result."""
    module, (table, ids, cache, at, scale) = tx.compile(step, bench.target), step_inputs(5)
    wide, out = bench.put(np.repeat(cache, 2, 1)), bench.put(np.zeros((40, 5), np.float32)).t()
    inputs = [bench.put(table.T.copy()).t(), bench.put(np.r_[ids[:1], ids])[1:], wide[:, ::2], at, scale]
    outputs = module.run(named(module, inputs), out={"y": out})
    assert outputs["y"] is out and outputs["cache"] is inputs[2]
    bench.check(outputs.values(), 5)
    assert_close(get(wide)[:, 1::2], cache, 0)

    state, tail = np.asfortranarray(cache), np.zeros(4, bool)
    outputs = module.run(named(module, [bench.put(table), ids, state, at, scale]), out={"tail": tail})
    assert outputs["cache"] is state and outputs["tail"] is tail and outputs["y"].device.type == bench.kind
    bench.check(outputs.values(), 5)


def mistakes(bench):
    module, inputs = tx.compile(step, bench.target), bench.inputs(5)
    for number, wrong, message in [
        (1, bench.put(np.zeros(5, np.int64)), "ids must be i32"),
        (0, bench.put(normal(9, 23)), r"table must be f32\[V, 24\]"),
        (3, bench.put(np.arange(5), 1), "the arrays are on cards 0 and 1"),
        (2, inputs[2][:1].expand(7, 40), "read-only or broadcast"),
    ]:
        with pytest.raises(tx.TexprError, match=message):
            module(*inputs[:number], wrong, *inputs[number + 1 :])
    other = {"bang": "xpu", "xpu": "bang"}[bench.target]
    for target in ("reference", "cuda:sm_80", other):
        with pytest.raises(TypeError, match=f'is on a [CK].*compile it for "{bench.target}"'):
            tx.compile(step, target)(*inputs)


def second_card(bench):
    module = tx.compile(step, bench.target)
    bench.check(module(*bench.inputs(2)), 2)
    bench.events()
    outputs = module(*bench.inputs(3, index=1))
    assert {each[2] for each in bench.events() if each[0] in ("malloc", "run")} == {1}
    assert outputs[0].device.index == 1 and card.runtime(bench.target).standin_card() == 0
    bench.check(outputs, 3)


def library_calls(bench):
    """XDNN's work goes on the caller's stream, or the simulator would find its operands still in use on another."""
    module = tx.compile(tx.op(x="f32[M, 24]")(lambda x: x @ tx.constant(WEIGHT)), "xpu:xpu3+xdnn")
    assert "library computes" in module.kernels[0].plan
    for rows, index in ((70, 0), (3, 0), (5, 1)):
        with bench.api.stream(bench.api.Stream()):
            assert_close(get(module(bench.put(normal(rows, 24), index))), normal(rows, 24) @ WEIGHT)


def plain_op(bench):
    """The op finds its target. Its result may overwrite its input, and it cannot fault, so it never waits."""
    sys.modules["cupy"] = None
    reverse = tx.op(lambda x, scale: x[::-1] * scale)
    x = normal(3000)
    tensor = bench.put(x)
    assert_close(get(reverse(tensor, 2)), x[::-1] * 2, 0)
    bench.events()
    assert reverse(tensor, 2).device == tensor.device
    assert bench.events() == [("run", bench.queue(), 0)]
    assert reverse(tensor[:0], 2).shape == (0,)

    module = tx.compile(reverse, bench.target, types={"x": "f32[x_0]"}, params={"scale": 2})
    module.run({"x": tensor}, out={"out": tensor})
    assert_close(get(tensor), x[::-1] * 2, 0)


def other_chip(bench):
    """The card is not the target's default machine."""
    with pytest.raises(RuntimeError, match=f"the card here takes {bench.target}:"):
        tx.compile(step, bench.target)(*bench.inputs(3))
    bench.check(step(*bench.inputs(3)), 3)


def llama_decodes(bench):
    """Between steps only a token, its position, the logits and the fault flag cross the bus."""
    with tempfile.TemporaryDirectory() as folder:
        llama(Path(folder), layers=2)
        expected = list(Generator(folder, capacity=16).tokens(PROMPT, 6))
        generator = Generator(folder, bench.target, capacity=16)
    assert len(set(expected)) > 3

    def check_step(uploads):
        events = bench.events()
        assert (sizes(events, "upload"), sorted(sizes(events, "download"))) == (uploads, [4, 101 * 4])
        assert len(sizes(events, "run")) == 1 and not sizes(events, "copy", "malloc")

    caches = [bench.put(np.zeros((1, 3, 16, 8), np.float32)) for _ in range(4)]
    given, position = PROMPT, 0
    for number, token in enumerate(expected):
        logits, *state = generator.module(bench.put([given]), bench.put([position]), *caches)
        assert get(logits).argmax() == token and all(new is old for new, old in zip(state, caches, strict=True))
        check_step([8, 8]) if number else bench.events()
        given, position = [token], position + len(given)

    # A generator keeps caches of its own there, for which it needs no torch.
    for number, (token, wanted) in enumerate(zip(generator.tokens(PROMPT, 6), expected, strict=True)):
        assert token == wanted
        check_step([8, 8]) if number else bench.events()


def example_model(bench):
    """A model of transformers runs on the card with texpr's norms. This needs the real torch."""
    from transformers import LlamaConfig, LlamaForCausalLM

    swap = runpy.run_path("examples/torch_op.py")["swap"]
    shape = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 2, "num_hidden_layers": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=101, attn_implementation="eager", **shape))
    ids = bench.torch.tensor([PROMPT])
    with bench.torch.no_grad():
        expected = model(ids).logits.numpy()
        assert swap(model.to(bench.kind)) == 5
        bench.events()
        assert_close(get(model(ids.to(bench.kind)).logits), expected, 1e-4)
    assert len(sizes(bench.events(), "run")) == 5


def compiled_model(bench):
    """The backend of torch.compile takes its target from the tensors. This needs the real torch."""
    torch = bench.torch
    model = torch.nn.Sequential(torch.nn.Linear(24, 40), torch.nn.GELU(), torch.nn.LayerNorm(40)).requires_grad_(False)
    cases = [(x, model(x).numpy()) for x in (torch.randn(7, 24), torch.randn(12, 24))]
    compiled = torch.compile(model.to(bench.kind), backend="texpr", dynamic=True, fullgraph=True)
    for x, expected in cases:
        x = x.to(bench.kind)
        bench.events()
        result = compiled(x)
        assert len(sizes(bench.events(), "run")) == 1 and result.device == x.device
        assert_close(get(result), expected, 1e-4)


def torch_extension(bench):
    """An export's glue builds into a package that needs the folder no more. This needs the real torch."""
    torch, site = bench.torch, tempfile.TemporaryDirectory()
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        others = {"bang": ["mlu590"], "xpu": []}[bench.target]
        tx.compile(step, bench.target).export(".", machines=others, glue="torch")
        os.chdir("torch_extension")
        sys.argv = ["setup.py", "-q", "build", "--build-lib", site.name]
        runpy.run_path("setup.py")
    sys.path.insert(0, site.name)
    run = importlib.import_module("texpr_step_torch").run

    bench.check(run(*bench.inputs(3)), 3)
    with bench.api.stream(bench.api.Stream()):
        inputs = bench.inputs(70)
        version, _ = version_of(inputs[2]), bench.events()
        outputs = run(*inputs, check=False)
        assert bench.events() == [("run", bench.queue(), 0)]
        assert outputs[1] is inputs[2] and version_of(inputs[2]) > version
        bench.check(outputs, 70)
    table, ids, cache, at, scale = inputs = bench.inputs(5)
    bench.check(run(table.t().contiguous().t(), ids, cache.t().contiguous().t(), at, scale), 5)
    for wrong, error, message in [
        (bench.inputs(5, 2), IndexError, "axis 0 of table"),
        ([table, at, cache, at, scale], ValueError, "ids must be Int, but is Long"),
        ([table, ids, cache, at[1:], scale], ValueError, "axis 0 of at has size 4, not 5"),
        ([table[0], ids, cache, at, scale], ValueError, "table has 1 axes, not 2"),
        ([table, ids, cache, at, scale.cpu()], ValueError, "scale is on cpu"),
    ]:
        with pytest.raises(error, match=message):
            run(*wrong)
    bench.check(run(*inputs), 5)

    class Model(torch.nn.Module):
        def forward(self, *inputs):
            return run(*inputs)[2]

    rows = {0: torch.export.Dim.DYNAMIC}
    examples = tuple(torch.from_numpy(np.array(each)) for each in step_inputs(5))
    traced = torch.export.export(Model(), examples, dynamic_shapes=((None, rows, rows, rows, None),))
    (call,) = [node for node in traced.graph.nodes if "texpr_step" in str(node.target)]
    assert re.fullmatch(r"s\d+ - 1", str(call.meta["val"][1].shape[0]))


if __name__ == "__main__":
    target, torch, *names = sys.argv[1:]
    bench = Bench(target, importlib.import_module(f"tests.targets.sdk.{torch}").install(target))
    for name in names:
        bench.events()
        globals()[name](bench)
    print("done")
