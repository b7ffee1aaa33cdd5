"""Architectures of transformers with small random weights, and inputs of any size for each."""

import torch
import transformers

TEXT = {"vocab_size": 99, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 48}
DECODER = TEXT | {"num_key_value_heads": 2, "use_cache": False, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
GPT = {
    "vocab_size": 99,
    "n_embd": 32,
    "n_layer": 2,
    "n_head": 4,
    "use_cache": False,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
SEQ2SEQ = {
    "vocab_size": 99,
    "d_model": 32,
    "encoder_layers": 1,
    "decoder_layers": 1,
    "use_cache": False,
    "pad_token_id": 0,
}
SEQ2SEQ |= {"encoder_attention_heads": 4, "decoder_attention_heads": 4, "encoder_ffn_dim": 48, "decoder_ffn_dim": 48}
T5 = {
    "vocab_size": 99,
    "d_model": 32,
    "d_kv": 8,
    "d_ff": 48,
    "num_layers": 1,
    "num_heads": 4,
    "use_cache": False,
    "decoder_start_token_id": 0,
}
PATCHES = {key: TEXT[key] for key in TEXT if key != "vocab_size"} | {"image_size": 32, "patch_size": 8}
EXPERTS = {"num_experts_per_tok": 2, "experts_implementation": "batched_mm"}

# For each model type: its head, the kind of its inputs, and its configuration.
ARCHITECTURES = {
    "bert": ("ForMaskedLM", "text", TEXT),
    "roberta": ("ForMaskedLM", "text", TEXT),
    "distilbert": ("ForMaskedLM", "text", {"vocab_size": 99, "dim": 32, "n_layers": 2, "n_heads": 4, "hidden_dim": 48}),
    "albert": ("ForMaskedLM", "text", TEXT | {"embedding_size": 16}),
    "electra": ("ForMaskedLM", "text", TEXT | {"embedding_size": 16}),
    "deberta-v2": ("ForMaskedLM", "text", TEXT | {"relative_attention": True, "pos_att_type": ["p2c", "c2p"]}),
    "mpnet": ("ForMaskedLM", "text", TEXT),
    "gpt2": ("ForCausalLM", "text", GPT),
    "gptj": ("ForCausalLM", "text", GPT | {"rotary_dim": 4}),
    "gpt_neox": ("ForCausalLM", "text", TEXT | {"use_cache": False}),
    "opt": ("ForCausalLM", "text", TEXT | {"ffn_dim": 48, "word_embed_proj_dim": 32, "use_cache": False}),
    "bloom": (
        "ForCausalLM",
        "text",
        {"vocab_size": 99, "hidden_size": 32, "n_layer": 2, "n_head": 4, "use_cache": False},
    ),
    "falcon": (
        "ForCausalLM",
        "text",
        {key: TEXT[key] for key in TEXT if key != "intermediate_size"} | {"use_cache": False},
    ),
    "llama": ("ForCausalLM", "text", DECODER),
    "mistral": ("ForCausalLM", "text", DECODER | {"sliding_window": 4}),
    "qwen2": ("ForCausalLM", "text", DECODER),
    "qwen3": ("ForCausalLM", "text", DECODER | {"head_dim": 8}),
    "gemma2": ("ForCausalLM", "text", DECODER | {"head_dim": 8, "sliding_window": 4}),
    "phi3": ("ForCausalLM", "text", DECODER),
    "mixtral": ("ForCausalLM", "text", DECODER | EXPERTS | {"num_local_experts": 4}),
    "t5": ("ForSeq2SeqLM", "pairs", T5),
    "bart": ("ForSeq2SeqLM", "pairs", SEQ2SEQ),
    "vit": ("ForImageClassification", "pictures", PATCHES),
    "dinov2": ("ForImageClassification", "pictures", PATCHES),
    "swin": (
        "ForImageClassification",
        "pictures",
        {"image_size": 32, "patch_size": 2, "embed_dim": 8, "depths": [2, 1], "num_heads": [2, 2], "window_size": 4},
    ),
    "resnet": ("ForImageClassification", "images", {"embedding_size": 8, "hidden_sizes": [16, 32], "depths": [1, 1]}),
    "convnext": ("ForImageClassification", "images", {"num_stages": 2, "hidden_sizes": [8, 16], "depths": [1, 1]}),
    "whisper": (
        "",
        "sound",
        SEQ2SEQ
        | {
            "num_mel_bins": 8,
            "max_source_positions": 10,
            "decoder_start_token_id": 1,
            "bos_token_id": 1,
            "eos_token_id": 2,
        },
    ),
}


def model_of(name, head, settings):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(name, **settings)
    model = getattr(transformers, f"AutoModel{head}").from_config(config).eval()
    model.loss_type = head  # some would log a guess, which ends a graph
    return model


def inputs_of(kind, batch, length):
    """The first sequence of a batch is padded. Pictures have one size, and images any."""
    ids, mask = torch.randint(3, 99, (batch, length)), torch.ones(batch, length, dtype=torch.long)
    mask[0, -2:] = 0
    if kind == "text":
        return {"input_ids": ids, "attention_mask": mask, "labels": ids.clone()}
    if kind == "pairs":
        return {
            "input_ids": ids,
            "attention_mask": mask,
            "decoder_input_ids": torch.randint(3, 99, (batch, length + 4)),
        }
    if kind == "sound":
        return {"input_features": torch.randn(batch, 8, 20), "decoder_input_ids": ids}
    return {"pixel_values": torch.randn(batch, 3, *((32, 32) if kind == "pictures" else (4 * length, 4 * length + 8)))}
