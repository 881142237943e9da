"""Identities that hold only within their camera, as a tracker's numbers do."""

import math
from dataclasses import replace

from reid_nas.data.dataset import Crop, Dataset, in_order

_MOST_LONE_CROPS = 8000
"""Of one camera, whose clustering compares every pair."""


def as_track(crop: Crop, track: str) -> Crop:
    """The same number in two cameras is two identities."""
    return crop._replace(pid=f"{crop.camid}/{track}")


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


def with_lone_crops(dataset: Dataset) -> Dataset:
    """Bare crops, each as a track of its own."""
    by_camera: dict[str, list[Crop]] = {}
    for number, crop in enumerate(dataset.train):
        by_camera.setdefault(crop.camid, []).append(as_track(crop, f"crop-{number}"))
    kept = [crop for own in by_camera.values() for crop in own[:: math.ceil(len(own) / _MOST_LONE_CROPS)]]
    if len(kept) < len(dataset.train):
        dataset = dataset.noting(
            f"An even sample of {len(kept):,} of the {len(dataset.train):,} crops is used: without tracks, "
            f"the limit is {_MOST_LONE_CROPS:,} for each camera."
        )
    return replace(dataset, train=kept, tracks=True)
