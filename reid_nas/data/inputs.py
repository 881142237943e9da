"""Find, open and check the datasets of a job, from the paths that a user gave."""

import hashlib
import mimetypes
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from statistics import median

from reid_nas.config import DataConfig
from reid_nas.data.checks import (
    concerns,
    require_scorable,
    why_unscorable,
    without_test_images,
    without_unreadable,
)
from reid_nas.data.dataset import (
    DISTRACTOR,
    MIN_GAP,
    Crop,
    Dataset,
    DataVersion,
    Reader,
    identities,
    with_balanced_queries,
    with_drawn_split,
    with_one_spelling,
    without_unlabelled,
)
from reid_nas.data.files import content_digest, entries, is_image_name, sampled
from reid_nas.data.folders import (
    images_in,
    recognise_flat,
    recognise_people,
    recognise_unlabelled,
    subfolders,
)
from reid_nas.data.generated import demo_dataset
from reid_nas.data.images import read_samples
from reid_nas.data.layouts import recognise, recognise_torchreid
from reid_nas.data.levels import Levels, marked_levels
from reid_nas.data.manifest import is_manifest, read_manifest
from reid_nas.data.store import prune_cache
from reid_nas.data.tracks import as_track, with_lone_crops, with_tracks
from reid_nas.system.errors import InputError, NoLabels
from reid_nas.system.files import RUN_RECORD, PathLike
from reid_nas.system.progress import log

_MAX_DEPTH = 4
_SHAPES_SAMPLED = 64
_CRC_FINGERPRINT = re.compile(r"\d+ images, [0-9a-f]{12}")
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
    location: PathLike,
    options: DataConfig,
    min_gap: float = MIN_GAP,
    *,
    needs_test: bool = True,
    needs_labels: bool = True,
    version: DataVersion = DataVersion.CURRENT,
) -> Dataset:
    """Find and read the one dataset that a path means.

    Args:
        location: A manifest, or a folder that is a dataset or has one below it.
        options: How to read and split it.
        min_gap: The seconds within which a match from the query's camera does not count.
        needs_test: If False, no test split is drawn from a dataset that is all training data.
        needs_labels: If False, unlabelled crops are accepted, with an empty `pid`, and a few plain
            folders are cameras rather than people. If both are False, no split is ever drawn.
        version: An earlier one reads the data as a run of an earlier release did.
    """
    path = Path(os.path.abspath(os.path.expanduser(location)))
    if not os.path.isfile(path) and not os.path.isdir(path):
        raise InputError(f"{location} does not exist. {_EXPECTED}")
    dataset = replace(_read(path, options, needs_labels), same_camera=options.same_camera, min_gap=min_gap)
    if version is DataVersion.CURRENT:
        dataset = without_unlabelled(dataset)
    if version is not DataVersion.AS_WRITTEN:
        dataset = with_one_spelling(with_one_spelling(dataset, "camid"), "pid")
    if options.labels == "camera" and dataset.labelled and not dataset.tracks:
        dataset = with_tracks(dataset)
    if not dataset.labelled or not (needs_test or needs_labels):
        dataset = replace(dataset, needs_split=False)
    elif dataset.needs_split or (needs_test and not dataset.query and not dataset.gallery):
        dataset = with_drawn_split(dataset, options.test_share, options.split_seed, version)
    if version is DataVersion.CURRENT:
        dataset = with_balanced_queries(dataset)
    if dataset.tested_on_tracks and dataset.query:
        dataset = replace(dataset, same_camera=True).noting(
            "The test is on tracks, so it is scored within each camera, and another track of the same "
            "person counts as wrong."
        )
    return dataset


def _advice_on(file: Path) -> str | None:
    """Return advice for a file that was given in place of a dataset, such as an archive or a video."""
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


def _read(top: Path, options: DataConfig, needs_labels: bool) -> Dataset:
    if top.is_file():
        if advice := _advice_on(top):
            raise InputError(advice)
        return read_manifest(top, options.labels == "camera", needs_labels)

    def manifests(folder: Path, by_alias: bool = True, needs_labels: bool = needs_labels) -> Found:
        tables = [Path(e.path) for e in entries(folder) if e.name.lower().endswith((".csv", ".tsv"))]
        return {
            table: partial(read_manifest, table, options.labels == "camera", needs_labels)
            for table in tables
            if is_manifest(table, by_alias, needs_labels)
        }

    def standard(folder: Path) -> Found:
        return {folder: reader} if (reader := recognise(folder, options)) else manifests(folder, False)

    def by(recogniser: Callable[[Path], Reader | None]) -> Callable[[Path], Found]:
        return lambda folder: {folder: reader} if (reader := recogniser(folder)) else {}

    # The surest signs of a dataset come first. Many other tables have columns like `image` and `label`.
    weaker = [by(recognise_people), manifests] if needs_labels else [manifests, by(_recognise_site)]
    for look in (standard, by(recognise_torchreid), *weaker, by(recognise_flat)):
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
                for table in manifests(top, needs_labels=False) | manifests(place, needs_labels=False):
                    dataset = dataset.noting(f"The manifest {table} is not used. To use it, give its path.")
            return dataset
    files = (Path(entry.path) for entry in entries(top) if not is_image_name(entry.name))
    advice = next(filter(None, map(_advice_on, files)), None)
    if needs_labels and not advice and images_in(top):
        advice = "Its images have no labels: neither their names nor a manifest say who is in them."
    raise NoLabels(f"No dataset was found in {top}. " + (f"{advice}\n" if advice else "") + _EXPECTED)


