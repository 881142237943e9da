"""Identities that hold only within their camera, as a tracker's numbers do."""

from dataclasses import replace

from reid_nas.data.dataset import Crop, Dataset, in_order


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
