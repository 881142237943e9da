"""That the benchmarks measure the right things. How fast they are is not tested."""

import math
import time

import pytest
import torch
from support import cli, images

from reid_nas.bench import baseline
from reid_nas.bench.cases import CASES, HAND_CUT, UNFROZEN, Setup
from reid_nas.bench.runner import figures_of
from reid_nas.jobs.resolve import network_of
from reid_nas.models.network import Network
from reid_nas.system.process import peak_memory_bytes
from reid_nas.training.muon import Muon

SMALL = {"data.height": 64, "data.width": 32, "search.batch_size": 4, "train.batch_size": 4, "device": "cpu"}


def test_the_baseline_supernet_has_the_papers_size():
    assert sum(weight.numel() for weight in baseline.supernet(751).parameters()) == pytest.approx(
        6.7e6, abs=5e4
    )


def test_the_plain_network_computes_what_hand_cut_does(people):
    arch = network_of(Setup(str(people), None, {"device": "cpu"}).hand_cut())
    ours, plain, batch = Network(arch, 5), baseline.timm_model(arch, 5), images(4, arch.size)
    with torch.no_grad():
        for theirs, own in zip(plain.parameters(), ours.parameters(), strict=True):
            theirs.copy_(own)
        project = plain[-3].weight  # we flatten stripe by stripe, and torch channel by channel
        project.copy_(project.unflatten(1, (arch.head.stripes, -1)).mT.flatten(1))
        torch.testing.assert_close(plain(batch), ours(batch).logits.sum(0), atol=1e-2, rtol=0)


def test_hand_cut_is_timed_with_and_without_its_early_layers(people, monkeypatch):
    counts, step = [], Muon.step

    def counting(muon):
        counts.append(sum(w.grad is not None for group in muon.param_groups for w in group["params"]))
        step(muon)

    monkeypatch.setattr(Muon, "step", counting)
    for name in (HAND_CUT, UNFROZEN):
        CASES["train"][name](Setup(str(people), None, SMALL | {"model.weights": "none"})).work()
    assert 0 < counts[0] < counts[1]


@pytest.mark.parametrize("work", ["search", "train", "embed", "rerank"])
def test_every_case_does_its_work_and_gives_what_the_figures_need(people, work, monkeypatch):
    steps, step = [], torch.optim.SGD.step
    monkeypatch.setattr(torch.optim.SGD, "step", lambda *arguments: steps.append(1) or step(*arguments))
    results, outputs = {}, {}
    for name, set_up in CASES[work].items():
        turn, start = set_up(Setup(str(people), None, SMALL)), time.perf_counter()
        outputs[name] = turn.work()
        seconds = time.perf_counter() - start
        results[name] = turn.facts | {"median": seconds, "peak_bytes": peak_memory_bytes()}
    assert all(0 < figure < math.inf for figure in figures_of(results).values())
    if work == "embed":
        assert outputs["torchreid"].shape == outputs["reid-nas"].shape == (24, 512)
    elif work == "rerank":
        assert outputs["reid-nas, k-reciprocal"] == pytest.approx(outputs["torchreid"], abs=1e-3)
    else:
        assert len(steps) == 2  # theirs and ours, both by SGD


def test_a_race_reports_spread_memory_and_equal_scores(people):
    result = cli("bench", "evaluate", "--data", people, "--json", "--rounds", 2).json()
    theirs, ours = result["contenders"].values()
    assert ours["mAP"] == pytest.approx(theirs["mAP"]) and ours["peak_bytes"] > 1e7
    assert 0 < ours["fastest"] <= ours["median"] <= ours["slowest"] and result["hardware"]
