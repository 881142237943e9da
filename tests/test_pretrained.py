"""Pretrained blocks as the candidates of cells, with random weights from a file, against their libraries."""

import copy
from functools import cache

import pytest
import torch
from safetensors.torch import load_file
from support import BLOCKS, SIZE, SMALL, cli, images, library_model, weights_file

from reid_nas import Embedder, build_supernet, load_network
from reid_nas.export.graphs import timing_graph
from reid_nas.export.writer import write_onnx
from reid_nas.models.blocks import BlockChoice
from reid_nas.models.file import save_model
from reid_nas.models.network import derive
from reid_nas.preprocessing import IMAGENET_MEAN, IMAGENET_STD
from reid_nas.retrieval.onnx_model import OnnxModel

pytestmark = pytest.mark.usefixtures("untimed")
FAMILIES = [
    "mobilenetv3_small_050",
    "mobilenetv4_conv_small_035",
    "test_efficientnet",
    "test_resnet",
    "osnet_x0_25",
]
FORMS = ["keep", "skip", "width_75", "width_50", "width_25", "stride_1", "stride_1x2"]
BRANCHES = {
    "operation": ["skip", "pointwise", "switch"],
    "attention": ["none", "channel", "self_attention"],
    "inner": ["batch", "instance"],
    "experts": ["pointwise", "pointwise"],
}


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    """Gives the library's model, and our supernet of all its blocks on the same weights."""

    @cache
    def built(name):
        file = weights_file(name, tmp_path_factory.mktemp("weights"))
        stages = [{"cells": [{"block": FORMS} | BRANCHES]}] * 4
        space = {
            "input": SIZE,
            "stem": {"kind": "template", "backbone": name},
            "stages": stages,
            "cuts": [0, 1],
        }
        overrides = {"model.space": space | {"head": {"channels": 8}}, "model.weights": file}
        return library_model(name, file).eval(), build_supernet(3, overrides=overrides).eval()

    return built


def deepest(supernet):
    return supernet.arch.first_path() | {"cut": "0"}


def outputs_within(model, x):
    """All that the library's model computes on its way, from images that are normalised as ours are."""
    own = getattr(model, "pretrained_cfg", {"mean": IMAGENET_MEAN, "std": IMAGENET_STD})
    mean, std, own_mean, own_std = torch.tensor([IMAGENET_MEAN, IMAGENET_STD, own["mean"], own["std"]])[
        ..., None, None
    ]
    model, outputs = copy.deepcopy(model), {}
    for name, module in model.named_modules():
        module.register_forward_hook(lambda _, __, output, name=name: outputs.update({name: output.clone()}))
    model((x * std + mean - own_mean) / own_std)
    return outputs


@pytest.mark.parametrize(
    ("name", "layer"),
    list(zip(FAMILIES, ["blocks.4", "blocks.3", "blocks", "layer4", "conv5"], strict=True)),
)
@torch.no_grad()
def test_the_first_path_gives_the_librarys_own_maps(pair, name, layer):
    (model, supernet), x = pair(name), images(2)
    found = supernet.trunk(x, deepest(supernet))[0][0]
    torch.testing.assert_close(found, outputs_within(model, x)[layer], atol=1e-3, rtol=1e-3)
    assert found.std((0, 2, 3)).max() > 0.05


@pytest.mark.parametrize("name", FAMILIES)
@torch.no_grad()
def test_new_branches_begin_as_the_identity(pair, name):
    supernet, x = pair(name)[1], images(2)
    plain = deepest(supernet)
    for number, operation in enumerate(("pointwise", "switch")):
        picks = {
            "operation": operation,
            "attention": BRANCHES["attention"][number + 1],
            "inner": BRANCHES["inner"][number],
        }
        path = {choice: picks.get(choice.rpartition(".")[2], pick) for choice, pick in plain.items()}
        assert operation in path.values() and torch.equal(supernet(x, path=path), supernet(x, path=plain))


