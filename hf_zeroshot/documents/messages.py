"""Translates messages: plain text, ICU messages and plurals."""

import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import starmap
from typing import Any

from pyicumessageformat import Parser

from hf_zeroshot.common.errors import UsageError
from hf_zeroshot.common.languages import parse_code
from hf_zeroshot.common.progress import progress_bar
from hf_zeroshot.decoding.text_translator import Translation
from hf_zeroshot.decoding.translator import Translator
from hf_zeroshot.formats.document import SEVERAL, Message, Plural, PluralRule, Text, TextBuilder, cldr_rule, texts_of
from hf_zeroshot.text.spans import Glossary

# Gets a model to inflect a plural form, by showing it a number that takes the form in place of the placeholder.

# A model would write a larger number with separators, and spell out a smaller ordinal.
_LARGEST_SHOWN, _SMALLEST_ORDINAL = 999, 13


@dataclass(frozen=True)
class Count:
    """The placeholder for a message's number, and a number to show in its place."""

    placeholder: str
    number: int

    def shown(self, words: str) -> str | None:
        """Puts the number in, unless it could not be found again in a translation."""
        if words.count(self.placeholder) != 1 or re.search(self._pattern, words):
            return None
        return words.replace(self.placeholder, str(self.number))

    def hidden(self, translation: str) -> str | None:
        """Puts the placeholder back, if the translation has the number exactly once."""
        restored, count = re.subn(self._pattern, lambda _: self.placeholder, translation)
        return restored if count == 1 else None

    @property
    def _pattern(self) -> str:
        return rf"(?<![\w%{{])(?<!\d[.,]){self.number}(?![.,]?\d)"


@dataclass(frozen=True)
class Form:
    """One of the target's plural forms."""

    name: str
    number: int | None  # one that takes this form, and so picks the source's form; None for a fraction

    def count(self, placeholder: str | None) -> Count | None:
        if placeholder is None or self.number is None or self.number > _LARGEST_SHOWN:
            return None
        return Count(placeholder, self.number)


# Translates a message's words. It may show the model a count's number, where one is given.
Say = Callable[[str, Count | None], str]


def cardinal_forms(rule: PluralRule, has_general_singular: bool) -> list[Form]:
    """Chooses a number for each form.

    Args:
        rule: The target's.
        has_general_singular: Whether the source's text for 1 has a placeholder, as `%d file` does and `One file` does
            not. Only then can it serve a form that 21 takes too, as in Russian.
    """
    forms = []
    for name, numbers in rule.items():
        larger = [number for number in numbers if number > 1]
        is_singular = 1 in numbers and 2 not in numbers and (has_general_singular or not larger)
        forms.append(Form(name, 1 if is_singular else next(iter(larger or numbers), None)))
    return forms


def ordinal_forms(rule: PluralRule) -> list[Form]:
    """Chooses a number for each form."""
    return [
        Form(name, next((n for n in numbers if n >= _SMALLEST_ORDINAL), max(numbers, default=None)))
        for name, numbers in rule.items()
    ]


# Translates ICU messages with `plural`, `selectordinal` or `select`, a branch at a time.

CHOICE = re.compile(r"\{\s*+[^\s{},]++\s*+,\s*+(?:plural|selectordinal|select)\s*+,(?:\s*+offset:\s*+-?\d++)?")
# Each level may multiply the branches by six.
MAX_NESTING = 4
MAX_MESSAGE_CHARACTERS = 10_000
_LONGEST_SENTENCE = 500
_PARSER = Parser({"include_indices": True, "require_other": False, "maximum_depth": MAX_NESTING + 1})

# The parser gives text as a string, and an argument as a dictionary. One with "options" is a choice.
_Argument = dict[str, Any]
_Nodes = list[str | _Argument]


def parse(message: str) -> _Nodes | None:
    """Returns the message's parts, or None if it is malformed, too long or nested too deep."""
    try:
        return _PARSER.parse(message) if len(message) <= MAX_MESSAGE_CHARACTERS else None
    except SyntaxError:
        return None


def is_unclosed(text: str) -> bool:
    """Says whether a choice starts in the text and does not end there."""
    return text.count("{") > text.count("}") and bool(CHOICE.search(text))


