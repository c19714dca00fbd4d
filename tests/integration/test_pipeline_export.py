"""The pipeline export, which carries a copy of our decoding code."""

import ast
import json
import subprocess
import sys

import pytest

from hf_zeroshot import Translator
from hf_zeroshot.shipping.export import export_model, pipeline_sources
from tests.recipes import lines_of


def test_the_copied_modules_need_only_what_transformers_brings():
    imported = set()
    for source in pipeline_sources().values():
        body = ast.parse(source).body
        imported |= {node.module for node in body if isinstance(node, ast.ImportFrom) and not node.level}
        imported |= {alias.name for node in body if isinstance(node, ast.Import) for alias in node.names}
    libraries = {name.split(".")[0] for name in imported} - sys.stdlib_module_names
    assert libraries == {"torch", "transformers", "tokenizers", "regex", "numpy"}


WITHOUT_OUR_LIBRARIES = """
import json, sys
absent = "hf_zeroshot babel datasets langcodes psutil py3langid pydantic sentencex"
sys.modules.update(dict.fromkeys(absent.split()))
from transformers import pipeline
for folder, requests in json.load(sys.stdin).items():
    translate = pipeline("translation", model=folder, trust_remote_code=True)
    answers = [translate(texts, return_checks=True, **settings) for texts, settings in requests]
    print(json.dumps(sum(answers, [])))
"""
T5 = "google-t5/t5-small"


def test_an_export_translates_and_checks_as_we_do_without_our_libraries(checkpoint, corpus, tmp_path):
    english = ["The wall is 9 feet high.", "KEEP THE DOOR CLOSED.", "Open the scene.", "Send the invoice."]
    lines = lines_of(corpus / "test.de")
    made_up = [lines[0], "", "</s>", f"<p>{lines[1]} 👍 {lines[2].capitalize()}</p>\n\n<b>%s</b> {lines[3]}"]
    requests = {
        T5: [
            (english, {"src_lang": "eng_Latn", "tgt_lang": "de", "glossary": {"invoice": "Faktura"}}),
            (["Das Haus ist sehr groß und alt."], {"src_lang": "German", "tgt_lang": "fr-CA"}),
        ]
    }
    for name in ("gemma3", "encoder"):
        requests[str(checkpoint(name))] = [(made_up, {"src_lang": "de", "tgt_lang": "fr", "max_new_tokens": 6})]
    for number, model in enumerate(requests):
        export_model(model, tmp_path / f"export{number}", "pipeline")
    asked = json.dumps({f"export{number}": each for number, each in enumerate(requests.values())})
    printed = subprocess.check_output(
        [sys.executable, "-c", WITHOUT_OUR_LIBRARIES], input=asked, text=True, cwd=tmp_path
    )
    answers = dict(zip(requests, map(json.loads, printed.splitlines()), strict=True))

    for model, items in answers.items():
        translate = Translator(model).translate_checked
        ours = [each for texts, settings in requests[model] for each in translate(texts, **settings)]
        assert [item["translation_text"] for item in items] == [each.text for each in ours]
        assert [item["confidence"] for item in items] == pytest.approx([each.confidence for each in ours], abs=1e-3)
    items = answers[T5]
    assert [item["faults"] for item in items] == [["numbers"], [], ["unwritable"], [], ["language", "untranslated"]]
    assert items[1]["translation_text"].isupper() and "TÜR" in items[1]["translation_text"]
    assert "Faktura" in items[3]["translation_text"]
    assert "custom_pipelines" not in (checkpoint("gemma3") / "config.json").read_text()
