import copy
import shutil

import numpy as np
import pytest
import torch
from sklearn.metrics import adjusted_rand_score, average_precision_score
from support import SIZE, TINY, cli, network_of, read_json, trainer_of, training_set
from support import arch_of as architecture
from torch import nn

import reid_nas
from reid_nas.config import Config, DataConfig
from reid_nas.config_files import read_stored_config
from reid_nas.data.inputs import open_dataset
from reid_nas.data.tracks import with_lone_crops, with_tracks
from reid_nas.data.training_set import TrainingSet
from reid_nas.jobs.folds import _fold_of_bare_crops
from reid_nas.jobs.resolve import with_validation_and_distill
from reid_nas.models.file import save_model
from reid_nas.retrieval.distances import unit
from reid_nas.retrieval.embedder import Embedder
from reid_nas.retrieval.features import Features
from reid_nas.training.teacher import Teacher, agreement

QUICK = (
    "search.steps=6",
    "train.steps=40",
    "train.batch_size=16",
    "threads=1",
    "device=cpu",
    "precision=fp32",
)


@pytest.fixture(scope="module")
def bare(people, tmp_path_factory):
    folder = tmp_path_factory.mktemp("bare")
    for number, path in enumerate(sorted((people / "bounding_box_train").iterdir())):
        shutil.copy(path, folder / f"crop{number}.jpg")
    return folder


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    torch.manual_seed(0)
    path, arch = tmp_path_factory.mktemp("own") / "own.safetensors", architecture({}, {}, width=32)
    save_model(network_of(arch.at_size((128, 64))), path)
    return path


def test_a_folder_for_each_camera_is_not_scored_as_people(original, bare, tmp_path, untimed):
    for number, path in enumerate(sorted(bare.iterdir())):
        folder = tmp_path / "site" / ("door", "hall", "yard", "lobby")[number % 4]
        folder.mkdir(parents=True, exist_ok=True)
        shutil.copy(path, folder)
    words = ("--arch", "scratch_tiny", f"loss.teacher={original}", *QUICK[1:], "train.steps=2", "--json")
    outcome = cli("train", "--data", tmp_path / "site", "--out", tmp_path / "run", *words)
    assert outcome.json()["datasets"] == {} and "taken for a camera" in outcome.err


def test_bare_crops_are_enough_and_some_are_held_out(original, bare, tmp_path, untimed):
    words = ("compress", original, "--data", bare, "--speedup", 1.5, "--out", tmp_path, *TINY, *QUICK)
    outcome = cli(*words)
    assert outcome.status == 0, outcome.err
    metrics = read_json(tmp_path / "metrics.json")
    assert "Training on 90 images with no labels" in outcome.err and "instances" not in outcome.err
    assert metrics["speedup"] == pytest.approx(metrics["original"]["latency_ms"] / metrics["latency_ms"])
    assert metrics["agreement"] > 0.5 and "mAP" not in metrics["original"]  # by chance it is 0.27
    assert all(path["val_mAP"] for path in read_json(tmp_path / "search.json")["paths"])
    assert ("misses the speed-up" in outcome.out) == (metrics["speedup"] < 1.5)
    assert "accuracy is unknown" in outcome.out and "embed galleries again" in outcome.out
    again = cli(*words)
    assert again.out == outcome.out and "already finished" in again.err
    assert cli(*words, "--speedup", 2).refused("search.speedup: 1.5 -> 2")


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_another_programs_file_is_judged_at_its_own_size_and_input(people, tmp_path):
    theirs, out = tmp_path / "theirs.onnx", tmp_path / "run"
    module = nn.Sequential(nn.Conv2d(3, 8, 5, 2), nn.ReLU(), nn.AvgPool2d((11, 22)), nn.Flatten()).eval()
    torch.onnx.export(module, (torch.zeros(1, 3, 92, 48),), theirs, dynamo=False)
    words = ("--input", "bgr255", "--data", people, "--json")
    result = cli("compress", theirs, *words, "--out", out, *TINY, *QUICK, "search.max_latency_ms=50").json()
    assert [one["kind"] for one in result["starts"]] == ["kept", "new", "new"]
    assert result["original"]["mAP"] == pytest.approx(cli("evaluate", theirs, *words).json()["mAP"])
    assert result["mAP"] == pytest.approx(cli("evaluate", out / "model.onnx", *words[2:]).json()["mAP"])
    assert read_stored_config(out / "config.yaml").starts.models == (f"{theirs}#bgr255",)


def test_a_limit_is_needed_and_must_be_within_reach(original, bare, tmp_path):
    words = ("compress", original, "--data", bare, "--out", tmp_path / "run")
    assert cli(*words).refused("--speedup")
    assert cli(*words, "--speedup", 0).refused("search.speedup")
    assert cli(*words, "--speedup", 1e6, *TINY).refused("a speed-up of 1e+06")


