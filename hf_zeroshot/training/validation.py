"""Validates a model by translating, and makes `evaluate` and `predict` decode each row into its own language."""

import copy
from collections.abc import Callable, Sequence
from functools import partial
from itertools import permutations
from typing import Any

import numpy as np
import torch
from accelerate import Accelerator
from torch import Tensor
from transformers import EvalPrediction, PreTrainedModel

from hf_zeroshot.common.changes import changed, evaluating
from hf_zeroshot.common.directions import Direction, languages_of, untrained_directions
from hf_zeroshot.common.errors import UsageError
from hf_zeroshot.data.batches import collate, model_inputs, row_direction, tokenised_rows
from hf_zeroshot.data.held_out import TestSet
from hf_zeroshot.data.training_data import repaired_rows
from hf_zeroshot.decoding.hypotheses import id_list, resolved_config
from hf_zeroshot.decoding.model_engine import ModelEngine
from hf_zeroshot.decoding.text_translator import TextTranslator
from hf_zeroshot.evaluation.measures import HEADLINE, LanguageJudge, corpus_scores
from hf_zeroshot.evaluation.results import (
    MEASURES,
    mean_of,
    plan_outputs,
    score_outputs,
    summarise,
    translate_outputs,
)
from hf_zeroshot.losses.objective import Step
from hf_zeroshot.models.backbones import IGNORED_LABEL, backbone_of
from hf_zeroshot.models.batch import Inputs
from hf_zeroshot.models.family import Family
from hf_zeroshot.training.batches import DataModule, Rows

ComputeMetrics = Callable[..., dict[str, float]]

_LOSS_BATCH_ROWS = 32
# These are also logged as means over every direction that has references.
_OVERALL = (HEADLINE.name, "chrf")


class Validation:
    """Translates validation text directly and scores each kind of direction. The trainer takes it as `eval_dataset`."""

    def __init__(
        self,
        test_sets: Sequence[TestSet],
        family: Family,
        trained: Sequence[Direction],
        wanted: Sequence[Direction],
        joined: Sequence[Direction],
        judge: LanguageJudge,
    ) -> None:
        """Validates on the test sets, and on the `wanted` directions for which they have only source text."""
        self._family, self._judge, known = family, judge, family.metadata
        planned = plan_outputs(test_sets, trained, wanted, joined, monolingual=known.monolingual, reads=known.reads)
        self._outputs = [
            each for each in planned if each.kind != "pivot" and family.languages.can_write(each.test_set.direction[1])
        ]

    @classmethod
    def of_text(cls, rows: Rows, data: DataModule) -> "Validation":
        """Validates on a script's text, in every direction of each row and every untrained one.

        A direction counts as trained if the model or the training text has it.
        """
        family, test_sets = data.family, dict[Direction, TestSet]()
        for texts in repaired_rows(row["translation"] for row in rows):
            for source, target in permutations(texts, 2):
                test_set = test_sets.setdefault((source, target), TestSet("validation", (source, target)))
                test_set.sources.append(texts[source])
                test_set.references.append(texts[target])
        trained = [*(data.corpus.directions if data.is_whole_text else ()), *data.metadata.directions]
        # The rows may spell a language otherwise than training did.
        spelling = {family.languages.code(code): code for code in languages_of(test_sets)}
        spelt = {code: spelling.get(family.languages.code(code), code) for code in languages_of(trained)}
        trained = list(dict.fromkeys((spelt[source], spelt[target]) for source, target in trained))
        judge = LanguageJudge(data.sampled_text if data.is_whole_text else dict)
        return cls(list(test_sets.values()), family, trained, untrained_directions(trained), [], judge)

    def __len__(self) -> int:
        return sum(len(output.test_set.sources) for output in self._outputs)

    def refuse_unknown_metric(self, wanted: str | None) -> None:
        """Stops before training at a `metric_for_best_model` that validation would never log."""
        scored = {output.kind for output in self._outputs if output.test_set.references}
        known = ["loss", *_OVERALL, *(f"{kind}_{measure}" for kind in sorted(scored) for measure in MEASURES)]
        known += [f"{output.kind}_on_target" for output in self._outputs]
        if wanted and wanted.removeprefix("eval_") not in known:
            raise UsageError(
                f"training.metric_for_best_model is '{wanted}'. Choose one of: {', '.join(dict.fromkeys(known))}."
            )
        sets = (output.test_set for output in self._outputs if output.test_set.references)
        perfect = (corpus_scores(each.references, each.references, each.direction[1]) for each in sets)
        if wanted and wanted.endswith(HEADLINE.name) and all(scores[HEADLINE.name] is None for scores in perfect):
            raise UsageError(
                f"training.metric_for_best_model is '{wanted}', but the validation text is too short for that score. "
                "Choose chrf or loss."
            )

    def scores(self, model: PreTrainedModel, accelerator: Accelerator, **generation: Any) -> dict[str, float]:
        """Translates, greedily unless `generation` says otherwise, and gives the means. Every process must call it."""
        translator = TextTranslator(ModelEngine(model, self._family))
        settings = {key: value for key, value in generation.items() if value is not None}
        translate = partial(translator.translate_checked, via=(), beams=settings.pop("num_beams", 1), **settings)
        with evaluating(model), accelerator.autocast():
            outputs = translate_outputs(self._outputs, translate)
            loss = self._loss(model, accelerator)
        rows = [text.row for text in score_outputs(outputs, self._judge)]
        scores = {f"{kind}_{name}": value for kind, means in summarise(rows).items() for name, value in means.items()}
        scores |= {name: mean_of(row.score(name) for row in rows) for name in _OVERALL} | {"loss": loss}
        return {name: value for name, value in scores.items() if value is not None}

    @torch.no_grad()
    def _loss(self, model: PreTrainedModel, accelerator: Accelerator) -> float | None:
        family, examples = self._family, []
        for pairs in (output.test_set for output in self._outputs if output.test_set.references):
            texts = list(zip(pairs.sources, pairs.references, strict=True))
            encoded = family.text_tokenizer.encode_pairs(texts, pairs.direction)
            examples += [each for each in encoded if family.template.framed_length(each) <= family.max_positions]
        examples.sort(key=lambda example: len(example.y.as_target))
        examples = examples[accelerator.process_index :: accelerator.num_processes]
        totals = torch.zeros(2, device=accelerator.device)
        for start in range(0, len(examples), _LOSS_BATCH_ROWS):
            batch = collate(family, examples[start : start + _LOSS_BATCH_ROWS]).to(accelerator.device)
            totals[0] += Step(backbone_of(model, family=family), family, batch).cross_entropy()
            totals[1] += batch.tokens
        loss, tokens = accelerator.reduce(totals, "sum").tolist()
        return loss / tokens if tokens else None


