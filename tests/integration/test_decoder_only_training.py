"""Decoder-only models in the trainer and in the commands."""

import json
import re

import numpy as np
import peft
import pytest
import torch
from datasets import Dataset
from torch.nn import functional
from transformers import AutoModelForCausalLM, DataCollatorForLanguageModeling, DataCollatorForSeq2Seq, Trainer

from hf_zeroshot import Translator, ZeroShotTrainer, ZeroShotTrainingArguments
from hf_zeroshot.common.errors import UsageError
from hf_zeroshot.losses import agreement_divergence, state_movers_distance
from hf_zeroshot.losses.objective import Step, StepSeed
from hf_zeroshot.models.backbones import backbone_of
from hf_zeroshot.models.batch import BATCH_KEY
from hf_zeroshot.shipping.hub import EXAMPLE_TEXT
from tests.recipes import ALL_TERMS, assert_same_weights, fine_tuning, history_of, lines_of, results_of, weights
from tests.reference import plain_synthetic_loss
from tests.stock_prompts import stock_ids
from tests.tiny_models import causal_model, load
from tests.training import QUIET, SGD, TERMS, gradients, pairs, trained_weights

MODELS = ("llama", "qwen3", "gemma2")


def with_lora(model):
    return peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear", init_lora_weights=False))


def stock_rows(tokenizer, corpus):
    """As a user would tokenise them."""
    rows = []
    for x, y, source, target in pairs(corpus, 3):
        prompt, ids = stock_ids(tokenizer, x, source, target), stock_ids(tokenizer, x, source, target, y)
        rows.append({"input_ids": ids, "labels": [-100] * len(prompt) + ids[len(prompt) :]})
    return rows


def text_rows(corpus):
    return [{"translation": {source: x, target: y}} for x, y, source, target in pairs(corpus, 3)]


@pytest.fixture
def make(checkpoint, corpus, tmp_path):
    def build(name, tokenised=False, trainer=ZeroShotTrainer, wrap=None, side="right", collator=None, **settings):
        model, tokenizer = load(checkpoint(name))
        tokenizer.padding_side = side
        torch.manual_seed(0)
        return trainer(
            model=wrap(model) if wrap else model,
            args=ZeroShotTrainingArguments(
                **{"output_dir": str(tmp_path / "out"), "max_steps": 2, **QUIET, **settings}
            ),
            processing_class=tokenizer,
            train_dataset=Dataset.from_list(stock_rows(tokenizer, corpus) if tokenised else text_rows(corpus)),
            data_collator=collator and collator(tokenizer),
        )

    return build


def first_batch(trainer):
    return next(iter(trainer.get_train_dataloader()))


def plain_terms(model, family, examples, mixed):
    """Each term, from one row at a time through the model's own forward pass."""

    def prompt(sentence, target):
        return stock_ids(
            family.tokenizer, family.text_tokenizer.detokenize(sentence.as_source), sentence.language, target
        )

    def log_probabilities(ids, continuation):
        return model(torch.tensor([ids + continuation])).logits[0, len(ids) - 1 :].log_softmax(1)

    def states(ids):
        middle = model(torch.tensor([ids]), output_hidden_states=True).hidden_states[1]
        return model.model.norm(middle)[:, slice(*family.template.source_span(ids[:-1]))]

    def distance(x, y):
        return state_movers_distance(x, y, torch.ones(x.shape[:2]), torch.ones(y.shape[:2]))[0]

    per_token, per_row, means, tokens = [], [], [], 0
    for example, z in zip(examples, mixed, strict=True):
        x, y = (prompt(sentence, example.y.language) for sentence in (example.x, example.y))
        labels, h_x, h_y = family.template.labels(example.y), states(x), states(y)
        log_p, log_q = (log_probabilities(ids, labels[:-1]) for ids in (x, y))
        over_x, over_y = (log_probabilities(ids, z[1:])[None] for ids in (x, y))
        agreement = agreement_divergence(over_x, over_y, torch.ones(1, len(z)))[0]
        cross_entropy = functional.nll_loss(log_p, torch.tensor(labels), reduction="sum")
        per_token.append(torch.stack([cross_entropy, agreement, (log_p.exp() * (log_p - log_q)).sum()]))
        relative = distance(*(h / h.norm(dim=-1).mean() for h in (h_x, h_y)))
        pooled = 1 - functional.cosine_similarity(h_x.mean(1), h_y.mean(1).detach())[0]
        per_row.append(torch.stack([distance(h_x, h_y), relative, pooled]))
        means.append(torch.cat([h_x.mean(1), h_y.mean(1)]))
        tokens += len(labels)
    means = torch.stack(means)
    cosines = functional.cosine_similarity(means[:, None, 0], means[None, :, 1], dim=-1)
    values = [
        *sum(per_token) / tokens,
        *sum(per_row) / len(examples),
        -(cosines / 0.1).log_softmax(1).diagonal().mean(),
    ]
    return dict(zip(["ce", "agreement", "crossconst", "ot", "ot_relative", "sra", "cl"], values, strict=True))


