"""The verdict on translations of known quality, and its way into every place that shows it."""

import html
import random
import re
import shutil
from dataclasses import replace
from string import ascii_lowercase

import pytest
from sacrebleu.metrics import CHRF

from hf_zeroshot.common.errors import UsageError
from hf_zeroshot.data.held_out import TestSet
from hf_zeroshot.data.training_data import TrainingData
from hf_zeroshot.decoding.translator import open_engine
from hf_zeroshot.evaluation.comparison import Comparison, margin_over_pivot
from hf_zeroshot.evaluation.measures import LanguageJudge
from hf_zeroshot.evaluation.records import AddressCounts, Baseline, Difference, Results, TrainingTime
from hf_zeroshot.evaluation.report import worst_falls
from hf_zeroshot.evaluation.results import Output, by_target, score_outputs, summarise
from hf_zeroshot.evaluation.results_file import Run, load_systems, read_results, write_results, write_texts
from hf_zeroshot.evaluation.verdict import (
    closing_text,
    findings,
    judge,
    means_table,
    opening,
    ordinary_samples,
    pivots_to_take,
    unusable_directions,
)
from hf_zeroshot.recipe.files import load_recipe
from hf_zeroshot.runs.evaluator import Evaluator
from hf_zeroshot.shipping.hub import model_card

_DRAW = random.Random(0)
SOURCES, REFERENCES = (
    [" ".join("".join(_DRAW.choices(ascii_lowercase, k=4)) for _ in range(5 + n % 5)) for n in range(60)] for _ in "ab"
)


def scored(noise, kind="zero_shot", target="qac", count=60, seed=0, **row):
    """The references, with a fraction `noise` of their words wrong."""
    draw, references = random.Random(seed), REFERENCES[:count]
    lines = [" ".join("zz" if draw.random() < noise else word for word in line.split()) for line in references]
    output = Output(
        TestSet("t", ("qab", target), SOURCES[:count], references), kind, ["qaa"] * (kind == "pivot"), lines
    )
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


def written(lines, sources=SOURCES, kind="zero_shot"):
    output = Output(TestSet("t", ("qab", "qac"), sources, REFERENCES), kind, ["qaa"] * (kind == "pivot"), lines)
    return score_outputs([output], LanguageJudge())[0]


def test_the_floors_are_the_chrf_of_the_source_and_of_other_lines_references():
    (quality,) = judge("test", [written(REFERENCES)]).directions
    assert quality.above_copying.second == pytest.approx(CHRF().corpus_score(SOURCES, [REFERENCES]).score)
    rotated = CHRF().corpus_score(REFERENCES, [REFERENCES[1:] + REFERENCES[:1]]).score
    assert quality.above_shuffled.second == pytest.approx(rotated, abs=2) and not quality.unusable


RELATED = scored(0.3, seed=5).translations


@pytest.mark.parametrize(
    ("lines", "sources", "is_fit"),
    [
        (RELATED, RELATED, False),
        (scored(0.5).translations, RELATED, False),
        (scored(0.1).translations, RELATED, True),
        (scored(0.5).translations, SOURCES, True),
        (REFERENCES[::-1], SOURCES, False),
        ([line[:4] for line in REFERENCES], SOURCES, False),
    ],
    ids=["a copy", "below a copy", "above a copy", "half right", "fluent nonsense", "one word right"],
)
def test_a_direction_must_be_clearly_above_both_floors(lines, sources, is_fit):
    verdict = judge("test", [written(lines, sources)])
    assert opening(verdict) == ("qab→qac is fit to use (1 of 1)." if is_fit else "No direction is fit to use.")
    assert ("no better than copying" in words(verdict)) != is_fit


