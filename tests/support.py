import contextlib
import copy
import io
import json
import os
import signal
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch.utils.flop_counter import FlopCounterMode

from reid_nas.arch import Architecture
from reid_nas.cli import main
from reid_nas.config import DataConfig, InitConfig
from reid_nas.config_files import load_config, parse_overrides
from reid_nas.data.inputs import open_dataset
from reid_nas.data.training_set import TrainingSet
from reid_nas.export.latency import Timer
from reid_nas.jobs.resolve import resolve_config, with_validation_and_distill
from reid_nas.models.batch_norm import batch_norms
from reid_nas.models.cost import with_fixed_shapes
from reid_nas.models.initialise import new_network
from reid_nas.training.trainer import Runtime, Trainer

ROOT = Path(__file__).parent.parent
STORED = ROOT / "tests" / "stored"
SIZE = (64, 32)
CPU = Runtime(torch.device("cpu"))
_PLAINLY = ("train.batch_size=16", "threads=1", "device=cpu", "precision=fp32")
SMALL = ("data.height=64", "data.width=32", *_PLAINLY)
TINY = (f"model.space={ROOT / 'tests' / 'tiny_space.yaml'}", "search.steps=24", "train.steps=40", *SMALL)
BLOCKS = (f"model.space={ROOT / 'tests' / 'tiny_template.yaml'}", "model.weights=none", *_PLAINLY)
"""A search over the sizes, cuts and blocks of timm's `test_efficientnet`."""


@dataclass
class Outcome:
    status: int
    out: str
    err: str

    def json(self):
        assert self.status == 0, self.err
        return json.loads(self.out)

    def refused(self, *words):
        return self.status == 2 and not self.out and all(str(word) in self.err for word in words)


def cli(*words):
    """The command line, in this process: a new one would spend seconds on imports."""
    out, err, status = io.StringIO(), io.StringIO(), 0
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        try:
            main([str(word) for word in words])
        except SystemExit as ending:
            status = ending.code
    return Outcome(status, out.getvalue(), err.getvalue())


def at_step(monkeypatch, stage, number, action):
    take_step = Trainer.take_step

    def watched(trainer, step, *arguments, **options):
        if (trainer.stage, step) == (stage, number):
            action(trainer)
        return take_step(trainer, step, *arguments, **options)

    monkeypatch.setattr(Trainer, "take_step", watched)


def interrupted(command, stage, number, kind=signal.SIGINT):
    with pytest.MonkeyPatch.context() as patch:
        at_step(patch, stage, number, lambda _: signal.raise_signal(kind))
        return cli(*command)


def macs_of(module, size):
    with FlopCounterMode(display=False) as counter, torch.no_grad():
        with_fixed_shapes(copy.deepcopy(module))(torch.zeros(1, 3, *size))
    return counter.get_total_flops() // 2


def latency_by_work(module, size):
    return 0.01 + macs_of(module, size) / 1e6


def spare_timing(patch):
    """Spares a run its exports and its report. A "graph" is its latency as text, the same at any load."""

    def graph(module, size):
        return str(latency_by_work(module, size)).encode()

    def latencies_ms(_, graphs):
        return [float(one) if len(one) < 30 else 1.0 for one in graphs]

    patch.setattr("reid_nas.nas.limits.timing_graph", graph)
    patch.setattr("reid_nas.export.timing_graph.timing_graph", graph)
    patch.setattr("reid_nas.jobs.pipeline.refresh_page", lambda _: None)
    patch.setattr(Timer, "latencies_ms", latencies_ms)
    patch.setattr(
        "reid_nas.jobs.pipeline.write_onnx",
        lambda network, size, path: path.write_bytes(graph(network, size)),
    )


def same_weights(one, other):
    one, other = load_file(one), load_file(other)
    return one.keys() == other.keys() and all(torch.equal(one[key], other[key]) for key in one)


def torchrun(*words, **options):
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    command += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1", *map(str, words)]
    loopback = {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"}
    return subprocess.Popen(
        command,
        env=os.environ | loopback,
        text=True,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        **options,
    )


def tiny_config(*words):
    return load_config("cpu", parse_overrides([*TINY, *words]))


def resolved(config):
    return with_validation_and_distill(resolve_config(config, CPU.device), [])


def trainer_of(network, data, *words, runtime=CPU, **options):
    return Trainer(network, data, resolved(tiny_config(*words)), runtime, **options)


def hold_out(data, people):
    return data.set_aside(data.people[:people])


def training_set(folder):
    return TrainingSet.join([open_dataset(folder, DataConfig())], SIZE)


def arch_of(*cells, width=8, **rest):
    """One cell in each stage."""
    stages = [
        {"channels": width * (n + 1), "entry": "conv" if n else "none", "cells": [cell]}
        for n, cell in enumerate(cells)
    ]
    return Architecture.model_validate({"input": SIZE, "stem": {"channels": width}, "stages": stages} | rest)


def network_of(arch, classes=5, seed=0, **options):
    """With statistics, scales and routers as uneven as training leaves them."""
    network = new_network(arch, classes, InitConfig(), seed, **options)
    with torch.no_grad():
        for name, weight in network.named_parameters():
            if weight.ndim == 1 or "router" in name:
                weight.add_(0.3 * torch.randn_like(weight))
        for _ in range(20):
            network(images(8))
    return network.eval()


def images(count, size=SIZE):
    return torch.randn(count, 3, *size) + torch.randn(count, 3, 1, 1)


def read_json(path):
    return json.loads(Path(path).read_text())


def weights_file(name, folder):
    """Of a timm model or an OSNet, with scales and statistics as uneven as training leaves them."""
    model = library_model(name)
    with torch.no_grad():
        for weight in model.parameters():
            weight.add_((0.2 if weight.ndim == 1 else 0.02) * torch.randn_like(weight))
        for norm in batch_norms(model):
            norm.momentum = None
        model(images(4, model.pretrained_cfg["input_size"][1:] if "vit" in name else SIZE))
    torch.save(model.state_dict(), path := folder / f"{name}.pth")
    return path


def library_model(name, weights=None, **options):
    import timm

    from reid_nas.system.torchreid_parts import models

    if name.startswith("osnet"):
        model = models.build_model(name, 1, pretrained=False)
        if weights:
            model.load_state_dict(torch.load(weights))
        return model
    overlay = {"file": str(weights)} if weights else None
    return timm.create_model(name, pretrained=bool(weights), pretrained_cfg_overlay=overlay, **options)
