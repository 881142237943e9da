"""Import the modules that `--plugin` names, before any command runs."""

import argparse
import sys
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path

from reid_nas.system.errors import InputError, first_line

imported: list[str] = []
"""This command's plugins, named so that a command in another folder finds them too."""
sources: list[str] = []
"""The file of each."""


def import_plugins(words: Sequence[str]) -> list[str]:
    """Import the plugins that a command line names, and return its other words."""
    parser = argparse.ArgumentParser(prog="reid-nas", add_help=False, allow_abbrev=False)
    parser.add_argument("--plugin", action="append", default=[])
    found, others = parser.parse_known_args(words)
    imported.clear()
    sources.clear()
    for plugin in found.plugin:
        file = Path(plugin).resolve() if plugin.endswith(".py") else None
        if file and not file.is_file():
            raise InputError(f"--plugin {plugin}: there is no such file. Check the path.")
        # A file is imported by name too, so that it runs only once and can import the files beside it.
        sys.path.append(str(file.parent if file else Path.cwd()))
        try:
            module = import_module(file.stem if file else plugin)
        except Exception as error:  # it is the user's code, and may raise anything
            raise InputError(f"--plugin {plugin} cannot be imported: {first_line(error)}") from None
        source = Path(getattr(module, "__file__", None) or "").resolve()
        if file and source != file:
            raise InputError(
                f"--plugin {plugin}: another module is already called {file.stem}. Rename the file."
            )
        sources.append(str(source))
        imported.append(str(source) if source.name == f"{module.__name__}.py" else plugin)
    return others
