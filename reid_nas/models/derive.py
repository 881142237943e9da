"""From a supernet to one of its paths."""

from collections.abc import Iterable, Mapping

import torch
from torch import Tensor, nn

from reid_nas.arch import Architecture
from reid_nas.models.network import Network
from reid_nas.models.parts import batch_norms
from reid_nas.models.weights_io import load_exactly


def inherit(network: nn.Module, state: Mapping[str, Tensor], source: object) -> None:
    """Fill all of `network` from a state that may hold more; the classifier too, if it is there."""
    own = network.state_dict()
    kept = {key: value for key, value in own.items() if key.startswith("classifier.")}
    load_exactly(network, kept | {key: value for key, value in state.items() if key in own}, source)


def derive(supernet: Network, arch: Architecture) -> Network:
    """The network that computes this path of the supernet, with its weights."""
    network = Network(arch, supernet.num_classes)
    inherit(network, supernet.state_dict(), "the supernet")
    return network.to(next(supernet.parameters()).device)


@torch.no_grad()
def reestimate_batch_norm(network: Network, batches: Iterable[Tensor]) -> None:
    """The supernet's statistics are those of a mix of paths, and fit none of them."""
    norms = {norm: norm.momentum for norm in batch_norms(network)}
    network.eval()  # so that routers add no noise and drop nothing
    for norm in norms:
        norm.reset_running_stats()
        norm.momentum = None
        norm.train()
    for images in batches:
        network(images)
    for norm, momentum in norms.items():
        norm.momentum = momentum
    network.eval()


def inherit_in_towers(network: Network, supernet: Network, source: object) -> None:
    """Each tower starts from the supernet's last stage. The head is new: its features are shared out."""
    last = supernet.trunk.stages[-1].state_dict()
    towers = {
        f"trunk.side_stages.{n}.{key}": value
        for n in range(network.arch.towers)
        for key, value in last.items()
    }
    inherit(network, towers | supernet.state_dict() | network.head.state_dict(prefix="head."), source)
