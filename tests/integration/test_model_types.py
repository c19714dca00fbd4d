"""One model of each kind through training, and every one that the docs list through saving and its export."""

import pytest
import torch

from hf_zeroshot import Translator
from hf_zeroshot.common.errors import UsageError
from hf_zeroshot.models.family import CAUSAL
from hf_zeroshot.models.loading import load_config, load_model
from hf_zeroshot.models.metadata import ModelMetadata
from hf_zeroshot.models.saving import save_model
from hf_zeroshot.recipe.files import load_recipe
from hf_zeroshot.runs.train import train
from hf_zeroshot.shipping.export import export_model
from tests.recipes import lines_of, tiny_recipe, write_recipe
from tests.tiny_models import FAMILIES, load

ENCODER_DECODERS = (*FAMILIES, "marian_one", "marian_separate", "small100", "madlad")
NOT_IN_CTRANSLATE2 = {
    *("marian_separate", "hunyuan_v1_dense", "cohere", "cohere2", "granite", "olmo2", "smollm3", "mixtral"),
    "qwen3_moe",
}
# One for each kind of network, and each way of saving weights: untied, under other names or cut up.
THE_FULL_WAY = ("marian_separate", "madlad", "gemma3", "qwen3_moe")


def weights_of(folder):
    return load_model(folder, load_config(folder)).state_dict()


def trained(start, folder, corpus, resume, **model):
    """Trains for two steps. With `resume`, a run that goes on from the first step must end with the same weights."""
    keys = tiny_recipe(corpus, folder)
    keys["model"] = {"name_or_path": str(start), **model}
    keys["data"]["train"] = [{"files": {"en": "train.en-de.en", "de": "train.en-de.de"}, "lines": ":8"}]
    keys["data"]["train"][0]["directions"] = ["en-de"]
    keys["training"] |= {"max_steps": 2, "save_steps": 1, "learning_rate": 0.01, "lr_scheduler_type": "constant"}
    path, resumed = write_recipe(folder.with_suffix(".yaml"), keys), folder.with_suffix(".resumed")
    train(load_recipe(path))
    before, after = weights_of(start), weights_of(folder)
    assert before.keys() == after.keys() and any(not before[name].equal(after[name]) for name in before)
    if resume:
        stop = [f"training.output_dir={resumed}", f"training.resume_from_checkpoint={folder}/checkpoint-1"]
        train(load_recipe(path, stop))
        torch.testing.assert_close(weights_of(resumed), after, rtol=0, atol=0)
    return folder


@pytest.mark.parametrize("name", THE_FULL_WAY)
def test_a_model_trains_resumes_takes_lora_and_stays_a_stock_model(name, checkpoint, corpus, tmp_path):
    whole = trained(checkpoint(name), tmp_path / "whole", corpus, resume=True)
    tuned = trained(whole, tmp_path / "lora", corpus, resume=name != "marian_separate", lora={"r": 2})

    model, _ = load(tuned)
    torch.testing.assert_close(model.state_dict(), weights_of(tuned))
    assert ModelMetadata.read(model.config).directions == (("en", "de"),)
    assert (tuned / "preprocessor_config.json").exists() == (name == "gemma3")


# Other modules check each one's logits against the model's own.
@pytest.mark.parametrize("name", [*ENCODER_DECODERS, *CAUSAL.model_types])
def test_a_model_is_saved_whole_and_translates_alike_in_ctranslate2_or_is_refused(name, checkpoint, corpus, tmp_path):
    (model, tokenizer), texts = load(checkpoint(name)), lines_of(corpus / "test.fr")
    save_model(model, tokenizer, tmp_path / "saved")
    torch.testing.assert_close(weights_of(tmp_path / "saved"), model.state_dict(), rtol=0, atol=0)
    if name in NOT_IN_CTRANSLATE2:
        with pytest.raises(UsageError, match="--format pipeline"):
            export_model(str(checkpoint(name)), tmp_path / "ct2", "ctranslate2")
        return
    export_model(str(checkpoint(name)), tmp_path / "ct2", "ctranslate2")
    # Few tokens, since CTranslate2 has neither Gemma's sliding window nor its caps on attention.
    tokens = 4 if name in CAUSAL.model_types else 8
    request = {"src_lang": "fr", "tgt_lang": "de", "max_new_tokens": tokens, "retries": False}
    if name == "marian_one":
        request |= {"src_lang": "en", "suppress_tokens": [tokenizer.eos_token_id]}
    expected = Translator(checkpoint(name)).translate(texts, **request)
    assert any(expected) and Translator(tmp_path / "ct2").translate(texts, **request) == expected
