"""Small decoders with random weights, as folders."""

import json

import numpy as np
from safetensors.numpy import load_file, save_file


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


def gpt2(folder, width=16, vocabulary=101):
    random = np.random.default_rng(0)
    dense = {"attn.c_attn": (1, 3), "attn.c_proj": (1, 1), "mlp.c_fc": (1, 4), "mlp.c_proj": (4, 1)}
    shapes = {f"h.0.{name}": (inputs * width, outputs * width) for name, (inputs, outputs) in dense.items()}
    shapes |= dict.fromkeys(("h.0.ln_1", "h.0.ln_2", "ln_f"), (width,))
    shapes = {f"{name}.weight": s for name, s in shapes.items()} | {
        f"{name}.bias": s[-1:] for name, s in shapes.items()
    }
    shapes |= {"wte.weight": (vocabulary, width), "wpe.weight": (32, width)}
    folder.mkdir(exist_ok=True)
    weights = {name: random.standard_normal(shape, np.float32) / 2 for name, shape in shapes.items()}
    save_file(weights, folder / "model.safetensors")
    sizes = {"vocab_size": vocabulary, "n_embd": width, "n_layer": 1, "n_head": 2, "n_positions": 32}
    return write(folder, {"config.json": {"model_type": "gpt2"} | sizes})


def write(folder, files):
    """Writes each file, as JSON unless it is given as text."""
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(content if isinstance(content, str) else json.dumps(content), encoding="utf-8")
    return folder


def edited(folder, weights=dict, **config):
    """Passes a model's weights through a function, and updates its config. A setting of `...` is removed."""
    save_file(weights(load_file(folder / "model.safetensors")), folder / "model.safetensors")
    settings = json.loads((folder / "config.json").read_text()) | config
    return write(folder, {"config.json": {name: value for name, value in settings.items() if value is not ...}})


def byte_fallback():
    """Returns a tokenizer.json like Llama 2's: three special tokens, the 256 bytes, and a few pieces."""
    words = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "x", "▁x"]
    decoders = [
        {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
        {"type": "Strip", "content": " ", "start": 1, "stop": 0},
    ]
    return _tokenizer(words, [["▁", "x"]], byte_fallback=True) | {
        "normalizer": {"type": "Replace", "pattern": {"String": " "}, "content": "▁"},
        "decoder": {"type": "Sequence", "decoders": decoders},
    }


def byte_level():
    """Returns a tokenizer.json like GPT-2's with the same ids for bytes. Its pieces straddle characters."""
    moved = [byte for byte in range(256) if not chr(byte).isprintable() or byte == 32]
    letters = [chr(256 + moved.index(byte) if byte in moved else byte) for byte in range(256)]
    merges = [[letters[first], letters[second]] for first, second in (b" \xe4", b"\x96\xe7", b" x")]
    level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
    words = ["<unk>", "<s>", "</s>", *letters, *map("".join, merges)]
    return _tokenizer(words, merges) | {"pre_tokenizer": level, "decoder": level}


def _tokenizer(words, merges, **options):
    """The first three words are special, and the second, <s>, starts every text."""
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False) | {"special": True}
    single = [{"SpecialToken": {"id": "<s>", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}]
    return {
        "version": "1.0",
        "added_tokens": [{"id": n, "content": word} | flags for n, word in enumerate(words[:3])],
        "model": {"type": "BPE", "vocab": {word: n for n, word in enumerate(words)}, "merges": merges} | options,
        "post_processor": {
            "type": "TemplateProcessing",
            "single": single,
            "pair": [*single, {"Sequence": {"id": "B", "type_id": 0}}],
            "special_tokens": {"<s>": {"id": "<s>", "ids": [1], "tokens": ["<s>"]}},
        },
    }
