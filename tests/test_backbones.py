"""Whole timm models, with random weights from a file, against timm itself."""

import pytest
import timm
import torch
from safetensors.torch import load_file, save_file
from support import BLOCKS, SMALL, STORED, cli, images, read_json, resolved, trainer_of, training_set

from reid_nas import Embedder, load_network
from reid_nas.arch import load_architecture
from reid_nas.config import InitConfig
from reid_nas.config_files import load_config
from reid_nas.export.writer import write_onnx
from reid_nas.models.initialise import new_network
from reid_nas.models.network import Network, derive
from reid_nas.preprocessing import IMAGENET_MEAN, IMAGENET_STD
from reid_nas.training.optimisers import lr_factor

SIZE = (128, 64)
FAMILIES = ["test_resnet", "test_convnext", "test_efficientnet", "mobilenetv3_small_050", "test_vit"]
pytestmark = pytest.mark.usefixtures("untimed")


def whole(name, size):
    overrides = {"model.backbone": name, "data.height": size[0], "data.width": size[1]}
    return resolved(load_config("backbone", overrides)).train.arch


def from_a_file(name, tmp_path, last_stride=2, size=SIZE):
    """timm's model at that size, and our network on the same weights."""
    source = timm.create_model(name)
    with torch.no_grad():
        for weight in source.parameters():
            weight.add_(0.02 * torch.randn_like(weight))
    save_file(source.state_dict(), file := tmp_path / "weights.safetensors")
    sized = {"img_size": size} if source.pretrained_cfg.get("fixed_input_size") else {}
    source = timm.create_model(name, pretrained=True, pretrained_cfg_overlay={"file": str(file)}, **sized)
    arch = whole(name, size)
    if last_stride:
        arch = arch.model_copy(update={"stem": arch.stem.model_copy(update={"last_stride": last_stride})})
    return source.eval(), new_network(arch, 20, InitConfig(), 0, weights=str(file))


