"""evaluate, embed, query, export and Embedder."""

import csv
import os
import shlex
import shutil
import subprocess
import sys

import cv2
import numpy as np
import onnx
import pytest
import torch
from PIL import Image
from scipy import stats
from support import ROOT, SIZE, STORED, cli, images, read_json
from torchvision.transforms import functional

from reid_nas import Embedder, InputError, RunError, evaluate, load_network
from reid_nas.config_files import load_config, save_config
from reid_nas.retrieval.metrics import Ranking
from reid_nas.retrieval.onnx_model import OnnxModel
from reid_nas.retrieval.paired import paired_difference, query_gains
from reid_nas.system import torchreid_parts as torchreid


@pytest.fixture
def paths(people):
    return sorted(people.glob("query/*"))


@pytest.mark.parametrize("model", ["", "model.safetensors", "model.onnx"])
def test_every_form_of_the_model_scores_as_the_run_did(finished, people, model):
    scores = cli("evaluate", finished / model, "--data", people, "--json").json()
    wanted = read_json(finished / "metrics.json")
    assert [scores[key] for key in ("rank1", "mAP", "mINP")] == pytest.approx(
        [wanted[k] for k in ("rank1", "mAP", "mINP")], abs=2e-3
    )


def test_several_models_share_one_split_and_one_table(finished, people, tmp_path):
    models, table = [finished, STORED / "v1/finished/model.onnx"], tmp_path / "table.csv"
    found = cli("evaluate", *models, "--data", people, "--csv", table, "--json").json()["models"]
    with table.open() as file:
        rows = list(csv.DictReader(file))
    for model, one, row in zip(models, found, rows, strict=True):
        alone = evaluate(model, people)
        assert one["model"] == row["model"] == str(model)
        assert (
            float(row["mAP_low"]) < one["mAP"] == float(row["mAP"]) == alone["mAP"] < float(row["mAP_high"])
        )
        assert one["latency_ms"] == float(row["latency_ms"]) > 0 < alone["latency_ms"]
    assert "difference" not in found[0] and rows[0]["difference"] == ""
    gap, (low, high) = found[1]["difference"].values()
    assert gap == pytest.approx(found[1]["mAP"] - found[0]["mAP"]) and low < gap < high
    assert [float(rows[1][f"difference{end}"]) for end in ("", "_low", "_high")] == [gap, low, high]
    assert found[0]["params"] == sum(weight.numel() for weight in load_network(finished).parameters())
    text = cli("evaluate", *models, "--data", people, "--csv", table).out
    assert f"{100 * found[1]['mAP']:.1f}" in text
    assert f"{100 * gap:+.1f} ({100 * low:+.1f} to {100 * high:+.1f})" in text
    table.write_text("mine")
    assert cli("evaluate", *models, "--data", people, "--csv", table).refused("--overwrite")


@pytest.mark.parametrize("people", [5, 200])
def test_the_paired_interval_is_students_over_people(people):
    random = np.random.default_rng(0)
    hardness, gains = random.uniform(0.2, 0.7, people), random.normal(0.03, 0.02, people)
    pids = np.repeat(np.arange(people), 10)  # a person's queries are alike, so they add no evidence

    def ranking(precisions):
        return Ranking(np.arange(len(pids)), *[precisions[pids]] * 4, len(pids))

    found = paired_difference(query_gains(ranking(hardness + gains), ranking(hardness)), pids)
    low, high = stats.ttest_rel(hardness + gains, hardness).confidence_interval()
    assert found["mAP"] == pytest.approx(gains.mean())
    assert found["mAP_interval"] == pytest.approx([low, high], abs=0.1 * (high - low))
    assert paired_difference(gains[pids], 0 * pids)["mAP_interval"] == [-1, 1]


def test_evaluate_and_export_time_what_they_are_asked_to_and_say_so(people, tmp_path):
    model, mark = STORED / "v1/finished/model.onnx", tmp_path / "used"
    device = shlex.join(["sh", "-c", f'touch {mark}; exec {sys.executable} "$@"', "sh"])
    for words in (("evaluate", model, "--data", people), ("export", model, "--out", tmp_path / "m.onnx")):
        timing = cli(*words, "--json", "--time-on", device, "latency.batch=4").json()["timing"]
        assert [timing[key] for key in ("batch", "threads", "precision")] == [4, 1, "fp32"]
        mark.unlink()  # the command was run
        assert "for 3 images in fp32 on 2 threads" in cli(*words, "latency.batch=3", "latency.threads=2").out
        assert cli(*words, "--time-on", tmp_path / "no_such_program").refused("--time-on")


