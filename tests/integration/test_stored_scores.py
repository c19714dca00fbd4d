"""Evaluation and comparison without training: on copies of the first release's small run."""

import json
import shutil
from pathlib import Path

import pytest
from sacrebleu.metrics import CHRF
from safetensors.torch import save_file

from hf_zeroshot.data.training_data import TrainingData
from hf_zeroshot.decoding.translator import open_engine
from hf_zeroshot.evaluation.results_file import Run, load_systems
from hf_zeroshot.evaluation.verdict import closing_text, unusable_directions
from hf_zeroshot.recipe.files import load_recipe
from hf_zeroshot.runs import evaluator as evaluation_folder
from hf_zeroshot.runs.evaluator import Evaluator
from hf_zeroshot.shipping.hub import model_card
from tests.recipes import ROOT, lines_of, results_of, weights

ONLY_QAB = "data.train=[{files: {qaa: train.qaa-qab.qaa, qab: train.qaa-qab.qab}}]"
QUICK = ["decoding.beams=1", "evaluation.representation_sentences=0", "evaluation.max_sentences=2"]
BRIEF = [*QUICK, "data.test=[{files: {qaa: test.qaa, qab: test.qab}}]", "data.zero_shot_directions=[]"]


@pytest.fixture(autouse=True)
def run(tmp_path, monkeypatch):
    without_checkpoints = shutil.ignore_patterns("checkpoint-*")
    monkeypatch.chdir(
        shutil.copytree(ROOT / "tests/released/format-1", tmp_path / "stored", ignore=without_checkpoints)
    )
    # Drawing the history would take most of each evaluation's time.
    log = Path("run/training_log.json")
    log.write_text(json.dumps(json.loads(log.read_text()) | {"history": []}))
    return Path("run")


