"""Reads and writes model files: safetensors with the architecture and the preprocessing as metadata."""

import copy
import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Literal

import torch
from pydantic import Field, field_validator
from safetensors.torch import save

from reid_nas import migrate
from reid_nas.arch import MAX_SIDE, Architecture
from reid_nas.migrate import MODEL_VERSION
from reid_nas.models.attention import ATTENTIONS
from reid_nas.models.batch_norm import batch_norms
from reid_nas.models.cost import build_on_meta, checked
from reid_nas.models.network import Network, Site
from reid_nas.models.operations import OPERATIONS
from reid_nas.models.weights_io import load_exactly, opened_safetensors, require_same_shapes, shapes_of
from reid_nas.preprocessing import IMAGENET_MEAN, IMAGENET_STD, INPUTS, InputKind, Size
from reid_nas.run_folder import RunFolder
from reid_nas.system.errors import InputError
from reid_nas.system.files import write_bytes
from reid_nas.system.parsing import MAX_DOCUMENT_BYTES, Frozen, parse_json, require_version, validate

_CAMERA_STATISTICS = "site.statistics"
_PROBE, _PROBE_FEATURES, _PROBE_TOLERANCE = "probe", 64, 2e-3


class Preprocessing(Frozen):
    """Says how a caller prepares a crop. `channels`, `mean` and `std` spell out `input` for others."""

    height: int = Field(ge=1, le=MAX_SIDE)
    width: int = Field(ge=1, le=MAX_SIDE)
    input: InputKind = "normalised"
    channels: Literal["RGB", "BGR"] = "RGB"
    resize: Literal["cv2.INTER_LINEAR"] = "cv2.INTER_LINEAR"
    mean: tuple[float, float, float] = IMAGENET_MEAN
    std: tuple[float, float, float] = IMAGENET_STD

    @property
    def size(self) -> Size:
        return self.height, self.width


class Calibration(Frozen):
    """Holds what a model knows of its cameras."""

    levels: tuple[int, int] | None = None
    """The values of black and white in its 16-bit training images."""
    cameras: tuple[str, ...] = ()
    """The cameras of an adapted model. They name the rows of its tensor of statistics."""
    threshold: float | None = Field(None, ge=-1, le=1)
    camera_threshold: float | None = Field(None, ge=-1, le=1)

    @field_validator("levels")
    @classmethod
    def _rise_within_16_bits(cls, levels: tuple[int, int] | None) -> tuple[int, int] | None:
        if levels and not 0 <= levels[0] < levels[1] < 2**16:
            raise ValueError("black must lie below white, and both between 0 and 65535")
        return levels


def input_metadata(size: Size, kind: InputKind = "normalised") -> dict[str, str]:
    """Return the entries that every model file has, whatever its network."""
    preprocessing = Preprocessing(height=size[0], width=size[1], input=kind, **INPUTS[kind]._asdict())
    return {"reid_nas_version": str(MODEL_VERSION), "preprocessing": preprocessing.model_dump_json()}


def metadata_of(
    arch: Architecture, size: Size, threshold: float | None = None, levels: tuple[int, int] | None = None
) -> dict[str, str]:
    """Return the entries of one of our own networks, for its model file and its exports."""
    known = {"threshold": threshold, "levels": levels}
    calibrated = {key: json.dumps(value) for key, value in known.items() if value is not None}
    return input_metadata(size) | {"architecture": arch.model_dump_json()} | calibrated


def _entry(metadata: Mapping[str, str], key: str, source: object) -> object:
    if key not in metadata or len(metadata[key]) > MAX_DOCUMENT_BYTES:
        raise InputError(f"{source} is not a reid-nas model: its metadata has no usable '{key}'.")
    return parse_json(metadata[key], f"{source}, {key}")


def parse_preprocessing(metadata: Mapping[str, str], source: object) -> Preprocessing:
    require_version(_entry(metadata, "reid_nas_version", source), MODEL_VERSION, source)
    found = validate(Preprocessing, _entry(metadata, "preprocessing", source), str(source))
    if (found.channels, found.mean, found.std) != INPUTS[found.input]:
        raise InputError(
            f"{source} asks for a normalisation other than that of '{found.input}' input, which is not "
            "supported. Export it again."
        )
    return found


def parse_metadata(metadata: Mapping[str, str], source: Path) -> tuple[Architecture, Size]:
    size = parse_preprocessing(metadata, source).size
    content = migrate.model_architecture(
        _entry(metadata, "architecture", source), metadata["reid_nas_version"]
    )
    return validate(Architecture, content, str(source)).model_copy(update={"input": size}), size


