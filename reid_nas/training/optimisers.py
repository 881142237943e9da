"""Which optimiser each weight gets, and how its learning rate moves."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import reduce
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from reid_nas.config import Config, Recipe
from reid_nas.models.backbone import TimmBackbone
from reid_nas.models.initialise import MupScaling, mup_scalings, pretrained_modules, readouts
from reid_nas.models.network import Network

_QUINTIC = (3.4445, -4.7750, 2.0315)
ROUNDS, TF32_ROUNDS = (5,), (2, 3)
"""Iterations on each Gram matrix. TF32 rounds small eigenvalues below 0, and five would blow those up."""
_KAIMING_ROW_NORM, _LEAST_RELATIVE_SIZE = 2**0.5, 0.01
_FEWEST_ROWS_FOR_ONEDNN = 192


def is_matrix(shape: torch.Size) -> bool:
    """Whether Muon takes a weight of this shape. A depthwise kernel is no matrix."""
    return len(shape) in (2, 4) and shape[1] > 1


def _uses_onednn(matrices: Tensor) -> bool:
    """torch's own product is MKL's, which runs at under half the speed on AMD's processors."""
    return (
        matrices.is_cpu
        and matrices.dtype == torch.float32
        and matrices.shape[1] >= _FEWEST_ROWS_FOR_ONEDNN
        and torch.backends.mkl.is_available()
        and torch.backends.mkldnn.is_available()
    )


def _onednn_product(left: Tensor, right: Tensor) -> Tensor:
    linear = torch.ops.mkldnn._linear_pointwise
    products = [linear(a, b.T, None, "none", [], "") for a, b in zip(left, right, strict=True)]
    return torch.stack(products) if len(products) > 1 else products[0][None]  # which spares a copy


def orthogonalised(matrices: Tensor, rounds: tuple[int, ...] = ROUNDS) -> Tensor:
    """Newton-Schulz on a stack [N, rows, columns]: every singular value is moved to about 1.

    A kernel is many times as wide as it is tall, so the iteration runs on its small Gram matrix.
    """
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalised(matrices.mT, rounds).mT
    matrices = matrices / (torch.linalg.matrix_norm(matrices, keepdim=True) + 1e-12)
    return reduce(_iterated, rounds, matrices)


def _iterated(matrices: Tensor, iterations: int) -> Tensor:
    a, b, c = _QUINTIC
    large = _uses_onednn(matrices)
    times = _onednn_product if large else torch.bmm
    gram, product = times(matrices, matrices.mT), None
    for remaining in reversed(range(iterations)):
        factor = c * times(gram, gram) + b * gram if large else gram.baddbmm(gram, gram, beta=b, alpha=c)
        factor.diagonal(dim1=1, dim2=2).add_(a)
        product = factor if product is None else times(factor, product)
        if remaining:
            gram = times(times(factor, gram), factor)
    assert product is not None
    return times(product, matrices)


def _in_memory_order(tensor: Tensor) -> Tensor:
    """The order of a matrix's columns does not matter here, and this one avoids copying channels-last."""
    return tensor.permute(0, 2, 3, 1) if tensor.ndim == 4 else tensor


@contextmanager
def _in_tf32() -> Iterator[None]:
    """The iteration only needs to come near, so a GPU may use its quicker and coarser products."""
    products = torch.backends.cuda.matmul
    before, products.fp32_precision = products.fp32_precision, "tf32"
    try:
        yield
    finally:
        products.fp32_precision = before


