import pytest
import torch
from support import TINY, arch_of, cli, read_json, trainer_of, training_set

from reid_nas.models.initialise import new_network
from reid_nas.spec.config import InitConfig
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
    data, space = (
        training_set(people),
        arch_of({"operation": ["residual", "skip"], "inner": ["batch", "instance"]}),
    )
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


def test_running_out_of_memory_names_the_key_to_lower(people, tmp_path):
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(2**28 / torch.cuda.get_device_properties(0).total_memory)
    try:
        outcome = cli("run", "--config", "osnet_ain", "--data", people, "--out", tmp_path, "search.steps=2")
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert outcome.status == 1 and "search.batch_size" in outcome.err
