"""A run folder belongs to one process at a time, and to one set of settings and data."""

import platform
import re
import shlex
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib.metadata import version
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from reid_nas import __version__
from reid_nas.data.checks import describe
from reid_nas.data.inputs import Inputs, fingerprints
from reid_nas.data.manifest import write_manifest
from reid_nas.models.file import MODEL_FILE
from reid_nas.report.page import REPORT_FILE
from reid_nas.runs.results import COMPARISON, METRICS, QUERIES, SEARCH, read_record, write_result
from reid_nas.spec.architecture import ARCH_FILE, load_architecture
from reid_nas.spec.config import Config, TrainConfig
from reid_nas.spec.loading import CONFIG_FILE, flattened, load_config, save_config
from reid_nas.spec.parsing import read_mapping
from reid_nas.system.distributed import DistEnv
from reid_nas.system.errors import InputError
from reid_nas.system.files import RUN_RECORD, remove_partial_files, require_writable
from reid_nas.training.checkpoints import Checkpoints

ONNX_FILE = "model.onnx"
SUPERNET_FILE = "supernet.safetensors"
_OURS = (
    *(RUN_RECORD, CONFIG_FILE, ARCH_FILE, SUPERNET_FILE, MODEL_FILE, ONNX_FILE, REPORT_FILE),
    *(METRICS, SEARCH, QUERIES, COMPARISON, "checkpoints"),
)
NO_EFFECT_ON_WEIGHTS = (
    *("threads", "device", "compile", "cuda_graph", "checkpoint.", "report."),
    *("data.sources", "data.targets", "search.recompute", "train.recompute"),
)
_MAY_CHANGE = (*NO_EFFECT_ON_WEIGHTS, "search.accumulate", "train.accumulate")  # to outlive a lack of memory


def _has_record(folder: Path) -> bool:
    """Other tools write a run.json too."""
    try:
        return "fingerprints" in read_mapping(folder / RUN_RECORD)
    except InputError:
        return False


def drawn_splits(folder: Path) -> list[Path]:
    return sorted(path for path in folder.glob("split*.csv") if re.fullmatch(r"split(-\d+)?", path.stem))


def is_part_of_a_run(path: Path) -> bool:
    return path.name in _OURS and _has_record(path.parent)


@contextmanager
def locked(folder: Path, dist_env: DistEnv) -> Iterator[None]:
    """The operating system frees the lock however the process ends."""
    with ExitStack() as stack:

        def acquire() -> None:
            require_writable(folder)
            try:
                stack.enter_context(FileLock(folder / ".lock", timeout=0))
            except Timeout:
                raise InputError(
                    f"{folder} is in use by another process. Wait, or choose another --out."
                ) from None
            if _has_record(folder):
                remove_partial_files(folder)

        dist_env.on_rank0(acquire)
        yield


def stored_config(folder: Path) -> Config | None:
    # The record is written first, so a run that was killed between the two has no config yet.
    begun = _has_record(folder) and (folder / CONFIG_FILE).exists()
    return load_config(folder / CONFIG_FILE) if begun else None


def differences(before: dict[str, Any], after: dict[str, Any], ignored: tuple[str, ...] = ()) -> list[str]:
    lines = []
    for key in before | after:
        old, new = before.get(key), after.get(key)
        if old != new and not key.startswith(ignored):
            is_long = isinstance(old, dict) or isinstance(new, dict)
            lines.append(f"{key}: another architecture or width" if is_long else f"{key}: {old} -> {new}")
    return lines


def require_same(folder: Path, changes: list[str]) -> None:
    if changes:
        listing = "".join(f"\n  {line}" for line in changes)
        raise InputError(
            f"{folder} holds a run with other settings or data:{listing}\n"
            "Undo these changes to continue it, or choose another --out."
        )


def _is_only_searched(folder: Path) -> bool:
    trained = Checkpoints(folder, "train").exist() or (folder / MODEL_FILE).exists()
    return (folder / SEARCH).exists() and not trained


def claim(folder: Path, config: Config, inputs: Inputs, hardware: str) -> None:
    """Begin a run in `folder`, or check that this is the run which is there."""
    prints, stored = fingerprints(inputs), stored_config(folder)
    if stored is None:
        written_first = [RUN_RECORD, *(path.name for path in drawn_splits(folder))]
        found = [name for name in (*_OURS, *written_first) if (folder / name).exists()]
        if _has_record(folder):  # a run that was killed as it began
            found = [name for name in found if name not in written_first]
        if found:
            raise InputError(
                f"{folder} is not a run folder, and its {found[0]} would be lost. Choose another --out."
            )
        _begin(folder, config, inputs, {"hardware": hardware, "fingerprints": prints})
        return

    ignored: tuple[str, ...] = _MAY_CHANGE
    if config.train.arch:  # nothing is searched, so keep the record of any search that was
        config = config.changed(model={"space": stored.model.space}, search=stored.search)
    if _is_only_searched(folder) and config.train.arch in (
        None,
        load_architecture(str(folder), "architectures"),
    ):
        # How the result is trained is still open, except for the size at which it was derived.
        fixed = () if config.train.arch else ("widen", "towers")
        ignored += tuple(f"train.{key}" for key in TrainConfig.model_fields if key not in fixed)
    changes = differences(flattened(stored), flattened(config), ignored)
    require_same(folder, changes + differences(read_record(folder).get("fingerprints", {}), prints))
    # Pictures that were left out stay out, until `report --images` asks for them.
    images = stored.report.images and config.report.images
    config = (stored if (folder / METRICS).exists() else config).changed(report={"images": images})
    if config != stored:
        save_config(config, folder / CONFIG_FILE)


def _begin(folder: Path, config: Config, inputs: Inputs, facts: dict[str, Any]) -> None:
    versions = {"reid-nas": __version__, "python": platform.python_version()}
    versions |= {name: version(name) for name in ("torch", "onnxruntime", "numpy")}
    record = {
        "command": shlex.join([Path(sys.argv[0]).name.replace("__main__.py", "reid-nas"), *sys.argv[1:]]),
        "versions": versions,
        "datasets": [describe(dataset) for dataset in inputs.all],
    }
    write_result(folder / RUN_RECORD, record | facts)
    drawn = [dataset for dataset in inputs.all if dataset.needs_split]
    for number, dataset in enumerate(drawn, 1):
        write_manifest(dataset, folder / ("split.csv" if number == 1 else f"split-{number}.csv"))
    save_config(config, folder / CONFIG_FILE)
