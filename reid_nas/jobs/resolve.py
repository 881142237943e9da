"""Resolving a config: afterwards nothing is left to the hardware, the data or other files."""

import math
import os
from collections.abc import Sequence
from typing import get_args

import torch

from reid_nas.arch import SWITCH, Architecture, BlockForm, in_eights, load_architecture, weights_of
from reid_nas.config import Config
from reid_nas.config_files import Overrides, load_config
from reid_nas.data.dataset import Dataset, identities
from reid_nas.data.inputs import Inputs
from reid_nas.data.training_set import is_bare
from reid_nas.models.attention import ATTENTIONS, timm_attention
from reid_nas.models.cost import build_on_meta, checked
from reid_nas.models.initialise import new_network
from reid_nas.models.network import Network
from reid_nas.models.operations import OPERATIONS
from reid_nas.models.style import EXPERTS
from reid_nas.models.templates import fitted_to_backbone, use_layer_decay
from reid_nas.preprocessing import Size
from reid_nas.retrieval.input_kind import with_input_found
from reid_nas.retrieval.loader import open_model, open_model_spec
from reid_nas.system.errors import InputError, did_you_mean
from reid_nas.system.files import PathLike
from reid_nas.system.hardware import has_fast_bf16, has_sound_fp16
from reid_nas.system.parsing import validate
from reid_nas.training.losses import extra_weights

_VALIDATION_SHARE, _FEWEST_TO_VALIDATE, _VALIDATE_EVERY = 0.1, 20, 0.1
_USUAL_COST, _USUAL_LENGTH = 1.25, {"minutes": 8.5, "steps": 3000, "epochs": 15}
"""A training of this length, in any of its units, is given a network of this cost."""
_COST_EXPONENT = 2 / 3
"""A longer training gains more from a larger network than from more steps, so most of it goes to the size."""
_TOLERATED_STRETCH = 1.75


def network_of(config: Config) -> Architecture:
    """Return the architecture that a resolved config trains, or the space that it searches."""
    arch = config.train.arch or config.model.space
    assert isinstance(arch, Architecture)
    return arch


def resolve_config(config: Config, device: torch.device, default_size: Size | None = None) -> Config:
    """Turn names into architectures, paths into absolute ones, and `auto` into values.

    Resolving the result again changes nothing.

    Args:
        default_size: The input of an architecture that states none. By default it suits the device.
    """
    train, model = config.train, config.model
    default_size = default_size or ((256, 128) if device.type == "cuda" else (128, 64))
    with_network = _with_architecture if train.arch or train.start_from else _with_space
    config = with_network(config, default_size)
    arch = network_of(config)
    return _with_backbone_rates(config, arch).changed(
        precision=precision_for(device, arch) if config.precision == "auto" else config.precision,
        data={key: tuple(map(_absolute, getattr(config.data, key))) for key in ("sources", "targets")},
        model={
            "width": 1.0,
            "backbone": None,
            "weights": model.weights if model.weights in ("hub", "none") else _absolute(model.weights),
        },
        loss={"teacher": _absolute(config.loss.teacher), "extra": extra_weights(config.loss)},
        starts={"models": tuple(map(_absolute, config.starts.models))},
        train={"start_from": _absolute(train.start_from)},
    )


def _with_architecture(config: Config, default_size: Size) -> Config:
    """Resolve the one network that `train` trains, and any weights that come with it."""
    train, inherit = config.train, config.train.inherit
    if not inherit and isinstance(train.arch, str) and train.widen == config.model.width == 1:
        inherit = weights_of(train.arch)
    if train.widen != 1 and (inherit or train.start_from):
        raise InputError("Weights cannot be carried into a larger network. Leave train.widen at 1.")
    arch = _with_size_backbone_and_width(
        _given_architecture(config).widened(train.widen), config, default_size
    )
    if choices := arch.choices():
        raise InputError(
            f"--arch must have one candidate in each choice, but {next(iter(choices))} has several. "
            "Search such a space with model.space."
        )
    return config.changed(train={"arch": arch, "widen": 1.0, "inherit": _absolute(inherit)})


