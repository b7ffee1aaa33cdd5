"""Small decoders with random weights, as folders."""

import json

import numpy as np
from safetensors.numpy import save_file


def llama(folder, layers=2, heads=6, cached_heads=3, size=8, inner=80, vocabulary=101, shards=1, **config):
    width, random = heads * size, np.random.default_rng(0)
    shapes = {
        "self_attn.q_proj": (width, width),
        "self_attn.k_proj": (cached_heads * size, width),
        "self_attn.v_proj": (cached_heads * size, width),
        "self_attn.o_proj": (width, width),
        "mlp.gate_proj": (inner, width),
        "mlp.up_proj": (inner, width),
        "mlp.down_proj": (width, inner),
        "input_layernorm": (width,),
        "post_attention_layernorm": (width,),
    }
    shapes = {f"model.layers.{number}.{name}": shape for number in range(layers) for name, shape in shapes.items()}
    shapes |= {"model.embed_tokens": (vocabulary, width), "lm_head": (vocabulary, width), "model.norm": (width,)}
    weights = {
        f"{name}.weight": (2 * random.standard_normal(shape) / shape[-1] ** 0.5 + (len(shape) == 1)).astype(np.float32)
        for name, shape in shapes.items()
    }
    files = {name: f"model{number % shards or ''}.safetensors" for number, name in enumerate(weights)}
    files = files if shards == 1 else {name: f"part-{file}" for name, file in files.items()}
    folder.mkdir(exist_ok=True)
    for file in set(files.values()):
        save_file({name: array for name, array in weights.items() if files[name] == file}, folder / file)
    if shards > 1:
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    settings = {
        "model_type": "llama",
        "vocab_size": vocabulary,
        "hidden_size": width,
        "intermediate_size": inner,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": cached_heads,
    }
    (folder / "config.json").write_text(json.dumps(settings | config))
    return folder
