"""Runs and fronts as tables."""

import csv
import io
from collections.abc import Sequence
from pathlib import Path

from reid_nas.config_files import flattened, load_config
from reid_nas.results import Result
from reid_nas.run_folder import RunFolder
from reid_nas.runs.rounds import Entry, front_of
from reid_nas.system.errors import InputError
from reid_nas.system.files import as_cell, require_writable_file, write_text


def describe_trial(entry: Entry, folder: RunFolder) -> Result:
    costs = entry["costs"]
    return {
        "name": entry["name"],
        "arch": str(folder.trial_folder(entry["name"]).arch_file),
        "latency_ms": costs["latency_ms"],
        "params": int(costs["params"]),
        "macs": int(costs["macs"]),
        "val_mAP": entry["val_mAP"],
        "val_rank1": entry["val_rank1"],
        "input": "x".join(map(str, entry["arch"]["input"])),
    }


def front_table(folder: RunFolder) -> Result:
    folder.read_record()
    if (record := folder.rounds.read()) is None:
        raise InputError(f"{folder} has no trials, and so no front. Search with search.strategy=trials.")
    return {
        "trial_steps": record["trial_steps"],
        "front": [describe_trial(entry, folder) for entry in front_of(record)],
    }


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


def runs_table(folders: Sequence[RunFolder]) -> Result:
    """Each run's results, and its values of the settings in which the runs differ."""
    for folder in folders:
        folder.read_record()
    configs = [flattened(load_config(folder.config_file)) for folder in folders]
    differing = [key for key in configs[0] if any(config[key] != configs[0][key] for config in configs)]

    def shown(key: str, value: object) -> object:
        """An architecture is too long for a table, so equal ones get equal numbers."""
        distinct = list({repr(config[key]): None for config in configs if isinstance(config[key], dict)})
        return f"architecture {distinct.index(repr(value)) + 1}" if isinstance(value, dict) else value

    rows = [
        _describe_run(folder) | {"settings": {key: shown(key, config[key]) for key in differing}}
        for folder, config in zip(folders, configs, strict=True)
    ]
    return {"runs": rows}


def write_table(rows: Sequence[Result], path: Path) -> None:
    if path.suffix.lower() != ".csv":
        raise InputError(f"{path}: the name must end in .csv.")
    if path in RunFolder(path.parent).split_files():
        raise InputError(f"{path} is a run's own split. Choose another name.")
    require_writable_file(path)
    text = io.StringIO()
    writer = csv.DictWriter(text, list(rows[0]) if rows else [])
    writer.writeheader()
    writer.writerows(
        {key: as_cell(value) if isinstance(value, str) else value for key, value in row.items()}
        for row in rows
    )
    write_text(path, text.getvalue())
