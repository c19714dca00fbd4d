import copy
import json
import os
import shutil
from unittest.mock import Mock

import peft
import pytest
import torch
from huggingface_hub.errors import GatedRepoError
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, T5Config, T5ForConditionalGeneration

from hf_zeroshot import Translator
from hf_zeroshot.common.errors import UsageError
from hf_zeroshot.decoding.translator import open_engine
from hf_zeroshot.models import loading
from hf_zeroshot.models.families import detect_family
from hf_zeroshot.models.folders import is_ctranslate2, local_folder, opening
from hf_zeroshot.models.loading import inherited
from hf_zeroshot.models.metadata import ModelMetadata
from hf_zeroshot.models.saving import save_model, update_metadata
from hf_zeroshot.shipping.export import export_model
from tests.tiny_models import causal_model, load


@pytest.mark.parametrize(
    ("name", "file"),
    [
        *(("t5", file) for file in ("model.safetensors", "config.json", "generation_config.json", "tokenizer.json")),
        *(("marian", file) for file in ("tokenizer_config.json", "vocab.json", "source.spm")),
    ],
)
def test_a_file_that_was_cut_short_is_named(name, file, checkpoint, tmp_path):
    path = shutil.copytree(checkpoint(name), tmp_path / "model") / file
    path.write_bytes(path.read_bytes()[:-50])
    with pytest.raises(UsageError, match=f"(?=.*damaged).*{file}"):
        Translator(path.parent)


def test_a_folder_without_its_tokenizer_is_refused(checkpoint, tmp_path):
    shutil.copytree(checkpoint("t5"), tmp_path / "model", ignore=shutil.ignore_patterns("tokenizer*"))
    with pytest.raises(UsageError, match="has no tokenizer"):
        Translator(tmp_path / "model")


def test_a_ctranslate2_export_is_recognised_by_its_hub_id(checkpoint, tmp_path, monkeypatch):
    """The Hub is stood in for by its cache, offline."""
    repository = tmp_path / "models--someone--export"
    export_model(str(checkpoint("t5")), repository / "snapshots" / ("a" * 40), "ctranslate2")
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text("a" * 40)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert is_ctranslate2("someone/export") and not is_ctranslate2("someone/other")
    request = {"src_lang": "de", "tgt_lang": "fr", "max_new_tokens": 4, "retries": False}
    exported, original = (
        Translator(name).translate(["a b"], **request) for name in ("someone/export", checkpoint("t5"))
    )
    assert exported == original

    (local_folder("someone/export") / "model.bin").write_bytes(b"\6\0\0\0")
    with pytest.raises(UsageError, match="damaged"):
        Translator("someone/export")


def opened(folder):
    return loading.load_model(folder, loading.load_config(folder))


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_bytes()) | changes))


def edit_weights(path, change):
    save_file({name: weight.clone() for name, weight in change(load_file(path)).items()}, path, {"format": "pt"})


def without(part):
    return lambda weights: {name: weight for name, weight in weights.items() if part not in name}


@pytest.mark.parametrize(
    ("name", "change", "named"),
    [
        ("t5", lambda saved: {f"_orig_mod.{key}": saved[key] for key in saved}, "lack decoder.*unknown _orig_mod"),
        ("qwen3", without("lm_head"), "lack lm_head.weight"),
        ("nllb", without("decoder.layers.1.fc2.bias"), "lack model.decoder.layers.1.fc2.bias"),
        ("marian", lambda saved: saved | {"model.extra.weight": torch.ones(2)}, "unknown model.extra.weight"),
        ("llama", lambda saved: saved | {"model.norm.weight": torch.ones(3)}, "another shape for model.norm.weight"),
    ],
)
def test_a_weight_that_would_not_be_loaded_is_named(name, change, named, checkpoint, tmp_path):
    edit_weights(shutil.copytree(checkpoint(name), tmp_path / "model") / "model.safetensors", change)
    with pytest.raises(UsageError, match=named):
        opened(tmp_path / "model")


