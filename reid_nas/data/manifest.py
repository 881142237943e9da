"""Read and write CSV manifests, in the forms in which spreadsheets save them."""

import csv
import io
import math
import os
import re
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import islice, product
from pathlib import Path
from typing import NamedTuple, TypeVar

from reid_nas.data.dataset import GENERATED_MARK, SPLIT_WORDS, Crop, Dataset, from_parts
from reid_nas.data.files import Box, join_box
from reid_nas.data.images import read_image
from reid_nas.data.tracks import as_track, track_of
from reid_nas.system.errors import InputError, NoLabels
from reid_nas.system.files import FORMULA, as_cell, encoding_of, read_text, unescape_bytes, write_text

MAX_ROWS = 5_000_000
MAX_BYTES = 1_000_000_000
_HEADER_WITHIN_ROWS, _HEADER_WITHIN_BYTES = 20, 65_536
_BOXES_PROBED = 8

T = TypeVar("T")


def clean(cell: str) -> str:
    """Normalise a cell's Unicode, and strip spaces and invisible characters from its ends."""
    return unicodedata.normalize("NFC", cell.replace("\xa0", " ").strip().strip("\ufeff\u200b"))


def number_of(cell: str, delimiter: str = ",") -> float:
    """Parse a finite number, or return NaN. A comma is decimal, except where it might group thousands."""
    if delimiter == ";" or not re.search(r",\d{3}$", cell):
        cell = cell.replace(",", ".")
    try:
        number = float(cell)
    except ValueError:
        return math.nan
    return number if math.isfinite(number) else math.nan


def unguard(cell: str) -> str:
    """Remove the apostrophe that `as_cell` puts before a formula."""
    return cell[1:] if cell.startswith("'") and FORMULA.match(cell) else cell


class Column(NamedTuple):
    """Holds the patterns of a column's name, in lower case and without spaces or punctuation."""

    aliases: str
    last_resort: str | None = None
    """Names that often mean something else, and count only if no alias is there."""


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
COLUMNS = tuple(LABELS)
NAMED = LABELS | FOOTAGE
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
    """Return the positions in the header that match a column best."""
    plain = [re.sub(r"[\W_]", "", cell) for cell in header]
    # A column's own name outranks its aliases.
    exact = name if name in NAMED else None
    for pattern, cells in ((exact, header), (column.aliases, plain), (column.last_resort, plain)):
        if found := [n for n, cell in enumerate(cells) if pattern and re.fullmatch(pattern, cell)]:
            return found
    return []


def _positions(header: Sequence[str], source: Path) -> dict[str, int]:
    """Return the position of each known column. `header` is in lower case."""
    found = {name: candidates(name, column, header) for name, column in (NAMED | EDGES).items()}
    if found["track"]:  # beside a track, an `id` numbers the rows and a `label` is the detector's class
        found["pid"] = candidates("pid", Column(LABELS["pid"].aliases), header)
    box = next((form for form in _BOX_FORMS if all(found[edge] for edge in form)), ())
    for name in (*NAMED, *box):
        if len(found[name]) > 1:
            first, second = (header[n] for n in found[name][:2])
            if first == second:
                raise InputError(f"{source} has the column '{first}' twice. Keep one.")
            remedy = f"Call the right one '{name}'." if name in NAMED else "Rename the other."
            raise InputError(f"{source}: both '{first}' and '{second}' could be the {name}. {remedy}")
    return {name: found[name][0] for name in (*NAMED, *box) if found[name]}


def _rows(text: str, delimiter: str, source: Path, after: int) -> Iterator[tuple[int, list[str]]]:
    """Yield the line number and the cells of each row after a line. An unclosed quote is an error."""
    spaces_after_quote = rf'"[^\S\r\n{delimiter}]+(?=[\r\n{delimiter}]|$)'
    content = re.sub(spaces_after_quote, '"', text).encode(errors="surrogatepass")
    # This takes a quarter of StringIO's memory.
    lines = io.TextIOWrapper(io.BytesIO(content), "utf-8", "surrogatepass", newline="")
    rows = csv.reader(islice(lines, after, None), delimiter=delimiter, skipinitialspace=True, strict=True)
    line = after
    try:
        for row in rows:
            line = after + rows.line_num
            yield line, row
    except csv.Error as error:
        raise InputError(f"{source}, line {line + 1}: {error}. Check its quotes.") from None


