"""Re-rank on a sparse nearest-neighbour graph of the queries and the gallery together."""

from collections.abc import Callable

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from reid_nas.layers import segment_softmax
from reid_nas.retrieval.distances import CPU, Metric, Rows, block_rows, blocks, prepare
from reid_nas.system.errors import InputError
from reid_nas.system.hardware import memory_bytes

_BYTES_PER_IMAGE = 20_000


def nearest_neighbours(
    points: Tensor, count: int, metric: Metric, device: torch.device = CPU
) -> tuple[Tensor, Tensor]:
    """Return the distances and indices of each point's `count` nearest points. The first is itself.

    The matrix is symmetric, so each square tile is computed once and serves its rows and its columns.
    """
    count, points = min(count, len(points)), points.to(device)
    squares = torch.einsum("nd,nd->n", points, points)
    nearest = points.new_full((len(points), count), torch.inf)
    indices = torch.zeros_like(nearest, dtype=torch.long)

    def merge(tile: Tensor, rows: slice, first_column: int) -> None:
        values, columns = tile.topk(min(count, tile.shape[1]), largest=False, sorted=False)
        nearest[rows], order = torch.cat([nearest[rows], values], 1).topk(count, largest=False)
        indices[rows] = torch.cat([indices[rows], columns + first_column], 1).gather(1, order)

    side = 3000
    for top in range(0, len(points), side):
        for left in range(top, len(points), side):
            rows, columns = slice(top, top + side), slice(left, left + side)
            if metric == "cosine":
                tile = torch.addmm(points.new_ones(()), points[rows], points[columns].T, alpha=-1)
            else:
                tile = torch.addmm(squares[columns], points[rows], points[columns].T, alpha=-2)
                tile += squares[rows, None]
            if left == top:
                tile.fill_diagonal_(-1)  # so that a point comes before its duplicates
            else:
                merge(tile.T.contiguous(), columns, top)
            merge(tile, rows, left)
    return nearest.clamp_(min=0).cpu(), indices.cpu()


def _adjacency(indices: Tensor, weights: Tensor | None = None) -> sparse.csr_array:
    size, count = indices.shape
    values = np.ones(size * count, np.float32) if weights is None else weights.flatten().numpy().copy()
    starts = np.arange(0, size * count + 1, count)
    return sparse.csr_array((values, indices.flatten().numpy().copy(), starts), shape=(size, size))


def _scaled_rows(matrix: sparse.csr_array, factors: np.ndarray) -> sparse.csr_array:
    matrix.data *= np.repeat(factors, np.diff(matrix.indptr))
    return matrix


def _keep_largest(matrix: sparse.csr_array, count: int) -> sparse.csr_array:
    """Keep the `count` largest entries of each row, which bounds the memory even if the graph has hubs."""
    for start, end in zip(matrix.indptr[:-1].tolist(), matrix.indptr[1:].tolist(), strict=True):
        if end - start > count:
            row = matrix.data[start:end]
            row[np.argpartition(row, -count)[:-count]] = 0
    matrix.eliminate_zeros()
    return matrix


def graph(
    query: np.ndarray, gallery: np.ndarray, metric: Metric = "cosine", device: torch.device = CPU
) -> Rows:
    """Yield distances that are re-ranked by the overlap of the images' sets of neighbours.

    Each set is first refined by attention over the sets of the nearest images. docs/scoring.md says how
    the settings were chosen.
    """
    neighbours, attended, rounds = 14, 12, 3
    temperature, plain_share = 0.5, 0.03
    points, queries = prepare(query, gallery, metric), len(query)
    distances, indices = nearest_neighbours(points, neighbours, metric, device)
    typical = max(float(distances[:, -1].mean()), 1e-12)  # so the features' scale does not matter
    senders = indices[:, :attended]
    receivers = torch.arange(len(points)).repeat_interleave(senders.shape[1])
    attention = segment_softmax(-distances[:, :attended].flatten() / (temperature * typical), receivers)
    edges, sets = _adjacency(senders, attention), _adjacency(indices)
    for _ in range(rounds):
        symmetric = _keep_largest(sets + sets.T.tocsr(), 8 * neighbours)
        sets = _keep_largest(edges @ symmetric, 8 * neighbours)
        sets = _scaled_rows(sets, 1 / np.sqrt(sets.power(2).sum(1)))

    of_gallery, start = sets[queries:].T.tocsr(), 0
    for block in blocks(points[:queries], points[queries:], metric, device):
        rows = block.cpu().numpy()
        rows *= plain_share / typical
        overlap = (sets[start : start + len(rows)] @ of_gallery).tocoo()
        rows[overlap.row, overlap.col] -= (1 - plain_share) * overlap.data
        start += len(rows)
        yield rows


