"""The verdict on translations of known quality, and its way into every place that shows it."""

import html
import random
import re
import shutil
from dataclasses import replace

import pytest

from hf_zeroshot.data.entries import TestSet
from hf_zeroshot.data.training_data import TrainingData
from hf_zeroshot.decoding.translator import open_engine
from hf_zeroshot.evaluation.comparison import Comparison, margin_over_pivot
from hf_zeroshot.evaluation.measures import LanguageJudge
from hf_zeroshot.evaluation.records import Baseline, Results
from hf_zeroshot.evaluation.report import worst_falls
from hf_zeroshot.evaluation.results import Output, by_target, score_outputs, summarise
from hf_zeroshot.evaluation.results_file import load_systems, read_results, write_results, write_texts
from hf_zeroshot.evaluation.verdict import closing_text, findings, judge, pivots_to_take
from hf_zeroshot.recipe.files import load_recipe
from hf_zeroshot.runs.evaluator import Evaluator
from hf_zeroshot.shipping.hub import model_card

REFERENCES = [" ".join(f"w{(n * k) % 23}" for k in range(1, 6 + n % 5)) for n in range(60)]


def scored(noise, kind="zero_shot", target="qac", count=60, seed=0, **row):
    """The references, with a fraction `noise` of their words wrong."""
    draw, references = random.Random(seed), REFERENCES[:count]
    lines = [" ".join("zz" if draw.random() < noise else word for word in line.split()) for line in references]
    output = Output(TestSet("t", ("qab", target), references, references), kind, ["qaa"] * (kind == "pivot"), lines)
    (text,) = score_outputs([output], LanguageJudge())
    return replace(text, row=text.row.model_copy(update=row))


def routes(direct, pivot, count=60, **row):
    return [scored(direct, count=count, **row), scored(pivot, "pivot", count=count, seed=1)]


def words(verdict):
    return "\n".join(map(str, findings(verdict)))


def results_for(texts, start=()):
    rows, at_start = ([text.row for text in side] for side in (texts, start))
    baseline = Baseline(summary=summarise(at_start), directions=at_start) if start else None
    means = {"summary": summarise(rows), "by_target": by_target(rows), "baseline": baseline}
    return Results(system="mine", split="test", verdict=judge("test", texts, start), directions=rows, **means)


def saved(folder, texts):
    write_texts(texts, folder)
    write_results(results_for(texts), folder)
    return folder


@pytest.mark.parametrize(
    ("noise", "count", "answer", "via", "said"),
    [
        ((0.1, 0.4), 60, "direct", (), "Direct translation is better: qab→qac (+"),
        ((0.4, 0.1), 60, "pivot", ("qaa",), "The pivot is better: qab→qac via qaa (-"),
        ((0.3, 0.3), 60, "too_close", (), "Too close to call"),
        ((0.9, 0.0), 19, "not_known", None, "Whether to pivot is not known: qab→qac."),
    ],
)
def test_a_route_wins_only_by_the_paired_test(noise, count, answer, via, said):
    verdict = judge("test", routes(*noise, count))
    assert verdict.routes[0].answer == answer and pivots_to_take(verdict.routes).get(("qab", "qac")) == via
    assert said in words(verdict)


def test_validation_data_chooses_the_route_unless_there_is_too_little():
    def chosen(count):
        (route,) = judge("test", routes(0.1, 0.4), validation=routes(0.4, 0.1, count)).routes
        return route.answer, route.chosen_on

    assert chosen(60) == ("pivot", "validation") and chosen(5) == ("direct", "test")


@pytest.mark.parametrize(
    ("on_target", "ceiling", "count", "unusable"),
    [
        (5, 100, 60, True),
        (0, None, 8, True),
        (0, 100, 2, False),
        (90, 100, 60, False),
        (50, 60, 60, False),
        (0, 20, 60, False),
    ],
)
def test_output_far_below_the_references_own_rate_is_unusable_whatever_it_scores(on_target, ceiling, count, unusable):
    verdict = judge("test", routes(0.1, 0.4, count, on_target=on_target, reference_on_target=ceiling))
    assert verdict.directions[0].unusable == (verdict.routes[0].answer == "pivot") == unusable
    assert words(verdict).startswith(f"Unusable without the pivot: qab→qac ({on_target}%)") == unusable


