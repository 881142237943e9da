"""Over the whole schema and every command: a key that the user sets changes the result, or is named."""

import json
import re
from functools import cache

import pytest
import torch
from safetensors.torch import load_file
from support import STORED, TINY, arch_of, at_step, cli, spare_timing, weights_file

from reid_nas import describe_config
from reid_nas.jobs.settings import KEYS_OF_COMMAND

KEYS = describe_config()["keys"]
SHORT = (*TINY, "data.height=32", "data.width=16", "train.batch_size=32", "search.steps=6", "train.steps=6")
STARTS = {
    "train": "train --arch {0}/arch.json",
    "search": "search --config cpu",
    "blocks": "train --arch hand_cut model.backbone=test_efficientnet model.weights={0}/start.pth",
    "whole": "train --backbone test_convnext model.weights=none --config cpu data.width=32 data.height=64",
    "from": f"train --from {STORED}/v2/resumed.safetensors",
}
ANYWHERE = {
    "train": """
        seed=1 precision=bf16 data.height=48 data.width=32 data.combine_all=true data.same_camera=true
        data.targets={0}/other data.sources={0}/other model.width=2 init.method=orthogonal
        init.output_method=small_init init.branch_scale=1 init.mup=true augment.flip=0 augment.shift=0.2
        augment.erase=1 augment.erase_area=0.1 augment.pad=4 augment.brightness=0.3 augment.contrast=0.3
        augment.cameras=1 augment.warp=1
        augment.saturation=0.3 augment.tint=0.3 loss.label_smooth=false loss.retrieval=0 loss.triplet=1
        loss.balance=1 train.epochs=1 train.steps=5 train.minutes=1e-6 train.batch_size=16 train.instances=2
        train.optimizer=sgd train.lr=0.01 train.adamw_lr_ratio=1 train.weight_decay=0 train.momentum=0.5
        train.beta2=0.5 train.schedule=cosine train.warmup=0.5 train.validate_every=0.5 train.accumulate=2
        train.widen=2 train.arch=scratch_tiny evaluation.metric=euclidean evaluation.rerank=graph
        data.validation=0.3
    """,
    "search": """
        search.epochs=1 search.steps=5 search.minutes=1e-6 search.mode=sampled search.mc_iter=3
        model.without=switch search.latency_weight=100
        search.init_lmda=0.6 search.min_lmda=2 search.lmda_decay_step=-1 search.lmda_decay_rate=0.9
        search.objective=heldout search.logits_lr=1 search.logits_warmup=0.5 search.max_params=1600
        search.max_macs=50000 search.max_latency_ms=0.06 search.lr=0.01 train.lr=0.01 data.validation=0.3
        data.split_seed=1 model.space={0}/space.json
    """,
    "blocks": """
        train.frozen=0.5 train.frozen_stem=0 train.fold_stem=false train.backbone_lr_ratio=1
        model.weights=none train.keep_norms=false train.refit_projection=false
    """,
    "whole": "train.layer_decay=0.5 train.low_resolution=1 model.backbone=test_resnet",
    "from": "train.keep_start=0.5",
}
"""By the start of a command, the keys that take effect there."""
ONLY_WITH = {
    "init.std=0.1": "init.method=normal",
    "init.mup_scale=2": "init.mup=true",
    "init.mup_base_width=4": "init.mup=true",
    "loss.triplet_metric=euclidean": "loss.triplet=1",
    "loss.distill=5": f"loss.teacher={STORED}/v2/resumed.safetensors",
    "train.nesterov=true": "train.optimizer=sgd",
    "train.milestones=[1]": "train.schedule=step",
    "train.gamma=0.5": "train.schedule=step train.milestones=[1]",
    "data.holdout=0.3": "search.objective=heldout",
}
IDLE = """train.frozen=0.5 train.frozen_stem=0 train.backbone_lr_ratio=1 train.layer_decay=0.5
    train.keep_start=0.5 train.from_torchreid=osnet_x0_25 cuda_graph=false data.test_share=0.5
    data.distractors=true evaluation.min_gap_seconds=9 search.steps=3 train.fold_stem=true"""
"""These do nothing for a network from scratch on a CPU, and images in Market-1501's layout."""
TESTED_APART = """version threads device compile checkpoint.seconds report.images train.recompute data.labels
    data.skip_unreadable loss.teacher search.speedup train.inherit train.start_from train.adapt
    starts.models starts.share starts.people starts.shared_keys
    loss.extra search.max_cost latency.batch latency.threads latency.runtime latency.int8"""


def key_of(word):
    return word.partition("=")[0]


def named(text):
    lines = re.findall(r"(.*) ha(?:s|ve) no effect", text)
    return set(re.findall(r"[\w.]+", " ".join(lines)))


@pytest.fixture(scope="module")
def outcome(people, tmp_path_factory):
    """Runs a command, and gives its weights and results with the keys that it named."""
    inputs = tmp_path_factory.mktemp("inputs")
    arch_of({"operation": "switch"}, {}).save(inputs / "arch.json")
    arch_of({"operation": ["pointwise", "skip"]}).save(inputs / "space.json")
    weights_file("test_efficientnet", inputs).rename(inputs / "start.pth")
    (inputs / "other").symlink_to(STORED / "v1/people")

    @cache
    def run(start, words):
        out = tmp_path_factory.mktemp("run")
        command, *own = (word.format(inputs) for word in f"{STARTS[start]} {words}".split())
        with pytest.MonkeyPatch.context() as patch:
            spare_timing(patch)
            done = cli(command, "--data", people, "--out", out, "--json", *SHORT, *own)
        weights = (
            load_file(out / ("supernet.safetensors" if start == "search" else "model.safetensors"))
            if done.status == 0
            else {}
        )
        result = [
            done.json().get("datasets"),
            done.json().get("picks"),
            {key: value.numpy().tobytes() for key, value in weights.items()},
        ]
        return result, named(done.err)

    return run


