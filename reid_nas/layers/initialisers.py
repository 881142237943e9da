import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

from reid_nas.system.errors import InputError, did_you_mean

Initialiser = Callable[[Tensor], Tensor]


def get_init(name: str, *, sigma: float = 0.02, num_layers: int = 1, dim: int | None = None) -> Initialiser:
    """Return a function that fills a weight in place.

    `num_layers` is the depth of one path. `dim` is the width, by default the tensor's fan-in.
    """
    if sigma <= 0 or num_layers < 1 or (dim is not None and dim < 1):
        raise InputError(f"sigma, num_layers and dim must be positive; got {sigma}, {num_layers} and {dim}.")

    def width(tensor: Tensor) -> int:
        return dim or (tensor[0].numel() if tensor.ndim > 1 else tensor.numel())

    fills: dict[str, Initialiser] = {
        "normal": partial(nn.init.normal_, std=sigma),
        "scaled_normal": partial(nn.init.normal_, std=sigma / math.sqrt(2 * num_layers)),
        "single_residual_scaled_normal": partial(nn.init.normal_, std=sigma / math.sqrt(num_layers)),
        "orthogonal": lambda t: nn.init.orthogonal_(t).mul_(math.sqrt(2)),
        "scaled_orthogonal": lambda t: nn.init.orthogonal_(t).mul_(math.sqrt(2 / num_layers)),
        "xavier_uniform": nn.init.xavier_uniform_,
        "xavier_normal": nn.init.xavier_normal_,
        "wang_init": lambda t: t.normal_(std=2 / (num_layers * math.sqrt(width(t)))),
        "small_init": lambda t: t.normal_(std=math.sqrt(2 / (5 * width(t)))),
        "kaiming": nn.init.kaiming_normal_,
        "kaiming_normal": nn.init.kaiming_normal_,
        "kaiming_uniform": nn.init.kaiming_uniform_,
    }
    if name not in fills:
        raise InputError(f"Unknown initialiser '{name}'; {did_you_mean(name, fills)}")

    @torch.no_grad()
    def initialise(tensor: Tensor) -> Tensor:
        # QR needs a contiguous tensor of at least single precision.
        dtype = torch.promote_types(tensor.dtype, torch.float32)
        return tensor.copy_(fills[name](torch.empty(tensor.shape, dtype=dtype, device=tensor.device)))

    return initialise
