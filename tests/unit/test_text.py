"""The path from text to text, with engines whose behaviour the test chooses."""

import logging
import re
import string
import unicodedata

import pytest
from tokenizers import Tokenizer, models

from hf_zeroshot.common.errors import UsageError
from hf_zeroshot.decoding.text_translator import MAX_TEXT_CHARACTERS, TextTranslator
from hf_zeroshot.models.families import detect_family
from hf_zeroshot.models.tokenizer import writing_backend
from hf_zeroshot.text import masking as protection
from hf_zeroshot.text import segments
from hf_zeroshot.text.masking import training_text
from hf_zeroshot.text.spans import PRINTF, is_prose, markup_spans, placeholders
from tests.scripted import ASCII, BYTES, Scripted, checked, new_family
from tests.tiny_models import causal_model, causal_tokenizer

LETTERS = new_family(f"{string.ascii_letters} .,!")
DECODER_ONLY = detect_family(causal_model("qwen2", 600).config, causal_tokenizer("qwen2", []))


def shout(text, config):
    return text.upper()


def without_masks(text, config):
    return re.sub(r" ?(\[\d+\]|X\d+)", "", text)


@pytest.mark.parametrize(
    "span",
    [
        *("%s", "%1$s", "%(name)s", "%-5.2f", "%lld", "%@", "%2", "%%", "%PATH%", "$name", "${a.b}", "{0}", "{x:.2f}"),
        *("{{ user }}", "{n, plural, one {# a} other {# b}}", "&nbsp;", "&#39;", "`ls -l`", "<code>a b</code>"),
        *('<a href="x>y">', "</span>", "<x1/>", "<0>", "<color=red>", "<!-- a -->", "[url=a b]", "[i]", "[/size]"),
        *("https://a.org/b_(c)?d=e&f#g", "res://a/b.gd", "www.a.org", "a.b+c@d.org", "a.org/b", "10.0.0.1:80"),
        *(r"C:\new\a.txt", r"C:\Program Files\My App", r"D:\My Documents\annual report.docx", r"\\host\share\a"),
        *("example.com", "shop.example.co.uk", "README.md", "/usr/local/bin", "~/.config/a", "``a ` b``", "```a b```"),
        *("<video controls muted>", "<input required disabled/>", "%#@files@", "%1$#@files@", "[X6X]"),
        *("$1", "$LINK_START$", ":page", "@:key", "@.lower:a.b", "@count", "$t(a.b)", "%count%", "%{n}", "$(HOME)"),
        *("%,d", "%n", "%1$tY", "%'d", "%<PRIu64>", "%08<PRIx32>", "%<n>d", "%L1", "%Ln", "%Y", "%(n)s", "%,.2f"),
        *("%[1]d", "%I64d", "<%= user.name %>", r"\(name)"),
        *("--force", "--dry-run", "--out=a.txt", "std::vector", "::", "&&", "||", r"\begin", "[[an anchor]]"),
        *("__name__", "my_function()", "os.path.join()", "_ready()", "max_length", "_my_name", "MAX_SIZE", "-v"),
        *('<span translate="no">a <span>b</span> c</span>', "<b class='x notranslate'>Go on</b>"),
    ],
)
def test_markup_is_found_whole(span):
    assert [found.text for _, found in markup_spans(f"Take ({span}), or {span}.")] == [span, span]


@pytest.mark.parametrize(
    "prose",
    [
        "100%-free, 50%-off",
        "e.g. this, i.e. that, at 5 p.m.it ends",
        "Press <Enter your name>",
        "50% of it, 5%ige, 70 %ige",
        "a < b and c > d",
        "He [the king] did [sic].",
        "AT&T; US$5 and/or 1.000.000",
        "It costs $2, or $1.50, not $1 million or $25. They get $3 a day.",
        "I have $5.",
        'Nyomd meg az "OK"-t',
        "-I know. -A well-known T-shirt, -5 degrees, the file(s), Ein- und -ausgabe, E_xit, _very_ good, a ____ gap",
        "At 10:30 :) he said: yes :D -- or no--never, 5%,so R&D :-P",
    ],
)
def test_prose_is_not_markup(prose):
    assert markup_spans(prose) == []


