"""From the paths that a user typed to the datasets of a job, opened and checked."""

import hashlib
import mimetypes
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from pathlib import Path

from reid_nas.config import DataConfig
from reid_nas.data.checks import (
    concerns,
    count_trained_on,
    require_scorable,
    why_unscorable,
    without_unreadable,
)
from reid_nas.data.dataset import MIN_GAP, Crop, Dataset, Reader, identities, with_drawn_split
from reid_nas.data.files import content_digest, entries, is_image_name
from reid_nas.data.folders import DISTRACTOR, JUNK, recognise_flat, recognise_people, recognise_unlabelled
from reid_nas.data.generated import demo_dataset
from reid_nas.data.layouts import recognise, recognise_torchreid
from reid_nas.data.manifest import is_manifest, read_manifest
from reid_nas.data.tracks import as_track, track_of, with_lone_crops, with_tracks
from reid_nas.spec.effects import Idle
from reid_nas.system.errors import InputError
from reid_nas.system.files import RUN_RECORD, PathLike
from reid_nas.system.progress import log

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


@dataclass(frozen=True)
class Inputs:
    sources: Sequence[Dataset]
    scored: Sequence[Dataset]
    """The sources that have a test split, then the targets."""
    warnings: Sequence[str]
    """All that bears on the scores, each led by its dataset's name."""

    @property
    def all(self) -> list[Dataset]:
        return _distinct([*self.sources, *self.scored])


def _distinct(datasets: Sequence[Dataset]) -> list[Dataset]:
    return list({dataset.name: dataset for dataset in datasets}.values())


def open_inputs(options: DataConfig, min_gap: float = MIN_GAP, of_a_site: bool = False) -> Inputs:
    """The sources `of_a_site` need neither labels nor a test split."""
    if not options.sources:
        log.info("No --data was given, so this is the demo, on generated pedestrians.")
    opened: dict[str, Dataset] = {}
    warnings: list[str] = []

    def warn(name: str, text: str) -> None:
        warnings.append(f"{name}: {text}")
        log.warning(warnings[-1])

    def checked(location: str, needs_test: bool) -> Dataset:
        is_site = of_a_site and location not in options.targets
        dataset = open_dataset(
            location, options, needs_test=needs_test and not is_site, needs_labels=not is_site
        )
        if not all(crop.pid for crop in dataset.train):
            dataset = with_lone_crops(dataset)
        place = os.path.realpath(dataset.root)
        if place not in opened:
            taken = [other.name for other in opened.values()]
            name = f"{dataset.name}-{len(taken) + 1}" if dataset.name in taken else dataset.name
            opened[place] = without_unreadable(replace(dataset, name=name), options.skip_unreadable)
            for concern in (*opened[place].notes, *concerns(opened[place], min_gap)):
                warn(name, concern)
        return opened[place]

    first, *further = options.sources or [str(demo_dataset())]
    sources = _distinct(
        [
            checked(first, needs_test=not options.targets or first in options.targets),
            *(checked(location, needs_test=location in options.targets) for location in further),
        ]
    )
    targets = [checked(location, needs_test=True) for location in options.targets]
    tested = []
    for source in sources:
        has_test = bool(source.query or source.gallery)
        # A source may be for training alone, as long as something is scored.
        must_score = source is sources[0] and (has_test or not (targets or of_a_site))
        if must_score or not (reason := why_unscorable(source, min_gap)):
            tested.append(source)
        elif has_test:
            warn(source.name, f"It is not scored: {reason}")
    scored = _distinct([*tested, *targets])
    for dataset in scored:
        require_scorable(dataset, min_gap)
    if options.combine_all:
        for source in tested:
            warn(
                source.name,
                "combineall trains on the people that it is tested on, so its scores mean nothing.",
            )
        sources = [_combined(source) for source in sources]
    for source, dataset in product(sources, scored):
        if source.name != dataset.name and (count := count_trained_on(source.train, dataset)):
            warn(
                dataset.name,
                f"{count:,} test images have a duplicate in the training images of {source.name}, "
                "which inflates the scores.",
            )
    if sum(len(identities(source.train)) for source in sources) < 2:
        raise InputError(f"{sources[0].root}: training needs images of at least two people. Add some.")
    return Inputs(sources, scored, warnings)


def idle_in_data(datasets: Sequence[Dataset], draws_identities: bool = False) -> Iterator[Idle]:
    if not any(dataset.needs_split for dataset in datasets):
        keys = ["data.test_share"] + ([] if draws_identities else ["data.split_seed"])
        yield Idle(keys, "the data has a split of its own.")
    if not any((dataset.root / "images").is_dir() for dataset in datasets):
        yield Idle(["data.distractors"], "the data has no folder 'images'.")
    if all(crop.seconds is None for dataset in datasets for crop in dataset.query):
        yield Idle(["evaluation.min_gap_seconds"], "the test images have no times.")


def _combined(source: Dataset) -> Dataset:
    tested = dict.fromkeys([*source.query, *source.gallery])
    people = [crop for crop in tested if not (source.distractors and crop.pid == DISTRACTOR)]
    if source.tracks and not source.tested_on_tracks:
        people = [as_track(crop, f"test-{crop.pid}") for crop in people]
    elif source.numbered_apart:
        people = [crop._replace(pid=f"test-{crop.pid}") for crop in people]
    return replace(source, train=[*source.train, *people])


def fingerprint(crops: Sequence[Crop]) -> str:
    """Of the images' content and labels, wherever the files lie."""
    labels = repr([(crop.pid, crop.camid) for crop in crops])
    digest = hashlib.sha256(f"{content_digest([crop.path for crop in crops])}{labels}".encode())
    return f"{len(crops)} images, {digest.hexdigest()[:12]}"


def fingerprints(inputs: Inputs) -> dict[str, str]:
    prints = {f"source {n} train": fingerprint(source.train) for n, source in enumerate(inputs.sources, 1)}
    for n, dataset in enumerate(inputs.scored, 1):
        prints |= {
            f"test set {n} {split}": fingerprint(dataset.splits()[split]) for split in ("query", "gallery")
        }
    return prints
