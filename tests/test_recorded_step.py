"""The recorded step, on the CPU. A stand-in for a CUDA graph replays kernels, and none of the Python."""

from contextlib import nullcontext
from unittest.mock import Mock

import pytest
import torch
from support import arch_of, trainer_of, training_set
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from reid_nas.config import InitConfig
from reid_nas.models.initialise import new_network


class Graph(TorchDispatchMode):
    replays = 0

    def __init__(self):
        super().__init__()
        self.kernels, self.has_just_run = [], True

    def __torch_dispatch__(self, kernel, types, args=(), kwargs=None):
        # segment_softmax checks its indices, on the CPU alone.
        if kernel is torch.ops.aten._local_scalar_dense.default:
            assert self.kernels[-1][0].__name__.startswith(("aminmax", "_local")), "the step reads the device"
        result = kernel(*args, **kwargs or {})
        if kernel.namespace == "aten" and not kernel.is_view:
            self.kernels.append((kernel, args, kwargs or {}, result))
        return result

    @torch.no_grad()
    def replay(self):
        for kernel, args, kwargs, result in () if self.has_just_run else self.kernels:
            for kept, new in zip(tree_leaves(result), tree_leaves(kernel(*args, **kwargs)), strict=True):
                if isinstance(kept, torch.Tensor) and kept is not new:
                    kept.copy_(new)
        self.has_just_run, Graph.replays = False, Graph.replays + 1


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    stand_ins = {"Stream": Mock(), "current_stream": Mock(), "stream": nullcontext, "CUDAGraph": Graph}
    for name, stand_in in (stand_ins | {"graph": lambda graph, stream: graph}).items():
        monkeypatch.setattr(torch.cuda, name, stand_in)
    for name in ("training.trainer._can_record", "training.optimisers._fuses_sgd", "data.batches._has_room"):
        monkeypatch.setattr(f"reid_nas.{name}", lambda *_: True)
    monkeypatch.setattr("reid_nas.data.batches.Batches.at", on_the_device)
    monkeypatch.setattr(Graph, "replays", 0)


def on_the_device(batches, step, scale=1.0):
    return batches.realised(batches.drawn(step), scale)


DENSE = ("search.mode=dense", "search.low_resolution=0", "search.logits_warmup=0.3", "search.fixed_lmda=true")


@pytest.mark.parametrize(
    ("cell", "words"),
    [
        ({}, ("train.optimizer=adamw", "train.lr=0.002", "train.low_resolution=0")),
        ({}, ("train.optimizer=sgd", "train.low_resolution=0", "augment.pad=4")),
        ({"operation": ["residual", "skip"]}, (*DENSE, "search.optimizer=sgd", "search.objective=train")),
        ({"inner": ["batch", "instance"]}, (*DENSE, "search.optimizer=adamw", "search.lr=0.002")),
    ],
    ids=["adamw", "sgd", "dense", "dense on held-out people"],
)
def test_replayed_steps_equal_plain_ones(as_on_a_gpu, people, cell, words):
    data = training_set(people)

    def trained(recorded):
        network = new_network(arch_of(cell), 20, InitConfig(), 0)
        trainer = trainer_of(network, data, f"cuda_graph={recorded}", *words, held_out=data)
        losses = [trainer.take_step(step, step / 14, step / 14)["loss"] for step in range(14)]
        return losses, network.state_dict()

    torch.testing.assert_close(trained(True), trained(False), atol=1e-4, rtol=1e-3)
    assert Graph.replays >= 8
