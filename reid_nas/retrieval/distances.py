"""Compute distances between features a few rows at a time, and the mean features of people and tracks."""

import math
from collections.abc import Iterator
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from reid_nas.system.errors import InputError

Metric = Literal["cosine", "euclidean"]
Rows = Iterator[np.ndarray]
"""Consecutive blocks of rows of a query-by-gallery matrix. A block is valid until the next is drawn."""
CPU = torch.device("cpu")
_VALUES_PER_BLOCK = 2**24


def block_rows(columns: int) -> int:
    """Return how many rows of a distance matrix to compute at once."""
    return min(1024, max(64, _VALUES_PER_BLOCK // max(columns, 1)))


def _largest_magnitude(features: np.ndarray, name: str) -> float:
    """Return the features' largest absolute value, after checking their shape and that they are finite."""
    if features.ndim != 2 or 0 in features.shape or features.dtype.kind not in "fiu":
        raise InputError(
            f"The {name} features must be numbers of shape [images, dimensions], not {features.shape}."
        )
    low, high = float(features.min()), float(features.max())
    if not (math.isfinite(low) and math.isfinite(high)):
        row = int(np.argmin(np.isfinite(features).all(1)))
        raise InputError(
            f"The {name} features are not finite (NaN or infinity), first in row {row}. Embed again."
        )
    return max(-low, high)


def prepare(query: np.ndarray, gallery: np.ndarray, metric: Metric) -> Tensor:
    """Join the queries and then the gallery into float32 points, scaled so that products are accurate."""
    if metric not in ("cosine", "euclidean"):
        raise InputError(f"Unknown metric '{metric}'. Use cosine or euclidean.")
    largest = max(_largest_magnitude(query, "query"), _largest_magnitude(gallery, "gallery"))
    if query.shape[1] != gallery.shape[1]:
        raise InputError(
            f"The query features have {query.shape[1]} dimensions and the gallery's {gallery.shape[1]}. "
            "Embed both with the same model."
        )
    # The scale is a power of two and the origin is one of the points, so that exact ties stay exact.
    scale = math.ldexp(0.5, math.frexp(largest)[1])
    origin = gallery[0].astype(np.float64) / scale
    points = np.empty((len(query) + len(gallery), query.shape[1]), np.float32)
    for source, target in ((query, points[: len(query)]), (gallery, points[len(query) :])):
        for start in range(0, len(source), 1024):
            block = source[start : start + 1024].astype(np.float64) / scale
            if metric == "cosine":
                block /= np.sqrt(np.einsum("nd,nd->n", block, block)).clip(1e-300)[:, None]
            else:
                block -= origin
            target[start : start + 1024] = block
    return torch.from_numpy(points)


def _first_copies(points: np.ndarray) -> np.ndarray:
    """Return, for each row, the index of the first row that equals it."""
    first: dict[int, int] = {}
    found = np.array([first.setdefault(hash(row.tobytes()), number) for number, row in enumerate(points)])
    for number in np.flatnonzero(found != np.arange(len(found))):
        if not np.array_equal(points[number], points[found[number]]):
            found[number] = number
    return found


def blocks(rows: Tensor, columns: Tensor, metric: Metric, device: torch.device = CPU) -> Iterator[Tensor]:
    """Yield blocks of distances between prepared points: 1 - cosine, or the squared euclidean distance."""
    # A matrix product may round equal columns differently, which would break a tie by position.
    originals = torch.from_numpy(_first_copies(columns.numpy())).to(device)
    copies = (originals != torch.arange(len(columns), device=device)).nonzero()[:, 0]
    columns = columns.to(device)
    squares = torch.einsum("nd,nd->n", columns, columns)
    buffer = columns.new_empty(min(len(rows), block_rows(len(columns))), len(columns))
    copied = columns.new_empty(len(buffer), len(copies))
    for part in rows.split(len(buffer)):
        part, block = part.to(device), buffer[: len(part)]
        if metric == "cosine":
            torch.addmm(columns.new_ones(()), part, columns.T, alpha=-1, out=block)
        else:
            torch.addmm(squares, part, columns.T, alpha=-2, out=block)
            block.add_(part.square().sum(1, keepdim=True)).clamp_(min=0)
        block.index_copy_(1, copies, torch.index_select(block, 1, originals[copies], out=copied[: len(part)]))
        yield block


def distance_rows(query: np.ndarray, gallery: np.ndarray, metric: Metric, device: torch.device = CPU) -> Rows:
    """Return blocks of query-to-gallery values that have the order, but not the scale, of the distances."""
    points = prepare(query, gallery, metric)
    return (
        block.cpu().numpy() for block in blocks(points[: len(query)], points[len(query) :], metric, device)
    )


def cosines_to(query: np.ndarray, gallery: np.ndarray) -> np.ndarray:
    """Return the cosines between one feature and each row of `gallery`."""
    return (1 - next(distance_rows(query[None], gallery, "cosine"))[0].astype(np.float64)).clip(-1, 1)


def nearest(query: np.ndarray, gallery: np.ndarray, metric: Metric, count: int) -> list[tuple[int, float]]:
    """Return the rows of `gallery` that are nearest to one feature, with their distances."""
    row = next(distance_rows(query[None], gallery, metric))[0]
    order = np.argsort(row, kind="stable")[:count]
    distances = row[order].clip(0) if metric == "cosine" else np.linalg.norm(gallery[order] - query, axis=1)
    return list(zip(order.tolist(), distances.tolist(), strict=True))


def unit(features: np.ndarray) -> np.ndarray:
    """Scale each feature to unit length."""
    return (features / np.linalg.norm(features, axis=-1, keepdims=True).clip(1e-12)).astype(np.float32)


def summed_features(features: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Return the sum of each group's unit-length features. Groups are numbered from 0."""
    sums = np.zeros((groups.max() + 1, features.shape[1]), np.float32)
    np.add.at(sums, groups, unit(features))
    return sums


def mean_features(features: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Return each group's mean feature, at unit length."""
    return unit(summed_features(features, groups))


def evenly_chosen(identities: np.ndarray, most: int) -> np.ndarray:
    """Return the positions of up to `most` images of each identity, spread evenly over its images."""
    groups = np.split(np.argsort(identities, kind="stable"), np.cumsum(np.bincount(identities))[:-1])
    return np.concatenate(
        [own[np.linspace(0, len(own) - 1, min(most, len(own))).round().astype(int)] for own in groups]
    )
