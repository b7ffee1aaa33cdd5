"""An ONNX file as an op. A file that was compiled before starts without onnx or the compiler."""

import functools
import hashlib
import pickle
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from texpr.dsl.definition import Definition
from texpr.ir.expr import Stage
from texpr.operator import Op
from texpr.runtime import cache
from texpr.runtime.module import Module
from texpr.targets import registry
from texpr.targets.registry import Options


class ModelFile(Op):
    def __init__(self, path: Path, content: bytes | None = None) -> None:
        super().__init__(path.stem, self._import)
        self._path, self._content = path, path.read_bytes() if content is None else content
        self._key = f"{path.stem} {hashlib.sha256(self._content).hexdigest()}"
        self._self_contained = False  # the key says nothing of external data

    def _import(self) -> Definition:
        from texpr.onnx.importer import import_model, read_model

        model, self._self_contained = read_model(self._content, self._path)
        return import_model(model, self.__name__, str(self._path))

    def _check(self) -> None:
        if cache.read(f"imports {self._key}") is None:
            super()._check()
            if self._self_contained:
                cache.write(f"imports {self._key}", b"")

    def _compile(self, target: str, options: Options, *settings: Mapping[str, Any] | None) -> Module:
        identity = "" if target == "reference" else registry.find(target).identity
        key = f"snapshot {self._key} {identity} {options} {settings}"
        if identity and (snapshot := cache.read(key)) is not None:
            signature, runner = pickle.loads(snapshot)
            return Module(signature, runner, functools.partial(Op._compile, self, target, options, *settings))
        module = super()._compile(target, options, *settings)
        if self._self_contained and (runner := module._backend.snapshot()) is not None:
            program = module._program
            types = {name: Stage(name, stage.dtype, stage.shape) for name, stage in program.outputs.items()}
            cache.write(key, pickle.dumps((replace(program, outputs=types), runner), protocol=5))
        return module

    def __reduce__(self) -> Any:
        return ModelFile, (self._path, self._content)
