"""Read trackers' output into MOTChallenge's form: a frame, a track and a box in each row."""

import csv
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from reid_nas.data.dataset import encode
from reid_nas.data.manifest import EDGES, FOOTAGE, Column, candidates, clean, number_of
from reid_nas.footage.frames import Frames
from reid_nas.system.errors import InputError
from reid_nas.system.files import read_text

MAX_BYTES = 1_000_000_000
FRAME, TRACK, BOX, VISIBILITY = 0, 1, slice(2, 6), 6
"""These are the columns of `Tracks.rows`. A box is its left, top, width and height."""
_SCORE, _CLASS, _NINTH, _TENTH = 6, 7, 8, 9
"""These are a file's columns after the box. The ninth is the visibility in ground truth."""
_FORM = "frame,id,left,top,width,height"
_NAMED = {
    "frame": FOOTAGE["frame"],
    "track": FOOTAGE["track"]._replace(last_resort="(object|target|person)?id|identity"),
    **{edge: EDGES[edge] for edge in ("left", "top", "width", "height", "right", "bottom")},
    "score": Column("conf(idence)?|score|flag|consider(ed)?|notignored"),
    "class": Column("cl(as)?s(id)?|category(id)?"),
    "visibility": Column("vis(ibility|ible)?(ratio)?"),
    "name": Column("(class|category)name"),
}
_PERSON = re.compile("persons?|pedestrians?|people|humans?", re.IGNORECASE)
_BLANK_OR_COMMENT = re.compile(r'[\s,;|"]*(#|$)')
_SPREADSHEET_ERROR = re.compile(r"#(N/?[ADV]|N/B|[^\sa-z]+[!?]|##+)")  # such as #N/A, #DIV/0! and #WERT!
_REQUIRED, _COLUMNS, _HEAD_LINES = 6, 10, 20


@dataclass
class Tracks:
    """Holds the boxes of people, in order of frame and track. Frames are counted from 1."""

    path: Path
    rows: np.ndarray
    person_class: int | None
    """This is None if the file has no classes."""
    dropped: dict[str, int]
    warnings: list[str]


class _Table(NamedTuple):
    numbers: np.ndarray
    """MOTChallenge's ten columns for each box, with -1 in those that the file lacks."""
    class_names: dict[int, str]
    has_visibility: bool = False


def read_tracks(path: Path, frames: Frames, camera: str, person_class: int | None) -> Tracks:
    """Read a track file or a folder of labels, and keep the boxes of tracked people."""
    warnings: list[str] = []
    table, names, has_visibility = (
        _read_labels(path, frames) if path.is_dir() else _read_table(path, warnings)
    )
    table = _without_camera_column(table, path, camera)
    frame, track, score = table[:, FRAME], table[:, TRACK], table[:, _SCORE]
    if track.max() < 0 or (np.ptp(track) == 0 and len(table) > 1.5 * len(np.unique(frame))):
        raise InputError(
            f"{path} holds detections with no track numbers: every id is {track.max():g}. "
            "Run a tracker on them, and give its output."
        )
    if table[:, 4:6].max() <= 2:
        raise InputError(f"The boxes of {path} are shares of the frame. Give them in pixels.")
    if frame.min() == 0:
        frame += 1
        warnings.append(f"{path.name} counts frames from 0, so its frame 0 is taken as the first.")
    ignored = (score == 0) & score.any()
    person_class = _person_class(table[~ignored], names, path, person_class)
    other = ~ignored & (person_class is not None) & ~np.isin(table[:, _CLASS], (-1, person_class or 0))
    untracked = ~ignored & ~other & (track < 0)
    # Without a header, only ground truth has a visibility. Trackers write a score or an index in its place.
    is_ground_truth = person_class and table[:, _CLASS].all() and (table[:, _TENTH] == -1).all()
    if is_ground_truth and table[:, _NINTH].max() <= 1:
        has_visibility = True
    table[:, VISIBILITY] = abs(table[:, _NINTH]) if has_visibility else 1
    people = table[~(ignored | other | untracked), : VISIBILITY + 1]
    rows = _without_repeats(people, path)
    dropped = {"ignored": ignored.sum(), "other_class": other.sum(), "untracked": untracked.sum()}
    counts = {why: int(count) for why, count in dropped.items()} | {"repeated": len(people) - len(rows)}
    return Tracks(path, rows, person_class, counts, warnings)


