"""Images that stand in two places, found by their content."""

from collections.abc import Sequence

from reid_nas.data.content import checksum
from reid_nas.data.dataset import Crop, Dataset


def count_trained_on(train: Sequence[Crop], dataset: Dataset) -> int:
    """How many of the dataset's test images are also in `train`."""
    tested = {checksum(crop.path) for crop in (*dataset.query, *dataset.gallery)} - {None}
    return len(tested.intersection(checksum(crop.path) for crop in train)) if tested else 0


def count_queries_in_gallery(dataset: Dataset) -> tuple[int, int]:
    """Queries with a copy in the gallery: as a match by its labels, and as another person."""
    copies: dict[str | None, list[Crop]] = {}
    for crop in dataset.gallery:
        copies.setdefault(checksum(crop.path), []).append(crop)
    copies.pop(None, None)
    matching = mislabelled = 0
    for query in dataset.query:
        found = copies.get(checksum(query.path), [])
        # The public sets keep their queries in the gallery too, under labels that leave them out.
        field = "path" if dataset.same_camera or not query.camid else "camid"
        matching += any(c.pid == query.pid and getattr(c, field) != getattr(query, field) for c in found)
        mislabelled += any(copy.pid != query.pid for copy in found)
    return matching, mislabelled


def duplicate_warnings(dataset: Dataset) -> list[str]:
    matching, mislabelled = count_queries_in_gallery(dataset)
    found = {
        "queries have a duplicate in the gallery, which does not count as their match.": matching,
        "queries have a duplicate in the gallery under another identity. Check the labels.": mislabelled,
        "test images have a duplicate in training, which inflates the scores.": count_trained_on(
            dataset.train, dataset
        ),
    }
    return [f"{count:,} {text}" for text, count in found.items() if count]
