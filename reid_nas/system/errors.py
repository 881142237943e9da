"""Define the errors that end a job early. The command line maps them to exit statuses."""

from collections.abc import Iterable
from difflib import get_close_matches

RELAYED = "Raised on rank 0."
"""The note that marks an error which this rank received from rank 0."""


class InputError(ValueError):
    """The input is at fault. The message names the file or key, and the remedy."""


class NoLabels(InputError):
    """The data does not say who is in its images, and the job needs that."""


class RunError(RuntimeError):
    """The input looked fine, but the work failed."""


class Interrupted(KeyboardInterrupt):
    """SIGINT or SIGTERM stopped the job; the same call continues it."""


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """Return the end of a message about an unknown word: the most similar option, or else all of them."""
    options = sorted(known)
    nearest = get_close_matches(word[:100], options, n=1)
    return f"did you mean '{nearest[0]}'?" if nearest else f"choose from: {', '.join(options)}."


def first_line(error: BaseException) -> str:
    """Return the first line of an error's message, or the name of its type if it has none."""
    return str(error).strip().partition("\n")[0][:200] or type(error).__name__
