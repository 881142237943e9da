"""Pretrained blocks as the candidates of cells, with random weights from a file, against their libraries."""

import copy
from functools import cache

import pytest
import timm
import torch
from safetensors.torch import load_file, save_file
from support import BLOCKS, ROOT, SIZE, SMALL, cli, images, library_model, weights_file

from reid_nas import Embedder, InputError, build_supernet, load_network
from reid_nas.arch import Architecture
from reid_nas.export.timing_graph import timing_graph
from reid_nas.export.writer import write_onnx
from reid_nas.models.blocks import BlockChoice
from reid_nas.models.file import save_model
from reid_nas.models.network import Network, derive, inherit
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
    monkeypatch.setattr("reid_nas.jobs.pipeline.write_onnx", write_onnx)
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


KINDS = ["timm", "blocks"]


def on_resnet(kind, weights, name="test_resnet"):
    """A network on all four stages of `test_resnet`."""
    stages = [{"channels": width, "cells": [{"operation": "skip"}]} for width in (32, 48, 192, 96)]
    content = {"input": SIZE, "stem": {"kind": kind, "backbone": name}, "stages": stages * (kind != "timm")}
    return Network(Architecture.model_validate(content), weights=str(weights))


def holds(network, state):
    """Whether the network's kernels are exactly those of this state dict."""
    found, wanted = ([one for one in of.values() if one.ndim == 4] for of in (network.state_dict(), state))
    return len(found) == len(wanted) and all(map(torch.equal, found, wanted))


@pytest.fixture
def headless():
    return timm.create_model("test_resnet", num_classes=0).state_dict()


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("classes", [None, 751, 1000])
def test_a_file_loads_whatever_its_classifier(kind, classes, headless, tmp_path):
    classifier = {"fc.weight": torch.zeros(classes, 96), "fc.bias": torch.zeros(classes)} if classes else {}
    torch.save(headless | classifier, tmp_path / "own.pth")
    assert holds(on_resnet(kind, tmp_path / "own.pth"), headless)


@pytest.mark.parametrize("kind", KINDS)
def test_a_file_that_would_leave_a_weight_random_is_refused(kind, headless, tmp_path):
    key = "layer4.0.conv2.weight"
    faulty = {
        "such as encoder_q.conv1": {f"module.encoder_q.{k}": v for k, v in headless.items()},
        f"{key} is missing": {k: v for k, v in headless.items() if k != key},
        f"{key} has shape": headless | {key: headless[key][:1]},
        f"{key} is not finite": headless | {key: headless[key] * torch.nan},
        "layer4.1.conv2.weight is not expected": headless | {"layer4.1.conv2.weight": headless[key]},
        "holds no state dict": {},
    }
    for message, state in faulty.items():
        torch.save({"epoch": 200, "state_dict": state}, tmp_path / "own.pth")
        with pytest.raises(InputError, match=message):
            on_resnet(kind, tmp_path / "own.pth")


def test_a_chain_of_pretrained_stages_has_the_same_loader(tmp_path):
    stages = [{"channels": 512, "entry": "backbone", "cells": [{"operation": "skip"}]}]
    arch = Architecture.model_validate(
        {"stem": {"kind": "backbone", "backbone": "resnet10t"}, "stages": stages}
    )
    torch.save(state := timm.create_model("resnet10t").state_dict(), file := tmp_path / "own.pth")
    assert holds(Network(arch, weights=str(file)), state)
    del state["layer4.0.bn1.bias"]
    torch.save(state, file)
    with pytest.raises(InputError, match=r"layer4\.0\.bn1\.bias is missing"):
        Network(arch, weights=str(file))


def test_both_commands_refuse_a_shallower_models_file(people, tmp_path):
    torch.save(timm.create_model("resnet18").state_dict(), file := tmp_path / "shallow.pth")
    words = ("--data", people, "--out", tmp_path / "run")
    for command in (("train", *words, *SMALL), ("run", *words, *BLOCKS)):
        outcome = cli(*command, "model.backbone=resnet34", f"model.weights={file}")
        assert outcome.refused(file, "layer1.2.conv1.weight is missing") and not (tmp_path / "run").exists()


