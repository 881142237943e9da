"""CSV manifests, as spreadsheets save them."""

import csv
import io
import os
import re
import unicodedata
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from reid_nas.data.boxes import Box, join_box
from reid_nas.data.columns import EDGES, LABELS, REQUIRED, box_of, is_header, positions_of
from reid_nas.data.dataset import Crop, Dataset
from reid_nas.data.images import read_image
from reid_nas.data.split import SPLIT_WORDS, from_parts
from reid_nas.system.errors import InputError
from reid_nas.system.files import read_text, write_text

MAX_ROWS = 5_000_000
MAX_BYTES = 1_000_000_000
COLUMNS = tuple(LABELS)
_HEADER_WITHIN_ROWS = 20
_BOXES_PROBED = 8
_FORMULA = re.compile(r"'*[=+\-@\t\r]")


class _Row(NamedTuple):
    line: int
    crop: Crop
    split: str
    box: Box | None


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
            if is_header(names):
                return delimiter, line, names
    return None


def is_manifest(path: Path, by_alias: bool = True) -> bool:
    """Without `by_alias`, only if it calls its columns `path` and `pid`."""
    try:
        header = path.suffix.lower() in (".csv", ".tsv") and _find_header(read_text(path, MAX_BYTES), path)
    except InputError:
        return False
    return bool(header and (by_alias or set(REQUIRED) <= set(header[2])))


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
    positions = positions_of(names, path)

    rows: list[_Row] = []
    filled: set[int] = set()
    for line, raw in _rows(text, delimiter, path):
        cells = [_clean(cell) for cell in raw]
        if line <= header_line or not any(cells) or [cell.lower() for cell in cells] == names:
            continue
        if any(cells[len(names) :]):
            raise InputError(
                f"{path}, line {line}: more cells than the header. Quote cells that contain '{delimiter}'."
            )
        filled.update(position for position, cell in enumerate(cells) if cell)
        rows.append(_read_row(raw, positions, path, line))
    if not rows:
        raise InputError(f"{path} lists no images. Add a row for each.")

    if _are_cut_out(rows):
        rows = [row._replace(box=None) for row in rows]
        positions = {name: position for name, position in positions.items() if name not in EDGES}
    dataset = Dataset(path.stem, path, "manifest", [], [], [], needs_split="split" not in positions)
    if unused := [n for n, name in enumerate(names) if (name or n in filled) and n not in positions.values()]:
        listing = ", ".join(f"'{names[n]}'" if names[n] else f"number {n + 1} (no name)" for n in unused)
        lacking = " or ".join(f"'{name}'" for name in COLUMNS if name not in positions)
        remedy = f" If one of them is the {lacking}, call it that." if lacking else ""
        dataset = dataset.noting(f"These columns are not used: {listing}.{remedy}")
    return from_parts(dataset, _by_split(rows, path))


def _read_row(raw: list[str], positions: dict[str, int], source: Path, line: int) -> _Row:
    where = f"{source}, line {line}"
    written = {name: raw[position] if position < len(raw) else "" for name, position in positions.items()}
    cells = {name: _clean(cell) for name, cell in written.items()}
    for name in LABELS:
        if cells.get(name) == "":
            raise InputError(f"{where}: '{name}' is empty. Fill it in, or remove the row.")
    split = cells.get("split", "train").lower()
    if split not in SPLIT_WORDS:
        raise InputError(f"{where}: the split is {split!r:.40}. Use train, query or gallery, or val or test.")
    file = os.path.join(source.parent, written["path"].strip())
    if "\\" in file and not os.path.exists(file):
        file = os.path.join(source.parent, written["path"].strip().replace("\\", "/"))
    pid, camid = (_unguard(cells.get(name, "")) for name in ("pid", "camid"))
    crop = Crop(os.path.normpath(file) if ".." not in file else file, pid, camid)
    return _Row(line, crop, SPLIT_WORDS[split], box_of(cells, where))


def _are_cut_out(rows: list[_Row]) -> bool:
    """Whether the files have the size of their boxes, which then only tell where they were cut from."""
    boxes = [(row.crop.path, row.box) for row in rows if row.box]
    try:
        for file, box in boxes[:_BOXES_PROBED]:
            height, width = read_image(file).shape[:2]
            if max(abs(width - box.width), abs(height - box.height)) > 1:
                return False
    except InputError:  # named later, with every other unreadable file
        return False
    return bool(boxes)


def _by_split(rows: list[_Row], source: Path) -> dict[str, list[Crop]]:
    splits: dict[str, dict[str, Crop]] = {}
    for row in rows:
        crop = row.crop._replace(path=join_box(row.crop.path, row.box))
        if splits.setdefault(row.split, {}).setdefault(crop.path, crop) != crop:
            raise InputError(
                f"{source}, line {row.line}: {crop.path} is listed again with other labels. Keep one row."
            )
    return {split: list(crops.values()) for split, crops in splits.items()}


def _guard(cell: str) -> str:
    """A leading apostrophe stops a spreadsheet from running a label as a formula."""
    return f"'{cell}" if _FORMULA.match(cell) else cell


def _unguard(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and _FORMULA.match(cell) else cell


def write_manifest(dataset: Dataset, path: Path) -> None:
    rows = [
        {"path": crop.path, "pid": _guard(crop.pid), "camid": _guard(crop.camid), "split": split}
        for split, crops in dataset.parts().items()
        for crop in crops
    ]
    columns = [name for name in COLUMNS if all(row[name] for row in rows)]
    text = io.StringIO()
    writer = csv.DictWriter(text, columns, extrasaction="ignore")
    writer.writeheader()
    writer.writerows(rows)
    write_text(path, text.getvalue())
