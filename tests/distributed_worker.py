"""Run under torchrun by test_distributed.py: each rank saves its gradients and its last weights.

Any further arguments are commands, which run here because new processes would spend seconds on imports.
"""

import shlex
import sys

import torch
from support import arch_of, cli, hold_out, trainer_of, training_set

from reid_nas.config import InitConfig
from reid_nas.models.initialise import new_network
from reid_nas.system.distributed import joined_processes
from reid_nas.training.trainer import Runtime

CPU = torch.device("cpu")
CASES = [("dense", "train"), ("sampled", "train"), ("dense", "heldout"), ("sampled", "heldout")]


def searcher_of(people, runtime, mode, objective, *words):
    cell = {
        "operation": ["residual", "switch", "skip"],
        "experts": ["pointwise"] * 12,
        "outer": ["none", "instance"],
    }
    seen, held_out = hold_out(training_set(people), 4)
    network = new_network(
        arch_of(cell, cell), seen.num_identities, InitConfig(), 0, sampled=mode == "sampled"
    )
    for cell in network.trunk.cells().values():
        cell.operation["switch"].gate.switch_eps = 0  # the one noise that differs between ranks
    words = (f"search.mode={mode}", f"search.objective={objective}", "search.logits_warmup=0", *words)
    return trainer_of(
        network, seen, *words, runtime=runtime, held_out=held_out if objective == "heldout" else None
    )


def first_gradients(trainer):
    gradients, step = {}, trainer.engine.guard.step

    def record(*arguments):
        if not gradients:
            gradients.update(
                {k: v.grad.clone() for k, v in trainer.network.named_parameters() if v.grad is not None}
            )
        step(*arguments)

    trainer.engine.guard.step = record
    trainer.take_step(0, 0.5, 0.5)
    return gradients


if __name__ == "__main__":
    people, out, *commands = sys.argv[1:]
    with joined_processes(CPU) as dist_env:
        results = {}
        for case in CASES:
            trainer = searcher_of(people, Runtime(CPU, dist_env), *case)
            gradients = first_gradients(trainer)
            for step in range(1, 6):
                trainer.take_step(step, 0.5, 0.5)
            results[case] = {"gradients": gradients, "weights": dict(trainer.network.named_parameters())}
        torch.save(results, f"{out}/{dist_env.rank}.pt")
        for command in commands:
            outcome = cli(*shlex.split(command))
            assert outcome.status == 0, outcome.err
