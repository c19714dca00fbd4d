"""Translates messages: plain text, plurals, ICU messages and Java's choices."""

import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import starmap
from typing import Any, cast

import regex
from pyicumessageformat import Parser

from hf_zeroshot.common.errors import UsageError
from hf_zeroshot.common.languages import parse_code
from hf_zeroshot.common.progress import progress_bar
from hf_zeroshot.decoding.text_translator import Translation
from hf_zeroshot.decoding.translator import Translator
from hf_zeroshot.formats.document import TAG, Message, Plural, PluralRule, Text, TextBuilder, cldr_rule, texts_of
from hf_zeroshot.text.spans import Glossary, is_prose, placeholders

# A model would write a larger number with separators, and spell out a smaller ordinal.
_LARGEST_SHOWN, _SMALLEST_ORDINAL = 999, 13
_NUMERIC = re.compile(r"^%[^{]*[diu]$|^%L?n$|(?<![a-z])(?:n|num|number|count|total|quantity)\b", re.IGNORECASE)
_UNNUMBERED = re.compile(r"%[^($]*[A-Za-z@]|\{(?::.*)?\}")


@dataclass(frozen=True)
class Count:
    """The placeholder for a message's number, and a number to show in its place, so that a model inflects for it."""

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
    number: int | None  # picks the source's form; None picks the general one
    shown: int | None  # takes this form in the target; None for a fraction

    def count(self, placeholder: str | None) -> Count | None:
        if placeholder is None or self.shown is None or self.shown > _LARGEST_SHOWN:
            return None
        return Count(placeholder, self.shown)


# Translates a message's words. It may show the model a count's number, where one is given.
Say = Callable[[str, Count | None], str]


def cardinal_forms(rule: PluralRule, is_general: Callable[[int], bool]) -> list[Form]:
    """Chooses the source's text, and a number to show in it, for each form.

    Args:
        rule: The target's.
        is_general: Whether the source's text for a number can serve others too, as `%d file` can and `One file`
            can't. The form for 1 also takes 21 in Russian, and 0 in French.
    """
    forms = []
    for name, numbers in rule.items():
        is_singular = 1 in numbers and 2 not in numbers
        ordered = sorted(numbers, key=lambda n: n == 0 or (n == 1 and not is_singular))
        number = next((n for n in ordered if len(numbers) == 1 or (n > 0 and is_general(n))), None)
        forms.append(Form(name, number, next(iter(ordered), None) if number is None else number))
    return forms


def _counted(singular: str, general: str, count: str) -> str | None:
    """Turns `One new file` into `%d new file`, if the general form has its count in that word's place."""
    own, other = singular.split(" "), general.split(" ")
    index = other.index(count) if count in other[:-1] and len(own) == len(other) else None
    if index is None or not own[index].isalpha() or own[index + 1][:3] != other[index + 1][:3]:
        return None
    return " ".join([*own[:index], count, *own[index + 1 :]])