def replace_in(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def reseeded(name, seed, training=""):
    folder = shutil.copytree("run", Path(name))
    (folder / "results.json").write_text(json.dumps(results_of(folder) | {"seed": seed}))
    replace_in(folder / "recipe.yaml", "output_dir: run,", f"output_dir: {name}, seed: {seed}, {training}")
    return folder


def with_manifest(name, **record):
    folder = shutil.copytree("run", Path(name))
    config = json.loads((folder / "config.json").read_text())
    config["zeroshot"] |= record
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def groups(*folders):
    return [[run.folder.name for run in system.runs] for system in load_systems(folders)]


def test_only_runs_with_the_same_settings_are_seeds(run):
    other, others_seed = (reseeded(f"other{seed}", seed, "weight_decay: 0.5,") for seed in (3, 4))
    assert groups(run, other, reseeded("seed", 2), others_seed) == [["run", "seed"], ["other3", "other4"]]
    unknown = [reseeded(f"unknown{seed}", seed) for seed in (5, 6)]
    for folder in unknown:
        (folder / "recipe.yaml").unlink()
    assert groups(*unknown) == [["unknown5"], ["unknown6"]]


def test_second_stages_are_seeds_if_their_first_stages_are():
    for seed, training in ((1, ""), (2, ""), (3, "weight_decay: 0.5,")):
        reseeded(f"first{seed}", seed, training)
    second = [reseeded(f"second{seed}", seed, f"continue_from: first{seed}/checkpoint-300,") for seed in (1, 2, 3)]
    assert groups(*second) == [["second1", "second2"], ["second3"]]


def test_an_evaluation_records_how_the_model_was_trained_not_how_it_was_scored(run, command):
    other = reseeded("other", 2, "weight_decay: 0.5,")
    command("evaluate", other, run / "recipe.yaml", *BRIEF, "--output-dir", "scored")
    assert results_of("scored")["settings"] == Run(other).settings != Run(run).settings


def test_the_first_releases_bleu_for_japanese_is_computed_again_or_null(run):
    replace_in(run / "results.json", '"qab"', '"ja"')
    for role in ("translations", "references"):
        (run / role / "test" / "qaa-ja.txt").write_text("今日は公園で犬と散歩しました。\n" * 4, encoding="utf-8")
    rows = {row.key: dict(row) for row in Run(run).results.directions}
    assert rows["test", "qaa", "ja", False]["bleu"] == pytest.approx(100)
    assert rows["test", "qac", "ja", False]["bleu"] is None
    assert rows["test", "qaa", "qac", False]["bleu"] == results_of(run)["directions"][1]["bleu"]


@pytest.mark.parametrize(
    ("test_data", "name"), [("[{files: {qaa: test.qaa, qab: test.qab}}]", "test"), ("null", "train")]
)
def test_a_retained_language_is_scored_against_the_start_without_references(run, caplog, test_data, name):
    tuned = with_manifest("tuned", directions=[["qaa", "qab"], ["qab", "qaa"]])
    save_file({key: 0.8 * weight for key, weight in weights(run).items()}, tuned / "model.safetensors")
    settings = ["model.name_or_path=run", "data.retain=[qac]", "evaluation.validation_sentences=4", *QUICK[:2]]
    recipe = load_recipe(run / "recipe.yaml", [ONLY_QAB, f"data.test={test_data}", *settings])
    evaluator = Evaluator(recipe, TrainingData(recipe))
    caplog.set_level("INFO", "hf_zeroshot")

    assert evaluator.has("test") and "retained" in evaluator.score_start("test", Path("scored")).summary
    ending = closing_text(
        Evaluator(recipe, TrainingData(recipe)).of_model(open_engine(tuned), "test", Path("scored"), {})
    )
    results = results_of("scored")
    there, back = (row for row in results["directions"] if row["kind"] == "retained")
    assert (there["target"], back["source"], there["test_set"], there["bleu"]) == ("qac", "qac", name, None)
    before, after = (lines_of(f"{place}/translations/{name}/qaa-qac.txt") for place in ("scored/baseline", "scored"))
    assert there["start_agreement"] == pytest.approx(CHRF().corpus_score(after, [before]).score) and after != before
    assert lines_of(f"scored/sources/{name}/qac-qaa.txt") == before and caplog.text.count("Scoring the starting") == 1
    assert [row["kind"] for row in results["baseline"]["directions"]] == ["retained"] * 2
    assert "→" in next(line for line in ending.splitlines() if line.startswith("retained"))


def test_the_start_is_scored_only_when_asked_for(run):
    recipe = load_recipe(run / "recipe.yaml", ["model.name_or_path=run"])
    assert Evaluator(recipe, TrainingData(recipe)).score_start("test", Path("scored")) is None


def test_the_start_is_scored_again_only_when_it_has_changed(run, command):
    start = shutil.copytree(run, "start")
    settings = [run / "recipe.yaml", *BRIEF, f"model.name_or_path={start}", "evaluation.baseline=true"]
    recipe = load_recipe(settings[0], settings[1:])
    first = Evaluator(recipe, TrainingData(recipe)).score_start("test", run)

    def scores_it():
        return "Scoring the starting" in command("evaluate", run, *settings).err

    assert not scores_it() and results_of(run / "eval/test")["baseline"]["summary"] == first.summary
    assert results_of(run / "eval/test")["summary"] == first.summary
    assert {row.sentences for row in first.directions} == {2} and (run / "eval/test/baseline/translations").is_dir()
    assert Evaluator(recipe, TrainingData(recipe)).score_start("test", run) == first
    save_file({key: 0.8 * weight for key, weight in weights(run).items()}, Path(start, "model.safetensors"))
    assert scores_it()


@pytest.mark.parametrize(("failure", "status"), [(KeyboardInterrupt, 130), (ZeroDivisionError, 0)])
def test_a_report_that_fails_leaves_the_scores_and_translations(run, command, monkeypatch, failure, status):
    def fail(_):
        raise failure

    monkeypatch.setattr(evaluation_folder, "report_page", fail)
    ended = command("evaluate", run, run / "recipe.yaml", *BRIEF, expect=status)
    assert status or "report could not be drawn" in ended.err
    assert all(len(text.translations) == 2 for text in Run(run / "eval/test").texts.values())


@pytest.mark.parametrize("release", ["format-1", "0.2-decoder-only", "0.3-finished"])
def test_older_results_open_whole_with_a_verdict(release):
    folder = ROOT / "tests/released" / release / "run"
    stored, upgraded = results_of(folder), Run(folder).results.model_dump()
    verdict = Run(folder).results.verdict
    assert (
        stored["format"] < upgraded["format"]
        and len(verdict.routes) + len(unusable_directions(verdict.directions)) >= 2
    )
    for old, new in zip(stored["directions"], upgraded["directions"], strict=True):
        assert old.items() <= new.items()
    assert all(upgraded[key] == stored[key] for key in ("history", "representations", "pairwise_bleu"))
    assert stored["training"].items() <= upgraded["training"].items()


def test_joined_directions_are_reported_apart(run, command):
    trained = json.loads((run / "config.json").read_text())["zeroshot"]["directions"]
    joined = with_manifest("joined", directions=[*trained, ["qab", "qac"]], joined=[["qab", "qac"]])
    command("evaluate", joined, run / "recipe.yaml", *QUICK)
    results = results_of(joined / "eval/test")
    kinds = [row["kind"] for row in results["directions"] if (row["source"], row["target"]) == ("qab", "qac")]
    assert kinds == ["joined", "pivot"] and results["verdict"]["routes"][0]["pivot"] == ["qaa"]
    assert "joined BLEU" in command("compare", joined / "eval/test").out
    assert "third language: qab→qac" in model_card(joined, "joined")


def test_the_recipes_joined_directions_stand_in_for_a_models_record(run):
    shutil.copy("data/train.qaa-qab.qaa", "data/train.qaa-qac.qaa")
    settings = ["model.name_or_path=run", "evaluation.baseline=true", *QUICK]
    recipe = load_recipe(run / "recipe.yaml", [*settings, "data.join_on=qaa"])
    kinds = [row.kind for row in Evaluator(recipe, TrainingData(recipe)).score_start("test", Path("scored")).directions]
    assert sorted(kinds) == ["joined"] * 2 + ["pivot"] * 2 + ["supervised"] * 4


def test_chrf_plus_plus_is_wherever_chrf_is_and_older_results_do_without(run, command):
    assert "chrF++" not in model_card(run, "run") + command("compare", run).out
    assert "chrF++" in command("evaluate", run, run / "recipe.yaml", *QUICK[:2]).out
    scored = run / "eval/test"
    row = results_of(scored)["directions"][0]
    lines, references = (lines_of(scored / role / "test/qaa-qab.txt") for role in ("translations", "references"))
    assert row["chrf++"] == pytest.approx(CHRF(word_order=2).corpus_score(lines, [references]).score)
    assert "nw:2" in row["chrf++_signature"] and "chrF++ by direction" in (scored / "report.html").read_text("utf-8")
    table = command("compare", run, scored).out.splitlines()
    assert next(line for line in table if "chrF++" in line).split()[4:6] == ["–", f"{row['chrf++']:.1f}"]
    shutil.copy(scored / "results.json", run)
    assert "| directions | BLEU | chrF | chrF++ | on target % |" in model_card(run, "run")
