"""What the columns of a manifest mean, under the names that people give them."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from reid_nas.data.boxes import Box
from reid_nas.data.cells import number_of
from reid_nas.system.errors import InputError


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
