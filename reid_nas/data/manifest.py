"""CSV manifests, as spreadsheets save them."""

import csv
import io
import os
import re
import unicodedata
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from reid_nas.data.dataset import SPLITS, Crop, Dataset, in_order
from reid_nas.system.errors import InputError
from reid_nas.system.files import read_text, write_text

MAX_ROWS = 5_000_000
MAX_BYTES = 1_000_000_000
COLUMNS = ("path", "pid", "camid", "split")
_HEADER_WITHIN_ROWS = 20
_FORMULA = re.compile(r"'*[=+\-@\t\r]")


def _clean(cell: str) -> str:
    return unicodedata.normalize("NFC", cell.replace("\xa0", " ").strip().strip("\ufeff\u200b"))


def _rows(text: str, delimiter: str, source: Path) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    try:
        for row in reader:
            yield reader.line_num, row
    except csv.Error as error:
        raise InputError(f"{source}, line {reader.line_num}: {error}. Check its quotes.") from None


def _find_header(text: str, source: Path) -> tuple[str, int, list[str]] | None:
    """The delimiter, the header's line and its names. Titles and a `sep=` line may stand above it."""
    for delimiter in ",;\t|":
        for line, row in islice(_rows(text[:65_536], delimiter, source), _HEADER_WITHIN_ROWS):
            names = [_clean(cell).lower() for cell in row]
            if "path" in names and "pid" in names:
                return delimiter, line, names
    return None


def is_manifest(path: Path) -> bool:
    try:
        return path.suffix.lower() in (".csv", ".tsv") and bool(
            _find_header(read_text(path, MAX_BYTES), path)
        )
    except InputError:
        return False


def read_manifest(path: Path) -> Dataset:
    text = read_text(path, MAX_BYTES)
    if max(text.count("\n"), text.count("\r")) > MAX_ROWS:
        raise InputError(f"{path} has more than the limit of {MAX_ROWS:,} rows. Divide it.")
    header = _find_header(text, path)
    if header is None:
        raise InputError(
            f"{path} has no header row with the columns 'path' and 'pid'. "
            f"A manifest is a CSV file that starts with: {','.join(COLUMNS)}"
        )
    delimiter, header_line, names = header
    _check_header(path, names)
    positions = {name: names.index(name) for name in COLUMNS if name in names}

    splits: dict[str, list[Crop]] = {name: [] for name in SPLITS}
    seen: dict[tuple[str, str], Crop] = {}
    for line, row in _rows(text, delimiter, path):
        if line <= header_line or not any(map(_clean, row)) or [_clean(c).lower() for c in row] == names:
            continue
        where = f"{path}, line {line}"
        if any(map(_clean, row[len(names) :])):
            raise InputError(f"{where}: more cells than the header. Quote cells that contain '{delimiter}'.")
        crop, split = _read_row(row, positions, path.parent, where)
        first = seen.setdefault((crop.path, split), crop)
        if first is crop:
            splits[split].append(crop)
        elif first != crop:
            raise InputError(f"{where}: {crop.path} is listed again with other labels. Keep one row.")
    if not seen:
        raise InputError(f"{path} lists no images. Add a row for each.")

    train, query, gallery = (in_order(splits[name]) for name in SPLITS)
    return Dataset(path.stem, path, "manifest", train, query, gallery, needs_split="split" not in names)


def _check_header(path: Path, names: list[str]) -> None:
    for column in COLUMNS:
        if names.count(column) > 1:
            raise InputError(f"{path} has the column '{column}' twice. Keep one.")
    # Passing over a misnamed camera or split column would silently change the scores.
    for name in names:
        for column, lookalike in (("camid", r"cam(era)?[ _-]?(ids?)?"), ("split", r"splits|(sub)?set")):
            if column not in names and re.fullmatch(lookalike, name):
                raise InputError(f"{path} has a column '{name}' but none called '{column}'. Rename it.")


def _read_row(row: list[str], positions: dict[str, int], base: Path, where: str) -> tuple[Crop, str]:
    cells = {name: row[position] if position < len(row) else "" for name, position in positions.items()}
    for name, cell in cells.items():
        if not _clean(cell):
            raise InputError(f"{where}: '{name}' is empty. Fill it in, or remove the row.")
    split = _clean(cells.get("split", "train")).lower()
    if split not in SPLITS:
        raise InputError(f"{where}: the split is {split!r:.40}. Use train, query or gallery.")
    file = os.path.join(base, cells["path"].strip())
    if "\\" in file and not os.path.exists(file):
        file = os.path.join(base, cells["path"].strip().replace("\\", "/"))
    pid, camid = (_unguard(_clean(cells.get(name, ""))) for name in ("pid", "camid"))
    return Crop(os.path.normpath(file) if ".." not in file else file, pid, camid), split


def _guard(cell: str) -> str:
    """A leading apostrophe stops a spreadsheet from running a label as a formula."""
    return f"'{cell}" if _FORMULA.match(cell) else cell


def _unguard(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and _FORMULA.match(cell) else cell


def write_manifest(dataset: Dataset, path: Path) -> None:
    rows = [
        {"path": crop.path, "pid": _guard(crop.pid), "camid": _guard(crop.camid), "split": split}
        for split, crops in dataset.splits().items()
        for crop in crops
    ]
    columns = [name for name in COLUMNS if all(row[name] for row in rows)]
    text = io.StringIO()
    writer = csv.DictWriter(text, columns, extrasaction="ignore")
    writer.writeheader()
    writer.writerows(rows)
    write_text(path, text.getvalue())
