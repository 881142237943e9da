"""What can be known about a dataset before any training."""

import os
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from reid_nas.data.dataset import MIN_GAP, TRACKS_PER_CAMERA, Crop, Dataset, identities
from reid_nas.data.files import checksum, content_digest, find_images, sampled
from reid_nas.data.folders import instead_of_people, is_named, parse_name
from reid_nas.data.images import DeepPath, at_depth, deep_peak, in_parallel
from reid_nas.system.errors import InputError
from reid_nas.system.files import cache_folder, write_text
from reid_nas.system.progress import log


def _peak_or_fault(path: str) -> int | str:
    try:
        return deep_peak(path)
    except InputError as error:
        return str(error)


def _read_through(*groups: Sequence[str]) -> tuple[dict[str, str], int]:
    """Return each file's fault, and the largest `deep_peak`. A group that passed is not read again."""
    faults, peaks = dict[str, str](), [0]
    for paths in groups:
        passed = cache_folder("checked") / f"{content_digest(paths)}.peak"
        if passed.exists():
            peaks.append(int(passed.read_text()))
            continue
        paths = sorted(paths)  # the boxes of a frame together
        found = list(in_parallel(_peak_or_fault, paths))
        own = {path: fault for path, fault in zip(paths, found, strict=True) if isinstance(fault, str)}
        peaks.append(max((peak for peak in found if isinstance(peak, int)), default=0))
        faults |= own
        if not own:
            write_text(passed, str(peaks[-1]))
    return faults, max(peaks)


def _read_splits(dataset: Dataset, every_file: bool) -> tuple[dict[str, str], int]:
    splits = ([crop.path for crop in crops] for crops in dataset.splits().values())
    return _read_through(*(splits if every_file else map(sampled, splits)))


def _accept_unreadable(faults: dict[str, str], skip: bool) -> None:
    """Name every fault: as a warning if they are to be skipped, and otherwise as an error."""
    listing = f"{len(faults)} of the files cannot be read:" + "".join(f"\n  {f}" for f in faults.values())
    if faults and not skip:
        raise InputError(f"{listing}\nReplace or remove them, or skip them with data.skip_unreadable=true.")
    if faults:
        log.warning(f"{listing}\nThey are skipped.")


def _training_on(dataset: Dataset, train: Sequence[Crop]) -> Dataset:
    return replace(dataset, train=train, validation=dataset.validation & identities(train))


def without_unreadable(dataset: Dataset, skip: bool) -> Dataset:
    """Check the files, and give them one depth. Without `skip`, a large split is checked by a sample."""
    faults, peak = _read_splits(dataset, every_file=skip)
    _accept_unreadable(faults, skip)
    if faults:
        dataset = dataset.noting(f"{len(faults):,} unreadable files are left out, such as {min(faults)}.")
    elif not peak:
        return dataset
    train, query, gallery = (
        [Crop(at_depth(crop.path, peak), *crop[1:]) for crop in crops if crop.path not in faults]
        for crops in dataset.splits().values()
    )
    return replace(_training_on(dataset, train), query=query, gallery=gallery)


def _test_images_in(train: Iterable[Crop], dataset: Dataset) -> set[Crop]:
    """The crops of `train` that have the bytes of one of the dataset's test images."""
    tested = {checksum(crop.path) for crop in (*dataset.query, *dataset.gallery)} - {None}
    return {crop for crop in train if checksum(crop.path) in tested} if tested else set()


def without_test_images(source: Dataset, scored: Iterable[Dataset]) -> Dataset:
    """Leave out of training whatever one of the `scored` datasets tests."""
    for dataset in scored:
        if leaked := _test_images_in(source.train, dataset):
            whose = "" if dataset.name == source.name else f" of {dataset.name}"
            source = _training_on(source, [crop for crop in source.train if crop not in leaked]).noting(
                f"{len(leaked):,} training images are also test images{whose}, and are left out of training."
            )
    return source


def why_unscorable(dataset: Dataset, min_gap: float = MIN_GAP) -> str | None:
    if not dataset.query or not dataset.gallery:
        if dataset.needs_split and dataset.tracks:
            return (
                f"a split needs a camera with {TRACKS_PER_CAMERA} tracks, two of which have several crops. "
                "Add more footage."
            )
        if dataset.needs_split:
            return "nobody has a second image, so no query can have a match. Add images."
        return f"the {'gallery' if dataset.query else 'query'} split has no images. Add some."
    if reason := dataset.labels(min_gap).why_no_match():
        if _queries_in_gallery(dataset)[0]:
            return "no query has a match but a duplicate of itself. Add other images of those people."
        return reason
    if len(identities(dataset.gallery)) == 1:
        remedy = "Add other people to it."
        if dataset.needs_split:
            people = sorted(identities([*dataset.train, *dataset.gallery]))
            remedy = (
                f"A split needs four people, two of whom can be matched. The data has {len(people):,} "
                f"({', '.join(people[:5])}): if those are not people, list the images in a CSV manifest."
            )
        return f"the gallery shows only one person, so any model would score 100%. {remedy}"
    return None


def require_scorable(dataset: Dataset, min_gap: float = MIN_GAP) -> None:
    if reason := why_unscorable(dataset, min_gap):
        raise InputError(f"{dataset.root}: {reason}")


