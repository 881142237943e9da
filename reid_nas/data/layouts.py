"""Read the public datasets in the layouts in which they are distributed."""

import os
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path, PureWindowsPath
from typing import NamedTuple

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
_CUHK03_FOLDERS = ("images_detected", "images_labeled")


class _Layout(NamedTuple):
    """Describes one of torchreid's datasets, whose file names and folders give the people and the cameras."""

    folder: str
    """A pattern for the name of the dataset's folder."""
    views: Sequence[str]
    """The folders in it that hold the images."""
    name: str
    """A pattern for the images' names."""
    labels: Callable[[str, re.Match[str]], tuple[str, str]]
    """The person and the camera, from the view and the name."""


_TORCHREID = {
    "CUHK01": _Layout(
        "campus", [""], r"(\d{4})(00[1-4])\.\w+", lambda _, n: (unpadded(n[1]), "1" if n[2] < "003" else "2")
    ),
    "CUHK02": _Layout(
        "Dataset",
        [f"P{pair}/cam{camera}" for pair in "12345" for camera in "12"],
        r"(\d+)_\d+\.\w+",
        lambda view, n: (f"{view[:2]}-{n[1]}", view.replace("/", "-")),  # each pair numbers its people anew
    ),
    "CUHK03": _Layout(
        "|".join(_CUHK03_FOLDERS), [""], r"(\d_\d{3})_([12])_\d\d\.\w+", lambda _, n: (n[1], n[2])
    ),
    "VIPeR": _Layout(
        ".*", ["cam_a", "cam_b"], r"(\d{3})_\d{1,3}\.(?i:bmp)", lambda view, n: (unpadded(n[1]), view)
    ),
}


def dataset_name(folder: Path) -> str:
    is_variant = folder.name.lower() in ("detected", "labeled", "pytorch")
    return f"{folder.parent.name}-{folder.name}" if is_variant else folder.name


def recognise(folder: Path, options: DataConfig) -> Reader | None:
    """Return a reader if `folder` has MSMT17's lists, or folders for training, queries and the gallery."""
    inside = {entry.name.lower(): Path(entry.path) for entry in entries(folder)}
    if "list_query.txt" in inside or "list_gallery.txt" in inside:
        return partial(_read_msmt17, folder, inside, options.combine_all)
    for train, query, gallery in _SPLIT_FOLDERS:
        if train == "train":  # such common names say little unless both test folders are there
            found = query in inside and gallery in inside
        else:
            found = train in inside or (gallery != "gallery" and gallery in inside)
        if found:
            return partial(_read_split_folders, folder, inside, (train, query, gallery), options.distractors)
    return None


def _require(folder: Path, inside: dict[str, Path], *names: str) -> Path:
    for name in names:
        if name in inside:
            return inside[name]
    raise InputError(f"{folder} has no '{names[0]}', which its layout needs. Is the dataset fully unpacked?")


def _other_training_folders(folder: Path) -> list[Path]:
    """Find a training folder under another usual name, or beside a `test` folder. Return at most one."""
    places = [folder, folder.parent] if SPLIT_WORDS.get(folder.name.lower()) == "test" else [folder]
    return [
        path
        for place in places
        for path in subfolders(place)
        if SPLIT_WORDS.get(path.name.lower()) == "train"
    ][:1]


def _read_split_folders(
    folder: Path, inside: dict[str, Path], names: tuple[str, str, str], distractors: bool
) -> Dataset:
    train, query, gallery = names
    sources = {"train": [inside[train]] if train in inside else _other_training_folders(folder)}
    others = {
        path: SPLIT_WORDS.get(name) for name, path in inside.items() if name not in names and path.is_dir()
    }
    if train == "train":
        sources["val"] = [path for path, split in others.items() if split == "val"]
    within_train = ("train", "val") if train == "train_all" else ()
    notes = [
        f"The folder '{path.name}' is left out, as this layout has none."
        for path, split in others.items()
        if split and split not in within_train and path not in sources.get(split, ())
    ]
    if query in inside or gallery in inside:
        sources["query"] = [_require(folder, inside, query)]
        sources["gallery"] = [_require(folder, inside, gallery)]
    adds_distractors = "images" in inside and "gallery" in sources and distractors
    if adds_distractors:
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
    dataset = _with_public_name(dataset)
    # The counts are those of CUHK03's detected boxes, and of Market's plain gallery.
    return (
        replace(dataset, official_counts=None)
        if adds_distractors or folder.name.lower() == "labeled"
        else dataset
    )


def _with_public_name(dataset: Dataset) -> Dataset:
    """Add the name and the official counts of the public dataset that the file names are from, if any."""
    name = os.path.basename(dataset.query[0].path).lower() if dataset.query else ""
    for layout, pattern, counts in _OFFICIAL:
        if re.match(pattern, name):
            return replace(dataset, layout=layout, official_counts=counts)
    if not re.match(_PLAIN_NAME, name):
        return dataset
    cameras = len({crop.camid for crop in dataset.crops})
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
    """Return a reader if `folder` holds CUHK01, CUHK02, CUHK03 or VIPeR as torchreid lays it out."""
    for place in (folder, *(folder / name for name in _CUHK03_FOLDERS)):
        for title, (pattern, views, name, _) in _TORCHREID.items():
            is_there = re.fullmatch(pattern, place.name) and all(
                os.path.isdir(place / view) for view in views
            )
            if is_there and any(re.fullmatch(name, Path(path).name) for path in images_in(place / views[0])):
                return partial(_read_torchreid, place, title, was_given=place == folder)
    return None


def _read_torchreid(folder: Path, title: str, was_given: bool) -> Dataset:
    layout, crops = _TORCHREID[title], []
    for view in layout.views:
        for path in images_in(folder / view):
            if not (name := re.fullmatch(layout.name, os.path.basename(path))):
                raise InputError(
                    f"{path}: the name is unlike the others of its dataset. Rename or remove it."
                )
            crops.append(Crop(path, *layout.labels(view, name)))
    dataset = Dataset(folder.name if title == "VIPeR" else folder.parent.name, folder, title, crops)
    if title == "CUHK02":
        tested = {"P5-cam1": "query", "P5-cam2": "gallery"}
        parts = {split: [c for c in crops if tested.get(c.camid, "train") == split] for split in SPLITS}
        return from_parts(dataset, parts)
    if title != "CUHK03":
        return _with_torchreid_split(dataset, "splits.json")
    boxes = folder.name.removeprefix("images_")
    if not was_given and boxes == "detected" and (other := folder.with_name("images_labeled")).is_dir():
        dataset = dataset.noting(f"The detected boxes are read. For the labeled ones, give {other}.")
    return _with_torchreid_split(replace(dataset, name=f"{dataset.name}-{boxes}"), f"splits_new_{boxes}.json")


def _with_torchreid_split(dataset: Dataset, name: str) -> Dataset:
    """Apply the first split in torchreid's split file, or mark the dataset as unsplit if there is none."""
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
