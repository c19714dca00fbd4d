import json
import os
import re
import signal
import sys
from functools import partial
from importlib import import_module
from unittest.mock import patch

import numpy as np
import peft
import pytest
import torch
from accelerate.state import AcceleratorState

from hf_zeroshot import Translator, ZeroShotTrainingArguments
from hf_zeroshot.common.errors import RunError, UsageError
from hf_zeroshot.data.batches import collate
from hf_zeroshot.losses import agreement_divergence, objective
from hf_zeroshot.losses.objective import Step, StepSeed
from hf_zeroshot.models.backbones import backbone_of
from hf_zeroshot.models.batch import BATCH_KEY, Batch
from hf_zeroshot.synthetic.teachers import EngineGenerator
from hf_zeroshot.training import session
from hf_zeroshot.training.session import seeded
from tests.reference import plain_loss
from tests.synthetic_runs import backwards
from tests.tiny_models import FAMILIES, load, stock_translation
from tests.training import SGD, TERMS, gradients, pairs, trained_weights


def assert_equals_reference(trainer):
    batch = next(iter(trainer.get_train_dataloader()))
    model, family = trainer.data_module.model, trainer.data_module.family
    step = Step(backbone_of(model), family, batch[BATCH_KEY], StepSeed(trainer.args.seed))
    z = step.mixed_sequence()[1:3]
    ours, plain = trainer.compute_loss(trainer.model, batch), plain_loss(model, family, batch, trainer.args, z)
    torch.testing.assert_close(ours, plain, rtol=1e-5, atol=1e-5)
    for gradient, expected in zip(gradients(ours, model), gradients(plain, model), strict=True):
        torch.testing.assert_close(gradient, expected, rtol=0, atol=1e-4 * max(1, float(expected.abs().max())))


@pytest.mark.parametrize("term", TERMS)
def test_each_term_equals_the_plain_version(make, term):
    assert_equals_reference(make(**{term: TERMS[term]}, label_smoothing_factor=0.1))


@pytest.mark.parametrize("family", FAMILIES)
def test_all_terms_together_equal_the_plain_version_in_every_family(make, family):
    assert_equals_reference(make(family, **TERMS))


@pytest.mark.filterwarnings("ignore:Model has `tie_word_embeddings=True`")
def test_an_adapter_on_the_head_still_trains_correctly(make):
    lora = peft.LoraConfig(target_modules=["lm_head", "q_proj"], init_lora_weights=False)
    assert_equals_reference(make(wrap=partial(peft.get_peft_model, peft_config=lora), **TERMS))


def test_each_pass_runs_once_however_many_terms_use_it(make):
    trainer, calls = make(**TERMS), []
    for part in (trainer.model.get_encoder(), trainer.model.get_decoder()):
        part.register_forward_hook(lambda module, *_: calls.append(type(module).__name__[-7:]))
    trainer.compute_loss(trainer.model, next(iter(trainer.get_train_dataloader())))
    # x and y; then y over H_x, y over H_y, and z over both at once.
    assert sorted(calls) == ["Decoder"] * 3 + ["Encoder"] * 2


@pytest.mark.parametrize(("family", "smoothing"), [("marian", 0.1), ("mbart25", 0.1), ("m2m100", 0.0), ("t5", 0.0)])
def test_without_weights_it_is_the_stock_trainer_even_in_its_dropout(make, family, smoothing):
    config = {"dropout_rate" if family == "t5" else "dropout": 0.1}
    settings = {**SGD, "learning_rate": 0.01, "label_smoothing_factor": smoothing, "max_steps": 3}
    ours, stock = (
        trained_weights(make(family, tokenised=True, stock=stock, config=config, **settings)) for stock in (False, True)
    )
    torch.testing.assert_close(ours, stock, rtol=0, atol=2e-4)


@pytest.mark.parametrize("term", [term for term in TERMS if term != "cl_weight"])
def test_accumulation_changes_neither_the_gradient_nor_the_logged_loss(make, term):
    whole, split = (
        make(
            "mbart50",
            tokenised=True,
            **SGD,
            **{term: TERMS[term]},
            max_steps=1,
            per_device_train_batch_size=12 // n,
            gradient_accumulation_steps=n,
        )
        for n in (1, 4)
    )
    torch.testing.assert_close(trained_weights(whole), trained_weights(split), rtol=0, atol=1e-5)
    assert whole.state.log_history[0]["loss"] == pytest.approx(split.state.log_history[0]["loss"], rel=1e-5)