class Muon(torch.optim.Optimizer):
    """Momentum, made orthogonal (Jordan et al., 2024). torch's own takes no kernels, and works in bf16.

    In a group that is `relative`, each update is in proportion to its weight's size. Pretrained layers
    differ tenfold in size, so one plain rate would hardly move some and wreck others.
    """

    _step_supports_amp_scaling = True
    found_inf: Tensor | None = None
    """As in torch's fused optimisers: where this is 1, the step changes nothing."""

    def __init__(self, params: Iterable[Any], lr: float, momentum: float, weight_decay: float):
        super().__init__(
            params, {"lr": lr, "momentum": momentum, "weight_decay": weight_decay, "relative": False}
        )

    @torch.no_grad()
    @_in_tf32()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            by_shape: dict[torch.Size, list[Tensor]] = {}
            for weight in group["params"]:
                if weight.grad is not None:
                    by_shape.setdefault(weight.shape, []).append(weight)
            for weights in by_shape.values():
                self._update(weights, group)

    def _update(self, weights: list[Tensor], group: dict[str, Any]) -> None:
        gradients = torch.stack([_in_memory_order(weight.grad) for weight in weights])  # type: ignore[arg-type]
        taken = gradients.new_ones(()) if self.found_inf is None else 1 - self.found_inf
        gradients.nan_to_num_(0, 0, 0).mul_(taken)
        for weight, gradient in zip(weights, gradients, strict=True):
            if not self.state[weight]:
                self.state[weight]["momentum"] = torch.zeros_like(gradient)
            momentum = self.state[weight]["momentum"].lerp_(gradient, taken * (1 - group["momentum"]))
            gradient.lerp_(momentum, group["momentum"])  # Nesterov
        rows, columns = gradients.flatten(2).shape[1:]
        rate, rounds = taken * group["lr"], TF32_ROUNDS if gradients.is_cuda else ROUNDS
        updates = orthogonalised(gradients.flatten(2), rounds).mul_(rate * max(1, rows / columns) ** 0.5)
        if group["relative"]:
            norms = torch.stack(torch._foreach_norm(weights)).view(-1, 1, 1)
            updates.mul_((norms / (rows**0.5 * _KAIMING_ROW_NORM)).clamp_min(_LEAST_RELATIVE_SIZE))
        kept = 1 - rate * group["weight_decay"]
        for weight, update in zip(weights, updates.reshape(gradients.shape), strict=True):
            _in_memory_order(weight).mul_(kept).sub_(update)


class Optimisers:
    """These act as one: Muon for the matrices, a standard one for the rest, and Adam for the logits."""

    def __init__(self, network: Network, recipe: Recipe, config: Config):
        self._names: dict[Tensor, str] = {weight: name for name, weight in network.named_parameters()}
        matrices, others = _groups(network, recipe, config)
        self.members: list[Optimizer] = [_standard(others, recipe)]
        if matrices:
            self.members.insert(0, Muon(matrices, recipe.lr, recipe.momentum, recipe.weight_decay))
        self._scheduled = self.param_groups
        for group in self._scheduled:
            group["peak_lr"] = group["lr"]
        if network.choices is not None:
            logits = [network.choices.logits]
            self.members.append(torch.optim.Adam(logits, config.search.logits_lr, (0.9, 0.99), fused=True))

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        return [group for member in self.members for group in member.param_groups]

    def zero_grad(self) -> None:
        for member in self.members:
            member.zero_grad()

    def scale_lr(self, factor: float | Tensor) -> None:
        for group in self._scheduled:
            group["lr"] = factor * group["peak_lr"]

    @contextmanager
    def following(self, factor: Tensor) -> Iterator[None]:
        """A recorded step must read its rates from the device."""
        before = [dict(group) for group in self.param_groups]
        self.scale_lr(factor)
        for group in self.param_groups:
            group["capturable"] = True
        try:
            yield
        finally:
            for group, settings in zip(self.param_groups, before, strict=True):
                group.clear()
                group.update(settings)

    def layout(self) -> list[tuple[str, int, float, float]]:
        """Gives each scheduled weight's name, the number of its optimiser, its peak rate and its decay."""
        return [
            (self._names[weight], number, group["peak_lr"], group["weight_decay"])
            for number, member in enumerate(self.members)
            for group in member.param_groups
            for weight in group["params"]
            if "peak_lr" in group
        ]

    def state_dict(self) -> dict[str, dict[str, Tensor]]:
        """The state goes by the weights' names. The rates are left out, since the config gives them."""
        return {
            self._names[weight]: state for member in self.members for weight, state in member.state.items()
        }

    def load_state_dict(self, states: Mapping[str, dict[str, Tensor]]) -> None:
        for member in self.members:
            for weight in (weight for group in member.param_groups for weight in group["params"]):
                stored = states.get(self._names[weight], {}).items()
                member.state[weight] |= {key: one.to(weight.device) for key, one in stored if one is not None}