def _with_space(config: Config, default_size: Size) -> Config:
    """Resolve the space that is searched, and the cost that the training can afford."""
    space, max_cost = config.model.space, config.search.max_cost
    if isinstance(space, str):
        space = _with_users_parts(load_architecture(space, "spaces"))
    space = _without(_with_size_backbone_and_width(space, config, default_size), config.model.without)
    if not space.choices():
        raise InputError("model.space has nothing to choose between. Train it with `train --arch`.")
    build_on_meta(space.widened(config.train.widen))
    if max_cost == "auto":
        max_cost = _affordable_cost(config) if space.inputs or space.cuts else None
    return config.changed(model={"space": space}, search={"max_cost": max_cost})


def _affordable_cost(config: Config) -> float:
    """Return the cost at which a network would still be trained enough. A larger one gets fewer steps."""
    length = max((getattr(config.train, unit) or 0) / usual for unit, usual in _USUAL_LENGTH.items())
    return round(_USUAL_COST * max(1, length) ** _COST_EXPONENT, 2)


def build_supernet(
    num_classes: int, *, config: PathLike = "cpu", overrides: Overrides | None = None
) -> Network:
    """Build the supernet of a config, for `ImageSoftmaxNASEngine` to train.

    Args:
        num_classes: The number of training identities.
        config: A preset's name or a YAML file.
        overrides: Config values by dotted key, such as `{"model.weights": "none"}`.

    Returns:
        A module that is called as `supernet(images, lmda=...)`. `supernet.choices.path()` gives its most
        probable path, and `supernet.arch.derive(path).save(file)` writes that for `train`.
    """
    own = resolve_config(load_config(config, overrides), torch.device("cpu"))
    sampled = own.search.mode == "sampled"
    return new_network(
        network_of(own), num_classes, own.init, own.seed, sampled=sampled, weights=own.model.weights
    )


def _absolute(location: str | None) -> str | None:
    return None if location is None else os.path.abspath(os.path.expanduser(location))


def _given_architecture(config: Config) -> Architecture:
    train = config.train
    if train.start_from and (
        train.inherit or isinstance(train.arch, str) or config.model.backbone or config.model.width != 1
    ):
        raise InputError(
            "--from takes both architecture and weights from its model. "
            "Drop --arch, --backbone, --inherit and model.width."
        )
    if train.arch:
        return load_architecture(train.arch) if isinstance(train.arch, str) else train.arch
    start = open_model(str(train.start_from), train.from_torchreid)
    if isinstance(start.module, Network):
        return start.module.arch
    if start.torchreid is None:
        raise InputError(
            f"The weights of {start.path} cannot be trained. `reid-nas run --from` learns from it."
        )
    return Architecture.of_torchreid(start.torchreid, start.size)


def _with_size_backbone_and_width(arch: Architecture, config: Config, default_size: Size) -> Architecture:
    def sized(arch: Architecture) -> Architecture:
        own_size = next(iter(arch.inputs), arch.input) or default_size
        if config.data.height or config.data.width or len(arch.inputs) < 2:
            return arch.at_size(config.data.size_or(own_size))
        return arch.at_sizes(arch.inputs)

    arch = fitted_to_backbone(sized(arch), config.model.backbone)
    arch = sized(arch)  # again, since the backbone may have ruled out some sizes
    return checked(arch.widened(config.model.width))


def _with_users_parts(space: Architecture) -> Architecture:
    """Add the user's registered parts that the space does not mention.

    An operation joins every cell. An attention joins the cells that choose among attentions, or the last.
    """
    mentioned = {name for _, c in space.cells() for name in (*c.operation, *c.experts, *c.attention)}
    content = space.model_dump()
    cells = [cell for stage in content["stages"] for cell in stage["cells"]]
    for cell in cells:
        cell["operation"] += tuple(name for name in OPERATIONS.users_own if name not in mentioned)
    for name in (name for name in ATTENTIONS.users_own if name not in mentioned):
        for cell in [cell for cell in cells if len(cell["attention"]) > 1] or cells[-1:]:
            if cell["attention"] == ("none",):
                cell["attend_to"] = "output"
            cell["attention"] += (name,)
    return validate(Architecture, content, "model.space")


def _without(space: Architecture, names: Sequence[str]) -> Architecture:
    """Take the candidates of `model.without` out of a space. One that is not there must at least exist."""
    known = {name for candidates in space.choices().values() for name in candidates}
    known |= {
        *OPERATIONS,
        *ATTENTIONS,
        *EXPERTS,
        *get_args(BlockForm),
        SWITCH,
        "attention",
        "norm",
        "mean",
        "max",
    }
    for name in names:
        if name not in known and timm_attention(name) is None:
            raise InputError(f"model.without: no candidate is called '{name}'; {did_you_mean(name, known)}")
    return space.without(names) if names else space


