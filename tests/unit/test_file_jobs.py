"""What goes into a translated file, with a translator that only writes capitals."""

import bz2
import gzip
import json
import lzma
import os
import re
import shutil
import subprocess
from pathlib import Path
from xml.etree import ElementTree

import polib
import pytest
import zstandard

from hf_zeroshot.common.errors import UsageError
from hf_zeroshot.decoding.text_translator import Translation
from hf_zeroshot.decoding.translator import load_glossary
from hf_zeroshot.documents.files import LinesJob, open_job
from hf_zeroshot.documents.job import Input, TranslateRequest, outputs_for
from hf_zeroshot.documents.messages import MessageTranslator
from hf_zeroshot.text.spans import markup_spans

ENGLISH = "Please close the door when you leave the house."
GERMAN = "Bitte schließen Sie die Tür, wenn Sie das Haus verlassen."
FRENCH = "Nous avons passé la journée au bord de la mer avec les enfants."
SPANISH = "Mañana vamos a visitar a nuestros abuelos, que viven en un pueblo pequeño."


class Shouting:
    languages = ("en", "de", "fr", "ru")
    sources = (*languages, "nl", "ja")

    def __init__(self, change):
        self.change, self.asked = change, []

    def translate_checked(self, texts, source, target, via, **options):
        if source[:2] not in self.sources:
            raise UsageError(f"The model does not know '{source}'.")
        self.asked += [(source, text) for text in texts]
        return [Translation(self.change(text), frozenset()) for text in texts]


def shouted(text):
    characters = [character.upper()[0] for character in text]
    for start, span in markup_spans(text):
        characters[start : start + len(span.text)] = span.text
    return "".join(characters)


@pytest.fixture(autouse=True)
def _in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def translate(caplog):
    """Writes the files and translates the first. The job gets the output's `text`, the `log` and what was `asked`."""

    def run(files, output, to="fr", source=None, glossary=None, change=shouted, format_name=None, **options):
        for name, content in files.items():
            Path(name).parent.mkdir(parents=True, exist_ok=True)
            Path(name).write_text(content if isinstance(content, str) else json.dumps(content), encoding="utf-8")
        caplog.clear()
        caplog.set_level("INFO", "hf_zeroshot")
        job = open_job(Input(Path(next(iter(files)))), TranslateRequest([to], source, output, **options), format_name)
        model = Shouting(change)
        job.run(MessageTranslator(model, glossary=glossary and load_glossary(glossary)))
        job.log_faults()
        job.text, job.log, job.asked = Path(output).read_bytes().decode(errors="replace"), caplog.text, model.asked
        return job

    return run


def po(language, *entries):
    return f'msgid ""\nmsgstr "Language: {language}\\n"\n\n' + "\n\n".join(entries) + "\n"


def entry(msgid, msgstr=""):
    return f'msgid "{msgid}"\nmsgstr "{msgstr}"'


def xliff(language, *units):
    stated = f' target-language="{language}"' if language else ""
    return f'<xliff version="1.2"><file source-language="en"{stated}><body>{"".join(units)}</body></file></xliff>'


def unit(name, source, rest="", attributes=""):
    return f'<trans-unit id="{name}"{attributes}><source>{source}</source>{rest}</trans-unit>'


def android(*resources):
    return "<resources>" + "".join(f"\n  {resource}" for resource in resources) + "\n</resources>\n"


@pytest.mark.parametrize(
    ("target", "attributes"),
    [
        ('<target><x id="DAY"/> <x id="MONTH"/></target>', ""),
        ('<target state="final"/>', ""),
        ("<target/>", ' approved="yes"'),
        ('<target state="new"><x id="DAY"/></target>', ' approved="yes"'),
    ],
)
def test_an_xliff_target_without_words_may_be_a_persons_work(translate, target, attributes):
    text = xliff("fr", unit("a", '<x id="MONTH"/> the <x id="DAY"/>', target, attributes))
    assert translate({"a.xlf": text}, "a.xlf").text == text


