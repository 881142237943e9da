"""Pictures of people: a page's crops, where the network looks in them, and a query's contact sheet."""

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
import torch

from reid_nas.data.images import normalise, read_image, resize
from reid_nas.models.network import Network
from reid_nas.preprocessing import Size
from reid_nas.results import Result
from reid_nas.system.errors import InputError

_SHOWN = (128, 64)
_TILE = (192, 96)
_PER_ROW = 11
_PASSED = (150, 225, 190)


class Pictures:
    """A page's pictures of people. They lie in a folder beside it, so that sending the page sends nobody.

    Write the page inside `with Pictures(page) as pictures`. At the end, the pictures of an earlier page go.
    With `embed`, the pictures go into the page itself.
    """

    def __init__(self, page: Path, embed: bool = False):
        # Windows would copy a folder named `_files` along with its page.
        self.folder = page.with_name(f"{page.stem}_pictures")
        self.embed = embed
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

    def thumbnail(self, path: str) -> str | None:
        """Return the URL of a crop's picture, or None if the crop has gone."""
        image = _read(path)
        return None if image is None else self._url(resize(image, _SHOWN))

    def activation(self, network: Network, size: Size, path: str) -> str | None:
        """Return the URL of a picture of where the network looks in a crop, or None if the crop has gone."""
        image = _read(path)
        return None if image is None else self._url(_activation(network, size, image))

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
    """A picture is named by its content, which tells our own untouched ones from a user's files."""
    return f"{hashlib.sha256(jpeg).hexdigest()[:20]}.jpg"


def _read(path: str) -> np.ndarray | None:
    try:
        return read_image(path)
    except InputError:  # the dataset may have moved since the run
        return None


@torch.no_grad()
def _activation(network: Network, size: Size, image: np.ndarray) -> np.ndarray:
    """Lay the energy of the last feature map over the crop (Zagoruyko and Komodakis, 2017)."""
    maps = torch.cat(network.trunk(normalise(resize(image, size)[None]), {})[0][: network.arch.towers], dim=1)
    # A strided convolution is centred on the first of the positions that it stands for, not on their middle.
    stride = math.prod(stage.stride for stage in network.arch.stages if stage.entry in ("conv", "backbone"))
    down, right = (
        (1 - 1 / stride) / 2 * shown / side for shown, side in zip(_SHOWN, maps.shape[2:], strict=True)
    )
    shift = np.array([[1, 0, -right], [0, 1, -down]])
    energy = resize(maps[0].square().sum(0).numpy(), _SHOWN)
    energy = cv2.warpAffine(energy, shift, _SHOWN[::-1], borderMode=cv2.BORDER_REPLICATE)
    levels = (255 * (energy - energy.min()) / max(float(np.ptp(energy)), 1e-12)).astype(np.uint8)
    heat = cv2.cvtColor(cv2.applyColorMap(levels, cv2.COLORMAP_INFERNO), cv2.COLOR_BGR2RGB)
    return cv2.addWeighted(resize(image, _SHOWN), 0.45, heat, 0.55, 0)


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
