import pytest
import torch
from support import TINY, arch_of, cli, read_json, trainer_of, training_set

from reid_nas.config import InitConfig
from reid_nas.models.initialise import new_network
from reid_nas.training.runtime import Runtime

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


@pytest.mark.parametrize(
    "words",
    [
        ("precision=bf16", "search.mode=dense", "search.recompute=true", "train.accumulate=2"),
        ("precision=fp16", "search.mode=sampled"),
        ("precision=auto", "compile=true"),
    ],
)
def test_a_run_on_the_gpu_scores_the_same_on_the_cpu(people, tmp_path, words):
    assert cli("run", "--data", people, "--out", tmp_path, *TINY, "device=cuda", *words).status == 0
    on_cpu = cli("evaluate", tmp_path, "--data", people, "--json", "device=cpu").json()
    assert read_json(tmp_path / "metrics.json")["mAP"] == pytest.approx(on_cpu["mAP"], abs=0.02)


def test_a_dense_step_never_waits_for_the_device(people):
    data = training_set(people)
    space = arch_of({"operation": ["residual", "skip"], "inner": ["batch", "instance"]})
    network, runtime = new_network(space, 20, InitConfig(), 0).cuda(), Runtime(torch.device("cuda", 0))
    trainer = trainer_of(network, data, "search.mode=dense", "precision=fp16", runtime=runtime, held_out=data)
    trainer.take_step(0, 0.5, 0.5)
    torch.cuda.set_sync_debug_mode("error")
    try:
        summary = trainer.take_step(1, 0.5, 0.5)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert summary["loss"].isfinite()


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_replayed_steps_equal_plain_ones_and_never_wait(people, precision):
    runtime, data = Runtime(torch.device("cuda", 0)), training_set(people)
    arch = arch_of({"operation": "residual"}, {"operation": "switch", "attention": "self_attention"})

    def trained(cuda_graph):
        # The images grow, so there is more than one recording; the rate changes on each step.
        words = (
            f"cuda_graph={cuda_graph}",
            f"precision={precision}",
            "train.lr=0.002",
            "train.low_resolution=0.5",
        )
        network = new_network(arch, 20, InitConfig(), 0).cuda()
        start = torch.cat([weight.detach().flatten() for weight in network.parameters()])
        trainer = trainer_of(network, data, *words, runtime=runtime)
        losses = []
        for step in range(16):
            torch.cuda.set_sync_debug_mode("error" if step > 12 else "default")
            try:
                losses.append(trainer.take_step(step, step / 16, 0.0)["loss"])
            finally:
                torch.cuda.set_sync_debug_mode("default")
        moved = torch.cat([weight.detach().flatten() for weight in network.parameters()]) - start
        return torch.stack(losses), moved

    (plain_losses, plain), (losses, replayed) = trained(False), trained(True)
    torch.testing.assert_close(losses, plain_losses, rtol=0.01, atol=0)
    assert (replayed - plain).norm() < 0.15 * plain.norm()


@pytest.mark.parametrize("optimizer", ["sgd", "adamw"])
def test_a_replayed_dense_search_equals_a_plain_one(people, optimizer, caplog):
    runtime, data = Runtime(torch.device("cuda", 0)), training_set(people)
    space = arch_of({"operation": ["residual", "skip"], "inner": ["batch", "instance"]})
    words = ("search.mode=dense", f"search.optimizer={optimizer}", "search.lr=0.002", "precision=fp32")
    words += ("search.low_resolution=0", "search.logits_warmup=0", "search.fixed_lmda=true")

    def searched(cuda_graph):
        network = new_network(space, 20, InitConfig(), 0).cuda()
        trainer = trainer_of(
            network, data, f"cuda_graph={cuda_graph}", *words, runtime=runtime, held_out=data
        )
        losses = [trainer.take_step(step, step / 12, step / 12)["loss"] for step in range(12)]
        return torch.stack(losses), network.choices.logits.detach()

    (plain_losses, plain), (losses, replayed) = searched(False), searched(True)
    assert "cannot be recorded" not in caplog.text
    torch.testing.assert_close(losses, plain_losses, rtol=0.01, atol=0)
    assert (replayed - plain).norm() < 0.15 * plain.norm()


@pytest.mark.parametrize("backbone", ["resnet18", "vit_tiny_patch16_224"])
def test_a_backbone_trains_through_its_frozen_phase(people, tmp_path, backbone):
    words = ("model.weights=none", "train.steps=16", "train.frozen=0.5", "train.batch_size=16", "device=cuda")
    outcome = cli("train", "--backbone", backbone, "--data", people, "--out", tmp_path, *words)
    assert outcome.status == 0 and "cannot be recorded" not in outcome.err
    on_cpu = cli("evaluate", tmp_path, "--data", people, "--json", "device=cpu").json()
    assert read_json(tmp_path / "metrics.json")["mAP"] == pytest.approx(on_cpu["mAP"], abs=0.02)


def test_running_out_of_memory_names_the_key_to_lower(people, tmp_path):
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(2**28 / torch.cuda.get_device_properties(0).total_memory)
    try:
        outcome = cli("run", "--config", "osnet_ain", "--data", people, "--out", tmp_path, "search.steps=2")
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert outcome.status == 1 and "search.batch_size" in outcome.err
