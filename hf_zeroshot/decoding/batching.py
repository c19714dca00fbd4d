"""The one loop that batches sentences, generates their translations and survives a lack of memory."""

import copy
import gc
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Protocol

from hf_zeroshot.common.errors import RunError, UsageError, is_out_of_memory
from hf_zeroshot.decoding.hypotheses import Generation, Hypothesis, Request, id_list
from hf_zeroshot.models.family import Family
from hf_zeroshot.models.tokenizer import Sentence


class Engine(Protocol):
    """Turns source ids into target ids. Call it through `generate`."""

    family: Family

    @property
    def generation_config(self) -> Generation: ...

    @property
    def device(self) -> Any: ...

    def batch_size(self, longest: Request, config: Generation) -> int:
        """Returns how many sentences up to this one's length suit one batch, given the memory that is free now."""

    def decode(self, requests: Sequence[Request], target: str, config: Generation) -> list[Hypothesis]:
        """Returns the best hypothesis for each request of one batch, in which the longest come first."""


def generate(
    engine: Engine,
    sentences: Sequence[Sentence],
    target: str,
    config: Generation,
    *,
    batch_size: int | None = None,
    stop_early: bool = True,
) -> list[Hypothesis]:
    """Translates sentences in batches of like length, and halves a batch that runs out of memory.

    Args:
        engine: The model.
        sentences: The sources, in any number.
        target: The language wanted.
        config: From `resolved_config`.
        batch_size: The number of sentences in a batch. By default it follows from the free memory.
        stop_early: Whether to stop an output as soon as it loops or grows far longer than its source.

    Returns:
        The best hypothesis for each sentence, in order. One that the model ended has the family's `eos_id` last.
    """
    if batch_size is not None and batch_size < 1:
        raise UsageError("The batch size must be at least 1.")
    family = engine.family
    least_tokens = max(config.min_length or 0, config.min_new_tokens or 0) if stop_early else math.inf
    requests = [Request(family, sentence, target, least_tokens) for sentence in sentences]
    groups: dict[tuple[tuple[int, ...], int], list[int]] = {}
    # The longest come first, so that a lack of memory shows at once.
    for index in sorted(range(len(requests)), key=lambda index: -len(requests[index].input_ids)):
        # Where a source takes positions from its translation, its limit must not depend on the rest of the batch.
        limit = min(config.max_length, family.template.output_room(len(requests[index].input_ids)))
        groups.setdefault((family.foreign_tokens(target, sentences[index].as_source), limit), []).append(index)
    outputs: dict[int, Hypothesis] = {}
    for (foreign, limit), indices in groups.items():
        own = copy.copy(config)
        own.max_length = limit
        # Letters that were added for another language would otherwise turn up in this one.
        own.suppress_tokens = [*id_list(config.suppress_tokens), *foreign] if foreign else config.suppress_tokens
        decoded = _in_batches(engine, [requests[index] for index in indices], target, own, batch_size)
        outputs.update(zip(indices, decoded, strict=True))
    end_ids = set(family.template.end_ids(id_list(config.eos_token_id)))
    return [
        replace(one, ids=family.template.ended(one.ids)) if end_ids.intersection(one.ids[-1:]) else one
        for _, one in sorted(outputs.items())
    ]


def _in_batches(
    engine: Engine, requests: Sequence[Request], target: str, config: Generation, batch_size: int | None
) -> list[Hypothesis]:
    outputs: list[Hypothesis] = []
    fraction = 1.0
    while (start := len(outputs)) < len(requests):
        planned = batch_size or engine.batch_size(requests[start], config)
        batch = requests[start : start + max(1, round(planned * fraction))]
        try:
            outputs += engine.decode(batch, target, config)
            continue
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            if len(batch) == 1:
                fewer_beams = f"use fewer beams than {config.num_beams}, " if config.num_beams > 1 else ""
                raise RunError(
                    f"Out of memory on {engine.device}: even one sentence of {len(batch[0].input_ids)} tokens does "
                    f"not fit beside the model. Close other programs that use that memory, {fewer_beams}translate "
                    "with --dtype bfloat16, or use a smaller model, such as one with a trimmed vocabulary."
                ) from error
        # Only here has the error let go of the batch's tensors.
        gc.collect()
        fraction = len(batch) // 2 / planned
    return outputs
