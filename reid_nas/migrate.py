"""Turns whatever an earlier release stored into the current form, as it is read."""

import copy
import json
import logging
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from reid_nas.system.parsing import require_version

ARCH_VERSION = CONFIG_VERSION = MODEL_VERSION = 4
CHECKPOINT_VERSION = 3
PLAN_VERSION, RESULTS_VERSION = 3, 1

Content = dict[str, Any]
log = logging.getLogger("reid_nas")


def version_of(content: Mapping[str, Any], newest: int, source: object, default: int | None = None) -> int:
    version: Any = content.get("version", default)
    require_version(version, newest, source)
    return int(version)


def architecture(content: Content) -> Content:
    """Return an architecture or a space in the current version."""
    version = version_of(content, ARCH_VERSION, "the architecture", default=2)
    if version <= 2 and _has_open_shape(content):
        log.warning("A space no longer lists widths, depths or heads, so the first of each list is taken.")
        content = _first_shape(content)
    if version <= 3 and "version" in content:
        content = _attending_to_branches(content)
    return content | {"version": ARCH_VERSION}


def _attending_to_branches(content: Content) -> Content:
    """Put each cell's attention on its branch, which was its only place before version 4."""
    content = copy.deepcopy(content)
    with suppress(KeyError, TypeError, AttributeError):  # validation names what is wrong with such a file
        for stage in content["stages"]:
            for cell in stage["cells"]:
                cell.setdefault("attend_to", "branch")
    return content


def _is_list(value: Any) -> bool:
    return isinstance(value, list | tuple)


def _has_open_shape(space: Content) -> bool:
    """Return whether the space lists widths, depths or heads, as the search by trials allowed."""
    parts = [
        space.get("stem"),
        space.get("head"),
        *(space["stages"] if _is_list(space.get("stages")) else ()),
    ]
    values = [space.get("towers"), *(space["input"] if _is_list(space.get("input")) else ())]
    for part in (part for part in parts if isinstance(part, dict)):
        values += [[] if k == "depth" else v for k, v in part.items() if k not in ("norm", "cells", "pool")]
    return any(map(_is_list, values))


def _first_shape(space: Content) -> Content:
    def first(part: Content) -> Content:
        listed = ("norm", "cells", "extra_heads", "stages", "input")
        return {k: v[0] if _is_list(v) and v and k not in listed else v for k, v in part.items()}

    stem, stages = first(space.get("stem", {})), []
    width = stem.get("channels", 32)
    for stage in map(first, space.get("stages", ())):
        depth, cells, width = stage.pop("depth", None), stage.get("cells", []), stage.get("channels") or width
        if depth != 0:
            cells = [*cells, *cells[-1:] * depth][:depth] if depth else cells
            stages.append(stage | {"channels": width, "cells": cells})
    result = first(space) | {"stem": stem, "stages": stages, "head": first(space.get("head", {}))}
    if space.get("input") and _is_list(space["input"][0]):
        result |= {"input": None, "inputs": space["input"]}
    return result


_ADDED_KEYS: dict[int, Content] = {
    1: {
        "data.validation": 0,
        "train.validate_every": 0,
        "train.backbone_lr_ratio": 1,
        "train.layer_decay": 1,
    },
    2: {"train.frozen_stem": 0, "train.keep_start": 0},
    3: {
        "augment.cameras": 0,
        "augment.warp": 0,
        "loss.extra": {},
        "model.without": [],
        "search.max_cost": None,
        "search.latency_weight": 0,
        "train.keep_norms": False,
        "train.refit_projection": False,
        "latency.batch": 1,
        "latency.threads": 1,
        "latency.runtime": "onnxruntime",
        "latency.int8": False,
        "starts.models": [],
        "starts.share": 0.4,
        "starts.people": 100,
        "starts.shared_keys": [],
    },
}
"""By version: the keys that came after it, at the values under which its files mean what they did."""
_REMOVED_KEYS = {
    "search.strategy": ("auto", "supernet"),
    "search.trials": ("auto",),
    "search.trial_steps": ("auto",),
    "search.workers": ("auto",),
    "search.survey": ("shipped",),
    "search.supernet": (True,),
    "search.time_weight": ("auto", 0),
    "search.restyle": (0,),
    "search.average_draws": (False,),
    "train.keep_weights": (True,),
    "train.towers": ("auto", 1),
    "loss.teacher_torchreid": (None,),
}
"""Each removed key, with the values at which its removal changes nothing."""
_RENAMED_SPACES = {"auto": "cpu", "shapes": "cpu", "pretrained_parts": "pretrained", "mobile_large": "mobile"}


def config(values: Content, source: object) -> tuple[Content, list[str]]:
    """Return a file's values in the current version, and those of its settings that now have no effect."""
    values, version = dict(values), version_of(values, CONFIG_VERSION, source, default=2)
    if version == CONFIG_VERSION:
        return values, []
    if values.pop("version", None):
        for added in list(_ADDED_KEYS.values())[version - 1 :]:
            values = added | values
    removed = {key: values.pop(key) for key in _REMOVED_KEYS if key in values}
    if values.get("base") == "survey":
        values["base"] = "scratch"
    if isinstance(space := values.get("model.space"), str):
        values["model.space"] = _RENAMED_SPACES.get(space, space)
    if values.get("search.lmda_decay_step") == "auto":
        values["search.lmda_decay_step"] = None
    if values.pop("search.fixed_lmda", False):
        values["search.lmda_decay_step"] = -1
    if values.get("search.validate_every") == "auto":
        values["search.validate_every"] = 0
    if values.get("augment.erase") == "auto":  # it grew with the length of the training
        usual = {"train.minutes": 8, "train.epochs": 15, "train.steps": 3000}
        ratio = max((values.get(key) or 0) / length for key, length in usual.items())
        values["augment.erase"] = min(0.5, 0.2 * max(1, ratio))
    backbone, has_parts = values.pop("train.backbone", None), values.pop("model.part_branch", True)
    if not values.get("train.arch") and (backbone or not has_parts):
        values["train.arch"] = "backbone" if has_parts else "backbone_plain"
        values["model.backbone"] = backbone
    return values, [f"{key}={value}" for key, value in removed.items() if value not in _REMOVED_KEYS[key]]


