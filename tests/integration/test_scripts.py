"""What a user's own script gets: chosen settings, cleaned text, scores and a readable log."""

from dataclasses import replace

import pytest
import torch
from datasets import Dataset
from transformers import AutoModelForSeq2SeqLM, HfArgumentParser, Seq2SeqTrainingArguments

from hf_zeroshot import ZeroShotTrainer, ZeroShotTrainingArguments
from hf_zeroshot.common.errors import UsageError
from tests.recipes import lines_of
from tests.training import pairs


def test_without_a_method_every_stock_default_stands():
    stock, ours = (
        kind("unused", use_cpu=True).to_dict() for kind in (Seq2SeqTrainingArguments, ZeroShotTrainingArguments)
    )
    assert [name for name, value in stock.items() if ours[name] != value] == ["logging_nan_inf_filter"]


def test_a_given_value_is_told_from_the_stock_default_however_the_arguments_are_made():
    command_line = ["--method", "auto", "--learning_rate", "5e-5", "--lr_scheduler_type", "linear", "--bf16", "false"]
    [parsed] = HfArgumentParser(ZeroShotTrainingArguments).parse_args_into_dataclasses(command_line)
    for args in (parsed, replace(parsed, seed=1)):
        assert (args.learning_rate, args.lr_scheduler_type, args.bf16) == (5e-5, "linear", False)
        assert args.max_steps is args.warmup_steps is args.distillation_ratio is None


@pytest.mark.parametrize(("family", "tokenised"), [("t5", False), ("nllb", True), ("qwen3", False)])
def test_auto_chooses_what_is_left_open_says_why_and_trains(make, family, tokenised, capfd):
    trainer = make(family, tokenised, method="auto", adam_beta2=0.999, back_translation_ratio=0, max_steps=1)
    args, said = trainer.args, capfd.readouterr().err
    assert (args.adam_beta2, args.back_translation_ratio, args.max_steps) == (0.999, 0, 1)
    assert args.learning_rate > 5e-5 and args.max_tokens_per_batch and args.distillation_ratio and not args.muon
    assert f"learning_rate: {args.learning_rate} (in proportion" in said and "adam_beta2" not in said
    assert trainer.train().global_step == 1


def test_auto_leaves_the_given_arguments_for_the_next_model(make, tmp_path):
    given, args = make(), ZeroShotTrainingArguments(str(tmp_path), method="auto")
    new_model = AutoModelForSeq2SeqLM.from_config(given.model.config)
    tuned, new = (
        ZeroShotTrainer(args=args, train_dataset=given.train_dataset, processing_class=given.processing_class, **model)
        for model in ({"model": given.model}, {"model_init": lambda: new_model})
    )
    assert args.learning_rate is None and not tuned.args.muon
    assert new.args.muon and new.args.synthetic_start_step == round(0.7 * new.args.max_steps)


def test_auto_trains_half_precision_weights_as_float32(make):
    assert make("llama", wrap=lambda model: model.bfloat16(), method="auto").model.dtype == torch.float32


def test_auto_needs_the_length_of_a_stream(make, tmp_path):
    given = make()

    def on_stream(**settings):
        args = ZeroShotTrainingArguments(str(tmp_path), method="auto", save_strategy="no", **settings)
        stream = given.train_dataset.to_iterable_dataset()
        return ZeroShotTrainer(given.model, args, None, stream, processing_class=given.processing_class)

    with pytest.raises(UsageError, match="Set max_steps"):
        on_stream()
    assert on_stream(max_steps=2).train().global_step == 2


def test_a_scripts_text_is_filtered_like_a_recipes(make, corpus):
    rows = [{"translation": {"en": x, "de": y}} for x, y, _, target in pairs(corpus) if target == "de"]
    copied = {"translation": {"en": "the same words.", "de": "The same words."}}
    trainer = make(rows=[*rows, rows[0], copied], extra={"eval_dataset": Dataset.from_list(rows[-1:])})
    assert len(trainer.data_module.corpus) == 2 * (len(rows) - 1)


@pytest.mark.parametrize("family", ["nllb", "llama"])
def test_evaluate_scores_text_by_kind_of_direction_and_logs_plain_lines(make, family, corpus, capfd, without_retries):
    texts = {code: lines_of(corpus / f"valid.{code}")[:2] for code in ("en", "de", "fr")}
    rows = Dataset.from_list(
        [{"translation": dict(zip(texts, row, strict=True))} for row in zip(*texts.values(), strict=True)]
    )
    settings = {"predict_with_generate": True, "generation_max_length": 6, "eval_strategy": "steps", "eval_steps": 2}
    trainer = make(family, **settings, disable_tqdm=False, save_strategy="steps", extra={"eval_dataset": rows})
    capfd.readouterr()
    trainer.train()
    out, err = capfd.readouterr()
    logged = next(entry for entry in trainer.state.log_history if "eval_loss" in entry)
    assert {"eval_zero_shot_bleu", "eval_zero_shot_chrf", "eval_zero_shot_on_target", "eval_supervised_chrf"} <= {
        *logged
    }
    assert "Step 2 of 2: validation loss" in err and not out and not set("{\r\x1b") & set(err)
