"""An export is written only after it has been run and compared with its source."""

import io
import runpy
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from reid_nas.export.code import to_code
from reid_nas.export.graphs import quietly, to_onnx, to_pt2, with_input, with_metadata, without_input
from reid_nas.export.int8 import is_quantised, quantised
from reid_nas.export.latency import latencies_ms, quickest_ms
from reid_nas.models.file import input_metadata
from reid_nas.models.network import Network
from reid_nas.preprocessing import InputKind, Size
from reid_nas.retrieval.loader import Model, own_model
from reid_nas.retrieval.onnx_model import OnnxModel
from reid_nas.system.errors import InputError, RunError, first_line
from reid_nas.system.hardware import using_threads
from reid_nas.system.outputs import write_output

Forward = Callable[[Tensor], Any]
_BATCH_SIZES = (1, 2, 7)
_TOLERANCE = 2e-3
_INT8_CHECKS = 40
_LEAST_INT8_COSINE = 0.9


def _probes(size: Size) -> Tensor:
    """Make patches of colour, which differ enough to take different routes."""
    coarse = torch.randn(sum(_BATCH_SIZES), 3, 4, 2, generator=torch.Generator().manual_seed(0))
    return F.interpolate(coarse, size, mode="bicubic").clamp(-1.8, 2.2)  # as far as real colours reach


def _forward(model: Model) -> Forward:
    return model.module or OnnxModel(model.graph, model.input, model.path)


@torch.no_grad()
def _verify(exported: Forward, model: Model) -> float:
    """Return the largest difference, as a share of the largest feature."""
    images = _probes(model.size)
    wanted = _forward(model)(images)
    found = torch.cat([exported(batch) for batch in images.split(_BATCH_SIZES)])
    error = float((found - wanted).abs().max() / wanted.abs().max().clamp_min(1e-12))
    if not error <= _TOLERANCE:
        raise RunError(
            f"The export differs from its source by {error:.2g} of the features' size; not written."
        )
    return error


def write_onnx(network: Network, size: Size, path: Path) -> dict[str, float]:
    """Write a run's own ONNX file."""
    return export_onnx(own_model(path, network.eval(), size), path, "normalised")


def export_onnx(model: Model, path: Path, kind: InputKind, crops: Tensor | None = None) -> dict[str, float]:
    """With normalised `crops` the file is in 8 bits. Another program's graph keeps its own input."""
    if is_quantised(model.graph):
        raise InputError(f"{model.path} is already in 8 bits. Export from the model that it came from.")
    if model.module is not None:
        core = to_onnx(model.module, _probes(model.size)[:1], model.metadata)
    else:
        core = model.graph if model.is_foreign else without_input(model.graph)

    def finished(graph: bytes) -> bytes:
        graph = graph if model.is_foreign else with_input(graph, kind, model.size)
        return with_metadata(graph, {**model.metadata, **input_metadata(model.size, kind)})

    full = finished(core)
    error = _verify(OnnxModel(full, kind), model)
    if crops is None:
        write_output(path, full, "export")
        return {"error": error, "latency_ms": latencies_ms([full])[0]}

    checks, calibration = (
        crops[:_INT8_CHECKS],
        crops[_INT8_CHECKS:] if len(crops) > 2 * _INT8_CHECKS else crops,
    )
    try:
        small = finished(quantised(core, kind if model.is_foreign else "normalised", calibration))
    except Exception as failure:  # the quantiser raises errors of any kind
        raise RunError(
            f"{model.path} cannot be quantised ({first_line(failure)}). Leave out --int8."
        ) from None
    cosine = _int8_cosine(OnnxModel(small, kind), model, checks)
    write_output(path, small, "export")
    latency, before = latencies_ms([small, full])
    return {"cosine": cosine, "latency_ms": latency, "float_latency_ms": before}


@torch.no_grad()
def _int8_cosine(exported: Forward, model: Model, crops: Tensor) -> float:
    found = torch.cat([exported(batch) for batch in crops.tensor_split([1, 3, 10]) if len(batch)])
    cosine = float(F.cosine_similarity(found, _forward(model)(crops)).mean())
    if not cosine >= _LEAST_INT8_COSINE:
        raise RunError(
            f"In 8 bits the features' cosine to the source's is only {cosine:.2f}. Leave out --int8."
        )
    return cosine


def export_pt2(model: Model, path: Path) -> dict[str, float]:
    assert model.module is not None
    example = _probes(model.size)[:1]
    content = to_pt2(model.module, example, model.metadata)
    with quietly():
        module = torch.export.load(io.BytesIO(content)).module()
    error = _verify(module, model)
    write_output(path, content, "export")
    with torch.no_grad(), using_threads(1):
        return {"error": error, "latency_ms": quickest_ms([lambda: module(example)])[0]}


def export_code(model: Model, path: Path, weights_path: Path) -> dict[str, Any]:
    assert model.module is not None
    with tempfile.TemporaryDirectory() as folder, quietly():
        try:
            source, weights = to_code(model.module, model.size)
            Path(folder, "net.py").write_text(source, encoding="utf-8")
            Path(folder, "net.safetensors").write_bytes(weights)
            with torch.random.fork_rng(devices=[]):
                module = runpy.run_path(str(Path(folder, "net.py")))["load"]()
            error = _verify(module, model)
        except Exception as failure:  # an operation of the user's may do anything
            raise RunError(f"{model.path} cannot be written as code: {first_line(failure)}") from failure
    write_output(weights_path, weights, "export")
    write_output(path, source.encode(), "export")
    return {"error": error, "weights": str(weights_path)}
