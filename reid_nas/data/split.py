"""Seeded splits with disjoint identities."""

import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import replace

from reid_nas.data.dataset import Crop, Dataset


def shuffled(names: Iterable[str], seed: int) -> list[str]:
    """Ordered by a hash, so that adding a person moves nobody else past another."""
    return sorted(names, key=lambda n: hashlib.sha256(f"{seed}/{n}".encode(errors="replace")).digest())


def _grouped(crops: Iterable[Crop], field: str) -> dict[str, list[Crop]]:
    groups: dict[str, list[Crop]] = {}
    for crop in crops:
        groups.setdefault(getattr(crop, field), []).append(crop)
    return groups


def with_drawn_split(dataset: Dataset, test_share: float, seed: int) -> Dataset:
    """Move `test_share` of the people out of `train`, from those that can be matched."""
    people = _grouped(dataset.train, "pid")
    eligible = [pid for pid, crops in people.items() if len(_grouped(crops, "camid")) > 1]
    if dataset.same_camera or not eligible:
        eligible = [pid for pid, crops in people.items() if len(crops) > 1]
    count = max(2 if len(people) >= 4 else 1, round(test_share * len(people)))
    tested = set(shuffled(eligible, seed)[:count])
    queries = {crop for pid in tested for crop in _queries(people[pid])}
    return replace(
        dataset,
        train=[crop for crop in dataset.train if crop.pid not in tested],
        query=[crop for crop in dataset.train if crop in queries],
        gallery=[crop for crop in dataset.train if crop.pid in tested and crop not in queries],
    )


def _queries(crops: Sequence[Crop]) -> Sequence[Crop]:
    """One query from each camera that keeps an image in the gallery; from a single camera, one in four."""
    views = _grouped(crops, "camid").values()
    if len(views) == 1:
        return crops[::4]
    return [view[0] for view in views if len(view) > 1] or crops[:1]
