"""Hold a dataset as an index of files, with its labels and its splits. Nothing here decodes an image."""

import hashlib
import math
import os
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from pathlib import Path
from statistics import median_low
from typing import NamedTuple

import numpy as np

from reid_nas.config import EvaluationConfig
from reid_nas.data.files import Checksum, checksum, crc_checksum, split_box
from reid_nas.system.errors import InputError

SPLITS = ("train", "query", "gallery")
SPLIT_WORDS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
    **dict.fromkeys(("query", "queries", "probe"), "query"),
    "gallery": "gallery",
}
TRACKS_PER_CAMERA = 4
"""A camera needs this many tracks before a split is drawn from it: two to train on, and two to test."""
_QUERIES_PER_TRACK = 8
GENERATED_MARK = "GENERATED.txt"
JUNK, DISTRACTOR = "-1", "0"
MIN_GAP = EvaluationConfig().min_gap_seconds
_ALL = slice(None)
_CLOCK_ERROR = 1e-6  # so that 2.033 - 0.033 is two seconds
_PLACEHOLDER = re.compile(
    r"(?i:_*(unknown|unk|un(labell?ed|identified|assigned|defined|named|sorted)|(no|not)[ _-]?(id|known)"
    r"|none|null|n/a|misc|others?|strangers?|junk|new[ _-](individual|whale))_*)"
    r"|NA|NaN|nan|<NA>"  # but Na and Nan are names
    r"|#(N/A|NV|[A-Z/0]+[!?])"  # a spreadsheet's errors
    r"|[-?]+|-0*1([.,]0+)?"
)


class DataVersion(IntEnum):
    """Names the rules by which data is read. A run continues under the rules that it began with."""

    AS_WRITTEN = 1
    """No labels are joined, and no test image is left out of training."""
    CRC = 2
    """Copies are found by CRC-32, `unknown` is a person, and 16-bit images are read by their depth alone."""
    CURRENT = 3

    @property
    def checksum(self) -> Checksum:
        return checksum if self is DataVersion.CURRENT else crc_checksum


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
    train: Sequence[Crop] = ()
    query: Sequence[Crop] = ()
    gallery: Sequence[Crop] = ()
    junk: int = 0
    distractors: int = 0
    unlabelled: int = 0
    """The number of images that were left out because their label is a placeholder, such as `unknown`."""
    official_counts: tuple[int, int, int] | None = None
    needs_split: bool = False
    """The source has no split of its own; until one is drawn, every crop stands in `train`."""
    drawn_queries: bool = False
    """The queries were picked from the test images, since the source names none."""
    same_camera: bool = False
    """Whether a match from the query's own camera counts."""
    min_gap: float = MIN_GAP
    """The seconds within which such a match still does not count, where the crops have times."""
    generated: bool = False
    notes: tuple[str, ...] = ()
    validation: frozenset[str] = frozenset()
    """The people of `train` whom the source itself sets aside for validation."""
    tracks: bool = False
    """Each identity in `train` is a track of one camera, and one person may have several."""
    tested_on_tracks: bool = False
    """The test identities are tracks, so a query is ranked only against its own camera's gallery."""
    numbered_apart: bool = False
    """Training and test number their people separately, so one label in both is two different people."""

    @property
    def crops(self) -> list[Crop]:
        return [*self.train, *self.query, *self.gallery]

    @property
    def labelled(self) -> bool:
        return all(crop.pid for crop in self.crops)

    def splits(self) -> dict[str, Sequence[Crop]]:
        return {name: getattr(self, name) for name in SPLITS}

    def parts(self) -> dict[str, Sequence[Crop]]:
        """Return the splits as a user sees them, with `validation` apart from `train`."""
        return {
            "train": [crop for crop in self.train if crop.pid not in self.validation],
            "validation": [crop for crop in self.train if crop.pid in self.validation],
            "query": self.query,
            "gallery": self.gallery,
        }

    def with_each_split(self, change: Callable[[Sequence[Crop]], Sequence[Crop]]) -> "Dataset":
        """Return a copy in which `change` has been applied to the crops of each split."""
        return replace(self, train=change(self.train), query=change(self.query), gallery=change(self.gallery))

    def noting(self, note: str) -> "Dataset":
        """Return a copy with one more note for the user."""
        return replace(self, notes=(*self.notes, note))

    def labels(self) -> "Labels":
        return labels_of(self.query, self.gallery, self.same_camera, self.min_gap, self.tested_on_tracks)


