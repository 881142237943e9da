"""From a path that a user typed to the one dataset that it means."""

import mimetypes
import os
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

from reid_nas.config import DataConfig
from reid_nas.data.dataset import Dataset, Reader
from reid_nas.data.layouts import recognise
from reid_nas.data.listing import entries, is_image_name
from reid_nas.data.manifest import is_manifest, read_manifest
from reid_nas.data.names import JUNK
from reid_nas.data.own_layouts import recognise_flat, recognise_people
from reid_nas.data.split import with_drawn_split
from reid_nas.data.torchreid_layouts import recognise_torchreid
from reid_nas.data.tracks import track_of, with_tracks
from reid_nas.data.unlabelled import recognise_unlabelled
from reid_nas.system.errors import InputError
from reid_nas.system.files import RUN_RECORD, PathLike

_MAX_DEPTH = 4
_EXPECTED = """Expected, there or a few levels below, one of:
  bounding_box_train/  query/  bounding_box_test/   with names like 0001_c1s1_001051_00.jpg
  one folder of images with such names
  a layout of MSMT17, CUHK01, CUHK02, CUHK03, VIPeR or VeRi-776
  one sub-folder of images for each person, perhaps inside train/  val/  test/
  a CSV manifest with the columns path,pid,camid,split, or with track in place of pid
reid-nas never downloads a dataset."""
_ARCHIVES = (".zip", ".tar", ".gz", ".tgz", ".bz2", ".xz", ".zst", ".7z", ".rar")
_WORKBOOKS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods", ".numbers")
_VIDEOS = (".mkv", ".m4v", ".mts", ".ts", ".flv", ".wmv", ".h264")  # beyond those that every system lists

Found = dict[Path, Reader]


def open_dataset(
    location: PathLike, options: DataConfig, *, needs_test: bool = True, needs_labels: bool = True
) -> Dataset:
    """Without `needs_test`, a dataset that is all training data stays whole.

    Without `needs_labels` either, so does one that has no split, and its crops' `pid` may be empty.
    """
    path = Path(os.path.abspath(os.path.expanduser(location)))
    if os.path.isfile(path):
        if advice := _advice_on(path):
            raise InputError(advice)
        dataset = read_manifest(path, options.labels == "camera", needs_labels)
    elif os.path.isdir(path):
        dataset = _only_dataset_below(path, options, needs_labels)
    else:
        raise InputError(f"{location} does not exist. {_EXPECTED}")
    dataset = replace(dataset, same_camera=options.same_camera)
    crops = [crop for split in dataset.splits().values() for crop in split]
    if any(track_of(crop) == JUNK for crop in crops):
        dataset = dataset.noting(
            "Here -1 is an identity like any other. If it marks junk, remove those images."
        )
    labelled = all(crop.pid for crop in crops)
    if options.labels == "camera" and labelled and not dataset.tracks:
        dataset = with_tracks(dataset)
    if not labelled or not (needs_test or needs_labels):
        dataset = replace(dataset, needs_split=False)
    elif dataset.needs_split or (needs_test and not dataset.query and not dataset.gallery):
        dataset = with_drawn_split(dataset, options.test_share, options.split_seed)
    if dataset.tested_on_tracks and dataset.query:
        dataset = replace(dataset, same_camera=True).noting(
            "The test is on tracks, so it is scored within each camera, and another track of the same "
            "person counts as wrong."
        )
    return dataset


def _advice_on(file: Path) -> str | None:
    """What to do with a file that leads to a dataset, but is not one."""
    suffix = file.suffix.lower()
    if suffix in _ARCHIVES:
        return f"{file} is an archive. Unpack it, and give the folder."
    if suffix in _WORKBOOKS:
        return f"{file} is a spreadsheet workbook. Save its sheet as CSV, and give that file."
    if suffix in _VIDEOS or mimetypes.types_map.get(suffix, "").startswith("video/"):
        return (
            f"{file} is a video, and a dataset is images of single people. Cut them out by a tracker's "
            "boxes with: reid-nas crops VIDEO --tracks MOT.txt --out DIR"
        )
    if is_image_name(file.name):
        return f"{file} is a single image. Give the dataset's folder."
    return None


def _only_dataset_below(top: Path, options: DataConfig, needs_labels: bool) -> Dataset:
    def manifests(folder: Path, by_alias: bool = True) -> Found:
        tables = [Path(e.path) for e in entries(folder) if e.name.lower().endswith((".csv", ".tsv"))]
        return {
            table: partial(read_manifest, table, options.labels == "camera", needs_labels)
            for table in tables
            if is_manifest(table, by_alias, needs_labels)
        }

    def described(folder: Path) -> Found:
        return {folder: reader} if (reader := recognise(folder, options)) else manifests(folder, False)

    def by(recogniser: Callable[[Path], Reader | None]) -> Callable[[Path], Found]:
        return lambda folder: {folder: reader} if (reader := recogniser(folder)) else {}

    # From the surest sign of a dataset to the weakest. Many a table has columns like `image` and `label`.
    weaker = [by(recognise_people), manifests, by(recognise_flat)]
    if not needs_labels:
        weaker = [manifests, by(_recognise_site), by(recognise_flat)]
    for look in (described, by(recognise_torchreid), *weaker):
        found = _search(top, look, set())
        if len(found) > 1:
            listing = "".join(f"\n  {path}" for path in found)
            raise InputError(
                f"{top} holds several datasets. Give one of them:{listing}\n"
                "If they are parts of one, list its images in a CSV manifest."
            )
        for place, reader in found.items():
            dataset = reader()
            if place.is_dir():
                for table in manifests(top) | manifests(place):
                    dataset = dataset.noting(f"The manifest {table} is not used. To use it, give its path.")
            return dataset
    files = (Path(entry.path) for entry in entries(top) if not is_image_name(entry.name))
    advice = next(filter(None, map(_advice_on, files)), None)
    raise InputError(f"No dataset was found in {top}. " + (f"{advice}\n" if advice else "") + _EXPECTED)


def _recognise_site(folder: Path) -> Reader | None:
    return recognise_unlabelled(folder) or recognise_people(folder)


def _search(folder: Path, look: Callable[[Path], Found], visited: set[str], depth: int = 0) -> Found:
    real = os.path.realpath(folder)
    if real in visited or (depth and (os.path.exists(folder / RUN_RECORD) or not os.access(folder, os.R_OK))):
        return {}
    visited.add(real)
    found = look(folder)
    if not found and depth < _MAX_DEPTH:
        for entry in entries(folder):
            if os.path.isdir(entry):
                found |= _search(Path(entry.path), look, visited, depth + 1)
    return found
