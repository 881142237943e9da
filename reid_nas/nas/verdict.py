"""What the trials show, in plain words."""

import math
from collections.abc import Sequence
from statistics import mean, variance

from scipy import stats

from reid_nas.runs.results import Result

_CONFIDENCE = 0.95


def rank_correlation(entries: Sequence[Result]) -> float | None:
    pairs = [(entry["estimate"], mean(entry["mAP"])) for entry in entries if entry["estimate"] is not None]
    if len(pairs) < 3 or any(len(set(side)) == 1 for side in zip(*pairs, strict=True)):
        return None
    return float(stats.spearmanr(*zip(*pairs, strict=True)).statistic)


def _margin_of_error(searched: Sequence[float], random: Sequence[float]) -> float:
    """Of the difference of the means, one-sided (Welch).

    With one seed, the spread among the random networks stands in for that of the searched one.
    """
    if len(random) < 2:
        return math.inf
    parts = [
        (variance(s if len(s) > 1 else random) / len(s), len(s if len(s) > 1 else random) - 1)
        for s in (searched, random)
    ]
    total = sum(part for part, _ in parts)
    if total == 0:
        return 0.0
    freedom = total**2 / sum(part**2 / degrees for part, degrees in parts)
    return float(stats.t.ppf(_CONFIDENCE, freedom)) * math.sqrt(total)


def verdict(searched: Result, random: Sequence[Result], others: Sequence[Result]) -> str:
    own, drawn = mean(searched["mAP"]), [mean(entry["mAP"]) for entry in random]
    lead, margin = own - mean(drawn), _margin_of_error(searched["mAP"], drawn)
    against = f"{100 * lead:+.1f} mAP against the mean of {len(drawn)} random networks"
    if lead > margin:
        text = f"The search is better than random: {against}, beyond the error of {100 * margin:.1f}."
    elif lead > 0 and math.isinf(margin):
        text = f"The search is no better than random on this evidence: {against}, too few to judge by."
    elif lead > 0:
        text = f"The search is no better than random: {against}, within the error of {100 * margin:.1f}."
    else:
        text = f"The search is no better than random: {against}."
    rivals = ", ".join(f"{100 * (own - mean(entry['mAP'])):+.1f} against {entry['name']}" for entry in others)
    return f"{text} It scores {rivals}."
