"""Validating a recipe's run by translating."""

from collections.abc import Sequence

import torch
from accelerate import Accelerator
from transformers import PreTrainedModel

from hf_zeroshot.data.collation import collate
from hf_zeroshot.decoding.engines.model import ModelEngine
from hf_zeroshot.decoding.text_translator import TextTranslator
from hf_zeroshot.evaluation.measures.on_target import LanguageJudge
from hf_zeroshot.evaluation.measures.scores import HEADLINE, corpus_scores
from hf_zeroshot.evaluation.outputs import Output, translate_outputs
from hf_zeroshot.evaluation.records import score_of
from hf_zeroshot.evaluation.results import MEASURES, mean_of, score_outputs, summarise
from hf_zeroshot.losses import objective
from hf_zeroshot.losses.step import Step
from hf_zeroshot.models.backbone import backbone_of
from hf_zeroshot.models.family import Example, Family
from hf_zeroshot.runtime.errors import UsageError

_LOSS_BATCH_ROWS = 32


class Validation:
    """The trainer takes it as its `eval_dataset`."""

    def __init__(self, outputs: Sequence[Output], judge: LanguageJudge, family: Family) -> None:
        self._outputs = outputs
        self._judge = judge
        self._family = family

    def __len__(self) -> int:
        return sum(len(output.test_set.sources) for output in self._outputs)

    def refuse_unknown_metric(self, wanted: str | None) -> None:
        scored = {output.kind for output in self._outputs if output.test_set.references}
        known = ["loss", HEADLINE.name, *(f"{kind}_{measure}" for kind in sorted(scored) for measure in MEASURES)]
        known += [f"{output.kind}_on_target" for output in self._outputs]
        if wanted and wanted.removeprefix("eval_") not in known:
            raise UsageError(
                f"training.metric_for_best_model is '{wanted}'. Choose one of: {', '.join(dict.fromkeys(known))}."
            )
        references = [output for output in self._outputs if output.test_set.references]
        if wanted and wanted.endswith(HEADLINE.name) and all(map(_has_no_headline_score, references)):
            raise UsageError(
                f"training.metric_for_best_model is '{wanted}', but the validation text is too short for that score. "
                "Choose supervised_chrf or loss."
            )

    def scores(self, model: PreTrainedModel, accelerator: Accelerator) -> dict[str, float]:
        """Greedily, to keep it quick. Every process must call it."""
        translator = TextTranslator(ModelEngine(model.eval(), self._family))
        with accelerator.autocast():
            translate_outputs(self._outputs, lambda *request: translator.translate(*request, beams=1))
            loss = self._loss(model, accelerator)
        rows = score_outputs(self._outputs, self._judge)
        scores = {f"{kind}_{name}": value for kind, means in summarise(rows).items() for name, value in means.items()}
        scores |= {HEADLINE.name: mean_of(score_of(row, HEADLINE.name) for row in rows), "loss": loss}
        return {name: value for name, value in scores.items() if value is not None}

    @torch.no_grad()
    def _loss(self, model: PreTrainedModel, accelerator: Accelerator) -> float | None:
        family, examples = self._family, []
        for pairs in (output.test_set for output in self._outputs if output.test_set.references):
            sides = map(family.sentences, (pairs.sources, pairs.references), pairs.direction)
            examples += [e for e in map(Example, *sides) if family.framed_length(e) <= family.max_positions]
        examples.sort(key=lambda example: len(example.y.as_target))
        examples = examples[accelerator.process_index :: accelerator.num_processes]
        totals = torch.zeros(2, device=accelerator.device)
        for start in range(0, len(examples), _LOSS_BATCH_ROWS):
            batch = collate(family, examples[start : start + _LOSS_BATCH_ROWS]).to(accelerator.device)
            totals[0] += objective.cross_entropy(Step(backbone_of(model, family=family), family, batch), smoothing=0.0)
            totals[1] += batch.tokens
        loss, tokens = accelerator.reduce(totals, "sum").tolist()
        return loss / tokens if tokens else None


def _has_no_headline_score(output: Output) -> bool:
    pairs = output.test_set
    return corpus_scores(pairs.references, pairs.references, pairs.direction[1])[HEADLINE.name] is None
