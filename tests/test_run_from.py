"""`run --from`: the routes from a user's models, the choice among them, and the verdict."""

import csv
import shutil
import signal
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from sklearn.metrics import average_precision_score
from support import BLOCKS, CPU, TINY, arch_of, cli, interrupted, network_of, read_json, same_weights
from test_input_kind import clothes, draw_site, exported

import reid_nas
from reid_nas.config_files import load_config, read_stored_config
from reid_nas.jobs.routes import route_config
from reid_nas.models.file import save_model
from reid_nas.models.torchreid_zoo import build_torchreid_model
from reid_nas.retrieval.distances import unit
from reid_nas.retrieval.metrics import Ranking
from reid_nas.run_folder import RunFolder
from reid_nas.training.teacher import Teacher
from reid_nas.training.trainer import Trainer

SHORT = (*TINY, "search.steps=4", "train.steps=12")
NO_LEARNING = (*SHORT, "train.steps=1", "train.lr=1e-9")
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:.*(trace|Constant folding)")


def manifest(path, images, splits=None):
    rows = [("path", "pid", "camid"), *((image, image.name[:4], image.name[6]) for image in images)]
    if splits:
        rows = [(*row, split) for row, split in zip(rows, ["split", *splits], strict=True)]
    with path.open("w") as file:
        csv.writer(file).writerows(rows)
    return path


def bare_copies(images, folder):
    folder.mkdir()
    for number, image in enumerate(images):
        shutil.copy(image, folder / f"crop{number}.jpg")
    return folder


@pytest.fixture(scope="module")
def images(people):
    return sorted((people / "bounding_box_train").iterdir())


@pytest.fixture(scope="module")
def site(images, tmp_path_factory):
    """Twenty labelled people, with no split."""
    return manifest(tmp_path_factory.mktemp("site") / "site.csv", images)


@pytest.fixture(scope="module")
def untrained(tmp_path_factory):
    torch.manual_seed(0)
    path = tmp_path_factory.mktemp("own") / "own.safetensors"
    save_model(network_of(arch_of({}, {}, width=16).at_size((96, 48))), path)
    return path


@pytest.fixture
def trainings(monkeypatch):
    """The stage and the training set of each trainer that is built."""
    found, build = [], Trainer.__init__

    def watched(trainer, network, data, *arguments, **options):
        build(trainer, network, data, *arguments, **options)
        found.append((trainer.stage, data))

    monkeypatch.setattr(Trainer, "__init__", watched)
    return found


def improve(model, data, out, *words):
    return cli("run", "--from", model, "--data", data, "--out", out, *words)


def chosen(metrics):
    (start,) = (start for start in metrics["starts"] if start["chosen"])
    return start


def test_few_people_are_cross_validated_and_then_all_trained_on(
    untrained, site, tmp_path, untimed, trainings
):
    outcome = improve(untrained, site, tmp_path, *SHORT, "train.steps=40")
    assert outcome.status == 0, outcome.err
    metrics, folds = read_json(tmp_path / "metrics.json"), read_json(tmp_path / "plan.json")["folds"]
    everyone = set(trainings[-1][1].people)
    assert len(everyone) == 20 and sorted(everyone) == sorted(name for fold in folds for name in fold)
    assert all(sorted(everyone - set(data.people)) in map(sorted, folds) for _, data in trainings[:-1])

    given, difference = metrics["starts"][0], metrics["difference"]
    assert [start["kind"] for start in metrics["starts"]] == ["kept", "fine-tuned", "new", "new"]
    assert chosen(metrics)["score"] == max(s["score"] for s in metrics["starts"] if s["held_out"] == 20)
    assert difference["mAP"] == pytest.approx(chosen(metrics)["score"] - given["score"])
    assert f"{100 * difference['mAP']:+.1f} mAP" in metrics["verdict"] and "20 people" in metrics["verdict"]
    assert metrics["verdict"] in outcome.out.splitlines()[-3:]

    embedder, precisions = reid_nas.Embedder.load(untrained), []
    for fold in folds:
        rows = [row for row in csv.DictReader(site.open()) if f"1/{row['pid']}" in fold]
        features = unit(embedder([row["path"] for row in rows]))
        pids, cameras = (np.array([row[key] for row in rows]) for key in ("pid", "camid"))
        for row, feature in enumerate(features):
            counted = (pids != pids[row]) | (cameras != cameras[row])
            precisions.append(
                average_precision_score(pids[counted] == pids[row], features[counted] @ feature)
            )
    assert given["score"] == pytest.approx(np.mean(precisions), abs=1e-3)


