"""Translates ICU messages with `plural`, `selectordinal` or `select`, a branch at a time."""

import re
from dataclasses import dataclass
from typing import Any

from pyicumessageformat import Parser

from hf_zeroshot.documents.plural_examples import Form, Say, cardinal_forms, ordinal_forms
from hf_zeroshot.formats.inline_codes import Text, TextBuilder
from hf_zeroshot.formats.plurals import cldr_rule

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
