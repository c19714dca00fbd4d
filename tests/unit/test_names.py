"""Which words count as names that a translation has lost, and which words a decoder practises masks on."""

from random import Random
from types import SimpleNamespace

import pytest

from hf_zeroshot.text.masking import MASK_STYLES, with_practice_masks
from hf_zeroshot.text.names import with_lost_names_protected
from hf_zeroshot.text.spans import CLOSING, MARK, OPENING, VALUE, MarkedText, Span

WHOLE = {"Berlin", "Herr", "Der", "The", "Das", "Elle", "Paris", "Nous", "Дом", "slowly", "github"}


def pieces(words):
    return [[9] if word == "Siemens" else [0] * (1 if word in WHOLE else len(word)) for word in words]


def protected(source, translation, direction):
    """Lists the spans, for a tokenizer that spells most words letter by letter. Only the encoder has Siemens."""
    source = MarkedText(source, [Span("%s", mark) for mark in MARK.findall(source)])
    marked = with_lost_names_protected(source, translation, direction, SimpleNamespace(tokenize=pieces, written=9))
    assert str(marked) == str(source)
    return [span.text for span in marked.spans]


@pytest.mark.parametrize(
    ("source", "translation", "direction", "expected"),
    [
        ("I saw Svetlana in Berlin.", "Je vis à Paris.", "en fr", ["Svetlana"]),
        ("I saw Svetlana.", "Je vis Svetlana.", "en fr", []),
        ("I saw Ana Lima-Costa, Priya and Wei.", "Je vis Wei.", "en fr", ["Ana Lima-Costa", "Priya"]),
        (f"I gave {VALUE} Svetlana's {VALUE}.", "Je donne.", "en fr", ["%s", "Svetlana", "%s"]),
        (f"I saw {OPENING}Priya{CLOSING} Costa.", "Je vis.", "en fr", ["%s", "Priya", "%s", "Costa"]),
        ("I saw Mr. Kowalski.", "Je vis.", "en fr", ["Kowalski"]),
        ("Le chat d'Oluwaseun.", "The cat.", "fr en", ["Oluwaseun"]),
        ("Svetlana sings.", "Elle chante.", "en fr", []),
        ('He said: "Svetlana sings."', "Il parle.", "en fr", []),
        ("Svetlana sings.", "Sanana chante.", "en fr", ["Svetlana"]),
        ("Siemens sings.", "Elle chante.", "en fr", ["Siemens"]),
        ("Slowly he sings.", "Lentement il chante.", "en fr", []),
        ("Das ist eine Lokomotive.", "C'est un train.", "de fr", []),
        ("GitHub hat ein NodePath3D.", "Il a un chemin.", "de fr", ["GitHub", "NodePath3D"]),
        ("Herr Kowalski singt.", "M. Koalas chante.", "de fr", ["Kowalski"]),
        ("I saw Svetlana.", "Я видел Санану.", "en ru", []),
        ("Дом у Светланы.", "Дім у Санани.", "ru uk", ["Светланы"]),
    ],
)
def test_a_lost_name_becomes_a_span(source, translation, direction, expected):
    assert protected(source, translation, tuple(direction.split())) == expected


@pytest.mark.parametrize(
    ("translations", "expected"),
    [
        (["Tom is in a taxi.", "Tom ist in einem Taxi."], ["X1 is in a taxi.", "X1 ist in einem Taxi."]),
        (["X1 sees Tom.", "X1 sieht Tom."], ["X1 sees X2.", "X1 sieht X2."]),
        (["Я и Том."], ["Я и X1."]),
        (["Tom and Tom.", "Tom und er."], None),
        (["Tom's cat.", "Toms Katze."], None),
        (["Tom?", "Tom?"], None),
    ],
)
def test_masks_are_practised_on_words_that_every_side_has_once(translations, expected):
    assert with_practice_masks(translations, MASK_STYLES[1], Random(0)) == expected


def test_a_word_has_the_same_mask_wherever_it_stands():
    pair = ["Yesterday Anna gave Berta a book from Carla.", "Von Carla bekam Berta durch Anna ein Buch."]
    found = {tuple(with_practice_masks(pair, MASK_STYLES[1], Random(seed))) for seed in range(100)}
    assert ("Yesterday X1 gave Berta a book from X2.", "Von X2 bekam Berta durch X1 ein Buch.") in found
    assert len(found) == 7
