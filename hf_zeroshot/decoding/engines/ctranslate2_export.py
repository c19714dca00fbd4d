"""Token ids in, token ids out, for a CTranslate2 export."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import torch
from transformers import GenerationConfig

from hf_zeroshot.decoding.engines.model import cut_at_end
from hf_zeroshot.decoding.generation_config import check_first_tokens, forbidden_sequences, id_list, unusual_settings
from hf_zeroshot.models.family import Family, Sentence
from hf_zeroshot.models.loading import local_folder, opening
from hf_zeroshot.models.padding import by_length
from hf_zeroshot.runtime.errors import UsageError, require_extra

_BATCH_TOKENS = 4000
_PASSED_ON = ("no_repeat_ngram_size", "repetition_penalty")


class CTranslate2Engine:
    def __init__(self, name: str | Path, family: Family, device: torch.device) -> None:
        require_extra("ctranslate2", "A CTranslate2 export")
        import ctranslate2

        self.family = family
        folder = local_folder(name)
        on_gpu, threads = device.type == "cuda", torch.get_num_threads()
        runtime = getattr(ctranslate2, "Translator" if family.config.is_encoder_decoder else "Generator")
        with opening(folder):
            self.generation_config = GenerationConfig.from_pretrained(str(folder))
            self._translator = runtime(
                str(folder),
                device="cuda" if on_gpu else "cpu",
                device_index=(device.index or 0) if on_gpu else 0,
                # On a CPU, a batch for each thread beats sharing every small product among them.
                inter_threads=1 if on_gpu else threads,
                intra_threads=1,
            )
        # CTranslate2 has set the OpenMP thread count that torch shares with it.
        torch.set_num_threads(threads)
        known = {row: token for token, row in family.vocabulary().items()}
        self._tokens = [known.get(row, f"<unused {row}>") for row in range(family.vocabulary_size)]
        self._ids = {token: row for row, token in enumerate(self._tokens)}

    def batches(self, lengths: Sequence[int], config: GenerationConfig, most_rows: int | None) -> Iterator[list[int]]:
        # CTranslate2 sorts and batches what it is given.
        return by_length(lengths, 10**9, most_rows or len(lengths))

    def generate(self, sentences: Sequence[Sentence], target: str, config: GenerationConfig) -> list[list[int]]:
        family = self.family
        check_first_tokens(config, family, target)
        end_ids, forced_last = family.end_ids(id_list(config.eos_token_id)), id_list(config.forced_eos_token_id)
        refused = [key for key in unusual_settings(config, family) if key not in _PASSED_ON]
        refused += ["language_contrast"] * bool(config.language_contrast)
        refused += ["early_stopping='never'"] * (config.early_stopping == "never" and config.num_beams > 1)
        refused += ["forced_eos_token_id"] * (forced_last not in ([], [family.eos_id]))
        if refused:
            raise UsageError(
                f"A CTranslate2 export can't decode with {', '.join(dict.fromkeys(refused))}. Use the original model."
            )
        options = {
            "max_batch_size": max(1, _BATCH_TOKENS // config.num_beams),
            "batch_type": "tokens",
            "beam_size": config.num_beams,
            "length_penalty": config.length_penalty,
            "suppress_sequences": [self._spelt(word) for word in forbidden_sequences(config)] or None,
            "end_token": end_ids,
            "return_end_token": True,
            **{key: getattr(config, key) for key in _PASSED_ON if getattr(config, key)},
        }
        sources = [family.encoder_input(x, target) for x in sentences]
        decode = self._translate if family.config.is_encoder_decoder else self._continue
        rows = decode(sources, family.prompt(target), config.max_length - len(forced_last), options)
        ends = set(end_ids)
        return [cut_at_end(row + forced_last, ends, family) for row in rows]

    def _spelt(self, ids: Sequence[int]) -> list[str]:
        return [self._tokens[token] for token in ids]

    def _translate(
        self, sources: list[list[int]], prompt: list[int], max_length: int, options: dict[str, object]
    ) -> list[list[int]]:
        if max_length <= len(prompt):
            return [[] for _ in sources]
        # The export starts the decoder by itself, except where the tag is the start token.
        prefix = prompt if self.family.ctranslate2_start() is None else prompt[1:]
        results = self._translator.translate_batch(
            list(map(self._spelt, sources)),
            target_prefix=[self._spelt(prefix)] * len(sources) if prefix else None,
            max_input_length=0,
            min_decoding_length=0,
            max_decoding_length=max_length - 1,
            **options,
        )
        return [[self._ids[token] for token in result.hypotheses[0]][len(prompt) - 1 :] for result in results]

    def _continue(
        self, sources: list[list[int]], prompt: list[int], max_length: int, options: dict[str, object]
    ) -> list[list[int]]:
        # In a batch of unequal prompts, CTranslate2 would count the rest of the longer ones as output.
        by_width: dict[int, list[int]] = {}
        for position, source in enumerate(sources):
            by_width.setdefault(len(source), []).append(position)
        pending = []
        for width, positions in by_width.items():
            results = self._translator.generate_batch(
                [self._spelt(sources[position] + prompt) for position in positions],
                max_length=max(1, min(max_length, self.family.output_room(width)) - 1),
                include_prompt_in_result=False,
                asynchronous=True,
                **options,
            )
            pending += list(zip(positions, results, strict=True))
        return [result.result().sequences_ids[0] for _, result in sorted(pending)]
