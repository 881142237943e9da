"""Pages and the figure. Whatever their templates are given stays text."""

import json
import shlex
from statistics import mean, stdev

import jinja2

from reid_nas.report.charts import colour


def template(name: str) -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("reid_nas.report", "."),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "points": lambda score: f"{100 * score:.1f}",
        "words": lambda name: name.replace("_", " "),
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
