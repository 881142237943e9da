"""Run the timing script on another device, through the command that starts Python there."""

import base64
import inspect
import json
import os
import shlex
import subprocess
from collections.abc import Sequence
from tempfile import TemporaryFile
from typing import IO, Any

from reid_nas.export import timing_script
from reid_nas.system.errors import InputError, RunError, first_line

_REMEDY = (
    "Check that the device is on, and that the command starts Python 3.8 or later there, "
    "passes standard input on, and asks for no password."
)


def measure_through(
    command: str, reference: bytes, graphs: Sequence[bytes], request: dict[str, Any], patience: float
) -> dict[str, Any]:
    """Call `timing_script.measure` on the device. Give up after `patience` seconds without output.

    The script and the graphs travel as one program on standard input. The only argument added is `-`,
    which means the same whether or not a remote shell parses it again.
    """
    # Files, unlike pipes, cannot fill up, or be held open by a process that the command leaves behind.
    with TemporaryFile() as program, TemporaryFile() as output, TemporaryFile() as errors:
        encoded = [base64.b64encode(graph) for graph in (reference, *graphs)]
        program.write(f"{inspect.getsource(timing_script)}\nmain({request!r}, {encoded!r})\n".encode())
        program.seek(0)
        try:
            arguments = f"{command} -" if os.name == "nt" else [*shlex.split(command), "-"]
            process = subprocess.Popen(arguments, stdin=program, stdout=output, stderr=errors)
        except (OSError, ValueError) as error:
            raise InputError(
                f"--time-on '{command}' cannot be started ({first_line(error)}). "
                'Give a command that starts Python, such as "ssh pi python3".'
            ) from None
        try:
            status = _wait_while_it_writes(process, output, patience)
        finally:
            process.kill()
            process.wait()
        answer, complaint = _text(output), _text(errors).rpartition("\n")[2][:200]

    detail = f" ({complaint})" if complaint else ""
    if status is None:
        raise RunError(f"--time-on '{command}' was silent for {patience:g} seconds{detail}. {_REMEDY}")
    if status != 0 or not answer:
        raise RunError(f"--time-on '{command}' ended with status {status} and no timings{detail}. {_REMEDY}")
    try:
        result = json.loads(answer)
    except ValueError:
        result = None
    if not isinstance(result, dict) or not result.keys() & {"times_ms", "setup_error", "run_error"}:
        raise InputError(
            f"--time-on '{command}' printed something other than timings: {answer[:80]!r}. If that is a "
            "login banner, make the device's shell print it only in interactive sessions."
        )
    return result


def _wait_while_it_writes(process: subprocess.Popen[bytes], output: IO[bytes], patience: float) -> int | None:
    """Return the exit status, or None once `output` has not grown for `patience` seconds."""
    written = 0
    while True:
        try:
            return process.wait(patience)
        except subprocess.TimeoutExpired:
            before, written = written, os.fstat(output.fileno()).st_size
            if written == before:
                return None


def _text(file: IO[bytes]) -> str:
    file.seek(0)
    return file.read().decode(errors="replace").strip()
