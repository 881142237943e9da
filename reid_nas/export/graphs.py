"""A network as a graph that other runtimes load: ONNX, or torch.export's."""

import copy
import io
import logging
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, redirect_stdout
from typing import Any

import onnx
import torch
from torch import Tensor, nn

from reid_nas.export.inputs import with_input
from reid_nas.models.batch_norm import fold_batch_norm
from reid_nas.models.shapes import with_fixed_shapes
from reid_nas.preprocessing import Size

_OPSET = 18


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
