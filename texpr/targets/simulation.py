"""What the simulators share: building device text with the host's C++ compiler, and loading the result.

A simulator is a folder of headers and of runtime sources. The runtime is built once, as a shared library.
Each program is compiled with call-outs before its loads and stores, which that runtime implements.
"""

import ctypes
import functools
import hashlib
import os
import platform
import re
import shlex
import shutil
import struct
import subprocess
import sys
import tempfile
import threading
import weakref
import zlib
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from texpr import errors
from texpr.runtime.cache import cached

_SOURCE = "kernel.cc"
_FLAGS = (
    *("-std=c++17", "-fPIC", "-fno-exceptions", "-fsigned-char", "-U_FORTIFY_SOURCE"),
    *("-ffp-contract=off", "-fwrapv", "-fno-strict-aliasing", "-fno-math-errno"),
)
# Passed when compiling only, so that no sanitizer's library is linked.
_CALL_OUTS = "-fsanitize=thread,bounds,integer-divide-by-zero"
_LINK = ("-shared", "-Wl,-z,defs,-Bsymbolic")
_INSTALL = "install g++ or clang++ (on Debian or Ubuntu: apt install g++), or set CXX to one"


@dataclass(frozen=True)
class Counters:
    """The work that one simulated run did."""

    gdram_read: int
    gdram_written: int
    vector_elements: int
    multiply_adds: int


@dataclass(frozen=True)
class Compiler:
    command: tuple[str, ...]
    version: str

    def run(self, folder: Path, *arguments: str) -> None:
        result = subprocess.run(
            [*self.command, *arguments], cwd=folder, capture_output=True, text=True, errors="replace"
        )
        if result.returncode:
            raise errors.SimulationError(f"the host compiler rejected the code:\n{result.stderr[:6000]}")


def find_compiler() -> Compiler:
    """The compiler that $CXX names, or else the first usual one on the path."""
    if platform.system() != "Linux" or sys.maxsize < 2**32:
        raise errors.Unavailable("simulation needs 64-bit Linux")
    chosen = os.environ.get("CXX", "").strip()
    try:
        candidates = [shlex.split(chosen)] if chosen else [["c++"], ["g++"], ["clang++"]]
    except ValueError as error:
        raise errors.Unavailable(f"CXX={chosen} is not a command: {error}") from None
    for name, *options in candidates:
        if path := shutil.which(name):
            return _identify((os.path.abspath(path), *options))
    missing = f"CXX={chosen} was not found" if chosen else "none was found"
    raise errors.Unavailable(f"simulation needs a C++ compiler, and {missing}: {_INSTALL}")


@functools.cache
def _identify(command: tuple[str, ...]) -> Compiler:
    try:
        result = subprocess.run([*command, "--version"], capture_output=True, check=True)
    except (OSError, subprocess.CalledProcessError) as error:
        raise errors.Unavailable(f"the C++ compiler {command[0]} does not run: {_INSTALL}") from error
    return Compiler(command, f"{result.stdout!r} {platform.machine()} {platform.libc_ver()}")


_NOT_CODE = re.compile(r"""//[^\n]*|/\*.*?\*/|"(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])'""", re.DOTALL)
_LAUNCH = re.compile(r"(?P<kernel>(?:::)?\b[A-Za-z_][\w:]*\s*(?:<[^;{}()]*?>\s*)?)<<<(?P<config>[^;]*?)>>>(?=\s*\()")


def rewrite_launches(source: str, launcher: str) -> str:
    """Turn `k<<<config>>>(args)` into `launcher("k", line, lambda, config)(args)`. No line moves."""
    code = _NOT_CODE.sub(lambda match: re.sub(r"[^\n]", " ", match[0]), source)
    pieces, done = [], 0
    for match in _LAUNCH.finditer(code):
        name = " ".join(match["kernel"].split())
        call = f"[](const auto&... arguments_) {{ {match['kernel']}(arguments_...); }}"
        config = source[match.start("config") : match.end("config")]
        pieces += [source[done : match.start()], f'{launcher}("{name}", __LINE__, {call}, {config})']
        done = match.end()
    return "".join([*pieces, source[done:]])


def _load(image: bytes) -> ctypes.CDLL:
    with tempfile.TemporaryDirectory(prefix="texpr-") as folder:
        path = Path(folder, "library.so")
        path.write_bytes(image)
        try:
            return ctypes.CDLL(str(path))
        except OSError as error:
            raise errors.Unavailable(
                f"cannot load a simulated program ({error}); TMPDIR must be a folder that allows running code"
            ) from None


