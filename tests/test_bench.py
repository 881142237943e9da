"""That the benchmarks measure the right things. How fast they are is not tested."""

import pytest
from support import cli

from reid_nas.bench import baseline
from reid_nas.bench.cases import CASES, Arena
from reid_nas.bench.runner import figures_of

SMALL = {"data.height": 64, "data.width": 32, "search.batch_size": 4, "device": "cpu"}


def test_the_baseline_supernet_has_the_papers_size():
    assert sum(weight.numel() for weight in baseline.supernet(751).parameters()) == pytest.approx(
        6.7e6, abs=5e4
    )


@pytest.mark.parametrize("work", ["search", "train", "embed", "rerank"])
def test_every_contender_runs_and_gives_what_the_figures_need(people, work):
    results = {}
    for number, (name, set_up) in enumerate(CASES[work].items(), 1):
        turn = set_up(Arena(str(people), None, SMALL))
        turn.work()
        results[name] = turn.facts | dict.fromkeys(("median", "fastest", "peak_bytes"), 1 / number)
    assert figures_of(work, results)["speed-up"] == 2


def test_a_race_reports_spread_memory_and_equal_scores(people):
    result = cli("bench", "evaluate", "--data", people, "--json", "--rounds", 2).json()
    theirs, ours = result["contenders"].values()
    assert ours["mAP"] == pytest.approx(theirs["mAP"]) and ours["peak_bytes"] > 1e7
    assert 0 < ours["fastest"] <= ours["median"] <= ours["slowest"] and result["hardware"]
