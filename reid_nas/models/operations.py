"""Defines a cell's operations, and the switch among them. Each keeps the maps' height and width."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeVar

import torch
from torch import Tensor, nn

from reid_nas.arch import SKIP, SWITCH
from reid_nas.layers import Routing, SwitchGate, expert_capacity, places_in_queue
from reid_nas.models.convolutions import Conv3x3
from reid_nas.system.errors import InputError, first_line
from reid_nas.system.registry import Registry

Layer = TypeVar("Layer", bound=nn.Module)
NormFactory = Callable[[int], nn.Module]
Operation = Callable[[int, int, NormFactory], nn.Module]


def conv(inputs: int, outputs: int, kernel: int = 1, stride: int = 1, groups: int = 1) -> nn.Conv2d:
    if (kernel, stride, groups) == (3, 1, 1):
        return Conv3x3(inputs, outputs)
    return nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, groups=groups, bias=False)


def activated(layer: nn.Conv2d, norm: NormFactory = nn.BatchNorm2d) -> nn.Sequential:
    return nn.Sequential(layer, norm(layer.out_channels), nn.ReLU(inplace=True))


def residual_output(layer: Layer) -> Layer:
    """Mark the projection that writes into the residual, which `init.output_method` initialises."""
    layer.writes_residual = True  # type: ignore[assignment]
    return layer


def per_image_norm(channels: int) -> nn.Module:
    """Build the norm for an expert, whose batches are too small for BatchNorm."""
    return nn.GroupNorm(1, channels)


class ChannelGate(nn.Module):
    """Weighs whole channels by squeeze and excitation (Hu et al., 2018)."""

    def __init__(self, channels: int, hidden: int):
        super().__init__()
        self.excite = nn.Sequential(
            nn.Linear(channels, hidden), nn.ReLU(), nn.Linear(hidden, channels), nn.Sigmoid()
        )

    def forward(self, x: Tensor) -> Tensor:
        return x * self.gates(x)

    def gates(self, x: Tensor) -> Tensor:
        # A sum's gradient is a view, where a mean's is a new tensor; but in fp16 a sum could overflow.
        by_sum = self.training and x.dtype != torch.float16
        means = x.sum((2, 3)) / (x.shape[2] * x.shape[3]) if by_sum else x.mean((2, 3))
        return self.excite(means).view(-1, x.shape[1], 1, 1)  # OpenCV 4 cannot unsqueeze two axes


class Residual(nn.Sequential):
    """Computes ResNet's basic block (He et al., 2016)."""

    def __init__(self, inputs: int, outputs: int, norm: NormFactory):
        super().__init__(
            activated(conv(inputs, outputs, 3), norm), residual_output(conv(outputs, outputs, 3))
        )


class InvertedResidual(nn.Sequential):
    """Computes MobileNetV2's block (Sandler et al., 2018), with a twofold expansion."""

    def __init__(self, inputs: int, outputs: int, norm: NormFactory):
        wide = 2 * outputs
        super().__init__(
            activated(conv(inputs, wide), norm),
            activated(conv(wide, wide, 3, groups=wide), norm),
            residual_output(conv(wide, outputs)),
        )


