"""The compile cache on disk. It only ever saves time: a missing or damaged entry is built again."""

import contextlib
import functools
import hashlib
import os
import tempfile
from collections.abc import Callable
from pathlib import Path

import platformdirs

_DIGEST_SIZE = hashlib.sha256().digest_size
_LARGE_ENTRY = 1 << 20
MOST_BYTES = 2 << 30

Sources = tuple[Path, ...]  # the files and folders of texpr that an entry depends on
_ALL_OF_TEXPR = (Path(__file__).parents[1],)


def directory() -> Path:
    return Path(os.environ.get("TEXPR_CACHE_DIR") or platformdirs.user_cache_dir("texpr"))


@functools.cache
def _digest(sources: Sources) -> bytes:
    """A hash of the code that makes an entry, so that another version never reads this one's."""
    digest = hashlib.sha256()
    for path in (path for source in sources for path in (source, *sorted(source.rglob("*.*")))):
        if path.suffix in (".py", ".ll", ".h", ".cc"):
            digest.update(path.read_bytes())
    return digest.digest()


def _path(key: str, sources: Sources = _ALL_OF_TEXPR) -> Path:
    return directory() / f"{hashlib.sha256(_digest(sources) + key.encode(errors='surrogatepass')).hexdigest()}.bin"


def read(key: str, sources: Sources = _ALL_OF_TEXPR) -> memoryview | None:
    try:
        entry = memoryview(_path(key, sources).read_bytes())
    except OSError:
        return None
    with contextlib.suppress(OSError):
        os.utime(_path(key, sources))  # the entries that were used longest ago go first
    return entry[_DIGEST_SIZE:] if hashlib.sha256(entry[_DIGEST_SIZE:]).digest() == entry[:_DIGEST_SIZE] else None


def write(key: str, data: bytes, sources: Sources = _ALL_OF_TEXPR) -> None:
    with contextlib.suppress(OSError):
        _write_atomically(_path(key, sources), hashlib.sha256(data).digest(), data)
        if len(data) > _LARGE_ENTRY:
            _trim()


def cached(key: str, build: Callable[[], bytes], sources: Sources = _ALL_OF_TEXPR) -> bytes:
    """The bytes stored under `key`, or else the result of `build`, which is then stored."""
    if (found := read(key, sources)) is not None:
        return bytes(found)
    write(key, data := build(), sources)
    return data


def _trim() -> None:
    entries = [(path.stat(), path) for path in directory().glob("?" * 2 * _DIGEST_SIZE + ".bin")]
    kept = 0
    for number, (status, path) in enumerate(sorted(entries, key=lambda entry: -entry[0].st_mtime)):
        kept += status.st_size
        if number and kept > MOST_BYTES:
            path.unlink(missing_ok=True)


def _write_atomically(path: Path, *parts: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    handle, temporary = tempfile.mkstemp(dir=path.parent, suffix=".tmp")
    try:
        with os.fdopen(handle, "wb") as file:
            file.writelines(parts)
        os.replace(temporary, path)
    finally:
        Path(temporary).unlink(missing_ok=True)
