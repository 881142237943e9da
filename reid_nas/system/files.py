"""Read text in common encodings, and write files so that a crash leaves the old one whole."""

import json
import logging
import os
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

import chardet
from platformdirs import user_cache_path

from reid_nas.system.errors import InputError

PathLike = str | os.PathLike[str]
RUN_RECORD = "run.json"
"""The file that marks a run folder."""
FORMULA = re.compile(r"'*[=+\-@\t\r]")
"""The start of a cell that a spreadsheet would run as a formula, after any apostrophes that guard it."""
# Labels are too short to tell Windows-1252 from the other one-byte code pages, which would garble it.
_CODE_PAGES = ("cp1252", "gb18030", "cp932", "cp949", "big5hkscs")

warn_once = cache(logging.getLogger("reid_nas").warning)


def encoding_of(raw: bytes) -> str | None:
    """Return the codec's name, or None for bytes that are not text."""
    return chardet.detect(
        raw,
        max_bytes=len(raw) + 1,
        include_encodings=("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-32", *_CODE_PAGES),
        no_match_encoding=None,
        compat_names=False,
    )["encoding"]


def read_text(path: Path, max_bytes: int) -> str:
    """Read a file in Unicode, or in a Western or East Asian code page of Windows."""
    try:
        with path.open("rb") as file:
            size = os.fstat(file.fileno()).st_size  # 0 for a pipe
            raw = b"" if size > max_bytes else file.read((size or max_bytes) + 1)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    if max(size, len(raw)) > max_bytes:
        raise InputError(f"{path} is larger than the limit of {max_bytes:,} bytes. Is it the right file?")
    encoding = encoding_of(raw.rstrip(b"\x1a"))  # DOS's end-of-file mark
    text = None
    with suppress(LookupError, UnicodeError):
        text = raw.decode(encoding or "")
    if text is None or "\0" in text:
        raise InputError(f"{path} is not text in an encoding that is known. Save it as UTF-8.")
    if encoding in _CODE_PAGES and not text.isascii():
        warn_once(f"{path} is read as {encoding}. If its names come out wrong, save it as UTF-8.")
    return text.rstrip("\x1a")


def utf8_name(name: str) -> str:
    """Spell the bytes of a file name that are not UTF-8 as `%CA`, so that every library can open it."""
    return re.sub("[\udc80-\udcff]", lambda byte: f"%{ord(byte[0]) - 0xDC00:02X}", name)


def require_writable(folder: Path) -> None:
    """Make a folder for a job's results. TensorBoard and ONNX Runtime need its name to be UTF-8."""
    if utf8_name(str(folder)) != str(folder):
        raise InputError(f"The name {utf8_name(str(folder))} is not UTF-8. Choose another --out.")
    _try_writing(folder)


def _try_writing(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise InputError(f"Cannot write to {folder}: {error.strerror}. Choose another place.") from None


def require_writable_file(path: Path) -> None:
    """Check that a file can be written at `path`, without making it."""
    if path.is_dir():
        raise InputError(f"{path} is a folder. Give the name of a file to write.")
    # Missing folders are made only with the file, so that a refused command leaves none.
    _try_writing(next(folder for folder in path.absolute().parents if os.path.lexists(folder)))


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
    """Delete the temporary files of killed writes. Only the holder of the folder's lock may call this."""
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


def unescape_bytes(text: str) -> str:
    """Restore the bytes of file names that `write_text` had to escape."""
    return re.sub(r"\\u(dc[89a-f][0-9a-f])", lambda escape: chr(int(escape[1], 16)), text)


def write_json(path: Path, content: Any) -> None:
    write_text(path, json.dumps(content, indent=1) + "\n")


def cache_folder(name: str) -> Path:
    """Return a writable folder for files that can be made again."""
    folder = Path(os.environ.get("REID_NAS_CACHE") or user_cache_path("reid-nas", appauthor=False)) / name
    try:
        _try_writing(folder)
    except InputError:
        return Path(_temporary_cache(name).name)
    return folder


@cache
def _temporary_cache(name: str) -> tempfile.TemporaryDirectory[str]:
    """Make a cache that lasts until the process ends, for a home that is read-only."""
    return tempfile.TemporaryDirectory(prefix=f"reid-nas-{name}-")


def shipped_configs() -> Path:
    """Find `configs/`, which lies inside the package in a wheel, and beside it in a checkout."""
    package = Path(__file__).parent.parent
    return package / "configs" if (package / "configs").is_dir() else package.parent / "configs"


def as_cell(text: str) -> str:
    """Put an apostrophe before text that a spreadsheet would run as a formula."""
    return f"'{text}" if FORMULA.match(text) else text
