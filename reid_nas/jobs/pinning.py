"""A pinned config leaves nothing to the hardware or to other files.

It repeats the run anywhere, and its keys can be compared with those of a run that it continues.
"""

import os
from collections.abc import Collection, Sequence
from pathlib import Path

import torch

from reid_nas.arch import Architecture, load_architecture
from reid_nas.config import Config, TrainConfig, limits_in
from reid_nas.data.dataset import Dataset, identities
from reid_nas.models import on_backbones
from reid_nas.models.file import describe_model
from reid_nas.models.shapes import prune_attention, skeleton
from reid_nas.run_folder import RunFolder
from reid_nas.spec.budget import time_weight_for, towers_for
from reid_nas.spec.space import ShapeSpace, load_space
from reid_nas.system.errors import InputError
from reid_nas.system.hardware import has_fast_bf16

_VALIDATION, _VALIDATION_OF_TRIALS, _FEWEST_TO_VALIDATE = 0.1, 0.2, 20
_VALIDATE_SEARCH_EVERY, _VALIDATE_TRAINING_EVERY = 0.25, 0.1


def precision_for(device: torch.device, arch: Architecture | ShapeSpace) -> str:
    if device.type == "cuda":
        return "bf16" if has_fast_bf16(device) else "fp16"
    # OSNet's thin convolutions are slower in bf16.
    thin = any(cell.operation == ("omni_scale",) for stage in arch.stages for cell in stage.cells)
    return "bf16" if has_fast_bf16(device) and not thin else "fp32"


def _absolute(location: str | None) -> str | None:
    return None if location is None else os.path.abspath(os.path.expanduser(location))


def _written_space(config: Config) -> Architecture | ShapeSpace:
    space = config.model.space
    if space == "auto":
        space = "shapes" if config.search.strategy == "trials" else "cpu"
    return load_space(space) if isinstance(space, str) else space


def _for_a_supernet(
    config: Config, written: Architecture, device: torch.device, stored: Config | None
) -> Config:
    towers = config.train.towers
    if towers == "auto":
        # A search has derived its result at one size, whatever length of training is asked for later.
        towers = stored.train.towers if stored else towers_for(config, written)
    space = (
        _with_chosen_backbone(written, config, stored).widened(config.model.width).at_size(config.data.size)
    )
    space = prune_attention(space, config.data.size)
    if not space.choices():
        raise InputError("model.space has nothing to choose between. Train it with `train --arch`.")
    search = {"strategy": "supernet", "time_weight": time_weight_for(config, device.type)}
    config = config.changed(model={"space": space}, train={"towers": towers}, search=search)
    skeleton(scale_up(space, config.train))
    return config


def _for_trials(
    config: Config, written: Architecture | ShapeSpace, given: Collection[str], stored: Config | None
) -> Config:
    if config.search.strategy == "supernet":
        raise InputError(
            "model.space leaves the shape open, which a supernet cannot. Set search.strategy=trials."
        )
    if isinstance(written, Architecture):
        cells = _with_chosen_backbone(written, config, stored).widened(config.model.width)
        if cells.stem.kind in ("backbone", "timm"):
            written = on_backbones.shapes_of_backbone(cells, config.data.size)
        else:
            written = ShapeSpace.model_validate(cells.model_dump())
    elif config.model.width != 1 or (config.model.backbone and written.stem.backbone):
        raise InputError("A space of shapes lists its own widths. Drop model.width and model.backbone.")
    # A saved config gives its own size, and a space whose sizes are settled.
    fixes_size = isinstance(config.model.space, str) and {"data.height", "data.width"}.intersection(given)
    if written.input is None or fixes_size:
        written = written.model_copy(update={"input": (config.data.size,)})
    survey = config.search.survey
    if survey == "shipped" and written.stem.backbone:
        survey = "none"  # it holds no backbones
    return config.changed(
        model={"space": written},
        train={"towers": 1},
        search={
            "strategy": "trials",
            "time_weight": 0.0,
            "survey": survey if survey in ("shipped", "none") else _absolute(survey),
        },
    )


def _with_chosen_backbone(arch: Architecture, config: Config, stored: Config | None) -> Architecture:
    if not (config.model.backbone and arch.stem.backbone):
        return arch
    was_chain = stored is not None and trained_space(stored).stem.kind == "backbone"
    return on_backbones.with_backbone(arch, config.model.backbone, config.data.size, was_chain)


def _with_backbone_rates(config: Config) -> Config:
    space = trained_space(config)
    arch = space.supernet(space.first()) if isinstance(space, ShapeSpace) else space
    delicate = on_backbones.is_delicate(arch.stem, arch.input or config.data.size)
    usual = {"backbone_lr_ratio": 0.1 if delicate else 0.5, "layer_decay": 0.85 if delicate else 1.0}
    return config.changed(
        **{
            name: {
                key: value for key, value in usual.items() if getattr(getattr(config, name), key) == "auto"
            }
            for name in ("search", "train")
        }
    )


def scale_up(arch: Architecture, train: TrainConfig) -> Architecture:
    return arch.widened(train.widen).in_towers(1 if train.towers == "auto" else train.towers)


def is_scaled_up(train: TrainConfig) -> bool:
    return train.widen != 1 or train.towers not in (1, "auto")


