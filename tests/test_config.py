import subprocess
import sys

import pytest
from support import ROOT, cli

from reid_nas.arch import load_architecture
from reid_nas.config_files import load_config, parse_overrides, presets, save_config
from reid_nas.spec.reference import reference


def with_words(*words):
    return load_config("cpu", parse_overrides(words))


@pytest.mark.parametrize("preset", presets())
def test_each_preset_survives_being_saved(preset, tmp_path):
    save_config(load_config(preset), tmp_path / "c.yaml")
    assert load_config(tmp_path / "c.yaml", default_preset="gpu") == load_config(preset)


@pytest.mark.parametrize("path", sorted(ROOT.glob("configs/architectures/*")), ids=lambda path: path.name)
def test_shipped_architectures_are_single_paths(path):
    assert load_architecture(path.stem, "architectures").size() == 1


def test_the_length_set_last_wins():
    train = with_words("train.epochs=3", "train.steps=5", "train.epochs=4").train
    assert (train.epochs, train.steps, train.minutes) == (4, None, None)


def test_sampled_mode_draws_twice_by_default():
    assert [with_words(f"search.mode={mode}").search.draws for mode in ("dense", "sampled")] == [1, 2]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_configs_saved_on_windows(tmp_path, encoding):
    (tmp_path / "c.yaml").write_bytes(
        "# café\r\nsearch:\r\n#  lr: 1\r\ntrain:\t\r\n  lr: 1e-3\r\n".encode(encoding)
    )
    assert load_config(tmp_path / "c.yaml") == with_words("train.lr=0.001")


@pytest.mark.parametrize(
    ("word", "told"),
    [
        ("search.minuts=2", "did you mean 'search.minutes'"),
        ("trian.lr=1", "did you mean 'train'"),
        ("train.lr=-1", "train.lr"),
        ("train.lr=.nan", "train.lr"),
        ("train.steps=yes", "train.steps"),
        ("search.mode=sparse", "search.mode"),
        ("train.lr", "key=value"),
        ("version=99", "newer"),
    ],
)
def test_a_bad_override_is_named(word, told):
    assert cli("run", word).refused(told)


@pytest.mark.parametrize(
    ("text", "told"),
    [
        ("seed: 1\ntrain: [\nsearch: }", "line 3"),
        ("seed: 1\nseed: 2", "twice"),
        ("- 1", "key: value"),
        ("seed: !!python/object/apply:os.getpid []", "not valid YAML"),
        ("a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40)), "expands"),
        ("a: " + "[" * 5000, "nested"),
        ("#" * 1_000_001, "limit"),
    ],
    ids=lambda value: value[:12],
)
def test_a_bad_file_is_named(tmp_path, text, told):
    (tmp_path / "c.yaml").write_text(text)
    assert cli("run", "--config", tmp_path / "c.yaml").refused("c.yaml", told)


@pytest.mark.parametrize(
    "words", [["--help"], ["run", "--data", "x", "train.lrr=1"], ["bench", "train", "x=1"]]
)
def test_help_and_config_errors_import_no_torch(words):
    done = subprocess.run(
        [sys.executable, "-X", "importtime", ROOT / "main.py", *words], capture_output=True, text=True
    )
    assert done.returncode == (0 if "--help" in words else 2)
    assert "| torch\n" not in done.stderr and "numpy" not in done.stderr and "typer" in done.stderr


def test_the_configuration_page_is_current():
    assert (ROOT / "docs/configuration.md").read_text(encoding="utf-8") == reference(), "Run `make docs`."
