"""Exports as their clients use them."""

import io
import json
import re
import runpy
import shutil
import zipfile

import cv2
import numpy as np
import onnx
import onnxruntime
import pytest
import torch
import torchvision
from support import ROOT, SIZE, STORED, arch_of, cli, images, network_of
from torchvision.transforms.functional import normalize

from reid_nas import Embedder, InputError, export_model, load_network
from reid_nas.export.graphs import to_onnx, to_pt2
from reid_nas.models.file import save_model
from reid_nas.models.operations import OPERATIONS
from reid_nas.models.weights_io import load_exactly

RUN, PEOPLE = STORED / "v1/finished", STORED / "v1/people"
PATHS = sorted(PEOPLE.glob("query/*"))


def as_clients_feed(size=SIZE):
    crops = [cv2.resize(cv2.imread(str(path)), size[::-1]) for path in PATHS]
    rgb01 = cv2.dnn.blobFromImages(crops, 1 / 255, swapRB=True)
    normalised = normalize(torch.from_numpy(rgb01), [0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
    return {
        "normalised": normalised.numpy(),
        "centred": 2 * rgb01 - 1,
        "rgb01": rgb01,
        "bgr255": cv2.dnn.blobFromImages(crops),
    }


def run_onnx(path, batch):
    return onnxruntime.InferenceSession(path).run(None, {"images": batch})[0]


def metadata_of(path):
    return {entry.key: entry.value for entry in onnx.load(path).metadata_props}


@pytest.fixture(scope="module")
def wanted():
    return load_network(RUN)(torch.from_numpy(as_clients_feed()["normalised"])).detach().numpy()


def test_a_file_takes_the_input_that_it_records(wanted, tmp_path):
    source = RUN / "model.onnx"
    for kind in ("bgr255", "centred", "rgb01", "normalised"):  # each is made from the one before
        out, fed = tmp_path / f"{kind}.onnx", as_clients_feed()[kind]
        assert cli("export", source, "--out", out, "--input", kind).status == 0
        onnx.checker.check_model(out, full_check=True)
        net = cv2.dnn.readNetFromONNX(str(out))
        net.setInput(fed)
        for found in (run_onnx(out, fed), net.forward(), Embedder.load(out)(PATHS)):
            np.testing.assert_allclose(found, wanted, atol=2e-3)

        metadata = metadata_of(out)
        said = json.loads(metadata["preprocessing"])
        assert onnx.load(out).ir_version == 8  # the source has 10, which ONNX Runtime 1.16 refuses
        assert ("stride" in metadata) == (kind != "rgb01")
        pixels = as_clients_feed()["rgb01"][:, ["RGB".index(colour) for colour in said["channels"]]]
        assert said["input"] == kind
        np.testing.assert_allclose(normalize(torch.tensor(pixels), said["mean"], said["std"]), fed, atol=1e-4)
        source = out


def test_weights_whose_products_would_be_subnormal_are_neither_exported_nor_loaded():
    model = torch.nn.Sequential(torch.nn.Conv2d(3, 3, 1, bias=False), torch.nn.Flatten()).eval()
    model[0].weight.data = torch.diag(torch.tensor([1e-40, -1e-25, 1e-9])).view(3, 3, 1, 1)
    batch = torch.ones(1, 3, *SIZE)
    exported = run_onnx(to_onnx(model, batch, {}), batch.numpy())
    load_exactly(model, model.state_dict(), "itself")
    for features in (exported, model(batch).detach().numpy()):
        np.testing.assert_allclose(features.reshape(3, -1)[:, 0], [0, 0, 1e-9], rtol=1e-5, atol=0)


def in_any_light(size):
    """RGB in [0, 1]: as it is, in haze, in fog, at night and flat. The values are not whole bytes."""
    plain = torch.from_numpy(as_clients_feed(size)["rgb01"])
    return torch.cat([plain, 0.25 * plain + 120 / 255, 0.1 * plain + 0.5, 0.05 * plain, 0 * plain + 0.55])


def test_a_runs_files_give_each_tracker_the_networks_features_in_any_light(finished):
    rgb01 = in_any_light(SIZE)
    normalised = normalize(rgb01, [0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
    network = load_network(finished)
    for name, batch, seen in (
        ("model.onnx", normalised, normalised),  # as boxmot feeds it
        ("model.onnx", normalised.half().float(), normalised.half().float()),
        ("ultralytics.onnx", rgb01, normalised),
    ):
        np.testing.assert_allclose(
            run_onnx(finished / name, batch.numpy()), network(seen).detach(), atol=2e-3
        )
        assert onnx.load(finished / name).ir_version == 8
    assert "stride" not in metadata_of(finished / "ultralytics.onnx")
    with pytest.raises(ValueError, match=r"ultralytics\.onnx.*--input rgb01"):
        int(metadata_of(finished / "model.onnx")["stride"])  # as Ultralytics does when it opens a file


def test_an_older_file_that_guessed_the_scale_no_longer_does(tmp_path):
    run = shutil.copytree(STORED / "v3/finished", tmp_path / "run")
    embed = Embedder.load(run / "model.onnx")
    rgb01 = in_any_light(embed.size)
    normalised = normalize(rgb01, [0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
    wanted = load_network(run)(normalised).detach().numpy()
    assert not np.allclose(run_onnx(run / "model.onnx", normalised.numpy()), wanted, atol=2e-3)
    np.testing.assert_allclose(embed.embed_batch(normalised), wanted, atol=2e-3)
    words = ("export", run / "model.onnx", "--out", run / "ultralytics.onnx", "--input")
    assert cli(*words, "rgb01").status == 0 and cli(*words, "bgr255").refused("own files")
    np.testing.assert_allclose(run_onnx(run / "ultralytics.onnx", rgb01.numpy()), wanted, atol=2e-3)


def test_opencv_runs_a_hard_channel_gate():
    gate = torchvision.ops.SqueezeExcitation(3, 2, scale_activation=torch.nn.Hardsigmoid)
    model, x = torch.nn.Sequential(gate, torch.nn.Flatten()), images(2, (4, 4))
    net = cv2.dnn.readNetFromONNX(np.frombuffer(to_onnx(model, x[:1], {}), np.uint8))
    net.setInput(x.numpy())
    np.testing.assert_allclose(net.forward(), model(x).detach(), atol=1e-5)


def test_only_an_untouched_export_is_replaced(tmp_path):
    out = tmp_path / "a.json"
    assert cli("export", RUN, "--out", out).status == cli("export", RUN, "--out", out).status == 0
    out.write_text(edited := out.read_text() + " ")
    assert cli("export", RUN, "--out", out).refused(out, "--overwrite") and out.read_text() == edited
    assert cli("export", RUN, "--out", out, "--overwrite").status == 0 and out.read_text() != edited
    run = shutil.copytree(RUN, tmp_path / "run")
    assert cli("export", run, "--out", run / "metrics.json", "--overwrite").refused("own files")


def test_8_bits_keep_the_input_of_their_source(wanted, tmp_path):
    export_model(RUN / "model.onnx", tmp_path / "bgr.onnx", input="bgr255")
    small = tmp_path / "small.onnx"
    result = export_model(tmp_path / "bgr.onnx", small, int8=True, data=PEOPLE)
    assert (result["input"], result["timing"]["precision"], onnx.load(small).ir_version) == (
        "bgr255",
        "int8",
        8,
    )
    table = cli("evaluate", tmp_path / "bgr.onnx", small, "--data", PEOPLE).out
    assert "bgr.onnx is for 1 image in fp32" in table and "small.onnx is for 1 image in int8" in table
    for found in (run_onnx(small, as_clients_feed()["bgr255"]), Embedder.load(small)(PATHS)):
        assert torch.cosine_similarity(torch.tensor(found), torch.tensor(wanted)).median() > 0.99
    assert small.stat().st_size < (RUN / "model.onnx").stat().st_size  # though its layers are tiny
    assert cli("export", small, "--out", tmp_path / "m.onnx", "--int8", "--data", PEOPLE).refused("already")


def test_a_network_exports_for_its_clients_and_in_under_half_the_room(tmp_path):
    head = {"channels": 128, "stripes": 4, "features": 256}  # most of the weights are the projection's
    network = network_of(
        arch_of({"operation": "switch", "experts": ["pointwise", "residual"]}, width=32, head=head)
    )
    network.levels = (51200, 52223)
    save_model(network, tmp_path / "m.safetensors")
    full, small = tmp_path / "full.onnx", tmp_path / "small.onnx"
    export_model(tmp_path / "m.safetensors", full, input="rgb01")
    fed = as_clients_feed()
    features = network(torch.from_numpy(fed["normalised"])).detach()
    np.testing.assert_allclose(run_onnx(full, fed["rgb01"]), features, atol=2e-3)
    (route,) = [node for node in onnx.load(full).graph.node if node.op_type == "ArgMax"]
    assert onnx.helper.get_node_attr_value(route, "keepdims") == 1  # the only form that OpenCV 4 gets right
    assert export_model(full, small, int8=True, data=PEOPLE)["cosine"] > 0.99
    assert Embedder.load(small).levels == (51200, 52223)
    assert small.stat().st_size < 0.4 * full.stat().st_size


def test_requests_that_cannot_be_met_are_refused(tmp_path):
    run = shutil.copytree(RUN, tmp_path / "run")
    for name in ("model.onnx", "Model.onnx", "int8.onnx"):  # some file systems ignore case
        assert cli("export", run, "--out", run / name, "--input", "rgb01", "--overwrite").refused("own files")
    assert cli("export", run, "--out", run / "m.pt2", "--input", "rgb01").refused(".onnx", "--input")
    assert cli("export", run / "model.onnx", "--out", run / "m.pt2").refused(".safetensors")
    assert cli("export", run, "--out", run / "m.onnx", "data.height=256").refused("records its input size")
    assert cli("export", run, "--out", run / "m.pt2", "latency.batch=4").refused(".onnx", "latency")
    assert cli("export", run, "--out", run / "m.onnx", "--data", PEOPLE).refused("--int8")
    with pytest.raises(InputError, match="rgb01, rgb255, bgr255"):
        export_model(run, run / "m.onnx", input="rgb")


def test_a_pt2_belongs_to_no_machine():
    network = network_of(arch_of({"operation": "switch", "attention": "self_attention"}))
    content = to_pt2(network, images(1), {})
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        stored = b"".join(archive.read(name) for name in archive.namelist())
    assert not any(str(path).encode() in stored for path in (ROOT, torch.__path__[0]))

    module, x = torch.export.load(io.BytesIO(content)).module(), images(5)
    features = network(x)
    torch.testing.assert_close(module(x), features, atol=1e-4, rtol=1e-4)
    # The meta device forgives some operands from the CPU, which a GPU would not.
    assert not [node for node in module.graph.nodes if "device" in node.kwargs]
    assert module.to("meta")(x.to("meta")).shape == features.shape


class Odd(torch.nn.Module):
    """A user's operation, with a weight and a constant of its own, a layer used twice, and dropout."""

    def __init__(self, inputs, outputs, norm):
        super().__init__()
        self.widen = torch.nn.Conv2d(inputs, outputs, 3, padding="same", padding_mode="reflect")
        self.mix = torch.nn.Sequential(torch.nn.Conv2d(outputs, outputs, 1), norm(outputs))
        self.gain = torch.nn.Parameter(torch.ones(outputs, 1, 1))
        self.register_buffer("shift", torch.full((1,), 0.3))

    def forward(self, x):
        x = self.mix[0](self.mix(self.widen(x)))
        x = x.reshape(x.shape[0] * 2, -1, *x.shape[2:]).flip(1).reshape(x.shape)
        x[:, :2] = 1 - x[:, 2:4]
        ramp = torch.arange(x.shape[3], device=x.device) / 8
        return torch.nn.functional.dropout(x, self.rate, self.training) * self.gain + self.shift + ramp

    rate = 0.0


def test_code_runs_and_learns_as_its_source_does(tmp_path, monkeypatch):
    monkeypatch.setitem(OPERATIONS, "odd", Odd)
    cells = (
        {"operation": "odd", "attention": "self_attention"},
        {"operation": "multi_scale", "outer": "instance"},
    )
    save_model(network_of(arch_of(*cells, head={"stripes": 2})), source := tmp_path / "m.safetensors")
    assert cli("export", source, "--out", tmp_path / "net.py").status == 0
    text = (tmp_path / "net.py").read_text()
    assert set(re.findall(r"^(?:from|import) (\w+)", text, re.M)) == {"pathlib", "torch", "safetensors"}
    assert "class SelfAttention(" in text and "training=self.training" in text
    networks, x = (runpy.run_path(tmp_path / "net.py")["load"](), load_network(source)), images(6)
    for network in networks:  # a step moves shared weights and statistics alike in both
        network.requires_grad_().train()(x).sin().mean().backward()
        assert all(weight.grad is not None for weight in network.parameters())
        torch.optim.SGD(network.parameters(), 0.1).step()
    torch.testing.assert_close(*(network.eval()(x[:5]) for network in networks), atol=1e-3, rtol=1e-3)
    assert networks[0].to("meta")(x.to("meta")).is_meta
    assert cli("export", source, "--out", tmp_path / "m.py", "--overwrite").refused("the model itself")


@pytest.mark.parametrize("name", ["switch", "blocks", "chained", "torchreid"])
def test_code_is_written_for_any_network(tmp_path, name):
    source = STORED / f"v2_more/{name}.safetensors"
    if name == "switch":
        save_model(network_of(arch_of({"operation": "switch"})), source := tmp_path / "m.safetensors")
    elif name == "blocks":
        stem = {"kind": "blocks", "backbone": "mobilenetv3_small_050", "channels": 16}
        stages = [
            {"channels": 8, "entry": "none", "cells": [{"operation": "skip", "block": "stride_1x2"}]},
            {"channels": 16, "entry": "none", "cells": [{"operation": "pointwise", "block": "keep"}]},
        ]
        save_model(network_of(arch_of(stem=stem, stages=stages)), source := tmp_path / "m.safetensors")
    x = images(3, export_model(source, tmp_path / "net.py")["size"])
    network = runpy.run_path(tmp_path / "net.py")["load"]()
    torch.testing.assert_close(network(x), load_network(source)(x), atol=1e-3, rtol=1e-3)
    network.train()(x).sin().sum().backward()
    assert all(weight.grad is not None for weight in network.parameters())