def k_reciprocal(
    query: np.ndarray, gallery: np.ndarray, metric: Metric = "cosine", device: torch.device = CPU
) -> Rows:
    """Yield distances that are re-ranked as in Zhong et al. (2017), with the authors' settings."""
    k1, k2, plain_share = 20, 6, 0.3
    points, queries = prepare(query, gallery, metric), len(query)
    _, indices = nearest_neighbours(points, k1 + 1, metric, device)

    def mutual(k: int) -> sparse.csr_array:
        near = _adjacency(indices[:, : k + 1])
        return near.multiply(near.T).tocsr()

    # A neighbour brings in its own smaller set, if over two thirds of that is shared.
    wide, narrow = mutual(k1), mutual(k1 // 2)
    shared = (wide @ narrow.T).multiply(wide).tocsr()
    shared.data = (3 * shared.data > 2 * narrow.sum(1)[shared.indices]).astype(np.float32)
    shared.eliminate_zeros()
    sets = (wide + shared @ narrow).tocsr()

    start = 0
    for block in blocks(points, points, metric, device):
        rows = _squared_and_scaled(block)
        span = slice(sets.indptr[start], sets.indptr[start + len(rows)])
        owners = np.repeat(np.arange(len(rows)), np.diff(sets.indptr[start : start + len(rows) + 1]))
        sets.data[span] = np.exp(-rows[owners, sets.indices[span]])
        start += len(rows)
    sets = _adjacency(indices[:, :k2]) @ _scaled_rows(sets, 1 / sets.sum(1)) / min(k2, len(points))

    of_gallery, start = sets[queries:].T.tocsr(), 0
    for block in blocks(points[:queries], points, metric, device):
        rows = plain_share * _squared_and_scaled(block)[:, queries:]
        for number, row in enumerate(rows, start):
            span = slice(sets.indptr[number], sets.indptr[number + 1])
            others = of_gallery[sets.indices[span]]
            least = np.minimum(others.data, np.repeat(sets.data[span], np.diff(others.indptr)))
            intersection = np.bincount(others.indices, least, len(row))
            row += (1 - plain_share) * (1 - intersection / (2 - intersection))
        start += len(rows)
        yield rows


def _squared_and_scaled(block: Tensor) -> np.ndarray:
    """Square the distances and divide each row by its maximum, as the authors and torchreid always do."""
    block.square_()
    return block.div_(block.amax(1, keepdim=True).clamp_min(1e-30)).cpu().numpy()


METHODS: dict[str, Callable[[np.ndarray, np.ndarray, Metric, torch.device], Rows]] = {
    "graph": graph,
    "k-reciprocal": k_reciprocal,
}


def require_feasible(method: str, images: int) -> None:
    """Refuse a re-ranking that would not fit in memory."""
    needed = images * (_BYTES_PER_IMAGE + 8 * block_rows(images))
    if needed > memory_bytes():
        raise InputError(
            f"--rerank {method} needs about {needed / 1e9:.0f} GB for {images:,} images, "
            f"and this machine has {memory_bytes() / 1e9:.0f} GB. "
            "Use a smaller gallery, or leave out --rerank."
        )
