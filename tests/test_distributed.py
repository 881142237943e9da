"""Two real gloo processes, on loopback."""

import shlex
import signal
import time

import pytest
import torch
from distributed_worker import CASES, CPU, first_gradients, searcher_of
from support import BLOCKS, ROOT, TINY, cli, read_json, same_weights, torchrun, weights_file

from reid_nas import InputError
from reid_nas.run_folder import RunFolder
from reid_nas.system.distributed import joined_processes
from reid_nas.training.checkpoints import Checkpoints
from reid_nas.training.trainer import Runtime


def finish(process):
    out, err = process.communicate(timeout=300)
    assert process.returncode == 0, err
    return out


@pytest.fixture(scope="module")
def run_words(people, tmp_path_factory):
    weights = weights_file("test_efficientnet", tmp_path_factory.mktemp("weights"))
    words = ("run", "--data", people, *BLOCKS, f"model.weights={weights}", "checkpoint.seconds=0")
    words += ("search.steps=16", "train.steps=8", "train.frozen_stem=0.5", "train.fold_stem=true")
    return (*words, "data.height=32", "data.width=16")  # fewer candidates to time


@pytest.fixture(scope="module")
def worked(people, run_words, tmp_path_factory):
    """The folder of one launch: what each rank saved, a whole run, and a search with a time budget."""
    out = tmp_path_factory.mktemp("ranks")
    search_words = ("search", "--data", people, *TINY, "search.mode=dense", "search.minutes=0.02")
    commands = [(*run_words, "--out", out / "whole"), (*search_words, "--out", out / "timed")]
    lines = [shlex.join(map(str, command)) for command in commands]
    finish(torchrun(ROOT / "tests/distributed_worker.py", people, out, *lines))
    return out


@pytest.fixture(scope="module")
def ranks(worked):
    return [torch.load(worked / f"{rank}.pt") for rank in range(2)]


@pytest.mark.parametrize("case", CASES, ids="-".join)
def test_ranks_end_with_identical_weights(ranks, case):
    torch.testing.assert_close(ranks[0][case], ranks[1][case], rtol=0, atol=0)
    assert ranks[0][case]["weights"]["choices.logits"].abs().sum() > 0


@pytest.mark.parametrize("case", CASES[:2], ids="-".join)
def test_gradients_match_one_process_that_accumulates_the_same_halves(ranks, people, case):
    alone = first_gradients(searcher_of(people, Runtime(CPU), *case, "search.accumulate=2"))
    torch.testing.assert_close(ranks[0][case]["gradients"], alone, atol=1e-5, rtol=1e-3)


def test_a_run_under_torchrun_resumes_exactly_and_scores_each_image_once(worked, run_words, people, tmp_path):
    command = ("-m", "reid_nas", *run_words, "--out", tmp_path)
    process, checkpoints = torchrun(*command), Checkpoints(RunFolder(tmp_path), "search")
    while process.poll() is None and not checkpoints.exist():
        time.sleep(0.01)
    process.send_signal(signal.SIGTERM)
    assert "Interrupted" in process.communicate(timeout=300)[1]
    assert finish(torchrun(*command)).count("Rank-1 ") == 1
    assert same_weights(tmp_path / "model.safetensors", worked / "whole/model.safetensors")
    alone = cli("evaluate", tmp_path, "--data", people, "--json").json()
    shared = read_json(tmp_path / "metrics.json")
    assert (shared["queries"], shared["mAP"]) == (24, pytest.approx(alone["mAP"]))


def test_a_time_budget_ends_all_ranks_together(worked):
    assert read_json(worked / "timed/search.json")["steps"] >= 2


def test_a_slow_rank_is_waited_for_and_a_faulty_one_is_heard(people, tmp_path):
    process = torchrun(ROOT / "tests/uneven_worker.py", people, tmp_path)
    errors = process.communicate(timeout=300)[1]
    assert (tmp_path / "slow/search.json").exists() and "deprecated" not in errors
    assert process.returncode != 0 and "Rank 1: Error: an image is missing on this machine" in errors


def test_a_machine_that_would_bind_to_loopback_is_refused_at_once(monkeypatch):
    for name, value in {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "1", "MASTER_ADDR": "192.0.2.1"}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.delenv("GLOO_SOCKET_IFNAME", raising=False)
    monkeypatch.setattr("socket.gethostname", lambda: "127.0.1.1")
    monkeypatch.setattr("torch.distributed.init_process_group", pytest.fail)
    with pytest.raises(InputError, match="GLOO_SOCKET_IFNAME"), joined_processes(torch.device("cpu")):
        pass