@pytest.mark.parametrize("existing", [{}, {"fr.xlf": xliff("fr")}])
def test_no_german_comes_into_a_french_xliff_file(translate, existing):
    units = [
        unit("a", "door", "<target>Tür</target><alt-trans><target>Pforte</target></alt-trans>", ' approved="yes"'),
        unit("b", "brand", "<target>Marke</target>", ' translate="no"'),
    ]
    job = translate({"de.xlf": xliff("de", *units), **existing}, "fr.xlf", source="de")
    (target,) = ElementTree.fromstring(job.text).iter("target")
    assert (target.text, target.get("state")) == ("TÜR", "needs-review-translation")
    assert 'approved="no"' in job.text and 'target-language="fr"' in job.text


@pytest.mark.parametrize(("language", "newline"), [("de", "\n"), ("", "\n"), ("de", " \r\n")])
def test_no_german_comes_into_a_french_catalogue(translate, language, newline):
    entries = [
        "# Anmerkung\n#. for all\n" + entry("door", "Tür"),
        '#, fuzzy, c-format\n#| msgid "home"\n' + entry("house", "Heim"),
        entry("translator-credits", "Hans"),
        '#~ msgid "gone"\n#~ msgstr "Weg"',
    ]
    job = translate({"de.po": po(language, *entries).replace("\n", newline)}, "fr.po", source="de")
    assert not re.search("Anmerkung|Tür|Heim|home|Hans|Weg", job.text) and "Language: fr" in job.text
    assert [(each.msgstr, each.flags, each.comment) for each in polib.pofile("fr.po")] == [
        ("TÜR", ["fuzzy"], "for all"),
        ("HOUSE", ["fuzzy", "c-format"], ""),
        ("", [], ""),
    ]


def test_a_catalogue_without_a_language_is_known_by_its_text(translate):
    assert translate({"a.po": po("", entry("door", GERMAN))}, "b.po", source="de").asked == [("de", GERMAN)]
    assert FRENCH in translate({"a.po": po("", entry("door", FRENCH), entry("house"))}, "c.po").text


@pytest.mark.parametrize(
    ("files", "output", "cause"),
    [
        ({"en.json": {"a": "b"}, "de.json": {"c": "Ja"}}, "de.json", "de.json is for 'de', not 'fr'"),
        ({"en.json": {"a": "b"}}, "de.json", "de.json is for 'de', not 'fr'"),
        ({"en/app.json": {"a": "b"}}, "de/app.json", "is for 'de'"),
        ({"m_en.properties": "a=b"}, "m_de.properties", "is for 'de'"),
        ({"src/ts/notes.md": ENGLISH}, "out.md", "taken for 'ts', but its text looks like 'en'"),
        ({"en.json": {"a": "b"}, "out.json": {"c": GERMAN}}, "out.json", "is for 'de'"),
        ({"en.arb": {"a": "b"}, "out.arb": {"@@locale": "de"}}, "out.arb", "is for 'de'"),
        ({"a.pot": entry("a"), "de.po": po("", entry("b", "c"))}, "de.po", "is for 'de'"),
        ({"a.pot": entry("a"), "b.po": po("de", '#~ msgid "a"\n#~ msgstr "Weg"')}, "b.po", "is for 'de'"),
        ({"a.xlf": xliff("", unit("a", "b")), "b.xlf": xliff("de")}, "b.xlf", "is for 'de'"),
        ({"a.xlf": xliff("", unit("a", "door.open"), unit("b", "door.close"))}, "b.xlf", "look like keys"),
        ({"user_id.json": {"a": "User name", "b": "Password"}}, "fr.json", "taken for 'id'"),
        ({"de.po": po("", entry("b", "c"))}, "fr.po", "--source-from de.po"),
        ({"a.po": po("", entry("b", "c"))}, "fr.po", "does not name the language of its translations"),
        ({"en.json": {"a": "b"}, "fr.json": '{"a": "c",}'}, "fr.json", "line 1: not valid JSON.*never replaced"),
        ({"a.en": "b", "fr.json": {"a": "c"}}, "fr.json", "Pass --format json"),
        ({"a.pot": entry("a")}, "fr.mo", "can't be written"),
        ({"en.json": {"en": {"a": "b"}, "de": {"a": "c"}}}, "fr.json", "has languages for keys"),
        *(({name: "key: value"}, "out", "--format lines") for name in ("en.yml", "en.strings", "en.ts", "en/.env")),
        ({"docs/hr/policy.md": ENGLISH}, "out.md", "taken for 'hr', but its text looks like 'en'"),
        ({"docs/hr/policy.txt": ENGLISH}, "out.txt", "taken for 'hr'"),
        ({"error_id.json": {"a": "The file was not found."}}, "fr.json", "taken for 'id'"),
        ({"a.pot": entry(GERMAN)}, "fr.po", "taken for 'en', but its text looks like 'de'"),
    ],
)
def test_what_can_not_be_vouched_for_is_refused(translate, files, output, cause):
    with pytest.raises(UsageError, match=cause):
        translate(files, output, overwrite=True)
    assert {path.as_posix() for path in Path().rglob("*") if path.is_file()} == set(files)
    assert all(Path(name).read_text() in (content, json.dumps(content)) for name, content in files.items())


