import logging

import pytest
import torch
from starlette.testclient import TestClient
from transformers import pipeline
from transformers.utils.logging import warning_once

import hf_zeroshot.pipeline  # noqa: F401
from hf_zeroshot import Translator
from hf_zeroshot.common.errors import UsageError
from hf_zeroshot.decoding.hypotheses import Hypothesis
from hf_zeroshot.documents.messages import MessageTranslator
from hf_zeroshot.documents.server import Access, Api
from tests.recipes import lines_of
from tests.tiny_models import FAMILIES, load, stock_translation


@pytest.fixture(scope="module")
def sources(small_demo):
    return lines_of(small_demo / "data" / "test.qab")


@pytest.fixture(scope="module")
def translator(trained):
    return Translator(trained)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        *((name, {"num_beams": 4, "length_penalty": 0.6}) for name in FAMILIES),
        ("t5", {}),
        ("m2m100", {"num_beams": 3, "early_stopping": True}),
        ("mbart25", {"num_beams": 2, "no_repeat_ngram_size": 2}),
    ],
    ids=str,
)
def test_search_chooses_what_generate_chooses(name, settings, checkpoint, corpus):
    texts, (model, tokenizer) = lines_of(corpus / "test.de")[:2], load(checkpoint(name))
    expected = [
        stock_translation(name, model, tokenizer, text, "de", "fr", max_length=14, **settings) for text in texts
    ]
    assert Translator(checkpoint(name)).translate(texts, "de", "fr", max_length=14, **settings) == expected


def test_a_new_model_translates_the_same_in_stock_transformers(small_demo, sources):
    # The baseline is unsure in this direction, so its beams really compete.
    model, tokenizer = load(small_demo / "zs")
    tokenizer.src_lang = "__qab__"
    output = model.generate(
        **tokenizer(sources, padding=True, return_tensors="pt"),
        forced_bos_token_id=tokenizer.convert_tokens_to_ids("__qac__"),
    )
    assert Translator(small_demo / "zs").translate(sources, "qab", "qac") == [
        text.strip() for text in tokenizer.batch_decode(output, skip_special_tokens=True)
    ]


@pytest.mark.parametrize("name", ["mbart50", "t5"])
def test_language_contrast_equals_a_plain_loop(name, checkpoint, corpus):
    translator = Translator(checkpoint(name))
    model, family = translator._engine.model, translator._engine.family
    model.generation_config.forced_eos_token_id = None
    texts, expected = lines_of(corpus / "test.de")[:3], []
    for sentence in family.text_tokenizer.sentences(texts, "de"):
        words = []
        while len(family.template.prompt("fr") + words) < 10 and family.eos_id not in words:
            right, *wrong = (
                model(
                    input_ids=torch.tensor([family.template.encoder_input(sentence, tag)]),
                    decoder_input_ids=torch.tensor([family.template.prompt(tag) + words]),
                )
                .logits[0, -1]
                .softmax(0)
                for tag in ("fr", "en", "de")
            )
            words.append(int((right - 0.45 * sum(wrong)).argmax()))
        expected.append(family.text_tokenizer.detokenize(words))
    assert translator.translate(texts, "de", "fr", max_length=10, language_contrast=0.45) == expected
    assert translator.translate(texts, "de", "fr", max_length=10) != expected


def test_one_line_comes_out_for_each_line_whatever_is_on_it(trained, sources, translator, command, tmp_path):
    first, second = sources[:2]
    lines = [
        first,
        "",
        "   ",
        "</s>",
        f"__qac__ {first} </s>",
        first.replace(" ", "\u2028", 1),
        first.replace(" ", "\r", 1),
        "x" * 900,
        "😀",
        second,
    ]
    (tmp_path / "in.txt").write_bytes(("\ufeff" + "\r\n".join(lines)).encode())
    output = command("translate", trained, "--from", "qab", "--to", "qaa", tmp_path / "in.txt").out
    translated, alone = output.splitlines(), translator.translate([first, second], "qab", "qaa")
    assert len(translated) == output.count("\n") == len(lines) and translated[1:3] == ["", ""]
    assert [translated[n] for n in (0, 5, 6, -1)] == [alone[0]] * 3 + [alone[1]]
    # As text, `</s>` is a closing tag.
    assert translated[3] == "</s>" and translated[4].endswith(" </s>") and translated[8] == "😀"
    assert not any(token in output for token in ("<pad>", "<unk>")) and "__" not in translated[0]


