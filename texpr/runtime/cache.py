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


def directory() -> Path:
    return Path(os.environ.get("TEXPR_CACHE_DIR") or platformdirs.user_cache_dir("texpr"))


@functools.cache
def _compiler_digest() -> bytes:
    """A hash of texpr's own source, so that another version never reads this one's entries."""
    digest = hashlib.sha256()
    for path in sorted(Path(__file__).parents[1].rglob("*")):
        if path.suffix in (".py", ".ll", ".h", ".cc"):
            digest.update(path.read_bytes())
    return digest.digest()


def cached(key: str, build: Callable[[], bytes]) -> bytes:
    """The bytes stored under `key`, or else the result of `build`, which is then stored."""
    name = hashlib.sha256(_compiler_digest() + key.encode(errors="surrogatepass")).hexdigest()
    path = directory() / f"{name}.bin"
    with contextlib.suppress(OSError):
        entry = path.read_bytes()
        if hashlib.sha256(entry[_DIGEST_SIZE:]).digest() == entry[:_DIGEST_SIZE]:
            return entry[_DIGEST_SIZE:]
    data = build()
    with contextlib.suppress(OSError):
        _write_atomically(path, hashlib.sha256(data).digest() + data)
    return data


def _write_atomically(path: Path, data: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    handle, temporary = tempfile.mkstemp(dir=path.parent, suffix=".tmp")
    try:
        with os.fdopen(handle, "wb") as file:
            file.write(data)
        os.replace(temporary, path)
    finally:
        Path(temporary).unlink(missing_ok=True)
