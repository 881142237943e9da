"""Prints results as text. Each function yields the lines for one kind of result, and `show` alone prints."""

import json
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from reid_nas.formatting import COLUMNS, GENERATED, format_difference
from reid_nas.results import Result, describe_timing, is_within

AsText = Callable[[Any], Iterable[str]]
Lines = Iterator[str]

_SCORES = ("rank1", "rank5", "rank10", "rank20", "mAP", "mINP")
_RUN_FILES = (
    "arch.json",
    "model.safetensors",
    "model.onnx",
    "ultralytics.onnx",
    "metrics.json",
    "report.html",
)
_DROPPED = {
    "ignored": "marked to be ignored",
    "other_class": "not a person",
    "untracked": "no track number",
    "repeated": "a track's two boxes in one frame",
    "tiny": "tiny",
    "cut_off": "cut off by the frame's edge",
    "covered": "covered",
    "thinned": "thinned, as near-identical",
    "damaged": "in a damaged frame",
    "past_end": "beyond the footage",
}
_TAKES = {
    "normalised": "RGB normalised by ImageNet's mean and deviation",
    "centred": "RGB in [-1, 1], which is a mean and a deviation of 0.5",
    "rgb01": "RGB in [0, 1]",
    "rgb255": "RGB in [0, 255]",
    "bgr255": "BGR in [0, 255], as OpenCV reads it",
}


def show(result: Any, as_text: AsText, as_json: bool = False) -> None:
    if os.environ.get("RANK", "0") == "0":
        print(json.dumps(result) if as_json else "\n".join(as_text(result)))


