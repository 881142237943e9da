"""The routes from a user's models to a result within the limits, and the config that each trains with.

The manual and `metrics.json` call a route a "start".
"""

import math
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from reid_nas.arch import SKIP, Architecture, in_eights
from reid_nas.config import LENGTH_KEYS, Config
from reid_nas.config_files import flattened, load_config, override
from reid_nas.data.dataset import Dataset
from reid_nas.data.training_set import is_bare
from reid_nas.export.latency import Timer
from reid_nas.export.timing_graph import graph_of
from reid_nas.jobs.fitting import require_loadable_weights
from reid_nas.jobs.given_models import architecture_of, cost_of_model
from reid_nas.jobs.resolve import precision_for, resolve_config
from reid_nas.models.cost import can_take
from reid_nas.models.file import locate_model
from reid_nas.nas.candidates import within_the_timed_limit
from reid_nas.nas.limits import PathTimer, plan_limits, sampler_of
from reid_nas.preprocessing import Size
from reid_nas.results import HAND_CUT, Route, is_within
from reid_nas.retrieval.loader import open_model_spec, parse_model_spec
from reid_nas.system.errors import InputError
from reid_nas.system.progress import log

_AREAS = (1.0, 1.3, 0.85, 0.7, 0.5, 0.3)
"""The input areas to search, as multiples of the model's own area divided by its `cost_ratio`."""


def plan_routes(config: Config, site: Dataset, timer: Timer, device: torch.device) -> tuple[Route, ...]:
    """Return each given model as it is, in their order, and then the routes that can meet the limits."""
    models = [open_model_spec(model) for model in config.starts.models]
    latencies = timer.latencies_ms([graph_of(model) for model in models])
    limits = config.search.limits
    if speedup := config.search.speedup:
        limits["latency_ms"] = min(latencies[0] / speedup, limits.get("latency_ms", math.inf))
    costs: list[dict[str, Any]] = [
        {**cost_of_model(model), "latency_ms": latency}
        for model, latency in zip(models, latencies, strict=True)
    ]
    routes = [
        Route(
            name=f"{name} as it is",
            kind="kept",
            model=number,
            latency_ms=latencies[number],
            is_within_limits=is_within(costs[number], limits),
        )
        for number, name in enumerate(_names(config.starts.models))
    ]
    if is_bare(site) and any(route.is_within_limits for route in routes):
        return tuple(routes)  # without labels, nothing can be shown to beat it

    searches, refusals = [], []
    for number, (name, model) in enumerate(zip(_names(config.starts.models), models, strict=True)):
        if (arch := architecture_of(model)) is None:
            continue
        route = Route(
            name=f"{name}, fine-tuned",
            kind="fine-tuned",
            model=number,
            latency_ms=latencies[number],
            changes=_finetune_overrides(arch, device, config.starts.shared_keys),
            arch=arch,
        )
        if routes[number].is_within_limits:
            routes.append(route)
        else:
            # A smaller input saves no parameters.
            cost_ratio = max([1, *(costs[number][key] / limits[key] for key in limits.keys() - {"params"})])
            changes = route.changes | {
                "model.space": _shrunk_space(arch, cost_ratio),
                "search.max_cost": None,
            }
            searches.append(Route(name=f"{name}, shrunk", kind="shrunk", model=number, changes=changes))
    for route in (*searches, Route(name="a new network", kind="new")):
        try:
            planned = _with_search_plan(
                route, route_config(config, route, routes, best=0, device=device), timer
            )
            routes += _with_and_without_teacher(planned, config, site) if route.kind == "new" else [planned]
        except InputError as error:
            refusals.append(f"{route.name}: {error}")
    if not any(route.is_within_limits for route in routes):
        raise InputError("No start can meet the limits." + "".join(f"\n  {line}" for line in refusals))
    for line in refusals:
        log.warning(f"Not tried: {line}")
    return tuple(routes)


def _names(models: Sequence[str]) -> list[str]:
    """Return a short name for each model, with its number where two would be alike."""
    names = [Path(parse_model_spec(model)[0]).name for model in models]
    return [name if names.count(name) == 1 else f"{name} ({n})" for n, name in enumerate(names, 1)]


def with_shared_keys(config: Config, user_keys: Collection[str]) -> Config:
    """Record the user's keys that hold for every route. Their values cannot show that they were set."""
    recipe, shared = _finetune_recipe(), config.starts.shared_keys
    for key in shared:
        if key not in recipe:
            raise InputError(f"starts.shared_keys: '{key}' is not one of {', '.join(recipe)}.")
    return config.changed(starts={"shared_keys": tuple(sorted(recipe.keys() & {*shared, *user_keys}))})