def continuing(values: Content, record: Mapping[str, Any]) -> Content:
    """Drop the names that meant other networks before version 3, so that a run from then keeps its own."""
    renamed = () if "base" in record else ("backbone", "backbone_plain", "pretrained")
    return {k: v for k, v in values.items() if not (k in ("train.arch", "model.space") and v in renamed)}


def as_teacher(values: Content) -> Content:
    """Make the one given model the teacher of a search, as `compress` stored it before version 4."""
    if len(models := list(values.get("starts.models") or ())) != 1:
        return values
    return {key: one for key, one in values.items() if key != "starts.models"} | {"loss.teacher": models[0]}


def plan(content: Content, source: object) -> Content:
    if version_of(content, PLAN_VERSION, source) == 1:  # the rest repeated the config
        return {"version": PLAN_VERSION, "identities": content.get("identities")}
    return content | {"version": PLAN_VERSION}


def model_architecture(content: Any, model_version: str) -> Any:
    """Return the architecture that a model was trained with. Version 1 ignored a backbone's strides."""
    if model_version == "1" and isinstance(content, dict) and content.get("stem", {}).get("backbone"):
        return content | {"stages": [stage | {"stride": 2} for stage in content["stages"]]}
    return content


def weight_name(key: str) -> str:
    """Return a weight's current name. Version 1 had no trunk, and kept further towers' heads apart."""
    if key.startswith(("stem.", "stages.", "side_stages.")):
        return f"trunk.{key}"
    if side := re.match(r"side_heads\.(\d{1,2})\.", key):
        return f"head.branches.{int(side[1]) + 1}.{key[side.end() :]}"
    return re.sub(r"^head\.(?=mix|project|neck)", "head.branches.0.", key)


def trainer_state(state: Content, version: int, weights: Sequence[tuple[str, int, float, float]]) -> Content:
    """Key the optimisers' state by the weights' names. Before version 3 it went by their positions.

    `weights` gives each one's name, the number of its optimiser, its peak rate and its decay.
    """
    if version == CHECKPOINT_VERSION:
        return state
    order = ("trunk.stem", "trunk.stages", "head.branches.0", "trunk", "head", "")
    by_name = {}
    for name, number, lr, decay in sorted(weights, key=lambda w: [*map(w[0].startswith, order)].index(True)):
        stored = state["optimisers"][number]
        groups = [g for g in stored["param_groups"] if (g["peak_lr"], g["weight_decay"]) == (lr, decay)]
        of_backbone = name.startswith("trunk.stem.") or ".entry." in name
        position = max(groups, key=lambda group: group.get("backbone") == of_backbone)["params"].pop(0)
        by_name[name] = stored["state"].get(position, {})
    if "architect" in state:
        by_name["choices.logits"] = state["architect"]["state"].get(0, {})
    network = {weight_name(key): value for key, value in state["network"].items()}
    return state | {"network": network, "optimisers": by_name}


def curves(events: Path) -> Iterator[tuple[int, dict[str, float]]]:
    """Yield the records of version 1's curves, which were kept only as TensorBoard's events."""
    from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

    for event in LegacyEventFileLoader(str(events)).Load():
        if event.summary.value:
            yield event.step, {value.tag: value.simple_value for value in event.summary.value}


def search_result(content: Content | None, folder: Path) -> Content | None:
    """Return `search.json` in the current form. A search by trials gets its finished trials as paths."""
    if (content and "paths" in content) or not (folder / "rounds.json").exists():
        return content and {"paths": []} | content
    record = json.loads((folder / "rounds.json").read_bytes())
    trials = [entry for one in record["rounds"] for entry in one["entries"] if entry["origin"] != "supernet"]
    paths = [
        {key: trial[key] for key in ("name", "val_mAP", "val_rank1")}
        | {key: int(trial["costs"][key]) for key in ("params", "macs")}
        | {"latency_ms": trial["costs"]["latency_ms"], "input": "x".join(map(str, trial["arch"]["input"]))}
        | {
            "arch": f"trials/{trial['name']}/arch.json",
            "weights": f"trials/{trial['name']}/model.safetensors",
        }
        for trial in trials
        if "val_mAP" in trial
    ]
    if not paths:
        return None
    best = max(paths, key=lambda path: path["val_mAP"])
    stopped: Content = {key: best[key] for key in ("params", "macs", "latency_ms", "val_mAP")} | {
        "version": RESULTS_VERSION,
        "winner": best["name"],
        "steps": record["trial_steps"] * len(paths),
        "epochs": 0.0,
        "seconds": sum(one["seconds"] for one in record["rounds"]),
        "picks": {},
        "probabilities": {},
        "near_ties": [],
        "warnings": ["This search by trials was stopped, and ends with the trials that it had finished."],
        "limits": {},
    }
    return (content or stopped) | {"paths": paths, "trial_steps": record["trial_steps"]}