CHOICE = re.compile(r"\{\s*+[^\s{},]++\s*+,\s*+(?:plural|selectordinal|select)\s*+,(?:\s*+offset:\s*+-?\d++)?")
# Each level may multiply the branches by six.
MAX_NESTING = 4
MAX_MESSAGE_CHARACTERS = 10_000
_LONGEST_SENTENCE = 500
# In `l'{name}`, ICU would hide the argument, and Flutter would show a doubled apostrophe.
_ELISION = re.compile(r"(?<=\w)'(?=\{|<x\d)")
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
    """Writes an ICU message in another language, a branch at a time. Names, keywords and layout stay as they are."""

    message: str
    source: str
    target: str
    say: Say

    def of(self, nodes: _Nodes, plural: _Argument | None = None, form: Form | None = None) -> str:
        """Translates a whole message, or the branch for one `form` of a `plural`."""
        choices = [n for n, node in enumerate(nodes) if isinstance(node, dict) and "options" in node]
        if len(choices) == 1 and (whole := self._as_whole_sentences(nodes, choices[0])):
            return whole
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
        words = _ELISION.sub("’", self.say(text.words, form.count(placeholder) if form else None))
        return Text(words, text.codes).written(lambda part: self._quoted(part, plural is not None))

    def _as_whole_sentences(self, nodes: _Nodes, index: int) -> str | None:
        """Moves the words round a choice into each branch, if it can, so that the model reads whole sentences."""
        before, choice, after = nodes[:index], cast(_Argument, nodes[index]), nodes[index + 1 :]
        lead = trail = ""
        if before and isinstance(first := before[0], str):
            lead, before[0] = first[: len(first) - len(first.lstrip())], first.lstrip()
        if after and isinstance(last := after[-1], str):
            trail, after[-1] = last[len(last.rstrip()) :], last.rstrip()
        # Within the choice, `#` would be another number. Other lines are not part of its sentence.
        if any("\n" in node if isinstance(node, str) else node.get("hash") for node in before + after):
            return None
        lengths = (len(node) if isinstance(node, str) else node["end"] - node["start"] for node in before + after)
        return lead + self._choice(choice, before, after) + trail if sum(lengths) <= _LONGEST_SENTENCE else None

    def _choice(self, choice: _Argument, before: _Nodes, after: _Nodes) -> str:
        written = self.message[choice["start"] : choice["end"] - 1]
        head = found[0] if (found := CHOICE.match(written)) else ""
        gap = written[len(head) : len(written) - len(written[len(head) :].lstrip())]
        options, plural = choice["options"], None if choice["type"] == "select" else choice
        # Flutter reads `zero` as `=0` in a language that has no such form.
        is_zero_exact = not any("zero" in cldr_rule(language) for language in (self.source, self.target))
        exact = [name for name in options if not plural or name.startswith("=") or (name == "zero" and is_zero_exact)]
        branches = [f"{name} {{{self.of(_within(before, options[name], after), plural)}}}" for name in exact]
        for form, nodes in self._forms(choice) if plural else ():
            branches.append(f"{form.name} {{{self.of(_within(before, nodes, after), plural, form)}}}")
        return head + gap + (gap or " ").join(branches) + written[len(written.rstrip()) :] + "}"

    def _forms(self, choice: _Argument) -> list[tuple[Form, _Nodes]]:
        """Pairs each of the target's forms with the branch to translate for it."""
        options, is_ordinal = choice["options"], choice["type"] == "selectordinal"
        # `=1` does the singular's work in many English messages.
        singular = "=1" if "one" not in options and "=1" in options and not choice["offset"] else None

        def branch(number: int | None) -> _Nodes:
            name = next((name for name, x in cldr_rule(self.source, is_ordinal).items() if number in x), "other")
            nodes: _Nodes = options.get(singular if singular and number == 1 else name, options.get("other"))
            return [*options.values()][-1] if nodes is None else nodes

        def is_general(number: int) -> bool:
            if any(isinstance(x, dict) and x["name"] == choice["name"] for x in branch(number)):
                return True
            # The count may be another argument, or an inline code, as in Angular's XLIFF.
            own, general = (_count_arguments(branch(n)) for n in (number, None))
            return own >= general and not (singular and number == 1)

        rule = cldr_rule(self.target, is_ordinal)
        if "=0" in options and not choice["offset"]:
            rule = {name: [number for number in numbers if number] or numbers for name, numbers in rule.items()}
        if is_ordinal:
            shown = (next((n for n in x if n >= _SMALLEST_ORDINAL), max(x, default=None)) for x in rule.values())
            return [(Form(name, number, number), branch(number)) for name, number in zip(rule, shown, strict=True)]
        count = next((x for x in branch(None) if isinstance(x, dict) and x["name"] == choice["name"]), None)
        one, other = ("".join(x if isinstance(x, str) else "\0" for x in branch(n)) for n in (1, None))
        counted = _counted(one, other, "\0") if count and "\0" not in one else None
        forms = cardinal_forms(rule, lambda number: is_general(number) or (number == 1 and bool(counted)))
        nodes = [count if count and part == "\0" else part for part in (counted or "").partition("\0")]
        return [(x, nodes if counted and x.number == 1 and rule[x.name] != [1] else branch(x.number)) for x in forms]

    def _quoted(self, words: str, is_in_plural: bool) -> str:
        """Quotes what ICU would read as syntax."""
        words = re.sub("'" if "''" in self.message else r"'(?=[{}#|']|$)|(?<=['{}#])'", "''", words)
        return re.sub("[{}#][{}#']*" if is_in_plural else "[{}][{}']*", r"'\g<0>'", words)


