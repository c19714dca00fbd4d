"""Each format gives its units and takes translations. Other programs' parsers judge what it writes."""

import json
import re
from typing import get_args
from xml.etree import ElementTree

import javaproperties
import polib
import pysubs2
import pytest
import webvtt
from hypothesis import given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from hf_zeroshot.cli import FormatName
from hf_zeroshot.common.errors import UsageError
from hf_zeroshot.formats import FORMATS, document
from hf_zeroshot.formats.document import TAG, Draft, Plural, State, Text, texts_of

PO = r"""# A title.
msgid ""
msgstr ""
"Language: de\n"
"Content-Type: text/plain; charset=UTF-8\n"
"Plural-Forms: nplurals=2; plural=n != 1;\n"

msgid "done"
msgstr   "Fer"  "tig"

#: a.c:1
#, c-format
#| msgid "old"
msgid "open \"%s\"\n"
msgstr ""

#,fuzzy
msgid "guessed"
msgstr "Geraten"

msgctxt "count"
msgid "%d file"
msgid_plural "%d files"
msgstr[0] ""
msgstr[1] ""

#~ msgid "gone"
#~ msgstr "Weg"
"""
XLIFF_1 = """<?xml version='1.0' encoding='UTF-8'?>
<!-- née -->
<xliff version='1.2' xmlns="urn:oasis:names:tc:xliff:document:1.2">
  <file source-language="en" original="a"><body>
    <trans-unit id="a"><source>done</source><target>Fertig</target></trans-unit>
    <trans-unit id="b">
      <source>save <g id="1">all</g> &amp; <x id="2"/> <bpt id="3">&lt;b></bpt>é<ept id="3">&lt;/b></ept></source>
    </trans-unit>
    <trans-unit id="c"><source>copy</source><target state="new">copy</target></trans-unit>
    <trans-unit id="d"><source>a. b.</source><seg-source><mrk mtype="seg" mid="1">a.</mrk> <mrk mtype="seg" mid="2"
      >b.</mrk></seg-source><target><mrk mtype="seg" mid="1">Eins.</mrk> <mrk mtype="seg" mid="2"/></target>
    </trans-unit>
    <group translate="no"><trans-unit id="e"><source>brand</source></trans-unit></group>
  </body></file>
</xliff>
"""
XLIFF_2 = """<x:xliff xmlns:x="urn:oasis:names:tc:xliff:document:2.0" version="2.0" srcLang="en"><x:file id="f">
  <x:unit id="a"><x:segment><x:source>save <x:pc id="1">all</x:pc><x:ph id="2"/></x:source></x:segment>
    <x:segment state="initial"><x:source>now</x:source><x:target /></x:segment></x:unit>
</x:file></x:xliff>
"""
JSON = '{\n  "a.b": "one",\n  "a": {"b": "two \\"x\\"", "n": 1.50},\n  "list": ["three", true]\n}\n'
PROPERTIES = "# note\nfirst\\ key = one \\\n    two\\n\nsecond:it''s {0}\nempty\n"
ANDROID = r"""<resources xmlns:xliff="urn:oasis:names:tc:xliff:document:1.2">
    <string name="app" translatable="false">app</string>
    <string name="link">@string/app</string>
    <string name="a">it\'s  <b>bold</b> &amp; <xliff:g id="n" example="two">%1$s</xliff:g>\n</string>
    <string name="b"><![CDATA[see <a href="x">this</a> & that]]></string>
    <string-array name="c"><item>" spaced  out"</item></string-array>
    <plurals name="d">
        <item quantity="one">%d day</item>
        <item quantity="other">%d days</item>
    </plurals>
</resources>
"""
SRT = """7
00:00:01,000 --> 00:00:02,000 X1:10
{\\an8}<i>this sentence goes on</i>
<i>over two lines.</i>

9
00:00:03,000 --> 00:00:04,000
- who is {name}?
- me.
"""
VTT = """WEBVTT
Language: en

NOTE not this

intro
00:01.000 --> 00:02.000 line:0 align:start
<v Roger Bingham>salt &amp;
<c.red>pepper</c></v>
"""
MARKDOWN = """---
title: stays
---
# a title {#id}

wrapped *prose* with `code`,
a [link](prices.html "tip"), ![alt](a.png) and [short].

> - [x] quoted\\
>   twice[^1]

```python
print("stays")
```

| head | `a\\|b` |
| --- | --- |
| cell | cell |

!!! note
    indented prose

[short]: https://example.com
[^1]: a note
"""
SAMPLES = [
    ("po", PO),
    ("xliff", XLIFF_1),
    ("xliff", XLIFF_2),
    ("json", JSON),
    ("properties", PROPERTIES),
    ("android", ANDROID),
    ("srt", SRT),
    ("vtt", VTT),
    ("markdown", MARKDOWN),
]


