"""Renders the HTML pages and the figure of a network. Templates escape values, so no name becomes markup."""

import json
import re
import shlex
from functools import cache
from statistics import mean, stdev

import jinja2

from reid_nas.report.charts import colour
from reid_nas.results import describe_timing


def in_words(name: str) -> str:
    """Spell out the name of a cell or a choice: `stage1.cell2.norm` is "Stage 1, cell 2, norm"."""
    return re.sub(r"(?<=[a-z])(?=\d)", " ", name).replace(".", ", ").capitalize()


@cache
def template(name: str) -> jinja2.Template:
    """Return a template of this folder, which is compiled only once."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("reid_nas.report", "."),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "points": lambda score: f"{100 * score:.1f}",
        "words": lambda name: name.replace("_", " "),
        "place": in_words,
        "percent": lambda share: f"{share:.0%}",
        "ms": lambda latency: f"{latency:.{2 if latency >= 1 else 3}f}\N{NO-BREAK SPACE}ms",
        "timing": lambda result: describe_timing(result.get("timing")),
        "count": lambda number: f"{number:,}",
        "lines": str.splitlines,
        "colour": colour,
        "python": repr,
        "yaml": lambda text: json.dumps(text, ensure_ascii=False),
        "shell": shlex.quote,
        "mean": mean,
        "stdev": stdev,
    }
    return environment.get_template(name)
