"""What a job needs to know of a user's model of any kind: its network, its cost and what it has learnt."""

from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import torch

from reid_nas.arch import Architecture
from reid_nas.export.graphs import with_metadata
from reid_nas.export.int8_embedder import int8_embedder
from reid_nas.jobs.context import Run
from reid_nas.models.cost import cost_of
from reid_nas.models.file import input_metadata
from reid_nas.models.network import Network, inherit
from reid_nas.results import Cost
from reid_nas.retrieval.embedder import Embedder, embedder_for
from reid_nas.retrieval.loader import Model, own_model, parse_model_spec
from reid_nas.run_folder import RunFolder
from reid_nas.system.outputs import write_output


def architecture_of(model: Model) -> Architecture | None:
    """Return the network that holds a model's weights, or None if they cannot be trained."""
    if isinstance(model.module, Network):
        return model.module.arch
    return Architecture.of_torchreid(model.torchreid, model.size) if model.torchreid else None


def as_own_model(model: Model) -> Model:
    """Put a torchreid model into one of our networks, which can be saved. Others are returned as they are."""
    if not (model.torchreid and model.module):
        return model
    network = Network(Architecture.of_torchreid(model.torchreid, model.size))
    inherit(network, model.module, model.path)
    return own_model(model.path, network.eval(), model.size)


def write_kept_graph(model: Model, path: Path) -> None:
    """Write an ONNX model again, with its input recorded."""
    metadata = {**model.metadata, **input_metadata(model.size, model.input)}
    write_output(path, with_metadata(model.graph, metadata), "export")


def cost_of_model(model: Model) -> Cost:
    """Count a model's parameters, and its multiply-adds for one image."""
    arch = architecture_of(model) or model.arch
    return cost_of(arch) if arch else {"params": model.params, "macs": _macs_of_graph(model)}


def _macs_of_graph(model: Model) -> int:
    """Count the multiply-adds of the convolutions and matrix products, by their shapes in a real call."""
    content = onnx.load_from_string(model.graph)
    graph = content.graph
    products = [node for node in graph.node if node.op_type in ("Conv", "Gemm", "MatMul")]
    names = {name for node in products for name in (*node.input[:2], node.output[0])}
    graph.output.extend(onnx.ValueInfoProto(name=name) for name in names - {one.name for one in graph.output})
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    session = onnxruntime.InferenceSession(content.SerializeToString(), options, ["CPUExecutionProvider"])
    name = session.get_inputs()[0].name
    kind = next(one for one in graph.input if one.name == name).type.tensor_type
    sides = [max(1, side.dim_value) for side in kind.shape.dim]
    images = np.ones(sides, onnx.helper.tensor_dtype_to_np_dtype(kind.elem_type))
    values = dict(zip((one.name for one in graph.output), session.run(None, {name: images}), strict=True))
    macs = 0
    for node in products:
        first, weights, output = (values[name] for name in (*node.input[:2], node.output[0]))
        macs += output.size * (weights[0].size if node.op_type == "Conv" else first.shape[-1])
    return macs // len(images)


def training_hashes_of(model: str) -> str:
    """Return the hashes of the images that a model was trained on. Only one in a run's folder has any."""
    path = Path(parse_model_spec(model)[0])
    return RunFolder(path if path.is_dir() else path.parent).read_trained_on()


def embedder_as_timed(model: Model, run: Run, device: torch.device) -> Embedder:
    """Return a model's embedder in the precision that the run times, so that score and latency match."""
    if run.config.latency.int8:
        return int8_embedder(model, run.inputs.training_paths)
    return embedder_for(model, device)
