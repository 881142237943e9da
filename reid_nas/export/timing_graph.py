"""Build ONNX graphs that are only timed, and never written."""

import copy
import io
from functools import cache
from typing import Any

import numpy as np
import torch
from onnx import TensorProto, helper, numpy_helper
from torch import nn
from torch.overrides import TorchFunctionMode

from reid_nas.export.graphs import OPSET, quietly, to_onnx
from reid_nas.models.cost import with_fixed_shapes
from reid_nas.preprocessing import Size
from reid_nas.retrieval.loader import Model


class _FixedSides(TorchFunctionMode):
    """Makes a feature map's channels, height and width constants in a trace, so that only the batch is open.

    Otherwise the exporter refuses, for example, a pooling whose kernel is as wide as its input.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if isinstance(result, torch.Size) and len(result) == 4:
            return torch.Size([result[0], *map(int, result[1:])])
        return result


def graph_of(model: Model) -> bytes:
    """Return a graph by which any model can be timed."""
    return model.graph if model.module is None else timing_graph(model.module, model.size)


def timing_graph(module: nn.Module, size: Size) -> bytes:
    """Build a graph with the latency of an export, ten times faster than exporting. It takes any batch."""
    module = with_fixed_shapes(copy.deepcopy(module).cpu())
    example = torch.zeros(1, 3, *size)
    buffer: Any = io.BytesIO()
    try:
        with quietly(), _FixedSides():
            torch.onnx.export(
                module,
                (example,),
                buffer,
                input_names=["images"],
                dynamic_axes={"images": {0: "batch"}},
                opset_version=OPSET,
                dynamo=False,
            )
    except RuntimeError:  # TorchScript's exporter knows fewer operators
        return to_onnx(module, example, {})
    return bytes(buffer.getvalue())


@cache
def reference_graph() -> bytes:
    """Build the fixed network that measures a device's current speed: a stem and four separable blocks."""
    random = np.random.default_rng(0)
    layers = [(32, 3, 3), *[(32, 1, 3), (32, 32, 1)] * 4]  # filters, channels in a group, and kernel
    nodes, weights = [], []
    for number, (filters, channels, kernel) in enumerate(layers):
        weight = random.standard_normal((filters, channels, kernel, kernel), np.float32)
        weights.append(numpy_helper.from_array(weight / (kernel * channels**0.5), f"weight{number}"))
        nodes += [
            helper.make_node(
                "Conv",
                [f"map{number}", f"weight{number}"],
                [f"sum{number}"],
                group=filters if channels == 1 else 1,
                kernel_shape=[kernel] * 2,
                pads=[kernel // 2] * 4,
            ),
            helper.make_node("Relu", [f"sum{number}"], [f"map{number + 1}"]),
        ]
    images = helper.make_tensor_value_info("map0", TensorProto.FLOAT, ["batch", 3, 48, 24])
    maps = helper.make_tensor_value_info(f"map{len(layers)}", TensorProto.FLOAT, ["batch", 32, 48, 24])
    graph = helper.make_graph(nodes, "reference", [images], [maps], weights)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)], ir_version=7)
    return bytes(model.SerializeToString())
