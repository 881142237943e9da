"""Splits with disjoint identities: those that a source gives, and seeded ones."""

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from reid_nas.data.dataset import Crop, Dataset, identities, in_order
from reid_nas.system.errors import InputError

SPLIT_WORDS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
    **dict.fromkeys(("query", "queries", "probe"), "query"),
    "gallery": "gallery",
}


def from_parts(dataset: Dataset, parts: Mapping[str, Sequence[Crop]]) -> Dataset:
    """`dataset` with the crops of `parts`, whose keys are among the values of `SPLIT_WORDS`."""
    train, val, test, query, gallery = (
        in_order(parts.get(name, ())) for name in ("train", "val", "test", "query", "gallery")
    )
    if test and gallery:
        raise InputError(f"{dataset.root} has both a test split and a gallery. Call it query or gallery.")
    if test and query:
        gallery = test
    elif test:
        people = _grouped(test, "pid").values()
        picked = {crop for crops in people if len(crops) > 1 for crop in _queries(crops)}
        query, gallery = [c for c in test if c in picked], [c for c in test if c not in picked]
        dataset = dataset.noting(
            f"The test split names no queries, so {len(query):,} of its images query the others."
        )
    if shared := identities(train) & identities(val):
        dataset = dataset.noting(
            f"{len(shared):,} people are in both train and val, so val counts as part of train."
        )
    validation = frozenset(() if shared else identities(val))
    return replace(
        dataset, train=in_order([*train, *val]), query=query, gallery=gallery, validation=validation
    )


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
    people = _grouped(dataset.parts()["train"], "pid")
    eligible = [pid for pid, crops in people.items() if len(_grouped(crops, "camid")) > 1]
    if dataset.same_camera or not eligible:
        eligible = [pid for pid, crops in people.items() if len(crops) > 1]
    count = max(2 if len(people) >= 4 else 1, round(test_share * len(people)))
    tested = set(shuffled(eligible, seed)[:count])
    queries = {crop for pid in tested for crop in _queries(people[pid])}
    if tested:
        dataset = dataset.noting(
            f"The data has no test split, so one was drawn: {len(tested):,} of its {len(people):,} people "
            f"are held out for the test (data.test_share={test_share}, data.split_seed={seed}). "
            "A model that was trained on them scores too high."
        )
    return replace(
        dataset,
        needs_split=True,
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
