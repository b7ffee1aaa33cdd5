"""An ONNX model as an op. A file that was compiled before starts without onnx or the compiler."""

import contextlib
import functools
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from texpr import forks
from texpr.dsl import trace
from texpr.dsl.definition import Definition
from texpr.errors import UnusualSize
from texpr.ir.program import Program
from texpr.onnx.cases import Cases, Oracle, Undecided, UsualCase
from texpr.onnx.content import Content
from texpr.operator import Op
from texpr.pipeline import build, compile_whole, lightened
from texpr.runtime import cache
from texpr.runtime.arguments import on_gpu
from texpr.runtime.backend import Backend
from texpr.runtime.module import Module
from texpr.targets import registry, snapshot
from texpr.targets.registry import Options

if TYPE_CHECKING:
    from texpr.onnx.importer import Importer

Settings = Mapping[str, Any] | None


class Model(Op):
    def __init__(self, name: str, load: Callable[[], "Importer"]) -> None:
        super().__init__(name, lambda: self._importer.definition(None, {}))
        self._load = load
        self._is_undecided = False  # whether it has no usual case
        self._by_target: dict[str, Cases] = {}  # for the direct calls that the usual case does not serve

    @forks.cached_property
    def _importer(self) -> "Importer":
        return self._load()

    def _check(self) -> None:
        with contextlib.suppress(Undecided):
            super()._check()

    def _program(self, types: Settings = None, dims: Settings = None, params: Settings = None) -> Program:
        """`params` turns inputs into constants."""
        if not (types or dims or params):
            return super()._program()
        return self._traced(self._importer.definition(None, params or {}, types or {}), types, dims)

    def _traced(self, definition: Definition, types: Settings, dims: Settings) -> Program:
        fixed = self._importer.signature.dims(dims or {}, definition.parameters, types or {})
        return Op(self.__name__, lambda: definition)._program(types, fixed)

    def _compile(self, target: str, options: Options, *settings: Settings) -> Module:
        try:
            module = self._compile_usual(target, options, *settings)
        except Undecided as question:
            if target != "reference":
                registry.find(target)
            return self._cases(str(question), target, options, *settings)
        if any(guard.error is UnusualSize for guard in module._program.guards):
            return UsualCase(module, functools.partial(self._cases, "", target, options, *settings))
        return module

    def _compile_usual(self, target: str, options: Options, *settings: Settings) -> Module:
        return super()._compile(target, options, *settings)

    def _cases(self, why: str, target: str, options: Options, *settings: Settings) -> Cases:
        types, dims, params = settings

        def definition(oracle: Oracle | None) -> Definition:
            return self._importer.definition(oracle, params or {}, types or {})

        whole = definition(None)
        hollow = replace(whole, build=lambda _: dict.fromkeys(whole.output_names or (), 0))
        return Cases(
            self._traced(hollow, types, dims),
            why,
            lambda oracle: build(self._traced(definition(oracle), types, dims), target, options),
            functools.partial(self._compile, target, options, *settings),
        )

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if not self._is_undecided or trace.active():
            try:
                return super().__call__(*args, **kwargs)
            except (Undecided, UnusualSize) as error:
                if trace.active():
                    raise
                self._is_undecided = isinstance(error, Undecided)
        target = "cuda" if any(map(on_gpu, (*args, *kwargs.values()))) else "cpu"
        if target not in self._by_target:
            self._by_target[target] = self._cases("", target, Options(), None, None, None)
        return self._by_target[target](*args, **kwargs)

    def __reduce__(self) -> Any:
        return _from_importer, (self._importer,)


def _from_importer(importer: "Importer") -> Model:
    return Model(importer.name, lambda: importer)


def from_proto(model: Any) -> Model:
    from texpr.onnx.importer import Importer

    return _from_importer(Importer(model, model.graph.name or "model", "the model"))


class ModelFile(Model):
    def __init__(self, path: Path, content: Content | None = None) -> None:
        super().__init__(path.stem, self._import)
        self._path, self._content = path, content or Content(path)
        self._key = f"{path.stem} {self._content.digest}"  # it says nothing of external data

    def _import(self) -> "Importer":
        from texpr.onnx.graphs import parse
        from texpr.onnx.importer import Importer

        model, raw = parse(self._content.data, self._path)
        return Importer(model, self.__name__, str(self._path), self._path, raw)

    def _program(self, types: Settings = None, dims: Settings = None, params: Settings = None) -> Program:
        self._content.check()
        return super()._program(types, dims, params)

    def _traced(self, definition: Definition, types: Settings, dims: Settings) -> Program:
        self._content.check()
        return super()._traced(definition, types, dims)

    def _build(self, program: Program, target: str, options: Options) -> Module:
        """The file's digest is a quicker key than `build` could find."""
        module = compile_whole(program, target, options)
        save = module._save

        def checked_save(backend: Backend, path: Path, native: bool) -> None:
            self._content.check()
            assert save is not None
            save(backend, path, native)

        module._save = checked_save
        return module

    def _check(self) -> None:
        if cache.read(f"imports {self._key}") is None:
            super()._check()
            if self._importer.self_contained and not self._importer.exchanges:
                cache.write(f"imports {self._key}", b"")

    def _compile_usual(self, target: str, options: Options, *settings: Settings) -> Module:
        (types, dims, params), machine = settings, None if options.shard else snapshot.key(target, options)
        key = f"snapshot {self._key} {machine} {types} {dims}" if machine and not params else None
        rebuild = functools.partial(Op._compile, self, target, options, *settings)
        lent = [self._content.data]
        if key and (found := cache.load(key)) is not None:
            return Module(*snapshot.restore(found, target, options, lent), rebuild)
        module = super()._compile_usual(target, options, *settings)
        is_kept = self._importer.self_contained and not self._importer.exchanges
        if key and is_kept and (taken := snapshot.take(module._program, module._backend, lent)) is not None:
            cache.store(key, taken)
        module._rebuild = rebuild
        return lightened(module)

    def __reduce__(self) -> Any:
        return ModelFile, (self._path, self._content)
