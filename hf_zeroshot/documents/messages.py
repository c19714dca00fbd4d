"""Translates messages: plain text, ICU messages and plurals. Each distinct string goes to the model once."""

import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import starmap
from typing import Any

from hf_zeroshot.decoding.text_translator import Translation
from hf_zeroshot.decoding.translator import Translator
from hf_zeroshot.documents import icu
from hf_zeroshot.documents.plural_examples import Count, Say, cardinal_forms
from hf_zeroshot.formats.document import Message, texts_of
from hf_zeroshot.formats.inline_codes import Text
from hf_zeroshot.formats.plurals import SEVERAL, Plural, PluralRule
from hf_zeroshot.languages.codes import parse_code
from hf_zeroshot.runtime.errors import UsageError
from hf_zeroshot.runtime.progress import progress_bar
from hf_zeroshot.text.glossary import Glossary

# Small blocks keep the progress bar moving, and large ones fill a GPU.
_SMALLEST_BLOCK, _LARGEST_BLOCK, _BLOCKS = 256, 4096, 25
_NUMBER = re.compile(r"%(?:\d+\$|\(\w+\))?l*[diu]|%n|\{(?:n|num|number|count)\}")


@dataclass(frozen=True, slots=True)
class TranslatedMessage:
    """A message in the target language, and all of its parts' text and faults, with their lowest confidence."""

    message: Message
    translation: Translation