def _without_repeats(people: np.ndarray, path: Path) -> np.ndarray:
    """Sort the rows and drop duplicates. If a track has two different boxes in one frame, drop both."""
    rows = people[np.lexsort(people.T[3::-1])]
    rows = np.delete(rows, np.flatnonzero((rows[1:] == rows[:-1]).all(1)), axis=0)
    again = np.flatnonzero((rows[1:, :2] == rows[:-1, :2]).all(1))
    if len(again) > max(5, 0.01 * len(rows)):
        frame, track = rows[again[0], :2].astype(int)
        raise InputError(
            f"In {path}, ids repeat within frames {len(again):,} times, first id {track} in frame {frame}. "
            "Was a second run appended to the file? Give one run alone."
        )
    return np.delete(rows, np.union1d(again, again + 1), axis=0)


def _person_class(table: np.ndarray, names: dict[int, str], path: Path, given: int | None) -> int | None:
    """Find the class of people, if there are classes. MOT15 has world coordinates in their place."""
    classes, is_visdrone = table[:, _CLASS], np.isin(table[:, _NINTH:], (-1, 0, 1, 2)).all()
    if (classes % 1).any() or classes.max() < 0 or not (is_visdrone or (table[:, _TENTH] == -1).all()):
        if given is not None:
            raise InputError(f"{path} has no column of classes. Leave out --person-class.")
        return None
    found = np.unique(classes).astype(int).tolist()
    named = [number for number in found if _PERSON.fullmatch(names.get(number, ""))]
    if given is not None or named:
        return named[0] if given is None else given
    guess = 0 if 0 in found else 1
    upright = [n for n in found if np.median(table[classes == n, 5] - table[classes == n, 4]) > 0]
    if (names and not upright) or (len(found) > 1 and (names or (upright and guess not in upright))):
        listing = ", ".join(f"{number} {names.get(number, '')}".strip() for number in found[:20])
        raise InputError(f"{path} has the classes {listing}. Say which is people, with --person-class.")
    return guess


def _without_camera_column(table: np.ndarray, path: Path, camera: str) -> np.ndarray:
    """Convert the AI City Challenge's rows: camera, id, frame, the box, and two world coordinates."""
    cameras = np.unique(table[:, 0]).astype(int).tolist()
    if table[:, TRACK].min() < 0 or (table[:, 2] % 1).any() or 5 * len(cameras) > len(np.unique(table[:, 2])):
        return table
    if 5 * len(np.unique(table[:, :2], axis=0)) > len(table):
        return table
    own = cameras if len(cameras) == 1 else [int(digits) for digits in re.findall("[0-9]+", camera)[-1:]]
    if not own or own[0] not in cameras:
        raise InputError(
            f"The rows of {path} begin camera,id,frame, as the AI City Challenge's do, with the cameras "
            f"{', '.join(map(str, cameras[:20]))}. Name this one by number, as in --camera c{cameras[0]}."
        )
    rows = table[table[:, 0] == own[0]][:, [2, 1, 3, 4, 5, 6]]
    return np.pad(rows, ((0, 0), (0, _COLUMNS - _REQUIRED)), constant_values=-1)


