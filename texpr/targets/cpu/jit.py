"""Compiles LLVM IR to machine code, through the cache, and links it into this process."""

import ctypes
import functools
import itertools
import os
import threading
from dataclasses import replace
from pathlib import Path
from typing import Any

import llvmlite.binding as llvm

from texpr.runtime.cache import cached
from texpr.targets.cpu.machine import PROCESSORS, Processor, host_architecture

MOST_WORKERS = 256  # the pool has this many tickets
_libraries = itertools.count()
_lock = threading.RLock()
os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


def _describe(processor: Processor) -> tuple[str, str, str]:
    """The triple, the processor model, and the model to tune for."""
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    llvm.initialize_native_asmparser()
    if processor.architecture in ("", host_architecture()):
        return llvm.get_process_triple(), processor.model, llvm.get_host_cpu_name()
    return f"{processor.architecture}-unknown-linux-gnu", processor.model, processor.model


def _optimised(source: str, processor: Processor) -> tuple[Any, Any]:
    triple, model, tuning = _describe(processor)
    features = ",".join(f"+{name}" for name in processor.extras)
    machine = llvm.Target.from_triple(triple).create_target_machine(
        model, features, opt=2, reloc="pic", codemodel="small"
    )
    source = source.replace("\nattributes #0 = {", f'\nattributes #0 = {{ "tune-cpu"="{tuning}"')
    module = llvm.parse_assembly(source, llvm.create_context())
    module.triple, module.data_layout = triple, str(machine.target_data)
    module.verify()
    options = llvm.create_pipeline_tuning_options(speed_level=1)
    # The generator has already vectorised and unrolled.
    options.loop_unrolling = options.loop_vectorization = options.slp_vectorization = False
    options.loop_interleaving = False
    passes = llvm.create_pass_builder(machine, options)
    passes.getModulePassManager().run(module, passes)
    return machine, module


def assembly(source: str, processor: Processor) -> str:
    machine, module = _optimised(source, processor)
    return str(machine.emit_assembly(module))


def file_code(file: str, architecture: str) -> bytes:
    """One of the files beside this one, for any processor of an architecture."""
    pause = {"x86_64": "call void @llvm.x86.sse2.pause()", "aarch64": "call void @llvm.aarch64.isb(i32 15)"}
    source = Path(__file__).with_name(file).read_text().replace("$PAUSE", pause.get(architecture, ""))
    return object_code(source, replace(PROCESSORS["baseline"], architecture=architecture))


def identity(processor: Processor) -> str:
    """All that machine code depends on, beside its source."""
    return f"{llvm.llvm_version_info} {_describe(processor)} {processor}"


def object_code(source: str, processor: Processor) -> bytes:
    def build() -> bytes:
        with _lock:
            machine, module = _optimised(source, processor)
            return bytes(machine.emit_object(module))

    return cached(f"{identity(processor)}\n{source}", build)


@functools.cache
def _engine() -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm.create_lljit_compiler()


def _link(code: bytes, exports: list[str], imports: dict[str, int]) -> Any:
    builder = llvm.JITLibraryBuilder().add_object_img(code).add_current_process()
    for name in exports:
        builder.export_symbol(name)
    for name, address in imports.items():
        builder.import_symbol(name, address)
    return builder.link(_engine(), f"texpr{next(_libraries)}")


@functools.cache
def _pool() -> Any:
    library = _link(file_code("pool.ll", host_architecture()), ["texpr.parallel", "texpr.reset"], {})
    # Its threads run this code until the process ends, so it must never be unloaded.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object((library, _engine())))
    reset = ctypes.CFUNCTYPE(None)(library["texpr.reset"])
    reset()
    os.register_at_fork(after_in_child=reset)
    return library


class Library:
    """Loaded machine code, which is unloaded with this object."""

    def __init__(self, code: bytes, entry: str) -> None:
        with _lock:
            self._linked = _link(code, [entry], {"texpr.parallel": _pool()["texpr.parallel"]})
        self.entry = ctypes.CFUNCTYPE(None, ctypes.c_char_p)(self._linked[entry])