def test_a_stopped_job_ends_the_same_in_a_renamed_project(untrained, site, tmp_path, untimed, monkeypatch):
    command = ("compress", "own.safetensors", "--data", site, "--speedup", 2, *SHORT, "--out")
    (project := tmp_path / "project").mkdir()
    shutil.copy(untrained, project)
    monkeypatch.chdir(project)
    whole = cli(*command, tmp_path / "whole", "--json").json()
    assert [(start["kind"], start["within_limits"]) for start in whole["starts"][:2]] == [
        ("kept", False),
        ("shrunk", True),
    ]
    assert whole["speedup"] >= 2 and chosen(whole)["latency_ms"] <= whole["original"]["latency_ms"] / 2

    for number, (stage, step) in enumerate([("train", 0), ("search", 1), ("train", 6)]):
        assert interrupted((*command, "run"), stage, step).status == 130
        monkeypatch.chdir(project := project.rename(tmp_path / f"renamed-{number}"))
    assert cli(*command, "run", "--json").json()["starts"] == whole["starts"]
    assert same_weights(project / "run/model.safetensors", tmp_path / "whole/model.safetensors")
    assert cli(*command, "run", "--speedup", 3).refused("search.speedup: 2.0 -> 3")
    assert cli("run", "--data", site, "--out", "run", *SHORT).refused("another job")

    derived = cli("derive", "run", "--out", "other.json", "search.max_latency_ms=1000", "--json").json()
    assert derived["latency_ms"] <= whole["original"]["latency_ms"] / 2


def test_the_best_given_model_is_kept_and_judged_on_people_it_has_not_learnt(
    finished, untrained, people, images, tmp_path, untimed
):
    unseen = sorted(
        path for path in (people / "bounding_box_test").iterdir() if int(path.name[:4].strip("_c")) > 0
    )
    data, out = manifest(tmp_path / "site.csv", [*images[:36], *unseen]), tmp_path / "run"
    words = ("--from", finished, *NO_LEARNING, "train.keep_start=0.999999", "--json")
    metrics = improve(untrained, data, out, *words).json()
    held_out = {name for fold in read_json(out / "plan.json")["folds"] for name in fold}
    assert held_out == {f"1/{path.name[:4]}" for path in unseen}
    assert chosen(metrics)["name"] == "finished as it is" and metrics["difference"]["people"] == 8
    assert same_weights(out / "model.safetensors", finished / "model.safetensors")
    assert (out / "trained_on.txt").read_text() == (finished / "trained_on.txt").read_text()


def test_validation_identities_stay_out_of_the_search_too(untrained, site, tmp_path, untimed, trainings):
    outcome = improve(untrained, site, tmp_path, *SHORT, "--speedup", 2, "data.validation=0.3")
    assert outcome.status == 0, outcome.err
    validated = set(read_json(tmp_path / "plan.json")["identities"]["validation"])
    assert len(validated) == 6 and [stage for stage, _ in trainings[-2:]] == ["search", "train"]
    assert not any(validated & set(data.people) for _, data in trainings[-2:])