def _find_header(text: str, needs_labels: bool) -> tuple[str, int, list[str]] | None:
    """Return the delimiter, the header's line and its names. Titles and a `sep=` line may come before it."""
    for labelled, delimiter in product((True, needs_labels), ",;\t|"):
        rows = csv.reader(
            io.StringIO(text[:_HEADER_WITHIN_BYTES], newline=""), delimiter=delimiter, skipinitialspace=True
        )
        for row in islice(rows, _HEADER_WITHIN_ROWS):
            names = [clean(cell).lower() for cell in row]
            path, pid, track = (candidates(name, NAMED[name], names) for name in ("path", "pid", "track"))
            if path and (pid or track or not labelled):
                return delimiter, rows.line_num, names
    return None


def is_manifest(path: Path, by_alias: bool = True, needs_labels: bool = True) -> bool:
    """Return whether a file has a manifest's header. Without `by_alias`, only the exact names count."""
    if path.suffix.lower() not in (".csv", ".tsv") or not path.is_file():
        return False
    try:
        with path.open("rb") as file:
            start = file.read(_HEADER_WITHIN_BYTES)
        header = _find_header(start.decode(encoding_of(start) or "utf-8", "replace"), needs_labels)
    except OSError:
        return False
    if not header or by_alias:
        return bool(header)
    return "path" in header[2] and (not needs_labels or "pid" in header[2] or "track" in header[2])


@dataclass(frozen=True)
class _Table:
    """Holds the cells of a manifest's known columns. It goes by column, as rows may number millions."""

    source: Path
    delimiter: str
    lines: list[int]
    columns: dict[str, list[str]]
    headings: dict[str, str]
    """How a message calls each column that is not empty; a known one has its usual name as the key."""

    def fault(self, row: int, text: str) -> InputError:
        return InputError(f"{self.source}, line {self.lines[row]}: {text}")

    def require_filled(self, name: str, rows: Sequence[int]) -> None:
        if (row := next((row for row in rows if not self.columns[name][row]), None)) is not None:
            raise self.fault(row, f"'{name}' is empty. Fill it in, or remove the row.")

    def read(self, name: str, parse: Callable[[str], T]) -> list[T]:
        """Parse each cell of a column. A missing column is read as blank cells."""
        return list(map(lru_cache(100_000)(parse), self.columns.get(name) or [""] * len(self.lines)))


def _read_table(path: Path, needs_labels: bool) -> _Table:
    text = unescape_bytes(read_text(path, MAX_BYTES))
    header = _find_header(text, needs_labels)
    if header is None:
        wanted = "columns 'path' and 'pid' (or 'track')" if needs_labels else "column 'path'"
        raise NoLabels(
            f"{path} has no header row with the {wanted}. "
            f"A manifest is a CSV file that starts with: {','.join(COLUMNS)}"
        )
    delimiter, header_line, names = header
    line_count = max(text.count("\n"), text.count("\r")) + (text[-1] not in "\r\n")
    if line_count - header_line > MAX_ROWS:
        raise InputError(f"{path} has more than the limit of {MAX_ROWS:,} rows. Divide it.")
    positions = _positions(names, path)
    keys = {position: name for name, position in positions.items()}
    table = _Table(path, delimiter, [], {name: [] for name in positions}, {})
    filled = {position for position, name in enumerate(names) if name}
    cleaned = lru_cache(100_000)(clean)  # equal cells then share their memory
    for line, row in _rows(text, delimiter, path, after=header_line):
        cells = [*map(cleaned, row), *[""] * (len(names) - len(row))]
        is_header = cells[0].lower() == names[0] and [cell.lower() for cell in cells] == names
        if is_header or not any(cells):
            continue
        table.lines.append(line)
        if any(cells[len(names) :]):
            raise table.fault(-1, f"more cells than the header. Quote cells that contain '{delimiter}'.")
        if len(filled) < len(names):
            filled.update(position for position, cell in enumerate(cells) if cell)
        for name, position in positions.items():
            # A file's name keeps its own Unicode form.
            is_file = name == "path" and cells[position]
            table.columns[name].append(row[position].strip() if is_file else cells[position])
    if not table.lines:
        raise InputError(f"{path} lists no images. Add a row for each.")
    for n in sorted(filled):
        table.headings[keys.get(n, str(n))] = f"'{names[n]}'" if names[n] else f"number {n + 1} (no name)"
    return table


