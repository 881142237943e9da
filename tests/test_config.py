import subprocess
import sys

import pytest
from support import ROOT, cli, resolved

from reid_nas import describe_config
from reid_nas.arch import load_architecture
from reid_nas.config_files import load_config, parse_overrides, presets, read_request, reference, save_config


def with_words(*words):
    return load_config("cpu", parse_overrides(words))


@pytest.mark.parametrize("preset", presets())
def test_each_preset_survives_being_saved(preset, tmp_path):
    save_config(load_config(preset), tmp_path / "c.yaml")
    assert read_request(tmp_path / "c.yaml").config("gpu") == load_config(preset)


@pytest.mark.parametrize("path", sorted(ROOT.glob("configs/architectures/*")), ids=lambda path: path.name)
def test_shipped_architectures_are_single_paths(path):
    assert load_architecture(path.stem).count_paths() == 1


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
        ("search.lr=-1", "lr"),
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
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "typer" in imported and not imported & {"torch", "numpy"}


def test_the_configuration_page_is_current():
    assert (ROOT / "docs/configuration.md").read_text("utf-8").splitlines() == list(reference()), (
        "Run `make docs`."
    )


@pytest.mark.parametrize(
    "words",
    [
        ("model.backbone=test_efficientnet", "data.height=96"),
        ("model.space=cpu", "search.init_lmda=2.0", "train.steps=9"),
        ("train.arch=scratch_small", "data.height=64", "data.width=32"),
        ("model.space=cpu", "model.width=0.5", "search.lr=0.01"),
    ],
    ids="-".join,
)
def test_a_config_means_the_same_typed_in_a_file_and_stored(tmp_path, words):
    (tmp_path / "mine.yaml").write_text("\n".join(word.replace("=", ": ") for word in words))
    typed = resolved(with_words(*words))
    save_config(typed, tmp_path / "stored.yaml")
    assert (
        resolved(load_config(tmp_path / "mine.yaml"))
        == resolved(load_config(tmp_path / "stored.yaml"))
        == typed
    )


def test_a_key_at_its_default_changes_nothing():
    values = {key: about["value"] for key, about in describe_config()["keys"].items()}
    assert load_config("cpu", values) == load_config("cpu")


def test_the_search_follows_the_trainings_recipe_but_for_its_own_keys():
    config = with_words("train.lr=0.3", "train.momentum=0.5", "search.momentum=0.7", "search.steps=5")
    search, train = config.recipe("search"), config.recipe("train")
    assert (search.lr, search.momentum, search.steps, train.momentum, train.steps) == (0.3, 0.7, 5, 0.5, None)


@pytest.mark.parametrize("preset", sorted(presets().keys() - {"adapt", "finetune", "compress"}))
def test_each_preset_resolves_once_and_for_all(preset):
    once = resolved(load_config(preset))
    assert resolved(once) == once and (once.train.arch or once.model.space).input


def test_a_file_is_judged_together_with_its_base(tmp_path):
    (tmp_path / "c.yaml").write_text("base: osnet_ain\nsearch: {mc_iter: 1}")
    assert load_config(tmp_path / "c.yaml").search.draws == 1