def _given_architecture(config: Config, stored: Config | None) -> Architecture | None:
    train, width = config.train, config.model.width
    if train.start_from:
        if train.inherit or isinstance(train.arch, str) or train.backbone:
            raise InputError(
                "--from takes both architecture and weights from its model. "
                "Drop --arch, --backbone and --inherit."
            )
        if width != 1 or config.model.backbone:
            raise InputError("--from keeps its model's network. Drop model.width and model.backbone.")
        is_gone = not os.path.exists(train.start_from)
        known = stored.train.arch if stored and stored.train.start_from and is_gone else None
        if train.from_torchreid:
            arch = on_backbones.torchreid_architecture(train.from_torchreid, config.data.size)
        else:
            arch = known if isinstance(known, Architecture) else describe_model(Path(train.start_from))[0]
    elif train.backbone:
        if train.inherit or isinstance(train.arch, str) or config.model.backbone or width != 1:
            raise InputError(
                "--backbone is the whole network. Drop --arch, --inherit, model.backbone and model.width."
            )
        plain = not config.model.part_branch
        arch = train.arch or on_backbones.timm_architecture(train.backbone, config.data.size, plain)
    elif isinstance(train.arch, str):
        arch = _with_chosen_backbone(load_architecture(train.arch, "architectures"), config, stored).widened(
            width
        )
    elif train.arch is None:
        return None
    else:
        arch = _with_chosen_backbone(train.arch, config, stored).widened(width)
    if open_choices := arch.choices():
        raise InputError(
            f"--arch must have one candidate in each choice, but {next(iter(open_choices))} has several. "
            "Search such a space with model.space."
        )
    if is_scaled_up(train) and (train.inherit or train.start_from):
        raise InputError(
            "Weights cannot be carried into a larger network. Leave train.widen and train.towers at 1."
        )
    return prune_attention(scale_up(arch, train).at_size(config.data.size), config.data.size)


def _as_stored(config: Config, stored: Config) -> Config:
    """What a run has settled stays so, on other hardware and under another length of training."""
    settled = {
        "data": ("validation",),
        "search": ("time_weight", "validate_every", "strategy"),
        "train": ("validate_every",),
    }
    changes = {
        name: {
            key: getattr(getattr(stored, name), key)
            for key in keys
            if getattr(getattr(config, name), key) == "auto"
        }
        for name, keys in settled.items()
    }
    if (
        config.model.space == "auto"
        and stored.search.strategy == "trials"
        and config.search.strategy != "supernet"
    ):
        changes["model"] = {"space": stored.model.space}
    return config.changed(
        **changes, precision=stored.precision if config.precision == "auto" else config.precision
    )


def stored_config(folder: RunFolder) -> Config | None:
    """Pinned, though version 1 left the time weight open."""
    stored = folder.read_config()
    return stored and stored.changed(search={"time_weight": time_weight_for(stored)})


def pinned(
    config: Config, device: torch.device, stored: Config | None = None, given: Collection[str] = ()
) -> Config:
    """`stored` is the config of the run that this one continues, and `given` the keys that the user set."""
    # A preset's weight is for a CPU's times, and a run keeps the one that it began with.
    if (stored or device.type != "cpu") and "search.time_weight" not in given:
        config = config.changed(search={"time_weight": "auto"})
    if stored:
        config = _as_stored(config, stored)
    arch = _given_architecture(config, stored)
    if arch:
        config = config.changed(train={"arch": arch, "widen": 1.0, "towers": 1})
    else:
        written = _written_space(config)
        # Cells add little to a backbone's cost, so only its shape can meet a limit.
        must_shrink = config.search.strategy == "auto" and written.stem.backbone and limits_in(config.search)
        if isinstance(written, ShapeSpace) or config.search.strategy == "trials" or must_shrink:
            config = _for_trials(config, written, given, stored)
        else:
            config = _for_a_supernet(config, written, device, stored)
    config, weights = _with_backbone_rates(config), config.model.weights
    return config.changed(
        precision=precision_for(device, trained_space(config))
        if config.precision == "auto"
        else config.precision,
        data={key: tuple(map(_absolute, getattr(config.data, key))) for key in ("sources", "targets")},
        model={
            "width": 1.0,
            "backbone": None,
            "weights": weights if weights in ("hub", "none") else _absolute(weights),
        },
        loss={"teacher": _absolute(config.loss.teacher)},
        train={key: _absolute(getattr(config.train, key)) for key in ("inherit", "start_from")},
    )


def trained_space(config: Config) -> Architecture | ShapeSpace:
    """The architecture of a pinned config, or the space that it searches."""
    space = config.train.arch or config.model.space
    assert not isinstance(space, str)
    return space


def with_validation(config: Config, sources: Sequence[Dataset]) -> Config:
    """The last of the pinning, which depends on the data."""
    share, every, searches = config.data.validation, config.train.validate_every, config.train.arch is None
    has_own = any(source.validation for source in sources)
    if every == "auto":
        every = _VALIDATE_TRAINING_EVERY if (has_own if share == "auto" else share) else 0.0
    by_trials = searches and config.search.strategy == "trials"
    if share == "auto" and by_trials:
        share = _VALIDATION_OF_TRIALS
    elif share == "auto":
        enough = has_own or sum(len(identities(source.train)) for source in sources) >= _FEWEST_TO_VALIDATE
        share = _VALIDATION if every or (searches and enough) else 0.0
    if (every or by_trials) and not share:
        asking = "search.strategy=trials" if by_trials else "train.validate_every"
        raise InputError(f"{asking} needs people to validate on. Raise data.validation above 0.")
    if searches and config.search.validate_every == "auto":
        config = config.changed(search={"validate_every": _VALIDATE_SEARCH_EVERY if share else 0.0})
    return config.changed(data={"validation": share}, train={"validate_every": every})
