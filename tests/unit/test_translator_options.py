"""Pivots, formality, capitals, glossaries and confidence, with engines whose output the test chooses."""

import re

import pytest

from hf_zeroshot.common.errors import UsageError
from hf_zeroshot.decoding.text_translator import TextTranslator
from hf_zeroshot.decoding.translator import load_glossary
from tests.scripted import ASCII, BYTES, Scripted, checked

GERMAN, ENGLISH, FRENCH = "Das Haus ist sehr alt.", "The house is very old.", "La maison est bien vieille."
THROUGH_ENGLISH = ASCII.with_directions([("de", "en"), ("en", "de"), ("en", "fr"), ("fr", "en")])


def copying_in_zero_shot(family=THROUGH_ENGLISH):
    def write(text, config):
        text = re.sub(r"^(tu|vous): ", "", text)
        return {("de", "en"): ENGLISH, ("en", "fr"): FRENCH}.get(engine.directions[-1], text)

    engine = Scripted(write, family)
    return engine


@pytest.mark.parametrize("family", [THROUGH_ENGLISH, ASCII], ids=["trained", "stock"])
def test_output_in_the_wrong_language_is_tried_through_the_pivot(family):
    engine = copying_in_zero_shot(family)
    (translation,) = TextTranslator(engine).translate_checked([f"<b>{GERMAN}</b>"], "de", "fr")
    assert (translation.text, translation.faults) == (f"<b>{FRENCH}</b>", set())
    assert engine.directions == [("de", "fr"), ("de", "en"), ("en", "fr")]
    assert translation.confidence == pytest.approx(0.25)


@pytest.mark.parametrize("options", [{"via": ()}, {"retries": False}])
def test_the_pivot_can_be_forbidden(options):
    engine = copying_in_zero_shot()
    (translation,) = TextTranslator(engine).translate_checked([GERMAN], "de", "fr", **options)
    assert (translation.text, translation.faults) == (GERMAN, {"language", "untranslated"})
    assert engine.directions == [("de", "fr")]


def test_auto_follows_the_stored_route():
    engine = copying_in_zero_shot(THROUGH_ENGLISH.with_metadata(routes={("de", "fr"): ("en",), ("fr", "de"): ()}))
    assert TextTranslator(engine).translate([GERMAN], "deu_Latn", "fr", via="auto")
    TextTranslator(engine).translate([GERMAN], "fr", "de", via="auto")
    assert [target for _, target in engine.directions] == ["en", "fr", "de"]


def test_the_mark_goes_before_each_segment_of_the_last_hop_and_is_not_checked():
    engine = copying_in_zero_shot(THROUGH_ENGLISH.with_metadata(formality=("fr",)))
    translator = TextTranslator(engine)
    (translation,) = translator.translate_checked([f"{GERMAN} {GERMAN}"], "de", "fr", formality="informal")
    assert (translation.text, translation.faults) == (f"{FRENCH} {FRENCH}", set())
    assert engine.seen == [GERMAN, f"tu: {ENGLISH}"]
    with pytest.raises(UsageError, match="in 'de', but only in fr"):
        translator.translate([], "en", "de", formality="formal")
    with pytest.raises(UsageError, match="Use formal or informal"):
        translator.translate([], "en", "fr", formality="polite")
    with pytest.raises(UsageError, match="not trained to obey"):
        TextTranslator(Scripted()).translate([], "en", "fr", formality="formal")


def test_a_list_of_targets_is_refused():
    with pytest.raises(UsageError, match="once for each language"):
        TextTranslator(Scripted()).translate(["a"], "en", ["de", "fr"])


def test_confidence_is_the_models_own_and_zero_without_a_translation():
    translator = TextTranslator(Scripted(lambda text, _: "" if "None" in text else text))
    translations = translator.translate_checked(["One. And two.", "None.", "12:30", "Привет, мир!"], "en", "en")
    assert [translation.confidence for translation in translations] == pytest.approx([0.5, 0, 1, 0])


def test_warnings_are_summed_up(caplog):
    TextTranslator(Scripted(lambda *_: "It is 15.")).translate(["It is 15.", *["It is 51."] * 300], "en", "en")
    assert caplog.messages == [
        "warning: lines 2, 3, 4, 5, 6, 7, 8, 9, 10, 11 and 290 more: a number or its unit has changed or is missing."
    ]


