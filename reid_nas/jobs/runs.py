"""Jobs on runs that exist: their front, another network from them, their report, and a table of several."""

from collections.abc import Sequence
from pathlib import Path

from reid_nas.arch import load_architecture
from reid_nas.config import LIMIT_KEYS
from reid_nas.config_files import Overrides, dotted, flattened, override, read_stored_config
from reid_nas.jobs.settings import Locations, Unused, listed, warn_unused_keys
from reid_nas.results import Result, ScoredPath, front_of, is_within
from reid_nas.run_folder import RunFolder
from reid_nas.system.errors import InputError
from reid_nas.system.files import PathLike
from reid_nas.system.outputs import csv_bytes, record_output, require_replaceable, write_output


def _scored_paths(folder: RunFolder) -> list[ScoredPath]:
    folder.read_record()
    if (search := folder.search.read()) is None:
        raise InputError(f"{folder} has no finished search. Give the --out of `run` or `search`.")
    return search["paths"]


def _described(path: ScoredPath, folder: RunFolder) -> Result:
    return {key: value for key, value in path.items() if key != "weights"} | {
        "arch": str(folder.path / path["arch"])
    }


def _write_table(rows: Sequence[Result], csv: PathLike | None, kind: str, overwrite: bool) -> None:
    if csv:
        require_replaceable(Path(csv), kind, overwrite, [".csv"])
        write_output(Path(csv), csv_bytes(rows), kind)


def front(run: PathLike, *, csv: PathLike | None = None, overwrite: bool = False) -> Result:
    """List the networks of a search that score above all the quicker ones.

    Args:
        run: A run folder whose search has ended.
        csv: A .csv file in which to write them too.
        overwrite: Replace a file that is not this function's own untouched output.

    Returns:
        `front`, by rising latency: each network's `arch` (a file for `train`), `input`, `latency_ms`,
        `params`, `macs` and `val_mAP`; and `trial_steps`, for how long their weights had been trained.
    """
    folder = RunFolder(Path(run))
    rows = [_described(path, folder) for path in front_of(_scored_paths(folder))]
    if not rows:
        raise InputError(
            f"The search in {folder} scored no paths on validation identities, so it has no front."
        )
    _write_table(rows, csv, "front", overwrite)
    search = dict(folder.search.read() or {})
    return {"trial_steps": search.get("trial_steps", search["steps"]), "front": rows}


def derive(
    run: PathLike, out: PathLike, *, overwrite: bool = False, overrides: Overrides | None = None
) -> Result:
    """Take the best network within other limits from a search, with no training.

    Args:
        run: A run folder whose search has ended.
        out: The .json file to write, for `train`. Its weights go beside it, as a .safetensors.
        overwrite: Replace files that are not this function's own untouched output.
        overrides: The limits, such as `{"search.max_latency_ms": 0.5}`. Others of the run's own still hold.

    Returns:
        The file as `arch`, with the network's costs, and its `val_mAP` if the search scored it.
    """
    from safetensors.torch import load_file

    from reid_nas.models.batch_norm import write_statistics
    from reid_nas.models.file import load_model, save_model
    from reid_nas.models.network import Network, inherit
    from reid_nas.nas.search import derive_within

    folder, path, keys = RunFolder(Path(run)), Path(out), [f"search.{key}" for key in LIMIT_KEYS]
    paths, others = _scored_paths(folder), [key for key in dotted(overrides or {}) if key not in keys]
    config, weights = (
        override(read_stored_config(folder.config_file), overrides or {}),
        path.with_suffix(".safetensors"),
    )
    warn_unused_keys(others, [Unused(others, f"`derive` reads only {', '.join(keys)}.", refused=True)])
    if RunFolder(path.parent).has_record() and {path, weights} & {*RunFolder(path.parent).own_files()}:
        raise InputError(f"--out {path} would replace one of a run's own files. Choose another name.")
    require_replaceable(path, "derive", overwrite, [".json"])
    require_replaceable(weights, "derive", overwrite)
    within = [one for one in paths if one["val_mAP"] is not None and is_within(one, config.search.limits)]
    if best := max(within, key=lambda one: one["val_mAP"] or 0, default=None):
        arch, facts, source = (
            load_architecture(str(folder.path / best["arch"])),
            _described(best, folder),
            best["weights"],
        )
    else:
        (arch, facts), source = derive_within(config, folder), folder.supernet_file.name
    if config.train.widen == 1:
        inherit(network := Network(arch), load_model(folder.path / source)[0], source)
        if best and folder.statistics_file.exists():  # the supernet's own are those of a mix of paths
            write_statistics(network, load_file(folder.statistics_file)[best["name"]])
        save_model(network, weights)
        record_output(weights, "derive")
    arch.save(path, **({"weights": weights.name} if config.train.widen == 1 else {}))
    record_output(path, "derive")
    return facts | {"arch": str(path)}


def write_report(run: PathLike, *, images: bool | None = None, embed_images: bool = False) -> Path:
    """Rewrite a run's `report.html`, finished or not, and return its path.

    Args:
        run: A run folder.
        images: Whether to show pictures of people, from a folder beside the page. The run keeps this choice.
        embed_images: Put the pictures into the page itself, this once. Whoever gets the page then gets them.
    """
    if embed_images and images is False:
        raise InputError("--embed-images and --no-images contradict each other. Give one of them.")
    from reid_nas.report.page import write_page

    return write_page(RunFolder(Path(run)), images, embed_images)


def tabulate_runs(runs: Locations, *, csv: PathLike | None = None, overwrite: bool = False) -> Result:
    """Set runs side by side.

    Args:
        runs: Run folders, finished or not.
        csv: A .csv file in which to write the table too.
        overwrite: Replace a file that is not this function's own untouched output.

    Returns:
        `runs`: each one's scores and costs, and under `settings` its values of the keys that differ.
    """
    if not (folders := [RunFolder(Path(run)) for run in listed(runs)]):
        raise InputError("Give at least one run folder.")
    result = _runs_table(folders)
    rows = [{k: v for k, v in row.items() if k != "settings"} | row["settings"] for row in result["runs"]]
    _write_table(rows, csv, "runs", overwrite)
    return result


def _describe_run(folder: RunFolder) -> Result:
    metrics: Result = dict(folder.metrics.read() or {})
    known = dict(folder.search.read() or {}) | metrics
    return {
        "run": str(folder),
        "dataset": next(iter(metrics.get("datasets", ())), None),
        **{key: known.get(key) for key in ("mAP", "rank1", "params", "macs", "latency_ms")},
        "val_mAP": metrics.get("validation", {}).get("mAP"),
        "epochs": metrics.get("train", {}).get("epochs"),
    }


def _runs_table(folders: Sequence[RunFolder]) -> Result:
    """Each run's results, and its values of the settings in which the runs differ."""
    for folder in folders:
        folder.read_record()
    configs = [flattened(read_stored_config(folder.config_file)) for folder in folders]
    keys = dict.fromkeys(key for config in configs for key in config)
    configs = [keys | config for config in configs]
    differing = [key for key in keys if any(config[key] != configs[0][key] for config in configs)]

    def shown(key: str, value: object) -> object:
        """An architecture is too long for a table, so equal ones get equal numbers."""
        distinct = list({repr(config[key]): None for config in configs if isinstance(config[key], dict)})
        return f"architecture {distinct.index(repr(value)) + 1}" if isinstance(value, dict) else value

    rows = [
        _describe_run(folder) | {"settings": {key: shown(key, config[key]) for key in differing}}
        for folder, config in zip(folders, configs, strict=True)
    ]
    return {"runs": rows}
