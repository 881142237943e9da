"""The candidate operations. Each keeps height and width, and leaves the last norm to its cell."""

import re
from collections.abc import Callable

from torch import Tensor, nn

from reid_nas.arch import SKIP, SWITCH
from reid_nas.models.attention import ChannelGate
from reid_nas.models.parts import NormFactory, activated, conv, residual_output
from reid_nas.system.errors import InputError, did_you_mean

Operation = Callable[[int, int, NormFactory], nn.Module]


class Residual(nn.Sequential):
    """ResNet's basic block (He et al., 2016)."""

    def __init__(self, inputs: int, outputs: int, norm: NormFactory):
        super().__init__(
            activated(conv(inputs, outputs, 3), norm), residual_output(conv(outputs, outputs, 3))
        )


class InvertedResidual(nn.Sequential):
    """MobileNetV2's block (Sandler et al., 2018), expanding twofold."""

    def __init__(self, inputs: int, outputs: int, norm: NormFactory):
        wide = 2 * outputs
        super().__init__(
            activated(conv(inputs, wide), norm),
            activated(conv(wide, wide, 3, groups=wide), norm),
            residual_output(conv(wide, outputs)),
        )


class LargeKernel(nn.Sequential):
    """A 5x5 convolution into half the channels, and a 1x1 out of them."""

    def __init__(self, inputs: int, outputs: int, norm: NormFactory):
        narrow = max(1, outputs // 2)
        super().__init__(activated(conv(inputs, narrow, 5), norm), residual_output(conv(narrow, outputs)))


class Pointwise(nn.Sequential):
    """A 1x1 bottleneck: the cheapest carrier for an attention block."""

    def __init__(self, inputs: int, outputs: int, norm: NormFactory):
        narrow = max(1, outputs // 2)
        super().__init__(activated(conv(inputs, narrow), norm), residual_output(conv(narrow, outputs)))


class OmniScale(nn.Module):
    """OSNet's block (Zhou et al., 2019): streams of depth 1 to 4 behind one shared channel gate."""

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
    """OSNet's gated sum of scales, tapped from one chain of dense 3x3s, which a processor runs far faster."""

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


OPERATIONS: dict[str, Operation] = {
    "residual": Residual,
    "inverted_residual": InvertedResidual,
    "large_kernel": LargeKernel,
    "pointwise": Pointwise,
    "omni_scale": OmniScale,
    "multi_scale": MultiScale,
}


_OURS = frozenset(OPERATIONS)


def users_operations() -> list[str]:
    return [name for name in OPERATIONS if name not in _OURS]


def register_operation(name: str, operation: Operation) -> None:
    """Make `name` usable as a candidate and as an expert. A space that does not mention it gains it.

    Args:
        name: Lower-case letters, digits and underscores.
        operation: `operation(inputs, outputs, norm)` returns a module from [N, inputs, H, W] to
            [N, outputs, H, W]. It should make its norms with `norm(channels)`, since an expert may not
            use BatchNorm.
    """
    if not re.fullmatch(r"[a-z][a-z0-9_]{0,63}", name) or hasattr(nn.ModuleDict(), name):
        raise InputError(
            f"'{name}' cannot name an operation. Use lower-case letters, digits and underscores."
        )
    if name in (SKIP, SWITCH) or OPERATIONS.setdefault(name, operation) is not operation:
        raise InputError(f"There is already an operation called '{name}'. Choose another name.")


def build_operation(name: str, inputs: int, outputs: int, norm: NormFactory) -> nn.Module:
    if name not in OPERATIONS:
        raise InputError(
            f"Unknown operation '{name}'; {did_you_mean(name, [*OPERATIONS, SKIP, SWITCH])} "
            "An operation of your own needs reid_nas.register_operation first, as in a --plugin."
        )
    return OPERATIONS[name](inputs, outputs, norm)
