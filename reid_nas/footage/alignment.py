"""Check that tracks fit their footage, and find the transform under which they do.

The check compares pairs of one track's boxes, a moment apart. If the boxes follow a person, their two crops
look more alike than two controls do: the first box in both frames, and the second box in both frames. Boxes
on the background have no such advantage. A pair is informative if its box moves against the background.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import product
from typing import Any, NamedTuple

import cv2
import numpy as np

from reid_nas.footage.frames import Frames
from reid_nas.footage.mot import BOX, FRAME, TRACK, VISIBILITY, Tracks
from reid_nas.system.errors import InputError
from reid_nas.system.progress import Progress

BOX_FORMS = ("ltwh", "centres", "corners")
REMEDY = (
    "Give the footage that was tracked, or say how the tracks differ with --scale, --boxes, --rotate, "
    "--stride or --first-frame. --no-check cuts them as they are."
)
_TRACKED_SIZES = [(640, 480), (640, 640), *((16 * n // 9, n) for n in (360, 480, 540, 720, 1080, 1440, 2160))]
_RATIOS = (1 / 4, 1 / 3, 1 / 2, 2 / 3, 3 / 4, 4 / 3, 3 / 2, 2, 3, 4)
_PAIRS, _PAIR_SECONDS = 200, 0.7
_MIN_PAIRS, _MIN_MOMENTS = 20, 6
_MAX_OFFSET = 300
_WINDOW, _HORIZON = 400, 10_000
"""Transforms are compared on the busiest `_WINDOW` of the first `_HORIZON` frames in which anyone moves."""
_THUMBNAIL_SIDE, _MIN_PIXELS = 320, 6
_BODY, _OUTLINE = (0.6, 0.8), (1.25, 1)
"""The sampled points are spread over these shares of a box: clear of the background, or out to its sides."""
_BANDS = np.tile(np.kron(np.eye(6).repeat(2, 0), np.eye(3)) / 8, (4, 1)).astype(np.float32)
"""This averages 4 by 12 points into the colours of six bands, which change little as a person walks."""
_MIN_MOVE = 0.3
"""A pair is informative if its box moves against the background by this share of its width."""
_FITS, _FAILS = 0.5, 0.25
"""Limits on `Verdict.following`. In a crowded street, right tracks reach 0.7 and wrong ones under 0.2."""
_MARGIN, _STEP_MARGIN = 1.5, 1.2
"""These are the factors by which another transform, and each change in it, must raise the score."""


@dataclass(frozen=True)
class TrackTransform:
    """Maps the numbers of a track file onto the footage. Each field is an option of `crops`."""

    boxes: str = "ltwh"
    scale: tuple[float, float] = (1, 1)
    rotate: int = 0
    stride: float = 1
    first_frame: int = 1

    def frames(self, rows: np.ndarray) -> np.ndarray:
        """Return the frame of the footage for each row."""
        return np.rint((rows[..., FRAME] - 1) * self.stride).astype(int) + self.first_frame

    def apply(self, rows: np.ndarray, size: tuple[int, int]) -> np.ndarray:
        """Return the rows with their frames and boxes mapped onto footage of this width and height."""
        corner, extent = rows[..., 2:4], rows[..., 4:6]
        extent = extent - corner if self.boxes == "corners" else extent
        corner = corner - extent / 2 if self.boxes == "centres" else corner
        scaled = np.concatenate([corner, extent], -1) * np.tile(self.scale, 2)
        x, y, width, height = np.moveaxis(scaled, -1, 0)
        for turns_left in range(self.rotate // 90, 0, -1):
            x, y, width, height = size[1 - turns_left % 2] - y - height, x, height, width
        return np.stack([self.frames(rows), rows[..., TRACK], x, y, width, height, rows[..., VISIBILITY]], -1)

    def __str__(self) -> str:
        scale = ",".join(dict.fromkeys(f"{factor:.5g}" for factor in self.scale))
        causes = {
            "boxes": f"their boxes are given by {self.boxes} (--boxes {self.boxes})",
            "scale": f"they were tracked at another size (--scale {scale})",
            "rotate": f"they were tracked before the video's rotation (--rotate {self.rotate})",
            "stride": f"the tracker skipped frames (--stride {self.stride:g})",
            "first_frame": f"they begin at another frame (--first-frame {self.first_frame})",
        }
        return ", and ".join(
            text for name, text in causes.items() if getattr(self, name) != getattr(TrackTransform, name)
        )


FRAME_SHIFTS = [TrackTransform(first_frame=1 + frames) for frames in (0, -5, 5, -12, 12)]
"""A decoder may lose frames silently, so each part of the footage is also checked at these shifts."""


def moving_pairs(rows: np.ndarray, fps: float) -> np.ndarray:
    """Pair boxes with their track's box a moment later, as [N, 2, columns] in order of time."""
    rows = rows[rows[:, VISIBILITY] > 0.5]
    rows = rows[np.argsort(rows[:, TRACK], kind="stable")]
    gap = max(1, round(_PAIR_SECONDS * fps))
    # The tracks are laid out far apart on one axis, so that one search finds every later box.
    apart = 2 * abs(rows[:, FRAME]).max(initial=0) + 4 * gap
    keys = rows[:, FRAME] + apart * np.unique(rows[:, TRACK], return_inverse=True)[1]
    later = np.searchsorted(keys, keys + gap).clip(max=len(rows) - 1)
    moved = np.hypot(*(rows[later, 2:4] - rows[:, 2:4]).T) >= _MIN_MOVE * rows[:, 4:6].min(1)
    may_be_corners = (rows[:, 4:6] > rows[:, 2:4]).all()  # then the widths say nothing
    starts = np.flatnonzero((moved | may_be_corners) & (abs(keys[later] - keys - 2 * gap) <= gap))
    starts = starts[np.argsort(rows[starts, FRAME], kind="stable")]
    return rows[np.stack([starts, later[starts]], 1)]


