"""Run under torchrun by test_distributed.py: each rank saves its gradients and its last weights."""

import sys

import torch
from support import arch_of, tiny_config, training_set

from reid_nas.models.initialise import new_network
from reid_nas.nas.architect import Architect
from reid_nas.system.distributed import joined_processes
from reid_nas.training.runtime import Runtime
from reid_nas.training.stage_engine import StageEngine

CPU = torch.device("cpu")
CASES = [("dense", "train"), ("sampled", "train"), ("dense", "heldout"), ("sampled", "heldout")]


def engine_of(people, runtime, mode, objective, *words):
    config = tiny_config(
        f"search.mode={mode}", f"search.objective={objective}", "search.logits_warmup=0", *words
    )
    cell = {
        "operation": ["residual", "switch", "skip"],
        "experts": ["pointwise"] * 12,
        "outer": ["none", "instance"],
    }
    seen, held_out = training_set(people).hold_out(0.2, 0)
    network = new_network(arch_of(cell, cell), seen.num_identities, config.init, 0, sampled=mode == "sampled")
    for cell in network.cells().values():
        cell.operation["switch"].gate.switch_eps = 0  # the one noise that differs between ranks
    return StageEngine(
        network,
        seen,
        config,
        config.search,
        runtime,
        architect=Architect(network, config.search, runtime, 0, held_out),
    )


def first_gradients(engine):
    gradients, step = {}, engine.guard.step

    def record(*arguments):
        if not gradients:
            gradients.update(
                {k: v.grad.clone() for k, v in engine.network.named_parameters() if v.grad is not None}
            )
        step(*arguments)

    engine.guard.step = record
    engine.take_step(0, 0.5, 0.5)
    return gradients


if __name__ == "__main__":
    people, out = sys.argv[1:]
    with joined_processes(CPU) as dist_env:
        results = {}
        for case in CASES:
            engine = engine_of(people, Runtime(CPU, dist_env=dist_env), *case)
            gradients = first_gradients(engine)
            for step in range(1, 6):
                engine.take_step(step, 0.5, 0.5)
            results[case] = {"gradients": gradients, "weights": dict(engine.network.named_parameters())}
        torch.save(results, f"{out}/{dist_env.rank}.pt")
