"""Turns sentences into embeddings with MiniLM, and ranks them by likeness to the first.

Needs the llm extra. Run: python examples/embed.py "A first sentence." "Another one."
"""

import json
import sys
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import texpr as tx

MODEL = "Xenova/all-MiniLM-L6-v2"
SENTENCES = ["How do I bake bread?", "A recipe for a sourdough loaf.", "The train leaves at noon.", "Knead the dough."]


@tx.op(hidden="f32[B, S, H]", mask="i64[B, S]")
def pool(hidden: tx.Tensor, mask: tx.Tensor) -> tx.Tensor:
    """The mean over each sentence's own tokens, scaled to length 1."""
    total = tx.compute(lambda b, h: tx.sum(lambda s: hidden[b, s, h] * mask[b, s]))
    return total * tx.rsqrt(tx.sum(total * total, axis=1, keepdims=True))


def embed(sentences: list[str]) -> np.ndarray:
    settings = json.loads(Path(hf_hub_download(MODEL, "tokenizer.json")).read_bytes())
    settings["padding"]["strategy"], settings["truncation"]["max_length"] = "BatchLongest", 512
    tokenizer = Tokenizer.from_str(json.dumps(settings))
    encodings = getattr(tokenizer, "compile", lambda: tokenizer)().encode_batch(sentences)  # a step since tokenizers 1
    ids = np.array([encoding.ids for encoding in encodings], np.int64)
    mask = np.array([encoding.attention_mask for encoding in encodings], np.int64)
    encoder = tx.compile(hf_hub_download(MODEL, "onnx/model.onnx"))  # once, for any batch and length
    return pool(encoder(input_ids=ids, attention_mask=mask, token_type_ids=np.zeros_like(ids)), mask)


if __name__ == "__main__":
    texts = sys.argv[1:] or SENTENCES
    vectors = embed(texts)
    for likeness, text in sorted(zip(vectors @ vectors[0], texts), reverse=True):
        print(f"{likeness:6.3f}  {text}")
