"""Read users' own folders of crops, which are labelled by file names or by sub-folders."""

import os
import re
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from reid_nas.data.dataset import JUNK, SPLIT_WORDS, Crop, Dataset, Reader, from_parts, in_order
from reid_nas.data.files import entries, find_images, is_image_name
from reid_nas.system.errors import InputError, NoLabels

SPLIT_NAME = re.compile(
    r"bounding_box_\w+|(\w+_)?(train(ing|_all)?|val(id|idation)?|test(ing)?|query|queries|probe|gallery)",
    re.IGNORECASE,
)
CAMERA_NAME = re.compile(r"cam(era)?([ _-].+|\d+|[a-z])|view[ _-]?\d+|c\d\d?", re.IGNORECASE)
_RECORDING_NAME = re.compile(
    r"(seq(uence)?|video|scene|clip|day|part|batch)[ _-]?\d+|MOT\d\d-.+|\d{4}-\d\d-\d\d", re.IGNORECASE
)
# A bare c1 may as well be class 1, so it is a camera only inside a person's folder.
_CLASS_NAME = re.compile(r"c\d+", re.IGNORECASE)
_MOST_CAMERAS = 16
"""More folders than this are people, unless their names say otherwise."""
_NAME = re.compile(r"(-0*1|\d+)_c(\d+)", re.ASCII | re.IGNORECASE)
_PATTERNS = (
    "<identity>_c<camera>..., as in 0001_c1s1_001051_00.jpg (Market-1501), 0005_c2_f0046985.jpg "
    "(DukeMTMC-reID), 0001_c1_1.png (CUHK03-NP) or 0002_c002_00030600_0.jpg (VeRi-776)"
)


def unpadded(digits: str) -> str:
    return JUNK if digits.startswith("-") else digits.lstrip("0") or "0"


def is_named(path: str) -> bool:
    """Return whether a file's name gives an identity and a camera, as `0001_c2` does."""
    return bool(_NAME.match(os.path.basename(path)))


def parse_name(path: str) -> Crop:
    match = _NAME.match(os.path.basename(path))
    if match is None:
        raise InputError(
            f"{path}: the name fits no known pattern. Expected {_PATTERNS}. "
            "Rename or remove the file, or describe the dataset in a CSV manifest."
        )
    return Crop(path, unpadded(match[1]), unpadded(match[2]))


def subfolders(folder: Path) -> list[Path]:
    return [Path(entry.path) for entry in entries(folder) if os.path.isdir(entry)]


def images_in(folder: Path) -> list[str]:
    """List the images directly in `folder`, and not those of its sub-folders."""
    return [entry.path for entry in entries(folder) if is_image_name(entry.name) and not os.path.isdir(entry)]


def instead_of_people(folders: Sequence[Path]) -> str | None:
    """Return "cameras" or "recordings" if the folders' names show that they are not people, else None."""
    names = [folder.name for folder in folders]
    if names and all(CAMERA_NAME.fullmatch(name) and not _CLASS_NAME.fullmatch(name) for name in names):
        return "cameras"
    return "recordings" if names and all(map(_RECORDING_NAME.fullmatch, names)) else None


def crops_by_folder(folder: Path) -> list[Crop]:
    """Read each sub-folder as a person. Cameras come from file names, or from a further level of folders."""
    people = subfolders(folder)
    if kind := instead_of_people(people):
        raise NoLabels(
            f"{folder} has the folders {', '.join(path.name for path in people[:5])}, which are {kind} and "
            "not people, and nothing says who is the same person in two of them. Make a folder for each "
            "person, with one for each camera inside it, or list the images in a CSV manifest."
        )
    if loose := images_in(folder):
        raise InputError(f"{loose[0]} lies in no person's folder. Move it into one, or remove it.")
    found = [(person, path) for person in people for path in find_images(person)]
    below = (path.removeprefix(f"{person}{os.sep}").partition(os.sep) for person, path in found)
    by_name = [parse_name(path).camid if is_named(path) else "" for _, path in found]
    by_folder = [camera if file and CAMERA_NAME.fullmatch(camera) else "" for camera, _, file in below]
    cameras = by_name if by_name.count("") <= by_folder.count("") else by_folder
    if cameras.count("") >= len(cameras) / 2:
        cameras = [""] * len(cameras)
    elif "" in cameras:
        raise InputError(
            f"{found[cameras.index('')][1]} has no camera, though most images have. Name or place it "
            "as they are, or remove it."
        )
    return [Crop(path, person.name, camera) for (person, path), camera in zip(found, cameras, strict=True)]