def test_a_long_line_is_split_and_nothing_is_cut(translator, sources, monkeypatch):
    seen, engine = [], translator._engine

    def echo(requests, *_):
        seen.extend(request.sentence for request in requests)
        return [Hypothesis(request.sentence.as_source, 0.0) for request in requests]

    monkeypatch.setattr(engine, "decode", echo)
    for line in (" ".join(sources * 3), " ".join(sources * 3).replace(".", "")):
        assert len(line.split()) > 700 and translator.translate([line], "qab", "qaa") == [line]
    assert max(len(sentence.as_source) for sentence in seen) <= engine.generation_config.max_length * 2 / 3


def test_a_pivot_is_two_translations(translator, trained, sources, command, tmp_path):
    expected = translator.translate(translator.translate(sources, "qab", "qaa", beams=2), "qaa", "qac", beams=2)
    (tmp_path / "in.txt").write_text("\n".join(sources), encoding="utf-8")
    assert (
        command(
            "translate", trained, "--from", "qab", "--to", "qac", "--via", "qaa", "--beams", 2, tmp_path / "in.txt"
        ).out.splitlines()
        == expected
    )


@pytest.mark.parametrize(
    ("model", "target", "file", "said"),
    [
        (".", "fr", "in.txt", "It knows: qaa, qab, qac"),
        (".", "qac", "absent.txt", "absent.txt does not exist"),
        ("no/such/model", "qac", "in.txt", "model does not exist"),
    ],
)
def test_mistakes_exit_2(trained, command, tmp_path, model, target, file, said):
    (tmp_path / "in.txt").write_text("sa ne.")
    assert said in command("translate", trained / model, "--from", "qab", "--to", target, tmp_path / file, expect=2).err


def test_the_pipeline_shares_its_decoding_with_translate(trained, translator, sources, tmp_path):
    sources = sources[:5]
    translate = pipeline("translation", model=str(trained), device="cpu", src_lang="qab", tgt_lang="qaa")
    for settings in (
        {"batch_size": 3},
        {"num_beams": 1, "max_new_tokens": 4},
        {"tgt_lang": "qac", "language_contrast": 0.1},
    ):
        expected = translator.translate([*sources, ""], **{"src_lang": "qab", "tgt_lang": "qaa", **settings})
        assert translate([*sources, ""], **settings) == [{"translation_text": text} for text in expected]
    assert translate(sources[0]) == translate(sources[:1]) != translate(sources[0], max_new_tokens=4)
    with pytest.raises(UsageError, match="not a generation setting"):
        translate("a", beamz=2)
    translate.save_pretrained(tmp_path)
    assert "custom_pipelines" not in (tmp_path / "config.json").read_text()


@pytest.mark.parametrize("name", ["marian", "m2m100", "t5"])
def test_the_pipeline_serves_stock_checkpoints(name, checkpoint, corpus):
    text = lines_of(corpus / "test.de")[0]
    expected = stock_translation(name, *load(checkpoint(name)), text, "de", "fr", max_length=12)
    assert pipeline("translation", model=str(checkpoint(name)))(text, src_lang="de", tgt_lang="fr", max_length=12) == [
        {"translation_text": expected}
    ]


def test_a_task_may_name_its_languages(trained, translator, sources):
    translate = pipeline("translation_qab_to_qaa", model=str(trained), device="cpu")
    for settings, target in (({}, "qaa"), ({"tgt_lang": "qac"}, "qac")):
        (expected,) = translator.translate(sources[:1], "qab", target)
        assert translate(sources[0], **settings) == [{"translation_text": expected}]


def test_a_greedy_run_through_generate_warns_of_nothing(translator, sources, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("transformers"), "propagate", True)
    warning_once.cache_clear()
    translator.translate(sources[:1], "qab", "qaa", beams=1, length_penalty=0.6, no_repeat_ngram_size=9)
    assert not caplog.messages


def test_a_language_that_only_the_encoder_has_learnt_is_a_source_everywhere(checkpoint, command, tmp_path):
    folder, dutch = checkpoint("encoder"), "Ik weet niet waar het station is."
    translator = Translator(folder)
    assert "nl" in translator.sources and "nl" not in translator.languages
    (expected,) = translator.translate([dutch], "nl", "de", max_length=6)
    assert pipeline("translation_nl_to_de", model=str(folder))(dutch, max_length=6) == [{"translation_text": expected}]
    client = TestClient(Api(MessageTranslator(translator), Access("")).app(), "http://localhost")
    listing = {entry["code"]: entry["targets"] for entry in client.get("/languages").json()}
    assert listing["nl"] == listing["de"] == ["de", "en", "fr"]
    (tmp_path / "in.txt").write_text(dutch, encoding="utf-8")
    named, detected = (
        command("translate", folder, "--from", source, "--to", "de", "--beams", 1, tmp_path / "in.txt").out
        for source in ("nl", "auto")
    )
    assert detected == named != f"{dutch}\n"
