import itertools
import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import (
    SIZE,
    TINY,
    arch_of,
    cli,
    hold_out,
    images,
    pinned_config,
    read_json,
    tiny_config,
    trainer_of,
    training_set,
)
from torch import nn

from reid_nas import InputError
from reid_nas.arch import load_architecture
from reid_nas.config import InitConfig
from reid_nas.config_files import load_config
from reid_nas.data.training_set import TrainingSet
from reid_nas.jobs.pinning import pinned, with_validation
from reid_nas.jobs.planning import plan_of
from reid_nas.models import operations
from reid_nas.models.cost import count_macs, count_params, training_seconds
from reid_nas.models.derive import inherit
from reid_nas.models.initialise import mup_scalings, new_network
from reid_nas.models.network import Network
from reid_nas.models.shapes import CostTarget
from reid_nas.nas.architect import TimeCost
from reid_nas.nas.limits import CostTable, Limit, best_within, random_path, require_attainable
from reid_nas.nas.supernet import time_cost_of
from reid_nas.spec.plan import training_recipe
from reid_nas.training.optimisers import build_optimisers

CELL = {"operation": ["residual", "pointwise", "switch", "skip"], "attention": ["none", "self_attention"]}
SPACE = arch_of(CELL, CELL)
PATHS = [
    dict(zip(SPACE.choices(), names, strict=True)) for names in itertools.product(*SPACE.choices().values())
]


class Noise(nn.Module):
    """Ignores the image, and drowns the shortcut in a value of its own for each image and channel."""

    def __init__(self, inputs, outputs, norm):
        super().__init__()
        self.unused = nn.Parameter(torch.zeros(1))

    def forward(self, x):
        return torch.randn_like(x[:, :, :1, :1]).expand_as(x) + 0 * self.unused


def searched(space, data, seed, steps, *words, **costs):
    seen, held_out = hold_out(data, 6)
    supernet = new_network(
        space, seen.num_identities, InitConfig(), seed, sampled="search.mode=sampled" in words
    )
    words = (f"seed={seed}", "search.logits_warmup=0.1", "search.low_resolution=0", *words)
    trainer = trainer_of(supernet, seen, *words, held_out=held_out, **costs)
    for step in range(steps):
        trainer.take_step(step, step / steps, step / steps)
    return supernet.choices


def time_cost(config, device="cpu", given=()):
    config = with_validation(pinned(config, torch.device(device), given=given), [])
    return time_cost_of(plan_of(config, torch.device(device), []).search, config.data.size)


