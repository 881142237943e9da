"""Check a dataset before any training: its files, its labels, and whether it can be scored."""

import json
import os
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from reid_nas.data.dataset import (
    DISTRACTOR,
    TRACKS_PER_CAMERA,
    Crop,
    Dataset,
    DataVersion,
    dominant_person,
    identities,
)
from reid_nas.data.files import Checksum, checksum, content_digest, find_images, sampled
from reid_nas.data.folders import instead_of_people, is_named, parse_name
from reid_nas.data.images import in_parallel, read_extent
from reid_nas.data.levels import Extent, Levels, choose_levels, joined, marked_levels, with_levels
from reid_nas.system.errors import InputError
from reid_nas.system.files import cache_folder, write_json
from reid_nas.system.progress import log


def _extent_or_fault(path: str) -> Extent | str | None:
    try:
        return read_extent(path)
    except InputError as error:
        return str(error)


def _check_files(*groups: Sequence[str]) -> tuple[dict[str, str], Extent | None]:
    """Decode the files, and return the fault of each unreadable one and the extent of the 16-bit ones.

    The result for a group without faults is cached by its content, so it is not decoded again.
    """
    faults, extents = dict[str, str](), list[Extent | None]()
    for paths in groups:
        passed = cache_folder("checked") / f"{content_digest(paths)}.json"
        if passed.exists():
            stored = json.loads(passed.read_text())
            extents.append(stored and Extent(*stored))
            continue
        paths = sorted(paths)  # keeps a frame's boxes together, so that it is decoded once
        found = list(in_parallel(_extent_or_fault, paths))
        own = {path: fault for path, fault in zip(paths, found, strict=True) if isinstance(fault, str)}
        extents.append(joined(extent for extent in found if isinstance(extent, Extent)))
        faults |= own
        if not own:
            write_json(passed, extents[-1])
    return faults, joined(extents)


def _check_splits(dataset: Dataset, every_file: bool) -> tuple[dict[str, str], Extent | None]:
    splits = ([crop.path for crop in crops] for crops in dataset.splits().values())
    return _check_files(*(splits if every_file else map(sampled, splits)))


def _report_unreadable(faults: dict[str, str], skip: bool) -> None:
    """List every unreadable file, in a warning if they are to be skipped, and otherwise in an error."""
    listing = f"{len(faults)} of the files cannot be read:" + "".join(f"\n  {f}" for f in faults.values())
    if faults and not skip:
        raise InputError(f"{listing}\nReplace or remove them, or skip them with data.skip_unreadable=true.")
    if faults:
        log.warning(f"{listing}\nThey are skipped.")


def _training_on(dataset: Dataset, train: Sequence[Crop]) -> Dataset:
    return replace(dataset, train=train, validation=dataset.validation & identities(train))


def without_unreadable(
    dataset: Dataset, skip: bool, preferred: Levels | None = None, version: DataVersion = DataVersion.CURRENT
) -> Dataset:
    """Refuse unreadable files, or with `skip` leave them out, and mark 16-bit files with their levels.

    The `preferred` levels are used if they fit. Without `skip`, only a sample of a large split is checked.
    """
    faults, extent = _check_splits(dataset, every_file=skip)
    _report_unreadable(faults, skip)
    if faults:
        dataset = dataset.noting(f"{len(faults):,} unreadable files are left out, such as {min(faults)}.")
        dataset = dataset.with_each_split(lambda crops: [crop for crop in crops if crop.path not in faults])
        dataset = _training_on(dataset, dataset.train)
    if not extent:
        return dataset
    levels = (
        choose_levels(extent.levels(), preferred) if version is DataVersion.CURRENT else extent.by_depth()
    )
    return dataset.with_each_split(
        lambda crops: [crop._replace(path=with_levels(crop.path, levels)) for crop in crops]
    )


def _test_images_in(train: Iterable[Crop], dataset: Dataset, checksum: Checksum = checksum) -> set[Crop]:
    """Return the crops of `train` that have the bytes of one of the dataset's test images."""
    tested = {checksum(crop.path) for crop in (*dataset.query, *dataset.gallery)} - {None}
    return {crop for crop in train if checksum(crop.path) in tested} if tested else set()


def without_test_images(source: Dataset, scored: Iterable[Dataset], checksum: Checksum = checksum) -> Dataset:
    """Remove from the training split every image that is a test image of one of the `scored` datasets."""
    for dataset in scored:
        if leaked := _test_images_in(source.train, dataset, checksum):
            whose = "" if dataset.name == source.name else f" of {dataset.name}"
            source = _training_on(source, [crop for crop in source.train if crop not in leaked]).noting(
                f"{len(leaked):,} training images are also test images{whose}, and are left out of training."
            )
    return source


