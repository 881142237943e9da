"""Find which kind of input another program's ONNX file takes, by trying each kind on the user's crops.

A network tells people apart best when it is given the values that it was trained on. So each crop is embedded
twice, as it is and mirrored and zoomed. Its margin is how much nearer it lies to its own copy than to the
other crops' copies. A kind is chosen if its margin is clearly the largest. No labels are needed.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch

from reid_nas.data.images import normalise, read_image, resize
from reid_nas.preprocessing import INPUTS, InputKind, Size
from reid_nas.retrieval.distances import unit
from reid_nas.retrieval.features import probe_image
from reid_nas.retrieval.loader import Model
from reid_nas.retrieval.onnx_model import NotFinite, OnnxModel
from reid_nas.system.errors import InputError
from reid_nas.system.progress import log

_FEWEST_CROPS, MOST_CROPS, _CROPS_PER_ROUND = 16, 1024, 32
_STANDARD_ERRORS = 3.0
"""A kind is ruled out when its margin is this far below the best one."""
_LEAD_OVER_OTHER_SCALES = 0.1
"""A wrong scale costs a re-identification model more than this share of its margin, so less is ignored."""
_LEAST_RELATIVE_MARGIN = 0.7
"""The margin that the chosen kind needs, as a share of the distance between crops. Re-identification models
gave 0.78 to 0.91. An ImageNet classifier, on which the method fails, gave at most 0.64."""
_SAME_FEATURES = 0.02
"""Two kinds are equivalent if their features differ by this share of the distance between two crops."""
_USUAL_MEAN, _USUAL_DEVIATION = 110, 55
"""The grey levels of an ordinary crop."""

FeaturesByKind = dict[InputKind, np.ndarray]
"""For each kind, the unit features [2, crops, D] of the crops and of their copies."""


def with_input_found(model: Model, crops: Sequence[str]) -> Model:
    """Return the model with its kind of input known. `crops` are the paths of readable images.

    A model whose input is known already is returned as it is. Otherwise the same crops always give the same
    answer, or an InputError if they cannot tell.
    """
    if model.known_input:
        return model
    paths = list(dict.fromkeys(crops))
    if len(paths) < _FEWEST_CROPS:
        raise model.unknown_input(f"{len(paths)} crops are too few to find out ({_FEWEST_CROPS} are needed)")
    order = np.random.default_rng(0).permutation(len(paths))[:MOST_CROPS]
    rounds = np.array_split(order, math.ceil(len(order) / _CROPS_PER_ROUND))
    plausible = _plausible_kinds(model, [[paths[row] for row in rows] for rows in rounds])
    if not plausible:
        raise InputError(
            f"{model.path} gives features that are not finite, whatever its input. Export it again."
        )
    (kind, features), *others = plausible.items()
    used = features.shape[1]
    if others:
        raise model.unknown_input(f"{used:,} crops cannot tell {' from '.join(plausible)}")
    if _margin(features) <= _LEAST_RELATIVE_MARGIN * _distance_between_crops(features):
        raise model.unknown_input("it tells these crops apart too poorly, under any kind, to find out")
    log.info(f"{model.path} takes {kind} input, as found from {used:,} crops.")
    return replace(model, known_input=kind, input_was_found=True)


def _plausible_kinds(model: Model, rounds: Sequence[Sequence[str]]) -> FeaturesByKind:
    """Embed one round of crops after another, and drop the kinds that fall behind, until one is left."""
    runner = OnnxModel(model.graph, name=model.path)
    kinds = [kind for kind in INPUTS if runner.can_take(kind)]
    features: FeaturesByKind = {}
    for paths in rounds:
        crops = _with_usual_exposure(paths, model.size)
        copies = np.stack([_mirrored_and_zoomed(crop) for crop in crops])
        for kind in kinds:
            try:
                found = np.stack([_embed(runner, kind, images) for images in (crops, copies)])
                features[kind] = (
                    np.concatenate([features[kind], found], axis=1) if kind in features else found
                )
            except NotFinite:  # values that are 255 times too large overflow in half precision
                features.pop(kind, None)
        kinds = _without_equivalents(_best_kinds(features), features, runner)
        features = {kind: features[kind] for kind in kinds}
        if len(kinds) <= 1:
            break
    return features


def _embed(runner: OnnxModel, kind: InputKind, images: np.ndarray) -> np.ndarray:
    return unit(torch.cat([runner.taking(kind)(batch) for batch in normalise(images).split(8)]).numpy())


def _with_usual_exposure(paths: Sequence[str], size: Size) -> np.ndarray:
    """Read crops, and remove the haze, darkness or tint that they share. It could favour a wrong kind."""
    crops = np.stack([resize(read_image(path), size) for path in paths]).astype(np.float32)
    crops -= crops.mean((0, 1, 2), dtype=np.float64)
    crops *= _USUAL_DEVIATION / crops.std((0, 1, 2), dtype=np.float64).clip(min=1)
    return (crops + _USUAL_MEAN).round().clip(0, 255).astype(np.uint8)


def _mirrored_and_zoomed(crop: np.ndarray) -> np.ndarray:
    height, width = crop.shape[:2]
    return resize(np.ascontiguousarray(crop[height // 10 :, width // 8 :][:, ::-1]), (height, width))


def _distance_between_crops(features: np.ndarray) -> float:
    """Return the mean cosine distance from any crop to any copy."""
    crops, copies = features
    return float(1 - crops.mean(0) @ copies.mean(0))


def _margin(features: np.ndarray) -> float:
    """Return how much nearer a crop lies to its own copy than to any, on average."""
    return _distance_between_crops(features) - float(1 - _cosines(*features).mean())


def _influences(features: np.ndarray) -> np.ndarray:
    """Return each crop's effect on the margin, up to a constant. Their spread gives its standard error."""
    crops, copies = features
    return _cosines(crops, copies) - crops @ copies.mean(0) - copies @ crops.mean(0)


def _cosines(one: np.ndarray, other: np.ndarray) -> np.ndarray:
    return np.einsum("nd,nd->n", one, other)


def _best_kinds(features: FeaturesByKind) -> list[InputKind]:
    """Return the kinds whose margin is not clearly below the best."""
    margins = {kind: _margin(own) for kind, own in features.items()}

    def is_clearly_worse(kind: InputKind) -> bool:
        best = max(margins, key=margins.__getitem__)
        differences = _influences(features[best]) - _influences(features[kind])
        least_lead = _STANDARD_ERRORS * float(differences.std(ddof=1)) / math.sqrt(len(differences))
        if INPUTS[kind].std != INPUTS[best].std:
            least_lead = max(least_lead, _LEAD_OVER_OTHER_SCALES * margins[best])
        return margins[best] - margins[kind] > least_lead

    return [kind for kind in features if not is_clearly_worse(kind)]


def _without_equivalents(
    kinds: Sequence[InputKind], features: FeaturesByKind, runner: OnnxModel
) -> list[InputKind]:
    """Keep the first of the kinds that give the same features, as in a network that rescales each image.

    A coloured picture is compared too, since grey crops make RGB and BGR look equivalent.
    """
    probe = resize(probe_image(), runner.size)[None]
    seen = {kind: np.concatenate([features[kind][0], _embed(runner, kind, probe)]) for kind in kinds}

    def is_equivalent(one: InputKind, other: InputKind) -> bool:
        largest = float(1 - _cosines(seen[one], seen[other]).min())
        return largest <= _SAME_FEATURES * _distance_between_crops(features[one])

    return [
        kind for place, kind in enumerate(kinds) if not any(is_equivalent(one, kind) for one in kinds[:place])
    ]