class MessageTranslator:
    """Translates with one model and one set of options, in any direction.

    Args:
        translator: The model.
        via: Pivot languages, or `auto` alone.
        glossary: It is used in the directions that it has entries for.
        **options: The other arguments of `Translator.translate_checked`.
    """

    def __init__(
        self, translator: Translator, via: Sequence[str] | None = None, glossary: Glossary | None = None, **options: Any
    ) -> None:
        self.languages = translator.languages
        self._via, self._glossary = via, glossary
        self._translate: Callable[..., list[Translation]] = partial(translator.translate_checked, **options)

    def check(self, source: str, target: str) -> None:
        """Raises the `UsageError` that translating in this direction would."""
        self._checked([], source, target)

    def check_glossary(self, sources: Collection[str], targets: Collection[str]) -> None:
        """Refuses a glossary that has no entry from any of these languages into any of those."""
        directions = [(source, target) for source in sources for target in targets if source != target]
        if self._glossary and directions and not any(starmap(self._glossary.covers, directions)):
            self._translate([], *directions[0], glossary=self._glossary)

    def can_translate(self, source: str, target: str) -> bool:
        try:
            self.check(source, target)
        except UsageError:
            return False
        return True

    def translate_texts(self, texts: Sequence[str], sources: Sequence[str | None], target: str) -> list[Translation]:
        """Translates each text from its own language. One whose language is None stays as it is."""
        return [result.translation for result in self.translate(list(map(Text, texts)), sources, target, {})]

    def translate(
        self,
        messages: Sequence[Message],
        sources: Sequence[str | None],
        target: str,
        rule: PluralRule,
        title: str | None = None,
    ) -> list[TranslatedMessage]:
        """Translates each message from its own language. One whose language is None stays as it is.

        Args:
            messages: In any number.
            sources: The language of each.
            target: The language wanted.
            rule: The forms that a `Plural` is to get.
            title: That of a progress bar, if one is wanted.
        """
        # Each message is put together twice: first to learn which strings it needs, then from their translations.
        wanted: dict[str | None, dict[str, None]] = {source: {} for source in sources}
        for message, source in zip(messages, sources, strict=True):
            self._assembled(message, source, target, rule, partial(_noted, wanted[source]))
        known: dict[str | None, dict[str, Translation]] = {source: {} for source in wanted}
        with progress_bar(title or "", sum(map(len, wanted.values())), "strings", shown=bool(title)) as bar:
            for source, strings in wanted.items():
                ordered = sorted(strings, key=len) if title else list(strings)
                size = min(max(_SMALLEST_BLOCK, len(ordered) // _BLOCKS), _LARGEST_BLOCK) if title else len(ordered)
                for start in range(0, len(ordered), size or 1):
                    block = ordered[start : start + size]
                    translations = self._checked(block, source, target) if source else map(_unchanged, block)
                    known[source].update(zip(block, translations, strict=True))
                    bar.update(len(block))
        return [
            _translated(partial(self._assembled, message, source, target, rule), known[source])
            for message, source in zip(messages, sources, strict=True)
        ]

    def _checked(self, texts: list[str], source: str, target: str) -> list[Translation]:
        via = self._via and [code for code in self._via if not any(is_same(code, end) for end in (source, target))]
        glossary = self._glossary if self._glossary and self._glossary.covers(source, target) else None
        return self._translate(texts, source, target, via, glossary=glossary)

    def _is_remembered(self, words: str, source: str, target: str) -> bool:
        """Says whether the glossary has an entry for all of the words."""
        terms = self._glossary.between(source, target).find(words, lambda _: True) if self._glossary else []
        return any(term.end - term.start == len(words.strip()) for term in terms)

    def _assembled(self, message: Message, source: str | None, target: str, rule: PluralRule, say: Say) -> Message:
        if isinstance(message, Plural):
            is_given = source is None or any(
                self._is_remembered(text.words, source, target) for text in texts_of(message)
            )
            return _plural(message, source or target, rule, (lambda words, _: say(words, None)) if is_given else say)
        if source is None or not icu.CHOICE.search(message.words) or self._is_remembered(message.words, source, target):
            return Text(say(message.words, None), message.codes)
        nodes = icu.parse(message.words)
        words = icu.IcuTranslation(message.words, source, target, say).of(nodes) if nodes else message.words
        return Text(words, message.codes)


def is_same(first: str, second: str) -> bool:
    """Says whether two codes name one language, in one script and one region."""
    own, other = parse_code(first), parse_code(second)
    return own.full == other.full if own and other else first == second


def _plural(message: Plural, source: str, rule: PluralRule, say: Say) -> Plural:
    singular, several = (message.form_for(number, source) for number in (1, SEVERAL))
    forms = {}
    for form in cardinal_forms(rule, _placeholder(singular) is not None or _placeholder(several) is None):
        text = message.form_for(form.number, source)
        forms[form.name] = Text(say(text.words, form.count(_placeholder(text))), text.codes)
    return Plural(forms)


def _placeholder(text: Text) -> str | None:
    """Finds the placeholder for a plural's number. Of several, it is usually the last, as in `%d of %d matches`."""
    found = _NUMBER.findall(text.words) + [tag for tag, markup in text.codes.items() if _NUMBER.search(markup)]
    return found[-1] if found else None


def _noted(wanted: dict[str, None], words: str, count: Count | None) -> str:
    wanted[words.strip()] = None
    if count and (example := count.shown(words.strip())):
        wanted[example] = None
    return words


def _translated(assemble: Callable[[Say], Message], known: dict[str, Translation]) -> TranslatedMessage:
    used: list[Translation] = []

    def say(words: str, count: Count | None) -> str:
        core = words.strip()
        chosen = known[core]
        if count and (example := count.shown(core)):
            restored = count.hidden(known[example].text)
            if restored and len(known[example].faults) <= len(chosen.faults):
                chosen = replace(known[example], text=restored)
        used.append(chosen)
        return words.replace(core, chosen.text.strip(), 1)

    result = assemble(say)
    words = "\n".join(text.words for text in texts_of(result))
    if len(used) == 1:
        return TranslatedMessage(result, used[0] if used[0].text == words else replace(used[0], text=words))
    # With nothing used, it is a malformed ICU message, whose keywords the model would translate.
    faults = frozenset().union(*(part.faults for part in used)) if used else frozenset({"untranslated"})
    confidence = min((part.confidence for part in used), default=0.0)
    missing = "".join(dict.fromkeys("".join(part.missing_characters for part in used)))
    return TranslatedMessage(result, Translation(words, faults, confidence=confidence, missing_characters=missing))


def _unchanged(text: str) -> Translation:
    return Translation(text, frozenset(), confidence=1.0)