@pytest.mark.parametrize("family", [ASCII, BYTES, DECODER_ONLY], ids=["pieces", "bytes", "decoder-only"])
@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Hi {name}, see <a href='x'>my <i>page</i></a>.", "HI {name}, SEE <a href='x'>MY <i>PAGE</i></a>."),
        ("  Go! 😊 - Stay.\r\n\r\n\tWell 👨‍👩‍👧 then 1️⃣ ", "  GO! 😊 - STAY.\r\n\r\n\tWELL 👨‍👩‍👧 THEN 1️⃣ "),
        ("<p>One</p><p>two<br>three</p>", "<p>ONE</p><p>TWO<br>THREE</p>"),
        ("[b]S[/b]ave %dpx of note [1] in '%s'", "[b]S[/b]AVE %dPX OF NOTE [1] IN '%s'"),
        ("a <s>struck</s> word", "A <s>STRUCK</s> WORD"),
        ("12:30 → %s", "12:30 → %s"),
        (
            'See [our *prices*](prices.html "All") or ![a map](a_(b).png).',
            'SEE [OUR *PRICES*](prices.html "All") OR ![A MAP](a_(b).png).',
        ),
        ("Run this:\n```sh\nls. the house\n```\nand stop", "RUN THIS:\n```sh\nls. the house\n```\nAND STOP"),
        ("You have $1 new messages from $4.", "YOU HAVE $1 NEW MESSAGES FROM $4."),
        ("Read $LINK_START$our rules$LINK_END$ on page :page", "READ $LINK_START$OUR RULES$LINK_END$ ON PAGE :page"),
        ("Pass --force, as in this example::", "PASS --force, AS IN THIS EXAMPLE::"),
        ("Call my_function() on __name__ with -v or -R", "CALL my_function() ON __name__ WITH -v OR -R"),
        ("See [[Main page|the start]] or [[help]]", "SEE [[Main page|THE START]] OR [[help]]"),
        ('Use <span translate="no">Big. Name</span> now', 'USE <span translate="no">Big. Name</span> NOW'),
        ('<p translate="no">one<br>two</p><p>three</p>', '<p translate="no">one<br>two</p><p>THREE</p>'),
        ("<p>\n  one\n  two\n</p>\nsix\nten", "<p>\n  ONE TWO\n</p>\nSIX\nTEN"),
        (r"open C:\Program Files\My App and wait", r"OPEN C:\Program Files\My App AND WAIT"),
    ],
)
def test_only_the_words_are_translated(text, expected, family):
    assert checked(text, shout, family) == (expected, set())


def test_placeholders_are_listed_without_other_markup_and_a_format_has_whole_conversions():
    text = "<b>%(n)s</b> of {n}, $1, :count, 5%% at a.org/b &amp; %1"
    assert placeholders(text) == ["%(n)s", "{n}", "$1", ":count", "%1"]
    assert placeholders("您有$1条消息，第:page页") == ["$1", ":page"] and placeholders("Show $1 per page") == ["$1"]
    conversions = ["%,d", "%n", "%1$tY", "%'d", "%<PRIu64>", "%(count)s", "%L1", "%Ln", "%2", "%%", "%-5.2f", "%@"]
    assert PRINTF.findall(" ".join(conversions) + " 5% of") == conversions


@pytest.mark.parametrize(
    ("text", "seen", "output", "expected"),
    [
        ("Save &as a copy", "Save as a copy", "Kopie speichern als", "Kopie speichern &als"),
        ("E&xit", "Exit", "Beenden", "&Beenden"),
        ("Pre_ferences...", "Preferences...", "Vorgaben...", "_Vorgaben..."),
        ("%s to &disk", "[1] to disk", "[1] auf die Platte", "%s auf &die Platte"),
        ("&Save...", "Save...", "保存...", "保存(&S)..."),
        ("保存(&S)", "保存", "Save", "&Save"),
        ("a my_name", "a [1]", "a [1]", "a my_name"),
        *((text, text, text, text) for text in ("R&D is done at AT&T", "rock&roll", "Tom & Mary", "_Very_ good")),
        *((text, text, text, text) for text in ("Make the _Build folder.", "The bitwise NOT (~a)")),
    ],
)
def test_an_accelerators_word_is_translated_and_one_mark_is_put_back(text, seen, output, expected):
    engine = Scripted(lambda *_: output, BYTES)
    assert TextTranslator(engine).translate([text], "en", "en") == [expected] and engine.seen == [seen]
    assert training_text([text, text], 0, BYTES.text_tokenizer) == seen


@pytest.mark.parametrize("text", ["no apples | one apple | some apples", "[0,1] no apples|one apple|[2,*] some apples"])
def test_each_plural_form_between_bars_is_translated_alone(text):
    engine = Scripted(shout)
    assert TextTranslator(engine).translate([text], "en", "en") == [text.upper()]
    assert sorted(engine.seen) == ["no apples", "one apple", "some apples"]