def test_constants_that_older_versions_saved_are_no_weights(checkpoint, tmp_path):
    constants = {"model.encoder.embed_positions.weights": torch.ones(2), "model.encoder.version": torch.ones(1)}
    folder = shutil.copytree(checkpoint("m2m100"), tmp_path / "model")
    edit_weights(folder / "model.safetensors", lambda saved: saved | constants)
    torch.testing.assert_close(opened(folder).state_dict(), opened(checkpoint("m2m100")).state_dict())


@pytest.mark.parametrize("saved_by", ["us", "transformers 5"])
def test_a_t5_keeps_its_own_head_and_is_refused_without_it(saved_by, checkpoint, tmp_path):
    sizes = {"vocab_size": 9, "d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 1}
    model = T5ForConditionalGeneration(T5Config(**sizes, tie_word_embeddings=False))
    model.lm_head.weight = torch.nn.Parameter(torch.randn(9, 8))
    if saved_by == "us":
        save_model(model, load(checkpoint("t5"))[1], tmp_path)
        assert json.loads((tmp_path / "config.json").read_bytes())["tie_word_embeddings"] is False
    else:
        model.save_pretrained(tmp_path)
    again = opened(tmp_path)
    assert again.lm_head.weight.equal(model.lm_head.weight) and not again.config.scale_decoder_outputs
    edit_weights(tmp_path / "model.safetensors", without("lm_head"))
    with pytest.raises(UsageError, match=r"lack lm_head\.weight"):
        opened(tmp_path)


LONG_ROPE = {"type": "longrope", "short_factor": [1.0] * 2, "long_factor": [2.0] * 2}


@pytest.mark.parametrize(
    ("model_type", "older"),
    [
        ("qwen2", {"rope_theta": 1e6}),
        ("llama", {"rope_theta": 5e5, "rope_scaling": {"rope_type": "linear", "type": "linear", "factor": 8.0}}),
        ("gpt_neox", {"rotary_emb_base": 500, "rotary_pct": 0.5}),
        ("phi3", {"partial_rotary_factor": 0.5, "rope_scaling": LONG_ROPE}),
        ("gemma3_text", {"rope_theta": 7e5, "rope_local_base_freq": 300.0}),
    ],
)
def test_rotary_settings_are_saved_under_the_names_of_both_versions(model_type, older, checkpoint, tmp_path):
    model = causal_model(model_type, 9, **json.loads(json.dumps(older)))
    save_model(model, load(checkpoint("qwen2"))[1], tmp_path)
    saved = json.loads((tmp_path / "config.json").read_bytes())
    assert {key: saved[key] for key in older} == older
    assert AutoConfig.from_pretrained(tmp_path).rope_parameters == model.config.rope_parameters


def test_a_model_made_from_a_pipeline_export_does_not_name_its_code(checkpoint, tmp_path):
    added = {"custom_pipelines": {"translation": {"impl": "zeroshot_pipeline.Task"}}, "zeroshot_aliases": {}}
    edit_json(shutil.copytree(checkpoint("t5"), tmp_path / "export") / "config.json", **added)
    model, tokenizer = load(tmp_path / "export")
    assert model.config.custom_pipelines and not hasattr(loading.load_config(tmp_path / "export"), "custom_pipelines")
    model.config.auto_map = {"AutoModel": "modeling_own.Own"}
    save_model(model, tokenizer, tmp_path / "tuned")
    saved = json.loads((tmp_path / "tuned" / "config.json").read_bytes())
    assert not {"custom_pipelines", "zeroshot_aliases", "auto_map"} & saved.keys()


def adapted(folder, more_tokens=0):
    model, tokenizer = load(folder)
    detect_family(model.config, tokenizer).with_directions([("de", "fr")]).metadata.write(model.config)
    if more_tokens:
        model.resize_token_embeddings(model.config.vocab_size + more_tokens, mean_resizing=False)
    config = peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False)
    return peft.get_peft_model(model, config).eval(), tokenizer