def test_every_key_is_tried():
    tried = " ".join([*ANYWHERE.values(), *ONLY_WITH, IDLE, TESTED_APART])
    assert KEYS.keys() <= set(map(key_of, tried.split()))


@pytest.mark.parametrize("start", STARTS)
def test_the_same_command_gives_the_same_result(outcome, start):
    assert outcome(start, "")[0] == outcome(start, "seed=0")[0]


@pytest.mark.parametrize(
    ("start", "word"), [(start, word) for start, words in ANYWHERE.items() for word in words.split()]
)
def test_a_key_changes_the_result(outcome, start, word):
    result, idle = outcome(start, word)
    assert result != outcome(start, "")[0] and key_of(word) not in idle


@pytest.mark.parametrize(("word", "other"), ONLY_WITH.items(), ids=ONLY_WITH)
def test_a_key_changes_the_result_beside_the_one_that_it_needs(outcome, word, other):
    start = "search" if other.startswith("search.") else "train"
    result, idle = outcome(start, f"{other} {word}")
    assert result != outcome(start, other)[0] and key_of(word) not in idle


def test_keys_that_change_nothing_are_named(outcome):
    words = [*ONLY_WITH, *IDLE.split()]
    result, idle = outcome("train", " ".join(words))
    assert result == outcome("train", "")[0] and idle >= set(map(key_of, words))


def test_threads_and_recompute_change_only_how_it_is_computed(outcome, monkeypatch):
    seen = []

    def watch(trainer):
        cell = trainer.network.trunk.cells()["stage2.cell1"]
        cell.register_forward_pre_hook(lambda *_: seen.append(torch.get_num_threads()))

    at_step(monkeypatch, "train", 5, watch)
    counts = []
    for word in ("threads=2", "train.recompute=true"):
        result = outcome("train", word)[0]
        counts.append(seen[:])
        seen.clear()
    assert (counts[0][0], counts[1][0], len(counts[1])) == (2, 1, len(counts[0]) + 1)
    assert result == outcome("train", "")[0]


@pytest.mark.usefixtures("untimed")
@pytest.mark.parametrize(
    ("words", "idle"),
    [
        (["train.gamma=0.5", "loss.distill=2", "train.lr=0.1"], {"train.gamma", "loss.distill"}),
        (["train={nesterov: true, beta2: 0.9}"], {"train.nesterov"}),
    ],
)
def test_a_key_is_named_whether_it_is_typed_or_in_a_file(tmp_path, words, idle):
    (tmp_path / "mine.yaml").write_text("\n".join(word.replace("=", ": ") for word in words))
    for given in (words, ["--config", tmp_path / "mine.yaml"]):
        refused = cli("run", "--data", tmp_path / "absent", "--out", tmp_path / "run", *TINY, *given)
        assert named(refused.err) & KEYS.keys() == idle


def test_compare_refuses_what_the_search_settled(finished):
    for key in [
        key
        for key in KEYS
        if re.fullmatch(r"(model|search)\..*|train\.(arch|widen|inherit|start_from|adapt)", key)
    ]:
        assert cli("compare", finished, f"{key}={json.dumps(KEYS[key]['value'])}").refused(key)


@pytest.mark.parametrize("command", ["evaluate", "embed", "query", "export", "data", "link"])
def test_commands_that_train_nothing_refuse_or_name_what_they_do_not_read(
    command, finished, people, tmp_path
):
    image, other = sorted(people.glob("query/*"))[:2]
    (tmp_path / "site.csv").write_text(f"path,camid,track,frame\n{image},1,1,1\n{other},1,2,1\n")
    words = {
        "link": (finished, "--data", tmp_path / "site.csv", "--out", tmp_path / "people.csv"),
        "evaluate": (finished, "--data", people),
        "embed": (finished, image, "--out", tmp_path / "g.npz"),
        "query": (finished, image, "--gallery", image.parent),
        "export": (finished, "--out", tmp_path / "a.json"),
        "data": (people,),
    }[command]
    known = {key for keys in KEYS_OF_COMMAND.values() for key in keys}
    given = {key: f"{key}={json.dumps(about['value'])}" for key, about in KEYS.items()}
    assert cli(command, *words, *(given[key] for key in KEYS.keys() - known)).refused(*KEYS.keys() - known)
    if command == "export":  # only an ONNX file is timed
        known = {key for key in known if not key.startswith("latency.")}
    done = cli(command, *words, *(given[key] for key in known))
    assert done.status == 0 and named(done.err) >= known - {*KEYS_OF_COMMAND[command]}


def test_the_keys_that_they_read_change_their_result_or_are_refused(finished, people):
    image = min(people.glob("query/*"))
    for key, command in {
        "mAP": ("evaluate", finished / "model.safetensors", "--data", people),
        "matches": ("query", finished, image, "--gallery", image.parent),
    }.items():
        plain, changed = (
            cli(*command, "--json", f"evaluation.metric={one}").json() for one in ("cosine", "euclidean")
        )
        assert plain[key] != changed[key] and cli(*command, "data.height=48").refused("data.height")