def _groups(network: Network, recipe: Recipe, config: Config) -> list[list[dict[str, Any]]]:
    """Returns the groups of Muon's matrices, and those of the other weights."""
    scalings, stem = mup_scalings(network, config.init), network.trunk.stem
    ratio, layer_decay = (
        1.0 if one == "auto" else one for one in (recipe.backbone_lr_ratio, recipe.layer_decay)
    )
    depths = stem.depths() if isinstance(stem, TimmBackbone) and layer_decay != 1 else {}
    rates = {
        weight: ratio * layer_decay ** depths.get(weight, 0)
        for module in pretrained_modules(network)
        for weight in module.parameters(recurse=False)
    }
    heads = {weight for module in readouts(network) for weight in module.parameters()}
    decoupled = recipe.optimizer in ("muon", "adamw")
    lr = recipe.lr * (recipe.adamw_lr_ratio if recipe.optimizer == "muon" else 1)
    matrices, others = (defaultdict[tuple[float, float, bool], list[nn.Parameter]](list) for _ in range(2))
    for name, weight in network.named_parameters():
        if name == "choices.logits":
            continue
        if recipe.optimizer == "muon" and is_matrix(weight.shape) and weight not in heads:
            # Its updates have the spectral size that µP asks for, at any width.
            relative = weight in rates and network.arch.stem.kind == "blocks"
            matrices[recipe.lr * rates.get(weight, 1), recipe.weight_decay, relative].append(weight)
        else:
            factor = scalings.get(name, MupScaling()).adam_lr
            decay = 0.0 if decoupled and weight.ndim < 2 else recipe.weight_decay / factor
            others[lr * factor * rates.get(weight, 1), decay, False].append(weight)
    return [
        [
            dict(zip(("lr", "weight_decay", "relative"), key, strict=True), params=own)
            for key, own in of.items()
        ]
        for of in (matrices, others)
    ]


def _fuses_sgd(device: torch.device) -> bool:
    """Only the fused form can be recorded."""
    return device.type == "cuda"


def _begin_momentum(sgd: torch.optim.SGD) -> torch.optim.SGD:
    """The fused form would begin it itself only if every weight had its first gradient on one good step."""
    for group in sgd.param_groups:
        for weight in group["params"] if group["fused"] and group["momentum"] else ():
            if sgd.state[weight].get("momentum_buffer") is None:
                sgd.state[weight]["momentum_buffer"] = torch.zeros_like(weight)
    return sgd


def _standard(groups: list[dict[str, Any]], recipe: Recipe) -> Optimizer:
    betas = (recipe.momentum, recipe.beta2)
    match recipe.optimizer:
        case "sgd":
            nesterov = recipe.nesterov and recipe.momentum > 0
            fused = _fuses_sgd(groups[0]["params"][0].device) or None
            return _begin_momentum(
                torch.optim.SGD(groups, momentum=recipe.momentum, nesterov=nesterov, fused=fused)
            )
        case "rmsprop":
            return torch.optim.RMSprop(groups, momentum=recipe.momentum, alpha=recipe.beta2)
        case "adam" | "amsgrad":
            return torch.optim.Adam(groups, betas=betas, amsgrad=recipe.optimizer == "amsgrad", fused=True)
    return torch.optim.AdamW(groups, betas=betas, fused=True)


def lr_factor(recipe: Recipe, progress: float, step: int, epoch: int) -> float:
    """The share of the peak rate, for a step that begins at `progress` in [0, 1)."""
    one_step = progress / step if step else recipe.warmup / 100
    rising = min(1.0, (progress + one_step) / recipe.warmup) if recipe.warmup else 1.0
    falling = min(1.0, max(0.0, progress - recipe.warmup) / (1 - recipe.warmup))
    if recipe.schedule == "step":
        return rising * recipe.gamma ** sum(epoch >= milestone for milestone in recipe.milestones)
    return rising * (1 - falling if recipe.schedule == "linear" else (1 + math.cos(math.pi * falling)) / 2)
