"""What a model file says of itself: its format, architecture and preprocessing."""

from collections.abc import Mapping
from pathlib import Path
from typing import Literal

from pydantic import Field

from reid_nas.spec.architecture import MAX_SIDE, Architecture
from reid_nas.spec.parsing import MAX_DOCUMENT_BYTES, Frozen, parse_json, require_version, validate
from reid_nas.spec.preprocessing import IMAGENET_MEAN, IMAGENET_STD, Size
from reid_nas.system.errors import InputError

MODEL_VERSION = 1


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
