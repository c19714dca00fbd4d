"""Keeps the terminal to what a user needs: each warning once, and no bars of other libraries but a download's."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from hf_zeroshot.runtime.progress import without_library_bars, write_line


class _FirstWarnings(logging.Filter):
    """Lets each warning through once."""

    def __init__(self) -> None:
        super().__init__()
        self._seen: set[str] = set()

    def filter(self, record: logging.LogRecord) -> bool:
        if record.levelno != logging.WARNING:
            return True
        message = record.getMessage()
        is_new = message not in self._seen
        self._seen.add(message)
        return is_new


class MessageHandler(logging.Handler):
    """Writes the package's log to stderr as plain lines, above any progress bar."""

    def __init__(self) -> None:
        super().__init__()
        self.addFilter(_FirstWarnings())

    def emit(self, record: logging.LogRecord) -> None:
        text = self.format(record)
        write_line(f"warning: {text.removeprefix('warning: ')}" if record.levelno == logging.WARNING else text)


@contextmanager
def quiet_transformers() -> Iterator[None]:
    """Hides transformers' bars for reading and writing weights, and its repeated warnings. Downloads keep their bar."""
    with without_library_bars(), ExitStack() as restoring:
        for handler in logging.getLogger("transformers").handlers:
            once = _FirstWarnings()
            handler.addFilter(once)
            restoring.callback(handler.removeFilter, once)
        yield


@contextmanager
def quiet_datasets() -> Iterator[None]:
    """Hides the bars of `datasets`. It is slow to import, so only the commands that read data do this."""
    import datasets

    with ExitStack() as restoring:
        if datasets.is_progress_bar_enabled():
            datasets.disable_progress_bars()
            restoring.callback(datasets.enable_progress_bars)
        yield
