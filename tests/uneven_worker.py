"""Run under torchrun by test_distributed.py: rank 1 decodes slowly, and in a second job it finds a fault."""

import contextlib
import os
import sys
import time
from datetime import timedelta

import torch.distributed as dist
from support import TINY

from reid_nas import InputError
from reid_nas.cli import main
from reid_nas.data import training_set

people, out = sys.argv[1:]
decoded = training_set.decoded


def slowly(*arguments):
    time.sleep(5)
    return decoded(*arguments)


def failing(*_):
    raise InputError("an image is missing on this machine")


dist.init_process_group("gloo")
for name, on_rank1 in (("slow", slowly), ("faulty", failing)):
    if os.environ["RANK"] == "1":
        training_set.decoded = on_rank1
    dist.set_timeout(timedelta(seconds=4))
    with contextlib.suppress(SystemExit) if name == "slow" else contextlib.nullcontext():
        main(["search", "--data", people, "--out", f"{out}/{name}", *TINY, "search.steps=2"])
