"""MOTChallenge files: a row of frame, track, left, top, width and height for each box."""

import csv
import math
import re
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from itertools import chain, groupby, islice
from operator import itemgetter
from pathlib import Path
from typing import Any, NamedTuple

import charset_normalizer

from reid_nas.data.manifest import EDGES, FOOTAGE, Column, candidates, clean, number_of
from reid_nas.system.errors import InputError

_FORM = "frame,id,left,top,width,height"
_NAMED = {
    "frame": FOOTAGE["frame"],
    "track": FOOTAGE["track"]._replace(last_resort="(object|target|person)?id|identity"),
    **{edge: EDGES[edge] for edge in ("left", "top", "width", "height")},
    "score": Column("conf(idence)?|score|flag|consider(ed)?|notignored"),
    "class": Column("cl(as)?s(id)?|category(id)?"),
    "visibility": Column("vis(ibility|ible)?(ratio)?"),
}
_REQUIRED, _COLUMNS = 6, 10
_HEAD_BYTES, _HEAD_LINES = 65_536, 20
_LARGEST = 1e15


class TrackedBox(NamedTuple):
    frame: int
    """Counted from 1."""
    track: int
    """Negative for a detection that the tracker did not follow."""
    left: float
    top: float
    width: float
    height: float
    ignored: bool
    is_person: bool
    visibility: float


class Tracks:
    """The boxes of a file. They wait on disk to be sorted, since ground truth is not in order of time."""

    def __init__(self, path: Path, store: sqlite3.Connection, person_class: int | None):
        self.path, self._store = path, store
        self.warnings: list[str] = []
        store.execute("CREATE TABLE boxes (frame, track, x, y, w, h, score, class, visibility, z)")
        store.executemany(
            f"INSERT INTO boxes VALUES ({','.join('?' * _COLUMNS)})", _rows(path, self.warnings)
        )
        self.count, first, last, lowest, highest, frames = self._ask(
            "count(), min(frame), max(frame), min(track), max(track), count(DISTINCT frame)"
        )
        if highest < 0 or (lowest == highest and self.count > 1.5 * frames):
            raise InputError(
                f"{path} holds detections with no track numbers: every id is {highest:g}. "
                "Run a tracker on them, and give its output."
            )
        self._shift = int(first == 0)
        if self._shift:
            self.warnings.append(f"{path.name} counts frames from 0, so its frame 0 is taken as the first.")
        self.last_frame = int(last) + self._shift
        self._extras = self._meaning_of_extras(person_class)

    def _ask(self, aggregates: str) -> Any:
        return self._store.execute(f"SELECT {aggregates} FROM boxes").fetchone()

    def _meaning_of_extras(self, person_class: int | None) -> str:
        """After the score, MOT15 has world coordinates, MOT16 class and visibility, and YOLO COCO's class."""
        has_flags, has_classes, is_coco, has_shares = self._ask(
            "max(score != 0), min(z = -1 AND class = round(class)), max(class = 0), max(visibility) <= 1"
        )
        if person_class is None:
            person_class = 0 if is_coco else 1
        elif not has_classes:
            raise InputError(f"{self.path} has no column of classes. Leave out --person-class.")
        ignored = "score = 0" if has_flags else "0"
        is_person = f"class IN (-1, {person_class:d})" if has_classes else "1"
        visibility = "abs(visibility)" if has_classes and has_shares and not is_coco else "1"
        return f"{ignored}, {is_person}, {visibility}"

    def check_fit(self, width: int, height: int) -> None:
        """Refuse boxes that are not of these frames, and warn of those that may not be."""
        outside, overflowing, right, bottom, largest, like_corners = self._ask(
            f"avg(x + w / 2 NOT BETWEEN 0 AND {width} OR y + h / 2 NOT BETWEEN 0 AND {height}), "
            f"avg(x + w > {width} OR y + h > {height}), max(x + w), max(y + h), max(max(w, h)), "
            "min(w > x AND h > y) AND max(x) > min(w - x)"
        )
        reach = f"They reach to {right:.0f}x{bottom:.0f}, and the frames are {width}x{height}."
        if largest <= 2:
            raise InputError(f"The boxes of {self.path} are shares of the frame. Give them in pixels.")
        if like_corners and overflowing > 0.25:
            raise InputError(
                f"The boxes of {self.path} do not fit: they look like two corners each. Give {_FORM}."
            )
        if outside > 0.25:
            raise InputError(
                f"The boxes of {self.path} do not fit the footage: {outside:.0%} lie outside it. {reach} "
                "Give the footage that was tracked, at the size at which it was tracked."
            )
        if like_corners:
            self.warnings.append(f"The boxes may be two corners each, but are read as {_FORM}.")
        if right <= 0.51 * width and bottom <= 0.51 * height:
            self.warnings.append(f"The boxes may be those of a smaller copy of the footage. {reach}")

    def by_frame(self) -> Iterator[tuple[int, list[TrackedBox]]]:
        rows = self._store.execute(
            f"SELECT CAST(frame AS INT) + {self._shift}, CAST(track AS INT), x, y, w, h, {self._extras} "
            "FROM boxes ORDER BY frame, track, x, y"
        )
        for frame, boxes in groupby(rows, itemgetter(0)):
            yield frame, list(map(TrackedBox._make, boxes))


