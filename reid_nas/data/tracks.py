"""Tracks are identities that hold only within their camera, as a tracker's numbers do."""

import math
import os
import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from reid_nas.data.dataset import Crop, Dataset, encode, in_order
from reid_nas.system.files import read_text, write_json
from reid_nas.system.parsing import Frozen, parse_json, require_version, validate

_MOST_LONE_CROPS = 8000
"""Of those that are clustered together, which compares every pair."""
_FILE, _VERSION, _MAX_BYTES = "spans.json", 1, 500_000_000
Spans = Mapping[int, tuple[int, int]]
"""The first and last frame of each track."""


def as_track(crop: Crop, track: str) -> Crop:
    """The same number in two cameras is two identities."""
    return Crop(crop.path, sys.intern(f"{crop.camid}/{track}"), *crop[2:])


def track_of(crop: Crop) -> str:
    return crop.pid.removeprefix(f"{crop.camid}/")


def with_tracks(dataset: Dataset) -> Dataset:
    """Each training identity apart in each camera. The test split keeps its people."""
    return replace(
        dataset,
        train=in_order(as_track(crop, crop.pid) for crop in dataset.train),
        validation=frozenset(as_track(c, c.pid).pid for c in dataset.train if c.pid in dataset.validation),
        tracks=True,
    )


def with_lone_crops(dataset: Dataset, across_cameras: bool = False) -> Dataset:
    """Bare crops, each as a track of its own. A teacher clusters them `across_cameras`."""
    by_camera: dict[str, list[Crop]] = {}
    for number, crop in enumerate(dataset.train):
        by_camera.setdefault(crop.camid, []).append(as_track(crop, f"crop-{number}"))
    most = _MOST_LONE_CROPS / (
        len(by_camera) if across_cameras and len(dataset.train) > _MOST_LONE_CROPS else 1
    )
    kept = [crop for own in by_camera.values() for crop in own[:: math.ceil(len(own) / most)]]
    if len(kept) < len(dataset.train):
        dataset = dataset.noting(
            f"An even sample of {len(kept):,} of the {len(dataset.train):,} crops is used: without tracks, "
            f"the limit is {math.ceil(most):,} for each camera."
        )
    return replace(dataset, train=kept, tracks=True)


class _Stored(Frozen):
    version: int
    frames: dict[int, tuple[int, int]]


def write_spans(spans: Spans, folder: Path) -> None:
    """Beside a camera's crops, which cover less: a person who is hidden or at the edge gives none."""
    write_json(folder / _FILE, {"version": _VERSION, "frames": spans})


def _stored_in(folder: str) -> dict[str, tuple[int, int]]:
    """By the track's number, as the names of its crops begin."""
    if not (path := Path(folder, _FILE)).is_file():
        return {}
    stored = validate(_Stored, parse_json(read_text(path, _MAX_BYTES), str(path), _MAX_BYTES), str(path))
    require_version(stored.version, _VERSION, path)
    return {f"{track:04d}": span for track, span in stored.frames.items()}


def track_spans(crops: Sequence[Crop]) -> np.ndarray:
    """For each crop, the first and last frame of its track.

    Without frames or times, a track is taken to be there throughout, so that a camera's tracks all differ.
    """
    if all(crop.frame is not None for crop in crops):
        places = [os.path.split(crop.path) for crop in crops]
        stored = {folder: _stored_in(folder) for folder in {folder for folder, _ in places}}
        known = [stored[folder].get(name.partition("_")[0]) for folder, name in places]
        times = np.array([span or (crop.frame,) * 2 for span, crop in zip(known, crops, strict=True)], float)
    else:
        times = np.array([(crop.seconds,) * 2 for crop in crops], float)
    times, tracks = times.reshape(-1, 2), encode(crop.pid for crop in crops)
    first, last = np.full((2, len(crops)), [[np.inf], [-np.inf]])
    np.minimum.at(first, tracks, np.nan_to_num(times[:, 0], nan=-np.inf))
    np.maximum.at(last, tracks, np.nan_to_num(times[:, 1], nan=np.inf))
    return np.stack([first[tracks], last[tracks]], axis=1)
