"""Writes the report of an existing run, or a table of several runs."""

import hashlib
from collections.abc import Sequence
from pathlib import Path

from reid_nas.arch import Architecture, load_architecture, size_name
from reid_nas.config_files import flattened, read_stored_config
from reid_nas.jobs.front import write_table
from reid_nas.jobs.resuming import NO_EFFECT_ON_WEIGHTS
from reid_nas.jobs.seeds import describe_run, rows_of
from reid_nas.jobs.settings import Locations, listed
from reid_nas.report.page import write_page
from reid_nas.report.tables import records_of
from reid_nas.results import Result
from reid_nas.run_folder import RunFolder
from reid_nas.system.errors import InputError
from reid_nas.system.files import PathLike, shipped_configs


def write_report(run: PathLike, *, images: bool | None = None, embed_images: bool = False) -> Path:
    """Rewrite a run's `report.html`, finished or not, and return its path.

    Args:
        run: A run folder.
        images: Whether to show pictures of people, from a folder beside the page. The run keeps this choice.
        embed_images: Put the pictures into the page itself, this once. Whoever gets the page then gets them.
    """
    if embed_images and images is False:
        raise InputError("--embed-images and --no-images contradict each other. Give one of them.")
    return write_page(RunFolder(Path(run)), images, embed_images)


def tabulate_runs(runs: Locations, *, csv: PathLike | None = None, overwrite: bool = False) -> Result:
    """Set runs side by side. Those that differ only in their seed share a row.

    Args:
        runs: Run folders, finished or not.
        csv: A .csv file in which to write the rows too.
        overwrite: Replace a file that this function did not write, or that was edited since.

    Returns:
        `runs`: each one's scores and costs, and under `settings` its values of the keys that differ.
        `rows`: their means and deviations over the seeds, as `sweep` gives them.
    """
    if not (folders := [RunFolder(Path(run)) for run in listed(runs)]):
        raise InputError("Give at least one run folder.")
    records = [folder.read_record() for folder in folders]
    settings = _differing([_settings_of(folder) for folder in folders])
    described = [
        describe_run(folder) | {"settings": own} for folder, own in zip(folders, settings, strict=True)
    ]
    groups = _group_seeds(described, [(one["fingerprints"], one.get("models")) for one in records])
    shown = _differing([{k: v for k, v in group[0]["settings"].items() if k != "seed"} for group in groups])
    rows = rows_of(
        [({"run": group[0]["run"]} | own, group) for own, group in zip(shown, groups, strict=True)]
    )
    write_table(records_of(rows), csv, "runs", overwrite)
    return {"runs": described, "rows": rows}


def _settings_of(folder: RunFolder) -> Result:
    """Return a run's config by dotted key, with a short name in place of each architecture."""
    config = read_stored_config(folder.config_file)
    networks = {"model.space": config.model.space, "train.arch": config.train.arch}
    return flattened(config) | {
        key: _architecture_name(arch) for key, arch in networks.items() if isinstance(arch, Architecture)
    }


def _differing(settings: Sequence[Result]) -> list[Result]:
    """Keep only the keys whose values are not the same everywhere."""
    keys = dict.fromkeys(key for own in settings for key in own)
    differing = [key for key in keys if any(own.get(key) != settings[0].get(key) for own in settings)]
    return [{key: own.get(key) for key in differing} for own in settings]


def _group_seeds(runs: Sequence[Result], inputs: Sequence[object]) -> list[list[Result]]:
    """Group the runs that differ only in their seed. `inputs` identifies each one's data, models and plugins.

    A seed that comes twice is no further sample, so it begins another group.
    """
    groups: list[tuple[object, dict[int | None, Result]]] = []
    for run, own_inputs in zip(runs, inputs, strict=True):
        recipe = {k: v for k, v in run["settings"].items() if not k.startswith(NO_EFFECT_ON_WEIGHTS)}
        seed, is_finished = recipe.pop("seed", None), run["epochs"] is not None
        kind = (recipe, own_inputs, is_finished)
        group = next((by_seed for other, by_seed in groups if other == kind and seed not in by_seed), None)
        if group is None:
            groups.append((kind, group := {}))
        group[seed] = run
    return [list(by_seed.values()) for _, by_seed in groups]


def _architecture_name(arch: Architecture) -> str:
    """Return a shipped name, or else a description with a checksum that tells unlike networks apart."""
    shelf = "spaces" if arch.choices() else "architectures"
    size = f" at {size_name(arch.size)}" if arch.input and not arch.inputs else ""
    for path in sorted((shipped_configs() / shelf).iterdir()):
        if load_architecture(str(path)).model_copy(update={"input": arch.input}) == arch:
            return f"{path.stem}{size}"
    cells = [cell for _, cell in arch.cells()]
    parts = {name for cell in cells for name in (*cell.operation, *cell.attention, *cell.norm)}
    named = sorted(parts - {"skip", "none"})
    added = f" with {', '.join(named)}" if named else ""
    checksum = hashlib.sha256(arch.model_dump_json().encode()).hexdigest()[:6]
    base = arch.stem.backbone or f"{len(cells)} {'cell' if len(cells) == 1 else 'cells'}"
    return f"{base}{size}{added} ({checksum})"
