"""From a path that a user typed to the one dataset that it means."""

import os
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

from reid_nas.data import layouts
from reid_nas.data.dataset import Dataset
from reid_nas.data.images import entries
from reid_nas.data.manifest import is_manifest, read_manifest
from reid_nas.data.split import with_drawn_split
from reid_nas.spec.config import DataConfig
from reid_nas.system.errors import InputError
from reid_nas.system.files import RUN_RECORD, PathLike

_MAX_DEPTH = 4
_EXPECTED = """Expected, there or a few levels below, one of:
  bounding_box_train/  query/  bounding_box_test/   with names like 0001_c1s1_001051_00.jpg
  a layout of MSMT17, CUHK03-NP or VeRi-776
  one sub-folder of images for each person
  a CSV manifest with the columns path,pid,camid,split
reid-nas never downloads a dataset."""

Found = dict[Path, layouts.Reader]


def open_dataset(location: PathLike, options: DataConfig) -> Dataset:
    path = Path(os.path.abspath(os.path.expanduser(location)))
    if os.path.isfile(path):
        dataset = read_manifest(path)
    elif os.path.isdir(path):
        dataset = _only_dataset_below(path, options.distractors)
    else:
        raise InputError(f"{location} does not exist. {_EXPECTED}")
    dataset = replace(dataset, same_camera=options.same_camera)
    if any(crop.pid == layouts.JUNK for crops in dataset.splits().values() for crop in crops):
        note = "Here -1 is an identity like any other. If it marks junk, remove those images."
        dataset = replace(dataset, notes=(*dataset.notes, note))
    return (
        with_drawn_split(dataset, options.test_share, options.split_seed) if dataset.needs_split else dataset
    )


def _only_dataset_below(top: Path, distractors: bool) -> Dataset:
    def described(folder: Path) -> Found:
        if reader := layouts.recognise(folder, distractors):
            return {folder: reader}
        tables = [Path(e.path) for e in entries(folder) if e.name.lower().endswith((".csv", ".tsv"))]
        return {table: partial(read_manifest, table) for table in tables if is_manifest(table)}

    def people(folder: Path) -> Found:
        reader = layouts.recognise_people(folder)
        return {folder: reader} if reader else {}

    found = _search(top, described, set()) or _search(top, people, set())
    if not found:
        raise InputError(f"No dataset was found in {top}. {_EXPECTED}")
    if len(found) > 1:
        listing = "".join(f"\n  {path}" for path in found)
        raise InputError(f"{top} holds several datasets. Give one of them:{listing}")
    return next(iter(found.values()))()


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
