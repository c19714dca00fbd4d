import pytest

from hf_zeroshot.text.address import form_in_translation, form_of_address

FORMS = {
    "informal": [
        *("de Hast du Zeit?", "de Sie mag dich.", "fra_Latn Je t’aime.", "fr C'est ton chat.", "ru Твоё место."),
        *("ru Знаешь его?", "es ¿Tienes tiempo?", "it Dov'è il tuo gatto?", "pt-PT Onde está o teu gato?"),
        *("nl Heb jij tijd?", "uk Я тебе знаю.", "pl Gdzie jest twój kot?", "cs Znám tě.", "ro Vin cu tine."),
        "tr Seni tanıyorum.",
    ],
    "formal": [
        *("de Haben Sie Zeit?", "deu Ist das Ihr Hut?", "fr Où est votre chat ?", "fr Venez ici.", "ru Я вас знаю."),
        *("es ¿Tiene usted tiempo?", "it Come sta Lei?", "pt O senhor tem tempo?", "nl Heeft u tijd?"),
        *("uk Я вас знаю.", "pl Czy ma pan czas?", "cs Znám vás.", "ro Vin cu dumneavoastră.", "tr Sizi tanıyorum."),
    ],
    None: [
        *("de Sie ist hier.", "de Gut. Sie kommt.", "de Ich sehe sie.", "de Sag du oder sag Sie.", "de Habt ihr Zeit?"),
        *("fr J'ai un rendez-vous.", "fr Il s'est tu.", "fr Le ton monte.", "fr Y a-t-il du thé ?", "ru Это выход."),
        *("fr Il a assez mangé chez moi.", "it Lei è qui.", "pt O senhor Silva chegou.", "pl Pan Nowak śpi."),
        *("cs Ty domy jsou nové.", "es Me gusta el té.", "fi Sinä olet täällä.", "en Thank you."),
    ],
}


@pytest.mark.parametrize("form", FORMS)
def test_the_rules_read_only_what_is_certain(form):
    found = {line: form_of_address(*line.split(" ", 1)[::-1]) for line in FORMS[form]}
    assert found == dict.fromkeys(FORMS[form], form)


def test_the_english_settles_a_sie_at_the_start():
    assert form_in_translation("Sie sind hier.", "de", "You are here.") == "formal"
    assert form_in_translation("Sie sind hier.", "de", "They are here.") is None
