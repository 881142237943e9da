"""Embed crops as a model's 8-bit export would, so that an 8-bit latency is shown with an 8-bit score."""

import torch
from torch import Tensor

from reid_nas.export.int8 import is_quantised, quantised
from reid_nas.export.timing_graph import graph_of
from reid_nas.retrieval.embedder import Embedder
from reid_nas.retrieval.loader import Model
from reid_nas.retrieval.onnx_model import OnnxModel


def int8_embedder(model: Model, calibration: Tensor) -> Embedder:
    """Quantise a model on these normalised crops, and return its embedder."""
    graph = graph_of(model)
    if not is_quantised(graph):
        graph = quantised(graph, model.input, calibration)
    return Embedder(OnnxModel(graph, model.input, model.path), model.size, torch.device("cpu"))
