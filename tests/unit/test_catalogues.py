"""What translators and shared tasks have: gettext, XLIFF, TMX's markup and WMT's XML."""

import polib
import pytest

from hf_zeroshot.common.errors import UsageError
from hf_zeroshot.common.sources import Location
from hf_zeroshot.readers.catalogues import is_keyed, texts_by_key
from tests.reading import opened, pairs_in, read

CATALOGUE = r"""
msgid ""
msgstr ""
"Language: de_DE\n"
"Plural-Forms: nplurals=2; plural=n != 1;\n"

msgctxt "verb"
msgid "Open"
msgstr "Öffnen"

msgctxt "adjective"
msgid "Open"
msgstr "Offen"

#, fuzzy, c-format
msgid "Close %s"
msgstr "Falsch"

msgid "Untranslated"
msgstr ""

msgid "%d file"
msgid_plural "%d files"
msgstr[0] "%d Datei"
msgstr[1] "%d Dateien"

msgid "Say \"hi\"\n"
"twice"
msgstr "Sag zweimal „hallo“"

#~ msgid "Old"
#~ msgstr "Alt"
"""
TRANSLATED = [
    ("Open", "Öffnen"),
    ("Open", "Offen"),
    ("%d file", "%d Datei"),
    ("%d files", "%d Dateien"),
    ('Say "hi" twice', "Sag zweimal „hallo“"),
]
UNNAMED = CATALOGUE.replace("de_DE", "")


@pytest.mark.parametrize(
    ("name", "text", "columns"),
    [
        ("fr.po", CATALOGUE, None),
        ("a.po", "\ufeff" + CATALOGUE.replace("\n", "\r\n").replace("Sag ", "Sag\u2028"), None),
        ("a.po", CATALOGUE, {"en": "en", "de": "de"}),
        ("a.po", UNNAMED, {"de": "msgstr", "en": "msgid"}),
        ("editor.de.po", UNNAMED, None),
        ("a.po", CATALOGUE.replace("de_DE", "German"), None),
        ("a.po", CATALOGUE.replace("#, fuzzy, ", "#,fuzzy,").replace("Ö", r"\303\226"), None),
        ("a.po", CATALOGUE + '\nmsgid "translator-credits"\nmsgstr "Jemand <a@example.com>"\n', None),
    ],
)
def test_a_catalogue_gives_its_finished_translations(tmp_path, name, text, columns):
    assert pairs_in(tmp_path, name, text, columns) == TRANSLATED


def test_a_catalogue_is_read_in_the_charset_of_its_header(tmp_path):
    text = 'msgid ""\nmsgstr "Content-Type: text/plain; charset=KOI8-R\\n"\n\nmsgid "Yes"\nmsgstr "Да \\304\\301"\n'
    (tmp_path / "ru.po").write_bytes(text.encode("koi8-r"))
    assert read(tmp_path, {"table": "ru.po"}, ("en", "ru")) == [("Yes", "Да да")]


@pytest.mark.parametrize("charset", ["UTF-8", "windows-1252"])
@pytest.mark.parametrize(("name", "text"), [("a.mo", CATALOGUE), ("de/LC_MESSAGES/app.mo", UNNAMED)])
def test_a_compiled_catalogue_gives_the_same_pairs(tmp_path, name, text, charset):
    catalogue = polib.pofile(text, encoding=charset)
    catalogue.metadata["Content-Type"] = f"text/plain; charset={charset}"
    (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
    catalogue.save_as_mofile(tmp_path / name)
    assert sorted(read(tmp_path, {"table": name}, ("en", "de"))) == sorted(TRANSLATED)
    (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:-9])
    with pytest.raises(UsageError, match="not a whole compiled"):
        read(tmp_path, {"table": name})


KEYED_CATALOGUE = 'msgid "menu.open"\nmsgstr "Öffnen"\n\nmsgid "MENU_QUIT"\nmsgstr "Ende"\n\nmsgid "a.b"\nmsgstr ""\n'


@pytest.mark.parametrize(
    ("name", "text", "texts"),
    [
        ("de.po", KEYED_CATALOGUE, ["Öffnen", "Ende"]),
        ("de.json", '{"menu": {"open": "Öffnen", "size": 3}, "quit": ["Ende", ""]}', ["Öffnen", "Ende"]),
        ("de.properties", "# Menu\nopen = \\u00d6ff\\\n  nen\nquit:Ende\n", ["Öffnen", "Ende"]),
        (
            "strings.xml",
            '<resources><string name="a" translatable="false">A</string><string name="b">Geht\\\'s <b>gut</b>?</string>'
            '<plurals name="c"><item quantity="other">Tage</item><item quantity="one">Tag</item></plurals></resources>',
            ["Geht's <b>gut</b>?", "Tag", "Tage"],
        ),
        ("de.po", CATALOGUE, None),
        ("a.json", '{"en": "a"}\n{"en": "b"}\n', None),
        ("a.xml", "<tmx/>", None),
    ],
)
def test_files_of_one_language_give_their_texts_by_key(tmp_path, name, text, texts):
    (tmp_path / name).write_bytes(text.encode())
    location = Location(name, str(tmp_path))
    assert (list(texts_by_key(location, "de").values()) if is_keyed(location) else None) == texts