def test_an_unusable_direction_gets_no_route_and_an_unusable_route_is_never_taken():
    hopeless = judge("test", routes(0.95, 1.0), validation=routes(0.1, 0.4))
    assert not hopeless.routes and unusable_directions(hopeless.directions) == [("qab", "qac")]
    assert "pivot" not in words(hopeless)
    saved_by_the_pivot = judge("test", routes(0.95, 0.2), validation=routes(0.1, 0.4))
    assert pivots_to_take(saved_by_the_pivot.routes) == {("qab", "qac"): ("qaa",)}
    assert opening(saved_by_the_pivot) == "qab→qac (through the pivot) is fit to use (1 of 1)."
    assert not unusable_directions(saved_by_the_pivot.directions)
    assert unusable_directions(saved_by_the_pivot.directions, even_by_pivot=False) == [("qab", "qac")]


def test_the_opening_claims_nothing_of_a_few_sentences():
    few, many = scored(0.0, "supervised", "qad", count=5), [scored(0.1, "supervised", code) for code in ("qae", "qaf")]
    assert opening(judge("test", [few])).startswith("No direction could be judged")
    assert opening(judge("test", routes(0.1, 0.1, 8, on_target=0))).startswith("No direction could be judged")
    assert opening(judge("test", many)) == "Both directions are fit to use."
    assert opening(judge("test", [few, *many])).endswith("fit to use (2 of 3), and 1 could not be judged.")


def test_no_route_wins_by_a_gap_that_rounds_to_nothing():
    tiny = Difference(first=30, second=30.04, low=-0.049, high=-0.01, p_value=0.01)
    assert not tiny.is_clear and str(tiny) == "+0.0 (+0.0 to +0.0)"
    verdict = judge("test", [scored(0.1, on_target=0), scored(0.1, "pivot")])
    assert "The pivot is better: qab→qac via qaa (the only usable route)" in words(verdict)


def test_three_samples_are_neither_the_best_nor_the_worst_and_take_the_advised_route():
    texts = [*routes(0.6, 0.3), scored(0.1, "supervised", "qad"), scored(0.5, "supervised", "qae")]
    samples = ordinary_samples(texts, judge("test", texts))
    assert [sample.label for sample in samples] == ["qab→qae", "qab→qaa→qac", "qab→qad"]
    each = [CHRF().sentence_score(*pair).score for pair in zip(texts[3].translations, zip(REFERENCES), strict=True)]
    assert sorted(each)[15] < each[samples[0].line - 1] < sorted(each)[45]
    assert len({sample.line for sample in ordinary_samples(texts[2:3], judge("test", texts[2:3]))}) == 3


def test_a_rate_of_few_lines_shows_their_number():
    counts = AddressCounts(pairs=6, polite_pairs=3, kept=4, switched=2)
    text = scored(0.1, address_counts=counts, form_of_address=66.7, on_target=90, sentences=600)
    assert means_table(results_for([text]), "").rows[0][-2:] == ["90.0", "66.7 (n=6)"]


@pytest.mark.parametrize("ceiling", [80, 100])
def test_an_identifier_that_misses_references_is_named_beside_the_means(ceiling):
    text = closing_text(results_for([scored(0.1, on_target=79, reference_on_target=ceiling)]))
    assert (f"only {ceiling}.0% of the references" in text) == (ceiling < 100)


@pytest.mark.parametrize(("noise", "said"), [(0.2, "no worse"), (0.5, "worse")])
def test_an_update_is_judged_on_the_new_data_and_the_old_apart(noise, said):
    def aged(new, old, seed):
        outputs = []
        for age, each in (("new", new), ("old", old)):
            test_set = TestSet(age, ("qab", "qac"), SOURCES, REFERENCES, is_old=age == "old")
            outputs.append(Output(test_set, "zero_shot", [], scored(each, seed=seed).translations))
        return score_outputs(outputs, LanguageJudge())

    results = results_for(aged(0.1, noise, seed=0), aged(0.5, 0.2, seed=1))
    assert re.search(rf"This update: better on the new data \(.*\), {said} on the old data", words(results.verdict))
    assert [row[0] for row in means_table(results, "").rows] == ["zero-shot, new data", "zero-shot, old data"]
    old = [row for row in results.directions if row.age == "old"]
    continued = results.model_copy(update={"directions": old, "baseline": None})
    assert [row[0] for row in means_table(continued, "").rows] == ["zero-shot"]