def test_another_region_is_another_language_but_no_region_is_not(translate):
    files = {"a.pot": entry("house"), "b.po": po("fr_CA", entry("door", "porte"))}
    with pytest.raises(UsageError, match="is for 'fr_CA', not 'fr-BE'"):
        translate(files, "b.po", "fr-BE")
    assert "HOUSE" in translate(files, "b.po", "fr").text
    assert translate({"b.po": files["b.po"]}, "de.po", "de", "fr-FR").asked == [("fr-FR", "porte")]


@pytest.mark.parametrize(("to", "output"), [("no", "nb.json"), ("nob_Latn", "no.json"), ("quy_Latn", "qu.json")])
def test_an_output_may_be_named_for_the_variety_that_a_code_usually_means(to, output):
    Path("en.json").write_text(json.dumps({"a": ENGLISH}))
    assert list(open_job(Input(Path("en.json")), TranslateRequest([to], output=output)).outputs) == [to]
    with pytest.raises(UsageError, match="is for 'nn'"):
        open_job(Input(Path("en.json")), TranslateRequest([to], output="nn.json"))


def test_a_pipe_is_read_as_lines_whatever_its_folder_is_called():
    Path("tmp.x").mkdir()
    os.mkfifo("tmp.x/pipe")
    assert isinstance(open_job(Input(Path("tmp.x/pipe")), TranslateRequest(["fr"], "en")), LinesJob)


PLURAL = 'msgid "%d file"\nmsgid_plural "{}"\nmsgstr[0] "%d fichier"\nmsgstr[1] "%d fichiers"'
ARRAY = '<string-array name="days">{}</string-array>'


