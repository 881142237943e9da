"""An ONNX file of any origin, run in ONNX Runtime. Its size, batch and precision are read from the graph."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import torch
from torch import Tensor

from reid_nas.arch import MAX_SIDE
from reid_nas.preprocessing import InputKind, Size, conversion
from reid_nas.system.errors import InputError, first_line

_PRECISIONS = {"tensor(float)": np.float32, "tensor(float16)": np.float16, "tensor(uint8)": np.uint8}
_MAX_BATCH = 1024


@contextmanager
def _blaming(name: object, fault: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the errors of ONNX and its runtime share no base class
        raise InputError(f"{name} {fault} ({first_line(error)}). Export it again.") from None


def read_onnx(path: Path, size: Size) -> tuple[onnx.ModelProto, bool]:
    """Read a graph with any weights beside it. If it leaves its size open it gets `size`, and True."""
    with _blaming(path, "is truncated or not an ONNX model"):
        model = onnx.load(path)
        sides = model.graph.input[0].type.tensor_type.shape.dim[1:]
    sides = sides[:2] if [side.dim_value == 3 for side in sides] == [False, False, True] else sides[1:]
    unknown = [(side, value) for side, value in zip(sides, size, strict=False) if side.dim_value < 1]
    for side, value in unknown:
        side.dim_value = value
    _mend_variance_norms(model.graph)
    return model, bool(unknown)


def _mend_variance_norms(graph: onnx.GraphProto) -> None:
    """ONNX Runtime leaves out this operator's epsilon, and gives NaN for equal values where 0 is right."""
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


def convert_input(images: Tensor, kind: InputKind) -> Tensor:
    """Turn normalised images [N, 3, H, W] into what a file of that kind takes."""
    if kind == "normalised":
        return images
    order, scale, shift = conversion("normalised", kind)
    return images[:, order] * images.new_tensor(scale).view(3, 1, 1) + images.new_tensor(shift).view(3, 1, 1)


class OnnxModel:
    """Maps normalised images to features on one thread, whatever the graph takes. Threads may share it."""

    def __init__(self, graph: bytes, input: InputKind = "normalised", name: object = "The export"):
        onnxruntime.disable_telemetry_events()  # in case it was imported before us
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, 4
        with _blaming(name, "cannot be loaded by ONNX Runtime"):
            self.session = onnxruntime.InferenceSession(graph, options, providers=["CPUExecutionProvider"])
        self._input, self._name = input, name
        inputs = self.session.get_inputs()
        shape = [side if isinstance(side, int) else 0 for side in inputs[0].shape] if len(inputs) == 1 else []
        if len(shape) != 4 or 3 not in shape[1::2] or inputs[0].type not in _PRECISIONS:
            found = ", ".join(f"{one.type} {one.shape}" for one in inputs)
            raise InputError(f"{name} takes {found}. Give a model of one input, [batch, 3, height, width].")
        self._images, self._dtype, self.batch = inputs[0].name, _PRECISIONS[inputs[0].type], shape[0]
        self._channels_last = shape[1] != 3
        self.size: Size = (shape[1], shape[2]) if self._channels_last else (shape[2], shape[3])
        if max(self.size) > MAX_SIDE or self.batch > _MAX_BATCH:
            raise InputError(
                f"{name} takes {shape}; the limits are {_MAX_BATCH} images and {MAX_SIDE} pixels."
            )

    @property
    def takes_bytes(self) -> bool:
        return self._dtype is np.uint8

    def feed(self, images: Tensor) -> dict[str, np.ndarray]:
        """Make the session's input for one pass. A fixed batch is filled by repeating the images."""
        images = convert_input(images, self._input)
        images = images.permute(0, 2, 3, 1) if self._channels_last else images
        array = (images.round().clamp(0, 255) if self.takes_bytes else images).numpy()
        array = np.resize(array, (self.batch, *array.shape[1:])) if self.batch else array
        return {self._images: np.ascontiguousarray(array, self._dtype)}

    def __call__(self, images: Tensor) -> Tensor:
        return torch.cat([self._features(part) for part in images.split(self.batch or len(images))])

    def _features(self, images: Tensor) -> Tensor:
        count = self.batch or len(images)
        with _blaming(self._name, f"fails on a batch of {count}"):
            found = np.asarray(self.session.run(None, self.feed(images))[0], np.float32)
        if found.shape[:1] != (count,) or found.size != count * max(found.shape[1:], default=0):
            raise InputError(
                f"{self._name} gives {list(found.shape)} for {count} images, and not one feature for each. "
                "Give a re-identification model, exported in evaluation mode."
            )
        if not np.isfinite(found).all():
            raise InputError(
                f"{self._name} gives features that are not finite. Check --input, or use another model."
            )
        return torch.from_numpy(found.reshape(count, -1)[: len(images)])
