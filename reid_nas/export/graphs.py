"""A network as a graph that other runtimes load, behind nodes that normalise what their clients supply."""

import copy
import io
import logging
import math
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stdout
from typing import Any

import numpy as np
import onnx
import torch
from numpy.typing import ArrayLike
from onnx import helper, numpy_helper
from torch import Tensor, nn

from reid_nas.models.batch_norm import fold_batch_norm
from reid_nas.models.cost import with_fixed_shapes
from reid_nas.preprocessing import IMAGENET_MEAN, IMAGENET_STD, InputKind, Size, conversion

_PREFIX = "input_"
_SAMPLES = (8, 4)
_OPSET = 18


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


@contextmanager
def quietly() -> Iterator[None]:
    """The exporters warn about their own internals. Running the result is the check that counts."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        # onnxscript 0.6 prints, which would spoil `--json`.
        with warnings.catch_warnings(action="ignore"), redirect_stdout(io.StringIO()):
            yield
    finally:
        logging.disable(before)


def _traced(module: nn.Module, example: Tensor) -> torch.export.ExportedProgram:
    folded: Any = with_fixed_shapes(fold_batch_norm(module, example))
    folded.to(memory_format=torch.contiguous_format)
    batch = torch.cat([example, example])  # a batch of one would be taken for a constant
    return torch.export.export(folded, (batch,), dynamic_shapes=({0: torch.export.Dim("batch")},))


def to_onnx(module: nn.Module, example: Tensor, metadata: Mapping[str, str]) -> bytes:
    """Make a graph that takes normalised images alone, at any batch size."""
    with quietly():
        program = torch.onnx.export(
            _traced(module, example),
            input_names=["images"],
            output_names=["features"],
            dynamic_shapes=({0: "batch"},),
            opset_version=_OPSET,
            verbose=False,
        )
    assert program is not None
    model = program.model_proto
    for part in (
        model.graph,
        *model.graph.node,
        *model.graph.value_info,
        *model.graph.input,
        *model.graph.output,
    ):
        del part.metadata_props[:]  # stack traces, with the paths of this machine
    for node in model.graph.node:
        if node.op_type == "HardSigmoid":
            # Where this default is spelled out, OpenCV takes a channel gate for a HardSwish.
            for attribute in [one for one in node.attribute if (one.name, one.f) == ("beta", 0.5)]:
                node.attribute.remove(attribute)
    return with_metadata(model.SerializeToString(), metadata)


def with_metadata(content: bytes, metadata: Mapping[str, str]) -> bytes:
    model = onnx.load_from_string(content)
    onnx.helper.set_model_props(model, {one.key: one.value for one in model.metadata_props} | dict(metadata))
    return bytes(model.SerializeToString())


def timing_graph(module: nn.Module, size: Size) -> bytes:
    """Make a graph for timing alone, ten times as fast as an export. It takes as long to run."""
    module = with_fixed_shapes(copy.deepcopy(module).cpu())
    example = torch.zeros(1, 3, *size)
    buffer: Any = io.BytesIO()
    try:
        with quietly():
            torch.onnx.export(
                module, (example,), buffer, input_names=["images"], opset_version=_OPSET, dynamo=False
            )
    except RuntimeError:  # TorchScript's exporter knows fewer operators
        return with_input(to_onnx(module, example, {}), "normalised", size)
    return with_input(buffer.getvalue(), "normalised", size)


def _detach_from_this_machine(program: torch.export.ExportedProgram) -> None:
    """Tracing records source paths, asserts the device at each cast, and keeps a switch's unused loss."""
    for node in list(program.graph.nodes):
        node.meta.pop("stack_trace", None)
        if node.target is torch.ops.aten._assert_tensor_metadata.default:
            program.graph.erase_node(node)
    program.graph.eliminate_dead_code()
    program.graph_module.recompile()


def to_pt2(module: nn.Module, example: Tensor, metadata: Mapping[str, str]) -> bytes:
    buffer = io.BytesIO()
    with quietly():
        program = _traced(module, example)
        _detach_from_this_machine(program)
        torch.export.save(program, buffer, extra_files=dict(metadata))
    return buffer.getvalue()
