"""Does the search beat the hand-cut network, at equal latency and equal steps in all?

Both are scored on the same held-out fifth of the training identities. The same command continues.
"""

import argparse
import json
from itertools import product
from pathlib import Path
from statistics import mean
from typing import Any

import reid_nas
from reid_nas.arch import load_architecture
from reid_nas.export.graphs import timing_graph
from reid_nas.export.latency import latencies_ms
from reid_nas.models.network import Network
from reid_nas.system.process import keep_freed_memory

HELD_OUT = {"data.validation": 0.2, "train.validate_every": 1, "device": "cpu", "report.images": False}


def unit_ms(out: Path) -> float:
    """Gives `market_10min`'s latency. It is kept, since a continued run must be given the same limit."""
    if not (file := out / "unit_ms.json").exists():
        arch = load_architecture("market_10min")
        out.mkdir(parents=True, exist_ok=True)
        file.write_text(json.dumps(latencies_ms([timing_graph(Network(arch), arch.size)])[0]))
    return json.loads(file.read_text())


def contest(data: str, out: Path, limit_ms: float, seed: int, steps: int, searching: int) -> dict[str, Any]:
    common = HELD_OUT | {"seed": seed}
    lengths = {"search.steps": searching, "train.steps": steps - searching, "search.max_latency_ms": limit_ms}
    searched = reid_nas.run(data, out=out / "searched", overrides=common | lengths)
    search = json.loads((out / "searched/search.json").read_text())
    if search["hand_cut"] is None:
        raise SystemExit(f"No size of the hand-cut network is within {limit_ms:.3f} ms. Raise the limit.")
    sizes = {path["name"]: path["input"] for path in search["paths"]}
    height, width = sizes[search["hand_cut"]].split("x")
    own = {"train.steps": steps, "data.height": int(height), "data.width": int(width)}
    by_hand = reid_nas.train(data, arch="hand_cut", out=out / "hand_cut", overrides=common | own)
    return {"searched": searched, "hand-cut": by_hand}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="A dataset folder or manifest.")
    parser.add_argument("out", type=Path, help="A folder for the runs.")
    parser.add_argument(
        "--limits", type=float, nargs="+", default=[0.35, 0.6, 0.9], help="Of market_10min's."
    )
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--steps", type=int, default=1000, help="In all.")
    parser.add_argument("--search-steps", type=int, default=150)
    asked = parser.parse_args()
    keep_freed_memory()
    unit, results = unit_ms(asked.out), {}
    for limit, seed in product(asked.limits, asked.seeds):
        out = asked.out / f"{limit:g}x-seed{seed}"
        results[limit, seed] = contest(asked.data, out, limit * unit, seed, asked.steps, asked.search_steps)
    for limit, name in product(asked.limits, ("searched", "hand-cut")):
        runs = [results[limit, seed][name] for seed in asked.seeds]
        scores = ", ".join(f"{100 * run['validation']['mAP']:.1f}" for run in runs)
        print(f"{limit:g}x, {name}: {scores} mAP at {mean(run['latency_ms'] for run in runs) / unit:.2f}x")


if __name__ == "__main__":
    main()
