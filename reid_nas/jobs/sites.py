"""Work on a site's crops: adapt a model to them, link their tracks, and find a person among them."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from reid_nas.config import Config, DataConfig
from reid_nas.config_files import Overrides, read_request
from reid_nas.data.checks import at_depth_of, readable_images, without_unreadable
from reid_nas.data.dataset import Crop, Dataset, encode, identities
from reid_nas.data.files import split_box
from reid_nas.data.images import read_image
from reid_nas.data.inputs import open_dataset
from reid_nas.data.manifest import is_manifest, read_manifest
from reid_nas.data.tracks import as_track, track_of, track_spans
from reid_nas.jobs.pipeline import run_job
from reid_nas.jobs.settings import Locations, listed, model_settings
from reid_nas.models.network import Network
from reid_nas.preprocessing import InputKind
from reid_nas.report.page import Linked, links_page
from reid_nas.report.pictures import Pictures, draw_sheet
from reid_nas.results import Result
from reid_nas.retrieval.association import COHESION, MAX_TRACKS, Tracks, associate
from reid_nas.retrieval.distances import cosines_to, evenly_chosen, mean_features, nearest, summed_features
from reid_nas.retrieval.embedder import Embedder, embed_crops, embedder_for, known_cameras, signature_of
from reid_nas.retrieval.features import as_text, read_arrays, read_embeddings
from reid_nas.retrieval.input_kind import with_input_found
from reid_nas.retrieval.loader import Model, open_model
from reid_nas.retrieval.thresholds import FALSE_ALARMS, query_threshold
from reid_nas.system.errors import InputError
from reid_nas.system.files import PathLike
from reid_nas.system.hardware import choose_device
from reid_nas.system.outputs import csv_bytes, require_replaceable, write_output
from reid_nas.system.progress import log

_CROPS_PER_TRACK, _TRACKS_AT_ONCE = 8, 4096


def adapt(
    model: PathLike,
    data: PathLike,
    *,
    out: PathLike | None = None,
    config: PathLike | None = None,
    targets: Locations = (),
    torchreid: str | None = None,
    overrides: Overrides | None = None,
) -> Result:
    """Fit a trained model to a site's cameras, with no labels. The same call continues an unfinished run.

    Args:
        model: A run folder, a .safetensors or a torchreid checkpoint.
        data: The site's crops: a folder from `crops`, a CSV manifest with or without tracks, or a folder
            with a sub-folder for each camera.
        out: The run folder; by default `runs/<dataset>`.
        config: A YAML file, which builds on the `adapt` preset.
        targets: Labelled datasets to score the result on.
        torchreid: The architecture of a torchreid checkpoint, where its weights fit several.
        overrides: Config values by dotted key, such as `{"train.minutes": 10}`.

    Returns:
        `metrics.json`, with the run's `folder`. `site` holds its `cameras`, its `threshold`, and under
        `held_out` the mAP `before`, with the `statistics` alone and `after`; None without enough tracks.
    """
    given = {"train.start_from": os.fspath(model), "train.adapt": True, "data.sources": [os.fspath(data)]}
    given |= {"train.from_torchreid": torchreid} if torchreid else {}
    scored = {"data.targets": listed(targets)} if listed(targets) else {}
    return run_job(read_request(config, given | scored | dict(overrides or {})), out)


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
        threshold: The lowest mean cosine between one person's tracks, after each camera's mean feature is
            subtracted. By default each track has its own, which is strict unless people recur at the site.
        embed_images: Put the pictures into the page, and not in a folder beside it.
        overwrite: Replace a table or a page that this command did not write, or that was edited since.
        torchreid: The architecture of a torchreid checkpoint, where its weights fit several.
        input: The values that another program's .onnx takes: `normalised`, `centred`, `rgb01`, `rgb255` or
            `bgr255`. By default this is found from the crops.
        overrides: Config values by dotted key, such as `{"data.labels": "camera"}`.

    Returns:
        The table's `path`, the `page`, the median `threshold` (None if the tracks are too few for one),
        the counts of `tracks` and `people`, and the `unknown_cameras` of an adapted model.
    """
    _require_cosine(threshold)
    table = Path(out)
    require_replaceable(table, "link", overwrite, [".csv"])
    page = table.with_suffix(".html")
    require_replaceable(page, "link", overwrite)
    with model_settings("link", overrides) as settings:
        opened = open_model(model, torchreid, (settings.data.height, settings.data.width), input)
        crops, spans = _chosen_crops(Path(data), table, settings.data)
        embedder = _embedder(opened, [crop.path for crop in crops], settings)
        unknown = _unknown_cameras(embedder, crops)
        numbers = encode(crop.pid for crop in crops)
        _, first, counts = np.unique(numbers, return_index=True, return_counts=True)
        shown = [crops[row] for row in first + counts // 2]
        tracks = Tracks.of_crops(
            _track_features(embedder, crops, numbers),
            np.arange(len(shown)),
            encode(crop.camid for crop in shown),
            np.array([spans[crop.pid] for crop in shown]),
        )
        people, thresholds = associate(tracks, threshold, cohesion=COHESION if threshold is None else 0)
    known = thresholds[np.isfinite(thresholds)]
    threshold = float(np.median(known)) if len(known) else None
    # Each track's mean cosine to the other tracks of its person.
    sums, sizes = summed_features(tracks.features, people), np.bincount(people)[people]
    cosines = (np.einsum("nd,nd->n", tracks.features, sums[people]) - 1) / np.maximum(sizes - 1, 1)
    links = [Linked(*row) for row in zip((people + 1).tolist(), shown, cosines.tolist(), strict=True)]
    rows = [{"camid": crop.camid, "track": track_of(crop), "person": person} for person, crop, _ in links]
    write_output(table, csv_bytes(rows), "link")
    with Pictures(page, embed_images, embedder.levels) as pictures:
        write_output(page, links_page(links, table.name, pictures), "link")
    found = {"tracks": len(rows), "people": int(people.max()) + 1, "unknown_cameras": unknown}
    return {"path": str(table), "page": str(page), "threshold": threshold} | found


def _embedder(model: Model, crops: Sequence[str], settings: Config) -> Embedder:
    """Make a model's embedder. The crops show which input another program's ONNX file takes."""
    return embedder_for(with_input_found(model, crops), choose_device(settings.device))


def _require_cosine(threshold: float | None) -> None:
    if threshold is not None and not -1 <= threshold <= 1:
        raise InputError(f"--threshold is a cosine, so it must be from -1 to 1, not {threshold}.")


def _unknown_cameras(embedder: Embedder, crops: Sequence[Crop]) -> list[str]:
    """Return the cameras that an adapted model has no statistics for, and warn of them."""
    known = known_cameras(embedder)
    unknown = sorted({crop.camid for crop in crops} - {"", *known}) if known else []
    if unknown:
        log.warning(
            f"The model does not know these cameras: {', '.join(unknown)}. It was adapted to "
            f"{', '.join(known)}, and matches others less well. Run `reid-nas adapt` on this site."
        )
    return unknown


def _tracked_crops(dataset: Dataset) -> list[Crop]:
    """Return the crops of all splits of a dataset of tracks."""
    tested = [*dataset.query, *dataset.gallery]
    if tested and not dataset.tested_on_tracks:
        shared = identities(dataset.train) & identities(as_track(crop, crop.pid) for crop in tested)
        prefix = "test-" if shared else ""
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
    crops = _tracked_crops(dataset)
    if (count := len(identities(crops))) > MAX_TRACKS:
        raise InputError(f"{location} has {count:,} tracks, and the limit is {MAX_TRACKS:,}. Divide it.")
    if any(crop.frame is None and crop.seconds is None for crop in crops):
        log.warning("The tracks have no frames or times, so two of one camera are never linked.")
    chosen = [crops[row] for row in evenly_chosen(encode(crop.pid for crop in crops), _CROPS_PER_TRACK)]
    spans = dict(zip((crop.pid for crop in crops), track_spans(crops), strict=True))
    return _readable_crops(replace(dataset, train=chosen, query=[], gallery=[]), options), spans


def _readable_crops(site: Dataset, options: DataConfig) -> list[Crop]:
    """Check a site's files, show its notes as warnings, and return its readable crops."""
    site = without_unreadable(site, options.skip_unreadable)
    for note in site.notes:
        log.warning(f"{site.name}: {note}")
    return list(site.train)


def _track_features(embedder: Embedder, crops: Sequence[Crop], numbers: np.ndarray) -> np.ndarray:
    """Return each track's mean feature. Tracks are embedded in blocks, to limit the memory."""
    means = []
    for start in range(0, numbers[-1] + 1, _TRACKS_AT_ONCE):
        rows = slice(*np.searchsorted(numbers, [start, start + _TRACKS_AT_ONCE]))
        features = embed_crops(embedder, [c.path for c in crops[rows]], [c.camid for c in crops[rows]])
        means.append(mean_features(features, numbers[rows] - start))
    return np.concatenate(means)


def query(
    model: PathLike,
    image: PathLike,
    gallery: PathLike,
    *,
    top: int = 10,
    threshold: float | None = None,
    camera: str | None = None,
    sheet: PathLike | None = None,
    overwrite: bool = False,
    metric: str = "cosine",
    torchreid: str | None = None,
    input: InputKind | None = None,
    overrides: Overrides | None = None,
) -> Result:
    """Find a person in a gallery, or where and when they appear at a site.

    Args:
        model: A run folder, a .safetensors, a torchreid checkpoint or an .onnx.
        image: A crop of the person, or a frame with their box, as in `frame.jpg#xywh=40,10,64,128`.
        gallery: A folder of crops, a site (a folder from `crops`, or a manifest), or an .npz from `embed`.
        top: How many matches to return.
        threshold: The lowest cosine at which a match passes as the same person. By default it is set so
            that at most 5 of 100 people who are not in the gallery get a false match.
        camera: For an adapted model, the camera of `image`, and of `gallery` if that is a plain folder.
        sheet: A .png or .jpg in which to draw the matches.
        overwrite: Replace a `sheet` that this command did not write, or that was edited since.
        metric: `cosine` or `euclidean`.
        torchreid: The architecture of a torchreid checkpoint, where its weights fit several.
        input: The values that another program's .onnx takes: `normalised`, `centred`, `rgb01`, `rgb255` or
            `bgr255`. By default this is found from the crops.
        overrides: Config values by dotted key, such as `{"device": "cpu"}`.

    Returns:
        `matches`, nearest first, each with its `rank`, `path`, `distance`, `cosine` and `passes`. At a site
        a match is a track, with its best crop, `camera`, `track`, and first and last `_frame` and `_seconds`.
        `passing` counts those that pass among all the gallery's `appearances`. The `threshold` is None,
        and nothing passes, if they are too few to set it. `false_alarms` is the rate that it was set for.
    """
    if top < 1:
        raise InputError(f"top must be at least 1, not {top}.")
    _require_cosine(threshold)
    if sheet:
        require_replaceable(Path(sheet), "sheet", overwrite, (".png", ".jpg", ".jpeg"))
    image = os.fspath(image)
    _require_crop(image)
    overrides = {"evaluation.metric": metric} | dict(overrides or {})
    with model_settings("query", overrides) as settings:
        opened = open_model(model, torchreid, (settings.data.height, settings.data.width), input)
        known = list(opened.module.site.cameras) if isinstance(opened.module, Network) else []
        if camera is not None and camera not in known:
            remedy = f"Its cameras are: {', '.join(known)}." if known else "It has not been adapted."
            raise InputError(f"--camera: {model} has no statistics for '{camera}'. {remedy}")
        if Path(gallery).suffix.lower() == ".npz":
            embedder, crops, features, root = _read_gallery(Path(gallery), opened, settings)
        else:
            embedder, crops, features, root = _embed_gallery(Path(gallery), opened, camera, settings)
        wanted = embed_crops(embedder, [at_depth_of(crops[0].path, image)], [camera or ""])[0]
        cosines = cosines_to(wanted, features)
        ranked = nearest(wanted, features, settings.evaluation.metric, len(crops))
    # An appearance is a track, or an image without one. Each is represented by its nearest crop.
    appearances: dict[str | int, list[int]] = {}
    for row, _ in ranked:
        appearances.setdefault(crops[row].pid or row, []).append(row)
    best, distances = [rows[0] for rows in appearances.values()], dict(ranked)
    rate = None
    if threshold is None:
        threshold, rate = query_threshold(cosines[best], features[best]), FALSE_ALARMS
    passes = cosines >= (np.inf if threshold is None else threshold)
    matches: list[Result] = []
    for rank, rows in enumerate(list(appearances.values())[:top], 1):
        row = rows[0]
        match = {
            "rank": rank,
            "path": crops[row].path,
            "distance": distances[row],
            "cosine": float(cosines[row]),
            "passes": bool(passes[row]),
        }
        matches.append(match | _where_and_when([crops[own] for own in rows]))
    if sheet:
        files = (split_box(str(path))[0] for path in (image, *(root / crop.path for crop in crops)))
        if os.path.exists(sheet) and os.path.realpath(sheet) in map(os.path.realpath, files):
            raise InputError(f"--sheet {sheet} is one of the images, and would be lost. Choose another name.")
        picture = draw_sheet(image, matches, root, Path(sheet).suffix, embedder.levels)
        write_output(Path(sheet), picture, "sheet")
    return {
        "query": image,
        "metric": settings.evaluation.metric,
        "threshold": threshold,
        "false_alarms": rate,
        "appearances": len(best),
        "passing": int(passes[best].sum()),
        "matches": matches,
    }


def _require_crop(image: str) -> None:
    """Refuse a whole frame: a picture that is wider than tall, or has exactly a portrait video's shape."""
    height, width = read_image(image).shape[:2]
    is_frame = width > height or (width >= 240 and height * 9 in (width * 16, width * 12))
    if is_frame and split_box(image)[1] is None:
        raise InputError(
            f"{image} is {width}x{height} pixels, the shape of a whole frame and not of one person's crop. "
            f"Cut the person out, or name their box: '{image}#xywh=LEFT,TOP,WIDTH,HEIGHT'. "
            f"If it is a crop, its box is 0,0,{width},{height}."
        )


class _Gallery(NamedTuple):
    embedder: Embedder
    crops: list[Crop]
    """A crop's `pid` is its track, if it has one."""
    features: np.ndarray
    root: Path
    """The folder that relative paths start from."""


def _read_gallery(location: Path, model: Model, settings: Config) -> _Gallery:
    """Read the features that `embed` stored, and look up the tracks of their crops."""
    embedder = _embedder(model, [] if model.known_input else _embedded_images(location), settings)
    paths, features, root = read_embeddings(location, signature_of(embedder))
    files = [os.path.abspath(root / path) for path in paths]
    crops_by_path = {crop.path: crop for crop in _site_at(Path(os.path.commonpath(files))).train}
    crops = [
        crops_by_path.get(file, Crop("", "", ""))._replace(path=path)
        for file, path in zip(files, paths, strict=True)
    ]
    return _Gallery(embedder, crops, features, root)


def _embedded_images(location: Path) -> list[str]:
    """Return the images of a stored gallery that still exist."""
    arrays = read_arrays(location, ["paths"], optional=["root"])
    root = location.parent.resolve() / as_text(arrays["root"].tolist()) if "root" in arrays else Path()
    files = [root / as_text(name) for name in arrays["paths"].ravel().tolist()]
    files = [file for file in files if os.path.isfile(file)]
    return readable_images(files, skip_unreadable=True) if files else []


def _embed_gallery(location: Path, model: Model, camera: str | None, settings: Config) -> _Gallery:
    """Embed a site's tracked crops, or else all the images in a folder."""
    crops = tracked = _readable_crops(_site_at(Path(os.path.abspath(location))), settings.data)
    if not tracked:
        images = readable_images([location], settings.data.skip_unreadable)
        crops = [Crop(path, "", camera or "") for path in images]
    paths = [crop.path for crop in crops]
    embedder = _embedder(model, paths, settings)
    _unknown_cameras(embedder, tracked)
    return _Gallery(embedder, crops, embed_crops(embedder, paths, [crop.camid for crop in crops]), Path())


def _site_at(place: Path) -> Dataset:
    """Return the tracked crops of a manifest, of a site's folder, or of one camera's folder in a site."""
    for table in (place, *(folder / "manifest.csv" for folder in (place, *place.parents[:3]))):
        if table.is_file() and is_manifest(table, needs_labels=False):
            site = read_manifest(table, prefers_tracks=True, needs_labels=False)
            crops = _tracked_crops(site) if site.tracks else []
            if table == place and not crops:
                raise InputError(f"{table} has no `track` column. Give the folder of its images instead.")
            if table != place and table.parent != place:
                crops = [crop for crop in crops if crop.path.startswith(f"{place}{os.sep}")]
            return replace(site, train=crops, query=[], gallery=[], notes=site.notes if crops else ())
    return Dataset(place.name, place, "crops")


def _where_and_when(track: Sequence[Crop]) -> Result:
    """Return a track's camera and number, and its first and last frame and time."""
    if not track[0].pid:
        return {}
    found: Result = {"camera": track[0].camid, "track": track_of(track[0])}
    for unit in ("frame", "seconds"):
        times = [time for crop in track if (time := getattr(crop, unit)) is not None]
        found |= {f"first_{unit}": min(times, default=None), f"last_{unit}": max(times, default=None)}
    return found