@pytest.mark.parametrize("objective", ["train", "heldout"])
@pytest.mark.parametrize("mode", ["dense", "sampled"])
def test_a_planted_candidate_is_found_ahead_of_a_batch_norm(monkeypatch, mode, objective):
    monkeypatch.setattr(
        operations, "OPERATIONS", operations.OPERATIONS | {"noise_a": Noise, "noise_b": Noise}
    )
    rows = np.arange(120)
    colours = np.random.default_rng(0).integers(0, 256, (20, 1, 1, 3), np.uint8)  # one for each person
    data = TrainingSet(
        np.tile(colours[rows // 6], (1, 16, 16, 1)),
        rows,
        rows // 6,
        rows % 2,
        ("a", "b"),
        tuple(map(str, range(20))),
    )
    found = 0
    for seed in range(5):
        names = ["noise_a", "noise_b"]
        names.insert(seed % 3, "pointwise")
        choices = searched(
            arch_of({"operation": names}),
            data,
            seed,
            40,
            f"search.mode={mode}",
            f"search.objective={objective}",
        )
        found += choices.path()["stage1.cell1.operation"] == "pointwise"
    assert found >= 4


@pytest.mark.parametrize("mode", ["dense", "sampled"])
def test_limits_and_time_steer_the_logits(people, mode):
    space, data = arch_of({"operation": ["residual", "pointwise"]}), training_set(people)
    table = CostTable(space, SIZE, count_macs)
    tight = Limit("search.max_macs", table.measured({"stage1.cell1.operation": "pointwise"}), table)
    by_limit = searched(space, data, 0, 25, f"search.mode={mode}", limits=[tight])
    time = TimeCost(50, CostTable(space, SIZE, training_seconds))
    by_time = searched(space, data, 0, 25, f"search.mode={mode}", time=time)
    assert by_limit.probabilities()[1] > 0.7 and by_time.probabilities()[1] > 0.7


def test_images_grow_to_their_full_size(people):
    data, sizes = training_set(people), []
    network = new_network(arch_of({}), data.num_identities, InitConfig(), 0)
    network.register_forward_pre_hook(lambda _, inputs: sizes.append(inputs[0].shape[2]))
    trainer = trainer_of(network, data, "train.low_resolution=0.5")
    for step, progress in enumerate((0.0, 0.19, 0.21, 0.49, 0.5)):
        trainer.take_step(step, progress, progress)
    assert sizes == [32, 32, 48, 48, 64]


@pytest.mark.parametrize(
    ("words", "weight"),
    [(["train.minutes=1"], 0.15), (["train.epochs=1"], None), (["search.time_weight=2"], 2)],
)
def test_time_counts_where_it_costs_epochs(words, weight):
    cost = time_cost(tiny_config(*words))
    assert (cost and cost.weight) == weight


def test_a_skip_saves_no_more_time_than_the_quickest_operation():
    table, choice = time_cost(load_config("cpu")).table, "stage2.cell2.operation"
    paths = {name: table.space.first_path() | {choice: name} for name in table.space.choices()[choice]}
    skipped = paths.pop("skip")
    quickest = min(map(table.measured, paths.values()))
    assert table.measured(skipped) < quickest == pytest.approx(table.predicted(skipped))


def test_a_tower_learns_as_it_would_alone(people):
    config, data = tiny_config("loss.triplet=1"), training_set(people)
    arch = arch_of({}, {}, head={"features": 8, "groups": 2})
    networks = [
        new_network(a, data.num_identities, config.init, 0)
        for a in (arch.model_copy(update={"towers": 2}), arch)
    ]
    inherit(
        networks[1],
        networks[0].state_dict() | {"classifier.weight": networks[0].classifier.weight[:, :8]},
        "both",
    )
    for network in networks:
        trainer_of(network, data, "loss.triplet=1").take_step(0, 0.0, 0.0)
    in_pair, alone = (network.head.branches[0].project.weight.grad for network in networks)
    torch.testing.assert_close(2 * in_pair, alone)


def test_the_cost_table_counts_every_tower():
    table = CostTable(SPACE.in_towers(3), SIZE, count_macs)
    assert [table.predicted(path) for path in PATHS[::5]] == [table.measured(path) for path in PATHS[::5]]


@pytest.mark.parametrize("measure", [count_params, count_macs])
def test_the_cost_table_is_exact_and_so_is_its_expectation(measure):
    table = CostTable(SPACE, SIZE, measure)
    costs = [measure(CostTarget(SPACE.derive(path), SIZE)) for path in PATHS]
    assert [table.predicted(path) for path in PATHS] == costs
    choices = new_network(SPACE, 2, InitConfig(), 0).choices
    choices.logits.data.normal_()
    chances = choices.by_name(choices.probabilities().tolist())
    wanted = sum(
        cost * math.prod(chances[c][n] for c, n in path.items())
        for path, cost in zip(PATHS, costs, strict=True)
    )
    assert table.expected(choices.probabilities()).item() == pytest.approx(wanted, rel=1e-5)


@settings(max_examples=15)
@given(st.integers(0, len(PATHS) - 1), st.integers(0, 999))
def test_the_derived_path_is_the_most_probable_within_the_limits(anchor, seed):
    rng = np.random.default_rng(seed)
    tables = [CostTable(SPACE, SIZE, measure) for measure in (count_params, count_macs)]
    limits = [Limit("key", table.measured(PATHS[anchor]), table) for table in tables]
    scores = {choice: {name: rng.normal() for name in names} for choice, names in SPACE.choices().items()}
    allowed = [path for path in PATHS if all(limit.table.measured(path) <= limit.value for limit in limits)]
    assert best_within(scores, limits) == max(
        allowed, key=lambda path: sum(scores[c][n] for c, n in path.items())
    )
    assert random_path(SPACE, limits, rng) in allowed


def test_a_limit_holds_even_where_costs_do_not_add_up():
    def measure(piece):  # whole networks are dearer than their parts predict
        return count_macs(piece) ** (1.02 if piece.inputs == 3 else 1)

    table = CostTable(SPACE, SIZE, measure)
    scores = {
        choice: {name: float(n % 3) for n, name in enumerate(names)}
        for choice, names in SPACE.choices().items()
    }
    for path in PATHS[::7]:
        assert table.measured(
            best_within(scores, [Limit("key", table.measured(path), table)])
        ) <= table.measured(path)


def test_an_impossible_limit_names_the_smallest_value():
    table = CostTable(SPACE, SIZE, count_params)
    least = min(map(table.measured, PATHS))
    require_attainable([Limit("search.max_params", least, table)])
    with pytest.raises(InputError, match=f"smallest possible value is {least}"):
        require_attainable([Limit("search.max_params", least - 1, table)])


def test_a_search_meets_its_limit_and_reports_skips_and_ties(people, tmp_path):
    words = ("search", "--data", people, *TINY, "search.steps=2", "--out", tmp_path)
    assert cli(*words, "search.max_params=10").refused("search.max_params", "1584")
    outcome = cli(*words, "search.max_params=1584", "search.logits_lr=1e-4")
    assert read_json(tmp_path / "search.json")["params"] == 1584
    assert "collapsed to skips" in outcome.err and "near-ties" in outcome.err


def test_a_latency_limit_is_measured_once_and_met(people, tmp_path, monkeypatch):
    timed, slowness = [], [1]

    def timing(target):
        """The same at any load."""
        timed.append(target)
        return slowness[0] * (0.1 + count_macs(target) / 1e6)

    def search(limit, name):
        timed.clear()
        words = (f"model.space={space}", "search.steps=2", f"search.max_latency_ms={limit}")
        return cli("search", "--data", people, "--out", tmp_path / name, *TINY, *words)

    def reported(name):
        return read_json(tmp_path / name / "search.json")["limits"]["search.max_latency_ms"]["measured"]

    (table := tmp_path / "table").mkdir()
    monkeypatch.setattr("reid_nas.export.latency._table", lambda: table)
    for module in ("export.latency", "nas.supernet"):
        monkeypatch.setattr(f"reid_nas.{module}.fresh_latency_ms", timing)
    space = tmp_path / "space.json"
    arch_of({"operation": ["residual", "skip"]}, width=64).save(space)
    least = float(search(1e-6, "refused").err.partition("smallest possible value is ")[2].partition(". ")[0])
    assert search(least, "tight").status == 0 and reported("tight") <= least
    assert len(timed) == 1  # only the finalist is timed again

    slowness[0] = 0.2  # the table was made on a busy machine
    assert "dropped" in search(least, "idle").err
    found = load_architecture(str(tmp_path / "idle/arch.json"), "architectures")
    assert reported("idle") == pytest.approx(timing(CostTarget(found, timed[0].size)))


def coordinate_changes(width, mup, optimiser):
    """How far three steps move the last convolution's output, and the logits."""
    config = tiny_config(
        f"init.mup={mup}", "init.mup_base_width=8", f"train.optimizer={optimiser}", "train.lr=0.001"
    )
    network = new_network(arch_of({"operation": "inverted_residual"}, {}, width=width), 4, config.init, 0)
    optimisers, seen = build_optimisers(network, training_recipe(pinned_config(config))), []
    torch.manual_seed(0)
    x, pids = images(8, (16, 16)), torch.arange(8) % 4
    for layer in (network.trunk.cells()["stage2.cell1"].operation["residual"], network.classifier):
        layer.register_forward_hook(lambda _, __, output: seen.append(output.detach().clone()))
    for _ in range(4):
        optimisers.zero_grad()
        nn.functional.cross_entropy(network(x).logits[0], pids).backward()
        for member in optimisers.members:
            member.step()
    return [
        (after - before).square().mean().sqrt().item()
        for before, after in zip(seen[:2], seen[-2:], strict=True)
    ]


@pytest.mark.parametrize("optimiser", ["adamw", "muon"])
def test_updates_keep_their_size_across_widths_only_with_mup(optimiser):
    def spread(mup):
        changes = np.array([coordinate_changes(width, mup, optimiser) for width in (16, 48, 128)])
        return (changes.max(0) / changes.min(0)).max()

    assert spread(True) < 2 and spread(False) > 4


@pytest.mark.parametrize(
    "word", ["init.method=orthogonal", "init.output_method=scaled_orthogonal", "train.optimizer=sgd"]
)
def test_mup_refuses_what_it_does_not_cover(word):
    with pytest.raises(InputError, match=word):
        tiny_config("init.mup=true", word)


def test_mup_takes_a_network_of_any_size_that_can_be_built():
    with torch.device("meta"):
        network = Network(arch_of({}, {}, width=3000))
    scalings = mup_scalings(network, InitConfig(mup=True))
    assert scalings["trunk.stages.1.cells.0.operation.residual.1.weight"].role == "hidden"


def test_a_cpus_times_steer_a_gpus_search_only_on_request():
    config = load_config("cross_domain", {"precision": "fp32"})
    assert (
        time_cost(config, "cuda") is None and time_cost(config, "cuda", ["search.time_weight"]).weight == 0.04
    )
