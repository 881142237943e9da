"""Sweeps over settings and seeds, and the tables of several runs."""

import csv
import json
import re
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy import stats
from support import SMALL, STORED, TINY, arch_of, cli, interrupted, read_json, same_weights, spare_timing

from reid_nas import InputError, register_attention, sweep
from reid_nas.data.generated import generate
from reid_nas.jobs.seeds import difference_interval
from reid_nas.report.tables import cells_of, latex, markdown
from reid_nas.training.trainer import Trainer

pytestmark = pytest.mark.usefixtures("untimed")


@pytest.fixture(scope="module")
def swept(people, tmp_path_factory):
    """The folder, the shared words and the result of a sweep over two lengths. Do not change the folder."""
    root = tmp_path_factory.mktemp("sweep")
    generate(root / "other", train=2, test=4, seed=1)
    arch_of({"operation": "pointwise"}).save(root / "net.json")
    words = ("--data", people, "--target", root / "other", f"train.arch={root / 'net.json'}", *SMALL)
    with pytest.MonkeyPatch.context() as patch:
        spare_timing(patch)
        result = cli("sweep", *words, "--out", root / "out", "--seeds", 2, "train.steps=1,3", "--json").json()
    return root / "out", words, result


@pytest.fixture
def steps(monkeypatch):
    """The seed and the number of each training step that is taken."""
    taken, take_step = [], Trainer.take_step

    def watched(trainer, step, *arguments, **options):
        taken.append((trainer.config.seed, step))
        return take_step(trainer, step, *arguments, **options)

    monkeypatch.setattr(Trainer, "take_step", watched)
    return taken


def test_the_rows_hold_the_statistics_of_their_runs_on_each_dataset(swept):
    out, _, result = swept
    first, second = result["rows"]
    assert [row["settings"] for row in result["rows"]] == [{"train.steps": 1}, {"train.steps": 3}]
    records = list(csv.DictReader((out / "table.csv").open()))
    assert list(second["datasets"]) == ["people", "other"] and "difference" not in first
    for name, found in second["datasets"].items():
        before, after = (
            [read_json(f"{run}/metrics.json")["datasets"][name]["mAP"] for run in row["runs"]]
            for row in (first, second)
        )
        assert (found["mAP"], found["mAP_sd"]) == pytest.approx((np.mean(after), np.std(after, ddof=1)))
        interval = stats.ttest_ind(after, before, equal_var=False).confidence_interval(0.95)
        assert found["difference"]["mAP_interval"] == pytest.approx(list(interval))
        assert float(records[1][f"{name} mAP_low"]) == pytest.approx(interval.low)
        cell = f"{100 * np.mean(after):.1f} ± {100 * np.std(after, ddof=1):.1f}"
        assert cell in (out / "table.md").read_text("utf-8")
        assert cell.replace("±", r"$\pm$") in (out / "table.tex").read_text("utf-8")
    assert second["mAP"] == second["datasets"]["people"]["mAP"]


def test_one_seed_gives_no_interval_and_equal_scores_a_point():
    assert difference_interval([0.5], [0.4, 0.3]) is None
    assert difference_interval([1.0, 1.0], [0.5, 0.5]) == [0.5, 0.5]


def test_each_run_is_what_train_gives(swept, tmp_path):
    _, words, result = swept
    assert cli("train", *words, "--out", tmp_path, "train.steps=3", "seed=1").status == 0
    assert same_weights(
        tmp_path / "model.safetensors", Path(result["rows"][1]["runs"][1], "model.safetensors")
    )


def test_it_continues_and_reuses_runs_but_never_those_of_another_recipe(swept, tmp_path, steps):
    words = ("sweep", *swept[1], "--out", shutil.copytree(swept[0], tmp_path / "out"), "--json")
    assert interrupted((*words, "--seeds", 3, "train.steps=1,3"), "train", 1).status == 130
    rows = cli(*words, "--seeds", 3, "train.steps=1,3").json()["rows"]
    assert steps == [(2, 0), (2, 0), (2, 1), (2, 2)] and len(rows[1]["runs"]) == 3
    steps.clear()
    rows = cli(*words, "--seeds", 1, "train.steps=3", "train.lr=0.04,0.01", "checkpoint.seconds=9").json()[
        "rows"
    ]
    assert (
        steps == [(0, 0), (0, 1), (0, 2)]
        and rows[1]["mAP_sd"] is rows[1]["difference"]["mAP_interval"] is None
    )
    steps.clear()
    assert cli(*words, "--seeds", 1, "train.steps=1", "train.lr=0.01").status == 0 and steps == [(0, 0)]


