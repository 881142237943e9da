"""A run knows what made it: its job, its plugins' code, and the people that it trained on."""

import shutil
import sys
from types import SimpleNamespace

import pytest
from support import SMALL, TINY, arch_of, cli, interrupted, read_json

from reid_nas.config import Config
from reid_nas.jobs.measuring import Scores, map_regression_warnings
from reid_nas.models.operations import OPERATIONS

pytestmark = pytest.mark.usefixtures("untimed")
PLUGIN = """
import reid_nas
from torch import nn

def edited(inputs, outputs, norm):
    return nn.Sequential(nn.Conv2d(inputs, outputs, 1), {})

reid_nas.register_operation("edited", edited)
"""


def test_a_folder_refuses_another_job(people, tmp_path):
    arch_of({}).save(arch := tmp_path / "arch.json")
    words = ("--data", people, "--out", tmp_path / "run", *SMALL, "train.steps=1")
    assert cli("train", "--arch", arch, *words).status == 0
    assert read_json(tmp_path / "run/run.json")["job"] == "train"
    assert cli("run", *words, "search.max_latency_ms=0.1").refused("another job", "`train`")
    assert cli("adapt", tmp_path / "run", *words).refused("another job")


def test_an_edited_plugin_neither_continues_a_run_nor_exports_its_model(people, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def with_plugin(folder, layer):
        OPERATIONS.pop("edited", None), sys.modules.pop("edited_cells", None)
        monkeypatch.setattr(sys, "path", [place for place in sys.path if not place.startswith(str(tmp_path))])
        (tmp_path / folder).mkdir(exist_ok=True)
        (file := tmp_path / folder / "edited_cells.py").write_text(PLUGIN.format(layer))
        return "--plugin", file

    arch_of({"operation": "edited"}).save(arch := tmp_path / "arch.json")
    words = ("train", "--arch", arch, "--data", people, "--out", tmp_path / "run", *SMALL, "train.steps=3")
    assert interrupted((*words, *with_plugin("here", "nn.ReLU()")), "train", 1).status == 130
    assert cli(*words, *with_plugin("here", "nn.Tanh()")).refused("edited_cells", "code has changed")
    assert cli(*words, *with_plugin("moved", "nn.ReLU()")).status == 0
    export = ("export", tmp_path / "run", "--out", tmp_path / "copy.json")
    assert cli(*export, *with_plugin("here", "nn.Tanh()")).refused("plugin has changed")
    assert cli(*export, *with_plugin("here", "nn.ReLU(inplace=False)")).status == 0


def test_a_test_on_training_people_is_named_where_the_data_had_its_own_split(finished, people, tmp_path):
    rows = ["path,pid,camid"]
    for number, path in enumerate(sorted(people.glob("bounding_box_train/*"))):
        rows.append(f"{shutil.copy(path, tmp_path / f'{number}.jpg')},person {path.name[:4]},{path.name[6]}")
    (tmp_path / "known.csv").write_text("\n".join(rows))
    assert (
        "trained on 6 of the tested people" in cli("evaluate", finished, "--data", tmp_path / "known.csv").err
    )
    assert "trained on" not in cli("evaluate", finished, "--data", people).err


def test_a_loss_at_a_smaller_input_names_the_size(finished, people, tmp_path):
    words = ("--from", finished, "--data", people, "--out", tmp_path, "train.steps=1", "threads=1")
    last_line = cli("train", *words, "data.height=16", "data.width=8").out.splitlines()[-1]
    assert "mAP fell" in last_line and "16x8" in last_line and "train.lr" not in last_line


def test_the_first_line_names_the_device_and_the_preset(people, tmp_path):
    outcome = cli("search", "--data", people, "--out", tmp_path, *TINY, "search.steps=1")
    assert outcome.err.splitlines()[0] == "Running on the CPU with 1 thread, with the preset scratch."


def test_a_limit_is_not_swallowed_by_a_search_that_train_has_finished(people, tmp_path):
    words = ("--data", people, "--out", tmp_path, *TINY, "search.steps=1", "train.steps=1")
    assert cli("search", *words).status == cli("train", "--inherit", tmp_path, *words).status == 0
    assert cli("run", *words, "search.max_latency_ms=0.1").refused("search.max_latency_ms")


def test_a_lead_over_the_teacher_does_not_hide_a_fall_from_the_start():
    result, start, teacher = ({"site": {"mAP": score}} for score in (0.5, 0.7, 0.4))
    lead = {"dataset": "site", "mAP": 0.1}
    run = SimpleNamespace(config=Config())
    (warning,) = map_regression_warnings(Scores(result, start, teacher, lead, {}), lead, run, (128, 64))
    assert "mAP fell from 70.0 to 50.0" in warning
