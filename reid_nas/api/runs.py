"""Jobs on runs that exist."""

from pathlib import Path

from reid_nas.runs.folder import RunFolder
from reid_nas.runs.results import Result
from reid_nas.spec.loading import Overrides, load_config
from reid_nas.system.errors import InputError
from reid_nas.system.files import PathLike


def compare_run(
    run: PathLike, *, random: int = 5, seeds: int = 3, overrides: Overrides | None = None
) -> Result:
    """Train a search's result beside random and hand-designed networks, and judge it by validation.

    Args:
        run: A run folder whose search has ended.
        random: How many random networks.
        seeds: How often each network is trained.
        overrides: Changes to the run's recipe, by dotted key, such as `{"train.steps": 1000}`.

    Returns:
        `compare.json`: each network's scores and costs, and the `verdict`.
    """
    if random < 1 or seeds < 1:
        raise InputError("--random and --seeds must be at least 1.")
    load_config("cpu", overrides)
    from reid_nas.jobs.compare import compare

    return compare(RunFolder(Path(run)), random, seeds, overrides or {})


def write_report(run: PathLike, *, images: bool | None = None) -> Path:
    """Rewrite a run's `report.html`, finished or not, and return its path.

    Args:
        run: A run folder.
        images: Whether to show pictures of people. The run keeps this choice.
    """
    from reid_nas.report.page import write_page

    return write_page(RunFolder(Path(run)), images=images)
