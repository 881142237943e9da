"""Finding a person in a gallery."""

import os
from pathlib import Path

from reid_nas.config import Config
from reid_nas.config_files import Overrides
from reid_nas.data.checks import readable_images
from reid_nas.jobs.settings import model_settings
from reid_nas.results import Result
from reid_nas.retrieval.distances import cosines_to, nearest
from reid_nas.retrieval.embedder import Embedder, open_embedder, signature_of
from reid_nas.retrieval.gallery import read_embeddings
from reid_nas.retrieval.sheet import draw_sheet, require_sheet_path
from reid_nas.system.errors import InputError
from reid_nas.system.files import PathLike


def query(
    model: PathLike,
    image: PathLike,
    gallery: PathLike,
    *,
    top: int = 10,
    threshold: float | None = None,
    camera: str | None = None,
    sheet: PathLike | None = None,
    metric: str = "cosine",
    torchreid: str | None = None,
    overrides: Overrides | None = None,
) -> Result:
    """Find a person in a gallery.

    Args:
        model: A run folder, a .safetensors or an .onnx.
        image: A crop of the person.
        gallery: A folder of crops, or an .npz from `embed`.
        top: How many matches to return.
        threshold: The least cosine at which a match passes as the same person; by default an adapted
            model's own.
        camera: For an adapted model, the camera of `image`, and of `gallery` if that is a folder.
        sheet: A .png or .jpg in which to draw them.
        metric: `cosine` or `euclidean`.
        torchreid: The architecture's name, if `model` is a torchreid checkpoint.
        overrides: Config values by dotted key, such as `{"device": "cpu"}`.

    Returns:
        `matches`, nearest first, each with its `rank`, `path`, `distance` and `cosine`. With a threshold,
        each also has `passes`, and `passing` counts those that do in the whole gallery.
    """
    if top < 1:
        raise InputError(f"top must be at least 1, not {top}.")
    if threshold is not None and not -1 <= threshold <= 1:
        raise InputError(f"--threshold is a cosine, so it must be from -1 to 1, not {threshold}.")
    overrides = {"evaluation.metric": metric} | dict(overrides or {})
    with model_settings("query", overrides) as settings:
        embedder = open_embedder(model, torchreid, settings, overrides, camera)
        drawn = Path(sheet) if sheet else None
        return _query(embedder, Path(image), Path(gallery), top, drawn, settings, threshold)


def _query(
    embedder: Embedder,
    image: Path,
    gallery: Path,
    top: int,
    sheet: Path | None,
    config: Config,
    threshold: float | None = None,
) -> Result:
    metric, skip = config.evaluation.metric, config.data.skip_unreadable
    if sheet:
        require_sheet_path(sheet)
    wanted, threshold = embedder([image]), embedder.threshold if threshold is None else threshold
    if gallery.suffix.lower() == ".npz":
        paths, features, root = read_embeddings(gallery, signature_of(embedder))
    else:
        paths, root = readable_images([gallery], skip), Path()
        features = embedder(paths)
    cosines = cosines_to(wanted[0], features)
    matches: list[Result] = [
        {"rank": rank, "path": paths[row], "distance": distance, "cosine": float(cosines[row])}
        for rank, (row, distance) in enumerate(nearest(wanted[0], features, metric, top), 1)
    ]
    result: Result = {"query": str(image), "metric": metric, "threshold": threshold, "matches": matches}
    if threshold is not None:
        result["passing"] = int((cosines >= threshold).sum())
        for match in matches:
            match["passes"] = match["cosine"] >= threshold
    if sheet:
        if os.path.realpath(sheet) in map(os.path.realpath, (image, *(root / path for path in paths))):
            raise InputError(f"--sheet {sheet} is one of the images, and would be lost. Choose another name.")
        draw_sheet(str(image), matches, root, sheet)
    return result