@pytest.mark.parametrize("by_plugin", [True, False])
def test_runs_with_and_without_a_users_code_never_share_a_table(
    swept, tmp_path, monkeypatch, steps, by_plugin
):
    words = ("--out", shutil.copytree(swept[0], tmp_path / "out"), "--seeds", 1, "train.steps=1")
    assert cli("sweep", *swept[1], *words).status == 0 and steps == []
    if by_plugin:
        monkeypatch.setattr(sys, "path", sys.path.copy())
        (plugin := tmp_path / "later_plugin.py").touch()
        words += ("--plugin", plugin)
    else:
        register_attention("mine", torch.nn.Identity)
    assert cli("sweep", *swept[1], *words).status == 0 and steps == [(0, 0)]


def test_an_ablation_lists_lists(people, tmp_path):
    words = ("--data", people, "--out", tmp_path, "--seeds", 1, *TINY, "search.steps=1", "train.steps=1")
    outcome = cli("sweep", *words, "data.validation=0", "model.without=[],[switch,attention]")
    assert outcome.status == 0 and '["switch", "attention"]' in outcome.out and "no interval" in outcome.out
    odds = [json.dumps(read_json(path)["probabilities"]) for path in tmp_path.glob("*/seed0/search.json")]
    assert sorted(("switch" in one, "self_attention" in one) for one in odds) == [
        (False, False),
        (True, True),
    ]


@pytest.mark.parametrize(
    ("word", "told"),
    [
        ("train.lr=0.1,fast", "train.lr"),
        ("train.lrr=0.1,0.2", "train.lrr"),
        ("model.without=[],[swich]", "swich"),
        ("search.max_params=1000000,5", "smallest possible"),
        ("train.lr=0.1,1e-1", "same setting"),
        ("train.arch=hand_cut,osnet", "--config"),
        ("seed=1,2", "--seeds"),
        ("--seeds=0", "--seeds"),
    ],
)
def test_a_bad_setting_is_refused_before_the_first_run(people, tmp_path, word, told):
    assert cli("sweep", "--data", people, "--out", tmp_path / "out", *TINY, word).refused(told)
    assert not (tmp_path / "out").exists()


def test_settings_are_lists_and_an_edited_table_is_kept(people, tmp_path):
    with pytest.raises(InputError, match="list of the values"):
        sweep(people, out=tmp_path, settings={"train.arch": "osnet"})
    (tmp_path / "table.tex").write_text("mine")
    assert cli("sweep", "--data", people, "--out", tmp_path, *TINY).refused("table.tex", "--overwrite")


def test_a_users_text_stays_text(swept):
    rows = [row | {"settings": {"a_b": "[x]|<b>\n\\input{y}%&"}} for row in swept[2]["rows"]]
    assert "\n" + r"| \[x\]\|\<b\> \\input{y}%\& | 2 |" in markdown(rows)
    assert (
        "\n" + r"{[}x{]}\textbar{}\textless{}b\textgreater{} \textbackslash{}input\{y\}\%\& & 2 &"
        in latex(rows)
    )


def test_runs_groups_seeds_as_sweep_does(swept, tmp_path):
    wanted = swept[2]["rows"]
    folders = [run for row in wanted for run in row["runs"]]
    rows = cli("runs", *folders, folders[0], "--json", "--csv", tmp_path / "t.csv").json()["rows"]
    assert [row["datasets"] for row in rows[:2]] == [row["datasets"] for row in wanted]
    assert [(row["settings"]["train.steps"], len(row["runs"])) for row in rows] == [(1, 2), (3, 2), (1, 1)]
    assert "other mAP_sd" in (tmp_path / "t.csv").read_text()


def test_a_wide_table_is_printed_in_blocks_that_lose_no_cell(swept, monkeypatch):
    monkeypatch.chdir(swept[0])
    folders = [Path(run).relative_to(swept[0]) for row in swept[2]["rows"] for run in row["runs"]]
    lines = cli("runs", *folders).out.splitlines()
    blocks = [lines[n : n + 3] for n, line in enumerate(lines) if line.startswith("#")]
    assert len(blocks) > 1 and all(len(line) <= 120 for block in blocks for line in block)
    printed = [[cell for block in blocks for cell in re.split("  +", block[n])[1:]] for n in range(3)]
    assert printed == cells_of(cli("runs", *folders, "--json").json()["rows"])


def test_runs_names_architectures_and_unlike_timings(swept, tmp_path):
    one, other = swept[2]["rows"][0]["runs"]
    metrics = read_json((other := shutil.copytree(other, tmp_path / "run")) / "metrics.json")
    metrics["timing"]["device"] = "a Raspberry Pi"
    (other / "metrics.json").write_text(json.dumps(metrics))
    assert cli("runs", one, other, "--json").json()["rows"][0]["latency_ms"] is None
    text = cli("runs", other, STORED / "v3/finished").out
    assert "unlike ways" in text and "a Raspberry Pi" in text and "1 cell at 64x32 with pointwise" in text
