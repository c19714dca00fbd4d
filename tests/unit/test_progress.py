import io
import sys
import threading

import pytest
from transformers import TrainerState

from hf_zeroshot.common import progress
from hf_zeroshot.training.callbacks import LogLines


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.fixture
def stderr(monkeypatch):
    monkeypatch.setattr(progress, "_SECONDS_BETWEEN_LOG_LINES", 1e-9)

    def replace(stream):
        monkeypatch.setattr(sys, "stderr", stream)
        return stream

    return replace


def test_a_log_gets_whole_plain_lines(stderr):
    log = stderr(io.StringIO())
    with progress.progress_bar("Training", 5, "steps"), progress.progress_bar("Reading", 10, "rows") as bar:
        bar.update(3)
    assert log.getvalue().startswith("Reading: 3 of 10 rows")
    assert log.getvalue().endswith("\n") and not set("\r\x1b") & set(log.getvalue())


def test_bars_need_no_thread_and_a_message_gets_a_clean_line(stderr):
    terminal, threads = stderr(Terminal()), threading.active_count()
    with progress.progress_bar("Training", 10):
        assert "Training" in terminal.getvalue() and threading.active_count() == threads
        progress.write_line("a warning")
    assert " \ra warning\n" in terminal.getvalue()


def test_a_closed_stderr_stops_neither_the_work_nor_later_bars(stderr):
    stderr(Terminal()).close()
    with progress.progress_bar("Training", 2) as bar:
        bar.update()
        progress.write_line("lost")
    log = stderr(io.StringIO())
    with progress.progress_bar("Scoring", 2) as bar:
        bar.update()
    assert "Scoring" in log.getvalue()


def test_a_validation_is_one_short_line(stderr):
    logs = {"eval_loss": 2.54, "eval_chrf": 37.4, "eval_supervised_chrf": 40.21, "eval_zero_shot_chrf": 35.3}
    logs |= {"eval_zero_shot_bleu": 15.9, "eval_zero_shot_chrf++": 35.1, "eval_zero_shot_on_target": 87.7}
    log = stderr(io.StringIO())
    LogLines().on_log(None, TrainerState(global_step=5, max_steps=9), None, logs)
    assert log.getvalue() == "Step 5 of 9: validation loss 2.540; chrF supervised 40.2, zero-shot 35.3\n"


def test_users_text_can_neither_steer_the_terminal_nor_turn_a_line_round():
    assert progress.printable("a\x1b[2J\nb\u202etxt.exe\u2066") == "a [2J b txt.exe "
    assert progress.printable("می\u200cروم 👩\u200d💻") == "می\u200cروم 👩\u200d💻"
