import io
import sys
import threading
import time

import pytest

from hf_zeroshot.common import progress


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.fixture
def stderr(monkeypatch):
    for name in ("_TERMINAL_DELAY", "_LOG_DELAY", "_HEARTBEAT_SECONDS"):
        monkeypatch.setattr(progress, name, 0.005)

    def replace(stream):
        monkeypatch.setattr(sys, "stderr", stream)
        return stream

    return replace


def wait_until(condition):
    deadline = time.monotonic() + 10
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)


def test_a_log_gets_whole_plain_lines_while_one_long_call_runs(stderr):
    log = stderr(io.StringIO())
    with progress.progress_bar("Reading", 10, "rows") as bar:
        bar.update(3)
        wait_until(lambda: "Reading: 3 of 10 rows" in log.getvalue())
    assert log.getvalue().endswith("\n") and not set("\r\x1b") & set(log.getvalue())


def test_nested_bars_share_one_thread_and_a_message_gets_a_clean_line(stderr):
    terminal = stderr(Terminal())
    with progress.progress_bar("Training", 10), progress.progress_bar("Validating"):
        wait_until(lambda: "Validating" in terminal.getvalue())
        assert sum("heartbeat" in thread.name for thread in threading.enumerate()) == 1
        progress.write_line("a warning")
    assert " \ra warning\n" in terminal.getvalue()


def test_a_closed_stderr_stops_neither_the_work_nor_later_bars(stderr):
    stderr(Terminal()).close()
    with progress.progress_bar("Training", 2):
        time.sleep(0.03)
        progress.write_line("lost")
        log = stderr(io.StringIO())
        wait_until(lambda: "Training" in log.getvalue())