@pytest.mark.parametrize(
    ("rule", "forms"), [("0", "00"), ("n==1 ? 0 : n<5 ? 1 : 2", "01"), ("n==0 ? 0 : n==1 ? 1 : n==2 ? 2 : 3", "13")]
)
def test_plural_forms_follow_the_catalogues_rule(tmp_path, rule, forms):
    text = f'msgid ""\nmsgstr "Plural-Forms: nplurals=4; plural={rule};"\n\nmsgid "one"\nmsgid_plural "many"\n'
    text += "".join(f'msgstr[{n}] "{n}"\n' for n in range(4))
    assert pairs_in(tmp_path, "de.po", text) == [("one", forms[0]), ("many", forms[1])]


XLIFF_1 = """<xliff version="1.2" xmlns="urn:oasis:names:tc:xliff:document:1.2">
<file source-language="en-US" target-language="de"><body><group>
<trans-unit id="a"><source><g id="b">Save</g> <x id="n"/> <g id="i">now</g></source>
  <target state="final"><g id="i">Jetzt</g> <x id="n"/> <g id="b"><mrk mtype="term">sichern</mrk></g></target>
  <alt-trans><source>Other</source><target>Anders</target></alt-trans></trans-unit>
<trans-unit id="b"><source><bpt id="1">&lt;b></bpt>Hi<ept id="1">&lt;/b></ept> <ph id="2">%s</ph></source>
  <target><bpt id="1">&lt;b></bpt>Hallo<ept id="1">&lt;/b></ept> <ph id="2">%s</ph></target></trans-unit>
<trans-unit id="c"><source><bx id="1"/>Go<ex id="2"/></source><target><bx id="1"/>Geh<ex id="2"/></target></trans-unit>
<trans-unit id="d"><source>New</source><target state="needs-translation">New</target></trans-unit>
<trans-unit id="e"><source>None</source></trans-unit>
</group><group translate="no"><trans-unit id="f"><source>Brand</source><target>Brand</target></trans-unit></group>
</body></file></xliff>"""
XLIFF_2 = """<xliff version="2.0" xmlns="urn:oasis:names:tc:xliff:document:2.0" srcLang="en" trgLang="de-DE"><file>
<unit id="a"><segment><source><pc id="b">Save</pc> <ph id="n"/> <pc id="i">now</pc></source>
  <target><pc id="i">Jetzt</pc> <ph id="n"/> <pc id="b">sicher<cp hex="6E"/></pc></target></segment></unit>
<unit id="b"><originalData><data id="s">&lt;b></data><data id="e">&lt;/b></data><data id="p">%s</data></originalData>
  <segment><source><pc id="1" dataRefStart="s" dataRefEnd="e">Hi</pc> <ph id="2" dataRef="p"/></source>
  <target><pc id="1" dataRefStart="s" dataRefEnd="e">Hallo</pc> <ph id="2" dataRef="p"/></target></segment>
  <ignorable><source>.</source><target>.</target></ignorable>
  <segment><source><sc id="3"/>Go<ec startRef="3"/></source><target><sc id="3"/>Geh<ec startRef="3"/></target></segment>
  <segment state="initial"><source>New</source><target>New</target></segment></unit>
</file></xliff>"""
TMX = """<tmx><body>
<tu><tuv xml:lang="en"><seg><bpt i="1" x="1"/>Save<ept i="1"/> <ph/> <bpt i="2" x="2"/>now<ept i="2"/></seg></tuv>
  <tuv xml:lang="de"><seg><bpt i="1" x="2"/>Jetzt<ept i="1"/> <ph/> <bpt i="2" x="1"/>sichern<ept i="2"/></seg></tuv>
</tu>
<tu><tuv xml:lang="en"><seg><bpt i="1">&lt;b></bpt>Hi<ept i="1">&lt;/b></ept> <ph>%s</ph></seg></tuv>
  <tuv xml:lang="de"><seg><bpt i="1">&lt;b></bpt>Hallo<ept i="1">&lt;/b></ept> <ph>%s</ph></seg></tuv></tu>
<tu><tuv xml:lang="en"><seg><bpt/>Go<ept/></seg></tuv><tuv xml:lang="de"><seg><bpt/>Geh<ept/></seg></tuv></tu>
</body></tmx>"""


@pytest.mark.parametrize(
    ("name", "text", "columns"),
    [
        ("a.xlf", XLIFF_1, None),
        ("a.xlf", XLIFF_1.replace('target-language="de"', ""), {"en": "source", "de": "target"}),
        ("a.xliff", XLIFF_2, None),
        ("a.tmx", TMX, None),
    ],
)
def test_inline_markup_stays_in_the_text(tmp_path, name, text, columns):
    assert pairs_in(tmp_path, name, text, columns) == [
        ("<g1>Save</g1> <x1/> <g2>now</g2>", "<g2>Jetzt</g2> <x1/> <g1>sichern</g1>"),
        ("<b>Hi</b> %s", "<b>Hallo</b> %s"),
        ("<g1>Go</g1>", "<g1>Geh</g1>"),
    ]