def why_unscorable(dataset: Dataset) -> str | None:
    """Return the reason and the remedy if the test split gives no meaningful score, and otherwise None."""
    if not dataset.query or not dataset.gallery:
        if dataset.needs_split and dataset.tracks:
            return (
                f"a split needs a camera with {TRACKS_PER_CAMERA} tracks, two of which have several crops. "
                "Add more footage."
            )
        if dataset.needs_split:
            return "nobody has a second image, so no query can have a match. Add images."
        return f"the {'gallery' if dataset.query else 'query'} split has no images. Add some."
    if reason := dataset.labels().why_no_match():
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


def require_scorable(dataset: Dataset) -> None:
    if reason := why_unscorable(dataset):
        raise InputError(f"{dataset.root}: {reason}")


def concerns(dataset: Dataset) -> list[str]:
    """List the problems that do not stop a run, but affect its scores."""
    matching, mislabelled = _queries_in_gallery(dataset)
    shared = [] if dataset.numbered_apart else sorted(identities(dataset.train) & identities(dataset.query))
    examples = ", ".join(shared[:10])
    unmatched = int((~dataset.labels().matched()).sum())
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
        found += _imbalance(dataset) + _ignored_folders(dataset)
    return found


def _queries_in_gallery(dataset: Dataset) -> tuple[int, int]:
    """Count the queries with a duplicate in the gallery: those labelled as a match, and those mislabelled."""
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


def _ignored_folders(dataset: Dataset) -> list[str]:
    """Warn if names like 0001_c2 give the person, although each folder may have been meant as one."""
    places = {(os.path.dirname(crop.path), crop.pid) for crop in dataset.train}
    folders = list({Path(folder) for folder, _ in places})
    if dataset.root.is_dir() and 1 < len(folders) < len(places) and not instead_of_people(folders):
        first = dataset.train[0]
        if is_named(first.path) and parse_name(first.path).pid == first.pid != Path(first.path).parent.name:
            return [
                f"The file names give the people, and {len(folders):,} folders like '{min(folders).name}' "
                "are ignored. If each folder is a person, list the images in a CSV manifest."
            ]
    return []


def _imbalance(dataset: Dataset) -> list[str]:
    """Warn of a person who has most of the images or queries, and of training with one image per person."""
    found = []
    if dataset.train and len(identities(dataset.train)) == len(dataset.train):
        found.append(
            "Nobody in training has a second image, so nothing shows what stays the same in a person."
        )
    people = [crop for crop in dataset.crops if not (dataset.distractors and crop.pid == DISTRACTOR)]
    decides = dominant_person(dataset.query)
    for crops, what in ((people, "images"), (dataset.train, "training images")):
        if dominant := dominant_person(crops):
            effect = "" if decides else " That person does not decide the scores."
            found.append(
                f"'{dominant[0]}' has {dominant[1]:.0%} of the {what}.{effect} Check that this is one person."
            )
            break
    if decides:
        found.append(
            f"'{decides[0]}' has {decides[1]:.0%} of the queries, and so decides the scores. To have "
            "balanced queries drawn, join the queries and the gallery into one split called test."
        )
    return found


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
        "unlabelled": dataset.unlabelled,
    }


def inspect(dataset: Dataset) -> dict[str, Any]:
    """Report what was found and what is wrong with it, without stopping at a fault."""
    dataset = without_test_images(dataset, [dataset])
    faults, _ = _check_splits(dataset, every_file=True)
    warnings = concerns(dataset)
    refusal = why_unscorable(dataset) if dataset.labelled else None
    problems = [*faults.values(), *filter(None, [refusal]), *warnings]
    return describe(dataset) | {
        "unreadable": list(faults),
        "problems": problems,
        "notes": list(dataset.notes),
        "warnings": [*dataset.notes, *warnings],
    }


def readable_images(locations: Sequence[Path], skip_unreadable: bool) -> list[str]:
    """List and check the given images and those in the given folders. 16-bit ones share their levels."""
    paths = [
        path for place in locations for path in (find_images(place) if os.path.isdir(place) else [str(place)])
    ]
    faults, extent = _check_files(paths)
    _report_unreadable(faults, skip_unreadable)
    if len(faults) == len(set(paths)):
        raise InputError(f"There are no images in {', '.join(map(str, locations))}. Check the path.")
    levels = extent.levels() if extent else None
    return [with_levels(path, levels) for path in paths if path not in faults]


def at_depth_of(gallery_path: str, query_path: str) -> str:
    """Mark a 16-bit query with its gallery's levels, or with its own if the gallery's would clip it."""
    if not (extent := read_extent(query_path)):
        return query_path
    levels, used = marked_levels(gallery_path), Levels(extent.low, extent.high)
    return with_levels(
        query_path, levels if levels and used.overlap(levels) >= used.span / 2 else extent.levels()
    )