def read_manifest(path: Path, prefers_tracks: bool = False, needs_labels: bool = True) -> Dataset:
    """Read a manifest. `prefers_tracks` decides what is trained on where rows have a pid and a track."""
    table = _read_table(path, needs_labels)
    columns, rows = table.columns, range(len(table.lines))
    for name in LABELS:
        if name in columns and not (name == "pid" and "track" in columns):
            table.require_filled(name, rows)
    is_of_crops = path.stem == "manifest" and "pid" not in columns  # `crops` gives every manifest this name
    dataset = Dataset(
        path.parent.name if is_of_crops else path.stem,
        path,
        "manifest",
        needs_split="split" not in columns,
        generated=path.with_name(GENERATED_MARK).exists(),
    )
    splits = _splits(table)
    paths = _paths(table)
    times: list[Sequence] = []
    for name in ("frame", "seconds"):
        values, notes = _times(table, name)
        times.append(values)
        dataset = replace(dataset, notes=(*dataset.notes, *notes))
    crops = list(map(Crop, paths, table.read("pid", unguard), table.read("camid", unguard), *times))
    if "track" in columns:
        dataset = _label_by_tracks(dataset, crops, splits, table, prefers_tracks)

    if unused := [heading for name, heading in table.headings.items() if name not in columns]:
        useful = ("camid", "split", "frame", "seconds") if dataset.tracks else COLUMNS
        lacking = " or ".join(f"'{name}'" for name in useful if name not in columns)
        remedy = f" If one of them is the {lacking}, call it that." if lacking else ""
        dataset = dataset.noting(f"These columns are not used: {', '.join(unused)}.{remedy}")
    parts: dict[str, dict[str, Crop]] = {split: {} for split in set(splits)}
    for row, (split, crop) in enumerate(zip(splits, crops, strict=True)):
        if parts[split].setdefault(crop.path, crop) != crop:
            raise table.fault(row, f"{crop.path} is listed again with other labels. Keep one row.")
    return from_parts(dataset, {split: list(listed.values()) for split, listed in parts.items()})


def _splits(table: _Table) -> list[str]:
    """Return each row's split, which is `train` if the manifest has no such column."""
    for row, cell in enumerate(table.columns.get("split", ())):
        if cell.lower() not in SPLIT_WORDS:
            raise table.fault(row, f"'split' is {cell!r:.40}. Use train, query or gallery, or val or test.")
    return table.read("split", lambda cell: SPLIT_WORDS.get(cell.lower(), "train"))


def _times(table: _Table, name: str) -> tuple[list[float | None], list[str]]:
    """Return each row's `frame` or `seconds`, and a note if some of the cells are invalid.

    Beside a `pid` the column is optional, so it may hold anything. A few invalid cells still do not cost all
    the times, without which a query's neighbouring frames would count as its matches.
    """

    def parse(cell: str) -> float | None:
        value = number_of(cell, table.delimiter)
        if not abs(value) < 1e15 or (name == "frame" and not value.is_integer()):
            return None
        return int(value) if name == "frame" else value

    cells = table.columns.get(name, [])
    values = table.read(name, parse)
    invalid = next((row for row, cell in enumerate(cells) if cell and values[row] is None), None)
    if invalid is None:
        return values, []
    remedy = "Give a whole number." if name == "frame" else "Give a number, like 12.5."
    error = table.fault(invalid, f"'{name}' is {cells[invalid]!r:.40}. {remedy}")
    if "pid" not in table.columns:
        raise error
    if (unknown := values.count(None)) < len(values) / 2:
        return values, [f"{unknown:,} rows are read without their '{name}'. {error}"]
    return [None] * len(values), [f"The column '{name}' is not used. {error}"]


