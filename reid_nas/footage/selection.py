"""Which of a frame's boxes are worth keeping as crops."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from reid_nas.data.files import Box
from reid_nas.footage.mot import TrackedBox

REASONS = (
    "ignored",
    "other_class",
    "untracked",
    "repeated",
    "tiny",
    "cut_off",
    "covered",
    "thinned",
    "past_end",
)
"""Why a box is dropped. It counts under the first that holds."""
_STILL_SHIFT, _STILL_STEPS = 0.03, 6
"""A box that has moved by less than this share of its height is kept only at every sixth step."""


@dataclass(frozen=True)
class Rules:
    every: float
    """Seconds between the crops of a track."""
    min_height: int
    max_hidden: float
    """The share of a box that may lie outside the frame, and the share that may be covered."""


def covered_shares(boxes: Sequence[TrackedBox]) -> list[float]:
    """The most that one other box covers of each. Whoever's feet are lower in the picture is in front."""
    if len(boxes) < 2:
        return [0.0] * len(boxes)
    left, top, width, height = np.array([box[2:6] for box in boxes]).T
    right, bottom = left + width, top + height
    across = np.minimum.outer(right, right) - np.maximum.outer(left, left)
    down = bottom[:, None] - np.maximum.outer(top, top)
    shared = np.maximum(across, 0) * np.maximum(down, 0) * np.less_equal.outer(bottom, bottom)
    np.fill_diagonal(shared, 0)
    return (shared.max(1) / np.maximum(width * height, 1)).tolist()


class Selector:
    """Takes the frames in order, and counts what it drops."""

    def __init__(self, rules: Rules, size: tuple[int, int], fps: float):
        self._rules, self._size = rules, size
        self._step = max(1, round(rules.every * fps))
        self.dropped = Counter(dict.fromkeys(REASONS, 0))
        self.spans: dict[int, tuple[int, int]] = {}
        """The first and last frame of each track of a person."""
        self.last_kept: dict[int, TrackedBox] = {}
        self._interval, self._starts_interval = -1, False

    def select(self, boxes: Sequence[TrackedBox]) -> dict[int, Box]:
        """The pixels to keep, by track."""
        people: dict[int, TrackedBox] = {}
        if boxes:  # a tracker need not have seen every frame
            before, self._interval = self._interval, (boxes[0].frame - 1) // self._step
            self._starts_interval = self._interval > before
        for box in boxes:
            if box.ignored or not box.is_person:
                self.dropped["ignored" if box.ignored else "other_class"] += 1
            elif box.track < 0 or box.track in people:
                self.dropped["untracked" if box.track < 0 else "repeated"] += 1
            else:
                people[box.track] = box
        for track, box in people.items():
            self.spans[track] = self.spans.get(track, (box.frame,))[0], box.frame
        kept = {}
        for box, covered in zip(people.values(), covered_shares(list(people.values())), strict=True):
            if reason := self._fault(box, covered):
                self.dropped[reason] += 1
            else:
                x, y, right, bottom = map(round, self._inside(box))
                kept[box.track], self.last_kept[box.track] = Box(x, y, right - x, bottom - y), box
        return kept

    def _inside(self, box: TrackedBox) -> tuple[float, float, float, float]:
        right, bottom = min(box.left + box.width, self._size[0]), min(box.top + box.height, self._size[1])
        return max(box.left, 0), max(box.top, 0), right, bottom

    def _fault(self, box: TrackedBox, covered: float) -> str | None:
        rules = self._rules
        if box.height < rules.min_height or box.width < rules.min_height / 8:
            return "tiny"
        left, top, right, bottom = self._inside(box)
        width, height = right - left, bottom - top
        if min(width, height) < 2 or width * height < (1 - rules.max_hidden) * box.width * box.height - 1e-6:
            return "cut_off"
        if max(covered, 1 - box.visibility) > rules.max_hidden + 1e-6:
            return "covered"
        return None if self._is_due(box) else "thinned"

    def _is_due(self, box: TrackedBox) -> bool:
        last = self.last_kept.get(box.track)
        if last is None or not self._rules.every:
            return True
        # All tracks are cut from the same frames, so the manifest still shows who was there together.
        if not self._starts_interval or 2 * (box.frame - last.frame) < self._step:
            return False
        shift = max(abs(now - before) for now, before in zip(box[2:6], last[2:6], strict=True))
        return shift >= _STILL_SHIFT * box.height or self._interval % _STILL_STEPS == 0