@pytest.mark.parametrize(
    ("suffix", "source", "existing", "named"),
    [
        ("json", '{"a": {"days": ["new", "one", "two"]}}', '{"a": {"days": ["un", ""]}}', "position.*: 'a.days'"),
        ("json", '[{"a": "new", "b": "x"}, {"a": "one"}]', '[{"a": "un"}]', "position"),
        ("json", '{"a": {"b": "one"}}', '{"a": "un"}', "another kind of value.*: 'a'"),
        (
            "xml",
            android(ARRAY.format("<item>new</item><item>one</item>")),
            android(ARRAY.format("<item>un</item>")),
            "position.*: 'string-array/days'",
        ),
        ("xlf", xliff("", unit("7", "new")), xliff("fr", unit("7", "old", "<target>vieux</target>")), "changed.*: '7'"),
        (
            "json",
            f'{{"a": "{ENGLISH}", "b": "Menu", "c": "d"}}',
            f'{{"a": "{ENGLISH}", "b": "Menu", "c": "e", "f": "g"}}',
            "repeat",
        ),
        ("json", '{"a": "Save",\n"b": "Open"}', '{"a": "Save",\n"b": "Open"}', "repeat.*: 1, 2"),
        (
            "xlf",
            xliff("", unit("7", 'hi <x id="USER"/>')),
            xliff("fr", unit("7", 'hi <x id="NAME"/>', '<target>salut <x id="NAME"/></target>')),
            "changed.*: '7'",
        ),
        ("po", PLURAL.format("%d files in %s"), po("fr", PLURAL.format("%d files")), "changed.*: '%d file'"),
        ("json", '{"a": "close"}', f'{{"a": "{GERMAN}"}}', "look like 'de'"),
    ],
    ids=["list", "objects", "kind", "array", "xliff", "sentence", "copy", "codes", "plural", "german"],
)
def test_what_can_not_be_matched_is_left_and_named(translate, suffix, source, existing, named):
    job = translate({f"en.{suffix}": source, f"fr.{suffix}": existing}, f"fr.{suffix}")
    assert job.text == existing and job.has_faults and re.search(named, job.log)


def test_an_empty_item_marks_the_place_of_a_new_one_and_a_space_is_a_translation(translate):
    files = {
        "en.json": {"a": ["new", "one"], "b": "of", "c": "Menu"},
        "fr.json": {"a": ["", "un"], "b": " ", "c": "Menu"},
    }
    job = translate(files, "fr.json")
    assert json.loads(job.text) == {"a": ["NEW", "un"], "b": " ", "c": "Menu"} and not job.has_faults


@pytest.mark.parametrize(
    ("source", "existing"),
    [
        ({"@metadata": {"authors": ["a", "b"]}, "sizes": [1, 2]}, {"@metadata": {"authors": ["c"]}, "sizes": [1]}),
        ({"a": "OK", "b": "Menu", "c": "Save"}, {"a": "OK", "b": "Menu", "c": "Enregistrer"}),
    ],
)
def test_a_finished_file_has_no_fault(translate, source, existing):
    job = translate({"en.json": source, "fr.json": existing}, "fr.json")
    assert json.loads(job.text) == existing and not job.has_faults


def test_source_from_does_not_use_a_list_of_another_length(translate):
    files = {"en.json": {"a": ["new", "one"], "b": "two"}, "de.json": {"a": ["eins"], "b": "zwei"}}
    assert json.loads(translate(files, "fr.json", source_from=Path("de.json")).text) == {
        "a": ["NEW", "ONE"],
        "b": "ZWEI",
    }


def test_android_gets_only_text_and_every_plural_item(translate):
    plurals = '<plurals name="d"><item quantity="one">{}</item><item quantity="other">{}</item></plurals>'
    others = ['<color name="c">#fff</color>', '<string name="n" translatable="false">App</string>']
    others += ['<string name="r">@string/n</string>', '<string-array name="a"><item>@string/n</item></string-array>']
    source = {"values/strings.xml": android(*others, plurals.format("%d day", "%d days"))}
    assert translate(source, "de.xml", "de", "en").text == android(plurals.format("%d DAY", "%d DAYS"))
    job = translate({**source, "de.xml": android(plurals.format("", '"%d  Tage"'))}, "de.xml", "de", "en")
    assert job.text == android(plurals.format("%d DAY", '"%d  Tage"'))
    items = ElementTree.fromstring(translate(source, "ru.xml", "ru", "en").text).iter("item")
    assert [item.get("quantity") for item in items] == ["one", "few", "many", "other"]
    job = translate({**source, "ru.xml": android(plurals.format("%d день", "%d дня"))}, "ru.xml", "ru", "en")
    assert [x.text for x in ElementTree.fromstring(job.text).iter("item")] == [
        "%d день",
        "%d DAYS",
        "%d DAYS",
        "%d дня",
    ]


