"""Folders of crops that say nothing of who is in them."""

from functools import partial
from pathlib import Path

from reid_nas.data.dataset import Crop, Dataset, Reader, in_order
from reid_nas.data.folders import CAMERA_NAME, SPLIT_NAME, images_in, instead_of_people, subfolders
from reid_nas.data.listing import find_images
from reid_nas.data.names import is_named
from reid_nas.system.errors import InputError

_MOST_CAMERAS = 16
"""More folders than this are people, unless their names say otherwise."""


def recognise_unlabelled(folder: Path) -> Reader | None:
    """A reader, unless the names in `folder` show that it holds people or splits."""
    if all(map(is_named, find_images(folder))):
        return None
    inside = [path for path in subfolders(folder) if find_images(path)]
    if not inside:
        return partial(_read_flat, folder)
    if instead_of_people(inside):
        return partial(_read_cameras, folder, inside)
    is_wrapper = len(inside) == 1 and not images_in(folder) and subfolders(inside[0])
    has_splits = any(SPLIT_NAME.fullmatch(path.name) for path in inside)
    has_people = len(inside) > _MOST_CAMERAS or any(
        CAMERA_NAME.fullmatch(below.name) for path in inside for below in subfolders(path)
    )
    return None if is_wrapper or has_splits or has_people else partial(_read_cameras, folder, inside)


def _read_flat(folder: Path) -> Dataset:
    crops = in_order(Crop(path, "", "") for path in images_in(folder))
    return Dataset(folder.name, folder, "crops of one camera", crops, [], [], needs_split=True)


def _read_cameras(folder: Path, cameras: list[Path]) -> Dataset:
    if loose := images_in(folder):
        raise InputError(f"{loose[0]} lies in no camera's folder. Move it into one, or remove it.")
    crops = in_order(Crop(path, "", camera.name) for camera in cameras for path in find_images(camera))
    dataset = Dataset(folder.name, folder, "a folder per camera", crops, [], [], needs_split=True)
    if len(cameras) == 1 or instead_of_people(cameras) == "cameras":
        return dataset
    return dataset.noting(
        f"Each of the {len(cameras)} folders, such as '{cameras[0].name}', is taken for a camera. "
        "If they are people or tracks, list the images in a CSV manifest."
    )
