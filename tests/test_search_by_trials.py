"""The search by trials, and what can be done with its front."""

import csv
import json
import shutil
import signal
import sys
from collections import Counter
from itertools import islice, product

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from safetensors.numpy import load_file
from scipy.stats import chisquare, spearmanr
from support import SIZE, TINY, arch_of, by_work, cli, read_json, torchrun

from reid_nas import Embedder
from reid_nas.arch import load_architecture
from reid_nas.config_files import load_config
from reid_nas.export import latency
from reid_nas.models import operations
from reid_nas.models.cost import count_macs
from reid_nas.models.network import Network
from reid_nas.models.shapes import CostTarget
from reid_nas.nas import costs, workers
from reid_nas.nas.candidates import scaled_to
from reid_nas.nas.predictor import Predictor
from reid_nas.nas.proposals import Proposer, changed, even_draws, random_genome
from reid_nas.nas.survey import read_survey
from reid_nas.runs.rounds import front_of
from reid_nas.spec.space import ShapeSpace, load_space

SPACE = {
    "input": [[32, 16], [64, 32]],
    "stem": {"channels": [8, 16]},
    "stages": [
        {
            "entry": "conv",
            "channels": [8, 16, 32],
            "depth": [1, 2],
            "cells": [{"operation": ["residual", "pointwise"]}],
        }
    ],
    "head": {"stripes": [1, 2], "features": 16},
}
WORDS = [word for word in TINY if not word.startswith(("model.space", "data.height", "data.width"))]
WORDS += [
    f"model.space={json.dumps(SPACE)}",
    "search.survey=none",
    "search.trials=6",
    "search.trial_steps=6",
    "train.steps=2",
]


def entries(run):
    return [entry for one in read_json(run / "rounds.json")["rounds"] for entry in one["entries"]]


@pytest.fixture(scope="module")
def searched(people, tmp_path_factory):
    run = tmp_path_factory.mktemp("runs") / "trials"
    with pytest.MonkeyPatch.context() as patch:
        by_work(patch)
        outcome = cli("search", "--data", people, "--out", run, *WORDS, "search.max_latency_ms=0.5")
    assert outcome.status == 0, outcome.err
    return run


def test_the_best_trial_wins_within_the_limit_and_a_supernet_has_its_say(searched):
    tried = entries(searched)
    assert [entry["origin"] for entry in tried][1:3] == ["supernet", "supernet's path"] and len(tried) == 6
    networks = [entry for entry in tried if entry["origin"] != "supernet"]
    assert len({json.dumps(entry["arch"]) for entry in networks}) == 5
    assert all(entry["costs"]["macs"] <= 0.5e6 for entry in networks)
    assert read_json(searched / "search.json")["val_mAP"] == max(entry["val_mAP"] for entry in networks)
    assert [row.val_mAP for row in read_survey(str(searched / "survey.jsonl"))] == [
        one["val_mAP"] for one in networks
    ]
    assert '"auto"' not in (searched / "plan.json").read_text()


def test_a_winner_that_proves_slower_gives_way(searched, people, tmp_path, monkeypatch):
    run = shutil.copytree(searched, tmp_path / "run")
    before, winner = read_json(run / "search.json"), load_architecture(str(run), "architectures")
    (run / "search.json").unlink()

    def latency(target):
        return 9.0 if target == costs.target_of(winner) else count_macs(target) / 1e6

    by_work(monkeypatch)
    for name in ("latency_ms", "fresh_latency_ms"):
        monkeypatch.setattr(f"reid_nas.nas.trials.{name}", latency)
    assert (
        "are dropped"
        in cli("search", "--data", people, "--out", run, *WORDS, "search.max_latency_ms=0.5").err
    )
    after = read_json(run / "search.json")
    assert after["winner"] != before["winner"] and after["latency_ms"] <= 0.5