@pytest.mark.parametrize("locale", [{"@@locale": "en"}, {}])
def test_arb_keeps_its_metadata_and_gets_its_locale(translate, locale):
    remarks = {"description": "a greeting", "placeholders": {"name": {"type": "String"}}}
    job = translate({"app_en.arb": {**locale, "hi": "hello {name}", "@hi": remarks}}, "app_fr_CA.arb", "fr-CA")
    assert json.loads(job.text) == {"@@locale": "fr_CA", "hi": "HELLO {name}", "@hi": remarks}
    assert "translated 1 of 1 units" in job.log


@pytest.mark.parametrize("field", ["message", "defaultMessage"])
def test_only_the_message_of_an_entry_with_remarks_is_translated(translate, field):
    remarks = {"description": "a greeting", "placeholders": {"message": {"content": "$1", "example": "some one"}}}
    job = translate({"_locales/en/messages.json": {"hi": {field: "hello $USER$", **remarks}}}, "fr.json")
    assert json.loads(job.text) == {"hi": {field: "HELLO $USER$", **remarks}}
    entries = {"$schema": "some", "hi": {field: "hello", "context": "some"}}
    assert translate({"_locales/en/messages.json": entries}, "ru.json", "ru").asked == [("en", "hello")]
    job = translate({"en.json": {"error": {"title": "stop", field: "it failed"}}}, "de.json", "de")
    assert json.loads(job.text) == {"error": {"title": "STOP", field: "IT FAILED"}}


def test_values_that_are_not_prose_are_copied_and_counted(translate):
    values = {"@metadata": {"authors": ["some one"]}, "_comment": "a remark", "on": "true", "date": "MMMM d, yyyy"}
    job = translate({"en.json": {**values, "a": "door"}}, "fr.json")
    assert json.loads(job.text) == {**values, "a": "DOOR"} and not job.has_faults
    assert "translated 1 of 3 units, and copied 2 that are not prose" in job.log


@pytest.mark.parametrize("layout", ["{}", "{{n, select, other {{{}}}}}"])
def test_an_elision_does_not_hide_an_argument_from_icu(translate, layout):
    job = translate({"en.arb": {"a": layout.format("of {name}")}}, "fr.arb", change=lambda x: x.replace("of ", "d'"))
    assert json.loads(job.text)["a"] == layout.format("d’{name}")


@pytest.mark.parametrize(("language", "branches"), [("ja", ["other"]), ("ru", ["one", "few", "many", "other"])])
def test_an_inline_code_stays_within_each_branch_that_the_target_has(translate, language, branches):
    source = '{n, plural, one {<x id="n"/> a} other {<x id="n"/> a}}'
    written = " ".join(f'{name} {{<x id="n"/> A}}' for name in branches)
    job = translate({"a.xlf": xliff("", unit("a", source))}, "b.xlf", language)
    assert f">{{n, plural, {written}}}</target>" in job.text


def test_text_that_is_left_in_markdown_is_a_fault(translate):
    job = translate({"en.md": "words\n\n<div>\nmore words\n</div>\n"}, "fr.md")
    assert job.has_faults and re.search(r"en.md: text in HTML.*\(1 in all\): 4", job.log)


def test_a_key_with_spaces_is_no_remark_and_a_nested_one_may_be(translate):
    job = translate({"en.json": {"@user likes it": "@user likes it", "a": {"@b": "a remark"}}}, "fr.json")
    assert job.asked == [("en", "@user likes it")]


