"""Lasting person numbers for tracks."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from reid_nas.config import DataConfig
from reid_nas.data.checks import without_unreadable
from reid_nas.data.dataset import Crop, encode, identities
from reid_nas.data.inputs import open_dataset
from reid_nas.data.tracks import as_track, track_of, track_spans
from reid_nas.footage.association import Tracks, associate
from reid_nas.report.links import Linked, page_of, write_link_pages
from reid_nas.results import Result
from reid_nas.retrieval.centres import evenly_chosen, mean_features, summed_features
from reid_nas.retrieval.embedder import Embedder, embed_crops
from reid_nas.runs.summary import write_table
from reid_nas.system.errors import InputError
from reid_nas.system.files import require_writable_file
from reid_nas.system.progress import log

_CROPS_PER_TRACK, _TRACKS_AT_ONCE = 8, 4096


def link(
    embedder: Embedder, location: Path, out: Path, threshold: float | None, options: DataConfig
) -> Result:
    crops = _tracked_crops(location, out, options)
    numbers, cameras = encode(crop.pid for crop in crops), encode(crop.camid for crop in crops)
    first = np.unique(numbers, return_index=True)[1]
    features = _track_features(embedder, crops, numbers)
    tracks = Tracks.of_crops(features, np.arange(len(first)), cameras[first], track_spans(crops)[first])
    if threshold is None and (threshold := tracks.threshold()) is None:
        raise InputError(
            f"No two tracks of {location} share a frame, so nothing shows how alike strangers are. "
            "Give --threshold, a cosine such as 0.6."
        )
    people = associate(tracks, threshold)
    rows = [
        {"camid": crops[row].camid, "track": track_of(crops[row]), "person": person + 1}
        for row, person in zip(first.tolist(), people.tolist(), strict=True)
    ]
    write_table(rows, out)
    # Each track's mean cosine to its person's other tracks.
    sums, sizes = summed_features(tracks.features, people), np.bincount(people)[people]
    cosines = (np.einsum("nd,nd->n", tracks.features, sums[people]) - 1) / np.maximum(sizes - 1, 1)
    middle = np.argsort(numbers, kind="stable")[
        np.cumsum(np.bincount(numbers)) - np.bincount(numbers) // 2 - 1
    ]
    linked = [
        Linked(rows[t]["person"], crops[middle[t]], float(cosines[t])) for t in np.flatnonzero(sizes > 1)
    ]
    write_link_pages(linked, out, threshold)
    counts = {"tracks": len(first), "people": int(people.max()) + 1}
    return {"path": str(out), "page": str(page_of(out, 1)), "threshold": threshold} | counts


def _tracked_crops(location: Path, out: Path, options: DataConfig) -> list[Crop]:
    if out.suffix.lower() != ".csv":
        raise InputError(f"--out {out}: the name must end in .csv.")
    dataset = open_dataset(location, options, needs_test=False, needs_labels=False)
    if out.exists() and out.samefile(dataset.root):
        raise InputError(f"--out {out} is the manifest itself, and would be lost. Choose another name.")
    require_writable_file(out)
    if not dataset.tracks:
        raise InputError(
            f"{location} has no tracks. Make them with `reid-nas crops`, give the manifest a `track` column, "
            "or set data.labels=camera."
        )
    dataset = without_unreadable(dataset, options.skip_unreadable)
    for note in dataset.notes:
        log.warning(f"{dataset.name}: {note}")
    tested = [*dataset.query, *dataset.gallery]
    if tested and not dataset.tested_on_tracks:
        shared = identities(dataset.train) & identities(as_track(crop, crop.pid) for crop in tested)
        prefix = "test-" * bool(shared)
        log.warning(f"The test images are labelled by person, and are taken as the tracks {prefix}<pid>.")
        tested = [as_track(crop, prefix + crop.pid) for crop in tested]
    crops = [*dataset.train, *tested]
    if any(crop.frame is None and crop.seconds is None for crop in crops):
        log.warning("The tracks have no frames or times, so two of one camera are never linked.")
    return crops


def _track_features(embedder: Embedder, crops: Sequence[Crop], numbers: np.ndarray) -> np.ndarray:
    chosen, means = evenly_chosen(numbers, _CROPS_PER_TRACK), []
    for rows in np.split(
        chosen, np.searchsorted(numbers[chosen], range(_TRACKS_AT_ONCE, numbers.max() + 1, _TRACKS_AT_ONCE))
    ):
        features = embed_crops(
            embedder, [crops[row].path for row in rows], [crops[row].camid for row in rows]
        )
        means.append(mean_features(features, numbers[rows] - numbers[rows[0]]))
    return np.concatenate(means)
