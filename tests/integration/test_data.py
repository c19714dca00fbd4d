import errno
import json
from collections import Counter

import datasets
import numpy as np
import pytest

from hf_zeroshot.common.cache import cached_map
from hf_zeroshot.common.errors import RunError
from hf_zeroshot.data.batches import BatchPlan, BatchSize, collate
from hf_zeroshot.data.cleaning import Cleaner, TextPair
from hf_zeroshot.data.entries import Entries
from hf_zeroshot.data.pairs import sample_text, shares
from hf_zeroshot.data.training_data import TrainingData, repaired_rows
from hf_zeroshot.recipe.files import load_recipe
from hf_zeroshot.recipe.schema import Data, Recipe
from hf_zeroshot.runs.starting_model import starting_family
from tests.recipes import history_of, lines_of, write_recipe

DIRTY = [
    ("A small dog runs along the beach every day.", "Ein kleiner Hund läuft jeden Tag am Strand entlang."),
    ("A small dog runs along the beach every day.", "Ein kleiner Hund läuft jeden  Tag am Strand entlang."),
    ("Only one side.", ""),
    ("q " * 200, "x " * 200),
    ("Yes.", "Das ist eine sehr viel längere Antwort, als hier zu erwarten gewesen wäre."),
    ("Not translated.", "not translated."),
    ("1999", "1999"),
    ("This is in the test set.", "Anders übersetzt."),
    ("The children are playing in the garden today.", "Les enfants jouent dans le jardin aujourd'hui."),
]
HELD_OUT = [("This is in the test set.", "Das steht im Testsatz."), ("Same.", "Same."), ("Same.", "Same.")]


@pytest.fixture
def dirty(tmp_path, command):
    for name, rows in (("train", DIRTY), ("test", HELD_OUT)):
        (tmp_path / f"{name}.tsv").write_text("en\tde\n" + "".join(f"{x}\t{y}\n" for x, y in rows), encoding="utf-8")
    path = write_recipe(
        tmp_path / "r.yaml",
        {"data": {"root": str(tmp_path), "train": [{"table": "train.tsv"}], "test": [{"table": "test.tsv"}]}},
    )
    return lambda *overrides: json.loads(command("inspect", path, *overrides, "--json").out)


def test_every_drop_is_counted_by_reason_and_test_data_is_never_filtered(dirty):
    forward, backward, test, _ = dirty()
    reasons = ("empty", "too_long", "length_ratio", "untranslated", "held_out", "duplicate")
    assert forward["dropped"] == backward["dropped"] == dict.fromkeys(reasons, 1)
    assert (forward["pairs"], forward["kind"], forward["share"]) == (3, "supervised", 0.5)
    assert forward["examples"] == [list(DIRTY[0]), ["1999", "1999"]]
    assert forward["example_tokens"][1] == [[tag, "▁", *"1999", "</s>"] for tag in ("__en__", "__de__")]
    assert (test["split"], test["pairs"], test["dropped"]) == ("test", 3, {})


@pytest.mark.parametrize(
    ("setting", "reason"),
    [
        ("max_tokens=null", "too_long"),
        ("max_length_ratio=false", "length_ratio"),
        ("untranslated=false", "untranslated"),
        ("held_out=false", "held_out"),
        ("duplicates=false", "duplicate"),
        ("empty=false", "empty"),
    ],
)
def test_each_filter_can_be_switched_off(dirty, setting, reason):
    row = dirty(f"data.filters.{setting}")[0]
    assert row["pairs"] == 4 and reason not in row["dropped"]


def test_the_language_filter_can_be_switched_on(dirty):
    assert dirty("data.filters.wrong_language=true")[0]["dropped"]["wrong_language"] >= 1


def test_duplicates_are_found_across_entries_whichever_way_round(dirty):
    assert dirty("data.train=[{table: train.tsv}, {table: train.tsv, columns: {de: de, en: en}}]")[0]["pairs"] == 3


@pytest.mark.parametrize("code", ["zho-CN", "arb", "rus", "kaz"])
def test_the_default_filters_keep_good_text_in_other_scripts(ntrex, code):
    pairs = list(zip(*(map(str.strip, lines_of(ntrex(side))) for side in ("eng", code)), strict=True))
    kept = [Cleaner().dropped_as(TextPair(x, y, ("en", code))) is None for x, y in pairs]
    assert np.mean(kept) > 0.997


def test_a_holdout_is_the_same_in_any_row_order_and_never_trained_on(corpus, tmp_path):
    rows = [
        f"{x}\t{y}\n" for x, y in zip(*(lines_of(corpus / f"train.en-de.{side}") for side in ("en", "de")), strict=True)
    ]
    held = []
    for name, ordered in (("a.tsv", rows), ("b.tsv", rows[::-1] + rows[:50])):
        (tmp_path / name).write_text("en\tde\n" + "".join(ordered), encoding="utf-8")
        entries = Entries(Data(root=str(tmp_path), train=[{"table": name, "holdout": {"validation": 10, "test": 20}}]))
        held.append([set(entries.test_sets(split)[0].sources) for split in ("validation", "test")])
    assert held[0] == held[1] and list(map(len, held[0])) == [10, 20] and held[0][0].isdisjoint(held[0][1])
    data = TrainingData(load_recipe(write_recipe(tmp_path / "r.yaml", {"data": entries.data.model_dump()})))
    assert (held[0][0] | held[0][1]).isdisjoint(data.text_by_language(1000)["en"])