def _paths(table: _Table) -> list[str]:
    """Return each row's file, with its box if it has one.

    Boxes that are the size of their files are ignored, since they only say where those crops were cut from.
    """
    folder, files = str(table.source.parent), []
    for cell in table.columns["path"]:
        file = os.path.join(folder, cell)
        if "\\" in cell and not os.path.exists(file):
            file = os.path.join(folder, cell.replace("\\", "/"))
        files.append(file if ".." in file else os.path.normpath(file))
    edges = [name for name in table.columns if name in EDGES]
    if not edges:
        return files
    boxes = [_box(table, row, edges) for row in range(len(files))]
    probed = list(islice(((file, box) for file, box in zip(files, boxes, strict=True) if box), _BOXES_PROBED))
    if not probed or not all(_has_size(file, box) for file, box in probed):
        return list(map(join_box, files, boxes))
    for name in edges:
        del table.columns[name]
    return files


def _has_size(file: str, box: Box) -> bool:
    try:
        height, width = read_image(file).shape[:2]
    except InputError:  # named later, with every other unreadable file
        return False
    return max(abs(width - box.width), abs(height - box.height)) <= 1


def _box(table: _Table, row: int, edges: Sequence[str]) -> Box | None:
    """Return the row's box, clipped at the frame's top and left, or None if the row has none."""
    cells = {name: table.columns[name][row] for name in edges}
    if not any(cells.values()):
        return None
    at = {name: number_of(cell) for name, cell in cells.items()}
    for name, cell in cells.items():
        if not abs(at[name]) <= 1e8:
            raise table.fault(row, f"the box's {name} is {cell!r:.40}. Give a number of pixels, like 12.5.")
    right = at["right"] if "right" in at else at["left"] + at["width"]
    bottom = at["bottom"] if "bottom" in at else at["top"] + at["height"]
    x, y = max(0, round(at["left"])), max(0, round(at["top"]))
    box = Box(x, y, round(right) - x, round(bottom) - y)
    if min(box.width, box.height) < 1 or max(right, bottom) <= 2:
        listing = ", ".join(f"{name} {cell}" for name, cell in cells.items())
        raise table.fault(row, f"the box ({listing}) is empty. Give pixels, not shares of the frame.")
    return box


def _label_by_tracks(
    dataset: Dataset, crops: list[Crop], splits: Sequence[str], table: _Table, preferred: bool
) -> Dataset:
    """Relabel `crops` in place by their tracks, deciding separately for training and for the test.

    Training uses tracks if they are `preferred` or a pid is missing. The test uses them if it has no pids.
    """
    trained = [row for row, split in enumerate(splits) if split in ("train", "val")]
    tested = [row for row, split in enumerate(splits) if split not in ("train", "val")]
    has_pids, tracks = "pid" in table.columns, table.read("track", unguard)
    trains_on_tracks = preferred or not has_pids or not all(crops[row].pid for row in trained)
    tests_on_tracks = bool(tested) and not any(crops[row].pid for row in tested)
    if has_pids and not trains_on_tracks:
        dataset = dataset.noting(
            "Training goes by the column 'pid', not by 'track'. For the tracks, add data.labels=camera."
        )
    elif any(crop.pid and track for crop, track in zip(crops, tracks, strict=True)):
        pids = "used only for the test" if tested and not tests_on_tracks else "not used"
        dataset = dataset.noting(f"Training goes by the column 'track'; 'pid' is {pids}.")
    for rows, by_track in ((trained, trains_on_tracks), (tested, tests_on_tracks)):
        table.require_filled("track" if by_track else "pid", rows)
        for row in rows if by_track else ():
            crops[row] = as_track(crops[row], tracks[row])
    return replace(dataset, tracks=trains_on_tracks, tested_on_tracks=tests_on_tracks)


def write_manifest(dataset: Dataset, path: Path) -> None:
    rows = []
    for split, crops in dataset.parts().items():
        is_track = dataset.tracks if split in ("train", "validation") else dataset.tested_on_tracks
        for crop in crops:
            label = {"track": as_cell(track_of(crop))} if is_track else {"pid": as_cell(crop.pid)}
            rows.append(crop._asdict() | {"pid": "", "camid": as_cell(crop.camid), "split": split} | label)
    columns = [
        name
        for name in ("path", "pid", "track", "camid", "frame", "seconds", "split")
        if (all if name == "camid" else any)(row.get(name) not in (None, "") for row in rows)
    ]
    text = io.StringIO()
    writer = csv.DictWriter(text, columns, extrasaction="ignore")
    writer.writeheader()
    writer.writerows(rows)
    write_text(path, text.getvalue())
