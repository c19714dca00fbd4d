"""One recipe of each kind runs for a few steps. Of the others, the data and the training arguments are checked."""

import json
import re

import pytest

from hf_zeroshot.recipe.files import load_recipe, with_values
from hf_zeroshot.recipe.schema import training_settings
from hf_zeroshot.runs.arguments import training_arguments
from tests import layouts
from tests.recipes import ROOT, history_of, results_of

RECIPES = sorted(
    str(path.relative_to(ROOT / "recipes"))
    for path in (ROOT / "recipes").glob("*/*.yaml")
    if path.parent.name not in ("accelerate", "decoder_only") and path.name != "base.yaml"
)
INSPECTED = ["multi30k/best", "godot/best", "tatoeba/zs", "iwslt_b/ot_at", "pc6/ot_at", "opus7/ot_at"]
SHORT = [
    "training.max_steps=2",
    "training.alignment_start_step=1",
    "training.synthetic_start_step=1",
    "training.synthetic_refresh_steps=1",
    "training.gradient_accumulation_steps=1",
    "training.max_tokens_per_batch=200",
    "training.logging_steps=1",
    "training.eval_strategy=no",
    "data.validation=null",
    "decoding.beams=1",
    "evaluation.representation_sentences=0",
]
SMALL = [
    "model.vocab_size=300",
    "model.config={d_model: 16, encoder_layers: 1, decoder_layers: 1, max_position_embeddings: 24}",
]
# How to write each corpus's layout, and how many supervised and zero-shot directions its test data has.
CORPORA = {
    "iwslt_b": (layouts.write_iwslt, 8, 12),
    "pc6": (layouts.write_pc6, 10, 20),
    "opus7": (layouts.write_opus, 12, 30),
    "multi30k": (layouts.write_multi30k, 6, 6),
    "godot": (layouts.write_godot, 6, 6),
    "tatoeba": (layouts.write_tatoeba, 8, 12),
}


def small_run(group, tmp_path):
    (tmp_path / "data").mkdir()
    settings = [f"data.root={CORPORA[group][0](tmp_path / 'data')}", f"training.output_dir={tmp_path}/run", *SMALL]
    if group == "godot":
        settings += [f"data.train.{n}.holdout.{split}=3" for n in range(3) for split in ("validation", "test")]
    return settings


def counted_kinds(rows):
    return tuple(sum(row["kind"] == kind for row in rows) for kind in ("supervised", "zero_shot"))


@pytest.mark.parametrize("name", RECIPES)
def test_the_recipe_is_valid_and_reaches_its_terms(name):
    path = ROOT / "recipes" / name
    recipe = load_recipe(path)
    training = training_settings(recipe)
    assert recipe.data.train and (path.parent / "README.md").is_file()
    assert training.get("alignment_start_step", 0) < training.get("max_steps", 1)
    training_arguments(with_values(recipe, {"training.bf16": None, "training.fp16": None}))


def test_a_shortened_run_that_would_never_reach_its_terms_is_refused_with_a_fix_that_works(command, tmp_path):
    settings = ["train", ROOT / "recipes/multi30k/ot_at.yaml", *small_run("multi30k", tmp_path), *SHORT]
    settings += ["training.alignment_start_step=2500", "training.synthetic_start_step=null"]
    settings += ["data.test.0.directions=[en-de, de-fr]", "data.zero_shot_directions=[de-fr]"]
    said = command(*settings, expect=2).err
    assert not (tmp_path / "run").exists()
    command(*settings, *re.findall(r"training\.\w+=\d+", said))
    assert history_of(tmp_path / "run")[1].keys() >= {"ot_loss", "agreement_loss"}
    assert counted_kinds(results_of(tmp_path / "run")["directions"]) == (1, 1)


@pytest.mark.parametrize("name", INSPECTED)
def test_the_recipe_finds_its_corpus(name, command, tmp_path):
    group = name.partition("/")[0]
    rows = json.loads(command("inspect", ROOT / f"recipes/{name}.yaml", *small_run(group, tmp_path), "--json").out)
    assert counted_kinds([row for row in rows if row["split"] == "test"]) == CORPORA[group][1:]


def test_a_chain_of_languages_is_pivoted_along(command, tmp_path):
    ends = {code: f"IWSLT17.TED.tst2010.nl-ro.{code}.xml" for code in ("nl", "ro")}
    settings = [*small_run("iwslt_b", tmp_path), *SHORT, f"data.test={[{'files': ends}]}"]
    command("train", ROOT / "recipes/iwslt_b/ot_at.yaml", *settings)
    assert ["de", "en", "it"] in [row["via"] for row in results_of(tmp_path / "run")["directions"]]


def test_fine_tuning_scores_what_training_retains(checkpoint, corpus, command, tmp_path):
    settings = [f"model.name_or_path={checkpoint('nllb')}", f"data.root={corpus}", "data.test.0.lines=:1"]
    settings += ["data.test.0.directions=[en-de, de-fr]", "data.zero_shot_directions=[de-fr]"]
    settings += ["training.retain=[it]", "evaluation.baseline=false", f"training.output_dir={tmp_path}/run"]
    command("train", ROOT / "recipes/finetune/nllb.yaml", *SHORT, *settings)
    results = results_of(tmp_path / "run")
    assert counted_kinds(results["directions"]) == (1, 1)
    assert "retained" in results["summary"].keys() & results["baseline"]["summary"].keys()
