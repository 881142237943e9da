"""The model that an export starts from."""

from dataclasses import dataclass
from pathlib import Path

from torch import nn

from reid_nas.arch import Architecture
from reid_nas.models.file import load_model, locate_model
from reid_nas.models.metadata import input_metadata, metadata_of, parse_metadata, parse_preprocessing
from reid_nas.models.site import for_camera
from reid_nas.models.torchreid_zoo import require_size, usual_size
from reid_nas.models.weights_io import load_torchreid_model
from reid_nas.preprocessing import InputKind, Size
from reid_nas.retrieval.embedder import onnx_session, require_meaningful


@dataclass(frozen=True)
class Source:
    path: Path
    model: nn.Module | bytes
    """A module in evaluation mode, or the content of an ONNX file."""
    metadata: dict[str, str]
    arch: Architecture | None
    """None for torchreid's models."""
    size: Size
    input: InputKind = "normalised"
    camera: str | None = None


def open_source(location: Path, torchreid: str | None, size: Size | None, camera: str | None) -> Source:
    """`size` is for a torchreid checkpoint, which does not record it."""
    path = locate_model(location)
    require_meaningful(path, torchreid, size, camera)
    if torchreid:
        module, size = load_torchreid_model(torchreid, path), size or usual_size(torchreid)
        require_size(module, torchreid, size)
        return Source(path, module, input_metadata(size) | {"torchreid": torchreid}, None, size)
    return _open_onnx(path) if path.suffix.lower() == ".onnx" else _open_network(path, camera)


def _open_onnx(path: Path) -> Source:
    metadata = onnx_session(path).get_modelmeta().custom_metadata_map
    wants = parse_preprocessing(metadata, path)
    arch = None if "torchreid" in metadata else parse_metadata(metadata, path)[0]
    return Source(path, path.read_bytes(), metadata, arch, wants.size, wants.input)


def _open_network(path: Path, camera: str | None) -> Source:
    network, size = load_model(path)
    network = for_camera(network, camera, path)
    return Source(
        path,
        network,
        metadata_of(network.arch, size, network.site.threshold),
        network.arch,
        size,
        camera=camera,
    )
