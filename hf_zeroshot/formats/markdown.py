"""Reads and writes Markdown: CommonMark with GitHub's tables, MDX, and what site generators add."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cache
from itertools import accumulate, pairwise

import regex
from markdown_it import MarkdownIt
from markdown_it.rules_block import StateBlock
from markdown_it.rules_inline import StateInline
from markdown_it.token import Token

from hf_zeroshot.formats.document import TAG, Document, Draft, Edit, Text, TextBuilder, Unit, texts_of, unwrapped
from hf_zeroshot.text.spans import UNTRANSLATABLE_TAG

_FRONT_MATTER = re.compile(r"(---|\+\+\+)[ \t]*\n(?!\s*\n)(?:.*\n)*?(?:\1|\.\.\.)[ \t]*$", re.MULTILINE)
_SHOWN_FIELD = re.compile(r"^(?:(?:sub)?title|description|summary|sidebar_label) ?[:=].*[\w>|]", re.MULTILINE)
_BRACES = r"(?P<braces>\{(?:[^{}]++|(?&braces))*+\})"
_COMPONENT = rf"""</?[A-Z][a-z][\w.]*+(?:\s(?:[^<>{{"]++|"[^"]*+"|{_BRACES})*+)?/?>"""
_ELEMENT = r"<(?P<tag>\w++)(?:(?!</?(?P=tag)\b).|<(?P=tag)\b(?:(?!</?(?P=tag)\b).)*+</(?P=tag)>)*+</(?P=tag)>"
_TEMPLATE_TAG = r"\{%(?:(?!%\}|\{%)[\s\S])*+%\}|\{\{[<%](?:(?![>%]\}\}|\{\{)[\s\S])*+[>%]\}\}"
_CODE_BODIES = "highlight|code|codeblock|comment|math|katex|mermaid"
# Blocks that stay as they are. A reader sees the words of a `title`, and of some attributes.
_EXTENSIONS = (
    r"\$\$(?:[^$\n]|\$(?!\$)|\n(?!\n))*+\$\$|\\\[\n[\s\S]*?\\\]|\\begin\{(?P<name>[\w*]++)\}[\s\S]*?\\end\{(?P=name)\}",
    r"""(?:import (?:[^\n]* from ['"]|['"]|[\w, ]*+\{)|export (?:const|let|var|function|default|class|async|[{*]) ?)"""
    r"(?:.|\n++[ \t})\]]|\n(?!\n))*+",
    rf"\{{%-? *+(?P<name>{_CODE_BODIES})\b[\s\S]*?\{{%-? *+end(?P=name) *+-?%\}}",
    rf"\{{\{{[<%] *+(?P<name>{_CODE_BODIES})\b[\s\S]*?\{{\{{[<%] *+/ ?(?P=name) *+[>%]\}}\}}",
    rf"(?=<(?:div|section|details|blockquote)\b)(?={UNTRANSLATABLE_TAG.pattern})(?s:{_ELEMENT})",
    r"<(?P<name>Code\w*+)[^<>]*+(?<!/)>[\s\S]*?</(?P=name)>",
    rf"(?:(?:{_TEMPLATE_TAG}|{_COMPONENT})[ \t]*+)++",
    rf"(?=\{{ ?[#:./]|\{{[^}}\n]*+\n){_BRACES}",
    r"(?::{2,}+|///) ?(?:\{[^{}\n]*+\}|[\w.-]*+)(?P<title>.*)(?:\n:[\w-]++:.*)*+",
    r"\[![\w-]++\][+-]?(?P<title>.*)|\*\[[^\]]++\]:(?P<title>.*)",
    r"\[TOC\]|\[\[[^\[\]]++\]\]|\([\w-]++\)=|(?:-+8<-+|<<<) .*",
)
_EXTENSION = regex.compile(
    rf"(?:{'|'.join(_EXTENSIONS).replace(_BRACES, '(?&braces)')})[ \t]*+(?=\n|$)(?(DEFINE){_BRACES})"
)
# Each block that starts like an extension is searched so far for its end, which keeps time linear.
_LONGEST_EXTENSION = 20_000
# What is indented below a callout, a tab, a footnote or a definition is prose, as in a list item, and not code.
_CALLOUT = re.compile(r"""^([> \t]*+)(?:(?:!!!|\?\?\?\+?) [\w -]++|===[!+]? (?="))(.*)$""", re.MULTILINE)
_DEFINITION = re.compile(r"^(?:\[\^[^\s\[\]]++\])?:[ \t]++", re.MULTILINE)
_PROSE_FENCE = re.compile(r"\{(?:note|tip|hint|warning|important|caution|admonition|tab.*)\}|ad-\w|admonish")
_SHOWN_ATTRIBUTE = re.compile(
    r"""\b(?:alt|title|label|caption|placeholder|description|content|text|header|summary|tab name)="""
    r"""["'][^"']*?[^\W\d_]{2}|\{[%<] *+(?:tab +\w|(?:tab|notice|callout|admonition|alert|details)\b[^{}="]*+")"""
)
_NOT_SHOWN = regex.compile(
    rf"""<(script|style|pre|code|svg|math)\b.*?</\1>|(?={UNTRANSLATABLE_TAG.pattern}){_ELEMENT}|<!--.*?-->"""
    r"|<[^<>]*+>|\{[^{}]*+\}|&\w++;|\b(?:https?://|www\.)\S++",
    regex.DOTALL | regex.IGNORECASE,
)
_WORD = re.compile(r"[^\W\d_]{2}")
_CHECK_BOX = re.compile(r"\[[ xX]\][ \t]+")
_ANCHOR = re.compile(r" ?(?:\\?\{ ?[#:./][^{}]*+\}|(?<=\S)\[\[[\w.-]++\]\])$| \^[\w-]++$")
_VERBATIM = regex.compile(
    r"\[\^[^\s\[\]]++\]|\[\[[^\[\]]++\]\](?!\()|\$\$[^$]++\$\$|\$(?![\s\d])[^$\n]++(?<!\s)\$(?!\w)|\\\([^\n]*?\\\)"
    r"|\{\{[^{}]*+\}\}|\{%[^{}]*%\}|(?<!\w)(?::[a-z][\w+-]++:|\+\+[\w-]++(?:\+[\w-]++)*+\+\+)(?!\w)"
    r"|<[\w+.-]++[:@][^\s<>]++>"
    rf"|<(code|kbd|samp)\b[^<>]*+>[^<]*+</\1>|(?={UNTRANSLATABLE_TAG.pattern}){_ELEMENT}"
    rf"|(?P<component>(?=<[^<>]*=\{{){_COMPONENT})",
    regex.DOTALL,
)
_EMPHASIS = {"*": "em", "_": "em", "**": "strong", "__": "strong", "~~": "del"}
_SPECIAL = re.compile(r"[\\`*_\[\]<|~]")
_BLOCK_START = re.compile(r"^(\d{1,9}(?=[.)](?: |$))|(?=#{1,6}(?: |$)|[-+*](?: |$)|>))")

_Rule = Callable[[StateInline, bool], bool]


class Markdown(Document):
    """A .md file. A unit is a paragraph, a heading or a table's cell, with its inline markup as codes."""

    format = "markdown"
    suffixes = (".md", ".markdown", ".mdx")

    def _read(self) -> Iterable[Unit]:
        lines = re.findall(r"[^\r\n]*+(?:\r\n?|\n|$)", self.text)
        starts = list(accumulate(map(len, lines), initial=0))
        parser = _parser(is_mdx=".mdx" in self.name.lower())
        references: dict[str, object] = {}
        tokens = parser.parse(self._shown_to_parser(), references)
        self._places: dict[Unit, tuple[int, int, str]] = {}  # with the HTML tag of the block
        position = 0
        for block, token in pairwise([Token("start", "", 0), *tokens]):
            self.skipped_lines.update(_skipped_lines(block, token))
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
                self.skipped_lines.add(first + 1)
                continue
            box, anchor = _CHECK_BOX.match(token.content), _ANCHOR.search(token.content)
            if box or anchor:
                lead, trail = (len(found[0]) if found else 0 for found in (box, anchor))
                start, end = start + lead, end - trail
                (token,) = parser.parseInline(token.content[lead : len(token.content) - trail], references)
            # What a line after a hard break starts with, to stay in the same quotation or list item.
            margin = lines[last][: lines[last].rfind(parts[-1])]
            _collect(token.children or [], builder := TextBuilder(), self.newline + margin)
            text = builder.text()
            unit = Unit(str(start), first + 1, Text(unwrapped(text.words), text.codes))
            self._places[unit] = start, end, block.tag
        return self._places

    def _shown_to_parser(self) -> str:
        """Returns the text with CommonMark in place of the lines whose extension changes how others are read."""
        text = re.sub(r"\r\n?", "\n", self.text)
        if front := _FRONT_MATTER.match(text):
            self.skipped_lines.update(_lines_with(_SHOWN_FIELD, front[0], 1))
            text = "\n" * front[0].count("\n") + text[front.end() :]
        # A callout's title is passed on, to be counted unless it is within code.
        return _DEFINITION.sub("-   ", _CALLOUT.sub(r"\1-   ::: callout \2", text))

    def _edits(self, drafts: Mapping[Unit, Draft], language: str) -> Iterator[Edit]:
        for unit, draft in drafts.items():
            start, end, tag = self._places[unit]
            written = _written(draft.text, TAG.sub("", texts_of(unit.source)[0].words))
            if tag in ("th", "td"):
                written = re.sub(r"(?<!\\)\|", r"\\|", written)
            yield Edit(start, end, _BLOCK_START.sub(r"\1\\", written) if tag == "p" else written)


def _lines_with(pattern: re.Pattern[str], text: str, first: int) -> Iterator[int]:
    return (number for number, line in enumerate(text.split("\n"), first) if pattern.search(line))


def _skipped_lines(previous: Token, token: Token) -> Iterator[int]:
    """Finds the lines of a block on which a reader sees words that are in no unit."""
    first = token.map[0] + 1 if token.map else 0
    # What is indented within a component is parsed as code, and is mostly prose.
    is_in_component = token.type == "code_block" and previous.content.lstrip().startswith("<")
    if token.type == "html_block" or is_in_component:
        shown = _NOT_SHOWN.sub(lambda hidden: " " + "\n" * hidden[0].count("\n"), token.content)
        yield from _lines_with(_WORD, shown, first)
    elif token.type == "extension":
        yield from _lines_with(_WORD, re.sub(r"\{.*\}", "", token.info), first)
    elif token.type == "fence" and _PROSE_FENCE.match(token.info):
        yield first
    if token.type in ("html_block", "extension"):
        yield from _lines_with(_SHOWN_ATTRIBUTE, token.content, first)
    for child in token.children or ():
        is_titled_link = _WORD.search(str(child.attrs.get("title", "")))
        if is_titled_link or (child.type == "html_inline" and _SHOWN_ATTRIBUTE.search(child.content)):
            yield first


@cache
def _parser(is_mdx: bool = False) -> MarkdownIt:
    parser = MarkdownIt("commonmark").enable(["table", "strikethrough"]).disable("text_join")
    if is_mdx:
        parser.disable("code")  # MDX has no indented code
    parser.block.ruler.before("fence", "extension", _extension, {"alt": ["paragraph", "reference", "blockquote"]})
    parser.validateLink = lambda _: True  # type: ignore[method-assign, assignment]
    parser.inline.ruler.before("escape", "verbatim", _verbatim)
    rules = dict(zip(parser.inline.ruler.get_active_rules(), parser.inline.ruler.getRules(""), strict=True))
    for name in ("backticks", "link", "image", "escape"):
        parser.inline.ruler.at(name, _keeping_source(rules[name], name))
    return parser


def _extension(state: StateBlock, line: int, end_line: int, silent: bool) -> bool:
    """Reads one of `_EXTENSIONS` as a block."""
    start = state.bMarks[line] + state.tShift[line]
    found = _EXTENSION.match(state.src, start, min(start + _LONGEST_EXTENSION, state.eMarks[end_line - 1]))
    if found and not silent:
        state.line = line + found[0].count("\n") + 1
        token = state.push("extension", "", 0)
        token.map, token.content, token.info = [line, state.line], found[0], found["title"] or ""
    return bool(found)


def _verbatim(state: StateInline, silent: bool) -> bool:
    """Reads a footnote's mark, a formula, a template's tag, an address or a key's name as code."""
    found = _VERBATIM.match(state.src, state.pos, state.posMax)
    if found:
        state.pos = found.end()
        if not silent:
            token = state.push("html_inline" if found["component"] else "code_inline", "", 0)
            token.content = token.meta["source"] = found[0].replace("\n", " ")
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
