import contextlib
import io
import json
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import torch

from reid_nas.arch import Architecture
from reid_nas.cli import main
from reid_nas.config import DataConfig, InitConfig
from reid_nas.config_files import load_config, parse_overrides
from reid_nas.data.inputs import open_dataset
from reid_nas.data.training_set import TrainingSet
from reid_nas.jobs.resolve import resolve_config, with_validation
from reid_nas.models.initialise import new_network
from reid_nas.training.trainer import Runtime, Trainer

ROOT = Path(__file__).parent.parent
STORED = ROOT / "tests" / "stored"
SIZE = (64, 32)
CPU = Runtime(torch.device("cpu"))
TINY = (
    *(
        f"model.space={ROOT / 'tests' / 'tiny_space.yaml'}",
        "data.height=64",
        "data.width=32",
    ),
    *("search.steps=24", "train.steps=40", "train.batch_size=16"),
    *("threads=1", "device=cpu", "precision=fp32"),
)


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
    return with_validation(resolve_config(config, CPU.device), [])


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