def test_each_plural_key_gets_its_form_with_the_count(translate):
    files = {"en.json": {"f_one": "One file", "f_other": "{{count}} files"}, "ru.json": {"f_few": "", "f_many": ""}}
    job = translate(files, "ru.json", "ru")
    several = dict.fromkeys(["f_few", "f_many", "f_other"], "{{count}} FILES")
    assert json.loads(job.text) == {"f_one": "{{count}} FILE", **several} and not job.has_faults
    assert ("en", "5 files") in job.asked and json.loads(translate(files, "de.json", "de").text)["f_one"] == "ONE FILE"


def test_plural_keys_that_the_target_lacks_are_named(translate):
    files = {"en.json": {"f_one": "a file", "f_other": "files"}}
    assert "f_few, f_many" in translate(files, "ru.json", "ru").log and not translate(files, "fr.json").has_faults


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        (
            "There {0,choice,0#are no files|1#is one file|1<are {0,number,integer} files}.",
            "{0,choice,0#THERE ARE NO FILES.|1#THERE IS ONE FILE.|1<THERE ARE {0,number,integer} FILES.}",
        ),
        ("{0,choice,0#it''s no|1#a} and {1,choice,0#b|1#c}", "{0,choice,0#IT’S NO|1#A} AND {1,choice,0#B|1#C}"),
        ("<b>see</b> {0,choice,0#none|1#one}", "<b>SEE</b> {0,choice,0#NONE|1#ONE}"),
        ("{0,choice,0#a '|' b|1#c}", None),
        ("{0,choice,0#{1,choice,0#a|1#b}|1#c}", None),
        ("$1 {{PLURAL:$1|file|files}}", None),
    ],
)
def test_javas_choices_are_translated_or_have_a_fault(translate, message, expected):
    job = translate({"m_en.properties": f"k=é\nchoice={message}"}, "m_fr.properties")
    assert job.text == f"k=É\nchoice={expected or message}" and job.has_faults == (expected is None)


@pytest.mark.parametrize(
    ("flag", "count"),
    [
        ("c", "%d"),
        ("c", "%'zu"),
        ("c", "%<PRIu64>"),
        ("python", "%(count)s"),
        ("python-brace", "{n}"),
        ("sh", "$n"),
        ("java", "{0}"),
        ("qt-plural", "%n"),
        ("php", "%s"),
    ],
)
@pytest.mark.parametrize(
    ("language", "singular", "shown"),
    [
        ("ru", "A letter", "21 new letters"),
        ("fr", "A letter", "1 new letters"),
        ("ru", "One new letter", "1 new letter"),
    ],
)
def test_a_form_for_several_numbers_has_the_count(translate, flag, count, language, singular, shown):
    text = f'#, {flag}-format\nmsgid "{singular}"\nmsgid_plural "{count} new letters"\nmsgstr[0] ""\nmsgstr[1] ""\n'
    assert ("en", shown) in translate({"a.pot": text}, "a.po", language).asked
    assert all(form.startswith(f"{count} NEW LETTER") for form in polib.pofile("a.po")[0].msgstr_plural.values())
    if shutil.which("msgfmt"):
        subprocess.run(["msgfmt", "--check", "--use-fuzzy", "-o", os.devnull, "a.po"], check=True)


def test_a_count_that_the_model_moves_past_an_unnumbered_placeholder_is_not_used(translate):
    text = 'msgid "%d file in %s"\nmsgid_plural "%d files in %s"\nmsgstr[0] ""\nmsgstr[1] ""\n'
    translate({"a.pot": text}, "de.po", "de", change=lambda words: re.sub(r"(\d) (\w+) in %s", r"%s: \1 \2", words))
    assert polib.pofile("de.po")[0].msgstr_plural == {0: "%d file in %s", 1: "%d files in %s"}


