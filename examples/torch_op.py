"""Registers a texpr op with torch, and swaps it into a Hugging Face Llama model in place of every RMSNorm.

Needs torch and transformers. Run: python examples/torch_op.py [MODEL [TARGET]]
TARGET is cpu, cuda, bang or xpu. It only says where the model goes: the op runs wherever its tensors are.
"""

import importlib
import sys

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.models.llama.modeling_llama import LlamaRMSNorm

import texpr as tx
from texpr.torch import custom_op

# For each target, the package that adds its cards to torch, and torch's name for them.
DEVICES = {
    "cpu": ("torch", "cpu"),
    "cuda": ("torch", "cuda"),
    "bang": ("torch_mlu", "mlu"),
    "xpu": ("torch_xmlir", "cuda"),
}


@tx.op
def rms_norm(x: tx.Tensor, weight: tx.Tensor, eps: float) -> tx.Tensor:
    """It has no types, so one formula serves f32, f16 and bf16, and any rank."""
    wide = x.astype("f32")
    scaled = wide * tx.rsqrt(tx.mean(wide * wide, axis=-1, keepdims=True) + eps)
    return (scaled.astype(x.dtype) * weight).astype(x.dtype)


registered = custom_op(rms_norm)


class RMSNorm(torch.nn.Module):
    def __init__(self, original: LlamaRMSNorm) -> None:
        super().__init__()
        self.weight, self.eps = original.weight, original.variance_epsilon

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return registered(x, self.weight, self.eps)


def swap(model: torch.nn.Module) -> int:
    """Returns how many layers it replaced."""
    names = [name for name, layer in model.named_modules() if isinstance(layer, LlamaRMSNorm)]
    for name in names:
        parent, _, child = name.rpartition(".")
        setattr(model.get_submodule(parent), child, RMSNorm(model.get_submodule(name)))
    return len(names)


if __name__ == "__main__":
    source = sys.argv[1] if sys.argv[1:] else "HuggingFaceTB/SmolLM2-135M-Instruct"
    if (target := sys.argv[2] if sys.argv[2:] else "cpu") not in DEVICES:
        sys.exit(f"the target must be one of {', '.join(DEVICES)}, not {target}")
    package, device = DEVICES[target]
    importlib.import_module(package)
    llama, tokenizer = AutoModelForCausalLM.from_pretrained(source).to(device), AutoTokenizer.from_pretrained(source)
    print(f"{swap(llama)} norms now run in texpr, in {llama.dtype}")
    prompt = tokenizer("The capital of France is", return_tensors="pt").to(device)
    print(tokenizer.decode(llama.generate(**prompt, max_new_tokens=12, do_sample=False)[0]))
