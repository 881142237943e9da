"""Lasting person numbers for tracks."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from reid_nas.config import DataConfig
from reid_nas.config_files import Overrides
from reid_nas.data.checks import without_unreadable
from reid_nas.data.dataset import Crop, Dataset, encode, identities
from reid_nas.data.inputs import open_dataset
from reid_nas.data.tracks import as_track, track_of, track_spans
from reid_nas.footage.association import MAX_TRACKS, Tracks, associate
from reid_nas.jobs.settings import model_settings
from reid_nas.preprocessing import InputKind
from reid_nas.report.links import Linked, links_page
from reid_nas.report.pictures import Pictures
from reid_nas.results import Result
from reid_nas.retrieval.centres import evenly_chosen, mean_features, summed_features
from reid_nas.retrieval.embedder import Embedder, embed_crops, known_cameras, open_embedder
from reid_nas.system.errors import InputError
from reid_nas.system.files import PathLike
from reid_nas.system.outputs import csv_bytes, require_replaceable, write_output
from reid_nas.system.progress import log

_CROPS_PER_TRACK, _TRACKS_AT_ONCE = 8, 4096


def link(
    model: PathLike,
    data: PathLike,
    out: PathLike,
    *,
    threshold: float | None = None,
    embed_images: bool = False,
    overwrite: bool = False,
    torchreid: str | None = None,
    input: InputKind | None = None,
    overrides: Overrides | None = None,
) -> Result:
    """Give tracks lasting person numbers, across visits and cameras.

    Args:
        model: A run folder, a .safetensors, a torchreid checkpoint or an .onnx.
        data: A folder from `crops`, or a CSV manifest with tracks.
        out: The .csv to write, with the columns `camid,track,person`. A page of the links goes beside it.
        threshold: The least mean cosine between one person's tracks. By default each track has its own,
            which is strict unless the site shows that people recur.
        embed_images: Put the pictures into the page, and not in a folder beside it.
        overwrite: Replace a table or a page that is not this command's own untouched output.
        torchreid: The architecture of a torchreid checkpoint, where its weights fit several.
        input: What another program's .onnx takes; by default `normalised`.
        overrides: Config values by dotted key, such as `{"data.labels": "camera"}`.

    Returns:
        The table's `path`, the `page`, the median `threshold` (None if the tracks are too few for one),
        the counts of `tracks` and `people`, and the `unknown_cameras` of an adapted model.
    """
    require_cosine(threshold)
    table = Path(out)
    require_replaceable(table, "link", overwrite, [".csv"])
    require_replaceable(page := table.with_suffix(".html"), "link", overwrite)
    with model_settings("link", overrides) as settings:
        embedder = open_embedder(model, torchreid, settings, input=input)
        crops, spans = _chosen_crops(Path(data), table, settings.data)
        unknown = unknown_cameras(embedder, crops)
        numbers = encode(crop.pid for crop in crops)
        _, first, counts = np.unique(numbers, return_index=True, return_counts=True)
        shown = [crops[row] for row in first + counts // 2]
        tracks = Tracks.of_crops(
            _track_features(embedder, crops, numbers),
            np.arange(len(shown)),
            encode(crop.camid for crop in shown),
            np.array([spans[crop.pid] for crop in shown]),
        )
        people, thresholds = associate(tracks, threshold)
    known = thresholds[np.isfinite(thresholds)]
    threshold = float(np.median(known)) if len(known) else None
    sums, sizes = summed_features(tracks.features, people), np.bincount(people)[people]
    cosines = (np.einsum("nd,nd->n", tracks.features, sums[people]) - 1) / np.maximum(sizes - 1, 1)
    links = [Linked(*row) for row in zip((people + 1).tolist(), shown, cosines.tolist(), strict=True)]
    rows = [{"camid": crop.camid, "track": track_of(crop), "person": person} for person, crop, _ in links]
    write_output(table, csv_bytes(rows), "link")
    with Pictures(page, embed_images) as pictures:
        write_output(page, links_page(links, table.name, pictures), "link")
    found = {"tracks": len(rows), "people": int(people.max()) + 1, "unknown_cameras": unknown}
    return {"path": str(table), "page": str(page), "threshold": threshold} | found


def require_cosine(threshold: float | None) -> None:
    if threshold is not None and not -1 <= threshold <= 1:
        raise InputError(f"--threshold is a cosine, so it must be from -1 to 1, not {threshold}.")


def unknown_cameras(embedder: Embedder, crops: Sequence[Crop]) -> list[str]:
    """Return the cameras that an adapted model has no statistics for, and warn of them."""
    known = known_cameras(embedder)
    unknown = sorted({crop.camid for crop in crops} - {"", *known}) if known else []
    if unknown:
        log.warning(
            f"The model does not know these cameras: {', '.join(unknown)}. It was adapted to "
            f"{', '.join(known)}, and matches others less well. Run `reid-nas adapt` on this site."
        )
    return unknown


def tracked_crops(dataset: Dataset) -> list[Crop]:
    """Return the crops of all splits of a dataset of tracks."""
    tested = [*dataset.query, *dataset.gallery]
    if tested and not dataset.tested_on_tracks:
        shared = identities(dataset.train) & identities(as_track(crop, crop.pid) for crop in tested)
        prefix = "test-" * bool(shared)
        log.warning(f"The test images are labelled by person, and are taken as the tracks {prefix}<pid>.")
        tested = [as_track(crop, prefix + crop.pid) for crop in tested]
    return [*dataset.train, *tested]


def _chosen_crops(location: Path, out: Path, options: DataConfig) -> tuple[list[Crop], dict[str, np.ndarray]]:
    """Return a few readable crops of each track, track by track, and the frames that each track spans."""
    dataset = open_dataset(location, options, needs_test=False, needs_labels=False)
    if out.exists() and out.samefile(dataset.root):
        raise InputError(f"--out {out} is the manifest itself, and would be lost. Choose another name.")
    if not dataset.tracks:
        raise InputError(
            f"{location} has no tracks. Make them with `reid-nas crops`, give the manifest a `track` column, "
            "or set data.labels=camera."
        )
    crops = tracked_crops(dataset)
    if (count := len(identities(crops))) > MAX_TRACKS:
        raise InputError(f"{location} has {count:,} tracks, and the limit is {MAX_TRACKS:,}. Divide it.")
    if any(crop.frame is None and crop.seconds is None for crop in crops):
        log.warning("The tracks have no frames or times, so two of one camera are never linked.")
    chosen = [crops[row] for row in evenly_chosen(encode(crop.pid for crop in crops), _CROPS_PER_TRACK)]
    dataset = without_unreadable(
        replace(dataset, train=chosen, query=[], gallery=[]), options.skip_unreadable
    )
    for note in dataset.notes:
        log.warning(f"{dataset.name}: {note}")
    return list(dataset.train), dict(zip((crop.pid for crop in crops), track_spans(crops), strict=True))


def _track_features(embedder: Embedder, crops: Sequence[Crop], numbers: np.ndarray) -> np.ndarray:
    means = []
    for start in range(0, numbers[-1] + 1, _TRACKS_AT_ONCE):
        rows = slice(*np.searchsorted(numbers, [start, start + _TRACKS_AT_ONCE]))
        features = embed_crops(embedder, [c.path for c in crops[rows]], [c.camid for c in crops[rows]])
        means.append(mean_features(features, numbers[rows] - start))
    return np.concatenate(means)
