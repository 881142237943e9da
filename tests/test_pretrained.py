import pytest
import timm
import torch
from safetensors.torch import load_file, save_file
from support import TINY, cli, images

from reid_nas.arch import load_architecture
from reid_nas.config import InitConfig
from reid_nas.models.initialise import new_network
from reid_nas.models.on_backbones import with_backbone


def saved(name, path):
    model = timm.create_model(name, zero_init_last=False)
    model(images(4))
    save_file(model.state_dict(), path)
    return model.eval()


@pytest.mark.parametrize("name", ["resnet18", "resnet50"])
def test_with_nothing_chosen_it_is_the_backbone(tmp_path, name):
    model, x = saved(name, tmp_path / "w.safetensors"), images(2)
    space = with_backbone(load_architecture("pretrained", "spaces"), name, (256, 128))
    network = new_network(
        space.derive(space.first_path()), 3, InitConfig(), 0, weights=str(tmp_path / "w.safetensors")
    )
    torch.testing.assert_close(
        network.eval().trunk(x, {})[0][0], model.forward_features(x), atol=1e-3, rtol=1e-3
    )


def test_it_searches_trains_and_exports_from_a_local_file(people, tmp_path):
    model = saved("resnet10t", tmp_path / "w.safetensors")
    words = (
        "run",
        "--config",
        "pretrained",
        "--data",
        people,
        "--out",
        tmp_path / "run",
        *TINY,
        "model.space=pretrained",
    )
    words += (f"model.weights={tmp_path / 'w.safetensors'}", "search.steps=2", "train.steps=2")
    assert cli(*words, "model.backbone=resnet50").refused("do not match")
    assert cli(*words, "model.backbone=resnet10t").status == 0 and (tmp_path / "run/model.onnx").exists()
    first = load_file(tmp_path / "run/model.safetensors")["trunk.stem.0.0.weight"]
    torch.testing.assert_close(first, model.conv1[0].weight, atol=0.01, rtol=0)
