"""The one loop that batches sentences, generates their translations and survives a lack of memory."""

import copy
from collections.abc import Sequence
from dataclasses import replace
from typing import Protocol

import torch
from transformers import GenerationConfig

from hf_zeroshot.common.devices import release_memory
from hf_zeroshot.common.errors import RunError, UsageError, is_out_of_memory
from hf_zeroshot.decoding.hypotheses import (
    EarlyStop,
    Hypothesis,
    Request,
    check_first_tokens,
    forbidden_sequences,
    id_list,
)
from hf_zeroshot.decoding.search import Search
from hf_zeroshot.models.family import Family
from hf_zeroshot.models.tokenizer import Sentence


class Engine(Protocol):
    """Turns source ids into target ids. Call it through `generate`."""

    family: Family

    @property
    def generation_config(self) -> GenerationConfig: ...

    @property
    def device(self) -> torch.device: ...

    def batch_size(self, longest: Request, config: GenerationConfig) -> int:
        """Returns how many sentences up to this one's length suit one batch, given the memory that is free now."""

    def decode(
        self, requests: Sequence[Request], target: str, config: GenerationConfig, n_best: int
    ) -> list[list[Hypothesis]]:
        """Returns up to `n_best` hypotheses for each request of one batch, the best first."""


def generate(
    engine: Engine,
    sentences: Sequence[Sentence],
    target: str,
    config: GenerationConfig,
    *,
    n_best: int = 1,
    batch_size: int | None = None,
    stop_early: bool = True,
) -> list[list[Hypothesis]]:
    """Translates sentences in batches of like length, and halves a batch that runs out of memory.

    Args:
        engine: The model.
        sentences: The sources, in any number.
        target: The language wanted.
        config: From `resolved_config`.
        n_best: How many hypotheses to return for each sentence. The search gets at least as many beams; with
            `do_sample`, they are so many samples.
        batch_size: The number of sentences in a batch. By default it follows from the free memory.
        stop_early: Whether to stop an output as soon as it loops or grows far longer than its source.

    Returns:
        For each sentence, in order, at least one hypothesis and at most `n_best`, the best first. One that the model
        ended has the family's `eos_id` last.
    """
    if batch_size is not None and batch_size < 1:
        raise UsageError("The batch size must be at least 1.")
    family = engine.family
    check_first_tokens(config, family, target)
    samples, n_best = (n_best, 1) if config.do_sample else (1, n_best)
    config = copy.copy(config)
    config.num_beams = max(config.num_beams, n_best)
    least_tokens = max(config.min_length or 0, config.min_new_tokens or 0)
    requests = [
        Request(x, family.template.encoder_input(x, target), EarlyStop(family, x, least_tokens) if stop_early else None)
        for x in sentences
    ]
    # The longest come first, so that a lack of memory shows at once.
    waiting = sorted(list(range(len(requests))) * samples, key=lambda index: -len(requests[index].input_ids))
    outputs: list[list[Hypothesis]] = [[] for _ in requests]
    start, fraction = 0, 1.0
    while start < len(waiting):
        planned = batch_size or engine.batch_size(requests[waiting[start]], config)
        batch = waiting[start : start + max(1, round(planned * fraction))]
        decoded = _decode_if_it_fits(engine, [requests[index] for index in batch], target, config, n_best)
        if decoded is None:
            release_memory(engine.device)
            fraction = len(batch) // 2 / planned
            continue
        for index, hypotheses in zip(batch, decoded, strict=True):
            outputs[index] += hypotheses
        start += len(batch)
    if samples > 1:
        outputs = [sorted(drawn, key=lambda hypothesis: -hypothesis.log_probability) for drawn in outputs]
    end_ids = set(family.template.end_ids(id_list(config.eos_token_id)))
    return [
        [
            replace(one, ids=family.template.ended(one.ids)) if end_ids.intersection(one.ids[-1:]) else one
            for one in hypotheses
        ]
        for hypotheses in outputs
    ]


def _decode_if_it_fits(
    engine: Engine, requests: Sequence[Request], target: str, config: GenerationConfig, n_best: int
) -> list[list[Hypothesis]] | None:
    """Returns None after running out of memory, by when the error has let go of the batch's tensors."""
    try:
        return engine.decode(requests, target, config, n_best)
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        if len(requests) > 1:
            return None
        fewer_beams = f"use fewer beams than {config.num_beams}, " * (config.num_beams > 1)
        raise RunError(
            f"Out of memory on {engine.device}: even one sentence of {len(requests[0].input_ids)} tokens does not fit "
            f"beside the model. Close other programs that use that memory, {fewer_beams}translate with --dtype "
            "bfloat16, or use a smaller model, such as one with a trimmed vocabulary."
        ) from error


def search_settings(family: Family, target: str, config: GenerationConfig, n_best: int) -> Search:
    """Returns what a generation config means for a plain greedy or beam search into this language."""
    return Search(
        max_length=config.max_length,
        prompt_length=len(family.template.prompt(target)),
        end_ids=frozenset(family.template.end_ids(id_list(config.eos_token_id))),
        beams=config.num_beams,
        n_best=n_best,
        length_penalty=config.length_penalty,
        early_stopping=config.early_stopping or False,
        banned=[word[0] for word in forbidden_sequences(config) if len(word) == 1],
        forced_last=next(iter(id_list(config.forced_eos_token_id)), None),
        renormalizes=config.renormalize_logits is True,
        language_contrast=config.language_contrast,
    )
