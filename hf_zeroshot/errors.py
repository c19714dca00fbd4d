"""The errors that the command line reports without a traceback."""

from collections.abc import Iterable
from difflib import get_close_matches
from importlib.util import find_spec


class UsageError(ValueError):
    """A user's mistake. The message names the cause and the fix."""


class RunError(RuntimeError):
    """Work that started and could not finish. The message says what is left and how to go on."""


def did_you_mean(name: str, known: Iterable[str], cutoff: float = 0.5) -> str:
    nearest = get_close_matches(name.lower(), list(known), n=1, cutoff=cutoff)
    return f" Did you mean '{nearest[0]}'?" if nearest else ""


def require_extra(extra: str, purpose: str) -> None:
    if find_spec(extra) is None:
        raise UsageError(
            f"{purpose} needs the '{extra}' extra. Install it with: pip install {extra} "
            f'(or, in a checkout of hf-zeroshot, pip install ".[{extra}]")'
        )
