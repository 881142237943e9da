"""Contenders take turns, so that a change in the machine's load falls on all of them alike."""

import io
import multiprocessing
import time
from contextlib import ExitStack, redirect_stdout, suppress
from multiprocessing.connection import Connection
from pathlib import Path
from statistics import median
from typing import Any

import torch

from reid_nas.bench.cases import CASES, HAND_CUT, OURS, TIMM, TORCHREID, UNFROZEN, Arena
from reid_nas.config_files import Overrides, load_config
from reid_nas.data.checks import require_scorable, without_unreadable
from reid_nas.data.files import split_box
from reid_nas.data.generated import demo_dataset
from reid_nas.results import Result
from reid_nas.system.errors import InputError, RunError
from reid_nas.system.hardware import choose_threads, describe_hardware
from reid_nas.system.process import keep_freed_memory, peak_memory_bytes
from reid_nas.system.progress import log

_DESCRIPTIONS = {
    "search": "a dense step of the osnet_ain preset; data included",
    "train": "a training step of OSNet-AIN, and of hand_cut by the default recipe; data included",
    "embed": "files to features with osnet_x0_25",
    "evaluate": "a distance matrix to CMC and mAP",
    "rerank": "features to re-ranked scores",
}
_RIVALS = {OURS: TORCHREID, HAND_CUT: TIMM, UNFROZEN: TIMM}


def _contend(work: str, name: str, arena: Arena, threads: int, pipe: Connection) -> None:
    if name.startswith(OURS):
        keep_freed_memory()
    torch.set_num_threads(threads)
    on_gpu = arena.device.type == "cuda"
    with redirect_stdout(io.StringIO()), suppress(EOFError, KeyboardInterrupt):
        turn = CASES[work][name](arena)
        repeats = turn.warm_ups
        while True:
            start, outcome = time.perf_counter(), None
            for _ in range(repeats):
                outcome = turn.work()
            if on_gpu:
                torch.cuda.synchronize()
            seconds = (time.perf_counter() - start) / turn.repeats
            peak = torch.cuda.max_memory_allocated() if on_gpu else peak_memory_bytes()
            score = {"mAP": outcome} if isinstance(outcome, float) else {}
            pipe.send((seconds, turn.facts | score | {"peak_bytes": peak}))
            pipe.recv()
            repeats = turn.repeats


def _answer(name: str, pipe: Any) -> Any:
    try:
        return pipe.recv()
    except EOFError:
        raise RunError(
            f"The process for '{name}' ended early. If no error is shown above, it ran out of memory."
        ) from None


def bench(work: str, data: Path | None, features: Path | None, rounds: int, overrides: Overrides) -> Result:
    if features and work not in ("evaluate", "rerank"):
        raise InputError("--features is for `bench evaluate` and `bench rerank`.")
    arena = Arena(str(data or demo_dataset()), features, overrides)
    if any(split_box(crop.path)[1] for crops in arena.dataset.splits().values() for crop in crops):
        raise InputError(f"{data} lists boxes, which torchreid cannot read. Give a dataset of crops.")
    require_scorable(without_unreadable(arena.dataset, skip=False))
    arena.features if features else arena.osnet_ain()  # any fault in them is reported from here
    threads = choose_threads(load_config("cpu", overrides).threads)
    context = multiprocessing.get_context("spawn")
    pipes, turns = {}, {name: list[Any]() for name in CASES[work]}
    with ExitStack() as stack:
        for name in turns:
            log.info(f"Warming up: {name}")
            pipes[name], theirs = context.Pipe()
            fresh = Arena(arena.data, arena.features_file, overrides)
            process = context.Process(target=_contend, args=(work, name, fresh, threads, theirs))
            process.start()
            stack.callback(process.join)
            stack.callback(process.kill)
            theirs.close()
            _answer(name, pipes[name])
        for number in range(1, rounds + 1):
            log.info(f"Round {number} of {rounds}")
            for name, pipe in pipes.items():
                pipe.send("go")
                turns[name].append(_answer(name, pipe))
    contenders = {}
    for name, answers in turns.items():
        times = [seconds for seconds, _ in answers]
        spread = {"median": median(times), "fastest": min(times), "slowest": max(times)}
        contenders[name] = spread | answers[-1][1]
    return {
        "work": work,
        "description": f"{_DESCRIPTIONS[work]}; on {features.name if features else arena.dataset.name}",
        "hardware": describe_hardware(arena.device),
        "threads": threads,
        "rounds": rounds,
        "contenders": contenders,
        "figures": figures_of(contenders),
    }


def figures_of(contenders: Result) -> dict[str, float]:
    figures = {}
    for name, own in contenders.items():
        if name in _RIVALS:
            rival, prefix = contenders[_RIVALS[name]], "" if name == OURS else f"{name}: "
            figures[f"{prefix}speed-up"] = rival["median"] / own["median"]
            if own["peak_bytes"]:
                figures[f"{prefix}share of the memory"] = own["peak_bytes"] / rival["peak_bytes"]
        if "mAP" in own:
            figures[f"{name}: mAP"] = own["mAP"]
        if "images" in own:
            figures[f"{name}: images a second"] = own["images"] / own["median"]
    return figures
