"""timm models, cut at their feature levels so that cells can stand between the pieces."""

from pathlib import Path
from typing import Any

import torch
from torch import nn

from reid_nas.models.weights_io import load_exactly, read_state_dict
from reid_nas.spec.architecture import Architecture
from reid_nas.spec.parsing import validate
from reid_nas.system.errors import InputError, first_line


def _create(name: str, pretrained: bool = False) -> Any:
    try:
        import timm
    except ImportError:
        raise InputError('A backbone needs timm. Install it with: pip install ".[pretrained]"') from None
    if not timm.is_model(name):
        raise InputError(f"model.backbone: timm has no model '{name}'. Try resnet18 or resnet50.")
    try:
        model = timm.create_model(name, pretrained=pretrained, features_only=True)
    except Exception as error:  # timm passes on whatever the hub client raises
        remedy = " Give a local file as model.weights." if pretrained else ""
        raise InputError(f"model.backbone: cannot load '{name}': {first_line(error)}.{remedy}") from None
    if not isinstance(model, nn.ModuleDict) or not hasattr(model, "return_layers"):
        raise InputError(f"model.backbone: '{name}' is not a chain of stages. Try resnet18 or resnet50.")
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


def backbone_pieces(arch: Architecture, weights: str = "none") -> list[nn.Sequential]:
    name = str(arch.stem.backbone)
    model = _create(name, pretrained=weights == "hub")
    if weights not in ("hub", "none"):
        state = read_state_dict(Path(weights))
        wanted = model.state_dict()
        # The ImageNet classifier is the only part of the file that has no place here.
        heads = ("fc.", "head.", "classifier.")
        load_exactly(
            model, {k: v for k, v in state.items() if k in wanted or not k.startswith(heads)}, weights
        )
    pieces, channels = _cut(model, name, len(arch.stages))
    if channels[1:] != [stage.channels for stage in arch.stages]:
        raise InputError(f"The stages of '{name}' have {channels[1:]} channels. Give the architecture those.")
    return pieces


def with_backbone(arch: Architecture, name: str) -> Architecture:
    if arch.stem.backbone is None:
        raise InputError("model.backbone needs a space that has a backbone. Use --config pretrained.")
    with torch.device("meta"):
        _, channels = _cut(_create(name), name, len(arch.stages))
    content = arch.model_dump()
    content["stem"]["backbone"] = name
    for part, count in zip((content["stem"], *content["stages"]), channels, strict=True):
        part["channels"] = count
    return validate(Architecture, content, "model.backbone")
