"""The real Hub client against a stand-in server on loopback."""

import base64
import json
import re
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from datasets import Dataset
from huggingface_hub import ModelCard, constants

from hf_zeroshot import Translator, ZeroShotTrainer, ZeroShotTrainingArguments
from hf_zeroshot.shipping.card import EXAMPLE_TEXT
from tests.recipes import ROOT, fine_tuning, lines_of
from tests.tiny_models import FAMILIES, load

TOKEN = "hf_secret123"


class Hub(BaseHTTPRequestHandler):
    def do_POST(self):
        body, server = self.rfile.read(int(self.headers["Content-Length"])), self.server
        server.tokens.add(self.headers["Authorization"])
        answer, status = {}, 200
        if self.path == "/api/repos/create":
            server.created = json.loads(body)
            answer = {"url": f"{constants.ENDPOINT}/me/{server.created['name']}"}
        elif "/preupload/" in self.path:
            answer = {
                "files": [
                    {"path": file["path"], "uploadMode": "regular", "shouldIgnore": False}
                    for file in json.loads(body)["files"]
                ]
            }
        elif "/commit/" in self.path and server.refuses:
            status = 403
        elif "/commit/" in self.path:
            lines = [json.loads(line) for line in body.splitlines()]
            server.files = {
                line["value"]["path"]: base64.b64decode(line["value"]["content"])
                for line in lines
                if line["key"] == "file"
            }
            answer = {"commitUrl": f"{constants.ENDPOINT}/me/model/commit/1", "commitOid": "1"}
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(answer).encode())


@pytest.fixture
def hub(monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.tokens, server.refuses = set(), False
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        monkeypatch.setattr(constants, "ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", True)
        yield server
        server.shutdown()


PUSHING = ["training.push_to_hub=true", "training.hub_model_id=me/model", f"training.hub_token={TOKEN}"]


def assert_nowhere(text, folder):
    assert not [path for path in folder.rglob("*") if path.is_file() and text.encode() in path.read_bytes()]


def test_training_uploads_the_model_and_nothing_private(hub, checkpoint, corpus, recipe, command, tmp_path):
    test = f"data.test=[{{files: {{en: {corpus}/test.en, de: test.de}}, lines: ':2'}}]"
    command("train", recipe, *fine_tuning(checkpoint("marian")), *PUSHING, test, "training.save_steps=2")
    tokenizer = {"source.spm", "target.spm", "vocab.json", "tokenizer_config.json"}
    assert hub.files.keys() == {
        "config.json",
        "generation_config.json",
        "model.safetensors",
        "recipe.yaml",
        "results.json",
        "README.md",
        *tokenizer,
    }
    assert hub.tokens == {f"Bearer {TOKEN}"}
    assert_nowhere(TOKEN, tmp_path / "run")
    assert not [
        name
        for name, content in hub.files.items()
        if re.search(f"{TOKEN}|{tmp_path.parent}|{corpus.parent}".encode(), content)
    ]
    card = ModelCard(hub.files["README.md"].decode())
    assert (card.data.pipeline_tag, card.data.language, len(card.data.eval_results)) == (
        "translation",
        ["de", "en", "fr"],
        9,
    )
    assert "de→fr" in card.text and "Gu, Shuhao" in card.text and '"me/model"' in card.text


def test_a_failed_upload_leaves_the_model_and_says_how_to_retry(hub, recipe, command, tmp_path, monkeypatch):
    hub.refuses = True
    retry = (
        command("train", recipe, *PUSHING, "training.hub_private_repo=true", expect=1)
        .err.partition("To try again: hf-zeroshot")[2]
        .split()
    )
    assert "Hub token" in command(*retry, expect=2).err
    hub.refuses = False
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    assert command(*retry).out.strip().endswith("me/model")
    assert hub.files["model.safetensors"] == (tmp_path / "run" / "model.safetensors").read_bytes()
    assert hub.created.get("private") or hub.created["visibility"] == "private"


def test_push_keeps_what_the_user_added_to_the_card(hub, command, tmp_path, monkeypatch):
    run = shutil.copytree(ROOT / "tests/released/format-1/run", tmp_path / "moved")
    note = 'Not for sale. Made from `from_pretrained("our/base")`.\n'
    edited = (run / "README.md").read_text(encoding="utf-8").replace("tags:", "license: mit\ntags:") + note
    (run / "README.md").write_text(edited, encoding="utf-8-sig", newline="\r\n")
    (run / "model_backup.safetensors").touch()
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    command("push", run, "me/model")
    card = ModelCard(hub.files["README.md"].decode())
    assert (card.data.license, card.data.model_name) == ("mit", "model") and card.text.endswith(note)
    assert card.text.count("me/model") == 4 and '"run"' not in card.text
    assert (run / "README.md").read_text(encoding="utf-8-sig") == edited and "model_backup.safetensors" not in hub.files


def test_a_decoder_only_model_goes_up_with_its_chat_template_and_its_prompt(hub, checkpoint, recipe, command):
    command("train", recipe, *fine_tuning(checkpoint("qwen2")), *PUSHING, "training.max_steps=1")
    assert "chat_template.jinja" in hub.files and b"{target_language}" in hub.files["config.json"]
    card = hub.files["README.md"].decode()
    assert 'AutoModelForCausalLM.from_pretrained("me/model")' in card
    assert r'user\nTranslate from German to French:\n" + text + "<|end|>\n<|turn|>assistant\n"' in card


def test_the_trainer_pushes_the_same_way(hub, checkpoint, tmp_path):
    model, tokenizer = load(checkpoint("nllb"))
    args = ZeroShotTrainingArguments(
        output_dir=str(tmp_path), max_steps=1, push_to_hub=True, hub_model_id="me/model", hub_token=TOKEN, use_cpu=True
    )
    trainer = ZeroShotTrainer(
        model=model,
        args=args,
        processing_class=tokenizer,
        train_dataset=Dataset.from_list([{"translation": {"en": "a", "de": "i"}}]),
    )
    trainer.train()
    trainer.save_model()
    assert "model.safetensors" in hub.files and not [
        name for name in hub.files if "checkpoint" in name or "training_args" in name
    ]
    assert_nowhere(TOKEN, tmp_path)


@pytest.mark.usefixtures("without_retries")
@pytest.mark.parametrize("name", [*FAMILIES, "source", "target"])
def test_the_cards_examples_run(name, checkpoint, corpus, recipe, command, tmp_path, monkeypatch):
    command(
        "train",
        recipe,
        *(
            fine_tuning(checkpoint(name))
            if name in FAMILIES
            else [f"model.encoder_tag={name}", "model.config.init_std=0.5"]
        ),
    )
    monkeypatch.chdir(tmp_path)
    # The small tokenizers can't spell the card's own sentence.
    text, printed = lines_of(corpus / "test.de")[0], []
    for example in re.findall(
        r"```python\n(.*?)```", (tmp_path / "run" / "README.md").read_text(encoding="utf-8"), re.S
    ):
        exec(example.replace(EXAMPLE_TEXT, text), {"print": printed.append})
    # A random model also writes tags that its tokenizer does not count as special.
    without_tags = [" ".join(re.sub(r">>...<<|__[a-z]{2,3}__", "", line).split()) for line in printed]
    assert without_tags == Translator("run").translate([text], "de", "fr") * 2
