"""Markdown, as CommonMark with GitHub's tables and strikethrough."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import accumulate, pairwise

from markdown_it import MarkdownIt, rules_inline
from markdown_it.rules_inline import StateInline
from markdown_it.token import Token

from hf_zeroshot.formats.document import TAG, Document, Draft, Edit, Text, TextBuilder, Unit, texts_of, unwrapped

# Extensions that site generators add. The parser is shown other lines in their place.
_FRONT_MATTER = re.compile(r"(---|\+\+\+)[ \t]*\n(?!\s*\n)(?:.*\n)*?(?:\1|\.\.\.)[ \t]*$", re.MULTILINE)
_FORMULA = re.compile(r"^[ \t]*\$\$[ \t]*\n(?:(?![ \t]*\$\$).+\n)*+[ \t]*\$\$[ \t]*$", re.MULTILINE)
_DIRECTIVE = re.compile(
    r"^([> \t]*+)(?::::.*|\[![A-Za-z]+\]|\[TOC\]|\{\{[<%].*[>%]\}\}|\{%.*%\}|import .* from ['\"].*)[ \t]*$",
    re.MULTILINE,
)
_ADMONITION = re.compile(r"^([> \t]*+)(?:!!!|\?\?\?\+?) \w.*$", re.MULTILINE)
_FOOTNOTE = re.compile(r"^\[\^[^\s\[\]]++\]:[ \t]", re.MULTILINE)
_CHECK_BOX = re.compile(r"\[[ xX]\][ \t]+")
_ANCHOR = re.compile(r" \{[#:.][^{}]*+\}$")
_VERBATIM = re.compile(
    r"\[\^[^\s\[\]]++\]|\$\$[^$]++\$\$|\$(?![\s\d])[^$\n]++(?<!\s)\$(?!\w)|\{\{[^{}]*+\}\}|\{%[^{}]*%\}"
    r"|<[\w+.-]++[:@][^\s<>]++>|<(code|kbd|samp)\b[^<>]*+>[^<]*+</\1>"
)
_EMPHASIS = {"*": "em", "_": "em", "**": "strong", "__": "strong", "~~": "del"}
_SPECIAL = re.compile(r"[\\`*_\[\]<|~]")
_BLOCK_START = re.compile(r"^(\d{1,9}(?=[.)](?: |$))|(?=#{1,6}(?: |$)|[-+*](?: |$)|>))")

_Rule = Callable[[StateInline, bool], bool]


@dataclass(frozen=True, slots=True)
class _Place:
    start: int
    end: int
    is_paragraph: bool
    is_cell: bool


class Markdown(Document):
    """A .md file. A unit is a paragraph, a heading or a table's cell, with its inline markup as codes."""

    format = "markdown"
    suffixes = (".md", ".markdown", ".mdx")

    def _read(self) -> Iterator[Unit]:
        lines = re.findall(r"[^\r\n]*+(?:\r\n?|\n|$)", self.text)
        starts = list(accumulate(map(len, lines), initial=0))
        tokens = _parser().parse(_without_extensions(re.sub(r"\r\n?", "\n", self.text)))
        self._places: dict[Unit, _Place] = {}
        position = 0
        for block, token in pairwise(tokens):
            if token.type != "inline" or not token.content or not token.map:
                continue
            first, is_cell = token.map[0], block.tag in ("th", "td")
            content = token.content.replace("|", r"\|") if is_cell else token.content
            parts = [part.strip() for part in content.split("\n")]
            last = first + len(parts) - 1
            if is_cell:
                start = self.text.find(content, max(position, starts[first]), starts[first + 1])
                end = position = start + len(content)
            else:
                start = self.text.rfind(parts[0], starts[first], starts[first + 1])
                end = self.text.rfind(parts[-1], starts[last], starts[last + 1]) + len(parts[-1])
            if not 0 <= start < end:
                continue
            children = token.children or []
            if children[0].type == "text" and (box := _CHECK_BOX.match(children[0].content)):
                start, children[0].content = start + box.end(), children[0].content[box.end() :]
            if children[-1].type == "text" and (anchor := _ANCHOR.search(children[-1].content)):
                end, children[-1].content = end - len(anchor[0]), children[-1].content[: anchor.start()]
            # What a line after a hard break starts with, to stay in the same quotation or list item.
            margin = lines[last][: lines[last].rfind(parts[-1])]
            _collect(children, builder := TextBuilder(), self.newline + margin)
            text = builder.text()
            unit = Unit(str(start), first + 1, Text(unwrapped(text.words), text.codes))
            self._places[unit] = _Place(start, end, block.tag == "p", is_cell)
        yield from self._places

    def _edits(self, drafts: Mapping[Unit, Draft], language: str) -> Iterator[Edit]:
        for unit, draft in drafts.items():
            place = self._places[unit]
            written = _written(texts_of(draft.message)[0], TAG.sub("", texts_of(unit.source)[0].words))
            if place.is_cell:
                written = re.sub(r"(?<!\\)\|", r"\\|", written)
            yield Edit(place.start, place.end, _BLOCK_START.sub(r"\1\\", written) if place.is_paragraph else written)