class Runtime:
    """A simulator's loaded runtime. It has one device's state, so a run must hold `lock`."""

    def __init__(self, compiler: Compiler, folder: Path, defines: tuple[str, ...]) -> None:
        self.compiler = compiler
        self.folder = folder
        self.sources = (Path(__file__), folder)
        self.key = repr((compiler, folder.parts[-2:], defines))
        # A program asks for the runtime by this name, and the loader finds it already in the process.
        self._name = f"libtexpr_{hashlib.sha256(self.key.encode()).hexdigest()[:16]}.so"
        self.image = cached(f"simulator runtime {self.key}", lambda: self._build(defines), self.sources)
        self.library = _load(self.image)
        self.lock = _RUN_LOCK

    def _build(self, defines: Sequence[str]) -> bytes:
        sources = sorted(self.folder.glob("*.cc"))
        with tempfile.TemporaryDirectory(prefix="texpr-") as name, ThreadPoolExecutor(os.cpu_count()) as pool:
            folder = Path(name)
            flags = (*_FLAGS, *defines, "-O2", "-ftree-vectorize", "-fno-semantic-interposition", "-c")
            list(pool.map(lambda source: self.compiler.run(folder, *flags, str(source)), sources))
            objects = [f"{source.stem}.o" for source in sources]
            self.compiler.run(folder, *_LINK, "-pthread", f"-Wl,-soname,{self._name}", *objects, "-o", "out")
            return (folder / "out").read_bytes()


# One for all simulators, because a run also takes over the process's fault signals.
_RUN_LOCK = threading.Lock()
_LOAD_LOCK = threading.Lock()
_load_runtime = functools.cache(Runtime)


def load_runtime(folder: Path, defines: Sequence[str] = ()) -> Runtime:
    """The runtime made of the .cc files in `folder`, loaded at most once for each compiler."""
    compiler = find_compiler()
    with _LOAD_LOCK:
        return _load_runtime(compiler, folder, tuple(defines))


@dataclass(frozen=True)
class Span:
    """A named range of a loaded program's memory."""

    name: str
    address: int
    size: int


class Program:
    """C++ text, built against a simulator's headers and runtime, and loaded."""

    def __init__(self, runtime: Runtime, text: str, defines: Sequence[str] = ()) -> None:
        def build() -> bytes:
            with tempfile.TemporaryDirectory(prefix="texpr-") as name:
                folder = Path(name)
                (folder / _SOURCE).write_text(text, encoding="utf-8")
                (folder / "runtime.so").write_bytes(runtime.image)
                flags = (*_FLAGS, *defines, "-O1", "-g1", "-Werror=return-type", f"-I{runtime.folder}")
                runtime.compiler.run(folder, *flags, _CALL_OUTS, "-c", _SOURCE, "-o", "kernel.o")
                wrap = "-Wl,--wrap=memcpy,--wrap=memmove,--wrap=memset"
                runtime.compiler.run(folder, *_LINK, wrap, "kernel.o", "runtime.so", "-o", "out")
                # On-chip arrays are stored as megabytes of zeros.
                return zlib.compress((folder / "out").read_bytes(), 1)

        self._packed = cached(f"simulated program {runtime.key} {list(defines)} {text}", build, runtime.sources)
        image = zlib.decompress(self._packed)
        self._library = _load(image)
        loader = ctypes.CDLL(None)
        handle = ctypes.c_void_p(self._library._handle)
        weakref.finalize(self, loader.dlclose, handle).atexit = False
        link_map = ctypes.POINTER(ctypes.c_size_t)()
        loader.dlinfo(handle, 2, ctypes.byref(link_map))  # RTLD_DI_LINKMAP, which starts with the base
        self._base: int = link_map[0]
        self.sections, self._variables, self._functions = _read_elf(image, self._base)

    def function(self, name: str) -> int | None:
        """The address of an `extern "C"` function that the text itself defines."""
        return self._functions.get(name)

    def variables(self, section: str) -> list[Span]:
        return self._variables.get(section, [])

    def line_at(self, address: int) -> int | None:
        """The line of the text that an instruction comes from, if binutils is there to tell."""
        tool = shutil.which("addr2line")
        if tool is None or address < self._base:
            return None
        with tempfile.NamedTemporaryFile(prefix="texpr-") as file:
            file.write(zlib.decompress(self._packed))
            file.flush()
            command = [tool, "-i", "-e", file.name, hex(address - self._base)]
            frames = subprocess.run(command, capture_output=True, text=True, errors="replace").stdout
        match = re.search(rf"{re.escape(_SOURCE)}:([1-9]\d*)", frames)
        return int(match[1]) if match else None


def _read_elf(image: bytes, base: int) -> tuple[dict[str, Span], dict[str, list[Span]], dict[str, int]]:
    """A 64-bit library's sections, its variables by section, and its functions' addresses."""
    symbol_table, variable, function = 2, 1, 2
    start, entry_size, count, names_index = struct.unpack_from("=Q10xHHH", image, 0x28)
    headers = [struct.unpack_from("=II8xQQQI", image, start + i * entry_size) for i in range(count)]

    def string(table: int, offset: int) -> str:
        begin = headers[table][3] + offset
        return image[begin : image.index(0, begin)].decode(errors="replace")

    sections = [Span(string(names_index, name), base + at, size) for name, _, at, _, size, _ in headers]
    variables: dict[str, list[Span]] = {}
    functions: dict[str, int] = {}
    for _, kind, _, offset, size, strings in headers:
        if kind != symbol_table:
            continue
        for name, info, section, at, length in struct.iter_unpack("=IBxHQQ", image[offset : offset + size]):
            if not 0 < section < count:
                continue
            if info & 15 == function:
                functions[string(strings, name)] = base + at
            elif info & 15 == variable:
                plain = re.sub(r"^_ZL\d+", "", string(strings, name))
                variables.setdefault(sections[section].name, []).append(Span(plain, base + at, length))
    return {section.name: section for section in sections}, variables, functions
