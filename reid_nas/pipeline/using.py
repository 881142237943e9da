"""Jobs for a trained model: score it, embed with it, find someone, export it."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from reid_nas.arch import ARCH_FILE, SWITCH
from reid_nas.config.schema import Config, DataConfig
from reid_nas.data.checks import (
    accept_unreadable,
    concerns,
    find_unreadable,
    require_scorable,
    without_unreadable,
)
from reid_nas.data.dataset import Crop, Dataset
from reid_nas.data.discovery import open_dataset
from reid_nas.data.images import find_images, normalise, read_image, resize
from reid_nas.data.manifest import is_manifest, read_manifest
from reid_nas.errors import InputError
from reid_nas.export.writer import verified_onnx, write_int8, write_onnx, write_pt2
from reid_nas.files import require_writable_file
from reid_nas.model.file import load_model, locate_model, parse_metadata
from reid_nas.pipeline.folder import ONNX_FILE, drawn_splits, is_part_of_a_run, stored_config
from reid_nas.pipeline.scoring import features_of, scores_of
from reid_nas.results import Result
from reid_nas.retrieval.distances import Metric, nearest
from reid_nas.retrieval.embedder import Embedder, onnx_session
from reid_nas.retrieval.features import read_features
from reid_nas.retrieval.gallery import probe_image, read_embeddings, write_embeddings
from reid_nas.retrieval.rerank import require_feasible
from reid_nas.retrieval.sheet import draw_sheet, require_sheet_path
from reid_nas.system.hardware import choose_device
from reid_nas.system.progress import log
from reid_nas.system.team import joined_team

_CALIBRATION_IMAGES = 296


def split_of(run: Path) -> dict[str, Any]:
    """The keys with which a run drew its split. Under others, it would be tested on people that it knows."""
    stored = stored_config(run)
    return {f"data.{key}": getattr(stored.data, key) for key in ("test_share", "split_seed") if stored}


def _leaks(dataset: Dataset, run: Path) -> list[str]:
    def named(crops: Sequence[Crop]) -> set[tuple[str, str]]:
        return {(crop.pid, os.path.basename(crop.path)) for crop in crops}

    found = []
    for split in filter(is_manifest, drawn_splits(run)):
        if known := {pid for pid, _ in named(read_manifest(split).train) & named(dataset.query)}:
            found.append(
                f"The model was trained on {len(known)} of the tested people, which inflates the scores. "
                f"Give --data {split}."
            )
    return found


def evaluate_model(embedder: Embedder, location: Path, config: Config, run: Path) -> Result:
    """`run` is the folder that the model lies in."""
    device, rerank = choose_device(config.device), config.evaluation.rerank
    dataset = open_dataset(location, config.data)
    for concern in (*dataset.notes, *concerns(dataset), *_leaks(dataset, run)):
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
    write_embeddings(out, paths, embedder(paths, batch_size=batch_size), embedder(probe_image())[0])
    return len(paths)


def query(
    embedder: Embedder, image: Path, gallery: Path, top: int, metric: Metric, sheet: Path | None, skip: bool
) -> Result:
    if sheet:
        require_sheet_path(sheet)
    wanted = embedder([image])
    if gallery.suffix.lower() == ".npz":
        paths, features, root = read_embeddings(gallery, embedder(probe_image())[0])
    else:
        paths, root = _readable_images([gallery], skip), Path()
        features = embedder(paths)
    matches = [(paths[row], distance) for row, distance in nearest(wanted[0], features, metric, top)]
    if sheet:
        if os.path.realpath(sheet) in map(os.path.realpath, (image, *(root / path for path in paths))):
            raise InputError(f"--sheet {sheet} is one of the images, and would be lost. Choose another name.")
        draw_sheet(str(image), [(str(root / path), distance) for path, distance in matches], sheet)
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
    repairs = (
        not calibration
        and out.name in (ONNX_FILE, ARCH_FILE)
        and out.parent.resolve() == source.parent.resolve()
    )
    if is_part_of_a_run(out) and not repairs:
        raise InputError(f"--out {out} is one of its run's own files. Choose another name.")
    require_writable_file(out)
    if source.suffix.lower() == ".onnx" and (calibration or kind == ".json"):
        network = None
        arch, size = parse_metadata(onnx_session(source).get_modelmeta().custom_metadata_map, source)
    else:
        network, size = load_model(source)
        arch = network.arch
    if arch.choices():
        raise InputError(f"{source} is a supernet. Train its result with `train --inherit`, and export that.")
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
