"""A dataset as an index of files. Nothing here decodes an image."""

import os
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from reid_nas.data.content import checksum

SPLITS = ("train", "query", "gallery")


class Crop(NamedTuple):
    path: str
    """It may end in a box, as in `frame.jpg#xywh=4,0,24,32`."""
    pid: str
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


Reader = Callable[[], Dataset]


class Labels(NamedTuple):
    """Integer codes for scoring. A gallery item with the query's identity and camera is left out."""

    query_pids: np.ndarray
    query_camids: np.ndarray
    gallery_pids: np.ndarray
    gallery_camids: np.ndarray

    def matched(self) -> np.ndarray:
        """For each query, whether the gallery shows that person from another camera."""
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
        return (
            "no query has a match from another camera: each person was seen by only one camera. "
            "Add data.same_camera=true to count matches from the query's own camera."
        )


def encode(values: Iterable[Hashable]) -> np.ndarray:
    """Number the distinct values from 0, in order of first appearance."""
    codes: dict[Hashable, int] = {}
    return np.array([codes.setdefault(value, len(codes)) for value in values], np.int64)


def labels_of(query: Sequence[Crop], gallery: Sequence[Crop], same_camera: bool) -> Labels:
    crops, n = [*query, *gallery], len(query)
    pids = encode(crop.pid for crop in crops)
    # With each file as a camera of its own, only the query itself is left out.
    cameras = [crop.path if same_camera or not crop.camid else (crop.camid,) for crop in crops]
    # A copy of a query takes that query's camera, so an image is never its own match.
    images = [(crop.pid, checksum(crop.path) or crop.path) for crop in crops]
    of_queries = dict(zip(images[:n], cameras[:n], strict=True))
    camids = encode(of_queries.get(image, camera) for image, camera in zip(images, cameras, strict=True))
    return Labels(pids[:n], camids[:n], pids[n:], camids[n:])


def in_order(crops: Iterable[Crop]) -> list[Crop]:
    """An order that does not depend on letter case, zero padding or the file system."""
    return sorted(
        crops, key=lambda c: (len(c.pid), c.pid, len(c.camid), c.camid, os.path.basename(c.path).lower(), c)
    )


def identities(crops: Iterable[Crop]) -> set[str]:
    return {crop.pid for crop in crops}
