"""What a user's own script gets: chosen settings, cleaned text, scores and a readable log."""

import re
from dataclasses import replace

import pytest
import torch
from datasets import Dataset, concatenate_datasets
from transformers import AutoModelForSeq2SeqLM, HfArgumentParser, Seq2SeqTrainingArguments

from hf_zeroshot import ZeroShotTrainer, ZeroShotTrainingArguments
from hf_zeroshot.common.errors import UsageError
from hf_zeroshot.decoding.text_translator import Translation
from hf_zeroshot.models.metadata import ModelMetadata
from hf_zeroshot.synthetic.teachers import EngineGenerator
from hf_zeroshot.training import batches
from tests.recipes import lines_of
from tests.tiny_models import load, stock_row
from tests.training import QUIET, pairs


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


@pytest.mark.parametrize(("family", "tokenised"), [("t5", False), ("m2m100", True), ("qwen3", False)])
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


def new(model):
    return AutoModelForSeq2SeqLM.from_config(model.config)


def methods_of(trainer):
    trainer.train()
    return set(ModelMetadata.read(trainer.model.config).methods)


def test_a_model_that_was_filled_with_trained_weights_is_fine_tuned(trained, small_demo, tmp_path):
    source, tokenizer = load(trained)
    texts = [lines_of(small_demo / "data" / f"train.qaa-qab.{code}")[:20] for code in ("qaa", "qab")]
    rows = Dataset.from_dict({"translation": [{"qaa": x, "qab": y} for x, y in zip(*texts, strict=True)]})
    model, args = new(source), ZeroShotTrainingArguments(str(tmp_path), method="auto")
    assert ZeroShotTrainer(model, args, None, rows, processing_class=tokenizer).args.muon
    model.load_state_dict(source.state_dict())
    assert not ZeroShotTrainer(model, args, None, rows, processing_class=tokenizer).args.muon


@pytest.mark.parametrize(("run", "expected"), [("zs", "distillation_ratio"), ("ot_at", "denoising_ratio")])
def test_auto_asks_a_checkpoint_whether_it_translates_directly(run, expected, small_demo, tmp_path):
    (model, tokenizer), rows = load(small_demo / run), []
    for other in ("qab", "qac"):
        texts = [lines_of(small_demo / "data" / f"train.qaa-{other}.{code}")[:60] for code in ("qaa", other)]
        rows += [{"translation": {"qaa": x, other: y}} for x, y in zip(*texts, strict=True)]
    args = ZeroShotTrainingArguments(str(tmp_path), method="auto")
    chosen = ZeroShotTrainer(model, args, None, Dataset.from_list(rows), processing_class=tokenizer).args
    assert {"distillation_ratio", "denoising_ratio"} & {*chosen.active_settings} == {expected}


@pytest.mark.parametrize("tokenised", [False, True])
def test_a_new_model_on_a_stream_gets_the_papers_losses_and_a_checkpoint_is_refused(make, tokenised, tmp_path):
    given = make(tokenised=tokenised)

    def on_stream(model, **settings):
        args = ZeroShotTrainingArguments(str(tmp_path), method="auto", **QUIET, **settings)
        stream = given.train_dataset.to_iterable_dataset()
        return ZeroShotTrainer(model, args, None, stream, processing_class=given.processing_class)

    with pytest.raises(UsageError, match="Set max_steps"):
        on_stream(given.model)
    with pytest.raises(UsageError, match="without streaming"):
        on_stream(given.model, max_steps=2)
    assert not on_stream(given.model, max_steps=2, zero_shot_directions=[]).args.active_settings
    assert methods_of(on_stream(new(given.model), max_steps=2)) == {"ot", "agreement"}


def test_a_stream_that_starts_with_one_corpus_alone_is_refused(make, tmp_path):
    given = make()
    stream = concatenate_datasets([given.train_dataset.select([0] * 1000), given.train_dataset]).to_iterable_dataset()
    args = ZeroShotTrainingArguments(str(tmp_path), method="auto", max_steps=2, **QUIET)
    with pytest.raises(UsageError, match=r"have only 2 of them.*interleave_datasets"):
        ZeroShotTrainer(new(given.model), args, None, stream, processing_class=given.processing_class)


def test_a_kind_whose_sentences_were_all_dropped_is_not_among_the_methods(make, monkeypatch):
    monkeypatch.setattr(EngineGenerator, "generate", lambda _, texts, *__: [Translation("", {"empty"})] * len(texts))
    assert methods_of(make(distillation_ratio=1, denoising_ratio=1, synthetic_start_step=0)) == {"denoising"}


