"""What users stored must open in every later release, and what is not ours must not run or half load.

Never rewrite the files in stored/. A new format version gets a new folder.
"""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from support import STORED, cli, read_json, same_weights

from reid_nas import Embedder, describe_config, load_network
from reid_nas.arch import load_architecture
from reid_nas.config_files import load_config
from reid_nas.run_folder import RunFolder
from reid_nas.training.checkpoints import Checkpoints

V1, V2, MORE, V3, V3_MORE = (STORED / name for name in ("v1", "v2", "v2_more", "v3", "v3_more"))
V4 = STORED / "v4"
PEOPLE = ("--data", V1 / "people")
pytestmark = pytest.mark.usefixtures("untimed")


def copied(folder, tmp_path):
    return shutil.copytree(folder, tmp_path / "run")


def comparable_weights(path):
    """A bias in front of a BatchNorm has only rounding for a gradient, which differs between processors."""
    return {key: value for key, value in load_file(path).items() if value.ndim > 1 or key == "choices.logits"}


def holds(whole, part):
    if isinstance(part, dict):
        return all(key == "version" or holds(whole[key], value) for key, value in part.items())
    if isinstance(part, list):
        return len(whole) == len(part) and all(map(holds, whole, part))
    return whole == part


@pytest.mark.parametrize("model", ["model.safetensors", "model.onnx"])
def test_version_1_models_give_their_features(model):
    saved = np.load(V1 / "embedded.npz")
    found = Embedder.load(V1 / "finished" / model)([V1 / path for path in saved["paths"]])
    np.testing.assert_allclose(found, saved["features"], atol=2e-3)


def test_version_1_embeddings_are_a_gallery():
    query = str(np.load(V1 / "embedded.npz")["paths"][2])
    assert (
        cli("query", V1 / "finished", V1 / query, "--gallery", V1 / "embedded.npz", "--json").json()[
            "matches"
        ][0]["path"]
        == query
    )


@pytest.mark.parametrize("path", sorted(STORED.rglob("arch.json")), ids=lambda p: str(p.relative_to(STORED)))
def test_every_architecture_opens_whole(path):
    assert holds(load_architecture(str(path)).model_dump(mode="json"), read_json(path))


@pytest.mark.parametrize(
    "path", sorted(STORED.rglob("config.yaml")), ids=lambda p: str(p.relative_to(STORED))
)
def test_every_config_keeps_the_values_of_the_keys_that_remain(path):
    stored, config = yaml.safe_load(path.read_text()), load_config(path)
    found = config.model_dump(mode="json") | {"search": config.search.model_dump(mode="json")}
    for section in ("data", "init", "augment", "loss", "search", "train", "evaluation"):
        kept = {
            k: v for k, v in stored[section].items() if k in found[section] and v != "auto" and k != "sources"
        }
        assert holds(found[section], kept) and len(kept) > 0.7 * len(stored[section])
    if (plan := path.with_name("plan.json")).exists() and stored["version"] == 2:
        assert found["augment"] == read_json(plan)["train"]["augment"] | {"cameras": 0, "warp": 0}


@pytest.mark.parametrize(
    ("text", "wanted"),
    [
        ("search: {fixed_lmda: true}", {"search.lmda_decay_step": -1}),
        ("search: {lmda_decay_step: auto, strategy: auto}", {"search.lmda_decay_step": None}),
        ("augment: {erase: auto}\ntrain: {minutes: 16}", {"augment.erase": 0.4}),
        ("model: {space: auto}", {"model.space": "cpu"}),
        ("train: {backbone: resnet50}", {"model.backbone": "resnet50", "train.arch": "backbone"}),
        ("train.backbone: vgg11\nmodel.part_branch: false", {"train.arch": "backbone_plain"}),
    ],
)
def test_an_earlier_config_file_means_what_it_did(tmp_path, caplog, text, wanted):
    (tmp_path / "c.yaml").write_text(text)
    keys = describe_config(tmp_path / "c.yaml")["keys"]
    assert {key: keys[key]["value"] for key in wanted} == wanted and not caplog.text