def table(*rows: Sequence[str]) -> Lines:
    """Yield the rows in columns. The first column is aligned to the left, and the figures to the right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for first, *others in rows:
        yield "  ".join([first.ljust(widths[0]), *map(str.rjust, others, widths[1:])]).rstrip()


def titles(*keys: str) -> list[str]:
    return [COLUMNS[key].title for key in keys]


def cells(row: Result, *keys: str) -> list[str]:
    return ["-" if row[key] is None else COLUMNS[key].format(row[key]) for key in keys]


def _cost(result: Result) -> Lines:
    yield f"{result['params'] / 1e6:.2f}M parameters, {result['macs'] / 1e6:.1f}M multiply-adds"
    if latency := result.get("latency_ms"):
        yield f"Latency: {latency:.2f} ms for {describe_timing(result.get('timing'))}"


def _scores(datasets: dict[str, Result], before: dict[str, Result]) -> Lines:
    rows = [["Scores (%)", "Rank-1", "Rank-5", "Rank-10", "Rank-20", "mAP", "mINP"]]
    thresholds = [["Thresholds", "False match rate", "Cosine", "True match rate"]]
    for name, own in datasets.items():
        each = {name: own, "  before this training": before.get(name)}
        each[f"  re-ranked ({own.get('rerank')})"] = own.get("reranked")
        rows += [[label, *(f"{100 * of[key]:.1f}" for key in _SCORES)] for label, of in each.items() if of]
        for rate, at in own.get("thresholds", {}).items():
            found = [f"{at['cosine']:.3f}", f"{at['true_accept']:.1%}"] if at else ["-", "too few pairs"]
            thresholds.append([name, f"{100 * float(rate):g}%", *found])
    yield from table(*rows)
    if thresholds[1:]:
        yield from ("", *table(*thresholds))
    for name, own in datasets.items():
        if gap := own.get("min_gap_seconds"):
            yield (
                f"{name}: a match from the same camera within {gap:g} seconds is not counted "
                "(evaluation.min_gap_seconds)."
            )
        if cameras := own.get("camera_statistics"):
            yield f"{name}: these cameras were scored with their own statistics: {', '.join(cameras)}."
        if own["queries_without_match"]:
            yield f"{name}: {own['queries_without_match']} of {own['queries']} queries have no match."
    if any(own.get("generated") for own in datasets.values()):
        yield GENERATED


def trained(result: Result) -> Lines:
    if result["datasets"]:
        yield from _scores(result["datasets"], result.get("before", {}))
    if (scores := result.get("validation")) and (result["datasets"] or "original" not in result):
        yield f"Validation identities: rank-1 {scores['rank1']:.1%}, mAP {scores['mAP']:.1%}"
    if site := result.get("site"):
        yield from _site(site)
    yield from _cost(result)
    written = (name for name in _RUN_FILES if Path(result["folder"], name).exists())
    yield f"{result['folder']}: {', '.join(written)}"
    yield "Open report.html for the results, the network, and the settings for trackers."
    if (result.get("timing") or {}).get("precision") == "int8":
        yield "The scores and the latency are those of int8.onnx."
    if "starts" in result:
        yield from _starts(result["starts"])
    if "original" in result:
        yield from _against_original(result)
    yield from (f"Warning: {warning}" for warning in result.get("shortfalls", ()))


def _site(site: Result) -> Lines:
    if scores := site.get("held_out"):
        low, high = (100 * end for end in scores["gain_interval"])
        verdict = "It helped" if low > 0 else "It did harm" if high < 0 else "No clear change"
        yield (
            f"mAP on {scores['tracks']:,} tracks that no weight was trained on: "
            f"{scores['before']:.1%} before, {scores['statistics']:.1%} with the statistics alone, "
            f"{scores['after']:.1%} after.\n"
            f"{verdict}: the gain's 95% interval is {low:+.1f} to {high:+.1f} points.\n"
            "This score finds a track's own crops in its own camera. It says nothing of other cameras or "
            "visits, and the same people may have been trained on. For that, give a labelled --target."
        )
    elif "held_out" in site:
        yield "Too few tracks have several crops to show whether it helped. Give a labelled --target."
    if len(site["cameras"]) > 1:
        yield f"Give --camera to embed, query and export, for the statistics of: {', '.join(site['cameras'])}"
    if site["threshold"] is None:
        yield "No threshold is stored: too few tracks share a frame to show how alike different people look."
    else:
        own = f", or {site['camera_threshold']:.3f} with --camera" if len(site["cameras"]) > 1 else ""
        cosine = f"{site['threshold']:.3f}{own}"
        yield f"The stored threshold has a false match rate of 1% at this site: a cosine of {cosine}."


def _starts(starts: Sequence[Result]) -> Lines:
    rows = [["Start", "Short fits (%)", "Held out", "Latency (ms)", ""]]
    for one in starts:
        score = "-" if one["score"] is None else f"{100 * one['score']:.1f}"
        note = "chosen" if one["chosen"] else "" if one["within_limits"] else "over the limit"
        rows.append([one["name"], score, f"{one['held_out']:,}", f"{one['latency_ms']:.2f}", note])
    yield from ("", *table(*rows))


def _against_original(result: Result) -> Lines:
    original, speedup, latency = result["original"], result["speedup"], result["latency_ms"]
    yield f"\nSpeed-up: {speedup:.2f} times, from {original['latency_ms']:.2f} ms to {latency:.2f}."
    for name, before in original["datasets"].items():
        old, new = before["mAP"], result["datasets"][name]["mAP"]
        yield f"{name}: mAP went from {100 * old:.1f} to {100 * new:.1f}, {new / old:.0%} of the original's."
    if result["agreement"] is not None:
        yield f"Agreement with the original's ranking of held-out crops: {result['agreement']:.1%}."
    if not (original["datasets"] or "verdict" in result):
        yield "With no labels, the cost in accuracy is unknown. Score both models with `reid-nas evaluate`."
    if not any(one["chosen"] for one in result.get("starts", ())[:1]):  # the first is the original itself
        yield "Its features do not match the original's: embed galleries again, and set thresholds anew."
    if "verdict" in result:
        yield result["verdict"]


def searched(result: Result) -> Lines:
    rows = []
    for choice, pick in result["picks"].items():
        odds = result["probabilities"][choice]
        # Sizes, cuts and blocks are drawn with equal odds, and chosen by their scores.
        rows.append([choice, pick, f"{odds[pick]:.0%}" if len(set(odds.values())) > 1 else ""])
    yield from table(*rows)
    if scores := {path["name"]: path["val_mAP"] for path in result["paths"] if path["val_mAP"] is not None}:
        limits = {key.removeprefix("search.max_"): one["limit"] for key, one in result["limits"].items()}
        count = sum(is_within(path, limits) for path in result["paths"]) or len(scores)
        among = f"{count} finalists within the limits" if limits else f"{count} finalists"
        yield f"The best of {among} has {result['val_mAP']:.1%} validation mAP."
        if name := result.get("hand_cut"):
            yield f"The hand-cut network, which takes each choice's first candidate, has {scores[name]:.1%}."
            yield "Both used the supernet's weights, which suit its most probable candidates best."
    yield from _cost(result)
    yield f"{result['folder']}: arch.json, search.json, report.html. See also `reid-nas front`."


def dataset(result: Result) -> Lines:
    yield f"{result['name']} ({result['layout']}): {result['path']}"
    columns = ("images", "identities", "cameras")
    shown = [split for split in ("train", "validation", "query", "gallery") if result[split]["images"]]
    yield from table(["", *columns], *([one, *(f"{result[one][key]:,}" for key in columns)] for one in shown))
    if not result["labelled"]:
        yield "The crops have no labels. They serve adapt, run --from and export --int8, but give no score."
    elif result["tracks"]:
        yield "Each training identity is a track of one camera."
    else:
        yield "Each identity is a person."
    if result["junk"] or result["distractors"]:
        yield f"{result['junk']:,} junk images are left out; {result['distractors']:,} distractors are kept."
    yield from (f"Warning: {note}" for note in result["notes"])
    yield from (f"Problem: {problem}" for problem in result["problems"])
    if not result["problems"] and not result["warnings"]:
        yield "No problems found."


def crops(result: Result) -> Lines:
    kept = f"kept {result['crops']:,} crops of {result['tracks']:,} tracks, from {result['boxes']:,} boxes"
    yield f"{', '.join(result['cameras'])}: {kept}."
    if result["person_class"] is not None:
        yield f"Class {result['person_class']} was taken for people (--person-class)."
    if dropped := [[f"  {_DROPPED[why]}", f"{count:,}"] for why, count in result["dropped"].items() if count]:
        yield from table(["Dropped", "boxes"], *dropped)
    if "footage" in result:
        yield f"The generated videos and their tracks are in {result['footage']}"
    checked = "was" if result["confirmed"] else "was not"
    yield f"It {checked} confirmed that the tracks fit the footage."
    yield f"The boxes are drawn in {' and '.join(result['previews'])}"
    yield f"The crops are listed in {result['manifest']}"


def links(result: Result) -> Lines:
    if (threshold := result["threshold"]) is None:
        yield "There are too few tracks to set a threshold from. To link them, give --threshold."
    at = "" if threshold is None else f", at a cosine of about {threshold:.2f}"
    yield f"{result['tracks']:,} tracks are taken for {result['people']:,} people{at}."
    yield f"Wrote {result['path']}. These are guesses from clothing: check them in {result['page']}."


def matches(result: Result) -> Lines:
    of_site = any("track" in match for match in result["matches"])
    place_titles = ["Camera", "Track", "First", "Last"] if of_site else []
    rows = [["Rank", "Distance", "Cosine", "Passes", *place_titles, "Image"]]
    for one in result["matches"]:
        scores = [f"{one['distance']:.4f}", f"{one['cosine']:.4f}", "yes" if one["passes"] else "no"]
        place = [one.get("camera", "-"), one.get("track", "-"), _moment(one, "first"), _moment(one, "last")]
        rows.append([str(one["rank"]), *scores, *(place if of_site else []), one["path"]])
    yield from table(*rows)
    among = f"{result['appearances']:,} {'appearances' if of_site else 'images'}"
    if result["threshold"] is None:
        yield f"No match is claimed: {among} are too few to show how alike different people look."
        return
    limit = f"the threshold, a cosine of {result['threshold']:.3f}"
    if result["passing"]:
        yield f"{result['passing']:,} of the {among} pass {limit}."
    else:
        yield f"Nothing passes {limit}. The person may still be among the {among}: look at the nearest."
    if rate := result["false_alarms"]:
        yield f"It is set so that a match passes for at most {100 * rate:g} of 100 people who are not there."


def _moment(match: Result, end: str) -> str:
    seconds, frame = match.get(f"{end}_seconds"), match.get(f"{end}_frame")
    return f"{seconds:.1f} s" if seconds is not None else "-" if frame is None else f"frame {frame}"


def evaluation(result: Result) -> Lines:
    if "models" in result:
        yield from _models(result)
        return
    yield from _scores({result["dataset"]: result}, {})
    if "latency_ms" in result:
        interval, latency, params, size = _details(result)
        yield f"mAP's 95% interval is {interval}."
        yield f"The model has {params} parameters. Its input is {_input(result)}, at {size}."
        yield f"Latency: {latency} for {describe_timing(result['timing'])}."


def _models(result: Result) -> Lines:
    details = ["95% interval", "Latency", "Parameters", "Size", "Input", "mAP against the first"]
    rows = [[result["dataset"], "Rank-1", "mAP", *details]]
    models_by_timing: dict[str, list[str]] = {}
    for one in result["models"]:
        scores = cells(one, "rank1", "mAP")
        rows.append([one["model"], *scores, *_details(one), _input(one), format_difference(one)])
        if "reranked" in one:
            scores = cells(one["reranked"], "rank1", "mAP")
            rows.append([f"  re-ranked ({one['rerank']})", *scores, *[""] * len(details)])
        models_by_timing.setdefault(describe_timing(one["timing"]), []).append(one["model"])
    yield from table(*rows)
    yield "The intervals resample the tested people. A difference is clear if its interval excludes 0."
    for timing, models in models_by_timing.items():
        whose = f" of {', '.join(models)}" if len(models_by_timing) > 1 else ""
        yield f"The latency{whose} is for {timing}."
    if result["generated"]:
        yield GENERATED


def _details(scores: Result) -> list[str]:
    """Format a model's interval of mAP, its latency, its parameters and its size."""
    (low, high), (height, width), latency = scores["mAP_interval"], scores["size"], scores["latency_ms"]
    timing = "unknown" if latency is None else f"{latency:.2f} ms"
    return [
        f"{100 * low:.1f} to {100 * high:.1f}",
        timing,
        f"{scores['params'] / 1e6:.2f}M",
        f"{height}x{width}",
    ]