def test_a_catalogue_is_a_memory_with_contexts_and_plural_forms(translate):
    def entries(door, status, forms):
        plural = "".join(f'\nmsgstr[{index}] "{form}"' for index, form in enumerate(forms))
        opens = ['msgctxt "verb"\n' + entry("Open", door), 'msgctxt "state"\n' + entry("Open", status)]
        return *opens, f'msgid "%d file"\nmsgid_plural "%d files"{plural}'

    forms = ["%d файл", "%d файла", "%d файлов"]
    files = {"a.pot": po("", *entries("", "", ["", ""])), "old.po": po("ru", *entries("Открыть", "Открыт", forms))}
    files["de.po"] = po("de", *entries("Öffnen", "Offen", ["%d Datei", "%d Dateien"]))
    for output, options in {"a.po": {}, "b.po": {"source_from": Path("de.po")}}.items():
        assert not translate(files, output, "ru", glossary="old.po", **options).asked
        verb, state, plural = polib.pofile(output)
        assert (verb.msgstr, state.msgstr, list(plural.msgstr_plural.values())) == ("Открыть", "Открыт", forms)


def test_source_from_gives_way_where_only_the_own_text_has_a_term(translate):
    files = {"en.json": {"a": "the invoice", "b": "the door"}, "de.json": {"a": "die Rechnung", "b": "die Tür"}}
    job = translate(
        {**files, "t.csv": "en,fr\ninvoice,facture\n"}, "fr.json", glossary="t.csv", source_from=Path("de.json")
    )
    assert job.asked == [("en", "the invoice"), ("de", "die Tür")] and "1 of them from their own" in job.log


def test_auto_reads_what_the_model_reads_and_leaves_the_rest(translate):
    dutch = "Wij gaan morgen met de trein naar het strand, als het mooi weer is."
    job = translate({"a.txt": f"{dutch}\n{SPANISH}\n{FRENCH}\n"}, "b.txt", source="auto")
    assert (
        job.asked == [("nl", dutch)] and job.text == f"{dutch.upper()}\n{SPANISH}\n{FRENCH}\n" and "line 2:" in job.log
    )
    with pytest.raises(UsageError, match="'es'"):
        translate({"a.json": {"a": SPANISH}}, "fr.json", source="auto")


@pytest.mark.parametrize("name", ["a", "a.txt", "news.en", "news.eng", "a.src", "part.01"])
def test_a_text_file_is_read_as_lines(translate, name):
    assert translate({name: "door\n"}, "out", source="en-GB").text == "DOOR\n"


@pytest.mark.parametrize(
    ("pattern", "language", "path"),
    [
        ("values-{lang}/s.xml", "zh-Hant", "values-b+zh+Hant/s.xml"),
        ("values-{lang}/s.xml", "pt_BR", "values-pt-rBR/s.xml"),
        ("values-{lang}/s.xml", "es-419", "values-b+es+419/s.xml"),
        ("values-{lang}/s.xml", "deu_Latn", "values-de/s.xml"),
        ("m_{lang}.properties", "pt-BR", "m_pt_BR.properties"),
        ("app_{lang}.arb", "zho_Hant", "app_zh_Hant.arb"),
        ("_locales/{lang}/messages.json", "zh-TW", "_locales/zh_TW/messages.json"),
        ("{lang}/LC_MESSAGES/a.po", "pt-BR", "pt_BR/LC_MESSAGES/a.po"),
        ("{lang}.json", "pt-BR", "pt-BR.json"),
    ],
)
def test_a_locale_is_named_as_its_platform_needs(pattern, language, path):
    assert outputs_for(pattern, [language])[language].path == Path(path)


@pytest.mark.parametrize(("suffix", "library"), [("gz", gzip), ("bz2", bz2), ("xz", lzma), ("zst", zstandard)])
def test_a_compressed_output_is_written_and_filled_in(translate, suffix, library):
    translate({"en.json": {"a": "door"}}, f"fr.json.{suffix}")
    assert translate({"en.json": {"a": "door", "b": "house"}}, f"fr.json.{suffix}").asked == [("en", "house")]
    with library.open(f"fr.json.{suffix}", "rb") as file:
        assert json.load(file) == {"a": "DOOR", "b": "HOUSE"}