def test_a_batch_is_halved_until_it_fits_in_memory():
    passes = []

    def forward(batch, room=5):
        passes.append(len(batch))
        if len(batch) > room:
            raise torch.OutOfMemoryError
        return batch.mean((2, 3))

    embed, x = Embedder(forward, SIZE, torch.device("cpu")), images(18)
    assert torch.equal(embed.embed_batch(x), x.mean((2, 3)))
    embed.embed_batch(x[:6])
    assert passes == [18, 9, 4, 4, 4, 4, 2, 4, 2]
    with pytest.raises(RunError, match="device=cpu"):
        Embedder(lambda batch: forward(batch, 0), SIZE, torch.device("cpu")).embed_batch(x)


def test_embed_keeps_a_file_that_is_not_its_own(finished, paths, tmp_path):
    np.savez(out := tmp_path / "g.npz", mine=1)
    words = ("embed", finished, paths[0], "--out", out)
    assert cli(*words).refused("--overwrite") and "mine" in np.load(out)
    assert cli(*words, "--overwrite").status == cli(*words).status == 0 and "features" in np.load(out)


def test_paths_and_arrays_in_either_channel_order_agree(finished, paths):
    embed, bgr = Embedder.load(finished), [cv2.imread(str(path)) for path in paths[:3]]
    wanted = embed(paths[:3])
    assert wanted.dtype == np.float32 and embed([]).shape == (0, wanted.shape[1])
    for found in (
        embed(bgr, bgr=True),
        embed(np.stack(bgr)[..., ::-1]),
        np.concatenate([embed(path) for path in paths[:3]]),
    ):
        np.testing.assert_allclose(found, wanted, atol=1e-4)
    assert not np.allclose(embed(bgr), wanted, atol=1e-2)
    with pytest.raises(InputError, match="uint8"):
        embed([bgr[0] / 255])


def test_batches_on_several_threads_keep_their_order_and_the_thread_count(finished, paths):
    embed = Embedder.load(finished)
    wanted = embed(paths)
    torch.set_num_threads(2)
    np.testing.assert_allclose(embed(paths, batch_size=1), wanted, atol=1e-4)
    assert torch.get_num_threads() == 2


def test_embed_then_query(finished, people, paths, tmp_path):
    odd = shutil.copy(paths[0], tmp_path / "id=7.jpg")
    assert (
        cli("embed", finished, people / "query", odd, "--out", tmp_path / "g.npz", "--batch-size", 5).status
        == 0
    )
    saved = np.load(tmp_path / "g.npz")
    assert saved["paths"].tolist() == [*map(str, paths), str(odd)]
    np.testing.assert_allclose(saved["features"][:-1], Embedder.load(finished)(paths), atol=1e-4)
    unit = saved["features"][:-1] / np.linalg.norm(saved["features"][:-1], axis=1, keepdims=True)
    wanted = np.sort(1 - unit @ unit[3])[:12]
    found = cli(
        "query",
        finished,
        paths[3],
        "--gallery",
        people / "query",
        "--top",
        12,
        "--sheet",
        tmp_path / "s.png",
        "--json",
    )
    assert [match["distance"] for match in found.json()["matches"]] == pytest.approx(wanted, abs=1e-4)
    assert Image.open(tmp_path / "s.png").size == (11 * 104, 2 * 220)
    assert str(paths[3]) in cli("query", finished, paths[3], "--gallery", tmp_path / "g.npz", "--top", 1).out


