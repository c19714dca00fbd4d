"""A pretrained encoder with a new decoder, taken through everything that other models can do."""

import pytest
import torch
import transformers as hf

from hf_zeroshot.models.families import detect_family
from tests import tiny_models
from tests.recipes import lines_of, tiny_recipe, write_recipe

DECODER = {"d_model": 16, "decoder_attention_heads": 2}


@pytest.fixture
def on_encoder(tmp_path, corpus, checkpoint):
    """Writes a recipe that trains a decoder for a bare encoder into tmp_path/run."""

    def write(kind="xlm-roberta"):
        keys = tiny_recipe(corpus, tmp_path / "run")
        keys["model"] = {"name_or_path": str(checkpoint(kind)), "vocab_size": 260, "config": DECODER}
        return write_recipe(tmp_path / "encoder.yaml", keys)

    return write


def family_of(folder):
    return detect_family(hf.AutoConfig.from_pretrained(folder), hf.AutoTokenizer.from_pretrained(folder))


@pytest.mark.parametrize("kind", tiny_models.ENCODERS)
def test_a_run_is_a_stock_model_whose_encoder_reads_as_before(kind, on_encoder, command, checkpoint, corpus, tmp_path):
    command("train", on_encoder(kind))
    model, report = hf.AutoModelForSeq2SeqLM.from_pretrained(tmp_path / "run", output_loading_info=True)
    tokenizer = hf.AutoTokenizer.from_pretrained(tmp_path / "run")
    assert not any(report.values())
    assert str(checkpoint(kind)) not in (tmp_path / "run" / "config.json").read_text()

    texts = [*lines_of(corpus / "test.it"), "жук ☃"]
    bare, bare_tokenizer = (
        hf.AutoModel.from_pretrained(checkpoint(kind)),
        hf.AutoTokenizer.from_pretrained(checkpoint(kind)),
    )
    for text in texts:
        before = bare(**bare_tokenizer(text, return_tensors="pt"), output_hidden_states=True).hidden_states[2]
        torch.testing.assert_close(model.encoder(**tokenizer(text, return_tensors="pt"))[0], before)

    family = family_of(tmp_path / "run")
    assert (family.metadata.reads, family.metadata.license) == (("it", "nl"), "mit")
    name = "Zoë's jüngster, Qxv-Üx (X1)!".replace("ë", "ï")
    ids = family.text_tokenizer.tokenize([name], as_target=True)[0]
    assert max(ids) < model.config.decoder.vocab_size < len(tokenizer)
    assert tokenizer.decode(ids) == name
    (tmp_path / "in.txt").write_text(texts[0] + "\n")
    command("translate", tmp_path / "run", "--from", "nl", "--to", "de", tmp_path / "in.txt")
