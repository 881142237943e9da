"""Which search a user gets who names none."""

import multiprocessing

import pytest
from support import CPU, by_work, cli, read_json

from reid_nas import Embedder
from reid_nas.config_files import load_config
from reid_nas.data.generated import generate
from reid_nas.jobs import opening, run, strategy
from reid_nas.nas.workers import default_workers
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
    monkeypatch.setattr(strategy, "latency_ms", lambda target: 1.0)
    monkeypatch.setattr(opening, "limits_of", lambda *_: [])  # which would time each candidate

    def plan(data, *words, command="run"):
        words = ("--config", "cpu", "device=cpu", "search.max_latency_ms=0.5", *words)
        outcome = cli(command, "--data", data, "--out", tmp_path, *words)
        assert outcome.refused("Stopped."), outcome.err
        return read_json(tmp_path / "plan.json")

    return plan


@pytest.mark.parametrize("words", [(), ("search.minutes=20", "train.epochs=3")])
def test_trials_are_the_default_under_a_tight_limit_and_keep_the_input_size(planned, crowd, words):
    first = planned(crowd, *words)
    assert first["search"] is None and first["trials"]["space"]["input"] == [[128, 64]]
    assert planned(crowd, *words) == first  # the same command continues it
    assert planned(crowd, *words, "search.strategy=trials") == first


@pytest.mark.parametrize(
    "word",
    [
        *("search.strategy=supernet", "search.mc_iter=4", "search.minutes=1", "search.steps=9"),
        *("search.max_latency_ms=0.9", "model.space=cpu", "model.width=0.5", "train.widen=2"),
        *("train.towers=1", "search.max_latency_ms=null", "data.validation=0", "data.height=64"),
        "data.labels=camera",
    ],
)
def test_a_run_that_counts_on_the_supernet_still_gets_it(planned, crowd, word):
    assert planned(crowd, word)["trials"] is None


@pytest.mark.parametrize(
    ("words", "by_trials"),
    [
        (["train.minutes=57"], True),
        (["train.minutes=30"], False),
        (["train.minutes=57", "search.max_params=900000"], False),
        (["train.minutes=57", "train.towers=4"], False),
    ],
)
def test_trials_are_the_default_before_an_hour_of_training(planned, crowd, words, by_trials):
    trials = planned(crowd, "search.max_latency_ms=null", *words)["trials"]
    assert (trials and trials["space"]["input"]) == ([[128, 64]] if by_trials else None)


@pytest.mark.parametrize(
    ("word", "bounded"),
    [
        ("search.max_params=null", {"training_seconds"}),
        ("search.max_params=900000", {"params", "training_seconds"}),
        ("search.max_macs=90000000", {"macs"}),
    ],
)
def test_trials_under_a_budget_of_minutes_always_have_a_bound_on_their_work(planned, crowd, word, bounded):
    plan = planned(crowd, "search.strategy=trials", "search.max_latency_ms=null", word)
    assert plan["trials"]["limits"].keys() == bounded


def test_search_alone_keeps_the_supernet_whose_picks_it_returns(planned, crowd):
    assert planned(crowd, command="search")["trials"] is None


def test_a_size_that_was_not_searched_is_left_to_a_later_preset(people, tmp_path, monkeypatch):
    by_work(monkeypatch)
    words = ("model.space={stem: {channels: 8}, stages: [{channels: [8, 16], cells: [{}]}]}", "device=cpu")
    words += ("search.trials=1", "search.trial_steps=2", "search.survey=none", "search.workers=1")
    outcome = cli("run", "--data", people, "--out", tmp_path, *words, "train.steps=2", "train.batch_size=16")
    assert outcome.status == 0, outcome.err
    assert read_json(tmp_path / "search.json")["winner"] and "input" not in read_json(tmp_path / "arch.json")
    assert Embedder.load(tmp_path / "model.onnx").size == (128, 64)


def test_a_daemonic_process_runs_its_trials_itself(monkeypatch):
    monkeypatch.setattr("torch.get_num_threads", lambda: 8)
    assert default_workers(CPU.device) == 8
    monkeypatch.setattr(multiprocessing.current_process(), "daemon", True)
    assert default_workers(CPU.device) == 1


def test_few_people_cannot_judge_trials(planned, people):
    assert planned(people)["trials"] is None


def test_a_begun_run_keeps_its_strategy_and_its_sizes(planned, crowd, tmp_path):
    first = planned(crowd, "search.strategy=trials")
    assert planned(crowd) == first and len(load_config(tmp_path / "config.yaml").model.space.input) > 1
