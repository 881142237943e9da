"""File names that give the identity and the camera, as Market-1501's do."""

import os
import re

from reid_nas.data.dataset import Crop
from reid_nas.system.errors import InputError

JUNK, DISTRACTOR = "-1", "0"

_NAME = re.compile(r"(-0*1|\d+)_c(\d+)", re.ASCII | re.IGNORECASE)
_PATTERNS = (
    "<identity>_c<camera>..., as in 0001_c1s1_001051_00.jpg (Market-1501), 0005_c2_f0046985.jpg "
    "(DukeMTMC-reID), 0001_c1_1.png (CUHK03-NP) or 0002_c002_00030600_0.jpg (VeRi-776)"
)


def unpadded(digits: str) -> str:
    return JUNK if digits.startswith("-") else digits.lstrip("0") or "0"


def is_named(path: str) -> bool:
    return bool(_NAME.match(os.path.basename(path)))


def parse_name(path: str) -> Crop:
    match = _NAME.match(os.path.basename(path))
    if match is None:
        raise InputError(
            f"{path}: the name fits no known pattern. Expected {_PATTERNS}. "
            "Rename or remove the file, or describe the dataset in a CSV manifest."
        )
    return Crop(path, unpadded(match[1]), unpadded(match[2]))
