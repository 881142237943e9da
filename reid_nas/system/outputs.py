"""Write the files that a user names. Only our own unedited output is replaced without --overwrite.

Writing an output leaves a receipt in the cache, named by its kind and content. A file without a receipt
was edited, or was made by someone else or by another command. If the cache is lost, --overwrite is needed
again. A run's own files are never replaced, even with --overwrite.
"""

import csv
import hashlib
import io
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from reid_nas.run_folder import RunFolder
from reid_nas.system.errors import InputError
from reid_nas.system.files import as_cell, cache_folder, require_writable_file, write_bytes


def _receipt(path: Path, kind: str) -> Path:
    with path.open("rb") as file:
        return cache_folder("receipts") / f"{kind}-{hashlib.file_digest(file, 'sha256').hexdigest()}"


def _protect_runs(path: Path, kind: str) -> None:
    """Refuse a name that belongs to a run. `export` may write a run's ONNX files and arch.json again."""
    target = path.parent.resolve() / path.name.lower()  # some file systems ignore case
    for run in map(RunFolder, target.parents):
        is_reexport = kind == "export" and target in (run.onnx_file, run.ultralytics_file, run.arch_file)
        if is_reexport or not run.has_record():
            continue
        own = [*run.own_files(), run.split_file(1), *run.split_files()]
        own += [trial.path for trial in run.trial_folders()]
        if any(map(target.is_relative_to, own)):
            raise InputError(f"{path} is one of its run's own files. Choose another name.")


def require_replaceable(path: Path, kind: str, overwrite: bool, suffixes: Sequence[str] = ()) -> None:
    """Check, before any work, that a file may be written. `kind` names the output, such as `front`."""
    if suffixes and path.suffix.lower() not in suffixes:
        raise InputError(f"{path}: the name must end in {' or '.join(suffixes)}.")
    require_writable_file(path)
    _protect_runs(path, kind)
    if path.exists() and not overwrite and not _receipt(path, kind).exists():
        raise InputError(
            f"{path} exists, and this command did not write it, or it was edited since. "
            "Choose another name, or add --overwrite."
        )


def write_output(path: Path, content: bytes, kind: str) -> None:
    write_bytes(path, content)
    record_output(path, kind)


def record_output(path: Path, kind: str) -> None:
    """Leave the receipt for an output that has been written."""
    _receipt(path, kind).touch()


def csv_bytes(rows: Sequence[Mapping[str, Any]]) -> bytes:
    text = io.StringIO()
    writer = csv.DictWriter(text, list(rows[0]) if rows else [])
    writer.writeheader()
    writer.writerows({k: as_cell(v) if isinstance(v, str) else v for k, v in row.items()} for row in rows)
    return text.getvalue().encode(errors="backslashreplace")
