"""The bytes of image files, and checksums that cost one reading of each."""

import hashlib
import os
import zlib
from collections.abc import Sequence

from reid_nas.data.boxes import join_box, split_box
from reid_nas.system.errors import InputError

MAX_FILE_BYTES = 500_000_000

_LARGEST_KEPT, _MOST_KEPT = 8192, 40_000
"""Opening a small file costs more than holding it, above all on a network disk."""

_checksums: dict[str, tuple[int, str]] = {}
_kept: dict[str, tuple[int, bytes]] = {}


def read_bytes(path: str) -> bytes:
    """The whole file, whatever box `path` names in it."""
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
    """Changes when the file is written or replaced."""
    try:
        status = os.stat(file)
    except (OSError, ValueError):
        return 0
    return hash((status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns))


def read_again(file: str) -> bytes:
    """What `checksum` read, if it was kept and the file is unchanged."""
    kept = _kept.get(file)
    return kept[1] if kept and kept[0] == stamp(file) else read_bytes(file)


def checksum(path: str) -> str | None:
    """Equal for copies of an image, and None for a file that is empty or cannot be opened."""
    file, box = split_box(path)
    now, known = stamp(file), _checksums.get(file)
    if known is None or known[0] != now:
        try:
            raw = read_bytes(file)
        except InputError:
            return None
        if not raw:
            return None
        known = _checksums[file] = now, f"{len(raw)}:{zlib.crc32(raw)}"
        if len(raw) <= _LARGEST_KEPT and len(_kept) < _MOST_KEPT:
            _kept[file] = now, raw
    return join_box(known[1], box)


def content_digest(paths: Sequence[str]) -> str:
    """Changes with any file's content, but not when the files are copied to another place."""
    digest = hashlib.sha256()
    for path in paths:
        digest.update(f"{checksum(path) or '0:0'},".encode())
    return digest.hexdigest()[:32]