def test_terms_join_after_the_start_step_and_are_logged_by_name(make):
    trainer = make(**TERMS, alignment_start_step=1)
    trainer.train()
    first, second = trainer.state.log_history[:2]
    assert [key for key in first if key.endswith("_loss")] == ["ce_loss"]
    weighted = sum(weight * second[name.replace("weight", "loss")] for name, weight in TERMS.items())
    assert second["loss"] == pytest.approx(second["ce_loss"] + weighted, rel=1e-5)


def test_a_share_of_the_rows_estimates_the_agreement_term_without_bias(make):
    trainer = make(agreement_weight=1.0)
    batch = next(iter(trainer.get_train_dataloader()))

    def estimate(place, fraction):
        trainer.args.agreement_fraction = fraction
        step = Step(backbone_of(trainer.model), trainer.data_module.family, batch[BATCH_KEY], StepSeed(place=place))
        return list(objective.terms(step, trainer.args))[1].total.item()

    with torch.no_grad():
        whole, estimates = estimate(0, 1.0), [estimate(place, 0.25) for place in range(100)]
    assert np.std(estimates) > 0 and np.mean(estimates) == pytest.approx(whole, rel=0.06)


@pytest.mark.parametrize("family", FAMILIES)
def test_tokenised_rows_give_the_loss_that_their_text_gives(make, family, corpus):
    text, tokenised = (make(family, tokenised=form, **TERMS, per_device_train_batch_size=12) for form in (False, True))
    store = text.data_module.corpus
    examples = [
        store.example(part, n) for part in store.pairs if part.direction[0] == "en" for n in range(len(part.rows))
    ]
    batch = tokenised.data_collator(list(tokenised.train_dataset))
    torch.testing.assert_close(
        tokenised.compute_loss(tokenised.model, batch),
        text.compute_loss(text.model, collate(store.family, examples).as_inputs()),
    )


@pytest.mark.parametrize("family", ["marian", "mbart25", "nllb", "t5"])
def test_a_usual_script_adopts_it_by_two_class_names(make, family, corpus, tmp_path):
    seen = []

    def compute_metrics(prediction):
        seen.extend(trainer.processing_class.batch_decode(prediction.predictions, skip_special_tokens=True))
        return {"rows": len(prediction.predictions)}

    trainer = make(
        family,
        tokenised=True,
        extra={"compute_metrics": compute_metrics},
        ot_weight=0.1,
        agreement_weight=0.1,
        predict_with_generate=True,
        max_tokens_per_batch=200,
    )
    trainer.train()
    before = trainer.model.generation_config.to_dict()
    assert trainer.evaluate(trainer.train_dataset, max_length=12)["eval_rows"] == 12
    assert trainer.model.generation_config.to_dict() == before
    expected = [
        stock_translation(family, trainer.model, trainer.processing_class, x, s, t, max_length=12)
        for x, _, s, t in pairs(corpus)
    ]
    assert [" ".join(re.sub(">>...<<", "", line).split()) for line in seen] == expected
    trainer.save_model()
    assert len(Translator(tmp_path / "out").translate(["sa ne."], "de", "fr")) == 1


def test_predict_decodes_each_direction_of_a_text_dataset_into_its_own_language(make):
    trainer = make(predict_with_generate=True, generation_max_length=5, label_smoothing_factor=0.1)
    predictions = trainer.predict(trainer.train_dataset.select([0, 6])).predictions
    tags = trainer.processing_class.convert_ids_to_tokens(predictions[:, 1].tolist())
    assert tags == ["deu_Latn", "eng_Latn", "fra_Latn", "eng_Latn"]


def test_rows_without_tags_need_language_columns(make, checkpoint, corpus):
    tokenizer = load(checkpoint("t5"))[1]
    rows = [dict(tokenizer(x, text_target=y)) for x, y, _, _ in pairs(corpus)]
    with pytest.raises(UsageError, match="src_lang"):
        make("t5", tokenised=True, rows=rows, ot_weight=0.1)
    labelled = [row | {"src_lang": s, "tgt_lang": t} for row, (_, _, s, t) in zip(rows, pairs(corpus), strict=True)]
    trainer = make("t5", tokenised=True, rows=labelled, ot_weight=0.1)
    trainer.train()
    assert trainer.state.log_history[0]["ot_loss"] > 0
    assert sorted(trainer.model.config.zeroshot["directions"]) == [["en", "de"], ["en", "fr"]]


def squared_states(step):
    assert set(step.src_lang) | set(step.tgt_lang) <= {"en", "de", "fr"} and not step.h_y.requires_grad
    return (step.h_x.square().sum(-1) * step.mask_x).sum(1) / step.mask_x.sum(1)


