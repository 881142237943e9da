"""Measure the figures that need a GPU, with no network. The same command continues where it was stopped."""

import argparse
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import torch

from reid_nas.config_files import load_config, parse_overrides
from reid_nas.system.errors import InputError, RunError
from reid_nas.system.files import write_json
from reid_nas.system.hardware import choose_device, describe_hardware

# Each piece has its command, and the timm model whose weights it starts from.
SHORT = {
    "tests": ("pytest", None),
    "run": ("run --config gpu", "mobilenetv3_large_100.ra_in1k"),
    "bench-search": ("bench search --rounds 9", None),
    "bag-of-tricks": ("train --backbone {} --config bag_of_tricks", "resnet18.tv_in1k"),
}
LONG = {
    "bench-train": ("bench train --rounds 9", None),
    "resnet18": ("train --backbone {} train.minutes=8", "resnet18.tv_in1k"),
    "resnet50": ("train --backbone {} train.minutes=8", "resnet50.tv_in1k"),
    "from-scratch": ("train --arch two_heads --config gpu train.minutes=8 train.lr=0.04", None),
    "dinov2": ("train --backbone {} train.minutes=8", "vit_small_patch14_dinov2.lvd142m"),
    "cdnet": ("train --arch two_heads --config cdnet", None),
}
PIECES = SHORT | LONG
FIGURES = ("mAP", "rank1", "params", "macs", "latency_ms", "train", "warnings", "contenders", "figures")
STOPS = (subprocess.TimeoutExpired, KeyboardInterrupt)


def weights_of(model: str, folder: Path) -> Path:
    for suffix in (".safetensors", ".pth"):
        if (path := folder / f"{model}{suffix}").is_file():
            return path
    raise InputError(
        f"Save model.safetensors of huggingface.co/timm/{model} as {folder / model}.safetensors."
    )


def command_of(name: str, options: argparse.Namespace) -> list[object]:
    command, model = PIECES[name]
    if command == "pytest":
        return [command, "--quiet", Path(__file__).parent.parent / "tests" / "test_gpu.py"]
    words = ["reid_nas", *command.format(model).split(), "--data", options.data, "--json"]
    words += [] if command.startswith("bench") else ["--out", options.out / name]
    words += [f"model.weights={weights_of(model, options.weights)}"] if model else []
    return [*words, "device=cuda", *options.settings]


def measure(name: str, options: argparse.Namespace, deadline: float) -> dict[str, object]:
    command = [sys.executable, "-m", *map(str, command_of(name, options))]
    offline = os.environ | {"HF_HUB_OFFLINE": "1"}
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=offline) as process:
        try:
            output = process.communicate(timeout=deadline - time.monotonic())[0]
        except STOPS:
            process.terminate()  # on which a training saves a checkpoint
            process.communicate()
            raise
    if process.returncode:
        raise RunError(f"{output}It ended with status {process.returncode}.")
    if name == "tests":
        return {"summary": output.splitlines()[-1]}
    return {key: value for key, value in json.loads(output).items() if key in FIGURES}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("settings", nargs="*", metavar="KEY=VALUE", help="config overrides for every piece")
    parser.add_argument("--data", type=Path, required=True, help="the folder of Market-1501")
    parser.add_argument("--weights", type=Path, required=True, help="a folder of MODEL.safetensors or .pth")
    parser.add_argument("--out", type=Path, required=True, help="the folder for the runs and figures.json")
    parser.add_argument("--minutes", type=float, required=True, help="stop after this long")
    parser.add_argument("--long", action="store_true", help="take the longer recipes")
    parser.add_argument("--pieces", nargs="*", choices=PIECES, help="take only these")
    options = parser.parse_args()
    if not options.data.exists():
        parser.error(f"There is no {options.data}. Give the folder of Market-1501.")
    deadline, file = time.monotonic() + 60 * options.minutes, options.out / "figures.json"
    try:
        device = choose_device(load_config("gpu", parse_overrides(["device=cuda", *options.settings])).device)
    except (InputError, RunError) as error:
        parser.error(str(error))
    setup = {"hardware": describe_hardware(device), "torch": torch.__version__, "settings": options.settings}
    setup["data"] = options.data.name
    figures = json.loads(file.read_text()) if file.exists() else setup
    if any(figures[key] != setup[key] for key in ("settings", "data")):
        parser.error(f"{file} has figures of other settings or data. Choose another OUT.")
    options.out.mkdir(parents=True, exist_ok=True)
    names = options.pieces or list(LONG if options.long else SHORT)
    for name in (name for name in names if name not in figures):
        print(f"== {name}", flush=True)
        start = time.monotonic()
        try:
            figures[name] = measure(name, options, deadline)
            figures[name]["seconds_of_last_sitting"] = round(time.monotonic() - start)
        except STOPS:
            break
        except (InputError, RunError) as error:
            print(error, flush=True)
        write_json(file, figures)
    left = [name for name in names if name not in figures]
    print(f"Not done: {', '.join(left)}. The same command continues." if left else f"All are in {file}.")
    return int(bool(left))


if __name__ == "__main__":
    sys.exit(main())
