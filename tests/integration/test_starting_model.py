"""What a run makes of a checkpoint's vocabulary and precision."""

import shutil

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoTokenizer

from hf_zeroshot.data.training_data import TrainingData
from hf_zeroshot.decoding.model_engine import ModelEngine
from hf_zeroshot.decoding.text_translator import TextTranslator
from hf_zeroshot.models.families import detect_family
from hf_zeroshot.models.saving import cast_for_saving
from hf_zeroshot.recipe.files import load_recipe, parse_recipe
from hf_zeroshot.runs.arguments import training_arguments
from hf_zeroshot.runs.starting_model import fit_new_characters, starting_family, starting_model
from hf_zeroshot.runs.train import TrainingJob
from hf_zeroshot.synthetic.teachers import EngineGenerator
from tests.recipes import lines_of, tiny_recipe, write_recipe
from tests.synthetic_runs import backwards, first_synthetic_batches
from tests.tiny_models import load


@pytest.fixture
def accented(tmp_path, corpus):
    """Makes a recipe for a checkpoint, on German with an Ö, which its tokenizer lacks."""
    shutil.copytree(corpus, tmp_path / "data")
    german = tmp_path / "data" / "train.en-de.de"
    german.write_text("".join(f"{line} Öko\n" for line in lines_of(german)), encoding="utf-8")

    def make(folder, **model):
        keys = tiny_recipe(tmp_path / "data", tmp_path / "run") | {"model": {"name_or_path": str(folder), **model}}
        keys["data"] |= {"test": [], "validation": []}
        return write_recipe(tmp_path / "recipe.yaml", keys)

    return make


@pytest.mark.parametrize("name", ["nllb", "m2m100"])
def test_a_run_adds_missing_letters_trims_and_resumes(name, accented, checkpoint, command, tmp_path):
    path = accented(checkpoint(name), trim_vocabulary=True, freeze_embeddings=True)
    settings = ["training.max_steps=2", "training.save_steps=1", "training.eval_strategy=no"]
    command("train", path, *settings)
    resumed = [f"training.resume_from_checkpoint={tmp_path}/run/checkpoint-1", f"training.output_dir={tmp_path}/again"]
    command("train", path, *settings, *resumed)
    (model, tokenizer), (again, _) = load(tmp_path / "run"), load(tmp_path / "again")
    assert tokenizer.decode(tokenizer("Öko")["input_ids"], skip_special_tokens=True).endswith("Öko")
    torch.testing.assert_close(model.state_dict(), again.state_dict())
    family, letter = detect_family(again.config, tokenizer), tokenizer.convert_tokens_to_ids("Ö")
    assert family.foreign_tokens("fr", []) == (letter,)
    assert family.foreign_tokens("deu", []) == family.foreign_tokens("fr", [letter]) == ()

    recipe = load_recipe(path, [])
    start = starting_model(recipe, TrainingData(recipe), None)
    assert starting_family(recipe, TrainingData(recipe)).vocabulary_size == model.config.vocab_size
    changed = (start.model.get_input_embeddings().weight != model.get_input_embeddings().weight).any(1)
    assert changed.nonzero().flatten().tolist() == start.new_rows == [tokenizer.convert_tokens_to_ids("Ö")]


def test_t5_small_tells_its_new_letters_apart_before_training(real_data, tmp_path):
    stem = real_data / "tatoeba" / "eng-fra" / "tatoeba-test-v2021-08-07"
    keys = {
        "model": {"name_or_path": "google-t5/t5-small"},
        "data": {"train": [{"files": {"en": f"{stem}.eng", "fr": f"{stem}.fra"}, "lines": "::4"}]},
        "training": {"output_dir": str(tmp_path)},
    }
    recipe = parse_recipe(keys, "the test's recipe")
    job = TrainingJob(recipe, training_arguments(recipe))
    translator = TextTranslator(ModelEngine(job.model, job.family))
    outputs = translator.translate_checked(["Are you sure?", "At the end of the year, he left."], "en", "fr", beams=1)
    assert [output.text.split()[0] for output in outputs] == ["Êtes-vous", "À"]
    english = [line for line in lines_of(stem.with_name(f"{stem.name}.eng"))[::300] if len(line) < 60]
    # Romanian has none of the new letters.
    outputs = translator.translate_checked(english, "en", "ro", beams=1, retries=False)
    assert sum(not set("ÀÇÊëïœ").isdisjoint(output.text) for output in outputs) <= 1


@pytest.mark.parametrize("name", ["nllb", "m2m100", "marian", "t5"])
def test_fitting_new_letters_changes_only_their_rows(name, accented, checkpoint, tmp_path):
    german = tmp_path / "data" / "train.en-de.de"
    german.write_text("".join(f"{'Äh ' * (n % 2)}{line}\n" for n, line in enumerate(lines_of(german))), "utf-8")
    recipe = load_recipe(accented(checkpoint(name)), [])
    data = TrainingData(recipe)
    start = starting_model(recipe, data, None)
    before = start.model.get_output_embeddings().weight.clone()
    fit_new_characters(start, data.pairs)
    changed = (start.model.get_output_embeddings().weight != before).any(1)
    assert changed.nonzero().flatten().tolist() == start.new_rows and len(start.new_rows) == 2


@pytest.mark.parametrize(("name", "settings"), [("marian", {}), ("nllb", {"lora": {"r": 2}})])
def test_a_retained_language_is_never_taught_new_letters(name, settings, accented, checkpoint, monkeypatch):
    never_written = []

    def generate(generator, *call):
        never_written.append(set(generator.engine.generation_config.suppress_tokens))
        return backwards(generator, *call)

    monkeypatch.setattr(EngineGenerator, "generate", generate)
    recipe = accented(checkpoint(name), **settings)
    trainer, seen = first_synthetic_batches(recipe, "data.retain=[it]", "training.retention_ratio=3")
    tokenizer = trainer.data_module.family.tokenizer
    assert never_written[0] == {tokenizer.convert_tokens_to_ids("Ö"), tokenizer.unk_token_id}
    assert seen and all(loss.isfinite() for _, loss in seen) and not trainer.model.generation_config.suppress_tokens


def test_a_run_that_began_without_a_letter_resumes_without_it(accented, checkpoint):
    recipe = load_recipe(accented(checkpoint("t5")), [])
    start = starting_model(recipe, TrainingData(recipe), checkpoint("t5"))
    assert not start.new_rows
    assert start.family.tokenizer.get_vocab() == AutoTokenizer.from_pretrained(checkpoint("t5")).get_vocab()


@pytest.mark.parametrize("name", ["nllb", "marian", "t5", "gemma2"])
def test_a_model_cast_for_saving_computes_what_it_will_after_loading(name, checkpoint, tmp_path):
    model, tokenizer = load(checkpoint(name))
    cast_for_saving(model, torch.bfloat16)
    model.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    assert {weight.dtype for weight in load_file(tmp_path / "model.safetensors").values()} == {torch.bfloat16}
    ids = torch.arange(20, 30).unsqueeze(0)
    torch.testing.assert_close(model(ids, labels=ids).logits, load(tmp_path)[0](ids, labels=ids).logits)