Reader = Callable[[], Dataset]


def far_apart(seconds: np.ndarray, moment: float, min_gap: float) -> np.ndarray:
    """Return a mask of the times that are at least `min_gap` from the moment, or are unknown (NaN)."""
    return ~(np.abs(seconds - moment) < min_gap - _CLOCK_ERROR)


class Footage(NamedTuple):
    """Holds the real camera and the time of each crop, since `Labels` may hold made-up cameras."""

    query_cameras: np.ndarray
    query_seconds: np.ndarray
    gallery_cameras: np.ndarray
    gallery_seconds: np.ndarray
    min_gap: float
    """A match from the query's camera that is nearer in time is left out."""
    within_camera: bool = False
    """Other cameras are left out, since any of their tracks may be the query's person."""


class Labels(NamedTuple):
    """Holds integer labels for scoring. A gallery item with the query's identity and camera is left out."""

    query_pids: np.ndarray
    query_camids: np.ndarray
    gallery_pids: np.ndarray
    gallery_camids: np.ndarray
    footage: Footage | None = None

    def people(self) -> Iterator[np.ndarray]:
        """Yield, for each query, the gallery's rows of the same identity."""
        by_person = np.argsort(self.gallery_pids, kind="stable")
        starts, ends = (
            np.searchsorted(self.gallery_pids[by_person], self.query_pids, side).tolist()
            for side in ("left", "right")
        )
        return (by_person[start:end] for start, end in zip(starts, ends, strict=True))

    def matches(self, query: int, person: np.ndarray) -> np.ndarray:
        """Return those of the person's gallery rows that count as matches of the query."""
        counts = self.gallery_camids[person] != self.query_camids[query]
        if seen := self.footage:
            counts &= (seen.gallery_cameras[person] != seen.query_cameras[query]) | far_apart(
                seen.gallery_seconds[person], seen.query_seconds[query], seen.min_gap
            )
        return person[counts]

    def negatives(self, queries: int | slice, rows: slice | np.ndarray = _ALL) -> np.ndarray:
        """Return a mask of the gallery rows that are negatives, for one query or for each of several."""
        wrong = np.not_equal.outer(self.query_pids[queries], self.gallery_pids[rows])
        if (seen := self.footage) and seen.within_camera:
            wrong &= np.equal.outer(seen.query_cameras[queries], seen.gallery_cameras[rows])
        return wrong

    def matched(self) -> np.ndarray:
        """Return a mask of the queries that have a valid match in the gallery."""
        return np.array([len(self.matches(*row)) > 0 for row in enumerate(self.people())], bool)

    def why_no_match(self) -> str | None:
        """Return the reason and the remedy if no query can be scored, and otherwise None."""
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
    """Return each crop's time, or NaN where it is not known."""
    return np.array([crop.seconds for crop in crops], np.float64)


def image_key(crop: Crop) -> tuple[str, str]:
    """Return a key that is the same for a person's image and for its copies."""
    return crop.pid, checksum(crop.path) or crop.path


def matchable_people(crops: Iterable[Crop]) -> list[str]:
    """Return the people who have two different images, in order of first appearance."""
    images = Counter(pid for pid, _ in dict.fromkeys(map(image_key, crops)))
    return [pid for pid, count in images.items() if count > 1]


