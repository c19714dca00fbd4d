"""Says which of a recipe's settings decide the weights, and which stock ones do nothing in a recipe."""

import re
from collections.abc import Iterator

from hf_zeroshot.recipe.schema import Recipe

_LEAVE_WEIGHTS_ALONE = re.compile(
    r"(name|format|data\.workers|data\.\w+\.\d+\.verify)$|evaluation\.(?!validation_sentences)"
    r"|training\.(output_dir|run_name|project|resume_|hub_|push_to_hub|log|report_to|trackio_|disable_tqdm|ddp_timeout)"
)
# These leave the weights alone too, unless the run averages its checkpoints or ends with the best of them.
_SAVING_AND_VALIDATING = re.compile(r"training\.(save_|eval_)|decoding\.|evaluation\.validation_sentences")

_GENERATION = "Validation always translates, with the recipe's `decoding`."
_VALIDATION = "A recipe validates with its own loop, which sizes its batches by itself."
_BATCHES = "A recipe makes its own batches, of sentences of similar length."
KEYS_WITHOUT_EFFECT = {
    **dict.fromkeys(("do_train", "do_eval", "do_predict"), "`train` always trains, and scores what data there is."),
    **dict.fromkeys(("predict_with_generate", "generation_max_length", "generation_num_beams"), _GENERATION),
    **dict.fromkeys(("per_device_eval_batch_size", "eval_accumulation_steps", "eval_do_concat_batches"), _VALIDATION),
    **dict.fromkeys(("eval_use_gather_object", "batch_eval_metrics", "include_for_metrics"), _VALIDATION),
    **dict.fromkeys(("prediction_loss_only", "bf16_full_eval", "fp16_full_eval"), _VALIDATION),
    **dict.fromkeys(("sortish_sampler", "train_sampling_strategy", "length_column_name", "label_names"), _BATCHES),
    **dict.fromkeys(("remove_unused_columns", "ignore_data_skip", "dataloader_drop_last"), _BATCHES),
    **dict.fromkeys(("dataloader_num_workers", "dataloader_pin_memory", "dataloader_persistent_workers"), _BATCHES),
    **dict.fromkeys(("dataloader_prefetch_factor", "dataloader_multiprocessing_context"), _BATCHES),
    "dataloader_in_order": _BATCHES,
    **dict.fromkeys(("hub_strategy", "hub_always_push"), "Only the finished model is uploaded."),
    "average_tokens_across_devices": "The loss is always divided by the tokens of all processes.",
    "logging_nan_inf_filter": "A loss that is not finite always stops the run.",
    "verify_data": "To train on a corpus whatever it looks like, give its entry `verify: false`.",
    "use_cache": "Training never uses the cache, and decoding always does.",
}


def weight_settings(recipe: Recipe) -> dict[str, object]:
    """Returns each setting that can change the trained weights, by its dotted key, such as `data.train.0.weight`.

    A setting that is null is left out, since null stands for the default.
    """
    picks_checkpoints = recipe.training.get("average_checkpoints") or recipe.training.get("load_best_model_at_end")
    return {
        key: value
        for key, value in _flat(recipe.model_dump(mode="json"))
        if value is not None
        and not _LEAVE_WEIGHTS_ALONE.match(key)
        and (picks_checkpoints or not _SAVING_AND_VALIDATING.match(key))
    }


def _flat(value: object, path: str = "") -> Iterator[tuple[str, object]]:
    if isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _flat(item, f"{path}.{key}" if path else str(key))
    else:
        yield path, value
