import re

import pytest

from hf_zeroshot.text.address import form_in_translation, form_of_address, lost_form
from tests.recipes import lines_of

FORMS = {
    "informal": [
        *("de Hast du Zeit?", "de Sie mag dich.", "fra_Latn Je t’aime.", "fr C'est ton chat.", "ru Твоё место."),
        *("ru Знаешь его?", "es ¿Tienes tiempo?", "it Dov'è il tuo gatto?", "pt-PT Onde está o teu gato?"),
        *("nl Heb jij tijd?", "uk Я тебе знаю.", "pl Gdzie jest twój kot?", "cs Znám tě.", "ro Vin cu tine."),
        *("tr Seni tanıyorum.", "fr C'est le tien.", "de WO BIST DU?"),
    ],
    "formal": [
        *("de Haben Sie Zeit?", "deu Ist das Ihr Hut?", "fr Où est votre chat ?", "fr Venez ici.", "ru Я вас знаю."),
        *("es ¿Tiene usted tiempo?", "it Come sta Lei?", "pt O senhor tem tempo?", "nl Heeft u tijd?"),
        *("uk Я вас знаю.", "pl Czy ma pan czas?", "cs Znám vás.", "ro Vin cu dumneavoastră.", "tr Sizi tanıyorum."),
        *("fr Il pleut. Rentrez vite.", "fr « Veuillez ne pas fumer. »", "fr M. Sanchez, entrez.", "ru Читайте это."),
    ],
    None: [
        *("de Sie ist hier.", "de Gut. Sie kommt.", "de Ich sehe sie.", "de Sag du oder sag Sie.", "de Habt ihr Zeit?"),
        *("fr J'ai un rendez-vous.", "fr Il s'est tu.", "fr Le ton monte.", "fr Y a-t-il du thé ?", "ru Это выход."),
        *("fr Il a assez mangé chez moi.", "it Lei è qui.", "pt O senhor Silva chegou.", "pl Pan Nowak śpi."),
        *("cs Ty domy jsou nové.", "es Me gusta el té.", "fi Sinä olet täällä.", "en Thank you."),
        *("fr M. Sanchez est arrivé.", "fr Mme Vasquez parle.", "fr Selon J. Alvarez, il pleut.", "fr Lopez parle."),
        *("fr Alvarez a gagné.", "fr Le canal de Suez.", "fr Que le procès se tienne.", "fr Il change son ton."),
        *("nl Het gaat 80 km/u.", "nl De U.S. Open begint.", "nl Er zijn %u bestanden.", "fr Il étudie à la TU."),
        *("ru Это на сайте.", "ru Он в Кувейте.", "ru В стене брешь.", "de Im Dienst Ihrer Majestät."),
        "it Al servizio di Sua Maestà.",
    ],
}


@pytest.mark.parametrize("form", FORMS)
def test_the_rules_read_only_what_is_certain(form):
    found = {line: form_of_address(*line.split(" ", 1)[::-1]) for line in FORMS[form]}
    assert found == dict.fromkeys(FORMS[form], form)


def test_the_english_settles_a_sie_at_the_start():
    assert form_in_translation("Sie sind hier.", "de", "You are here.") == "formal"
    assert form_in_translation("Sie sind hier.", "de", "They are here.") is None


@pytest.mark.parametrize(
    ("code", "most"),
    [("ces", 4), ("deu", 18), ("fra", 9), ("ita", 1), ("nld", 11), ("ron", 9), ("rus", 12), ("tur", 1)],
)
def test_news_is_seldom_marked_where_its_english_addresses_nobody(code, most, ntrex):
    # What is left are mostly commands, and a "you" that the translator added.
    pairs = zip(lines_of(ntrex("eng")), lines_of(ntrex(code)), strict=True)
    marked = [text for english, text in pairs if not re.search("(?i)you", english) and form_of_address(text, code)]
    assert 0 < len(marked) <= most


@pytest.mark.parametrize(
    ("translation", "lost"),
    [("Tu viens ?", None), ("On y va ?", None), ("Vous venez ?", "informal"), ("Tu sais que vous venez ?", "informal")],
)
def test_a_form_is_lost_where_the_translation_shows_the_other_one_at_all(translation, lost):
    assert lost_form("Kommst du?", translation, ("de", "fr")) == lost
    assert lost_form("Kommt er?", translation, ("de", "fr")) is None