def parse_calibration(metadata: Mapping[str, str], source: object) -> Calibration:
    found = {key: _entry(metadata, key, source) for key in Calibration.model_fields if key in metadata}
    return validate(Calibration, found, str(source))


def save_model(network: Network, path: Path) -> None:
    """Write a model file. The classifier is left out, since it belongs to the training identities."""
    state = {
        k: v.cpu().contiguous() for k, v in network.state_dict().items() if not k.startswith("classifier.")
    }
    site = network.site
    metadata = metadata_of(network.arch, network.arch.size, site.threshold, network.levels)
    if site.cameras:
        state[_CAMERA_STATISTICS] = torch.stack(list(site.cameras.values()))
        metadata |= {
            "cameras": json.dumps(list(site.cameras)),
            "camera_threshold": json.dumps(site.camera_threshold),
        }
    if _plugin_parts(network.arch):
        metadata[_PROBE] = json.dumps(_probe_features(network).tolist())
    write_bytes(path, save(state, metadata))


def _plugin_parts(arch: Architecture) -> set[str]:
    """Return the names of the user's own operations and attention layers in an architecture."""
    used = {name for _, cell in arch.cells() for name in (*cell.operation, *cell.experts, *cell.attention)}
    return used & {*OPERATIONS.users_own, *ATTENTIONS.users_own}


@torch.no_grad()
def _probe_features(network: Network) -> torch.Tensor:
    """Return some features of a fixed image. They show whether a plugin's code still computes the same."""
    arch = network.arch
    image = torch.arange(3.0 * math.prod(arch.size)).mul(0.1).sin().view(1, 3, *arch.size)
    # A supernet is loaded without its search's mode, so it runs one path, through the user's parts.
    parts, path = _plugin_parts(arch), arch.deepest_path()
    path |= {choice: name for choice, names in arch.choices().items() for name in names if name in parts}
    return copy.deepcopy(network).cpu().eval()(image, path=path)[0, :_PROBE_FEATURES]


def _require_same_code(network: Network, metadata: Mapping[str, str], path: Path) -> None:
    if _PROBE in metadata:
        stored, found = torch.tensor(_entry(metadata, _PROBE, path)), _probe_features(network)
        if stored.shape != found.shape or (found - stored).norm() > _PROBE_TOLERANCE * stored.norm():
            raise InputError(
                f"{path} no longer computes what it did when it was saved: the code of a plugin has changed. "
                "Give the plugin as it was then."
            )


def locate_model(location: Path) -> Path:
    """Return the file of a model, or of a run's. A run that kept another program's model has only ONNX."""
    path, run = location, RunFolder(location)
    if location.is_dir():
        has_only_onnx = run.metrics.exists() and not (run.model_file.exists() or run.arch_file.exists())
        path = run.onnx_file if has_only_onnx else run.model_file
    if not path.is_file():
        remedy = "Finish the run first." if location.is_dir() else "Check the path."
        raise InputError(f"There is no model at {path}. {remedy}")
    return path


def describe_model(location: Path) -> tuple[Architecture, Size]:
    """Return a model's architecture and input size, without reading the weights."""
    path = locate_model(location)
    with opened_safetensors(path) as file:
        return parse_metadata(file.metadata() or {}, path)


def load_model(location: Path) -> tuple[Network, Size]:
    """Return a model's network, in evaluation mode, and its input size."""
    path = locate_model(location)
    with opened_safetensors(path) as file:
        metadata = file.metadata() or {}
        arch, size = parse_metadata(metadata, path)
        calibration = parse_calibration(metadata, path)
        stored = {migrate.weight_name(key): key for key in file.keys()}  # noqa: SIM118
        shapes = {key: file.get_slice(name).get_shape() for key, name in stored.items()}
        require_same_shapes(_expected_shapes(arch, len(calibration.cameras)), shapes, path)
        state = {key: file.get_tensor(name) for key, name in stored.items()}
    checked(arch)
    with torch.random.fork_rng(devices=[]):
        network = Network(arch)
    cameras = dict(zip(calibration.cameras, state.pop(_CAMERA_STATISTICS, ()), strict=True))
    network.site = Site(cameras, calibration.threshold, calibration.camera_threshold)
    network.levels = calibration.levels
    load_exactly(network, state, path)
    _require_same_code(network, metadata, path)
    return network.eval(), size


def _expected_shapes(arch: Architecture, cameras: int) -> dict[str, torch.Size]:
    """Return the shape of each tensor that a model file must hold, without allocating any."""
    network = build_on_meta(arch)
    shapes = shapes_of(network.state_dict())
    if cameras:
        channels = sum(norm.num_features for norm in batch_norms(network))
        shapes[_CAMERA_STATISTICS] = torch.Size([cameras, 2 * channels])
    return shapes
