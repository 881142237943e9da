"""Does the search beat its rivals at equal latency? The same command continues where it was stopped.

Each search has one core, and as many run side by side as there are cores.
"""

import argparse
from itertools import count, product
from pathlib import Path
from statistics import mean
from typing import Any

from joblib import cpu_count
from loky import ProcessPoolExecutor
from scipy import stats

import reid_nas
from reid_nas.export.latency import latency_ms
from reid_nas.nas.costs import reference_network, target_of
from reid_nas.results import read_json
from reid_nas.system.files import write_json
from reid_nas.system.process import keep_freed_memory

TRAINING = {"train.steps": 1000, "threads": 1, "device": "cpu", "report.images": False}
RIVALS = ("random, the mean", "random, the best", "scaled", "supernet")


def against_random(run: Path, trials: int, seconds: float) -> Any:
    """Random networks are added until their training has taken as long as the whole search."""
    for random in count(trials):
        result = reid_nas.compare_run(run, random=random, seeds=1, without=("osnet", "osnet_ain"))
        names = {one["name"] for one in result["random"]}
        trained = map(read_json, run.glob("trials/*/trial.json"))
        spent = sum(trial["seconds"] for trial in trained if trial["name"] in names)
        if spent >= seconds or f"random_{random}" in result["left_out"]:
            return result


def by_the_supernet(data: str, out: Path, search: dict[str, Any], minutes: float) -> float | None:
    """None where no path of its space meets the limit."""
    own = {"search.strategy": "supernet", "search.minutes": minutes}
    try:
        reid_nas.search(data, out=out / "supernet", config="cpu", overrides=search | own)
    except reid_nas.InputError as refusal:
        if "search.max_latency_ms" not in str(refusal):
            raise
        return None
    as_in_compare = TRAINING | {"seed": search["seed"] + 1, "data.validation": 0.2, "train.validate_every": 1}
    return reid_nas.train(
        data, arch=out / "supernet", out=out / "its_path", config="cpu", overrides=as_in_compare
    )["mAP"]


def contest(data: str, out: Path, limit_ms: float, seed: int, trials: int) -> None:
    if (out / "scores.json").exists():
        return
    search = TRAINING | {"seed": seed, "search.max_latency_ms": limit_ms}
    own = {"search.strategy": "trials", "search.trials": trials, "search.trial_steps": 1000}
    seconds = reid_nas.search(data, out=out / "trials", config="cpu", overrides=search | own)["seconds"]
    result = against_random(out / "trials", trials, seconds)
    (searched,), random = result["searched"], result["random"]
    first_trial = read_json(out / "trials/rounds.json")["rounds"][0]["entries"][0]
    scores = {
        "searched": searched["mAP"][0],
        "random, the mean": mean(one["mAP"][0] for one in random),
        "random, the best": max(random, key=lambda one: one["val_mAP"])["mAP"][0],
        "scaled": next((one["mAP"][0] for one in result["plain"]), None),
        "supernet": by_the_supernet(data, out, search, seconds / 60),
        "first trial, validation": first_trial["val_mAP"],
        "searched, validation": searched["val_mAP"][0],
    }
    write_json(out / "scores.json", {"minutes": seconds / 60, "mAP": scores})


def interval(values: list[float]) -> str:
    """In points, with the half-width of Student's 95% interval."""
    if len(values) < 2:
        return f"{100 * values[0]:.1f}" if values else "-"
    return f"{100 * mean(values):.1f} ± {100 * stats.t.ppf(0.975, len(values) - 1) * stats.sem(values):.1f}"


def print_scores(folders: list[Path]) -> None:
    contests = [read_json(folder / "scores.json") for folder in folders]
    print(f"  minutes of search: {mean(one['minutes'] for one in contests):.1f}")
    for name in contests[0]["mAP"]:
        scores = [one["mAP"] for one in contests if one["mAP"][name] is not None]
        lead = f", lead {interval([one['searched'] - one[name] for one in scores])}" if name in RIVALS else ""
        print(f"  {name}: {interval([one[name] for one in scores])}{lead}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="A dataset folder or manifest.")
    parser.add_argument("out", type=Path, help="A folder for the runs.")
    parser.add_argument(
        "--limits", type=float, nargs="+", default=[0.3, 0.5, 2], help="Times market_10min's."
    )
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--trials", type=int, default=4)
    parser.add_argument("--cores", type=int, default=cpu_count())
    asked = parser.parse_args()
    unit = asked.out / "unit_ms.json"
    if not unit.exists():  # a continued run must be given the same limit
        asked.out.mkdir(parents=True, exist_ok=True)
        write_json(unit, {"latency_ms": latency_ms(target_of(reference_network()))})
    unit_ms = read_json(unit)["latency_ms"]
    folders = {key: asked.out / "{:g}x-seed{}".format(*key) for key in product(asked.limits, asked.seeds)}
    # An idle worker ends, so that a killed benchmark leaves none behind.
    with ProcessPoolExecutor(asked.cores, timeout=10, initializer=keep_freed_memory) as pool:
        for future in [
            pool.submit(contest, asked.data, folder, limit * unit_ms, seed, asked.trials)
            for (limit, seed), folder in folders.items()
        ]:
            future.result()
    for limit in asked.limits:
        print(f"Within {limit:g} times market_10min's latency, or {limit * unit_ms:.3f} ms")
        print_scores([folders[limit, seed] for seed in asked.seeds])


if __name__ == "__main__":
    main()
