"""A progress bar that shows signs of life during one long call."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from accelerate import PartialState
from tqdm.auto import tqdm

_SECONDS = 3.0


@contextmanager
def progress_bar(title: str, total: int | None = None, unit: str = "sentences", shown: bool = True) -> Iterator[tqdm]:
    """It appears once the work has taken a few seconds, and only in the main process."""
    shown = shown and (not PartialState._shared_state or PartialState().is_main_process)
    layout = None if total else "{desc}: {elapsed}"
    finished = threading.Event()
    throughput = {"delay": _SECONDS, "mininterval": _SECONDS / 3, "miniters": 0, "smoothing": 0}
    with tqdm(desc=title, total=total, unit=f" {unit}", bar_format=layout, disable=not shown, **throughput) as bar:

        def keep_alive() -> None:
            while not finished.wait(_SECONDS):
                bar.update(0)

        clock = threading.Thread(target=keep_alive, daemon=True)
        clock.start()
        try:
            yield bar
        finally:
            finished.set()
            clock.join()
