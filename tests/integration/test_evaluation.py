import json
import shutil
import subprocess
import sys
from functools import partial

import pytest

from hf_zeroshot.data.held_out import TestSet
from hf_zeroshot.decoding.text_translator import Translation
from hf_zeroshot.evaluation.measures import LanguageJudge
from hf_zeroshot.evaluation.metrics import OnTargetRate, PairwiseBleu
from hf_zeroshot.evaluation.results import (
    Output,
    multiway_sentences,
    pairwise_bleu,
    plan_outputs,
    read_outputs,
    score_outputs,
    translate_outputs,
)
from hf_zeroshot.evaluation.results_file import Run
from tests.recipes import lines_of, results_of, write_recipe


def text_of(path, count=None):
    return [line.strip() for line in lines_of(path)[:count]]


def test_another_tools_translations_score_as_the_sacrebleu_command_scores_them(ntrex, command, tmp_path):
    names = {"en": "eng", "zh": "zho-CN", "ar": "arb"}
    folder = tmp_path / "theirs" / "translations" / "ntrex"
    folder.mkdir(parents=True)
    for code, name in names.items():
        references = text_of(ntrex(name), 60)
        (tmp_path / code).write_text("\r\n".join(references), encoding="utf-8")
        (folder / f"{'ar' if code == 'zh' else 'en'}-{code}.txt").write_text(
            "".join(f"{line[9:]}\n" for line in references), encoding="utf-8"
        )
    data = {
        "root": str(tmp_path),
        "train": [{"files": {"en": "gone", code: "gone"}} for code in ("zh", "ar")],
        "test": [{"files": {code: code for code in names}, "name": "ntrex"}],
    }
    recipe = write_recipe(tmp_path / "theirs.yaml", {"data": data})
    command("evaluate", tmp_path / "theirs", recipe)
    results = results_of(tmp_path / "theirs" / "eval" / "test")
    assert [(row["target"], row["kind"]) for row in results["directions"]] == [
        ("ar", "supervised"),
        ("zh", "zero_shot"),
    ]
    assert results["summary"]["pivot"]["bleu"] is None
    for row in results["directions"]:
        pair = f"{row['source']}-{row['target']}"
        arguments = [tmp_path / row["target"], "-i", folder / f"{pair}.txt", "-l", pair, "-w6", "-m", "bleu", "chrf"]
        bleu, chrf = json.loads(subprocess.check_output([sys.executable, "-m", "sacrebleu", *arguments]))
        assert (row["bleu"], row["chrf"]) == pytest.approx((bleu["score"], chrf["score"]), abs=1e-5)
        assert (row["signature"], row["chrf_signature"]) == (bleu["signature"], chrf["signature"])
        assert row["on_target"] > 80 and row["reference_on_target"] > 80
    (folder / "en-ar.txt").write_text("one line\n")
    capped = ["evaluation.max_sentences=1", "--output-dir", tmp_path / "capped"]
    command("evaluate", tmp_path / "theirs", recipe, *capped)
    assert [row["sentences"] for row in results_of(tmp_path / "capped")["directions"]] == [1, 1]
    assert "has 1 lines" in command("evaluate", tmp_path / "theirs", recipe, expect=2).err


