"""Find image files, read and hash their bytes, and parse the boxes in their paths. Nothing needs torch."""

import hashlib
import math
import os
import re
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from reid_nas.system.errors import InputError

MAX_FILE_BYTES = 500_000_000
LARGE_SET = 200_000
"""Beyond this many images, a set is checked by a sample and decoded as it is used."""
_SAMPLE_SIZE = 2_000
_MAX_CACHED_BYTES, _MAX_CACHED_FILES = 8192, 40_000
"""Small files are cached in memory, since opening them twice is slow, above all on a network disk."""
# HEIC cannot be decoded. It is listed so that it is reported rather than passed over.
_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".webp", ".tif", ".tiff", ".gif"),
    *(".ppm", ".pgm", ".pnm", ".jp2", ".avif", ".heic", ".heif"),
)
PREVIEW = "preview-of-boxes.png"
"""`crops` leaves this picture of whole frames beside its crops."""
_IGNORED_NAMES = {
    PREVIEW,
    "__macosx",
    "__pycache__",
    "@eadir",
    "$recycle.bin",
    "system volume information",
    "lost+found",
}
_FRAGMENT = re.compile(r"(.*)#xywh=(\d{1,9}),(\d{1,9}),(\d{1,9}),(\d{1,9})", re.ASCII | re.DOTALL)

Checksum = Callable[[str], str | None]

_checksums: dict[str, tuple[int, str]] = {}
_cached_bytes: dict[str, tuple[int, bytes]] = {}


class Box(NamedTuple):
    """Names pixels of an upright image. It is written at the end of a path: `frame.jpg#xywh=4,0,24,32`."""

    x: int
    y: int
    width: int
    height: int


def join_box(file: str, box: Box | None) -> str:
    return f"{file}#xywh={','.join(map(str, box))}" if box else file


def split_box(path: str) -> tuple[str, Box | None]:
    match = "#" in path and _FRAGMENT.fullmatch(path)
    return (match[1], Box(*map(int, match.groups()[1:]))) if match else (path, None)


def is_image_name(name: str) -> bool:
    return name.lower().endswith(_SUFFIXES)


def entries(folder: Path | str) -> list[os.DirEntry[str]]:
    """List a folder in order of name, without the files that operating systems and notebooks leave there."""
    try:
        with os.scandir(folder) as listing:
            found = [
                e for e in listing if not e.name.startswith(".") and e.name.lower() not in _IGNORED_NAMES
            ]
    except OSError as error:
        raise InputError(f"Cannot list {folder}: {error.strerror}. Check its permissions.") from None
    return sorted(found, key=lambda entry: entry.name)


def find_images(folder: Path | str, _ancestors: frozenset[str] = frozenset()) -> list[str]:
    """List every image below `folder`. Links are followed, unless they form a loop."""
    real = os.path.realpath(folder)
    if any(Path(ancestor).is_relative_to(real) for ancestor in _ancestors):
        return []
    found = []
    for entry in entries(folder):
        if os.path.isdir(entry):
            found += find_images(entry.path, _ancestors | {real})
        elif is_image_name(entry.name):
            found.append(entry.path)
    return found


def read_bytes(path: str) -> bytes:
    """Return the bytes of the whole file, ignoring any box in `path`."""
    path = split_box(path)[0]
    try:
        if not os.path.isfile(path):
            raise InputError(f"{path}: no such file")
        if os.path.getsize(path) > MAX_FILE_BYTES:
            raise InputError(f"{path}: larger than the limit of {MAX_FILE_BYTES:,} bytes")
        with open(path, "rb") as file:
            return file.read()
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None


def stamp(file: str) -> int:
    """Return a number that changes when the file is written or replaced."""
    try:
        status = os.stat(file)
    except (OSError, ValueError):
        return 0
    return hash((status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns))


def read_again(file: str) -> bytes:
    """Return a file's bytes, from memory if `checksum` cached them and the file is unchanged."""
    kept = _cached_bytes.get(file)
    return kept[1] if kept and kept[0] == stamp(file) else read_bytes(file)


def checksum(path: str) -> str | None:
    """Hash an image's bytes with SHA-256, and add its box. An empty or unreadable file gives None."""
    file, box = split_box(path)
    now, known = stamp(file), _checksums.get(file)
    if known is None or known[0] != now:
        try:
            raw = read_bytes(file)
        except InputError:
            return None
        if not raw:
            return None
        known = _checksums[file] = now, hashlib.sha256(raw).hexdigest()[:32]
        if len(raw) <= _MAX_CACHED_BYTES and len(_cached_bytes) < _MAX_CACHED_FILES:
            _cached_bytes[file] = now, raw
    return join_box(known[1], box)


def crc_checksum(path: str) -> str | None:
    """Return the CRC-32 checksum by which stopped runs of earlier releases know their data."""
    file, box = split_box(path)
    try:
        raw = read_again(file)
    except InputError:
        return None
    return join_box(f"{len(raw)}:{zlib.crc32(raw)}", box) if raw else None


def content_digest(paths: Sequence[str], checksum: Checksum = checksum) -> str:
    """Hash the files' content. The result stays the same when they are copied to another place."""
    digest = hashlib.sha256()
    for path in paths:
        digest.update(f"{checksum(path) or '0:0'},".encode())
    return digest.hexdigest()[:32]


def is_large(paths: Sequence[str]) -> bool:
    return len(paths) > LARGE_SET


def sampled(paths: Sequence[str]) -> Sequence[str]:
    """Return all the paths, or an even sample of a large set."""
    return paths[:: math.ceil(len(paths) / _SAMPLE_SIZE)] if is_large(paths) else paths