@pytest.mark.parametrize(
    ("name", "terms", "options"),
    [
        ("qwen3", {"ot_weight": 0.3, "agreement_weight": 0.2}, {}),
        *((name, TERMS, {}) for name in MODELS),
        ("qwen2", TERMS, {"wrap": with_lora}),
        ("llama", TERMS, {"tokenised": True}),
        ("gemma2", TERMS, {"tokenised": True, "side": "left"}),
    ],
)
def test_the_loss_and_its_gradient_equal_the_plain_version(make, name, terms, options):
    trainer = make(name, per_device_train_batch_size=4, **terms, **options)
    inputs, model, family = first_batch(trainer), trainer.data_module.model, trainer.data_module.family
    batch = trainer.data_module.batch_of(inputs)
    _, z, mask, _ = Step(backbone_of(model), family, batch, StepSeed(42)).mixed_sequence()
    plain = plain_terms(model, family, batch.examples, [row[real].tolist() for row, real in zip(z, mask, strict=True)])
    expected = plain["ce"] + sum(weight * plain[term.removesuffix("_weight")] for term, weight in terms.items())
    ours = trainer.compute_loss(trainer.model, inputs)
    torch.testing.assert_close(ours, expected, rtol=1e-4, atol=1e-4)
    for gradient, wanted in zip(gradients(ours, model), gradients(expected, model), strict=True):
        torch.testing.assert_close(gradient, wanted, rtol=0, atol=1e-3 * max(1, float(wanted.abs().max())))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("qwen2", {"collator": DataCollatorForSeq2Seq, "gradient_accumulation_steps": 2}),
        ("gemma2", {"collator": DataCollatorForSeq2Seq, "label_smoothing_factor": 0.1}),
        ("qwen3", {"collator": DataCollatorForSeq2Seq, "wrap": with_lora, "activation_checkpointing": True}),
    ],
)
def test_without_weights_it_is_the_stock_trainer(make, name, options):
    settings = {**SGD, "learning_rate": 0.01, "per_device_train_batch_size": 3, **options}
    ours, stock = (trained_weights(make(name, True, trainer, **settings)) for trainer in (ZeroShotTrainer, Trainer))
    torch.testing.assert_close(ours, stock, rtol=0, atol=2e-4)


def test_labels_anywhere_in_a_row_give_the_models_own_loss(make, corpus):
    trainer = make("qwen3", tokenised=True)
    rows = [{"input_ids": row["input_ids"]} for row in stock_rows(trainer.processing_class, corpus)]
    inputs = dict(DataCollatorForLanguageModeling(trainer.processing_class, mlm=False)(rows))
    inputs["labels"][1, 5:9] = inputs["labels"][2, :20] = inputs["labels"][3] = -100
    loss, outputs = trainer.compute_loss(trainer.model, inputs, return_outputs=True)
    torch.testing.assert_close([loss, outputs.loss], [trainer.model(**inputs).loss] * 2)
    for unfit in ({"labels": inputs["labels"][:, :5]}, {"position_ids": inputs["input_ids"]}):
        with pytest.raises(UsageError, match="one example a row"):
            trainer.compute_loss(trainer.model, inputs | unfit)


def test_activation_checkpointing_gives_the_same_weights(make):
    shared = {**SGD, "learning_rate": 0.01, "max_steps": 1, "crossconst_weight": 0.3, "ot_weight": 0.3}
    plain, other = (trained_weights(make("llama", **shared, activation_checkpointing=on)) for on in (False, True))
    torch.testing.assert_close(list(plain.values()), list(other.values()), rtol=0, atol=2e-4)


def test_an_unchecked_architecture_trains_on_its_own_loss_and_refuses_the_terms(make):
    def unchecked(model):
        return causal_model("starcoder2", model.config.vocab_size)

    trainer = make("qwen3", wrap=unchecked, label_smoothing_factor=0.1)
    inputs = first_batch(trainer)
    expected = plain_synthetic_loss(trainer.model, None, trainer.data_module.family, prepared(trainer, inputs), 0, 0.1)
    torch.testing.assert_close(trainer.compute_loss(trainer.model, inputs), expected)
    with pytest.raises(UsageError, match=r"ot_weight.*starcoder2"):
        make("qwen3", wrap=unchecked, ot_weight=1)


def prepared(trainer, inputs):
    return trainer.data_module.prepare_step([inputs], trainer.accelerator)[0][BATCH_KEY]


