"""Repairs and filters, in a recipe, in a stream and in a script."""

import json
import string

import pytest
from datasets import Dataset

from hf_zeroshot.common.errors import UsageError
from hf_zeroshot.data.batches import BatchSize
from hf_zeroshot.data.cleaning import Cleaner, TextPair, distinct_hashes, loose_hashes
from hf_zeroshot.data.entries import Entries
from hf_zeroshot.data.training_data import TrainingData, dataset_corpus
from hf_zeroshot.recipe.files import load_recipe
from hf_zeroshot.recipe.schema import Data, Recipe
from hf_zeroshot.runs.starting_model import starting_family
from tests.recipes import lines_of, write_recipe


@pytest.mark.parametrize(
    ("damaged", "repaired"),
    [
        ("L&apos;eau &quot;pure&quot; &#91;1&#x5D;", 'L\'eau "pure" [1]'),
        ("Salz &amp;amp; Pfeffer", "Salz & Pfeffer"),
        ("&lt;b&gt;Salz &amp;amp; Pfeffer&lt;/b&gt;", "<b>Salz &amp; Pfeffer</b>"),
        ("TÃ¼r", "Tür"),
        ("T&Atilde;&frac14;r", "Tür"),
        ("It doesnâ€™t", "It doesn’t"),
        ("РџСЂРёРІРµС‚, РјРёСЂ", "Привет, мир"),
        ("Ein\ufeff Hund", "Ein Hund"),
        *((text, text) for text in ("<b>Salz &amp; Pfeffer</b>", "a.php?x=1&copy=2", "R&D; &copyright;", "SÃO PAULO")),
        *((text, text) for text in ("«Всё», — сказал он", "“Fuß”", "5\u00a0km", "ﬁn ２")),
    ],
)
def test_a_repair_undoes_damage_and_nothing_else(damaged, repaired):
    assert Cleaner().repair(["Some words", damaged])[0][1] == repaired


@pytest.mark.parametrize(
    ("source", "target", "reason"),
    [
        ("The door", "Die T\ufffdr", "lost_characters"),
        ("And he went.", "<range>", "filler"),
        ("translator-credits", "A. Name", "filler"),
        ("Go on.", "???", "filler"),
        ("&Save as...", "save as …", "untranslated"),
        ("¿Where is it?", "where is it ?", "untranslated"),
        ("Rename...", "Umbenennen …", "held_out"),
        ("Change the name", "Re_name", "held_out"),
        ("Change the name", "rename (&R)", "held_out"),
        ("it 's here , isn 't it ?", "Es ist hier, oder?", "held_out"),
        ("Work", "कम", "held_out"),
        *((x, y, None) for x, y in (("No", "Nein"), ("I", "我"), ("1.5", "1,5"), ("...", "…"), ("Less", "काम"))),
    ],
)
def test_filters_see_through_case_punctuation_and_accelerators(source, target, reason):
    cleaner = Cleaner(held_out=distinct_hashes([loose_hashes(["Rename", "It's here, isn't it?", "कम", "?!"])]))
    assert cleaner.dropped_as(TextPair(source, target, ("en", "de"))) == reason
    assert cleaner.dropped_as(TextPair(target, source, ("de", "en"))) == reason


ROWS = [
    ("The door", "Die TÃ¼r"),
    ("He came.", "Er kam. Er sah. Er ging."),
    ("He saw.", "<range>"),
    ("He left.", "<range>"),
    ("Salt &amp; pepper", "Salz &amp; Pfeffer"),
    ("The key", "Der Schl\ufffdssel"),
    ("good night !", "gute nacht !"),
    ("The end", "Das Ende"),
]
CLEANED = [("The door", "Die Tür"), ("Salt & pepper", "Salz & Pfeffer"), ("The end", "Das Ende")]
TESTED = [("Good night!", "Schlaf gut!")]


def table(path, rows, header=("en", "de")):
    path.write_text("".join("\t".join(row) + "\n" for row in [header, *rows]), encoding="utf-8")
    return {"table": str(path)}


def as_dataset(rows):
    return Dataset.from_list([{"translation": {"en": x, "de": y}} for x, y in rows])


@pytest.fixture
def family(recipe, tmp_path):
    (tmp_path / "letters").write_text(f"{string.ascii_letters}{string.punctuation}ü¼Ãx\ufffd", encoding="utf-8")
    letters = f"data.monolingual=[{{files: {{de: {tmp_path / 'letters'}}}}}]"
    loaded = load_recipe(recipe, [letters, "data.filters.damaged=false"])
    return starting_family(loaded, TrainingData(loaded))


