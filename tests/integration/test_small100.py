import json
import shutil

import pytest
import torch

from hf_zeroshot import Translator
from hf_zeroshot.models.families import detect_family
from hf_zeroshot.models.loading import load_config, load_tokenizer
from hf_zeroshot.models.saving import save_tokenizer
from tests.recipes import lines_of
from tests.tiny_models import load


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text(encoding="utf-8")) | changes), encoding="utf-8")


def family_in(folder):
    config = load_config(folder)
    return detect_family(config, load_tokenizer(folder, config))


@pytest.mark.parametrize("trace", ["none", "name", "code", "class", "shape"])
def test_a_copy_is_recognised_by_any_trace_and_stays_so(trace, checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint("m2m100"), tmp_path / ("SMaLL-100-tuned" if trace == "name" else "copy"))
    if trace == "code":
        (folder / "tokenization_small100.py").write_text("raise SystemExit('never run')")
    elif trace == "class":
        edit(folder / "tokenizer_config.json", tokenizer_class="SMALL100Tokenizer")
    elif trace == "shape":
        edit(folder / "config.json", encoder_layers=12, decoder_layers=3)
    family = family_in(folder)
    family.metadata.write(family.config)
    family.config.save_pretrained(tmp_path / "run")
    save_tokenizer(family.tokenizer, tmp_path / "run")
    assert (
        family.metadata.scheme
        == family_in(tmp_path / "run").metadata.scheme
        == ("source_tag" if trace == "none" else "small100")
    )


def test_the_targets_tag_leads_the_source_and_the_decoder_gets_none(checkpoint, corpus, tmp_path):
    folder = shutil.copytree(checkpoint("m2m100"), tmp_path / "small100")
    (model, tokenizer), family, text = load(folder), family_in(folder), lines_of(corpus / "test.de")[0]
    words = tokenizer.encode(text, add_special_tokens=False)
    row = {"input_ids": [tokenizer.get_lang_id("fr"), *words, 2], "labels": [*words, 2]}
    assert (
        family.template.stock_row(
            family.text_tokenizer.sentences([text], "de")[0], family.text_tokenizer.sentences([text], "fr")[0]
        )
        == row
    )
    tokenizer.src_lang = family.template.stock_call("de", "fr")["src_lang"]
    assert tokenizer.encode(text) == row["input_ids"]
    settings = {"max_length": 9, "num_beams": 2, "suppress_tokens": [2, *tokenizer.lang_token_to_id.values()]}
    expected = family.text_tokenizer.detokenize(
        model.generate(torch.tensor([row["input_ids"]]), **settings)[0].tolist()
    )
    assert expected and Translator(folder).translate([text], "de", "fr", **settings) == [expected]
