"""A contact sheet of a query and its ranked matches."""

from collections.abc import Sequence
from pathlib import Path

import cv2
import numpy as np

from reid_nas.data.images import read_image, resize
from reid_nas.results import Result

_TILE = (192, 96)
_PER_ROW = 11
_PASSED = (150, 225, 190)


def _tile(path: str, caption: str, passes: bool = False) -> np.ndarray:
    tile = np.pad(resize(read_image(path), _TILE), ((4, 24), (4, 4), (0, 0)), constant_values=255)
    if passes:
        tile[-24:, 4:-4] = _PASSED
    cv2.putText(tile, caption, (4, len(tile) - 7), cv2.FONT_HERSHEY_SIMPLEX, 0.45, (0, 0, 0), 1, cv2.LINE_AA)
    return tile


def draw_sheet(query: str, matches: Sequence[Result], root: Path, suffix: str) -> bytes:
    """Return the image file of matches as `query` lists them, whose paths start from `root`."""
    tiles = [_tile(query, "query")]
    tiles += [
        _tile(str(root / m["path"]), f"{m['rank']}: cos {m['cosine']:.2f}", m["passes"]) for m in matches
    ]
    if len(tiles) > _PER_ROW:
        tiles += [np.full_like(tiles[0], 255)] * (-len(tiles) % _PER_ROW)
    sheet = np.vstack(
        [np.hstack(tiles[start : start + _PER_ROW]) for start in range(0, len(tiles), _PER_ROW)]
    )
    return cv2.imencode(suffix.lower(), cv2.cvtColor(sheet, cv2.COLOR_RGB2BGR))[1].tobytes()
