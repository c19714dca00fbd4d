"""The engine for a CTranslate2 export."""

import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from transformers import GenerationConfig

from hf_zeroshot.common.devices import inference_dtype
from hf_zeroshot.common.errors import UsageError, require_extra
from hf_zeroshot.decoding.batching import search_settings
from hf_zeroshot.decoding.hypotheses import (
    Hypothesis,
    Request,
    forbidden_sequences,
    id_list,
    unusual_settings,
    usual_output_tokens,
)
from hf_zeroshot.decoding.search import Search
from hf_zeroshot.models.family import Family
from hf_zeroshot.models.folders import opening
from hf_zeroshot.models.loading import local_folder
from hf_zeroshot.models.memory import decoding_batch_size

# Source tokens times beams in one worker's batch.
_CPU_BATCH_TOKENS = 4000
# Several batches wait for each worker, so that none stands idle for long while the last one finishes.
_BATCHES_PER_WORKER = 8
_MOST_TOKENS_PER_CHARACTER = 1.5
_PASSED_ON = ("no_repeat_ngram_size", "repetition_penalty")


class CTranslate2Engine:
    """Generates with an export, on a CUDA GPU or else on all of the CPU's cores.

    Args:
        name: The export's folder or Hub id.
        family: The family of the model that it came from.
        device: Where to run. CTranslate2 can't use Apple's GPU, so that means the CPU.
        dtype: The precision to compute in. By default it is the one that the export was saved in.
    """

    def __init__(
        self, name: str | Path, family: Family, device: torch.device, dtype: str | torch.dtype | None = None
    ) -> None:
        require_extra("ctranslate2", "A CTranslate2 export")
        self.family = family
        self.device = device if device.type == "cuda" else torch.device("cpu")
        self._folder = local_folder(name)
        self._compute_type = "default"
        if dtype not in (None, "auto"):
            self._compute_type = str(inference_dtype(device, None, dtype)).removeprefix("torch.")
        self._threads = 1 if device.type == "cuda" else torch.get_num_threads()
        self._runtimes: dict[int, Any] = {}
        with opening(self._folder):
            self.generation_config = GenerationConfig.from_pretrained(str(self._folder))
        self._runtime(workers=1)
        known = {row: token for token, row in family.text_tokenizer.vocabulary().items()}
        self._tokens = [known.get(row, f"<unused {row}>") for row in range(family.vocabulary_size)]
        self._ids = {token: row for row, token in enumerate(self._tokens)}

    def _runtime(self, workers: int) -> Any:
        """Returns the model with the threads divided among so many workers, loading it on first use."""
        import ctranslate2

        if workers not in self._runtimes:
            if self._compute_type not in ("default", *ctranslate2.get_supported_compute_types(self.device.type)):
                raise UsageError(f"CTranslate2 can't compute in {self._compute_type} here. Leave the dtype out.")
            torch_threads = torch.get_num_threads()
            runtime = ctranslate2.Translator if self.family.config.is_encoder_decoder else ctranslate2.Generator
            with opening(self._folder):
                self._runtimes[workers] = runtime(
                    str(self._folder),
                    device=self.device.type,
                    device_index=self.device.index or 0,
                    compute_type=self._compute_type,
                    inter_threads=workers,
                    intra_threads=self._threads // workers,
                )
            # CTranslate2 has set the OpenMP thread count that torch shares with it.
            torch.set_num_threads(torch_threads)
        return self._runtimes[workers]

    def batch_size(self, longest: Request, config: GenerationConfig) -> int:
        batches = self._threads * _BATCHES_PER_WORKER if self._threads > 1 else 1
        return batches * self._worker_batch_size(longest, config)

    def _worker_batch_size(self, longest: Request, config: GenerationConfig) -> int:
        source, beams = len(longest.input_ids), config.num_beams
        output = min(config.max_length, usual_output_tokens(len(longest.sentence.as_source)))
        fitting = decoding_batch_size(
            self.family.config, self.device, torch.float32, source, output, beams, workers=self._threads
        )
        return fitting if self.device.type == "cuda" else max(1, min(fitting, _CPU_BATCH_TOKENS // (source * beams)))

    def decode(
        self, requests: Sequence[Request], target: str, config: GenerationConfig, n_best: int
    ) -> list[list[Hypothesis]]:
        family, settings = self.family, search_settings(self.family, target, config, n_best)
        options = self._options(config, settings)
        prompt, size = family.template.prompt(target), self._worker_batch_size(requests[0], config)
        # A batch for each thread beats sharing every product among the threads, once there are batches enough.
        workers = self._threads if len(requests) >= self._threads * min(size, 8) else 1
        size = min(size, math.ceil(len(requests) / workers))
        # In a batch of unequal prompts, CTranslate2 would count the rest of the longer ones as output.
        groups: dict[int, list[int]] = {}
        for index, request in enumerate(requests):
            groups.setdefault(0 if family.config.is_encoder_decoder else len(request.input_ids), []).append(index)
        pending: dict[int, Any] = {}
        for group in groups.values():
            for start in range(0, len(group), size):
                batch = group[start : start + size]
                started = self._start(self._runtime(workers), [requests[n] for n in batch], prompt, settings, options)
                pending.update(zip(batch, started, strict=True))
        return [self._hypotheses(pending[index].result(), request, settings) for index, request in enumerate(requests)]

    def _options(self, config: GenerationConfig, settings: Search) -> dict[str, object]:
        refused = [key for key in unusual_settings(config, self.family) if key not in _PASSED_ON]
        refused += ["language_contrast"] * bool(config.language_contrast)
        refused += ["early_stopping='never'"] * (config.early_stopping == "never" and config.num_beams > 1)
        refused += ["forced_eos_token_id"] * (id_list(config.forced_eos_token_id) not in ([], [self.family.eos_id]))
        if refused:
            raise UsageError(
                f"A CTranslate2 export can't decode with {', '.join(dict.fromkeys(refused))}. Use the original model."
            )
        return {
            "beam_size": settings.beams,
            "num_hypotheses": settings.n_best,
            "length_penalty": settings.length_penalty,
            "suppress_sequences": [self._spelt(word) for word in forbidden_sequences(config)] or None,
            "end_token": sorted(settings.end_ids),
            "return_end_token": True,
            "return_scores": True,
            "asynchronous": True,
            **{key: getattr(config, key) for key in _PASSED_ON if getattr(config, key)},
        }

    def _spelt(self, ids: Sequence[int]) -> list[str]:
        return [self._tokens[token] for token in ids]

    def _start(
        self, runtime: Any, requests: list[Request], prompt: list[int], settings: Search, options: dict[str, object]
    ) -> list[Any]:
        """Queues one batch, and returns its future results."""
        family = self.family
        longest = min(settings.max_length, family.template.output_room(len(requests[0].input_ids)))
        longest -= settings.forced_last is not None
        stops = [request.early_stop for request in requests if request.early_stop]
        if stops and settings.beams == 1:
            options = {**options, "callback": _stopping(requests, len(prompt) - 1)}
        elif stops:
            # Its beam search can't be stopped from outside.
            most_tokens = _MOST_TOKENS_PER_CHARACTER * max(stop.most_characters for stop in stops)
            longest = min(longest, len(prompt) + int(most_tokens))
        if not family.config.is_encoder_decoder:
            prompts = [self._spelt(request.input_ids + prompt) for request in requests]
            return runtime.generate_batch(
                prompts, max_length=max(1, longest - 1), include_prompt_in_result=False, **options
            )
        # The export starts the decoder by itself, except where the tag is the start token.
        prefix = prompt if family.template.fixed_start_id is None else prompt[1:]
        return runtime.translate_batch(
            [self._spelt(request.input_ids) for request in requests],
            target_prefix=[self._spelt(prefix)] * len(requests) if prefix else None,
            max_input_length=0,
            min_decoding_length=0,
            max_decoding_length=max(len(prompt), longest - 1),
            **options,
        )

    def _hypotheses(self, result: Any, request: Request, settings: Search) -> list[Hypothesis]:
        if self.family.config.is_encoder_decoder:
            outputs = [[self._ids[token] for token in tokens] for tokens in result.hypotheses]
        else:
            outputs = result.sequences_ids
        forced = [] if settings.forced_last is None else [settings.forced_last]
        room = max(0, settings.max_length - settings.prompt_length - len(forced))
        hypotheses = []
        for output, score in zip(outputs, result.scores, strict=True):
            ids = output[settings.prompt_length - 1 :][:room]
            mean = score * len(output) ** settings.length_penalty / max(1, len(ids))
            if settings.end_ids.intersection(ids[-1:]):
                hypotheses.append(Hypothesis(ids, mean))
                continue
            ids, reason = request.early_stop.cut(ids) if request.early_stop else (ids, None)
            hypotheses.append(Hypothesis(ids if reason else ids + forced, mean, reason or "limit"))
        return hypotheses


def _stopping(requests: Sequence[Request], forced_tokens: int) -> Callable[[Any], bool]:
    """Returns a callback for each token of CTranslate2's greedy search, which stops a row by returning True."""
    outputs: list[list[int]] = [[] for _ in requests]

    def should_stop(step: Any) -> bool:
        row = step.batch_id
        outputs[row].append(step.token_id)
        early_stop = requests[row].early_stop
        if early_stop is None or not early_stop.is_due(len(outputs[row]) - forced_tokens):
            return False
        return early_stop.reason(outputs[row][forced_tokens:]) is not None

    return should_stop