def test_a_test_split_gives_the_verdict_and_takes_no_part_in_the_choice(finished, people, tmp_path, untimed):
    metrics = improve(finished, people, tmp_path, *NO_LEARNING, "--speedup", 1.5, "--json").json()
    trained = {f"1/{int(path.name[:4])}" for path in (people / "bounding_box_train").iterdir()}
    assert {name for fold in read_json(tmp_path / "plan.json")["folds"] for name in fold} <= trained
    difference = metrics["difference"]
    assert difference["mAP"] == pytest.approx(metrics["mAP"] - metrics["original"]["mAP"])
    assert (difference["people"], difference["cross_validated"]) == (8, False)
    assert bool(metrics["shortfalls"]) == (difference["mAP"] < -0.01)


def test_the_folds_give_the_cameras_the_roles_that_the_test_does(finished, images, tmp_path, untimed):
    splits = ["train"] * 84 + ["query" if image.name[6] == "1" else "gallery" for image in images[84:]]
    site, out = manifest(tmp_path / "site.csv", images, splits), tmp_path / "run"
    metrics = improve(finished, site, out, *NO_LEARNING, "starts.people=4", "--json").json()
    (fold,) = read_json(out / "plan.json")["folds"]
    held_out = [image for image in images if f"1/{image.name[:4]}" in fold]
    features = unit(reid_nas.Embedder.load(finished)(held_out))
    pids = np.array([image.name[:4] for image in held_out])
    is_query = np.array([image.name[6] == "1" for image in held_out])
    precisions = [
        average_precision_score(pids[~is_query] == pid, features[~is_query] @ feature)
        for pid, feature in zip(pids[is_query], features[is_query], strict=True)
    ]
    assert metrics["starts"][0]["score"] == pytest.approx(np.mean(precisions), abs=1e-3)
    assert any("trained on 6 of the tested people" in warning for warning in metrics["warnings"])


def test_a_torchreid_checkpoint_is_shrunk_from_its_own_weights(site, tmp_path, untimed, monkeypatch):
    monkeypatch.setattr("reid_nas.jobs.routes._AREAS", (0.5, 0.25))  # each size is traced, which is slow
    osnet, out = build_torchreid_model("osnet_x0_25", 3), tmp_path / "run"
    torch.save(osnet.state_dict(), checkpoint := tmp_path / "osnet_x0_25.pth")
    unloadable = ("model.weights=missing.pth", "search.steps=1", "train.batch_size=8", "starts.people=2")
    words = ("train.steps=1", "train.lr=1e-9", "threads=1", *unloadable, "data.test_share=0.01")
    outcome = improve(checkpoint, site, out, "--speedup", 16, *words, "--json")
    assert chosen(outcome.json())["kind"] == "shrunk" and "Not tried: a new network" in outcome.err
    weights = reid_nas.load_network(out).parameters()
    assert any(
        one.shape == (own := osnet.conv5.conv.weight).shape and own.allclose(one, atol=1e-6)
        for one in weights
    )


def test_its_config_repeats_a_run_with_the_same_starts(untrained, site, tmp_path, untimed):
    words = (*BLOCKS, "search.steps=2", "train.steps=1", "starts.people=2")  # a backbone has its own rate
    assert improve(untrained, site, tmp_path / "first", *words).status == 0
    assert cli("run", "--config", tmp_path / "first/config.yaml", "--out", tmp_path / "again").status == 0
    first, again = (read_json(tmp_path / name / "plan.json")["routes"] for name in ("first", "again"))
    assert len(first) == 4 and first == again


