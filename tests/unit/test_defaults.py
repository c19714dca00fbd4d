from dataclasses import replace

import pytest

from hf_zeroshot.models.memory import GIGABYTE, ModelSize
from hf_zeroshot.training.defaults import DataFacts, MachineFacts, ModelFacts, choose_settings, needed_bytes

SIZE = ModelSize(
    weights=600 * 10**6,
    embedding_weights=256 * 10**6,
    vocabulary=250_000,
    hidden_size=1024,
    layers=24,
    features=540_000,
    decoding_row_bytes=6 * 10**6,
)
CHECKPOINT = ModelFacts(SIZE, is_pretrained=True, typical_weight=0.1, has_dropout=True, can_align=True)
DATA = DataFacts(examples=40_000, tokens_per_example=20, trained_directions=4, untrained_directions=2)
PAIRS = {"training.distillation_ratio": 1, "training.max_steps": 1600}


def card(gigabytes):
    return MachineFacts("cuda", gigabytes * GIGABYTE, has_fast_bf16=True)


def values(given=(), model=CHECKPOINT, data=DATA, gigabytes=80, method="auto"):
    choices = choose_settings(model, data, card(gigabytes), {"training.method": method, **dict(given)})
    assert all(choice.reason for choice in choices.values())
    return {key.removeprefix("training."): choice.value for key, choice in choices.items()}


@pytest.mark.parametrize("model", [CHECKPOINT, replace(CHECKPOINT, is_pretrained=False), None])
def test_no_given_setting_is_chosen_again(model):
    choices = choose_settings(model, DATA, card(8), {"training.method": "auto"})
    for key, choice in choices.items():
        assert key not in choose_settings(model, DATA, card(8), {"training.method": "auto", key: choice.value})


def test_the_schedule_follows_a_given_length():
    assert values()["max_steps"] == 400 and "disable_dropout" not in values()
    short, by_epochs = values({"training.max_steps": 150}), values({"training.num_train_epochs": 3})
    assert (short["warmup_steps"], short["disable_dropout"]) == (10, True)
    assert "max_steps" not in by_epochs and by_epochs["warmup_steps"] == 40


def test_a_setting_is_not_chosen_against_its_given_rival():
    assert "max_tokens_per_batch" not in values({"training.per_device_train_batch_size": 8})
    assert "bf16" not in values({"training.fp16": True})
    assert "muon" not in values({"training.optim": "sgd"}, model=None)
    assert "disable_dropout" not in values({"training.max_steps": 10, "model.config": {"dropout": 0.2}})


@pytest.mark.parametrize("gigabytes", [6, 8, 16, 24, 80])
def test_the_choices_fit_the_card_and_keep_the_size_of_a_step(gigabytes):
    choices = choose_settings(CHECKPOINT, DATA, card(gigabytes), {"training.method": "auto"})
    settings = {key: choice.value for key, choice in choices.items()}
    assert needed_bytes(SIZE, card(gigabytes), settings) < gigabytes * GIGABYTE
    assert settings["training.max_tokens_per_batch"] * settings.get("training.gradient_accumulation_steps", 1) == 4000
    assert ("model.lora" in settings) == (gigabytes <= 8)


def test_added_tokens_count_the_optimisers_state_for_the_whole_embedding_matrix():
    settings = {"model.lora": True, "training.max_tokens_per_batch": 500}
    frozen, grown = (needed_bytes(replace(SIZE, has_new_rows=new), card(16), settings) for new in (False, True))
    assert grown - frozen >= 8 * SIZE.embedding_weights


def test_without_lora_the_layers_are_recomputed_and_the_rate_stays_low():
    without, free = values({"model.lora": None}, gigabytes=8), values(gigabytes=8)
    assert without["activation_checkpointing"] and without["learning_rate"] < free["learning_rate"]


def test_pairs_are_made_only_where_a_direction_is_untrained_and_the_model_can_be_asked_for_it():
    assert values()["distillation_ratio"] == 0.75
    assert "distillation_ratio" not in values(data=replace(DATA, untrained_directions=0))
    assert "distillation_ratio" not in values(model=replace(CHECKPOINT, can_align=False))


@pytest.mark.parametrize(
    ("model", "data", "given", "start", "span"),
    [
        (CHECKPOINT, DATA, {}, 400, 200),
        (CHECKPOINT, replace(DATA, has_new_language=True), {}, 640, 200),
        (None, DATA, {}, 1120, 200),
        (None, DATA, {"training.alignment_start_step": 5}, 5, 200),
        (None, DATA, {"training.continue_from": "runs/first/checkpoint-9"}, 0, 200),
        (None, DATA, {"training.teacher": "a/teacher"}, 0, 0),
    ],
)
def test_without_a_method_only_what_follows_from_other_settings_is_chosen(model, data, given, start, span):
    expected = {"synthetic_start_step": start, "synthetic_refresh_steps": 100, "teacher_average_steps": span}
    assert values(PAIRS | given, model, data, method=None) == expected
