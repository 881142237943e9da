"""Summarises the runs of each setting over their seeds, as the rows of a table."""

import math
from collections.abc import Sequence
from statistics import mean, stdev, variance

from scipy import stats

from reid_nas.formatting import RUN_FIGURES
from reid_nas.results import Result, describe_timing
from reid_nas.run_folder import RunFolder
from reid_nas.system.progress import log

_SCORES = ("mAP", "rank1", "rank5", "rank10", "rank20", "mINP")
_COMPARED = ("mAP", "rank1")


def describe_run(folder: RunFolder) -> Result:
    """Return a run's scores and costs. What it has not yet measured is None."""
    metrics: Result = dict(folder.metrics.read() or {})
    known: Result = dict(folder.search.read() or {}) | metrics
    datasets = metrics.get("datasets", {})
    return {
        "run": str(folder),
        "dataset": next(iter(datasets), None),
        **{key: known.get(key) for key in ("mAP", "rank1", "params", "macs", "latency_ms")},
        "timing": describe_timing(known.get("timing")) if known.get("latency_ms") else None,
        "val_mAP": metrics.get("validation", {}).get("mAP"),
        "epochs": metrics.get("train", {}).get("epochs"),
        "datasets": {name: {key: own.get(key) for key in _SCORES} for name, own in datasets.items()},
        "shortfalls": metrics.get("shortfalls", []),
        "generated": any(own.get("generated") for own in datasets.values()),
    }


def rows_of(groups: Sequence[tuple[Result, Sequence[Result]]]) -> list[Result]:
    """Summarise each pair of settings and described runs, and compare each later row with the first."""
    return [
        _row(settings, runs, groups[0][1] if number else ()) for number, (settings, runs) in enumerate(groups)
    ]


def _row(settings: Result, runs: Sequence[Result], first_row: Sequence[Result]) -> Result:
    for run in runs:  # a table must not hide that a run missed its limit
        for shortfall in run["shortfalls"]:
            log.warning(f"{run['run']}: {shortfall}")
    names = dict.fromkeys(name for run in runs for name in run["datasets"])
    datasets = {
        name: _summarise_scores(_scores_on(name, runs), _scores_on(name, first_row)) for name in names
    }
    timings = list(dict.fromkeys(run["timing"] for run in runs if run["timing"]))
    figures = _means(runs, RUN_FIGURES)
    if len(timings) > 1:  # a mean over unlike devices or batches describes none of them
        figures |= {"latency_ms": None, "latency_ms_sd": None}
    return {
        "settings": settings,
        "runs": [run["run"] for run in runs],
        **next(iter(datasets.values()), _means([], _SCORES)),
        **figures,
        "timings": timings,
        "datasets": datasets,
        "generated": any(run["generated"] for run in runs),
    }


def _scores_on(dataset: str, runs: Sequence[Result]) -> list[Result]:
    return [run["datasets"][dataset] for run in runs if dataset in run["datasets"]]


def _summarise_scores(scores: Sequence[Result], of_first_row: Sequence[Result]) -> Result:
    summary = _means(scores, _SCORES)
    if of_first_row:
        summary["difference"] = {}
        for key in _COMPARED:
            own, first = ([one[key] for one in side] for side in (scores, of_first_row))
            summary["difference"] |= {
                key: mean(own) - mean(first),
                f"{key}_interval": difference_interval(own, first),
            }
    return summary


def _means(runs: Sequence[Result], keys: Sequence[str]) -> Result:
    """Return the mean of each key, and under `KEY_sd` its sample standard deviation."""
    summary: Result = {}
    for key in keys:
        values = [run[key] for run in runs if run[key] is not None]
        summary[key] = mean(values) if values else None
        summary[f"{key}_sd"] = stdev(values) if len(values) > 1 else None
    return summary


def difference_interval(own: Sequence[float], other: Sequence[float]) -> list[float] | None:
    """Return Welch's 95% interval for the difference of two means. It needs two values on each side."""
    if min(len(own), len(other)) < 2:
        return None
    difference = mean(own) - mean(other)
    variances = [(variance(side) / len(side), len(side) - 1) for side in (own, other)]
    if (total := sum(part for part, _ in variances)) == 0:
        return [difference, difference]
    degrees_of_freedom = total**2 / sum(part**2 / degrees for part, degrees in variances)
    margin = float(stats.t.ppf(0.975, degrees_of_freedom)) * math.sqrt(total)
    return [difference - margin, difference + margin]
