"""Turns sentences into embeddings with MiniLM, and ranks them by likeness to the first.

Needs the llm extra. Run: python examples/embed.py "A first sentence." "Another one."
"""

import sys

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Padding, Tokenizer, Truncation

import texpr as tx

MODEL = "Xenova/all-MiniLM-L6-v2"
SENTENCES = ["How do I bake bread?", "A recipe for a sourdough loaf.", "The train leaves at noon.", "Knead the dough."]


@tx.op(hidden="f32[B, S, H]", mask="i64[B, S]")
def pool(hidden: tx.Tensor, mask: tx.Tensor) -> tx.Tensor:
    """The mean over each sentence's own tokens, scaled to length 1."""
    total = tx.compute(lambda b, h: tx.sum(lambda s: hidden[b, s, h] * mask[b, s]))
    return total * tx.rsqrt(tx.sum(total * total, axis=1, keepdims=True))


def embed(sentences: list[str]) -> np.ndarray:
    tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json"))
    tokenizer.padding, tokenizer.truncation = Padding(), Truncation(512)
    encodings = tokenizer.compile().encode_batch(sentences)
    ids = np.array([encoding.ids for encoding in encodings], np.int64)
    mask = np.array([encoding.attention_mask for encoding in encodings], np.int64)
    encoder = tx.compile(hf_hub_download(MODEL, "onnx/model.onnx"))  # once, for any batch and length
    return pool(encoder(input_ids=ids, attention_mask=mask, token_type_ids=np.zeros_like(ids)), mask)


if __name__ == "__main__":
    texts = sys.argv[1:] or SENTENCES
    vectors = embed(texts)
    for likeness, text in sorted(zip(vectors @ vectors[0], texts), reverse=True):
        print(f"{likeness:6.3f}  {text}")