def opened(kind, text, name="sample"):
    return FORMATS[kind](text.encode(), name)


def shouted(words):
    return "".join(part if n % 2 else part.upper() for n, part in enumerate(re.split(r"(<[^>]*>|%\w|{\w+})", words)))


def filled(file, change=shouted, language="de", faults=()):
    def draft(message):
        if isinstance(message, Text):
            return Text(change(message.words), message.codes)
        rule = file.plural_rule(language)
        return Plural({name: draft(message.form_for(min(rule[name], default=None), "en")) for name in rule})

    units = [unit for unit in file.units if unit.state is State.EMPTY and texts_of(unit.source)[0].words]
    return file.filled({unit: Draft(draft(unit.source), faults) for unit in units}, language)


def replaced(text, *changes):
    for old, new in changes:
        assert text.count(old) == 1, old
        text = text.replace(old, new)
    return text


REVIEW = 'state="needs-review-translation" state-qualifier="mt-suggestion"'
REVIEW_2 = 'state="translated" subState="hf-zeroshot:needs-review"'
EXPECTED = [
    replaced(
        PO,
        ("#, c-format", "#, fuzzy, c-format"),
        ('n"\nmsgstr ""', 'n"\nmsgstr "OPEN \\"%s\\"\\n"'),
        ("msgctxt", "#, fuzzy\nmsgctxt"),
        ('[0] ""', '[0] "%d FILE"'),
        ('[1] ""', '[1] "%d FILES"'),
    ),
    replaced(
        XLIFF_1,
        ('original="a"', 'original="a" target-language="de"'),
        (
            "</ept></source>",
            f'</ept></source>\n      <target {REVIEW}>SAVE <g id="1">ALL</g> &amp; <x id="2"/> '
            '<bpt id="3">&lt;b></bpt>É<ept id="3">&lt;/b></ept></target>',
        ),
        ('state="new">copy', f"{REVIEW}>COPY"),
        ("<target><mrk", f"<target {REVIEW}><mrk"),
        ('mid="2"/>', 'mid="2">B.</mrk>'),
    ),
    replaced(
        XLIFF_2,
        ('"en"', '"en" trgLang="de"'),
        ("<x:segment>", f"<x:segment {REVIEW_2}>"),
        ('"2"/></x:source>', '"2"/></x:source><x:target>SAVE <x:pc id="1">ALL</x:pc><x:ph id="2"/></x:target>'),
        ('state="initial"', REVIEW_2),
        ("<x:target />", "<x:target>NOW</x:target>"),
    ),
    replaced(JSON, ("one", "ONE"), ('two \\"x', 'TWO \\"X'), ("three", "THREE")),
    "# note\nfirst\\ key = ONE TWO\\n\nsecond:IT''S {0}\nempty\n",
    replaced(
        ANDROID,
        (r"it\'s  <b>bold", r"IT\'S <b>BOLD"),
        ('see <a href="x">this</a> & that', 'SEE <a href="x">THIS</a> & THAT'),
        ('" spaced  out"', r"\u0020SPACED \u0020OUT"),
        ("day<", "DAY<"),
        ("days", "DAYS"),
    ),
    replaced(
        SRT,
        ("this sentence goes on</i>\n<i>over two lines.", "THIS SENTENCE GOES ON OVER TWO LINES."),
        ("who is", "WHO IS"),
        ("me.", "ME."),
    ),
    replaced(VTT, (": en", ": de"), ("salt &amp;\n<c.red>pepper", "SALT &amp; <c.red>PEPPER")),
    replaced(
        MARKDOWN,
        ("a title", "A TITLE"),
        ("wrapped *prose* with `code`,\na [link]", "WRAPPED *PROSE* WITH `code`, A [LINK]"),
        ("[alt](a.png) and [short].", "[ALT](a.png) AND [SHORT][short]."),
        *((word, word.upper()) for word in ("quoted", "twice", "head", "cell | cell", "indented prose", "a note")),
    ),
]


