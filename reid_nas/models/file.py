"""The model file: safetensors weights, with the architecture and preprocessing as metadata."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save

from reid_nas import migrate
from reid_nas.arch import Architecture
from reid_nas.models.metadata import metadata_of, parse_calibration, parse_metadata
from reid_nas.models.network import Network
from reid_nas.models.parts import batch_norms
from reid_nas.models.shapes import checked, skeleton
from reid_nas.models.site import Site
from reid_nas.models.weights_io import load_exactly, require_same_shapes, shapes_of
from reid_nas.preprocessing import Size
from reid_nas.run_folder import RunFolder
from reid_nas.system.errors import InputError, first_line
from reid_nas.system.files import write_bytes

_CAMERA_STATISTICS = "site.statistics"


def save_model(network: Network, path: Path) -> None:
    """The classifier is left out: it belongs to the training identities, not to the embedding."""
    state = {
        k: v.cpu().contiguous() for k, v in network.state_dict().items() if not k.startswith("classifier.")
    }
    site = network.site
    metadata = metadata_of(network.arch, network.arch.size, site.threshold)
    if site.cameras:
        state[_CAMERA_STATISTICS] = torch.stack(list(site.cameras.values()))
        metadata |= {
            "cameras": json.dumps(list(site.cameras)),
            "camera_threshold": json.dumps(site.camera_threshold),
        }
    write_bytes(path, save(state, metadata))


def locate_model(location: Path) -> Path:
    path = RunFolder(location).model_file if location.is_dir() else location
    if not path.is_file():
        remedy = "Finish the run first." if location.is_dir() else "Check the path."
        raise InputError(f"There is no model at {path}. {remedy}")
    return path


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    if path.suffix.lower() != ".safetensors":
        raise InputError(
            f"{path} cannot be used here. Give a run folder or a .safetensors model; "
            "a torchreid checkpoint needs --torchreid NAME."
        )
    try:
        with safe_open(path, "pt") as file:
            yield file
    except (SafetensorError, OSError) as error:
        raise InputError(
            f"{path} is truncated or not a model ({first_line(error)}). Copy it again."
        ) from None


def describe_model(location: Path) -> tuple[Architecture, Size]:
    """Without reading the weights."""
    path = locate_model(location)
    with _opened(path) as file:
        return parse_metadata(file.metadata() or {}, path)


def load_model(location: Path) -> tuple[Network, Size]:
    path, (arch, size) = locate_model(location), describe_model(location)
    with _opened(path) as file:
        stored = {migrate.weight_name(key): key for key in file.keys()}  # noqa: SIM118
        shapes = {key: file.get_slice(name).get_shape() for key, name in stored.items()}
        empty, calibration = skeleton(arch), parse_calibration(file.metadata(), path)
        wanted = shapes_of(empty.state_dict())
        if calibration.cameras:
            channels = sum(norm.num_features for norm in batch_norms(empty))
            wanted[_CAMERA_STATISTICS] = torch.Size([len(calibration.cameras), 2 * channels])
        require_same_shapes(wanted, shapes, path)
        state = {key: file.get_tensor(name) for key, name in stored.items()}
    checked(arch)
    with torch.random.fork_rng(devices=[]):
        network = Network(arch)
    cameras = dict(zip(calibration.cameras, state.pop(_CAMERA_STATISTICS, ()), strict=True))
    network.site = Site(cameras, calibration.threshold, calibration.camera_threshold)
    load_exactly(network, state, path)
    return network.eval(), size
