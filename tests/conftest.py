import gc
import logging
import os
import shutil
import sys

import pytest
import torch
from hypothesis import HealthCheck, settings
from support import TINY, cli, spare_timing

from reid_nas.data.generated import generate
from reid_nas.export import latency
from reid_nas.models.attention import ATTENTIONS
from reid_nas.models.operations import OPERATIONS
from reid_nas.training.losses import LOSSES

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=60,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

# The exporters make millions of small objects, and torch's modules are as many again to look through.
gc.set_threshold(100_000)


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["REID_NAS_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session", autouse=True)
def brief_timings():
    latency._LEAST_SECONDS = 0  # no test depends on how steady they are


@pytest.fixture(autouse=True)
def seeded_and_tidy():
    torch.manual_seed(0)
    torch.set_num_threads(1)  # the tensors are tiny
    yield
    for registry in (OPERATIONS, ATTENTIONS, LOSSES):
        for name in registry.users_own:
            module = registry.pop(name).__module__
            if not module.startswith(
                ("test_", "torch", "functools")
            ):  # a plugin, which may be imported again
                sys.modules.pop(module, None)
    log = logging.getLogger("reid_nas")
    log.handlers, log.propagate, log.level = [], True, logging.NOTSET


@pytest.fixture
def untimed(monkeypatch):
    spare_timing(monkeypatch)


@pytest.fixture(scope="session")
def people(tmp_path_factory):
    """20 people to train on and 8 to test, each twice from 3 cameras. Do not change it; use `own_people`."""
    root = tmp_path_factory.mktemp("data") / "people"
    generate(root, train=20, test=8, cameras=3, shots=2)
    return root


@pytest.fixture
def own_people(people, tmp_path):
    return shutil.copytree(people, tmp_path / "people")


@pytest.fixture(scope="session")
def finished(people, tmp_path_factory):
    """A finished run. Do not change it; use `own_run`."""
    out = tmp_path_factory.mktemp("runs") / "finished"
    assert cli("run", "--data", people, "--out", out, *TINY).status == 0
    return out


@pytest.fixture
def own_run(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "run")