def test_blocks_need_no_weights_for_the_layers_after_them(tmp_path):
    state = timm.create_model("test_efficientnet", features_only=True).state_dict()
    torch.save(state, file := tmp_path / "features.pth")
    overrides = {"model.backbone": "test_efficientnet", "model.weights": str(file)}
    supernet = build_supernet(3, overrides=overrides)
    assert "conv_head.weight" not in state and torch.equal(
        supernet.trunk.stem[1].weight, state["conv_stem.weight"]
    )


@pytest.fixture
def cached(headless, tmp_path, monkeypatch):
    """The hub's cache holds `test_resnet`, and a proxy refuses every request."""

    def refuse(*_, **__):
        raise OSError("403 from the proxy")

    folder = tmp_path / "models--timm--test_resnet.r160_in1k"
    for part in ("refs", "blobs", "snapshots/abc"):
        (folder / part).mkdir(parents=True)
    (folder / "refs/main").write_text("abc")
    save_file(headless, blob := folder / "blobs/123")
    (folder / "snapshots/abc/model.safetensors").symlink_to(blob)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("timm.models._hub.hf_hub_download", refuse)
    return blob


@pytest.mark.parametrize("name", ["test_resnet", "hf-hub:timm/test_resnet.r160_in1k"])
def test_cached_weights_load_without_the_network(name, cached, headless):
    assert holds(on_resnet("timm", "hub", name), headless)


def test_a_truncated_file_in_the_cache_is_named(cached):
    cached.write_bytes(cached.read_bytes()[:5000])
    with pytest.raises(InputError, match=f"Delete {cached.resolve()}"):
        on_resnet("blocks", "hub")


def test_timms_hub_names_train_and_others_are_explained(cached, people, tmp_path):
    words = ("train", "--data", people, "--out", tmp_path / "run", *SMALL, "train.steps=1", "--backbone")
    assert cli(*words, "hf-hub:somebody/model").refused("name of a timm model", "model.weights=FILE")
    assert cli(*words, "hf-hub:timm/test_resnet.r160_in1k").status == 0
    assert load_network(tmp_path / "run").arch.stem.backbone == "test_resnet.r160_in1k"


@pytest.mark.parametrize(("name", "early_blocks"), [("efficientnet_blur_b0", 3), ("resnetblur18", 2)])
@torch.no_grad()
def test_a_model_that_downsamples_by_blurring_has_its_strides_found(name, early_blocks):
    overrides = {
        "model.space": ROOT / "tests/strided_space.yaml",
        "model.backbone": name,
        "model.weights": "none",
    }
    supernet = build_supernet(3, overrides=overrides).eval()
    assert len(supernet.trunk.early_parts()) == 1 + early_blocks  # those before timm's reduction of 8
    path = supernet.arch.first_path()
    choice = next(choice for choice, forms in supernet.arch.choices().items() if "stride_1" in forms)
    usual, unstrided = (
        supernet.trunk(images(1), path | {choice: form})[0][0].shape[2] for form in ("keep", "stride_1")
    )
    assert unstrided == 2 * usual


@torch.no_grad()
def test_a_network_inherits_the_weights_of_the_torchreid_model_that_it_holds(tmp_path):
    model, x = library_model("osnet_x0_25", weights_file("osnet_x0_25", tmp_path)).eval(), images(2)
    network = Network(Architecture.of_torchreid("osnet_x0_25", SIZE)).eval()
    inherit(network, model, "the file")
    torch.testing.assert_close(network.trunk(x, {})[0][0].flatten(1), model(x), atol=1e-4, rtol=1e-4)
    with pytest.raises(InputError, match="the file"):
        inherit(on_resnet("timm", "none"), model, "the file")
