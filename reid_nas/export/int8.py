"""Static 8-bit quantisation of an ONNX model."""

import tempfile
from pathlib import Path
from typing import Any

from torch import Tensor

from reid_nas.export.graphs import quietly


class _Calibration:
    def __init__(self, images: Tensor):
        self._batches = iter(images.split(16))

    def get_next(self) -> dict[str, Any] | None:
        batch = next(self._batches, None)
        return None if batch is None else {"images": batch.contiguous().numpy()}


def quantised(model: bytes, images: Tensor) -> bytes:
    """Only the convolutions and what joins them: routers, attention and the neck are cheap and sensitive."""
    from onnxruntime import quantization

    with tempfile.TemporaryDirectory() as folder, quietly():
        source, target = Path(folder, "float.onnx"), Path(folder, "int8.onnx")
        source.write_bytes(model)
        quantization.quantize_static(
            source,
            target,
            _Calibration(images),
            op_types_to_quantize=["Conv", "Relu", "MaxPool", "AveragePool"],
            per_channel=True,
            reduce_range=True,  # full 8-bit weights saturate on processors without VNNI
            activation_type=quantization.QuantType.QUInt8,
            weight_type=quantization.QuantType.QInt8,
        )
        return target.read_bytes()
