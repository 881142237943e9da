"""The one loader behind every command's MODEL: a run, our model file, a torchreid checkpoint or any ONNX."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import onnx
import torch
from torch import nn

from reid_nas.arch import Architecture
from reid_nas.models.file import (
    input_metadata,
    load_model,
    locate_model,
    metadata_of,
    parse_metadata,
    parse_preprocessing,
)
from reid_nas.models.network import Network, for_camera
from reid_nas.models.torchreid_zoo import (
    TORCHREID_SIZE,
    load_torchreid_model,
    require_size,
    torchreid_name,
    usual_size,
)
from reid_nas.preprocessing import INPUTS, InputKind, Size
from reid_nas.retrieval.onnx_model import OnnxModel, read_onnx
from reid_nas.system.errors import InputError
from reid_nas.system.files import PathLike
from reid_nas.system.progress import log

Sides = tuple[int | None, int | None]
"""A height and a width, where None stands for the model's usual one."""


@dataclass(frozen=True)
class Model:
    """An opened model, which has either a `module` or a `graph`."""

    path: Path
    size: Size
    metadata: Mapping[str, str]
    """What an export of it says of itself."""
    module: nn.Module | None = None
    """It is on the CPU, in evaluation mode, and takes normalised images."""
    torchreid: str | None = None
    """The architecture of a torchreid checkpoint."""
    graph: bytes = b""
    """The content of an ONNX file, with its weights and a fixed image size."""
    input: InputKind = "normalised"
    is_foreign: bool = False
    """It is a graph that another program exported."""
    is_resizable: bool = False

    @property
    def arch(self) -> Architecture | None:
        """Only our own networks have one."""
        if isinstance(self.module, Network):
            return self.module.arch
        return parse_metadata(self.metadata, self.path)[0] if "architecture" in self.metadata else None

    @property
    def params(self) -> int:
        """The count of weights that embedding uses, so without a classifier."""
        if self.module is None:
            graph = onnx.load_from_string(self.graph).graph
            used = {name for node in graph.node for name in node.input}
            weights = [tensor for tensor in graph.initializer if tensor.name in used]
            weights += [attribute.t for node in graph.node for attribute in node.attribute]
            return sum(math.prod(tensor.dims) for tensor in weights if tensor.dims)
        return sum(w.numel() for key, w in self.module.named_parameters() if not key.startswith("classifier"))

    def for_camera(self, camera: str | None) -> "Model":
        """Give an adapted model the statistics of one of its cameras."""
        if camera is None:
            return self
        if not isinstance(self.module, Network):
            raise InputError(
                f"--camera needs an adapted run or its .safetensors; {self.path} has one set of statistics."
            )
        return own_model(self.path, for_camera(self.module, camera, self.path), self.size)


def open_model(
    path: PathLike, torchreid: str | None = None, size: Sides | None = None, input: InputKind | None = None
) -> Model:
    """Open a model without running any code from it. The options say what its file leaves open."""
    models = open_models([path], torchreid, size, input)
    require_input_used(models, input)
    return models[0]


def open_models(
    paths: Sequence[PathLike], torchreid: str | None, size: Sides | None, input: InputKind | None
) -> list[Model]:
    """Each option holds for the models that need it. A name or a size that suits none is refused."""
    if input is not None and input not in INPUTS:
        raise InputError(f"--input {input} is not known. Choose one of {', '.join(INPUTS)}.")
    sides = size or (None, None)
    models = [_open(locate_model(Path(path)), torchreid, sides, input) for path in paths]
    first = models[0]
    if torchreid and all(model.torchreid != torchreid for model in models):
        raise InputError(
            f"The weights in {first.path} do not match --torchreid {torchreid}: they are "
            f"{first.torchreid or 'not a torchreid checkpoint'}. Leave out --torchreid."
        )
    if any(sides) and not any(model.is_resizable for model in models):
        raise InputError(f"{first.path} records its input size. Leave out data.height and data.width.")
    return models


def require_input_used(models: Sequence[Model], input: InputKind | None) -> None:
    if input and all(model.input != input for model in models):
        raise InputError(f"{models[0].path} is known to take {models[0].input} input. Leave out --input.")


def _completed(sides: Sides, usual: Size) -> Size:
    return sides[0] or usual[0], sides[1] or usual[1]


def _open(path: Path, torchreid: str | None, sides: Sides, input: InputKind | None) -> Model:
    if path.suffix.lower() == ".onnx":
        return _open_onnx(path, sides, input)
    if path.suffix.lower() in (".py", ".pt2"):
        raise InputError(
            f"{path} is a program, and opening it would run it. Give the model that it came from."
        )
    if name := torchreid_name(path, torchreid):
        module, size = load_torchreid_model(name, path), _completed(sides, usual_size(name))
        require_size(module, name, size)
        return Model(path, size, input_metadata(size) | {"torchreid": name}, module, name, is_resizable=True)
    return own_model(path, *load_model(path))


def own_model(path: Path, network: Network, size: Size) -> Model:
    return Model(path, size, metadata_of(network.arch, size, network.site.threshold), network)


def _open_onnx(path: Path, sides: Sides, input: InputKind | None) -> Model:
    content, is_resizable = read_onnx(path, _completed(sides, TORCHREID_SIZE))
    metadata = {entry.key: entry.value for entry in content.metadata_props}
    is_silent = "reid_nas_version" not in metadata
    kind = (input or "normalised") if is_silent else parse_preprocessing(metadata, path).input
    graph = content.SerializeToString()
    runner = OnnxModel(graph, kind, path)
    if runner.takes_bytes and not kind.endswith("255"):
        raise InputError(f"{path} takes bytes. Give their order with --input rgb255 or --input bgr255.")
    # A model of another kind is refused before the work begins.
    runner(torch.rand(1, 3, *runner.size, generator=torch.Generator()))
    if is_silent:
        (height, width), output = runner.size, content.graph.output[0].name
        metadata = input_metadata(runner.size, kind)
        (log.info if input else log.warning)(
            f"{path} is given {kind} crops of {height}x{width}, and its output '{output}' is the features."
            + ("" if input else " If it takes other values, say so with --input rgb01, rgb255 or bgr255.")
        )
    is_foreign = not {"architecture", "torchreid"} & metadata.keys()
    return Model(path, runner.size, metadata, None, None, graph, kind, is_foreign, is_resizable)
