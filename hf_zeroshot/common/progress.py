"""Shows progress on stderr: a bar in a terminal, and a plain line now and then in a log."""

import os
import signal
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout, suppress
from typing import Any, TextIO, cast

import regex
from tqdm import tqdm

from hf_zeroshot.common.changes import handling

_SECONDS_BETWEEN_LOG_LINES = 60.0


class ProgressBar(tqdm):
    """A bar that is drawn only when work is counted, so that it needs no thread."""

    monitor_interval = 0


class _Log:
    """Stands in for a terminal, and writes each drawing of a bar as a line of its own."""

    def write(self, text: str) -> None:
        if text.strip():
            write_line(text.strip())

    def flush(self) -> None:
        pass


def printable(text: object) -> str:
    """Replaces the line breaks, control characters and bidi overrides in users' text, which a terminal acts on."""
    return regex.sub(r"[\p{Cc}\p{Cs}\p{Zl}\p{Zp}\u202A-\u202E\u2066-\u2069\uFFFE\uFFFF]", " ", str(text))


def write_line(text: str) -> None:
    """Writes a message to stderr without tearing an open bar. A stderr that is gone raises nothing."""
    with suppress(OSError, ValueError, AttributeError):
        ProgressBar.write(text, file=sys.stderr, nolock=True)
        sys.stderr.flush()


def progress_bar(
    title: str, total: int | None = None, unit: str | None = None, shown: bool = True, done: int = 0
) -> ProgressBar:
    """Makes a bar for a `with` block, in the main process only. A log gets a line of it each minute.

    Args:
        title: What is being done.
        total: How much work there is, if that is known.
        unit: What the work is counted in, if not sentences. With neither this nor a total, only the title shows.
        shown: False for a bar that is never drawn.
        done: The work that an earlier run finished.
    """
    is_open = sys.stderr is not None and not sys.stderr.closed
    in_terminal = is_open and sys.stderr.isatty()
    if total:
        layout = "{l_bar}{bar}| " if in_terminal else "{desc}: "
        layout += "{n_fmt} of {total_fmt}{unit} [{elapsed}, {remaining} left{postfix}]"
    else:
        layout = "{desc}: {n_fmt}{unit} [{elapsed}]" if unit else "{desc}"
    options: dict[str, Any] = {"file": sys.stderr, "dynamic_ncols": True}
    if not in_terminal:
        seconds = _SECONDS_BETWEEN_LOG_LINES
        options = {"file": _Log(), "delay": seconds, "mininterval": seconds, "position": 0}
    return ProgressBar(
        desc=title,
        total=total,
        initial=done,
        unit=f" {unit or 'sentences'}",
        bar_format=layout,
        leave=False,
        miniters=1,
        smoothing=0.02,
        disable=not (shown and is_open and os.environ.get("RANK", "0") in ("0", "-1")),
        **options,
    )


@contextmanager
def without_library_bars() -> Iterator[None]:
    """Hides the bars that transformers draws while it reads or writes weights. Downloads keep theirs."""
    from transformers.utils.logging import set_tqdm_hook

    before = set_tqdm_hook(lambda bar, arguments, options: bar(*arguments, **options | {"disable": True}))
    try:
        yield
    finally:
        set_tqdm_hook(before)


class _ForgivingStream:
    """Passes writes on to a stream, and drops them once its reader has gone."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        try:
            self._stream.write(text)
        except OSError:
            silence(self._stream)
        return len(text)

    def flush(self) -> None:
        try:
            self._stream.flush()
        except OSError:
            silence(self._stream)


def silence(stream: TextIO) -> None:
    """Points a broken stream at nothing. Otherwise Python fails on what is left in its buffer when it exits."""
    with open(os.devnull, "wb") as nowhere:
        os.dup2(nowhere.fileno(), stream.fileno())


@contextmanager
def surviving_lost_output() -> Iterator[None]:
    """Lets long work go on when its terminal is closed or its log's reader goes away, whoever writes to them."""
    with ExitStack() as stack:
        for redirect, stream in ((redirect_stdout, sys.stdout), (redirect_stderr, sys.stderr)):
            if stream is not None:
                stack.enter_context(redirect(cast(TextIO, _ForgivingStream(stream))))
        if hasattr(signal, "SIGHUP"):
            stack.enter_context(handling(signal.SIGHUP, signal.SIG_IGN))
        yield
