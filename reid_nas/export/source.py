"""The model that an export starts from."""

from dataclasses import dataclass
from pathlib import Path

from torch import nn

from reid_nas.models.file import load_model, locate_model
from reid_nas.models.metadata import input_metadata, metadata_of, parse_metadata, parse_preprocessing
from reid_nas.models.torchreid_zoo import require_size, usual_size
from reid_nas.models.weights_io import load_torchreid_model
from reid_nas.retrieval.embedder import onnx_session
from reid_nas.spec.architecture import Architecture
from reid_nas.spec.preprocessing import InputKind, Size
from reid_nas.system.errors import InputError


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


def open_source(location: Path, torchreid: str | None, height: int | None, width: int | None) -> Source:
    """`height` and `width` are for a torchreid checkpoint, which does not record them."""
    path = locate_model(location)
    if torchreid:
        module, usual = load_torchreid_model(torchreid, path), usual_size(torchreid)
        size = (height or usual[0], width or usual[1])
        require_size(module, torchreid, size)
        return Source(path, module, input_metadata(size) | {"torchreid": torchreid}, None, size)
    source = _open_onnx(path) if path.suffix.lower() == ".onnx" else _open_network(path)
    if (height or source.size[0], width or source.size[1]) != source.size:
        raise InputError(f"{path} records its input size. data.height and data.width are for --torchreid.")
    return source


def _open_onnx(path: Path) -> Source:
    metadata = onnx_session(path).get_modelmeta().custom_metadata_map
    wants = parse_preprocessing(metadata, path)
    arch = None if "torchreid" in metadata else parse_metadata(metadata, path)[0]
    return Source(path, path.read_bytes(), metadata, arch, wants.size, wants.input)


def _open_network(path: Path) -> Source:
    network, size = load_model(path)
    return Source(path, network, metadata_of(network.arch, size), network.arch, size)
