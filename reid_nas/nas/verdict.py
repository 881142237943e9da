"""What a comparison's trials show, in plain words."""

from collections.abc import Sequence
from statistics import mean, stdev

from scipy import stats

from reid_nas.results import Result

_SIGNIFICANCE = 0.05


def _scores(entry: Result) -> list[float]:
    """On the validation identities. Only a run without any is judged by its test split."""
    return list(entry.get("val_mAP") or entry["mAP"])


def rank_correlation(entries: Sequence[Result]) -> float | None:
    pairs = [(entry["estimate"], mean(_scores(entry))) for entry in entries if entry["estimate"] is not None]
    if len(pairs) < 3 or any(len(set(side)) == 1 for side in zip(*pairs, strict=True)):
        return None
    return float(stats.spearmanr(*zip(*pairs, strict=True)).statistic)


def _chance(searched: Sequence[float], random: Sequence[float]) -> float:
    """Of such a lead, were there none: Welch's one-sided test.

    With one seed, the searched network is taken to vary as much as the random ones do.
    """
    spread = stdev(searched) if len(searched) > 1 else 0.0
    sides = mean(searched), spread, len(searched), mean(random), stdev(random), len(random)
    return float(
        stats.ttest_ind_from_stats(*sides, equal_var=len(searched) == 1, alternative="greater").pvalue
    )


def verdict(searched: Result, random: Sequence[Result], others: Sequence[Result]) -> str:
    own, drawn = mean(_scores(searched)), [mean(_scores(entry)) for entry in random]
    lead, kind = own - mean(drawn), "validation mAP" if searched.get("val_mAP") else "mAP"
    against = f"{100 * lead:+.1f} {kind} against the mean of {len(drawn)} random networks"
    if lead <= 0:
        text = f"The search is no better than random: {against}."
    elif len(drawn) < 2:
        text = f"The search is not shown to be better than random: {against}, too few to judge by."
    elif (chance := _chance(_scores(searched), drawn)) < _SIGNIFICANCE:
        text = f"The search is better than random: {against} (p = {chance:.2g})."
    else:
        text = f"The search is not shown to be better than random: {against} (p = {chance:.2g})."
    rivals = {"the best of them": max(drawn)} if len(drawn) > 1 else {}
    rivals |= {entry["name"]: mean(_scores(entry)) for entry in others}
    leads = ", ".join(f"{100 * (own - score):+.1f} against {name}" for name, score in rivals.items())
    return f"{text} It scores {leads}." if rivals else text