def test_a_rising_mean_does_not_hide_a_fall():
    before = [scored(0.5, "supervised"), scored(0.1, "supervised", "qad"), scored(0.1, "supervised", "qae", 3)]
    after = [scored(0.0, "supervised"), scored(0.3, "supervised", "qad"), scored(0.1, "supervised", "qae", 3)]
    results = results_for([*after, scored(0.5, "supervised", "qaf")], before)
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


@pytest.mark.parametrize(
    ("noise", "said"),
    [
        (0.1, "mine (b) beats mine in BLEU and chrF. Over the zero-shot directions, mine (b) minus mine is +"),
        (0.6, "mine beats mine (b) in BLEU and chrF."),
        (0.3, "Neither mine (b) nor mine clearly beats the other."),
    ],
)
def test_compare_says_whether_the_second_beats_the_first(tmp_path, noise, said):
    sides = [
        [scored(each, target=code, seed=seed) for code in ("qac", "qad")] for seed, each in enumerate((0.3, noise))
    ]
    folders = [saved(tmp_path / name, texts) for name, texts in zip("ab", sides, strict=True)]
    basis, outcome = Comparison(load_systems(folders)).conclusions()
    gap = sides[1][0].row.score("chrf") - sides[0][0].row.score("chrf")
    assert "the 120 test sentences" in basis and outcome.startswith(said) and f", and {gap:+.1f} (" in outcome


def test_compare_takes_the_shared_sentences_whatever_their_order_and_test_set(tmp_path):
    def part(text, name, lines):
        sources, references, outputs = (side[lines] for side in (SOURCES, REFERENCES, text.translations))
        output = Output(TestSet(name, ("qab", "qac"), sources, references), text.row.kind, text.row.via, outputs)
        return score_outputs([output], LanguageJudge())[0]

    old, new = routes(0.4, 0.3), routes(0.1, 0.2)
    first = saved(tmp_path / "old", [part(text, "last month", slice(40)) for text in old])
    parts = (("holdout", slice(39, 9, -1)), ("holdout-new", slice(40, 60)))
    second = saved(tmp_path / "new", [part(text, *each) for text in new for each in parts])
    systems = load_systems([first, second])
    for system, texts in zip(systems, (old, new), strict=True):
        expected = [CHRF().corpus_score(text.translations[10:40], [REFERENCES[10:40]]).score for text in texts]
        assert [row.score("chrf") for row in system.rows] == pytest.approx(expected)
    assert "the 30 test sentences that they share, of 40 and 50" in Comparison(systems).conclusions()[0]
    with pytest.raises(UsageError, match="no sentence in common"):
        load_systems([first, saved(tmp_path / "other", [part(new[0], "last month", slice(40, 60))])])


def test_only_a_comparison_has_columns_for_time_and_that_time_is_the_processors(tmp_path):
    folders = [saved(tmp_path / name, [scored(0.1)]) for name in "ab"]
    for folder, seconds, work in zip(folders, (100, 193), (100, 90), strict=True):
        training = TrainingTime(seconds=seconds, processor_seconds=work)
        write_results(read_results(folder).model_copy(update={"training": training}), folder)
    alone, both = (Comparison(load_systems(each)).summary() for each in (folders[:1], folders))
    assert alone.headers == ["system", "zero-shot BLEU", "zero-shot chrF", "zero-shot chrF++"]
    assert [row[both.headers.index("processor time")] for row in both.rows] == ["1.00×", "0.90×"]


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
        assert all(str(part) in " ".join(place.split()) for part in (opening(verdict), *findings(verdict)))
    samples = ordinary_samples(Run(run / "eval/test").texts.values(), verdict)
    assert len(samples) == 3 and all(each.source in place for each in samples for place in (terminal, report))
    assert not [each for each in samples if each.source in (run / "results.json").read_text(encoding="utf-8")]

    recipe = load_recipe(run / "recipe.yaml", [*settings, "data.test=null"])
    chosen = Evaluator(recipe, TrainingData(recipe)).routes_and_unusable(open_engine(run))["routes"]
    assert chosen == {("qab", "qac"): ("qaa",), ("qac", "qab"): ("qaa",)}