def test_values_for_a_program_stay_and_words_do_not():
    settings = ["true", "MMMM d, yyyy", "yyyy-MM-dd'T'HH:mm:ssZ", "h:mm a", "M/d/y", "yyyy年M月d日", "#ff0000", "12px"]
    settings += ["snake_key", "fontSize", "a.org/b", "%Y-%m-%d", "{name}", "Ctrl+S", "en-US", "12:30"]
    settings += ["F j, Y", "Y-m-d H:i:s", "zh-Hans", "v1.2", "F5", "ISO-8859-1", "*.txt", "images/logo.png", "^[a-z]+$"]
    settings += ["com.example.App", "CmdOrCtrl+,", "123e4567-e89b-12d3-a456-426614174000"]
    words = ["True", "Add", "Hmm", "A", "Yes", "I see", "Mmm", "and/or", "_File", "E_xit", "%d files", "Do", "e.g."]
    assert not any(map(is_prose, settings)) and all(map(is_prose, words))
    assert TextTranslator(Scripted(lambda *_: "Wort", BYTES)).translate(settings, "en", "de") == settings


def test_code_that_no_pattern_knows_is_a_fault_if_it_changes():
    text = "Log in as root@server and read $? there"
    assert checked(text, lambda text, _: text) == (text, set())
    assert checked(text, lambda text, _: text.replace("root", "Wurzel"))[1] == {"code"}
    assert checked(text, lambda text, _: text.replace("$?", "? $"))[1] == {"code"}


def test_a_word_that_the_tokenizer_cannot_spell_stays_whole():
    assert checked("Mr Dvořák has 5 µg in Łódź.", shout) == ("MR Dvořák HAS 5 µg IN Łódź.", set())
    assert checked("It isn’t a hy\u00adphen.", shout) == ("IT ISN'T A HYPHEN.", set())
    assert checked("Привет, мир!", shout) == ("Привет, мир!", {"unreadable"})


@pytest.mark.parametrize("family", [BYTES, DECODER_ONLY], ids=["bytes", "decoder-only"])
def test_a_byte_level_model_is_given_every_word(family):
    assert checked("Dvořák has 5 m² in Москва", shout, family) == ("DVOŘÁK HAS 5 M² IN МОСКВА", set())


def test_a_character_that_the_model_cannot_write_is_named(caplog):
    outputs = {"Open the door.": "Öffnen Sie das Tor.", "It is nice.": "Es ist schön."}
    translator = TextTranslator(Scripted(lambda text, _: outputs[text]))
    first, second = translator.translate_checked(outputs, "en", "de")
    assert (second.text, second.faults, second.missing_characters) == ("Es ist schn.", {"unwritable"}, "ö")
    assert first.missing_characters == "Ö"
    translator.translate(["It is nice."], "en", "de")
    assert "no way to write it (probably ö)" in caplog.text


def test_a_letter_written_as_an_entity_is_part_of_its_word():
    engine = Scripted()
    text = "The caf&eacute; isn&#39;t <a title='&eacute;'>here</a> &amp; there"
    assert TextTranslator(engine).translate([text], "en", "en") == [
        "The café isn't <a title='&eacute;'>here</a> &amp; there"
    ]
    assert engine.seen[0].startswith("The café isn't [1]")


@pytest.mark.parametrize(
    "text",
    [
        '"I am cold. Give me a coat."',
        'He said, "I am cold. Give me a coat." Then he left.',
        "“We are here. We stay,” he said.",
        "« Il fait froid. Donne-moi un manteau. »",
        "„Mir ist kalt. Gib mir Toms' Mantel.“",
        "(I am cold. Give me a <b>coat</b>.)",
        "'I'm cold. Give me a coat.'",
    ],
)
def test_a_quotation_of_several_sentences_keeps_both_marks(text):
    def dropping_marks(source, config):
        return re.sub(r"""["“”„«»()]|^'|'$""", "", source)

    assert checked(text, dropping_marks, BYTES) == (text, set())


def test_a_quotation_mark_without_a_partner_is_left_to_the_model():
    engine = Scripted()
    TextTranslator(engine).translate(['It is over." He said "no" twice.'], "en", "en")
    assert set(engine.seen) == {'It is over."', 'He said "no" twice.'}