def labels_of(
    query: Sequence[Crop],
    gallery: Sequence[Crop],
    same_camera: bool,
    min_gap: float = MIN_GAP,
    within_camera: bool = False,
) -> Labels:
    """Encode the identities, cameras and times of a test split for scoring."""
    crops, n = [*query, *gallery], len(query)
    pids = encode(crop.pid for crop in crops)
    # With each file as a camera of its own, only the query itself is left out.
    cameras = [crop.path if same_camera or not crop.camid else (crop.camid,) for crop in crops]
    # A copy of a query takes that query's camera, so an image is never its own match.
    images = [image_key(crop) for crop in crops]
    of_queries = dict(zip(images[:n], cameras[:n], strict=True))
    camids = encode(of_queries.get(image, camera) for image, camera in zip(images, cameras, strict=True))
    footage, timed = None, any(crop.seconds is not None for crop in crops)
    if timed or within_camera:
        views, seconds = encode(crop.camid for crop in crops), seconds_of(crops)
        gap = min_gap if timed else 0.0
        footage = Footage(views[:n], seconds[:n], views[n:], seconds[n:], gap, within_camera)
    return Labels(pids[:n], camids[:n], pids[n:], camids[n:], footage)


def in_order(crops: Iterable[Crop]) -> list[Crop]:
    """Sort crops in an order that does not depend on letter case, zero padding or the file system."""
    return sorted(
        crops,
        key=lambda c: (len(c.pid), c.pid, len(c.camid), c.camid, os.path.basename(c.path).lower(), c.path),
    )


def identities(crops: Iterable[Crop]) -> set[str]:
    return {crop.pid for crop in crops}


def from_parts(dataset: Dataset, parts: Mapping[str, Sequence[Crop]]) -> Dataset:
    """Return `dataset` with the crops of `parts`, whose keys are among the values of `SPLIT_WORDS`."""
    train, val, test, query, gallery = (
        in_order(parts.get(name, ())) for name in ("train", "val", "test", "query", "gallery")
    )
    if test and gallery:
        raise InputError(f"{dataset.root} has both a test split and a gallery. Call it query or gallery.")
    if test and query:
        gallery = test
    elif test:
        people = grouped(test, "pid").values()
        pick = _queries_of_track if dataset.tested_on_tracks else _queries
        picked = {crop for crops in people if len(crops) > 1 for crop in pick(crops)}
        query, gallery = [c for c in test if c in picked], [c for c in test if c not in picked]
        dataset = replace(dataset, drawn_queries=True).noting(
            "The test split names no queries, so some of each person's images query the others."
        )
    if shared := identities(train) & identities(val):
        dataset = dataset.noting(
            f"{len(shared):,} people are in both train and val, so val counts as part of train."
        )
    validation = frozenset(() if shared else identities(val))
    return replace(
        dataset, train=in_order([*train, *val]), query=query, gallery=gallery, validation=validation
    )


def is_placeholder(label: str) -> bool:
    """Return whether a label, such as `unknown` or `-1`, stands for anyone who was not identified."""
    return bool(_PLACEHOLDER.fullmatch(label))


def without_unlabelled(dataset: Dataset) -> Dataset:
    """Leave out and count the images whose person or track is a placeholder, since they show many people."""
    names = {(crop.pid, crop.pid.removeprefix(f"{crop.camid}/")) for crop in dataset.crops}
    if not (found := {pid: name for pid, name in names if is_placeholder(name)}):
        return dataset
    kept = dataset.with_each_split(lambda crops: [crop for crop in crops if crop.pid not in found])
    count = len(dataset.crops) - len(kept.crops)
    listing = " or ".join(f"'{name}'" for name in sorted(set(found.values()))[:5])
    if not kept.crops:
        raise InputError(
            f"{dataset.root}: every image is labelled {listing}. Label the people, or remove the labels."
        )
    return replace(kept, validation=dataset.validation.difference(found), unlabelled=count).noting(
        f"{count:,} images labelled {listing} are left out as unlabelled. "
        "If such a label is one person, give that person another name."
    )


def _canonical(label: str) -> str:
    """Strip a label of case, a final stop, and the zeros that spreadsheets add to numbers or take away."""
    text = unicodedata.normalize("NFKC", label).casefold().rstrip(".")
    return re.sub(r"(?<![\d.,])0+(?=\d)|(?<=\d)[.,]0+$", "", text)


