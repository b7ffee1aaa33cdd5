"""The torch backend and custom operators beside Inductor, all with `dynamic=True`."""

import argparse
import functools
import time
from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch.nn import functional

from benchmarks import method, operators
from texpr.torch import custom_op

BACKENDS = ("texpr", "inductor")
BATCHES = (1, 4)
GPT = {
    "vocab_size": 4096,
    "n_positions": 256,
    "n_embd": 256,
    "n_layer": 4,
    "n_head": 4,
    "bos_token_id": 0,
    "eos_token_id": 0,
}


def _pictures(batch: int) -> dict[str, Any]:
    return {"pixel_values": torch.randn(batch, 3, 224, 224)}


def _sentences(batch: int) -> dict[str, Any]:
    return {"input_ids": torch.randint(30000, (batch, 128)), "attention_mask": torch.ones(batch, 128, dtype=torch.long)}


MODELS: dict[str, tuple[Callable[[], Any], Callable[[int], dict[str, Any]]]] = {
    "BERT-base": (lambda: transformers.BertModel(transformers.BertConfig()), _sentences),
    "ResNet-50": (lambda: transformers.ResNetModel(transformers.ResNetConfig()), _pictures),
    "ViT-base": (lambda: transformers.ViTModel(transformers.ViTConfig()), _pictures),
}


def _check(actual: Any, expected: Any, tolerance: float = 1e-4) -> None:
    torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance * float(expected.detach().abs().max()))


def first_call(name: str, backend: str) -> None:
    """Prints the seconds of a model's first call. It runs in a new process, with every cache empty."""
    make, inputs = MODELS[name]
    model, given = make().eval(), inputs(BATCHES[-1])
    start = time.perf_counter()
    with torch.no_grad():
        torch.compile(model, backend=backend, dynamic=True)(**given)
    print(time.perf_counter() - start)


def first_calls() -> None:
    code = "import os, sys; os.environ['TORCHINDUCTOR_CACHE_DIR'] = os.environ['TEXPR_CACHE_DIR']\n"
    code += "from benchmarks.pytorch import first_call; first_call(*sys.argv[1:])"
    rows = []
    for name in MODELS:
        method.progress(f"the first call of {name}")
        ours, theirs, tracing = (method.in_new_process(code, name, each)[0] for each in (*BACKENDS, "aot_eager"))
        rows.append([name, f"{ours:.1f}", f"{theirs:.1f}", f"{ours / theirs:.2f}", f"{tracing:.1f}"])
    method.report(["First call", "texpr, s", "Inductor, s", "Of Inductor's", "`aot_eager`, s"], rows)


def _row(name: str, engines: dict[str, Callable[[], Any]], rounds: int) -> tuple[list[str], float]:
    seconds = method.compare(engines, rounds)
    ratio = seconds["inductor"] / seconds["texpr"]
    return [name, *(f"{each * 1e3:.2f}" for each in seconds.values()), f"{ratio:.2f}x"], ratio


def _report(title: str, rows: list[tuple[list[str], float]]) -> None:
    head = [title, "texpr, ms", "Inductor, ms", "Eager, ms", "Over Inductor"]
    method.report(head, [row for row, _ in rows], [ratio for _, ratio in rows] if len(rows) > 1 else ())


def _compiled(function: Any) -> dict[str, Any]:
    torch.compiler.reset()
    return {each: torch.compile(function, backend=each, dynamic=True) for each in BACKENDS} | {"eager": function}


def inference(rounds: int) -> None:
    rows = []
    for name, (make, inputs) in MODELS.items():
        models = _compiled(make().eval())
        for batch in BATCHES:
            method.progress(f"{name}, a batch of {batch}")
            given = inputs(batch)
            engines = {key: functools.partial(model, **given) for key, model in models.items()}
            with torch.no_grad():
                results = {key: call().last_hidden_state for key, call in engines.items()}
                _check(results["texpr"], results["eager"])
                rows.append(_row(f"{name}, a batch of {batch}", engines, rounds))
    _report("Inference", rows)


def training(rounds: int) -> None:
    """A step is the forward and the backward pass, and then torch's own AdamW."""
    rows = []
    for dropout in (0.0, 0.1):
        method.progress(name := f"GPT of 4 x 256, 8 x 128 tokens, dropout {dropout}")
        drops = dict.fromkeys(("attn_pdrop", "embd_pdrop", "resid_pdrop"), dropout)
        model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**GPT, **drops, use_cache=False))
        optimiser, ids = torch.optim.AdamW(model.parameters(), 1e-4), torch.randint(GPT["vocab_size"], (8, 129))

        def loss(inputs: Any, targets: Any) -> Any:
            return functional.cross_entropy(model(inputs).logits.flatten(0, 1), targets.flatten())

        def step(forward: Any) -> None:
            optimiser.zero_grad()
            forward(*batch).backward()
            optimiser.step()

        batch, losses = (ids[:, :-1].contiguous(), ids[:, 1:].contiguous()), _compiled(loss)
        _check(losses["texpr"](*batch), losses["eager"](*batch), 1e-2 if dropout else 1e-5)
        rows.append(_row(name, {key: functools.partial(step, each) for key, each in losses.items()}, rounds))
    _report("A training step", rows)


def fused(rounds: int) -> None:
    """texpr's side is each formula as a custom operator, whose backward pass `tx.vjp` derives."""
    rows = []
    for name, op, arrays, eager in operators.cases()[:-1]:
        method.progress(name)
        inputs = [torch.from_numpy(x).requires_grad_(x.dtype.kind == "f") for x in arrays]
        leaves, weights = [x for x in inputs if x.requires_grad], torch.randn_like(eager(*inputs))

        def gradients(function: Any) -> Any:
            return torch.autograd.grad(function(*inputs), leaves, weights)

        functions = _compiled(eager) | {"texpr": custom_op(op)}
        for actual, expected in zip(gradients(functions["texpr"]), gradients(eager)):
            _check(actual, expected)
        rows.append(_row(name, {key: functools.partial(gradients, each) for key, each in functions.items()}, rounds))
    _report("Forward and backward", rows)


if __name__ == "__main__":
    parts = {"inference": inference, "training": training, "fused": fused, "first": lambda _: first_calls()}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"some of {', '.join(parts)}")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    method.keep_freed_memory()
    torch.set_num_threads(method.THREADS)
    print(method.hardware(), end="\n\n")
    for part in arguments.parts or parts:
        parts[part](arguments.rounds)
