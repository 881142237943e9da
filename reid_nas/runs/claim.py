"""A run folder belongs to one set of settings and data."""

import platform
import shlex
import sys
from collections.abc import Mapping
from importlib import import_module
from pathlib import Path
from typing import Any

from reid_nas import __version__
from reid_nas.config import Config, TrainConfig
from reid_nas.config_files import flattened
from reid_nas.run_folder import RunFolder
from reid_nas.system.errors import InputError

NO_EFFECT_ON_WEIGHTS = (
    *("threads", "device", "compile", "cuda_graph", "checkpoint.", "report."),
    *("data.sources", "data.targets", "search.workers", "search.recompute", "train.recompute"),
)
_MAY_CHANGE = (*NO_EFFECT_ON_WEIGHTS, "search.accumulate", "train.accumulate")  # to outlive a lack of memory


def command_line() -> str:
    return shlex.join([Path(sys.argv[0]).name.replace("__main__.py", "reid-nas"), *sys.argv[1:]])


def versions() -> dict[str, str]:
    """From the modules, since ONNX Runtime's builds are installed under several names."""
    own = {"reid-nas": __version__, "python": platform.python_version()}
    return own | {name: str(import_module(name).__version__) for name in ("torch", "onnxruntime", "numpy")}


def differences(
    before: Mapping[str, Any], after: Mapping[str, Any], ignored: tuple[str, ...] = ()
) -> list[str]:
    lines = []
    for key in {**before, **after}:
        old, new = before.get(key), after.get(key)
        if old != new and not key.startswith(ignored):
            is_long = isinstance(old, dict) or isinstance(new, dict)
            lines.append(f"{key}: another architecture or width" if is_long else f"{key}: {old} -> {new}")
    return lines


def require_same(folder: RunFolder, changes: list[str]) -> None:
    if changes:
        listing = "".join(f"\n  {line}" for line in changes)
        raise InputError(
            f"{folder} holds a run with other settings or data:{listing}\n"
            "Undo these changes to continue it, or choose another --out."
        )


def require_vacant(folder: RunFolder) -> None:
    """Of a folder in which a run is to begin."""
    written_first = [folder.record.path, folder.plan_file, *folder.split_files()]
    found = [path for path in (*folder.own_files(), *written_first) if path.exists()]
    if folder.has_record():  # a run that was killed as it began
        found = [path for path in found if path not in written_first]
    if found:
        raise InputError(
            f"{folder} is not a run folder, and its {found[0].name} would be lost. Choose another --out."
        )


def continued_config(folder: RunFolder, stored: Config, config: Config, prints: Mapping[str, str]) -> Config:
    """The config that the folder keeps from now on. Refuses one that is not of the run which is there."""
    ignored: tuple[str, ...] = _MAY_CHANGE
    if config.train.arch:  # nothing is searched, so keep the record of any search that was
        config = config.changed(model={"space": stored.model.space}, search=stored.search)
    only_searched = folder.search.exists() and not folder.has_begun_training()
    if only_searched and config.train.arch in (None, folder.read_arch()):
        # How the result is trained is still open, except for the size at which it was derived.
        fixed = () if config.train.arch else ("widen", "towers")
        ignored += ("data.height", "data.width") if config.train.arch and folder.read_arch().input else ()
        ignored += tuple(f"train.{key}" for key in TrainConfig.model_fields if key not in fixed)
    changes = differences(flattened(stored), flattened(config), ignored)
    require_same(folder, changes + differences(folder.read_record()["fingerprints"], prints))
    # Pictures that were left out stay out, until `report --images` asks for them.
    images = stored.report.images and config.report.images
    return (stored if folder.metrics.exists() else config).changed(report={"images": images})
