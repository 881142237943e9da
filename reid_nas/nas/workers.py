"""Trials side by side, each in a process of its own, so that one that crashes takes no other with it."""

import logging
import multiprocessing
import os
import shutil
from collections.abc import Mapping, Sequence
from concurrent.futures import BrokenExecutor
from dataclasses import dataclass
from typing import Self

import torch
from filelock import FileLock
from loky import ProcessPoolExecutor

from reid_nas.data.dataset import Dataset
from reid_nas.data.training_set import TrainingSet
from reid_nas.footage.labelling import TrackLabeller
from reid_nas.models import operations
from reid_nas.models.file import save_model
from reid_nas.nas.architect import Architect
from reid_nas.run_folder import RunFolder
from reid_nas.spec.plan import Identities, SupernetRecipe
from reid_nas.system.errors import first_line
from reid_nas.system.hardware import using_threads
from reid_nas.system.process import keep_freed_memory
from reid_nas.training.runtime import Runtime
from reid_nas.training.trial import Trial, run_trial

_GPU_BYTES_PER_TRIAL = 10e9
_IDLE_SECONDS = 300
"""After which a worker ends, so that a killed search leaves none behind."""


@dataclass(frozen=True)
class Task:
    trial: Trial
    sources: Sequence[Dataset]
    identities: Identities
    folder: RunFolder


def devices_of(device: torch.device) -> list[torch.device]:
    """One process uses every GPU, and under `torchrun` each uses its own."""
    if device.type == "cuda" and "LOCAL_RANK" not in os.environ:
        return [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    return [device]


def default_workers(device: torch.device) -> int:
    """Each needs a core, on a GPU too."""
    if multiprocessing.current_process().daemon:  # which may start no others
        return 1
    cores = torch.get_num_threads()
    if device.type != "cuda":
        return cores if device.type == "cpu" else 1
    memories = [torch.cuda.get_device_properties(one).total_memory for one in devices_of(device)]
    return max(len(memories), min(cores, sum(int(memory // _GPU_BYTES_PER_TRIAL) for memory in memories)))


def _train(task: Task, device: torch.device) -> None:
    trial, folder, runtime, recipe = task.trial, task.folder, Runtime(device), task.trial.recipe
    assert trial.arch.input is not None
    data, validation = TrainingSet.join(task.sources, trial.arch.input).set_aside(task.identities.validation)
    if isinstance(recipe, SupernetRecipe):
        seen, held_out = data.set_aside(task.identities.logits)
        outcome = run_trial(
            trial,
            seen,
            validation,
            runtime,
            folder,
            lambda net: Architect(net, recipe, runtime, trial.seed, held_out),
        )
    else:
        outcome = run_trial(trial, data, validation, runtime, folder, labeller=TrackLabeller())
    assert outcome.validation is not None
    save_model(outcome.network, data.size, folder.model_file)
    folder.trial.write(
        {"name": folder.path.name, "seed": trial.seed, **outcome.length, "validation": outcome.validation}
    )
    shutil.rmtree(folder.checkpoints)


def _attempt(task: Task, device: torch.device, threads: int) -> str | None:
    """Why the trial failed, if it did. A fault of the machine, such as a full disk, is raised."""
    # A killed search's worker may still be at it.
    with using_threads(threads), FileLock(task.folder.path / ".lock"):
        try:
            if not task.folder.trial.exists():
                with torch.cuda.device(device if device.type == "cuda" else -1):
                    _train(task, device)
        except OSError:
            raise
        except Exception as error:
            return first_line(error)
    return None


def _set_up_worker(known: Mapping[str, operations.Operation]) -> None:
    keep_freed_memory()
    logging.getLogger("reid_nas").setLevel(logging.ERROR)
    operations.OPERATIONS.update(known)


class Workers:
    """With one worker, trials run in this process."""

    def __init__(self, count: int, device: torch.device):
        devices = devices_of(device)
        self._devices = [devices[number % len(devices)] for number in range(count)]
        self._threads = max(1, torch.get_num_threads() // count)
        self._pools: dict[int, ProcessPoolExecutor] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for pool in self._pools.values():
            pool.shutdown(kill_workers=True)

    def _pool(self, number: int) -> ProcessPoolExecutor:
        if number not in self._pools:
            self._pools[number] = ProcessPoolExecutor(
                1, timeout=_IDLE_SECONDS, initializer=_set_up_worker, initargs=(operations.OPERATIONS,)
            )
        return self._pools[number]

    def run(self, tasks: Sequence[Task]) -> list[str | None]:
        """For each task, why it failed, or None."""
        if len(self._devices) == 1:
            return [_attempt(task, self._devices[0], self._threads) for task in tasks]
        slots = [number % len(self._devices) for number in range(len(tasks))]
        futures = [
            self._pool(slot).submit(_attempt, task, self._devices[slot], self._threads)
            for slot, task in zip(slots, tasks, strict=True)
        ]
        errors: list[str | None] = []
        for slot, future in zip(slots, futures, strict=True):
            try:
                errors.append(future.result())
                if errors[-1] and self._devices[slot].type == "cuda" and slots.count(slot) == 1:
                    self._pools.pop(slot).shutdown()  # a CUDA error would fail every later trial there
            except BrokenExecutor:
                self._pools.pop(slot, None)
                errors.append("its process was killed, as for a lack of memory")
        return errors
