"""One training: what it learns, and from whom."""

import copy
import json
import logging
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from sklearn.metrics import average_precision_score
from support import SIZE, TINY, arch_of, cli, hold_out, network_of, read_json, trainer_of, training_set
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

from reid_nas import Embedder, ImageSoftmaxNASEngine
from reid_nas.config import DataConfig, InitConfig
from reid_nas.data.dataset import Crop, Dataset
from reid_nas.data.generated import generate
from reid_nas.data.inputs import open_dataset
from reid_nas.data.training_set import TrainingSet, draw_identities
from reid_nas.models.initialise import new_network
from reid_nas.run_folder import RunFolder
from reid_nas.training.losses import contrastive_loss
from reid_nas.training.trainer import Trainer
from reid_nas.training.validation import validation_scores

pytestmark = pytest.mark.usefixtures("untimed")
ARCH = arch_of({"operation": "skip"}, {}, width=16, head={"stripes": 4, "features": 32})


def trained(data, folder, *words):
    network = new_network(ARCH, data.num_identities, InitConfig(), 0)
    return network, trainer_of(network, data, *words).fit(RunFolder(folder))


def test_training_improves_retrieval_of_unseen_people(tmp_path):
    generate(tmp_path / "people", train=100, test=0, cameras=3, shots=2)
    data, unseen = hold_out(training_set(tmp_path / "people"), 25)
    lengths = {"before": ("train.steps=20", "train.lr=1e-9"), "after": ("train.steps=200",)}
    scores = [
        validation_scores(trained(data, tmp_path / name, "train.batch_size=32", *words)[0], unseen)
        for name, words in lengths.items()
    ]
    assert scores[1]["mAP"] > scores[0]["mAP"] + 0.25


def test_validation_people_teach_nothing_and_their_scores_are_drawn(people, tmp_path, monkeypatch):
    seen, step = {}, Trainer.take_step

    def watched(trainer, *arguments, **options):
        seen[trainer.stage] = set(trainer.data.train_loader.data.people)
        return step(trainer, *arguments, **options)

    monkeypatch.setattr(Trainer, "take_step", watched)
    words = ("search.steps=4", "train.steps=8", "data.validation=0.25", "train.validate_every=0.25")
    words += ("search.objective=heldout", "data.holdout=0.2")
    assert "Validation" in cli("run", "--data", people, "--out", tmp_path, *TINY, *words).out
    roles = read_json(tmp_path / "plan.json")["identities"]
    assert [len(seen["search"]), len(roles["logits"]), len(roles["validation"])] == [11, 4, 5]
    assert seen["train"] == seen["search"] | set(roles["logits"])
    curves = RunFolder(tmp_path).curves("train").read()
    assert list(curves["val/mAP"]) == list(curves["val/rank1"]) == [2, 4, 6, 8]

    paths = [
        path for path in sorted(people.glob("*_train/*")) if f"1/{int(path.name[:4])}" in roles["validation"]
    ]
    features = torch.nn.functional.normalize(torch.from_numpy(Embedder.load(tmp_path)(paths)))
    precisions = []
    for path, cosines in zip(paths, features @ features.T, strict=True):
        others = [n for n, other in enumerate(paths) if other.name[:7] != path.name[:7]]
        precisions.append(
            average_precision_score([paths[n].name[:4] == path.name[:4] for n in others], cosines[others])
        )
    wanted = pytest.approx(np.mean(precisions), abs=1e-3)
    assert curves["val/mAP"][8] == read_json(tmp_path / "metrics.json")["validation"]["mAP"] == wanted
    assert cli("report", tmp_path).status == 0
    assert "Train: validation mAP" in (tmp_path / "report.html").read_text(encoding="utf-8")


def test_everyone_rejoins_for_a_training_without_validation(finished):
    assert read_json(finished / "metrics.json")["train"]["epochs"] == 40 / 10  # all 20 people's 40 groups


def test_a_datasets_own_validation_split_is_used(tmp_path):
    crops = [Crop(f"{pid}-{n}", str(pid), "") for pid in range(12) for n in range(2)]
    source = Dataset("set", tmp_path, "manifest", crops, [], [], validation=frozenset({"3", "7", "8"}))
    people = draw_identities([source], 0.1, 0.5, 0)
    assert people.validation == ("1/3", "1/7", "1/8") and not set(people.logits) & set(people.validation)


def test_a_running_tensorboard_follows_a_resumed_run(tmp_path):
    def write(start, steps, value):
        log = RunFolder(tmp_path).curves("train")
        log.continue_from(start)
        for step in steps:
            log.write(step, {"train/loss": value})
        return log

    write(0, [1, 2, 3, 4], 1.0)
    board = EventAccumulator(str(tmp_path / "tensorboard/train"), {"tensors": 0}).Reload()
    with (tmp_path / "curves/train.jsonl").open("a") as file:
        file.write(json.dumps({"step": 5})[:-3])  # as a kill leaves it
    log = write(2, [3, 4, 5], 2.0)
    shown = [(event.step, event.tensor_proto.float_val[0]) for event in board.Reload().Tensors("train/loss")]
    assert shown == list(log.read()["train/loss"].items()) == [(1, 1), (2, 1), (3, 2), (4, 2), (5, 2)]