def _count_arguments(nodes: _Nodes) -> int:
    return sum(len(TAG.findall(node)) if isinstance(node, str) else 1 for node in nodes)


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


_JAVA_CHOICE_START = re.compile(r"\{\s*\w+\s*,\s*(?i:choice)\s*,")
_JAVA_CHOICE = regex.compile(
    rf"(?P<head>{_JAVA_CHOICE_START.pattern})(?:(?P<limit>\|?\s*-?[\d.∞]++\s*[#<≤])"
    r"(?P<words>(?:[^{}|#<≤]|\{[^{}|]*+\})*+))++\}"
)
_JAVA_CHOICE_SYNTAX = re.compile("[|#<≤\n]")
# MediaWiki's, whose branches would pass for a placeholder.
_UNKNOWN_CHOICE = re.compile(r"\{\{(?:PLURAL|GENDER):", re.IGNORECASE)


def _java_choices(message: str, say: Say) -> str:
    """Translates a message with `{0,choice,0#no files|1#one file}`, unless it has quoted or nested syntax."""

    def said(words: str) -> str:
        # An apostrophe would need doubling once or twice, by whether its branch has an argument.
        return say(words.replace("''", "'"), None).replace("'", "’")

    def choice(found: regex.Match[str], before: str = "", after: str = "") -> str:
        branches = (_JAVA_CHOICE_SYNTAX.sub("", said(before + words + after)) for words in found.captures("words"))
        return found["head"] + "".join(map(str.__add__, found.captures("limit"), branches)) + "}"

    choices = list(_JAVA_CHOICE.finditer(message))
    if len(choices) < len(_JAVA_CHOICE_START.findall(message)) or re.search("'[{}|#<]'", message):
        return message
    before, after = message[: choices[0].start()], message[choices[0].end() :]
    if len(choices) == 1 and not _JAVA_CHOICE_SYNTAX.search(before + after):
        return choice(choices[0], before, after)
    builder, position = TextBuilder(), 0
    for found in choices:
        builder.words(message[position : found.start()])
        builder.code(choice(found))
        position = found.end()
    builder.words(message[position:])
    text = builder.text()
    return Text(said(text.words), text.codes).written()


