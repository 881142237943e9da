"""Which search a user gets who names none."""

import pytest
from support import cli, read_json

from reid_nas.data.generated import generate
from reid_nas.jobs import run
from reid_nas.models.cost import count_macs
from reid_nas.nas import supernet
from reid_nas.spec.loading import load_config
from reid_nas.system.errors import InputError


@pytest.fixture(scope="module")
def crowd(tmp_path_factory):
    root = tmp_path_factory.mktemp("data") / "crowd"
    generate(root, train=100, test=2, cameras=2, shots=2)
    return root


@pytest.fixture
def planned(tmp_path, monkeypatch):
    """The plan of a run that is stopped as its search begins."""

    def stop(*_):
        raise InputError("Stopped.")

    monkeypatch.setattr(run, "search_trials", stop)
    monkeypatch.setattr(run, "search_supernet", stop)
    monkeypatch.setitem(supernet.MEASURES, "latency_ms", lambda target: count_macs(target) / 1e8)

    def plan(data, *words):
        outcome = cli("run", "--data", data, "--out", tmp_path, "--config", "cpu", "device=cpu", *words)
        assert outcome.refused("Stopped."), outcome.err
        return read_json(tmp_path / "plan.json")

    return plan


@pytest.mark.parametrize(
    "words", [(), ("train.minutes=57",), ("search.max_latency_ms=0.1", "train.epochs=3"), ("seed=4",)]
)
def test_trials_are_the_default_and_keep_the_input_size(planned, crowd, words):
    first = planned(crowd, *words)
    assert first["search"] is None and first["trials"]["space"]["input"] == [[128, 64]]
    assert planned(crowd, *words) == first  # the same command continues it


@pytest.mark.parametrize(
    "word",
    [
        *("search.strategy=supernet", "search.mc_iter=4", "search.minutes=1", "search.steps=9"),
        *("search.max_params=9000000", "model.space=cpu", "model.width=0.5", "train.widen=2"),
        *("train.towers=1", "train.epochs=3", "data.validation=0", "data.height=64", "data.labels=camera"),
    ],
)
def test_a_run_that_counts_on_the_supernet_still_gets_it(planned, crowd, word):
    assert planned(crowd, word)["trials"] is None


def test_few_people_cannot_judge_trials(planned, people):
    assert planned(people)["trials"] is None


def test_a_begun_run_keeps_its_strategy_and_its_sizes(planned, crowd, tmp_path):
    first = planned(crowd, "search.strategy=trials")
    assert planned(crowd) == first and len(load_config(tmp_path / "config.yaml").model.space.input) > 1
