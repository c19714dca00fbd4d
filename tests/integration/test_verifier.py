"""The verifier: what it stops at, what it warns of, and all that it must leave alone."""

import json
import random
import re

import pytest
from datasets import Dataset

from hf_zeroshot.common.errors import UsageError
from hf_zeroshot.data.entries import Entries
from hf_zeroshot.data.training_data import TrainingData, dataset_corpus
from hf_zeroshot.recipe.files import load_recipe
from hf_zeroshot.recipe.schema import Data, Entry, Recipe
from hf_zeroshot.runs.demo import write_corpus
from hf_zeroshot.runs.starting_model import starting_family
from tests.recipes import lines_of, write_recipe


@pytest.fixture(scope="module")
def news(ntrex):
    codes = {"en": "eng", "de": "deu", "fr": "fra", "zh": "zho-CN"}
    return {code: [line.strip() for line in lines_of(ntrex(name))[:400]] for code, name in codes.items()}


@pytest.fixture
def entry(tmp_path):
    def write(stem="a", **sides):
        for code, lines in sides.items():
            (tmp_path / f"{stem}.{code}").write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")
        return {"files": {code: str(tmp_path / f"{stem}.{code}") for code in sides}}

    return write


def read(**data):
    training = TrainingData(Recipe(data=Data(**data)))
    training.read()
    return training


def shuffled(lines):
    return random.Random(0).sample(lines, len(lines))


DAMAGES = {
    "swapped": (lambda t: {"en": t["de"], "de": t["en"]}, "'en' text are in German.*swapped"),
    "swapped with an unknown language": (lambda t: {"en": t["zh"], "cni": t["en"]}, "'cni' text are in English"),
    "mislabelled": (lambda t: {"en": t["en"], "de": t["fr"]}, "are in French.*mislabelled"),
    "ends in French": (
        lambda t: {"en": t["en"], "de": t["de"][:240] + t["fr"][240:]},
        "French, from about line 24. to",
    ),
    "a line lost": (
        lambda t: {"en": t["en"], "de": [*t["de"][:100], *t["de"][101:], "Ende."]},
        r"slip near line (99|10[0-3]):.*'de' translation stands 1 line earlier",
    ),
    "lines added": (
        lambda t: {"en": t["en"], "zh": [*t["zh"][:222], "一", "二", "三", *t["zh"][222:-3]]},
        r"slip near line 2(19|2[0-6]):.*3 lines later",
    ),
    "shuffled": (lambda t: {"en": t["en"], "de": shuffled(t["de"])}, "sides do not match"),
    "sorted": (lambda t: {"en": sorted(t["en"]), "de": sorted(t["de"])}, "sides do not match"),
    "one of three shuffled": (lambda t: {"en": t["en"], "de": t["de"], "fr": shuffled(t["fr"])}, "'fr' sides do not"),
}


@pytest.mark.parametrize("damage", DAMAGES)
def test_a_corpus_that_is_not_what_it_claims_stops_unless_overruled(news, entry, caplog, damage):
    sides, evidence = DAMAGES[damage]
    damaged = entry(**sides(news))
    for keys in ({}, {"streaming": True}):
        with pytest.raises(UsageError, match=f"{evidence}.*verify: false"):
            read(train=[damaged], **keys)
    with pytest.raises(UsageError, match=evidence):
        Entries(Data(test=[damaged])).test_sets("test")
    assert read(train=[damaged | {"verify": False}]).pairs and not caplog.messages


def test_lines_are_named_as_the_file_numbers_them(news, entry):
    damaged = entry(**DAMAGES["a line lost"][0](news))
    with pytest.raises(UsageError, match=r"slip near line (99|10[0-3]):"):
        read(train=[damaged | {"lines": "30:"}])


def test_a_close_call_is_one_warning_and_turns_the_language_filter_on(news, entry, caplog):
    german = [news["fr" if n % 10 == 0 else "de"][n] for n in range(400)]
    mixed = entry(en=news["en"], de=[*german[:345], *german[346:], "Ende."])
    assert 30 <= read(train=[mixed]).pairs[0].dropped["wrong_language"] <= 41
    (warning,) = caplog.messages
    assert "are in French" in warning and re.search(r"slip near line 34\d", warning)
    assert not read(train=[mixed], filters={"wrong_language": False}).pairs[0].dropped["wrong_language"]