def test_each_model_from_model_init_is_frozen_as_auto_chose(make, checkpoint, tmp_path):
    given = make("encoder")
    trainer = ZeroShotTrainer(
        args=ZeroShotTrainingArguments(str(tmp_path), method="auto", max_steps=1, **QUIET),
        train_dataset=given.train_dataset,
        processing_class=given.processing_class,
        model_init=lambda: load(checkpoint("encoder"))[0],
    )
    trainer.train()
    torch.testing.assert_close(trainer.model.encoder.state_dict(), given.model.encoder.state_dict(), rtol=0, atol=0)


def test_rows_that_do_not_say_their_source_get_the_papers_losses_or_are_refused(make, checkpoint, corpus):
    tokenizer = load(checkpoint("marian"))[1]
    rows = [stock_row("marian", tokenizer, *pair) for pair in pairs(corpus)]
    with pytest.raises(UsageError, match="Add a src_lang column"):
        make("marian", True, rows=rows, method="auto")
    assert methods_of(make("marian", True, rows=rows, method="auto", wrap=new)) == {"ot", "agreement"}


def test_rows_that_name_no_language_are_refused_unless_no_direction_is_wanted(make, checkpoint, corpus):
    tokenizer = load(checkpoint("t5"))[1]
    rows = [tokenizer(x, text_target=y).data for x, y, *_ in pairs(corpus)]
    with pytest.raises(UsageError, match="Add src_lang and tgt_lang"):
        make("t5", True, rows=rows, method="auto")
    assert make("t5", True, rows=rows, method="auto", zero_shot_directions=[]).train().global_step == 2


@pytest.mark.parametrize("family", ["nllb", "m2m100", "t5", "marian_one"])
def test_one_direction_is_trained_plainly(make, family, checkpoint, corpus):
    tokenizer = load(checkpoint(family))[1]
    german = [pair for pair in pairs(corpus) if pair[3] == "de"]
    if family == "marian_one":
        rows = [tokenizer(x, text_target=y).data for x, y, *_ in german]
    else:
        rows = [stock_row(family, tokenizer, *pair) for pair in german]
    trainer = make(family, True, rows=rows, method="auto", max_steps=1)
    assert not trainer.args.active_settings and trainer.train().global_step == 1


def test_auto_freezes_a_pretrained_encoder_and_autoencodes(make):
    trainer = make("encoder", method="auto", max_steps=3, distillation_ratio=0, back_translation_ratio=0)
    assert trainer.args.muon and not any(weight.requires_grad for weight in trainer.model.encoder.parameters())
    assert methods_of(trainer) == {"autoencoding"}
    with pytest.raises(UsageError, match="ot_weight teaches only the encoder"):
        make("encoder", method="auto", ot_weight=1).train()


def test_one_direction_or_an_empty_list_means_the_same_in_a_recipe(recipe, command, make):
    assert not make(method="auto", zero_shot_directions=[]).args.active_settings
    settings = ["training.method=auto", "training.max_steps=1", "data.test=null", "data.validation=null", "--overwrite"]
    first = "data.train=[{files: {en: train.en-fr.en, fr: train.en-fr.fr}, directions: [[en, fr]]}]"
    for narrowing in ("data.zero_shot_directions=[]", first):
        assert "distillation_ratio: 0.0 (the data leaves" in command("train", recipe, narrowing, *settings).err


@pytest.mark.parametrize(
    ("settings", "override"),
    [
        ({"ot_weight": 0.1, "alignment_start_step": 2}, {"alignment_start_step": 1}),
        ({"denoising_ratio": 1, "alignment_start_step": 9}, {"alignment_start_step": 1}),
        ({"autoencoding_ratio": 1, "synthetic_start_step": 9}, {"synthetic_start_step": 1}),
        (
            {"ot_weight": 0.1, "alignment_start_step": 9, "max_steps": -1, "num_train_epochs": 2},
            {"alignment_start_step": 3},
        ),
        ({"formality_ratio": 1, "ot_weight": 0.1}, {"formality_ratio": 0}),
    ],
)
def test_a_term_that_would_never_run_is_refused_with_the_override_that_works(make, settings, override):
    [(name, value)] = override.items()
    with pytest.raises(UsageError, match=f"et {name}={value}"):
        make(**settings).train()
    assert methods_of(make(**settings | override))


def test_a_shortened_recipe_is_refused_before_its_folder_is_touched(recipe, command, tmp_path):
    late = ["training.ot_weight=0.1", "training.alignment_start_step=2500", "training.max_steps=60"]
    assert "Set training.alignment_start_step=30," in command("train", recipe, *late, expect=2).err
    assert not list(tmp_path.glob("run/*"))