def _seen_together(crops: Iterable[Crop]) -> bool:
    """Return whether two identities appear in one frame, which proves that they are two people."""
    first: dict[object, Crop] = {}
    for crop in crops:
        moment = crop.seconds if crop.frame is None else crop.frame
        frame = split_box(crop.path)[0] if moment is None else (crop.camid, moment)
        other = first.setdefault(frame, crop)
        if other.pid != crop.pid and other.path != crop.path:
            return True
    return False


def with_one_spelling(dataset: Dataset, field: str) -> Dataset:
    """Merge the values of `pid` or `camid` that differ only in spelling, such as `0001` and `1`."""
    crops = dataset.crops
    spellings: dict[str, list[str]] = {}
    for label in sorted({getattr(crop, field) for crop in crops}, key=lambda label: (len(label), label)):
        camera, _, name = label.rpartition("/") if dataset.tracks and field == "pid" else ("", "", label)
        spellings.setdefault(f"{camera}/{_canonical(name)}", []).append(label)
    groups = [labels for labels in spellings.values() if len(labels) > 1]
    if not groups:
        return dataset
    people = grouped(crops, "pid")
    for labels in groups:
        pair = f"'{labels[0]}' and '{labels[1]}'"
        if field == "camid" and dataset.tracks:  # each camera numbers its own tracks
            return dataset.noting(f"The cameras {pair} look alike. If they are one, spell it one way.")
        # One pair in the same frame shows that this data uses spelling to tell people apart.
        if field == "pid" and _seen_together(crop for label in labels for crop in people[label]):
            return dataset.noting(f"{pair} share a frame, so labels that look alike are different people.")
    joined = {label: labels[0] for labels in groups for label in labels}

    def respelt(crop: Crop) -> Crop:
        label = joined.get(getattr(crop, field), getattr(crop, field))
        return crop._replace(pid=label) if field == "pid" else crop._replace(camid=label)

    validation = frozenset(respelt(crop).pid for crop in dataset.parts()["validation"])
    dataset = dataset.with_each_split(lambda crops: in_order(map(respelt, crops)))
    return replace(dataset, validation=validation).noting(
        f"{len(groups):,} {'identities' if field == 'pid' else 'cameras'} are spelt in several ways, such as "
        f"'{groups[0][0]}' and '{groups[0][1]}'. Each counts as one."
    )


def _shuffled(names: Iterable[str], seed: int) -> list[str]:
    """Shuffle names by their hashes, so that adding a name does not reorder the others."""
    return sorted(names, key=lambda n: hashlib.sha256(f"{seed}/{n}".encode(errors="replace")).digest())


def grouped(crops: Iterable[Crop], field: str) -> dict[str, list[Crop]]:
    groups: dict[str, list[Crop]] = {}
    for crop in crops:
        groups.setdefault(getattr(crop, field), []).append(crop)
    return groups


def dominant_person(crops: Sequence[Crop]) -> tuple[str, float] | None:
    """Return the person who has over half of the crops and over twice as many as the next, with the share."""
    largest = Counter(crop.pid for crop in crops).most_common(2)
    if len(largest) < 2 or largest[0][1] <= max(len(crops) / 2, 2 * largest[1][1]):
        return None
    return largest[0][0], largest[0][1] / len(crops)


