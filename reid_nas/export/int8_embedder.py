"""Embed crops as a model's 8-bit export would, so that an 8-bit latency is shown with an 8-bit score."""

import torch

from reid_nas.data.training_set import TrainingSet
from reid_nas.export.int8 import is_quantised, quantised
from reid_nas.export.timing_graph import timing_graph
from reid_nas.retrieval.embedder import Embedder
from reid_nas.retrieval.loader import Model
from reid_nas.retrieval.onnx_model import OnnxModel
from reid_nas.training.validation import calibration_images


def int8_embedder(model: Model, calibration: TrainingSet) -> Embedder:
    """Quantise a model on a sample of these crops, and return its embedder."""
    graph = model.graph if model.module is None else timing_graph(model.module, model.size)
    if not is_quantised(graph):
        graph = quantised(graph, model.input, calibration_images(calibration, model.size))
    return Embedder(OnnxModel(graph, model.input, model.path), model.size, torch.device("cpu"))
