"""Token ids in, token ids out, for a CTranslate2 export."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from transformers import GenerationConfig

from hf_zeroshot.decoding.engine import by_length, unusual_settings
from hf_zeroshot.errors import UsageError, require_extra
from hf_zeroshot.models.family import Family, Sentence

_BATCH_TOKENS = 4000


class CTranslate2Engine:
    def __init__(self, folder: str | Path, family: Family, device: torch.device) -> None:
        require_extra("ctranslate2", "A CTranslate2 export")
        import ctranslate2

        self.family = family
        self.generation_config = GenerationConfig.from_pretrained(str(folder))
        on_gpu, threads = device.type == "cuda", torch.get_num_threads()
        self._translator = ctranslate2.Translator(
            str(folder),
            device="cuda" if on_gpu else "cpu",
            device_index=(device.index or 0) if on_gpu else 0,
            # On a CPU, a batch for each thread beats sharing every small product among them.
            inter_threads=1 if on_gpu else threads,
            intra_threads=1,
        )
        # CTranslate2 has set the OpenMP thread count that torch shares with it.
        torch.set_num_threads(threads)
        self._ids = family.vocabulary()
        self._tokens = {number: token for token, number in self._ids.items()}

    def batches(self, lengths: Sequence[int], config: Any, most_rows: int | None) -> Iterator[list[int]]:
        # CTranslate2 sorts and batches what it is given.
        return by_length(lengths, 10**9, most_rows or len(lengths))

    def generate(self, sentences: Sequence[Sentence], target: str, config: Any) -> list[list[int]]:
        family, tokens = self.family, self._tokens
        passed_on = {"no_repeat_ngram_size", "repetition_penalty"}
        if refused := set(unusual_settings(config)) - passed_on | (
            {"language_contrast"} if config.language_contrast else set()
        ):
            raise UsageError(f"A CTranslate2 export can't decode with {', '.join(refused)}. Use the original model.")
        prompt = family.prompt(target)
        # The export starts the decoder by itself, except where the tag is the start token.
        prefix = prompt if family.scheme == "mbart25" else prompt[1:]
        results = self._translator.translate_batch(
            [[tokens[number] for number in family.encoder_input(x, target)] for x in sentences],
            target_prefix=[[tokens[number] for number in prefix]] * len(sentences) if prefix else None,
            max_batch_size=max(1, _BATCH_TOKENS // config.num_beams),
            batch_type="tokens",
            beam_size=config.num_beams,
            length_penalty=config.length_penalty,
            max_input_length=0,
            min_decoding_length=0,
            max_decoding_length=config.max_length - 1 - (config.forced_eos_token_id == family.eos_id),
            suppress_sequences=[[tokens[number] for number in word] for word in config.bad_words_ids or ()] or None,
            return_end_token=True,
            **{key: getattr(config, key) for key in passed_on if getattr(config, key)},
        )
        return [
            [self._ids[token] for token in result.hypotheses[0] if token in self._ids][len(prompt) - 1 :]
            for result in results
        ]
