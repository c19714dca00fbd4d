import json
import logging
import math
import re
import shutil

import pytest
from transformers import AutoConfig

from hf_zeroshot import ZeroShotTrainingArguments, training_args
from hf_zeroshot.common.errors import UsageError
from hf_zeroshot.data.training_data import TrainingData
from hf_zeroshot.models.memory import GIGABYTE, ModelSize
from hf_zeroshot.recipe.files import load_recipe, parse_recipe, with_values
from hf_zeroshot.runs import dry_run, init
from hf_zeroshot.runs.arguments import Facts, given_settings
from hf_zeroshot.runs.init import Draft
from hf_zeroshot.training.defaults import DataFacts, MachineFacts, ModelFacts
from tests.layouts import sentences
from tests.recipes import fine_tuning, lines_of, results_of


def nllb_shape(hidden_size, layers, feed_forward):
    sides = {"layers": layers, "ffn_dim": feed_forward}
    sides = {f"{side}_{key}": value for side in ("encoder", "decoder") for key, value in sides.items()}
    return {"d_model": hidden_size, "vocab_size": 256206, **sides}


SHAPES = {"nllb-600m": nllb_shape(1024, 12, 4096), "nllb-3.3b": nllb_shape(2048, 24, 8192)}
# An untrained model never stops writing, so each direction that is scored or generated takes long.
BRIEF = ["training.max_steps=2", "training.max_tokens_per_batch=100", "training.synthetic_refresh_steps=2"]
BRIEF += ["training.eval_strategy=no", "data.zero_shot_directions=[de-fr]", "decoding.beams=1"]
BRIEF += ["evaluation.max_sentences=1", "evaluation.representation_sentences=0"]


