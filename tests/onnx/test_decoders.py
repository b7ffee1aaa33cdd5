"""Decoders: with past and present as inputs and outputs, and with InfiniTensor's cache that is updated in place."""

import numpy as np
import onnxruntime
import pytest
from onnx import TensorProto
from onnx.helper import make_node

import texpr as tx
from tests.onnx.test_import import node
from tests.support import assert_close, build, normal, onnx_model, softmax
from texpr import pipeline

TARGETS = ["cpu", "cuda", "bang", "xpu"]


def cached(kind=TensorProto.INT64, position=(1,), batch="B"):
    caches, row = [batch, 2, 20, 16], [batch, 2, 1, 16]
    inputs = {"keys": caches, "values": caches, "q": row, "k": row, "v": row, "p": (kind, position)}
    return onnx_model([node("a = AttentionKVCache keys values q k v p"), node("y = Neg a")], inputs)


@pytest.mark.parametrize("target", [*TARGETS, "reference"])
def test_attention_kv_cache(target):
    module = build(cached(), target)
    keys, values = np.full((2, 2, 2, 20, 16), np.nan, np.float32)
    q, k, v = normal(3, 2, 2, 20, 16)
    for p in range(20):
        now = np.s_[:, :, p : p + 1]
        y = module.run({"keys": keys, "values": values, "q": q[now], "k": k[now], "v": v[now], "p": np.array([p])})["y"]
        assert_close(y, -softmax(q[now] @ k[:, :, : p + 1].swapaxes(2, 3) / 4) @ v[:, :, : p + 1])
        assert np.isnan(keys[:, :, p + 1 :]).all()
    for p in (20, -1):
        with pytest.raises(IndexError, match="the KV cache is full, or a position is negative"):
            module(keys, values, q[now], q[now], q[now], np.array([p]))
    assert_close((keys, values), (k, v), 0)


@pytest.mark.parametrize(
    ("declared", "position"), [((), 3), ((1, 1), [[3]]), (("B", 1), [[3], [7]]), (("B",), [3, 7])], ids=str
)
def test_the_forms_of_a_position(declared, position):
    (keys, values), (q, k, v) = normal(2, 2, 2, 20, 16), normal(3, 2, 2, 1, 16)
    y, *_ = tx.compile(cached(TensorProto.INT32, declared))(keys, values, q, k, v, np.int32(position))
    for b, p in enumerate(np.broadcast_to(np.ravel(position), 2)):
        assert_close((keys[b, :, p], values[b, :, p]), (k[b, :, 0], v[b, :, 0]), 0)
        assert_close(y[b], -softmax(q[b] @ keys[b, :, : p + 1].swapaxes(1, 2) / 4) @ values[b, :, : p + 1])


@pytest.mark.parametrize("caches", ["keys keys", "keys twice"])
def test_a_cache_must_be_an_input_of_its_own(caches):
    model = cached()
    model.graph.node[0].input[:2] = caches.split()
    model.graph.node.insert(0, node("twice = Add values values"))
    with pytest.raises(tx.TexprError, match="must be an input of its own"):
        tx.compile(model)


def assert_decodes(path_or_model, target, vocabulary, monkeypatch):
    """Each side gets its own present back as its past."""
    is_model = hasattr(path_or_model, "graph")
    peer = onnxruntime.InferenceSession(path_or_model.SerializeToString() if is_model else path_or_model)
    module = build(path_or_model, target)
    monkeypatch.delattr(pipeline, "schedule")
    pasts = {x.name: x.shape for x in peer.get_inputs() if x.name.startswith("past")}
    rng = np.random.default_rng(0)
    for batch, lengths in [(2, [5, 1, 1, 3, 1]), (1, [1, 1, 17])]:
        ours = theirs = [np.zeros((batch, shape[1], 0, shape[3]), np.float32) for shape in pasts.values()]
        for length in lengths:
            past = ours[0].shape[2]
            given = {
                "ids": rng.integers(0, vocabulary, (batch, length)),
                "mask": np.ones((batch, past + length), np.int64),
                "positions": np.tile(np.arange(past, past + length), (batch, 1)),
            }
            given["mask"][1:, 1:2] = 0
            logits, *ours = module.run(given | dict(zip(pasts, ours))).values()
            expected, *theirs = peer.run(None, given | dict(zip(pasts, theirs)))
            assert_close((logits, *ours), (expected, *theirs))


