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

from reid_nas.bench.cases import BASELINE, CASES, OURS, Arena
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
    "search": "a dense step of the osnet_ain preset, and a sampled draw of the cpu preset; data included",
    "train": "a training step of OSNet-AIN, and of the cpu preset's plain path; data included",
    "embed": "files to features with osnet_x0_25",
    "evaluate": "a distance matrix to CMC and mAP",
    "rerank": "features to re-ranked scores",
}


def _contend(work: str, name: str, arena: Arena, threads: int, pipe: Connection) -> None:
    if name != BASELINE:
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
            seconds = (time.perf_counter() - start) / (turn.repeats * turn.units)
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
    arena = Arena(str(data or demo_dataset()), str(features) if features else None, overrides)
    if any(split_box(crop.path)[1] for crops in arena.dataset.splits().values() for crop in crops):
        raise InputError(f"{data} lists boxes, which torchreid cannot read. Give a dataset of crops.")
    require_scorable(without_unreadable(arena.dataset, skip=False))
    arena.features if features else arena.config("osnet_ain")  # any fault in them is reported from here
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
        contenders[name] = {"median": median(times), "fastest": min(times), "slowest": max(times)} | answers[
            -1
        ][1]
    return {
        "work": work,
        "description": f"{_DESCRIPTIONS[work]}; on {features.name if features else arena.dataset.name}",
        "hardware": describe_hardware(arena.device),
        "threads": threads,
        "rounds": rounds,
        "contenders": contenders,
        "figures": figures_of(work, contenders),
    }


def figures_of(work: str, of: Result) -> dict[str, float]:
    def ratio(first: str, second: str, key: str = "median") -> float:
        return of[first][key] / of[second][key]

    def rate(name: str, key: str) -> float:
        return of[name]["operations"] / of[name][key]

    figures = {"speed-up": ratio(BASELINE, OURS)}
    if of[OURS]["peak_bytes"]:
        figures["share of the memory"] = ratio(OURS, BASELINE, "peak_bytes")
    if work == "search":
        figures["sampled draw against its path's step"] = ratio("sampled draw", "its path's step")
    if work == "train":
        best = max(rate(name, "fastest") for name in ("convolution", "matrix product"))
        figures |= {
            "cpu preset: share of the best rate": rate("cpu preset", "median") / best,
            "cpu preset: share of a step spent on data": ratio("cpu preset, data alone", "cpu preset"),
            "cpu preset: all threads against one": ratio("cpu preset, one thread", "cpu preset"),
        }
    figures |= {f"{name}: mAP": one["mAP"] for name, one in of.items() if "mAP" in one}
    return figures | {
        f"{name}: images a second": o["images"] / o["median"] for name, o in of.items() if "images" in o
    }