def test_the_best_checkpoint_is_never_one_from_before_the_cure(make, capfd):
    scores = iter([9, 8, 7, 3, 4, 2])
    settings = {"eval_strategy": "steps", "eval_steps": 1, "save_strategy": "steps", "save_steps": 1, "max_steps": 6}
    settings |= {"load_best_model_at_end": True, "metric_for_best_model": "score", "greater_is_better": True}
    extra = {"eval_dataset": make(tokenised=True).train_dataset, "compute_metrics": lambda _: {"score": next(scores)}}
    trainer = make(tokenised=True, ot_weight=0.1, alignment_start_step=2, extra=extra, **settings)
    trainer.train()
    assert trainer.state.best_global_step == 5
    assert "Step 2 of 6: the loss now includes ot" in capfd.readouterr().err
    early, late = (load(f"{trainer.args.output_dir}/checkpoint-{step}")[0].config for step in (2, 3))
    assert (ModelMetadata.read(early).methods, ModelMetadata.read(late).methods) == ((), ("ot",))


def test_a_scripts_text_is_filtered_like_a_recipes(make, corpus):
    rows = [{"translation": {"en": x, "de": y}} for x, y, _, target in pairs(corpus) if target == "de"]
    copied = {"translation": {"en": "the same words.", "de": "The same words."}}
    trainer = make(rows=[*rows, rows[0], copied], extra={"eval_dataset": Dataset.from_list(rows[-1:])})
    assert len(trainer.data_module.corpus) == 2 * (len(rows) - 1)


@pytest.mark.parametrize("is_stream", [False, True])
def test_pairs_that_the_tokenizer_cannot_write_are_counted_with_the_fix(make, corpus, caplog, is_stream):
    rows = [{"translation": {"en": x, "de": y}} for x, y, _, target in pairs(corpus) if target == "de"]
    rows[0]["translation"]["de"] += "œ"
    trainer = make("t5", rows=rows, max_steps=1)
    if is_stream:
        trainer.train_dataset = trainer.train_dataset.to_iterable_dataset()
    trainer.train()
    assert re.search(r"1 of the .*12 pairs are left out.*target: œ\. .*hf-zeroshot init", caplog.text)


def test_a_script_drops_the_old_verdict_and_frees_added_letters_in_its_targets(make):
    def from_a_run(model):
        verdict = {"routes": {("de", "fr"): ("en",)}, "unusable": (("de", "fr"),)}
        ModelMetadata("t5", added_letters={"de": "Ö", "fr": "œ", "ro": "ș"}, **verdict).write(model.config)
        return model

    trainer = make("t5", wrap=from_a_run, max_steps=1)
    trainer.train()
    stored = ModelMetadata.read(trainer.model.config)
    assert not stored.routes and not stored.unusable
    assert (stored.added_letters["fr"], stored.added_letters["ro"]) == ("Öœș", "ș")


def test_a_scripts_checkpoint_has_frozen_weights_that_the_script_changed(make):
    trainer = make("encoder", method="auto", max_steps=1, save_strategy="steps", zero_shot_directions=[])
    trainer.model.encoder.encoder.layer[-1].output.dense.weight.data += 1
    trainer.train()
    saved = load(f"{trainer.args.output_dir}/checkpoint-1")[0]
    torch.testing.assert_close(saved.encoder.state_dict(), trainer.model.encoder.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("family", ["t5", "encoder"])
def test_rows_without_labels_are_predicted_as_those_with_them(make, family):
    trainer = make(family, predict_with_generate=True, generation_max_length=6)
    labelled = batches.tokenised(trainer.train_dataset.select([0, 11]), trainer.data_module.family, is_training=False)
    expected = trainer.predict(labelled).predictions
    assert trainer.predict(labelled.remove_columns("labels")).predictions.tolist() == expected.tolist()


def test_rows_with_only_a_target_language_train_agreement_over_a_pretrained_encoder(make, checkpoint, corpus):
    tokenizer = load(checkpoint("encoder"))[1]
    rows = [tokenizer(x, text_target=y).data | {"tgt_lang": target} for x, y, _, target in pairs(corpus)]
    assert "agreement" in methods_of(make("encoder", True, rows=rows, method="auto"))


@pytest.mark.parametrize(("count", "settings"), [(6, {}), (12, {"zero_shot_directions": []})])
def test_rows_under_a_prompt_of_their_own_train_plainly_if_no_direction_is_to_be_taught(
    make, checkpoint, corpus, count, settings
):
    tokenizer, rows = load(checkpoint("llama"))[1], []
    for x, y, source, target in pairs(corpus)[:count]:
        prompt, answer = tokenizer.encode(f"{x} ="), tokenizer.encode(y, add_special_tokens=False)
        row = {"input_ids": prompt + answer, "labels": [-100] * len(prompt) + answer}
        rows.append(row | {"src_lang": source, "tgt_lang": target})
    trainer = make("llama", rows=rows, method="auto", max_steps=1, **settings)
    assert not trainer.args.active_settings and trainer.train().global_step == 1


@pytest.mark.parametrize("family", ["nllb", "llama"])
def test_evaluate_scores_text_by_kind_of_direction_and_logs_plain_lines(make, family, corpus, capfd):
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
