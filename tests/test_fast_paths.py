"""Each fast path against its plain formula, gradients included."""

import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from support import SIZE, arch_of, images, network_of, resolved, trainer_of, training_set
from torch import nn

from reid_nas.config import AugmentConfig
from reid_nas.config_files import load_config
from reid_nas.data.augmentation import apply_with_opencv, apply_with_torch, draw_augmentation
from reid_nas.data.images import normalise
from reid_nas.models.batch_norm import fold_batch_norm, read_statistics
from reid_nas.models.cell import NormChoice
from reid_nas.models.convolutions import Conv3x3, Depthwise, winograd_conv2d
from reid_nas.models.norm import InstanceNorm
from reid_nas.models.operations import Switch
from reid_nas.training.muon import Muon, orthogonalised


def assert_same_function(fast, plain, inputs, **tolerances):
    upstream = torch.randn_like(plain)
    torch.testing.assert_close(fast, plain, **tolerances)
    found, wanted = (
        torch.autograd.grad(y, inputs, upstream, materialize_grads=True, retain_graph=True)
        for y in (fast, plain)
    )
    torch.testing.assert_close(found, wanted, **tolerances)


def maps(*shape):
    return (
        (torch.randn(shape, dtype=torch.float64) + 1)
        .contiguous(memory_format=torch.channels_last)
        .requires_grad_()
    )


@given(*[st.integers(1, 3)] * 3, *[st.integers(1, 13)] * 2)
def test_winograd_is_a_convolution(count, inputs, outputs, height, width):
    x, kernel = maps(count, inputs, height, width), maps(outputs, inputs, 3, 3)
    assert_same_function(winograd_conv2d(x, kernel), F.conv2d(x, kernel, padding=1), (x, kernel))


def test_winograd_is_taken_in_training_and_is_accurate_in_fp32():
    layer, x = Conv3x3(64, 64), torch.randn(16, 64, 16, 8)
    fast, plain = layer(x), layer.eval()(x)
    assert type(fast.grad_fn) is not type(plain.grad_fn)
    assert (fast - plain).norm() / plain.norm() < 1e-5