def test_a_researchers_term_is_weighted_normalised_and_logged(make):
    trainer = make(
        extra_losses={"mine": {"function": f"{__name__}:squared_states", "weight": 0.5}}, gradient_accumulation_steps=2
    )
    trainer.train()
    log = trainer.state.log_history[0]
    # Layer norm makes each state's squared norm the width.
    assert log["mine_loss"] == pytest.approx(16, rel=1e-3)
    assert log["loss"] == pytest.approx(log["ce_loss"] + 8, rel=1e-3)


def whole_logit_agreement(step):
    z = step.mixed_sequence()
    over_x, over_y = map(step.logits, step.decode(z))
    return agreement_divergence(over_x, over_y, z.mask) * step.pairs / step.tokens


@pytest.mark.parametrize("family", ["nllb", "llama"])
def test_a_researcher_can_write_the_agreement_term(make, family):
    theirs = {"mine": {"function": whole_logit_agreement, "weight": 0.2}}
    built_in, own = (
        trained_weights(make(family, **SGD, **term)) for term in ({"agreement_weight": 0.2}, {"extra_losses": theirs})
    )
    torch.testing.assert_close(own, built_in, rtol=0, atol=1e-4)


@pytest.mark.parametrize("family", ["nllb", "t5", "llama", "encoder"])
def test_the_kinds_of_pair_share_one_pass_and_one_of_the_teacher_with_the_same_result(make, family, monkeypatch):
    def run():
        kinds = {"distillation_ratio": 1, "back_translation_ratio": 1, "autoencoding_ratio": 1, "denoising_ratio": 1}
        taught = {"distillation_teacher_share": 0.5, "back_translation_teacher_share": 0.7, "synthetic_start_step": 0}
        trainer = make(family, **SGD | {"learning_rate": 0.01}, **kinds, **taught, max_steps=1, disable_dropout=True)
        passes = []
        backbone_of(trainer.model).stacks()[-1].register_forward_hook(lambda *_: passes.append(torch.is_grad_enabled()))
        return trained_weights(trainer), trainer.state.log_history[0], passes

    monkeypatch.setattr(EngineGenerator, "generate", backwards)
    # A decoder-only model would read its prompts' shared opening in a pass of its own.
    monkeypatch.setattr("hf_zeroshot.models.backbones._LEAST_SHARED", 1000)
    weights, log, passes = run()
    monkeypatch.setattr(session, "_CPU_PASS_COST", -1)
    weights_apart, log_apart, passes_apart = run()
    torch.testing.assert_close(weights, weights_apart, rtol=0, atol=1e-5)
    losses = {name: value for name, value in log_apart.items() if name.endswith("loss")}
    assert len(losses) == 6 and {name: log[name] for name in losses} == pytest.approx(losses, rel=1e-4)
    assert (sum(passes), sum(passes_apart)) == (1, 5)
    assert passes_apart.count(False) - passes.count(False) == 1


def test_a_cpu_does_not_pad_short_rows_to_share_a_pass_with_long_ones(make):
    trainer = make(config={"d_model": 256, "ignore_mismatched_sizes": True})
    accumulator = session.GradientAccumulator(trainer.args, lambda: None)
    accumulator.allow_sharing(backbone_of(trainer.model))

    def passes(*lengths):
        ids = [torch.ones(10, length, dtype=torch.long) for length in lengths]
        batches = [Batch(rows, rows, rows, rows, rows[0]).as_inputs() for rows in ids]
        return len(list(accumulator.pieces(batches, sharing=lambda _: True)))

    assert (passes(8, 8, 8), passes(8, 40, 8)) == (1, 2)


def test_importing_the_trainer_loads_no_reader_format_or_shipping_code():
    unwanted = r"hf_zeroshot\.(formats|shipping|documents|runs|readers).*|openpyxl|polib|matplotlib"
    with patch.dict(sys.modules):
        for name in [name for name in sys.modules if re.fullmatch(rf"hf_zeroshot.*|{unwanted}", name)]:
            del sys.modules[name]
        import_module("hf_zeroshot.trainer")
        assert not [name for name in sys.modules if re.fullmatch(unwanted, name)]


def test_a_loss_that_is_not_finite_stops_the_run_and_names_the_term_and_step(make, tmp_path):
    broken = {"mine": {"function": lambda step: step.h_x.sum((1, 2)) * torch.nan, "weight": 1}}
    trainer = make(extra_losses=broken, alignment_start_step=2, max_steps=5, save_strategy="steps", save_steps=1)
    with pytest.raises(RunError, match="mine_loss by step 3"):
        trainer.train()
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == ["checkpoint-1", "checkpoint-2"]


