"""Reading text as people save it, and writing files so that a crash leaves the old one whole."""

import json
import math
import os
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import charset_normalizer

from reid_nas.system.errors import InputError

PathLike = str | os.PathLike[str]
RUN_RECORD = "run.json"
"""The file that marks a run folder."""
FORMULA = re.compile(r"'*[=+\-@\t\r]")
_ENCODINGS = ["utf_32", "utf_16", "utf_8", "cp1252"]


def read_text(path: Path, max_bytes: int) -> str:
    """UTF-8, UTF-16 or UTF-32 by their marks, and otherwise the Windows code page."""
    try:
        with path.open("rb") as file:
            size = os.fstat(file.fileno()).st_size  # 0 for a pipe
            raw = b"" if size > max_bytes else file.read((size or max_bytes) + 1)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    if max(size, len(raw)) > max_bytes:
        raise InputError(f"{path} is larger than the limit of {max_bytes:,} bytes. Is it the right file?")
    # Labels and paths are not prose, so the order decides, and not how natural a reading looks.
    readings = charset_normalizer.from_bytes(
        raw, cp_isolation=_ENCODINGS, threshold=math.inf, preemptive_behaviour=False
    )
    reading = min(readings, key=lambda match: _ENCODINGS.index(match.encoding), default=None)
    if reading is None or "\0" in str(reading):
        raise InputError(
            f"{path} is not a text file in an encoding that can be recognised. Save it as UTF-8."
        )
    return str(reading).rstrip("\x1a")


def require_writable(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise InputError(f"Cannot write to {folder}: {error.strerror}. Choose another place.") from None


def require_writable_file(path: Path) -> None:
    if path.is_dir():
        raise InputError(f"{path} is a folder. Give the name of a file to write.")
    # Missing folders are made only with the file, so that a refused command leaves none.
    require_writable(next(folder for folder in path.absolute().parents if os.path.lexists(folder)))


@contextmanager
def replacing(path: Path, keep_old_as: Path | None = None) -> Iterator[Path]:
    """Yield a temporary name. If the block succeeds, that file is synced and renamed to `path`."""
    partial = path.with_name(f".partial-{os.getpid()}-{path.name}")
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        yield partial
        with partial.open("rb+") as file:
            os.fsync(file.fileno())
        if keep_old_as is not None and path.exists():
            path.replace(keep_old_as)
        partial.replace(path)
        _sync_folder(path.parent)
    except OSError as error:
        error.filename = str(path)
        raise
    finally:
        partial.unlink(missing_ok=True)


def remove_partial_files(folder: Path) -> None:
    """Clear what a killed `replacing` left. Only the holder of the folder's lock may call this."""
    for path in folder.rglob(".partial-*"):
        path.unlink()


def _sync_folder(folder: Path) -> None:
    if os.name == "posix":
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def write_bytes(path: Path, content: bytes) -> None:
    with replacing(path) as partial:
        partial.write_bytes(content)


def write_text(path: Path, text: str) -> None:
    # File names that are not valid Unicode reach us as lone surrogates.
    write_bytes(path, text.encode(errors="backslashreplace"))


def write_json(path: Path, content: Any) -> None:
    write_text(path, json.dumps(content, indent=1) + "\n")


def cache_folder(name: str) -> Path:
    """A writable folder for files that can be made again."""
    home = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
    folder = Path(os.environ.get("REID_NAS_CACHE") or home / "reid-nas") / name
    try:
        require_writable(folder)
    except InputError:
        return Path(_temporary_cache(name).name)
    return folder


@cache
def _temporary_cache(name: str) -> tempfile.TemporaryDirectory[str]:
    """Stands in for a read-only home until the process ends."""
    return tempfile.TemporaryDirectory(prefix=f"reid-nas-{name}-")


def shipped_configs() -> Path:
    """`configs/` lies inside the package in a wheel, and beside it in a checkout."""
    package = Path(__file__).parent.parent
    return package / "configs" if (package / "configs").is_dir() else package.parent / "configs"


def as_cell(text: str) -> str:
    """A leading apostrophe stops a spreadsheet from running text as a formula."""
    return f"'{text}" if FORMULA.match(text) else text
