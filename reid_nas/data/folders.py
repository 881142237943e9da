"""The crops in folders, labelled by their file names or by the sub-folders that they lie in."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from reid_nas.data.dataset import Crop
from reid_nas.data.listing import entries, find_images, is_image_name
from reid_nas.data.names import JUNK, is_named, parse_name
from reid_nas.system.errors import InputError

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


def subfolders(folder: Path) -> list[Path]:
    return [Path(entry.path) for entry in entries(folder) if os.path.isdir(entry)]


def images_in(folder: Path) -> list[str]:
    """Not those of its sub-folders."""
    return [entry.path for entry in entries(folder) if is_image_name(entry.name) and not os.path.isdir(entry)]


def instead_of_people(folders: Sequence[Path]) -> str | None:
    """What these folders stand for, if their names show that it is not people."""
    names = [folder.name for folder in folders]
    if names and all(CAMERA_NAME.fullmatch(name) and not _CLASS_NAME.fullmatch(name) for name in names):
        return "cameras"
    return "recordings" if names and all(map(_RECORDING_NAME.fullmatch, names)) else None


def crops_by_folder(folder: Path) -> list[Crop]:
    """Each sub-folder is a person. Cameras come from the names, or from a further level of folders."""
    people = subfolders(folder)
    if kind := instead_of_people(people):
        raise InputError(
            f"{folder} has the folders {', '.join(path.name for path in people[:5])}, which are {kind} and "
            "not people, and nothing says who is the same person in two of them. Make a folder for each "
            "person, with one for each camera inside it, or list the images in a CSV manifest."
        )
    if loose := images_in(folder):
        raise InputError(f"{loose[0]} lies in no person's folder. Move it into one, or remove it.")
    found = [(person, path) for person in people for path in find_images(person)]
    below = (path[len(str(person)) + 1 :].partition(os.sep) for person, path in found)
    by_name = [parse_name(path).camid if is_named(path) else "" for _, path in found]
    by_folder = [camera if file and CAMERA_NAME.fullmatch(camera) else "" for camera, _, file in below]
    cameras = min(by_name, by_folder, key=lambda own: own.count(""))
    if cameras.count("") >= len(cameras) / 2:
        cameras = [""] * len(cameras)
    elif "" in cameras:
        raise InputError(
            f"{found[cameras.index('')][1]} has no camera, though most images have. Name or place it "
            "as they are, or remove it."
        )
    return [Crop(path, person.name, camera) for (person, path), camera in zip(found, cameras, strict=True)]


def crops_of_splits(splits: Sequence[Sequence[Path]]) -> tuple[list[list[Crop]], int]:
    """The crops in each split's folders, and the count of junk images, which are left out."""
    listed = [[path for folder in split for path in find_images(folder)] for split in splits]
    named = any(is_named(path) for paths in listed for path in paths)
    if not named and not any(images_in(folder) for split in splits for folder in split):
        return [[crop for folder in split for crop in crops_by_folder(folder)] for split in splits], 0
    kept = [[crop for crop in map(parse_name, paths) if crop.pid != JUNK] for paths in listed]
    return kept, sum(map(len, listed)) - sum(map(len, kept))
