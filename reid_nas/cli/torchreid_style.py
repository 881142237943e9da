"""Translates the command line and the config of torchreid's OSNet-AIN search into ours."""

import argparse
import logging
import math
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from reid_nas.cli import printing
from reid_nas.system.errors import InputError, did_you_mean

log = logging.getLogger("reid_nas")

_FLAGS = ("--config-file", "--root", "-s", "--sources", "-t", "--targets", "--transforms", "--gpu-devices")
_FOLDERS = {"dukemtmcreid": "dukemtmc-reid"}
_NOT_READ = (
    *("grid", "ilids", "prid", "sensereid", "cuhksysu", "university1652"),
    *("mars", "ilidsvid", "prid2011", "dukemtmcvidreid"),
)
_IMAGES_AT_ONCE = 32
_IMAGES_AT_ONCE_ON_A_RANK = 64  # the published search: 512 images on eight GPUs
_TRANSFORMS = {
    "random_flip": {"augment.flip": 0.5},
    "random_crop": {"augment.shift": 0.0625},
    "random_erase": {"augment.erase": 0.5},
    "color_jitter": {"augment.brightness": 0.2, "augment.contrast": 0.15},
}

# Each table holds torchreid's defaults. These keys have one counterpart; `*` stands for both stages.
_RENAMED: dict[str, tuple[Any, str]] = {
    "nas.mc_iter": (1, "search.mc_iter"),
    "nas.init_lmda": (10.0, "search.init_lmda"),
    "nas.min_lmda": (1.0, "search.min_lmda"),
    "nas.lmda_decay_step": (20, "search.lmda_decay_step"),
    "nas.lmda_decay_rate": (0.5, "search.lmda_decay_rate"),
    "data.height": (256, "data.height"),
    "data.width": (128, "data.width"),
    "data.combineall": (False, "data.combine_all"),
    "market1501.use_500k_distractors": (False, "data.distractors"),
    "train.seed": (1, "seed"),
    "train.optim": ("adam", "*.optimizer"),
    "train.lr": (0.0003, "*.lr"),
    "train.weight_decay": (5e-4, "*.weight_decay"),
    "train.max_epoch": (60, "*.epochs"),
    "train.batch_size": (32, "*.batch_size"),
    "train.gamma": (0.1, "*.gamma"),
    "sgd.nesterov": (False, "*.nesterov"),
    "loss.softmax.label_smooth": (True, "loss.label_smooth"),
}
# These keys are combined or converted by `translate`, or read by `run`.
_COMBINED: dict[str, Any] = {
    "nas.fixed_lmda": False,
    "data.root": "reid-data",
    "data.sources": ["market1501"],
    "data.targets": ["market1501"],
    "data.transforms": ["random_flip"],
    "data.save_dir": "log",
    "cuhk03.labeled_images": False,
    "sampler.train_sampler": "RandomSampler",
    "sampler.num_instances": 4,
    "train.lr_scheduler": "single_step",
    "train.stepsize": [20],
    "sgd.momentum": 0.9,
    "rmsprop.alpha": 0.99,
    "adam.beta1": 0.9,
    "adam.beta2": 0.999,
    "test.dist_metric": "euclidean",
    "test.normalize_feature": False,
    "test.rerank": False,
}
# Another value would make it another job, so it is an error.
_REQUIRED: dict[str, tuple[Any, str]] = {
    "model.name": ("osnet_nas", "This command searches; `reid-nas train --arch` trains a fixed network."),
    "model.load_weights": ("", "`reid-nas evaluate` and `compress` take torchreid's weights."),
    "model.resume": ("", "The same command continues an unfinished search by itself."),
    "data.type": ("image", "Only images are supported."),
    "test.evaluate": (False, "Use `reid-nas evaluate`."),
}
# The search can go ahead without these, so another value is a warning.
_FIXED: dict[str, Any] = {
    "model.pretrained": False,
    "data.workers": 4,
    "data.split_id": 0,
    "data.norm_mean": [0.485, 0.456, 0.406],
    "data.norm_std": [0.229, 0.224, 0.225],
    "cuhk03.classic_split": False,
    "cuhk03.use_metric_cuhk03": False,
    "video.seq_len": 15,
    "video.sample_method": "evenly",
    "video.pooling_method": "avg",
    "train.start_epoch": 0,
    "train.fixbase_epoch": 0,
    "train.open_layers": ["classifier"],
    "train.staged_lr": False,
    "train.new_layers": ["classifier"],
    "train.base_lr_mult": 0.1,
    "train.print_freq": 20,
    "sgd.dampening": 0.0,
    "loss.name": "softmax",
    "loss.triplet.margin": 0.3,
    "loss.triplet.weight_t": 1.0,
    "loss.triplet.weight_x": 0.0,
    "test.batch_size": 100,
    "test.ranks": [1, 5, 10, 20],
    "test.eval_freq": -1,
    "test.start_eval": 0,
    "test.visrank": False,
    "test.visrank_topk": 10,
    "test.visactmap": False,
}
_DEFAULTS = _COMBINED | _FIXED | {key: entry[0] for key, entry in (_RENAMED | _REQUIRED).items()}


