"""Slips that must not cost a file or give a quietly wrong score."""

import shutil

import cv2
import pytest
from support import STORED, TINY, cli, read_json

from reid_nas.config_files import load_config, parse_overrides
from reid_nas.system.errors import InputError
from reid_nas.training.trainer import Trainer

pytestmark = pytest.mark.usefixtures("untimed")
QUICK = (*TINY, "search.steps=1", "train.steps=1")


def sorted_into_folders(people, target, folder_of):
    for path in people.glob("*/*.jpg"):
        (target / folder_of(path)).mkdir(parents=True, exist_ok=True)
        shutil.copy(path, target / folder_of(path))
    return target


def test_evaluate_scores_the_split_that_the_run_stored_as_the_run_did(people, tmp_path):
    folk, run = sorted_into_folders(people, tmp_path / "folk", lambda path: path.name[:4]), tmp_path / "run"
    words = (
        "data.split_seed=1",
        "data.test_share=0.2",
        "data.same_camera=true",
        "evaluation.metric=euclidean",
    )
    assert cli("run", "--data", folk, "--out", run, *QUICK, *words).status == 0
    again = cli("evaluate", run / "model.safetensors", "--data", folk, "--json")
    assert again.json()["mAP"] == pytest.approx(read_json(run / "metrics.json")["mAP"])
    assert "The model was trained on" not in again.err and again.json()["metric"] == "euclidean"
    for number in range(9):  # a new draw would now differ
        shutil.copytree(folk / "0001", folk / f"new {number}")
    assert cli("evaluate", run, "--data", folk, "--json").json()["mAP"] == again.json()["mAP"]
    assert "The model was trained on" in cli("evaluate", run, "--data", folk, "data.split_seed=0").err
    relabelled = sorted_into_folders(people, tmp_path / "relabelled", lambda path: f"No. {path.name[:4]}")
    assert "The model was trained on" in cli("evaluate", run, "--data", relabelled, "data.split_seed=0").err


def test_a_slip_is_named_for_what_it_is(people, tmp_path):
    run, bare = STORED / "v1/finished", tmp_path / "bare"
    bare.mkdir()
    shutil.copy(min(people.glob("query/*")), bare / "somebody.jpg")
    (tmp_path / "net.py").write_text("")
    assert cli("evaluate", run, "--data", bare).refused("no labels")
    assert cli("evaluate", tmp_path / "net.py", "--data", people).refused("is a program")
    assert cli("run", people).refused("--data")
    assert cli("run", "search.max_latency=1").err.strip().endswith("'search.max_latency_ms'?")


def test_split_folders_are_not_taken_for_people(people, tmp_path):
    flat = sorted_into_folders(people, tmp_path / "flat", lambda path: path.parent.name.split("_")[-1])
    assert cli("data", flat).refused("not people", "train")


def test_evaluate_says_what_distorts_its_scores(finished, people, tmp_path):
    files = sorted(people.glob("query/*"))
    rows = [f"{files[0]},5,1,query", f"{files[1]},5,2,gallery"]
    (tmp_path / "m.csv").write_text("\n".join(["path,pid,camid,split", *rows]))
    command = ("evaluate", finished / "supernet.safetensors", "--data", tmp_path / "m.csv")
    assert cli(*command).refused("only one person")
    (tmp_path / "m.csv").write_text("\n".join(["path,pid,camid,split", *rows, f"{files[-1]},7,2,gallery"]))
    outcome = cli(*command)
    assert outcome.status == 0 and "is a supernet" in outcome.err


def test_a_gallery_knows_its_model_and_its_folder(finished, own_people, tmp_path, monkeypatch):
    monkeypatch.chdir(own_people)
    gallery, image = tmp_path / "g.npz", min(own_people.glob("query/*"))
    assert cli("embed", finished, "query", "--out", gallery).status == 0
    monkeypatch.chdir(finished)
    words = (image, "--gallery", gallery)
    assert cli("query", finished / "model.onnx", *words, "--sheet", tmp_path / "s.png").status == 0
    assert cv2.imread(str(tmp_path / "s.png")) is not None
    assert cli("run", "--data", own_people, "--out", tmp_path / "other", *QUICK, "seed=1").status == 0
    for other in (tmp_path / "other", STORED / "v1/finished"):
        assert cli("query", other, *words).refused("another model")


