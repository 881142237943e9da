"""The JSON files in a run folder."""

from pathlib import Path
from typing import Any

from reid_nas.spec.parsing import read_mapping, require_version
from reid_nas.system.errors import InputError
from reid_nas.system.files import RUN_RECORD, write_json

RESULTS_VERSION = 1
SEARCH, METRICS, QUERIES, COMPARISON = "search.json", "metrics.json", "queries.json", "compare.json"
Result = dict[str, Any]
_MAX_BYTES = 50_000_000


def write_result(path: Path, content: Result) -> Result:
    versioned = {"version": RESULTS_VERSION} | content
    write_json(path, versioned)
    return versioned


def read_result(path: Path) -> Result:
    """Empty if the run has not come that far."""
    if not path.exists():
        return {}
    content = read_mapping(path, _MAX_BYTES)
    require_version(content.get("version"), RESULTS_VERSION, path)
    return content


def read_record(run: Path) -> Result:
    if not (run / RUN_RECORD).is_file():
        raise InputError(f"{run} is not a run folder: it has no {RUN_RECORD}. Give the --out of a run.")
    return read_result(run / RUN_RECORD)
