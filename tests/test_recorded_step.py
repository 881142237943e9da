"""The GPU's ways, on the CPU. A stand-in for a CUDA graph replays kernels, and none of the Python."""

from contextlib import nullcontext
from unittest.mock import Mock

import pytest
import torch
from support import TINY, arch_of, cli, hold_out, trainer_of, training_set
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from reid_nas.config import InitConfig
from reid_nas.data.augmentation import apply_with_torch
from reid_nas.models.initialise import new_network
from reid_nas.training.cuda_graph import WARM_UP_STEPS
from reid_nas.training.muon import TF32_ROUNDS, orthogonalised

aten = torch.ops.aten


class Graph(TorchDispatchMode):
    replays = 0

    def __init__(self):
        super().__init__()
        self.kernels, self.has_just_run = [], True

    def __torch_dispatch__(self, kernel, types, args=(), kwargs=None):
        # segment_softmax checks its indices, on the CPU alone.
        reads = kernel is aten._local_scalar_dense.default
        if reads and not self.kernels[-1][0].__name__.startswith(("aminmax", "_local")):
            raise RuntimeError("the step reads the device")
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
    for name in ("Stream", "current_stream", "get_sync_debug_mode", "set_sync_debug_mode"):
        monkeypatch.setattr(torch.cuda, name, Mock())
    for name, stand_in in {"stream": nullcontext, "CUDAGraph": Graph, "graph": lambda g, stream: g}.items():
        monkeypatch.setattr(torch.cuda, name, stand_in)
    for name in ("training.trainer._has_graphs", "training.optimisers._fuses_sgd"):
        monkeypatch.setattr(f"reid_nas.{name}", lambda *_: True)
    monkeypatch.setattr("reid_nas.data.batches._resident", lambda images, _: torch.tensor(images))
    monkeypatch.setattr("reid_nas.data.batches._augmented", apply_with_torch)
    monkeypatch.setattr(Graph, "replays", 0)


def assert_recording_changes_nothing(people, cell, *words, steps=14, prepare=lambda network: None):
    data, held_out = hold_out(training_set(people), 4)

    def trained(recorded):
        prepare(network := new_network(arch_of(cell), 16, InitConfig(), 0))
        judges = held_out if "search.objective=heldout" in words else None
        trainer = trainer_of(network, data, f"cuda_graph={recorded}", *words, held_out=judges)
        losses = [trainer.take_step(step, step / steps, step / steps)["loss"] for step in range(steps)]
        return losses, network.state_dict()

    torch.testing.assert_close(trained(True), trained(False), atol=1e-4, rtol=1e-3, equal_nan=True)


DENSE = ("search.mode=dense", "search.logits_warmup=0.3", "search.lmda_decay_step=-1")


@pytest.mark.parametrize(
    ("cell", "words"),
    [
        ({}, ("train.optimizer=muon", "train.lr=0.005")),
        ({}, ("train.optimizer=sgd", "augment.pad=4")),
        ({"operation": ["residual", "skip"]}, (*DENSE, "search.optimizer=sgd")),
        (
            {"inner": ["batch", "instance"]},
            (*DENSE, "search.optimizer=adamw", "search.lr=0.002", "search.objective=heldout"),
        ),
    ],
    ids=["muon", "sgd", "dense", "dense on held-out people"],
)
def test_replayed_steps_equal_plain_ones(as_on_a_gpu, people, cell, words):
    assert_recording_changes_nothing(people, cell, *words)
    assert Graph.replays >= 8


@pytest.mark.parametrize("fault", [1.0, torch.nan])
def test_a_replay_that_differs_is_undone_and_not_repeated(as_on_a_gpu, people, monkeypatch, caplog, fault):
    networks = []

    def replay_wrongly(graph):
        Graph.replays += 1
        for tensor in networks[-1].state_dict().values():
            tensor.add_(fault if tensor.is_floating_point() else 1)

    monkeypatch.setattr(Graph, "replay", replay_wrongly)
    assert_recording_changes_nothing(people, {}, steps=7, prepare=networks.append)
    assert Graph.replays == caplog.text.count("replay differs from an ordinary step") == 1


def test_a_step_that_reads_the_device_is_not_recorded(as_on_a_gpu, people, caplog):
    def add_a_read(network):
        network.head.register_forward_pre_hook(lambda _, inputs: inputs[0][0].sum().item() and None)

    assert_recording_changes_nothing(people, {}, steps=7, prepare=add_a_read)
    assert Graph.replays == 0 and caplog.text.count("cannot be recorded") == 1


def test_a_skipped_step_only_puts_the_recording_off(as_on_a_gpu, people, caplog):
    def overflow_once(network):
        factors = iter([1] * WARM_UP_STEPS + [torch.inf])
        network.classifier.register_forward_hook(lambda *call: call[-1] * next(factors, 1))

    assert_recording_changes_nothing(people, {}, steps=7, prepare=overflow_once)
    assert Graph.replays == 7 - WARM_UP_STEPS - 1 and "cannot be recorded" not in caplog.text


class TF32(TorchDispatchMode):
    """The factors of a product keep ten bits of their mantissas."""

    def __torch_dispatch__(self, kernel, types, args=(), kwargs=None):
        if kernel in (aten.bmm.default, aten.baddbmm.default):
            rounded = (((x.view(torch.int32) + 0x1000) & ~0x1FFF).view(torch.float32) for x in args[-2:])
            args = (*args[:-2], *rounded)
        return kernel(*args, **kwargs or {})


@pytest.mark.parametrize("rank", [1, 4, 32])
def test_muon_stays_orthogonal_in_tf32(rank):
    gradients = torch.randn(8, 32, rank) @ torch.randn(8, rank, 120)
    with TF32():
        updates = orthogonalised(gradients, TF32_ROUNDS)
    largest = torch.linalg.matrix_norm(updates, 2)
    assert largest.min() > 0.65 and largest.max() < 1.25


@pytest.mark.parametrize(("mode", "is_tuned"), [("dense", True), ("sampled", False)])
def test_cudnn_is_tuned_only_where_shapes_recur(people, mode, is_tuned):
    space, seen = arch_of({"operation": ["residual", "skip"]}), set()
    network = new_network(space, 20, InitConfig(), 0, sampled=mode == "sampled")
    network.register_forward_pre_hook(lambda *_: seen.add(torch.backends.cudnn.benchmark))
    trainer_of(network, training_set(people), f"search.mode={mode}").take_step(0, 0.5, 0.5)
    assert seen == {is_tuned} and not torch.backends.cudnn.benchmark


@pytest.mark.parametrize(
    ("where", "words", "names_keys"),
    [
        ("trainer.Trainer.take_step", (), True),
        ("validation.refresh_statistics", ("search.validate_every=0.5",), False),
        ("validation.refresh_statistics", (), False),
    ],
    ids=["a step", "validation", "finalists"],
)
def test_running_out_of_memory_names_only_keys_that_help(
    people, tmp_path, monkeypatch, where, words, names_keys
):
    monkeypatch.setattr(f"reid_nas.training.{where}", Mock(side_effect=torch.OutOfMemoryError))
    outcome = cli("search", "--data", people, "--out", tmp_path, *TINY, "search.steps=2", *words)
    assert outcome.status == 1 and "Out of memory" in outcome.err
    assert ("train.accumulate" in outcome.err) == names_keys
