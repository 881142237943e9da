"""CSV manifests, as spreadsheets save them."""

import csv
import io
import math
import os
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice, product
from pathlib import Path
from typing import NamedTuple

from reid_nas.data.boxes import Box, join_box
from reid_nas.data.cells import clean, number_of, unguard
from reid_nas.data.columns import EDGES, LABELS, box_of, is_header, positions_of
from reid_nas.data.dataset import Crop, Dataset
from reid_nas.data.images import read_image
from reid_nas.data.layouts import GENERATED_MARK
from reid_nas.data.split import SPLIT_WORDS, from_parts
from reid_nas.data.tracks import as_track, track_of
from reid_nas.system.errors import InputError
from reid_nas.system.files import as_cell, read_text, write_text

MAX_ROWS = 5_000_000
MAX_BYTES = 1_000_000_000
COLUMNS = tuple(LABELS)
_HEADER_WITHIN_ROWS = 20
_BOXES_PROBED = 8
_TIMES = {"frame": "a whole number", "seconds": "a number of seconds, like 12.5"}


class _Row(NamedTuple):
    line: int
    crop: Crop
    split: str
    box: Box | None
    track: str
    times: dict[str, str]


def _rows(text: str, delimiter: str, source: Path) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    try:
        for row in reader:
            yield reader.line_num, row
    except csv.Error as error:
        raise InputError(f"{source}, line {reader.line_num}: {error}. Check its quotes.") from None


def _find_header(text: str, source: Path, needs_labels: bool) -> tuple[str, int, list[str]] | None:
    """The delimiter, the header's line and its names. Titles and a `sep=` line may stand above it."""
    for labelled, delimiter in product((True, needs_labels), ",;\t|"):
        for line, row in islice(_rows(text[:65_536], delimiter, source), _HEADER_WITHIN_ROWS):
            names = [clean(cell).lower() for cell in row]
            if is_header(names, labelled):
                return delimiter, line, names
    return None


def is_manifest(path: Path, by_alias: bool = True, needs_labels: bool = True) -> bool:
    """Without `by_alias`, only if it calls its columns `path`, and `pid` or `track`."""
    try:
        is_table = path.suffix.lower() in (".csv", ".tsv")
        header = is_table and _find_header(read_text(path, MAX_BYTES), path, needs_labels)
    except InputError:
        return False
    if not header or by_alias:
        return bool(header)
    return "path" in header[2] and (not needs_labels or "pid" in header[2] or "track" in header[2])


def read_manifest(path: Path, prefers_tracks: bool = False, needs_labels: bool = True) -> Dataset:
    """`prefers_tracks` decides what is trained on, where the rows have both a pid and a track."""
    text = read_text(path, MAX_BYTES)
    if max(text.count("\n"), text.count("\r")) > MAX_ROWS:
        raise InputError(f"{path} has more than the limit of {MAX_ROWS:,} rows. Divide it.")
    header = _find_header(text, path, needs_labels)
    if header is None:
        wanted = "columns 'path' and 'pid' (or 'track')" if needs_labels else "column 'path'"
        raise InputError(
            f"{path} has no header row with the {wanted}. "
            f"A manifest is a CSV file that starts with: {','.join(COLUMNS)}"
        )
    delimiter, header_line, names = header
    positions = positions_of(names, path)

    rows: list[_Row] = []
    filled: set[int] = set()
    for line, raw in _rows(text, delimiter, path):
        cells = [clean(cell) for cell in raw]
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
    is_of_crops = path.stem == "manifest" and "pid" not in positions  # every site's has this name
    title = path.parent.name if is_of_crops else path.stem
    dataset = Dataset(title, path, "manifest", [], [], [], needs_split="split" not in positions)
    dataset = replace(dataset, generated=path.with_name(GENERATED_MARK).exists())
    for name in filter(positions.__contains__, _TIMES):
        try:
            rows = [_timed(row, name, delimiter, path) for row in rows]
        except InputError as error:
            if "pid" not in positions:
                raise
            # Beside a pid, such a column has always been free to hold anything.
            dataset = dataset.noting(f"The column '{name}' is not used. {error}")
    if "track" in positions:
        dataset, rows = _with_tracks(dataset, rows, "pid" in positions, prefers_tracks)
    if unused := [n for n, name in enumerate(names) if (name or n in filled) and n not in positions.values()]:
        listing = ", ".join(f"'{names[n]}'" if names[n] else f"number {n + 1} (no name)" for n in unused)
        useful = ("camid", "split", *_TIMES) if dataset.tracks else COLUMNS
        lacking = " or ".join(f"'{name}'" for name in useful if name not in positions)
        remedy = f" If one of them is the {lacking}, call it that." if lacking else ""
        dataset = dataset.noting(f"These columns are not used: {listing}.{remedy}")
    return from_parts(dataset, _by_split(rows, path))


