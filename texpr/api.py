"""Loading, parsing and compiling: the functions that take a program in any of its forms."""

import functools
import importlib.util
import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from texpr import ops
from texpr.errors import InvalidType, InvalidValue, MissingFile, ParseError
from texpr.graph.precision import rules_of
from texpr.ir.collector import collecting_rarely
from texpr.onnx.file import FileTracer, Model, from_proto
from texpr.operator import Op, tracer_of
from texpr.runtime.module import Module, artifact_of
from texpr.runtime.tidy import tidy
from texpr.saved import SavedTracer
from texpr.schedule.plan_file import read_plans
from texpr.targets.registry import Options
from texpr.tracer import Tracer

_MODEL_BYTES = 4 << 20
_SUFFIXES = (".tx", ".py", ".onnx", ".txm")


def _from_text(text: str, origin: str, folder: Path) -> dict[str, Op]:
    from texpr.dsl.parser import Source

    library = {name: getattr(ops, name) for name in ops.__all__}
    found = Source(text, origin, folder, library).ops
    return {name: Op(Tracer(name, functools.partial(found.__getitem__, name))) for name in found}


def _decoded(path: Path) -> str:
    raw = path.read_bytes()
    try:
        return raw.decode("utf-16" if raw[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8")
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise ParseError(f"{path}:{line}: this is not UTF-8 text; save the file as UTF-8") from None


def _from_python(path: Path) -> dict[str, Op]:
    spec = importlib.util.spec_from_file_location(f"texpr_loaded_{path.stem}", path)
    assert spec is not None and spec.loader is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    sys.path.insert(0, folder := str(path.resolve().parent))  # as when it is run
    try:
        spec.loader.exec_module(module)
    except SyntaxError as error:
        caret = " " * ((error.offset or 1) - 1) + "^"
        raise ParseError(
            f"{error.filename}:{error.lineno}: {error.msg}\n  {(error.text or '').rstrip()}\n  {caret}"
        ) from None
    finally:
        sys.path.remove(folder)
    found = {name: value for name, value in vars(module).items() if isinstance(value, Op)}
    return {name: value for name, value in found.items() if value.__module__ == spec.name} or found


def load_all(source: str | os.PathLike[str], native: bool = True) -> dict[str, Op]:
    """The ops of a file by name; just one if the path ends in `:name`."""
    text, name = os.fspath(source), None
    head, _, tail = text.rpartition(":")
    if head.lower().endswith(_SUFFIXES) and not os.path.isfile(text):
        text, name = head, tail
    path = Path(text)
    if not os.path.isfile(path):
        raise MissingFile(f"{path} is a folder, not a file" if os.path.isdir(path) else f"there is no file {path}")
    suffix = path.suffix.lower()
    if suffix not in _SUFFIXES:
        raise InvalidValue(f"cannot tell what {path} holds: its name must end in {', '.join(_SUFFIXES)}")
    if not os.access(path, os.R_OK):
        raise InvalidValue(f"no permission to read {path}")
    if suffix in (".onnx", ".txm"):
        model: Op = Model(FileTracer(path)) if suffix == ".onnx" else Op(SavedTracer(path, native))
        found = {model.__name__: model}
    else:
        found = _from_python(path) if suffix == ".py" else _from_text(_decoded(path), str(path), path.parent)
    return _narrowed(found, name, str(path))


def _narrowed(found: dict[str, Op], name: str | None, origin: str) -> dict[str, Op]:
    if not found:
        raise InvalidValue(f"{origin} defines no op")
    if name is not None and name not in found:
        raise InvalidValue(f"{origin} has no op {name!r}; it has {', '.join(found)}")
    return found if name is None else {name: found[name]}


def _only(found: dict[str, Op], origin: str, how: str) -> Op:
    if len(found) > 1:
        raise InvalidValue(f"{origin} has several ops ({', '.join(found)}); choose one {how}")
    (chosen,) = found.values()
    tracer_of(chosen).check()
    return chosen


def load(source: str | os.PathLike[str], *, native: bool = True) -> Op:
    """Reads "model.onnx", "model.txm", "ops.tx:name" or "ops.py:name". The name is optional if there is one op.

    Without `native`, the machine code in a .txm file is left unread.
    """
    if not isinstance(source, str | os.PathLike):
        raise InvalidType(f"tx.load takes a path, not {type(source).__name__}")
    found = load_all(source, native)
    return _only(found, os.fspath(source), f"as in {os.fspath(source)}:{next(iter(found))}")


def parse(text: str, name: str | None = None) -> Op:
    """Reads .tx text. `name` chooses among several ops."""
    if not isinstance(text, str):
        raise InvalidType(f"tx.parse takes text, not {type(text).__name__}")
    return _only(_narrowed(_from_text(text, "<text>", Path()), name, "the text"), "the text", "by name")


def as_op(program: Any) -> Op:
    if isinstance(program, Op):
        return program
    if isinstance(program, str | os.PathLike):
        found = load_all(program)
        return next(iter(found.values())) if len(found) == 1 else load(program)
    if type(program).__name__ == "ModelProto":
        return from_proto(program)
    if type(program).__name__ == "ExportedProgram":
        from texpr.torch.exported import from_exported  # only a program that has torch loads it

        return from_exported(program)
    hint = "; decorate the function with tx.op" if callable(program) else ""
    if hasattr(program, "named_parameters"):
        hint = '; pass torch.export.export(model, inputs), or use torch.compile(model, backend="texpr")'
    raise InvalidType(
        f"tx.compile takes an op, a path, an onnx.ModelProto or an ExportedProgram, not {type(program).__name__}{hint}"
    )


@collecting_rarely()
def compile(
    program: Any,
    target: str = "cpu",
    *,
    simulate: bool = False,
    types: Mapping[str, str] | None = None,
    dims: Mapping[str, int] | None = None,
    params: Mapping[str, Any] | None = None,
    precision: str | Mapping[str, str] | None = None,
    plans: str | os.PathLike[str] | None = None,
    threads: int | None = None,
    shard: bool = False,
) -> Module:
    """Compiles an op, a path, an `onnx.ModelProto` or torch's `ExportedProgram` once, for all the sizes that it allows.

    `simulate` runs an accelerator's source on this host. `types` gives or replaces input types,
    `dims` fixes some dims, and `params` sets compile-time parameters. `precision` lets contractions use
    "tf32", "bf16", "f16" or "i8" operands: all of them, or by patterns of stage names, of which the last to match
    wins. `plans` is a file that `texpr tune` wrote.
    With `shard`, each process that `mpiexec` started takes a share of the weights.
    """
    for name, value in (("types", types), ("dims", dims), ("params", params)):
        if value is not None and not isinstance(value, Mapping):
            raise InvalidType(f"{name}= takes a dict by name, not {value!r}")
    module = tracer_of(as_op(program)).compile(
        target,
        Options(simulate, threads, precision=rules_of(precision), shard=shard, plans=read_plans(plans)),
        types,
        dims,
        params,
    )
    if artifact_of(module).weight_bytes > _MODEL_BYTES:
        tidy()
    return module
