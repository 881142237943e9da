"""Open any command's MODEL: a run, one of our model files, a torchreid checkpoint or any ONNX file."""

import math
import os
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
from reid_nas.retrieval.onnx_file import external_files, read_onnx, without_conversion
from reid_nas.retrieval.onnx_model import OnnxModel
from reid_nas.system.errors import InputError
from reid_nas.system.files import PathLike

Sides = tuple[int | None, int | None]
"""A height and a width, where None stands for the model's usual one."""


@dataclass(frozen=True)
class Model:
    """Holds an opened model, which has either a `module` or a `graph`."""

    path: Path
    size: Size
    metadata: Mapping[str, str]
    """The entries that an export of this model carries."""
    module: nn.Module | None = None
    """A network on the CPU and in evaluation mode, which takes normalised images."""
    torchreid: str | None = None
    """The architecture of a torchreid checkpoint."""
    graph: bytes = b""
    """The content of an ONNX file, with its weights and a fixed image size."""
    known_input: InputKind | None = "normalised"
    """None for another program's graph, until the user gives it or `with_input_found` finds it."""
    input_was_found: bool = False
    """The input was found from crops, and neither recorded in the file nor given."""
    is_foreign: bool = False
    """The graph was exported by another program."""
    is_resizable: bool = False
    """The file leaves its image size open."""

    @property
    def input(self) -> InputKind:
        """Return the kind of input that it takes. An unknown one is an error, and is never guessed."""
        if self.known_input is None:
            raise self.unknown_input("there are no crops to find it from")
        return self.known_input

    def unknown_input(self, reason: str) -> InputError:
        """Make the error that asks the user for this model's kind of input."""
        return InputError(
            f"{self.path} does not record which values it takes, and {reason}. "
            f"Give --input (`input=` in Python) as one of {', '.join(INPUTS)}. "
            "Exports from torchreid and boxmot take normalised, and those from fast-reid take rgb255."
        )

    @property
    def arch(self) -> Architecture | None:
        """Return the architecture, if this is one of our own networks."""
        if isinstance(self.module, Network):
            return self.module.arch
        return parse_metadata(self.metadata, self.path)[0] if "architecture" in self.metadata else None

    @property
    def params(self) -> int:
        """Count the weights that embedding uses, which leaves out the classifier."""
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
    """Open a model without running any code from it. The options give what its file does not record.

    Another program's ONNX file needs `input`, or else `with_input_found`, before it can be run.
    """
    models = open_models([path], torchreid, size, input)
    require_input_used(models, input)
    return models[0]


def open_models(
    paths: Sequence[PathLike], torchreid: str | None, size: Sides | None, input: InputKind | None
) -> list[Model]:
    """Open several models. Each option applies to those that need it, and is refused if it suits none."""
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
    """Refuse an `--input` that none of the models takes."""
    if input and all(model.input != input for model in models):
        raise InputError(f"{models[0].path} is known to take {models[0].input} input. Leave out --input.")


def model_files(path: PathLike) -> list[Path]:
    """List every file that a model is read from: its own first, and then any that hold its weights."""
    file = locate_model(Path(path))
    return [file, *external_files(file)] if _is_onnx(file) else [file]


def _is_onnx(path: Path) -> bool:
    return path.suffix.lower() == ".onnx"


def _size_or_default(sides: Sides, usual: Size) -> Size:
    return sides[0] or usual[0], sides[1] or usual[1]


def _open(path: Path, torchreid: str | None, sides: Sides, input: InputKind | None) -> Model:
    if _is_onnx(path):
        return _open_onnx(path, sides, input)
    if path.suffix.lower() in (".py", ".pt2"):
        raise InputError(
            f"{path} is a program, and opening it would run it. Give the model that it came from."
        )
    if name := torchreid_name(path, torchreid):
        module, size = load_torchreid_model(name, path), _size_or_default(sides, usual_size(name))
        require_size(module, name, size)
        return Model(path, size, input_metadata(size) | {"torchreid": name}, module, name, is_resizable=True)
    return own_model(path, *load_model(path))


def own_model(path: Path, network: Network, size: Size) -> Model:
    """Wrap one of our own networks as a Model."""
    return Model(path, size, metadata_of(network.arch, size, network.site.threshold, network.levels), network)


def _open_onnx(path: Path, sides: Sides, input: InputKind | None) -> Model:
    content, is_resizable = read_onnx(path, _size_or_default(sides, TORCHREID_SIZE))
    metadata = {entry.key: entry.value for entry in content.metadata_props}
    kind = input
    if "reid_nas_version" in metadata:
        kind = parse_preprocessing(metadata, path).input
    else:
        metadata = {}  # another program's keys may have the names of ours
    is_foreign = not {"architecture", "torchreid"} & metadata.keys()
    graph = content.SerializeToString()
    if kind == "normalised" and not is_foreign:
        # Files of earlier releases have nodes that guess each image's scale, and guess wrongly in haze.
        graph = without_conversion(graph)
    runner = OnnxModel(graph, name=path)
    if kind and not runner.can_take(kind):
        raise InputError(f"{path} takes bytes. Give their order with --input rgb255 or --input bgr255.")
    if kind:  # so that a graph which gives no features is refused before the work begins
        runner.taking(kind)(torch.rand(1, 3, *runner.size, generator=torch.Generator()))
    return Model(
        path,
        runner.size,
        metadata,
        graph=graph,
        known_input=kind,
        is_foreign=is_foreign,
        is_resizable=is_resizable,
    )


def parse_model_spec(spec: str) -> tuple[str, str | None]:
    """Split a model's path from the `#NAME` that may follow it, which gives its input or its architecture."""
    path, mark, option = spec.rpartition("#")
    return (path, option) if mark and option.isidentifier() and not os.path.exists(spec) else (spec, None)


def open_model_spec(spec: str) -> Model:
    """Open a model that a config names as `PATH` or `PATH#NAME`."""
    path, option = parse_model_spec(spec)
    return open_model(path, input=option) if option in INPUTS else open_model(path, option)
