"""Text in, text out, over any engine: protect, split, translate, check, restore."""

import logging
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice, pairwise

from hf_zeroshot.decoding.engines.model import Engine, resolved_config
from hf_zeroshot.decoding.retries import Retrier
from hf_zeroshot.models.family import NO_TAG, Family, alias_key
from hf_zeroshot.runtime.errors import UsageError
from hf_zeroshot.text.checks import FAULTS
from hf_zeroshot.text.marked_text import MARK_RUN, MarkedText
from hf_zeroshot.text.protection import compiled_patterns, is_unreadable, protect
from hf_zeroshot.text.segments import LINE_BREAKS, Extent, halves, rejoined, sentence_extents

logger = logging.getLogger("hf_zeroshot.decoding")

MAX_TEXT_CHARACTERS = 1_000_000
# A source may fill this much of the output's limit, which leaves room for a longer translation.
_SOURCE_SHARE = 2 / 3
_TOKENS_A_STAND_IN = 5


@dataclass(frozen=True)
class Translation:
    """A translated text, and the names in `FAULTS` of what was still wrong after the last attempt."""

    text: str
    faults: frozenset[str]


class TextTranslator:
    """Translates text with any engine.

    Args:
        engine: From `open_engine`, or a `ModelEngine` round a model in memory.

    Example:
        >>> TextTranslator(open_engine("google-t5/t5-small")).translate(["Thanks! 👍"], "en", "de")
        ['Vielen Dank! 👍']
    """

    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    def translate(
        self,
        texts: Iterable[str],
        src_lang: str,
        tgt_lang: str,
        via: str | Sequence[str] | None = None,
        *,
        keep: Iterable[str | re.Pattern[str]] | None = None,
        beams: int | None = None,
        batch_size: int | None = None,
        **generation: object,
    ) -> list[str]:
        """One translation for each text, in order; blank for blank. A doubtful one is logged with its number.

        Placeholders, tags, addresses, emoji, line breaks and words that the model can't spell come out as they
        went in.

        Args:
            texts: Each of up to a million characters.
            src_lang: Their language.
            tgt_lang: The language wanted.
            via: A pivot language, or a chain of them.
            keep: Regular expressions whose matches are left as they are.
            beams: By default, the model's own.
            batch_size: The most sentences in a batch. By default, as many as suit the device.
            **generation: `language_contrast` and the fields of transformers' `GenerationConfig`. What is not
                given comes from the model's generation_config.json.

        Example:
            >>> translator.translate(["Open Word, {name}."], "en", "de", keep=["Word"])
        """
        translations = self.translate_checked(
            texts, src_lang, tgt_lang, via, keep=keep, beams=beams, batch_size=batch_size, **generation
        )
        warn_of_faults(translations)
        return [translation.text for translation in translations]

    def translate_checked(
        self,
        texts: Iterable[str],
        src_lang: str,
        tgt_lang: str,
        via: str | Sequence[str] | None = None,
        *,
        keep: Iterable[str | re.Pattern[str]] | None = None,
        beams: int | None = None,
        batch_size: int | None = None,
        **generation: object,
    ) -> list[Translation]:
        """As `translate`, with the same arguments, but each translation comes with its faults and nothing is logged.

        Example:
            >>> translator.translate_checked(["ha ha ha ha ha ha ha"], "en", "de")[0].faults
            frozenset({'loop'})
        """
        lines, family = _checked_texts(texts), self._engine.family
        directions = list(pairwise([src_lang, *([via] if isinstance(via, str) else via or ()), tgt_lang]))
        for source, target in directions:
            family.check(source, target)
        config = resolved_config(self._engine.generation_config, family, {"num_beams": beams, **generation})
        has_limit = any(generation.get(key) for key in ("max_length", "max_new_tokens", "generation_config"))
        patterns = compiled_patterns(keep)

        # Spans stay out of the text from the first hop to the last.
        marked = [protect(line, family.text_tokenizer, patterns) for line in lines]
        faults = [{"unreadable"} if is_unreadable(text) else set() for text in marked]
        for source, target in directions:
            hop = Retrier(self._engine, source, target, config, batch_size, has_limit)
            cut = self._split(marked, hop)
            attempts = iter(hop.translate([piece for parts in cut for piece in parts[1::2]]))
            for number, parts in enumerate(cut):
                best = list(islice(attempts, len(parts) // 2))
                marked[number] = rejoined(parts, [attempt.translation for attempt in best])
                faults[number].update(*(attempt.faults for attempt in best))
        return [Translation(str(text), frozenset(found)) for text, found in zip(marked, faults, strict=True)]

    def _split(self, texts: Sequence[MarkedText], hop: Retrier) -> list[list[MarkedText]]:
        """Each text as gaps and pieces in turn."""
        family = self._engine.family
        # The model's own limit, so that asking for a shorter output does not chop the input.
        length = max(hop.config.max_length, resolved_config(self._engine.generation_config, family, {}).max_length)
        overhead = family.overhead(hop.source, hop.target)[0]
        limit = max(1, min(int(length * _SOURCE_SHARE), family.max_positions - overhead))
        language = _two_letter_code(family, hop.source)
        cut = []
        for text in texts:
            extents = self._fitting(text.text, list(sentence_extents(text.text, language)), limit)
            cut.append(list(text.cut([offset for extent in extents for offset in extent])))
        return cut

    def _fitting(self, text: str, extents: list[Extent], limit: int) -> Iterator[Extent]:
        pieces = [MARK_RUN.subn(" ", text[start:end]) for start, end in extents]
        rows = self._engine.family.tokenize([words for words, _ in pieces])
        for extent, (_, runs), ids in zip(extents, pieces, rows, strict=True):
            if len(ids) + _TOKENS_A_STAND_IN * runs <= limit or extent[1] - extent[0] < 2:
                yield extent
            else:
                yield from self._fitting(text, halves(text, extent), limit)


def warn_of_faults(translations: Iterable[Translation], first_line: int = 1) -> None:
    """Logs each translation that has a fault, under its number."""
    for number, translation in enumerate(translations, first_line):
        if translation.faults:
            reasons = "; ".join(reason for fault, reason in FAULTS.items() if fault in translation.faults)
            logger.warning(f"warning: line {number}: {reasons}.")


def _checked_texts(texts: Iterable[str]) -> list[str]:
    lines = [texts] if isinstance(texts, str) else list(texts)
    for number, line in enumerate(lines, 1):
        if not isinstance(line, str):
            raise UsageError("Every text to translate must be a string. Replace missing values with ''.")
        if len(line) > MAX_TEXT_CHARACTERS:
            raise UsageError(f"Text {number} is over {MAX_TEXT_CHARACTERS:,} characters long. Give it in parts.")
    return [line if line.strip() or any(map(line.__contains__, LINE_BREAKS)) else "" for line in lines]


def _two_letter_code(family: Family, language: str) -> str:
    """From the model's own spellings, since a pipeline export has no list of languages."""
    tags = family.aliases.get(alias_key(language))
    codes = [code for code, fits in family.aliases.items() if len(code) == 2 and fits == tags != [NO_TAG]]
    return codes[0] if len(codes) == 1 else alias_key(language).partition("_")[0]