@pytest.mark.parametrize(("start", "newline"), [("", "\n"), ("\ufeff", "\r\n")], ids=["unix", "windows"])
@pytest.mark.parametrize("number", range(len(SAMPLES)), ids=[kind for kind, _ in SAMPLES])
def test_only_the_translations_change(number, start, newline):
    kind, text = SAMPLES[number]
    file = opened(kind, start + text.replace("\n", newline))
    assert filled(file).decode() == start + EXPECTED[number].replace("\n", newline)


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(st.sampled_from(SAMPLES), st.integers(0, 999), st.integers(0, 9), st.text('<>"\\\n\r &#[]{}é:=-`|*', max_size=3))
def test_a_changed_file_is_refused_with_its_line_or_comes_back_as_it_was(sample, place, length, insertion):
    kind, text = sample
    place %= len(text)
    text = text[:place] + insertion + text[place + length :]
    try:
        file = opened(kind, text)
    except UsageError as error:
        assert re.search(r"line \d+: |unknown encoding", str(error))
        return
    unchanged = {} if file.is_bilingual else {unit: Draft(unit.source) for unit in file.units}
    assert file.filled(unchanged, "de") == text.encode()
    assert FORMATS[kind](filled(file), "again").units or not file.units


AWKWARD = st.text("a é€😀\\\"'\n\t&<>@?#=:]", min_size=1, max_size=12)


@settings(max_examples=25, derandomize=True, deadline=None, database=None)
@given(AWKWARD)
def test_any_translation_is_escaped(words):
    def written(kind, text):
        return filled(opened(kind, text), lambda _: words).decode()

    assert polib.pofile(written("po", 'msgid "b"\nmsgstr ""\n'))[0].msgstr == words
    assert json.loads(written("json", '{"k": "b"}')) == {"k": words}
    assert javaproperties.loads(properties := written("properties", "k b")) == {"k": words} and properties.isascii()
    assert ElementTree.fromstring(written("xliff", XLIFF_2)).findall(".//{*}target")[1].text == words
    for value in ("b", "<![CDATA[b]]>"):
        android = written("android", f'<resources><string name="k">{value}</string></resources>')
        assert not re.search(r"""^[@?]|['"\n]""", re.sub(r"\\.", "x", ElementTree.fromstring(android)[0].text))
        assert TAG.sub("", opened("android", android).units[0].source.words) == words.replace("]]>", "]] >")


@pytest.mark.parametrize("words", ["</g1>b<g1>", "<g2><g1>a</g2></g1>", "none", "<g1>a<g1>b</g1><g9>"])
def test_codes_stay_nested_and_none_is_lost(words):
    codes = {"<g1>": "<b>", "</g1>": "</b>", "<g2>": "<i>", "</g2>": "</i>", "<x1/>": "<br/>"}
    written = Text(words, codes).written(lambda part: part.replace("<", "&lt;"))
    assert {element.tag for element in ElementTree.fromstring(f"<p>{written}</p>").iter()} == {"p", "b", "i", "br"}


def test_text_that_looks_like_a_code_stays_text():
    text = XLIFF_2.replace("save", "&lt;g1>")
    assert '<x:target>&lt;g1&gt; <x:pc id="1">ALL' in filled(opened("xliff", text)).decode()


TEMPLATE = r"""#, fuzzy
msgid ""
msgstr ""
"Project-Id-Version: demo\n"
"PO-Revision-Date: YEAR-MO-DA HO:MI+ZONE\n"
"Language: \n"
"Content-Type: text/plain; charset=CHARSET\n"
"Plural-Forms: nplurals=INTEGER; plural=EXPRESSION;\n"

#, c-format
msgid "%d file"
msgid_plural "%d files"
msgstr[0] ""
msgstr[1] ""
"""


