"""Read an ONNX file of any origin into one self-contained graph."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from reid_nas.preprocessing import Size
from reid_nas.system.errors import InputError, first_line

CONVERSION_PREFIX = "input_"
"""The prefix of the nodes and constants that convert the input of one of our exports."""


@contextmanager
def as_input_error(name: object, fault: str) -> Iterator[None]:
    """Report any error of ONNX or its runtime, which share no base class, as a fault of the file."""
    try:
        yield
    except Exception as error:
        raise InputError(f"{name} {fault} ({first_line(error)}). Export it again.") from None


def read_onnx(path: Path, size: Size) -> tuple[onnx.ModelProto, bool]:
    """Return the graph with all its weights, and whether the file left its image size open.

    A side that is open is set from `size`.
    """
    model = _parse(path)
    _load_external_weights(model, path)
    with as_input_error(path, "is truncated or not an ONNX model"):
        weights = {tensor.name for tensor in model.graph.initializer}
        # Older exporters list the weights among the inputs, and in any order.
        images, *_ = (value for value in model.graph.input if value.name not in weights)
    sides = images.type.tensor_type.shape.dim[1:]
    is_channels_last = [side.dim_value == 3 for side in sides] == [False, False, True]
    sides = sides[:2] if is_channels_last else sides[1:]
    open_sides = [(side, value) for side, value in zip(sides, size, strict=False) if side.dim_value < 1]
    for side, value in open_sides:
        side.dim_value = value
    _mend_variance_norms(model.graph)
    return model, bool(open_sides)


def external_files(path: Path) -> list[Path]:
    """List the files in which an ONNX file keeps its weights, if it does not hold them itself."""
    return sorted({_weights_file(tensor, path) for tensor in _external_tensors(_parse(path))})


def _parse(path: Path) -> onnx.ModelProto:
    with as_input_error(path, "is truncated or not an ONNX model"):
        return onnx.load(path, load_external_data=False)


def _external_tensors(message: Any) -> Iterator[onnx.TensorProto]:
    """Yield every tensor that is stored in another file. Attributes and subgraphs hold tensors too."""
    if isinstance(message, onnx.TensorProto):
        if message.data_location == onnx.TensorProto.EXTERNAL:
            yield message
        return
    for field, value in message.ListFields():
        if field.message_type:
            for part in [value] if hasattr(value, "ListFields") else value:
                yield from _external_tensors(part)


def _weights_file(tensor: onnx.TensorProto, model_path: Path) -> Path:
    """Return the file that holds an external tensor.

    It must lie in the model's folder, or a model could copy any of the user's files into an export. A hub's
    cache links both the model and its weights to another folder, so that one counts too, as in ONNX Runtime.
    """
    file = model_path.parent / {entry.key: entry.value for entry in tensor.external_data}.get("location", "")
    if not file.is_file():
        raise InputError(f"{model_path} keeps its weights in {file}, which is missing. Copy that file too.")
    folders = (model_path.parent.resolve(), model_path.resolve().parent)
    if not any(map(file.resolve().is_relative_to, folders)):
        raise InputError(
            f"{model_path} keeps its weights in {file.resolve()}, outside its own folder. "
            "Put the two files into one folder."
        )
    return file


def _load_external_weights(model: onnx.ModelProto, path: Path) -> None:
    """Move external weights into the graph. ONNX's own reader refuses every file that is a link."""
    read = cache(Path.read_bytes)
    for tensor in _external_tensors(model):
        file, place = _weights_file(tensor, path), {entry.key: entry.value for entry in tensor.external_data}
        with as_input_error(file, f"does not hold the weights of {path}"):
            start = int(place.get("offset", 0))
            end = start + int(place["length"]) if "length" in place else len(read(file))
            if not 0 <= start <= end <= len(read(file)):
                raise ValueError("it is too short")
        tensor.raw_data, tensor.data_location = read(file)[start:end], onnx.TensorProto.DEFAULT
        del tensor.external_data[:]


def _mend_variance_norms(graph: onnx.GraphProto) -> None:
    """Make MeanVarianceNormalization give 0 for equal values. ONNX Runtime has no epsilon and gives NaN."""
    for place, node in reversed(list(enumerate(graph.node))):
        if node.op_type == "MeanVarianceNormalization":
            result, name = node.output[0], f"mended_{len(graph.node)}"
            node.output[0] = name
            for suffix, value in (("_zero", 0), ("_huge", 1e6)):
                graph.initializer.append(
                    onnx.numpy_helper.from_array(np.array(value, np.float32), name + suffix)
                )
            for step in (
                ("Where", [f"{name}_finite", name, f"{name}_zero"], [result]),
                ("Less", [f"{name}_size", f"{name}_huge"], [f"{name}_finite"]),
                ("Abs", [name], [f"{name}_size"]),
            ):
                graph.node.insert(place + 1, onnx.helper.make_node(*step))


def without_conversion(content: bytes) -> bytes:
    """Take the input's conversion out of one of our exports, so that it takes normalised images."""
    model = onnx.load_from_string(content)
    converted = {node.output[0] for node in model.graph.node if node.name.startswith(CONVERSION_PREFIX)}
    for node in model.graph.node:
        node.input[:] = ["images" if source in converted else source for source in node.input]
    for parts in (model.graph.node, model.graph.initializer):
        for part in [part for part in parts if part.name.startswith(CONVERSION_PREFIX)]:
            parts.remove(part)
    return bytes(model.SerializeToString())