TRADOS = """<xliff xmlns:sdl="http://sdl.com/FileTypes/SdlXliff/1.0" version="1.2">
<file source-language="en" target-language="de"><body><trans-unit id="a">
<source>Open the door. Sit. Wait. Go.</source>
<seg-source><g id="1"><mrk mtype="seg" mid="1">Open the door.</mrk></g> <mrk mtype="seg" mid="2">Sit.</mrk>
  <mrk mtype="seg" mid="3">Wait.</mrk> <mrk mtype="seg" mid="4">Go.</mrk></seg-source>
<target><mrk mtype="seg" mid="4">Geh.</mrk> <mrk mtype="seg" mid="2"/> <mrk mtype="seg" mid="3">Wart.</mrk> <g id="1"
  ><mrk mtype="seg" mid="1">Öffne <mrk mtype="x-sdl-deleted">Fenster</mrk><mrk mtype="x-sdl-added">die Tür</mrk>.</mrk>
</g></target><sdl:seg-defs><sdl:seg id="3" conf="Draft"/><sdl:seg id="4" conf="Translated" locked="true"/>
</sdl:seg-defs>
</trans-unit></body></file></xliff>"""
MEMOQ = """<xliff xmlns:mq="MQXliff" version="1.2"><file source-language="en" target-language="de"><body>
<trans-unit id="1" mq:status="ManuallyConfirmed"><source>Open the door.</source>
  <target>Öffne <mrk mtype="x-mq-tc" mq:tctype="del">Fenster</mrk>die Tür.</target></trans-unit>
<trans-unit id="2" mq:status="PartiallyEdited"><source>Wait.</source><target>Wart.</target></trans-unit>
<trans-unit id="3" mq:status="Proofread"><source>Go.</source><target>Geh.</target></trans-unit></body></file></xliff>"""


@pytest.mark.parametrize("text", [TRADOS, MEMOQ], ids=["trados", "memoq"])
def test_cat_tools_give_confirmed_segments_without_deleted_text(tmp_path, text):
    assert pairs_in(tmp_path, "a.xlf", text) == [("Open the door.", "Öffne die Tür."), ("Go.", "Geh.")]


WMT = """<dataset id="test"><collection id="general">
<doc id="a"><src lang="en"><p><seg id="1">Salt &amp; pepper</seg><seg id="2">Lost</seg><seg id="3">Tea</seg></p></src>
<ref lang="de" translator="A"><p><seg id="1">Salz &amp; Pfeffer</seg><seg id="3">Tee</seg></p></ref>
<ref lang="de" translator="B"><p><seg id="1">Gewürze</seg></p></ref>
<hyp lang="de" system="x"><p><seg id="2">Falsch</seg></p></hyp></doc>
<doc id="b"><src lang="en"><p><seg id="1">Alone</seg></p></src></doc>
<doc id="c"><src lang="de"><p><seg id="1">Milch</seg></p></src><ref lang="en"><p><seg id="1">Milk</seg></p></ref></doc>
</collection></dataset>"""


def test_wmt_xml_as_a_table_and_as_files(tmp_path):
    (tmp_path / "a.xml").write_bytes(WMT.encode())
    for entry in ({"table": "a.xml"}, {"files": {"de": "a.xml", "en": "a.xml"}}):
        assert read(tmp_path, entry, ("en", "de")) == [
            ("Salt & pepper", "Salz & Pfeffer"),
            ("Tea", "Tee"),
            ("Milk", "Milch"),
        ]
    with pytest.raises(UsageError, match="no 'fr' text, only en, de"):
        read(tmp_path, {"files": {"en": "a.xml", "fr": "a.xml"}})


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("a.po", UNNAMED, "what language its msgstr is in.*columns: {en: msgid, de: msgstr}"),
        ("a.po", 'msgid "Open"\nmsgstr "Öff', "line 2: not a whole line"),
        ("a.po", 'msgstr "Offen"\n', "line 1: msgstr needs a msgid before it"),
        ("de.mo", CATALOGUE, "not a whole compiled"),
        ("de.po", KEYED_CATALOGUE, "are keys, not text"),
        ("de.po", 'msgid "Open"\nmsgstr ""\n', "no finished translation"),
        ("a.xlf", XLIFF_1.replace('target-language="de"', ""), "what language its target is in"),
        ("a.xlf", XLIFF_1[:300], "not valid XLIFF"),
        ("a.xml", "<mteval><seg>Hi</seg></mteval>", "under `files`"),
    ],
)
def test_a_faulty_file_names_its_cause(tmp_path, name, text, cause):
    with pytest.raises(UsageError, match=cause):
        list(opened(tmp_path, name, text).rows())