def _numbers(lines: Sequence[str], delimiter: str, columns: Sequence[int]) -> np.ndarray:
    """Parse the columns. An empty or missing cell gives NaN, as does column -1. Text gives infinity."""
    # Beside decimal commas, a point may group thousands.
    has_commas = delimiter != "," and any(re.search(r"\d,\d", line) for line in lines[:_HEAD_LINES])

    def number(cell: str) -> float:
        try:
            return math.inf if has_commas and "." in cell else float(cell)
        except ValueError:
            value = number_of(clean(cell), delimiter)
            return math.inf if math.isnan(value) and clean(cell) else value

    padding = f"{delimiter}nan" * (max(columns) + 1)
    # A stray quote would swallow the rows after it.
    padded = ((line.replace('"', "?") if line.count('"') % 2 else line) + padding for line in lines)
    return np.loadtxt(
        padded,
        delimiter=delimiter.strip(" ") or None,
        usecols=columns,
        converters=number,
        quotechar='"',
        comments=None,
        ndmin=2,
    )


def _read_table(path: Path, warnings: list[str]) -> _Table:
    """Read a text file of boxes, finding its delimiter and its header, if it has one."""
    lines = [line.strip("\ufeff") for line in read_text(path, MAX_BYTES).splitlines()]
    found = (
        (delimiter, number)
        for number, line in enumerate(lines[:_HEAD_LINES])
        for delimiter in ";\t|, "
        if _count_numbers(_cells(line, delimiter), delimiter) >= _REQUIRED - 1
    )
    delimiter, start = next(found, ("", 0))
    if not delimiter:
        raise InputError(f"{path} holds no boxes. Give a MOTChallenge text file, whose rows begin {_FORM}.")
    # A first row with several bad cells is a box to be named, and not a header.
    start = next((n for n, line in enumerate(lines[:start]) if _has_error(line, delimiter)), start)
    above = [line for line in lines[:start] if any(_cells(line, delimiter))]
    header = above.pop() if above and sum(map(bool, _cells(above[-1], delimiter))) >= _REQUIRED else ""
    if above:
        warnings.append(f"{len(above)} lines at the top of {path.name} are not boxes, and are passed over.")
    body = [
        line
        for line in lines[start:]
        if line != header and (not _BLANK_OR_COMMENT.match(line) or _has_error(line, delimiter))
    ]
    if header:
        table, names, has_visibility = _read_by_header(body, header, delimiter, path, warnings)
    else:
        table, names, has_visibility = _Table(_numbers(body, delimiter, range(_COLUMNS)), {})
        labels = path.with_name("labels.txt")
        if (
            labels != path and labels.is_file() and (table[:, _CLASS] > 0).all()
        ):  # CVAT numbers its lines from 1
            names = dict(enumerate(map(clean, read_text(labels, MAX_BYTES).splitlines()), 1))
    table[:, _REQUIRED:][np.isnan(table[:, _REQUIRED:])] = -1
    table[table[:, TRACK] == 2.0**64, TRACK] = -1  # DeepStream's id for what it does not track
    is_whole = (table[:, :2].round() == table[:, :2]).all(1)
    is_box = is_whole & (table[:, FRAME] >= 0) & (abs(table) < 1e15).all(1)
    if not is_box.all():
        line = body[is_box.argmin()]
        remedy = f"Give the numbers {_FORM}, the first two whole, without thousands separators; or remove it"
        if (abs(table[:, 1:5]) <= 1).all():
            remedy = "It looks like Ultralytics' labels, which have no frame. Give their folder"
        raise InputError(f"{path}, line {lines.index(line) + 1}: {line!r:.80} is not a box. {remedy}.")
    return _Table(table, names, has_visibility)


def _cells(line: str, delimiter: str) -> list[str]:
    return list(map(clean, next(csv.reader([line[:10_000]], delimiter=delimiter, skipinitialspace=True))))


def _has_error(line: str, delimiter: str) -> bool:
    """Return whether a line is a row of numbers with a spreadsheet's error, which can look like a comment."""
    cells = [cell for cell in _cells(line, delimiter) if cell][:_REQUIRED]
    errors = sum(bool(_SPREADSHEET_ERROR.fullmatch(cell)) for cell in cells)
    return errors > 0 and errors + _count_numbers(cells, delimiter) == _REQUIRED


