"""ICU messages are taken apart into whole sentences, and put together with the target's plural categories."""

import re

import pytest

from hf_zeroshot.documents import messages as icu
from hf_zeroshot.documents.messages import Count


def translated(message, target, change=str.upper):
    def say(words, count):
        return "".join(part if n % 2 else change(part) for n, part in enumerate(re.split("(<[^>]*>)", words)))

    return icu.IcuTranslation(message, "en", target, say).of(icu.parse(message))


FILES = "{n, plural, =0 {none} one {# file} other {# files}}"


@pytest.mark.parametrize(
    ("message", "target", "expected"),
    [
        (FILES, "de", "{n, plural, =0 {NONE} one {# FILE} other {# FILES}}"),
        (FILES, "ja", "{n, plural, =0 {NONE} other {# FILES}}"),
        (FILES, "fr", "{n, plural, =0 {NONE} one {# FILE} many {# FILES} other {# FILES}}"),
        ("{n,plural,=1{a file}other{# files}}", "de", "{n,plural,=1 {A FILE} one {A FILE} other {# FILES}}"),
        ("{n,plural,zero{none}other{# f}}", "ja", "{n,plural,zero {NONE} other {# F}}"),
        # French says zero in the singular, so its `one` can't be the branch for exactly 1.
        ("{n,plural,=1{a file}other{files}}", "fr", "{n,plural,=1 {A FILE} one {FILES} many {FILES} other {FILES}}"),
        ("{n,plural,one{a file}other{# f}}", "fr", "{n,plural,one {# F} many {# F} other {# F}}"),
        ("{n,plural,=1{a day}other{# days}}", "fr", "{n,plural,=1 {A DAY} one {# DAY} many {# DAYS} other {# DAYS}}"),
        ("{n,plural,one{a}other{<x1/> f}}", "fr", "{n,plural,one {<x1/> F} many {<x1/> F} other {<x1/> F}}"),
        ("{n,plural,=0{no}one{a file}other{# f}}", "fr", "{n,plural,=0 {NO} one {A FILE} many {# F} other {# F}}"),
        (
            " {who} has {n, plural, offset:1 one {# cat} other {# cats}} at #1.",
            "de",
            " {n, plural, offset:1 one {{who} HAS # CAT AT '#'1.} other {{who} HAS # CATS AT '#'1.}}",
        ),
        (
            "{g, select,\n  female {she has {n, plural, one {a} other {#}}}\n  other {on {d, date, short}}\n}",
            "de",
            "{g, select,\n  female {{n, plural, one {SHE HAS A} other {SHE HAS #}}}\n  other {ON {d, date, short}}\n}",
        ),
        (
            "{a, select, other {it''s}} or {b, select, other {'{'b'}'}}",
            "de",
            "{a, select, other {IT''S}} OR {b, select, other {'{'B'}'}}",
        ),
    ],
)
def test_branches_are_translated_and_keywords_are_not(message, target, expected):
    assert translated(message, target) == expected


@pytest.mark.parametrize(
    ("message", "target", "shown"),
    [
        (FILES, "ru", [None, "1 file", "2 files", "5 files", None]),
        ("{n, plural, one {a file} other {{n} files}}", "uk", ["1 file", "2 files", "5 files", None]),
        (FILES, "ar", [None, "0 files", "1 file", "2 files", "3 files", "11 files", "100 files"]),
        ("{n, selectordinal, one {#st} other {#th}}", "fr", ["1st", "13th"]),
    ],
)
def test_the_model_is_shown_a_number_that_takes_each_form(message, target, shown):
    seen = []
    translation = icu.IcuTranslation(message, "en", target, lambda x, count: seen.append(count and count.shown(x)) or x)
    translation.of(icu.parse(message))
    assert seen == shown


@pytest.mark.parametrize("words", ["-'", "'{", "a'b", "{}#", "#'#", "''", "}'a"])
def test_what_the_model_writes_is_never_syntax(words):
    message = translated("{n, plural, other {a{name}}}", "ja", lambda part: part and words)
    text, argument = icu.parse(message)[0]["options"]["other"]
    assert (text, argument["name"]) == (words, "name")


def test_a_shown_number_is_hidden_again_only_if_it_is_there_once():
    count = Count("%d", 2)
    assert count.shown("%d files in <x2/>") == "2 files in <x2/>" and count.shown("%d of 2") is None
    assert [count.hidden(text) for text in ("2 файла, 12", "два", "2 из 2", "2,5")] == [
        "%d файла, 12",
        None,
        None,
        None,
    ]


def test_a_malformed_or_too_deep_message_is_not_parsed():
    def nested(depth):
        return "{a, select, other {" * depth + "x" + "}}" * depth

    assert icu.parse(nested(icu.MAX_NESTING)) and not icu.parse(nested(icu.MAX_NESTING + 1))
    assert icu.parse(FILES[:-1]) is None