def test_its_config_keeps_the_keys_that_were_set_to_their_usual_values(
    untrained, site, tmp_path, untimed, monkeypatch
):
    def fine_tuning(name):
        run = RunFolder(tmp_path / name)
        config, routes = read_stored_config(run.config_file), run.read_plan().routes
        (route,) = (route for route in routes if route.kind == "fine-tuned")
        recipe = route_config(config, route, routes, best=0, device=CPU.device).train
        return recipe.lr, recipe.backbone_lr_ratio, recipe.instances, recipe.keep_start

    def stop(*_):
        signal.raise_signal(signal.SIGINT)

    def until_planned(*words):
        assert cli("run", *words).status == 130

    monkeypatch.setattr("reid_nas.jobs.short_fits._RouteScorer.fit_and_rank", stop)
    lr = load_config("compress").train.lr
    usual = (f"train.lr={lr}", "train.backbone_lr_ratio=0.5")  # the preset's, and what `auto` gives
    words = ("--from", untrained, "--data", site, *BLOCKS, "starts.people=2")
    until_planned(*words, *usual, "--out", tmp_path / "first")
    repeat = ("--config", tmp_path / "first/config.yaml", "train.instances=8", "--out", tmp_path / "again")
    until_planned(*repeat)
    assert fine_tuning("first") == (lr, 0.5, 2, 0.4) and fine_tuning("again") == (lr, 0.5, 8, 0.4)
    until_planned(*repeat)  # the same command continues it
    assert cli("run", *repeat, "starts.shared_keys=train.keep_start").refused("other settings")
    assert cli("run", *words, "starts.shared_keys=lr", "--out", tmp_path / "new").refused("'lr'", "train.lr")


@pytest.mark.parametrize(("lead", "winner"), [(0.001, "new"), (0.3, "shrunk")])
def test_on_bare_crops_a_shrunk_model_needs_a_clear_lead(
    untrained, images, tmp_path, untimed, monkeypatch, lead, winner
):
    def planted(scorer, number, *_):
        is_shrunk, queries = scorer.run.plan.routes[number].kind == "shrunk", np.arange(30)
        precisions = np.resize([0.4 + lead, 0.6 + lead] if is_shrunk else [0.6, 0.4], 30)
        scorer.rankings[number].append(Ranking(queries, queries + 1, precisions, precisions, precisions, 30))

    monkeypatch.setattr("reid_nas.jobs.short_fits._RouteScorer.fit_and_rank", planted)
    words = ("--speedup", 1.5, *NO_LEARNING, "--json")
    outcome = improve(untrained, bare_copies(images, tmp_path / "bare"), tmp_path / "run", *words)
    assert chosen(outcome.json())["kind"] == winner


