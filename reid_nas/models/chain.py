"""timm models that are a chain of stages, cut up so that cells can stand between the pieces."""

from pathlib import Path
from typing import Any

import torch
from torch import nn

from reid_nas.arch import Architecture
from reid_nas.models.backbone import create, has_imagenet_input, remove_stride, strided_layers
from reid_nas.models.weights_io import load_exactly, read_state_dict
from reid_nas.system.errors import InputError
from reid_nas.system.parsing import validate


def is_plain_chain(name: str) -> bool:
    """Whether the model is a ResNet that takes our images as they are. Other families are wrapped whole."""
    with torch.device("meta"):
        model = create(name)
    return type(model).__name__ == "ResNet" and has_imagenet_input(model)


def _create(name: str, pretrained: bool = False) -> Any:
    model = create(name, pretrained=pretrained, features_only=True)
    if not isinstance(model, nn.ModuleDict) or not hasattr(model, "return_layers"):
        raise InputError(f"'{name}' is not a chain of stages. Give it stem.kind: timm, or use --backbone.")
    return model


def _cut(model: Any, name: str, stages: int) -> tuple[list[nn.Sequential], list[int]]:
    """The stem, then the last `stages` levels; and the channels that each puts out."""
    channels = model.feature_info.channels()
    if len(channels) <= stages:
        raise InputError(f"'{name}' has {len(channels) - 1} stages, but the space has {stages}. Remove some.")
    ends = list(model.return_layers)[-stages - 1 : -1]
    pieces = [nn.Sequential()]
    for key, layer in model.items():
        pieces[-1].append(layer)
        if key in ends:
            pieces.append(nn.Sequential())
    return pieces, channels[-stages - 1 :]


def _read_weights(model: nn.Module, name: str, path: Path) -> None:
    """The chain lacks the model's head, and has `stages_0` for its `stages.0`."""
    with torch.device("meta"):
        whole = create(name).state_dict()
    own = {key.replace(".", "_"): key for key in model.state_dict()}
    state = {own.get(key.replace(".", "_"), key): value for key, value in read_state_dict(path).items()}
    load_exactly(model, {k: v for k, v in state.items() if k in own.values() or k not in whole}, path)


def backbone_pieces(arch: Architecture, weights: str = "none") -> list[nn.Sequential]:
    name = str(arch.stem.backbone)
    model = _create(name, pretrained=weights == "hub")
    if weights not in ("hub", "none"):
        _read_weights(model, name, Path(weights))
    if weights != "none" and not has_imagenet_input(model):
        raise InputError(
            f"'{name}' has its own mean and deviation. Give it stem.kind: timm, or use --backbone."
        )
    pieces, channels = _cut(model, name, len(arch.stages))
    if channels[1:] != [stage.channels for stage in arch.stages]:
        raise InputError(f"The stages of '{name}' have {channels[1:]} channels. Give the architecture those.")
    for piece, stage in zip(pieces[1:], arch.stages, strict=True):
        if stage.stride == 1:
            remove_stride(strided_layers(piece))
    return pieces


def with_chain(arch: Architecture, name: str) -> Architecture:
    with torch.device("meta"):
        _, channels = _cut(_create(name), name, len(arch.stages))
    content = arch.model_dump()
    content["stem"]["backbone"] = name
    for part, count in zip((content["stem"], *content["stages"]), channels, strict=True):
        part["channels"] = count
    return validate(Architecture, content, "model.backbone")