def test_a_checkpoint_from_torchreids_engine_embeds_as_torchreid_does(paths, people, tmp_path):
    model = torchreid.models.build_model("osnet_x0_25", 7, pretrained=False)
    model(images(8))
    state = {
        "state_dict": torch.nn.DataParallel(model.eval()).state_dict(),
        "epoch": 1,
        "rank1": np.float32(0.5),
    }
    torchreid.utils.save_checkpoint(state, str(tmp_path))
    checkpoint = tmp_path / "model.pth.tar-1"
    batch = functional.normalize(
        functional.to_tensor(Image.open(paths[0])), [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
    )
    found = Embedder.load(checkpoint, torchreid="osnet_x0_25", size=(128, 64))(paths[0])
    np.testing.assert_allclose(found, model(batch[None]).detach(), atol=1e-4)
    words = (
        "evaluate",
        checkpoint,
        "--data",
        people,
        "data.height=64",
        "data.width=32",
    )
    assert cli(*words).status == 0 and cli(*words, "--torchreid", "osnet_x0_5").refused("do not match")


def test_the_onnx_file_is_folded_and_describes_itself(finished):
    model = onnx.load(finished / "model.onnx")
    onnx.checker.check_model(model, full_check=True)
    assert {"architecture", "preprocessing"} <= {entry.key for entry in model.metadata_props}
    convolved = {node.output[0] for node in model.graph.node if node.op_type == "Conv"}
    assert not any(
        node.op_type == "BatchNormalization" and node.input[0] in convolved for node in model.graph.node
    )
    assert str(ROOT).encode() not in (finished / "model.onnx").read_bytes()


def test_exports_by_suffix(finished, tmp_path):
    assert "Latency" in cli("export", finished, "--out", tmp_path / "m.pt2").out
    x = images(5)
    torch.testing.assert_close(
        torch.export.load(tmp_path / "m.pt2").module()(x), load_network(finished)(x), atol=1e-3, rtol=1e-3
    )
    assert cli("export", finished / "model.onnx", "--out", tmp_path / "a.json").status == 0
    assert read_json(tmp_path / "a.json") == read_json(finished / "arch.json")
    assert cli("export", finished, "--out", tmp_path / "m.tflite").refused(".onnx", ".pt2", ".json")
    assert cli("export", finished, "--out", tmp_path / "m.onnx", "--int8").refused("--data")


def test_int8_keeps_the_features(finished, people, paths, tmp_path):
    assert (
        "times the speed"
        in cli("export", finished, "--out", tmp_path / "m.onnx", "--int8", "--data", people).out
    )
    assert any(
        weight.data_type == onnx.TensorProto.INT8
        for weight in onnx.load(tmp_path / "m.onnx").graph.initializer
    )
    small, full = (torch.from_numpy(Embedder.load(model)(paths)) for model in (tmp_path / "m.onnx", finished))
    assert (
        torch.cosine_similarity(small, full).median() > 0.99
    )  # rounding may send a rare image to another expert


def test_a_wrong_export_is_not_written(finished, tmp_path, monkeypatch):
    monkeypatch.setattr("reid_nas.export.writer.to_onnx", lambda *_: (finished / "model.onnx").read_bytes())
    monkeypatch.setattr(OnnxModel, "__call__", lambda _, batch: 1.01 * load_network(finished)(batch))
    outcome = cli("export", finished, "--out", tmp_path / "m.onnx")
    assert outcome.status == 1 and "differs" in outcome.err and not list(tmp_path.iterdir())


def test_opencv_runs_the_onnx_file(finished):
    net, x = cv2.dnn.readNetFromONNX(str(finished / "model.onnx")), images(3, SIZE)
    net.setInput(x.numpy())
    np.testing.assert_allclose(net.forward(), load_network(finished)(x).detach(), atol=2e-3)


def test_importing_the_library_changes_no_process_wide_setting_but_telemetry():
    program = """
import os, signal, logging, torch, cv2
def settings():
    return (torch.get_num_threads(), cv2.getNumThreads(), torch.get_rng_state().tolist(),
            torch.backends.cudnn.benchmark,
            signal.getsignal(signal.SIGTERM), list(logging.root.handlers), os.environ.get("OMP_NUM_THREADS"))
before = settings()
from reid_nas import *
import reid_nas.jobs.run
assert settings() == before and os.environ["ORT_DISABLE_TELEMETRY"] == "1"
"""
    environment = {key: value for key, value in os.environ.items() if key != "ORT_DISABLE_TELEMETRY"}
    assert subprocess.run([sys.executable, "-c", program], env=environment).returncode == 0


def test_evaluate_knows_the_runs_data_by_any_name_and_that_it_was_trained_on(own_run, people):
    config = own_run / "config.yaml"
    save_config(load_config(config, {"data.same_camera": True, "data.combine_all": True}), config)
    found = cli("evaluate", own_run, "--data", people.parent, "--json").json()
    again = cli("evaluate", own_run, "--data", people, "--json", "data.same_camera=true").json()
    assert found | {"latency_ms": 0} == again | {"latency_ms": 0}
    assert any("trained on all" in warning for warning in found["warnings"])


def test_training_people_are_noticed_when_the_data_of_an_earlier_releases_run_has_moved(paths, tmp_path):
    run = shutil.copytree(STORED / "v1/finished", tmp_path / "run")  # it stored no hashes
    trained, tested = ["path,pid,camid,split"], ["path,pid,camid,split"]
    for path in paths:
        pid, camera = path.name[:4], path.name[6]
        trained.append(f"gone/{path.name},{pid},{camera},train")
        tested.append(f"{path},{pid},{camera},{'query' if camera == '1' else 'gallery'}")
    (run / "split.csv").write_text("\n".join(trained))
    (tmp_path / "test.csv").write_text("\n".join(tested))
    warnings = evaluate(run / "model.onnx", tmp_path / "test.csv")["warnings"]
    assert any("trained on 8 of the tested people" in warning for warning in warnings)