def _with_backbone_rates(config: Config, arch: Architecture) -> Config:
    if not arch.stem.has_backbone:
        return config
    if config.starts_at_random:
        config = config.changed(train={"frozen_stem": 0.0})
    usual = (
        {"backbone_lr_ratio": 0.1, "layer_decay": 0.85}
        if use_layer_decay(arch)
        else {"backbone_lr_ratio": 0.5}
    )
    recipes = {"train": config.train.model_dump(), "search": config.search.model_dump()}
    return config.changed(
        **{name: {k: v for k, v in usual.items() if own.get(k) == "auto"} for name, own in recipes.items()}
    )


def precision_for(device: torch.device, arch: Architecture) -> str:
    if device.type == "cuda":
        return "bf16" if has_fast_bf16(device) else "fp16" if has_sound_fp16(device) else "fp32"
    # OSNet's thin convolutions are slower in bf16.
    thin = str(arch.stem.backbone).startswith("osnet") or any(
        c.operation == ("omni_scale",) for _, c in arch.cells()
    )
    return "bf16" if has_fast_bf16(device) and not thin else "fp32"


def resolve_for_data(config: Config, inputs: Inputs, settled: Architecture | str | None = None) -> Config:
    """Resolve what follows the data. `settled` is the space of a run that has begun, which stays as it is."""
    space = config.model.space
    if not (config.train.arch or config.data.height or config.data.width or space == settled):
        config = config.changed(model={"space": _in_shape_of(network_of(config), inputs.aspect_ratio)})
    teacher, models = config.loss.teacher, config.starts.models
    config = config.changed(
        loss={"teacher": teacher and _with_input(teacher, inputs)},
        starts={"models": tuple(_with_input(model, inputs) for model in models)},
    )
    return with_validation_and_distill(config, inputs.sources)


def _with_input(model: str, inputs: Inputs) -> str:
    """Add to the path of another program's ONNX file its kind of input, as found from the crops."""
    if not (model.lower().endswith(".onnx") and os.path.exists(model)):
        return model
    if (opened := open_model_spec(model)).known_input:
        return model
    return f"{model}#{with_input_found(opened, inputs.training_paths).input}"


def _in_shape_of(space: Architecture, aspect_ratio: float) -> Architecture:
    """Give the space's sizes the shape of the crops, at the same areas, if they would be much distorted."""
    height, width = next(iter(space.inputs), space.size)
    stretch = aspect_ratio / (height / width)
    if 1 / _TOLERATED_STRETCH < stretch < _TOLERATED_STRETCH:
        return space
    factor = math.sqrt(stretch)
    sizes = [(in_eights(h * factor), in_eights(w / factor)) for h, w in space.inputs or [space.size]]
    return checked(space.at_sizes(sizes))


def judging_sources(config: Config, sources: Sequence[Dataset]) -> Sequence[Dataset]:
    """Return the sources whose people may be held out. With `run --from`, that is the site alone."""
    return sources[:1] if config.starts.models else sources


def with_validation_and_distill(config: Config, sources: Sequence[Dataset]) -> Config:
    """Resolve the share of people for validation, how often they are scored, and the teacher's weight."""
    share, every = config.data.validation, config.train.validate_every
    has_own = any(source.validation for source in judging_sources(config, sources))
    if every == "auto":
        wants_validation = has_own if share == "auto" else share > 0
        every = _VALIDATE_EVERY if wants_validation else 0.0
    if share == "auto":
        enough = has_own or sum(len(identities(source.train)) for source in sources) >= _FEWEST_TO_VALIDATE
        share = _VALIDATION_SHARE if every or (enough and not config.train.arch) else 0.0
    if every and not share:
        raise InputError("train.validate_every needs people to validate on. Raise data.validation above 0.")
    distill = config.loss.distill
    if config.original and distill == "auto":
        distill = 0.5 if all(map(is_bare, sources)) else 0.3
    return config.changed(
        data={"validation": share}, train={"validate_every": every}, loss={"distill": distill}
    )
