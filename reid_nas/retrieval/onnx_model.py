"""Run an ONNX graph of any origin in ONNX Runtime. Its size, batch and precision are read from the graph."""

import copy

import numpy as np
import onnxruntime
import torch
from torch import Tensor

from reid_nas.arch import MAX_SIDE
from reid_nas.preprocessing import InputKind, Size, conversion
from reid_nas.retrieval.onnx_file import as_input_error
from reid_nas.system.errors import InputError

_PRECISIONS = {"tensor(float)": np.float32, "tensor(float16)": np.float16, "tensor(uint8)": np.uint8}
_MAX_BATCH = 1024


class NotFinite(InputError):
    """Reports that a graph gave features that are infinite or NaN."""


def _convert_input(images: Tensor, kind: InputKind) -> Tensor:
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
        with as_input_error(name, "cannot be loaded by ONNX Runtime"):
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

    def can_take(self, kind: InputKind) -> bool:
        """Say whether the graph's input type can hold that kind's values. Bytes hold only [0, 255]."""
        return self._dtype is not np.uint8 or kind in ("rgb255", "bgr255")

    def taking(self, kind: InputKind) -> "OnnxModel":
        """Return a model that shares this session, but feeds it another kind of input."""
        other = copy.copy(self)
        other._input = kind
        return other

    def feed(self, images: Tensor) -> dict[str, np.ndarray]:
        """Make the session's input for one pass. A fixed batch is filled by repeating the images."""
        images = _convert_input(images, self._input)
        images = images.permute(0, 2, 3, 1) if self._channels_last else images
        array = (images.round().clamp(0, 255) if self._dtype is np.uint8 else images).numpy()
        array = np.resize(array, (self.batch, *array.shape[1:])) if self.batch else array
        return {self._images: np.ascontiguousarray(array, self._dtype)}

    def __call__(self, images: Tensor) -> Tensor:
        return torch.cat([self._features(part) for part in images.split(self.batch or len(images))])

    def _features(self, images: Tensor) -> Tensor:
        count = self.batch or len(images)
        with as_input_error(self._name, f"fails on a batch of {count}"):
            found = np.asarray(self.session.run(None, self.feed(images))[0], np.float32)
        if found.shape[:1] != (count,) or found.size != count * max(found.shape[1:], default=0):
            raise InputError(
                f"{self._name} gives {list(found.shape)} for {count} images, and not one feature for each. "
                "Give a re-identification model, exported in evaluation mode."
            )
        if not np.isfinite(found).all():
            raise NotFinite(
                f"{self._name} gives features that are not finite. Check --input, or use another model."
            )
        return torch.from_numpy(found.reshape(count, -1)[: len(images)])
