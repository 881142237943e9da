"""Finding a person in a gallery, or at a site."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from reid_nas.config_files import Overrides
from reid_nas.data.checks import at_depth_of, readable_images, without_unreadable
from reid_nas.data.dataset import Crop, Dataset, encode
from reid_nas.data.files import split_box
from reid_nas.data.images import read_image
from reid_nas.data.manifest import is_manifest, read_manifest
from reid_nas.data.tracks import track_of
from reid_nas.jobs.link import open_embedder, require_cosine, tracked_crops, unknown_cameras
from reid_nas.jobs.settings import model_settings
from reid_nas.preprocessing import InputKind
from reid_nas.results import Result
from reid_nas.retrieval.distances import cosines_to, nearest
from reid_nas.retrieval.embedder import Embedder, embed_crops, known_cameras, signature_of
from reid_nas.retrieval.gallery import read_embeddings
from reid_nas.retrieval.sheet import draw_sheet
from reid_nas.retrieval.thresholds import FALSE_ALARMS, query_threshold
from reid_nas.system.errors import InputError
from reid_nas.system.files import PathLike
from reid_nas.system.outputs import require_replaceable, write_output
from reid_nas.system.progress import log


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
        threshold: The least cosine at which a match passes as the same person. By default it is set so
            that something passes for at most 5 of 100 people who are not in the gallery.
        camera: For an adapted model, the camera of `image`, and of `gallery` if that is a plain folder.
        sheet: A .png or .jpg in which to draw the matches.
        overwrite: Replace a `sheet` that is not this command's own untouched output.
        metric: `cosine` or `euclidean`.
        torchreid: The architecture of a torchreid checkpoint, where its weights fit several.
        input: What another program's .onnx takes; by default `normalised`.
        overrides: Config values by dotted key, such as `{"device": "cpu"}`.

    Returns:
        `matches`, nearest first, each with its `rank`, `path`, `distance`, `cosine` and `passes`. At a site
        a match is a track, with its best crop, `camera`, `track`, and first and last `_frame` and `_seconds`.
        `passing` counts those that pass among all the gallery's `appearances`. The `threshold` is None,
        and nothing passes, if they are too few to set it. `false_alarms` is the rate that it was set for.
    """
    if top < 1:
        raise InputError(f"top must be at least 1, not {top}.")
    require_cosine(threshold)
    if sheet:
        require_replaceable(Path(sheet), "sheet", overwrite, (".png", ".jpg", ".jpeg"))
    _require_crop(image := os.fspath(image))
    overrides = {"evaluation.metric": metric} | dict(overrides or {})
    with model_settings("query", overrides) as settings:
        embedder = open_embedder(model, torchreid, settings, input=input)
        if camera is not None and camera not in (known := known_cameras(embedder)):
            remedy = f"Its cameras are: {', '.join(known)}." if known else "It has not been adapted."
            raise InputError(f"--camera: {model} has no statistics for '{camera}'. {remedy}")
        crops, features, root = _open_gallery(Path(gallery), embedder, camera, settings.data.skip_unreadable)
        wanted = embed_crops(embedder, [at_depth_of(crops[0].path, image)], [camera or ""])[0]
        cosines = cosines_to(wanted, features)
        ranked = nearest(wanted, features, settings.evaluation.metric, len(crops))
    groups = encode(crop.pid or row for row, crop in enumerate(crops))
    places = np.sort(np.unique(groups[[row for row, _ in ranked]], return_index=True)[1])
    best = [ranked[place][0] for place in places]
    rate = None
    if threshold is None:
        threshold, rate = query_threshold(cosines[best], features[best]), FALSE_ALARMS
    passes = cosines >= (np.inf if threshold is None else threshold)
    matches: list[Result] = [
        {"rank": rank, "path": crops[row].path, "distance": distance, "cosine": float(cosines[row])}
        | {"passes": bool(passes[row])}
        | _where_and_when([crops[own] for own in np.flatnonzero(groups == groups[row])])
        for rank, (row, distance) in enumerate((ranked[place] for place in places[:top]), 1)
    ]
    if sheet:
        files = (split_box(str(path))[0] for path in (image, *(root / crop.path for crop in crops)))
        if os.path.exists(sheet) and os.path.realpath(sheet) in map(os.path.realpath, files):
            raise InputError(f"--sheet {sheet} is one of the images, and would be lost. Choose another name.")
        write_output(Path(sheet), draw_sheet(image, matches, root, Path(sheet).suffix), "sheet")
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
    """Refuse a picture that is wider than tall, or has the very shape of an upright video."""
    height, width = read_image(image).shape[:2]
    is_frame = width > height or (width >= 240 and height * 9 in (width * 16, width * 12))
    if is_frame and split_box(image)[1] is None:
        raise InputError(
            f"{image} is {width}x{height} pixels, the shape of a whole frame and not of one person's crop. "
            f"Cut the person out, or name their box: '{image}#xywh=LEFT,TOP,WIDTH,HEIGHT'. "
            f"If it is a crop, its box is 0,0,{width},{height}."
        )


def _open_gallery(
    location: Path, embedder: Embedder, camera: str | None, skip: bool
) -> tuple[list[Crop], np.ndarray, Path]:
    """Return the crops, their features, and the folder that relative paths start from.

    A crop's `pid` is its track, if it has one.
    """
    if location.suffix.lower() == ".npz":
        paths, features, root = read_embeddings(location, signature_of(embedder))
        files = [os.path.abspath(root / path) for path in paths]
        listed = {crop.path: crop for crop in _site_at(Path(os.path.commonpath(files))).train}
        crops = [listed.get(file, Crop("", "", "")) for file in files]
        return [crop._replace(path=path) for crop, path in zip(crops, paths, strict=True)], features, root
    site = without_unreadable(_site_at(Path(os.path.abspath(location))), skip)
    for note in site.notes:
        log.warning(f"{site.name}: {note}")
    unknown_cameras(embedder, site.train)
    crops = list(site.train) or [Crop(path, "", camera or "") for path in readable_images([location], skip)]
    return crops, embed_crops(embedder, [c.path for c in crops], [c.camid for c in crops]), Path()


def _site_at(place: Path) -> Dataset:
    """Return the tracked crops of a manifest, of a site's folder, or of one camera's folder in a site."""
    for table in (place, place / "manifest.csv", place.parent / "manifest.csv"):
        if table.is_file() and is_manifest(table, needs_labels=False):
            site = read_manifest(table, prefers_tracks=True, needs_labels=False)
            crops = tracked_crops(site) if site.tracks else []
            if table == place and not crops:
                raise InputError(f"{table} has no `track` column. Give the folder of its images instead.")
            if table != place and table.parent != place:
                crops = [crop for crop in crops if crop.path.startswith(f"{place}{os.sep}")]
            return replace(site, train=crops, query=[], gallery=[], notes=site.notes if crops else ())
    return Dataset(place.name, place, "crops", [], [], [])


def _where_and_when(track: Sequence[Crop]) -> Result:
    if not track[0].pid:
        return {}
    found: Result = {"camera": track[0].camid, "track": track_of(track[0])}
    for unit in ("frame", "seconds"):
        times = [time for crop in track if (time := getattr(crop, unit)) is not None]
        found |= {f"first_{unit}": min(times, default=None), f"last_{unit}": max(times, default=None)}
    return found
