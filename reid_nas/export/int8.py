"""Static 8-bit quantisation of an ONNX model."""

import math
import tempfile
from pathlib import Path
from typing import Any

import onnx
from torch import Tensor

from reid_nas.export.graphs import quietly
from reid_nas.preprocessing import InputKind
from reid_nas.retrieval.onnx_model import OnnxModel

_LEAST_OPSET = 13  # for a scale in each channel
_LINEAR = ["Gemm", "MatMul"]
_LEAST_LINEAR_WEIGHTS = 16_384


class _Calibration:
    def __init__(self, model: OnnxModel, images: Tensor):
        self._feeds = map(model.feed, images.split(model.batch or 16))

    def get_next(self) -> dict[str, Any] | None:
        return next(self._feeds, None)


def is_quantised(model: bytes) -> bool:
    return any(node.op_type == "DequantizeLinear" for node in onnx.load_from_string(model).graph.node)


def _small_products(graph: onnx.GraphProto) -> list[str]:
    """Routers, channel gates and attention's scores: they hold few weights or none, and are sensitive."""
    weights = {tensor.name: math.prod(tensor.dims) for tensor in graph.initializer}
    return [
        node.name
        for node in graph.node
        if node.op_type in _LINEAR and weights.get(node.input[1], 0) < _LEAST_LINEAR_WEIGHTS
    ]


def _with_short_names(model: onnx.ModelProto) -> bytes:
    """The quantiser adds a dozen long names to each layer: a third of the file, if the layers are small."""
    graph = model.graph
    names = {"": ""} | {value.name: value.name for value in (*graph.input, *graph.output)}

    def short(name: str) -> str:
        return names.setdefault(name, f"t{len(names)}")

    for value in (*graph.initializer, *graph.value_info):
        value.name = short(value.name)
    for number, node in enumerate(graph.node):
        node.name = f"n{number}"
        node.input[:], node.output[:] = [*map(short, node.input)], [*map(short, node.output)]
    return bytes(model.SerializeToString())


def quantised(model: bytes, kind: InputKind, images: Tensor) -> bytes:
    """Quantise the convolutions, what joins them, and the large linear layers, for normalised `images`."""
    from onnxruntime import quantization
    from onnxscript.optimizer import remove_unused_nodes

    content = onnx.load_from_string(model)
    remove_unused_nodes(content)  # the quantiser would warn of each unused weight
    if any(not one.domain and one.version < _LEAST_OPSET for one in content.opset_import):
        content = onnx.version_converter.convert_version(content, _LEAST_OPSET)
    with tempfile.TemporaryDirectory() as folder, quietly():
        source, target = Path(folder, "float.onnx"), Path(folder, "int8.onnx")
        onnx.save(content, source)
        quantization.quantize_static(
            source,
            target,
            _Calibration(OnnxModel(model, kind), images),
            op_types_to_quantize=["Conv", "Relu", "MaxPool", "AveragePool", *_LINEAR],
            nodes_to_exclude=_small_products(content.graph),
            # The BNNeck scales each feature on its own, and would magnify the rounding of the small ones.
            extra_options={"OpTypesToExcludeOutputQuantization": _LINEAR},
            per_channel=True,
            reduce_range=True,  # full 8-bit weights saturate on processors without VNNI
            activation_type=quantization.QuantType.QUInt8,
            weight_type=quantization.QuantType.QInt8,
        )
        return _with_short_names(onnx.load(target))
