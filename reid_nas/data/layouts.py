"""Readers for the public datasets."""

import os
import re
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path, PureWindowsPath

from reid_nas.config import DataConfig
from reid_nas.data.dataset import (
    DISTRACTOR,
    GENERATED_MARK,
    SPLIT_WORDS,
    SPLITS,
    Crop,
    Dataset,
    Reader,
    from_parts,
    identities,
    in_order,
)
from reid_nas.data.files import entries
from reid_nas.data.folders import crops_of_splits, images_in, is_named, subfolders, unpadded
from reid_nas.system.errors import InputError
from reid_nas.system.files import read_text
from reid_nas.system.parsing import parse_json

_MSMT_LINE = re.compile(r"(.*\S)\s+(\d+)", re.ASCII)
_MSMT_NAME = re.compile(r"\d+_\d+_(\d+)_", re.ASCII)
_MSMT_COUNTS, _MSMT_VAL, _MSMT_CAMERAS = (30_248, 11_659, 82_161), 2_373, 15
# The folders of train, query and gallery. The first row whose own names appear is taken.
_SPLIT_FOLDERS = (
    ("bounding_box_train", "query", "bounding_box_test"),
    ("image_train", "image_query", "image_test"),
    ("train_all", "query", "gallery"),
    ("train", "query", "gallery"),
)
_OFFICIAL = (
    ("Market-1501", r"\d+_c\d+s\d+_\d+_\d+\.", (12_936, 3_368, 15_913)),
    ("DukeMTMC-reID", r"\d+_c\d+_f\d+\.", (16_522, 2_228, 17_661)),
    ("VeRi-776", r"\d+_c\d{3}_\d+_\d+\.", (37_778, 1_678, 11_579)),
)
# CUHK03-NP's names, and MSMT17's once it is put into Market's folders.
_PLAIN_NAME = r"\d+_c\d+_\d+\."
_CUHK03_COUNTS = (7_365, 1_400, 5_332)
_MAX_SPLIT_BYTES = 50_000_000
_CUHK01_NAME = re.compile(r"(\d{4})(00[1-4])\.\w+", re.ASCII)
_CUHK03_NAME = re.compile(r"(\d_\d{3})_([12])_\d\d\.\w+", re.ASCII)
_CUHK02_NAME = re.compile(r"(\d+)_\d+\.\w+", re.ASCII)
_VIPER_NAME = re.compile(r"(\d{3})_\d{1,3}\.bmp", re.ASCII | re.IGNORECASE)
_CUHK03_FOLDERS = ("images_detected", "images_labeled")
_CUHK02_PAIRS = ["P1", "P2", "P3", "P4", "P5"]


def dataset_name(folder: Path) -> str:
    is_variant = folder.name.lower() in ("detected", "labeled", "pytorch")
    return f"{folder.parent.name}-{folder.name}" if is_variant else folder.name


def recognise(folder: Path, options: DataConfig) -> Reader | None:
    """A reader for the public layout that `folder` has, if any."""
    inside = {entry.name.lower(): Path(entry.path) for entry in entries(folder)}
    if "list_query.txt" in inside or "list_gallery.txt" in inside:
        return partial(_read_msmt17, folder, inside, options.combine_all)
    for train, query, gallery in _SPLIT_FOLDERS:
        if train == "train":  # such common names say little unless both test folders are there
            found = query in inside and gallery in inside
        else:
            found = train in inside or (gallery != "gallery" and gallery in inside)
        if found:
            return partial(_read_named, folder, inside, (train, query, gallery), options.distractors)
    return None


def _require(folder: Path, inside: dict[str, Path], *names: str) -> Path:
    for name in names:
        if name in inside:
            return inside[name]
    raise InputError(f"{folder} has no '{names[0]}', which its layout needs. Is the dataset fully unpacked?")


def _other_training_folders(folder: Path) -> list[Path]:
    """Under another usual name, or beside a test folder that holds the queries and the gallery."""
    places = [folder, folder.parent] if SPLIT_WORDS.get(folder.name.lower()) == "test" else [folder]
    return [
        path
        for place in places
        for path in subfolders(place)
        if SPLIT_WORDS.get(path.name.lower()) == "train"
    ][:1]