def test_removed_keys_and_open_shapes_are_named_and_the_rest_is_searched(tmp_path):
    (tmp_path / "space.yaml").write_text(
        "input: [[64, 32], [32, 32]]\nstem: {channels: [8, 16]}\ntowers: [1, 2]\nhead: {stripes: [2, 1]}\n"
        "stages: [{depth: [2, 1], cells: [{operation: [pointwise, skip]}]}, {depth: [0, 1], cells: [{}]}]"
    )
    (tmp_path / "c.yaml").write_text("base: survey\nmodel.space: space.yaml\nsearch: {trials: 8, steps: 1}")
    outcome = cli("search", "--config", tmp_path / "c.yaml", *PEOPLE, "--out", tmp_path / "run", "--json")
    assert list(outcome.json()["picks"]) == ["input", "stage1.cell1.operation", "stage1.cell2.operation"]
    assert "search.trials=8" in outcome.err and "first of each list" in outcome.err


@pytest.mark.parametrize(
    "folder",
    sorted(path.parent for path in STORED.rglob("run.json")),
    ids=lambda p: str(p.relative_to(STORED)),
)
def test_every_run_gives_its_report_and_its_row(folder, tmp_path):
    run = copied(folder, tmp_path)
    plugin = ("--plugin", V3_MORE / "tall.py") * folder.name.startswith("plugin")
    assert cli("report", run, *plugin).status == 0 and "</html>" in (run / "report.html").read_text("utf-8")
    results = [read_json(run / name) for name in ("metrics.json", "search.json") if (run / name).exists()]
    if results:
        assert cli("runs", run, "--json").json()["runs"][0]["params"] == results[0]["params"]


def test_a_version_1_run_folder_gives_its_report(tmp_path):
    run = shutil.copytree(V1 / "finished", tmp_path / "run")
    assert cli("report", run).status == 0
    page = (run / "report.html").read_text(encoding="utf-8")
    assert f"{100 * read_json(run / 'metrics.json')['mAP']:.1f}" in page and "Training curves" in page
    assert read_json(run / "compare.json")["verdict"] in page


def test_version_1_trials_are_kept_beside_those_of_a_new_comparison(tmp_path):
    run = copied(V1 / "finished", tmp_path)
    before = {path: path.read_bytes() for path in run.glob("trials/*/trial.json")}
    words = ("--random", 1, "--seeds", 1, "--json", "train.steps=1", f"data.sources={V1 / 'people'}")
    outcome = cli("compare", run, *words, "--without", "osnet", "--without", "osnet_ain")
    assert len(outcome.json()["searched"][0]["mAP"]) == 1
    assert before and all(path.read_bytes() == content for path, content in before.items())


@pytest.mark.parametrize("with_config", [True, False])
@pytest.mark.parametrize(
    ("stopped", "ended"),
    [(V1 / "interrupted", V1 / "finished"), (MORE / "supernet_interrupted", MORE / "supernet_finished")],
    ids=["v1", "v2"],
)
def test_a_stopped_search_ends_as_it_would_have(stopped, ended, with_config, tmp_path):
    run = copied(stopped, tmp_path)
    outcome = cli("search", *("--config", run / "config.yaml") * with_config, *PEOPLE, "--out", run)
    assert outcome.status == 0 and "Resuming the search stage" in outcome.err, outcome.err
    found, wanted = (load_network(folder / "supernet.safetensors").state_dict() for folder in (run, ended))
    logits = "choices.logits"
    torch.testing.assert_close(found[logits], wanted[logits], atol=0.02, rtol=0)
    torch.testing.assert_close(
        found["trunk.stem.conv.weight"], wanted["trunk.stem.conv.weight"], atol=2e-3, rtol=0
    )


@pytest.mark.parametrize("name", ["whole", "chained", "torchreid"])
def test_version_2_models_on_backbones_give_their_features(name):
    saved = np.load(MORE / "features.npz")
    found = Embedder.load(MORE / f"{name}.safetensors")([MORE / path for path in saved["paths"]])
    np.testing.assert_allclose(found, saved[name], atol=2e-3)