@dataclass(frozen=True)
class IcuTranslation:
    """Writes one message in another language. Names, keywords and layout stay as they are."""

    message: str
    source: str
    target: str
    say: Say

    def of(self, nodes: _Nodes, plural: _Argument | None = None, form: Form | None = None) -> str:
        """Translates a whole message, or the branch for one `form` of a `plural`."""
        choices = [n for n, node in enumerate(nodes) if isinstance(node, dict) and "options" in node]
        if len(choices) == 1 and (around := _sentence_around(nodes, choices[0])):
            return around.lead + self._choice(around.choice, around.before, around.after) + around.trail
        builder, counts = TextBuilder(), set()
        for node in nodes:
            if isinstance(node, str):
                builder.words(node)
            elif "options" in node:
                builder.code(self._choice(node, [], []))
            else:
                builder.code(written := self.message[node["start"] : node["end"]])
                if plural and (node.get("hash") or (node["name"] == plural["name"] and not plural["offset"])):
                    counts.add(written)
        text = builder.text()
        placeholder = next((tag for tag, markup in text.codes.items() if markup in counts), None)
        words = self.say(text.words, form.count(placeholder) if form else None)
        return Text(words, text.codes).written(lambda part: self._quoted(part, plural is not None))

    def _choice(self, choice: _Argument, before: _Nodes, after: _Nodes) -> str:
        written = self.message[choice["start"] : choice["end"] - 1]
        head = found[0] if (found := CHOICE.match(written)) else ""
        gap = written[len(head) : len(written) - len(written[len(head) :].lstrip())]
        options, plural = choice["options"], None if choice["type"] == "select" else choice
        branches = [
            f"{name} {{{self.of(_within(before, nodes, after), plural)}}}"
            for name, nodes in options.items()
            if not plural or name.startswith("=")
        ]
        is_ordinal = choice["type"] == "selectordinal"
        rule = cldr_rule(self.source, is_ordinal)
        for form in self._forms(choice) if plural else ():
            name = next((name for name, numbers in rule.items() if form.number in numbers), "other")
            # `=1` does the singular's work in many English messages.
            exact = options.get("=1") if form.number == 1 and not choice["offset"] else None
            nodes = next(
                x for x in (options.get(name), exact, options.get("other"), [*options.values()][-1]) if x is not None
            )
            branches.append(f"{form.name} {{{self.of(_within(before, nodes, after), plural, form)}}}")
        return head + gap + (gap or " ").join(branches) + written[len(written.rstrip()) :] + "}"

    def _forms(self, choice: _Argument) -> list[Form]:
        if choice["type"] == "selectordinal":
            return ordinal_forms(cldr_rule(self.target, True))
        singular = choice["options"].get("one", ())
        shows_number = any(isinstance(node, dict) and node["name"] == choice["name"] for node in singular)
        return cardinal_forms(cldr_rule(self.target), shows_number)

    def _quoted(self, words: str, is_in_plural: bool) -> str:
        """Quotes what ICU would read as syntax. In `l'{name}`, the apostrophe would hide the argument."""
        words = re.sub("'" if "''" in self.message else r"'(?=[{}#|']|$)|(?<=['{}#])'", "''", words)
        return re.sub("[{}#][{}#']*" if is_in_plural else "[{}][{}']*", r"'\g<0>'", words)


@dataclass(frozen=True)
class _Sentence:
    lead: str
    before: _Nodes
    choice: _Argument
    after: _Nodes
    trail: str


def _sentence_around(nodes: _Nodes, index: int) -> _Sentence | None:
    """Finds the words round a choice, to be moved into each branch so that the model reads whole sentences."""
    before, choice, after = nodes[:index], nodes[index], nodes[index + 1 :]
    lead = trail = ""
    if before and isinstance(first := before[0], str):
        lead, before[0] = first[: len(first) - len(first.lstrip())], first.lstrip()
    if after and isinstance(last := after[-1], str):
        trail, after[-1] = last[len(last.rstrip()) :], last.rstrip()
    # Within the choice, `#` would be another number. Other lines are not part of its sentence.
    if any("\n" in node if isinstance(node, str) else node.get("hash") for node in before + after):
        return None
    if (
        sum(len(node) if isinstance(node, str) else node["end"] - node["start"] for node in before + after)
        > _LONGEST_SENTENCE
    ):
        return None
    return _Sentence(lead, before, choice, after, trail) if isinstance(choice, dict) else None


def _within(before: _Nodes, branch: _Nodes, after: _Nodes) -> _Nodes:
    if not any(before) and not any(after):
        return branch
    joined: _Nodes = []
    for node in [*before, *branch, *after]:
        if isinstance(node, str) and joined and isinstance(last := joined[-1], str):
            has_space = last[-1:].isspace() or node[:1].isspace()
            joined[-1] = f"{last.rstrip()} {node.lstrip()}" if has_space else last + node
        else:
            joined.append(node)
    return joined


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
        if source is None or not CHOICE.search(message.words) or self._is_remembered(message.words, source, target):
            return Text(say(message.words, None), message.codes)
        nodes = parse(message.words)
        words = IcuTranslation(message.words, source, target, say).of(nodes) if nodes else message.words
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
