"""The datasets of a job, opened and checked."""

import hashlib
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product

from reid_nas.config import DataConfig
from reid_nas.data.checks import concerns, require_scorable, why_unscorable, without_unreadable
from reid_nas.data.content import content_digest
from reid_nas.data.dataset import MIN_GAP, Crop, Dataset, identities
from reid_nas.data.discovery import open_dataset
from reid_nas.data.duplicates import count_trained_on
from reid_nas.data.generated import demo_dataset
from reid_nas.data.names import DISTRACTOR
from reid_nas.data.tracks import as_track, with_lone_crops
from reid_nas.spec.effects import Idle
from reid_nas.system.errors import InputError
from reid_nas.system.progress import log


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