@pytest.mark.parametrize(
    ("text", "language", "seen", "output", "expected"),
    [
        (
            "I SLAMMED {door} ON MY iPad.",
            "de",
            "I slammed [1] on my iPad.",
            "Schließe [1] am iPad.",
            "SCHLIESSE {door} AM iPad.",
        ),
        ("IT IS GOOD.", "tr", "It is good.", "Bu iyidir.", "BU İYİDİR."),
        ("Ask Nugroho for Help", "de", "Ask nugroho for help", "Bitte nugroho um Hilfe", "Bitte Nugroho um Hilfe"),
        ("Tom met Mary Jones.", "de", "Tom met Mary Jones.", "Tom traf Mary Jones.", "Tom traf Mary Jones."),
    ],
)
def test_the_model_reads_ordinary_case_and_capitals_come_back(text, language, seen, output, expected):
    # A vocabulary of bytes knows no word, so it can't tell which keep their capital.
    engine = Scripted(lambda *_: output, BYTES)
    assert TextTranslator(engine).translate([text], "en", language) == [expected]
    assert engine.seen == [seen]


def test_a_capital_that_the_tokenizer_lacks_does_not_keep_a_word_from_the_model():
    engine = Scripted(lambda *_: "The café in the U.S.")
    assert TextTranslator(engine).translate(["LE CAFÉ AUX U.S.A."], "fr", "en") == ["THE CAFÉ IN THE U.S."]
    assert "café" in engine.seen[0].lower() and "É" not in engine.seen[0] and "U.S.A." in engine.seen[0]


TERMS = {
    "file": "Datei",
    "file manager": "Explorer",
    "Word": "Wort",
    "C++": "Cpp",
    "发票": "bill",
    "Go %s!": "%s los!",
    ",": ";",
}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("a file in the file manager", "a Datei in the Explorer"),
        ("files, a profile and file_name", "files, a profile and file_name"),
        ("File it with Word, in a word, or C++.", "Datei it with Wort, in a word, or Cpp."),
        ("see <a href='file'>a file</a> at a.org/file", "see <a href='file'>a Datei</a> at a.org/file"),
        ("请打开发票吧", "请打开bill吧"),
        ("Wait. Go %s! Now stop.", "Wait. %s los! Now stop."),
    ],
)
def test_terms_are_matched_as_whole_words_and_the_longest_first(text, expected):
    assert checked(text, lambda source, _: source, BYTES, glossary=TERMS)[0] == expected


def test_a_term_appears_even_if_the_model_drops_its_mask_and_on_a_pivot():
    text, faults = checked("Open the file now", lambda *_: "Jetzt auf", glossary=TERMS, via="fr")
    assert "Datei" in text and "placement" in faults


def test_a_whole_entry_never_reaches_the_model():
    engine = Scripted()
    memory = {"Save it.\nThen quit.": "Sichern.\nDann beenden.", "Good day!": "Moin!"}
    texts = ["Save it.\nThen quit.", " Good day! Come in."]
    assert TextTranslator(engine).translate(texts, "en", "de", glossary=memory) == [memory[texts[0]], " Moin! Come in."]
    assert engine.seen == ["Come in."]


def test_a_table_or_a_catalogue_is_a_glossary_in_every_direction(tmp_path):
    (tmp_path / "terms.csv").write_text("English;German;fr-FR\ninvoice;Rechnung;facture\ntax;;taxe\n", encoding="utf-8")
    glossary, translator = load_glossary(tmp_path / "terms.csv"), TextTranslator(Scripted())
    assert translator.translate(["Rechnung"], "deu_Latn", "fr", glossary=glossary) == ["facture"]
    assert translator.translate(["invoice", "tax"], "en", "de", glossary=glossary) == ["Rechnung", "tax"]

    header = 'msgid ""\nmsgstr "Language: de\\nContent-Type: text/plain; charset=UTF-8\\n"\n\n'
    (tmp_path / "de.po").write_text(f'{header}msgid "Save %s?"\nmsgstr "%s sichern?"\n', encoding="utf-8")
    memory = load_glossary(tmp_path / "de.po")
    assert translator.translate(["Save %s?"], "en", "de", glossary=memory) == ["%s sichern?"]
    with pytest.raises(UsageError, match="no entry from 'en' into 'fr'"):
        translator.translate([], "en", "fr", glossary=memory)


@pytest.mark.parametrize("header", ["source,target", "Source,Target", "term,translation"])
def test_a_table_may_be_headed_source_and_target(header, tmp_path):
    (tmp_path / "terms.csv").write_text(f"{header}\ninvoice,Rechnung\n", encoding="utf-8")
    glossary = load_glossary(tmp_path / "terms.csv")
    assert checked("the invoice is here", lambda text, _: text, glossary=glossary)[0] == "the Rechnung is here"
    (tmp_path / "terms.csv").write_text("left,right\ninvoice,Rechnung\n", encoding="utf-8")
    with pytest.raises(UsageError, match="en,de, or else source,target"):
        load_glossary(tmp_path / "terms.csv")


