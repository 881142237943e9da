"""The default search on pretrained blocks: that it can decide, and that its limits hold."""

import shlex
import sys

import cv2
import numpy as np
import onnx
import pytest
import torch
import yaml
from support import BLOCKS, ROOT, TINY, arch_of, cli, interrupted, read_json
from torch import nn

from reid_nas import ImageSoftmaxNASEngine, register_operation
from reid_nas.export.latency import Timer

PLAINLY = ("model.backbone=test_efficientnet", "model.weights=none", *BLOCKS[2:], "report.images=false")
ONE_SIZE = ("data.height=32", "data.width=16")


def write_people(folder, picture):
    rng = np.random.default_rng(0)
    for person in range(12):
        (folder / str(person)).mkdir(parents=True)
        for shot in range(8):
            cv2.imwrite(
                str(folder / f"{person}/{shot}.png"), picture(person, rng).clip(0, 255).astype(np.uint8)
            )
    return folder


def searched(data, out, *words):
    return cli("search", "--data", data, "--out", out, *PLAINLY, *words, "--json").json()


def test_a_planted_operation_that_knows_the_person_is_found_in_the_default_space(
    untimed, tmp_path, monkeypatch
):
    people, codes = [torch.zeros(0)], torch.randn(12, 512)

    class Oracle(nn.Module):
        """Gives the code of each image's person. The images themselves are noise."""

        def __init__(self, inputs, outputs, norm):
            super().__init__()

        def forward(self, x):
            if not self.training:
                return torch.zeros_like(x)
            return codes[self.whose(), : x.shape[1], None, None].expand_as(x).clone()

        def whose(self):
            return people[0]

    class Decoy(Oracle):
        def whose(self):
            return torch.randint(12, people[0].shape)

    def telling_the_people(engine, batch, step=ImageSoftmaxNASEngine.forward_backward):
        people[0] = batch["pid"]
        return step(engine, batch)

    monkeypatch.setattr(ImageSoftmaxNASEngine, "forward_backward", telling_the_people)
    register_operation("decoy", Decoy), register_operation("oracle", Oracle)
    data = write_people(tmp_path / "noise", lambda _, rng: rng.uniform(0, 255, (32, 16, 3)))
    result = searched(data, tmp_path / "run", *ONE_SIZE, "search.steps=60", "data.validation=0")
    odds = [of for choice, of in result["probabilities"].items() if choice.endswith(".operation")]
    assert "oracle" in result["picks"].values() and max(of["oracle"] for of in odds) > 0.7
    assert max(of["decoy"] for of in odds) < 0.5


def test_a_harmful_first_candidate_is_turned_down(untimed, tmp_path):
    """People differ only in their overall colour, which instance normalisation takes out."""
    colours = np.random.default_rng(1).uniform(60, 200, (12, 3))
    data = write_people(tmp_path / "tinted", lambda person, rng: rng.normal(colours[person], 30, (32, 16, 3)))
    space = yaml.safe_load((ROOT / "configs/spaces/mobile.yaml").read_text())
    for stage in space["stages"][:2]:
        stage["cells"] = [{"operation": "skip", "norm": ["instance", "none"]}]
    (tmp_path / "space.yaml").write_text(yaml.dump(space))
    words = (f"model.space={tmp_path / 'space.yaml'}", "search.latency_weight=0", "search.steps=120")
    result = searched(data, tmp_path / "run", *ONE_SIZE, *words, "data.validation=0")
    norms = {choice: of for choice, of in result["probabilities"].items() if choice.endswith(".norm")}
    assert norms and all(
        result["picks"][choice] == "none" and of["none"] > 0.7 for choice, of in norms.items()
    )


def test_a_loose_limit_changes_nothing_and_a_longer_training_affords_more(untimed, people, tmp_path):
    arch_of({"operation": ["pointwise", "skip"]}, inputs=[[64, 32], [128, 64]]).save(
        space := tmp_path / "s.json"
    )

    def chosen_size(name, *words):
        words = ("--data", people, "--out", tmp_path / name, *BLOCKS, f"model.space={space}", *words)
        return cli("search", *words, "search.steps=1", "data.validation=0", "--json").json()["picks"]["input"]

    assert chosen_size("usual") == "64x32"
    assert chosen_size("loose", "search.max_params=5000000", "search.max_latency_ms=1000") == "64x32"
    assert chosen_size("long", "train.epochs=999") == chosen_size("asked", "search.max_cost=9") == "128x64"


