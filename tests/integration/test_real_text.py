"""Text with spans through a real checkpoint, and through training's data."""

import json
import re

import pytest

from hf_zeroshot import Translator
from hf_zeroshot.data.batches import BatchSize
from hf_zeroshot.data.corpus import unsampled_characters
from hf_zeroshot.data.training_data import TrainingData
from hf_zeroshot.recipe.files import load_recipe
from hf_zeroshot.runs.inspect import inspect_recipe, inspection_text
from hf_zeroshot.runs.starting_model import starting_family
from tests.recipes import write_recipe

T5 = "google-t5/t5-small"
EXPECTED = {
    "The dose is 5 µg.": r"Die Dosis beträgt 5 µg\.",
    "Mr Dvořák lives in Łódź.": r"Herr Dvořák lebt in Łódź\.",
    "Erdoğan met Nguyễn Phú Trọng.": r"Erdoğan traf Nguyễn .*Trọng.*",
    "The room has 20 m².": r"D.* 20 m²\.",
    "👍": "👍",
    "Thanks a lot! 😊 See you tomorrow.": r"Vielen Dank! 😊 .*morgen.*",
    "Look at this! - The whole town is looking for him.": r"Schau.*! - Die ganze Stadt sucht ihn\.",
    "Hello {name}, you have {count} new messages.": r"Hallo \{name\}, .* \{count\} neue Nachrichten\.",
    "Click <b>Save</b> to continue.": r"Klicken Sie auf <b>Speichern</b>.*",
    "The house is red.\n\nThe car is blue.": r"Das Haus ist rot\.\n\nDas Auto ist blau\.",
    "ha ha ha ha ha ha ha": r"(ha ?){6,8}",
}


def test_t5_loses_nothing():
    for output, expected in zip(Translator(T5).translate(EXPECTED, "en", "de"), EXPECTED.values(), strict=True):
        assert re.fullmatch(expected, output)


@pytest.fixture
def catalogue(tmp_path):
    rows = [
        ("en", "de", "fr"),
        ("{a} sees {b}.", "{b} wird von {a} gesehen.", "{a} voit {b}."),
        ("Stop now!", "Halt jetzt, Auf\u200clage!", "Arrête\u00a0!"),
    ]
    (tmp_path / "a.tsv").write_text("".join("\t".join(row) + "\n" for row in rows), encoding="utf-8")
    data = {"root": str(tmp_path), "train": [{"table": "a.tsv", "directions": ["en-de", "en-fr"]}]}
    return write_recipe(tmp_path / "a.yaml", {"name": "a", "data": data, "training": {"max_steps": 1}})


@pytest.mark.parametrize("streaming", [False, True])
def test_training_sees_stand_ins_and_the_text_as_written(catalogue, streaming, monkeypatch):
    monkeypatch.setattr("hf_zeroshot.data.streaming._POOL_ROWS", 2)
    recipe = load_recipe(catalogue, [f"data.streaming={streaming}"])
    data = TrainingData(recipe)
    family = starting_family(recipe, data)
    if streaming:
        examples = next(data.stream.batches(family, BatchSize(rows=4, tokens=None), 0, 0, 1))
    else:
        corpus = data.corpus(family)
        examples = corpus.draw(corpus.pairs, 0, 4, seed=0)
    assert {
        (family.text_tokenizer.detokenize(e.x.as_source), family.text_tokenizer.detokenize(e.y.as_target))
        for e in examples
    } == {
        ("[1] sees [2].", "[2] wird von [1] gesehen."),
        ("[1] sees [2].", "[1] voit [2]."),
        ("Stop now!", "Halt jetzt, Auf\u200clage!"),
        ("Stop now!", "Arrête\u00a0!"),
    }


def test_characters_outside_a_sample_are_found(catalogue, monkeypatch):
    data = TrainingData(load_recipe(catalogue))
    assert unsampled_characters(data.pairs, ["abcdefghijklmnopqrstuvwxyz AHS {}.,!]^\\"]) == ["\u00a0", "ê", "\u200c"]
    monkeypatch.setattr("hf_zeroshot.data.training_data.TOKENIZER_SENTENCES", 1)
    assert {"\u00a0", "ê", "\u200c"} <= set("".join(data.tokenizer_text()))


def test_inspect_names_what_a_checkpoint_cannot_learn_and_what_joining_gives(catalogue, checkpoint, command):
    rows = inspect_recipe(load_recipe(catalogue, [f"model.name_or_path={checkpoint('t5')}"]), examples=1)
    assert [row.lost_characters for row in rows] == [{}, {"\u00a0": 1}]
    text = inspection_text(rows)
    assert "U+00A0 no-break space (1)" in text
    assert "data.join_on: en gives 4 pairs" in text
    joined = json.loads(command("inspect", catalogue, "data.join_on=en", "--json").out)
    assert [(row["kind"], row["lost_characters"]) for row in joined] == [("supervised", {})] * 2 + [("joined", {})] * 2


@pytest.mark.parametrize("name", ["nllb", "marian", "t5"])
def test_a_language_that_the_checkpoint_has_gets_the_letters_that_it_lacks(name, checkpoint, command, tmp_path):
    (tmp_path / "a.tsv").write_text("en\tde\nbi titi\tбыло так\n", encoding="utf-8")
    data = {"root": str(tmp_path), "train": [{"table": "a.tsv", "directions": ["en-de"]}]}
    keys = {"model": {"name_or_path": str(checkpoint(name))}, "data": data, "training": {"max_steps": 1}}
    recipe = write_recipe(tmp_path / "a.yaml", keys)
    for listed in ("{}", "{de: {}}"):
        said = command("inspect", recipe, f"model.new_languages={listed}", "--json")
        assert json.loads(said.out)[0]["unk_rate"]["target"] == 0
        assert "<unk>" not in said.err and "Loading weights" not in said.err
