"""What can be known about a dataset before any training."""

import hashlib
import os
import unicodedata
import zlib
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from reid_nas.data.dataset import Crop, Dataset, identities, labels_of
from reid_nas.data.images import find_images, in_parallel, read_bytes, read_image
from reid_nas.system.errors import InputError
from reid_nas.system.files import cache_folder
from reid_nas.system.progress import log


def content_digest(paths: Sequence[str]) -> str:
    """Changes with any file's content, but not when the files are copied to another place."""
    digest = hashlib.sha256()
    for path in paths:
        try:
            raw = read_bytes(path)
        except InputError:
            raw = b""
        digest.update(f"{len(raw)}:{zlib.crc32(raw)},".encode())
    return digest.hexdigest()[:32]


def _fault(path: str) -> str | None:
    try:
        read_image(path)
    except InputError as error:
        return str(error)
    return None


def find_unreadable(paths: Sequence[str]) -> dict[str, str]:
    """Each file that is not an image, with the reason. Content that passed once is not decoded again."""
    passed = cache_folder("checked") / content_digest(paths)
    if passed.exists():
        return {}
    faults = {path: fault for path, fault in zip(paths, in_parallel(_fault, paths), strict=True) if fault}
    if not faults:
        passed.touch()
    return faults


def _unreadable_in(dataset: Dataset) -> dict[str, str]:
    faults: dict[str, str] = {}
    for crops in dataset.splits().values():
        faults |= find_unreadable([crop.path for crop in crops])
    return faults


def accept_unreadable(faults: dict[str, str], skip: bool) -> None:
    """Name every fault: as a warning if they are to be skipped, and otherwise as an error."""
    listing = f"{len(faults)} of the files cannot be read:" + "".join(f"\n  {f}" for f in faults.values())
    if faults and not skip:
        raise InputError(f"{listing}\nReplace or remove them, or skip them with data.skip_unreadable=true.")
    if faults:
        log.warning(f"{listing}\nThey are skipped.")


def without_unreadable(dataset: Dataset, skip: bool) -> Dataset:
    faults = _unreadable_in(dataset)
    accept_unreadable(faults, skip)
    train, query, gallery = (
        [c for c in crops if c.path not in faults] for crops in dataset.splits().values()
    )
    return replace(dataset, train=train, query=query, gallery=gallery)


def why_unscorable(dataset: Dataset) -> str | None:
    if not dataset.query or not dataset.gallery:
        if dataset.needs_split:
            return "nobody has two images, so no query can have a match. Add images."
        return f"the {'gallery' if dataset.query else 'query'} split has no images. Add some."
    return labels_of(dataset.query, dataset.gallery, dataset.same_camera).why_no_match()


def require_scorable(dataset: Dataset) -> None:
    if reason := why_unscorable(dataset):
        raise InputError(f"{dataset.root}: {reason}")


def concerns(dataset: Dataset) -> list[str]:
    """What does not stop a run, but bears on its scores."""
    found = []
    unmatched = int((~labels_of(dataset.query, dataset.gallery, dataset.same_camera).matched()).sum())
    if unmatched:
        found.append(f"{unmatched} of {len(dataset.query)} queries have no match, and are not scored.")
    if len(identities(dataset.gallery)) == 1:
        found.append("The gallery shows only one person, so any model scores 100%.")
    if shared := sorted(identities(dataset.train) & identities(dataset.query)):
        found.append(
            f"{len(shared)} identities are in both training and test, which inflates the scores: "
            + ", ".join(shared[:10])
        )
    for (split, crops), official in zip(
        dataset.splits().items(), dataset.official_counts or (), strict=False
    ):
        if len(crops) != official:
            found.append(
                f"{split} has {len(crops):,} images; the official {dataset.layout} has {official:,}."
            )
    return found + _lookalikes(dataset)


def _lookalikes(dataset: Dataset) -> list[str]:
    """Labels are any text, so a slip in typing one makes another person or camera."""
    found = []
    for field in ("pid", "camid"):
        first: dict[str, str] = {}
        for label in dict.fromkeys(
            getattr(crop, field) for crops in dataset.splits().values() for crop in crops
        ):
            other = first.setdefault(unicodedata.normalize("NFKC", label).casefold().rstrip("."), label)
            if other != label:
                found.append(
                    f"The {field} values '{other}' and '{label}' look alike, but count as different."
                )
    return found[:10]


def _counts(crops: Sequence[Crop]) -> dict[str, int]:
    cameras = {crop.camid for crop in crops if crop.camid}
    return {"images": len(crops), "identities": len(identities(crops)), "cameras": len(cameras)}


def describe(dataset: Dataset) -> dict[str, Any]:
    return {
        "name": dataset.name,
        "path": str(dataset.root),
        "layout": dataset.layout,
        "generated": dataset.generated,
        **{split: _counts(crops) for split, crops in dataset.splits().items()},
        "junk": dataset.junk,
        "distractors": dataset.distractors,
    }


def inspect(dataset: Dataset) -> dict[str, Any]:
    """What was found and what is wrong with it, without stopping at a fault."""
    faults = _unreadable_in(dataset)
    problems = [*faults.values(), *filter(None, [why_unscorable(dataset)]), *concerns(dataset)]
    return describe(dataset) | {
        "unreadable": list(faults),
        "problems": problems,
        "notes": list(dataset.notes),
    }


def readable_images(locations: Sequence[Path], skip_unreadable: bool) -> list[str]:
    paths = [
        path for place in locations for path in (find_images(place) if os.path.isdir(place) else [str(place)])
    ]
    faults = find_unreadable(paths)
    accept_unreadable(faults, skip_unreadable)
    if len(faults) == len(set(paths)):
        raise InputError(f"There are no images in {', '.join(map(str, locations))}. Check the path.")
    return [path for path in paths if path not in faults]