def texts(corpus):
    parts = [part for part in corpus.pairs if part.direction == ("en", "de")]
    return [(pair.source, pair.target) for part in parts for pair in part.text_pairs()]


def test_a_recipe_a_stream_and_a_script_keep_the_same_pairs(tmp_path, family):
    keys = {"train": [table(tmp_path / "a.tsv", ROWS)], "test": [table(tmp_path / "b.tsv", TESTED)]}
    corpus = TrainingData(Recipe(data=Data(**keys))).corpus(family)
    assert texts(corpus) == texts(dataset_corpus(as_dataset(ROWS), family, [as_dataset(TESTED)])) == CLEANED
    assert corpus.pairs[0].dropped == {"filler": 3, "lost_characters": 1, "held_out": 1}
    streamed = TrainingData(Recipe(data=Data(**keys, streaming=True))).stream.first_text(100)
    assert list(zip(streamed["en"], streamed["de"], strict=True)) == CLEANED

    drawn = corpus.draw_text(corpus.pairs, 2, 6, seed=1)
    assert {(pair.source, pair.target) for pair in drawn} == {*CLEANED, *(pair[::-1] for pair in CLEANED)}


def test_monolingual_text_passes_the_same_repairs_and_filters(tmp_path):
    lines = ["Die TÃ¼r", "Die Tür", "", "Der Schl\ufffdssel", "schlaf gut", "Das Ende"]
    (tmp_path / "a.de").write_text("\n".join(lines), encoding="utf-8")
    data = Data(monolingual=[{"files": {"de": str(tmp_path / "a.de")}}], test=[table(tmp_path / "b.tsv", TESTED)])
    (part,) = TrainingData(Recipe(data=data)).monolingual
    assert [pair.target for pair in part.text_pairs()] == ["Die Tür", "Das Ende"]


def test_a_merged_verse_is_found_across_lines_and_in_test_data(tmp_path):
    entry = table(tmp_path / "a.tsv", ROWS)
    assert TrainingData(Recipe(data=Data(train=[entry | {"lines": "1::3"}]))).pairs[0].dropped == {"filler": 1}
    references = Entries(Data(test=[entry | {"lines": ":5"}])).test_sets("test")[0].references
    assert references == ["Die Tür", "Salz & Pfeffer"]


def test_repairs_and_the_filters_of_damage_can_be_switched_off(tmp_path, family):
    data = Data(
        train=[table(tmp_path / "a.tsv", ROWS)], filters={"repair": False, "damaged": False, "max_length_ratio": 9}
    )
    assert texts(TrainingData(Recipe(data=data)).corpus(family)) == ROWS


def test_a_script_that_scores_on_its_training_data_is_warned_and_keeps_it(family, caplog):
    assert texts(dataset_corpus(as_dataset(CLEANED), family, [as_dataset(CLEANED)])) == CLEANED
    assert any("also in eval_dataset" in message for message in caplog.messages)


def test_an_entry_that_is_a_tokenised_copy_of_the_test_set_is_named_and_not_trained_on(tmp_path, caplog):
    train = [table(tmp_path / "a.tsv", CLEANED), table(tmp_path / "copy.tsv", [("good night !", "schlaf gut !")])]
    data = TrainingData(Recipe(data=Data(train=train, test=[table(tmp_path / "b.tsv", TESTED)])))
    data.read()
    assert [len(part.rows) for part in data.pairs] == [3, 3, 0, 0]
    assert "copy.tsv is also validation or test data" in caplog.text


def test_inspect_shows_what_each_step_did(tmp_path, command):
    path = write_recipe(tmp_path / "r.yaml", {"data": {"train": [table(tmp_path / "a.tsv", ROWS)]}})
    row = json.loads(command("inspect", path, "--json", "--examples", "1").out)[0]
    assert row["dropped_examples"] == {"filler": [list(ROWS[1])], "lost_characters": [list(ROWS[5])]}
    assert row["repaired_examples"]["mojibake"] == [["Die TÃ¼r", "Die Tür"]] and "Ã" not in row["lost_characters"]


@pytest.fixture
def paragraphs(corpus):
    sides = [
        [f"{line.capitalize().rstrip('. ')}." for line in lines_of(corpus / f"train.en-de.{code}")[:120]]
        for code in ("en", "de")
    ]
    sentences = list(dict.fromkeys(zip(*sides, strict=True)))[:96]
    return sentences, [tuple(map(" ".join, zip(*sentences[n : n + 8], strict=True))) for n in range(0, 96, 8)]


