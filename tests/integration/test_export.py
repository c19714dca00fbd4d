from functools import partial

import ctranslate2
import pytest
import torch

from hf_zeroshot import Translator
from hf_zeroshot.common.errors import UsageError
from hf_zeroshot.models.families import detect_family
from hf_zeroshot.models.loading import load_config
from hf_zeroshot.models.metadata import ModelMetadata
from hf_zeroshot.shipping.export import export_model
from tests.recipes import fine_tuning, lines_of, results_of, weights, write_recipe
from tests.tiny_models import load


def on_encoder(checkpoint):
    """Gives an encoder a new decoder, whose large random weights make it write varied text."""
    model = f"{{name_or_path: {checkpoint('xlm-roberta')}, vocab_size: 260}}"
    decoder = "model.config={d_model: 16, decoder_attention_heads: 2, init_std: 0.5}"
    return [f"model={model}", decoder, "training.max_steps=1"]


@pytest.mark.parametrize("name", ["encoder", "new mbart", "target tag", "added language"])
def test_ctranslate2_gives_the_same_greedy_output(name, checkpoint, corpus, recipe, command, tmp_path):
    settings = {
        "new mbart": lambda: ["model.architecture=mbart", "model.config.init_std=0.5"],
        "target tag": lambda: ["model.encoder_tag=target", "model.config.init_std=0.5"],
        "encoder": lambda: on_encoder(checkpoint),
        "added language": lambda: [
            *fine_tuning(checkpoint("marian")),
            "model.new_languages={cni: {like: de}}",
            "data.train.0.files={en: train.en-de.en, cni: train.en-de.de}",
        ],
    }
    command("train", recipe, "training.max_steps=1", *settings[name]())
    model = tmp_path / "run"
    command("export", model, tmp_path / "ct2", "--format", "ctranslate2")
    request = lines_of(corpus / "test.fr"), "fr", "cni" if name == "added language" else "de"
    expected = Translator(model).translate(*request, max_length=10)
    assert any(expected) and Translator(tmp_path / "ct2").translate(*request, max_length=10) == expected


def test_trimmed_exports_agree_on_the_recipes_languages_and_refuse_the_rest(checkpoint, corpus, command, tmp_path):
    keys = {"data": {"root": str(corpus), "train": [{"files": {"en": "train.en-de.en", "de": "train.en-de.de"}}]}}
    recipe, lines, outputs = write_recipe(tmp_path / "de.yaml", keys), lines_of(corpus / "test.en")[:3], []
    for name in ("ctranslate2", "pipeline"):
        command("export", checkpoint("nllb"), tmp_path / name, "--format", name, "--trim", recipe)
        assert load_config(tmp_path / name).vocab_size < load_config(checkpoint("nllb")).vocab_size
        translator = Translator(tmp_path / name)
        outputs.append(translator.translate(lines, "en", "de", max_length=6))
        with pytest.raises(UsageError, match="'fr'"):
            translator.translate(lines, "en", "fr")
    assert any(outputs[0]) and outputs[0] == outputs[1]


def test_trimming_the_pivot_away_drops_the_routes_through_it(checkpoint, corpus, command, tmp_path):
    model, tokenizer = load(checkpoint("nllb"))
    family = detect_family(model.config, tokenizer).with_directions([("de", "en"), ("en", "fr")])
    family.with_metadata(routes={("de", "fr"): ("en",), ("fr", "de"): ()}).metadata.write(model.config)
    model.save_pretrained(tmp_path / "model")
    tokenizer.save_pretrained(tmp_path / "model")
    keys = {"data": {"root": str(corpus), "train": [{"files": {"de": "test.de", "fr": "test.fr"}}]}}
    recipe = write_recipe(tmp_path / "two.yaml", keys)
    command("export", tmp_path / "model", tmp_path / "small", "--format", "ctranslate2", "--trim", recipe)
    assert ModelMetadata.read(load_config(tmp_path / "small")).routes == {("fr", "de"): ()}
    assert Translator(tmp_path / "small").translate(lines_of(corpus / "test.de")[:1], "de", "fr", max_length=6)


