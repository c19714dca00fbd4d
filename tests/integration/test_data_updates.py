"""What is held out when data grows, and when a model is trained again from an earlier run."""

import random
import shutil
from pathlib import Path

import pytest

from hf_zeroshot.common.errors import UsageError
from hf_zeroshot.data.discovery import discover
from hf_zeroshot.data.held_out import HISTORY_FILE, with_holdouts
from hf_zeroshot.data.training_data import TrainingData
from hf_zeroshot.evaluation.verdict import FEWEST_SENTENCES
from hf_zeroshot.recipe.files import dump_recipe, load_recipe
from hf_zeroshot.recipe.schema import Recipe

FRACTIONS, COUNTS = {"validation": 0.05, "test": 0.1}, {"validation": 10, "test": 20}


def write_rows(folder, numbers, codes=("qab", "qac")):
    folder.mkdir(exist_ok=True)
    for code in codes:
        (folder / f"{code}.tsv").write_text(f"en\t{code}\n" + "".join(f"Open {n}\t{code} word {n}\n" for n in numbers))
    return folder


def recipe_of(folder, holdout=None, start=None, **data):
    train = [{"table": path.name, "holdout": holdout} for path in sorted(folder.glob("*.tsv"))]
    return Recipe(model={"name_or_path": start and str(start)}, data={"root": str(folder), "train": train, **data})


def as_run(recipe, folder):
    folder.mkdir()
    (data := TrainingData(recipe)).write_history(folder)
    return data


def numbers(texts):
    return {int(text.split()[-1]) for text in texts}


def scored(data, split="test", is_old=None):
    sets = [each for each in data.entries.test_sets(split) if is_old in (None, each.is_old)]
    return numbers(text for each in sets for text in each.sources)


def trained(data):
    return numbers(pair.source for part in data.pairs for pair in part.text_pairs())


@pytest.mark.parametrize("codes", [("qab",), ("qab", "qac")])
def test_what_init_holds_out_stays_held_out_whatever_is_added_or_reordered(tmp_path, codes):
    held = []
    for name, rows in (("may", range(400)), ("june", random.Random(0).sample(range(700), 700))):
        found = discover([write_rows(tmp_path / name, rows, codes if name == "may" else ("qab", "qac"))])
        entries = TrainingData(Recipe(data={"root": found.root, "train": found.train})).entries
        data = TrainingData(Recipe(data={"root": found.root, "train": with_holdouts(entries, list(COUNTS))}))
        held.append([scored(data, split) for split in COUNTS])
        assert trained(data) == set(rows) - held[-1][0] - held[-1][1]
    for before, after in zip(*held, strict=True):
        assert set() < before == {n for n in after if n < 400} < after


def test_init_counts_rows_where_a_fraction_would_give_few_zero_shot_pairs(tmp_path):
    write_rows(tmp_path, range(1000), ["qab"]), write_rows(tmp_path, range(950, 1950), ["qac"])
    entries = with_holdouts(TrainingData(recipe_of(tmp_path)).entries, ["test"])
    sets = TrainingData(Recipe(data={"root": str(tmp_path), "train": entries})).entries.test_sets("test")
    assert len(next(each for each in sets if each.direction == ("qab", "qac")).sources) == 50


@pytest.mark.parametrize(("old", "new"), [(0, 110), (0, 250), (600, 150)])
def test_a_small_update_holds_out_enough_new_rows_for_a_verdict(tmp_path, old, new):
    as_run(recipe_of(write_rows(tmp_path / "1", range(600)), FRACTIONS | {"by": "en"}), tmp_path / "a")
    recipe = recipe_of(write_rows(tmp_path / "2", range(600 - old, 600 + new)), start=tmp_path / "a")
    recipe.data.train = with_holdouts(TrainingData(recipe).entries, list(COUNTS))
    sizes = [len(each.sources) for each in TrainingData(recipe).entries.test_sets("test") if not each.is_old]
    assert len(sizes) == 6 and FEWEST_SENTENCES <= min(sizes) <= max(sizes) < 45


@pytest.mark.parametrize("holdout", [FRACTIONS, COUNTS, FRACTIONS | {"by": "en"}, COUNTS | {"by": "en"}])
def test_no_run_is_scored_on_what_an_ancestor_trained_on(tmp_path, holdout):
    codes = ("qab", "qac") if "by" in holdout else ("qab",)
    first = as_run(recipe_of(write_rows(tmp_path / "1", range(300), codes), holdout), tmp_path / "a")
    second = as_run(
        recipe_of(write_rows(tmp_path / "2", range(300, 450), codes), holdout, tmp_path / "a"), tmp_path / "b"
    )
    assert scored(second, is_old=True) == scored(first) and min(scored(second, is_old=False)) >= 300
    assert {(each.name, each.is_old) for each in second.entries.test_sets("test")} == {
        ("holdout", True),
        ("holdout-new", False),
    }
    for name in "12a":
        shutil.rmtree(tmp_path / name)

    recipe = recipe_of(write_rows(tmp_path / "3", range(599, -1, -1), codes), holdout, tmp_path / "b" / "checkpoint-4")
    third = as_run(recipe, tmp_path / "c")
    assert scored(third, is_old=True) == scored(second) and min(scored(third, is_old=False)) >= 450
    assert (scored(third) | scored(third, "validation")).isdisjoint(trained(first) | trained(second) | trained(third))
    assert trained(third).isdisjoint(scored(first, "validation") | scored(second, "validation"))
    shutil.rmtree(tmp_path / "b")
    assert TrainingData(recipe, run=tmp_path / "c").entries.test_sets("test") == third.entries.test_sets("test")


