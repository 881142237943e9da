"""An export is written only after it has been run and compared with its source."""

import io
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from reid_nas.export.graphs import quietly, to_onnx, to_pt2
from reid_nas.export.int8 import quantised
from reid_nas.export.latency import milliseconds, onnx_latency
from reid_nas.models.metadata import metadata_of
from reid_nas.models.network import Network
from reid_nas.preprocessing import InputKind, Size
from reid_nas.retrieval.embedder import convert_input, onnx_embedder
from reid_nas.system.errors import RunError
from reid_nas.system.files import write_bytes
from reid_nas.system.hardware import using_threads

Forward = Callable[[Tensor], Any]
_BATCH_SIZES = (1, 2, 7)
_TOLERANCE = 2e-3
_LEAST_INT8_COSINE = 0.9


def _probes(size: Size) -> Tensor:
    """Patches of colour, which differ enough to take different routes."""
    coarse = torch.randn(sum(_BATCH_SIZES), 3, 4, 2, generator=torch.Generator().manual_seed(0))
    return F.interpolate(coarse, size, mode="bicubic")


@torch.no_grad()
def _verify(exported: Forward, source: Forward, size: Size) -> float:
    """The largest difference, as a share of the largest feature."""
    images = _probes(size)
    wanted, found = source(images), torch.cat([exported(batch) for batch in images.split(_BATCH_SIZES)])
    error = float((found - wanted).abs().max() / wanted.abs().max().clamp_min(1e-12))
    if not error <= _TOLERANCE:
        raise RunError(
            f"The export differs from its source by {error:.2g} of the features' size; not written."
        )
    return error


def onnx_of(module: nn.Module, size: Size, metadata: Mapping[str, str]) -> bytes:
    return to_onnx(module, _probes(size)[:1], metadata)


def write_float(model: bytes, source: Forward, path: Path) -> dict[str, float]:
    """`source` takes normalised images, whatever `model` takes."""
    exported = onnx_embedder(model)
    error = _verify(exported.embed_batch, source, exported.size)
    write_bytes(path, model)
    return {"error": error, "latency_ms": onnx_latency(model, _probes(exported.size)[:1])}


def write_onnx(network: Network, size: Size, path: Path) -> dict[str, float]:
    return write_float(
        onnx_of(network, size, metadata_of(network.arch, size, network.site.threshold)), network.eval(), path
    )


def write_pt2(network: nn.Module, size: Size, metadata: Mapping[str, str], path: Path) -> dict[str, float]:
    example = _probes(size)[:1]
    content = to_pt2(network, example, metadata)
    with quietly():
        module = torch.export.load(io.BytesIO(content)).module()
    error = _verify(module, network.eval(), size)
    write_bytes(path, content)
    with torch.no_grad(), using_threads(1):
        return {"error": error, "latency_ms": milliseconds(lambda: module(example))}


@torch.no_grad()
def write_int8(model: bytes, kind: InputKind, source: Forward, crops: Tensor, path: Path) -> dict[str, float]:
    """Calibrated on the normalised `crops`, except for a few that it is then checked on."""
    unseen = sum(_BATCH_SIZES) * 4
    checks, calibration = crops[:unseen], crops[unseen:] if len(crops) > 2 * unseen else crops
    _verify(onnx_embedder(model).embed_batch, source, (crops.shape[2], crops.shape[3]))
    small = quantised(model, convert_input(calibration, kind))
    exported = onnx_embedder(small).embed_batch
    found = torch.cat([exported(batch) for batch in checks.tensor_split([1, 3, 10]) if len(batch)])
    cosine = float(F.cosine_similarity(found, source(checks)).mean())
    if not cosine >= _LEAST_INT8_COSINE:
        raise RunError(
            f"In 8 bits the features' cosine to the source's is only {cosine:.2f}. Leave out --int8."
        )
    write_bytes(path, small)
    example = checks[:1].contiguous()
    latency, before = (onnx_latency(content, example) for content in (small, model))
    return {"cosine": cosine, "latency_ms": latency, "float_latency_ms": before}
