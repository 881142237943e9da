"""Takes other networks from a finished search with no training: its Pareto front, or the best in a limit."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from reid_nas.arch import Architecture, load_architecture
from reid_nas.config import LIMIT_KEYS, Config
from reid_nas.config_files import Overrides, dotted, override, read_stored_config
from reid_nas.jobs.settings import TIMING_KEYS, Unused, check_unused_keys
from reid_nas.results import (
    Result,
    ScoredPath,
    SearchResult,
    best_scored,
    describe_timing,
    front_of,
    is_within,
)
from reid_nas.run_folder import RunFolder
from reid_nas.system.errors import InputError
from reid_nas.system.files import PathLike
from reid_nas.system.outputs import csv_bytes, record_output, require_replaceable, write_output
from reid_nas.system.progress import Progress, log

_LIMIT_KEYS = tuple(f"search.{key}" for key in LIMIT_KEYS)


class _Search(NamedTuple):
    """Holds a finished search. Its latencies are for the device and the settings that are asked for now."""

    folder: RunFolder
    config: Config
    result: SearchResult
    paths: list[ScoredPath]
    timing: Result | None
    limits: dict[str, float]


def front(
    run: PathLike,
    *,
    csv: PathLike | None = None,
    overwrite: bool = False,
    time_on: str | None = None,
    overrides: Overrides | None = None,
) -> Result:
    """List a search's Pareto front: the networks that score above all the faster ones.

    Args:
        run: A run folder whose search has ended.
        csv: A .csv file in which to write them too.
        overwrite: Replace a file that this function did not write, or that was edited since.
        time_on: A command that starts Python on a device, on which the networks are timed again.
        overrides: `latency` keys, such as `{"latency.batch": 16}`, by which they are timed again.

    Returns:
        `front`, by rising latency: each network's `arch` (a file for `train`), `input`, `latency_ms`,
        `params`, `macs` and `val_mAP`. `timing` says what the latencies are, and `trial_steps` for how long
        the weights had been trained.
    """
    search = _open_search(run, time_on, overrides, "front", TIMING_KEYS)
    if not (rows := [_described(path, search.folder) for path in front_of(search.paths)]):
        raise InputError(
            f"The search in {search.folder} scored no paths on validation identities, so it has no front."
        )
    scored_in = _precision_of_scores(search)
    write_table([row | (search.timing or {}) | scored_in for row in rows], csv, "front", overwrite)
    steps = dict(search.result).get("trial_steps", search.result["steps"])
    return {"trial_steps": steps, "timing": search.timing, **scored_in, "front": rows}


def derive(
    run: PathLike,
    out: PathLike,
    *,
    overwrite: bool = False,
    time_on: str | None = None,
    overrides: Overrides | None = None,
) -> Result:
    """Take the best network within other limits from a search, with no training.

    Args:
        run: A run folder whose search has ended.
        out: The .json file to write, for `train`. Its weights go beside it, as a .safetensors.
        overwrite: Replace files that this function did not write, or that were edited since.
        time_on: A command that starts Python on a device, on which the networks are timed again.
        overrides: The limits, such as `{"search.max_latency_ms": 0.5}`, and `latency` keys. The run's other
            limits still hold, and so does its speed-up.

    Returns:
        The file as `arch`, with the network's costs and `timing`, and its `val_mAP` if the search scored it.
    """
    path, weights = Path(out), Path(out).with_suffix(".safetensors")
    require_replaceable(path, "derive", overwrite, [".json"])
    require_replaceable(weights, "derive", overwrite)
    search = _open_search(run, time_on, overrides, "derive", _LIMIT_KEYS + TIMING_KEYS)
    if best := best_scored(search.paths, search.limits):
        facts = _described(best, search.folder)
        arch = load_architecture(facts["arch"])
    else:
        arch, facts = _most_probable(search, time_on)
    has_weights = search.config.train.widen == 1
    if has_weights:
        _save_weights(arch, best, search.folder, weights)
    arch.save(path, **({"weights": weights.name} if has_weights else {}))
    record_output(path, "derive")
    return {"timing": search.timing} | _precision_of_scores(search) | facts | {"arch": str(path)}


def write_table(rows: Sequence[Result], csv: PathLike | None, kind: str, overwrite: bool) -> None:
    """Write the rows to `csv`, if one is given."""
    if csv:
        require_replaceable(Path(csv), kind, overwrite, [".csv"])
        write_output(Path(csv), csv_bytes(rows), kind)


def _precision_of_scores(search: _Search) -> Result:
    """Say in which precision the search scored its candidates. Timing them again does not change that."""
    return {"scored_in": (search.result.get("timing") or {}).get("precision", "fp32")}


def _described(path: ScoredPath, folder: RunFolder) -> Result:
    """Return a candidate's figures, with the full path of its architecture file."""
    figures = {key: value for key, value in path.items() if key != "weights"}
    return figures | {"arch": str(folder.path / path["arch"])}