@pytest.mark.parametrize(
    ("model", "camera", "key"),
    [
        ("finished/model.safetensors", None, "finished"),
        ("finished/model.onnx", None, "finished"),
        ("adapted.safetensors", "2", "adapted"),
    ],
)
def test_version_2_models_give_their_features(model, camera, key):
    saved = np.load(V2 / "features.npz")
    found = Embedder.load(V2 / model, camera=camera)([V2 / path for path in saved["paths"]])
    np.testing.assert_allclose(found, saved[key], atol=2e-3)


@pytest.mark.parametrize(
    "folder", [V2 / "finished", MORE / "trials_finished", MORE / "trials_interrupted"], ids=lambda p: p.name
)
def test_a_search_by_trials_gives_its_front_and_derives_with_its_weights(folder, tmp_path):
    run = copied(folder, tmp_path)
    scores = {path.parent: read_json(path)["validation"]["mAP"] for path in run.glob("trials/*/trial.json")}
    front = cli("front", run, "--json").json()["front"]
    assert front[-1]["val_mAP"] == max(scores.values())
    assert all(scores[Path(one["arch"]).parent] == one["val_mAP"] for one in front)
    limit = f"search.max_latency_ms={front[0]['latency_ms']}"
    assert cli("derive", run, "--out", tmp_path / "a.json", limit).status == 0
    trial = Path(front[0]["arch"]).parent
    assert load_architecture(str(tmp_path / "a.json")) == load_architecture(str(trial))
    assert same_weights(tmp_path / "a.safetensors", trial / "model.safetensors")


@pytest.mark.parametrize("name", ["supernet_finished", "trials_finished", "trials_interrupted"])
def test_a_version_2_search_goes_on_to_its_training_and_a_comparison(name, tmp_path):
    run = copied(MORE / name, tmp_path)
    metrics = cli("run", *PEOPLE, "--out", run, "--json").json()
    assert metrics["train"]["steps"] == 6
    if (MORE / name / "arch.json").exists():
        assert holds(read_json(run / "arch.json"), read_json(MORE / name / "arch.json"))
    words = ("--random", 1, "--seeds", 1, "--without", "osnet", "--without", "osnet_ain", "train.steps=1")
    compared = cli("compare", run, *words, "--json").json()
    assert compared["searched"][0]["params"] == metrics["params"]
    if name.startswith("trials"):  # its network is no path of the space, so the rivals are scaled to it
        assert compared["random"][0]["macs"] == pytest.approx(metrics["macs"], rel=0.5)


def test_a_version_2_supernet_derives_within_another_limit(tmp_path):
    run = copied(MORE / "supernet_finished", tmp_path)
    assert (
        cli("derive", run, "--out", tmp_path / "a.json", "search.max_params=400", "--json").json()["params"]
        == 400
    )
    assert load_architecture(str(tmp_path / "a.json")).input == (64, 32)


@pytest.mark.parametrize(
    "folder",
    [V1 / "finished", V2 / "finished", V3 / "finished", V4 / "finished"],
    ids=["v1", "v2", "v3", "v4"],
)
def test_a_finished_run_is_printed_and_keeps_its_config(folder, tmp_path):
    run = copied(folder, tmp_path)
    assert (
        cli("run", *PEOPLE, "--out", run, "--json").json()["mAP"] == read_json(folder / "metrics.json")["mAP"]
    )
    assert (run / "config.yaml").read_bytes() == (folder / "config.yaml").read_bytes()


@pytest.mark.parametrize("way", ["config", "arch", "plain"])
@pytest.mark.parametrize(
    ("stopped", "ended"),
    [
        (V2 / "interrupted", V2 / "resumed.safetensors"),
        (MORE / "whole_interrupted", MORE / "whole.safetensors"),
    ],
    ids=["scratch", "backbone"],
)
def test_a_stopped_training_ends_as_it_would_have(stopped, ended, way, tmp_path):
    run = copied(stopped, tmp_path)
    words = {
        "config": ("train", "--config", run / "config.yaml"),
        "arch": ("train", "--arch", run),
        "plain": ("train", "--arch", run / "arch.json"),
    }
    if way == "plain" and stopped.parent == MORE:
        words["plain"] = ("train", "--backbone", "test_efficientnet")
    assert cli("run", *PEOPLE, "--out", run).refused("another job")
    outcome = cli(*words[way], *PEOPLE, "--out", run)
    assert outcome.status == 0 and "Resuming the train stage" in outcome.err, outcome.err
    torch.testing.assert_close(load_file(run / "model.safetensors"), load_file(ended), atol=2e-3, rtol=0.02)