@pytest.mark.parametrize(("name", "tokenised"), [("llama", False), ("qwen3", False), ("gemma2", True)])
def test_predict_gives_the_translations_alone_and_the_models_own_loss(make, name, tokenised, corpus):
    trainer = make(name, tokenised, predict_with_generate=True, generation_max_length=7, per_device_eval_batch_size=12)
    family, model = trainer.data_module.family, trainer.model
    asked = [one for x, y, s, t in pairs(corpus, 3) for one in [(x, y, s, t), (y, x, t, s)][: 2 - tokenised]]
    output = trainer.predict(trainer.train_dataset)
    labels = np.where(output.label_ids == -100, family.pad_id, output.label_ids)
    total, tokens = 0, 0
    for (x, y, source, target), prediction, label in zip(asked, output.predictions, labels, strict=True):
        assert family.text_tokenizer.detokenize(label.tolist()) == y
        ids = torch.tensor([stock_ids(family.tokenizer, x, source, target)])
        alone = model.generate(ids, do_sample=False, max_new_tokens=6, eos_token_id=family.template.end_ids([1]))
        assert family.text_tokenizer.detokenize(prediction.tolist()) == family.text_tokenizer.detokenize(
            alone[0, ids.size(1) :].tolist()
        )
        row = family.template.stock_row(
            *family.text_tokenizer.sentences([x], source), *family.text_tokenizer.sentences([y], target)
        )
        count = sum(label != -100 for label in row["labels"])
        total += count * model(**{key: torch.tensor([ids]) for key, ids in row.items()}).loss.item()
        tokens += count
    assert output.metrics["test_loss"] == pytest.approx(total / tokens, rel=1e-4)
    assert model.generation_config.do_sample and family.tokenizer.pad_token == (None if name == "llama" else "<pad>")


PROMPT = "Say it in {target_language}, {{please}}:\n{text}"
SCORED = [
    "data.validation=[{files: {en: valid.en, de: valid.de}, lines: ':2'}]",
    "data.test=[{files: {en: test.en, de: test.de, fr: test.fr}, lines: ':3'}]",
    "evaluation.baseline=true",
    "training.eval_strategy=steps",
    "training.eval_steps=4",
]


def test_the_commands_work_and_the_card_shows_the_exact_prompt(checkpoint, recipe, command, tmp_path, monkeypatch):
    start = checkpoint("gemma2")
    monkeypatch.chdir(tmp_path)
    settings = [*fine_tuning(start), f"model.prompt={json.dumps(PROMPT)}", "model.lora={r: 2}", *SCORED]
    assert "Say▁it▁in" in command("inspect", recipe, *settings).out.replace(" ", "")
    command("train", recipe, *settings, *ALL_TERMS, "training.learning_rate=0.01")
    assert history_of("run")[-1]["eval_loss"] > 0 and results_of("run")["representations"]["sentences"] == 3
    assert weights("run").keys() == weights(start).keys()
    assert type(AutoModelForCausalLM.from_pretrained("run")) is type(load(start)[0])

    card, printed = (tmp_path / "run" / "README.md").read_text(encoding="utf-8"), []
    assert "Say it in French, {please}:\\n" in card
    plain = next(code for code in re.findall(r"```python\n(.*?)```", card, re.S) if ".generate(" in code)
    exec(plain.replace("max_new_tokens=128", "max_new_tokens=4"), {"print": printed.append})
    (ours,) = Translator("run").translate_checked([EXAMPLE_TEXT], "de", "fr", via=(), retries=False, max_new_tokens=4)
    assert [text.split() for text in printed] == [ours.text.split()]

    # The run keeps its prompt, and the checkpoint is asked in the recipe's.
    command("evaluate", "run", recipe, *SCORED[:2], "--output-dir", "again")
    assert results_of("again")["directions"] == results_of("run")["directions"]
    for folder, given in (("asked", settings[:3]), ("default", [])):
        command("evaluate", start, recipe, *given, SCORED[1], "--output-dir", folder)
    asked, default, baseline = (
        lines_of(f"{folder}/translations/test/en-de.txt") for folder in ("asked", "default", "run/baseline")
    )
    assert asked == baseline != default
    assert "zero-shot" in command("compare", "asked", "run").out


def test_a_resumed_run_with_a_new_language_equals_an_unbroken_one(checkpoint, corpus, recipe, command, tmp_path):
    settings = [*fine_tuning(checkpoint("qwen2")), "model.lora={r: 2}", "training.save_steps=2", *ALL_TERMS]
    settings += ["data.train.1.files={en: train.en-fr.en, cni: train.en-fr.fr}", "model.new_languages={cni: {}}"]
    command("train", recipe, *settings)
    again = [f"training.resume_from_checkpoint={tmp_path}/run/checkpoint-2", f"training.output_dir={tmp_path}/again"]
    command("train", recipe, *settings, *again)
    assert_same_weights(tmp_path / "run", tmp_path / "again")
    assert "to Asháninka" in (tmp_path / "run" / "README.md").read_text(encoding="utf-8")