def small_decoder():
    """One layer, with the shape arithmetic and the masks that exporters write."""
    nodes = [node("e = Gather words ids"), node("p = Gather places positions"), node("x = Add e p")]
    nodes += [node("h = LayerNormalization x gain"), node("qkv = MatMul h wide")]
    nodes += [make_node("Split", ["qkv"], list("qkv"), axis=2)]
    for name in "qkv":
        nodes += [node(f"{name}4 = Reshape {name} heads"), node(f"{name}t = Transpose {name}4", perm=[0, 2, 1, 3])]
    nodes += [node(f"present_{name} = Concat past_{name} {name}t", axis=-2) for name in "kv"]
    for name, source in [("old", "past_k"), ("total", "present_k")]:
        nodes += [node(f"{name}_shape = Shape {source}"), node(f"{name} = Gather {name}_shape two")]
    nodes += [node("rows = Range old total one"), node("columns = Range zero total one")]
    nodes += [node("column = Unsqueeze rows last"), node("causal = LessOrEqual columns column")]
    nodes += [node("kept = Cast mask", to=TensorProto.BOOL), node("kept4 = Unsqueeze kept middle")]
    nodes += [node("seen = And causal kept4"), node("turned = Transpose present_k", perm=[0, 1, 3, 2])]
    nodes += [node("raw = MatMul qt turned"), node("scores = Where seen raw lowest"), node("w = Softmax scores")]
    nodes += [node("a = MatMul w present_v"), node("at = Transpose a", perm=[0, 2, 1, 3])]
    nodes += [node("a3 = Reshape at flat"), node("r = Add x a3"), node("logits = MatMul r head")]
    tokens, past = (TensorProto.INT64, ["batch", "length"]), ["batch", 2, "past", 8]
    inputs = {"ids": tokens, "mask": (TensorProto.INT64, ["batch", "past + length"]), "positions": tokens}
    weights = {"words": normal(30, 16), "places": normal(32, 16), "gain": normal(16), "wide": normal(16, 48) / 8}
    weights |= {"head": normal(16, 30), "heads": [0, 0, 2, 8], "flat": [0, 0, -1], "lowest": np.float32(-3.4e38)}
    weights |= {"zero": 0, "one": 1, "two": 2, "last": [-1], "middle": [1, 2]}
    return onnx_model(nodes, inputs | {"past_k": past, "past_v": past}, ["logits", "present_k", "present_v"], **weights)


@pytest.mark.quick(1)
@pytest.mark.parametrize("target", TARGETS)
def test_a_decoder_with_past_and_present(target, monkeypatch):
    assert_decodes(small_decoder(), target, 30, monkeypatch)


@pytest.mark.models
@pytest.mark.sampled
@pytest.mark.parametrize("dynamo", [False, True])
@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_a_decoder_that_torch_exports(family, dynamo, tmp_path, monkeypatch):
    import torch
    import transformers

    from benchmarks.zoo import export

    class Step(torch.nn.Module):
        def __init__(self, model):
            super().__init__()
            self.model = model

        def forward(self, ids, mask, positions, k0, v0, k1, v1):
            cache = transformers.DynamicCache([(k0, v0), (k1, v1)])
            logits = self.model(ids, attention_mask=mask, position_ids=positions, past_key_values=cache).logits
            return logits, *(x for layer in cache.layers for x in (layer.keys, layer.values))

    torch.manual_seed(0)
    sizes = {"vocab_size": 50, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
    sizes |= {"intermediate_size": 48, "num_key_value_heads": 2} if family == "llama" else {}
    config = transformers.AutoConfig.for_model(family, **sizes, initializer_range=0.2, bos_token_id=0, eos_token_id=0)
    pasts = {f"past{n}": torch.randn(2, sizes.get("num_key_value_heads", 4), 5, 8) for n in range(4)}
    inputs = {"ids": torch.ones(2, 3).long(), "mask": torch.ones(2, 8).long(), "positions": torch.ones(2, 3).long()}
    axes = {name: {0: "batch", 1: "total" if name == "mask" else "length"} for name in inputs}
    axes |= {name: {0: "batch", 2: "past"} for name in pasts}
    model = Step(transformers.AutoModelForCausalLM.from_config(config))
    assert_decodes(export(model, inputs | pasts, axes, tmp_path / "step.onnx", dynamo), "cpu", 50, monkeypatch)