@pytest.mark.parametrize("depth", [[3], [2, 4], [1, 2, 3]])
def test_a_trained_network_is_found_again_in_its_space(depth):
    stage = {"entry": "conv", "depth": depth, "cells": [{"operation": ["residual", "pointwise", "skip"]}]}
    space, rng = ShapeSpace.model_validate({"stages": [stage]}), np.random.default_rng(0)
    for arch in (space.build(random_genome(space, rng)) for _ in range(30)):
        assert space.build(space.nearest(arch)) == arch


def test_front_derive_and_runs(searched, finished, tmp_path):
    front = cli("front", searched, "--json", "--csv", tmp_path / "f.csv").json()["front"]
    with open(tmp_path / "f.csv", newline="") as file:
        assert [float(row["val_mAP"]) for row in csv.DictReader(file)] == [
            point["val_mAP"] for point in front
        ]
    assert read_json(front[-1]["arch"]) == read_json(searched / "arch.json")
    derive = ("derive", searched, "--out", tmp_path / "a.json")
    assert cli(*derive, f"search.max_latency_ms={front[0]['latency_ms']}").status == 0
    assert read_json(tmp_path / "a.json") == read_json(front[0]["arch"])
    assert cli(*derive, "search.max_params=1").refused("smallest") and cli(*derive, "seed=1").refused("seed")
    assert cli("derive", searched, "--out", searched / "arch.json").refused("own files")
    assert cli("front", finished).refused("search.strategy=trials")
    assert (
        cli("derive", finished, "--out", tmp_path / "a.json", "--json", "search.max_params=1584").json()[
            "params"
        ]
        == 1584
    )

    one, other = cli("runs", finished, searched, "--json", "--csv", tmp_path / "r.csv").json()["runs"]
    assert (one["mAP"], other["mAP"]) == (read_json(finished / "metrics.json")["mAP"], None)
    assert (one["settings"]["search.strategy"], other["settings"]["search.strategy"]) == (
        "supernet",
        "trials",
    )
    assert "seed" not in one["settings"] and "search.strategy" in cli("runs", finished, searched).out


def test_the_winner_keeps_its_training_and_its_input_size(searched, people, tmp_path):
    run = shutil.copytree(searched, tmp_path / "run")
    assert (
        cli(
            "run", "--data", people, "--out", run, *WORDS, "search.max_latency_ms=0.5", "train.lr=1e-9"
        ).status
        == 0
    )
    winner = run / "trials" / read_json(run / "search.json")["winner"]
    first, kept = (
        load_file(folder / "model.safetensors")["trunk.stem.conv.weight"] for folder in (winner, run)
    )
    assert np.allclose(first, kept, atol=1e-6)
    assert list(Embedder.load(run / "model.onnx").size) == read_json(run / "arch.json")["input"]
    assert "front" in (run / "report.html").read_text(encoding="utf-8")


@pytest.mark.parametrize(("words", "size"), [((), (32, 16)), (("data.height=64", "data.width=32"), SIZE)])
def test_an_architecture_is_trained_at_its_own_size_unless_one_is_given(
    people, tmp_path, monkeypatch, words, size
):
    arch_of({}, input=(32, 16)).save(tmp_path / "a.json")
    monkeypatch.setattr("reid_nas.jobs.run.train_and_export", lambda *_: signal.raise_signal(signal.SIGINT))
    assert (
        cli(
            "train", "--arch", tmp_path / "a.json", "--data", people, "--out", tmp_path / "run", *words
        ).status
        == 130
    )
    config = load_config(tmp_path / "run/config.yaml")
    assert config.data.size == config.train.arch.input == size


def test_a_stopped_search_repeats_no_trial_and_ends_the_same(searched, people, tmp_path, monkeypatch):
    by_work(monkeypatch)
    started, train = [], workers._train

    def watched(task, device):
        started.append(task.folder.path.name)
        if len(started) == 4:
            signal.raise_signal(signal.SIGTERM)
        train(task, device)

    monkeypatch.setattr(workers, "_train", watched)
    words = ("search", "--data", people, "--out", tmp_path, *WORDS, "search.max_latency_ms=0.5")
    assert (cli(*words).status, cli(*words).status) == (143, 0)
    assert started == [f"trial-00{number}" for number in (1, 2, 3, 4, 4, 5, 6)]
    assert entries(tmp_path) == entries(searched)


