"""Removes a camera's style from feature maps, by a norm or by a switch that routes each image among norms.

An image's style is the mean and the deviation of each of its channels (Huang and Belongie, 2017). These
norms replace it by the data's usual style, so a pretrained network behind them still gets what it expects.
"""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from reid_nas.arch import SWITCH
from reid_nas.models.norm import EPS, by_moments

EXPERTS = ("none", "centre", "instance")
"""What a switch routes among: no norm, the image's mean replaced, and its deviation replaced too."""
Weights = Mapping[str, Tensor | float]


class StyleNorm(nn.Module):
    """Applies any mix of the `EXPERTS` and the switch as one scale and one shift, at the cost of one norm."""

    def __init__(self, candidates: Sequence[str], channels: int):
        super().__init__()
        # Their running means are the usual style, and their outputs say how unusual an image's is.
        self.mean = nn.BatchNorm1d(channels, affine=False)
        self.log_deviation = nn.BatchNorm1d(channels, affine=False)
        self.router = nn.Linear(2 * channels, len(EXPERTS)) if SWITCH in candidates else None

    def forward(self, x: Tensor, gate: str | Mapping[str, Tensor]) -> Tensor:
        if gate == "none":
            return x
        weights: Weights = {gate: 1.0} if isinstance(gate, str) else gate
        if self.training and x.is_cpu and not torch.compiler.is_compiling():

            def affine(mean: Tensor, variance: Tensor) -> tuple[Tensor, Tensor]:
                scale, new_mean = self._restyled(mean, variance, weights)
                return scale, new_mean - scale * mean

            return by_moments(x, affine)
        dtype, channels = self.mean.get_buffer("running_mean").dtype, x.shape[1]
        mean = x.to(dtype).mean((2, 3), keepdim=True)
        centred = x - mean
        scale, new_mean = self._restyled(mean.flatten(1), (centred * centred).mean((2, 3)), weights)
        return (centred * scale.view(-1, channels, 1, 1) + new_mean.view(-1, channels, 1, 1)).to(x.dtype)

    def _restyled(self, mean: Tensor, variance: Tensor, weights: Weights) -> tuple[Tensor, Tensor]:
        """Return the factor on each channel's deviation, and its new mean. All are [images, channels]."""
        log_deviation = 0.5 * (variance + EPS).log()
        style = [self.mean(mean), self.log_deviation(log_deviation)]
        of_deviation = weights.get("instance", 0.0)
        of_mean = of_deviation + weights.get("centre", 0.0)
        if SWITCH in weights:
            assert self.router is not None
            routes = self.router(torch.cat(style, dim=1)).to(mean.dtype).softmax(dim=1) * weights[SWITCH]
            _, centre, instance = routes.split(1, dim=1)
            of_mean, of_deviation = of_mean + centre + instance, of_deviation + instance
        scale = (of_deviation * (_usual(self.log_deviation, log_deviation) - log_deviation)).exp()
        return scale, mean + of_mean * (_usual(self.mean, mean) - mean)


def _usual(norm: nn.BatchNorm1d, values: Tensor) -> Tensor:
    """Return the mean that `norm` takes out: the batch's in training, and its running one otherwise."""
    return values.mean(0) if norm.training else norm.get_buffer("running_mean")
