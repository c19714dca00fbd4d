from itertools import product

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hf_zeroshot.common.errors import UsageError
from hf_zeroshot.data.training_data import TrainingData
from hf_zeroshot.recipe.files import parse_recipe


def training_data(folder, tables, holdout=None, **keys):
    for name, rows in tables.items():
        (folder / f"{name}.tsv").write_text(f"en\t{name[:2]}\n" + "".join(f"{x}\t{y}\n" for x, y in rows), "utf-8")
    train = [{"table": f"{name}.tsv", "holdout": holdout} for name in tables if "test" not in name]
    test = [{"table": f"{name}.tsv"} for name in tables if "test" in name]
    return TrainingData(parse_recipe({"data": {"root": str(folder), "train": train, "test": test, **keys}}, "test"))


def pairs_of(data, direction):
    return sorted(
        pair
        for part in data.pairs
        if part.direction == direction
        for pair in zip(*(part.stored.sentences(language, part.rows) for language in direction), strict=True)
    )


def translations(language):
    row = st.tuples(st.integers(0, 5).map("en {}".format), st.integers(0, 3).map((language + " {}").format))
    return st.lists(row, min_size=1, max_size=12)


@settings(derandomize=True, database=None, deadline=None, max_examples=12)
@given(translations("de"), translations("de"), translations("fr"))
def test_joining_gives_what_a_double_loop_gives(tmp_path_factory, german, more_german, french):
    data = training_data(
        tmp_path_factory.mktemp("join"), {"de": german, "fr": french, "de2": more_german}, join_on="en"
    )
    expected = sorted({(de, fr) for (a, de), (b, fr) in product(german + more_german, french) if a == b})
    assert pairs_of(data, ("de", "fr")) == expected
    assert pairs_of(data, ("fr", "de")) == sorted(pair[::-1] for pair in expected)
    assert data.joined_directions == ([("de", "fr"), ("fr", "de")] if expected else [])


def test_thousands_of_translations_give_as_many_pairs(tmp_path):
    tables = {code: [("Yes.", f"{code} {n}") for n in range(count)] for code, count in (("de", 5100), ("fr", 900))}
    pairs = pairs_of(training_data(tmp_path, tables, join_on="en"), ("de", "fr"))
    assert [len(pairs), *(len(set(side)) for side in zip(*pairs, strict=True))] == [5100, 5100, 900]


def test_joined_pairs_pass_the_filters_and_can_be_counted_without_join_on(tmp_path):
    tables = {
        "de": [("Dog.", "Hund."), ("Cat.", "Katze."), ("Cow.", "Kuh."), ("Cab.", "Taxi."), ("Fox.", "Fuchs.")],
        "fr": [("Dog.", "Chien."), ("Cat.", "Chat."), ("Cow.", "Vache."), ("Cab.", "Taxi."), ("Owl.", "Hibou.")],
        "fr-test": [("Cat.", "Matou."), ("A cow.", "Vache.")],
    }
    assert pairs_of(training_data(tmp_path, tables, join_on="en"), ("de", "fr")) == [("Hund.", "Chien.")]
    plain = training_data(tmp_path, tables)
    assert plain.joinable_pairs("en") == {("de", "fr"): 1, ("fr", "de"): 1} and plain.joinable_pairs("de") == {}
    assert plain.joined_directions == [] and ("de", "fr") not in plain.directions


def test_a_direction_with_pairs_of_its_own_gets_only_new_ones_and_is_not_called_joined(tmp_path):
    data = training_data(
        tmp_path, {"de": [("A", "Eins"), ("B", "Zwei")], "fr": [("A", "Un"), ("B", "Deux")], "xx": []}, join_on="en"
    )
    (tmp_path / "xx.tsv").write_text("fr\tde\nUn\tEins\n")
    assert pairs_of(data, ("de", "fr")) == [("Eins", "Un"), ("Zwei", "Deux")] and data.joined_directions == []


@pytest.mark.parametrize(
    ("keys", "message"), [({"join_on": "es"}, "has only en, de"), ({"join_on": "en", "streaming": True}, "first pass")]
)
def test_a_join_that_cannot_be_made_is_refused(tmp_path, keys, message):
    with pytest.raises(UsageError, match=message):
        training_data(tmp_path, {"de": [("Dog.", "Hund.")]}, **keys).read()


def test_entries_held_out_by_their_english_text_give_zero_shot_test_pairs(tmp_path):
    spans = {"de": range(60), "fr": range(89, 29, -1), "es": range(100, 150)}
    tables = {code: [(f"en {n}", f"{code} {n}") for n in numbers] for code, numbers in spans.items()}
    tables["de"] += [(f"en {n}", f"de again {n}") for n in range(60)]
    holdout = {"validation": 5, "test": 10, "by": "en"}
    data = training_data(tmp_path, tables, holdout, join_on="en", filters={"held_out": False})
    held = []
    for split in ("validation", "test"):
        sets = {pairs.direction: pairs for pairs in data.entries.test_sets(split)}
        assert len(sets) == 8 and {len(pairs.sources) for pairs in sets.values()} == {holdout[split]}
        assert [text.replace("de", "fr") for text in sets["de", "fr"].sources] == sets["de", "fr"].references
        held += [text.split()[-1] for code in ("de", "es") for text in sets["en", code].sources]
    trained = {x.split()[-1] for direction in data.directions for x, _ in pairs_of(data, direction)}
    assert len(set(held)) == 30 and len(trained) == 110 and trained.isdisjoint(held)
