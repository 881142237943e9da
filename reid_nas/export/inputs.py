"""The first nodes of an ONNX file, which normalise the pixels that its client supplies."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from numpy.typing import ArrayLike
from onnx import helper, numpy_helper

from reid_nas.preprocessing import IMAGENET_MEAN, IMAGENET_STD, InputKind, Size, conversion

_PREFIX = "input_"
_SAMPLES = (8, 4)


class _Nodes:
    """Collects nodes. An operand is the name of a value, or an array, which becomes a constant."""

    def __init__(self) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[onnx.TensorProto] = []

    def __call__(self, operator: str, *operands: str | np.ndarray, **attributes: Any) -> str:
        name = f"{_PREFIX}{operator}_{len(self.nodes)}"
        names = [one if isinstance(one, str) else f"{name}_{place}" for place, one in enumerate(operands)]
        self.constants += [
            numpy_helper.from_array(one, known_as)
            for one, known_as in zip(operands, names, strict=True)
            if not isinstance(one, str)
        ]
        self.nodes.append(helper.make_node(operator, names, [name], name, **attributes))
        return name


def _converted(op: _Nodes, kind: InputKind) -> str:
    order, *affine = conversion(kind, "normalised")
    scale, shift = np.array(affine, np.float32).reshape(2, 1, 3, 1, 1)
    images = "images" if order == sorted(order) else op("Gather", "images", np.array(order, np.int64), axis=1)
    return op("Add", op("Mul", images, scale), shift)


def _recognised(op: _Nodes, size: Size) -> str:
    """Tell for each RGB image, from a grid of its pixels, whether it is normalised, in [0, 1] or in [0, 255].

    A flat grey crop lies in [0, 1] also when it is normalised, but then its values turn back into whole
    bytes. The tests are written as convolutions, since comparisons and reductions take twice as long.
    """
    strides = [math.ceil(side / count) for side, count in zip(size, _SAMPLES, strict=True)]
    grid = [math.ceil(side / stride) for side, stride in zip(size, strides, strict=True)]

    def conv(x: str, matrix: ArrayLike, bias: ArrayLike, kernel: Sequence[int] = (1, 1)) -> str:
        # With eight channels, what is not a colour stays in ONNX Runtime's blocked layout.
        padding = [(0, 0 if count == 3 else 8 - count) for count in np.shape(matrix)]
        weight = np.tile(np.pad(np.array(matrix, np.float32), padding)[:, :, None, None], kernel)
        bias, steps = np.pad(np.array(bias, np.float32), padding[0]), strides if x == "images" else [1, 1]
        return op("Conv", x, weight, bias, kernel_shape=list(kernel), strides=steps)

    mean, std, eye = np.array(IMAGENET_MEAN), np.array(IMAGENET_STD), np.eye(3)
    # How far each colour lies over 1.1 and under -0.1, and their sum over 30.
    excess = op("Relu", conv("images", [*eye, *-eye, [1, 1, 1]], [-1.1] * 3 + [-0.1] * 3 + [-30]))
    # This is 1 where a value is a normalised byte.
    wholeness = op("Cos", conv("images", 2 * math.pi * 255 * np.diag(std), 2 * math.pi * 255 * mean))
    by_range = conv(excess, [[-3e4] * 6 + [0], [0] * 6 + [-3e4]], [0, 1], grid)
    by_bytes = conv(wholeness, [[-30] * 3, [0] * 3], [30 * 3 * math.prod(grid) - 1, 0], grid)
    # Two channels of 0 or 1: the image is in [0, 1]; it is not in [0, 255].
    found = op("HardSigmoid", op("Add", by_range, by_bytes), alpha=1.0, beta=0.0)
    scale = conv(found, np.transpose([1 / std - 1, 1 - 1 / (255 * std)]), 1 / (255 * std))
    shift = conv(found, np.transpose([-mean / std, mean / std]), -mean / std)
    return op("Add", op("Mul", "images", scale), shift)


def _rewire(graph: onnx.GraphProto, old: set[str], new: str) -> None:
    for node in graph.node:
        node.input[:] = [new if source in old else source for source in node.input]


def has_input(content: bytes) -> bool:
    """Say whether `with_input` made this graph."""
    return any(node.name.startswith(_PREFIX) for node in onnx.load_from_string(content).graph.node)


def without_input(content: bytes) -> bytes:
    """Undo `with_input`, so that the graph takes normalised images alone."""
    graph = (model := onnx.load_from_string(content)).graph
    front = [node for node in graph.node if node.name.startswith(_PREFIX)]
    _rewire(graph, {node.output[0] for node in front}, "images")
    for parts in (graph.node, graph.initializer):
        for part in [part for part in parts if part.name.startswith(_PREFIX)]:
            parts.remove(part)
    return bytes(model.SerializeToString())


def with_input(content: bytes, kind: InputKind, size: Size) -> bytes:
    """Put the conversion in front. Folded into the first convolution, it would change the zero padding.

    A `normalised` file also takes RGB in [0, 1] or [0, 255], since trackers differ and none of them asks.
    """
    graph, op = (model := onnx.load_from_string(content)).graph, _Nodes()
    _rewire(graph, {"images"}, _recognised(op, size) if kind == "normalised" else _converted(op, kind))
    graph.initializer.extend(op.constants)
    for node in reversed(op.nodes):
        graph.node.insert(0, node)
    return bytes(model.SerializeToString())
