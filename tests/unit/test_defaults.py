from dataclasses import replace

import pytest

from hf_zeroshot.common.errors import UsageError
from hf_zeroshot.models.memory import GIGABYTE, ModelSize
from hf_zeroshot.training.defaults import (
    DataFacts,
    EncoderFacts,
    MachineFacts,
    ModelFacts,
    choose_settings,
)

SIZE = ModelSize(
    weights=600 * 10**6,
    embedding_weights=256 * 10**6,
    vocabulary=250_000,
    hidden_size=1024,
    layers=24,
    features=540_000,
    decoding_row_bytes=6 * 10**6,
)
CHECKPOINT = ModelFacts(SIZE, is_pretrained=True, typical_weight=0.1, has_dropout=True)
DATA = DataFacts(examples=40_000, tokens_per_example=20, trained_directions=4, untrained_directions=2)
PAIRS = {"training.distillation_ratio": 1, "training.max_steps": 1600}


ENCODER = EncoderFacts(layers=12)
OVER_ENCODER = replace(CHECKPOINT, size=replace(SIZE, hidden_size=192), encoder_layers=8)
LAPTOP = MachineFacts("cpu", 8 * GIGABYTE, half_precision=None)
STREAM = replace(DATA, examples=10**9, cannot_draw="a stream has none.")


def card(gigabytes, half_precision="bf16"):
    return MachineFacts("cuda", gigabytes * GIGABYTE, half_precision)


def values(given=(), model=CHECKPOINT, data=DATA, gigabytes=80, method="auto", machine=None):
    choices = choose_settings(model, data, machine or card(gigabytes), {"training.method": method, **dict(given)})
    assert all(choice.reason for choice in choices.values())
    return {key.removeprefix("training."): choice.value for key, choice in choices.items()}


@pytest.mark.parametrize("model", [CHECKPOINT, replace(CHECKPOINT, is_pretrained=False), None, ENCODER, OVER_ENCODER])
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
    assert SIZE.training_bytes(settings, "cuda") < gigabytes * GIGABYTE
    assert settings["training.max_tokens_per_batch"] * settings.get("training.gradient_accumulation_steps", 1) == 4000
    assert ("model.lora" in settings) == (gigabytes <= 8)


def test_added_tokens_count_the_optimisers_state_for_the_whole_embedding_matrix():
    settings = {"model.lora": True, "training.max_tokens_per_batch": 500}
    frozen, grown = (replace(SIZE, has_new_rows=new).training_bytes(settings, "cuda") for new in (False, True))
    assert grown - frozen >= 8 * SIZE.embedding_weights


def test_without_lora_the_layers_are_recomputed_and_the_rate_stays_low():
    without, free = values({"model.lora": None}, gigabytes=8), values(gigabytes=8)
    assert without["activation_checkpointing"] and without["learning_rate"] < free["learning_rate"]


def cure(*arguments, **keywords):
    chosen = values(*arguments, **keywords)
    return {key.rpartition("_")[0] for key, value in chosen.items() if key.endswith(("_ratio", "_weight")) and value}


MONOLINGUAL = replace(DATA, monolingual_directions=2)
NEW_TARGET = replace(MONOLINGUAL, has_monolingual_target=True)
DIRECT = replace(CHECKPOINT, translates_directly=True)


@pytest.mark.parametrize(
    ("model", "data", "expected"),
    [
        (CHECKPOINT, DATA, {"distillation", "back_translation"}),
        (CHECKPOINT, replace(DATA, kinds=["distillation", "formality"]), {"distillation", "formality"}),
        (CHECKPOINT, replace(DATA, untrained_directions=0), set()),
        (CHECKPOINT, replace(MONOLINGUAL, untrained_directions=0), {"back_translation"}),
        (DIRECT, DATA, {"denoising"}),
        (DIRECT, STREAM, {"ot_relative", "agreement"}),
        (None, STREAM, {"ot_relative", "agreement"}),
        (None, NEW_TARGET, {"distillation", "back_translation", "denoising"}),
        (ENCODER, MONOLINGUAL, {"autoencoding", "distillation", "back_translation"}),
        (OVER_ENCODER, NEW_TARGET, {"autoencoding", "distillation", "back_translation"}),
    ],
)
def test_the_cure_suits_the_model_and_the_data(model, data, expected):
    assert cure({"training.max_steps": 100}, model, data, machine=replace(LAPTOP, free_bytes=10**11)) == expected


