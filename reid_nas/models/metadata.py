"""What a model file says of itself: its format, architecture and preprocessing."""

from collections.abc import Mapping
from pathlib import Path
from typing import Literal

from pydantic import Field

from reid_nas import migrate
from reid_nas.arch import MAX_SIDE, Architecture
from reid_nas.migrate import MODEL_VERSION
from reid_nas.preprocessing import IMAGENET_MEAN, IMAGENET_STD, INPUTS, InputKind, Size
from reid_nas.system.errors import InputError
from reid_nas.system.parsing import MAX_DOCUMENT_BYTES, Frozen, parse_json, require_version, validate


class Preprocessing(Frozen):
    """What the caller does to a crop. `channels`, `mean` and `std` spell `input` out for other programs."""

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
    """Of an adapted model. The cameras name the rows of its tensor of statistics."""

    cameras: tuple[str, ...] = ()
    threshold: float | None = Field(None, ge=-1, le=1)
    camera_threshold: float | None = Field(None, ge=-1, le=1)


def input_metadata(size: Size, kind: InputKind = "normalised") -> dict[str, str]:
    """The entries that every model file has, whatever its network."""
    preprocessing = Preprocessing(height=size[0], width=size[1], input=kind, **INPUTS[kind]._asdict())
    return {"reid_nas_version": str(MODEL_VERSION), "preprocessing": preprocessing.model_dump_json()}


def metadata_of(arch: Architecture, size: Size, threshold: float | None = None) -> dict[str, str]:
    """The same entries go into the ONNX file."""
    calibrated = {} if threshold is None else {"threshold": repr(threshold)}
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
