"""What follows a search: its front, another network from it, and a comparison."""

import itertools
import json
import shutil

import pytest
import torch
from safetensors.torch import load_file
from scipy import stats
from support import BLOCKS, ROOT, cli, latency_by_work, macs_of, read_json, spare_timing, training_set

from reid_nas import build_supernet, load_network
from reid_nas.arch import load_architecture
from reid_nas.config_files import parse_overrides, save_config
from reid_nas.export.latency import Timer
from reid_nas.models.network import Network
from reid_nas.nas.baselines import at_like_cost, baselines_of, rank_correlation, verdict
from reid_nas.nas.sampler import ConstrainedSampler
from reid_nas.run_folder import RunFolder
from reid_nas.training.trainer import Trainer
from reid_nas.training.validation import validation_scores

pytestmark = pytest.mark.usefixtures("untimed")
MACS = 4_000_000


@pytest.fixture(scope="module")
def searched(people, tmp_path_factory):
    """A finished search on pretrained blocks. Do not change it."""
    out = tmp_path_factory.mktemp("runs") / "searched"
    with pytest.MonkeyPatch.context() as patch:
        spare_timing(patch)
        words = ("search.steps=60", "data.validation=0.3", f"search.max_macs={MACS}")
        assert cli("search", "--data", people, "--out", out, *BLOCKS, *words).status == 0
    return out


def test_the_front_is_the_finalists_that_no_quicker_one_equals(searched):
    paths, front = (
        read_json(searched / "search.json")["paths"],
        cli("front", searched, "--json").json()["front"],
    )

    def is_beaten(one):
        others = [other for other in paths if other["latency_ms"] <= one["latency_ms"] and other is not one]
        return any(other["val_mAP"] >= one["val_mAP"] for other in others)

    wanted = sorted((one for one in paths if not is_beaten(one)), key=lambda one: one["latency_ms"])
    assert [one["name"] for one in front] == [one["name"] for one in wanted] and len(paths) >= 4
    for one in front:
        arch = load_architecture(one["arch"])
        assert one["latency_ms"] == latency_by_work(Network(arch), arch.size) and one[
            "input"
        ] == "{}x{}".format(*arch.input)


def test_timing_again_says_what_it_does(searched, monkeypatch):
    monkeypatch.setattr("reid_nas.export.timing_graph.timing_graph", lambda network, size: b"2.5")
    outcome, count = (
        cli("front", searched, "latency.batch=2", "--json"),
        len(read_json(searched / "search.json")["paths"]),
    )
    assert [one["latency_ms"] for one in outcome.json()["front"]] == [2.5]
    assert f"Timing {count} networks" in outcome.err and "Running them in turns" in outcome.err


def test_the_winner_is_the_best_within_the_limit_and_never_behind_the_hand_cut_network(searched):
    result = read_json(searched / "search.json")
    within = {path["name"]: path for path in result["paths"] if path["macs"] <= MACS}
    assert result["val_mAP"] == max(path["val_mAP"] for path in within.values())
    assert load_architecture(str(searched)) == load_architecture(
        str(searched / within[result["winner"]]["arch"])
    )
    by_hand = load_architecture(str(searched / within[result["hand_cut"]]["arch"]))
    assert {(*cell.block, *cell.operation) for _, cell in by_hand.cells()} == {("keep", "skip")}


