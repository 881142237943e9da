"""Label crops by track: an identity that holds only within its camera, as a tracker's number does."""

import math
import os
import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from reid_nas.data.dataset import Crop, Dataset, encode, grouped, in_order
from reid_nas.system.files import read_text, write_json
from reid_nas.system.parsing import Frozen, parse_json, require_version, validate

_MOST_LONE_CROPS = 8000
"""At most this many unlabelled crops are clustered together, since clustering compares every pair."""
_FILE, _VERSION, _MAX_BYTES = "spans.json", 1, 500_000_000
Spans = Mapping[int, tuple[int, int]]
"""The first and last frame of each track."""


def as_track(crop: Crop, track: str) -> Crop:
    """Label a crop with its camera and track, so that one number in two cameras is two identities."""
    return Crop(crop.path, sys.intern(f"{crop.camid}/{track}"), *crop[2:])


def track_of(crop: Crop) -> str:
    return crop.pid.removeprefix(f"{crop.camid}/")


def with_tracks(dataset: Dataset) -> Dataset:
    """Split each training identity into one track for each camera. The test split keeps its people."""
    return replace(
        dataset,
        train=in_order(as_track(crop, crop.pid) for crop in dataset.train),
        validation=frozenset(as_track(c, c.pid).pid for c in dataset.train if c.pid in dataset.validation),
        tracks=True,
    )


def with_lone_crops(dataset: Dataset, across_cameras: bool = False) -> Dataset:
    """Make each unlabelled crop a track of its own, and sample the crops if they are too many to cluster.

    The limit holds for each camera, or with `across_cameras` for all of them together.
    """
    lone = (as_track(crop, f"crop-{number}") for number, crop in enumerate(dataset.train))
    by_camera = grouped(lone, "camid")
    most: float = _MOST_LONE_CROPS
    if across_cameras and len(dataset.train) > _MOST_LONE_CROPS:
        most /= len(by_camera)
    kept = [crop for own in by_camera.values() for crop in own[:: math.ceil(len(own) / most)]]
    if len(kept) < len(dataset.train):
        dataset = dataset.noting(
            f"An even sample of {len(kept):,} of the {len(dataset.train):,} crops is used: without tracks, "
            f"the limit is {math.ceil(most):,} for each camera."
        )
    return replace(dataset, train=kept, tracks=True)


class _SpansFile(Frozen):
    version: int
    frames: dict[int, tuple[int, int]]


def write_spans(spans: Spans, folder: Path) -> None:
    """Store each track's span beside its crops. The crops cover less, since a hidden person gives none."""
    write_json(folder / _FILE, {"version": _VERSION, "frames": spans})


def _read_spans(folder: str) -> dict[str, tuple[int, int]]:
    """Return a folder's stored spans by track number, padded as it is in the names of the crops."""
    if not (path := Path(folder, _FILE)).is_file():
        return {}
    stored = validate(_SpansFile, parse_json(read_text(path, _MAX_BYTES), str(path), _MAX_BYTES), str(path))
    require_version(stored.version, _VERSION, path)
    return {f"{track:04d}": span for track, span in stored.frames.items()}


def track_spans(crops: Sequence[Crop]) -> np.ndarray:
    """Return, for each crop, the first and last frame of its track.

    A track without frames or times spans all of time, so it is never linked to another of its camera.
    """
    if all(crop.frame is not None for crop in crops):
        places = [os.path.split(crop.path) for crop in crops]
        stored = {folder: _read_spans(folder) for folder in {folder for folder, _ in places}}
        known = [stored[folder].get(name.partition("_")[0]) for folder, name in places]
        times = np.array([span or (crop.frame,) * 2 for span, crop in zip(known, crops, strict=True)], float)
    else:
        times = np.array([(crop.seconds,) * 2 for crop in crops], float)
    times, tracks = times.reshape(-1, 2), encode(crop.pid for crop in crops)
    first, last = np.full(len(crops), np.inf), np.full(len(crops), -np.inf)
    np.minimum.at(first, tracks, np.nan_to_num(times[:, 0], nan=-np.inf))
    np.maximum.at(last, tracks, np.nan_to_num(times[:, 1], nan=np.inf))
    return np.stack([first[tracks], last[tracks]], axis=1)