def _without_extensions(text: str) -> str:
    def blank(found: re.Match[str]) -> str:
        return "\n" * found[0].count("\n")

    if front_matter := _FRONT_MATTER.match(text):
        text = blank(front_matter) + text[front_matter.end() :]
    text = _DIRECTIVE.sub(r"\1", _FORMULA.sub(blank, text))
    # What is indented below these is prose, as in a list item, and not code.
    return _FOOTNOTE.sub("-   ", _ADMONITION.sub(r"\1-   #", text))


@cache
def _parser() -> MarkdownIt:
    parser = MarkdownIt("commonmark").enable(["table", "strikethrough"]).disable("text_join")
    parser.validateLink = lambda _: True  # type: ignore[method-assign, assignment]
    parser.inline.ruler.before("escape", "verbatim", _verbatim)
    rules = {
        "backticks": rules_inline.backtick,
        "link": rules_inline.link,
        "image": rules_inline.image,
        "escape": rules_inline.escape,
    }
    for name, rule in rules.items():
        parser.inline.ruler.at(name, _keeping_source(rule, name))
    return parser


def _verbatim(state: StateInline, silent: bool) -> bool:
    """Reads a footnote's mark, a formula, a template's tag, an address or a key's name as code."""
    found = _VERBATIM.match(state.src, state.pos, state.posMax)
    if found:
        state.pos = found.end()
        if not silent:
            state.push("code_inline", "", 0).meta["source"] = found[0].replace("\n", " ")
    return bool(found)


def _keeping_source(rule: _Rule, name: str) -> _Rule:
    """Makes an inline rule note, on its last token, the markup that it read, which the tokens alone don't tell."""

    def noting(state: StateInline, silent: bool) -> bool:
        start, count = state.pos, len(state.tokens)
        if not rule(state, silent):
            return False
        if not silent and len(state.tokens) > count:
            source = state.src[start : state.pos]
            if name in ("link", "image"):
                opening = start + (name == "image")
                closing = state.md.helpers.parseLinkLabel(state, opening)
                source = state.src[closing : state.pos]
                # The text is also the name of the link's definition, which is not translated.
                source = f"]{state.src[opening:closing]}]" if source in ("]", "][]") else source
            state.tokens[-1].meta["source"] = source if name == "escape" else source.replace("\n", " ")
        return True

    return noting


def _collect(tokens: Sequence[Token], builder: TextBuilder, line_break: str) -> None:
    for token in tokens:
        source = token.meta.get("source", token.markup)
        if token.type == "text":
            builder.words(token.content)
        elif token.type == "softbreak":
            builder.words("\n")
        elif token.type == "hardbreak":
            builder.code(("\\" if source else "  ") + line_break)
        elif token.type == "image":
            builder.opening("![", "image")
            _collect(token.children or [], builder, line_break)
            builder.closing(source, "image")
        elif token.type == "html_inline":
            tag = re.match(r"<(/?)([\w-]*)", token.content)
            add = builder.closing if tag and tag[1] else builder.opening
            add(token.content.replace("\n", " "), tag[2] if tag else "")
        elif token.type == "text_special" and (token.content.isalpha() or token.content == token.markup):
            # A letter's entity, or a backslash that escapes nothing, as in a Windows path.
            builder.words(token.content)
        elif token.nesting:
            add = builder.opening if token.nesting > 0 else builder.closing
            add("[" if token.type == "link_open" else source, f" {token.tag}")
        else:
            builder.code(source)


def _written(text: Text, source: str) -> str:
    """Writes a translation so that it has the source's markup, and no other."""

    def escaped(words: str) -> str:
        return _SPECIAL.sub(lambda sign: sign[0] if sign[0] in source else f"\\{sign[0]}", words)

    # Emphasis needs a word on its inner side.
    words = " ".join(re.split(r"[ \t\r\n]+", text.words))
    words = re.sub(r"((?:<g\d+>)++) ", r" \1", re.sub(r" ((?:</g\d+>)++)", r"\1 ", words))
    words = re.sub("  +", " ", words).strip(" ")
    written = Text(words, text.codes).written(escaped)
    emphases = {tag: _EMPHASIS[markup] for tag, markup in text.codes.items() if markup in _EMPHASIS}
    if emphases:
        tokens = _parser().parseInline(written)[0].children or []
        if sum(token.markup in _EMPHASIS and token.nesting != 0 for token in tokens) < len(emphases):
            # Between two Chinese signs, or within a word, only HTML can say it.
            html = {tag: f"</{name}>" if "/" in tag else f"<{name}>" for tag, name in emphases.items()}
            return Text(words, {**text.codes, **html}).written(escaped)
    return written
