"""Help, listings and completion."""

import re
import shlex

import pytest
import typer
from support import cli

from reid_nas.cli.commands import app
from reid_nas.config_files import load_config, parse_overrides

COMMANDS = typer.main.get_command(app).commands


@pytest.mark.parametrize("name", COMMANDS)
def test_help_shows_no_python_and_its_examples_parse(name):
    text = cli(name, "--help").out
    assert not re.search(r"<(list|str|path|int|float)|\[\[|\{", text)
    examples = re.findall(rf"^  reid-nas {name}(.*)", text.partition("Examples:")[2], re.MULTILINE)
    assert examples
    for words in map(shlex.split, examples):
        load_config("cpu", parse_overrides(word for word in words if "=" in word))
        COMMANDS[name].make_context(name, words)


def test_the_listed_values_can_be_given_back_as_overrides():
    assert "cross_domain  " in cli("config").out and cli("config", "gpuu").refused("gpu")
    words = [line.split("  ")[0] for line in cli("config", "osnet_ain", "seed=7").out.splitlines()]
    assert load_config("cpu", parse_overrides(words)) == load_config("osnet_ain", {"seed": 7})


@pytest.mark.parametrize(
    ("typed", "wanted"),
    [("ada", "adapt"), ("run --config cr", "cross_domain"), ("run train.min", "train.minutes=")],
)
def test_a_shell_completes_commands_presets_and_keys(typed, wanted, monkeypatch):
    monkeypatch.setenv("_REID_NAS_COMPLETE", "complete_bash")
    monkeypatch.setenv("COMP_WORDS", f"reid-nas {typed}")
    monkeypatch.setenv("COMP_CWORD", str(len(typed.split())))
    assert cli().out.split() == [wanted]
