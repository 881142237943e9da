"""Guards that every command shares: a run's own files, and a launcher's variables."""

import shutil

import pytest
import torch
from support import STORED, cli

from reid_nas import InputError
from reid_nas.system.distributed import joined_processes
from reid_nas.system.outputs import require_replaceable


@pytest.fixture
def run(tmp_path):
    folder = shutil.copytree(STORED / "v3_more/compress_finished", tmp_path / "run")
    for name in ("split.csv", "split-2.csv"):
        (folder / name).write_text("the split")
    return folder


@pytest.mark.parametrize("command", ["front", "runs"])
def test_no_table_replaces_a_runs_split(run, command):
    assert cli(command, run, "--csv", run / "split.csv", "--overwrite").refused("own files")
    assert (run / "split.csv").read_text() == "the split"
    assert cli(command, run, "--csv", run / "table.csv").status == 0


def test_no_table_of_scores_replaces_a_runs_split_or_the_data(run, tmp_path):
    words = ("evaluate", run, "--data", tmp_path / "people.csv", "--overwrite", "--csv")
    assert cli(*words, run / "split.csv").refused("own files")
    assert cli(*words, tmp_path / "people.csv").refused("the data itself")


@pytest.mark.parametrize("kind", ["link", "export"])
def test_only_export_replaces_any_of_a_runs_files_by_whatever_path(run, tmp_path, kind):
    (tmp_path / "link").symlink_to(run)
    trial = next(run.glob("trials/*/arch.json")).relative_to(run)
    names = ["split-2.csv", "report.html", "model.safetensors", "finalists/../metrics.json", trial]
    for name in (*names, "finalists/favourite.json"):
        with pytest.raises(InputError, match="own files"):
            require_replaceable(tmp_path / "link" / name, kind, overwrite=True)
    for name in ("model.onnx", "arch.json"):
        require_replaceable(run / name, "export", overwrite=True)
        with pytest.raises(InputError, match="own files"):
            require_replaceable(run / name, "derive", overwrite=True)


@pytest.mark.parametrize(("size", "cause"), [("2", "without RANK"), ("two", "'two'"), ("0", "'0'")])
def test_a_world_size_that_no_launcher_set_is_refused(monkeypatch, size, cause):
    monkeypatch.setenv("WORLD_SIZE", size)
    monkeypatch.delenv("RANK", raising=False)
    with pytest.raises(InputError, match=f"{cause}.*torchrun"), joined_processes(torch.device("cpu")):
        pass
