"""Jobs on runs that exist."""

from pathlib import Path

from reid_nas.runs.results import Result
from reid_nas.spec.loading import Overrides, load_config
from reid_nas.system.errors import InputError
from reid_nas.system.files import PathLike


def compare_run(
    run: PathLike, *, random: int = 5, seeds: int = 3, overrides: Overrides | None = None
) -> Result:
    """Train the searched network beside random and hand-designed ones. Returns `compare.json`."""
    if random < 1 or seeds < 1:
        raise InputError("--random and --seeds must be at least 1.")
    load_config("cpu", overrides)
    from reid_nas.jobs.compare import compare

    return compare(Path(run), random, seeds, overrides or {})


def write_report(run: PathLike, *, images: bool | None = None) -> Path:
    """Rewrite a run's `report.html`. `images=False` leaves out the pictures of people, from now on."""
    from reid_nas.report.page import write_page

    return write_page(Path(run), images=images)
