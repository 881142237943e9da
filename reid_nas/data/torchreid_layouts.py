"""Readers for CUHK01, CUHK02, CUHK03 and VIPeR, as torchreid keeps them."""

import os
import re
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path, PureWindowsPath

from reid_nas.data.dataset import SPLITS, Crop, Dataset, Reader, in_order
from reid_nas.data.folders import images_in, subfolders
from reid_nas.data.names import unpadded
from reid_nas.system.errors import InputError
from reid_nas.system.files import read_text
from reid_nas.system.parsing import parse_json

_MAX_SPLIT_BYTES = 50_000_000
_CUHK01_NAME = re.compile(r"(\d{4})(00[1-4])\.\w+", re.ASCII)
_CUHK03_NAME = re.compile(r"(\d_\d{3})_([12])_\d\d\.\w+", re.ASCII)
_CUHK02_NAME = re.compile(r"(\d+)_\d+\.\w+", re.ASCII)
_VIPER_NAME = re.compile(r"(\d{3})_\d{1,3}\.bmp", re.ASCII | re.IGNORECASE)
_CUHK03_FOLDERS = ("images_detected", "images_labeled")
_CUHK02_PAIRS = ["P1", "P2", "P3", "P4", "P5"]


def recognise_torchreid(folder: Path) -> Reader | None:
    inside = [path.name for path in subfolders(folder)]
    for images in (folder, *(folder / name for name in _CUHK03_FOLDERS if name in inside)):
        if images.name in _CUHK03_FOLDERS and _has_names(images, _CUHK03_NAME):
            return partial(_read_cuhk03, images, chosen=images == folder)
    if folder.name == "campus" and _has_names(folder, _CUHK01_NAME):
        return partial(_read_cuhk01, folder)
    if inside == ["cam_a", "cam_b"] and _has_names(folder / "cam_a", _VIPER_NAME):
        return partial(_read_viper, folder)
    if folder.name == "Dataset" and inside == _CUHK02_PAIRS and (folder / "P5" / "cam1").is_dir():
        return partial(_read_cuhk02, folder)
    return None


def _has_names(folder: Path, pattern: re.Pattern[str]) -> bool:
    return any(pattern.fullmatch(os.path.basename(path)) for path in images_in(folder))


def _crops(
    folder: Path, pattern: re.Pattern[str], labels: Callable[[re.Match[str]], tuple[str, str]]
) -> list[Crop]:
    crops = []
    for path in images_in(folder):
        match = pattern.fullmatch(os.path.basename(path))
        if match is None:
            raise InputError(f"{path}: the name is unlike the others of its dataset. Rename or remove it.")
        crops.append(Crop(path, *labels(match)))
    return crops


def _read_cuhk01(folder: Path) -> Dataset:
    crops = _crops(folder, _CUHK01_NAME, lambda name: (unpadded(name[1]), "1" if name[2] < "003" else "2"))
    return _as_split(Dataset(folder.parent.name, folder, "CUHK01", crops, [], []), "splits.json")


def _read_cuhk02(folder: Path) -> Dataset:
    def view(pair: str, camera: str) -> list[Crop]:
        # Each pair of cameras numbers its people anew.
        return _crops(folder / pair / camera, _CUHK02_NAME, lambda n: (f"{pair}-{n[1]}", f"{pair}-{camera}"))

    *trained, tested = _CUHK02_PAIRS
    train = in_order(crop for pair in trained for camera in ("cam1", "cam2") for crop in view(pair, camera))
    query, gallery = in_order(view(tested, "cam1")), in_order(view(tested, "cam2"))
    return Dataset(folder.parent.name, folder, "CUHK02", train, query, gallery)


def _read_cuhk03(folder: Path, chosen: bool) -> Dataset:
    boxes = folder.name.removeprefix("images_")
    crops = _crops(folder, _CUHK03_NAME, lambda name: (name[1], name[2]))
    dataset = Dataset(f"{folder.parent.name}-{boxes}", folder, "CUHK03", crops, [], [])
    if not chosen and boxes == "detected" and (other := folder.with_name("images_labeled")).is_dir():
        dataset = dataset.noting(f"The detected boxes are read. For the labeled ones, give {other}.")
    return _as_split(dataset, f"splits_new_{boxes}.json")


def _read_viper(folder: Path) -> Dataset:
    def view(camera: str) -> list[Crop]:
        return _crops(folder / camera, _VIPER_NAME, lambda name: (unpadded(name[1]), camera))

    dataset = Dataset(folder.name, folder, "VIPeR", view("cam_a") + view("cam_b"), [], [])
    return _as_split(dataset, "splits.json")


def _as_split(dataset: Dataset, name: str) -> Dataset:
    """By the first split in torchreid's file, if it has written one."""
    file = dataset.root.parent / name
    if not file.is_file():
        return replace(dataset, train=in_order(dataset.train), needs_split=True)

    # The file's paths are those of the machine that wrote it, and its training and test labels collide.
    def key(path: str) -> tuple[str, ...]:
        return PureWindowsPath(path).parts[-2:]

    splits = parse_json(read_text(file, _MAX_SPLIT_BYTES), str(file), _MAX_SPLIT_BYTES)
    try:
        listed = [[key(path) for path, *_ in splits[0][split]] for split in SPLITS]
    except (LookupError, TypeError, ValueError):
        raise InputError(f"{file} is not a split file of torchreid's. Restore or remove it.") from None
    crops, wanted = {key(crop.path): crop for crop in dataset.train}, set().union(*listed)
    if missing := sorted(wanted - crops.keys()):
        raise InputError(
            f"{file} lists {len(missing):,} images that {dataset.root} lacks, such as "
            f"{'/'.join(missing[0])}. Is the dataset fully unpacked?"
        )
    if unlisted := crops.keys() - wanted:
        dataset = dataset.noting(f"{len(unlisted):,} images are not in {name}, and are left out.")
    train, query, gallery = (in_order(crops[image] for image in split) for split in listed)
    return replace(dataset, train=train, query=query, gallery=gallery)