def test_an_export_leaves_torch_its_threads(trained, command, tmp_path, request):
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(2)
    command("export", trained, tmp_path / "ct2", "--format", "ctranslate2")
    Translator(tmp_path / "ct2").translate(["a"], "qab", "qaa")
    assert torch.get_num_threads() == 2


def test_an_int8_export_translates_and_evaluates(trained, command, tmp_path):
    command("export", trained, tmp_path / "int8", "--format", "ctranslate2", "--quantization", "int8")
    command("evaluate", tmp_path / "int8", trained / "recipe.yaml")
    ours, exported = (
        results_of(folder)["summary"]["supervised"]["bleu"] for folder in (trained, tmp_path / "int8" / "eval" / "test")
    )
    assert exported == pytest.approx(ours, abs=3) and ctranslate2.Translator(
        str(tmp_path / "int8")
    ).compute_type.startswith("int8")
    assert results_of(tmp_path / "int8/eval/test")["system"] == "int8 (CTranslate2 export)"
    assert "already holds" in command("export", trained, tmp_path / "int8", "--format", "pipeline", expect=2).err
    request = ["--from", "qab", "--to", "qac", trained / "sources/synthetic/qab-qac.txt", "--language-contrast", 0.1]
    assert "can't decode with language_contrast" in command("translate", tmp_path / "int8", *request, expect=2).err


def test_a_pipeline_export_is_not_labelled_as_its_run(trained, command, tmp_path):
    export_model(str(trained), tmp_path / "plain", "pipeline")
    quick = "evaluation={max_sentences: 1, representation_sentences: 0}"
    assert "plain (pipeline export)" in command("evaluate", tmp_path / "plain", trained / "recipe.yaml", quick).out


def test_a_new_model_suits_ctranslate2s_own_converter(trained, small_demo, tmp_path):
    assert not weights(trained)["model.shared.weight"][-1].any()
    ctranslate2.converters.TransformersConverter(str(trained)).convert(str(tmp_path), force=True)
    translator, line = Translator(trained), lines_of(small_demo / "data" / "test.qab")[0]
    tokenizer = load(trained)[1]
    result = ctranslate2.Translator(str(tmp_path)).translate_batch(
        [["__qab__", *tokenizer.tokenize(line), "</s>"]], [["__qaa__"]], beam_size=1
    )
    assert [tokenizer.convert_tokens_to_string(result[0].hypotheses[0][1:])] == translator.translate(
        [line], "qab", "qaa", beams=1
    )


@pytest.fixture
def wide_heads(checkpoint, tmp_path):
    """A Llama whose heads are not its hidden size over their number."""
    model, tokenizer = load(checkpoint("llama"))
    model.config.head_dim *= 2
    torch.manual_seed(0)
    type(model)(model.config).save_pretrained(tmp_path / "llama")
    tokenizer.save_pretrained(tmp_path / "llama")
    return tmp_path / "llama"


def test_a_llama_with_its_own_head_size_exports_to_the_same_output(wide_heads, corpus, command, tmp_path):
    command("export", wide_heads, tmp_path / "ct2", "--format", "ctranslate2")
    request = lines_of(corpus / "test.fr")[:3], "fr", "de"
    expected = Translator(wide_heads).translate(*request, max_length=6)
    assert any(expected) and Translator(tmp_path / "ct2").translate(*request, max_length=6) == expected


def test_an_export_that_cannot_decode_is_not_kept(wide_heads, tmp_path):
    def with_a_wrong_head_size(model, family):
        model.config.head_dim //= 2
        return family

    with pytest.raises(UsageError, match="can't decode, so it was not kept"):
        export_model(str(wide_heads), tmp_path / "ct2", "ctranslate2", edit=with_a_wrong_head_size)
    assert not list((tmp_path / "ct2").glob("[!.]*"))
