"""Record the images that a model was trained on, so that a test on its training people is noticed.

The record hashes content, so it holds when files are moved, renamed or relabelled. It has no names or paths.
"""

import base64
import hashlib
from collections.abc import Iterable, Sequence

from reid_nas.data.dataset import Crop, Dataset, grouped
from reid_nas.data.files import checksum

_MAX_IMAGES = 50_000
_HASH_CHARACTERS = 11
"""66 bits: the chance that any of a million other images passes for a recorded one is below 1e-9."""


def _short_hash(crop: Crop) -> str | None:
    if (content := checksum(crop.path)) is None:
        return None
    return base64.b64encode(hashlib.sha256(content.encode()).digest()).decode()[:_HASH_CHARACTERS]


def training_record(sources: Sequence[Dataset]) -> str:
    """Return short hashes of the sources' training images as one string, of at most 550 kB.

    Beyond 50,000 images, each person gives an equal number, so that a large set's people are all there.
    """
    ranked: list[tuple[int, Crop]] = []  # each crop, with its number among its person's crops
    for source in sources:
        for crops in grouped(source.train, "pid").values():
            ranked += enumerate(crops)
    ranked.sort(key=lambda entry: entry[0])
    return "".join(sorted({found for _, crop in ranked[:_MAX_IMAGES] if (found := _short_hash(crop))}))


def people_trained_on(record: str, crops: Iterable[Crop]) -> set[str]:
    """Return the people of whom one of these crops is in a `training_record`."""
    hashes = {record[start : start + _HASH_CHARACTERS] for start in range(0, len(record), _HASH_CHARACTERS)}
    return {crop.pid for crop in crops if _short_hash(crop) in hashes} if hashes else set()