def _open_search(
    run: PathLike, time_on: str | None, overrides: Overrides | None, command: str, keys: Sequence[str]
) -> _Search:
    """Read a search, and time its candidates again if another device or setting is asked for."""
    folder, given = RunFolder(Path(run)), dotted(overrides or {})
    folder.read_record()
    if (result := folder.search.read()) is None:
        raise InputError(f"{folder} has no finished search. Give the --out of `run` or `search`.")
    stored = read_stored_config(folder.config_file)
    config = override(stored, given)
    config = config.changed(loss={"teacher": config.original})  # the speed-up is measured against this model
    others = [key for key in given if key not in keys]
    check_unused_keys(others, [Unused(others, f"`{command}` reads only {', '.join(keys)}.", refused=True)])

    paths, timing, limits = result["paths"], result.get("timing"), config.search.limits
    # Earlier versions stored the speed-up's latency only as the search's limit.
    stored_limit_ms = result["limits"].get("search.max_latency_ms", {}).get("limit")
    speedup_limit_ms = result.get("speedup_limit_ms", stored_limit_ms)
    if time_on or given.keys() & TIMING_KEYS:
        if not time_on and (plan := folder.read_plan()) and plan.timed_elsewhere and limits:
            raise InputError(
                f"{folder} has its limits for another device. Give --time-on again, "
                "or for this machine, --time-on python."
            )
        paths, timing, speedup_limit_ms = _timed_again(paths, config, folder, time_on)
    if stored.search.speedup and speedup_limit_ms:
        limits["latency_ms"] = min(speedup_limit_ms, limits.get("latency_ms", speedup_limit_ms))
    return _Search(folder, config, result, paths, timing, limits)


def _timed_again(
    paths: Sequence[ScoredPath], config: Config, folder: RunFolder, time_on: str | None
) -> tuple[list[ScoredPath], Result, float | None]:
    """Return the paths with new latencies, what those are, and the latency that the run's speed-up allows."""
    from reid_nas.export.latency import Timer
    from reid_nas.export.timing_graph import timing_graph
    from reid_nas.models.network import Network
    from reid_nas.nas.limits import speedup_limit, teachers_graph

    speedup = config.search.speedup
    log.info(f"Timing {len(paths)} networks again. First the device is checked, and they are exported.")
    timer = Timer(config.latency, time_on).checked()
    graphs = []
    with Progress("Export") as progress:
        for path in paths:
            arch = load_architecture(str(folder.path / path["arch"]))
            graphs.append(timing_graph(Network(arch), arch.size))
            progress.update(len(graphs) / len(paths))
    if speedup:
        graphs.append(teachers_graph(config))
    log.info(f"Running them in turns, for {describe_timing(timer.description)}.")
    latencies = timer.latencies_ms(graphs)
    limit_ms = speedup_limit(latencies.pop(), speedup) if speedup else None
    retimed: list[ScoredPath] = [
        {**path, "latency_ms": ms} for path, ms in zip(paths, latencies, strict=True)
    ]
    return retimed, timer.description, limit_ms


def _most_probable(search: _Search, time_on: str | None) -> tuple[Architecture, Result]:
    """Return the supernet's most probable network within the limits, which has no score, and its costs."""
    from reid_nas.export.latency import Timer
    from reid_nas.models.file import load_model
    from reid_nas.nas.candidates import within_the_timed_limit
    from reid_nas.nas.limits import PathTimer, plan_limits, sampler_of

    folder, plan = search.folder, search.folder.read_plan()
    supernet = load_model(folder.supernet_file)[0] if folder.supernet_file.exists() else None
    if not (supernet and supernet.choices) or (plan and plan.timed_elsewhere and not time_on):
        raise InputError(f"No network that {folder} scored is within these limits. Raise them.")
    limits = {"max_latency_ms": search.limits.get("latency_ms"), "speedup": None}
    config = search.config.changed(model={"space": supernet.arch}, search=limits)
    scores = supernet.choices.scores()
    log.info("No scored network is within these limits. Looking for one in the supernet, and timing it.")
    timer = Timer(config.latency, time_on).checked()
    sampler = sampler_of(config, plan_limits(config, timer))
    time = PathTimer(config, sampler, timer)
    (path,) = within_the_timed_limit({"": sampler.largest_within(scores)}, sampler, scores, time).values()
    costs = {key: sampler.costs(path)[key] for key in ("params", "macs")}
    costs["latency_ms"] = time([path])[0]
    if not is_within(costs, search.limits):
        raise InputError(f"No network of {folder} was within these limits when it was timed. Raise them.")
    return sampler.space.derive(path), costs | {"timing": timer.description}


def _save_weights(arch: Architecture, scored: ScoredPath | None, folder: RunFolder, file: Path) -> None:
    """Write the weights that the search left for a network."""
    from safetensors.torch import load_file

    from reid_nas.models.batch_norm import write_statistics
    from reid_nas.models.file import load_model, save_model
    from reid_nas.models.network import Network, inherit

    source = folder.path / scored["weights"] if scored else folder.supernet_file
    network = Network(arch)
    inherit(network, load_model(source)[0], source)
    if scored and folder.statistics_file.exists():  # the supernet's own are those of a mix of paths
        write_statistics(network, load_file(folder.statistics_file)[scored["name"]])
    save_model(network, file)
    record_output(file, "derive")
