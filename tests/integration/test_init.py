import json
import logging
import shutil

import pytest
import torch
from transformers import AutoConfig

from hf_zeroshot import ZeroShotTrainingArguments, training_args
from hf_zeroshot.data.training_data import TrainingData
from hf_zeroshot.models.footprint import GIGABYTE, ModelSize
from hf_zeroshot.recipe import load_recipe
from hf_zeroshot.runs import dry_run as trial
from hf_zeroshot.runs.init import model_choices
from hf_zeroshot.runs.init.draft import Draft
from hf_zeroshot.runs.starting_model import starting_family
from hf_zeroshot.training.throughput import Rates, Throughput
from tests.layouts import sentences
from tests.recipes import lines_of, results_of

NLLB_600M = {"d_model": 1024, "encoder_layers": 12, "decoder_layers": 12, "vocab_size": 256206}


@pytest.fixture(autouse=True)
def _in_an_empty_folder(monkeypatch, tmp_path):
    monkeypatch.setattr(model_choices, "_TUNING_TOKENS", {"cpu": 300, "accelerator": 300})
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def files(corpus, tmp_path):
    """Training files for en-de and en-fr, and test files that also hold Italian."""
    folder = tmp_path / "my data #1"
    folder.mkdir()
    for path in [*corpus.glob("train.en-de.*"), *corpus.glob("train.en-fr.*")]:
        shutil.copy(path, folder)
    for code in ("en", "de", "fr", "it"):
        (folder / f"test.{code}").write_text("\n".join(lines_of(corpus / f"test.{code}")[:2]))
    return folder


def write_pairs(folder, language, english, other):
    folder.mkdir(exist_ok=True)
    for code, lines in (("en", english), (language, other)):
        (folder / f"train.en-{language}.{code}").write_text("\n".join(lines))


@pytest.mark.usefixtures("without_retries")
def test_what_it_writes_trains_and_scores_the_zero_shot_directions(files, checkpoint, command, tmp_path):
    said = command("init", files, "--model", checkpoint("nllb"), "--retain", "it", "--output", "new/mine.yaml")
    assert "hf-zeroshot train new/mine.yaml" in said.out
    text, recipe = (tmp_path / "new/mine.yaml").read_text(), load_recipe("new/mine.yaml")
    assert all("  # " in line for line in text.splitlines() if line.startswith("  ") and line[2] != " ")
    assert len(text.splitlines()) < 50 and recipe.data.retain == ["it"] and recipe.training["distillation_ratio"]
    assert all(entry.holdout.validation and not entry.holdout.test for entry in recipe.data.train)
    assert not (tmp_path / "runs").exists()
    brief = ["training.max_steps=1", "decoding.beams=1", "evaluation.validation_sentences=2"]
    command("train", "new/mine.yaml", *brief, "evaluation.representation_sentences=0")
    results = results_of(tmp_path / "runs" / "mine")
    assert {"supervised", "zero_shot", "retained"} <= results["summary"].keys() & results["baseline"]["summary"].keys()


@pytest.mark.parametrize("minutes", [3, 600])
def test_the_steps_fill_the_minutes(minutes, files, command, monkeypatch):
    monkeypatch.setattr(Throughput, "rates", lambda _: Rates(training=0.5, writing=0.25, validating=0.0001))
    said = command("init", files, "--minutes", minutes)
    training = load_recipe("recipe.yaml").training
    last_stage = training["max_steps"] - training["synthetic_start_step"]
    # Two taught batches, of 1.4 steps each, and half a step's rows to write.
    assert 0.5 * training["max_steps"] + last_stage * (0.5 * 2.8 + 0.25 / 2) == pytest.approx(60 * minutes, rel=0.02)
    assert training["lr_scheduler_kwargs"]["num_decay_steps"] == pytest.approx(last_stage, abs=1)
    assert "will not know it" in said.err


@pytest.mark.parametrize(("minutes", "wanted"), [(1, 0.0), (600, 0.2)])
def test_a_checkpoints_dropout_is_off_unless_rows_repeat(minutes, wanted, files, checkpoint, command, monkeypatch):
    monkeypatch.setattr(Throughput, "rates", lambda _: Rates(training=3, writing=1, validating=1))
    keys = ("dropout", "attention_dropout", "encoder_layerdrop")
    shutil.copytree(checkpoint("nllb"), "start")
    AutoConfig.from_pretrained("start", **dict.fromkeys(keys, 0.2)).save_pretrained("start")
    command("init", files, "--model", "start", "--minutes", minutes)
    recipe = load_recipe("recipe.yaml")
    config = starting_family(recipe, TrainingData(recipe)).config
    assert [getattr(config, key) for key in keys] == [wanted] * 3


def test_it_says_when_nothing_can_score_the_zero_shot_directions_and_evens_out_sizes(command, tmp_path):
    for language, count in (("de", 300), ("fr", 40)):
        english = sentences("en", language, count)
        write_pairs(tmp_path / "data", language, english, sentences(language, language, count))
    said = command("init", "data")
    data = load_recipe("recipe.yaml").data
    assert "No data can score the zero-shot directions de→fr, fr→de" in said.err
    assert "# No data can score" in (tmp_path / "recipe.yaml").read_text()
    assert all(entry.holdout.validation and entry.holdout.test for entry in data.train)
    assert data.temperature > 1 and data.join_on is None