def test_a_trial_that_crashes_its_process_takes_no_other_with_it(people, tmp_path, monkeypatch):
    by_work(monkeypatch)
    monkeypatch.setattr(operations, "OPERATIONS", dict(operations.OPERATIONS))
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "fatal_operation.py").write_text(
        "import os, torch, reid_nas\n"
        "class Fatal(torch.nn.Identity):\n"
        "    def forward(self, x):\n"
        "        return os._exit(9) if self.training else x\n"
        "reid_nas.register_operation('fatal', Fatal)\n"
    )
    space = json.dumps({"stages": [{"channels": 32, "cells": [{"operation": ["fatal", "pointwise"]}]}]})
    words = ("search", "--data", people, "--out", tmp_path / "run", *WORDS, f"model.space={space}")
    words += (
        "search.strategy=trials",
        "search.trials=2",
        "search.workers=2",
        "data.height=32",
        "data.width=16",
    )
    outcome = cli(*words, "--plugin", tmp_path / "fatal_operation.py")
    assert outcome.status == 0 and "failed, and the search goes on" in outcome.err
    assert read_json(tmp_path / "run/arch.json")["stages"][0]["cells"][0]["operation"] == ["pointwise"]
    assert cli("run", "--plugin", tmp_path / "missing.py").refused("missing.py")


def test_ranks_share_the_trials(people, tmp_path):
    space = json.dumps({"input": [32, 16], "stages": [{"channels": [8, 16], "cells": [{}]}]})
    words = ("search", "--data", people, "--out", tmp_path, *WORDS, f"model.space={space}", "search.trials=2")
    process = torchrun("-m", "reid_nas", *words)
    errors = process.communicate(timeout=300)[1]
    assert process.returncode == 0, errors
    (only,) = read_json(tmp_path / "rounds.json")["rounds"]
    assert [entry["val_mAP"] > 0 and entry["costs"]["latency_ms"] > 0 for entry in only["entries"]] == [
        True
    ] * 2


def test_compare_gives_every_rival_the_limit(searched, tmp_path, monkeypatch):
    by_work(monkeypatch)
    run = shutil.copytree(searched, tmp_path / "run")
    words = ("compare", run, "--random", 1, "--seeds", 1, "--json", "train.steps=1")
    assert cli(*words, "--without", "searched").refused("--without")
    result = cli(*words, "--without", "osnet").json()
    assert [one["name"] for one in result["baselines"]] == ["osnet_ain"] and "osnet" in result["left_out"]
    seeds = [read_json(path.parent / "trial.json")["seed"] for path in run.glob("trials/*/config.yaml")]
    assert seeds == [1, 1, 1]  # the winner was chosen under 0
    assert 0.3 < result["random"][0]["latency_ms"] <= 0.5 and "scaled" in result["left_out"]
    scaled = scaled_to({"macs": 9e6}, (128, 64), lambda arch: {"macs": count_macs(costs.target_of(arch))})
    assert 7e6 < count_macs(costs.target_of(scaled)) <= 9e6


@pytest.mark.parametrize("limit", [32, 70, 100, 200, 300])
def test_the_scaled_rival_is_the_widest_that_fits_though_odd_widths_are_slow(limit):
    def measure(arch):
        channels = arch.stages[-1].channels
        return {"latency_ms": channels * (3 if channels % 32 else 1)}

    assert scaled_to({"latency_ms": limit}, (128, 64), measure).stages[-1].channels == limit // 32 * 32


