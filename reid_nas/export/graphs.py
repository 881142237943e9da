"""Turn a network into a graph that other runtimes load."""

import io
import logging
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, redirect_stdout
from typing import Any

import numpy as np
import onnx
import torch
from onnx import helper, numpy_helper
from torch import Tensor, nn

from reid_nas.models.batch_norm import fold_batch_norm
from reid_nas.models.cost import with_fixed_shapes
from reid_nas.preprocessing import InputKind, conversion
from reid_nas.retrieval.onnx_file import CONVERSION_PREFIX

OPSET = 18
_IR_VERSION = 8
"""The oldest file format that holds this opset. A runtime refuses any format that is newer than itself."""


def with_input(content: bytes, kind: InputKind) -> bytes:
    """Make one of our graphs, which takes normalised images, take this kind of input.

    The conversion has nodes of its own. Folded into the first convolution, it would change the zero padding.
    """
    model = onnx.load_from_string(content)
    model.ir_version = _IR_VERSION  # an earlier release's file has a newer one
    if kind != "normalised":
        _prepend_conversion(model.graph, kind)
    return bytes(model.SerializeToString())


def _prepend_conversion(graph: onnx.GraphProto, kind: InputKind) -> None:
    order, *affine = conversion(kind, "normalised")
    scale, shift = np.array(affine, np.float32).reshape(2, 1, 3, 1, 1)
    steps: list[tuple[str, np.ndarray, dict[str, Any]]] = [("Mul", scale, {}), ("Add", shift, {})]
    if order != sorted(order):
        steps.insert(0, ("Gather", np.array(order, np.int64), {"axis": 1}))

    source = "images"
    for node in graph.node:
        node.input[:] = [f"{CONVERSION_PREFIX}Add" if name == source else name for name in node.input]
    for place, (operator, constant, attributes) in enumerate(steps):
        name = CONVERSION_PREFIX + operator
        graph.initializer.append(numpy_helper.from_array(constant, f"{name}_constant"))
        node = helper.make_node(operator, [source, f"{name}_constant"], [name], name, **attributes)
        graph.node.insert(place, node)
        source = name


@contextmanager
def quietly() -> Iterator[None]:
    """Silence the exporters, which warn about their own internals. We check an export by running it."""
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
    batch = torch.cat([example, example])  # the exporter would treat a batch size of 1 as fixed
    return torch.export.export(folded, (batch,), dynamic_shapes=({0: torch.export.Dim("batch")},))


def to_onnx(module: nn.Module, example: Tensor, metadata: Mapping[str, str]) -> bytes:
    """Make a graph that takes normalised images alone, at any batch size."""
    with quietly():
        program = torch.onnx.export(
            _traced(module, example),
            input_names=["images"],
            output_names=["features"],
            dynamic_shapes=({0: "batch"},),
            opset_version=OPSET,
            verbose=False,
        )
    assert program is not None
    model = program.model_proto
    model.ir_version = _IR_VERSION
    graph = model.graph
    for part in (graph, *graph.node, *graph.value_info, *graph.input, *graph.output):
        del part.metadata_props[:]  # stack traces, with the paths of this machine
    for node in graph.node:
        if node.op_type == "HardSigmoid":
            # Where this default is spelled out, OpenCV takes a channel gate for a HardSwish.
            for attribute in [one for one in node.attribute if (one.name, one.f) == ("beta", 0.5)]:
                node.attribute.remove(attribute)
    return with_metadata(model.SerializeToString(), metadata)


def with_metadata(content: bytes, metadata: Mapping[str, str]) -> bytes:
    """Add entries to a graph's metadata. An empty value removes its entry."""
    model = onnx.load_from_string(content)
    entries = {one.key: one.value for one in model.metadata_props} | dict(metadata)
    onnx.helper.set_model_props(model, {key: value for key, value in entries.items() if value})
    return bytes(model.SerializeToString())


def _detach_from_this_machine(program: torch.export.ExportedProgram) -> None:
    """Remove what tracing adds: source paths, a check of the device at each cast, a switch's unused loss."""
    for node in list(program.graph.nodes):
        node.meta.pop("stack_trace", None)
        if node.target is torch.ops.aten._assert_tensor_metadata.default:
            program.graph.erase_node(node)
    program.graph.eliminate_dead_code()
    program.graph_module.recompile()


def to_pt2(module: nn.Module, example: Tensor, metadata: Mapping[str, str]) -> bytes:
    """Make a `torch.export` program that runs at any batch size and on any device."""
    buffer = io.BytesIO()
    with quietly():
        program = _traced(module, example)
        _detach_from_this_machine(program)
        torch.export.save(program, buffer, extra_files=dict(metadata))
    return buffer.getvalue()