@pytest.mark.parametrize(("language", "code", "forms"), [("rus_Cyrl", "ru", 3), ("ja", "ja", 1), ("pt-PT", "pt_PT", 3)])
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.pot", TEMPLATE),
        ("a.pot", TEMPLATE[TEMPLATE.index("#, c") :]),
        ("a.po", TEMPLATE.replace("INTEGER", "2").replace("EXPRESSION", "(n != 1)")),
    ],
    ids=["header", "none", "english"],
)
def test_a_template_gets_the_targets_header_and_forms(name, text, language, code, forms):
    written = filled(opened("po", text, name), lambda words: f"{words} 5%", language, ["numbers: changed."])
    catalogue = polib.pofile(written.decode())
    assert catalogue.metadata["Language"] == code and not catalogue.metadata_is_fuzzy
    assert catalogue.metadata["Plural-Forms"].startswith(f"nplurals={forms};") and b"charset=UTF-8" in written
    (entry,) = catalogue
    assert len(entry.msgstr_plural) == forms and entry.msgstr_plural[forms - 1] == "%d files 5%%"
    assert entry.fuzzy and entry.tcomment == "hf-zeroshot: numbers: changed."


def test_a_file_keeps_its_encoding_where_it_can():
    latin = FORMATS["po"](PO.replace("UTF-8", "ISO-8859-1").replace("Weg", "Öd").encode("latin-1"), "a.po")
    assert b'"\xe4"' in filled(latin, lambda _: "ä") and b"\xd6d" in filled(latin, lambda _: "ä")
    assert all(part in filled(latin, lambda _: "œ").decode() for part in ("charset=UTF-8", '"œ"', "Öd"))
    wide = FORMATS["xliff"](XLIFF_1.replace("UTF-8", "UTF-16").encode("utf-16"), "a.xlf")
    assert filled(wide).decode("utf-16") == EXPECTED[1].replace("UTF-8", "UTF-16")


@pytest.mark.parametrize(
    ("kind", "template", "existing", "merged"),
    [
        ("json", JSON, '{\n  "a": {},\n  "x": "Da"\n}', '{\n  "a": {"b": "two \\"x\\"", "n": 1.50},\n  "x": "Da",\n'),
        ("json", JSON, '{"list": []}', '{"list": ["three", true], "a.b": "one", "a": {'),
        ("properties", PROPERTIES, "second=Da", "second=Da\nfirst\\ key = one"),
        ("android", ANDROID, "<resources/>", '<resources xmlns:xliff="urn:oasis:names:tc:xliff:document:1.2">\n    <s'),
        ("po", PO.replace('"done"', '"gone"'), PO[PO.index("#~") :], 'msgid "gone"\nmsgstr "Weg"\n\n#: a.c:1\n'),
        ("xliff", XLIFF_2, re.sub("(?s)<x:unit.*</x:unit>", "", XLIFF_2), XLIFF_2[:120]),
    ],
    ids=["json", "list", "properties", "android", "po", "xliff"],
)
def test_missing_entries_are_copied_into_an_existing_file(kind, template, existing, merged):
    source = opened(kind, template)
    file, conflicts = opened(kind, existing).with_entries_of(source)
    assert file.text.startswith(merged) and not conflicts
    assert {unit.key for unit in file.units} >= {unit.key for unit in source.units}
    assert file.with_entries_of(source) == (file, [])


@pytest.mark.parametrize(
    ("words", "lines"),
    [
        ("Das ist ein recht langer Satz, der nicht in eine Zeile passt ?", ["Das ist ein recht langer Satz,", "der"]),
        ("这是一个很长很长的句子，它无法放进字幕的一行里面去。", ["这是一个很长很长的句子，它", "无法"]),
    ],
)
def test_subtitles_are_wrapped_evenly(words, lines):
    srt = pysubs2.SSAFile.from_string(filled(opened("srt", SRT), lambda _: words).decode())
    vtt = webvtt.from_string(filled(opened("vtt", VTT), lambda _: words).decode())
    assert [(cue.start, cue.end) for cue in srt] == [(1000, 2000), (3000, 4000)]
    for text in (srt[0].plaintext, vtt[0].text):
        first, second = text.split("\n")
        assert first == lines[0] and second.startswith(lines[1])


