"""Over the whole schema and every command: a key that the user sets takes effect, or is named.

The reference is which values the program reads while it works.
"""

import json
import logging
import re
import sys

import pytest
from support import TINY, arch_of, cli

import reid_nas
from reid_nas import config as schema
from reid_nas.config_files import flattened, keys_given, load_config, parse_overrides
from reid_nas.models.cost import count_macs
from reid_nas.spec.effects import KEYS_OF_COMMAND, idle_in_run, name_idle_keys
from reid_nas.spec.plan import Plan, Recipe, SupernetRecipe
from reid_nas.system.parsing import Frozen

SECTIONS = {type(section): f"{name}." for name, section in schema.Config() if isinstance(section, Frozen)}
SECTIONS |= {schema.Config: "", Plan: "", Recipe: "train.", SupernetRecipe: "search."}
IN_A_RECIPE = {"weights": "model.weights", "checkpoint_seconds": "checkpoint.seconds"}
IN_A_RECIPE |= {key: key for key in ("precision", "compile", "cuda_graph")}
KNOWN = {key for keys in KEYS_OF_COMMAND.values() for key in keys} - {"data.height", "data.width"}
ONLY_LOOKING = ("effects.py", "claim.py", "pydantic")


@pytest.fixture
def read(monkeypatch):
    keys = set()

    def watched(model, name):
        caller = sys._getframe(1).f_code.co_filename
        if name in type(model).__pydantic_fields__ and not any(part in caller for part in ONLY_LOOKING):
            section = SECTIONS.get(type(model), "other.")
            keys.add(IN_A_RECIPE.get(name, section + name) if isinstance(model, Recipe) else section + name)
        return object.__getattribute__(model, name)

    monkeypatch.setattr(Frozen, "__getattribute__", watched, raising=False)
    return keys


def every_key(*words):
    """Each key at the value that it has anyway, except for the lengths that are not in use."""
    values = flattened(load_config("cpu", parse_overrides([*TINY, *words])))
    lengths = [f"{stage}.{key}" for stage in ("search", "train") for key in schema.LENGTH_KEYS]
    return {key: value for key, value in values.items() if key != "version" and (key not in lengths or value)}


def named(text):
    lines = re.findall(r"(.*) ha(?:s|ve) no effect", text)
    return set(re.findall(r"[\w.]+", " ".join(lines)))


@pytest.mark.parametrize("command", ["run", "search", "train", "compare"])
def test_commands_that_train(command, people, own_run, tmp_path, caplog, read, monkeypatch):
    monkeypatch.setattr(
        "reid_nas.jobs.compare.latency_ms", count_macs
    )  # which spares an export for each rival
    arch_of({}).save(tmp_path / "arch.json")
    logging.getLogger("reid_nas").propagate = True  # the command line, which made the run, turned it off
    given = every_key("search.steps=2", "train.steps=1", f"data.sources={people}")
    if command == "compare":
        fixed = r"(model|search)\..*|train\.(arch|widen|towers|inherit|.*from(_torchreid)?|backbone|adapt)"
        for key in [key for key in given if re.fullmatch(fixed, key)]:
            with pytest.raises(reid_nas.InputError, match=key):
                reid_nas.compare_run(own_run, overrides={key: given.pop(key)})
        reid_nas.compare_run(own_run, random=1, seeds=1, overrides=given)
    else:
        given |= {"train.arch": str(tmp_path / "arch.json")} if command == "train" else {}
        getattr(reid_nas, command)(out=tmp_path / "new", overrides=given)
    silent = {key for key, value in given.items() if value is not None} - read - named(caplog.text)
    assert not silent


def commands_without_training(run, people, out):
    image, other = sorted(people.glob("query/*"))[:2]
    (out / "site.csv").write_text(f"path,camid,track,frame\n{image},1,1,1\n{other},1,2,1\n")
    return {
        "link": ("link", run, "--data", out / "site.csv", "--out", out / "people.csv"),
        "evaluate": ("evaluate", run, "--data", people),
        "embed": ("embed", run, image, "--out", out / "g.npz"),
        "query": ("query", run, image, "--gallery", image.parent),
        "export": ("export", run, "--out", out / "a.json"),
        "data": ("data", people),
    }


@pytest.mark.parametrize("command", ["evaluate", "embed", "query", "export", "data", "link"])
def test_commands_that_do_not(command, finished, people, tmp_path, read):
    words, accepted = commands_without_training(finished, people, tmp_path)[command], {}
    for key, value in every_key().items():
        word = f"{key}={json.dumps(value)}"
        if key in KNOWN or not cli(*words, word).refused(key):
            accepted[key] = word
    read.clear()
    outcome = cli(*words, *accepted.values())
    silent = accepted.keys() - read - named(outcome.err)
    assert outcome.status == 0 and not silent


@pytest.mark.parametrize(
    ("words", "idle"),
    [
        (["train.gamma=0.5", "loss.distill=2", "train.lr=0.1"], {"train.gamma", "loss.distill"}),
        (["train.gamma=0.5", "train.schedule=step", "train.milestones=[2]"], set()),
        (["train={nesterov: true, beta2: 0.9}"], {"train.nesterov"}),
    ],
)
def test_a_key_is_named_whether_it_is_typed_or_in_a_file(tmp_path, caplog, words, idle):
    overrides = parse_overrides(words)
    (tmp_path / "mine.yaml").write_text(json.dumps(overrides))
    for source, typed in ((None, overrides), (tmp_path / "mine.yaml", {})):
        caplog.clear()
        config = load_config(source or "cpu", typed)
        name_idle_keys(keys_given(source, typed, "cpu"), idle_in_run(config, arch_of({}), "cpu", trains=True))
        assert {key for key in named(caplog.text) if key in flattened(config)} == idle
