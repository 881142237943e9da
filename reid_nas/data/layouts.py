"""Readers for the folder layouts of the public datasets, and for a folder of people."""

import os
import re
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

from reid_nas.data.dataset import Crop, Dataset, identities, in_order
from reid_nas.data.images import entries, find_images, is_image_name
from reid_nas.system.errors import InputError
from reid_nas.system.files import read_text

JUNK, DISTRACTOR = "-1", "0"
_SPLIT_NAME = re.compile(
    r"(\w+_)?(train(ing|_all)?|val(id|idation)?|test(ing)?|query|queries|probe|gallery)", re.IGNORECASE
)
GENERATED_MARK = "GENERATED.txt"
Reader = Callable[[], Dataset]

_NAME = re.compile(r"(-0*1|\d+)_c(\d+)", re.ASCII | re.IGNORECASE)
_MSMT_LINE = re.compile(r"(.*\S)\s+(\d+)", re.ASCII)
_MSMT_NAME = re.compile(r"\d+_\d+_(\d+)_", re.ASCII)
_PATTERNS = (
    "<identity>_c<camera>..., as in 0001_c1s1_001051_00.jpg (Market-1501), 0005_c2_f0046985.jpg "
    "(DukeMTMC-reID), 0001_c1_1.png (CUHK03-NP) or 0002_c002_00030600_0.jpg (VeRi-776)"
)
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
    ("CUHK03-NP", r"\d+_c\d_\d+\.", (7_365, 1_400, 5_332)),
)


def _number(digits: str) -> str:
    return JUNK if digits.startswith("-") else digits.lstrip("0") or "0"


def parse_name(path: str) -> Crop:
    match = _NAME.match(os.path.basename(path))
    if match is None:
        raise InputError(
            f"{path}: the name fits no known pattern. Expected {_PATTERNS}. "
            "Rename or remove the file, or describe the dataset in a CSV manifest."
        )
    return Crop(path, _number(match[1]), _number(match[2]))


def dataset_name(folder: Path) -> str:
    is_variant = folder.name.lower() in ("detected", "labeled", "pytorch")
    return f"{folder.parent.name}-{folder.name}" if is_variant else folder.name


def recognise(folder: Path, distractors: bool) -> Reader | None:
    """A reader for the public layout that `folder` has, if any."""
    inside = {entry.name.lower(): Path(entry.path) for entry in entries(folder)}
    if "list_query.txt" in inside or "list_gallery.txt" in inside:
        return partial(_read_msmt17, folder, inside)
    for train, query, gallery in _SPLIT_FOLDERS:
        if train == "train":  # such common names say little unless both test folders are there
            found = query in inside and gallery in inside
        else:
            found = train in inside or (gallery != "gallery" and gallery in inside)
        if found:
            return partial(_read_named, folder, inside, (train, query, gallery), distractors)
    return None


def _require(folder: Path, inside: dict[str, Path], *names: str) -> Path:
    for name in names:
        if name in inside:
            return inside[name]
    raise InputError(f"{folder} has no '{names[0]}', which its layout needs. Is the dataset fully unpacked?")


def _read_named(
    folder: Path, inside: dict[str, Path], names: tuple[str, str, str], distractors: bool
) -> Dataset:
    train_folders = [names[0], "val"] if names[0] == "train" else [names[0]]
    sources = [
        [inside[name] for name in train_folders if name in inside],
        [_require(folder, inside, names[1])],
        [_require(folder, inside, names[2])],
    ]
    notes: tuple[str, ...] = ()
    if "images" in inside and distractors:
        sources[2].append(inside["images"])
    elif "images" in inside:
        notes = ("The folder 'images' is left out; data.distractors=true adds it to the gallery.",)
    listed = [[parse_name(path) for source in split for path in find_images(source)] for split in sources]
    train, query, gallery = (in_order(crop for crop in split if crop.pid != JUNK) for split in listed)
    dataset = Dataset(
        dataset_name(folder),
        folder,
        "named crops",
        train,
        query,
        gallery,
        junk=sum(crop.pid == JUNK for split in listed for crop in split),
        distractors=0 if DISTRACTOR in identities(query) else sum(crop.pid == DISTRACTOR for crop in gallery),
        notes=notes,
    )
    if GENERATED_MARK.lower() in inside:
        return replace(dataset, layout="generated pedestrians", generated=True)
    for layout, pattern, counts in _OFFICIAL:
        if query and re.match(pattern, os.path.basename(query[0].path), re.IGNORECASE):
            # The counts above are those of CUHK03's detected boxes, and of Market's plain gallery.
            comparable = folder.name.lower() != "labeled" and len(sources[2]) == 1
            return replace(dataset, layout=layout, official_counts=counts if comparable else None)
    return dataset


def _read_msmt17(folder: Path, inside: dict[str, Path]) -> Dataset:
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
            crops.append(Crop(str(base / fields[1]), f"{images}-{_number(fields[2])}", _number(name[1])))
        return in_order(crops)

    train = read_list("train", "train") if "list_train.txt" in inside else []
    query, gallery = read_list("query", "test"), read_list("gallery", "test")
    notes = ("list_val.txt is left out, as in the official protocol.",) if "list_val.txt" in inside else ()
    counts = (30_248, 11_659, 82_161)
    return Dataset(folder.name, folder, "MSMT17", train, query, gallery, official_counts=counts, notes=notes)


def recognise_people(folder: Path) -> Reader | None:
    """A reader, if `folder` has a sub-folder of images for each of several people."""
    people = [entry for entry in entries(folder) if os.path.isdir(entry)]
    showing = sum(any(is_image_name(entry.name) for entry in entries(person.path)) for person in people)
    return partial(_read_people, folder) if showing >= 2 else None


def _read_people(folder: Path) -> Dataset:
    splits = [entry.name for entry in entries(folder) if _SPLIT_NAME.fullmatch(entry.name)]
    if len(splits) > 1:
        raise InputError(
            f"{folder} has the folders {', '.join(splits)}, which are not people and fit no known layout. "
            "Name them bounding_box_train, query and bounding_box_test, or list the images in a manifest."
        )
    crops = []
    for entry in entries(folder):
        if os.path.isdir(entry):
            crops += [Crop(path, entry.name, "") for path in find_images(entry.path)]
        elif is_image_name(entry.name):
            raise InputError(f"{entry.path} lies in no person's folder. Move it into one, or remove it.")
    if all(_NAME.match(os.path.basename(crop.path)) for crop in crops):
        crops = [crop._replace(camid=parse_name(crop.path).camid) for crop in crops]
    return Dataset(folder.name, folder, "a folder per person", in_order(crops), [], [], needs_split=True)
