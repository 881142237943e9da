"""Read and write the .npz files that hold labelled features or a gallery's embeddings."""

import os
import zipfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from reid_nas.data.dataset import JUNK, Labels, encode, is_placeholder
from reid_nas.retrieval.distances import CPU, Metric, distance_rows
from reid_nas.retrieval.metrics import Ranking, rank
from reid_nas.retrieval.rerank import METHODS
from reid_nas.system.errors import InputError, first_line
from reid_nas.system.files import replacing
from reid_nas.system.hardware import memory_bytes
from reid_nas.system.parsing import require_version
from reid_nas.system.progress import log

EMBEDDINGS_VERSION = 1
_SAME_MODEL = 0.9
"""Two models count as the same if their features of the probe image reach this cosine. Unlike a file's
hash, this recognises a model's exports too."""


@dataclass(frozen=True)
class Features:
    """Holds the features of a test's queries and gallery, with their labels."""

    query: np.ndarray
    gallery: np.ndarray
    labels: Labels

    def ranking(
        self, metric: Metric = "cosine", device: torch.device = CPU, rerank: str | None = None
    ) -> Ranking:
        distances = METHODS[rerank] if rerank else distance_rows
        return rank(distances(self.query, self.gallery, metric, device), self.labels)


def read_arrays(path: Path, names: Sequence[str], optional: Sequence[str] = ()) -> dict[str, np.ndarray]:
    """Read the named arrays of an .npz, and those of the `optional` ones that it has."""
    try:
        with zipfile.ZipFile(path) as archive:
            if sum(entry.file_size for entry in archive.infolist()) > memory_bytes() / 2:
                raise ValueError("it unpacks to more than half of this machine's memory")
        with np.load(path, allow_pickle=False) as file:
            arrays = {name: file[name] for name in (*names, *optional, "reid_nas_version") if name in file}
    except Exception as error:  # zipfile, zlib and NumPy each have errors of their own
        raise InputError(f"Cannot read {path}: {first_line(error)}. Write it with numpy.savez.") from None
    require_version(np.asarray(arrays.get("reid_nas_version", 1)).tolist(), EMBEDDINGS_VERSION, path)
    if missing := [name for name in names if name not in arrays]:
        raise InputError(f"{path} lacks {', '.join(missing)}. It needs the arrays {', '.join(names)}.")
    return arrays


def as_text(value: Any) -> str:
    """Convert a label to text, so that 7, 7.0 and "7" are the same."""
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def read_features(path: Path, same_camera: bool = False) -> Features:
    """Read a test's features and labels. With `same_camera`, matches in the query's camera count too."""
    sides = ("query", "gallery")
    arrays = read_arrays(
        path, [f"{side}_{kind}" for side in sides for kind in ("features", "pids", "camids")]
    )
    features, pids, camids = [], [], []
    for side in sides:
        values = arrays[f"{side}_features"]
        people, cameras = (
            [as_text(v) for v in arrays[f"{side}_{k}"].ravel().tolist()] for k in ("pids", "camids")
        )
        if values.ndim != 2 or not len(values) == len(people) == len(cameras):
            raise InputError(
                f"{path}: {side}_features has shape {values.shape}, with {len(people)} {side}_pids and "
                f"{len(cameras)} {side}_camids. Give one row of each for every image."
            )
        # Gallery rows labelled as junk or unknown are left out, so a query with such a label has no match.
        kept = [row for row, pid in enumerate(people) if side == "query" or not is_placeholder(pid)]
        junk = people.count(JUNK) if side == "gallery" else 0  # Market-1501's, which needs no warning
        if unlabelled := len(people) - len(kept) - junk:
            log.warning(f"{path}: {unlabelled:,} gallery rows with labels like 'unknown' are left out.")
        features.append(values if len(kept) == len(values) else values[kept])
        pids += [people[row] for row in kept]
        camids += [side if same_camera else cameras[row] for row in kept]
    if len(set(pids[len(features[0]) :])) == 1:
        raise InputError(
            f"{path}: the gallery shows only one person, so any model would score 100%. Add others."
        )
    count, pid_codes, camid_codes = len(features[0]), encode(pids), encode(camids)
    labels = Labels(pid_codes[:count], camid_codes[:count], pid_codes[count:], camid_codes[count:])
    return Features(features[0], features[1], labels)


def probe_image() -> np.ndarray:
    """Draw a figure in three colours, whose features tell models apart. Stored files rely on its pixels."""
    image = np.full((128, 64, 3), 128, np.uint8)
    image[4:24, 24:40] = 60, 45, 40
    image[24:68, 14:50] = 170, 60, 55
    image[68:124, 18:46] = 50, 60, 90
    return image


def write_embeddings(path: Path, paths: Sequence[str], features: np.ndarray, probe: np.ndarray) -> None:
    """Write a gallery. `probe` is the model's feature of the probe image."""
    try:
        root = os.path.relpath(os.getcwd(), path.parent.resolve())
    except ValueError:  # on another drive
        root = os.getcwd()
    with replacing(path) as partial, partial.open("wb") as file:
        np.savez(
            file,
            paths=np.array(paths),
            features=features,
            root=root,
            probe=probe,
            reid_nas_version=EMBEDDINGS_VERSION,
        )


def read_embeddings(path: Path, probe: np.ndarray) -> tuple[list[str], np.ndarray, Path]:
    """Return the paths, their features, and the folder that relative paths start from."""
    arrays = read_arrays(path, ["paths", "features"], optional=["root", "probe"])
    if arrays["paths"].ndim != 1 or arrays["paths"].shape != arrays["features"].shape[:1]:
        raise InputError(f"{path} does not have one path for each row of features. Embed the images again.")
    if "probe" in arrays and not _is_same_model(arrays["probe"], probe):
        raise InputError(f"{path} was embedded by another model. Use that one, or embed the images again.")
    paths = [as_text(name) for name in arrays["paths"].tolist()]
    root = path.parent.resolve() / as_text(arrays["root"].tolist()) if "root" in arrays else Path()
    # The file may have been moved without its images.
    return paths, arrays["features"], root if any(os.path.exists(root / p) for p in paths) else Path()


def _is_same_model(stored: np.ndarray, own: np.ndarray) -> bool:
    if stored.shape != own.shape or stored.dtype.kind != "f":
        return False
    return bool(stored @ own >= _SAME_MODEL * np.linalg.norm(stored) * np.linalg.norm(own))
