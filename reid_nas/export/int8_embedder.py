"""Embed crops as a model's 8-bit export would, so that an 8-bit latency is shown with an 8-bit score."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from reid_nas.data.images import normalise, read_image, resize
from reid_nas.data.levels import Levels, choose_levels, marked_levels, with_levels
from reid_nas.export.int8 import is_quantised, quantised
from reid_nas.export.timing_graph import graph_of
from reid_nas.models.file import parse_calibration
from reid_nas.retrieval.embedder import Embedder
from reid_nas.retrieval.loader import Model
from reid_nas.retrieval.onnx_model import OnnxModel
from reid_nas.system.errors import InputError, first_line

CALIBRATION_IMAGES = 296


def calibration_images(paths: Sequence[str], model: Model) -> Tensor:
    """Return a random sample of these crops, normalised. 16-bit ones are read with the model's own levels."""
    stored = parse_calibration(model.metadata, model.path).levels
    preferred = Levels(*stored) if stored else None
    chosen = (paths[n] for n in np.random.default_rng(0).permutation(len(paths))[:CALIBRATION_IMAGES])
    images = (read_image(with_levels(path, choose_levels(marked_levels(path), preferred))) for path in chosen)
    return normalise(np.stack([resize(image, model.size) for image in images]))


def int8_embedder(model: Model, paths: Sequence[str]) -> Embedder:
    """Quantise a model on a sample of these crops, and return its embedder."""
    try:
        graph = graph_of(model)
    except RuntimeError as error:
        raise InputError(
            f"{model.path} cannot be exported ({first_line(error)}), so it has no 8-bit form. "
            "Leave out latency.int8."
        ) from None
    if not is_quantised(graph):
        graph = quantised(graph, model.input, calibration_images(paths, model))
    return Embedder(OnnxModel(graph, model.input, model.path), model.size, torch.device("cpu"))
