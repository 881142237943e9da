"""A result against the user's own model, in plain sentences."""

from collections.abc import Sequence

from reid_nas.data.dataset import Dataset
from reid_nas.data.training_set import is_bare
from reid_nas.jobs.short_fits import RouteSelection
from reid_nas.results import Metrics, Result


def verdict(metrics: Metrics, selection: RouteSelection | None, sources: Sequence[Dataset]) -> str:
    """Say how the result scores against the original, and then what it is and how fast."""
    route = selection.route if selection else None
    is_original = route is not None and (route.kind, route.model) == ("kept", 0)
    if is_original and is_bare(sources[0]):
        return (
            "Your model is kept as it is: it is within the limits, and with no labels nothing can be shown "
            "to beat it. To fit it to this site without labels, use `reid-nas adapt`."
        )
    if is_original and selection:
        judges = "people that a given model had trained on"
        if selection.difference:
            judges = f"{selection.difference['people']:,} held-out people"
        return f"Your model is kept as it is: in short fits, nothing within the limits beat it on {judges}."
    if route and (route.kind, route.model) == ("fine-tuned", 0) and not _missed_limits(metrics):
        return f"{_accuracy(metrics, sources)} It is your model fine-tuned, and runs as fast."
    speed = f"It is {metrics['speedup']:.1f} times as fast{_missed_limits(metrics)}"
    return f"{_accuracy(metrics, sources)} {speed}" + (f"; the start was {route.name}." if route else ".")


def _accuracy(metrics: Metrics, sources: Sequence[Dataset]) -> str:
    if difference := metrics["difference"]:
        if any(source.tracks for source in sources[1:]):
            return f"{_compared(difference)} If the other sources show these people too, that flatters it."
        return _compared(difference)
    if metrics["datasets"] or metrics["agreement"] is None or not is_bare(sources[0]):
        return (
            "The result's accuracy is unknown beside your model's, since there are too few labelled people "
            "that neither has trained on."
        )
    return (
        f"With no labels, the result's accuracy is unknown: its agreement of {metrics['agreement']:.0%} "
        "shows how closely it follows your model's rankings, and not whether those are right."
    )


def _compared(difference: Result) -> str:
    low, high = (100 * end for end in difference["mAP_interval"])
    finding = "better than" if low > 0 else "worse than" if high < 0 else "not clearly different from"
    people = f"{difference['people']:,} {'tracks' if difference['tracks'] else 'people'}"
    where = f"on {people} of {difference['dataset']} that neither has trained on"
    if difference["cross_validated"]:
        where = f"on {people} of {difference['dataset']}, each held out in the short fits that chose it"
    return (
        f"The result is {finding} your model: {100 * difference['mAP']:+.1f} mAP "
        f"(95% interval {low:+.1f} to {high:+.1f}) {where}."
    )


def _missed_limits(metrics: Metrics) -> str:
    speedup, limit = metrics["asked"]["speedup"], metrics["asked"]["max_latency_ms"]
    missed = [f"the speed-up of {speedup:g}"] if speedup and metrics["speedup"] < speedup else []
    missed += [f"the limit of {limit:g} ms"] if limit and metrics["latency_ms"] > limit else []
    return f", which misses {' and '.join(missed)}" if missed else ""
