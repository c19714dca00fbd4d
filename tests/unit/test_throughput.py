import pytest
from transformers import TrainerState

from hf_zeroshot import ZeroShotTrainingArguments
from hf_zeroshot.training import callbacks as throughput


def workload(**settings):
    return throughput.Workload(
        ZeroShotTrainingArguments("unused", use_cpu=True, **settings), 100, 50, 40, validation_rows=200
    )


def test_generating_is_counted_when_its_round_begins_and_the_last_round_is_short():
    work = workload(
        distillation_ratio=1, back_translation_ratio=0.5, synthetic_start_step=30, synthetic_refresh_steps=50
    )
    assert {step: n for step in range(100) if (n := work.generating(step, step + 1))} == {30: 50, 80: 20}
    assert work.training(0, 30) == 30 and work.training(30, 100) == 70 * 2.5


def test_validation_is_counted_at_its_steps_and_at_the_end():
    assert workload(eval_strategy="steps", eval_steps=30).validating(0, 100) == 4 * 200 / 50
    assert workload().validating(0, 100) == 0


def test_a_round_of_generating_does_not_make_the_steps_ahead_look_slow(monkeypatch):
    clock = [0.0]
    monkeypatch.setattr(throughput.time, "monotonic", lambda: clock[0])
    timer = throughput.Throughput(workload(distillation_ratio=1, synthetic_refresh_steps=50))
    with timer.timing("generating"):
        clock[0] += 72
    for step, seconds in enumerate([9, 2, 2], 1):
        clock[0] += seconds
        timer.on_step_end(None, TrainerState(global_step=step), None)
    assert timer.rates().seconds(timer.workload, 3) == pytest.approx(97 * 2 + 72)
