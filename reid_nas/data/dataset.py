"""A dataset as an index of files. Nothing here decodes an image."""

import os
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from reid_nas.config import EvaluationConfig
from reid_nas.data.content import checksum

SPLITS = ("train", "query", "gallery")
MIN_GAP = EvaluationConfig().min_gap_seconds
_ALL = slice(None)
_CLOCK_ERROR = 1e-6  # so that 2.033 - 0.033 is two seconds


class Crop(NamedTuple):
    path: str
    """It may end in a box, as in `frame.jpg#xywh=4,0,24,32`."""
    pid: str
    """Empty where the data has no labels."""
    camid: str
    """Empty where the camera is not known."""
    frame: int | None = None
    seconds: float | None = None


@dataclass(frozen=True)
class Dataset:
    name: str
    root: Path
    layout: str
    train: Sequence[Crop]
    query: Sequence[Crop]
    gallery: Sequence[Crop]
    junk: int = 0
    distractors: int = 0
    official_counts: tuple[int, int, int] | None = None
    needs_split: bool = False
    """The source has no split of its own; until one is drawn, every crop stands in `train`."""
    same_camera: bool = False
    """Whether a match from the query's own camera counts."""
    generated: bool = False
    notes: tuple[str, ...] = ()
    validation: frozenset[str] = frozenset()
    """The people of `train` whom the source itself sets aside for validation."""
    tracks: bool = False
    """Each identity in `train` is a track of one camera, and one person may have several."""
    tested_on_tracks: bool = False
    """So are those of the test split, and a query is ranked only against its own camera's gallery."""
    numbered_apart: bool = False
    """Training and test each count their people from the start, so equal labels are different people."""

    def splits(self) -> dict[str, Sequence[Crop]]:
        return {name: getattr(self, name) for name in SPLITS}

    def parts(self) -> dict[str, Sequence[Crop]]:
        """The splits as a user sees them: with `validation` apart from `train`."""
        return {
            "train": [crop for crop in self.train if crop.pid not in self.validation],
            "validation": [crop for crop in self.train if crop.pid in self.validation],
            "query": self.query,
            "gallery": self.gallery,
        }

    def noting(self, note: str) -> "Dataset":
        return replace(self, notes=(*self.notes, note))

    def labels(self, min_gap: float = MIN_GAP) -> "Labels":
        return labels_of(self.query, self.gallery, self.same_camera, min_gap, self.tested_on_tracks)


Reader = Callable[[], Dataset]


def far_apart(seconds: np.ndarray, moment: float, min_gap: float) -> np.ndarray:
    """A time that is not known (NaN) is far from every other."""
    return ~(np.abs(seconds - moment) < min_gap - _CLOCK_ERROR)


class Footage(NamedTuple):
    """Where and when each crop was seen. Unlike `Labels`' own, these cameras are always the real ones."""

    query_cameras: np.ndarray
    query_seconds: np.ndarray
    gallery_cameras: np.ndarray
    gallery_seconds: np.ndarray
    min_gap: float
    """A match from the query's camera that is nearer in time is left out."""
    within_camera: bool = False
    """Other cameras are left out, since any of their tracks may be the query's person."""