def test_rows_that_an_ancestor_dropped_as_faulty_are_not_new(tmp_path):
    table = write_rows(tmp_path / "1", range(200), ["qab"]) / "qab.tsv"
    table.write_text(table.read_text() + "".join(f"Audio {n}\tAudio {n}\n" for n in range(200, 260)))
    first = as_run(recipe_of(table.parent, COUNTS), tmp_path / "a")
    again = TrainingData(recipe_of(table.parent, COUNTS, tmp_path / "a"))
    assert not scored(again, is_old=False) and scored(again) == scored(first)


def test_test_files_lose_the_pairs_that_an_ancestor_trained_on(tmp_path, caplog):
    as_run(recipe_of(write_rows(tmp_path / "1", range(50))), tmp_path / "a")
    test = [{"table": str(write_rows(tmp_path / "test", range(45, 55)) / "qab.tsv")}]
    new = write_rows(tmp_path / "2", range(60, 90))
    assert scored(TrainingData(recipe_of(new, start=tmp_path / "a", test=test))) == set(range(50, 55))
    assert "10 test pairs are not scored" in caplog.text
    assert len(scored(TrainingData(recipe_of(new, start=tmp_path / "a", test=test, stable_splits=False)))) == 10


def test_a_corrected_reference_replaces_the_old_one_and_a_new_language_is_scored(tmp_path):
    first = as_run(recipe_of(write_rows(tmp_path / "1", range(200), ["qab"]), FRACTIONS), tmp_path / "a")
    table = write_rows(tmp_path / "2", range(200)) / "qab.tsv"
    table.write_text(table.read_text().replace("word", "term"))
    sets = TrainingData(recipe_of(table.parent, FRACTIONS | {"by": "en"}, tmp_path / "a")).entries.test_sets("test")
    references = {each.direction[1]: each.references for each in sets if each.direction[0] == "en"}
    assert references["qab"] == [f"qab term {n}" for n in sorted(scored(first))]
    assert numbers(references["qac"]) == scored(first)


def test_a_run_without_a_record_is_known_by_its_recipe_and_its_scores(tmp_path, caplog):
    recipe = recipe_of(write_rows(tmp_path / "1", range(200), ["qab"]), COUNTS)
    first, run = TrainingData(recipe), tmp_path / "a"
    test_set = first.entries.test_sets("test")[0]
    for role in ("sources", "references"):
        (run / role / "holdout").mkdir(parents=True)
        (run / role / "holdout" / "en-qab.txt").write_text("\n".join(getattr(test_set, role)))
    (run / "recipe.yaml").write_text(dump_recipe(recipe))
    (run / "training_log.json").write_text("{}")
    new = recipe_of(write_rows(tmp_path / "2", range(400), ["qab"]), FRACTIONS, run)
    second = TrainingData(new)
    assert scored(second, is_old=True) == scored(first) and min(scored(second, is_old=False)) >= 200
    shutil.rmtree(tmp_path / "1")
    assert scored(TrainingData(new), is_old=True) == scored(first) and "would go unnoticed" in caplog.text


def test_a_damaged_record_is_named(tmp_path):
    (tmp_path / HISTORY_FILE).write_bytes(b"PK\3\4")
    with pytest.raises(UsageError, match=r"history\.npz, which says what that run trained on"):
        TrainingData(recipe_of(tmp_path, start=tmp_path))


def test_a_sample_goes_by_the_text_and_is_the_same_in_every_direction(tmp_path):
    def samples(rows, **settings):
        (tmp_path / "a.tsv").write_text("en\tqab\tqac\n" + "".join(f"a {n}\tb {n}\tc {n}\n" for n in rows))
        data = TrainingData(Recipe(data={"root": str(tmp_path), "test": [{"table": "a.tsv"}], **settings}))
        (chosen,) = {frozenset(numbers(each.sample(40).references)) for each in data.entries.test_sets("test")}
        return chosen

    chosen = samples(range(400))
    assert len(chosen) == 40 and 10 < sum(n < 200 for n in chosen) < 30
    assert samples(range(399, -1, -1)) == chosen and len(samples(range(-5, 400)) & chosen) >= 35
    assert samples(range(400), stable_splits=False) == set(range(40))


def test_a_released_run_keeps_the_rows_that_it_was_scored_on(monkeypatch):
    monkeypatch.chdir(Path(__file__).parents[1] / "released" / "0.3-finished")
    recipe = load_recipe("run/recipe.yaml")
    for each in TrainingData(recipe).entries.test_sets("test"):
        stored = Path("run/sources", each.name, f"{'-'.join(each.direction)}.txt").read_text(encoding="utf-8")
        assert each.sample(recipe.evaluation.max_sentences or 10**6).sources == stored.splitlines()
