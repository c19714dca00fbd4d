from typing import Any, Literal, get_args, get_origin, get_type_hints

import pytest
from transformers.training_args import OptimizerNames

from hf_zeroshot.common.directions import direction_kind, pivot_route
from hf_zeroshot.common.errors import UsageError
from hf_zeroshot.recipe.files import dump_recipe, load_recipe
from hf_zeroshot.recipe.schema import training_settings, training_types, weight_settings
from hf_zeroshot.runs.arguments import given_settings, training_arguments
from hf_zeroshot.training_args import ZeroShotTrainingArguments
from tests.recipes import ROOT


@pytest.fixture
def load(tmp_path):
    def from_text(text, *overrides):
        (tmp_path / "mine.yaml").write_bytes(text.encode())
        return load_recipe(tmp_path / "mine.yaml", overrides)

    return from_text


def test_extends_merges_mappings_and_overrides_reach_into_lists(load, tmp_path):
    (tmp_path / "base.yaml").write_text(
        "name: base\ntraining: {seed: 1, max_steps: 5}\ndata: {train: [{table: a.tsv}]}"
    )
    recipe = load("extends: base.yaml\ntraining: {seed: 2}", "data.train.0.lines=0:30", "model.config.dropout=3e-1")
    assert (recipe.name, recipe.training, recipe.model.config) == (
        "mine",
        {"seed": 2, "max_steps": 5},
        {"dropout": 0.3},
    )
    assert recipe.data.train[0].line_slice == slice(0, 30)


def test_choices_may_have_capitals_and_numbers_may_be_quoted(load):
    typed = load("model: {architecture: mBART, config: {d_model: '64', dropout: '0.1', activation_function: relu}}")
    assert typed == load("model: {architecture: mbart, config: {d_model: 64, dropout: 0.1, activation_function: relu}}")
    assert given_settings(load("training: {method: Auto}"))["training.method"] == "auto"


def test_false_or_null_switches_a_limit_or_a_split_off(load):
    data = load("data: {filters: {max_tokens: false, max_length_ratio: false}, test: null}").data
    assert (data.filters.max_tokens, data.filters.max_length_ratio, data.test) == (None, None, [])


def test_a_recipe_as_people_type_it_survives_a_round_trip_without_its_token(load):
    recipe = load(
        "\ufeffdata:\r\n  train:\r\n  - files: {EN: a, no: b}\r\n    directions: [[no, en], en-no]\r\n"
        "training: {save_strategy: no, hub_token: hf_secret}\r\n"
    )
    assert recipe.data.train[0].files == {"en": "a", "no": "b"} and recipe.data.train[0].directions == [
        ("no", "en"),
        ("en", "no"),
    ]
    again = load(dump_recipe(recipe))
    assert again.data == recipe.data and again.training == {"save_strategy": "no"}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("modle: {}", "unknown key 'modle'. Did you mean 'model'"),
        ("data: {train: [{file: {}}]}", r"data\.train\.0: unknown key 'file'. Did you mean 'files'"),
        ("data: {train: [{files: {german: a}}]}", "'german' is not a language code"),
        ("data: {train: [{table: a, dataset: b}]}", "exactly one of"),
        ("data: {train: [{table: a, lines: '::0'}]}", "not a forward slice"),
        ("data: {test: [{table: a, name: ../out}]}", r"data\.test\.0\.name"),
        ("data: {}\ndata: {}", "duplicate key"),
        ("extends: mine.yaml", "extends itself"),
        ("extends: absent.yaml", r"absent\.yaml is not a file"),
        ("format: 4", "newer hf-zeroshot"),
        ("data: [a]\nformat: 1", "data"),
        ("a: &a [*a]", "fewer YAML aliases"),
        (
            "a0: &a0 {x: 1}\n" + "".join(f"a{n + 1}: &a{n + 1} {{<<: [*a{n}, *a{n}]}}\n" for n in range(40)),
            "fewer YAML",
        ),
        ("model: {prompt: {{source}}}", "braces in quotes"),
        ("training: {seed: 0x_}", "not valid YAML"),
        ("- a list", "not a recipe"),
        ("#" * 1_000_001, "larger than a recipe may be"),
        (
            "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40)),
            "fewer YAML aliases",
        ),
    ],
    ids=lambda value: value[:30],
)
def test_mistakes_name_the_cause(load, text, message):
    with pytest.raises(UsageError, match=message):
        load(text)