@pytest.mark.parametrize(
    ("name", "size"),
    [
        *((name, SIZE) for name in FAMILIES),
        ("vit_small_patch14_dinov2", (112, 56)),
        ("maxvit_pico_rw_256", (256, 128)),
    ],
)
def test_the_maps_are_timms_for_its_own_mean_and_deviation(name, size, tmp_path):
    (source, network), pixels = from_a_file(name, tmp_path, size=size), torch.rand(2, 3, *size)

    def normalised(mean, std):
        return (pixels - torch.tensor(mean).view(3, 1, 1)) / torch.tensor(std).view(3, 1, 1)

    wanted = source.forward_features(normalised(source.pretrained_cfg["mean"], source.pretrained_cfg["std"]))
    found = network.eval().trunk(normalised(IMAGENET_MEAN, IMAGENET_STD), {})[0][0]
    if wanted.ndim == 3:  # tokens, without the class token
        wanted, found = wanted[:, source.num_prefix_tokens :], found.flatten(2).mT
    torch.testing.assert_close(found, wanted, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("name", FAMILIES)
def test_each_family_trains_and_exports(name, people, tmp_path):
    network, x = from_a_file(name, tmp_path, last_stride=None, size=(64, 32))[1], images(3)
    first = next(network.trunk.stem.parameters())
    before = first.detach().clone()
    trainer = trainer_of(network, training_set(people), "train.optimizer=adamw", "train.lr=0.001")
    trainer.take_step(1, 0.9, 0.9)
    assert not torch.equal(first, before) and network.trunk(x, {})[0][0].shape[2] > 64 // 32
    write_onnx(network.eval(), (64, 32), tmp_path / "model.onnx")
    found = Embedder.load(tmp_path / "model.onnx").embed_batch(x)
    torch.testing.assert_close(found, network(x), atol=2e-3, rtol=2e-3)


def test_a_backbone_is_frozen_at_first_and_then_learns_less_the_deeper_it_lies(people, tmp_path):
    network = from_a_file("test_vit", tmp_path, size=(64, 32))[1]
    words = ("train.optimizer=adamw", "train.weight_decay=0", "train.frozen=0.5", "train.momentum=0")
    words += ("train.beta2=0", "train.backbone_lr_ratio=0.1", "train.layer_decay=0.5")
    trainer, blocks = trainer_of(network, training_set(people), *words), network.trunk.stem.model.blocks
    watched = [network.classifier.weight, blocks[-1].mlp.fc1.weight, blocks[-2].mlp.fc1.weight]

    def moves(progress):
        """With no momentum, Adam moves each weight by its learning rate."""
        before = [weight.detach().clone() for weight in watched]
        trainer.take_step(1, progress, progress)
        return [
            float((w.detach() - b).abs().max()) / trainer.lr for w, b in zip(watched, before, strict=True)
        ]

    assert moves(0.4) == pytest.approx([1, 0, 0], abs=1e-3)
    head, last, earlier = moves(0.6)
    assert 0.049 < last / head < 0.101 and earlier / last == pytest.approx(0.5, rel=0.01)


def test_the_command_fine_tunes_a_file_by_the_published_recipe(people, tmp_path):
    source = from_a_file("test_resnet", tmp_path)[0]
    words = ("train", "--config", "bag_of_tricks", "--data", people, "--out", tmp_path / "run", *SMALL)
    words += (f"model.weights={tmp_path / 'weights.safetensors'}", "train.steps=2")
    assert cli(*words, "--backbone", "test_convnext").refused("do not match")
    assert cli(*words, "--backbone", "test_resnett").refused("test_resnet")
    assert cli(*words, "--backbone", "test_resnet").status == 0
    arch = read_json(tmp_path / "run/arch.json")
    assert arch["stem"]["last_stride"] == 1 and not arch["extra_heads"]
    kept = load_file(tmp_path / "run/model.safetensors")["trunk.stem.model.layer2.0.conv1.weight"]
    torch.testing.assert_close(kept, source.layer2[0].conv1.weight, atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("preset", "rates"),
    [
        ("bag_of_tricks", {4.9: 1.75e-4, 10: 3.5e-4, 39: 3.5e-4, 40: 3.5e-5, 70: 3.5e-6}),
        ("cdnet", {0: 0.065, 150: 6.5e-3, 224: 6.5e-3, 225: 6.5e-4, 349: 6.5e-5}),
    ],
)
def test_the_published_schedules(preset, rates):
    train = load_config(preset).train
    found = {at: train.lr * lr_factor(train, at / train.epochs, round(10 * at), int(at)) for at in rates}
    assert found == pytest.approx(rates, rel=0.01)


def test_two_heads_is_small_and_reads_two_stages():
    network = new_network(load_architecture("two_heads", "architectures"), 0, InitConfig(), 0).eval()
    assert sum(weight.numel() for weight in network.parameters()) <= 2_500_000
    assert [one.shape[2:] for one in network.trunk(images(1, (256, 128)), {})[0]] == [(16, 8), (32, 16)]


@pytest.mark.parametrize(
    ("name", "wanted"),
    # The transformer is made for one size, and the smaller ones leave ConvNeXt a single position.
    [("test_byobnet", {"cut", "input"}), ("test_vit", {"cut"}), ("test_convnext", {"cut"})],
)
def test_a_whole_model_has_its_size_and_its_depth_searched(name, wanted, people, tmp_path):
    words = (*BLOCKS, f"model.backbone={name}", "search.steps=4", "train.steps=1", "train.lr=1e-9")
    assert cli("run", "--data", people, "--out", tmp_path, *words).status == 0
    supernet, model = load_network(tmp_path / "supernet.safetensors"), load_network(tmp_path)
    choices = supernet.arch.choices()
    assert choices.keys() == wanted and model.arch.stem.kind == "timm"
    sizes = set()
    for cut in choices["cut"]:
        network = derive(supernet, path := supernet.arch.first_path() | {"cut": cut}).eval()
        x = images(2, network.arch.size)
        torch.testing.assert_close(network(x), supernet(x, path=path))
        sizes.add(sum(weight.numel() for weight in network.trunk.parameters()))
    assert len(sizes) == len(choices["cut"]) > 1


@pytest.mark.parametrize("name", ["poolformer_s12", "hrnet_w18_small", "vgg11"])
def test_awkward_families_learn_with_every_option(name, people, caplog):
    network = Network(whole(name, (64, 64)), 20)
    words = ("train.optimizer=sgd", "train.layer_decay=0.9", "train.recompute=true", "train.batch_size=4")
    trainer_of(network, training_set(people), *words).take_step(1, 0.9, 0.9)
    assert next(network.parameters()).grad.abs().sum() > 0
    assert ("recompute has no effect" in caplog.text) == (name != "poolformer_s12")


@pytest.mark.parametrize(
    "content",
    [
        {"stem": {"kind": "timm", "backbone": "test_resnet"}},
        {
            "stem": {"kind": "template", "backbone": "test_resnet"},
            "stages": [{"cells": [{"operation": "skip"}]}] * 4,
        },
        STORED / "v2_more/chained.safetensors",
    ],
    ids=["whole", "blocks", "chained"],
)
def test_recomputation_keeps_less_of_a_backbone_and_gives_the_same_gradients(content):
    if isinstance(content, dict):
        network = Network(resolved(load_config("cpu", {"train.arch": content})).train.arch)
    else:
        network = load_network(content).requires_grad_()
    x, kept, gradients = images(4, SIZE), [0, 0], []

    def count(tensor):
        kept[len(gradients)] += tensor.numel()
        return tensor

    for recompute in (False, True):
        network.train().trunk.set_recompute(recompute)
        with torch.autograd.graph.saved_tensors_hooks(count, lambda tensor: tensor):
            loss = network.trunk(x, {})[0][0].square().mean()
        gradients.append(torch.autograd.grad(loss, next(network.parameters())))
    assert kept[1] < 0.7 * kept[0]
    torch.testing.assert_close(*gradients)