@pytest.mark.parametrize(
    "settings",
    [{"bf16": True}, {"activation_checkpointing": True}, {"torch_compile": True, "torch_compile_backend": "eager"}],
)
def test_other_ways_of_running_a_step_give_the_same_loss(make, settings, monkeypatch):
    monkeypatch.setattr(os, "environ", dict(os.environ))
    losses = []
    for changes in ({}, settings):
        AcceleratorState._reset_state(reset_partial_state=True)
        trainer = make("marian", ot_weight=0.3, agreement_weight=0.2, **changes)
        trainer.train()
        losses.append([entry["loss"] for entry in trainer.state.log_history[:2]])
    assert losses[1] == pytest.approx(losses[0], rel=0.02 if "bf16" in settings else 1e-5)


def test_gradient_checkpointing_replays_our_dropout(make):
    plain, replayed = (
        trained_weights(make(config={"dropout": 0.3}, **SGD, **TERMS, activation_checkpointing=on))
        for on in (False, True)
    )
    torch.testing.assert_close(plain, replayed, rtol=0, atol=1e-5)


def test_our_dropout_has_the_rate_and_scale_of_torchs_and_differs_by_place():
    layer, masks = torch.nn.Dropout(0.3), []
    for place in (0, 0, 1):
        with seeded([layer], StepSeed(1, 5, place), torch.device("cpu"), is_compiled=False):
            masks.append(layer(torch.ones(301, 333)))
    assert masks[0].eq(0).float().mean().item() == pytest.approx(0.3, abs=0.005)
    assert masks[0].max().item() == pytest.approx(1 / 0.7, rel=1e-4)
    assert masks[0].equal(masks[1]) and not masks[0].equal(masks[2])


def test_nothing_that_a_step_changes_reaches_another_model_or_outlives_the_call(make):
    def torchs_mask():
        with torch.random.fork_rng():
            torch.manual_seed(0)
            return torch.nn.Dropout(0.5)(torch.ones(100))

    def runs_another_model(step):
        masks.append(torchs_mask())
        return step.h_x.sum((1, 2)) * 0

    masks, terms = [], {"other": {"function": runs_another_model, "weight": 1}}
    trainer = make(config={"dropout": 0.3}, extra_losses=terms, save_total_limit=3)
    settings, handler = dict(vars(trainer.args)), signal.getsignal(signal.SIGINT)
    trainer.train()
    assert len(masks) == 2 and all(mask.equal(torchs_mask()) for mask in masks)
    assert not any("forward" in vars(m) or m._forward_hooks or m._forward_pre_hooks for m in trainer.model.modules())
    assert vars(trainer.args) == settings and signal.getsignal(signal.SIGINT) is handler


def test_an_epoch_of_text_is_every_direction_of_every_row_and_the_model_remembers_them(make, tmp_path, caplog):
    trainer = make(max_steps=-1, num_train_epochs=1, per_device_train_batch_size=4)
    trainer.train()
    trainer.save_model()
    saved = json.loads((tmp_path / "out" / "config.json").read_text())
    assert trainer.state.global_step == 24 / 4 and saved["use_cache"] and "weight is 0" in caplog.text
    assert sorted(saved["zeroshot"]["directions"]) == [["de", "en"], ["en", "de"], ["en", "fr"], ["fr", "en"]]


@pytest.mark.parametrize(
    "settings",
    [{"ot_weight": -1}, {"ot_solver": "fast"}, {"agreement_fraction": 0}, {"extra_losses": {"mine": {"weight": 1}}}],
)
def test_bad_arguments_are_refused(settings):
    with pytest.raises(UsageError, match=next(iter(settings))):
        ZeroShotTrainingArguments(output_dir="unused", **settings)


@pytest.mark.parametrize(
    ("family", "tokenised"), [("nllb", True), ("marian", False), ("t5", False), ("llama", False), ("encoder", False)]
)
def test_sampled_tokens_change_the_gradient_only_where_they_leave_some_out(make, family, tokenised):
    whole, every, few = (trained_weights(make(family, tokenised, sampled_tokens=n, **SGD)) for n in (0, 10**6, 5))
    torch.testing.assert_close(every, whole, rtol=0, atol=1e-5)
    assert max((few[name] - whole[name]).abs().max() for name in whole) > 1e-4