@pytest.mark.filterwarnings("ignore:Setting `save_embedding_layers`")
@pytest.mark.parametrize(("name", "more_tokens"), [("nllb", 0), ("t5", 3), ("qwen3", 0), ("llama", 3)])
def test_an_adapters_folder_opens_as_a_model(name, more_tokens, checkpoint, tmp_path):
    model, tokenizer = adapted(checkpoint(name), more_tokens)
    save_model(model, tokenizer, tmp_path)
    update_metadata(tmp_path, routes={("de", "fr"): ("en",)})
    merged, ids = opened(tmp_path), torch.tensor([[7, 8, 9]])
    inputs = {"input_ids": ids, "labels": ids}
    torch.testing.assert_close(merged(**inputs).logits, model(**inputs).logits, atol=1e-3, rtol=1e-3)
    assert merged.state_dict().keys() == load(checkpoint(name))[0].state_dict().keys()
    assert all(weight.requires_grad for weight in merged.parameters())
    metadata = ModelMetadata.read(merged.config)
    assert (metadata.directions, metadata.routes) == ((("de", "fr"),), {("de", "fr"): ("en",)})


def test_an_adapter_from_elsewhere_translates_or_says_what_it_lacks(checkpoint, tmp_path):
    adapted(checkpoint("t5"))[0].save_pretrained(tmp_path / "adapter")
    export_model(str(tmp_path / "adapter"), tmp_path / "export", "ctranslate2")
    folders = (tmp_path / "adapter", tmp_path / "export", checkpoint("t5"))
    ours, exported, base = (Translator(f).translate(["a b"], "de", "fr", max_new_tokens=6) for f in folders)
    assert ours == exported != base

    edit_weights(tmp_path / "adapter" / "adapter_model.safetensors", without("decoder.block.1"))
    with pytest.raises(UsageError, match=r"lack .*decoder\.block\.1"):
        Translator(tmp_path / "adapter")
    edit_json(tmp_path / "adapter" / "adapter_config.json", base_model_name_or_path=str(tmp_path / "moved"))
    with pytest.raises(UsageError, match=r"its base model .*moved' is not there"):
        Translator(tmp_path / "adapter")


def test_a_gated_model_says_how_to_sign_in():
    with pytest.raises(UsageError, match=r"gated.*hf auth login"), opening("someone/gated"):
        raise OSError("As transformers wraps it") from GatedRepoError("401", response=Mock())


def test_a_quantised_checkpoint_is_refused_by_its_config(checkpoint, tmp_path):
    loading.refuse_untrainable(checkpoint("llama"))
    shutil.copy(checkpoint("llama") / "config.json", tmp_path)
    edit_json(tmp_path / "config.json", quantization_config={"quant_method": "bitsandbytes", "load_in_4bit": True})
    with pytest.raises(UsageError, match=r"quantised \(bitsandbytes\).*full-precision"):
        loading.refuse_untrainable(tmp_path)


def test_the_licence_and_the_base_pass_through_generations_and_no_path_does(checkpoint, tmp_path):
    def child(parent, name):
        model, tokenizer = load(parent)
        family = inherited(detect_family(model.config, tokenizer), parent)
        assert not family.metadata.directions
        family.with_directions([("de", "fr")]).metadata.write(model.config)
        save_model(model, tokenizer, tmp_path / name)
        return tmp_path / name

    cached = shutil.copytree(checkpoint("nllb"), tmp_path / "models--someone--nllb" / "snapshots" / "1a")
    (cached / "README.md").write_text("---\nlicense: cc-by-nc-4.0\n---\n# NLLB")
    metadata = ModelMetadata.read(loading.load_config(child(child(cached, "first"), "second")))
    assert (metadata.base_model, metadata.license) == ("someone/nllb", "cc-by-nc-4.0")
    metadata = ModelMetadata.read(loading.load_config(child(checkpoint("nllb"), "private")))
    assert (metadata.base_model, metadata.license) == (None, None)


@pytest.mark.filterwarnings("error")
def test_loading_asks_for_no_conversion_and_no_unused_package(checkpoint, monkeypatch):
    monkeypatch.delenv("DISABLE_SAFETENSORS_CONVERSION", raising=False)
    copy.deepcopy(open_engine(checkpoint("marian")).family.tokenizer)
    assert os.environ["DISABLE_SAFETENSORS_CONVERSION"] == "1"
