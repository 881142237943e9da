"""Formats a table with a row for each setting, as text cells, CSV records, Markdown or LaTeX."""

import re
from collections.abc import Iterator, Sequence

from reid_nas.config_files import as_written
from reid_nas.formatting import COLUMNS, GENERATED, RUN_FIGURES, format_difference
from reid_nas.results import Result

_LATEX = {sign: f"\\{sign}" for sign in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",  # after `\\` or a rule, it would open an optional argument
    "]": "{]}",
    "*": "{*}",
    "±": r"$\pm$",
}


def cells_of(rows: Sequence[Result]) -> list[list[str]]:
    """Return the titles, and then the cells of each row. A column that no row fills is left out."""
    columns = [(key, [as_written(row["settings"][key]) for row in rows]) for key in rows[0]["settings"]]
    columns.append(("seeds", [str(len(row["runs"])) for row in rows]))
    for name in _dataset_names(rows):
        scores = [row["datasets"].get(name, {}) for row in rows]
        columns += [
            (f"{name} mAP (%)", [_mean_and_deviation(one, "mAP") for one in scores]),
            ("against the first", [format_difference(one) for one in scores]),
            (f"{name} rank-1 (%)", [_mean_and_deviation(one, "rank1") for one in scores]),
        ]
    for key in RUN_FIGURES:
        # A cost that is the same for every seed needs no deviation.
        figures = [row | {f"{key}_sd": row[f"{key}_sd"] or None} for row in rows]
        columns.append((COLUMNS[key].title, [_mean_and_deviation(one, key) for one in figures]))
    if len(_timings(rows)) > 1:
        columns.append(("latency is for", ["; ".join(row["timings"]) for row in rows]))
    filled = ([title, *(cell or "-" for cell in cells)] for title, cells in columns if any(cells))
    return [list(line) for line in zip(*filled, strict=True)]


def notes_on(rows: Sequence[Result]) -> Iterator[str]:
    """Yield the sentences that a reader of the table needs."""
    if any(len(row["runs"]) > 1 for row in rows):
        yield "Each figure is the mean ± the standard deviation over the seeds."
    differences = [
        one["difference"] for row in rows for one in row["datasets"].values() if "difference" in one
    ]
    if any(one["mAP_interval"] for one in differences):
        yield "A difference in mAP has its 95% interval over the seeds. It is clear if that excludes 0."
    elif differences:
        yield "One seed gives no interval, so a difference may be chance."
    if len(timings := _timings(rows)) > 1:
        yield "The latencies were timed in unlike ways. Compare only those whose last column is the same."
    elif timings:
        yield f"Each latency is for {timings[0]}."
    if any(row["generated"] for row in rows):
        yield GENERATED


def records_of(rows: Sequence[Result]) -> list[Result]:
    """Return the rows flat and unrounded, for a CSV file. Each record has every column."""
    records = []
    for row in rows:
        record = {key: as_written(value) for key, value in row["settings"].items()}
        record["seeds"] = str(len(row["runs"]))
        record |= {key + end: row[key + end] for key in ("mAP", "rank1", *RUN_FIGURES) for end in ("", "_sd")}
        for name, scores in row["datasets"].items():
            record |= {f"{name} {key}": value for key, value in scores.items() if key != "difference"}
            if difference := scores.get("difference"):
                low, high = difference["mAP_interval"] or (None, None)
                ends = {"mAP_difference": difference["mAP"], "mAP_low": low, "mAP_high": high}
                record |= {f"{name} {key}": value for key, value in ends.items()}
        records.append(record | {"timing": "; ".join(row["timings"]), "runs": "; ".join(row["runs"])})
    columns = dict.fromkeys(key for record in records for key in record)
    return [columns | record for record in records]


def markdown(rows: Sequence[Result]) -> str:
    def escaped(text: str) -> str:
        return re.sub(r"[\\`*_\[\]<>|&~$]", r"\\\g<0>", " ".join(text.split()))

    titles, *lines = (f"| {' | '.join(map(escaped, cells))} |" for cells in cells_of(rows))
    rule = "|---" * len(cells_of(rows)[0]) + "|"
    return "\n".join([titles, rule, *lines, "", *map(escaped, notes_on(rows)), ""])


def latex(rows: Sequence[Result]) -> str:
    """Return a `tabular` that needs the package booktabs. The notes follow as comments, for a caption."""

    def escaped(text: str) -> str:
        return " ".join(text.split()).translate(str.maketrans(_LATEX))

    table, settings = cells_of(rows), len(rows[0]["settings"])
    titles, *lines = (" & ".join(map(escaped, cells)) + r" \\" for cells in table)
    begin = rf"\begin{{tabular}}{{{'l' * settings}{'r' * (len(table[0]) - settings)}}}"
    body = [begin, r"\toprule", titles, r"\midrule", *lines, r"\bottomrule", r"\end{tabular}"]
    return "\n".join([*body, *(f"% {escaped(note)}" for note in notes_on(rows)), ""])


def _dataset_names(rows: Sequence[Result]) -> list[str]:
    return list(dict.fromkeys(name for row in rows for name in row["datasets"]))


def _timings(rows: Sequence[Result]) -> list[str]:
    return list(dict.fromkeys(timing for row in rows for timing in row["timings"]))


def _mean_and_deviation(figures: Result, key: str) -> str:
    """Format a mean, with its deviation if there are several seeds."""
    values = figures.get(key), figures.get(f"{key}_sd")
    return " ± ".join(COLUMNS[key].format(value) for value in values if value is not None)
