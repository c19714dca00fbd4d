"""Translates text with any engine: mask, split, translate, check and restore."""

import logging
import math
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from os import PathLike
from typing import Any

from hf_zeroshot.decoding.engines.batching import Engine
from hf_zeroshot.decoding.generation_config import resolved_config
from hf_zeroshot.decoding.pivots import plan_pivots
from hf_zeroshot.decoding.retries import Attempt, Retrier
from hf_zeroshot.runtime.errors import UsageError
from hf_zeroshot.text.checks import FAULTS
from hf_zeroshot.text.glossary import Glossary, Terms
from hf_zeroshot.text.marked_text import MarkedText
from hf_zeroshot.text.protection import compiled_patterns, is_unreadable, protect
from hf_zeroshot.text.segments import LINE_BREAKS

logger = logging.getLogger("hf_zeroshot.decoding")

MAX_TEXT_CHARACTERS = 1_000_000
_MOST_LABELS = 10

GlossarySource = Glossary | Mapping[str, str] | str | PathLike[str]


@dataclass(frozen=True)
class Translation:
    """A translated text, and what is known of its quality.

    Attributes:
        text: The translation.
        faults: The names of what was still wrong after the last attempt, such as `numbers` or `language`.
        confidence: From 0 to 1: the geometric mean of the probabilities that the model gave its tokens.
        missing_characters: With the fault `unwritable`, the characters that the model probably wanted.
    """

    text: str
    faults: frozenset[str]
    confidence: float = 1.0
    missing_characters: str = ""


class TextTranslator:
    """Translates text with an engine from `open_engine`, or with a `ModelEngine` around a model in memory."""

    def __init__(self, engine: Engine, batch_size: int | None = None) -> None:
        self._engine = engine
        self._batch_size = batch_size

    @property
    def languages(self) -> list[str]:
        """The codes that the model was trained on here, or else those that its checkpoint is known to have learnt."""
        family = self._engine.family
        return list(family.metadata.languages) or family.known_languages

    def translate(
        self, texts: Iterable[str], src_lang: str, tgt_lang: str, via: str | Sequence[str] | None = None, **options: Any
    ) -> list[str]:
        """Translates texts, and logs a summary of the faults that remain.

        Placeholders, tags, addresses, emoji, line breaks and words that the model can't spell come out as they
        went in.

        Args:
            texts: Strings of up to a million characters each.
            src_lang: Their language.
            tgt_lang: The language wanted.
            via: A pivot language, a chain of them, or "auto" for the route that the model's scores chose. By
                default the translation is direct, and a sentence that comes out in the wrong language is tried
                again through the pivot. `via=()` never uses a pivot.
            **options: Those of `translate_checked`.

        Returns:
            One translation for each text, in order. A blank text gives a blank one.

        Example:
            >>> from hf_zeroshot import Translator
            >>> translator = Translator("runs/mine")
            >>> translator.translate(["<b>Save</b>"], "en", "de", glossary={"Save": "Speichern"})
            ['<b>Speichern</b>']
        """
        translations = self.translate_checked(texts, src_lang, tgt_lang, via, **options)
        summary = FaultSummary()
        summary.add(translations)
        summary.log()
        return [translation.text for translation in translations]

    def translate_checked(
        self,
        texts: Iterable[str],
        src_lang: str,
        tgt_lang: str,
        via: str | Sequence[str] | None = None,
        *,
        keep: Iterable[str | re.Pattern[str]] | None = None,
        glossary: GlossarySource | None = None,
        formality: str | None = None,
        beams: int | None = None,
        batch_size: int | None = None,
        retries: bool = True,
        **generation: object,
    ) -> list[Translation]:
        """Translates texts, and returns each with its faults and the model's confidence.

        Args:
            texts: Strings of up to a million characters each.
            src_lang: Their language.
            tgt_lang: The language wanted.
            via: As in `translate`.
            keep: Regular expressions whose matches are left as they are.
            glossary: A mapping from terms to their translations, or the path of a table or catalogue of them.
            formality: "formal" or "informal", for a model that was trained to obey a form of address.
            beams: By default, the model's own number.
            batch_size: The number of sentences in a batch. By default, as many as suit the free memory.
            retries: Whether a sentence with a fault is tried again.
            **generation: `language_contrast` and the fields of transformers' `GenerationConfig`. What is not
                given comes from the model's generation_config.json.

        Returns:
            One `Translation` for each text, in order.

        Example:
            >>> from hf_zeroshot import Translator
            >>> (translation,) = Translator("runs/mine").translate_checked(["Hello."], "en", "de")
            >>> 0 <= translation.confidence <= 1
            True
        """
        lines, family = _checked_texts(texts), self._engine.family
        if not (isinstance(src_lang, str) and isinstance(tgt_lang, str)):
            raise UsageError("src_lang and tgt_lang each take one code, such as 'de'. Call once for each language.")
        config = resolved_config(self._engine.generation_config, family, {"num_beams": beams, **generation})
        has_limit = any(generation.get(key) for key in ("max_length", "max_new_tokens", "generation_config"))
        batch_size = self._batch_size if batch_size is None else batch_size
        direct = Retrier(self._engine, src_lang, tgt_lang, config, batch_size, has_limit, retries, formality)
        plan = plan_pivots(direct, via)
        family.warn_of_untrained([src_lang, *(hop.target for hop in plan.hops)])
        patterns, terms = compiled_patterns(keep), self._terms(glossary, src_lang, tgt_lang)

        marked = [protect(line, family.text_tokenizer, patterns, terms) for line in lines]
        return list(map(_as_translation, marked, plan.translate(marked)))

    @staticmethod
    def _open_glossary(source: Any) -> Glossary:
        """Takes only a mapping, since a pipeline export has no readers of files."""
        return Glossary(source)

    def _terms(self, source: GlossarySource | None, src_lang: str, tgt_lang: str) -> Terms | None:
        if source is None:
            return None
        glossary = source if isinstance(source, Glossary) else self._open_glossary(source)
        if not glossary.covers(src_lang, tgt_lang):
            raise UsageError(
                f"The glossary has no entry from '{src_lang}' into '{tgt_lang}'. "
                "Give it a column for each language, with the language's code as the header."
            )
        return glossary.between(src_lang, tgt_lang)


