"""Readers for the folders in which people keep their own crops."""

from functools import partial
from pathlib import Path

from reid_nas.data.dataset import Crop, Dataset, Reader, in_order
from reid_nas.data.folders import (
    CAMERA_NAME,
    SPLIT_NAME,
    crops_by_folder,
    crops_of_splits,
    images_in,
    instead_of_people,
    subfolders,
)
from reid_nas.data.listing import find_images
from reid_nas.data.names import is_named, parse_name
from reid_nas.data.split import SPLIT_WORDS, from_parts
from reid_nas.system.errors import InputError


def recognise_people(folder: Path) -> Reader | None:
    """A reader, if the sub-folders of `folder` are people, or splits or cameras that hold people."""
    inside = subfolders(folder)
    splits = [path for path in inside if SPLIT_NAME.fullmatch(path.name) and find_images(path)]
    if len(splits) > 1:
        return partial(_read_splits, folder, splits)
    if len(inside) > 1 and instead_of_people(inside) == "cameras" and find_images(folder):
        return partial(_read_people, folder)
    return partial(_read_people, folder) if sum(map(_shows_a_person, inside)) >= 2 else None


def recognise_flat(folder: Path) -> Reader | None:
    """A reader, if `folder` itself holds crops whose names give the identity."""
    return partial(_read_flat, folder) if any(map(is_named, images_in(folder))) else None


def _shows_a_person(folder: Path) -> bool:
    return bool(images_in(folder)) or any(
        CAMERA_NAME.fullmatch(camera.name) and images_in(camera) for camera in subfolders(folder)
    )


def _read_splits(folder: Path, splits: list[Path]) -> Dataset:
    parts = [SPLIT_WORDS.get(path.name.lower(), "") for path in splits]
    if len(set(parts)) < len(parts) or not set(parts) <= {"train", "val", "test"}:
        raise InputError(
            f"{folder} has the folders {', '.join(path.name for path in splits)}, which are not people and "
            "fit no known layout. Name them train, query and gallery, or train, val and test, "
            "or list the images in a manifest."
        )
    crops, junk = crops_of_splits([[path] for path in splits])
    notes = [
        f"The folder '{path.name}' is not a split, and is left out."
        for path in subfolders(folder)
        if path not in splits and find_images(path)
    ]
    if loose := images_in(folder):
        notes.append(f"{len(loose):,} images lie in no split's folder, and are left out.")
    empty = Dataset(folder.name, folder, "a folder per split", [], [], [], junk=junk, notes=tuple(notes))
    return from_parts(empty, dict(zip(parts, crops, strict=True)))


def _read_flat(folder: Path) -> Dataset:
    (crops,), junk = crops_of_splits([[folder]])
    return Dataset(folder.name, folder, "named crops", in_order(crops), [], [], junk=junk, needs_split=True)


def _read_people(folder: Path) -> Dataset:
    if instead_of_people(subfolders(folder)) and all(map(is_named, find_images(folder))):
        return _read_flat(folder)
    crops = in_order(crops_by_folder(folder))
    return Dataset(
        folder.name, folder, "a folder per person", crops, [], [], needs_split=True, notes=_doubts(crops)
    )


def _doubts(crops: list[Crop]) -> tuple[str, ...]:
    """Signs that a folder is not one person."""
    named: dict[str, set[str]] = {crop.pid: set() for crop in crops}
    for crop in crops:
        if is_named(crop.path):
            named[crop.pid].add(parse_name(crop.path).pid)
    found = [f"The folder '{pid}' is taken for a person." for pid in named if SPLIT_NAME.fullmatch(pid)]
    if mixed := [pid for pid, people in named.items() if len(people) > 1]:
        found.append(
            f"Each folder is taken for one person, but in {len(mixed)} of them, such as '{mixed[0]}', the "
            "file names give several. If the names are right, put all the images in one folder."
        )
    return tuple(found)