def generate(
    model: PreTrainedModel, family: Family | None, inputs: Inputs, asked: Inputs, stock_step: Callable[..., tuple]
) -> tuple[Tensor, Tensor | None]:
    """Translates a collator's batch through the stock prediction step, and returns the new ids and the labels."""
    backbone = backbone_of(model)
    stock = backbone.completed(model_inputs(inputs))
    # The stock step writes its own defaults into the config, which would then be saved.
    config = copy.deepcopy(model.generation_config)
    if family is not None:
        template = family.template
        template.adapt_generation(config)
        config.eos_token_id, config.max_length = template.end_ids(id_list(config.eos_token_id)), None
        targets = [row_direction(family, row)[1] for row in tokenised_rows(inputs, family.pad_id)]
        asked = asked | (template.prompt_arguments(targets, model.device) if all(targets) else {})
        # As a number of new tokens, since `generate` counts a decoder-only model's source in `max_length`.
        saved = resolved_config(model.generation_config, family, {})
        longest: Any = asked.pop("max_length", None) or saved.max_length
        if not asked.get("max_new_tokens"):
            asked["max_new_tokens"] = longest - (len(template.prompt(targets[0])) if all(targets) else 1)
    sources = backbone.generation_inputs(stock)
    with changed(model, generation_config=config):
        generated = stock_step(sources, False, **asked)[1]
    if not model.config.is_encoder_decoder:
        generated = generated[:, sources["input_ids"].size(1) :]
    return generated, backbone.split_inputs(stock)["labels"] if "labels" in stock else None


def make_decodable(predictions: object, pad_id: int) -> None:
    """Replaces the -100 that generated batches are padded with, which no tokenizer can decode."""
    if isinstance(predictions, np.ndarray | torch.Tensor):
        predictions[predictions == IGNORED_LABEL] = pad_id


def on_decodable(compute_metrics: ComputeMetrics, pad_id: int) -> ComputeMetrics:
    def metrics(prediction: EvalPrediction, **options: object) -> dict[str, float]:
        make_decodable(prediction.predictions, pad_id)
        return compute_metrics(prediction, **options)

    return metrics
