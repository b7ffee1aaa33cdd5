"""Loads tokenizer.json, with what transformers adds to it from the other files."""

import json
from typing import Any

from texpr.errors import MissingFile, ParseError, Unavailable
from texpr.models.checkpoint import INSTALL, Checkpoint

_DEFAULT_TOKENS = {
    "GPT2Tokenizer": dict.fromkeys(("bos_token", "eos_token", "unk_token"), "<|endoftext|>"),
    "LlamaTokenizer": {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"},
}
_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


def load(checkpoint: Checkpoint) -> tuple[Any, dict[str, str]]:
    """Returns the `tokenizers.Tokenizer`, and its special tokens by name, such as "bos_token"."""
    try:
        from tokenizers import AddedToken, Tokenizer
    except ImportError:
        raise Unavailable(f"reading and writing text needs {INSTALL}") from None
    if not (pipeline := checkpoint.json("tokenizer.json")):
        raise MissingFile(f"{checkpoint.name} has no tokenizer.json")
    config = checkpoint.json("tokenizer_config.json")
    if "added_tokens_decoder" not in config:  # an older layout
        config |= checkpoint.json("special_tokens_map.json")
    checkpoint.warn_ignored(config, split_special_tokens=False, sanitize_control_tokens=False)
    try:
        kind = _class_name(checkpoint, config, pipeline)
        if kind == "LlamaTokenizer":
            pipeline |= _llama_pipeline(config)
        tokenizer = Tokenizer.from_str(json.dumps(pipeline | {"padding": None, "truncation": None}))
        padding = {"pad_token": (pipeline.get("padding") or {}).get("pad_token")}
        named = _named_tokens(padding | _DEFAULT_TOKENS.get(kind, {}) | config)
        for token in _added_tokens(config, pipeline, named):
            tokenizer.add_tokens([AddedToken(token["content"], **{k: token[k] for k in _FLAGS if k in token})])
        return tokenizer, {name: token["content"] for name, token in named.items()}
    except Exception as error:  # the library raises nothing narrower
        raise ParseError(f"cannot read the tokenizer of {checkpoint.name}: {error}") from None


def _class_name(checkpoint: Checkpoint, config: dict[str, Any], pipeline: dict[str, Any]) -> str:
    """Returns the name of the tokenizer class that transformers would use, or "" for its generic one."""
    usual = "GPT2Tokenizer" if checkpoint.config.get("model_type") == "gpt2" else ""
    name = str(config.get("tokenizer_class") or checkpoint.config.get("tokenizer_class") or usual).removesuffix("Fast")
    is_byte_level = "ByteLevel" in json.dumps([pipeline.get("pre_tokenizer"), pipeline.get("decoder")])
    return "" if name == "LlamaTokenizer" and is_byte_level else name  # many such models name the wrong class


def _llama_pipeline(config: dict[str, Any]) -> dict[str, Any]:
    """Returns SentencePiece's handling of spaces. Older files add a space after every special token instead."""
    has_prefix = config.get("add_prefix_space") is not False
    scheme = "never" if not has_prefix else "always" if config.get("legacy") else "first"
    decoders = [
        {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
        {"type": "Strip", "content": " ", "start": int(has_prefix), "stop": 0},
    ]
    return {
        "normalizer": None,
        "pre_tokenizer": {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": False},
        "decoder": {"type": "Sequence", "decoders": decoders},
    }


def _special(token: str | dict[str, Any]) -> dict[str, Any]:
    """Returns the long form of a special token, which a file may give as its text alone."""
    return ({"content": token} if isinstance(token, str) else token) | {"special": True}


def _named_tokens(config: dict[str, Any]) -> dict[str, dict[str, Any]]:
    named = {name: value for name, value in config.items() if name.endswith("_token")}
    if isinstance(extra := config.get("extra_special_tokens"), dict):
        named |= extra
    return {name: _special(value) for name, value in named.items() if isinstance(value, str | dict)}


def _added_tokens(
    config: dict[str, Any], pipeline: dict[str, Any], named: dict[str, dict[str, Any]]
) -> list[dict[str, Any]]:
    """Returns the tokens that the config adds or redefines, in the order in which new ones get their ids."""
    listed = config.get("added_tokens_decoder", {})
    added = [listed[number] for number in sorted(listed, key=int)]
    texts = {token["content"] for token in named.values()}
    added = [_special(token) if token["content"] in texts else token for token in added]
    known = {token["content"] for token in added + pipeline.get("added_tokens", [])}
    extra = config.get("extra_special_tokens") or config.get("additional_special_tokens")
    special = [*named.values(), *map(_special, extra if isinstance(extra, list) else [])]
    return added + [token for token in special if token["content"] not in known]
