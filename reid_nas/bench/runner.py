"""Run a benchmark. Contenders take turns, so that a change in the machine's load affects all alike."""

import io
import multiprocessing
import time
from contextlib import ExitStack, redirect_stdout, suppress
from multiprocessing.connection import Connection
from pathlib import Path
from statistics import median
from typing import Any

import torch

from reid_nas.bench.cases import CASES, HAND_CUT, OURS, TIMM, TORCHREID, UNFROZEN, Setup
from reid_nas.config_files import Overrides, load_config
from reid_nas.data.checks import require_scorable, without_unreadable
from reid_nas.data.files import split_box
from reid_nas.data.generated import demo_dataset
from reid_nas.results import Result
from reid_nas.retrieval.features import read_features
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
_BASELINES = {OURS: TORCHREID, HAND_CUT: TIMM, UNFROZEN: TIMM}


def _run_contender(work: str, name: str, setup: Setup, threads: int, pipe: Connection) -> None:
    """Warm up, and then take one timed turn for each message on the pipe."""
    if name.startswith(OURS):
        keep_freed_memory()
    torch.set_num_threads(threads)
    on_gpu = setup.device.type == "cuda"
    with redirect_stdout(io.StringIO()), suppress(EOFError, KeyboardInterrupt):
        workload = CASES[work][name](setup)
        repeats = workload.warm_ups
        while True:
            start, outcome = time.perf_counter(), None
            for _ in range(repeats):
                outcome = workload.work()
            if on_gpu:
                torch.cuda.synchronize()
            seconds = (time.perf_counter() - start) / workload.repeats
            peak = torch.cuda.max_memory_allocated() if on_gpu else peak_memory_bytes()
            score = {"mAP": outcome} if isinstance(outcome, float) else {}
            pipe.send((seconds, workload.facts | score | {"peak_bytes": peak}))
            pipe.recv()
            repeats = workload.repeats


def _receive(name: str, pipe: Any) -> Any:
    try:
        return pipe.recv()
    except EOFError:
        raise RunError(
            f"The process for '{name}' ended early. If no error is shown above, it ran out of memory."
        ) from None


def bench(work: str, data: Path | None, features: Path | None, rounds: int, overrides: Overrides) -> Result:
    """Time each contender for this kind of `work`, and return their times, memory and scores."""
    if features and work not in ("evaluate", "rerank"):
        raise InputError("--features is for `bench evaluate` and `bench rerank`.")
    setup = Setup(str(data or demo_dataset()), features, overrides)
    if any(split_box(crop.path)[1] for crops in setup.dataset.splits().values() for crop in crops):
        raise InputError(f"{data} lists boxes, which torchreid cannot read. Give a dataset of crops.")
    require_scorable(without_unreadable(setup.dataset, skip=False))
    if features:  # read here, so that bad input is reported by this process and not by a contender
        read_features(features)
    else:
        setup.osnet_ain()
    threads = choose_threads(load_config("cpu", overrides).threads)
    context = multiprocessing.get_context("spawn")
    pipes, turns = {}, {name: list[Any]() for name in CASES[work]}
    with ExitStack() as stack:
        for name in turns:
            log.info(f"Warming up: {name}")
            pipes[name], theirs = context.Pipe()
            fresh = Setup(setup.data, setup.features_file, overrides)
            process = context.Process(target=_run_contender, args=(work, name, fresh, threads, theirs))
            process.start()
            stack.callback(process.join)
            stack.callback(process.kill)
            theirs.close()
            _receive(name, pipes[name])
        for number in range(1, rounds + 1):
            log.info(f"Round {number} of {rounds}")
            for name, pipe in pipes.items():
                pipe.send("go")
                turns[name].append(_receive(name, pipe))
    contenders = {}
    for name, answers in turns.items():
        times = [seconds for seconds, _ in answers]
        spread = {"median": median(times), "fastest": min(times), "slowest": max(times)}
        contenders[name] = spread | answers[-1][1]
    return {
        "work": work,
        "description": f"{_DESCRIPTIONS[work]}; on {features.name if features else setup.dataset.name}",
        "hardware": describe_hardware(setup.device),
        "threads": threads,
        "rounds": rounds,
        "contenders": contenders,
        "figures": figures_of(contenders),
    }


def figures_of(contenders: Result) -> dict[str, float]:
    """Return the headline figures: each speed-up and memory share against its baseline, and the scores."""
    figures = {}
    for name, own in contenders.items():
        if name in _BASELINES:
            baseline, prefix = contenders[_BASELINES[name]], "" if name == OURS else f"{name}: "
            figures[f"{prefix}speed-up"] = baseline["median"] / own["median"]
            if own["peak_bytes"]:
                figures[f"{prefix}share of the memory"] = own["peak_bytes"] / baseline["peak_bytes"]
        if "mAP" in own:
            figures[f"{name}: mAP"] = own["mAP"]
        if "images" in own:
            figures[f"{name}: images a second"] = own["images"] / own["median"]
    return figures
