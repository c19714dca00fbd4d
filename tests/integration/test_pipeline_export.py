"""The pipeline export, which carries a copy of our decoding code."""

import ast
import json
import subprocess
import sys

import pytest

from hf_zeroshot import Translator
from hf_zeroshot.shipping.export import export_model, pipeline_sources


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
sys.modules.update(dict.fromkeys(["hf_zeroshot", "babel", "langcodes", "psutil", "py3langid", "sentencex"]))
from transformers import pipeline
translate = pipeline("translation", model=sys.argv[1], trust_remote_code=True)
print(json.dumps([translate(texts, return_checks=True, **settings) for texts, settings in json.load(sys.stdin)]))
"""


def test_an_export_checks_languages_and_units_without_our_libraries(tmp_path):
    english = ["The wall is 9 feet high.", "KEEP THE DOOR CLOSED.", "Open the scene.", "Send the invoice."]
    requests = [
        (english, {"src_lang": "eng_Latn", "tgt_lang": "de", "glossary": {"invoice": "Faktura"}}),
        (["Das Haus ist sehr groß und alt."], {"src_lang": "German", "tgt_lang": "fr-CA"}),
    ]
    export_model("google-t5/t5-small", tmp_path / "export", "pipeline")
    program = [sys.executable, "-c", WITHOUT_OUR_LIBRARIES, tmp_path / "export"]
    answers = json.loads(subprocess.check_output(program, input=json.dumps(requests), text=True, cwd=tmp_path))
    items = [item for answer in answers for item in answer]
    assert [item["faults"] for item in items] == [["numbers"], [], ["unwritable"], [], ["language", "untranslated"]]
    assert items[1]["translation_text"].isupper() and "TÜR" in items[1]["translation_text"]
    assert "Faktura" in items[3]["translation_text"]

    translator = Translator(tmp_path / "export")
    ours = [each for texts, settings in requests for each in translator.translate_checked(texts, **settings)]
    assert [item["translation_text"] for item in items] == [each.text for each in ours]
    assert [item["confidence"] for item in items] == pytest.approx([each.confidence for each in ours], abs=1e-3)
