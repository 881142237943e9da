from collections.abc import Sequence

import torch
from torch import Tensor, nn

from reid_nas.layers.switch import Routing, SwitchGate, expert_capacity, places_in_queue
from reid_nas.models.operations import build_operation
from reid_nas.models.parts import per_image_norm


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
        """Gives a graph of fixed shapes, for export and for counting costs."""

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
        """Each expert runs on exactly its own images. The host has to read how many those are."""
        order = index.argsort(stable=True)
        loads = torch.bincount(index + 1, minlength=len(self.experts) + 1).tolist()
        dropped, *shares = images.index_select(0, order).split(loads)
        results = self._run(shares)
        zeros = results[0].new_zeros(len(dropped), *results[0].shape[1:])
        return torch.cat([zeros, *results]).index_select(0, order.argsort())

    def by_slots(self, images: Tensor, index: Tensor) -> Tensor:
        """Each expert runs at its full capacity, padded with the first image, so no shape depends on data."""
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