@pytest.mark.parametrize("is_finalist", [True, False])
def test_a_derived_network_keeps_its_weights_and_its_size_in_training(
    searched, people, tmp_path, is_finalist
):
    run, file = shutil.copytree(searched, tmp_path / "search"), tmp_path / "small.json"
    limit = min(path["macs"] for path in read_json(run / "search.json")["paths"]) * 1.2
    if not is_finalist:
        (run / "search.json").write_text(json.dumps(read_json(run / "search.json") | {"paths": []}))
    facts = cli("derive", run, "--out", file, f"search.max_macs={int(limit)}", "--json").json()
    shutil.rmtree(run)
    words = ("train.steps=1", "train.lr=1e-9", "--json")
    metrics = cli("train", "--arch", file, "--data", people, "--out", tmp_path / "run", *words).json()
    network, supernet = load_network(tmp_path / "run"), load_file(searched / "supernet.safetensors")
    assert macs_of(network, network.arch.input) == metrics["macs"] == facts["macs"] <= limit
    for name, weight in network.trunk.named_parameters(prefix="trunk"):
        torch.testing.assert_close(weight, supernet[name])
    assert cli("derive", searched, "--out", file, "search.max_params=5").refused("smallest possible")
    assert cli("derive", searched, "--out", file, "train.lr=1").refused("train.lr")


def test_a_derived_file_has_the_statistics_that_it_was_scored_with(searched, people, tmp_path):
    quickest = cli("front", searched, "--json").json()["front"][0]
    cli("derive", searched, "--out", tmp_path / "a.json", f"search.max_latency_ms={quickest['latency_ms']}")
    network = load_network(tmp_path / "a.safetensors")
    aside = training_set(people).set_aside(read_json(searched / "plan.json")["identities"]["validation"])[1]
    assert validation_scores(network, aside)["mAP"] == pytest.approx(quickest["val_mAP"])


def test_without_validation_the_search_takes_its_favourite(people, tmp_path):
    words = (*BLOCKS, "search.steps=60", "train.batch_size=8", "data.validation=0", "train.steps=1", "--json")
    result = cli("search", "--data", people, "--out", tmp_path, *words).json()
    assert result["winner"].startswith("favourite")


def test_pretrained_blocks_are_compared_with_the_hand_cut_and_the_pruned_network(searched, tmp_path):
    run = shutil.copytree(searched, tmp_path / "run")
    result = cli("compare", run, "--random", 1, "--seeds", 1, "--json", "train.steps=1").json()
    (by_hand, pruned), everyone = result["plain"], result["searched"] + result["random"] + result["plain"]
    assert (by_hand["name"], pruned["name"], result["baselines"]) == ("hand_cut", "pruned", [])
    assert pruned["params"] < by_hand["params"] and all(one["macs"] <= MACS for one in everyone)
    search = read_json(run / "search.json")
    assert result["searched"][0]["estimate"] == pytest.approx(search["val_mAP"])
    assert [path["macs"] for path in search["paths"] if path["name"] == search["hand_cut"]] == [
        by_hand["macs"]
    ]


def test_with_no_limit_the_hand_cut_network_is_compared_even_if_it_is_slower():
    overrides = parse_overrides([*BLOCKS, "data.height=64", "data.width=32"])
    sampler = ConstrainedSampler(space := build_supernet(2, overrides=overrides).arch)
    picks = sampler.cheapest("latency_ms")
    assert sampler.estimate(picks) < sampler.estimate(space.first_path())
    found = {
        one.name: one.arch for one in baselines_of(space.derive(picks), {"picks": picks}, sampler, 1, 0, ())
    }
    assert found["hand_cut"] == space.derive(space.first_path())


def test_a_run_from_given_models_is_refused(searched, tmp_path):
    run = RunFolder(shutil.copytree(searched, tmp_path / "run"))
    save_config(run.read_config().changed(starts={"models": ("mine.onnx",)}), run.config_file)
    assert cli("compare", run).refused("your own models", "loss.teacher")


def entry(*scores, estimate=None):
    return {"name": "baseline", "mAP": list(scores), "estimate": estimate}


