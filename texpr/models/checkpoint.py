"""A model's files, from a folder or from Hugging Face. Weights are mapped, so only those that are used are read."""

import json
import math
import os
import struct
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from texpr.dsl.tensor import Tensor
from texpr.errors import InvalidValue, MissingFile, ParseError, Unavailable, Unsupported
from texpr.ir.dtypes import BF16, F16, F32, Array
from texpr.ir.program import constant

INSTALL = 'pip install ".[llm]" in a checkout of texpr'
_FLOATS = {"F32": F32, "F16": F16, "BF16": BF16}
_LONGEST_HEADER = 100 << 20


class Checkpoint:
    def __init__(self, model: str | os.PathLike[str]) -> None:
        self.name = os.fspath(model)
        self.folder = Path(model) if os.path.isdir(model) else None
        self.config = self.json("config.json")
        if not self.config:
            raise MissingFile(f"{self.name} has no config.json, or cannot be reached")
        self._arrays: dict[str, Array] = {}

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
        if (value := self.config.get(name)) is None and default is None:
            raise ParseError(f"the config of {self.name} lacks {name}")
        return default if value is None else value

    def require(self, **accepted: tuple[Any, ...]) -> None:
        """Refuses a config in which any of these options has another value."""
        for name, values in accepted.items():
            if (value := self.config.get(name)) is not None and value not in values:
                raise Unsupported(f"{self.name} sets {name} to {value!r}, which texpr does not support")

    @property
    def arrays(self) -> Mapping[str, Array]:
        if not self._arrays:
            single = self.file("model.safetensors")
            names = (
                [] if single else sorted(set(self.json("model.safetensors.index.json").get("weight_map", {}).values()))
            )
            if not single and not names:
                raise MissingFile(f"{self.name} has no model.safetensors, nor an index of its shards")
            for name in names or ["model.safetensors"]:
                if Path(name).name != name or (path := single or self.file(name)) is None:
                    raise MissingFile(f"{self.name} lacks its shard {name}")
                self._arrays |= _mapped(path)
        return self._arrays

    def weight(self, name: str, *shape: int) -> Tensor:
        """Checkpoints differ in whether their names start with that of the model's body."""
        found = [key for key in (name, f"model.{name}", f"transformer.{name}") if key in self.arrays]
        if not found:
            raise InvalidValue(f"{self.name} lacks the weight {name}, or it is not of f32, f16 or bf16")
        if self.arrays[found[0]].shape != shape:
            raise InvalidValue(f"{name} has the shape {self.arrays[found[0]].shape}, but the config implies {shape}")
        return Tensor(constant(name, self.arrays[found[0]]))


def _mapped(path: Path) -> dict[str, Array]:
    """The safetensors library would copy each tensor whole, and cannot give NumPy bf16."""
    try:
        data = np.memmap(path, np.uint8, "r")
        if bytes(data[:23]) == b"version https://git-lfs":
            raise ParseError(f"{path} is a Git LFS pointer; fetch the real file with `git lfs pull`")
        (length,) = struct.unpack("<Q", bytes(data[:8]))
        entries = json.loads(bytes(data[8 : 8 + min(length, _LONGEST_HEADER)]))
        arrays = {}
        for name, entry in entries.items():
            if name != "__metadata__" and (dtype := _FLOATS.get(entry["dtype"])) is not None:
                start = 8 + length + entry["data_offsets"][0]
                flat = np.frombuffer(data, dtype.numpy, math.prod(entry["shape"]), start)
                arrays[name] = flat.reshape(entry["shape"])
        return arrays
    except ParseError:
        raise
    except (ValueError, KeyError, TypeError, AttributeError, OSError, struct.error) as error:
        raise ParseError(f"{path} is truncated, or not a safetensors file ({error})") from None