def is_meant(words: Sequence[str]) -> bool:
    """Return whether a command line is in torchreid's style."""
    return bool(words) and words[0].partition("=")[0] in _FLAGS


def run(words: Sequence[str]) -> None:
    from reid_nas.config_files import read_request
    from reid_nas.jobs.pipeline import run_job

    settings = read_settings(words)
    out = settings["data.save_dir"]
    overrides, usual = translate(settings), translate(_DEFAULTS)
    # Only the search's keys are checked for having no effect. The training's are stored for a later run.
    given = [key for key in overrides if key.startswith("search.") and overrides[key] not in (usual[key], [])]
    result = run_job(read_request("osnet_ain", overrides), out, trains=False, keys_to_check=given)
    printing.show(result, printing.searched)
    log.info(f"To train it and score the targets: reid-nas run --config {out}/config.yaml --out {out}")


def read_settings(words: Sequence[str]) -> dict[str, Any]:
    """Return torchreid's defaults, overridden by the file, then the flags, then the trailing pairs."""
    from reid_nas.system.parsing import parse_yaml, read_mapping

    # The first pair is found by hand, since argparse would take the pairs for more dataset names.
    takes_one = ("--config-file", "--root", "--gpu-devices")
    dotted = (n for n, word in enumerate(words) if re.fullmatch(r"\w+(\.\w+)+", word))
    start = next((n for n in dotted if words[n - 1] not in takes_one), len(words))
    parser = argparse.ArgumentParser(prog="reid-nas", epilog="Then any number of `key value` pairs.")
    for flag in takes_one:
        parser.add_argument(flag)
    for flags in (("-s", "--sources"), ("-t", "--targets"), ("--transforms",)):
        parser.add_argument(*flags, nargs="+")
    given, pairs = parser.parse_args(words[:start]), words[start:]
    if len(pairs) % 2:
        raise InputError(f"'{pairs[-1]}' has no value. Write pairs, as in: train.max_epoch 60")

    settings = dict(_flat(read_mapping(Path(given.config_file)))) if given.config_file else {}
    for name in ("root", "sources", "targets", "transforms"):
        if getattr(given, name):
            settings[f"data.{name}"] = getattr(given, name)
    for key, text in zip(pairs[::2], pairs[1::2], strict=True):
        is_text = isinstance(_DEFAULTS.get(key), str)
        settings[key] = text if is_text else parse_yaml(text, f"The value of {key}")
    if given.gpu_devices:
        os.environ["CUDA_VISIBLE_DEVICES"] = given.gpu_devices
        if "," in given.gpu_devices and "WORLD_SIZE" not in os.environ:
            log.warning("--gpu-devices names several GPUs, but one process uses one. Start it with torchrun.")
    _check(settings)
    return _DEFAULTS | settings