def _recognise_site(folder: Path) -> Reader | None:
    return recognise_unlabelled(folder) or recognise_people(folder)


def _search(folder: Path, look: Callable[[Path], Found], visited: set[str], depth: int = 0) -> Found:
    """Return what `look` finds in `folder`, or else in the folders below it. Run folders are skipped."""
    real = os.path.realpath(folder)
    if real in visited or (depth and (os.path.exists(folder / RUN_RECORD) or not os.access(folder, os.R_OK))):
        return {}
    visited.add(real)
    found = look(folder)
    if not found and depth < _MAX_DEPTH:
        for inner in subfolders(folder):
            found |= _search(inner, look, visited, depth + 1)
    return found


@dataclass(frozen=True)
class Inputs:
    sources: Sequence[Dataset]
    scored: Sequence[Dataset]
    """The sources that have a test split, then the targets."""
    warnings: Sequence[str]
    """The notes and concerns about the data, each beginning with its dataset's name."""
    version: DataVersion = DataVersion.CURRENT

    @property
    def all(self) -> list[Dataset]:
        return _distinct([*self.sources, *self.scored])

    @property
    def levels(self) -> Levels | None:
        """Return the levels of the first source that has 16-bit images, for the trained model to store."""
        return _first_levels(self.sources)

    @property
    def training_paths(self) -> list[str]:
        return [crop.path for source in self.sources for crop in source.train]

    @cached_property
    def aspect_ratio(self) -> float:
        """Return the median height over width of an even sample of the training crops."""
        paths, ratios = self.training_paths, []
        count = min(len(paths), _SHAPES_SAMPLED)
        for n in range(count):
            with suppress(InputError):  # a large set is not checked in full, and training names the file
                height, width = read_samples(paths[n * len(paths) // count]).shape[:2]
                ratios.append(height / width)
        return median(ratios)


def _first_levels(datasets: Iterable[Dataset]) -> Levels | None:
    levels = (marked_levels(dataset.crops[0].path) for dataset in datasets if dataset.crops)
    return next(filter(None, levels), None)


def _distinct(datasets: Sequence[Dataset]) -> list[Dataset]:
    return list({dataset.name: dataset for dataset in datasets}.values())


def open_inputs(
    options: DataConfig,
    min_gap: float = MIN_GAP,
    of_a_site: bool = False,
    *,
    needs_labels: bool = True,
    fewest_tested: int | None = None,
    begun: Mapping[str, str] | None = None,
) -> Inputs:
    """Open and check the sources and the targets, and warn of anything that affects the scores.

    Args:
        options: The datasets, and how to read and split them.
        min_gap: The seconds within which a match from the query's camera does not count.
        of_a_site: The sources need no labels, and no test split is drawn from them.
        needs_labels: If False, a source may be unlabelled crops, each of which is then a track of its own.
            A labelled one is split as usual, and `scored` may be empty.
        fewest_tested: If given, the first source is the user's site, and the others only add training images.
            No test split of fewer people than this is drawn, since cross-validation uses them better.
        begun: The fingerprints of a run that is to continue. If an earlier release made them, the data is
            read by that release's rules, since other images or identities would not fit the checkpoint.
    """
    if not options.sources:
        log.info("No --data was given, so this is the demo, on generated pedestrians.")
    prune_cache()
    opened = partial(_open_inputs, options, min_gap, of_a_site, needs_labels and not of_a_site, fewest_tested)
    is_earlier = any(map(_CRC_FINGERPRINT.fullmatch, (begun or {}).values()))
    inputs = opened(DataVersion.CRC if is_earlier else DataVersion.CURRENT)
    if is_earlier and fingerprints(inputs) != begun:
        with suppress(InputError):
            if fingerprints(as_written := opened(DataVersion.AS_WRITTEN)) == begun:
                inputs = as_written
    for warning in inputs.warnings:
        log.warning(warning)
    return inputs


def _open_inputs(
    options: DataConfig,
    min_gap: float,
    of_a_site: bool,
    needs_labels: bool,
    fewest_tested: int | None,
    version: DataVersion,
) -> Inputs:
    opened: dict[str, Dataset] = {}
    first, *further = options.sources or [str(demo_dataset())]

    def checked(location: str, needs_test: bool) -> Dataset:
        is_target = location in options.targets
        needs_test = is_target or (needs_test and not of_a_site)
        dataset = open_dataset(
            location,
            options,
            min_gap,
            needs_test=needs_test,
            needs_labels=needs_labels or is_target,
            version=version,
        )
        is_worth_testing = location == first and len(identities(dataset.query)) >= (fewest_tested or 0)
        if fewest_tested and dataset.needs_split and not (is_target or is_worth_testing):
            dataset = open_dataset(location, options, min_gap, needs_test=False, needs_labels=False)
        place = os.path.realpath(dataset.root)
        if place not in opened:
            dataset = dataset if dataset.labelled else with_lone_crops(dataset, not of_a_site)
            taken = [other.name for other in opened.values()]
            name = f"{dataset.name}-{len(taken) + 1}" if dataset.name in taken else dataset.name
            dataset = replace(dataset, name=name)
            opened[place] = without_unreadable(
                dataset, options.skip_unreadable, _first_levels(opened.values()), version
            )
        return opened[place]

    sources = _distinct([checked(first, not options.targets), *(checked(other, False) for other in further)])
    targets = [checked(location, True) for location in options.targets]
    tested, warnings = [], []
    for source in sources[:1] if fewest_tested else sources:
        has_test = bool(source.query or source.gallery)
        # A source may be for training alone, as long as something is scored.
        must_score = source is sources[0] and (has_test or (needs_labels and not targets))
        if must_score or not (reason := why_unscorable(source)):
            tested.append(source)
        elif has_test:
            warnings.append(f"{source.name}: It is not scored: {reason}")
    scored = _distinct([*tested, *targets])
    for dataset in scored:
        require_scorable(dataset)

    as_written = version is DataVersion.AS_WRITTEN
    if not as_written:
        sources = [without_test_images(source, scored, version.checksum) for source in sources]
    if fewest_tested:
        others = [_without_copies(source, sources[0], warnings) for source in sources[1:]]
        sources[1:] = [source for source in others if source.train]
    latest = {dataset.name: dataset for dataset in (*opened.values(), *sources)}
    scored = [latest[dataset.name] for dataset in scored]
    concerns_of = {name: concerns(dataset) for name, dataset in latest.items()}
    if options.combine_all:
        warnings += [
            f"{source.name}: combineall trains on the people of its test, so its scores mean nothing."
            for source in tested
        ]
        others = [] if as_written else [dataset for dataset in scored if dataset not in sources]
        sources = [
            without_test_images(_with_test_people(source), others, version.checksum) for source in sources
        ]
        latest |= {source.name: source for source in sources}
    warnings += [f"{name}: {text}" for name in latest for text in (*latest[name].notes, *concerns_of[name])]
    if sum(len(identities(source.train)) for source in sources) < 2:
        notes = "".join(f"\n  {warning}" for warning in warnings)
        raise InputError(f"{sources[0].root}: training needs images of at least two people. Add some.{notes}")
    return Inputs(sources, scored, warnings, version)


def _without_copies(source: Dataset, site: Dataset, warnings: list[str]) -> Dataset:
    """Remove a source's copies of the site's crops, which would leak the site's held-out people."""
    kept = without_test_images(source, [replace(site, query=site.train, gallery=())])
    if copies := len(source.train) - len(kept.train):
        warnings.append(f"{source.name}: {copies:,} images are also in {site.name}, and count only there.")
    return replace(kept, notes=source.notes)


def _with_test_people(source: Dataset) -> Dataset:
    """Add the test people to the training split."""
    tested = dict.fromkeys([*source.query, *source.gallery])
    people = [crop for crop in tested if not (source.distractors and crop.pid == DISTRACTOR)]
    if source.tracks and not source.tested_on_tracks:
        people = [as_track(crop, f"test-{crop.pid}") for crop in people]
    elif source.numbered_apart:
        people = [crop._replace(pid=f"test-{crop.pid}") for crop in people]
    return replace(source, train=[*source.train, *people])


def fingerprint(crops: Sequence[Crop], version: DataVersion = DataVersion.CURRENT) -> str:
    """Hash the labels and the images' content, wherever the files lie. A large set is sampled."""
    paths, labels = [crop.path for crop in crops], repr([(crop.pid, crop.camid) for crop in crops])
    content = content_digest(paths if version is DataVersion.AS_WRITTEN else sampled(paths), version.checksum)
    digits = 16 if version is DataVersion.CURRENT else 12  # the length tells `open_inputs` the version
    return f"{len(crops)} images, {hashlib.sha256(f'{content}{labels}'.encode()).hexdigest()[:digits]}"


def fingerprints(inputs: Inputs) -> dict[str, str]:
    """Return the fingerprint of each split, by which a continued run knows its data."""
    parts = {f"source {n} train": source.train for n, source in enumerate(inputs.sources, 1)}
    for n, dataset in enumerate(inputs.scored, 1):
        parts |= {f"test set {n} query": dataset.query, f"test set {n} gallery": dataset.gallery}
    return {part: fingerprint(crops, inputs.version) for part, crops in parts.items()}
