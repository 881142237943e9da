"""Define the size, scaling and channel order of the images that a network takes."""

from typing import Literal, NamedTuple

Size = tuple[int, int]
"""Height, then width."""
IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)

InputKind = Literal["normalised", "centred", "rgb01", "rgb255", "bgr255"]


class Scaling(NamedTuple):
    """Describes an input as `(pixels / 255 - mean) / std`, with its channels in this order."""

    channels: Literal["RGB", "BGR"]
    mean: tuple[float, float, float]
    std: tuple[float, float, float]


INPUTS: dict[InputKind, Scaling] = {
    "normalised": Scaling("RGB", IMAGENET_MEAN, IMAGENET_STD),
    "centred": Scaling("RGB", (0.5, 0.5, 0.5), (0.5, 0.5, 0.5)),
    "rgb01": Scaling("RGB", (0, 0, 0), (1, 1, 1)),
    "rgb255": Scaling("RGB", (0, 0, 0), (1 / 255, 1 / 255, 1 / 255)),
    "bgr255": Scaling("BGR", (0, 0, 0), (1 / 255, 1 / 255, 1 / 255)),
}


def conversion(given: InputKind, wanted: InputKind) -> tuple[list[int], list[float], list[float]]:
    """Return the `order`, `scale` and `shift` that turn one kind of input into another.

    Channel c of the result is `images[:, order[c]] * scale[c] + shift[c]`.
    """
    old, new = INPUTS[given], INPUTS[wanted]
    order = [old.channels.index(colour) for colour in new.channels]
    scale = [old.std[source] / new.std[c] for c, source in enumerate(order)]
    shift = [(old.mean[source] - new.mean[c]) / new.std[c] for c, source in enumerate(order)]
    return order, scale, shift