@pytest.mark.parametrize(
    ("model", "key"),
    [
        ("v3/finished/model.safetensors", "finished"),
        ("v3/finished/model.onnx", "finished"),
        ("v3_more/compress_finished", "compress"),
        ("v3_more/adapt_finished", "adapt"),
        ("v3_more/plugin_finished/model.onnx", "plugin"),
        ("v3_more/branches.safetensors", "branches"),
        ("v3_more/derived.safetensors", "derived"),
        ("v4/finished", "finished"),
        ("v4/finished/model.onnx", "finished"),
        ("v4/from_finished", "from_finished"),
        ("v4/switch.safetensors", "switch"),
        ("v4/instance.safetensors", "instance"),
    ],
)
def test_later_models_give_their_features(model, key):
    folder = STORED / Path(model).parts[0]
    saved = np.load(folder / "features.npz")
    found = Embedder.load(STORED / model)([folder / path for path in saved["paths"]])
    np.testing.assert_allclose(found, saved[key], atol=2e-3)


@pytest.mark.parametrize(
    ("name", "command", "written", "wanted"),
    [
        ("searching", "search", "supernet.safetensors", "finished/supernet.safetensors"),
        ("training", "run", "model.safetensors", "resumed.safetensors"),
    ],
)
def test_a_stopped_version_3_run_ends_as_it_would_have(name, command, written, wanted, tmp_path):
    run = copied(V3 / name, tmp_path)
    outcome = cli(command, *PEOPLE, "--out", run)
    assert outcome.status == 0 and "Resuming" in outcome.err, outcome.err
    found, stored = (comparable_weights(path) for path in (run / written, V3 / wanted))
    torch.testing.assert_close(found, stored, atol=5e-3, rtol=0.02)


def test_a_version_3_search_gives_its_front_and_derives(tmp_path):
    run = copied(V3 / "finished", tmp_path)
    quickest = cli("front", run, "--json").json()["front"][0]
    limit = f"search.max_latency_ms={quickest['latency_ms']}"
    assert cli("derive", run, "--out", tmp_path / "a.json", limit).status == 0
    assert load_architecture(str(tmp_path / "a.json")) == load_architecture(quickest["arch"])


ORIGINAL = V2 / "finished/model.safetensors"
COMPRESS = ("compress", ORIGINAL, "--speedup", 0.2)


@pytest.mark.parametrize(
    ("name", "command", "wanted"),
    [
        ("compress_training", COMPRESS, "compress_resumed.safetensors"),
        ("finetune_training", ("train", "--from", ORIGINAL), "finetune_resumed.safetensors"),
        ("plugin_training", ("run", "--plugin", V3_MORE / "tall.py"), "plugin_finished/model.safetensors"),
    ],
)
def test_a_stopped_version_3_job_ends_as_it_would_have(name, command, wanted, tmp_path, monkeypatch):
    monkeypatch.chdir(V3_MORE)
    run = copied(V3_MORE / name, tmp_path)
    outcome = cli(*command, *PEOPLE, "--out", run)
    assert outcome.status == 0 and "Resuming the train stage" in outcome.err, outcome.err
    found, stored = (load_file(path) for path in (run / "model.safetensors", V3_MORE / wanted))
    torch.testing.assert_close(found, stored, atol=5e-3, rtol=0.02)


def test_a_stopped_version_3_compression_finishes_its_search(tmp_path, monkeypatch):
    monkeypatch.chdir(V3_MORE)
    outcome = cli(*COMPRESS, *PEOPLE, "--out", copied(V3_MORE / "compress_searching", tmp_path), "--json")
    assert "Resuming the search stage" in outcome.err and "original" in outcome.json()


