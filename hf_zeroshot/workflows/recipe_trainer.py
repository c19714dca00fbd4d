"""The trainer as `train` uses it: it validates by translating, and respects frozen embedding rows."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from hf_zeroshot.data.collation import collate, framed_length
from hf_zeroshot.decoding.engine import ModelEngine
from hf_zeroshot.decoding.text import TextTranslator
from hf_zeroshot.errors import UsageError
from hf_zeroshot.evaluation.on_target import LanguageJudge
from hf_zeroshot.evaluation.outputs import Output, translate_outputs
from hf_zeroshot.evaluation.results import MEASURES, mean_of, score_outputs, summarise
from hf_zeroshot.losses import objective
from hf_zeroshot.losses.step import Step
from hf_zeroshot.models.extension import embedding_weights
from hf_zeroshot.models.family import Example, Family
from hf_zeroshot.models.freezing import clear_frozen_gradients
from hf_zeroshot.trainer import ZeroShotTrainer

_LOSS_BATCH_ROWS = 32


class RecipeTrainer(ZeroShotTrainer):
    _hints = False

    def __init__(
        self,
        *,
        family: Family,
        learning_rows: Tensor | None,
        validation: Sequence[Output],
        judge: LanguageJudge,
        **keywords: Any,
    ) -> None:
        self._required_family = family
        self._learning_rows = learning_rows
        self._validation = validation
        self._judge = judge
        super().__init__(processing_class=family.tokenizer, eval_dataset=validation or None, **keywords)
        self._refuse_unknown_metric()

    def _refuse_unknown_metric(self) -> None:
        scored = {output.kind for output in self._validation if output.test_set.references}
        known = ["loss", "bleu", *(f"{kind}_{measure}" for kind in sorted(scored) for measure in MEASURES)]
        known += [f"{output.kind}_on_target" for output in self._validation]
        wanted = self.args.metric_for_best_model
        if wanted and wanted.removeprefix("eval_") not in known:
            raise UsageError(
                f"training.metric_for_best_model is '{wanted}'. Choose one of: {', '.join(dict.fromkeys(known))}."
            )

    def training_step(self, model: Any, inputs: dict[str, Any], num_items_in_batch: Any = None) -> Tensor:
        loss = super().training_step(model, inputs, num_items_in_batch)
        if self._learning_rows is not None:
            clear_frozen_gradients(self._base_model, self._learning_rows)
        return loss

    def get_decay_parameter_names(self, model: Any) -> list[str]:
        names = super().get_decay_parameter_names(model)
        if self._learning_rows is None:
            return names
        # Decay would move the frozen rows too.
        partly_frozen = set(map(id, embedding_weights(self._base_model)))
        return [name for name in names if id(model.get_parameter(name)) not in partly_frozen]

    def evaluate(self, *_: Any, metric_key_prefix: str = "eval", **__: Any) -> dict[str, float]:
        """Greedily, to keep it quick."""
        model = self._decoding_model().eval()
        translator = TextTranslator(ModelEngine(model, self._required_family))
        with self.accelerator.autocast():
            translate_outputs(
                self._validation, lambda *request: translator.translate(*request, beams=1), progress=False
            )
            loss = self._validation_loss(model)
        rows = score_outputs(self._validation, self._judge, progress=False)
        scores = {f"{kind}_{name}": value for kind, own in summarise(rows).items() for name, value in own.items()}
        scores |= {"bleu": mean_of(row["bleu"] for row in rows), "loss": loss}
        metrics = {f"{metric_key_prefix}_{name}": value for name, value in scores.items() if value is not None}
        self.log(metrics)
        self.control: Any = self.callback_handler.on_evaluate(self.args, self.state, self.control, metrics)
        return metrics

    @torch.no_grad()
    def _validation_loss(self, model: Any) -> float | None:
        family, examples = self._required_family, []
        for own in (output.test_set for output in self._validation if output.test_set.references):
            sides = family.sentences(own.sources, own.direction[0]), family.sentences(own.references, own.direction[1])
            examples += [e for e in map(Example, *sides) if framed_length(family, e) <= family.max_positions]
        examples = sorted(examples, key=lambda e: len(e.y.as_target))[self.args.process_index :: self.args.world_size]
        totals = torch.zeros(2, device=self.args.device)
        for start in range(0, len(examples), _LOSS_BATCH_ROWS):
            batch = self._prepare_inputs(collate(family, examples[start : start + _LOSS_BATCH_ROWS]))
            step = Step(model, family, batch, (0, 0, 0), learns_from_h_y=False)
            totals[0] += objective.cross_entropy(step, smoothing=0.0)
            totals[1] += len(step.labels)
        loss, tokens = self.accelerator.reduce(totals, "sum").tolist()
        return loss / tokens if tokens else None