def _read_named(
    folder: Path, inside: dict[str, Path], names: tuple[str, str, str], distractors: bool
) -> Dataset:
    train, query, gallery = names
    sources = {"train": [inside[train]] if train in inside else _other_training_folders(folder)}
    val = [path for name, path in inside.items() if SPLIT_WORDS.get(name) == "val" and path.is_dir()]
    notes = []
    if train == "train":
        sources["val"] = val
    elif train != "train_all":  # which holds its val already
        notes += [f"The folder '{path.name}' is left out, as this layout has none." for path in val]
    if query in inside or gallery in inside:
        sources |= {
            "query": [_require(folder, inside, query)],
            "gallery": [_require(folder, inside, gallery)],
        }
    enlarged = "images" in inside and "gallery" in sources and distractors
    if enlarged:
        sources["gallery"].append(inside["images"])
    elif "images" in inside:
        notes.append("The folder 'images' is left out; data.distractors=true adds it to the gallery.")
    crops, junk = crops_of_splits(list(sources.values()))
    dataset = from_parts(
        Dataset(dataset_name(folder), folder, "named crops", junk=junk, notes=tuple(notes)),
        dict(zip(sources, crops, strict=True)),
    )
    if not any(is_named(split[0].path) for split in crops if split):
        return replace(dataset, layout="a folder per split")
    if DISTRACTOR not in identities(dataset.query):
        dataset = replace(dataset, distractors=sum(crop.pid == DISTRACTOR for crop in dataset.gallery))
    if GENERATED_MARK.lower() in inside:
        return replace(dataset, layout="generated pedestrians", generated=True)
    dataset = _as_published(dataset)
    # The counts are those of CUHK03's detected boxes, and of Market's plain gallery.
    return replace(dataset, official_counts=None) if enlarged or folder.name.lower() == "labeled" else dataset


def _as_published(dataset: Dataset) -> Dataset:
    """With the name and the counts of the public dataset that its file names are from, if any."""
    name = os.path.basename(dataset.query[0].path).lower() if dataset.query else ""
    for layout, pattern, counts in _OFFICIAL:
        if re.match(pattern, name):
            return replace(dataset, layout=layout, official_counts=counts)
    if not re.match(_PLAIN_NAME, name):
        return dataset
    cameras = len({crop.camid for crops in dataset.splits().values() for crop in crops})
    if cameras == _MSMT_CAMERAS or "msmt" in dataset.name.lower():
        counts = _msmt17_counts(with_val=len(dataset.train) != _MSMT_COUNTS[0])
        # Some copies number the test people on from the training people, and others from the start.
        first = [min(map(int, identities(crops)), default=-1) for crops in (dataset.train, dataset.query)]
        return replace(dataset, layout="MSMT17", official_counts=counts, numbered_apart=first[0] == first[1])
    if cameras <= 2 or name.endswith(".png"):
        return replace(dataset, layout="CUHK03-NP", official_counts=_CUHK03_COUNTS)
    return dataset


def _msmt17_counts(with_val: bool) -> tuple[int, int, int]:
    train, query, gallery = _MSMT_COUNTS
    return train + _MSMT_VAL * with_val, query, gallery


def _read_msmt17(folder: Path, inside: dict[str, Path], combine_all: bool) -> Dataset:
    def read_list(split: str, images: str) -> list[Crop]:
        listing = _require(folder, inside, f"list_{split}.txt")
        base = _require(folder, inside, images, f"mask_{images}_v2")
        crops = []
        for number, line in enumerate(read_text(listing, 200_000_000).splitlines(), 1):
            if not line.strip():
                continue
            fields = _MSMT_LINE.fullmatch(line.strip().replace("\\", "/")[:4096])
            name = fields and _MSMT_NAME.match(os.path.basename(fields[1]))
            if not (fields and name):
                raise InputError(
                    f"{listing}, line {number}: {line!r:.100} does not fit the pattern "
                    "'0000/0000_000_01_0303morning_0015_0.jpg 0'. Correct or remove the line."
                )
            # Training and test identities both count from 0, but are different people.
            crops.append(Crop(str(base / fields[1]), f"{images}-{unpadded(fields[2])}", unpadded(name[1])))
        return in_order(crops)

    train = read_list("train", "train") if "list_train.txt" in inside else []
    query, gallery = read_list("query", "test"), read_list("gallery", "test")
    notes: tuple[str, ...] = ()
    with_val = combine_all and "list_val.txt" in inside
    if with_val:
        train = in_order(train + read_list("val", "train"))
    elif "list_val.txt" in inside:
        notes = ("list_val.txt is left out, as in the official protocol.",)
    counts = _msmt17_counts(with_val)
    return Dataset(folder.name, folder, "MSMT17", train, query, gallery, official_counts=counts, notes=notes)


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
    return _as_split(Dataset(folder.parent.name, folder, "CUHK01", crops), "splits.json")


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
    dataset = Dataset(f"{folder.parent.name}-{boxes}", folder, "CUHK03", crops)
    if not chosen and boxes == "detected" and (other := folder.with_name("images_labeled")).is_dir():
        dataset = dataset.noting(f"The detected boxes are read. For the labeled ones, give {other}.")
    return _as_split(dataset, f"splits_new_{boxes}.json")


def _read_viper(folder: Path) -> Dataset:
    def view(camera: str) -> list[Crop]:
        return _crops(folder / camera, _VIPER_NAME, lambda name: (unpadded(name[1]), camera))

    dataset = Dataset(folder.name, folder, "VIPeR", view("cam_a") + view("cam_b"))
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