def test_an_encoder_autoencodes_two_languages_unless_no_zero_shot_direction_is_wanted():
    data = replace(DATA, untrained_directions=0, kinds=["autoencoding"])
    assert cure({}, ENCODER, data, machine=LAPTOP) == {"autoencoding"}
    assert cure({}, ENCODER, replace(data, wants_zero_shot=False), machine=LAPTOP) == set()


@pytest.mark.parametrize(
    ("model", "data", "reason"),
    [
        (replace(CHECKPOINT, cannot_align="it has two vocabularies"), DATA, "two vocab"),
        (CHECKPOINT, STREAM, "a stream"),
    ],
)
def test_without_a_possible_cure_it_stops_with_the_reason(model, data, reason):
    with pytest.raises(UsageError, match=f"{reason}.*zero_shot_directions"):
        values(model=model, data=data)
    assert not cure(model=model, data=replace(data, untrained_directions=0))


@pytest.mark.parametrize("model", [CHECKPOINT, None, ENCODER])
@pytest.mark.parametrize("steps", [1, 2, 60])
def test_every_stage_starts_within_the_run(model, steps):
    chosen = values({"training.max_steps": steps}, model)
    assert max(chosen["synthetic_start_step"], chosen.get("alignment_start_step", 0)) < steps


def test_an_encoder_stays_frozen_on_a_laptop_and_learns_in_a_second_stage_on_a_card():
    small, large = values(model=ENCODER, machine=LAPTOP), values(model=ENCODER, data=replace(DATA, examples=500_000))
    assert small["model.freeze_encoder"] is True and small["muon"] and "alignment_start_step" not in small
    assert small["sampled_tokens"] < small["model.vocab_size"] / 4 and "sampled_tokens" not in large
    assert (large["model.encoder_layers"], large["model.freeze_encoder"]) == (8, 6)
    assert 0 < large["alignment_start_step"] < large["max_steps"]
    streamed = values(model=ENCODER, data=replace(DATA, cannot_draw="it is a stream."))
    for weight in ("ot_relative_weight", "agreement_weight"):
        assert weight not in large and streamed[weight]
    assert large["model.config"]["d_model"] > small["model.config"]["d_model"]
    again = values(model=OVER_ENCODER, machine=LAPTOP)
    assert again["muon"] and again["learning_rate"] < small["learning_rate"] and "model.config" not in again


def test_a_card_without_bf16_gets_fp16_and_whole_weights():
    chosen = values(model=replace(CHECKPOINT, is_half_precision=True), machine=card(16, "fp16"))
    assert (chosen["fp16"], chosen["model.dtype"]) == (True, "float32") and "bf16" not in chosen
    assert "fp16" not in values({"training.bf16": True}, machine=card(16, "fp16"))


def test_several_epochs_end_with_the_best_checkpoint_unless_the_user_decides_otherwise():
    data, long = replace(DATA, best_metric="chrf"), {"training.num_train_epochs": 5}
    chosen = values(long, data=data)
    assert chosen["load_best_model_at_end"] and chosen["metric_for_best_model"] == "chrf"
    assert chosen["eval_steps"] == chosen["save_steps"] == 100
    others = [{"average_checkpoints": 2}, {"eval_strategy": "no"}, {"save_strategy": "no"}, {"num_train_epochs": 2}]
    for given in (*others, {"save_steps": 30, "eval_steps": 20}):
        given = {f"training.{key}": value for key, value in given.items()}
        assert "load_best_model_at_end" not in values(long | given, data=data)
    assert "load_best_model_at_end" not in values(long)


@pytest.mark.parametrize(
    ("model", "data", "given", "start", "span"),
    [
        (CHECKPOINT, DATA, {}, 400, 200),
        (CHECKPOINT, DATA, {"model.new_languages": {"it": {}}}, 640, 200),
        (None, DATA, {}, 1120, 200),
        (None, DATA, {"training.alignment_start_step": 5}, 5, 200),
        (None, DATA, {"training.continue_from": "runs/first/checkpoint-9"}, 0, 200),
        (None, DATA, {"training.teacher": "a/teacher"}, 0, 0),
    ],
)
def test_without_a_method_only_what_follows_from_other_settings_is_chosen(model, data, given, start, span):
    expected = {"synthetic_start_step": start, "synthetic_refresh_steps": 100, "teacher_average_steps": span}
    assert values(PAIRS | given, model, data, method=None) == expected