@contextmanager
def open_tracks(path: Path, person_class: int | None = None) -> Iterator[Tracks]:
    with closing(sqlite3.connect("")) as store:  # a temporary file
        yield Tracks(path, store, person_class)


def _lines(path: Path) -> Iterator[str]:
    try:
        with path.open("rb") as file:
            head = file.read(_HEAD_BYTES)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Give a MOTChallenge text file.") from None
    reading = charset_normalizer.from_bytes(
        head, cp_isolation=["utf_32", "utf_16", "utf_8", "cp1252"], threshold=math.inf
    ).best()
    with path.open(encoding=reading.encoding if reading else "utf_8", errors="replace") as text:
        yield from (line.strip("\ufeff\x1a\n") for line in text)


def _table(lines: Iterator[str] | Sequence[str], delimiter: str) -> Iterator[list[str]]:
    # Each line alone, so that a stray quote cannot swallow the rows after it.
    for line in lines:
        if '"' in line:
            yield next(csv.reader([line[:_HEAD_BYTES]], delimiter=delimiter, skipinitialspace=True))
        else:
            yield line.split(None if delimiter == " " else delimiter)


def _is_box(cells: Sequence[str], delimiter: str) -> bool:
    return sum(not math.isnan(number_of(clean(cell), delimiter)) for cell in cells) >= _REQUIRED - 1


def _rows(path: Path, warnings: list[str]) -> Iterator[list[float]]:
    """Ten numbers each, with -1 for those that the file lacks."""
    lines = _lines(path)
    head = list(islice(lines, _HEAD_LINES))
    found = (
        (delimiter, number)
        for number, line in enumerate(head)
        for delimiter in ";\t|, "
        if _is_box(next(_table([line], delimiter)), delimiter)
    )
    delimiter, start = next(found, ("", 0))
    if not delimiter:
        raise InputError(f"{path} holds no boxes. Give a MOTChallenge text file, whose rows begin {_FORM}.")
    above = [cells for cells in _table(head[:start], delimiter) if any(map(clean, cells))]
    header = above.pop() if above and sum(bool(clean(cell)) for cell in above[-1]) >= _REQUIRED else []
    if above:
        warnings.append(f"{len(above)} lines at the top of {path.name} are not boxes, and are passed over.")
    positions = _positions(header, path, warnings) if header else None
    has_decimal_commas = delimiter != "," and any(re.search(r"\d,\d", line) for line in head[start:])
    for line, cells in enumerate(_table(chain(head[start:], lines), delimiter), start + 1):
        if cells == header or not any(map(clean, cells)) or cells[0].startswith("#"):
            continue
        named = cells if positions is None else [cells[n] if 0 <= n < len(cells) else "" for n in positions]
        if has_decimal_commas and any("." in cell for cell in named):
            raise InputError(
                f"{path}, line {line}: the file has both commas and points in its numbers. "
                "Save it without thousands separators."
            )
        row = _numbers(named[:_COLUMNS], delimiter)
        if not (
            len(row) >= _REQUIRED
            and sum(map(abs, row)) < _LARGEST  # which NaN is not
            and row[0] >= 0
            and row[0].is_integer()
            and row[1].is_integer()
        ):
            raise InputError(
                f"{path}, line {line}: {delimiter.join(cells)!r:.80} is not a box. Give the numbers {_FORM}, "
                "of which the first two are whole, or remove the line."
            )
        yield row + [-1.0] * (_COLUMNS - len(row))


def _numbers(cells: Sequence[str], delimiter: str) -> list[float]:
    try:
        return list(map(float, cells))
    except ValueError:
        return [
            number_of(cell, delimiter) if cell or n < _REQUIRED else -1.0
            for n, cell in enumerate(map(clean, cells))
        ]


def _positions(header: Sequence[str], path: Path, warnings: list[str]) -> list[int]:
    names = [clean(cell).lower() for cell in header]
    positions = [next(iter(candidates(name, column, names)), -1) for name, column in _NAMED.items()]
    if -1 in positions[:_REQUIRED]:
        lacking = list(_NAMED)[positions.index(-1)]
        raise InputError(f"The header of {path} has no column for the {lacking}. Give the columns {_FORM}.")
    if unused := [f"'{name}'" for n, name in enumerate(names) if name and n not in positions]:
        warnings.append(f"These columns of {path.name} are not used: {', '.join(unused)}.")
    return positions
