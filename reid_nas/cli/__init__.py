"""Runs the command line, which only parses arguments and prints results."""

import logging
import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import NoReturn

from reid_nas.cli import torchreid_style
from reid_nas.system.errors import RELAYED, InputError, RunError
from reid_nas.system.plugins import import_plugins
from reid_nas.system.process import keep_freed_memory, raising_on_signals


class _Messages(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "Warning: " if record.levelno >= logging.WARNING else ""
        try:
            print(prefix + record.getMessage(), file=sys.stderr, flush=True)  # rich redirects it above a bar
        except BrokenPipeError:  # as under `| head`: nobody reads any more, but the work is still wanted
            for stream in (sys.stdout, sys.stderr):
                if os.path.sameopenfile(stream.fileno(), sys.stderr.fileno()):
                    os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def _take_over_process() -> None:
    """Apply the process-wide settings, which the library itself never touches."""
    keep_freed_memory()
    # By default a waiting thread spins for milliseconds, which on a busy machine keeps the others off a core.
    os.environ.setdefault("GOMP_SPINCOUNT", "1000")
    # pydantic would read every package's metadata to look for its plugins, which is slow.
    os.environ.setdefault("PYDANTIC_DISABLE_PLUGINS", "__all__")
    log = logging.getLogger("reid_nas")
    log.handlers, log.propagate = [_Messages()], False
    log.setLevel(logging.INFO if os.environ.get("RANK", "0") == "0" else logging.ERROR)
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):  # a file name need not fit the terminal's encoding
            stream.reconfigure(errors="backslashreplace")


def _stop(status: int, message: str, told_by_rank0: bool = False) -> NoReturn:
    rank = os.environ.get("RANK", "0")
    if rank == "0" or not told_by_rank0:
        with suppress(BrokenPipeError):
            print(message if rank == "0" else f"Rank {rank}: {message}", file=sys.stderr, flush=True)
    sys.exit(status)


def _dispatch(words: list[str]) -> None:
    words = import_plugins(words)
    if torchreid_style.is_meant(words):
        torchreid_style.run(words)
    else:
        from reid_nas.cli import commands, studies  # noqa: F401 (they add their commands to the app)
        from reid_nas.cli.app import app

        app(words, prog_name="reid-nas")


def main(arguments: Sequence[str] | None = None) -> None:
    _take_over_process()
    with raising_on_signals() as received:
        try:
            _dispatch(list(sys.argv[1:] if arguments is None else arguments))
        except BaseException as error:
            # Libraries wrap or swallow an interruption, so what was received decides, not what was raised.
            if received:
                message = "Interrupted. The same command continues from here."
                _stop(128 + received[0], message, told_by_rank0=True)
            relayed = RELAYED in getattr(error, "__notes__", ())
            if isinstance(error, InputError):
                _stop(2, f"Error: {error}", relayed)
            if isinstance(error, RunError):
                _stop(1, f"Error: {error}", relayed)
            if isinstance(error, OSError) and error.strerror:
                where = f" ({error.filename})" if error.filename else ""
                remedy = "Once that is mended, the same command continues."
                _stop(1, f"Error: {error.strerror}{where}. {remedy}", relayed)
            if isinstance(error, RuntimeError) and "by peer" in str(error):  # gloo has no class for it
                _stop(1, "Error: another process has ended. Its own message gives the cause.")
            raise