class LargeKernel(nn.Sequential):
    """Applies a 5x5 convolution into half the channels, and a 1x1 convolution out of them."""

    def __init__(self, inputs: int, outputs: int, norm: NormFactory):
        narrow = max(1, outputs // 2)
        super().__init__(activated(conv(inputs, narrow, 5), norm), residual_output(conv(narrow, outputs)))


class Pointwise(nn.Sequential):
    """Applies a bottleneck of two 1x1 convolutions. It is the cheapest operation for attention to follow."""

    def __init__(self, inputs: int, outputs: int, norm: NormFactory):
        narrow = max(1, outputs // 2)
        super().__init__(activated(conv(inputs, narrow), norm), residual_output(conv(narrow, outputs)))


class OmniScale(nn.Module):
    """Computes OSNet's block (Zhou et al., 2019): streams of depth 1 to 4 behind one shared channel gate."""

    def __init__(self, inputs: int, outputs: int, norm: NormFactory):
        super().__init__()
        narrow = max(1, outputs // 4)

        def light() -> nn.Module:
            return nn.Sequential(
                conv(narrow, narrow), activated(conv(narrow, narrow, 3, groups=narrow), norm)
            )

        self.reduce = activated(conv(inputs, narrow), norm)
        self.streams = nn.ModuleList(nn.Sequential(*(light() for _ in range(depth))) for depth in range(1, 5))
        self.gate = ChannelGate(narrow, max(1, narrow // 16))
        self.expand = residual_output(conv(narrow, outputs))

    def forward(self, x: Tensor) -> Tensor:
        x = self.reduce(x)
        first, *others = (stream(x) for stream in self.streams)
        total = self.gate(first)
        for other in others:
            total.addcmul_(other, self.gate.gates(other))
        return self.expand(total)


class MultiScale(nn.Module):
    """Computes OSNet's gated sum of scales from one chain of dense 3x3 convolutions, which is far faster."""

    def __init__(self, inputs: int, outputs: int, norm: NormFactory):
        super().__init__()
        narrow = max(1, outputs // 4)
        self.reduce = activated(conv(inputs, narrow), norm)
        self.chain = nn.ModuleList(activated(conv(narrow, narrow, 3), norm) for _ in range(3))
        self.gate = ChannelGate(narrow, max(1, narrow // 4))
        self.expand = residual_output(conv(narrow, outputs))

    def forward(self, x: Tensor) -> Tensor:
        first, *others = self.chain
        x = first(self.reduce(x))
        total = self.gate(x)
        for link in others:
            x = link(x)
            total.addcmul_(x, self.gate.gates(x))
        return self.expand(total)


OPERATIONS = Registry[Operation](
    "operation",
    reserved=(SKIP, SWITCH),
    built_in={
        "residual": Residual,
        "inverted_residual": InvertedResidual,
        "large_kernel": LargeKernel,
        "pointwise": Pointwise,
        "omni_scale": OmniScale,
        "multi_scale": MultiScale,
    },
)


def register_operation(name: str, operation: Operation) -> None:
    """Make `name` usable as a candidate and as an expert. A space that does not mention it gains it.

    Args:
        name: Lower-case letters, digits and underscores.
        operation: `operation(inputs, outputs, norm)` returns a module from [N, inputs, H, W] to
            [N, outputs, H, W]. It should make its norms with `norm(channels)`, since an expert may not
            use BatchNorm.
    """
    OPERATIONS.register(name, operation)


def build_operation(name: str, inputs: int, outputs: int, norm: NormFactory) -> nn.Module:
    build = partial(OPERATIONS.find(name), inputs, outputs, norm)
    if name in OPERATIONS.users_own:
        rule = (
            "operation(inputs, outputs, norm) must give a module from [N, inputs, H, W] to [N, outputs, H, W]"
        )
        require_usable(f"The operation '{name}'", build, inputs, outputs, rule)
    return build()


def require_usable(what: str, build: Callable[[], nn.Module], inputs: int, outputs: int, rule: str) -> None:
    """Run a user's module once, and refuse it if it fails or gives the wrong shape.

    A fault would otherwise show far from its cause, or only once the module is drawn.
    """
    given, wanted = ([2, channels, 64, 32] for channels in (inputs, outputs))
    rule += ", which also runs on the meta device."
    try:
        with torch.device("meta"):
            shape = list(build().eval()(torch.zeros(given)).shape)
    except Exception as error:  # it may do anything
        raise InputError(f"{what} fails: {first_line(error)}. {rule}") from error
    if shape != wanted:
        raise InputError(f"{what} turns {given} into {shape}. {rule}")


class Switch(nn.Module):
    """Routes each image to one expert. An image that no expert has room for gets zeros."""

    def __init__(self, inputs: int, outputs: int, experts: Sequence[str]):
        super().__init__()
        self.outputs = outputs
        # What all images have in common would otherwise send them all the same way.
        self.centre = nn.BatchNorm1d(inputs, affine=False)
        self.gate = SwitchGate(inputs, len(experts))
        self.experts = nn.ModuleList(
            build_operation(name, inputs, outputs, per_image_norm) for name in experts
        )
        self.run_every_expert = False
        """Whether to run all experts on all images. That fixes the shapes, for export and for costs."""

    def forward(self, x: Tensor) -> tuple[Tensor, Routing]:
        routing = self.gate(self.centre(x.to(self.gate.router.weight.dtype).mean((2, 3))))
        if self.run_every_expert:
            return self.by_masks(x, routing.index), routing
        dispatch = self.by_slots if self.training and x.device.type != "cpu" else self.by_loads
        # As [N, H, W, C], so that gathering rows keeps channels-last.
        return dispatch(x.permute(0, 2, 3, 1), routing.index).permute(0, 3, 1, 2), routing

    def by_masks(self, x: Tensor, index: Tensor) -> Tensor:
        result = self.experts[0](x)
        for number, expert in enumerate(self.experts[1:], 1):
            result = torch.where((index == number).view(-1, 1, 1, 1), expert(x), result)
        return result

    def by_loads(self, images: Tensor, index: Tensor) -> Tensor:
        """Run each expert on exactly its own images. The host has to read how many those are."""
        order = index.argsort(stable=True)
        loads = torch.bincount(index + 1, minlength=len(self.experts) + 1).tolist()
        dropped, *shares = images.index_select(0, order).split(loads)
        results = self._run(shares)
        zeros = results[0].new_zeros(len(dropped), *results[0].shape[1:])
        return torch.cat([zeros, *results]).index_select(0, order.argsort())

    def by_slots(self, images: Tensor, index: Tensor) -> Tensor:
        """Run each expert at full capacity, padded with the first image, so that no shape depends on data."""
        count, experts = len(images), len(self.experts)
        slots = expert_capacity(self.gate.capacity[0] or experts, count, experts)
        slot = torch.where(index >= 0, index * slots + places_in_queue(index, experts), experts * slots)
        occupant = index.new_zeros(experts * slots + 1).scatter(
            0, slot, torch.arange(count, device=slot.device)
        )
        results = self._run(images.index_select(0, occupant[:-1]).split(slots))
        return torch.cat([*results, torch.zeros_like(results[0][:1])]).index_select(0, slot)

    def _run(self, shares: Sequence[Tensor]) -> list[Tensor]:
        return [
            expert(share.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)
            for expert, share in zip(self.experts, shares, strict=True)
            if len(share)
        ]