def test_evaluate_verifies_the_test_data_and_finds_it_in_the_training_data(ntrex, command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    english, german = text_of(ntrex("eng"), 100), text_of(ntrex("deu"), 100)
    texts = {"test.en": english[:60], "test.de": german[:60], "lower.de": map(str.lower, german[:60])}
    texts |= {"train.en": [f"{line.upper()} ..." for line in english[55:]], "train.de": german[55:]}
    (tmp_path / "mine/translations/test").mkdir(parents=True)
    for name, lines in (texts | {"mine/translations/test/en-de.txt": german[:60]}).items():
        (tmp_path / name).write_text("\n".join(lines), encoding="utf-8")
    data = {split: [{"files": {code: f"{split}.{code}" for code in ("en", "de")}}] for split in ("train", "test")}
    evaluate = partial(command, "evaluate", "mine", write_recipe(tmp_path / "mine.yaml", {"data": data}))

    overlap = "10 of the 120 test sentences are also in the recipe's training data"
    assert overlap in evaluate().err and overlap in evaluate("data.filters.held_out=false").out
    lower_cased = evaluate("data.train.0.lines='5:'", "data.test.0.files.de=lower.de").err
    assert "lower-cased" in lower_cased and "also in" not in lower_cased
    assert "verify: false" in evaluate("data.test.0.files={en: test.de, de: test.en}", expect=2).err


def test_misses_are_sorted_by_where_they_went(ntrex):
    lines = [
        line for name, count in (("fra", 4), ("eng", 3), ("deu", 1)) for line in text_of(ntrex(name), 1 + count)[1:]
    ] + ["", "1234"]
    scores = LanguageJudge().judge(lines, text_of(ntrex("fra"), 11)[1:], ("de", "fra_Latn"))
    assert scores == {
        "on_target": 40,
        "off_target": {"english": 30, "source": 10, "other": 20},
        "reference_on_target": 100,
        "identifier": "langdetect",
    }


def test_kazakh_is_told_from_russian_by_n_grams(ntrex):
    texts = {code: text_of(ntrex(name), 1200) for code, name in (("kk", "kaz"), ("ru", "rus"), ("en", "eng"))}
    judge = LanguageJudge(lambda: {code: lines[:1000] for code, lines in texts.items()})
    into_kazakh = judge.judge(texts["ru"][1000:], texts["kk"][1000:], ("ru", "kk"))
    assert (
        into_kazakh["identifier"] == "char-ngram"
        and into_kazakh["reference_on_target"] > 99
        and into_kazakh["off_target"]["source"] > 99
    )
    assert judge.judge(texts["kk"][1000:], [], ("kk", "ru"))["on_target"] < 1
    assert LanguageJudge().judge(texts["kk"], [], ("en", "kk"))["on_target"] is None


def test_the_metrics_load_without_a_network():
    french = ["Un chien court dans le parc avec un enfant.", "Deux hommes jouent au football sur la plage."]
    assert (
        OnTargetRate().compute(predictions=[french[0], "The dog is running in the park."], language="fr")["on_target"]
        == 50
    )
    assert PairwiseBleu().compute(predictions=french, references=french)["pairwise_bleu"] == pytest.approx(100)
    assert PairwiseBleu().compute(predictions=french, references=french[::-1])["pairwise_bleu"] < 10


def test_pairwise_bleu_finds_the_sentences_that_test_sets_share():
    german = TestSet("t", ("de", "en"), ["de 1", "de 2", "de 3"], ["en 1", "en 2", "en 3"])
    french = TestSet("t", ("fr", "en"), ["fr 4", "fr 3", "fr 1"], ["en 4", "en 3", "en 1"])
    outputs = [
        Output(german, "supervised", [], ["a b c d", "other", "e f g h"]),
        Output(french, "supervised", [], ["unlike", "e f g h", "a b c d"]),
    ]
    texts = score_outputs(outputs, LanguageJudge())
    assert multiway_sentences(texts) == [{code: f"{code} {n}" for code in ("de", "en", "fr")} for n in (1, 3)]
    (row,) = pairwise_bleu(texts)
    assert dict(row) == {"sources": ["de", "fr"], "target": "en", "bleu": pytest.approx(100), "sentences": 2}


def test_a_pivot_follows_a_chain_and_no_hop_is_translated_twice():
    trained, calls = [("nl", "de"), ("de", "en"), ("en", "it")], []
    outputs = plan_outputs([TestSet("t", ("nl", target), ["x"], ["y"]) for target in ("de", "it")], trained, [])

    def translate(lines, source, target):
        calls.extend((source, target) for _ in lines)
        return [Translation(f"{line} {target}", frozenset()) for line in lines]

    outputs = translate_outputs(outputs, translate)
    assert [(output.kind, output.lines) for output in outputs] == [
        ("supervised", ["x de"]),
        ("zero_shot", ["x it"]),
        ("pivot", ["x de en it"]),
    ]
    assert len(calls) == len(set(calls)) == 4


def test_evaluate_repeats_a_runs_scores_without_touching_them(trained, command, tmp_path):
    assert "zero-shot" in command("evaluate", trained, trained / "recipe.yaml", "--output-dir", tmp_path).out
    again, first = Run(tmp_path), Run(trained)
    assert again.results == first.results.model_copy(update={"settings": first.settings})
    assert (
        "run's own folder"
        in command("evaluate", trained, trained / "recipe.yaml", "--output-dir", trained, expect=2).err
    )
    assert (
        "no validation data"
        in command("evaluate", trained, trained / "recipe.yaml", "--split", "validation", expect=2).err
    )
    results = results_of(tmp_path)
    zero_shot = [row["bleu"] for row in results["directions"] if row["kind"] == "zero_shot"]
    assert results["summary"]["zero_shot"]["bleu"] == pytest.approx(sum(zero_shot) / 2)
    assert results["representations"]["nearest_neighbour"] > 50 and len(results["representations"]["map"]["qab"]) == 40


def test_directions_without_references_are_still_translated(trained, command, tmp_path):
    pairs = "data.test=[{files: {qaa: test.qaa, qab: test.qab}, lines: ':9'}, "
    pairs += "{files: {qaa: test.qaa, qac: test.qac}, lines: '9:20'}]"
    command(
        "evaluate",
        trained,
        trained / "recipe.yaml",
        pairs,
        "data.zero_shot_directions=[[qab, qac]]",
        "evaluation.representation_sentences=0",
        "--output-dir",
        tmp_path,
    )
    direct, pivot = (row for row in results_of(tmp_path)["directions"] if row["kind"] != "supervised")
    assert (direct["bleu"], pivot["bleu"], direct["sentences"], pivot["via"]) == (None, None, 9, ["qaa"])
    assert direct["pivot_agreement"] > 0 and pivot["on_target"] == 100 and direct["identifier"] == "char-ngram"
    assert "Whether to pivot is not known" in (tmp_path / "report.html").read_text(encoding="utf-8")


def test_languages_without_pairs_are_scored_as_kinds_of_their_own(checkpoint, corpus, command, tmp_path):
    model = shutil.copytree(checkpoint("encoder"), tmp_path / "model")
    config = json.loads((model / "config.json").read_text())
    config["zeroshot"] |= {"directions": [["en", "de"], ["de", "en"]], "monolingual": ["fr"]}
    (model / "config.json").write_text(json.dumps(config))
    test = [{"files": {code: f"test.{code}" for code in ("de", other)}, "lines": ":1"} for other in ("fr", "it")]
    keys = {"data": {"root": str(corpus), "test": test}, "evaluation": {"representation_sentences": 0}}
    recipe = write_recipe(tmp_path / "mine.yaml", keys | {"decoding": {"beams": 1}})
    assert "unseen-source" in command("evaluate", model, recipe).out
    results = results_of(model / "eval/test")
    kinds = {(row["source"], row["target"]): row["kind"] for row in results["directions"]}
    assert kinds == {("de", "fr"): "monolingual", ("fr", "de"): "monolingual", ("it", "de"): "unseen_source"}
    assert results["system"] == "model"
    start = [f"model.name_or_path={checkpoint('bert')}", "evaluation.baseline=true"]
    assert "a bare encoder" in command("evaluate", model, recipe, *start, expect=2).err


def test_another_tools_whole_file_is_cut_to_the_same_sample_as_its_references(tmp_path):
    lines = [f"line {n}" for n in range(50)]
    (tmp_path / "translations/t").mkdir(parents=True)
    (tmp_path / "translations/t/de-fr.txt").write_text("\n".join(lines))
    planned = Output(TestSet("t", ("de", "fr"), lines, lines, keys=list(range(50))), "supervised")
    (output,) = read_outputs([planned], tmp_path, 10)
    assert output.lines == output.test_set.references != lines[:10] and len(output.lines) == 10
