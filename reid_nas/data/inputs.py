"""The datasets of a job, opened and checked."""

import hashlib
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace

from reid_nas.data.checks import (
    concerns,
    content_digest,
    require_scorable,
    why_unscorable,
    without_unreadable,
)
from reid_nas.data.dataset import Crop, Dataset, identities
from reid_nas.data.discovery import open_dataset
from reid_nas.data.generated import demo_dataset
from reid_nas.data.layouts import DISTRACTOR
from reid_nas.spec.config import DataConfig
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


def open_inputs(options: DataConfig) -> Inputs:
    if not options.sources:
        log.info("No --data was given, so this is the demo, on generated pedestrians.")
    opened: dict[str, Dataset] = {}
    warnings: list[str] = []

    def checked(location: str) -> Dataset:
        dataset = open_dataset(location, options)
        place = os.path.realpath(dataset.root)
        if place not in opened:
            taken = [other.name for other in opened.values()]
            name = f"{dataset.name}-{len(taken) + 1}" if dataset.name in taken else dataset.name
            opened[place] = without_unreadable(replace(dataset, name=name), options.skip_unreadable)
            for concern in (*dataset.notes, *concerns(opened[place])):
                warnings.append(f"{name}: {concern}")
                log.warning(warnings[-1])
        return opened[place]

    sources = _distinct([checked(location) for location in options.sources or [str(demo_dataset())]])
    targets = [checked(location) for location in options.targets]
    # A further source may be for training alone.
    scored = _distinct([sources[0], *(s for s in sources[1:] if not why_unscorable(s)), *targets])
    for dataset in scored:
        require_scorable(dataset)
    if options.combine_all:
        sources = [_combined(source) for source in sources]
    if sum(len(identities(source.train)) for source in sources) < 2:
        raise InputError(f"{sources[0].root}: training needs images of at least two people. Add some.")
    return Inputs(sources, scored, warnings)


def _combined(source: Dataset) -> Dataset:
    log.warning(
        f"combineall trains on the identities that {source.name} is tested on, so its scores mean nothing."
    )
    tested = dict.fromkeys([*source.query, *source.gallery])
    people = [crop for crop in tested if not (source.distractors and crop.pid == DISTRACTOR)]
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
