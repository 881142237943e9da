"""An ONNX model that takes the pixels which its client supplies."""

import numpy as np
import onnx
from onnx import helper, numpy_helper

from reid_nas.models.metadata import input_metadata, parse_preprocessing
from reid_nas.preprocessing import InputKind, conversion


def with_input(content: bytes, kind: InputKind) -> bytes:
    """The conversion goes in front. Folded into the first convolution, it would change the zero padding."""
    model = onnx.load_from_string(content)
    metadata = {entry.key: entry.value for entry in model.metadata_props}
    before = parse_preprocessing(metadata, "The export")
    if before.input == kind:
        return content
    order, scale, shift = conversion(kind, before.input)
    steps: list[tuple[str, np.ndarray, dict[str, int]]] = [
        (operation, np.array(values, np.float32).reshape(1, 3, 1, 1), {})
        for operation, values in (("Mul", scale), ("Add", shift))
    ]
    if order != sorted(order):
        steps.insert(0, ("Gather", np.array(order, np.int64), {"axis": 1}))

    graph, front, last = model.graph, [], "images"
    for operation, constant, attributes in steps:
        name = f"input_{operation}_{len(graph.node)}"  # the count differs if this is done twice
        graph.initializer.append(numpy_helper.from_array(constant, f"{name}_by"))
        front.append(helper.make_node(operation, [last, f"{name}_by"], [name], name, **attributes))
        last = name
    for node in graph.node:
        node.input[:] = [last if source == "images" else source for source in node.input]
    for node in reversed(front):
        graph.node.insert(0, node)
    helper.set_model_props(model, metadata | input_metadata(before.size, kind))
    return bytes(model.SerializeToString())
