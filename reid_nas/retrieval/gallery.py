"""A gallery's features, as `embed` stores them and `query` reads them."""

import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from reid_nas.retrieval.features import EMBEDDINGS_VERSION, as_text, read_arrays
from reid_nas.system.errors import InputError
from reid_nas.system.files import replacing

_SAME_MODEL = 0.9
"""The least cosine between two probes. Unlike a file's hash, this lets a model's exports pass."""


def probe_image() -> np.ndarray:
    """A figure in three colours, whose features tell models apart. It is part of the format."""
    image = np.full((128, 64, 3), 128, np.uint8)
    image[4:24, 24:40] = 60, 45, 40
    image[24:68, 14:50] = 170, 60, 55
    image[68:124, 18:46] = 50, 60, 90
    return image


def write_embeddings(path: Path, paths: Sequence[str], features: np.ndarray, probe: np.ndarray) -> None:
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
    """The paths, their features, and the folder that relative paths start from."""
    arrays = read_arrays(path, ["paths", "features"], optional=["root", "probe"])
    if arrays["paths"].ndim != 1 or arrays["paths"].shape != arrays["features"].shape[:1]:
        raise InputError(f"{path} does not have one path for each row of features. Embed the images again.")
    if "probe" in arrays and not _alike(arrays["probe"], probe):
        raise InputError(f"{path} was embedded by another model. Use that one, or embed the images again.")
    paths = [as_text(name) for name in arrays["paths"].tolist()]
    root = path.parent.resolve() / as_text(arrays["root"].tolist()) if "root" in arrays else Path()
    # The file may have been moved without its images.
    return paths, arrays["features"], root if any(os.path.exists(root / p) for p in paths) else Path()


def _alike(stored: np.ndarray, own: np.ndarray) -> bool:
    if stored.shape != own.shape or stored.dtype.kind != "f":
        return False
    return bool(stored @ own >= _SAME_MODEL * np.linalg.norm(stored) * np.linalg.norm(own))
