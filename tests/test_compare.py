import pytest
from scipy import stats
from support import CPU, cli, pinned_config

from reid_nas.arch import load_architecture
from reid_nas.config_files import load_config
from reid_nas.jobs import compare as trials
from reid_nas.jobs.planning import plan_of
from reid_nas.models.cost import count_macs
from reid_nas.models.network import Network
from reid_nas.models.shapes import CostTarget
from reid_nas.nas.candidates import at_like_cost, candidates_of_supernet
from reid_nas.nas.verdict import rank_correlation, verdict


def entry(*scores, estimate=None):
    return {"name": "rival", "mAP": list(scores), "estimate": estimate}


def test_compare_trains_every_rival_and_resumes_trial_by_trial(own_run, monkeypatch):
    trained, run_trial = [], trials.run_trial
    monkeypatch.setattr(trials, "latency_ms", count_macs)  # which spares an export for each

    def watched(trial, data, validation, *rest, **options):
        assert not set(data.people) & set(validation.people)
        trained.append(run_trial(trial, data, validation, *rest, **options))
        return trained[-1]

    monkeypatch.setattr(trials, "run_trial", watched)
    words = ("compare", own_run, "--seeds", 2, "--json", "train.steps=2", "report.images=false")
    first = cli(*words, "--random", 1).json()
    assert [one["name"] for one in first["baselines"]] == ["osnet", "osnet_ain"]
    assert len(trained) == len(list((own_run / "trials").iterdir())) >= 8
    assert {outcome.length["steps"] for outcome in trained} == {2}
    assert first["searched"][0]["val_mAP"] == [outcome.validation["mAP"] for outcome in trained[:2]]
    page = (own_run / "report.html").read_text(encoding="utf-8")
    assert first["verdict"] in page and ".jpg" not in page

    for number, folder in enumerate((own_run / "trials").glob("??????*")):  # as a new config key would
        folder.rename(folder.with_name(str(number)))
    trained.clear()
    second = cli(*words, "--random", 2).json()
    assert len(trained) == 2 and second["random"][0] == first["random"][0]
    assert cli("compare", own_run, "search.max_params=5").refused("search.max_params")


@pytest.mark.parametrize(
    ("searched", "words"),
    [
        ((0.60, 0.61), "is better"),
        ((0.65,), "is better"),
        ((0.51, 0.52), "not shown"),
        ((0.4, 0.41), "no better"),
    ],
)
def test_the_verdict_needs_a_lead_in_validation_beyond_the_noise(searched, words):
    def validated(*scores):
        return entry(*(1 - score for score in scores)) | {"val_mAP": list(scores)}

    random = (0.47, 0.5, 0.53)
    text = verdict(validated(*searched), [validated(score) for score in random], [])
    assert words in text and f"{100 * (sum(searched) / len(searched) - 0.53):+.1f} against the best" in text
    if len(searched) > 1 and "p = " in text:
        assert (
            f"{stats.ttest_ind(searched, random, equal_var=False, alternative='greater').pvalue:.2g}" in text
        )


def test_rivals_get_all_the_towers_features():
    searched = load_architecture("market_60min", "architectures")
    assert Network(at_like_cost("osnet", searched, (128, 64))).head.dim == Network(searched).head.dim


def test_pretrained_networks_get_no_rival_from_scratch():
    config = pinned_config(load_config("pretrained"))
    search = plan_of(config, CPU.device, []).search
    candidates, left_out = candidates_of_supernet(search, config.data.size, 0, search.space.first_path(), 1)
    assert all(one.arch.stem.backbone for one in candidates) and {"osnet", "osnet_ain"} <= left_out.keys()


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
