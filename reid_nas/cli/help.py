"""`--help` in the usual words of a command line, and with examples."""

import re
from typing import Any

from typer.core import TyperCommand

_PLUGIN = ("--plugin MODULE_OR_FILE", "Import your own operations first.")
_BUILD_NO_NETWORK = ("data", "crops", "front", "runs", "config")
_VALUE_NAMES = {"path": "PATH", "int": "N", "float": "NUMBER"}
EXAMPLES = {
    "run": [
        "--data Market-1501-v15.09.15 --out runs/market",
        "--data people.csv --config cross_domain train.minutes=30",
    ],
    "search": ["--data DIR search.strategy=trials search.minutes=20 search.max_latency_ms=0.5"],
    "train": [
        "--data DIR --arch market_10min train.epochs=18",
        "--data DIR --backbone resnet18.a1_in1k",
        "--data DIR --from runs/market",
    ],
    "data": ["people.csv"],
    "crops": ["door.mp4 --tracks door.txt --out site", "demo --out site"],
    "adapt": ["runs/market --data site --out runs/site"],
    "link": ["runs/site --data site --out people.csv"],
    "evaluate": ["runs/market --data DIR --rerank graph", "--features features.npz --json"],
    "embed": ["runs/market crops --out gallery.npz"],
    "query": ["runs/market person.jpg --gallery gallery.npz --sheet matches.png"],
    "export": [
        "runs/market --out rgb01.onnx --input rgb01",
        "runs/market --out int8.onnx --int8 --data DIR",
    ],
    "front": ["runs/market --csv front.csv"],
    "derive": ["runs/market --out small.json search.max_latency_ms=0.3"],
    "runs": ["runs/first runs/second --csv table.csv"],
    "compare": ["runs/market --random 5 --seeds 3 train.steps=1000"],
    "report": ["runs/market --no-images"],
    "config": ["", "gpu train.epochs=100"],
    "bench": ["search --data DIR"],
}


def _written(argument: Any) -> str:
    return str(argument.metavar or argument.name.upper())


def _option_row(option: Any, ctx: Any) -> tuple[str, str]:
    flag, text = option.get_help_record(ctx)
    typed = r"<(?:list\[)?(path|int|float|str)[^>]*>"
    return re.sub(typed, lambda kind: _VALUE_NAMES.get(kind[1].lower(), "NAME"), flag, flags=re.I), text


class Command(TyperCommand):
    """Typer would show Python's types, such as `<list[str]>`."""

    def _of_kind(self, kind: str, ctx: Any) -> list[Any]:
        return [one for one in self.get_params(ctx) if one.param_type_name == kind]

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        return ["[OPTIONS]", *map(_written, self._of_kind("argument", ctx))]

    def format_options(self, ctx: Any, formatter: Any) -> None:
        sections = {
            "Arguments": [(_written(one), one.help or "") for one in self._of_kind("argument", ctx)],
            "Options": [_option_row(option, ctx) for option in self._of_kind("option", ctx)]
            + [_PLUGIN] * (self.name not in _BUILD_NO_NETWORK),
        }
        for title, rows in sections.items():
            with formatter.section(title):
                formatter.write_dl(rows)
        with formatter.section("Examples"):
            for example in EXAMPLES[str(self.name)]:
                formatter.write(f"  reid-nas {self.name} {example}".rstrip() + "\n")
