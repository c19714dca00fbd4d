"""One recipe of each kind runs for a few steps, and the others are checked up to their training arguments."""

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
SHORT = [
    "training.max_steps=2",
    "training.alignment_start_step=1",
    "training.synthetic_start_step=1",
    "training.synthetic_refresh_steps=1",
    "training.gradient_accumulation_steps=1",
    "training.max_tokens_per_batch=200",
    "training.logging_steps=1",
    "training.eval_strategy=no",
    "decoding.beams=1",
    "evaluation.representation_sentences=0",
]
SMALL = [
    "model.vocab_size=300",
    "model.config={d_model: 16, encoder_layers: 1, decoder_layers: 1, max_position_embeddings: 24}",
]
# How many directions of each kind the results must hold.
KINDS = {
    "iwslt17": (8, 12),
    "iwslt_b": (8, 12),
    "pc6": (10, 20),
    "opus7": (12, 30),
    "multi30k": (6, 6),
    "finetune": (4, 2),
    "godot": (6, 6),
    "tatoeba": (8, 12),
}


TRAINED = [
    *("multi30k/ot_at.yaml", "multi30k/best.yaml", "godot/best.yaml", "tatoeba/zs.yaml", "finetune/nllb.yaml"),
    *("iwslt_b/ot_at.yaml", "pc6/ot_at.yaml", "opus7/ot_at.yaml"),
]


@pytest.mark.parametrize("name", RECIPES)
def test_the_recipe_is_valid_and_reaches_its_terms(name):
    path = ROOT / "recipes" / name
    recipe = load_recipe(path)
    training = training_settings(recipe)
    assert recipe.data.train and (path.parent / "README.md").is_file()
    assert training.get("alignment_start_step", 0) < training.get("max_steps", 1)
    training_arguments(with_values(recipe, {"training.bf16": None, "training.fp16": None}))


def test_a_shortened_run_that_would_never_reach_its_terms_is_refused_with_the_fix(command, tmp_path):
    (tmp_path / "data").mkdir()
    settings = [f"data.root={layouts.write_multi30k(tmp_path / 'data')}", f"training.output_dir={tmp_path}/run", *SMALL]
    said = command("train", ROOT / "recipes/multi30k/ot_at.yaml", *settings, "training.max_steps=60", expect=2).err
    assert "training.alignment_start_step=30" in said and not (tmp_path / "run").exists()


@pytest.mark.parametrize("name", TRAINED)
def test_the_recipe_runs(name, checkpoint, corpus, command, tmp_path):
    path, data = ROOT / "recipes" / name, tmp_path / "data"
    group = path.parent.name
    data.mkdir()
    if group == "finetune":
        root, model = corpus, [f"model.name_or_path={checkpoint(path.stem)}", "data.test.0.lines=:2"]
    else:
        write = {
            "iwslt17": layouts.write_iwslt,
            "iwslt_b": layouts.write_iwslt,
            "pc6": layouts.write_pc6,
            "opus7": layouts.write_opus,
            "multi30k": layouts.write_multi30k,
            "godot": layouts.write_godot,
            "tatoeba": layouts.write_tatoeba,
        }
        root, model = write[group](data), SMALL
    if group == "godot":
        model = model + [f"data.train.{n}.holdout.{split}=3" for n in range(3) for split in ("validation", "test")]
    command("train", path, f"data.root={root}", f"training.output_dir={tmp_path}/run", *SHORT, *model)

    rows = results_of(tmp_path / "run")["directions"]
    assert tuple(sum(row["kind"] == kind for row in rows) for kind in ("supervised", "zero_shot")) == KINDS[group]
    weighted = [key for key, value in load_recipe(path).training.items() if key.endswith("_weight") and value]
    assert history_of(tmp_path / "run")[1].keys() >= {key.replace("_weight", "_loss") for key in weighted}
    if group == "iwslt_b":
        assert ["de", "en", "it"] in [row["via"] for row in rows]