def test_corpora_that_share_their_english_are_joined_and_held_out_together(command, tmp_path):
    for language in ("de", "fr"):
        write_pairs(tmp_path / "data", language, sentences("en", "ui", 100), sentences(language, "ui", 100))
    assert "No data can score" not in command("init", "data").err
    rows = json.loads(command("inspect", "recipe.yaml", "--json").out)
    across = {row["split"]: row["pairs"] for row in rows if (row["source"], row["target"]) == ("de", "fr")}
    assert across == {"train": 91, "validation": 3, "test": 6}


def test_it_writes_the_fix_for_a_missing_language_and_for_missing_characters(checkpoint, corpus, command, tmp_path):
    english, german = (lines_of(corpus / f"train.en-de.{side}")[:60] for side in ("en", "de"))
    write_pairs(tmp_path / "data", "cni", english[:30], german[:30])
    write_pairs(
        tmp_path / "data", "de", english[30:], [line.replace("a", "ŋ").replace("e", "ħ") for line in german[30:]]
    )
    said = command("init", "data", "--model", checkpoint("nllb"))
    assert "lacks 'cni'" in said.err and "spells 'de' badly" in said.err
    recipe = load_recipe("recipe.yaml")
    assert recipe.model.new_languages.keys() == {"cni", "de"} and recipe.training["synthetic_start_step"] > 0
    assert "are <unk>" not in command("inspect", "recipe.yaml", "--json").err


def test_a_mistake_writes_nothing(files, checkpoint, command, tmp_path):
    (tmp_path / "mine.yaml").write_text("mine")
    for arguments, cause in [
        (["--output", "mine.yaml"], "never overwrites"),
        (["--output", "mine.yaml/below.yaml"], "not a folder"),
        (["--retain", "it"], "Add --model"),
        (["--model", checkpoint("nllb"), "--retain", "de"], "training data has too"),
        (["--model", checkpoint("nllb"), "--retain", "xx"], "can't write"),
    ]:
        assert cause in command("init", files, *arguments, expect=2).err
    assert (tmp_path / "mine.yaml").read_text() == "mine"
    assert {path.name for path in tmp_path.iterdir()} == {"mine.yaml", files.name}


def test_less_memory_gives_smaller_batches_then_lora_then_a_refusal(monkeypatch):
    size = ModelSize.of(AutoConfig.for_model("m2m_100", **NLLB_600M))
    assert (round(size.weights / 1e6), size.layers, size.width) == (615, 24, 1024)
    monkeypatch.setattr(model_choices, "_TUNING_TOKENS", {"accelerator": 4000})

    def chosen(gigabytes):
        monkeypatch.setattr(model_choices, "free_bytes", lambda _: gigabytes * GIGABYTE)
        draft = Draft("fit")
        draft.choose("model.name_or_path", "nllb", "")
        model_choices._fit_memory(draft, size, torch.device("cuda"), teachers=1)
        recipe = draft.recipe()
        return bool(recipe.model.lora), recipe.training["max_tokens_per_batch"], len(recipe.training)

    assert [chosen(gigabytes) for gigabytes in (80, 16, 10, 5)] == [
        (False, 4000, 1),
        (False, 1000, 2),
        (True, 1000, 2),
        (True, 2000, 3),
    ]
    with pytest.raises(ValueError, match="Even with LoRA"):
        chosen(3)


@pytest.mark.parametrize("name", ["no", "a: b # c", "2024_01", "line\nbreak", "null", "1e3", "'é\""])
def test_any_name_stays_text_in_the_recipe(name):
    draft = Draft("names")
    draft.warn(name)
    draft.choose("training.output_dir", name, name)
    assert draft.recipe().training == {"output_dir": name}


def test_a_mapping_with_one_key_reads_back():
    draft = Draft("one")
    draft.choose("model.name_or_path", "start", "a checkpoint")
    draft.choose("model.new_languages", {"it": None}, "one language")
    draft.choose("model.config", {"dropout_rate": 0.0}, "one field")
    model = draft.recipe().model
    assert (list(model.new_languages), model.config) == (["it"], {"dropout_rate": 0.0})


def test_inspect_forecasts_the_run_and_changes_nothing(recipe, command, tmp_path, monkeypatch):
    monkeypatch.setattr(Throughput, "rates", lambda _: Rates(2.0, 1.0, 1.0))
    mine = "training.extra_losses={mine: {function: 'not_a_module:loss', weight: 1}}"
    out = command("inspect", recipe, "training.max_steps=600", "training.max_tokens_per_batch=null", mine).out
    assert "600 steps are 30.00 passes" in out and "about 20 minutes" in out and "extra_losses is not counted" in out
    assert [path.name for path in tmp_path.iterdir()] == ["tiny.yaml"]


def test_inspect_loads_no_model_that_would_not_fit(recipe, checkpoint, command, monkeypatch):
    monkeypatch.setattr(trial, "free_bytes", lambda _: 1000)
    assert "No estimate" in command("inspect", recipe, f"model.name_or_path={checkpoint('nllb')}").out


@pytest.mark.parametrize("is_fast", [False, True])
def test_bf16_on_a_processor_without_it_is_warned_of(is_fast, monkeypatch, caplog):
    monkeypatch.setattr(training_args, "has_fast_bf16", lambda _: is_fast)
    with caplog.at_level(logging.WARNING):
        ZeroShotTrainingArguments("unused", bf16=True, use_cpu=True)
    assert ("no bf16 instructions" in caplog.text) != is_fast
