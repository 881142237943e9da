"""Jobs for a trained model: score it, embed with it, find someone, export it."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from reid_nas.arch import SWITCH
from reid_nas.config.schema import Config, DataConfig
from reid_nas.data.checks import (
    accept_unreadable,
    concerns,
    find_unreadable,
    require_scorable,
    without_unreadable,
)
from reid_nas.data.discovery import open_dataset
from reid_nas.data.images import find_images, normalise, read_image, resize
from reid_nas.errors import InputError
from reid_nas.export.writer import verified_onnx, write_int8, write_onnx, write_pt2
from reid_nas.files import require_writable_file
from reid_nas.model.file import load_model, locate_model, parse_metadata
from reid_nas.pipeline.scoring import features_of, scores_of
from reid_nas.results import Result
from reid_nas.retrieval.distances import Metric, nearest
from reid_nas.retrieval.embedder import Embedder, onnx_session
from reid_nas.retrieval.features import read_embeddings, read_features, write_embeddings
from reid_nas.retrieval.rerank import require_feasible
from reid_nas.retrieval.sheet import draw_sheet, require_sheet_path
from reid_nas.system.hardware import choose_device
from reid_nas.system.progress import log
from reid_nas.system.team import joined_team

_CALIBRATION_IMAGES = 296


def evaluate_model(embedder: Embedder, location: Path, config: Config) -> Result:
    device, rerank = choose_device(config.device), config.evaluation.rerank
    dataset = open_dataset(location, config.data)
    for concern in concerns(dataset):
        log.warning(f"{dataset.name}: {concern}")
    require_scorable(dataset)
    if rerank:
        require_feasible(rerank, len(dataset.query) + len(dataset.gallery))
    dataset = without_unreadable(replace(dataset, train=[]), config.data.skip_unreadable)
    with joined_team(device) as team:
        features = features_of(embedder, dataset, team)
        scores = team.by_leader(lambda: scores_of(features, config.evaluation.metric, rerank, device)[0])
    return scores | {"dataset": dataset.name, "generated": dataset.generated}


def evaluate_features(path: Path, config: Config) -> Result:
    features, rerank = read_features(path, config.data.same_camera), config.evaluation.rerank
    if rerank:
        require_feasible(rerank, len(features.query) + len(features.gallery))
    scores, _ = scores_of(features, config.evaluation.metric, rerank, choose_device(config.device))
    return scores | {"dataset": path.stem}


def _readable_images(locations: Sequence[Path], skip_unreadable: bool) -> list[str]:
    paths = [
        path for place in locations for path in (find_images(place) if os.path.isdir(place) else [str(place)])
    ]
    faults = find_unreadable(paths)
    accept_unreadable(faults, skip_unreadable)
    if len(faults) == len(set(paths)):
        raise InputError(f"There are no images in {', '.join(map(str, locations))}. Check the path.")
    return [path for path in paths if path not in faults]


def embed(
    embedder: Embedder, locations: Sequence[Path], out: Path, batch_size: int | None, skip: bool
) -> int:
    if out.suffix.lower() != ".npz":
        raise InputError(f"--out {out}: the name must end in .npz.")
    require_writable_file(out)
    paths = _readable_images(locations, skip)
    write_embeddings(out, paths, embedder(paths, batch_size=batch_size))
    return len(paths)


def query(
    embedder: Embedder, image: Path, gallery: Path, top: int, metric: Metric, sheet: Path | None, skip: bool
) -> Result:
    if sheet:
        require_sheet_path(sheet)
    wanted = embedder([image])
    if gallery.suffix.lower() == ".npz":
        paths, features = read_embeddings(gallery)
    else:
        paths = _readable_images([gallery], skip)
        features = embedder(paths)
    matches = [(paths[row], distance) for row, distance in nearest(wanted[0], features, metric, top)]
    if sheet:
        draw_sheet(str(image), matches, sheet)
    listed = [
        {"rank": rank, "path": path, "distance": distance} for rank, (path, distance) in enumerate(matches, 1)
    ]
    return {"query": str(image), "metric": metric, "matches": listed}


def export(model: Path, out: Path, calibration: Path | None, options: DataConfig) -> Result:
    """With a dataset for `calibration`, the export is in 8 bits."""
    kind, source = out.suffix.lower(), locate_model(model)
    if kind not in (".onnx", ".pt2", ".json") or (calibration and kind != ".onnx"):
        raise InputError(
            f"--out {out}: the name must end in .onnx" + ("." if calibration else ", .pt2 or .json.")
        )
    if out.exists() and out.samefile(source):
        raise InputError(f"--out {out} is the model itself. Choose another name.")
    require_writable_file(out)
    if source.suffix.lower() == ".onnx" and (calibration or kind == ".json"):
        network = None
        arch, size = parse_metadata(onnx_session(source).get_modelmeta().custom_metadata_map, source)
    else:
        network, size = load_model(source)
        arch = network.arch
    result: Result = {
        "path": str(out),
        "has_switch": any(SWITCH in cell.operation for _, cell in arch.cells()),
    }
    if kind == ".json":
        arch.save(out)
        return result
    if calibration is None:
        assert network is not None
        return result | (write_onnx if kind == ".onnx" else write_pt2)(network, size, out)

    crops = open_dataset(calibration, options).train
    if not crops:
        raise InputError(f"{calibration} has no training images to calibrate on. Give a dataset that has.")
    chosen = [
        Path(crops[row].path)
        for row in np.random.default_rng(0).permutation(len(crops))[:_CALIBRATION_IMAGES]
    ]
    images = np.stack(
        [resize(read_image(path), size) for path in _readable_images(chosen, options.skip_unreadable)]
    )
    content = source.read_bytes() if network is None else verified_onnx(network, size)[0]
    return result | write_int8(content, normalise(images), out)
