"""Lines in, lines out, over any engine."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from hf_zeroshot.decoding.checks import faults_of
from hf_zeroshot.decoding.engine import Engine, resolved_config
from hf_zeroshot.decoding.segments import halves, join_pieces, split_sentences
from hf_zeroshot.errors import UsageError
from hf_zeroshot.models.family import Sentence

logger = logging.getLogger("hf_zeroshot.decoding")

# A source may fill this much of the output's limit, which leaves room for a longer translation.
_SOURCE_SHARE = 2 / 3


@dataclass(frozen=True)
class Translation:
    """A translated text, and the names in `FAULTS` of what is still wrong with it."""

    text: str
    faults: frozenset[str]


class TextTranslator:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    def translate(
        self,
        texts: Iterable[str],
        src_lang: str,
        tgt_lang: str,
        via: str | Sequence[str] | None = None,
        *,
        beams: int | None = None,
        batch_size: int | None = None,
        **generation: Any,
    ) -> list[str]:
        """One translation for each text, in order; blank for blank.

        `via` is a pivot language, or a chain of them. `generation` takes `language_contrast` and the fields of
        transformers' `GenerationConfig`. What is not given comes from the model's generation_config.json.
        """
        lines = [texts] if isinstance(texts, str) else list(texts)
        if not all(isinstance(line, str) for line in lines):
            raise UsageError("Every text to translate must be a string. Replace missing values with ''.")
        hops = list(pairwise([src_lang, *([via] if isinstance(via, str) else via or ()), tgt_lang]))
        for source, target in hops:
            self._engine.family.check(source, target)
        config = resolved_config(
            self._engine.generation_config, self._engine.family, {"num_beams": beams, **generation}
        )
        for source, target in hops:
            lines = self._hop(lines, source, target, config, batch_size)
        return lines

    def translate_checked(self, texts: Iterable[str], *languages: Any, **settings: Any) -> list[Translation]:
        """As `translate`, with each translation's faults."""
        lines = [texts] if isinstance(texts, str) else list(texts)
        outputs = self.translate(lines, *languages, **settings)
        return [Translation(output, faults_of(line, output)) for line, output in zip(lines, outputs, strict=True)]

    def _hop(self, lines: list[str], source: str, target: str, config: Any, batch_size: int | None) -> list[str]:
        engine, family = self._engine, self._engine.family
        # The model's own limit, so that asking for a shorter output does not chop the input.
        length = max(config.max_length, resolved_config(engine.generation_config, family, {}).max_length)
        limit = max(1, min(int(length * _SOURCE_SHARE), family.max_positions - family.overhead(source, target)[0]))
        owned = [(number, piece) for number, line in enumerate(lines) for piece in split_sentences(line)]
        pieces = [
            (number, Sentence(source, part, part))
            for (number, text), ids in zip(owned, family.tokenize([text for _, text in owned]), strict=True)
            for part in self._fitting(text, ids, limit)
        ]
        translated = [""] * len(pieces)
        unfinished = 0
        for batch in engine.batches([len(sentence.as_source) for _, sentence in pieces], config, batch_size):
            for position, ids in zip(
                batch, engine.generate([pieces[p][1] for p in batch], target, config), strict=True
            ):
                translated[position] = family.detokenize(ids)
                unfinished += len(family.prompt(target)) + len(ids) >= config.max_length
        if unfinished:
            logger.warning(
                f"{unfinished} {source}→{target} translation(s) stopped at the limit of {config.max_length} tokens."
            )
        by_line: list[list[str]] = [[] for _ in lines]
        for (number, _), text in zip(pieces, translated, strict=True):
            by_line[number].append(text)
        return list(map(join_pieces, by_line))

    def _fitting(self, text: str, ids: list[int], limit: int) -> Iterator[list[int]]:
        if len(ids) <= limit or len(text) < 2:
            yield from [ids] if ids else []
            return
        parts = halves(text)
        for part, own in zip(parts, self._engine.family.tokenize(parts), strict=True):
            yield from self._fitting(part, own, limit)