def test_a_catalogue_is_a_memory_of_whole_segments_with_contexts_and_plural_forms(tmp_path):
    (tmp_path / "ru.po").write_text(
        'msgid ""\nmsgstr "Language: ru\\nContent-Type: text/plain; charset=UTF-8\\n"\n'
        '"Plural-Forms: nplurals=3; plural=n%10==1 && n%100!=11 ? 0 : n%10>=2 && n%10<=4 ? 1 : 2;\\n"\n\n'
        'msgid "No"\nmsgstr "Нет"\n\nmsgid "Wait."\nmsgstr "Ждите."\n\n'
        'msgctxt "verb"\nmsgid "Open"\nmsgstr "Открыть"\n\nmsgctxt "state"\nmsgid "Open"\nmsgstr "Открыто"\n\n'
        'msgid "%d file"\nmsgid_plural "%d files"\nmsgstr[0] "%d файл"\nmsgstr[1] "%d файла"\nmsgstr[2] "%d файлов"\n',
        encoding="utf-8",
    )
    memory, translator = load_glossary(tmp_path / "ru.po"), TextTranslator(Scripted(family=BYTES))
    texts = ["No files were found.", "No", "Wait. No files.", "Open"]
    translated = translator.translate(texts, "en", "ru", glossary=memory, retries=False)
    assert translated == [texts[0], "Нет", "Ждите. No files.", "Open"]
    assert memory.recall("Open", "en", "ru", "state") == ("Открыто",) and memory.recall("Open", "en", "ru") == ()
    assert memory.recall("No", "en", "ru", "answer") == ("Нет",) and memory.recall("Нет", "ru", "en") == ("No",)
    assert memory.recall("%d file", "en", "ru") == ("%d файл", "%d файла", "%d файлов")


def test_a_direction_that_needs_its_pivot_is_warned_of_only_when_translated_directly(caplog):
    family = THROUGH_ENGLISH.with_metadata(unusable=(("de", "fr"),), routes={("de", "fr"): ("en",)})
    translator = TextTranslator(copying_in_zero_shot(family), warns=True)
    translator.translate_checked([GERMAN], "de", "fr", via="auto")
    assert not caplog.messages
    translator.translate_checked([GERMAN], "de", "fr")
    assert "de→fr unusable" in caplog.text and "--via auto" in caplog.text


def test_a_direction_that_the_verdict_found_unusable_is_warned_of_once(caplog):
    family = THROUGH_ENGLISH.with_metadata(unusable=(("de", "fr"),))
    translator = TextTranslator(Scripted(family=family), warns=True)
    translator.translate_checked([GERMAN], "de", "en")
    translator.translate_checked([], "de", "fr")
    assert not caplog.messages
    for source in ("deu_Latn", "de"):
        translator.translate_checked([GERMAN], source, "fr")
    assert len(caplog.messages) == 1 and "de→fr unusable" in caplog.text


def test_a_route_through_a_language_that_was_trimmed_away_is_not_taken():
    family = THROUGH_ENGLISH.with_metadata(routes={("de", "fr"): ("en",)}, trimmed_to=("de", "fr"))
    engine = copying_in_zero_shot(family)
    translator = TextTranslator(engine)
    translator.translate_checked([GERMAN], "de", "fr", via="auto")
    assert engine.directions == [("de", "fr")] and translator.sources == ["de", "fr"]


def test_retained_languages_are_listed():
    family = ASCII.with_directions([("en", "de")]).with_metadata(retained=("fr",))
    translator = TextTranslator(Scripted(family=family))
    assert translator.languages == translator.sources == ["en", "de", "fr"]


def test_a_letter_that_was_added_for_another_language_is_written_only_where_the_source_has_it():
    family, suppressed = ASCII.with_metadata(added_letters={"fr": "é"}), {}

    def write(text, config):
        suppressed[text] = config.suppress_tokens
        return text

    texts = ["Hello there.", "Hello, René.", "Hi."]
    assert TextTranslator(Scripted(write, family)).translate(texts, "de", "de") == texts
    letter = [family.tokenizer.convert_tokens_to_ids("é")]
    assert [suppressed[text] for text in texts] == [letter, None, letter]
