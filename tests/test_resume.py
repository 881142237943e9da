"""A run that is stopped in any way ends as one that never was."""

import random
import resource
import shutil
import signal
import subprocess
import sys
import time

import pytest
import torch
from filelock import FileLock
from support import TINY, cli, read_json

from reid_nas.run_folder import RunFolder
from reid_nas.training.loop import Checkpoints
from reid_nas.training.trainer import Trainer


def words(people, out, *more):
    return ["run", "--data", str(people), "--out", str(out), *TINY, *more]


def same_result(one, other):
    return all((one / n).read_bytes() == (other / n).read_bytes() for n in ("arch.json", "model.safetensors"))


def at_step(monkeypatch, stage, number, action):
    take_step = Trainer.take_step

    def watched(engine, step, *arguments, **options):
        if (engine.stage, step) == (stage, number):
            action(engine)
        return take_step(engine, step, *arguments, **options)

    monkeypatch.setattr(Trainer, "take_step", watched)


def interrupted(command, stage, number, kind=signal.SIGINT):
    with pytest.MonkeyPatch.context() as patch:
        at_step(patch, stage, number, lambda _: signal.raise_signal(kind))
        return cli(*command)


def test_signals_finish_the_step_save_and_the_run_continues(finished, people, tmp_path):
    command = words(people, tmp_path)
    for stage, step, kind in (
        ("search", 10, signal.SIGINT),
        ("search", 23, signal.SIGTERM),
        ("train", 12, signal.SIGTERM),
    ):
        assert interrupted(command, stage, step, kind).status == 128 + kind
        assert Checkpoints(RunFolder(tmp_path), stage).load()["step"] == step + 1
    assert cli("report", tmp_path).status == 0 and "unfinished" in (tmp_path / "report.html").read_text()
    assert "Resuming the train stage at step 13" in cli(*command).err
    assert same_result(tmp_path, finished)
    assert (
        RunFolder(tmp_path).curves("search").read()["search/lmda"]
        == RunFolder(finished).curves("search").read()["search/lmda"]
    )


@pytest.mark.parametrize(
    "more", [("search.mode=dense", "search.objective=train"), ("search.mode=sampled", "search.optimizer=sgd")]
)
def test_each_kind_of_search_resumes_exactly(people, tmp_path, more):
    whole, parts = (["search", *words(people, tmp_path / name, "search.steps=9", *more)[1:]] for name in "ab")
    assert (cli(*whole).status, interrupted(parts, "search", 4).status, cli(*parts).status) == (0, 130, 0)
    assert (tmp_path / "a/supernet.safetensors").read_bytes() == (
        tmp_path / "b/supernet.safetensors"
    ).read_bytes()


def test_real_signals_and_kills_at_random_moments(finished, people, tmp_path):
    command, rng = words(people, tmp_path, "checkpoint.seconds=0"), random.Random(0)
    for stage, kind, status in (
        ("search", signal.SIGKILL, -9),
        ("train", signal.SIGTERM, 143),
        ("train", signal.SIGKILL, -9),
    ):
        started, newest = time.time(), Checkpoints(RunFolder(tmp_path), stage).newest
        with subprocess.Popen(
            [sys.executable, "-m", "reid_nas", *command], stderr=subprocess.PIPE
        ) as process:
            while process.poll() is None and not written_since(newest, started):
                time.sleep(0.005)
            time.sleep(rng.uniform(0, 0.1))
            process.send_signal(kind)
            assert b"Traceback" not in process.communicate()[1] and process.returncode == status
    assert cli(*command).status == 0 and same_result(tmp_path, finished)
    assert not list(tmp_path.rglob(".partial*"))


def written_since(path, moment):
    try:
        return path.stat().st_mtime > moment
    except FileNotFoundError:
        return False


@pytest.mark.parametrize("damage", ["cut", "flipped"])
def test_a_damaged_checkpoint_falls_back_and_says_so(finished, people, tmp_path, damage):
    command = words(people, tmp_path, "checkpoint.seconds=0")
    interrupted(command, "train", 5)
    newest = Checkpoints(RunFolder(tmp_path), "train").newest
    content = newest.read_bytes()
    middle = len(content) // 2
    newest.write_bytes(
        content[:middle] + (b"" if damage == "cut" else b"\xaa" * 300 + content[middle + 300 :])
    )
    assert "Falling back" in cli(*command).err and same_result(tmp_path, finished)


def test_a_disk_that_fills_loses_nothing(finished, people, tmp_path):
    command = words(people, tmp_path, "checkpoint.seconds=0")
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.MonkeyPatch.context() as patch:
        # The kernel then fails a write part of the way through, as a full disk does.
        at_step(patch, "search", 6, lambda _: resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, before[1])))
        try:
            outcome = cli(*command)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert outcome.status == 1 and "search.pt" in outcome.err and not list(tmp_path.rglob(".partial*"))
    assert "at step 6" in cli(*command).err and same_result(tmp_path, finished)


def test_a_time_budget_counts_the_time_already_spent(people, tmp_path):
    command = ["search", *words(people, tmp_path, "search.minutes=60")[1:]]
    interrupted(command, "search", 3)
    checkpoints = Checkpoints(RunFolder(tmp_path), "search")
    checkpoints.save(checkpoints.load() | {"seconds": 3599.0})
    assert cli(*command).status == 0 and read_json(tmp_path / "search.json")["steps"] == 5


def test_changed_data_is_refused_but_moved_data_is_not(own_run, own_people):
    assert cli(*words(own_people, own_run)).status == 0
    first, second = sorted(own_people.glob("bounding_box_train/*"))[:2]
    shutil.copy(first, second)
    assert cli(*words(own_people, own_run)).refused("other settings or data", "source 1 train")


def test_two_processes_cannot_share_a_folder(people, tmp_path):
    with FileLock(tmp_path / ".lock"):
        assert cli(*words(people, tmp_path)).refused("in use")


def test_divergence_stops_with_the_step_and_key_and_a_good_checkpoint(people, tmp_path, monkeypatch):
    def poison(engine):
        engine.network.classifier.weight.register_hook(lambda gradient: gradient * torch.nan)

    at_step(monkeypatch, "search", 4, poison)
    outcome = cli(*words(people, tmp_path, "checkpoint.seconds=0"))
    assert outcome.status == 1 and "step 16" in outcome.err and "search.lr" in outcome.err
    saved = Checkpoints(RunFolder(tmp_path), "search").load()
    assert saved["step"] == 4 and all(value.isfinite().all() for value in saved["engine"]["network"].values())


def test_a_huge_learning_rate_never_gives_a_model(people, tmp_path):
    outcome = cli(*words(people, tmp_path, "search.steps=1", "train.lr=1e30", "train.steps=4"))
    assert outcome.status == 1 and "train.lr" in outcome.err and not (tmp_path / "model.safetensors").exists()


def test_running_out_of_memory_names_the_key(people, tmp_path, monkeypatch):
    at_step(monkeypatch, "search", 0, lambda _: torch.empty(2**50))
    outcome = cli(*words(people, tmp_path))
    assert outcome.status == 1 and "search.batch_size" in outcome.err