def test_composed_and_decomposed_accents_are_the_same_text():
    engine = Scripted()
    texts = [unicodedata.normalize(form, "café in Łódź") for form in ("NFC", "NFD")]
    assert TextTranslator(engine).translate(texts, "en", "en") == [texts[0]] * 2 and engine.seen == ["café in [1]"]
    assert checked(texts[0], lambda text, _: text, new_family(texts[0]))[0] == texts[0]


def test_kept_patterns_stay_through_a_pivot():
    def write(text, config):
        return text.replace("Use", "Nimm").replace("Word", "Wort")

    assert checked("Use Word", write, keep=["(?<=Use )\\w+"], via="fr") == ("Nimm Word", set())
    assert checked("use word <i title='word'>now</i>", shout, keep=re.compile("WORD|z*", re.I))[0] == (
        "USE word <i title='word'>NOW</i>"
    )


def test_a_bad_or_endless_pattern_and_too_long_a_text_are_refused(monkeypatch):
    monkeypatch.setattr(protection, "_PATTERN_SECONDS", 0.05)
    with pytest.raises(UsageError, match="not a regular expression"):
        checked("a", shout, keep=["("])
    with pytest.raises(UsageError, match="repeat inside a repeat"):
        checked("a" * 60 + "!b", shout, keep=["(a|aa)+b"])
    with pytest.raises(UsageError, match="over 1,000,000 characters"):
        checked("a" * (MAX_TEXT_CHARACTERS + 1), shout)


def test_named_placeholders_may_change_places_and_positional_ones_may_not():
    def reverse(text, config):
        return " ".join(text.split()[::-1])

    assert checked("{a} sees {b}", reverse) == ("{b} sees {a}", set())
    assert checked("%s sees %d", reverse) == ("%s sees %d", {"placement"})
    assert checked("go <b>far away</b> now", reverse) == ("now <b>away far</b> go", {"placement"})


@pytest.mark.parametrize("family", [ASCII, LETTERS], ids=["dropped", "unspellable"])
def test_spans_that_the_model_does_not_carry_are_placed_by_a_guess(family):
    text = "Dear {name}, click <b>Save all</b> to see %d files."
    assert checked(text, without_masks, family) == (text, {"placement"})


def test_a_price_beside_a_span_is_not_taken_for_an_invented_placeholder():
    assert checked("{a} costs $2.", lambda *_: "[1] kostet $2.") == ("{a} kostet $2.", set())


def test_another_mask_is_tried_and_invented_ones_are_dropped():
    assert checked("See {a} now", lambda text, _: re.sub(r"\[\d\]", "", text)) == ("See {a} now", set())
    assert checked("See {a} now", lambda text, _: f"{text} [1] [7] %s") == ("See {a} now", set())


@pytest.mark.parametrize(
    "first", ["", "so " * 200, "It is 15 m.", "It " + "is very long and wrong, " * 2 + "it is 51 m long."]
)
def test_a_faulty_piece_is_tried_again_with_other_settings(first):
    text = "It is 51 m long."
    assert checked(text, lambda text, config: first if config.num_beams == 1 else text) == (text, set())


def test_what_no_attempt_mends_is_cut_or_left_and_warned_of(caplog):
    outputs = {"ha ha ha ha ha ha ha": "ho " * 300, "Nothing comes.": "", "It is 51.": "It is 15.", "Fine.": "Good."}
    translator = TextTranslator(Scripted(lambda text, _: outputs[text]))
    with caplog.at_level(logging.WARNING):
        translator.translate_checked(outputs, "en", "en")
        assert not caplog.messages
        translated = translator.translate(outputs, "en", "en")
    assert translated[0].split() == ["ho"] * 7
    assert translated[1:] == ["Nothing comes.", "It is 15.", "Good."]
    assert [re.search(r"line (\d): (.*)\.", message).groups() for message in caplog.messages] == [
        ("1", "the model repeated itself"),
        ("2", "the model gave no translation"),
        ("3", "a number or its unit has changed or is missing"),
    ]


def test_a_dropped_clause_is_translated_alone():
    text = "It failed with an error (code %d)"
    assert checked(text, lambda text, _: text.partition(" (")[0].upper()) == (
        "IT FAILED WITH AN ERROR (CODE %d)",
        set(),
    )