def test_compare_trains_every_baseline_as_an_ordinary_run_and_reuses_it(own_run, monkeypatch):
    trained, take_step = [], Trainer.take_step
    unseen = set(read_json(own_run / "plan.json")["identities"]["validation"])

    def watched(trainer, step, *arguments, **options):
        assert unseen and not unseen & set(trainer.data.train_loader.data.people)
        trained.append(step)
        return take_step(trainer, step, *arguments, **options)

    monkeypatch.setattr(Trainer, "take_step", watched)
    words = ("compare", own_run, "--random", 1, "--json", "train.steps=2", "report.images=false")
    words += ("--without", "osnet_ain")
    first = cli(*words, "--seeds", 1).json()
    assert [one["name"] for one in first["baselines"]] == ["osnet"] and "osnet_ain" in first["left_out"]
    assert trained == [0, 1] * len([*own_run.glob("trials/*/seed*/metrics.json")]) and len(trained) >= 6
    runs = [read_json(f"{run}/metrics.json") for run in first["rows"][0]["runs"]]
    assert first["searched"][0]["val_mAP"] == [one["validation"]["mAP"] for one in runs]
    assert first["searched"][0]["mAP"] == [one["mAP"] for one in runs]
    assert load_architecture(first["rows"][0]["runs"][0]) == load_architecture(str(own_run))
    assert cli("report", own_run).status == 0
    page = (own_run / "report.html").read_text(encoding="utf-8")
    assert first["verdict"] in page and ".jpg" not in page

    trained.clear()
    second = cli(*words, "--seeds", 2, "--without", "osnet").json()
    assert trained == [0, 1] * len([*own_run.glob("trials/*/seed1")]) != []
    assert (
        second["random"][0]["mAP"][:1] == first["random"][0]["mAP"] and len(second["random"][0]["mAP"]) == 2
    )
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


@pytest.mark.parametrize(("name", "other"), [("market_10min", "osnet_ain"), ("market_60min", "osnet")])
def test_hand_designed_baselines_get_the_searched_networks_cost_and_all_its_features(name, other):
    searched = load_architecture(name)
    baseline = at_like_cost(load_architecture(other), searched)
    networks = [Network(arch) for arch in (baseline, searched)]
    assert networks[0].head.dim == networks[1].head.dim
    assert macs_of(networks[0], baseline.size) == pytest.approx(macs_of(networks[1], searched.size), rel=0.15)


def test_rank_correlation():
    entries = [
        entry(score, estimate=estimate) for score, estimate in ((0.1, 1), (0.2, 3), (0.9, 2), (0.5, None))
    ]
    assert rank_correlation(entries) == pytest.approx(0.5) and rank_correlation(entries[:2]) is None


def test_candidates_that_are_slower_than_estimated_shrink_until_they_fit(people, tmp_path, monkeypatch):
    sizes = [[height, 32] for height in (96, 92, 88, 84, 80, 32)]
    template = (ROOT / "tests/tiny_template.yaml").read_text().partition("\n")[2]
    (space := tmp_path / "space.yaml").write_text(f"inputs: {sizes}\n{template}")
    found = build_supernet(2, overrides={"model.space": str(space), "model.weights": "none"}).arch
    limit = latency_by_work(Network(found.derive(found.first_path())), (96, 32))
    factors = itertools.chain([1], itertools.repeat(1.5))  # every timing after the plan's

    def latencies_ms(_, graphs):
        factor = next(factors)
        return [factor * float(graph) for graph in graphs]

    monkeypatch.setattr(Timer, "latencies_ms", latencies_ms)
    words = (f"model.space={space}", f"search.max_latency_ms={limit}", "search.steps=4")
    search = cli("search", "--data", people, "--out", tmp_path / "run", *BLOCKS, *words, "--json").json()
    at_the_limit = [path for path in search["paths"] if not path["name"].startswith("rung")]
    assert all(path["latency_ms"] <= limit for path in at_the_limit)
    assert [path["input"] for path in at_the_limit if path["name"] == search["hand_cut"]] == ["32x32"]


def test_run_front_and_derive_choose_the_same_network(searched, tmp_path):
    front = [one for one in cli("front", searched, "--json").json()["front"] if one["macs"] <= MACS]
    assert cli("derive", searched, "--out", tmp_path / "a.json").status == 0
    chosen = {load_architecture(str(file)) for file in (searched, front[-1]["arch"], tmp_path / "a.json")}
    assert len(chosen) == 1