def _flat(content: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in content.items():
        if isinstance(value, dict):
            yield from _flat(value, f"{prefix}{key}.")
        elif value is not None:
            yield f"{prefix}{key}", value


def _check(settings: dict[str, Any]) -> None:
    for key, value in settings.items():
        if key not in _DEFAULTS:
            raise InputError(f"Unknown key '{key}'; {did_you_mean(key, _DEFAULTS)}")
        usual = _DEFAULTS[key]
        if type(value) is not type(usual) and not (type(usual) is float and type(value) is int):
            raise InputError(f"{key} is {value!r:.60}, but should be like {usual!r}.")
        if key in _REQUIRED and value != usual:
            raise InputError(f"{key}: {value!r} cannot be honoured. {_REQUIRED[key][1]}")
        if key in _FIXED and value != usual:
            log.warning(f"{key}: {value!r} cannot be honoured, and has no effect.")


def _one_of(settings: dict[str, Any], key: str, options: dict[str, Any]) -> Any:
    if settings[key] not in options:
        raise InputError(f"{key}: '{settings[key]}' cannot be honoured; choose from: {', '.join(options)}.")
    return options[settings[key]]


def _location(settings: dict[str, Any], name: str) -> str:
    root = Path(settings["data.root"]).expanduser()
    folder = root / _FOLDERS.get(str(name), str(name))
    if name in _NOT_READ:
        raise InputError(
            f"torchreid's dataset '{name}' is not supported; market1501, dukemtmcreid, msmt17, cuhk01, "
            "cuhk02, cuhk03 and viper are. List its images in a CSV manifest, and give that to "
            "`reid-nas search --data`."
        )
    if name == "cuhk03":
        boxes = "labeled" if settings["cuhk03.labeled_images"] else "detected"
        extracted = folder / f"images_{boxes}" if any(folder.glob("images_*")) else folder
        return str(next(folder.glob(f"**/{boxes}"), extracted))
    old_place = root / "Market-1501-v15.09.15"
    return str(old_place if name == "market1501" and not folder.exists() and old_place.exists() else folder)


def _micro_batches(batch_size: int) -> int:
    """Return the number of micro-batches into which each process divides its share of a batch."""
    ranks = int(os.environ.get("WORLD_SIZE", 1))
    at_once = _IMAGES_AT_ONCE_ON_A_RANK if ranks > 1 else _IMAGES_AT_ONCE
    return max(1, math.ceil(batch_size // ranks / at_once))


def translate(settings: dict[str, Any]) -> dict[str, Any]:
    """Turn torchreid's settings into overrides of the `osnet_ain` preset."""
    optimiser, steps = settings["train.optim"], settings["train.stepsize"]
    if not steps or not all(type(step) is int and step > 0 for step in steps):
        raise InputError(f"train.stepsize is {steps!r:.60}, but should list epochs, like [20].")
    every = list(range(steps[-1], min(settings["train.max_epoch"], 10_000), steps[-1]))
    schedules = {"cosine": ("cosine", []), "single_step": ("step", every), "multi_step": ("step", steps)}
    schedule, milestones = _one_of(settings, "train.lr_scheduler", schedules)
    samplers = {"RandomSampler": 1, "RandomIdentitySampler": settings["sampler.num_instances"]}
    metrics = {
        "cosine": "cosine",
        "euclidean": "cosine" if settings["test.normalize_feature"] else "euclidean",
    }
    ours = {target: settings[key] for key, (_, target) in _RENAMED.items()} | {
        "data.sources": [_location(settings, name) for name in settings["data.sources"]],
        "data.targets": [_location(settings, name) for name in settings["data.targets"]],
        "augment.erase_area": 0.4,
        "*.instances": _one_of(settings, "sampler.train_sampler", samplers),
        "*.momentum": settings["sgd.momentum" if optimiser in ("sgd", "rmsprop") else "adam.beta1"],
        "*.beta2": settings["rmsprop.alpha" if optimiser == "rmsprop" else "adam.beta2"],
        "*.schedule": schedule,
        "*.milestones": milestones,
        "*.accumulate": _micro_batches(settings["train.batch_size"]),
        "evaluation.metric": _one_of(settings, "test.dist_metric", metrics),
        "evaluation.rerank": "k-reciprocal" if settings["test.rerank"] else None,
    }
    if settings["nas.fixed_lmda"]:
        ours["search.lmda_decay_step"] = -1
    ours |= {key: 0 for changes in _TRANSFORMS.values() for key in changes}
    for name in (str(name).lower() for name in settings["data.transforms"]):
        if name not in _TRANSFORMS:
            log.warning(f"data.transforms: '{name}' cannot be honoured, and has no effect.")
        ours |= _TRANSFORMS.get(name, {})
    return {key.replace("*", stage): value for key, value in ours.items() for stage in ("search", "train")}