@pytest.mark.parametrize(
    "text",
    ["2024_01", "2024-13-45", "2024-01-05", "007", "1.10", "1e3", "0x1F", "0x_", "true", "True", ".inf", "+1", "="],
)
def test_text_stays_as_typed_in_a_file_an_override_and_the_saved_copy(load, text):
    written = load(
        f"name: {text}\nmodel: {{name_or_path: {text}}}\ntraining: {{output_dir: {text}}}\n"
        f"data: {{train: [{{files: {{en: {text}}}}}, {{table: a, sheet: {text}, columns: {{en: {text}}}}}]}}"
    )
    keys = ("name", "model.name_or_path", "training.output_dir")
    keys += ("data.train.0.files.en", "data.train.1.sheet", "data.train.1.columns.en")
    overridden = load("data: {train: [{files: {en: a}}, {table: a}]}", *(f"{key}={text}" for key in keys))
    for recipe in (written, overridden, load(dump_recipe(written))):
        lines, table = recipe.data.train
        assert {recipe.name, recipe.model.name_or_path, recipe.training["output_dir"]} == {text}
        assert {lines.files["en"], table.sheet, table.columns["en"]} == {text}


def test_what_aliases_and_merge_keys_share_stays_text_and_is_overridden_in_one_place(load):
    entries = "[&a {table: 2024_01, columns: {en: a}}, *a, {<<: *a, sheet: 1.10}, {<<: [*a], table: 007}]"
    train = load(f"data: {{train: {entries}}}", "data.train.0.columns.en=b").data.train
    assert [entry.table for entry in train] == ["2024_01"] * 3 + ["007"] and train[2].sheet == "1.10"
    assert [entry.columns["en"] for entry in train] == ["b", "a", "a", "a"]


def test_an_override_of_text_is_not_yaml_unless_quoted_or_null(load):
    for text in ("run #2", "a: b", "[draft]", "{x}", "*", "@home", "it's"):
        assert load("{}", f"training.output_dir={text}").training == {"output_dir": text}
    recipe = load("model: {name_or_path: a}", "name='null'", "model.name_or_path=null", "training.max_steps=1_000")
    assert (recipe.name, recipe.model.name_or_path, recipe.training) == ("null", None, {"max_steps": 1000})


@pytest.mark.parametrize(
    "setting",
    [
        *("learning_rate=-1", "learning_rate=.nan", "learning_rate=true", "weight_decay=-0.1", "adam_beta2=1"),
        *("adam_epsilon=-1", "label_smoothing_factor=1.5", "seed=-1", "seed=4294967296", "warmup_steps=-5"),
        *("max_steps=0", "max_steps=-5", "num_train_epochs=0", "per_device_eval_batch_size=0", "save_total_limit=-1"),
        *("gradient_accumulation_steps=-2", "dataloader_num_workers=-1", "save_steps=-1"),
        *("log_level=loud", "report_to=nowhere", "lr_scheduler_kwargs={cycles: 2}", "lr_scheduler_kwargs=3"),
        *("optim=adamw_bnb_8bit", "zero_shot_directions=3"),
        *("predict_with_generate=true", "dataloader_num_workers=4", "hub_strategy=end", "method=best"),
    ],
)
def test_a_bad_training_value_is_refused_by_name(load, setting):
    key = setting.partition("=")[0]
    recipe = load("training: {lr_scheduler_type: cosine}", f"training.{setting}")
    with pytest.raises(UsageError, match=f"training.{key}"):
        training_arguments(recipe)