class Labels(NamedTuple):
    """Integer codes for scoring. A gallery item with the query's identity and camera is left out."""

    query_pids: np.ndarray
    query_camids: np.ndarray
    gallery_pids: np.ndarray
    gallery_camids: np.ndarray
    footage: Footage | None = None

    def people(self) -> Iterator[np.ndarray]:
        """For each query, the gallery's rows of the same identity."""
        by_person = np.argsort(self.gallery_pids, kind="stable")
        starts, ends = (
            np.searchsorted(self.gallery_pids[by_person], self.query_pids, side).tolist()
            for side in ("left", "right")
        )
        return (by_person[start:end] for start, end in zip(starts, ends, strict=True))

    def matches(self, query: int, person: np.ndarray) -> np.ndarray:
        """Those of the person's rows that count."""
        counts = self.gallery_camids[person] != self.query_camids[query]
        if seen := self.footage:
            counts &= (seen.gallery_cameras[person] != seen.query_cameras[query]) | far_apart(
                seen.gallery_seconds[person], seen.query_seconds[query], seen.min_gap
            )
        return person[counts]

    def strangers(self, queries: int | slice, rows: slice | np.ndarray = _ALL) -> np.ndarray:
        """Whether each of these rows of the gallery counts as wrong, for a query or for each of several."""
        wrong = np.not_equal.outer(self.query_pids[queries], self.gallery_pids[rows])
        if (seen := self.footage) and seen.within_camera:
            wrong &= np.equal.outer(seen.query_cameras[queries], seen.gallery_cameras[rows])
        return wrong

    def matched(self) -> np.ndarray:
        """For each query, whether the gallery has a match that counts."""
        if self.footage:
            return np.array([len(self.matches(*row)) > 0 for row in enumerate(self.people())], bool)
        cameras: dict[int, set[int]] = {}
        for pid, camid in zip(self.gallery_pids.tolist(), self.gallery_camids.tolist(), strict=True):
            cameras.setdefault(pid, set()).add(camid)
        queries = zip(self.query_pids.tolist(), self.query_camids.tolist(), strict=True)
        return np.array([any(c != camid for c in cameras.get(pid, ())) for pid, camid in queries], bool)

    def why_no_match(self) -> str | None:
        """The reason and the remedy, if not one query can be scored."""
        if self.matched().any():
            return None
        if not np.isin(self.query_pids, self.gallery_pids).any():
            return (
                "no query has a match, since the queries and the gallery share no identity. Check the labels."
            )
        if self.footage and self._replace(footage=None).matched().any():
            return (
                f"every match is within {self.footage.min_gap:g} seconds of its query, and so does not "
                "count. Add longer tracks, or lower evaluation.min_gap_seconds."
            )
        return (
            "no query has a match from another camera: each person was seen by only one camera. "
            "Add data.same_camera=true to count matches from the query's own camera."
        )


def encode(values: Iterable[Hashable]) -> np.ndarray:
    """Number the distinct values from 0, in order of first appearance."""
    codes: dict[Hashable, int] = {}
    return np.array([codes.setdefault(value, len(codes)) for value in values], np.int64)


def seconds_of(crops: Iterable[Crop]) -> np.ndarray:
    """NaN where the time is not known."""
    return np.array([crop.seconds for crop in crops], np.float64)


def labels_of(
    query: Sequence[Crop],
    gallery: Sequence[Crop],
    same_camera: bool,
    min_gap: float = MIN_GAP,
    within_camera: bool = False,
) -> Labels:
    crops, n = [*query, *gallery], len(query)
    pids = encode(crop.pid for crop in crops)
    # With each file as a camera of its own, only the query itself is left out.
    cameras = [crop.path if same_camera or not crop.camid else (crop.camid,) for crop in crops]
    # A copy of a query takes that query's camera, so an image is never its own match.
    images = [(crop.pid, checksum(crop.path) or crop.path) for crop in crops]
    of_queries = dict(zip(images[:n], cameras[:n], strict=True))
    camids = encode(of_queries.get(image, camera) for image, camera in zip(images, cameras, strict=True))
    footage = None
    if (timed := any(crop.seconds is not None for crop in crops)) or within_camera:
        views, seconds = encode(crop.camid for crop in crops), seconds_of(crops)
        gap = min_gap if timed else 0.0
        footage = Footage(views[:n], seconds[:n], views[n:], seconds[n:], gap, within_camera)
    return Labels(pids[:n], camids[:n], pids[n:], camids[n:], footage)


def in_order(crops: Iterable[Crop]) -> list[Crop]:
    """An order that does not depend on letter case, zero padding or the file system."""
    return sorted(
        crops,
        key=lambda c: (len(c.pid), c.pid, len(c.camid), c.camid, os.path.basename(c.path).lower(), c.path),
    )


def identities(crops: Iterable[Crop]) -> set[str]:
    return {crop.pid for crop in crops}
