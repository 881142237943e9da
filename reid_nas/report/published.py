"""Other systems' scores on the public datasets, as their authors give them."""

from typing import NamedTuple

from reid_nas.results import Result


class Published(NamedTuple):
    system: str
    start: str
    rank1: float
    mAP: float


_MARKET_TEST = (3_368, 15_913)
_MARKET = (
    Published("OSNet", "scratch", 93.6, 81.0),
    Published("CDNet", "scratch", 93.7, 83.7),
    Published("Bag of Tricks, ResNet-18", "ImageNet", 91.7, 77.8),
    Published("Bag of Tricks, ResNet-50", "ImageNet", 94.5, 85.9),
    Published("fast-reid SBS, ResNet-50", "ImageNet", 95.4, 88.2),
    Published("LightMBN", "ImageNet", 96.3, 91.5),
)
_MARKET_TRACKS = Published("Precise-ICS, ResNet-50 (labels within a camera)", "ImageNet", 93.1, 83.6)


def published_scores(dataset: Result) -> tuple[Published, ...]:
    """For a dataset as a run's record describes it. A part of the test split is another test."""
    test = dataset["query"]["images"], dataset["gallery"]["images"]
    if (dataset["layout"], test) != ("Market-1501", _MARKET_TEST):
        return ()
    return (_MARKET_TRACKS, *_MARKET) if dataset.get("tracks") else _MARKET
