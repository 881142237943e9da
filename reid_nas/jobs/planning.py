"""A config with nothing left to the hardware or to other files, so that it repeats the run anywhere."""

import os
from pathlib import Path

import torch

from reid_nas.models.backbone import with_backbone
from reid_nas.models.file import load_model
from reid_nas.models.shapes import prune_attention, skeleton
from reid_nas.spec.architecture import Architecture, load_architecture
from reid_nas.spec.budget import towers_for
from reid_nas.spec.config import Config, TrainConfig
from reid_nas.system.errors import InputError
from reid_nas.system.hardware import has_fast_bf16


def precision_for(device: torch.device, arch: Architecture) -> str:
    if device.type == "cuda":
        return "bf16" if has_fast_bf16(device) else "fp16"
    thin = any(cell.operation == ("omni_scale",) for _, cell in arch.cells())  # slower in bf16
    return "bf16" if has_fast_bf16(device) and not thin else "fp32"


def _absolute(location: str | None) -> str | None:
    return None if location is None else os.path.abspath(os.path.expanduser(location))


def _space(config: Config) -> Architecture:
    space, width = config.model.space, config.model.width
    if isinstance(space, str):
        space = load_architecture(space, "spaces")
    if config.model.backbone:
        space = with_backbone(space, config.model.backbone)
    return prune_attention(space.widened(width), config.data.size)


def scale_up(arch: Architecture, train: TrainConfig) -> Architecture:
    return arch.widened(train.widen).in_towers(1 if train.towers == "auto" else train.towers)


def is_scaled_up(train: TrainConfig) -> bool:
    return train.widen != 1 or train.towers not in (1, "auto")


def _given_architecture(config: Config, stored: Config | None) -> Architecture | None:
    train, width = config.train, config.model.width
    if train.start_from:
        if train.inherit or isinstance(train.arch, str):
            raise InputError(
                "--from takes both architecture and weights from its model. Drop --arch and --inherit."
            )
        if width != 1:
            raise InputError("--from keeps its model's width. Drop model.width.")
        is_gone = not os.path.exists(train.start_from)
        known = stored.train.arch if stored and stored.train.start_from and is_gone else None
        arch = known if isinstance(known, Architecture) else load_model(Path(train.start_from))[0].arch
    elif isinstance(train.arch, str):
        arch = load_architecture(train.arch, "architectures").widened(width)
    elif train.arch is None:
        return None
    else:
        arch = train.arch
    if open_choices := arch.choices():
        raise InputError(
            f"--arch must have one candidate in each choice, but {next(iter(open_choices))} has several. "
            "Search such a space with model.space."
        )
    if is_scaled_up(train) and (train.inherit or train.start_from):
        raise InputError(
            "Weights cannot be carried into a larger network. Leave train.widen and train.towers at 1."
        )
    return prune_attention(scale_up(arch, train), config.data.size)


def resolved(config: Config, device: torch.device, stored: Config | None = None) -> Config:
    """`stored` is the config of the run that this one continues."""
    if stored and config.precision == "auto":  # it may have begun on other hardware
        config = config.changed(precision=stored.precision)
    arch = _given_architecture(config, stored)
    if config.train.towers == "auto":
        # A search has derived its result at one size, whatever length of training is asked for later.
        towers = 1 if arch else stored.train.towers if stored else towers_for(config)
        config = config.changed(train={"towers": towers})
    space = arch or _space(config)
    if arch is None:
        if not space.choices():
            raise InputError("model.space has nothing to choose between. Train it with `train --arch`.")
        skeleton(scale_up(space, config.train))
    weights = config.model.weights
    return config.changed(
        precision=precision_for(device, space) if config.precision == "auto" else config.precision,
        data={key: tuple(map(_absolute, getattr(config.data, key))) for key in ("sources", "targets")},
        model={
            "width": 1.0,
            "backbone": None,
            "weights": weights if weights in ("hub", "none") else _absolute(weights),
        }
        | ({} if arch else {"space": space}),
        loss={"teacher": _absolute(config.loss.teacher)},
        train={key: _absolute(getattr(config.train, key)) for key in ("inherit", "start_from")}
        | ({"arch": arch, "widen": 1.0, "towers": 1} if arch else {}),
    )
