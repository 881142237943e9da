"""What users stored must open in every later release, and what is not ours must not run or half load.

Never rewrite the files in stored/. A new format version gets a new folder.
"""

import json
import os
import shutil

import numpy as np
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from support import STORED, cli, read_json

from reid_nas import Embedder, load_network
from reid_nas.arch import load_architecture
from reid_nas.models.cost import count_macs
from reid_nas.nas.survey import read_survey
from reid_nas.run_folder import RunFolder
from reid_nas.training.checkpoints import Checkpoints

V1, V2 = STORED / "v1", STORED / "v2"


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


def test_a_version_1_architecture_opens_whole():
    found = load_architecture(str(V1 / "finished"), "architectures")
    assert found.model_dump(mode="json", exclude_unset=True) == read_json(V1 / "finished/arch.json")


def test_a_version_1_run_folder_gives_its_report(tmp_path):
    run = shutil.copytree(V1 / "finished", tmp_path / "run")
    assert cli("report", run).status == 0
    page = (run / "report.html").read_text(encoding="utf-8")
    assert f"{100 * read_json(run / 'metrics.json')['mAP']:.1f}" in page and "Training curves" in page
    assert read_json(run / "compare.json")["verdict"] in page


def test_version_1_trials_are_not_trained_again(tmp_path, monkeypatch):
    monkeypatch.setattr(
        "reid_nas.jobs.compare.latency_ms", count_macs
    )  # which spares an export for each rival
    run = shutil.copytree(V1 / "finished", tmp_path / "run")
    outcome = cli(
        "compare",
        run,
        "--random",
        1,
        "--seeds",
        1,
        "--json",
        "train.steps=1",
        f"data.sources={V1 / 'people'}",
    )
    assert outcome.json()["verdict"] == read_json(V1 / "finished/compare.json")["verdict"]
    assert "Training" not in outcome.err and "osnet has fewer features" in outcome.err


def test_a_version_1_checkpoint_and_config_resume(tmp_path):
    run = shutil.copytree(V1 / "interrupted", tmp_path / "run")
    outcome = cli("search", "--config", run / "config.yaml", "--data", V1 / "people", "--out", run)
    assert "at step 3" in outcome.err
    found, wanted = (
        load_file(folder / "supernet.safetensors")["choices.logits"] for folder in (run, V1 / "finished")
    )
    torch.testing.assert_close(found, wanted, atol=0.02, rtol=0)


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


def test_a_version_2_search_gives_its_front_its_survey_and_its_report(tmp_path):
    run = shutil.copytree(V2 / "finished", tmp_path / "run")
    best, arch = cli("front", run, "--json").json()["front"][-1], load_architecture(str(run), "architectures")
    assert best["val_mAP"] == read_json(run / "search.json")["val_mAP"]
    assert arch.model_dump(mode="json", exclude_unset=True) == read_json(run / "arch.json")
    assert arch in [row.arch for row in read_survey(str(run / "survey.jsonl"))]
    assert cli("report", run).status == 0
    assert f"{100 * read_json(run / 'metrics.json')['mAP']:.1f}" in (run / "report.html").read_text("utf-8")


def test_a_version_2_checkpoint_and_config_resume(tmp_path):
    run = shutil.copytree(V2 / "interrupted", tmp_path / "run")
    words = ("--config", run / "config.yaml", "--arch", run / "arch.json", "--data", V1 / "people")
    assert "at step 3" in cli("train", *words, "--out", run).err
    found, wanted = load_file(run / "model.safetensors"), load_file(V2 / "resumed.safetensors")
    torch.testing.assert_close(found, wanted, atol=0.02, rtol=0.02)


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


def test_a_state_dict_with_version_1_names_loads():
    network, stored = load_network(V1 / "finished"), load_file(V1 / "finished/model.safetensors")
    network.load_state_dict({key: 2 * value for key, value in stored.items()})
    assert torch.equal(network.trunk.stem.conv.weight, 2 * stored["stem.conv.weight"])
