"""Llama, and the models that share its architecture."""

from typing import Any

import numpy as np

from texpr import ops
from texpr.dsl.tensor import Tensor, constant
from texpr.errors import ParseError, Unsupported
from texpr.ir.dtypes import Array
from texpr.models.checkpoint import Checkpoint
from texpr.models.decoder import Decoder

_ROPES = {  # and the settings that each needs
    "default": (),
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"),
}


class Llama(Decoder):
    def __init__(self, checkpoint: Checkpoint, weights: str) -> None:
        super().__init__(checkpoint, weights)
        checkpoint.require(
            hidden_act=("silu",), sliding_window=(), partial_rotary_factor=(1,), rope_interleaved=(False,)
        )
        setting = checkpoint.setting
        self.layers, self.width, self.inner = map(setting, ("num_hidden_layers", "hidden_size", "intermediate_size"))
        self.heads, self.positions = setting("num_attention_heads"), setting("max_position_embeddings", 2048)
        self.cached_heads = setting("num_key_value_heads", self.heads)
        self.head_size = setting("head_dim", self.width // self.heads)
        self.rates = self._rates(setting("rope_parameters", {}) or setting("rope_scaling", {}))

    def _rates(self, rope: dict[str, Any]) -> Array:
        """How far each pair of a head turns for each position."""
        base = rope.get("rope_theta") or self.checkpoint.setting("rope_theta", 10000.0)
        rates: Array = base ** -(np.arange(0, self.head_size, 2) / self.head_size)
        kind = str(rope.get("rope_type") or rope.get("type") or "default")
        if kind not in _ROPES or rope.get("partial_rotary_factor", 1) != 1:
            raise Unsupported(f"{self.checkpoint.name} sets its rope to {rope}, which texpr does not support")
        if lacking := [name for name in _ROPES[kind] if not isinstance(rope.get(name), int | float)]:
            raise ParseError(f"the {kind} rope of {self.checkpoint.name} lacks a number for {lacking[0]}")
        kept: Any = kind == "default"  # the share of each rate that is not slowed
        if kind == "llama3":
            turns = rope["original_max_position_embeddings"] * rates / (2 * np.pi)
            kept = np.clip(
                (turns - rope["low_freq_factor"]) / (rope["high_freq_factor"] - rope["low_freq_factor"]), 0, 1
            )
        scaled: Array = rates * (kept + (1 - kept) / rope.get("factor", 1))
        return scaled.astype(np.float32)

    def _norm(self, x: Tensor, name: str) -> Any:
        return ops.rms_norm(x, self.vector(f"{name}.weight", self.width), self.checkpoint.setting("rms_norm_eps", 1e-6))

    def _dense(self, x: Tensor, name: str, outputs: int) -> Any:
        y = self.project(x, self.checkpoint.weight(f"{name}.weight", outputs, x.shape[-1]))
        has_bias = self.checkpoint.setting("mlp_bias" if ".mlp." in name else "attention_bias", False)
        return y + self.vector(f"{name}.bias", outputs) if has_bias else y

    def _table(self, name: str) -> Tensor:
        return self.checkpoint.weight(f"{name}.weight", self.vocabulary, self.width)

    def embed(self, tokens: Tensor, positions: Tensor) -> Any:
        angles = positions[:, None, :, None] * constant(self.rates)
        return ops.embedding(tokens, self._table("embed_tokens")).astype("f32"), [ops.cos(angles), ops.sin(angles)]

    def layer(self, number: int, x: Tensor, turns: Any, attend: Any) -> Any:
        name = f"layers.{number}"
        normed = self._norm(x, f"{name}.input_layernorm")
        q, k, v = (
            self.split_heads(self._dense(normed, f"{name}.self_attn.{part}_proj", heads * self.head_size))
            for part, heads in zip("qkv", (self.heads, self.cached_heads, self.cached_heads))
        )
        mixed = self.join_heads(attend(ops.rope(q, *turns), ops.rope(k, *turns), v))
        x = x + self._dense(mixed, f"{name}.self_attn.o_proj", self.width)
        normed = self._norm(x, f"{name}.post_attention_layernorm")
        gate, up = (self._dense(normed, f"{name}.mlp.{part}_proj", self.inner) for part in ("gate", "up"))
        return x + self._dense(ops.silu(gate) * up, f"{name}.mlp.down_proj", self.width)

    def logits(self, x: Tensor) -> Any:
        name = "embed_tokens" if self.checkpoint.setting("tie_word_embeddings", False) else "lm_head"
        return self.project(self._norm(x, "norm"), self._table(name))