@pytest.mark.parametrize(
    "change",
    [
        lambda words: f"1. {words} | *x* [y](z) <b>",
        lambda words: f"# {words}\n\n`q`",
        lambda words: re.sub("(</?g1>)", r" \1 ", words),
        lambda words: words.replace(" <g1>", "字<g1>「").replace("</g1> ", "」</g1>字"),
    ],
)
def test_a_translation_can_not_change_markdowns_structure(change):
    def tags(text):
        return re.findall("<[^>]*>", re.sub(r'alt="[^"]*"', "", MarkdownIt().enable("table").render(text)))

    text = MARKDOWN[MARKDOWN.index("# a") : MARKDOWN.index("!!!")] + "[short]: https://example.com"
    assert tags(filled(opened("markdown", text), change).decode()) == tags(text)


@pytest.mark.parametrize(
    ("kind", "text", "cause"),
    [
        ("po", PO.replace('"Geraten"', '"Geraten'), "line 19: not a whole line"),
        ("po", 'msgid "a"\nmsgid "b"\nmsgstr ""', "line 2: msgid can't come after msgid"),
        ("po", PO.replace("n != 1", "n !! 1"), "line 2: the header's Plural-Forms"),
        ("xliff", XLIFF_1.replace("</g>", ""), "line 7: not valid XLIFF: mismatched tag"),
        ("xliff", "<tmx><tu/></tmx>", "line 1: XLIFF starts with <xliff>"),
        ("xliff", "<xliff>" + "<group>" * 200, "line 1: elements are nested more than 100 deep"),
        ("json", JSON.replace('"one",', '"one"'), "line 3: not valid JSON: Expecting ','"),
        ("json", "[" * 100_000, "line 1: values are nested more than 100 deep"),
        ("properties", "a=b\nc=\\u12", r"line 2: \\u12 is not"),
        ("android", "<html/>", "line 1: Android's strings start with <resources>"),
        ("srt", SRT.replace("03,000 -->", "03,000 ->"), "line 7: a cue's times"),
        ("vtt", VTT.replace("00:01.000 -->", "00:01 -->"), "line 7: a cue's times"),
        ("vtt", SRT, "line 1: a WebVTT file starts with WEBVTT"),
        ("markdown", "a\n\0", "line 2: this is not text"),
    ],
)
def test_a_malformed_file_gets_its_line_and_cause(kind, text, cause):
    with pytest.raises(UsageError, match=f"sample, {cause}"):
        opened(kind, text)


# What is translated is in small letters between « and », and a line whose text is left has the word LEFT.
EXTENDED = """---
title: LEFT
slug: same
---
import {
  Tabs,

  TabItem,
} from '@theme/Tabs';

export const meta = {
  author: 'some one',

  draft: true,
};

## «a title» { .note }

## «another title»[[anchor]]

## «a third» {/* #id */}

«export the data,» [[Some Page]] :smile: «and» \\(a + b\\)
{: .note }

> [!tip]
> «a hint»

> [!NOTE] LEFT
> «a note»

{% highlight ruby %}
def some
  thing

end
{% endhighlight %}

{{< highlight go >}}
some code
{{< /highlight >}}

{% if a %}«some words»{% endif %}

:::tip[LEFT]
«inside»
:::

:::{note}
:class: some
«inside»
:::

!!! note "LEFT"

    «below a callout»

=== "LEFT"

    «in a tab»

    ```js
    import a from 'b'
    !!! note "in code"
    ```

«a term»
:   «its meaning»

<Tabs
  values={[{id: 'some thing', size: a > b}]}>
<TabItem value="one" label="LEFT">
«in a component»
</TabItem>
</Tabs>

{items.map((item) => (
  some.thing
))}

{/* some remark */}

<div class="box">
  <p>LEFT</p>
  <img src="a.png" alt="LEFT">
  <!-- some remark -->
  <code>some code</code> <b translate="no">some name</b>
</div>

«meet» <span translate="no">some <span>brand</span> name</span> «and» <Icon size={a + b} /> «today»

«press» ++ctrl+alt++ «or» [«a link»](a.html "LEFT")

{% include note.html content="LEFT" %}

<div translate="no">

some names

</div>

{% tab LEFT %}
«inside»
{{% notice tip "LEFT" %}}

$$ a +
b $$

*[HTML]: LEFT

```{note} LEFT
some
```
"""