@pytest.mark.parametrize("name", FAMILIES)
@torch.no_grad()
def test_every_form_of_a_block_derives_saves_and_exports_with_the_supernets_features(pair, name, tmp_path):
    supernet, x = pair(name)[1], images(2)
    plain, choices = deepest(supernet), supernet.arch.choices()
    offered = {choice: forms for choice, forms in choices.items() if choice.endswith(".block")}
    assert {form for forms in offered.values() for form in forms} >= set(FORMS) - {"skip"}
    for form in FORMS[1:]:
        path = plain | {choice: form for choice, forms in offered.items() if form in forms}
        assert path == plain or not torch.equal(supernet(x, path=path), supernet(x, path=plain))
        torch.testing.assert_close(derive(supernet, path).eval()(x), supernet(x, path=path))
    mixed = supernet.arch.first_path() | {
        choice: forms[-1 - n % len(forms)] for n, (choice, forms) in enumerate(offered.items())
    }
    save_model(derive(supernet, mixed), tmp_path / "m.safetensors")
    loaded, wanted = load_network(tmp_path / "m.safetensors"), supernet(x, path=mixed)
    torch.testing.assert_close(loaded(x), wanted)
    torch.testing.assert_close(OnnxModel(timing_graph(loaded, SIZE))(x[:1]), wanted[:1], atol=2e-3, rtol=2e-3)


@pytest.mark.parametrize(
    ("name", "place", "norms"),
    [
        ("mobilenetv3_small_050", "blocks.2.1", ["bn1", "bn2"]),
        ("mobilenetv4_conv_small_035", "blocks.2.1", ["pw_exp.bn", "dw_mid.bn"]),
        ("test_efficientnet", "blocks.1.0", ["bn1"]),
        ("test_resnet", "layer2.0", ["bn1"]),
    ],
)
@torch.no_grad()
def test_a_narrowed_block_is_the_whole_one_without_its_dropped_channels(pair, name, place, norms):
    block = copy.deepcopy(pair(name)[0].get_submodule(place))
    choice = BlockChoice(block, ["keep", "width_50"])
    whole, narrow = (one.get_submodule(norms[0]).bias for one in (block, choice["width_50"]))
    kept = torch.isin(whole, narrow)
    assert kept.sum() == len(narrow) and abs(2 * len(narrow) - len(whole)) <= 8
    for norm in map(block.get_submodule, norms):
        norm.weight.mul_(kept), norm.bias.mul_(kept)
    x = torch.randn(2, next(block.parameters()).shape[1], 8, 4)
    torch.testing.assert_close(choice(x, "width_50"), block(x), atol=1e-4, rtol=1e-4)


def test_it_searches_trains_and_exports_from_a_local_file(people, tmp_path, monkeypatch):
    monkeypatch.setattr("reid_nas.jobs.run.write_onnx", write_onnx)
    file, run = weights_file("test_efficientnet", tmp_path), tmp_path / "run"
    words = (
        "run",
        "--data",
        people,
        "--out",
        run,
        *BLOCKS,
        f"model.weights={file}",
        "search.steps=4",
        "train.steps=4",
    )
    assert cli(*words, "model.backbone=test_resnet").refused("do not match")
    assert cli(*words).status == 0
    start, trained = torch.load(file), load_file(run / "model.safetensors")
    assert torch.equal(trained["trunk.stem.1.weight"], start["conv_stem.weight"])  # the stem is frozen
    later = load_file(run / "supernet.safetensors")["trunk.stages.2.cells.0.block.full.conv_pwl.weight"]
    assert (
        0.5
        < torch.cosine_similarity(later.flatten(), start["blocks.2.0.conv_pwl.weight"].flatten(), 0)
        < 0.9999
    )
    probes = sorted(people.glob("query/*"))[:3]
    torch.testing.assert_close(
        Embedder.load(run / "model.onnx")(probes), Embedder.load(run)(probes), atol=5e-3, rtol=5e-3
    )


def test_a_stem_of_random_weights_learns(people, tmp_path):
    words = ("--arch", "hand_cut", "model.backbone=test_efficientnet", "model.weights=none", *SMALL)
    for steps in (1, 2):
        assert (
            cli(
                "train", "--data", people, "--out", tmp_path / str(steps), *words, f"train.steps={steps}"
            ).status
            == 0
        )
    assert not torch.equal(
        *(load_file(tmp_path / run / "model.safetensors")["trunk.stem.1.weight"] for run in "12")
    )


@pytest.mark.parametrize("name", ["test_efficientnet", "osnet_x0_25"])
def test_without_the_hub_it_names_both_ways_on_and_starts_nothing(name, people, tmp_path, monkeypatch):
    def offline(*_, **__):
        raise OSError("no network")

    monkeypatch.setattr("timm.models._hub.hf_hub_download", offline)
    words = (*BLOCKS, "model.weights=hub", f"model.backbone={name}")
    assert cli("run", "--data", people, "--out", tmp_path / "run", *words).refused(
        "model.weights=FILE", "model.weights=none"
    )
    assert not (tmp_path / "run").exists()