class Verdict(NamedTuple):
    following: float
    """The share of the informative pairs that follow something, or 0 if there are too few."""
    moments: int
    """How many of those pairs are independent: of different tracks, or apart in time."""
    tracks: int
    """How many tracks follow something."""


class Evidence:
    """Holds a sample of pairs of boxes, and thumbnails of the frames in which the `transforms` put them."""

    def __init__(self, pairs: np.ndarray, transforms: Iterable[TrackTransform], size: tuple[int, int]):
        chosen = np.random.default_rng(0).choice(len(pairs), min(_PAIRS, len(pairs)), replace=False)
        self.pairs, self._size = pairs[np.sort(chosen)], size
        self.wanted = np.unique([transform.frames(self.pairs) for transform in transforms])
        self._shrink = min(1, _THUMBNAIL_SIDE / max(size))
        self._shape = np.ceil(np.multiply(size, self._shrink)).astype(int)
        self._thumbnails = np.zeros((len(self.wanted), *self._shape[::-1], 3), np.uint8)
        self._camera = np.full((len(self.wanted), 2), np.nan)
        """How far the background has moved since the first thumbnail, or NaN where there is none."""
        self._last: int | None = None

    def record(self, frames: Frames, frame: int) -> None:
        """Keep a thumbnail of the current frame if a pair needs it, and measure the camera's motion."""
        slot = int(np.searchsorted(self.wanted, frame))
        if frame not in self.wanted[slot : slot + 1]:
            return
        # Averaging every pixel of a large frame would take longer than decoding it.
        doubled = cv2.resize(frames.pixels(), 2 * self._shape)
        image = self._thumbnails[slot] = cv2.resize(doubled, self._shape, interpolation=cv2.INTER_AREA)
        if cv2.meanStdDev(image)[1].max() < 1:  # a blank frame shows nothing
            return
        self._camera[slot] = 0
        if self._last is not None:
            last = self._thumbnails[self._last]
            points = np.multiply([*product(_centres(8), _centres(6))], self._shape).astype(np.float32)
            moved, found, _ = cv2.calcOpticalFlowPyrLK(last, image, points, None, winSize=(11, 11))
            flow = np.median((moved - points) * found.reshape(-1, 1), 0)
            self._camera[slot] = self._camera[self._last] + flow
        self._last = slot

    def _advantages(self, pairs: np.ndarray, part: tuple[float, float]) -> tuple[np.ndarray, np.ndarray]:
        """Return the informative pairs, and by how much their crops are more alike than the controls."""
        slots = np.searchsorted(self.wanted, pairs[..., FRAME]).clip(max=len(self.wanted) - 1)
        first, second = pairs[..., BOX].swapaxes(0, 1) * self._shrink
        drift = (self._camera[slots[:, 1]] - self._camera[slots[:, 0]]) @ np.eye(2, 4)
        informative = (self.wanted[slots] == pairs[..., FRAME]).all(1) & (first[:, 2:].max(1) >= _MIN_PIXELS)
        informative &= np.hypot(*(second - first - drift)[:, :2].T) >= _MIN_MOVE * first[:, 2:].min(1)
        boxes = np.stack([first, second, first + drift, second - drift])[:, informative, None]
        x, y = (
            (boxes[..., n] + ((_centres(count) - 0.5) * part[n] + 0.5) * boxes[..., 2 + n])
            .clip(0, self._shape[n] - 1)
            .astype(int)
            for n, count in enumerate((4, 12))
        )
        rows = slots[informative].T[[0, 1, 1, 0], :, None] * self._shape[1] + y
        colours = self._thumbnails.reshape(-1, 3).take(rows[:, :, None] * self._shape[0] + x[..., None], 0)
        before, after, staying, early = colours.reshape(4, -1, len(_BANDS)) @ _BANDS
        controls = np.minimum(abs(before - staying).mean(1), abs(after - early).mean(1))
        return pairs[informative], controls - abs(before - after).mean(1)

    def score(self, transform: TrackTransform, pairs: np.ndarray | None = None) -> float:
        """Return how well the boxes follow people under a transform. A higher score is better.

        Sampling the body finds the person. Sampling the outline separates transforms a few pixels apart.
        """
        pairs = transform.apply(self.pairs if pairs is None else pairs, self._size)
        return sum(float(self._advantages(pairs, part)[1].clip(0).sum()) for part in (_BODY, _OUTLINE))

    def verdict(self, transform: TrackTransform, pairs: np.ndarray | None = None) -> Verdict:
        pairs, advantages = self._advantages(
            transform.apply(self.pairs if pairs is None else pairs, self._size), _BODY
        )
        if len(pairs) < _MIN_PAIRS:
            return Verdict(0, 0, 0)
        track, follows = pairs[:, 0, TRACK], advantages > 1
        gap = np.median(np.diff(pairs[..., FRAME]))
        moments = set(zip(track, pairs[:, 0, FRAME] // gap, strict=True))
        following_tracks = sum(follows[track == n].mean() >= _FITS for n in set(track))
        return Verdict(follows.mean(), len(moments), following_tracks)


def _centres(count: int) -> np.ndarray:
    return (np.arange(count) + 0.5) / count


def find_transform(tracks: Tracks, frames: Frames, given: TrackTransform) -> tuple[TrackTransform, bool]:
    """Return the transform that fits, and whether the pixels confirm it. A user's own is only checked."""
    pairs = moving_pairs(tracks.rows, frames.fps)
    if len(pairs) < _MIN_PAIRS:
        return given, False
    starts = pairs[:, 0, FRAME]
    ends = np.searchsorted(starts, starts[starts < starts[0] + _HORIZON] + _WINDOW)
    busiest = np.argmax(ends - np.arange(len(ends)))
    strides = _strides(frames.count, int(tracks.rows[-1, FRAME]))
    others = [*strides, *({"first_frame": 1 + n} for n in range(-_MAX_OFFSET, _MAX_OFFSET + 1))]
    transforms = [TrackTransform(**change) for change in others] if given == TrackTransform() else [given]
    evidence = Evidence(pairs[busiest : ends[busiest]], transforms, frames.size)
    with Progress("Check") as progress:
        for frame in evidence.wanted[evidence.wanted > 0].tolist():
            if frames.reach(frame):
                evidence.record(frames, frame)
                progress.update(frame / evidence.wanted[-1])
    as_given, guess = evidence.verdict(given), "Are they another clip's?"
    if given == TrackTransform():
        # Where the boxes follow people already, a distant transform could only have found somebody else.
        reach = round(frames.fps) if as_given.following >= _FITS else _MAX_OFFSET
        offsets = [{"first_frame": 1 + n} for n in range(-reach, reach + 1) if n % 5 == 0]
        best = _best_transform(evidence, [*_common_changes(*frames.size), *strides, *offsets])
        if best != given and (found := evidence.verdict(best)).following >= _FITS:
            # Among so many first frames, a track or two may meet another passer-by by chance.
            is_clear = evidence.score(best) > 3 * evidence.score(given)
            is_near = is_clear and abs(best.first_frame - 1) <= frames.fps
            is_timed = best.first_frame in (1, best.stride) or found.tracks >= 3 or is_near
            if is_timed and best.rotate in (0, frames.rotation):
                tracks.warnings.append(f"The tracks did not fit, and were mended: {best}.")
                return best, True
            guess = f"It may be that {best}."
    if as_given.following < _FAILS and as_given.moments >= _MIN_MOMENTS:
        raise InputError(
            f"The boxes of {tracks.path} do not fit the footage: only {as_given.following:.0%} of those "
            f"that move follow anything in it. {guess} {REMEDY}"
        )
    return given, bool(as_given.following >= _FAILS)


def _strides(count: int, last: int) -> list[dict[str, Any]]:
    """List the strides that the footage's length allows, each starting at frame 1 and after one stride."""
    strides = sorted({2, 3, count // last, round(count / last)})
    possible = [n for n in strides if n > 1 and not 0 < count <= n * (last - 1)]
    return [{"stride": n, "first_frame": first} for n in possible for first in (1, n)]


def _common_changes(width: int, height: int) -> list[dict[str, Any]]:
    """List the usual mistakes of scale, first frame, box form and rotation."""
    scales = [
        *((n, n) for n in _RATIOS),
        *((width / across, height / down) for across, down in _TRACKED_SIZES),
    ]
    options: dict[str, Sequence[Any]] = {"scale": scales, "first_frame": range(-3, 6)}
    # A wrong form of box may hide these faults, so each is tried with each form.
    changes = [{name: value} for name, values in options.items() for value in values]
    turns = [{"rotate": degrees} for degrees in (90, 180, 270)]
    return [change | {"boxes": form} for form in BOX_FORMS for change in changes] + turns


def _best_transform(evidence: Evidence, changes: Sequence[dict[str, Any]]) -> TrackTransform:
    """Search greedily for the best transform, with up to three changes, since faults may come together."""
    best, score = TrackTransform(), cache(evidence.score)
    for _ in range(3):
        changed = max((replace(best, **change) for change in changes), key=score)
        if changed.stride == 1 and changed.first_frame != best.first_frame:
            nudged = (replace(changed, first_frame=changed.first_frame + n) for n in range(-4, 5))
            changed = max(nudged, key=score)
        if score(changed) <= _STEP_MARGIN * score(best):
            break
        best = changed
    return best if score(best) > _MARGIN * score(TrackTransform()) else TrackTransform()


def require_fit_throughout(evidence: Evidence, tracks: Tracks) -> None:
    """Refuse tracks that drift from the footage, as they do after lost frames or at another frame rate."""
    for quarter in np.array_split(evidence.pairs, 4):
        following, moments, _ = evidence.verdict(TrackTransform(), quarter)
        best = max(FRAME_SHIFTS, key=partial(evidence.score, pairs=quarter))
        is_better = evidence.score(best, quarter) > _MARGIN * evidence.score(TrackTransform(), quarter)
        found = evidence.verdict(best, quarter)
        # People may be hidden for a while, so the fewer the moments, the clearer they must be.
        has_slipped = is_better and found.tracks >= 3 and found.following > max(_FITS, 1 - moments / 100)
        if has_slipped or (moments >= _MIN_MOMENTS and following < min(0.8 * _FAILS, moments / 100)):
            first, last = quarter[[0, -1], 0, FRAME].astype(int)
            raise InputError(
                f"The boxes of {tracks.path} do not fit the footage from about frame {first:,} to {last:,}. "
                f"Were frames lost, or tracked at another rate? {REMEDY}"
            )


def require_inside(tracks: Tracks, width: int, height: int) -> None:
    """Refuse boxes that lie outside the frame. This is the check for boxes that hardly move."""
    corner, extent = tracks.rows[:, 2:4], tracks.rows[:, 4:6]
    if (extent > corner).all() and (corner + extent > (width, height)).any(1).mean() > 0.25:
        raise InputError(
            f"The boxes of {tracks.path} do not fit: they look like two corners each. Add --boxes corners."
        )
    centres = corner + extent / 2
    if (outside := ((centres < 0) | (centres > (width, height))).any(1).mean()) > 0.25:
        right, bottom = (corner + extent).max(0)
        raise InputError(
            f"The boxes of {tracks.path} do not fit the footage: {outside:.0%} lie outside it. "
            f"They reach to {right:.0f}x{bottom:.0f}, and the frames are {width}x{height}. {REMEDY}"
        )