@pytest.mark.parametrize("name", ["a.md", "a.mdx"])
def test_markdowns_extensions_stay_and_the_text_in_them_is_counted(name):
    file = opened("markdown", re.sub("[«»]", "", EXTENDED), name)
    assert filled(file).decode() == re.sub("«(.*?)»", lambda prose: prose[1].upper(), EXTENDED)
    assert file.skipped_lines == {n for n, line in enumerate(EXTENDED.split("\n"), 1) if "LEFT" in line}


def test_indented_text_is_prose_in_mdx_and_counted_after_a_tag_elsewhere():
    text = "<Tabs>\n    <TabItem>\n\n    some words\n\n    </TabItem>\n</Tabs>\n\nwords\n\n    code\n"
    assert [unit.source.words for unit in opened("markdown", text, "a.mdx").units] == ["some words", "words", "code"]
    assert opened("markdown", text, "a.md").skipped_lines == {4}


@pytest.mark.parametrize(
    ("cue", "parts"),
    [
        ("JOHN: where were\nyou\nMARY: out", ["JOHN: where were you", "MARY: out"]),
        ("John: well\nDr. Mary Smith: no", ["John: well", "Dr. Mary Smith: no"]),
        ("{\\an8}John: well\nMary: no", ["John: well", "Mary: no"]),
        ("[John] yes\n[Mary] no", ["[John] yes", "[Mary] no"]),
        ("太郎：はい\n花子：いいえ", ["太郎：はい", "花子：いいえ"]),
        ("<v Ann>well</v> <v Bob>no. <v Ann>yes", ["well", "no.", "yes"]),
        ("I told\nJohn: go away", ["I told John: go away"]),
    ],
)
def test_each_named_speaker_is_a_unit(cue, parts):
    assert [unit.source.words for unit in opened("srt", f"1\n00:00:01,000 --> 00:00:02,000\n{cue}\n").units] == parts


@pytest.mark.parametrize(
    ("attribute", "source", "words"),
    [
        ("", "a long\n    sentence by Dr.\n  who\n  x\n  y", "a long sentence by Dr. who x y"),
        ("", "One.\nTwo\n\nthree", "One.\nTwo\n\nthree"),
        ("", "很长的\n  句子", "很长的句子"),
        (' xml:space="preserve"', "a long\n  sentence", "a long\n  sentence"),
    ],
)
def test_a_wrapped_xliff_source_is_one_sentence(attribute, source, words):
    text = f"<xliff><file><trans-unit{attribute}><source>{source}</source></trans-unit></file></xliff>"
    assert opened("xliff", text).units[0].source.words == words


def test_a_line_with_a_space_ends_a_webvtt_cue_only_after_its_text():
    text = "WEBVTT\n\n00:01.000 --> 00:02.000\n \nfirst\n \nname\n00:03.000 --> 00:04.000\nsecond\n"
    assert [unit.source.words for unit in opened("vtt", text).units] == ["first", "second"]


def test_a_windows_path_in_markdown_stays_one_word():
    assert opened("markdown", r"caf&eacute; in C:\Users\me").units[0].source == Text(r"café in C:\Users\me")


def test_the_command_offers_every_format():
    assert set(get_args(FormatName)) == {"lines", *FORMATS}


def test_a_file_over_the_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(document, "MAX_FILE_BYTES", 10)
    (tmp_path / "a.json").write_text(JSON)
    with (tmp_path / "a.json").open("rb") as file, pytest.raises(UsageError, match="is over"):
        FORMATS["json"].read(file, "a.json")