@pytest.mark.parametrize("form", ['<s id="{n}">{text}</s>', "<p><seg id={n}> {text} </seg></p>"])
def test_markup_around_nearly_every_line_is_not_text(tmp_path, form):
    texts = {code: [f"<b>{code}</b> {split} &amp; <b>{n}</b>" for n in range(12)] for code, split in ("ax", "by")}
    wrapped = [form.format(n=n, text=text) for n, text in enumerate(texts["a"])]
    (tmp_path / "a").write_text("\n".join(["<doc>", *wrapped, "</doc>"]))
    (tmp_path / "b").write_text("\n".join(["<doc>", *texts["b"], "</doc>"]))
    entry = {"files": {"qaa": "a", "qab": "b"}}

    def data(**settings):
        return TrainingData(Recipe(data={"root": str(tmp_path), **settings}))

    assert data(test=[entry]).entries.test_sets("test")[0].sources == texts["a"]
    for streaming in (False, True):
        assert data(train=[entry], streaming=streaming).text_by_language(99) == {"qaa": texts["a"], "qab": texts["b"]}
    assert [row["qaa"] for row in repaired_rows({"qaa": text} for text in wrapped)] == texts["a"]
    assert data(train=[entry], filters={"wrappers": False}).text_by_language(99)["qaa"] == wrapped


@pytest.mark.parametrize("text", ["<P ID=1>Go &amp; see.</p>", "&lt;s id=&quot;1&quot;&gt;Go &amp;amp; see.&lt;/s&gt;"])
def test_a_wrapper_may_be_escaped_or_in_either_case(text):
    assert repaired_rows([{"en": text}] * 3) == [{"en": "Go & see."}] * 3


def test_a_line_may_hold_several_wrapped_sentences():
    assert repaired_rows([{"en": '<s id="1">Go.</s> <s id="2">Now.</s>'}] * 3) == [{"en": "Go. Now."}] * 3


def test_markup_around_a_few_lines_is_text():
    rows = [{"en": text} for text in ("<b>Save</b>", "<b>Open</b>", "<i>Quit</i>", "Close")]
    assert repaired_rows(rows) == rows


def test_temperature_and_weight_set_the_shares_of_batches_and_of_the_tokenizers_text(recipe, corpus):
    data = TrainingData(
        load_recipe(recipe, ["data.train.0.lines=:160", "data.train.1.lines=:10", "data.train.1.weight=2"])
    )
    assert shares(data.pairs, 1) == pytest.approx(np.array([160, 160, 20, 20]) / 360)
    assert shares(data.pairs, 2) == pytest.approx(np.array([4, 4, 2, 2]) / 12)
    french, texts = set(lines_of(corpus / "train.en-fr.fr")), sample_text(data.pairs, 2, 10**6)
    assert np.mean([text in french for text in texts]) == pytest.approx(2 / 12, abs=0.01)


@pytest.mark.parametrize("seed", range(3))
def test_a_plan_keeps_its_limit_and_shares_and_reaches_every_example(seed):
    generator = np.random.default_rng(seed)
    lengths = [generator.integers(3, 40, count).astype(np.uint16) for count in (3000, 200)]
    plan, again = (BatchPlan(lengths, [0.6, 0.4], BatchSize(300, 8), seed) for _ in range(2))
    batches = [plan.batch(number) for number in range(2 * len(plan))]
    sizes = [[int(lengths[part][row]) for part, row in batch] for batch in batches]
    assert max(len(size) * max(size) for size in sizes) <= 300
    assert sum(map(sum, sizes)) / sum(len(size) * max(size) for size in sizes) > 0.98
    drawn = [example for batch in batches for example in batch]
    assert len(set(drawn)) == 3200 and np.mean([part for part, _ in drawn]) == pytest.approx(0.4, abs=0.01)
    assert again.batch(len(plan) + 5) == batches[len(plan) + 5] and batches[: len(plan)] != batches[len(plan) :]


@pytest.mark.parametrize("tokens", [None, 100])
def test_an_unweighted_epoch_holds_each_example_once(tokens):
    plan = BatchPlan([np.arange(50, dtype=np.uint16) % 7 + 1] * 2, [0.5, 0.5], BatchSize(tokens, 8), 0)
    counts = Counter(example for number in range(len(plan)) for example in plan.batch(number))
    assert len(counts) == 100 and set(counts.values()) == {1}


@pytest.mark.parametrize("tokens", [None, 100])
def test_a_pool_without_examples_gives_no_batch(tokens):
    assert BatchSize(tokens, 8).split([], np.random.default_rng(0)) == []


