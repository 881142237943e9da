"""The model file: safetensors weights, with the architecture and preprocessing as metadata."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Literal

import torch
from pydantic import Field
from safetensors import SafetensorError, safe_open
from safetensors.torch import save

from reid_nas.models.network import Network
from reid_nas.models.shapes import prune_attention, skeleton
from reid_nas.models.weights_io import load_exactly, require_same_shapes, shapes_of
from reid_nas.spec.architecture import MAX_SIDE, Architecture
from reid_nas.spec.parsing import MAX_DOCUMENT_BYTES, Frozen, parse_json, require_version, validate
from reid_nas.spec.preprocessing import IMAGENET_MEAN, IMAGENET_STD, Size
from reid_nas.system.errors import InputError, first_line
from reid_nas.system.files import write_bytes

MODEL_VERSION = 1
MODEL_FILE = "model.safetensors"


class Preprocessing(Frozen):
    height: int = Field(ge=1, le=MAX_SIDE)
    width: int = Field(ge=1, le=MAX_SIDE)
    channels: Literal["RGB"] = "RGB"
    resize: Literal["cv2.INTER_LINEAR"] = "cv2.INTER_LINEAR"
    mean: tuple[float, float, float] = IMAGENET_MEAN
    std: tuple[float, float, float] = IMAGENET_STD


def metadata_of(arch: Architecture, size: Size) -> dict[str, str]:
    """The same entries go into the ONNX file."""
    return {
        "reid_nas_version": str(MODEL_VERSION),
        "architecture": arch.model_dump_json(),
        "preprocessing": Preprocessing(height=size[0], width=size[1]).model_dump_json(),
    }


def parse_metadata(metadata: Mapping[str, str], source: Path) -> tuple[Architecture, Size]:
    def entry(key: str) -> object:
        if key not in metadata or len(metadata[key]) > MAX_DOCUMENT_BYTES:
            raise InputError(f"{source} is not a reid-nas model: its metadata has no usable '{key}'.")
        return parse_json(metadata[key], f"{source}, {key}")

    require_version(entry("reid_nas_version"), MODEL_VERSION, source)
    preprocessing = validate(Preprocessing, entry("preprocessing"), str(source))
    if (preprocessing.mean, preprocessing.std) != (IMAGENET_MEAN, IMAGENET_STD):
        raise InputError(f"{source} asks for a normalisation other than ImageNet's, which is not supported.")
    return validate(Architecture, entry("architecture"), str(source)), (
        preprocessing.height,
        preprocessing.width,
    )


def _with_sorted_metadata(content: bytes) -> bytes:
    """safetensors writes metadata in hash order; sorted, equal models are equal files."""
    length = int.from_bytes(content[:8], "little")
    header = json.loads(content[8 : 8 + length])
    header["__metadata__"] = dict(sorted(header["__metadata__"].items()))
    return (
        content[:8] + json.dumps(header, separators=(",", ":")).encode().ljust(length) + content[8 + length :]
    )


def save_model(network: Network, size: Size, path: Path) -> None:
    """The classifier is left out: it belongs to the training identities, not to the embedding."""
    state = {
        k: v.cpu().contiguous() for k, v in network.state_dict().items() if not k.startswith("classifier.")
    }
    write_bytes(path, _with_sorted_metadata(save(state, metadata_of(network.arch, size))))


def locate_model(location: Path) -> Path:
    path = location / MODEL_FILE if location.is_dir() else location
    if not path.is_file():
        remedy = "Finish the run first." if location.is_dir() else "Check the path."
        raise InputError(f"There is no model at {path}. {remedy}")
    return path


def load_model(location: Path) -> tuple[Network, Size]:
    path = locate_model(location)
    if path.suffix.lower() != ".safetensors":
        raise InputError(
            f"{path} cannot be used here. Give a run folder or a .safetensors model; "
            "a torchreid checkpoint can be scored with --torchreid NAME."
        )
    try:
        with safe_open(path, "pt") as file:
            arch, size = parse_metadata(file.metadata() or {}, path)
            shapes = {key: file.get_slice(key).get_shape() for key in file.keys()}  # noqa: SIM118
            require_same_shapes(shapes_of(skeleton(arch).state_dict()), shapes, path)
            state = {key: file.get_tensor(key) for key in shapes}
    except (SafetensorError, OSError) as error:
        raise InputError(
            f"{path} is truncated or not a model ({first_line(error)}). Copy it again."
        ) from None
    prune_attention(arch, size)
    with torch.random.fork_rng(devices=[]):
        network = Network(arch)
    load_exactly(network, state, path)
    return network.eval(), size