def test_a_version_3_derived_architecture_trains_on_from_its_weights(tmp_path):
    words = ("train.steps=1", "train.lr=1e-9", "train.batch_size=8", "--out", tmp_path)
    assert cli("train", "--arch", V3_MORE / "derived.json", *PEOPLE, *words).status == 0
    trained, stored = load_file(tmp_path / "model.safetensors"), load_file(V3_MORE / "derived.safetensors")
    torch.testing.assert_close(trained["trunk.stem.conv.weight"], stored["trunk.stem.conv.weight"])


@pytest.mark.parametrize(
    ("name", "command", "written"),
    [
        ("searching", ("search",), "finished/supernet.safetensors"),
        ("training", ("run",), "finished/model.safetensors"),
        ("from_searching", ("run", "--from", "switch.safetensors"), "from_finished/supernet.safetensors"),
    ],
)
def test_a_stopped_version_4_run_ends_as_it_would_have(name, command, written, tmp_path, monkeypatch):
    monkeypatch.chdir(V4)
    run = copied(V4 / name, tmp_path)
    outcome = cli(*command, *PEOPLE, "--out", run)
    assert outcome.status == 0 and "Resuming" in outcome.err, outcome.err
    found, stored = (comparable_weights(path) for path in (run / Path(written).name, V4 / written))
    torch.testing.assert_close(found, stored, atol=5e-3, rtol=0.02)


def rewritten(tmp_path, weights=None, **metadata):
    source = V1 / "finished/model.safetensors"
    with safe_open(source, "pt") as file:
        save_file(weights or load_file(source), tmp_path / "m.safetensors", file.metadata() | metadata)
    return tmp_path / "m.safetensors"


def refused(model, *words, options=()):
    return cli("evaluate", model, "--data", V1 / "people", *options).refused(*words)


def test_newer_formats_ask_for_an_upgrade(tmp_path):
    assert refused(rewritten(tmp_path, reid_nas_version="99"), "newer", "m.safetensors")
    (tmp_path / "a.json").write_text(json.dumps({"version": 99, "graph": []}))
    assert cli("train", "--arch", tmp_path / "a.json", "--out", tmp_path / "new").refused("newer", "a.json")
    run = shutil.copytree(V1 / "interrupted", tmp_path / "run")
    Checkpoints(RunFolder(run), "search").save({"version": 99})
    assert cli("search", "--config", run / "config.yaml", "--data", V1 / "people", "--out", run).refused(
        "newer"
    )


@pytest.mark.parametrize("name", ["model.safetensors", "model.onnx"])
def test_a_truncated_model_is_refused(tmp_path, name):
    (tmp_path / name).write_bytes((V1 / "finished" / name).read_bytes()[:-100])
    assert refused(tmp_path / name, "truncated", name)


def test_foreign_mismatched_and_oversized_models_are_refused(tmp_path):
    weights = load_file(V1 / "finished/model.safetensors")
    save_file(weights, tmp_path / "foreign.safetensors")
    assert refused(tmp_path / "foreign.safetensors", "not a reid-nas model")
    assert refused(
        rewritten(tmp_path, weights | {"stem.conv.weight": weights["stem.conv.weight"] / 0}), "not all finite"
    )
    del weights["stem.conv.weight"]
    assert refused(rewritten(tmp_path, weights), "stem.conv.weight is missing")
    huge = {"stages": [{"channels": 16_384, "cells": [{}] * 200}]}
    assert refused(rewritten(tmp_path, architecture=json.dumps(huge)), "limit")


def test_opening_a_checkpoint_runs_no_code(tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"state_dict": MakesAFolder()}, tmp_path / "m.pth")
    assert refused(tmp_path / "m.pth", "could run code", options=("--torchreid", "osnet_x0_25"))
    run = shutil.copytree(V1 / "interrupted", tmp_path / "run")
    shutil.copy(tmp_path / "m.pth", Checkpoints(RunFolder(run), "search").newest)
    assert cli("search", "--config", run / "config.yaml", "--data", V1 / "people", "--out", run).refused(
        "could run code"
    )
    assert not (tmp_path / "ran").exists()
