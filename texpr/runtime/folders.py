"""Writes exported folders: all of them or none, and never over a file that texpr did not write."""

import contextlib
import hashlib
import json
import os
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from texpr.errors import InvalidValue

Files = Mapping[str, Sequence[bytes | memoryview]]  # the pieces of each file, by relative path

_RECORD = ".texpr-export"  # the digest of each file, as it was written


def write_folders(folders: Mapping[Path, Files]) -> None:
    folder = None
    try:
        stale = {}
        for folder, files in folders.items():
            stale[folder] = _replaceable(folder, files)
        with contextlib.ExitStack() as drafts, contextlib.ExitStack() as undo:
            for folder, files in folders.items():
                _make_folder(folder, undo)
                _write(folder, files, stale[folder], drafts, undo)
            undo.pop_all()
    except OSError as error:
        raise InvalidValue(f"cannot export to {folder}: {error.strerror or error}") from None


def _digest(path: Path) -> str | None:
    if path.is_symlink() or not path.is_file():
        return None
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _record(folder: Path) -> dict[str, str]:
    if not os.path.lexists(folder / _RECORD):
        return {}
    with contextlib.suppress(ValueError):
        if isinstance(record := json.loads((folder / _RECORD).read_bytes()), dict):
            return {name: digest for name, digest in record.items() if name[:1] != "/" and ".." not in name}
    raise InvalidValue(f"cannot export to {folder}: {_RECORD} there is damaged; choose another folder")


def _replaceable(folder: Path, files: Files) -> list[str]:
    """The files that an earlier export wrote, and that nobody has changed since."""
    if os.path.lexists(folder) and not folder.is_dir():
        raise InvalidValue(f"cannot export to {folder}: it exists, and is not a folder")
    record = _record(folder)
    ours = [name for name, digest in record.items() if digest and _digest(folder / name) == digest]
    for name in files:
        if name not in ours and os.path.lexists(folder / name):
            why = "has been changed since it was exported" if name in record else "was not written by texpr"
            raise InvalidValue(f"cannot export to {folder}: {name} there {why}; move it, or choose another folder")
    return ours


def _make_folder(folder: Path, undo: contextlib.ExitStack) -> None:
    for path in (*reversed(folder.parents), folder):
        if not path.is_dir():
            path.mkdir()
            undo.callback(path.rmdir)


def _write(
    folder: Path, files: Files, stale: Sequence[str], drafts: contextlib.ExitStack, undo: contextlib.ExitStack
) -> None:
    """Writes drafts, and then swaps them in. What they replace is kept until every folder is done."""

    def move(source: Path, target: Path) -> None:
        source.rename(target)
        undo.callback(target.rename, source)

    scratch = tempfile.TemporaryDirectory(prefix=".texpr-", dir=folder)
    drafts.callback(scratch.cleanup)
    undo.callback(scratch.cleanup)
    new = {name: Path(scratch.name, f"new{number}") for number, name in enumerate([*files, _RECORD])}
    for name, pieces in files.items():
        with new[name].open("wb") as file:
            file.writelines(pieces)
    new[_RECORD].write_text(json.dumps({name: _digest(new[name]) for name in files}, indent=1) + "\n")
    for number, name in enumerate([*stale, _RECORD]):
        if os.path.lexists(folder / name):
            move(folder / name, Path(scratch.name, f"old{number}"))
    for name, draft in new.items():
        _make_folder((folder / name).parent, undo)
        move(draft, folder / name)
