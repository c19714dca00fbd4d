import pytest

from hf_zeroshot.data.cleaning import Cleaner, HeldOut
from hf_zeroshot.synthetic.kinds import Route, Sample, Segment, route_to
from hf_zeroshot.synthetic.pool import Selection
from hf_zeroshot.text.address import form_of_address

HELD_OUT = "Il pleut très fort ce soir."


@pytest.mark.parametrize(
    ("german", "french", "reason"),
    [
        ("Hast du heute Zeit?", "As-tu le temps aujourd'hui ?", None),
        ("Hast du heute Zeit?", "Avez-vous le temps aujourd'hui ?", "form_of_address"),
        ("Hast du heute Zeit?", "Do you have any time for me today?", "language"),
        ("Hast du heute Zeit?", "", "empty"),
        ("Öffne [1] und speichere 15 Dateien", "Ouvrir et enregistrer 50 fichiers", "numbers"),
        ("Ich habe heute leider gar keine Zeit für einen langen Spaziergang.", "Non.", "length"),
        ("Ich habe heute leider keine Zeit.", "Je n'ai pas le temps le temps le temps le temps.", "loop"),
        ("Es regnet heute Abend sehr stark.", HELD_OUT.lower(), "held_out"),
    ],
)
def test_a_generated_sentence_is_judged_by_its_text(german, french, reason):
    english = Segment("en", "")
    sample = Sample(Segment("de", german), english, english, Segment("fr", french), form_of_address(german, "de"))
    assert Selection(Cleaner(held_out=HeldOut.of([HELD_OUT])), {}).reasons([sample]) == [reason]


def test_on_a_chain_generation_follows_trained_directions():
    links = [("cs", "en"), ("en", "de"), ("de", "fr")]
    trained = links + [link[::-1] for link in links]
    assert route_to("cs", "fr", trained) == Route("cs", "en", ("en", "de", "fr"))
    assert route_to("en", "fr", trained) == Route("en", "de", ("de", "fr"))