@given(st.lists(st.tuples(st.integers(1, 6), st.integers(1, 6)), unique=True))
def test_the_front_is_what_nothing_dominates(points):
    made = [{"origin": "change", "costs": {"latency_ms": ms}, "val_mAP": score} for ms, score in points]
    found = [
        (one["costs"]["latency_ms"], one["val_mAP"]) for one in front_of({"rounds": [{"entries": made}]})
    ]
    assert found == sorted(
        p for p in points if not any(q != p and q[0] <= p[0] and q[1] >= p[1] for q in points)
    )


@given(st.integers(0, 9999))
def test_changes_stay_in_the_space_and_a_network_finds_its_own_place(seed):
    space, rng = load_space("shapes"), np.random.default_rng(seed)
    genome = changed(random_genome(space, rng), space, rng)
    assert all(genome[gene] in options for gene, options in space.genes().items())
    assert space.build(space.nearest(space.build(genome))) == space.build(genome)


def test_random_rivals_are_drawn_evenly_from_a_rare_part_of_the_space():
    """19 of its 4,096 points."""
    cell = {"operation": ["skip", "residual", "multi_scale", "large_kernel"]}
    space = ShapeSpace.model_validate({"stages": [{"cells": [cell] * 6}]})

    def operations_of(genome):
        return tuple(genome[f"stage1.cell{number}.operation"] for number in range(1, 7))

    def shortfall(genome):
        return max(0, 5 - operations_of(genome).count("skip"))

    walks = (even_draws(space, shortfall, np.random.default_rng(seed)) for seed in range(40))
    counts = Counter(operations_of(genome) for walk in walks for genome in islice(walk, 3))
    allowed = [one for one in product(cell["operation"], repeat=6) if one.count("skip") >= 5]
    assert counts.keys() <= set(allowed) and counts.total() == 120
    assert chisquare([counts[one] for one in allowed]).pvalue > 0.01


def test_the_survey_predicts_networks_that_it_has_not_seen():
    survey = read_survey("shipped")
    guesses = np.zeros(len(survey))
    for fold in range(5):
        predictor = Predictor([row for n, row in enumerate(survey) if n % 5 != fold])
        guesses[fold::5] = predictor.predict([row.arch for row in survey[fold::5]])
    assert spearmanr(guesses, [row.val_mAP for row in survey]).statistic > 0.75


def test_trials_overrule_the_survey_when_they_are_long_enough():
    survey = sorted(read_survey("shipped"), key=lambda row: row.val_mAP)
    archs, predictor = [survey[len(survey) // 2].arch, survey[-1].arch], Predictor(survey)
    for steps, wanted in ((20, 1), (1000, 0)):
        predictor.learn(archs, [0.5, 0.4], steps)
        assert predictor.predict(archs).argmax() == wanted


def test_a_limit_below_all_that_is_known_is_met_by_shrinking(monkeypatch):
    by_work(monkeypatch)
    proposer = Proposer(load_space("shapes"), read_survey("shipped")[:6])
    proposal = proposer.propose({"params": 50_000}, (), np.random.default_rng(0))
    assert sum(weight.numel() for weight in Network(proposal.arch).parameters()) <= 50_000


def test_a_disturbed_timing_is_not_kept(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("REID_NAS_CACHE", str(tmp_path))
    ratio, (target, other) = [6.0], (CostTarget(arch_of({}, width=width), SIZE) for width in (8, 16))
    monkeypatch.setattr(latency, "to_onnx", lambda *_: b"")
    monkeypatch.setattr(latency, "_ratio", lambda *_: ratio[0])
    (latency._table() / "unit").write_text("1000")  # from a busy machine
    disturbed, _ = latency.latency_ms(target), latency.latency_ms(other)
    assert disturbed < 600 and latency.confirmed_latency_ms(target, 1.1 * disturbed) == disturbed
    ratio[0] = 1.0
    assert latency.confirmed_latency_ms(target, disturbed / 6) == pytest.approx(disturbed / 6)
    assert latency.latency_ms(other) == pytest.approx(disturbed / 6) and "dropped" in caplog.text
