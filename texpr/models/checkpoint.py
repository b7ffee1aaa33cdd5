"""A model's files, from a folder or from Hugging Face. Weights are mapped, so only those that are used are read."""

import json
import math
import os
import re
import struct
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from texpr import forks
from texpr.dsl.tensor import Tensor
from texpr.errors import InvalidValue, MissingFile, ParseError, Unavailable, Unsupported
from texpr.ir.dtypes import BF16, F16, F32, Array
from texpr.ir.program import constant

INSTALL = 'pip install ".[llm]" in a checkout of texpr'
_FLOATS = {"F64": np.dtype(np.float64), "F32": F32.numpy, "F16": F16.numpy, "BF16": BF16.numpy}
_BODY = re.compile(r"^((model|transformer)\.)+")  # checkpoints differ in whether their names start with this
_BUFFERS = re.compile(r"(rotary_emb\.inv_freq|\.attn\.(masked_)?bias)$")  # constants that old checkpoints stored
_LONGEST_HEADER = 100 << 20
_NAMES_SHOWN = 6


class Checkpoint:
    def __init__(self, model: str | os.PathLike[str]) -> None:
        self.name = os.fspath(model)
        self.folder = Path(model) if os.path.isdir(model) else None
        self.config = self.json("config.json")
        if not self.config:
            raise MissingFile(f"{self.name} has no config.json, or cannot be reached")
        self._used: set[str] = set()

    def file(self, name: str) -> Path | None:
        if self.folder is not None:
            return self.folder / name if (self.folder / name).is_file() else None
        try:
            from huggingface_hub import errors, hf_hub_download
        except ImportError:
            raise Unavailable(f"{self.name} is not a folder, and downloading it needs {INSTALL}") from None
        try:
            return Path(hf_hub_download(self.name, name))
        except errors.EntryNotFoundError:  # also if it is offline, and not in the cache
            return None
        except (OSError, ValueError, errors.HfHubHTTPError) as error:
            cause = str(error).strip().splitlines()[0]
            raise MissingFile(f"{self.name} is not a folder, and Hugging Face does not give it: {cause}") from None

    def json(self, name: str) -> dict[str, Any]:
        """Empty if there is no such file."""
        if (path := self.file(name)) is None:
            return {}
        try:
            return dict(json.loads(path.read_bytes()))
        except (ValueError, TypeError) as error:
            raise ParseError(f"{path} is not a JSON object: {error}") from None

    def setting(self, name: str, default: Any = None) -> Any:
        """Returns a value from the config. It must be of the default's kind, where an int stands for a size."""
        if (value := self.config.get(name)) is None:
            if default is None:
                raise ParseError(f"the config of {self.name} lacks {name}")
            return default
        if type(default) is int:
            fits, wanted = type(value) is int and value > 0, "a positive integer"
        elif type(default) is float:
            fits, wanted = type(value) in (int, float) and 0 <= value < math.inf, "a number, 0 or more"
        else:
            fits, wanted = default is None or type(value) is type(default), f"a {type(default).__name__}"
        if not fits:
            raise ParseError(f"{self.name} sets {name} to {value!r}, but it must be {wanted}")
        return value

    def require(self, **accepted: tuple[Any, ...]) -> None:
        """Refuses a config in which any of these options has another value."""
        for name, values in accepted.items():
            if (value := self.config.get(name)) is not None and value not in values:
                raise Unsupported(f"{self.name} sets {name} to {value!r}, which texpr does not support")

    def warn_ignored(self, settings: Mapping[str, Any], **neutral: Any) -> None:
        """Warns if any of these options, which texpr does not apply, is set to other than its neutral value."""
        if names := [name for name, value in neutral.items() if settings.get(name) not in (None, value)]:
            warnings.warn(f"{self.name} sets {', '.join(names)}, which texpr ignores", stacklevel=3)

    @forks.cached_property
    def _stored(self) -> dict[str, Array | None]:
        """Holds every tensor by its name in the files, with None for one that is not of a float type."""
        named = self.setting("transformers_weights", "")
        choices = [named] if named else ["model.safetensors", "model.safetensors.index.json"]
        if (first := next((name for name in choices if self._weight_file(name)), None)) is None:
            raise MissingFile(f"{self.name} has no {' or '.join(choices)}")
        shards = self.json(first).get("weight_map") if first.endswith(".json") else {"": first}
        if not isinstance(shards, dict):
            raise ParseError(f"the {first} of {self.name} lacks a weight_map")
        stored: dict[str, Array | None] = {}
        for name in sorted(set(map(str, shards.values()))):
            if (path := self._weight_file(name)) is None:
                raise MissingFile(f"{self.name} lacks its shard {name}")
            stored |= _mapped(path)
        return stored

    def _weight_file(self, name: str) -> Path | None:
        """Finds a file that another file names, which must not lead out of the model's folder."""
        return None if Path(name).anchor or ".." in Path(name).parts else self.file(name)

    @forks.cached_property
    def _keys(self) -> dict[str, str]:
        """Maps the name of each weight to its name in the files."""
        return {_BODY.sub("", key): key for key in sorted(self._stored, key=len, reverse=True)}

    @property
    def arrays(self) -> Mapping[str, Array]:
        return {key: array for key, array in self._stored.items() if array is not None}

    def has(self, name: str) -> bool:
        return name in self._keys

    def weight(self, name: str, *shape: int) -> Tensor:
        if not self.has(name):
            raise InvalidValue(f"{self.name} lacks the weight {name}")
        if (array := self._stored[self._keys[name]]) is None:
            raise InvalidValue(f"the weight {name} of {self.name} is not of f64, f32, f16 or bf16")
        if array.shape != shape:
            raise InvalidValue(f"{name} has the shape {array.shape}, but the config implies {shape}")
        self._used.add(self._keys[name])
        return Tensor(constant(name, array.astype(np.float32) if array.dtype == np.float64 else array))

    def warn_unused(self) -> None:
        """Warns of the stored weights that `weight` has not been asked for."""
        if unused := sorted(key for key in self._stored.keys() - self._used if not _BUFFERS.search(key)):
            more = f" and {len(unused) - _NAMES_SHOWN} more" if unused[_NAMES_SHOWN:] else ""
            names = ", ".join(unused[:_NAMES_SHOWN]) + more
            warnings.warn(f"{self.name} has weights that its config leaves unused: {names}", stacklevel=3)
        if self.file("adapter_config.json"):
            warnings.warn(f"{self.name} has an adapter, whose weights are unused", stacklevel=3)


def _mapped(path: Path) -> dict[str, Array | None]:
    """The safetensors library would copy each tensor whole, and cannot give NumPy bf16."""
    try:
        data = np.memmap(path, np.uint8, "r")
        if bytes(data[:23]) == b"version https://git-lfs":
            raise ParseError(f"{path} is a Git LFS pointer; fetch the real file with `git lfs pull`")
        (length,) = struct.unpack("<Q", bytes(data[:8]))
        entries = json.loads(bytes(data[8 : 8 + min(length, _LONGEST_HEADER)]))
        entries.pop("__metadata__", None)
        arrays: dict[str, Array | None] = dict.fromkeys(entries)
        for name, entry in entries.items():
            if (dtype := _FLOATS.get(entry["dtype"])) is not None:
                start = 8 + length + entry["data_offsets"][0]
                arrays[name] = np.frombuffer(data, dtype, math.prod(entry["shape"]), start).reshape(entry["shape"])
        return arrays
    except ParseError:
        raise
    except (ValueError, KeyError, TypeError, AttributeError, OSError, struct.error) as error:
        raise ParseError(f"{path} is truncated, or not a safetensors file ({error})") from None
