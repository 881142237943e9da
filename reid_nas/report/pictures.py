"""Draws pictures of people: a page's crops, heat maps over them, and a query's contact sheet."""

import base64
import hashlib
import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Self
from urllib.parse import quote

import cv2
import numpy as np
from torch import Tensor

from reid_nas.arch import Architecture
from reid_nas.data.checks import at_depth_of
from reid_nas.data.images import read_image, resize
from reid_nas.data.levels import Levels, choose_levels, marked_levels, with_levels
from reid_nas.results import Result
from reid_nas.system.errors import InputError

_SHOWN = (128, 64)
_TILE = (192, 96)
_PER_ROW = 11
_PASSED = (150, 225, 190)
StoredLevels = tuple[int, int] | None
"""The values of black and white in a model's 16-bit training images."""


class Pictures:
    """Writes a page's pictures of people into a folder beside it, so that the page alone shows nobody.

    Write the page inside `with Pictures(page) as pictures`. On leaving, an earlier page's pictures are
    deleted. With `embed`, the pictures go into the page itself.
    """

    def __init__(self, page: Path, embed: bool = False, levels: StoredLevels = None):
        # Windows would copy a folder named `_files` along with its page.
        self.folder = page.with_name(f"{page.stem}_pictures")
        self.embed, self.levels = embed, levels
        self._shown: set[str] = set()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        if failure or not self.folder.is_dir():
            return
        for file in self.folder.glob("*.jpg"):
            if file.name not in self._shown and file.is_file() and file.name == _name(file.read_bytes()):
                file.unlink()
        if not self.folder.is_symlink() and not any(self.folder.iterdir()):
            self.folder.rmdir()

    def read(self, path: str) -> np.ndarray | None:
        """Return a crop as the model sees it, or None if its file is gone."""
        try:
            return _read(path, self.levels)
        except InputError:  # the dataset may have moved since the run
            return None

    def thumbnail(self, path: str) -> str | None:
        """Return the URL of a crop's picture, or None if its file is gone."""
        image = self.read(path)
        return None if image is None else self.crop(image)

    def crop(self, image: np.ndarray) -> str:
        """Return the URL of a picture of this crop."""
        return self._url(resize(image, _SHOWN))

    def heat_map(self, image: np.ndarray, heat: Tensor, arch: Architecture) -> str:
        """Return the URL of a crop under `heat`, which has a value for each position of a feature map."""
        # A strided convolution is centred on the first of the positions that it covers, not on their middle.
        stride = math.prod(stage.stride for stage in arch.stages if stage.entry in ("conv", "backbone"))
        down, right = (
            (1 - 1 / stride) / 2 * shown / side for shown, side in zip(_SHOWN, heat.shape, strict=True)
        )
        shift = np.array([[1, 0, -right], [0, 1, -down]])
        values = resize(heat.numpy(), _SHOWN)
        values = cv2.warpAffine(values, shift, _SHOWN[::-1], borderMode=cv2.BORDER_REPLICATE)
        # The scale begins at 0, so that a nearly even map does not look selective.
        grey = (255 * values / max(float(values.max()), 1e-12)).astype(np.uint8)
        colours = cv2.cvtColor(cv2.applyColorMap(grey, cv2.COLORMAP_INFERNO), cv2.COLOR_BGR2RGB)
        return self._url(cv2.addWeighted(resize(image, _SHOWN), 0.45, colours, 0.55, 0))

    def _url(self, image: np.ndarray) -> str:
        bgr = cv2.cvtColor(image, cv2.COLOR_RGB2BGR)
        jpeg = cv2.imencode(".jpg", bgr, [cv2.IMWRITE_JPEG_QUALITY, 85])[1].tobytes()
        if self.embed:
            return "data:image/jpeg;base64," + base64.b64encode(jpeg).decode()
        name = _name(jpeg)
        self.folder.mkdir(parents=True, exist_ok=True)
        (self.folder / name).write_bytes(jpeg)
        self._shown.add(name)
        return f"./{quote(os.fsencode(self.folder.name))}/{name}"


def _name(jpeg: bytes) -> str:
    """Name a picture by its content, which tells our own unchanged pictures from a user's files."""
    return f"{hashlib.sha256(jpeg).hexdigest()[:20]}.jpg"


def _read(path: str, levels: StoredLevels) -> np.ndarray:
    """Read a crop in 8 bits. A 16-bit file is converted by the same levels as for the model."""
    return read_image(with_levels(path, choose_levels(marked_levels(path), levels and Levels(*levels))))


def _tile(image: np.ndarray, caption: str, passes: bool = False) -> np.ndarray:
    tile = np.pad(resize(image, _TILE), ((4, 24), (4, 4), (0, 0)), constant_values=255)
    if passes:
        tile[-24:, 4:-4] = _PASSED
    cv2.putText(tile, caption, (4, len(tile) - 7), cv2.FONT_HERSHEY_SIMPLEX, 0.45, (0, 0, 0), 1, cv2.LINE_AA)
    return tile


def draw_sheet(
    query: str, matches: Sequence[Result], root: Path, suffix: str, levels: StoredLevels = None
) -> bytes:
    """Return an image file of a query and its matches, whose paths are relative to `root`."""
    paths = [with_levels(str(root / match["path"]), marked_levels(match["path"])) for match in matches]
    tiles = [_tile(_read(at_depth_of(paths[0], query), levels), "query")]
    tiles += [
        _tile(_read(path, levels), f"{match['rank']}: cos {match['cosine']:.2f}", match["passes"])
        for path, match in zip(paths, matches, strict=True)
    ]
    if len(tiles) > _PER_ROW:
        tiles += [np.full_like(tiles[0], 255)] * (-len(tiles) % _PER_ROW)
    sheet = np.vstack(
        [np.hstack(tiles[start : start + _PER_ROW]) for start in range(0, len(tiles), _PER_ROW)]
    )
    return cv2.imencode(suffix.lower(), cv2.cvtColor(sheet, cv2.COLOR_RGB2BGR))[1].tobytes()
