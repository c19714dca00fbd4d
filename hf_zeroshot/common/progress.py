"""Shows progress on stderr: a bar in a terminal, and a plain line now and then in a log."""

import os
import shutil
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout, suppress
from typing import Any, TextIO, cast

from tqdm import tqdm

# Work that ends sooner shows nothing.
_TERMINAL_DELAY, _LOG_DELAY = 2.0, 30.0
_LONGEST_LOG_SILENCE = 300.0
_HEARTBEAT_SECONDS = 0.5
_COUNTED = "{l_bar}{bar}| {n_fmt}/{total_fmt}{unit} [{elapsed}{postfix}]"
_COUNTED_IN_LOG = "{desc}: {n_fmt} of {total_fmt}{unit} [{elapsed}{postfix}]"


class ProgressBar:
    """Counts finished work. The heartbeat thread draws it, so it keeps moving during one long call."""

    def __init__(self, title: str, total: int | None, unit: str, done: int) -> None:
        self._title, self._total, self._unit = title, total, unit
        self._first = self._done = done
        self._began = time.monotonic()
        self._note = ""
        self._seconds_left: float | None = None

    def update(self, count: int = 1) -> None:
        """Adds to the work that is done."""
        self._done += count

    def describe(self, title: str | None = None, note: str | None = None, seconds_left: float | None = None) -> None:
        """Changes the title, the note at the bar's end, or the estimate, which otherwise follows the mean speed."""
        self._title = title or self._title
        self._note = self._note if note is None else note
        self._seconds_left = self._seconds_left if seconds_left is None else seconds_left

    def text(self, columns: int | None) -> str:
        """Returns the bar for a terminal of this width, or for None a plain line."""
        elapsed, left = time.monotonic() - self._began, self._seconds_left
        if left is None and self._total and self._done > self._first:
            left = elapsed * max(0, self._total - self._done) / (self._done - self._first)
        notes = ["" if left is None else f"{tqdm.format_interval(left)} left", self._note]
        uncounted = "{desc}: {n_fmt}{unit} [{elapsed}{postfix}]" if self._done else "{desc} [{elapsed}{postfix}]"
        total = self._total and max(self._total, self._done)
        layout = uncounted if not total else _COUNTED if columns else _COUNTED_IN_LOG
        options = {"unit": f" {self._unit}", "bar_format": layout, "postfix": ", ".join(filter(None, notes))}
        is_ascii = "utf" not in (getattr(sys.stderr, "encoding", None) or "").lower()
        return tqdm.format_meter(self._done, total, elapsed, columns, self._title, is_ascii, **options)

    def is_due(self, in_terminal: bool, last_output: float) -> bool:
        """Tells whether to show it now. In a log the lines get rarer as the work goes on."""
        now = time.monotonic()
        if in_terminal:
            return now - self._began >= _TERMINAL_DELAY
        silence = min(max(_LOG_DELAY, (now - self._began) / 2), _LONGEST_LOG_SILENCE)
        return now - max(last_output, self._began) >= silence


class _Screen:
    """Owns stderr's last line, and the one heartbeat thread, which runs while any bar is open."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._lock = threading.RLock()
        self._bars: list[ProgressBar] = []
        self._is_beating = False
        self._drawn = 0  # columns of the last line that a bar covers
        self._last_output = 0.0

    @contextmanager
    def showing(self, bar: ProgressBar) -> Iterator[None]:
        with self._lock:
            self._bars.append(bar)
            if not self._is_beating:
                self._is_beating = True
                threading.Thread(target=self._beat, name="hf-zeroshot-heartbeat", daemon=True).start()
        try:
            yield
        finally:
            with self._lock:
                self._bars = [other for other in self._bars if other is not bar]
                self.clear()

    def _beat(self) -> None:
        while True:
            time.sleep(_HEARTBEAT_SECONDS)
            with self._lock:
                if not self._bars:
                    self._is_beating = False
                    return
                self._draw()

    def _draw(self) -> None:
        in_terminal = _is_terminal()
        # The innermost bar says most about what is happening.
        bar = next((bar for bar in reversed(self._bars) if bar.is_due(in_terminal, self._last_output)), None)
        if bar and in_terminal:
            columns = _columns() - 1
            _write("\r" + bar.text(columns).ljust(min(self._drawn, columns)))
            self._drawn = columns
        elif bar:
            self.write_line(bar.text(None))

    def clear(self) -> None:
        with self._lock:
            if self._drawn:
                _write("\r" + " " * self._drawn + "\r")
                self._drawn = 0

    def write_line(self, text: str) -> None:
        with self._lock:
            self.clear()
            _write(text + "\n")
            self._last_output = time.monotonic()


_SCREEN = _Screen()
if sys.platform != "win32":
    # A child has no heartbeat thread, and that thread may have held the lock.
    os.register_at_fork(after_in_child=_SCREEN.reset)


def _is_terminal() -> bool:
    with suppress(ValueError, AttributeError):
        return sys.stderr.isatty()
    return False


def _columns() -> int:
    with suppress(OSError, ValueError):
        return os.get_terminal_size(sys.stderr.fileno()).columns or 80
    return shutil.get_terminal_size().columns


def _write(text: str) -> None:
    with suppress(OSError, ValueError, AttributeError):
        sys.stderr.write(text)
        sys.stderr.flush()


def write_line(text: str) -> None:
    """Writes a message to stderr without tearing an open bar. A stderr that is gone raises nothing."""
    _SCREEN.write_line(text)


def clear_bar() -> None:
    """Erases the bar until its next beat, to make room for output on stdout."""
    _SCREEN.clear()


@contextmanager
def progress_bar(
    title: str, total: int | None = None, unit: str = "sentences", shown: bool = True, done: int = 0
) -> Iterator[ProgressBar]:
    """Shows a bar while the block runs, if that takes a while, and only in the main process.

    Args:
        title: What is being done.
        total: How much work there is, if that is known.
        unit: What the work is counted in.
        shown: False for a bar that only counts.
        done: The work that an earlier run finished.
    """
    bar = ProgressBar(title, total, unit, done)
    with ExitStack() as stack:
        if shown and os.environ.get("RANK", "0") in ("0", "-1"):
            stack.enter_context(_SCREEN.showing(bar))
        yield bar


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
        with self._forgiving():
            self._stream.write(text)
        return len(text)

    def flush(self) -> None:
        with self._forgiving():
            self._stream.flush()

    @contextmanager
    def _forgiving(self) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError) as error:
            if isinstance(error, UnicodeError):
                raise
            # Otherwise Python fails on what is left in the buffer when it exits.
            with suppress(OSError, ValueError), open(os.devnull, "wb") as nowhere:
                os.dup2(nowhere.fileno(), self._stream.fileno())


@contextmanager
def surviving_lost_output() -> Iterator[None]:
    """Lets long work go on when its terminal is closed or its log's reader goes away, whoever writes to them."""
    with ExitStack() as stack:
        for redirect, stream in ((redirect_stdout, sys.stdout), (redirect_stderr, sys.stderr)):
            if stream is not None:
                stack.enter_context(redirect(cast(TextIO, _ForgivingStream(stream))))
        hangup = getattr(signal, "SIGHUP", None)
        is_main_thread = threading.current_thread() is threading.main_thread()
        if hangup and is_main_thread and signal.getsignal(hangup) == signal.SIG_DFL:
            stack.callback(signal.signal, hangup, signal.signal(hangup, signal.SIG_IGN))
        yield
