"""What a network costs, counted by tracing it, so that a new operation needs no formula."""

from dataclasses import astuple, dataclass
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils.flop_counter import flop_registry

from reid_nas.models.muon import is_matrix, orthogonalising_macs
from reid_nas.models.shapes import CostTarget
from reid_nas.models.switch import Switch
from reid_nas.models.winograd import winograd_is_faster


@dataclass
class _Work:
    macs: int = 0
    depthwise_macs: int = 0
    winograd_macs: int = 0
    values_written: int = 0
    kernels: int = 0


# Nanoseconds of training for each unit of an image's forward work, fitted on one AVX2 core in fp32.
# Fixed, so that a seed gives the same search on any machine at any load; only their ratios matter.
# docs/search.md says how well they predict.
_NANOSECONDS_PER_WORK = (0.084, 0.25, -0.037, 1.3, 2150.0)
# 0.02 ns for each of Muon's multiply-adds, shared by 64 images that have 0.63 of their pixels on average.
_NANOSECONDS_PER_MUON_MAC = 0.02 / 64 / 0.63


class _Counter(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.work = _Work()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if formula := flop_registry.get(func.overloadpacket):
            macs = formula(*args, **(kwargs or {}), out_val=result) // 2
            self.work.macs += macs
            if func is torch.ops.aten.convolution.default:
                outputs, inputs, *kernel = args[1].shape
                if inputs == 1:
                    self.work.depthwise_macs += macs
                elif (
                    kernel == [3, 3]
                    and args[3][0] == 1
                    and winograd_is_faster(64, inputs, outputs, *result.shape[2:])
                ):
                    self.work.winograd_macs += macs
        written = result[0] if isinstance(result, tuple) and result else result
        if isinstance(written, Tensor) and not func.is_view and written.numel():
            self.work.values_written += written.numel()
            self.work.kernels += 1
        return result


def _trace(module: nn.Module, example: Tensor) -> _Work:
    with torch.no_grad(), _Counter() as counter:
        module(example)
    return counter.work


def _keep_dearest_expert(switch: Switch, arguments: tuple[Tensor]) -> None:
    with _disable_current_modes():
        switch.experts = nn.ModuleList([max(switch.experts, key=lambda e: _trace(e, *arguments).macs)])


@lru_cache(maxsize=4096)
def _measure(target: CostTarget) -> tuple[list[torch.Size], _Work]:
    """The shape of each parameter, and one image's work."""
    with torch.device("meta"):
        module, example = target.build(), target.example()
    shapes = [parameter.shape for parameter in module.parameters()]
    for part in module.modules():
        if isinstance(part, Switch):
            part.register_forward_pre_hook(_keep_dearest_expert)
    return shapes, _trace(module, example)


def count_params(target: CostTarget) -> int:
    """Every expert, and no classifier."""
    return sum(shape.numel() for shape in _measure(target)[0])


def count_macs(target: CostTarget) -> int:
    """One image's multiply-adds, through the dearest expert of each switch."""
    return _measure(target)[1].macs


def training_seconds(target: CostTarget) -> float:
    """An estimate of one core's time to train on one image. Multiply-adds alone are a poor guide to it."""
    terms = zip(astuple(_measure(target)[1]), _NANOSECONDS_PER_WORK, strict=True)
    return 1e-9 * sum(count * rate for count, rate in terms)


def muon_seconds(target: CostTarget) -> float:
    """What the optimiser adds to `training_seconds`. Behind a large head it is nearly half of a step."""
    matrices = filter(is_matrix, _measure(target)[0])
    macs = sum(orthogonalising_macs(shape[0], shape[1:].numel()) for shape in matrices)
    return 1e-9 * _NANOSECONDS_PER_MUON_MAC * macs


def inference_work(target: CostTarget) -> tuple[float, ...]:
    """The counts that latency roughly adds up from."""
    parameters, work = count_params(target), _measure(target)[1]
    return work.macs - work.depthwise_macs, work.depthwise_macs, work.values_written, work.kernels, parameters