@pytest.fixture(autouse=True)
def _in_an_empty_folder(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(dry_run, "_MOST_STEPS", 2)


def facts_of(recipe):
    return dry_run.measure(recipe, TrainingData(recipe))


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


@pytest.mark.usefixtures("brief_output")
def test_what_it_writes_trains_and_scores_the_zero_shot_directions(files, checkpoint, command, tmp_path):
    said = command("init", files, "--model", checkpoint("nllb"), "--retain", "it", "--output", "new/mine.yaml")
    assert "hf-zeroshot train new/mine.yaml" in said.out
    text, recipe = (tmp_path / "new/mine.yaml").read_text(), load_recipe("new/mine.yaml")
    assert all("  # " in line for line in text.splitlines() if line.startswith("  ") and line[2] != " ")
    assert len(text.splitlines()) < 40 and recipe.data.retain == ["it"] and recipe.training["distillation_ratio"]
    assert all(entry.holdout.validation and not entry.holdout.test for entry in recipe.data.train)
    assert not (tmp_path / "runs").exists()
    command("train", "new/mine.yaml", *BRIEF, "data.test.0.directions=[en-de, de-fr]")
    results = results_of(tmp_path / "runs" / "mine")
    assert {"supervised", "zero_shot", "retained"} <= results["summary"].keys() & results["baseline"]["summary"].keys()


def steps_of(path="recipe.yaml"):
    return load_recipe(path).training["max_steps"]


def test_the_minutes_are_a_ceiling_on_the_whole_command(files, command, timed_as):
    timed_as(step=0.5, sentence=0.01)
    command("init", files, "--output", "suited.yaml")
    command("init", files, "--minutes", 6000, "--output", "plenty.yaml")
    said = command("init", files, "--minutes", 2)
    assert steps_of() < steps_of("suited.yaml") == steps_of("plenty.yaml")
    assert re.search(r"takes about 10[0-4] seconds, of which .* for scoring", said.out)  # 120 less the headroom
    assert "will not know it" in said.err and "trains from nothing" in said.err


def test_the_advised_budget_is_enough(files, command, timed_as):
    timed_as(step=7, sentence=2)
    arguments = ["init", files, "--from-scratch", "--minutes"]
    advised = re.search(r"Allow at least (\d+) minutes", command(*arguments, 1).err)[1]
    assert "too little" not in command(*arguments, advised, "--output", "again.yaml").err


def test_a_frozen_encoder_is_paid_for_once_and_each_stage_at_its_own_rate(recipe, timed_as):
    def seconds(*overrides):
        loaded = load_recipe(recipe, overrides)
        return timed_as(step=1, reading=200)(loaded, TrainingData(loaded)).training_seconds(loaded)

    # 160 examples make 8 steps an epoch.
    for steps, read in ((4, 80), (8, 160), (80, 160)):
        assert seconds(f"training.max_steps={steps}", "training.alignment_start_step=3") == 2 * steps - 3 + 10 * read


def test_the_estimate_counts_directions_without_references_and_sources_that_are_new(recipe, timed_as):
    holdouts = [f"data.train.{entry}.holdout={{validation: 2, test: 5}}" for entry in (0, 1)]
    loaded = load_recipe(recipe, [*holdouts, "training.eval_strategy=no"])
    timed = timed_as(step=1, sentence=1, reading=10)(loaded, TrainingData(loaded))
    # Four directions have references. de→fr and fr→de have none, and each goes directly and through two hops.
    assert timed.scoring_seconds(loaded) == 4 * 5 + 2 * 3 * (5 + 2)
    assert timed.validation_seconds(loaded) == 2 * 6 * 2
    copied, damaged = (with_values(loaded, {f"training.{kind}_ratio": 1}) for kind in ("autoencoding", "denoising"))
    copied, damaged = (with_values(each, {"training.synthetic_start_step": 0}) for each in (copied, damaged))
    # Four batches each. Every damaged source is new to the encoder, and so are the quarter of the copies with masks.
    assert timed.training_seconds(copied) - timed.training_seconds(loaded) == 4 * (1 + 10 / 4)
    assert timed.training_seconds(damaged) - timed.training_seconds(loaded) == 4 * (1 + 10)


def test_a_run_that_may_overfit_is_validated_whatever_that_costs(files, command, timed_as):
    timed_as(step=0.001, sentence=1)
    command("init", files, "--from-scratch")
    training = load_recipe("recipe.yaml").training
    assert "eval_strategy" not in training and training["eval_steps"] == math.ceil(training["max_steps"] / 4)
    recipe = load_recipe("recipe.yaml")
    timed, facts = timed_as(step=0.001, sentence=1)(recipe, TrainingData(recipe)), facts_of(recipe)
    for epochs, is_validated in ((2, False), (3, True), (4, True)):
        shorter = facts.resolve(with_values(recipe, {"training.max_steps": epochs * timed.steps_per_epoch}))
        assert ("training.eval_steps" in init._validation(shorter, timed)) == is_validated


def test_scoring_that_would_take_much_of_the_time_is_capped(files, corpus, command, timed_as):
    for code in ("en", "de", "fr"):
        (files / f"test.{code}").write_text("\n".join(lines_of(corpus / "train.en-it.en")[:150]).replace("a", code))
    (files / "test.it").unlink()
    timed_as(step=0.5, sentence=0.06)
    command("init", files, "--minutes", 3)
    assert load_recipe("recipe.yaml").evaluation.max_sentences == 100


def test_it_says_which_languages_a_checkpoint_has_never_written(files, checkpoint, command, timed_as):
    timed_as(step=0.1)
    shutil.copytree(checkpoint("t5"), "start")
    config = AutoConfig.from_pretrained("start")
    config.task_specific_params = {"translation_en_to_de": {}}
    config.save_pretrained("start")
    assert "has never written en, fr." in command("init", files, "--model", "start").err.replace("fr, en", "en, fr")


def test_dropout_is_off_for_a_short_run_and_the_saved_model_keeps_its_own(files, checkpoint, command, timed_as):
    timed_as(step=1)
    shutil.copytree(checkpoint("nllb"), "start")
    AutoConfig.from_pretrained("start", dropout=0.2).save_pretrained("start")
    command("init", files, "--model", "start", "--minutes", 1)
    unscored = ["data.test=null", "data.train.0.holdout=null", "data.train.1.holdout=null"]
    command("train", "recipe.yaml", *BRIEF, *unscored)
    assert load_recipe("runs/recipe/recipe.yaml").training["disable_dropout"]
    assert AutoConfig.from_pretrained("runs/recipe").dropout == 0.2


def test_it_says_when_nothing_can_score_the_zero_shot_directions_and_evens_out_sizes(command, tmp_path, timed_as):
    timed_as(step=1)
    for language, count in (("de", 300), ("fr", 40)):
        english = sentences("en", language, count)
        write_pairs(tmp_path / "data", language, english, sentences(language, language, count))
    said = command("init", "data")
    data = load_recipe("recipe.yaml").data
    assert "No data can score the zero-shot directions de→fr, fr→de" in said.err
    assert "# No data can score" in (tmp_path / "recipe.yaml").read_text()
    assert all(entry.holdout.validation and entry.holdout.test for entry in data.train)
    assert data.temperature > 1 and data.join_on is None


def test_corpora_that_share_their_english_are_joined_and_held_out_together(command, tmp_path, timed_as):
    timed_as(step=1)
    for language in ("de", "fr"):
        write_pairs(tmp_path / "data", language, sentences("en", "ui", 100), sentences(language, "ui", 100))
    assert "No data can score" not in command("init", "data").err
    rows = json.loads(command("inspect", "recipe.yaml", "--json").out)
    across = {row["split"]: row["pairs"] for row in rows if (row["source"], row["target"]) == ("de", "fr")}
    assert sum(across.values()) == 100 and across["train"] > 80 and min(across.values()) > 0 and len(across) == 3


def test_it_writes_the_fix_for_a_missing_language_or_letter(checkpoint, corpus, command, tmp_path, timed_as):
    timed_as(step=1)
    english, german = (lines_of(corpus / f"train.en-de.{side}")[:60] for side in ("en", "de"))
    write_pairs(tmp_path / "data", "cni", english[:30], german[:30])
    write_pairs(
        tmp_path / "data", "de", english[30:], [line.replace("a", "ŋ").replace("e", "ħ") for line in german[30:]]
    )
    said = command("init", "data", "--model", checkpoint("nllb"))
    assert "lacks 'cni'" in said.err
    recipe = load_recipe("recipe.yaml")
    assert "cni" in recipe.model.new_languages and facts_of(recipe).resolve(recipe).training["synthetic_start_step"] > 0
    assert "are <unk>" not in command("inspect", "recipe.yaml", "--json").err


def test_trimming_is_suggested_and_written_only_on_request(files, checkpoint, command, timed_as):
    timed_as(step=1)
    arguments = ["init", files, "--model", checkpoint("nllb")]
    assert "--trim would" in command(*arguments).out
    assert "--trim would" not in command(*arguments, "--trim", "--output", "small.yaml").out
    assert [load_recipe(name).model.trim_vocabulary for name in ("recipe.yaml", "small.yaml")] == [False, True]


def test_a_folder_that_is_named_like_a_language_may_follow_retain(files, checkpoint, command, timed_as):
    timed_as(step=1)
    shutil.copytree(files, "raw")
    command("init", "--model", checkpoint("nllb"), "--retain", "it", "raw")
    assert load_recipe("recipe.yaml").data.retain == ["it"]


def test_a_mistake_writes_nothing(files, checkpoint, command, tmp_path):
    (tmp_path / "mine.yaml").write_text("mine")
    for arguments, cause in [
        (["--output", "mine.yaml"], "never overwrites"),
        (["--output", "mine.yaml/below.yaml"], "not a folder"),
        (["--retain", "it"], "Add --model"),
        (["--trim"], "Add --model"),
        (["--from-scratch", "--model", "t5"], "Leave out either"),
        (["--model", checkpoint("nllb"), "--retain", "de"], "training data has too"),
        (["--model", checkpoint("nllb"), "--retain", "xx"], "can't write"),
    ]:
        assert cause in command("init", files, *arguments, expect=2).err
    assert (tmp_path / "mine.yaml").read_text() == "mine"
    assert {path.name for path in tmp_path.iterdir()} == {"mine.yaml", files.name}


@pytest.mark.parametrize(
    ("model", "gigabytes", "takes_lora"),
    [
        *[("nllb-600m", gigabytes, gigabytes == 8) for gigabytes in (8, 16, 24, 80)],
        *[("nllb-3.3b", gigabytes, True) for gigabytes in (24, 80)],
        *[("nllb-3.3b", gigabytes, None) for gigabytes in (8,)],
    ],
)
def test_the_choices_fit_each_card_or_the_model_is_refused(model, gigabytes, takes_lora):
    size = ModelSize.of(AutoConfig.for_model("m2m_100", **SHAPES[model]))
    machine = MachineFacts("cuda", int(0.95 * gigabytes * GIGABYTE), "bf16")
    facts = Facts(ModelFacts(size, True, 0.1, True), DataFacts(100_000, 30, 4, 2), machine)
    recipe = facts.resolve(parse_recipe({"model": {"name_or_path": model}, "training": {"method": "auto"}}, "test"))
    if takes_lora is None:
        with pytest.raises(UsageError, match="Even with LoRA"):
            dry_run.refuse_too_large(size, machine, given_settings(recipe))
    else:
        dry_run.refuse_too_large(size, machine, given_settings(recipe))
        training = recipe.training
        assert bool(recipe.model.lora) == takes_lora and training["bf16"]
        assert training["max_tokens_per_batch"] * training.get("gradient_accumulation_steps", 1) == 4000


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


def test_inspect_forecasts_the_run_and_changes_nothing(recipe, command, tmp_path):
    mine = "training.extra_losses={mine: {function: 'not_a_module:loss', weight: 1}}"
    out = command("inspect", recipe, "training.max_steps=600", "training.max_tokens_per_batch=null", mine).out
    assert "600 steps see the data 30.0 times" in out and "extra_losses is not counted" in out
    assert [path.name for path in tmp_path.iterdir()] == ["tiny.yaml"]


def test_inspect_loads_no_model_that_would_not_fit(recipe, checkpoint, command, monkeypatch):
    monkeypatch.setattr(dry_run, "machine_facts", lambda _: MachineFacts("cpu", 1000, None))
    assert "No estimate" in command("inspect", recipe, f"model.name_or_path={checkpoint('nllb')}").out


@pytest.mark.parametrize("is_fast", [False, True])
def test_bf16_on_a_processor_without_it_is_warned_of(is_fast, monkeypatch, caplog):
    monkeypatch.setattr(training_args, "has_fast_bf16", lambda _: is_fast)
    with caplog.at_level(logging.WARNING):
        ZeroShotTrainingArguments("unused", bf16=True, use_cpu=True)
    assert ("no bf16 instructions" in caplog.text) != is_fast


def test_the_default_encoder_is_chosen_only_if_it_knows_the_languages(
    files, checkpoint, command, monkeypatch, timed_as
):
    timed_as(step=0.1)
    encoder = shutil.copytree(checkpoint("xlm-roberta"), files.parent / "encoder")
    monkeypatch.setattr("hf_zeroshot.runs.init.DEFAULT_ENCODER", str(encoder))
    for number, (known, flags, said) in enumerate(
        [
            ("en, de", [], "does not know fr"),
            ("en, de, fr", ["--from-scratch"], "trains from nothing, as asked"),
            ("en, de, fr", ["--trim"], "downloads 470 MB"),
        ]
    ):
        (encoder / "README.md").write_text(f"---\nlanguage: [{known}]\n---\n")
        assert said in command("init", files, *flags, "--output", f"{number}.yaml").err
        assert load_recipe(f"{number}.yaml").model.name_or_path == (str(encoder) if "MB" in said else None)


@pytest.mark.usefixtures("brief_output")
def test_an_encoders_run_uses_monolingual_text_scores_what_it_reads_and_can_be_updated(
    files, corpus, checkpoint, command, tmp_path, timed_as
):
    timed_as(step=1)
    shutil.copy(corpus / "train.en-it.it", files / "mono.qaa")
    (files / "test.it").rename(files / "test.qaa")
    (files / "test.nl").write_text("\n".join(sentences("nl", "test", 2)))
    command("init", files, "--model", checkpoint("xlm-roberta"), "--minutes", 0.1)
    assert [list(entry.files) for entry in load_recipe("recipe.yaml").data.monolingual] == [["qaa"]]
    small = "model.config={d_model: 16, decoder_layers: 1, decoder_attention_heads: 2, decoder_ffn_dim: 32}"
    inspected = json.loads(command("inspect", "recipe.yaml", "--json").out)
    assert {"unseen_source", "monolingual"} <= {row["kind"] for row in inspected}
    tested = {(row["source"], row["target"]) for row in inspected if row["split"] == "test"}
    assert {("nl", "de"), ("de", "qaa")} <= tested and ("de", "nl") not in tested
    few = ["data.zero_shot_directions=[de-qaa, de-fr]", "data.test.0.directions=[nl-de, de-qaa, de-fr]"]
    command("train", "recipe.yaml", *BRIEF, *few, small)
    assert {"unseen_source", "monolingual"} <= results_of("runs/recipe")["summary"].keys()

    for language in ("de", "fr"):
        english, other = (lines_of(corpus / f"train.en-{language}.{side}") for side in ("en", language))
        new = (sentences(code, f"new {language}", 40) for code in ("en", language))
        write_pairs(
            tmp_path / "next", language, *(old + added for old, added in zip((english, other), new, strict=True))
        )
    assert "Wrote recipe-2.yaml" in command("init", "next", "--model", "runs/recipe", "--minutes", 0.1).out
    command("train", "recipe-2.yaml", *BRIEF)
    results = results_of("runs/recipe-2")
    assert len({row["test_set"] for row in results["directions"]}) > 1 and results["baseline"]


def test_the_first_epoch_of_an_encoder_is_timed_apart(recipe, checkpoint):
    loaded = load_recipe(recipe, [*fine_tuning(checkpoint("bert")), "model.config={d_model: 16}"])
    loaded = with_values(loaded, {"model.freeze_encoder": 1, "training.alignment_start_step": 2})
    timed = dry_run.time_stages(loaded, TrainingData(loaded))
    assert min(timed.step, timed.aligned_step, timed.search) > 0
    assert timed.steps(loaded) == 4 and timed.rows_per_step * timed.steps_per_epoch == pytest.approx(160)
