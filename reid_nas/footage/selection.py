"""Select the boxes of each frame that are worth keeping as crops."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from reid_nas.data.files import Box
from reid_nas.footage.mot import BOX, FRAME

_STILL_SHIFT, _STILL_STEPS = 0.03, 6
"""A box that has moved by less than this share of its height is kept only at every sixth step."""
_STAMP_ERROR = 0.002


@dataclass(frozen=True)
class Rules:
    every: float
    """The seconds between the crops of a track."""
    min_height: int
    max_hidden: float
    """The share of a box that may lie outside the frame, and the share that may be covered."""


def by_frame(rows: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    for start, end in pairwise([*np.unique(rows[:, FRAME], return_index=True)[1], len(rows)]):
        yield int(rows[start, FRAME]), rows[start:end]


def covered_shares(boxes: np.ndarray) -> list[float]:
    """Return the largest share of each box that one other box covers. The lower box is in front."""
    left, top, width, height = boxes.T
    right, bottom = left + width, top + height
    across = np.minimum.outer(right, right) - np.maximum.outer(left, left)
    down = bottom[:, None] - np.maximum.outer(top, top)
    shared = np.maximum(across, 0) * np.maximum(down, 0) * np.less_equal.outer(bottom, bottom)
    np.fill_diagonal(shared, 0)
    return (shared.max(1) / np.maximum(width * height, 1)).tolist()


class Selector:
    """Selects boxes frame by frame, and counts each dropped box under the first reason that applies."""

    def __init__(self, rules: Rules, size: tuple[int, int], fps: float):
        self._rules, self._size = rules, size
        self._step = round(rules.every * fps) / fps or rules.every
        self.dropped = Counter(dict.fromkeys(("tiny", "cut_off", "covered", "thinned"), 0))
        self.spans: dict[int, tuple[int, int]] = {}
        """The first and last frame of each track."""
        self.last_kept: dict[int, tuple[float, list[float]]] = {}
        """The time and box of each track's last crop."""
        self._interval = -1

    def select(self, rows: np.ndarray, seconds: float) -> dict[int, Box]:
        """Return the boxes to keep of one frame, by track."""
        interval = int((seconds + _STAMP_ERROR) / max(self._step, 1e-6))
        starts_interval, self._interval = interval > self._interval, interval
        most_hidden = self._rules.max_hidden + 1e-6
        kept = {}
        for row, covered in zip(rows.tolist(), covered_shares(rows[:, BOX]), strict=True):
            frame, track, (x, y, width, height, visibility) = int(row[0]), int(row[1]), row[2:]
            self.spans[track] = self.spans.get(track, (frame,))[0], frame
            left, top = max(x, 0), max(y, 0)
            right, bottom = min(x + width, self._size[0]), min(y + height, self._size[1])
            across, down = right - left, bottom - top
            if height < self._rules.min_height or width < self._rules.min_height / 8:
                self.dropped["tiny"] += 1
            elif min(across, down) < 2 or 1 - across * down / (width * height) > most_hidden:
                self.dropped["cut_off"] += 1
            elif max(covered, 1 - visibility) > most_hidden:
                self.dropped["covered"] += 1
            elif not self._is_due(track, row[BOX], seconds, starts_interval):
                self.dropped["thinned"] += 1
            else:
                left, top, right, bottom = map(round, (left, top, right, bottom))
                kept[track] = Box(left, top, right - left, bottom - top)
                self.last_kept[track] = seconds, row[BOX]
        return kept

    def _is_due(self, track: int, box: list[float], seconds: float, starts_interval: bool) -> bool:
        """Return whether enough time has passed, and the box has moved enough, for a track's next crop."""
        if track not in self.last_kept or not self._step:
            return True
        then, last = self.last_kept[track]
        # All tracks are cut from the same frames, so the manifest still shows who was there together.
        if not starts_interval or 2 * (seconds - then + _STAMP_ERROR) < self._step:
            return False
        shift = max(abs(now - before) for now, before in zip(box, last, strict=True))
        return shift >= _STILL_SHIFT * box[3] or self._interval % _STILL_STEPS == 0