def test_no_output_replaces_an_input_or_a_runs_file(own_run, own_people):
    first, second, *_ = sorted(own_people.glob("query/*"))
    for sheet in (first, second):
        words = ("--gallery", first.parent, "--sheet", sheet, "--overwrite")
        assert cli("query", own_run, first, *words).refused("lost")
    assert cli("export", own_run, "--out", own_run / "metrics.json").refused("own files")
    int8 = ("--int8", "--data", own_people)
    assert cli("export", own_run, "--out", own_run / "model.onnx", *int8).refused("own files")
    assert cli("export", own_run, "--out", own_run / "arch.json").status == 0
    assert cli("export", own_run / "supernet.safetensors", "--out", own_run / "s.onnx").refused("supernet")


@pytest.mark.parametrize("name", ["run.json", "split.csv", "split-2.csv", "queries.json"])
def test_a_run_leaves_a_strangers_file_alone(people, tmp_path, name):
    (tmp_path / name).write_text('{"mine": 1}')
    assert cli("run", "--data", people, "--out", tmp_path, *QUICK).refused(name, "would be lost")


@pytest.mark.parametrize("message", ["can't allocate memory", "could not create a primitive"])
def test_the_remedy_for_a_lack_of_memory_is_accepted(people, tmp_path, monkeypatch, message):
    def exhausted(*_, **__):
        raise RuntimeError(message)

    words = ("search", "--data", people, "--out", tmp_path, *QUICK)
    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "take_step", exhausted)
        assert "train.accumulate" in cli(*words).err
    assert cli(*words, "train.accumulate=2").status == 0


def test_fine_tuning_keeps_the_size_and_outlives_its_source(finished, people, tmp_path):
    source = shutil.copy(finished / "model.safetensors", tmp_path / "base.safetensors")
    words = ("train", "--from", source, "--config", "cpu", "--data", people, "--out", tmp_path / "run")
    words += ("train.steps=1", "threads=1", "search.max_params=10")
    assert cli(*words, "model.width=2").refused("model.width")
    assert "search.max_params has no effect" in cli(*words).err
    assert read_json(tmp_path / "run/arch.json")["input"] == [64, 32]
    source.unlink()
    assert "already finished" in cli(*words).err
    (tmp_path / "run/metrics.json").unlink()
    assert cli(*words).status == 0


def test_a_configs_paths_may_lie_beside_it(tmp_path):
    for name in ("crops", "mine.json", "osnet"):
        (tmp_path / name).touch()
    (tmp_path / "a.yaml").write_text("data: {sources: [crops, elsewhere]}\ntrain.arch: mine.json")
    (tmp_path / "b.yaml").write_text("train: {arch: osnet}")
    config = load_config(tmp_path / "a.yaml", {"loss.teacher": tmp_path})
    assert config.data.sources == (str(tmp_path / "crops"), "elsewhere")
    assert (config.train.arch, config.loss.teacher) == (str(tmp_path / "mine.json"), str(tmp_path))
    assert load_config(tmp_path / "b.yaml").train.arch == "osnet"
    (tmp_path / "c.yaml").write_text("loss: {teacher: 'osnet#osnet_x0_25'}")
    assert load_config(tmp_path / "c.yaml").loss.teacher == f"{tmp_path / 'osnet'}#osnet_x0_25"


def test_numbers_are_decimal():
    assert load_config("cpu", parse_overrides(["search.epochs=010"])).search.epochs == 10
    for minutes in ("1:30", "1:30.5"):
        with pytest.raises(InputError, match=r"train\.minutes"):
            load_config("cpu", parse_overrides([f"train.minutes={minutes}"]))