def test_a_rising_mean_does_not_hide_a_fall():
    before = [scored(0.5, "supervised"), scored(0.1, "supervised", "qad"), scored(0.1, "supervised", "qae", 3)]
    after = [scored(0.0, "supervised"), scored(0.3, "supervised", "qad"), scored(0.1, "supervised", "qae", 3)]
    results = results_for([*after, scored(0.9, "supervised", "qaf")], before)
    assert [each.change for each in results.verdict.directions] == ["better", "worse", "not_known", None]
    old, new = (side[1].row.score("chrf") for side in (before, after))
    assert words(results.verdict).startswith(f"Worse than the starting checkpoint: qab→qad ({old:.1f} → {new:.1f})")
    shared, rest = closing_text(results).splitlines()[2:4]
    first, second = map(float, re.search(r"(\S+) → (\S+)", shared).groups())
    assert first < second and "the rest" in rest and "→" not in rest


def test_the_sentence_that_fell_furthest_comes_first():
    before = scored(0.0)
    after = replace(before, translations=[f"{REFERENCES[0]} zz", REFERENCES[1], "zz", *REFERENCES[3:]])
    falls = worst_falls({before.row.key: before}, {after.row.key: after})
    assert [sample.line for sample in falls] == [3, 1]
    assert falls[0].texts == {"reference": REFERENCES[2], "before": REFERENCES[2], "after": "zz"}


def test_filters_that_never_kept_anything_are_named():
    def notes(*history):
        return " ".join(judge("test", [], history=history).notes)

    assert "nothing to train on" in notes({"synthetic_kept": 0.0}, {"loss": 1.0})
    assert " for de→ru," in notes({"synthetic_kept": 0.5, "synthetic_kept_de-ru": 0.0, "synthetic_kept_ru-de": 1.0})
    assert not notes({"synthetic_kept": 0.0}, {"synthetic_kept": 0.6})


def test_one_runs_direct_route_meets_anothers_pivot(tmp_path):
    ours, rival = routes(0.2, 0.5), routes(0.9, 0.05)
    folders = saved(tmp_path / "ours", ours), saved(tmp_path / "rival", rival)
    assert margin_over_pivot(folders[0]) == read_results(folders[0]).verdict.direct_minus_pivot
    for name, margin in margin_over_pivot(*folders).items():
        assert margin.gap == pytest.approx(ours[0].row.score(name) - rival[1].row.score(name))
        assert margin.low < margin.gap < margin.high < 0


def test_compare_counts_a_fall_in_any_metric(tmp_path):
    folders = [saved(tmp_path / str(rate), [scored(0.1, on_target=rate)]) for rate in (100, 50, 99)]
    assert [row[-1] for row in Comparison(load_systems(folders)).summary().rows] == ["–", "1", "0"]


def test_the_terminal_the_report_the_file_and_the_card_say_the_same(small_demo, command, tmp_path):
    run = shutil.copytree(small_demo / "zs", tmp_path / "run", ignore=shutil.ignore_patterns("checkpoint-*"))
    settings = ["decoding.beams=1", "evaluation={max_sentences: 24, representation_sentences: 0}"]
    settings.append("data.validation=[{files: {qab: test.qab, qac: test.qac}, lines: '16:'}]")
    terminal = command("evaluate", run, run / "recipe.yaml", *settings).out
    shutil.copy(run / "eval/test/results.json", run)
    report = html.unescape(re.sub("<[^>]*>", "", (run / "eval/test/report.html").read_text(encoding="utf-8")))
    verdict = read_results(run).verdict
    assert {(route.answer, route.chosen_on) for route in verdict.routes} == {("pivot", "validation")}
    for place in (terminal, report, model_card(run, "run").replace("**", "")):
        assert all(str(finding) in " ".join(place.split()) for finding in findings(verdict))

    recipe = load_recipe(run / "recipe.yaml", [*settings, "data.test=null"])
    chosen = Evaluator(recipe, TrainingData(recipe)).choose_routes(open_engine(run))
    assert chosen == {("qab", "qac"): ("qaa",), ("qac", "qab"): ("qaa",)}