def _count_numbers(cells: Sequence[str], delimiter: str) -> int:
    return sum(math.isfinite(number_of(cell, delimiter)) for cell in cells)


def _read_by_header(
    body: Sequence[str], header: str, delimiter: str, path: Path, warnings: list[str]
) -> _Table:
    titles = _cells(header.lower(), delimiter)
    at = {name: next(iter(candidates(name, column, titles)), -1) for name, column in _NAMED.items()}
    has_corners = min(at["right"], at["bottom"]) >= 0  # beside them, a width and height may be the frame's
    extent = ("right", "bottom") if has_corners else ("width", "height")
    wanted = ("frame", "track", "left", "top", *extent, "score", "class", "visibility")
    if lacking := [name for name in wanted[:_REQUIRED] if at[name] < 0]:
        raise InputError(
            f"The header of {path} has no column for the {lacking[0]}. Give the columns {_FORM}."
        )
    used = [at[name] for name in wanted] + [at["name"]]
    if unused := [f"'{title}'" for n, title in enumerate(titles) if title and n not in used]:
        warnings.append(f"These columns of {path.name} are not used: {', '.join(unused)}.")
    table = _numbers(body, delimiter, [*(at[name] for name in wanted), -1])
    if has_corners:
        table[:, 4:6] -= table[:, 2:4]
    column = at["name"] if at["name"] >= 0 else at["class"]

    def name_in(line: str) -> str:
        return "".join(_cells(line, delimiter)[column : column + 1])

    is_text = column >= 0 and not np.isfinite(table[:, _CLASS]).any()
    if is_text:
        table[:, _CLASS] = encode(map(name_in, body))
    names = {}
    if is_text or at["name"] >= 0:
        first_rows = zip(*np.unique(table[:, _CLASS], return_index=True), strict=True)
        names = {int(number): name_in(body[row]) for number, row in first_rows if np.isfinite(number)}
    return _Table(table, names, at["visibility"] >= 0)


def _read_labels(folder: Path, frames: Frames) -> _Table:
    """Read Ultralytics' file of each frame: class, centre and size as shares, perhaps a score, and id."""
    numbers = {Path(file).stem: number for number, file in enumerate(frames.files, 1)}
    clips: dict[str, list[tuple[int, str]]] = {}
    for file in folder.glob("*.txt"):
        clip, _, number = file.stem.rpartition("_")
        if file.stem in numbers or number.isdecimal():
            frame, clip = (numbers[file.stem], "") if file.stem in numbers else (int(number), clip)
            lines = filter(str.strip, read_text(file, MAX_BYTES).splitlines())
            clips.setdefault(clip, []).extend((frame, line) for line in lines)
    own = clips.popitem()[1] if len(clips) == 1 else clips.get("") or clips.get(Path(frames.files[0]).stem)
    if not own:
        raise InputError(
            f"{folder} holds no labels of this footage. Give Ultralytics' labels folder, or a file."
        )
    cells = _numbers([line for _, line in own], " ", range(8))
    if not (np.isfinite(cells[:, :5]).all() and np.isnan(cells[:, 7]).all()):
        raise InputError(f"The labels in {folder} are not plain boxes. Track with a detection model.")
    last = np.where(np.isnan(cells[:, 6]), cells[:, 5], cells[:, 6])
    table = np.full((len(own), _COLUMNS), -1.0)
    table[:, FRAME] = [frame for frame, _ in own]
    table[:, TRACK] = np.where(last.round() == last, last, -1)  # a fraction there is a score, not an id
    table[:, BOX] = np.hstack([cells[:, 1:3] - cells[:, 3:5] / 2, cells[:, 3:5]]) * np.tile(frames.size, 2)
    table[:, _CLASS] = cells[:, 0]
    return _Table(table, {})