def _finetune_recipe() -> dict[str, Any]:
    """Return the keys by which a model's own weights train as `train --from` trains them."""
    compress, finetune = (flattened(load_config(preset)) for preset in ("compress", "finetune"))
    lengths = [f"{stage}.{key}" for stage in ("search", "train") for key in LENGTH_KEYS]
    recipe = {key: value for key, value in finetune.items() if value != compress[key] and key not in lengths}
    return recipe | {"precision": "auto", "train.layer_decay": "auto"}


def _finetune_overrides(
    arch: Architecture, device: torch.device, shared_keys: Collection[str]
) -> dict[str, Any]:
    """Return how a route that begins with a model's own weights departs from the run's config."""
    recipe = _finetune_recipe() | {"precision": precision_for(device, arch)}
    shape: dict[str, Any] = {"data.height": None, "data.width": None, "train.widen": 1, "model.without": []}
    return {key: value for key, value in recipe.items() if key not in shared_keys} | shape


def _shrunk_space(arch: Architecture, cost_ratio: float) -> dict[str, Any]:
    """Return the space of a network's own layers, with smaller inputs and with blocks left out.

    Args:
        cost_ratio: The network's cost divided by the limit.
    """
    sizes = [size for size in _smaller_sizes(arch.size, cost_ratio) if can_take(arch, size)]
    space = arch.model_dump(mode="json")
    space.update(input=None, inputs=[*map(list, sizes or [arch.size])])
    for stage in space["stages"] if arch.stem.has_blocks else ():
        for cell in stage["cells"][1:]:  # the first changes the shape
            cell["block"] = [*dict.fromkeys((*cell["block"], SKIP))]
    return space


def _smaller_sizes(size: Size, cost_ratio: float) -> list[Size]:
    """Return smaller input sizes, each also in a narrower shape, since height matters more than width."""
    scales = [math.sqrt(min(1, area / cost_ratio)) for area in _AREAS]
    found = (
        (2 * in_eights(size[0] * min(1, scale * tall) / 2), in_eights(size[1] * scale / tall))
        for scale in scales
        for tall in (1, 1.15)
    )
    return list(dict.fromkeys(found))


def _with_and_without_teacher(route: Route, config: Config, site: Dataset) -> Iterator[Route]:
    """Yield a route with a teacher and without. With many labels, a teacher holds its student back."""
    if config.loss.distill:
        yield route.model_copy(update={"name": f"{route.name}, taught"})
    if not is_bare(site):
        name = f"{route.name}, from the labels alone"
        yield route.model_copy(update={"name": name, "changes": {"loss.distill": 0}})


def _with_search_plan(route: Route, config: Config, timer: Timer) -> Route:
    """Return the route with its search's limits and the network for its short fits."""
    plan = plan_limits(config, timer)
    sampler = sampler_of(config, plan)
    scores, time = sampler.even_scores(), PathTimer(config, sampler, timer)
    estimated = sampler.at_largest_size(sampler.space.first_path()) or sampler.largest_within(scores)
    path = within_the_timed_limit({HAND_CUT: estimated}, sampler, scores, time)[HAND_CUT]
    arch = sampler.space.derive(path)
    if route.model is None:
        require_loadable_weights(config.changed(train={"arch": arch}), initial_weights=None)
    return route.model_copy(update={"plan": plan, "arch": arch, "latency_ms": time([path])[0]})


def route_config(
    config: Config, route: Route, routes: Sequence[Route], best: int, device: torch.device
) -> Config:
    """Return the config with which a route searches and trains.

    Args:
        routes: They begin with the given models, in order.
        best: The number of the best given model, which teaches a new network.
    """
    number = best if route.model is None else route.model
    values: dict[str, Any] = {"starts.models": [], "loss.teacher": config.starts.models[number]}
    if speedup := config.search.speedup:  # it was asked of the first model, and is timed against the teacher
        values["search.speedup"] = speedup * routes[number].latency_ms / routes[0].latency_ms
    path, torchreid = parse_model_spec(config.starts.models[number])
    if route.kind == "fine-tuned":
        values |= {"train.start_from": path, "train.from_torchreid": torchreid, "loss.teacher": None}
    elif route.kind == "shrunk":
        values |= {"train.inherit": str(locate_model(Path(path))), "train.from_torchreid": torchreid}
    return resolve_config(override(config, route.changes, values), device)
