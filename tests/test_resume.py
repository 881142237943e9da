"""A run that is stopped in any way ends as one that never was."""

import random
import re
import resource
import shutil
import signal
import subprocess
import sys
import threading
import time

import pytest
import torch
from filelock import FileLock
from support import (
    BLOCKS,
    SMALL,
    STORED,
    TINY,
    arch_of,
    at_step,
    cli,
    interrupted,
    read_json,
    same_weights,
    weights_file,
)

from reid_nas.arch import load_architecture
from reid_nas.run_folder import RunFolder
from reid_nas.training.checkpoints import Checkpoints

pytestmark = pytest.mark.usefixtures("untimed")


def words(people, out, *more):
    return ["run", "--data", str(people), "--out", str(out), *TINY, *more]


def same_result(one, other):
    same_arch = read_json(one / "arch.json") == read_json(other / "arch.json")
    return same_arch and same_weights(one / "model.safetensors", other / "model.safetensors")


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
    "more", [("search.mode=dense",), ("search.objective=heldout", "search.optimizer=sgd")], ids="-".join
)
def test_each_kind_of_search_resumes_exactly(people, tmp_path, more):
    whole, parts = (["search", *words(people, tmp_path / name, "search.steps=9", *more)[1:]] for name in "ab")
    assert (cli(*whole).status, interrupted(parts, "search", 4).status, cli(*parts).status) == (0, 130, 0)
    assert same_weights(tmp_path / "a/supernet.safetensors", tmp_path / "b/supernet.safetensors")


def test_a_run_on_pretrained_blocks_resumes_exactly_around_the_thaw_of_its_stem(people, tmp_path):
    start = weights_file("test_efficientnet", tmp_path)
    more = (*BLOCKS, f"model.weights={start}", "search.steps=8", "train.steps=8", "train.frozen_stem=0.5")
    more += ("train.fold_stem=true",)
    whole, parts = (["run", "--data", people, "--out", tmp_path / name, *more] for name in "ab")
    assert cli(*whole).status == 0
    for stage, step in (("search", 1), ("search", 5), ("train", 2), ("train", 5)):
        assert interrupted(parts, stage, step).status == 130
        start.unlink(missing_ok=True)  # the checkpoint holds all that is needed
    assert cli(*parts).status == 0 and same_result(tmp_path / "a", tmp_path / "b")


def test_a_stopped_run_needs_none_of_its_keys_again_and_takes_no_others(finished, people, tmp_path):
    assert interrupted(words(people, tmp_path), "search", 3).status == 130
    for word in (
        "train.lr=0.5",
        "search.steps=5",
        "search.lr=0.5",
        "model.space=cpu",
        "data.height=32",
        "seed=1",
    ):
        assert cli("run", "--out", tmp_path, word).refused("other settings", word.partition("=")[0])
    assert cli("run", "--out", tmp_path, "--config", "gpu").refused("--config: scratch -> gpu")
    assert cli("run", "--out", tmp_path, "precision=auto", "threads=1").status == 0
    assert same_result(tmp_path, finished)


@pytest.mark.parametrize(
    "more",
    [
        ("search", "--config", "scratch", "model.width=0.25", "search.steps=3"),
        ("search", "model.backbone=test_efficientnet", "model.weights=none", "search.steps=3"),
        ("train", "--arch", "scratch_tiny", "train.widen=0.5", "train.steps=3"),
        ("train", "--backbone", "test_resnet", "model.weights=none", "train.steps=3"),
    ],
    ids=["width", "blocks", "widen", "whole"],
)
def test_keys_that_shape_the_network_may_be_repeated_and_not_changed(people, tmp_path, more):
    command = [*more, "--data", people, "--out", tmp_path, *SMALL]
    assert interrupted(command, more[0], 0).status == 130
    other = {"test_efficientnet": "test_resnet", "test_resnet": "test_convnext", "0.25": "0.5", "0.5": "0.25"}
    changed = [re.sub("|".join(other), lambda found: other[found[0]], word) for word in more]
    assert cli(*changed, *command[len(more) :]).status == 2
    assert "at step 1" in interrupted(command, more[0], 1).err


def test_a_run_keeps_its_input_size_on_a_device_with_another_default(people, tmp_path, untimed):
    arch_of({}).model_copy(update={"input": None}).save(arch := tmp_path / "arch.json")
    command = (
        "train",
        "--data",
        people,
        "--arch",
        arch,
        "--out",
        tmp_path / "run",
        *SMALL[2:],
        "train.steps=2",
    )
    assert interrupted((*command, "data.height=48", "data.width=24"), "train", 0).status == 130
    config = tmp_path / "run/config.yaml"  # as if the device had chosen that size
    config.write_text(
        config.read_text().replace("height: 48", "height: null").replace("width: 24", "width: null")
    )
    assert cli(*command).status == 0
    assert load_architecture(str(tmp_path / "run/arch.json")).size == (48, 24)


def test_a_changed_source_model_is_refused(finished, people, tmp_path):
    source = shutil.copy(finished / "model.safetensors", tmp_path / "base.safetensors")
    command = [
        "train",
        "--from",
        source,
        "--data",
        people,
        "--out",
        tmp_path / "run",
        "train.steps=3",
        *SMALL,
    ]
    assert interrupted(command, "train", 0).status == 130
    assert cli("search", "--out", tmp_path / "run").refused("nothing to search")
    shutil.copy(STORED / "v2/resumed.safetensors", source)
    assert cli(*command).refused("train.start_from", "its model has changed")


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
    threads = threading.enumerate()
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.MonkeyPatch.context() as patch:
        # The kernel then fails a write part of the way through, as a full disk does.
        at_step(patch, "search", 6, lambda _: resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, before[1])))
        try:
            outcome = cli(*command)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert outcome.status == 1 and "search.pt" in outcome.err and not list(tmp_path.rglob(".partial*"))
    assert "Traceback" not in outcome.err and threading.enumerate() == threads  # none is left to fail later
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
    outcome = cli(*words(people, tmp_path, "checkpoint.seconds=0", "search.lr=0.03"))
    assert outcome.status == 1 and "step 16" in outcome.err and "search.lr" in outcome.err
    saved = Checkpoints(RunFolder(tmp_path), "search").load()
    assert saved["step"] == 4 and all(value.isfinite().all() for value in saved["engine"]["network"].values())


@pytest.mark.parametrize("more", [(), ("search.lr=0.01",)], ids=["search", "train"])
def test_a_huge_learning_rate_never_gives_a_model(people, tmp_path, more):
    outcome = cli(*words(people, tmp_path, "search.steps=1", "train.lr=1e30", "train.steps=4", *more))
    assert outcome.status == 1 and "train.lr" in outcome.err and not (tmp_path / "model.safetensors").exists()


def test_running_out_of_memory_names_the_key(people, tmp_path, monkeypatch):
    at_step(monkeypatch, "search", 0, lambda _: torch.empty(2**50))
    outcome = cli(*words(people, tmp_path))
    assert outcome.status == 1 and "train.batch_size" in outcome.err
