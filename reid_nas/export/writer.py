"""Write exports. Each is first run and compared with its source."""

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
from reid_nas.export.graphs import quietly, to_onnx, to_pt2, with_input, with_metadata
from reid_nas.export.int8 import is_quantised, quantised
from reid_nas.export.latency import Timer, fastest_call_ms
from reid_nas.models.file import input_metadata
from reid_nas.models.network import Network
from reid_nas.preprocessing import InputKind, Size
from reid_nas.retrieval.loader import Model, own_model
from reid_nas.retrieval.onnx_file import without_conversion
from reid_nas.retrieval.onnx_model import OnnxModel
from reid_nas.run_folder import ULTRALYTICS_FILE
from reid_nas.system.errors import InputError, RunError, first_line
from reid_nas.system.hardware import processor_name, using_threads
from reid_nas.system.outputs import write_output

Forward = Callable[[Tensor], Any]
_BATCH_SIZES = (1, 2, 7)
_TOLERANCE = 2e-3
_INT8_CHECKS = 40
_LEAST_INT8_COSINE = 0.9
_NOT_FOR_ULTRALYTICS = (
    f"This file does not take the values that Ultralytics gives. Use the run's {ULTRALYTICS_FILE}, "
    "or write one with: reid-nas export MODEL --input rgb01 --out FILE.onnx"
)


def _test_images(size: Size) -> Tensor:
    """Return images of colour patches, which differ enough to reach a switch's different experts."""
    coarse = torch.randn(sum(_BATCH_SIZES), 3, 4, 2, generator=torch.Generator().manual_seed(0))
    return F.interpolate(coarse, size, mode="bicubic").clamp(-1.8, 2.2)  # as far as real colours reach


def _forward(model: Model) -> Forward:
    return model.module or OnnxModel(model.graph, model.input, model.path)


@torch.no_grad()
def _verify(exported: Forward, model: Model) -> float:
    """Check an export against its source. Return the largest difference, relative to the largest feature."""
    images = _test_images(model.size)
    wanted = _forward(model)(images)
    found = torch.cat([exported(batch) for batch in images.split(_BATCH_SIZES)])
    error = float((found - wanted).abs().max() / wanted.abs().max().clamp_min(1e-12))
    if not error <= _TOLERANCE:
        raise RunError(
            f"The export was not written: it differs from its source by {error:.2g} of the features' size."
        )
    return error


def write_onnx(network: Network, size: Size, path: Path) -> None:
    """Write a run's ONNX file at `path`, and the one for Ultralytics beside it."""
    model = own_model(path, network.eval(), size)
    graph = _bare_graph(model)
    _write_verified(_ready_to_write(graph, model, "rgb01"), model, "rgb01", path.with_name(ULTRALYTICS_FILE))
    _write_verified(_ready_to_write(graph, model, "normalised"), model, "normalised", path)


def export_onnx(
    model: Model,
    path: Path,
    kind: InputKind,
    crops: Tensor | None = None,
    timer: Timer | None = None,
    least_cosine: float = _LEAST_INT8_COSINE,
) -> dict[str, float]:
    """Write a model as an ONNX file that takes input of that `kind`. Another program's graph keeps its own.

    With `crops`, which are normalised, the file is quantised to 8 bits. Return its `error`, or in 8 bits its
    `cosine` to the source, which must reach `least_cosine`. With a `timer`, add its `latency_ms`, and in
    8 bits the `float_latency_ms` of its source.
    """
    if is_quantised(model.graph):
        raise InputError(f"{model.path} is already in 8 bits. Export from the model that it came from.")
    graph = _bare_graph(model)
    full = _ready_to_write(graph, model, kind)
    if crops is None:
        error = _write_verified(full, model, kind, path)
        return {"error": error} | _latencies(timer, latency_ms=full)

    _verify(OnnxModel(full, kind), model)
    checks = crops[:_INT8_CHECKS]
    calibration = crops[_INT8_CHECKS:] if len(crops) > 2 * _INT8_CHECKS else crops
    bare_input: InputKind = kind if model.is_foreign else "normalised"
    try:
        small = _ready_to_write(quantised(graph, bare_input, calibration), model, kind)
    except Exception as failure:  # the quantiser raises errors of any kind
        raise RunError(
            f"{model.path} cannot be quantised ({first_line(failure)}). Leave out --int8."
        ) from None
    cosine = _int8_cosine(OnnxModel(small, kind), model, checks)
    if not cosine >= least_cosine:
        raise RunError(
            f"In 8 bits the features' cosine to the source's is only {cosine:.2f}. Leave out --int8."
        )
    write_output(path, small, "export")
    return {"cosine": cosine} | _latencies(timer, latency_ms=small, float_latency_ms=full)


def _bare_graph(model: Model) -> bytes:
    """Return a model's graph with no conversion of ours in front."""
    if model.module is not None:
        return to_onnx(model.module, _test_images(model.size)[:1], model.metadata)
    return model.graph if model.is_foreign else without_conversion(model.graph)


def _ready_to_write(graph: bytes, model: Model, kind: InputKind) -> bytes:
    """Make a bare graph take input of that `kind`, and record this in its metadata."""
    metadata = {**model.metadata, **input_metadata(model.size, kind)}
    if model.is_foreign:
        return with_metadata(graph, metadata)
    # Ultralytics feeds values in [0, 1] to any file, and with the wrong file it tracks badly without an
    # error. It parses `stride` as a number, so this text makes it fail, and appears in its message.
    metadata["stride"] = "" if kind == "rgb01" else _NOT_FOR_ULTRALYTICS
    return with_metadata(with_input(graph, kind), metadata)


def _write_verified(content: bytes, model: Model, kind: InputKind, path: Path) -> float:
    error = _verify(OnnxModel(content, kind), model)
    write_output(path, content, "export")
    return error


def _latencies(timer: Timer | None, **graphs: bytes) -> dict[str, float]:
    return dict(zip(graphs, timer.latencies_ms([*graphs.values()]), strict=True)) if timer else {}


@torch.no_grad()
def _int8_cosine(exported: Forward, model: Model, crops: Tensor) -> float:
    """Return the mean cosine between the 8-bit features and the source's."""
    found = torch.cat([exported(batch) for batch in crops.tensor_split([1, 3, 10]) if len(batch)])
    return float(F.cosine_similarity(found, _forward(model)(crops)).mean())


def export_pt2(model: Model, path: Path) -> dict[str, Any]:
    """Write a `torch.export` program. Return its `error`, and its `latency_ms` in PyTorch on this machine."""
    assert model.module is not None
    example = _test_images(model.size)[:1]
    content = to_pt2(model.module, example, model.metadata)
    with quietly():
        module = torch.export.load(io.BytesIO(content)).module()
    error = _verify(module, model)
    write_output(path, content, "export")
    with torch.no_grad(), using_threads(1):
        latency = fastest_call_ms(lambda: module(example))
    timing = {"device": processor_name(), "runtime": f"PyTorch {torch.__version__}", "precision": "fp32"}
    return {"error": error, "latency_ms": latency, "timing": timing | {"batch": 1, "threads": 1}}


def export_code(model: Model, path: Path, weights_path: Path) -> dict[str, Any]:
    """Write a network as PyTorch code and its weights. Return its `error` and the path of the `weights`."""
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
