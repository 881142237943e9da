"""Splits with disjoint identities: those that a source gives, and seeded ones."""

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from reid_nas.data.dataset import MIN_GAP, Crop, Dataset, far_apart, identities, in_order, seconds_of
from reid_nas.system.errors import InputError

SPLIT_WORDS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
    **dict.fromkeys(("query", "queries", "probe"), "query"),
    "gallery": "gallery",
}
TRACKS_PER_CAMERA = 4
"""The fewest from which a split is drawn: two to tell apart in training, and two in the test."""
_QUERIES_PER_TRACK = 8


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
        pick = _queries_of_track if dataset.tested_on_tracks else _queries
        picked = {crop for crops in people if len(crops) > 1 for crop in pick(crops)}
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
    if dataset.tracks:
        return _with_drawn_tracks(dataset, test_share, seed)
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
    return _with_tested(dataset, tested, queries)


def _with_drawn_tracks(dataset: Dataset, test_share: float, seed: int) -> Dataset:
    """Drawn in each camera, and by the default gap, so that another gap scores the same split."""
    tracks = _grouped(dataset.parts()["train"], "pid")
    tested: set[str] = set()
    for crops in _grouped(dataset.parts()["train"], "camid").values():
        names = identities(crops)
        eligible = [name for name in names if _queries_of_track(tracks[name], beyond_gap=True)]
        if len(eligible) < 2:
            eligible = [name for name in names if len(tracks[name]) > 1]
        if len(names) >= TRACKS_PER_CAMERA and len(eligible) >= 2:
            tested.update(shuffled(eligible, seed)[: max(2, round(test_share * len(names)))])
    if tested:
        dataset = dataset.noting(
            f"The data has no test split, so one was drawn: {len(tested):,} of its {len(tracks):,} tracks "
            f"are held out for the test (data.test_share={test_share}, data.split_seed={seed}). "
            "Their people may have other tracks in training, which raises the scores."
        )
    queries = {crop for name in tested for crop in _queries_of_track(tracks[name])}
    return _with_tested(replace(dataset, tested_on_tracks=True), tested, queries)


def _queries_of_track(crops: Sequence[Crop], beyond_gap: bool = False) -> Sequence[Crop]:
    """Spread over the track, each with a match beyond the gap; without `beyond_gap`, at least its first."""
    timeline = sorted(crops, key=lambda crop: (crop.seconds or 0, crop.frame or 0))
    spread = timeline[: -1 : max(4, -(-len(crops) // _QUERIES_PER_TRACK))]
    others = seconds_of(crop for crop in timeline if crop not in spread)
    times = zip(spread, seconds_of(spread), strict=True)
    queries = [crop for crop, moment in times if far_apart(others, moment, MIN_GAP).any()]
    return queries if queries or beyond_gap else spread[:1]


def _with_tested(dataset: Dataset, tested: set[str], queries: set[Crop]) -> Dataset:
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
