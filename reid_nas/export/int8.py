"""Quantise an ONNX model statically to 8 bits, with pairs of QuantizeLinear and DequantizeLinear nodes.

ONNX Runtime's own quantiser takes seconds for a graph, which is too slow for timing many networks, and it
does not correct the biases.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper
from torch import Tensor

from reid_nas.export.int8_layers import Int8Layers, attribute
from reid_nas.preprocessing import InputKind
from reid_nas.retrieval.onnx_model import OnnxModel

_LEAST_OPSET = 13  # the first with a scale for each channel
_CALIBRATION_BATCH = 4  # every activation of a batch is in memory at once
_RANGE_QUANTILE = 0.95
_LARGEST_BIAS = 2**30


def is_quantised(model: bytes) -> bool:
    return any(node.op_type == "DequantizeLinear" for node in onnx.load_from_string(model).graph.node)


def quantised(model: bytes, kind: InputKind, images: Tensor) -> bytes:
    """Quantise the layers that `Int8Layers` chooses, with ranges that fit the normalised `images`."""
    content = onnx.load_from_string(model)
    if any(not one.domain and one.version < _LEAST_OPSET for one in content.opset_import):
        content = onnx.version_converter.convert_version(content, _LEAST_OPSET)
    content.ir_version = max(content.ir_version, 7)  # older versions list every weight as an input
    graph = content.graph
    _gather_initializers(graph)
    _widen_to_fp32(graph)
    activations = _calibrate(content, kind, images)
    _pool_spatial_means(graph, activations)
    _Rewriter(graph, activations).rewrite()
    _drop_unused_weights(graph)
    return _with_short_names(content)


def _gather_initializers(graph: onnx.GraphProto) -> None:
    """Make every weight a plain initializer. Exporters also use inputs, Constant and Identity nodes."""
    weights = {weight.name: weight for weight in graph.initializer}
    for place in reversed(range(len(graph.input))):
        if graph.input[place].name in weights:
            del graph.input[place]
    replaced = []
    for place, node in enumerate(graph.node):
        if node.op_type == "Constant" and node.attribute[0].name == "value":
            source = node.attribute[0].t
        elif node.op_type == "Identity" and node.input[0] in weights:
            source = weights[node.input[0]]
        else:
            continue
        weights[node.output[0]] = weight = graph.initializer.add()
        weight.CopyFrom(source)
        weight.name = node.output[0]
        replaced.append(place)
    for place in reversed(replaced):
        del graph.node[place]


def _widen_to_fp32(graph: onnx.GraphProto) -> None:
    """Make an fp16 graph compute in fp32, which 8-bit kernels expect. Its inputs and outputs stay fp16."""
    del graph.value_info[:]
    for weight in graph.initializer:
        if weight.data_type == TensorProto.FLOAT16:
            weight.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(weight).astype("f4"), weight.name))
    for node in graph.node:
        if node.op_type == "Cast" and attribute(node, "to", 0) == TensorProto.FLOAT16:
            next(one for one in node.attribute if one.name == "to").i = TensorProto.FLOAT
    for value in (*graph.input, *graph.output):
        if value.type.tensor_type.elem_type != TensorProto.FLOAT16:
            continue
        wide = f"{value.name}/fp32"
        for node in graph.node:
            for names in (node.input, node.output):
                names[:] = [wide if name == value.name else name for name in names]
        if value in graph.input:
            graph.node.insert(0, helper.make_node("Cast", [value.name], [wide], to=TensorProto.FLOAT))
        else:
            graph.node.append(helper.make_node("Cast", [wide], [value.name], to=TensorProto.FLOAT16))


@dataclass(frozen=True)
class _Activation:
    shape: tuple[int, ...]
    low: float
    high: float
    channel_means: np.ndarray


def _calibrate(model: onnx.ModelProto, kind: InputKind, images: Tensor) -> dict[str, _Activation]:
    """Run the images, and describe each fp32 activation. Its range leaves out the most extreme images."""
    probe = onnx.ModelProto()
    probe.CopyFrom(model)
    names = [name for node in model.graph.node for name in node.output if name]
    results = {value.name for value in model.graph.output}
    probe.graph.output.extend(helper.make_empty_tensor_value_info(one) for one in names if one not in results)
    runner = OnnxModel(probe.SerializeToString(), kind)
    shapes = {}
    lows, highs, means = (dict[str, list[Any]]() for _ in range(3))
    for batch in images.split(runner.batch or _CALIBRATION_BATCH):
        for name, values in zip(names, runner.session.run(names, runner.feed(batch)), strict=True):
            if getattr(values, "dtype", None) == np.float32 and values.ndim > 1 and values.size:
                rows = values.reshape(len(values), -1)
                shapes[name] = values.shape
                lows.setdefault(name, []).extend(rows.min(1))
                highs.setdefault(name, []).extend(rows.max(1))
                means.setdefault(name, []).extend(values.mean((2, 3)) if values.ndim == 4 else [0])
    return {
        name: _Activation(
            shape,
            min(0.0, float(np.quantile(lows[name], 1 - _RANGE_QUANTILE))),
            max(0.0, float(np.quantile(highs[name], _RANGE_QUANTILE))),
            np.mean(means[name], axis=0),
        )
        for name, shape in shapes.items()
    }


def _pool_spatial_means(graph: onnx.GraphProto, activations: dict[str, _Activation]) -> None:
    """Write each mean over a whole map as the pooling that has an 8-bit kernel."""
    for node in graph.node:
        if node.op_type == "ReduceMean" and {node.input[0], node.output[0]} <= activations.keys():
            before, after = (activations[name].shape for name in (node.input[0], node.output[0]))
            if len(before) == 4 and before[2:] != (1, 1) and after == (*before[:2], 1, 1):
                node.CopyFrom(helper.make_node("GlobalAveragePool", node.input[:1], node.output))


class _Rewriter:
    """Puts a graph's chosen nodes between QuantizeLinear and DequantizeLinear, for the runtime to fuse."""

    def __init__(self, graph: onnx.GraphProto, activations: dict[str, _Activation]):
        self._graph, self._activations = graph, activations
        self._weights = {weight.name: weight for weight in graph.initializer}
        self._layers = Int8Layers(
            graph,
            {name: activation.shape for name, activation in activations.items()},
            {name: tuple(weight.dims) for name, weight in self._weights.items()},
        )
        self._ranges = {name: (one.low, one.high) for name, one in activations.items()}
        self._nodes: list[onnx.NodeProto] = []
        self._rounded: dict[str, str] = {}

    def rewrite(self) -> None:
        for name in filter(self._layers.feeds_only_hard_swish, self._layers.outputs):  # it is 0 below -3
            low, high = self._ranges[name]
            self._ranges[name] = (max(low, -3.0), high)
        for node in self._graph.node:
            result = node.output[0]
            if result in self._layers.nodes:
                source = node.input[0]
                if node.op_type == "MaxPool":  # it is fused only if it keeps the scale
                    self._ranges[result] = self._ranges[source]
                if node.op_type in ("Conv", "Gemm", "MatMul"):
                    self._quantise_weights(node)
                node.input[:] = [self._round(one) if one in self._activations else one for one in node.input]
            self._nodes.append(node)
            if result in self._layers.outputs:
                node.output[0] = f"{result}/exact"
                self._add_pair(node.output[0], result, result)
        del self._graph.node[:]
        self._graph.node.extend(self._nodes)

    def _round(self, name: str) -> str:
        """Return the name of an activation's 8-bit form. Its float readers keep the exact one."""
        if name not in self._rounded:
            source = name
            if self._layers.producer_type(name) == "MaxPool":
                # This changes no rounded value. Without it ONNX Runtime would round before the pooling,
                # and then pool with a kernel that is thirty times slower.
                source, low = f"{name}/floored", self._constant(np.float32(self._ranges[name][0]))
                self._nodes.append(helper.make_node("Max", [name, low], [source]))
            self._add_pair(source, f"{name}/rounded", name)
        return self._rounded[name]

    def _scale(self, name: str) -> float:
        low, high = self._ranges[name]
        return (high - low) / 255 or 1.0

    def _constant(self, values: np.ndarray | np.generic) -> str:
        name = f"int8/{len(self._graph.initializer)}"
        self._graph.initializer.append(numpy_helper.from_array(np.asarray(values), name))
        return name

    def _add_pair(self, source: str, target: str, activation: str) -> None:
        """Add the nodes that round `source` into `target`, over the range of the named activation."""
        scale = self._scale(activation)
        zero = np.uint8(round(-self._ranges[activation][0] / scale))
        grid = [self._constant(np.float32(scale)), self._constant(zero)]
        self._nodes += [
            helper.make_node("QuantizeLinear", [source, *grid], [f"{target}/uint8"]),
            helper.make_node("DequantizeLinear", [f"{target}/uint8", *grid], [target]),
        ]
        self._rounded[activation] = target

    def _dequantised(self, integers: np.ndarray, scales: np.ndarray, axis: int) -> str:
        """Store integer weights, and return the name of their dequantised values."""
        parts = [integers, scales.astype(np.float32)]
        if integers.dtype == np.int8:  # without a zero point, ONNX Runtime fuses no linear layer
            parts.append(np.zeros(len(scales), np.int8))
        names = [*map(self._constant, parts)]
        self._nodes.append(helper.make_node("DequantizeLinear", names, [f"{names[0]}/float"], axis=axis))
        return f"{names[0]}/float"

    def _quantise_weights(self, node: onnx.NodeProto) -> None:
        """Round a layer's weights with a scale for each output channel, and its bias to match."""
        is_conv = node.op_type == "Conv"
        axis = 0 if is_conv or attribute(node, "transB", 0) else 1
        weight, *others = (numpy_helper.to_array(self._weights[name]) for name in node.input[1:] if name)
        weight = weight.swapaxes(0, axis)
        rows = weight.reshape(len(weight), -1)
        bias = others[0] if others else np.zeros(len(rows))
        input_scale = self._scale(node.input[0])
        # Without VNNI, processors add two products in 16 bits, which full 8-bit weights would overflow.
        # Depthwise kernels do not.
        largest = 127 if is_conv and weight.shape[:2] == (attribute(node, "group", 1), 1) else 64
        scales = np.maximum(np.abs(rows).max(1) / largest, np.abs(bias) / input_scale / _LARGEST_BIAS)
        scales = np.maximum(scales, 1e-12)
        integers = np.round(rows / scales[:, None])
        if weight.ndim == 4:
            # Rounding shifts each output's mean, so the bias is corrected for it (Nagel et al., 2019).
            errors = (integers * scales[:, None] - rows).reshape(weight.shape).sum((2, 3))
            means = self._activations[node.input[0]].channel_means.reshape(-1, weight.shape[1])
            bias = bias - (errors * means.repeat(len(rows) // len(means), axis=0)).sum(1)
        integers = integers.reshape(weight.shape).swapaxes(0, axis).astype(np.int8)
        node.input[1:] = [self._dequantised(integers, scales, axis)]
        if node.op_type != "MatMul":
            scales = scales * input_scale
            node.input.append(self._dequantised(np.round(bias / scales).astype(np.int32), scales, 0))


def _drop_unused_weights(graph: onnx.GraphProto) -> None:
    used = {name for node in graph.node for name in node.input}
    for place in reversed(range(len(graph.initializer))):
        if graph.initializer[place].name not in used:
            del graph.initializer[place]


def _with_short_names(model: onnx.ModelProto) -> bytes:
    """Number the nodes and values. Where the layers are small, long names would be a third of the file."""
    graph = model.graph
    names = {"": ""} | {value.name: value.name for value in (*graph.input, *graph.output)}

    def short(name: str) -> str:
        return names.setdefault(name, f"t{len(names)}")

    for weight in graph.initializer:
        weight.name = short(weight.name)
    for number, node in enumerate(graph.node):
        node.name = f"n{number}"
        node.input[:], node.output[:] = [*map(short, node.input)], [*map(short, node.output)]
    return bytes(model.SerializeToString())