def with_balanced_queries(dataset: Dataset) -> Dataset:
    """Move drawn queries to the gallery, until no person has enough of them to decide the scores.

    A person keeps twice the median person's queries, or in a large test about a twentieth of all.
    """
    if not (dataset.drawn_queries and dataset.query) or dataset.tested_on_tracks:
        return dataset
    people = grouped(dataset.query, "pid").values()
    most = median_low(map(len, people)) * max(2, len(people) // 20)
    kept = {crops[n * len(crops) // most] for crops in people for n in range(most)}
    return replace(
        dataset,
        query=[crop for crop in dataset.query if crop in kept],
        gallery=in_order([*dataset.gallery, *(crop for crop in dataset.query if crop not in kept)]),
    )


def with_drawn_split(
    dataset: Dataset, test_share: float, seed: int, version: DataVersion = DataVersion.CURRENT
) -> Dataset:
    """Move `test_share` of the people out of `train`, from those that can be matched."""
    if dataset.tracks:
        return _with_drawn_tracks(dataset, test_share, seed)
    people = grouped(dataset.parts()["train"], "pid")
    eligible = [pid for pid, crops in people.items() if len(grouped(crops, "camid")) > 1]
    if dataset.same_camera or not eligible:
        eligible = [pid for pid, crops in people.items() if len(crops) > 1]
    count = max(2 if len(people) >= 4 else 1, round(test_share * len(people)))
    order = _shuffled(eligible, seed)
    if version is DataVersion.CURRENT and (dominant := dominant_person(dataset.train)):
        order.sort(key=lambda pid: pid == dominant[0])  # drawn last, or they would fill the gallery
    tested = set(order[:count])
    queries = {crop for pid in tested for crop in _queries(people[pid])}
    if tested:
        dataset = dataset.noting(
            f"The data has no test split, so one was drawn: {len(tested):,} of its {len(people):,} people "
            f"are held out for the test (data.test_share={test_share}, data.split_seed={seed})."
        )
    return _with_tested(dataset, tested, queries)


def _with_drawn_tracks(dataset: Dataset, test_share: float, seed: int) -> Dataset:
    """Draw test tracks in each camera, always by the default gap, so the split does not depend on the gap."""
    tracks = grouped(dataset.parts()["train"], "pid")
    tested: set[str] = set()
    for crops in grouped(dataset.parts()["train"], "camid").values():
        names = identities(crops)
        eligible = [name for name in names if _queries_of_track(tracks[name], beyond_gap=True)]
        if len(eligible) < 2:
            eligible = [name for name in names if len(tracks[name]) > 1]
        if len(names) >= TRACKS_PER_CAMERA and len(eligible) >= 2:
            tested.update(_shuffled(eligible, seed)[: max(2, round(test_share * len(names)))])
    if tested:
        dataset = dataset.noting(
            f"The data has no test split, so one was drawn: {len(tested):,} of its {len(tracks):,} tracks "
            f"are held out for the test (data.test_share={test_share}, data.split_seed={seed}). "
            "Their people may have other tracks in training, which raises the scores."
        )
    queries = {crop for name in tested for crop in _queries_of_track(tracks[name])}
    return _with_tested(replace(dataset, tested_on_tracks=True), tested, queries)


def _queries_of_track(crops: Sequence[Crop], beyond_gap: bool = False) -> Sequence[Crop]:
    """Pick queries along a track, each of which has a match at least `MIN_GAP` seconds away.

    If there are none, return the track's first crop, or with `beyond_gap` an empty list.
    """
    timeline = sorted(crops, key=lambda crop: (crop.seconds or 0, crop.frame or 0))
    step = max(4, math.ceil(len(crops) / _QUERIES_PER_TRACK))
    spread = timeline[:-1:step]
    others = seconds_of(crop for crop in timeline if crop not in spread)
    times = zip(spread, seconds_of(spread), strict=True)
    queries = [crop for crop, moment in times if far_apart(others, moment, MIN_GAP).any()]
    return queries if queries or beyond_gap else spread[:1]


def _with_tested(dataset: Dataset, tested: set[str], queries: set[Crop]) -> Dataset:
    return replace(
        dataset,
        needs_split=True,
        drawn_queries=True,
        train=[crop for crop in dataset.train if crop.pid not in tested],
        query=[crop for crop in dataset.train if crop in queries],
        gallery=[crop for crop in dataset.train if crop.pid in tested and crop not in queries],
    )


def _queries(crops: Sequence[Crop]) -> Sequence[Crop]:
    """Pick a person's queries: one from each camera with two images, or a quarter if there is one camera."""
    views = grouped(crops, "camid").values()
    if len(views) == 1:
        return crops[::4]
    return [view[0] for view in views if len(view) > 1] or crops[:1]