def test_training_values_at_their_limits_are_kept(load):
    recipe = load("training: {learning_rate: 0, max_steps: -1, save_steps: 0.5, warmup_steps: 1, adam_beta2: '0.98'}")
    assert training_settings(recipe) == recipe.training | {"adam_beta2": 0.98}


def test_routes_follow_the_shortest_chain_of_trained_directions():
    links = [("nl", "de"), ("de", "en"), ("en", "it"), ("it", "ro")]
    trained = links + [link[::-1] for link in links]
    assert pivot_route(("nl", "ro"), trained) == ["de", "en", "it"]
    assert pivot_route(("de", "it"), [*trained, ("de", "ar"), ("ar", "it")]) == ["en"]
    assert pivot_route(("ro", "nl"), links) is None
    assert [direction_kind(d, trained) for d in (("nl", "de"), ("nl", "it"), ("nl", "ja"))] == [
        "supervised",
        "zero_shot",
        "retained",
    ]


OLD_RUN = ROOT / "tests/released/0.2-stopped"


def test_a_recipe_that_a_release_stored_keeps_its_defaults_even_if_edited_or_extended(load):
    stored = (OLD_RUN / "run/recipe.yaml").read_text()
    edited = stored.replace("  workers: null\n", "").replace("training: {", "training: {do_train: true, ")
    for recipe in (
        load(stored),
        load(edited),
        load(f"extends: {OLD_RUN}/run/recipe.yaml"),
        load(dump_recipe(load(stored))),
    ):
        assert recipe.format == 3 and recipe.training["synthetic_refresh_steps"] == 100
        assert not (recipe.data.filters.repair or recipe.data.train[0].verify or "do_train" in recipe.training)
        assert recipe.training["teacher_average_steps"] == 4 and not recipe.data.stable_splits


def test_a_hand_written_recipe_gets_todays_defaults():
    for path in (OLD_RUN / "mine.yaml", ROOT / "recipes/opus7/ot_at.yaml", ROOT / "recipes/finetune/nllb.yaml"):
        assert load_recipe(path).data.filters.repair


def test_only_the_settings_that_decide_the_weights_are_listed(load):
    plain = weight_settings(load("training: {seed: 1}"))
    harmless = ["name=b", "training.output_dir=c", "training.save_steps=3", "decoding.beams=2", "data.workers=2"]
    assert weight_settings(load("training: {seed: 1}", *harmless)) == plain and plain["training.seed"] == 1
    assert "training.save_steps" in weight_settings(load("training: {average_checkpoints: 2}", *harmless))


def test_an_encoder_keeps_what_was_stated_apart_from_what_was_not(load):
    new = load("model: {architecture: mbart}")
    assert new.model.vocab_size == 32000 and "model.vocab_size" not in given_settings(new)
    for stated, read in (("true", True), ("false", False), ("1", 1), ("null", None)):
        model = load(dump_recipe(load("model: {name_or_path: a}", f"model.freeze_encoder={stated}"))).model
        assert model.freeze_encoder is read and model.vocab_size is None
    assert load("format: 2\nmodel: {name_or_path: a, vocab_size: 32000}").model.vocab_size is None


def test_the_keys_that_are_read_from_source_are_those_of_the_arguments():
    # Not the types of the fields, which any HfArgumentParser changes for good.
    declared, real = training_types(), get_type_hints(ZeroShotTrainingArguments)
    assert declared.keys() == ZeroShotTrainingArguments.__dataclass_fields__.keys()
    assert set(get_args(declared["optim"])) == {name.value for name in OptimizerNames}
    plain = {key: kind for key, kind in declared.items() if kind is not Any and get_origin(kind) is not Literal}
    assert len(plain) > 100 and all(real[key] in (kind, kind | None) for key, kind in plain.items())


def test_what_training_lists_is_also_scored(load):
    data = load("training: {retain: [it], zero_shot_directions: [[de, fr]]}").data
    assert (data.retain, data.zero_shot_directions) == (["it"], [("de", "fr")])