def test_the_sizes_follow_landscape_crops(untimed, tmp_path):
    data = write_people(tmp_path / "cars", lambda _, rng: rng.uniform(0, 255, (32, 96, 3)))
    words = ("search", "--data", data, "--out", tmp_path / "run", *BLOCKS, "search.steps=3", "--json")
    assert interrupted(words, "search", 1).status == 130
    sizes = [tuple(map(int, size.split("x"))) for size in cli(*words).json()["probabilities"]["input"]]
    assert all(width >= 2 * height for height, width in sizes)


def test_the_length_of_the_training_bears_on_a_search(people, tmp_path, untimed):
    words = (*BLOCKS, "search.steps=1", "train.steps=24000")
    outcome = cli("search", "--data", people, "--out", tmp_path, *words)
    assert outcome.status == 0 and "no effect" not in outcome.err
    assert "max_cost: 5.0" in (tmp_path / "config.yaml").read_text()


def test_a_limit_is_timed_on_another_device_in_8_bits_and_the_run_leaves_that_file(
    people, tmp_path, monkeypatch
):
    """Every timing here is real, and none of them is asserted to be fast."""
    monkeypatch.setattr("reid_nas.export.writer._int8_cosine", lambda *_: 0.5)  # which `export` would refuse
    log, run = tmp_path / "calls.log", tmp_path / "run"
    device = shlex.join(["sh", "-c", f'echo called >> {log}; exec {sys.executable} "$0"'])
    setting = ("latency.int8=true", "latency.batch=3", "search.max_latency_ms=1000")
    words = (
        "run",
        "--data",
        people,
        "--out",
        run,
        *BLOCKS,
        *setting,
        "search.steps=2",
        "train.steps=20",
        "--json",
    )
    assert cli(*words, "--time-on", "false").status in (1, 2) and not run.exists()
    assert interrupted((*words, "--time-on", device), "train", 0).status == 130
    assert cli(*words).refused("--time-on")
    metrics, calls = cli(*words, "--time-on", device).json(), log.read_text()
    assert metrics["timing"].items() >= {"precision": "int8", "batch": 3, "threads": 1}.items()
    assert metrics["timing"] == read_json(run / "search.json")["timing"] and "called" in calls
    assert "DequantizeLinear" in {node.op_type for node in onnx.load(run / "int8.onnx").graph.node}
    scored = cli("evaluate", run / "int8.onnx", "--data", people, "--json").json()
    assert scored["mAP"] == pytest.approx(metrics["mAP"])
    plain, rounded = (
        cli("evaluate", run, "--data", people, "--json", f"latency.int8={int8}").json()
        for int8 in (False, True)
    )
    assert rounded["timing"]["precision"] == "int8" and rounded["thresholds"] != plain["thresholds"]
    assert str(log) not in (run / "config.yaml").read_text() + (run / "plan.json").read_text()

    again = ("front", run, "latency.int8=false", "latency.batch=1", "--json")
    assert cli(*again).refused("another device")
    front = cli(*again, "--time-on", sys.executable).json()
    assert front["scored_in"] == "int8"
    assert (front["timing"]["precision"], front["timing"]["batch"], log.read_text()) == ("fp32", 1, calls)
    stored = {path["name"]: path["latency_ms"] for path in read_json(run / "search.json")["paths"]}
    assert all(0 < one["latency_ms"] != stored[one["name"]] for one in front["front"])


def test_a_limit_that_the_export_misses_is_in_the_warnings_and_the_last_line(
    untimed, people, tmp_path, monkeypatch
):
    words = ("--data", people, "--out", tmp_path, *TINY, "search.steps=2", "train.steps=2")
    assert cli("search", *words, "search.max_latency_ms=5").status == 0
    monkeypatch.setattr(Timer, "latencies_ms", lambda _, graphs: [5.1] * len(graphs))
    assert "limit was missed" in cli("run", *words).out.splitlines()[-1]
    assert any("5.100 ms" in warning for warning in read_json(tmp_path / "metrics.json")["warnings"])