def test_every_source_is_learnt_and_only_the_site_judges(
    untrained, images, tmp_path, untimed, trainings, monkeypatch
):
    site = manifest(tmp_path / "site.csv", images[:48])
    public = manifest(tmp_path / "public.csv", images[48:84], splits=["train"] * 24 + ["val"] * 12)
    only_copies = bare_copies(images[:4], tmp_path / "copies")
    bare = bare_copies([*images[84:], *images[:6]], tmp_path / "bare")
    monkeypatch.setattr(Teacher, "people_in", lambda _, data: (np.arange(len(data.pids)) // 6, None))
    words = ("--data", public, "--data", bare, "--data", only_copies, "--speedup", 2, *SHORT, "--json")
    metrics = improve(untrained, site, tmp_path / "run", *words).json()
    assert all(
        name.startswith("1/") for fold in read_json(tmp_path / "run/plan.json")["folds"] for name in fold
    )
    assert metrics["datasets"] == {} and metrics["difference"]["people"] == 8
    assert any("6 images are also in site" in warning for warning in metrics["warnings"])
    assert "If the other sources show these people too" in metrics["verdict"]
    sources = [name[0] for name in trainings[-1][1].people]
    assert [sources.count(number) for number in "123"] == [8, 6, 6]
    assert len(trainings[-1][1].rows) == 2 * 48 + 36 + 36


def test_tracks_are_held_out_and_a_typed_key_holds_for_a_fine_tuning(untrained, site, tmp_path, untimed):
    words = ("data.labels=camera", "train.keep_start=0", "starts.people=20", "loss.distill=0.3", "--json")
    metrics = improve(untrained, site, tmp_path, *SHORT, *words).json()
    assert "20 tracks" in metrics["verdict"]
    changes = read_json(tmp_path / "plan.json")["routes"][1]["changes"]
    assert changes["train.lr"] == 0.003 and "train.keep_start" not in changes


def test_too_few_bare_crops_are_refused_and_give_no_agreement(untrained, people, images, tmp_path, untimed):
    few = bare_copies(images[:60], tmp_path / "few")
    assert improve(untrained, few, tmp_path / "run", "--speedup", 2, *SHORT).refused(
        "60 crops", "at least 90"
    )
    words = ("train", "--arch", "scratch_tiny", f"loss.teacher={untrained}", *SHORT[2:], "train.steps=1")
    assert cli(*words, "--data", few, "--out", tmp_path / "run").refused("60 crops")
    small = manifest(tmp_path / "small.csv", images[:48])
    assert cli(*words, "--data", small, "--out", tmp_path / "run", "--json").json()["agreement"] is None


def test_a_model_that_needs_no_change_is_kept_when_there_are_no_labels(
    untrained, images, tmp_path, untimed, trainings
):
    metrics = improve(
        untrained, bare_copies(images, tmp_path / "bare"), tmp_path / "run", *SHORT, "--json"
    ).json()
    assert not trainings and "adapt" in metrics["verdict"]
    assert same_weights(tmp_path / "run/model.safetensors", untrained)

    (tmp_path / "run/model.onnx").unlink()
    again = improve(untrained, tmp_path / "bare", tmp_path / "run", *SHORT)
    assert "already finished" in again.err and (tmp_path / "run/model.onnx").exists()


def test_an_onnx_file_is_kept_with_the_input_that_was_found(tmp_path):
    theirs, out, data = tmp_path / "theirs.onnx", tmp_path / "run", tmp_path / "site.csv"
    crops = [Path(crop) for crop in draw_site(tmp_path)]
    data.write_text("\n".join(["path,pid,camid", *(f"{c},{c.stem.replace('_', ',')}" for c in crops)]))
    mixing = torch.eye(17) + 0.01 * torch.rand(17, 17)
    graph = onnx.load(exported(theirs, lambda pixels: clothes(pixels) @ mixing))
    onnx.save(
        graph,
        theirs,
        save_as_external_data=True,
        location="theirs.onnx.data",
        size_threshold=256,
        convert_attribute=True,
    )
    command = ("compress", theirs, "--data", data, "--out", out, *NO_LEARNING, "search.max_latency_ms=50")
    command += ("loss.distill=0.3", "starts.people=11")
    assert interrupted(command, "train", 0).status == 130
    assert read_stored_config(out / "config.yaml").starts.models == (f"{theirs}#rgb255",)

    weights = (external := tmp_path / "theirs.onnx.data").read_bytes()
    external.write_bytes(bytes(8) + weights[8:])
    assert cli(*command).refused("its model has changed")
    external.write_bytes(weights)
    metrics = cli(*command, "--json").json()
    assert chosen(metrics)["score"] == 1 and metrics["verdict"].startswith("Your model is kept")
    assert metrics["macs"] == 17 * 17
    kept, true = reid_nas.Embedder.load(out / "model.onnx"), reid_nas.Embedder.load(theirs, input="rgb255")
    np.testing.assert_allclose(kept(crops), true(crops), atol=1e-5)
    assert "already finished" in cli(*command).err


def test_what_cannot_go_with_it_is_refused(untrained, site, images, tmp_path, untimed):
    out = tmp_path / "run"
    assert cli("run", "--from", untrained, "--out", out).refused("--data")
    assert cli("run", "--data", site, "--out", out, "--speedup", 2, *SHORT).refused("--from")
    assert improve(untrained, site, out, "train.arch=hand_cut").refused("loss.teacher=MODEL")
    assert improve(untrained, site, out, f"loss.teacher={untrained}").refused("loss.teacher")
    assert improve(untrained, manifest(tmp_path / "few.csv", images[:18]), out, *SHORT).refused("four people")
    assert not out.exists()
