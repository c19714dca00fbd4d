"""Which text is generated for synthetic pairs, and which of it is kept."""

from types import SimpleNamespace

import pytest
from datasets import Dataset

from hf_zeroshot.data.training_data import dataset_corpus
from hf_zeroshot.decoding.text_translator import Translation
from hf_zeroshot.models.families import detect_family
from hf_zeroshot.synthetic.kinds import BackTranslation, Distillation, Route, route_to
from hf_zeroshot.synthetic.pool import Sampler
from tests.tiny_models import load

HELD_OUT = "Il pleut très fort ce soir."
STAR = [("en", "de"), ("de", "en"), ("en", "fr"), ("fr", "en")]


@pytest.mark.parametrize(
    ("french", "faults", "reasons"),
    [
        ("As-tu le temps aujourd'hui ?", (), []),
        ("As-tu le temps aujourd'hui ?", ("numbers",), ["numbers"]),
        ("Avez-vous le temps aujourd'hui ?", (), ["form_of_address"]),
        ("Hast du heute Zeit ?", (), ["untranslated"]),
        (HELD_OUT.lower(), (), ["held_out"]),
    ],
)
def test_a_generated_sentence_is_judged_by_its_text(french, faults, reasons, checkpoint):
    model, tokenizer = load(checkpoint("llama"))  # Its bytes spell any text.
    rows = [{"en": "Have you time today?", "de": "Hast du heute Zeit?"}], [{"en": "It pours.", "fr": HELD_OUT}]
    train, scored = (Dataset.from_dict({"translation": each}) for each in rows)
    corpus = dataset_corpus(train, detect_family(model.config, tokenizer), [scored], verify=False)
    generator = SimpleNamespace(formality=(), generate=lambda *_: [Translation(french, frozenset(faults))])
    samples, dropped = Sampler(corpus).samples(Route("de", "en", ("en", "fr")), range(1), 0, generator, ())
    assert (len(samples), dropped) == (1 - len(reasons), reasons)


def test_on_a_chain_generation_follows_trained_directions():
    links = [("cs", "en"), ("en", "de"), ("de", "fr")]
    trained = links + [link[::-1] for link in links]
    assert route_to("cs", "fr", trained) == Route("cs", "en", ("en", "de", "fr"))
    assert route_to("en", "fr", trained) == Route("en", "de", ("de", "fr"))


def test_monolingual_text_is_translated_into_every_language_that_is_to_be_its_source():
    routes = BackTranslation(1, generated_from="monolingual").routes_for(STAR, ["de", "it"], None)
    assert {route.languages for route in routes} == {
        *[("de", "en"), ("de", "en", "fr")],
        *[("it", "en"), ("it", "de"), ("it", "fr")],
    }
    assert all(route.real == route.pivot == route.languages[0] for route in routes)


def test_a_language_without_pairs_is_never_generated():
    for kind in (BackTranslation(1), Distillation(1)):
        assert "it" not in {route.languages[-1] for route in kind.routes_for(STAR, ["it"], None)}
