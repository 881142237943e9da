import pytest
import torch
from support import TINY, arch_of, cli, read_json, tiny_config, training_set

from reid_nas.model.initialise import new_network
from reid_nas.training.architect import Architect
from reid_nas.training.site import Site
from reid_nas.training.stage_engine import StageEngine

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
    config, site, data = (
        tiny_config("search.mode=dense"),
        Site(torch.device("cuda", 0), "fp16"),
        training_set(people),
    )
    network = new_network(
        arch_of({"operation": ["residual", "skip"], "inner": ["batch", "instance"]}), 20, config.init, 0
    ).cuda()
    engine = StageEngine(
        network, data, config, config.search, site, architect=Architect(network, config.search, site, 0, data)
    )
    engine.take_step(0, 0.5, 0.5)
    torch.cuda.set_sync_debug_mode("error")
    try:
        summary = engine.take_step(1, 0.5, 0.5)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert summary["loss"].isfinite()
