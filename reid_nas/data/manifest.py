"""CSV manifests, as spreadsheets save them."""

import csv
import io
import math
import os
import re
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import islice, product
from pathlib import Path
from typing import NamedTuple

from reid_nas.data.dataset import SPLIT_WORDS, Crop, Dataset, from_parts
from reid_nas.data.files import Box, join_box
from reid_nas.data.images import read_image
from reid_nas.data.layouts import GENERATED_MARK
from reid_nas.data.tracks import as_track, track_of
from reid_nas.system.errors import InputError
from reid_nas.system.files import FORMULA, as_cell, read_text, write_text


def clean(cell: str) -> str:
    return unicodedata.normalize("NFC", cell.replace("\xa0", " ").strip().strip("\ufeff\u200b"))


def number_of(cell: str, delimiter: str = ",") -> float:
    """NaN unless it is one. Between semicolons a comma is decimal; elsewhere it might group thousands."""
    comma = r",\d+" if delimiter == ";" else r",(?!\d{3}$)\d+"
    number = re.fullmatch(rf"[-+]?\d{{1,15}}(\.\d*|{comma})?([eE][-+]?0*\d)?", cell, re.ASCII)
    return float(cell.replace(",", ".")) if number else math.nan


def unguard(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and FORMULA.match(cell) else cell


class Column(NamedTuple):
    """Patterns for a header in lower case, without spaces and punctuation."""

    aliases: str
    last_resort: str | None = None
    """Names that often mean something else, so they count only where no better one stands."""


LABELS = {
    "path": Column(r"path|(file|image|img|crop)(path|name|file|filename)", "file|image|img|crop"),
    "pid": Column(r"(person|identity|individual|subject|vehicle)(id|name)?|pids?", "id|label|class(id)?"),
    "camid": Column(r"cam(era)?(s|ids?|name|no|num|number|index|idx)?"),
    "split": Column(r"splits|(data)?split(name)?|(sub)?set|partition"),
}
FOOTAGE = {
    "track": Column(r"track(let|er)?(s|ids?|no|num|number)?"),
    "frame": Column(r"frame(id|no|num|number|index|idx)?"),
    "seconds": Column(r"sec(ond)?s?|time(stamp)?(in)?(s|secs?|seconds)"),
}
_NAMED = LABELS | FOOTAGE
_BOX = "(?:b?box|bb)?"
EDGES = {
    "left": Column(f"{_BOX}(x1|xmin|minx|xtl|left)", f"{_BOX}x"),
    "top": Column(f"{_BOX}(y1|ymin|miny|ytl|top)", f"{_BOX}y"),
    "right": Column(f"{_BOX}(x2|xmax|maxx|xbr|right)"),
    "bottom": Column(f"{_BOX}(y2|ymax|maxy|ybr|bottom)"),
    "width": Column("(b?box|bb)w(idth)?|w", "width"),
    "height": Column("(b?box|bb)h(eight)?|h", "height"),
}
# Corners first: beside them, a width and height are usually the frame's.
_BOX_FORMS = (("left", "top", "right", "bottom"), ("left", "top", "width", "height"))


def candidates(name: str, column: Column, header: Sequence[str]) -> list[int]:
    plain = [re.sub(r"[\W_]", "", cell) for cell in header]
    # A column's own name outranks its aliases.
    exact = name if name in _NAMED else None
    for pattern, cells in ((exact, header), (column.aliases, plain), (column.last_resort, plain)):
        if found := [n for n, cell in enumerate(cells) if pattern and re.fullmatch(pattern, cell)]:
            return found
    return []


def is_header(header: Sequence[str], needs_labels: bool = True) -> bool:
    path, pid, track = (candidates(name, _NAMED[name], header) for name in ("path", "pid", "track"))
    return bool(path and (pid or track or not needs_labels))


def positions_of(header: Sequence[str], source: Path) -> dict[str, int]:
    """Where each known column stands. `header` is in lower case."""
    found = {name: candidates(name, column, header) for name, column in (_NAMED | EDGES).items()}
    if found["track"]:  # beside a track, an `id` numbers the rows and a `label` is the detector's class
        found["pid"] = candidates("pid", Column(LABELS["pid"].aliases), header)
    box = next((form for form in _BOX_FORMS if all(found[edge] for edge in form)), ())
    for name in (*_NAMED, *box):
        if len(found[name]) > 1:
            first, second = (header[n] for n in found[name][:2])
            if first == second:
                raise InputError(f"{source} has the column '{first}' twice. Keep one.")
            remedy = f"Call the right one '{name}'." if name in _NAMED else "Rename the other."
            raise InputError(f"{source}: both '{first}' and '{second}' could be the {name}. {remedy}")
    return {name: found[name][0] for name in (*_NAMED, *box) if found[name]}


def box_of(cells: Mapping[str, str], where: str) -> Box | None:
    """Cut off at the frame's top and left. None for a row without one."""
    edges = {name: cell for name, cell in cells.items() if name in EDGES}
    if not any(edges.values()):
        return None
    at = {}
    for name, cell in edges.items():
        at[name] = number_of(cell)
        if not abs(at[name]) <= 1e8:
            raise InputError(
                f"{where}: the box's {name} is {cell!r:.40}. Give a number of pixels, like 12.5."
            )
    right = at["right"] if "right" in at else at["left"] + at["width"]
    bottom = at["bottom"] if "bottom" in at else at["top"] + at["height"]
    x, y = max(0, round(at["left"])), max(0, round(at["top"]))
    box = Box(x, y, round(right) - x, round(bottom) - y)
    if min(box.width, box.height) < 1 or max(right, bottom) <= 2:
        listing = ", ".join(f"{name} {cell}" for name, cell in edges.items())
        raise InputError(f"{where}: the box ({listing}) is empty. Give pixels, not shares of the frame.")
    return box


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
