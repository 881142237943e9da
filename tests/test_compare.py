import pytest
from support import cli

from reid_nas.jobs import compare as trials
from reid_nas.models.cost import count_macs
from reid_nas.models.shapes import CostTarget
from reid_nas.nas.candidates import at_like_cost
from reid_nas.nas.verdict import rank_correlation, verdict
from reid_nas.spec.architecture import load_architecture


def entry(*scores, estimate=None):
    return {"name": "rival", "mAP": list(scores), "estimate": estimate}


def test_compare_trains_every_rival_and_resumes_trial_by_trial(own_run, monkeypatch):
    words = ("compare", own_run, "--seeds", 2, "--json", "train.steps=2")
    first = cli(*words, "--random", 1).json()
    assert [one["name"] for one in first["baselines"]] == ["osnet", "osnet_ain"]
    assert all(
        len(set(one["mAP"])) == 2 for group in ("searched", "random", "baselines") for one in first[group]
    )
    assert first["verdict"] in (own_run / "report.html").read_text(encoding="utf-8")

    for number, folder in enumerate((own_run / "trials").glob("??????*")):  # as a new config key would
        folder.rename(folder.with_name(str(number)))
    trained, fit = [], trials.fit
    monkeypatch.setattr(trials, "fit", lambda *arguments: trained.append(arguments) or fit(*arguments))
    second = cli(*words, "--random", 2).json()
    assert len(trained) <= 2 and second["random"][0] == first["random"][0]
    assert cli("compare", own_run, "search.max_params=5").refused("search.max_params")


@pytest.mark.parametrize(
    ("searched", "better"),
    [((0.60, 0.61), True), ((0.60,), True), ((0.51, 0.52), False), ((0.40, 0.41), False)],
)
def test_the_verdict_needs_a_lead_beyond_the_noise(searched, better):
    text = verdict(entry(*searched), [entry(score) for score in (0.47, 0.5, 0.53)], [entry(0.3)])
    assert ("no better than random" not in text) == better


@pytest.mark.parametrize("name", ["osnet", "osnet_ain"])
def test_hand_designed_rivals_get_the_searched_networks_cost(name):
    searched, size = load_architecture("market_10min", "architectures"), (128, 64)
    costs = [count_macs(CostTarget(arch, size)) for arch in (at_like_cost(name, searched, size), searched)]
    assert costs[0] == pytest.approx(costs[1], rel=0.15)


def test_rank_correlation():
    entries = [
        entry(score, estimate=estimate) for score, estimate in ((0.1, 1), (0.2, 3), (0.9, 2), (0.5, None))
    ]
    assert rank_correlation(entries) == pytest.approx(0.5) and rank_correlation(entries[:2]) is None
