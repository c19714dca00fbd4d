import shutil

import pytest

from hf_zeroshot import Translator
from hf_zeroshot.models import loading
from hf_zeroshot.models.detection import detect_family
from hf_zeroshot.models.editing.growing import add_languages
from hf_zeroshot.runtime.errors import UsageError
from hf_zeroshot.shipping.export import export_model
from tests.tiny_models import load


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
    assert loading.is_ctranslate2("someone/export") and not loading.is_ctranslate2("someone/other")
    request = ["a b"], "de", "fr"
    assert Translator("someone/export").translate(*request) == Translator(checkpoint("t5")).translate(*request)

    (loading.local_folder("someone/export") / "model.bin").write_bytes(b"\6\0\0\0")
    with pytest.raises(UsageError, match="damaged"):
        Translator("someone/export")


@pytest.mark.parametrize("name", ["nllb", "m2m100", "marian", "marian_one", "t5"])
def test_a_known_language_gains_only_its_characters(name, checkpoint, tmp_path):
    model, tokenizer = load(checkpoint(name))
    before = detect_family(model.config, tokenizer)
    tag, tokens = before.tag("de"), set(before.vocabulary())
    after, rows = add_languages(model, before, {"de": None}, ["ɵ"], tmp_path)
    assert after.tag("de") == tag and set(after.vocabulary()) - tokens == {"ɵ"}
    assert rows == [after.vocabulary()["ɵ"]] and after.detokenize(after.tokenize(["ɵ"], as_target=True)[0]) == "ɵ"


def test_a_language_or_a_variety_that_the_checkpoint_lacks_gets_a_tag(checkpoint, tmp_path):
    model, tokenizer = load(checkpoint("mbart50"))
    before, weights = detect_family(model.config, tokenizer), model.get_input_embeddings().weight.clone()
    after, _ = add_languages(model, before, {"ms": "id", "pt-BR": "pt", "cni": None, "de-AT": None}, [], tmp_path)
    assert [after.tag(code) for code in ("ms", "id", "pt-BR", "pt", "de-AT")] == [
        *("__ms__", "id_ID", "__pt-BR__", "pt_XX", "de_DE")
    ]
    new = model.get_input_embeddings().weight
    assert new[after.tag_id("ms")].equal(weights[before.tag_id("id")])
    assert new[after.tag_id("cni")].allclose(weights[list(map(before.tag_id, before.tags))].mean(0))
