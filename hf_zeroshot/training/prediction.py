"""`evaluate` and `predict`, with each row decoded into its own language."""

import copy
from typing import Any

from hf_zeroshot.data.collation import row_direction, tokenised_rows
from hf_zeroshot.decoding.engine import resolved_config
from hf_zeroshot.losses.step import IGNORED_LABEL
from hf_zeroshot.training.feeding import FeedingTrainer

_OUR_KEYS = ("examples", "label_positions", "languages", "share", "kind")


def model_inputs(batch: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in batch.items() if key not in _OUR_KEYS}


class PredictingTrainer(FeedingTrainer):
    compute_metrics: Any
    _predicting = False

    def _with_decoder_inputs(self, batch: dict[str, Any]) -> dict[str, Any]:
        if "decoder_input_ids" in batch or "labels" not in batch:
            return batch
        model, labels = self._base_model, batch["labels"]
        if hasattr(model, "prepare_decoder_input_ids_from_labels"):
            return {**batch, "decoder_input_ids": model.prepare_decoder_input_ids_from_labels(labels)}
        shifted = labels.roll(1, 1)
        shifted[:, 0] = model.config.decoder_start_token_id
        return {**batch, "decoder_input_ids": shifted.masked_fill(shifted == IGNORED_LABEL, model.config.pad_token_id)}

    def prediction_step(
        self, model: Any, inputs: dict[str, Any], prediction_loss_only: bool, ignore_keys: Any = None, **generation: Any
    ) -> Any:
        base, family = self._base_model, self._family
        generation = dict(generation or getattr(self, "_gen_kwargs", {}))
        if self.args.predict_with_generate and not prediction_loss_only and family is not None:
            targets = [row_direction(family, row)[1] for row in tokenised_rows(inputs, family.pad_id)]
            if all(targets):
                generation |= family.prompt_arguments(targets, self.args.device)
            if not (generation.get("max_length") or generation.get("max_new_tokens")):
                generation["max_length"] = resolved_config(base.generation_config, family, {}).max_length
        # The stock step writes its own defaults into the config, which would then be saved.
        saved, base.generation_config = base.generation_config, copy.deepcopy(base.generation_config)
        self._predicting = True
        try:
            inputs = model_inputs(self._with_decoder_inputs(inputs))
            return super().prediction_step(model, inputs, prediction_loss_only, ignore_keys, **generation)
        finally:
            base.generation_config, self._predicting = saved, False

    def evaluation_loop(self, *arguments: Any, **keywords: Any) -> Any:
        """Generated batches are padded to one length with -100, which no tokenizer can decode."""
        users_metrics = self.compute_metrics
        pad_id = self._base_model.config.pad_token_id

        def decodable(predictions: Any) -> Any:
            if self.args.predict_with_generate and hasattr(predictions, "shape"):
                predictions[predictions == IGNORED_LABEL] = pad_id
            return predictions

        def metrics(prediction: Any, **options: Any) -> Any:
            decodable(prediction.predictions)
            return users_metrics(prediction, **options)

        self.compute_metrics = users_metrics and metrics
        try:
            output = super().evaluation_loop(*arguments, **keywords)
        finally:
            self.compute_metrics = users_metrics
        decodable(output.predictions)
        return output