def test_pieces_of_one_person_give_the_whole_batchs_gradient(people):
    data, gradients = training_set(people), []
    network = new_network(ARCH, data.num_identities, InitConfig(), 0)
    for norm in network.modules():  # BatchNorm alone sees a piece, by design
        if isinstance(norm, torch.nn.BatchNorm1d | torch.nn.BatchNorm2d):
            norm.eval()
    for pieces in (1, 4):
        twin = copy.deepcopy(network)
        summary = trainer_of(twin, data, f"train.accumulate={pieces}", "loss.triplet=1").take_step(
            0, 0.9, 0.9
        )
        gradients.append([summary["loss"], *(weight.grad for weight in twin.parameters())])
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize(
    ("word", "told"),
    [
        ("train.accumulate=4", "only 4 images"),
        ("train.instances=8", "only 2 people"),
        ("train.instances=1", "few matches"),
        ("seed=0", None),
    ],
)
def test_batches_that_are_too_thin_are_pointed_out(people, caplog, word, told):
    with caplog.at_level(logging.WARNING):
        trainer_of(
            new_network(ARCH, 20, InitConfig(), 0), training_set(people), word
        ).data.warn_of_thin_batches("train")
    assert told in caplog.text if told else not caplog.text


def test_people_without_cameras_count_beside_people_with_them():
    features, pids = torch.randn(8, 5), torch.arange(8) // 2
    known, mixed = torch.arange(8) % 2, torch.tensor([0, 1, 0, 1, 2, 2, 2, 2])
    torch.testing.assert_close(
        contrastive_loss(features, pids, mixed), contrastive_loss(features, pids, known)
    )
    data = TrainingSet(
        np.zeros(0),
        np.arange(8),
        pids.numpy(),
        mixed.numpy(),
        ("a", "b", "unknown"),
        crops=[Crop(f"{row}.jpg", "", camera) for row, camera in enumerate([*"abab", "", "", "", ""])],
    )
    assert data.labels_against_itself().matched().all()


def test_a_student_moves_towards_its_teacher_which_sees_whole_images(finished, people, monkeypatch):
    data, teacher, shown = training_set(people), Embedder.load(finished), []
    embed = Embedder.embed_batch
    monkeypatch.setattr(
        Embedder, "embed_batch", lambda self, images: shown.append(images) or embed(self, images)
    )

    def distance(*words):
        network = new_network(ARCH, data.num_identities, InitConfig(), 0)
        trainer = trainer_of(network, data, *words)
        for step in range(120):
            trainer.take_step(step, step / 120, 0)
        images = trainer.data.train_loader.at(0)["img"]
        own, theirs = network(images).features, embed(teacher, images)
        cosines = (torch.cosine_similarity(of[:, None], of, dim=2) for of in (own, theirs - theirs.mean(0)))
        return torch.dist(*cosines).square(), images

    (taught, first), (alone, _) = distance(f"loss.teacher={finished}", "loss.distill=10"), distance()
    assert taught < 0.6 * alone and first.shape[2:] == SIZE
    assert any(torch.equal(images, first) for images in shown)


def test_a_teacher_gets_the_crops_at_its_own_size_and_not_enlarged(people):
    small = TrainingSet.join([open_dataset(people, DataConfig())], (32, 16))
    plain = ("augment.shift=0", "augment.erase=0")
    student, large = (trainer_of(network_of(ARCH), data, *plain) for data in (small, training_set(people)))
    assert torch.equal(
        student.data.train_loader.taken_from(small.images_at(SIZE), 3), large.data.train_loader.at(3)["img"]
    )


def test_validation_on_tracks_counts_no_neighbouring_frame_and_no_other_camera():
    crops = [Crop(f"{row}.jpg", "", "a", seconds=seconds) for row, seconds in enumerate((0, 0.5, 5, 0, 0))]
    pids, cameras = np.array([0, 0, 0, 1, 2]), np.array([0, 0, 0, 0, 1])
    data = TrainingSet(np.zeros(0), np.arange(5), pids, cameras, ("a", "b"), (), np.zeros((5, 2)), crops)
    labels = data.labels_against_itself()
    assert labels.matches(0, np.arange(3)).tolist() == [2] and np.flatnonzero(
        labels.negatives(0)
    ).tolist() == [3]


def test_a_slow_first_step_takes_nothing_from_a_time_budget(people, tmp_path, monkeypatch):
    clock, sizes = [0.0], set()

    forward_backward = ImageSoftmaxNASEngine.forward_backward

    def slow_at_first(engine, batch):
        clock[0] += 1 if batch["img"].shape in sizes else 1000
        sizes.add(batch["img"].shape)
        return forward_backward(engine, batch)

    monkeypatch.setattr(ImageSoftmaxNASEngine, "forward_backward", slow_at_first)
    monkeypatch.setattr("reid_nas.training.clock.time", SimpleNamespace(monotonic=lambda: clock[0]))
    assert (
        trained(training_set(people), tmp_path, "train.low_resolution=0.5", "train.minutes=0.2")[1]["steps"]
        >= 12
    )
