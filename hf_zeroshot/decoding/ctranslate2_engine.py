"""Generates with a CTranslate2 export, without importing torch or transformers."""

import logging
import math
import os
import re
import sys
from collections.abc import Sequence
from itertools import groupby
from typing import Any

import psutil

from hf_zeroshot.common.errors import UsageError, require_extra
from hf_zeroshot.decoding.exported import Export
from hf_zeroshot.decoding.hypotheses import (
    Generation,
    Hypothesis,
    Request,
    Search,
    forbidden_sequences,
    unusual_settings,
)
from hf_zeroshot.models.folders import opening

logger = logging.getLogger(__name__)

# Source tokens times beams in one worker's batch.
_CPU_BATCH_TOKENS = 4000
# Several batches wait for each worker, so that none stands idle for long while the last one finishes.
_BATCHES_PER_WORKER = 8
_MOST_BATCH_BYTES, _MOST_OF_FREE_MEMORY = 2 * 10**9, 0.6
_MOST_TOKENS_PER_CHARACTER = 1.5
_PASSED_ON = ("no_repeat_ngram_size", "repetition_penalty")
_DEVICE = re.compile(r"(cpu|mps|cuda)(?::(\d+))?")
_COMPUTE_TYPES = {"auto": "default", "fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}
_CUDA_ADVICE = (
    "It needs CUDA 12's libraries, whichever torch has: pip install nvidia-cublas-cu12, and add that package's lib "
    "folder to LD_LIBRARY_PATH."
)


class CTranslate2Engine:
    """Generates with an export, on a CUDA GPU or else on all of the CPU's cores.

    Args:
        export: The export's files.
        device: Where to run. By default, a GPU if it works. CTranslate2 can't use Apple's GPU, so that means the CPU.
        dtype: The precision to compute in. By default it is the one that the export was saved in.
    """

    def __init__(self, export: Export, device: str = "auto", dtype: str = "auto") -> None:
        require_extra("ctranslate2", "A CTranslate2 export")
        import ctranslate2

        self._compute_type = _COMPUTE_TYPES.get(dtype, dtype)
        best = "cuda" if ctranslate2.get_cuda_device_count() else "cpu"
        named = _DEVICE.fullmatch(best if device == "auto" else device)
        if not named or (named[1] == "cuda" and int(named[2] or 0) >= ctranslate2.get_cuda_device_count()):
            raise UsageError(f"There is no device '{device}' here. Name one like cpu or cuda:0.")
        self.family, self.generation_config = export.family, export.generation_config
        self._export, self._index = export, int(named[2] or 0)
        self._ids = {token: row for row, token in enumerate(export.target_tokens)}
        self._runtimes: dict[int, Any] = {}
        self.device, self._threads = "cuda", 1
        if named[1] != "cuda" or not self._gpu_works(is_named=device != "auto"):
            self.device, self._threads, self._index = "cpu", _cpu_threads(), 0
            with opening(export.folder):
                self._runtime(workers=1)

    def _gpu_works(self, is_named: bool) -> bool:
        """Decodes a token, since CTranslate2 loads its CUDA libraries only then."""
        tokens = [self._export.target_tokens[self.family.eos_id]]
        try:
            if self.family.config.is_encoder_decoder:
                self._runtime(workers=1).translate_batch([tokens], target_prefix=[tokens], max_decoding_length=2)
            else:
                self._runtime(workers=1).generate_batch([tokens], max_length=2)
        except RuntimeError as error:
            trouble = f"CTranslate2 can't use the GPU ({str(error).strip().splitlines()[0]})"
            if is_named:
                raise UsageError(f"{trouble}. {_CUDA_ADVICE} Or pass --device cpu.") from None
            logger.warning(f"warning: {trouble}, so it runs on the CPU. {_CUDA_ADVICE}")
            self._runtimes.clear()
            return False
        return True

    def _runtime(self, workers: int) -> Any:
        """Returns the model with the threads divided among so many workers, loading it on first use."""
        import ctranslate2

        if workers not in self._runtimes:
            if self._compute_type not in ("default", *ctranslate2.get_supported_compute_types(self.device)):
                raise UsageError(f"CTranslate2 can't compute in '{self._compute_type}' here. Leave the dtype out.")
            threads = _cpu_threads()
            runtime = ctranslate2.Translator if self.family.config.is_encoder_decoder else ctranslate2.Generator
            self._runtimes[workers] = runtime(
                str(self._export.folder),
                device=self.device,
                device_index=self._index,
                compute_type=self._compute_type,
                inter_threads=workers,
                intra_threads=self._threads // workers,
            )
            # CTranslate2 has set the OpenMP thread count that torch shares with it.
            if torch := sys.modules.get("torch"):
                torch.set_num_threads(threads)
        return self._runtimes[workers]

    def batch_size(self, longest: Request, config: Generation) -> int:
        batches = self._threads * _BATCHES_PER_WORKER if self._threads > 1 else 1
        return batches * self._worker_batch_size(longest, config)

    def _worker_batch_size(self, longest: Request, config: Generation) -> int:
        tokens = _MOST_BATCH_BYTES / self._export.bytes_per_token
        if self.device == "cpu":
            free = _MOST_OF_FREE_MEMORY * psutil.virtual_memory().available / self._threads
            tokens = min(tokens, free / self._export.bytes_per_token, _CPU_BATCH_TOKENS)
        return max(1, int(tokens / (len(longest.input_ids) * config.num_beams)))

    def decode(self, requests: Sequence[Request], target: str, config: Generation) -> list[Hypothesis]:
        family, search = self.family, Search(self.family, target, config)
        options, size = self._options(search), self._worker_batch_size(requests[0], config)
        # A batch for each thread beats sharing every product among the threads, once there are batches enough.
        workers = self._threads if len(requests) >= self._threads * min(size, 8) else 1
        size = min(size, math.ceil(len(requests) / workers))
        # In a batch of unequal prompts, CTranslate2 would count the rest of the longer ones as output.
        by_length = groupby(requests, lambda each: 0 if family.config.is_encoder_decoder else len(each.input_ids))
        groups = [list(group) for _, group in by_length]
        batches = [group[start : start + size] for group in groups for start in range(0, len(group), size)]
        pending = [each for batch in batches for each in self._start(self._runtime(workers), batch, search, options)]
        return [self._hypothesis(each.result(), asked, search) for each, asked in zip(pending, requests, strict=True)]

    def _options(self, search: Search) -> dict[str, object]:
        config = search.config
        refused = [key for key in unusual_settings(config, self.family) if key not in _PASSED_ON]
        if config.language_contrast:
            refused.append("language_contrast")
        if config.early_stopping == "never" and config.num_beams > 1:
            refused.append("early_stopping='never'")
        if search.forced_last not in ([], [self.family.eos_id]):
            refused.append("forced_eos_token_id")
        if refused:
            raise UsageError(
                f"A CTranslate2 export can't decode with {', '.join(dict.fromkeys(refused))}. Use the original model."
            )
        return {
            "beam_size": config.num_beams,
            "length_penalty": config.length_penalty,
            "suppress_sequences": [self._spelt(word) for word in forbidden_sequences(config)] or None,
            "end_token": search.end_ids,
            "return_end_token": True,
            "return_scores": True,
            "asynchronous": True,
            **{key: getattr(config, key) for key in _PASSED_ON if getattr(config, key)},
        }

    def _spelt(self, ids: Sequence[int]) -> list[str]:
        return [self._export.target_tokens[token] for token in ids]

    def _start(self, runtime: Any, requests: list[Request], search: Search, options: dict[str, object]) -> list[Any]:
        """Queues one batch, and returns its future results."""
        family, prompt = self.family, search.prompt
        # Its search can't be stopped from outside, so an output that goes astray is cut afterwards.
        astray = max(max(each.least_tokens, _MOST_TOKENS_PER_CHARACTER * each.most_characters) for each in requests)
        longest = int(min(search.max_length - len(search.forced_last), len(prompt) + astray))
        if not family.config.is_encoder_decoder:
            prompts = [self._spelt(request.input_ids + prompt) for request in requests]
            return runtime.generate_batch(
                prompts, max_length=max(1, longest - 1), include_prompt_in_result=False, **options
            )
        # The export starts the decoder by itself, except where the tag is the start token.
        prefix = prompt if family.template.fixed_start_id is None else prompt[1:]
        return runtime.translate_batch(
            [list(map(family.tokenizer.convert_ids_to_tokens, request.input_ids)) for request in requests],
            target_prefix=[self._spelt(prefix)] * len(requests) if prefix else None,
            max_input_length=0,
            min_decoding_length=0,
            max_decoding_length=max(len(prompt), longest - 1),
            **options,
        )

    def _hypothesis(self, result: Any, request: Request, search: Search) -> Hypothesis:
        if self.family.config.is_encoder_decoder:
            output = [self._ids[token] for token in result.hypotheses[0]]
        else:
            output = result.sequences_ids[0]
        room = max(0, search.max_length - len(search.prompt) - len(search.forced_last))
        ids = output[len(search.prompt) - 1 :][:room]
        mean = result.scores[0] * len(output) ** search.config.length_penalty / max(1, len(ids))
        if ids and ids[-1] in search.end_ids:
            return Hypothesis(ids, mean)
        ids, reason = request.cut(ids)
        return Hypothesis(ids if reason else ids + search.forced_last, mean, reason or "limit")


def _cpu_threads() -> int:
    """Counts the threads that torch uses, or would."""
    if torch := sys.modules.get("torch"):
        return torch.get_num_threads()
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    asked = os.environ.get("OMP_NUM_THREADS", "")
    return max(1, int(asked)) if asked.isdecimal() else min(allowed, psutil.cpu_count(logical=False) or allowed)
