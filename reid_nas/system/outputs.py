"""One rule for every file that a user names: only our own untouched output is replaced unasked.

Writing an output leaves a receipt in the cache, named by its kind and content. A file without a receipt
was edited, or was made by someone else or by another command. Losing the cache only makes us ask again.
"""

import csv
import hashlib
import io
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from reid_nas.system.errors import InputError
from reid_nas.system.files import as_cell, cache_folder, require_writable_file, write_bytes


def _receipt(path: Path, kind: str) -> Path:
    with path.open("rb") as file:
        return cache_folder("receipts") / f"{kind}-{hashlib.file_digest(file, 'sha256').hexdigest()}"


def require_replaceable(path: Path, kind: str, overwrite: bool, suffixes: Sequence[str] = ()) -> None:
    """Call this before the work begins. `kind` names the output, such as `front` or `export`."""
    if suffixes and path.suffix.lower() not in suffixes:
        raise InputError(f"{path}: the name must end in {' or '.join(suffixes)}.")
    require_writable_file(path)
    if path.exists() and not overwrite and not _receipt(path, kind).exists():
        raise InputError(
            f"{path} exists, and is not an untouched output of this command. "
            "Choose another name, or add --overwrite."
        )


def write_output(path: Path, content: bytes, kind: str) -> None:
    write_bytes(path, content)
    record_output(path, kind)


def record_output(path: Path, kind: str) -> None:
    """Leave the receipt for a file that was too large to pass as bytes."""
    _receipt(path, kind).touch()


def csv_bytes(rows: Sequence[Mapping[str, Any]]) -> bytes:
    text = io.StringIO()
    writer = csv.DictWriter(text, list(rows[0]) if rows else [])
    writer.writeheader()
    writer.writerows({k: as_cell(v) if isinstance(v, str) else v for k, v in row.items()} for row in rows)
    return text.getvalue().encode(errors="backslashreplace")