def _read_row(raw: list[str], positions: dict[str, int], source: Path, line: int) -> _Row:
    where = f"{source}, line {line}"
    written = {name: raw[position] if position < len(raw) else "" for name, position in positions.items()}
    cells = {name: clean(cell) for name, cell in written.items()}
    for name in LABELS:
        if cells.get(name) == "" and not (name == "pid" and "track" in cells):
            raise InputError(f"{where}: '{name}' is empty. Fill it in, or remove the row.")
    split = cells.get("split", "train").lower()
    if split not in SPLIT_WORDS:
        raise InputError(f"{where}: the split is {split!r:.40}. Use train, query or gallery, or val or test.")
    file = os.path.join(source.parent, written["path"].strip())
    if "\\" in file and not os.path.exists(file):
        file = os.path.join(source.parent, written["path"].strip().replace("\\", "/"))
    pid, camid, track = (unguard(cells.get(name, "")) for name in ("pid", "camid", "track"))
    crop = Crop(os.path.normpath(file) if ".." not in file else file, pid, camid)
    times = {name: cells[name] for name in _TIMES if cells.get(name)}
    return _Row(line, crop, SPLIT_WORDS[split], box_of(cells, where), track, times)


def _timed(row: _Row, name: str, delimiter: str, source: Path) -> _Row:
    if name not in row.times:
        return row
    value = number_of(row.times[name], delimiter)
    if math.isnan(value) or (name == "frame" and not value.is_integer()):
        raise InputError(
            f"{source}, line {row.line}: '{name}' is {row.times[name]!r:.40}. Give {_TIMES[name]}."
        )
    crop = row.crop._replace(frame=int(value)) if name == "frame" else row.crop._replace(seconds=value)
    return row._replace(crop=crop)


def _with_tracks(
    dataset: Dataset, rows: list[_Row], has_pids: bool, preferred: bool
) -> tuple[Dataset, list[_Row]]:
    """Training and test each go by one column. A test split that names its people keeps them."""
    tested = [row for row in rows if row.split not in ("train", "val")]
    trains_on_tracks = preferred or not all(row.crop.pid for row in rows if row.split in ("train", "val"))
    tests_on_tracks = bool(tested) and not any(row.crop.pid for row in tested)
    labelled = []
    for row in rows:
        by_track = trains_on_tracks if row.split in ("train", "val") else tests_on_tracks
        if not (row.track if by_track else row.crop.pid):
            column = "track" if by_track else "pid"
            raise InputError(
                f"{dataset.root}, line {row.line}: '{column}' is empty. Fill it in, or remove the row."
            )
        labelled.append(row._replace(crop=as_track(row.crop, row.track)) if by_track else row)
    if has_pids and not trains_on_tracks:
        dataset = dataset.noting(
            "Training goes by the column 'pid', not by 'track'. For the tracks, add data.labels=camera."
        )
    elif has_pids and any(row.track and row.crop.pid for row in rows):
        pids = "used only for the test" if tested and not tests_on_tracks else "not used"
        dataset = dataset.noting(f"Training goes by the column 'track'; 'pid' is {pids}.")
    tracks = trains_on_tracks or not has_pids
    return replace(dataset, tracks=tracks, tested_on_tracks=tests_on_tracks), labelled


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


def _row_of(crop: Crop, is_track: bool) -> dict[str, object]:
    label = {"track": as_cell(track_of(crop))} if is_track else {"pid": as_cell(crop.pid)}
    return {
        "path": crop.path,
        **label,
        "camid": as_cell(crop.camid),
        "frame": crop.frame,
        "seconds": crop.seconds,
    }


def write_manifest(dataset: Dataset, path: Path) -> None:
    rows = [
        _row_of(crop, dataset.tracks if split in ("train", "validation") else dataset.tested_on_tracks)
        | {"split": split}
        for split, crops in dataset.parts().items()
        for crop in crops
    ]
    columns = [
        name
        for name in ("path", "pid", "track", "camid", *_TIMES, "split")
        if (all if name == "camid" else any)(row.get(name) not in (None, "") for row in rows)
    ]
    text = io.StringIO()
    writer = csv.DictWriter(text, columns, extrasaction="ignore")
    writer.writeheader()
    writer.writerows(rows)
    write_text(path, text.getvalue())