# Small blocks keep the progress bar moving, and large ones fill a GPU.
_SMALLEST_BLOCK, _LARGEST_BLOCK, _BLOCKS = 256, 4096, 25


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
        self.languages, self.sources = translator.languages, translator.sources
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

    def has_terms(self, message: Message, source: str, target: str) -> bool:
        """Says whether the glossary has a term that stands in the message."""
        terms = self._glossary.between(source, target) if self._glossary else None
        return bool(terms and any(terms.find(text.words) for text in texts_of(message)))

    def recall(self, message: Message, context: str, source: str, target: str, rule: PluralRule) -> Message | None:
        """Returns the glossary's translation of the whole message, if it has one with all the forms of `rule`."""
        first = message.form_for(1, source) if isinstance(message, Plural) else message
        forms = [Text(words, first.codes) for words in self._recalled(first.words, source, target, context)]
        if isinstance(message, Text):
            return next(iter(forms), None)
        # Catalogues have no form for fractions, and seldom one for millions.
        if len(forms) < sum(min(numbers) <= _LARGEST_SHOWN for numbers in rule.values() if numbers):
            return None
        return Plural({name: forms[min(index, len(forms) - 1)] for index, name in enumerate(rule)}, rule)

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
        known[None] = {words: Translation(words, frozenset()) for words in wanted.pop(None, ())}
        with progress_bar(title or "", sum(map(len, wanted.values())), "strings", shown=bool(title)) as bar:
            for source, strings in wanted.items():
                ordered = sorted(strings, key=len) if title else list(strings)
                size = min(max(_SMALLEST_BLOCK, len(ordered) // _BLOCKS), _LARGEST_BLOCK) if title else len(ordered)
                for start in range(0, len(ordered), size or 1):
                    block = ordered[start : start + size]
                    known[source].update(zip(block, self._checked(block, cast(str, source), target), strict=True))
                    bar.update(len(block))
        return [
            _translated(partial(self._assembled, message, source, target, rule), known[source])
            for message, source in zip(messages, sources, strict=True)
        ]

    def _checked(self, texts: list[str], source: str, target: str) -> list[Translation]:
        via = self._via and [code for code in self._via if not any(is_same(code, end) for end in (source, target))]
        glossary = self._glossary if self._glossary and self._glossary.covers(source, target) else None
        return self._translate(texts, source, target, via, glossary=glossary)

    def _recalled(self, words: str, source: str, target: str, context: str = "") -> Sequence[str]:
        return self._glossary.recall(words, source, target, context) if self._glossary else ()

    def _assembled(self, message: Message, source: str | None, target: str, rule: PluralRule, say: Say) -> Message:
        """Puts the message together from what `say` makes of its parts. One that can't be taken apart stays."""
        is_given = source is None or any(self._recalled(text.words, source, target) for text in texts_of(message))
        if isinstance(message, Plural):
            return _plural(message, source or target, rule, (lambda words, _: say(words, None)) if is_given else say)
        words = message.words
        if source is None or is_given or not ("{" in words or message.codes):
            words = say(words, None)
        elif CHOICE.search(words):
            nodes = None if _JAVA_CHOICE_START.search(words) else parse(words)
            words = IcuTranslation(words, source, target, say).of(nodes) if nodes else words
            # A branch that the target has no form for takes its codes with it.
            return Text(words, {tag: code for tag, code in message.codes.items() if tag in words})
        elif _JAVA_CHOICE_START.search(words):
            words = _java_choices(words, say)
        elif not _UNKNOWN_CHOICE.search(words):
            words = say(words, None) if "'{" in words else _ELISION.sub("’", say(words, None))
        return Text(words, message.codes)


def has_prose(message: Message) -> bool:
    """Says whether the message has words to translate. Those of a choice lie within what looks like a placeholder."""
    choices = (CHOICE, _JAVA_CHOICE_START, _UNKNOWN_CHOICE)
    return any(is_prose(text.words) or any(x.search(text.words) for x in choices) for text in texts_of(message))


def is_same(first: str, second: str) -> bool:
    """Says whether two codes name one language, in one script and one region."""
    own, other = parse_code(first), parse_code(second)
    return own.full == other.full if own and other else first == second


def _plural(message: Plural, source: str, rule: PluralRule, say: Say) -> Plural:
    def held(text: Text) -> list[str]:
        return placeholders(" ".join([text.words, *text.codes.values()]))

    def is_general(number: int) -> bool:
        return len(held(message.form_for(number, source))) >= len(held(general)) or (number == 1 and bool(counted))

    singular, general = message.form_for(1, source), message.form_for(None, source)
    # The count is what the singular leaves out, or else it is usually the last number, as in `%d of %d matches`.
    left_out = [x for x in held(general) if x not in held(singular)]
    likely = left_out or list(filter(_NUMERIC.search, held(general))) or held(general)[:1]
    counted = _counted(singular.words, general.words, left_out[0]) if len(left_out) == 1 else None
    forms = {}
    for form in cardinal_forms(rule, is_general):
        text = message.form_for(form.number, source)
        words = counted if counted and form.number == 1 and rule[form.name] != [1] else text.words
        count = next((tag for tag, code in text.codes.items() if likely[-1] in code), likely[-1]) if likely else None
        forms[form.name] = Text(say(words, form.count(count)), text.codes)
    return Plural(forms)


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
            # A program fills `%s` and `%d` from left to right, and the model was free to move the number.
            before, after = (list(filter(_UNNUMBERED.fullmatch, placeholders(x))) for x in (core, restored or ""))
            if restored and before == after and len(known[example].faults) <= len(chosen.faults):
                chosen = replace(known[example], text=restored)
        used.append(chosen)
        return words.replace(core, chosen.text.strip(), 1)

    result = assemble(say)
    words = "\n".join(text.words for text in texts_of(result))
    # With nothing used, it has a choice that can't be taken apart, whose keywords the model would translate.
    faults = frozenset().union(*(part.faults for part in used)) if used else frozenset({"untranslated"})
    confidence = min((part.confidence for part in used), default=0.0)
    missing = "".join(dict.fromkeys("".join(part.missing_characters for part in used)))
    return TranslatedMessage(result, Translation(words, faults, confidence=confidence, missing_characters=missing))