def _as_translation(source: MarkedText, attempt: Attempt) -> Translation:
    if is_unreadable(source):
        return Translation(str(attempt.translation), attempt.faults | {"unreadable"}, 0.0)
    confidence = min(1.0, math.exp(attempt.log_probability))
    return Translation(
        str(attempt.translation), attempt.faults, confidence, "".join(sorted(attempt.missing_characters))
    )


class FaultSummary:
    """Counts the faults of many translations, to warn of each kind once. It is true if any of them had a fault."""

    def __init__(self) -> None:
        self._total = 0
        self._counts: Counter[str] = Counter()
        self._labels: dict[str, list[object]] = {}
        self._missing_characters: set[str] = set()

    def __bool__(self) -> bool:
        return bool(self._counts)

    def add(self, translations: Sequence[Translation], labels: Iterable[object] | None = None) -> None:
        """Counts more translations. `labels` are their line numbers, which by default go on from the last call."""
        numbers = range(self._total + 1, self._total + len(translations) + 1)
        for label, translation in zip(numbers if labels is None else labels, translations, strict=True):
            self._counts.update(translation.faults)
            self._missing_characters.update(translation.missing_characters)
            for fault in translation.faults:
                if self._counts[fault] <= _MOST_LABELS:
                    self._labels.setdefault(fault, []).append(label)
        self._total += len(translations)

    def log(self, subject: str = "") -> None:
        """Logs one warning for each kind of fault, with the first lines that have it, after the subject if any."""
        for fault, reason in FAULTS.items():
            if count := self._counts[fault]:
                lines = f"line{'s' * (count > 1)} {', '.join(map(str, self._labels[fault]))}"
                lines += f" and {count - _MOST_LABELS:,} more" if count > _MOST_LABELS else ""
                if fault == "unwritable" and self._missing_characters:
                    reason += f" (probably {', '.join(sorted(self._missing_characters))})"
                logger.warning(f"warning: {subject and subject + ', '}{lines}: {reason}.")


def _checked_texts(texts: Iterable[str]) -> list[str]:
    lines = [texts] if isinstance(texts, str) else list(texts)
    for number, line in enumerate(lines, 1):
        if not isinstance(line, str):
            raise UsageError("Every text to translate must be a string. Replace missing values with ''.")
        if len(line) > MAX_TEXT_CHARACTERS:
            raise UsageError(f"Text {number} is over {MAX_TEXT_CHARACTERS:,} characters long. Give it in parts.")
    return [line if line.strip() or any(map(line.__contains__, LINE_BREAKS)) else "" for line in lines]
