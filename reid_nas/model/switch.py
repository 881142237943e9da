from collections.abc import Sequence

import torch
from torch import Tensor, nn

from reid_nas.layers.switch import Routing, SwitchGate
from reid_nas.model.operations import build_operation
from reid_nas.model.parts import per_image_norm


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
        routing = self.gate(self.centre(x.mean((2, 3), dtype=self.gate.router.weight.dtype)))
        if self.run_every_expert:
            result = self.experts[0](x)
            for number, expert in enumerate(self.experts[1:], 1):
                result = torch.where((routing.index == number).view(-1, 1, 1, 1), expert(x), result)
            return result, routing

        # As [N, H, W, C], so that gathering rows keeps channels-last.
        images = x.permute(0, 2, 3, 1)
        order = routing.index.argsort(stable=True)
        loads = torch.bincount(routing.index + 1, minlength=len(self.experts) + 1).tolist()
        dropped, *shares = images.index_select(0, order).split(loads)
        results = [
            expert(share.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)
            for expert, share in zip(self.experts, shares, strict=True)
            if len(share)
        ]
        zeros = results[0].new_zeros(len(dropped), *results[0].shape[1:])
        return torch.cat([zeros, *results]).index_select(0, order.argsort()).permute(0, 3, 1, 2), routing