def test_held_out_bare_crops_look_for_their_guessed_people():
    people, held_out = np.array([0, 1, 0, 2, 3, 1, 3, 1]), np.array([1, 2, 3])
    crops, queries, _, labels = _fold_of_bare_crops("abcdefgh", people, held_out)
    assert crops == list("abcdfh") and [crops[query] for query in queries] == list("bcd")
    positions = np.array([[9.0], [0], [5], [6], [1], [7]])  # b finds f, c, d, h; c finds d, h, f, a
    ranking = Features(positions[queries], positions, labels).ranking("euclidean")
    assert ranking.average_precision == pytest.approx([(1 + 2 / 4) / 2, 1 / 4, 1])


def test_a_teacher_joins_bare_crops_into_people(original, people, monkeypatch):
    labelled = open_dataset(people, DataConfig())
    data, rng = TrainingSet.join([with_lone_crops(labelled)], SIZE), np.random.default_rng(0)
    person_in = {crop.path: int(crop.pid) for crop in labelled.train}
    truth = np.array([person_in[crop.path] for crop in data.crops])
    features = rng.normal(size=(21, 64))[truth] + 0.3 * rng.normal(size=(len(truth), 64))
    monkeypatch.setattr(Teacher, "_unit_features", lambda _, rows: unit(features[rows].astype(np.float32)))
    network = network_of(architecture({}), len(data.pids)).train()
    trainer = trainer_of(network, data, f"loss.teacher={original}")
    trainer.data.relabel(network, 0.0, 1.0)
    assert adjusted_rand_score(truth, trainer.data.train_loader.data.pids) > 0.9


def test_the_teacher_embeds_a_batch_once_and_a_resumed_step_is_the_same(original, people, monkeypatch):
    def trainer():
        network = network_of(architecture({}), 20).train()
        return trainer_of(network, training_set(people), f"loss.teacher={original}")

    first, resumed, shown, embed = trainer(), trainer(), [], Embedder.embed_batch
    monkeypatch.setattr(Embedder, "embed_batch", lambda self, x: shown.append(x.shape[2:]) or embed(self, x))
    for step in range(40):
        first.take_step(step, 0.5, 0)
    assert shown == [(128, 64)] * 32 and first.data.train_loader.data.size == SIZE
    resumed.load_state_dict(copy.deepcopy(first.state_dict()))
    assert resumed.take_step(40, 0.5, 0)["loss"] == first.take_step(40, 0.5, 0)["loss"]


def test_a_fine_tuning_moves_part_of_the_way_back(original, people, tmp_path, untimed):
    for name, words in {"usual": [], "whole": ["train.keep_start=0"]}.items():
        command = ("train", "--from", original, "--data", people, "--out", tmp_path / name)
        assert cli(*command, "train.steps=2", "train.batch_size=8", "threads=1", *words).status == 0
    start, usual, whole = (
        reid_nas.load_network(path).state_dict()
        for path in (original, tmp_path / "usual", tmp_path / "whole")
    )
    for key in (key for key, value in start.items() if value.is_floating_point()):
        torch.testing.assert_close(usual[key], 0.4 * start[key] + 0.6 * whole[key])
    assert not torch.equal(usual["trunk.stem.conv.weight"], whole["trunk.stem.conv.weight"])


def test_the_teacher_counts_for_more_where_all_the_crops_are_bare(people):
    labelled = open_dataset(people, DataConfig())
    sources = [with_lone_crops(labelled), with_tracks(labelled), labelled]
    taught = Config().changed(loss={"teacher": "model.onnx"})
    assert [with_validation_and_distill(taught, [one]).loss.distill for one in sources] == [0.5, 0.3, 0.3]
    assert with_validation_and_distill(taught.changed(loss={"distill": 2}), [labelled]).loss.distill == 2


def test_agreement_is_the_mean_average_precision_of_the_teachers_neighbours():
    rng = np.random.default_rng(0)
    teachers = rng.normal(size=(30, 6))
    students = teachers[:, :4] + 0.3 * rng.normal(size=(30, 4))
    precisions = []
    for row in range(30):
        own, theirs = (
            np.delete(of @ of[row] / np.linalg.norm(of, axis=1), row) for of in (students, teachers)
        )
        precisions.append(average_precision_score(theirs >= np.sort(theirs)[-5], own))
    assert agreement(students, teachers).scores()["mAP"] == pytest.approx(np.mean(precisions))
    assert agreement(3 * teachers[:, ::-1], teachers).scores()["mAP"] == 1