def test_paragraphs_that_are_too_long_are_trained_on_as_their_sentences(tmp_path, family, paragraphs, monkeypatch):
    sentences, rows = paragraphs
    keys = {"train": [table(tmp_path / "a.tsv", rows)], "filters": {"max_tokens": 40}}
    keys["test"] = [table(tmp_path / "b.tsv", sentences[:1])]
    corpus = TrainingData(Recipe(data=Data(**keys))).corpus(family)
    assert texts(corpus) == sentences[1:] and corpus.split_rows == {("en", "de"): 12, ("de", "en"): 12}
    monkeypatch.setattr("hf_zeroshot.data.streaming._POOL_ROWS", 12)
    stream = TrainingData(Recipe(data=Data(**keys, streaming=True))).stream
    assert len(next(stream.batches(family, BatchSize(None, 1000), 0, 0, 1))) == len(corpus)


def test_monolingual_paragraphs_are_split_too_and_losing_most_of_them_stops(tmp_path, family, paragraphs):
    sentences, rows = paragraphs
    keys = {"train": [table(tmp_path / "a.tsv", sentences[1:])], "test": [table(tmp_path / "b.tsv", sentences[:1])]}
    keys |= {"monolingual": [{"files": {"de": str(tmp_path / "a.de")}}], "filters": {"max_tokens": 40}}
    (tmp_path / "a.de").write_text("\n".join(german for _, german in rows), encoding="utf-8")
    (part,) = TrainingData(Recipe(data=Data(**keys))).corpus(family).monolingual
    assert [pair.target for pair in part.text_pairs()] == [german for _, german in sentences[1:]]
    (tmp_path / "a.de").write_text("\n".join(german.replace(". ", ", ") for _, german in rows), encoding="utf-8")
    with pytest.raises(UsageError, match="Most of it is lost: 12 of 12 lines"):
        TrainingData(Recipe(data=Data(**keys))).corpus(family)


def test_a_corpus_that_still_loses_most_of_its_rows_stops_unless_overruled(tmp_path, family, paragraphs):
    rows = [(x, y.replace(". ", ", ", 1) if n else y) for n, (x, y) in enumerate(paragraphs[1])]
    entry = table(tmp_path / "a.tsv", rows)
    with pytest.raises(UsageError, match=r"11 of 12 en→de pairs.*too_long.*max_tokens.*verify: false"):
        TrainingData(Recipe(data=Data(train=[entry], filters={"max_tokens": 40}))).corpus(family)
    data = Data(train=[entry | {"verify": False}], filters={"max_tokens": 40})
    assert texts(TrainingData(Recipe(data=data)).corpus(family)) == paragraphs[0][:8]


def test_a_script_is_told_when_the_model_cannot_write_its_text(family):
    with pytest.raises(UsageError, match=r"unknown_character.*model\.new_languages"):
        dataset_corpus(as_dataset([("犬", "猫"), ("Alone", "")]), family)


def test_only_joined_pairs_must_agree_in_their_form_of_address(tmp_path):
    german = table(tmp_path / "de.tsv", [("Are you there?", "Bist du da?")])
    french = table(
        tmp_path / "fr.tsv", [("Are you there?", "Es-tu là ?"), ("Are you there?", "Êtes-vous là ?")], ("en", "fr")
    )
    own = table(tmp_path / "own.tsv", [("Kommst du?", "Venez-vous ?")], ("de", "fr"))
    data = TrainingData(Recipe(data=Data(train=[german, french, own], join_on="en")))
    targets = [pair.target for part in data.pairs if part.direction == ("de", "fr") for pair in part.text_pairs()]
    assert targets == ["Venez-vous ?", "Es-tu là ?"]


def test_a_small_corpus_beside_large_ones_holds_out_only_what_it_asked_for(tmp_path):
    entries = []
    for code, rows, size in (("de", 900, 50), ("fr", 900, 50), ("es", 40, 2)):
        entry = table(tmp_path / f"{code}.tsv", [(f"en {n}", f"{code} {n}") for n in range(rows)], ("en", code))
        entries.append(entry | {"holdout": {"test": size, "by": "en"}})
    sizes = {pairs.direction: len(pairs.sources) for pairs in Entries(Data(train=entries)).test_sets("test")}
    assert [sizes["en", "de"], sizes["de", "fr"], sizes["en", "es"], sizes["fr", "es"]] == [50, 50, 2, 2]