def test_a_pair_is_stored_once_and_batches_mix_directions(recipe):
    loaded = load_recipe(recipe, ["data.workers=2"])
    data = TrainingData(loaded)
    corpus = data.corpus(starting_family(loaded, data))
    assert corpus.pairs[0].stored is corpus.pairs[1].stored
    plan = BatchPlan(corpus.lengths, corpus.shares, BatchSize(300, 8), 0)
    batches = [
        [corpus.example(corpus.pairs[part], row) for part, row in plan.batch(number)] for number in range(len(plan))
    ]
    collated = [collate(corpus.family, batch) for batch in batches]
    assert max(ids.numel() for batch in collated for ids in (batch.input_ids, batch.labels)) <= 300
    assert np.median([len({(e.x.language, e.y.language) for e in batch}) for batch in batches]) >= 3


@pytest.mark.parametrize("streaming", [False, True])
def test_a_target_that_the_tokenizer_cannot_spell_is_not_trained_on(recipe, tmp_path, streaming, monkeypatch):
    monkeypatch.setattr("hf_zeroshot.data.streaming._POOL_ROWS", 2)
    family = starting_family(load_recipe(recipe), TrainingData(load_recipe(recipe)))
    (tmp_path / "a.tsv").write_text("en\tde\nthe dog\tder 犬\nthe man\tder mann\n", encoding="utf-8")
    data = TrainingData(Recipe(data={"train": [{"table": str(tmp_path / "a.tsv")}], "streaming": streaming}))
    if streaming:
        examples = next(data.stream.batches(family, BatchSize(None, 8), 0, 0, 1))
    else:
        corpus = data.corpus(family)
        examples = corpus.draw(corpus.pairs, 0, len(corpus), 0)
        assert corpus.dropped == {"unknown_character": 1}
    assert len(examples) == 3
    assert not any(family.tokenizer.unk_token_id in example.y.as_target for example in examples)


def test_a_changed_tokenizer_is_noticed_and_an_unchanged_one_is_not_run_again(recipe, monkeypatch):
    def total_tokens(size):
        loaded = load_recipe(recipe, [f"model.vocab_size={size}"])
        data = TrainingData(loaded)
        return sum(int(lengths.sum()) for lengths in data.corpus(starting_family(loaded, data)).lengths)

    small, large = total_tokens(100), total_tokens(300)
    monkeypatch.setattr("hf_zeroshot.models.tokenizer.TextTokenizer.tokenize", None)
    assert total_tokens(100) == small > large


def test_rows_that_lines_leaves_out_are_not_worked_on_and_short_work_shows_no_bar(tmp_path, monkeypatch, capfd):
    for code in ("en", "de"):
        (tmp_path / code).write_text("".join(f"{code} {n}\n" for n in range(12_000)))
    entry = {"files": {"en": "en", "de": "de"}, "lines": "1::4000"}
    data = TrainingData(
        load_recipe(write_recipe(tmp_path / "r.yaml", {"data": {"root": str(tmp_path), "train": [entry]}}))
    )
    hashed = []
    monkeypatch.setattr("hf_zeroshot.data.entries.sentence_hash", lambda text: hashed.append(text) or len(hashed))
    part = data.pairs[0]
    assert part.stored.sentences("de", part.rows[::-1]) == ["de 8001", "de 4001", "de 1"]
    assert len(hashed) == 2 * len(part.stored.text) == 6
    assert capfd.readouterr().err == "" and not datasets.are_progress_bars_disabled()


def test_a_full_disk_names_the_cache_and_leaves_nothing_in_it(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path)
    text, features = datasets.Dataset.from_dict({"en": ["a"] * 6000}), datasets.Features(n=datasets.Value("int8"))

    def until_full(batch):
        if len(batch["en"]) < 5000:
            raise OSError(errno.ENOSPC, "No space left on device")
        return {"n": [0] * 5000}

    with pytest.raises(RunError, match=f"{tmp_path}.*No space.*HF_DATASETS_CACHE"):
        cached_map(text, until_full, features, "key", 1, "")
    assert not list((tmp_path / "hf_zeroshot").iterdir())
    table = cached_map(text, lambda batch: {"n": [1] * len(batch["en"])}, features, "key", 1, "")
    assert table["n"].to_pylist() == [1] * 6000


def test_streaming_trains_without_storing_the_text_and_says_what_it_gives_up(recipe, command, tmp_path, monkeypatch):
    monkeypatch.setattr("hf_zeroshot.data.entries._read", None)
    monkeypatch.setattr("hf_zeroshot.data.streaming._POOL_ROWS", 50)
    result = command("train", recipe, "data.streaming=true", "training.ot_weight=0.1", "training.logging_steps=4")
    assert "duplicates stay" in result.err and history_of(tmp_path / "run")[0]["ot_loss"] > 0
    assert json.loads((tmp_path / "run" / "checkpoint-4" / "zeroshot_state.json").read_text())["rows_read"] == [25, 25]