@given(st.sampled_from([5, 7, 9]), *[st.integers(1, 2)] * 2, st.integers(1, 11), st.integers(4, 11))
def test_a_wide_depthwise_kernel_is_a_convolution(side, down, across, height, width):
    layer = Depthwise(3, 3, side, (down, across), side // 2, groups=3, bias=False).double()
    x = maps(2, 3, height, width)
    fast, plain = layer(x), F.conv2d(x, layer.weight, None, (down, across), side // 2, groups=3)
    assert type(fast.grad_fn) is not type(plain.grad_fn)
    assert_same_function(fast, plain, (x, layer.weight))


@pytest.mark.parametrize(("side", "stride"), [(3, 1), (3, 2), (5, 2)])
def test_a_depthwise_kernel_under_bf16_has_the_gradients_of_fp32(side, stride):
    layer = Depthwise(8, 8, side, stride, side // 2, groups=8, bias=False)
    x = torch.randn(2, 8, 9, 6).bfloat16().requires_grad_()
    with torch.autocast("cpu", torch.bfloat16):
        fast = layer(x)
    plain = F.conv2d(x.float(), layer.weight, None, stride, side // 2, groups=8)
    assert fast.dtype == torch.bfloat16
    assert_same_function(fast.float(), plain, (x, layer.weight), atol=0.1, rtol=0.02)


def test_a_frozen_stem_runs_folded_and_trains_the_rest_as_its_own_layers_would(people, monkeypatch):
    config = resolved(load_config("cpu", {"model.backbone": "test_efficientnet", "model.weights": "none"}))
    start = network_of(config.model.space.derive(config.model.space.first_path()), 20).train()

    words = ("train.frozen_stem=1", "train.fold_stem=true")

    def trained():
        trainer = trainer_of(copy.deepcopy(start), training_set(people), *words)
        trainer.take_step(0, 0.0, 0.0)
        stem = trainer.network.trunk.stem
        statistics = read_statistics(stem)
        loss = trainer.take_step(1, 0.5, 0.5)["loss"]
        assert torch.equal(read_statistics(stem), statistics)
        return loss, statistics

    loss, statistics = trained()
    assert not torch.equal(statistics, read_statistics(start.trunk.stem))
    monkeypatch.setattr(
        "reid_nas.models.batch_norm.fold_batch_norm", lambda part, _: copy.deepcopy(part).eval()
    )
    torch.testing.assert_close(trained()[0], loss, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("training", [True, False])
def test_instance_norm_matches_torch(training):
    norm, x = InstanceNorm(3).double().train(training), maps(2, 3, 4, 5)
    norm.weight.data.normal_()
    plain = F.instance_norm(x, weight=norm.weight, bias=norm.bias)
    assert_same_function(norm(x), plain, (x, *norm.parameters()))


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("names", [("batch", "instance"), ("none", "instance")])
@pytest.mark.parametrize("height", [5, 11_000])
def test_a_folded_mix_of_norms_is_their_weighted_sum(names, training, height):
    choice, x = NormChoice(names, 3).double().train(training), maps(4, 3, height, 2)
    for weight in choice.parameters():
        weight.data.normal_()
    twin = copy.deepcopy(choice, {id(weight): weight for weight in choice.parameters()})
    shares = torch.tensor([0.3, 0.7], dtype=torch.float64, requires_grad=True)
    gate = dict(zip(names, shares, strict=True))
    plain = sum(gate[name] * twin[name](x) for name in names)
    assert_same_function(choice(x, gate), plain, (x, shares, *choice.parameters()))
    torch.testing.assert_close(choice.state_dict(), twin.state_dict())


def test_a_switch_runs_only_the_routed_expert_and_gives_its_output():
    switch, x = Switch(4, 6, ["residual", "pointwise"]).double().eval(), maps(12, 4, 5, 3)
    switch.gate.router.weight.data.normal_()
    switch.centre.running_mean.fill_(1)
    switch.gate.router.bias.data.zero_()
    seen = []
    for expert in switch.experts:
        expert.register_forward_pre_hook(lambda _, arguments: seen.append(len(arguments[0])))
    fast, routing = switch(x)
    assert len(seen) == 2 and sum(seen) == 12
    plain = torch.cat([switch.experts[e](image[None]) for e, image in zip(routing.index, x, strict=True)])
    assert_same_function(fast, plain, (x, *switch.experts.parameters()))


@pytest.mark.parametrize("capacity", [0.5, 1.2, None])
def test_experts_at_fixed_capacity_give_each_image_its_own_output(capacity):
    switch, x = Switch(4, 6, ["residual", "pointwise", "pointwise"]).double(), maps(12, 4, 5, 3)
    switch.gate.capacity = (capacity, None)
    switch.gate.router.bias.data = torch.tensor([0.0, 0.5, -9.0]).double()  # one crowded, one idle
    index = switch(x)[1].index
    assert (index < 0).any() == (capacity is not None)
    fast = switch.by_slots(x.permute(0, 2, 3, 1), index).permute(0, 3, 1, 2)
    plain = torch.cat([switch.experts[e](image[None]) * (e >= 0) for e, image in zip(index, x, strict=True)])
    assert_same_function(fast, plain, (x, *switch.experts.parameters()))


def test_folding_removes_batch_norm_and_keeps_the_function():
    network, x = network_of(arch_of({"operation": "omni_scale"}, {"operation": "residual"})), images(3)
    folded = fold_batch_norm(network, x)
    assert not any(isinstance(module, nn.BatchNorm2d) for module in folded.modules())
    torch.testing.assert_close(folded(x), network(x), atol=1e-4, rtol=1e-4)


def test_recomputation_gives_the_same_gradients():
    network = network_of(
        arch_of({"operation": ["residual", "switch"], "inner": ["batch", "instance"]})
    ).train()
    x = images(6)
    outputs = []
    for recompute in (False, True):
        network.trunk.set_recompute(recompute)
        torch.manual_seed(1)
        outputs.append(network(x).logits)
    assert_same_function(*outputs, list(network.parameters()))


@pytest.mark.parametrize("shape", [(2, 8, 72), (1, 16, 16), (3, 20, 6)])
def test_the_gram_iteration_is_newton_schulz(shape):
    matrices = torch.randn(shape)
    left, values, right = torch.linalg.svd(matrices.double(), full_matrices=False)
    values = values / values.norm(dim=1, keepdim=True)
    for _ in range(5):
        values = 3.4445 * values - 4.7750 * values**3 + 2.0315 * values**5
    torch.testing.assert_close(
        orthogonalised(matrices), (left * values[:, None] @ right).float(), atol=2e-3, rtol=0
    )


def test_muon_steps_as_torchs_does():
    kernel = nn.Parameter(torch.randn(16, 8, 3, 3).contiguous(memory_format=torch.channels_last))
    matrix, start = nn.Parameter(kernel.detach().flatten(1).clone()), kernel.detach().flatten(1).clone()
    settings = {"lr": 0.1, "momentum": 0.9, "weight_decay": 0.05}
    ours, theirs = Muon([kernel], **settings), torch.optim.Muon([matrix], **settings)
    for _ in range(3):
        kernel.grad = torch.randn_like(kernel)
        matrix.grad = kernel.grad.flatten(1).clone()
        ours.step(), theirs.step()
    assert (kernel.flatten(1) - matrix).norm() < 0.05 * (matrix - start).norm()  # theirs is in bf16


def test_muon_turns_a_pretrained_weight_and_keeps_its_norm_through_a_long_training():
    weights = [nn.Parameter(scale * torch.randn(16, 8, 1, 1)) for scale in (0.1, 3)]
    before = [weight.detach().clone() for weight in weights]
    muon = Muon([{"params": weights, "relative": True, "keep_norm": True}], 0.2, 0.9, weight_decay=0.1)
    for _ in range(300):
        for weight in weights:
            weight.grad = torch.randn_like(weight)
        muon.step()
    for weight, start in zip(weights, before, strict=True):
        assert weight.norm().item() == pytest.approx(start.norm().item(), rel=1e-4)
        assert torch.cosine_similarity(weight.flatten(), start.flatten(), dim=0) < 0.5


@pytest.mark.parametrize("pad", [0, 10])
def test_augmentation_is_the_same_by_opencv_and_by_torch(pad):
    rng = np.random.default_rng(0)
    store, rows = rng.integers(0, 256, (9, *SIZE, 3), np.uint8), np.array([3, 3, 8, 0, 1, 5])
    config = AugmentConfig(pad=pad, erase=0.5, brightness=0.3, contrast=0.3, saturation=0.3, tint=0.2)
    plan = draw_augmentation(config, len(rows), SIZE, rng)
    for size in (SIZE, (48, 24)):
        on_cpu = apply_with_opencv(store[rows], plan, size)
        on_device = apply_with_torch(torch.from_numpy(store[rows]), torch.from_numpy(plan.packed()), size)
        torch.testing.assert_close(on_cpu, on_device, atol=0.04, rtol=0)


def test_a_warp_moves_each_point_as_its_plan_says_at_any_size():
    config = AugmentConfig(flip=0, shift=0, erase=0, warp=0.5)
    plan = draw_augmentation(config, 40, (64, 32), np.random.default_rng(0))
    assert 10 < (plan.warp != np.eye(2)).any(axis=(1, 2)).sum() < 30
    for size in ((64, 32), (96, 40)):  # a teacher sees the same plan at its own size
        y, x = np.meshgrid(*(np.linspace(-1 + 1 / side, 1 - 1 / side, side) for side in size), indexing="ij")
        ramps = np.tile(128 + 100 * np.dstack([x, y, 0 * x]), (40, 1, 1, 1)).round().astype(np.uint8)
        shown = np.einsum("nij,hwj->nhwi", plan.warp, np.dstack([x, y])).clip(-1, 1)
        wanted = normalise((128 + 100 * np.pad(shown, [(0, 0)] * 3 + [(0, 1)])).round().astype(np.uint8))
        on_cpu = apply_with_opencv(ramps, plan, size)
        on_device = apply_with_torch(torch.from_numpy(ramps), torch.from_numpy(plan.packed()), size)
        torch.testing.assert_close(on_cpu, wanted, atol=0.08, rtol=0)
        torch.testing.assert_close(on_cpu, on_device, atol=0.02, rtol=0)


def test_normalising_by_table_is_imagenets_formula():
    pixels = np.random.default_rng(0).integers(0, 256, (2, 5, 4, 3), np.uint8)
    wanted = (pixels / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    np.testing.assert_allclose(normalise(pixels).permute(0, 2, 3, 1), wanted, atol=1e-6)


def test_recomputation_counts_a_batch_once_in_the_statistics():
    plain, x = network_of(arch_of({"inner": ["batch", "instance"]}, {})).train(), images(6)
    checkpointed, noise = copy.deepcopy(plain), torch.zeros(2)
    checkpointed.trunk.set_recompute(True)
    for network in (plain, checkpointed):
        network(x, noise=noise).logits.square().sum().backward()
    torch.testing.assert_close(checkpointed.state_dict(), plain.state_dict(), rtol=0, atol=0)