def crops_of_splits(splits: Sequence[Sequence[Path]]) -> tuple[list[list[Crop]], int]:
    """Return the crops in each split's folders, and the count of junk images, which are left out."""
    listed = [[path for folder in split for path in find_images(folder)] for split in splits]
    named = any(is_named(path) for paths in listed for path in paths)
    if not named and not any(images_in(folder) for split in splits for folder in split):
        return [[crop for folder in split for crop in crops_by_folder(folder)] for split in splits], 0
    kept = [[crop for crop in map(parse_name, paths) if crop.pid != JUNK] for paths in listed]
    return kept, sum(map(len, listed)) - sum(map(len, kept))


def recognise_people(folder: Path) -> Reader | None:
    """Return a reader if the sub-folders of `folder` are people, or splits or cameras that hold people."""
    inside = subfolders(folder)
    splits = [path for path in inside if SPLIT_NAME.fullmatch(path.name) and find_images(path)]
    if len(splits) > 1:
        return partial(_read_splits, folder, splits)
    if len(inside) > 1 and instead_of_people(inside) == "cameras" and find_images(folder):
        return partial(_read_people, folder)
    return partial(_read_people, folder) if sum(map(_could_be_a_person, inside)) >= 2 else None


def recognise_flat(folder: Path) -> Reader | None:
    """Return a reader if `folder` itself holds crops whose names give the identity."""
    return partial(_read_flat, folder) if any(map(is_named, images_in(folder))) else None


def _could_be_a_person(folder: Path) -> bool:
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
    empty = Dataset(folder.name, folder, "a folder per split", junk=junk, notes=tuple(notes))
    return from_parts(empty, dict(zip(parts, crops, strict=True)))


def _read_flat(folder: Path) -> Dataset:
    (crops,), junk = crops_of_splits([[folder]])
    return Dataset(folder.name, folder, "named crops", in_order(crops), junk=junk, needs_split=True)


def _read_people(folder: Path) -> Dataset:
    if instead_of_people(subfolders(folder)) and all(map(is_named, find_images(folder))):
        return _read_flat(folder)
    crops = in_order(crops_by_folder(folder))
    return Dataset(
        folder.name, folder, "a folder per person", crops, needs_split=True, notes=_notes_on_folders(crops)
    )


def _notes_on_folders(crops: list[Crop]) -> tuple[str, ...]:
    """List the signs that a folder is not one person."""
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


def recognise_unlabelled(folder: Path) -> Reader | None:
    """Return a reader of unlabelled crops, unless the names in `folder` show people or splits."""
    if all(map(is_named, find_images(folder))):
        return None
    inside = [path for path in subfolders(folder) if find_images(path)]
    if not inside:
        crops = in_order(Crop(path, "", "") for path in images_in(folder))
        return partial(Dataset, folder.name, folder, "a folder of crops", crops)
    if instead_of_people(inside):
        return partial(_read_cameras, folder, inside)
    is_wrapper = len(inside) == 1 and not images_in(folder) and subfolders(inside[0])
    has_splits = any(SPLIT_NAME.fullmatch(path.name) for path in inside)
    has_people = len(inside) > _MOST_CAMERAS or any(
        CAMERA_NAME.fullmatch(below.name) for path in inside for below in subfolders(path)
    )
    return None if is_wrapper or has_splits or has_people else partial(_read_cameras, folder, inside)


def _read_cameras(folder: Path, cameras: list[Path]) -> Dataset:
    if loose := images_in(folder):
        raise InputError(f"{loose[0]} lies in no camera's folder. Move it into one, or remove it.")
    crops = in_order(Crop(path, "", camera.name) for camera in cameras for path in find_images(camera))
    dataset = Dataset(folder.name, folder, "a folder per camera", crops, needs_split=True)
    if len(cameras) == 1 or instead_of_people(cameras) == "cameras":
        return dataset
    return dataset.noting(
        f"Each of the {len(cameras)} folders, such as '{cameras[0].name}', is taken for a camera. "
        "If they are people or tracks, list the images in a CSV manifest."
    )