@pytest.mark.parametrize("has_sentencex", [True, False])
@pytest.mark.parametrize(
    ("language", "sentences"),
    [
        ("en", ["A dog runs.", "A cat sleeps!", '"Why?"', "Nobody knows.", "He is 5.", "She is not."]),
        ("en", ['"We are here.', 'We stay," he said.', '"Why?" she asked at 5 a.m. Eastern time.']),
        ("en", ["Dr. Smith and Mrs. Jones met J. Doe in the U.S. Senate, at example.com."]),
        ("de", ["Er kam z. B. im 19. Jahrhundert.", "Er sagte: „Geh.“", "Sie sagte: »Nein.«", "Gut."]),
        ("fr", ["Il dit : « Bonjour. »", "« Non ! » dit M. Dupont."]),
        ("zh", ["他来了。", "“你呢？”", "好。"]),
        ("ar", ["جاء الولد.", "هل أنت بخير؟", "نعم."]),
        ("am", ["ሰላም ነው።", "ደህና ነኝ።"]),
        ("ur", ["یہ کتاب ہے۔", "وہ اچھا ہے۔"]),
        ("hy", ["Բարև ձեզ։", "Լավ եմ։"]),
        ("ka", ["ეს წიგნია.", "ის კარგია."]),
    ],
)
def test_sentences_are_found(language, sentences, has_sentencex, monkeypatch):
    if not has_sentencex:
        monkeypatch.setattr(segments, "sentencex", None)
    text = ("" if language == "zh" else " ").join(sentences)
    assert [text[start:end] for start, end in segments.sentence_extents(text, language)] == sentences


def test_passages_end_with_sentences_and_never_within_a_span_or_a_quotation():
    text = 'One is here. <code>Two. Three.</code> goes on. "Four is. Five is." Six is here.\nSeven'
    assert segments.passages(text, "en", 10) == [
        "One is here.",
        " <code>Two. Three.</code> goes on.",
        ' "Four is. Five is."',
        " Six is here.",
        "\nSeven",
    ]
    assert max(map(len, segments.passages("word " * 1000, "en", 100))) < 500
    assert segments.joined_passages(["He came.", "Good.", "\nYes"]) == "He came. Good.\nYes"


def test_the_space_between_sentences_suits_the_target_script():
    words = {"他来了。": "He came.", "好。": "Good.", "He came.": "他来了。", "Good.": "好。"}
    assert checked("他来了。好。", lambda text, _: words[text], BYTES)[0] == "He came. Good."
    assert checked("He came. Good.", lambda text, _: words[text], BYTES)[0] == "他来了。好。"


def test_a_training_pair_has_the_same_mask_for_a_span_on_both_sides():
    row = ["{a} sees <b>{b} too</b> in Łódź at a.org/en", "", "In Łódź wird <b>{b} auch</b> von {a} gesehen: a.org/de"]
    assert [training_text(row, side, ASCII.text_tokenizer) for side in range(3)] == [
        "[1] sees [2] too [3] in [4] at a.org/en",
        "",
        "In [4] wird [2] auch [3] von [1] gesehen: a.org/de",
    ]
    engine = Scripted()
    TextTranslator(engine).translate(["{a} sees <b>{b} too</b> in Łódź"], "en", "en")
    assert engine.seen == ["[1] sees [2] too [3] in [4]"]


def test_training_and_translation_give_the_model_the_same_spelling():
    text, engine = "A hy\u00adphen at the caf&eacute;", Scripted()
    TextTranslator(engine).translate([text], "en", "en")
    assert engine.seen == [training_text([text, "Other"], 0, ASCII.text_tokenizer)] == ["A hyphen at the café"]


def test_a_new_tokenizer_holds_every_character_that_it_was_shown():
    text = "Oui\u00a0! Non\u202f? می\u200cخواهم m² " + " ".join(map(chr, range(0x4E00, 0x4E00 + 400)))
    family = new_family(text, vocab_size=100)
    assert family.text_tokenizer.detokenize(family.text_tokenizer.tokenize([text])[0]) == text
    assert ASCII.text_tokenizer.tokenize(["Oui\u00a0!"]) == ASCII.text_tokenizer.tokenize(["Oui !"])
    assert "[" not in family.text_tokenizer.vocabulary() and "[" in new_family("Hello %s").text_tokenizer.vocabulary()


@pytest.mark.parametrize("size", [2, 5, 7])
def test_a_target_is_spelt_in_just_the_first_pieces_whatever_signs_they_have(size):
    pieces = [(piece, -1 / (row + 1)) for row, piece in enumerate(["<unk>", '"', '["a",-1]', "\\", "]", "a", "é"])]
    writer = writing_backend(Tokenizer(models.Unigram(pieces, 0)), size)
    assert writer.model.__getstate__() == models.Unigram(pieces[:size], 0).__getstate__()
