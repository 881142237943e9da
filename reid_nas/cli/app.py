"""Creates the Typer application, and lets a command call its public function."""

from collections.abc import Callable
from typing import Any

import typer

import reid_nas
from reid_nas.cli import options as o
from reid_nas.cli import printing

PLUGIN_HELP = "Import your own operations, attention or losses first."

app = typer.Typer(
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def command(*examples: str, takes_plugins: bool = True) -> Callable[[Callable[..., None]], Any]:
    plugin = f"--plugin MODULE|FILE  {PLUGIN_HELP}\n\n" if takes_plugins else ""
    lines = "".join(f"\nreid-nas {example}" for example in examples)
    return app.command(epilog=f"{plugin}\b\nExamples:{lines}")  # \b keeps the lines as they are


def call(function: str, as_text: printing.AsText, /, as_json: bool = False, **arguments: Any) -> None:
    """Call a public function, which is imported only now. What was not given keeps the function's default."""
    if "words" in arguments:
        arguments["overrides"] = o.overrides_of(arguments.pop("words"))
    given = {name: value for name, value in arguments.items() if value is not None}
    printing.show(getattr(reid_nas, function)(**given), as_text, as_json)