def _input(scores: Result) -> str:
    return f"{scores['input']} (found)" if scores["input_was_found"] else str(scores["input"])


def exported(result: Result) -> Lines:
    yield f"Wrote {result['path']}"
    if "weights" in result:
        yield f"Its load() reads {result['weights']}, so keep the two together."
    if "input" in result:
        height, width = result["size"]
        found = ", as found from the crops" if result.get("input_was_found") else ""
        yield f"It takes crops {height} high and {width} wide: {_TAKES[result['input']]}{found}."
    if "error" in result:
        yield f"It matches its source at several batch sizes, to {result['error']:.0e} of the features' size."
    if "cosine" in result:
        gain = result["float_latency_ms"] / result["latency_ms"]
        yield f"Its features have a mean cosine of {result['cosine']:.4f} to the source's."
        yield f"It runs at {gain:.2f} times the speed of fp32 ({result['float_latency_ms']:.2f} ms)."
    if "latency_ms" in result:
        yield f"Latency: {result['latency_ms']:.2f} ms for {describe_timing(result['timing'])}."
        if result["has_switch"]:
            yield "An exported switch runs every expert and keeps the routed one; that is in this latency."


def front(result: Result) -> Lines:
    shown = ("latency_ms", "val_mAP", "params", "macs")
    rows = ([row["arch"], row["input"], *cells(row, *shown)] for row in result["front"])
    yield from table(["", "input", *titles(*shown)], *rows)
    yield f"Each latency is for {describe_timing(result['timing'])}."
    yield f"The scores are on validation identities, in {result['scored_in']}, and are not test scores."
    yield f"They come from the weights of {result['trial_steps']:,} steps of search."