def test_sound_corpora_of_every_shape_pass_in_silence(news, entry, caplog, tmp_path):
    words = {code: list(dict.fromkeys(re.findall(r"[^\W\d]{3,}", " ".join(news[code]))))[:900] for code in ("en", "de")}
    by_length = sorted(zip(news["en"], news["de"], strict=True), key=lambda pair: len(pair[0]))
    entries = [
        entry("words", **words),
        entry("sorted", en=[pair[0] for pair in by_length], de=[pair[1] for pair in by_length]),
        entry("gaps", en=news["en"], de=[text * (n % 3 > 0) for n, text in enumerate(news["de"])]),
        entry("unknown", en=news["en"], cni=[text[::-1] for text in news["de"]]),
        entry("numbered", en=[f"en again {n}" for n in range(300)], de=[f"de again {n}" for n in range(300)]),
    ]
    write_corpus(tmp_path / "made-up", seed=1, pairs=4000, test_sentences=40)
    for source, target in (("qaa", "qab"), ("en", "de")):
        entries.append(
            {"files": {code: f"made-up/train.qaa-qab.{side}" for code, side in ((source, "qaa"), (target, "qab"))}}
        )
    read(root=str(tmp_path), train=entries)
    assert not caplog.messages


def test_the_shared_corpora_raise_no_alarm(real_data, caplog):
    entries = [
        {"files": {path.suffix[1:]: str(path) for path in folder.iterdir()}}
        for folder in sorted((real_data / "tatoeba").glob("*-*"))[1::4]
    ]
    entries.append({"files": {code: f"multi30k/val.{code}.gz" for code in ("en", "de", "fr", "cs")}})
    entries.append({"table": "godot/de.po"})
    entries.append({"files": {path.suffixes[0][1:]: str(path) for path in (real_data / "ntrex").glob("news*")}})
    for stored in Entries(Data(root=str(real_data), train=entries)).stored("train"):
        found = stored.findings
        assert not (found.problems or found.mixes_languages or any(found.preprocessing.values())), stored.name


PREPARATIONS = {
    "lower-cased": str.lower,
    "tokenised": lambda text: re.sub(r"([.,!?])", r" \1", text),
    "cut into subwords": lambda text: re.sub(r"(\w{6})(\w)", r"\1@@ \2", text),
}


@pytest.mark.parametrize("name", PREPARATIONS)
def test_prepared_text_beside_plain_text_is_named(news, entry, caplog, name):
    def warnings(**data):
        caplog.clear()
        read(**data) if "train" in data else Entries(Data(**data)).test_sets("test")
        return [message for message in caplog.messages if f"the 'de' text is {name}." in message]

    first, second = (
        entry(f"prepared{n}", en=news["en"][n : n + 40], de=map(PREPARATIONS[name], news["de"][n : n + 40]))
        for n in (0, 40)
    )
    plain = entry("plain", en=news["en"][80:120], de=news["de"][80:120])
    assert len(warnings(train=[first], test=[plain])) == len(warnings(train=[plain], test=[first])) == 1
    assert len(warnings(test=[first])) == 1
    assert len(warnings(train=[first], test=[second])) == (2 if name == "cut into subwords" else 0)


def test_the_commands_and_a_script_meet_the_same_verifier(news, entry, recipe, command, tmp_path):
    swapped = entry(en=news["de"][:60], de=news["en"][:60])
    loaded = load_recipe(recipe, ["model.config.max_position_embeddings=512"])
    loaded.data.train.append(Entry(**swapped, verify=False))
    family = starting_family(loaded, TrainingData(loaded))
    assert "swapped" in command("train", recipe, f"data.train=[{json.dumps(swapped)}]", expect=2).err
    assert not list(tmp_path.glob("run/checkpoint*"))
    inspected = command("inspect", write_recipe(tmp_path / "r.yaml", {"data": {"train": [swapped]}}), "--json")
    assert "Training would stop here" in inspected.err and json.loads(inspected.out)[0]["pairs"] == 60

    rows = Dataset.from_list(
        [{"translation": {"en": x, "de": y}} for x, y in zip(news["de"][:20], news["en"], strict=False)]
    )
    with pytest.raises(UsageError, match=r"train_dataset: .* are in German.*verify_data=False"):
        dataset_corpus(rows, family)
    assert len(dataset_corpus(rows, family, verify=False))
