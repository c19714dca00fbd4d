"""What tests of the trainer share."""

import pytest
import torch
from datasets import Dataset
from transformers import DataCollatorForSeq2Seq, Seq2SeqTrainer, Seq2SeqTrainingArguments

from hf_zeroshot import ZeroShotTrainer, ZeroShotTrainingArguments
from tests.recipes import lines_of
from tests.tiny_models import load, stock_row

QUIET = {"disable_tqdm": True, "save_strategy": "no", "use_cpu": True, "logging_steps": 1}


SGD = {"optim": "sgd", "learning_rate": 0.1, "max_grad_norm": 0}


TERMS = {
    "ot_weight": 0.3,
    "ot_relative_weight": 0.5,
    "agreement_weight": 0.2,
    "sra_weight": 1.0,
    "cl_weight": 0.7,
    "crossconst_weight": 0.25,
}


def pairs(corpus, count=6):
    return [
        (x, y, "en", other)
        for other in ("de", "fr")
        for x, y in list(zip(*(lines_of(corpus / f"train.en-{other}.{side}") for side in ("en", other)), strict=True))[
            :count
        ]
    ]


def trained_weights(trainer):
    trainer.train()
    return trainer.model.state_dict()


def gradients(loss, model):
    return torch.autograd.grad(
        loss, [weight for weight in model.parameters() if weight.requires_grad], materialize_grads=True
    )


@pytest.fixture
def make(checkpoint, corpus, tmp_path):
    """A trainer on a family's stand-in, with text or with rows tokenised in the usual way."""

    def build(
        family="nllb",
        tokenised=False,
        stock=False,
        config=None,
        rows=None,
        wrap=lambda model: model,
        extra=None,
        **settings,
    ):
        model, tokenizer = load(checkpoint(family))
        if config:
            model = type(model).from_pretrained(checkpoint(family), **config)
        if rows is None and tokenised:
            rows = [stock_row(family, tokenizer, *pair) for pair in pairs(corpus)]
        elif rows is None:
            rows = [{"translation": {source: x, target: y}} for x, y, source, target in pairs(corpus)]
        arguments, trainer = (
            (Seq2SeqTrainingArguments, Seq2SeqTrainer) if stock else (ZeroShotTrainingArguments, ZeroShotTrainer)
        )
        return trainer(
            model=wrap(model),
            args=arguments(**{"output_dir": str(tmp_path / "out"), "max_steps": 2, **QUIET, **settings}),
            processing_class=tokenizer,
            train_dataset=Dataset.from_list(rows),
            data_collator=DataCollatorForSeq2Seq(tokenizer, model) if tokenised else None,
            **(extra or {}),
        )

    return build