def derived(result: Result) -> Lines:
    weights = Path(result["arch"]).with_suffix(".safetensors")
    yield f"Wrote {result['arch']}" + (f", and its weights in {weights}" if weights.exists() else "")
    yield from table(*(titles(key) + cells(result, key) for key in COLUMNS if key in result))
    yield f"The latency is for {describe_timing(result['timing'])}."
    if result.get("val_mAP") is not None:
        yield f"The score is on validation identities, in {result['scored_in']}."


def presets(result: Result) -> Lines:
    width = max(map(len, result["presets"]))
    yield from (f"{name:<{width}}  {purpose}" for name, purpose in result["presets"].items())
    yield "\n`reid-nas config PRESET` lists its keys, with their values and meanings."


def keys(result: Result) -> Lines:
    from reid_nas.config_files import as_written

    for key, about in result["keys"].items():
        yield f"{key + '=' + as_written(about['value']):<36}  {about['meaning']}"


def benchmark(result: Result) -> Lines:
    yield f"{result['work']}: {result['description']}"
    yield f"{result['hardware']}; {result['threads']} threads; {result['rounds']} interleaved rounds"
    rows = [["", "median s", "fastest s", "slowest s", "peak MB"]]
    for name, of in result["contenders"].items():
        times = [f"{of[key]:#.3g}" for key in ("median", "fastest", "slowest")]
        rows.append([name, *times, f"{of['peak_bytes'] / 1e6:.0f}" if of["peak_bytes"] else "-"])
    yield from table(*rows)
    yield from table(*([name, f"{value:.3f}"] for name, value in result["figures"].items()))
