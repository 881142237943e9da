"""Checkpoints that torchreid wrote."""

import pickle
import types

import numpy as np
import onnxruntime
import pytest
import torch
from support import STORED, cli, images
from torchvision.transforms.functional import normalize

from reid_nas import Embedder, InputError
from reid_nas.models.torchreid_zoo import make_portable
from reid_nas.models.weights_io import read_torch_file
from reid_nas.retrieval.embedder import embedder_of
from reid_nas.system.torchreid_parts import models


def built(name):
    return models.build_model(name, 3, pretrained=False, use_gpu=False).eval()


class Python2Pickler(pickle._Pickler):
    """Python 2 had one type for text and bytes."""

    def save_string(self, value):
        raw = value.encode() if isinstance(value, str) else value
        self.write(pickle.SHORT_BINSTRING + bytes([len(raw)]) + raw)

    dispatch = pickle._Pickler.dispatch | {str: save_string, bytes: save_string}


def test_a_python_2_checkpoint_opens(tmp_path):
    python2 = types.ModuleType("python2")
    python2.Pickler, python2.dump = Python2Pickler, pickle.dump
    saved = {"state_dict": {"weight": torch.randn(3)}, "rank1": np.float32(0.88)}
    torch.save(saved, tmp_path / "m.pth", python2, _use_new_zipfile_serialization=False)
    with pytest.raises(UnicodeDecodeError):
        torch.load(tmp_path / "m.pth", weights_only=False)
    found = read_torch_file(tmp_path / "m.pth")
    assert found["rank1"] == saved["rank1"]
    assert torch.equal(found["state_dict"]["weight"], saved["state_dict"]["weight"])


@pytest.mark.parametrize("name", ["pcb_p4", "pcb_p6", "mudeep"])
def test_models_that_flatten_their_maps_embed_as_in_torchreid(name):
    with torch.device("meta"):
        model = built(name)
    model.fc = model.classifier = torch.nn.Identity()  # MuDeep has 134 million weights there
    for part in model.to_empty(device="cpu").modules():
        if hasattr(part, "reset_parameters"):
            part.reset_parameters()
        else:
            for weight in part.parameters(recurse=False):
                weight.data.uniform_()
    size = (96, 64)
    x = images(2, size)
    wanted = model(x).detach()
    make_portable(model, name)
    found = embedder_of(model, size, torch.device("cpu")).embed_batch(x)
    torch.testing.assert_close(found, wanted, atol=1e-5, rtol=1e-3)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_hacnn_gets_its_own_size_and_leaves_the_cpu(tmp_path):
    model, x = built("hacnn"), images(2, (160, 64))
    for attention in (model.ha1, model.ha2, model.ha3):
        attention.hard_attn.fc.weight.data.normal_()  # so that regions move sideways too
    torch.save(model.state_dict(), tmp_path / "m.pth")
    embed = Embedder.load(tmp_path / "m.pth", torchreid="hacnn", device="cpu")
    torch.testing.assert_close(embed.embed_batch(x), model(x), atol=1e-5, rtol=1e-3)
    with pytest.raises(InputError, match=r"cannot take 256x128.*160x64"):
        Embedder.load(tmp_path / "m.pth", torchreid="hacnn", size=(256, 128))
    make_portable(model, "hacnn")
    assert model.transform_theta(torch.zeros(2, 2, device="meta"), 0).is_meta


def test_a_checkpoint_exports(tmp_path):
    model, checkpoint, out = built("squeezenet1_1"), tmp_path / "m.pth", tmp_path / "m.onnx"
    torch.save(model.state_dict(), checkpoint)
    words = ("export", checkpoint, "--torchreid", "squeezenet1_1", "--out")
    assert cli(*words, out, "--input", "rgb01", "data.height=96", "data.width=64").status == 0
    x = torch.rand(3, 3, 96, 64)
    wanted = model(normalize(x, [0.485, 0.456, 0.406], [0.229, 0.224, 0.225])).detach()
    found = onnxruntime.InferenceSession(out).run(None, {"images": x.numpy()})[0]
    np.testing.assert_allclose(found, wanted, atol=1e-4 * wanted.abs().max())

    paths = sorted(STORED.glob("v1/people/query/*"))
    features = Embedder.load(checkpoint, torchreid="squeezenet1_1", size=(96, 64))(paths)
    np.testing.assert_allclose(Embedder.load(out)(paths), features, atol=1e-4 * abs(features).max())
    assert cli(*words, tmp_path / "a.json").refused("no arch.json")
    assert cli("export", out, "--out", tmp_path / "a.json").refused("no arch.json")
