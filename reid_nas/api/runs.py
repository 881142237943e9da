"""Jobs on runs that exist."""

from collections.abc import Sequence
from pathlib import Path

from reid_nas.config import LIMIT_KEYS
from reid_nas.config_files import Overrides, keys_given, load_config
from reid_nas.jobs.settings import Locations, listed
from reid_nas.results import Result
from reid_nas.run_folder import RunFolder
from reid_nas.runs.summary import front_table, runs_table, write_table
from reid_nas.spec.effects import Idle, name_idle_keys
from reid_nas.system.errors import InputError
from reid_nas.system.files import PathLike, require_writable_file

_OPTIONAL_RIVALS = ("scaled", "plain", "osnet", "osnet_ain")


def compare_run(
    run: PathLike,
    *,
    random: int = 5,
    seeds: int = 3,
    without: Sequence[str] = (),
    overrides: Overrides | None = None,
) -> Result:
    """Train a search's result beside random and hand-designed networks, and judge it by validation.

    Args:
        run: A run folder whose search has ended.
        random: How many random networks.
        seeds: How often each network is trained.
        without: Rivals to leave out, from `scaled`, `plain`, `osnet` and `osnet_ain`.
        overrides: Changes to the run's recipe, by dotted key, such as `{"train.steps": 1000}`.

    Returns:
        `compare.json`: each network's scores and costs, and the `verdict`.
    """
    if random < 1 or seeds < 1:
        raise InputError("--random and --seeds must be at least 1.")
    without = [without] if isinstance(without, str) else without
    for name in without:
        if name not in _OPTIONAL_RIVALS:
            raise InputError(f"--without takes one of {', '.join(_OPTIONAL_RIVALS)}, and not '{name}'.")
    load_config("cpu", overrides)
    from reid_nas.jobs.compare import compare

    return compare(RunFolder(Path(run)), random, seeds, without, overrides or {})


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


def front(run: PathLike, *, csv: PathLike | None = None) -> Result:
    """The accuracy-latency front that a search by trials has found so far.

    Args:
        run: A run folder.
        csv: A .csv file in which to write it too.

    Returns:
        `front`, by rising latency: each network's `arch` (a file for `train`), `latency_ms`, `params`,
        `macs` and `val_mAP`.
    """
    result = front_table(RunFolder(Path(run)))
    if csv:
        write_table(result["front"], Path(csv))
    return result


def derive(run: PathLike, out: PathLike, *, overrides: Overrides | None = None) -> Result:
    """Take the best network within other limits from a search, with no training.

    Args:
        run: A run folder.
        out: The .json file to write, for `train`.
        overrides: The limits, such as `{"search.max_latency_ms": 0.5}`. Others of the run's own still hold.

    Returns:
        The file as `arch`, with the network's costs, and its `val_mAP` if it was a trial.
    """
    folder, path, overrides = RunFolder(Path(run)), Path(out), overrides or {}
    folder.read_record()
    config, limits = load_config(folder.config_file, overrides), [f"search.{key}" for key in LIMIT_KEYS]
    others = [key for key in keys_given(None, overrides, "cpu") if key not in limits]
    name_idle_keys(others, [Idle(others, f"`derive` reads only {', '.join(limits)}.", refused=True)])
    beside = RunFolder(path.parent)
    if path.suffix.lower() != ".json" or (
        path in beside.own_files() and (beside.has_record() or beside.trial.exists())
    ):
        raise InputError(
            f"--out {path}: give a name that ends in .json, and is not one of a run's own files."
        )
    require_writable_file(path)
    from reid_nas.jobs.derive import derive_network

    arch, facts = derive_network(folder, config)
    arch.save(path)
    return facts | {"arch": str(path)}


def tabulate_runs(runs: Locations, *, csv: PathLike | None = None) -> Result:
    """Set runs side by side.

    Args:
        runs: Run folders, finished or not.
        csv: A .csv file in which to write the table too.

    Returns:
        `runs`: each one's scores and costs, and under `settings` its values of the keys that differ.
    """
    if not (folders := [RunFolder(Path(run)) for run in listed(runs)]):
        raise InputError("Give at least one run folder.")
    result = runs_table(folders)
    if csv:
        write_table(
            [{k: v for k, v in row.items() if k != "settings"} | row["settings"] for row in result["runs"]],
            Path(csv),
        )
    return result