def concerns(dataset: Dataset, min_gap: float = MIN_GAP) -> list[str]:
    """What does not stop a run, but bears on its scores."""
    matching, mislabelled = _queries_in_gallery(dataset)
    shared = [] if dataset.numbered_apart else sorted(identities(dataset.train) & identities(dataset.query))
    unmatched, examples = int((~dataset.labels(min_gap).matched()).sum()), ", ".join(shared[:10])
    leaked = len(_test_images_in(dataset.train, dataset))
    counts = {
        f"of {len(dataset.query):,} queries have no match, and are not scored.": unmatched,
        f"identities are in both training and test, which inflates the scores: {examples}": len(shared),
        "queries have a duplicate in the gallery, which does not count as their match.": matching,
        "queries have a duplicate in the gallery under another identity. Check the labels.": mislabelled,
        "training images are also test images, so a model that was trained on them scores too high.": leaked,
    }
    found = [f"{count:,} {text}" for text, count in counts.items() if count]
    for (split, crops), official in zip(
        dataset.splits().items(), dataset.official_counts or (), strict=False
    ):
        if len(crops) != official:
            found.append(
                f"{split} has {len(crops):,} images; the official {dataset.layout} has {official:,}."
            )
    if dataset.labelled and not dataset.tracks:  # a track is as long as its person stayed
        found += _imbalance(dataset.train) + _overruled_folders(dataset)
    return found


def _queries_in_gallery(dataset: Dataset) -> tuple[int, int]:
    """Queries with a copy in the gallery: as a match by its labels, and as another person."""
    copies: dict[str | None, list[Crop]] = {}
    for crop in dataset.gallery:
        copies.setdefault(checksum(crop.path), []).append(crop)
    copies.pop(None, None)
    matching = mislabelled = 0
    for query in dataset.query:
        found = copies.get(checksum(query.path), [])
        # The public sets keep their queries in the gallery too, under labels that leave them out.
        field = "path" if dataset.same_camera or not query.camid else "camid"
        matching += any(c.pid == query.pid and getattr(c, field) != getattr(query, field) for c in found)
        mislabelled += any(copy.pid != query.pid for copy in found)
    return matching, mislabelled


def _overruled_folders(dataset: Dataset) -> list[str]:
    """Names like 0001_c2 give the person, even where they were meant as a shot in a person's folder."""
    places = {(os.path.dirname(crop.path), crop.pid) for crop in dataset.train}
    folders = [Path(folder) for folder in {folder for folder, _ in places}]
    if dataset.root.is_dir() and 1 < len(folders) < len(places) and not instead_of_people(folders):
        first = dataset.train[0]
        if is_named(first.path) and parse_name(first.path).pid == first.pid != Path(first.path).parent.name:
            return [
                f"The file names give the people, and {len(folders):,} folders like '{min(folders).name}' "
                "are ignored. If each folder is a person, list the images in a CSV manifest."
            ]
    return []


def _imbalance(train: Sequence[Crop]) -> list[str]:
    largest = Counter(crop.pid for crop in train).most_common(2)
    if largest and largest[0][1] == 1:
        return ["Nobody in training has a second image, so nothing shows what stays the same in a person."]
    if len(largest) < 2 or largest[0][1] <= max(len(train) / 2, 2 * largest[1][1]):
        return []
    pid, count = largest[0]
    return [f"'{pid}' has {count / len(train):.0%} of the training images. Check that it is one person."]


def _counts(crops: Sequence[Crop]) -> dict[str, int]:
    cameras = {crop.camid for crop in crops if crop.camid}
    return {"images": len(crops), "identities": len(identities(crops) - {""}), "cameras": len(cameras)}


def describe(dataset: Dataset) -> dict[str, Any]:
    return {
        "name": dataset.name,
        "path": str(dataset.root),
        "layout": dataset.layout,
        "generated": dataset.generated,
        "labelled": dataset.labelled,
        "tracks": dataset.tracks,
        **{split: _counts(crops) for split, crops in dataset.parts().items()},
        "junk": dataset.junk,
        "distractors": dataset.distractors,
    }


def inspect(dataset: Dataset) -> dict[str, Any]:
    """What was found and what is wrong with it, without stopping at a fault."""
    dataset = without_test_images(dataset, [dataset])
    faults, doubts = _read_splits(dataset, every_file=True)[0], concerns(dataset)
    refusal = why_unscorable(dataset) if dataset.labelled else None
    problems = [*faults.values(), *filter(None, [refusal]), *doubts]
    return describe(dataset) | {
        "unreadable": list(faults),
        "problems": problems,
        "notes": list(dataset.notes),
        "warnings": [*dataset.notes, *doubts],
    }


def readable_images(locations: Sequence[Path], skip_unreadable: bool) -> list[str]:
    paths = [
        path for place in locations for path in (find_images(place) if os.path.isdir(place) else [str(place)])
    ]
    faults, peak = _read_through(paths)
    _accept_unreadable(faults, skip_unreadable)
    if len(faults) == len(set(paths)):
        raise InputError(f"There are no images in {', '.join(map(str, locations))}. Check the path.")
    return [at_depth(path, peak) for path in paths if path not in faults]


def at_depth_of(gallery_path: str, query_path: str) -> str:
    """Return the query's path, to be read at the depth of its gallery, if that holds it."""
    white = 2**gallery_path.bits - 1 if isinstance(gallery_path, DeepPath) else 0
    return at_depth(query_path, max(white, deep_peak(query_path)))
