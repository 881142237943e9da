"""Crops of people, and where the network looks in them, as JPEG data URLs."""

import base64
import math

import cv2
import numpy as np
import torch

from reid_nas.data.images import normalise, read_image, resize
from reid_nas.models.network import Network
from reid_nas.preprocessing import Size
from reid_nas.system.errors import InputError

_SHOWN = (128, 64)


def _url(image: np.ndarray) -> str:
    encoded = cv2.imencode(".jpg", cv2.cvtColor(image, cv2.COLOR_RGB2BGR), [cv2.IMWRITE_JPEG_QUALITY, 85])[1]
    return "data:image/jpeg;base64," + base64.b64encode(encoded.tobytes()).decode()


def _read(path: str) -> np.ndarray | None:
    try:
        return read_image(path)
    except InputError:  # the dataset may have moved since the run
        return None


def thumbnail(path: str) -> str | None:
    image = _read(path)
    return None if image is None else _url(resize(image, _SHOWN))


@torch.no_grad()
def activation(network: Network, size: Size, path: str) -> str | None:
    """The energy of the last feature map over the crop (Zagoruyko and Komodakis, 2017)."""
    image = _read(path)
    if image is None:
        return None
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
    return _url(cv2.addWeighted(resize(image, _SHOWN), 0.45, heat, 0.55, 0))
