"""The real Hub client against a stand-in server on loopback."""

import base64
import json
import re
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import peft
import pytest
from datasets import Dataset
from huggingface_hub import ModelCard, constants

from hf_zeroshot import Translator, ZeroShotTrainer, ZeroShotTrainingArguments
from hf_zeroshot.common.errors import UsageError
from hf_zeroshot.models.families import detect_family
from hf_zeroshot.models.saving import save_model
from hf_zeroshot.models.vocabulary import grow
from hf_zeroshot.recipe.files import dump_recipe, load_recipe
from hf_zeroshot.shipping.export import export_model
from hf_zeroshot.shipping.hub import EXAMPLE_TEXT, check_access, model_card, push
from tests.integration.test_export import on_encoder
from tests.recipes import ROOT, fine_tuning, lines_of
from tests.tiny_models import FAMILIES, load

TOKEN = "hf_secret123"


class Hub(BaseHTTPRequestHandler):
    """Holds one repository, `me/model`, which `server.private` says exists. Its branches map names to contents."""

    def answer(self, body, status=200):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def do_GET(self):
        server, branch = self.server, urlsplit(self.path).path.partition("/revision/")[2] or "main"
        if server.private is None or branch not in server.branches:
            return self.answer({}, 404)
        siblings = [{"rfilename": name} for name in server.branches[branch]]
        self.answer({"id": "me/model", "private": server.private, "siblings": siblings})

    def do_POST(self):
        body, server = self.rfile.read(int(self.headers["Content-Length"])), self.server
        branch = self.path.rpartition("/")[2]
        server.tokens.add(self.headers["Authorization"])
        if self.path == "/api/repos/create":
            exists, asked = server.private is not None, json.loads(body)
            if not exists:
                server.private = bool(asked.get("private")) or asked.get("visibility") == "private"
            self.answer({"url": f"{constants.ENDPOINT}/me/model"}, 409 if exists else 200)
        elif "/branch/" in self.path:
            server.branches.setdefault(branch, dict(server.files))
            self.answer({})
        elif "/preupload/" in self.path:
            plain = {"uploadMode": "regular", "shouldIgnore": False}
            self.answer({"files": [{"path": file["path"], **plain} for file in json.loads(body)["files"]]})
        elif "/commit/" not in self.path:
            self.answer({})
        elif server.refuses or branch not in server.branches:
            self.answer({}, 403)
        else:
            for line in map(json.loads, body.splitlines()):
                if line["key"] == "file":
                    server.branches[branch][line["value"]["path"]] = base64.b64decode(line["value"]["content"])
                elif line["key"] == "deletedFile":
                    del server.branches[branch][line["value"]["path"]]
            self.answer({"commitUrl": f"{constants.ENDPOINT}/me/model/commit/1", "commitOid": "1"})

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.tokens, server.refuses, server.private, server.files = set(), False, None, {}
        server.branches = {"main": server.files}
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        monkeypatch.setattr(constants, "ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", True)
        yield server
        server.shutdown()


@pytest.fixture
def stored(tmp_path, monkeypatch):
    """A finished run, and a user who has logged in."""
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    run = shutil.copytree(ROOT / "tests/released/format-1/run", tmp_path / "stored")
    (run / "README.md").unlink()
    return run


def change_json(path, change):
    settings = json.loads(path.read_bytes())
    change(settings)
    path.write_text(json.dumps(settings))


def card_of(files):
    return ModelCard(files["README.md"].decode())


PUSHING = ["training.push_to_hub=true", "training.hub_model_id=me/model", f"training.hub_token={TOKEN}"]


def assert_nowhere(text, folder):
    assert not [path for path in folder.rglob("*") if path.is_file() and text.encode() in path.read_bytes()]


def test_training_uploads_the_model_and_nothing_private(hub, checkpoint, corpus, recipe, command, tmp_path):
    test = f"data.test=[{{files: {{en: {corpus}/test.en, de: test.de}}, lines: ':2'}}]"
    command(
        "train",
        recipe,
        *fine_tuning(checkpoint("marian")),
        *PUSHING,
        test,
        "training.save_steps=2",
        "evaluation.representation_sentences=0",
    )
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
    assert "de→fr" in card.text and "Gu, Shuhao" not in card.text and '"me/model"' in card.text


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
    assert hub.private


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


@pytest.mark.parametrize(
    ("exists_as", "options", "said"),
    [(None, [], "public"), (None, ["--private"], "private"), (True, [], "private"), (False, [], "public")],
)
def test_every_push_says_who_can_see_the_repository(hub, stored, command, exists_as, options, said):
    hub.private = exists_as
    assert f"The repository is {said}." in command("push", stored, "me/model", *options).err
    assert hub.private == (said == "private") and "model.safetensors" in hub.files


def test_a_public_repository_is_refused_wherever_privacy_is_asked(hub, stored, command):
    hub.private = False
    assert "exists and is public" in command("push", stored, "model", "--private", expect=2).err
    with pytest.raises(UsageError, match="exists and is public"):
        check_access("me/model", TOKEN, private=True)
    recipe = load_recipe(stored / "recipe.yaml", ["training.hub_private_repo=true"])
    (stored / "recipe.yaml").write_text(dump_recipe(recipe))
    assert "exists and is public" in command("push", stored, "me/model", expect=2).err and not hub.files
    command("push", stored, "me/model", "--public")


def test_a_revision_and_a_licence_reach_the_hub_and_the_advice_to_retry(hub, stored, command):
    hub.refuses = True
    failed = command("push", stored, "me/model", "--revision", "exp", "--license", "mit", "--private", expect=1)
    hub.refuses = False
    command(*failed.err.partition("To try again: hf-zeroshot")[2].split())
    assert hub.private and not hub.files and card_of(hub.branches["exp"]).data.license == "mit"


def test_nothing_is_created_until_the_card_is_built(hub, stored):
    with pytest.raises(UsageError, match="Did you mean 'private'"):
        push(stored, "me/model", privat=True)
    (stored / "README.md").write_text("---\nlicense: [\n---\nMine.")
    with pytest.raises(UsageError, match="md is not valid"):
        push(stored, "me/model")
    assert hub.private is None


def test_our_stale_files_go_and_the_users_stay(hub, stored):
    stale = ["model-00001-of-00002.safetensors", "model.safetensors.index.json", "spiece.model", "results.json"]
    kept = [".gitattributes", "LICENSE", "onnx/config.json", "notes.json"]
    hub.private = True
    hub.files.update(dict.fromkeys([*stale, *kept], b"old"))
    (stored / "results.json").write_text('{"predictions": ["A script\'s private text."]}')
    push(stored, "me/model")
    assert not hub.files.keys() & set(stale) and [name for name in hub.files if hub.files[name] == b"old"] == kept


def test_no_folder_password_or_tracker_is_named(hub, stored):
    places = [
        "data.train.0.files={qaa: clients/SECRET/a.txt, qab: 'C:\\SECRET\\b.txt'}",
        "data.train.1={table: 'https://me:SECRET@example.org/c.tsv?key=SECRET#SECRET'}",
        "data.test=[{dataset: data/SECRET/test, lines: '0:1000'}]",
        "evaluation.extra_metrics.comet=m:comet",
        "model={name_or_path: ~/SECRET/start}",
        "training.project=SECRET",
        "training.hub_model_id=SECRET/other",
    ]
    (stored / "recipe.yaml").write_text(dump_recipe(load_recipe(stored / "recipe.yaml", places)))
    change_json(stored / "config.json", lambda config: config.update(part={"_name_or_path": "/home/SECRET"}))
    (stored / "zeroshot_experiment.py").write_text("SECRET")
    push(stored, "me/model")
    assert b"example.org/c.tsv" in hub.files["recipe.yaml"] and b"b.txt" in hub.files["recipe.yaml"]
    # A character and a colon are no drive.
    assert b"0:1000" in hub.files["recipe.yaml"] and b"m:comet" in hub.files["recipe.yaml"]
    assert not [name for name, content in hub.files.items() if b"SECRET" in content]


def test_the_card_has_the_bases_licence_and_claims_nothing_about_its_data(hub, stored):
    lineage = {"base_model": "maker/base", "license": "cc-by-nc-4.0"}
    change_json(stored / "config.json", lambda config: config["zeroshot"].update(lineage))
    push(stored, "me/model", tags="mine", dataset_tags=["maker/corpus"])
    card = card_of(hub.files)
    assert lineage.items() <= card.data.to_dict().items() and "may have seen pairs in any direction" in card.text
    assert {"mine", "hf-zeroshot"} <= set(card.data.tags) and card.data.datasets == ["maker/corpus"]
    push(stored, "me/model", license="mit")
    assert card_of(hub.files).data.license == "mit" and "cc-by-nc-4.0" in card_of(hub.files).text
    (stored / "README.md").write_text("My own card.")
    push(stored, "me/model")
    assert card_of(hub.files).data.license == "cc-by-nc-4.0" and card_of(hub.files).text.strip() == "My own card."


def test_the_card_names_what_ran_and_its_example_avoids_an_unusable_direction(stored):
    plain = model_card(stored, "run")
    assert "Gu, Shuhao" not in plain and "Besides" not in plain and "from qab to qac" in plain
    facts = {"methods": ["ot", "back_translation"], "unusable": [["qab", "qac"]]}
    change_json(stored / "config.json", lambda config: config["zeroshot"].update(facts))
    card = model_card(stored, "run")
    assert "used optimal transport (OT), back-translation." in card and "Gu, Shuhao" in card and "(AT)" not in card
    assert "by its own scores: qab→qac" in card and "from qac to qab" in card


def test_the_cards_call_reads_a_language_that_was_added_to_m2m100(checkpoint, tmp_path):
    model, tokenizer = load(checkpoint("m2m100"))
    family = grow(model, detect_family(model.config, tokenizer), {"cni": "de"}, "").with_directions([("cni", "fr")])
    family.metadata.write(model.config)
    save_model(model, family.tokenizer, tmp_path)
    plain, _ = re.findall(r"```python\n(.*?)```", model_card(tmp_path, str(tmp_path)), re.S)
    exec(plain.replace("**inputs", "**inputs, max_length=4"), names := {"print": str})
    (source,) = family.text_tokenizer.sentences([EXAMPLE_TEXT], "cni")
    assert names["inputs"]["input_ids"].tolist() == [family.template.encoder_input(source, "fr")]


def test_the_card_of_a_model_with_marks_shows_a_plain_call_that_uses_one(checkpoint, tmp_path):
    model, tokenizer = load(checkpoint("marian"))
    family = detect_family(model.config, tokenizer).with_directions([("de", "en"), ("en", "fr")])
    family.with_metadata(formality=("fr",)).metadata.write(model.config)
    model.generation_config.max_length = 6
    model.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    _, marked, _ = re.findall(r"```python\n(.*?)```", model_card(tmp_path, str(tmp_path)), re.S)
    exec(marked, names := {"print": str})
    (source,) = family.text_tokenizer.sentences([f"vous: {EXAMPLE_TEXT}"], "en")
    assert names["inputs"]["input_ids"].tolist() == [family.template.encoder_input(source, "fr")]


def test_a_decoder_only_model_goes_up_with_its_chat_template_and_its_prompt(hub, checkpoint, recipe, command):
    command("train", recipe, *fine_tuning(checkpoint("qwen2")), *PUSHING, "training.max_steps=1")
    assert "chat_template.jinja" in hub.files and b"{target_language}" in hub.files["config.json"]
    card = hub.files["README.md"].decode()
    assert 'AutoModelForCausalLM.from_pretrained("me/model")' in card
    assert r'user\nTranslate from German to French:\n" + text + "<|end|>\n<|turn|>assistant\n"' in card


def test_an_encoders_model_and_its_export_go_up_whole_with_its_credit(hub, checkpoint, corpus, tmp_path):
    run = shutil.copytree(checkpoint("encoder"), tmp_path / "run")
    facts = {"base_model": "maker/encoder", "license": "apache-2.0", "directions": [["de", "en"], ["en", "fr"]]}
    change_json(run / "config.json", lambda config: config["zeroshot"].update(facts))
    export_model(str(run), tmp_path / "ct2", "ctranslate2")
    for folder in (run, tmp_path / "ct2"):
        push(folder, "me/model", token=TOKEN)
        card = card_of(hub.files)
        assert "encoder, from `maker/encoder`" in card.text and "less reliably: it, nl" in card.text
        assert card.data.license == "apache-2.0" and "nl" in card.data.language
        assert {path.name for path in folder.glob("[!.]*")} | {"README.md"} == hub.files.keys()


def test_a_checkpoint_without_its_frozen_weights_is_refused_and_its_export_is_not(
    hub, checkpoint, recipe, command, tmp_path
):
    command("train", recipe, *on_encoder(checkpoint), "training.save_steps=1")
    with pytest.raises(UsageError, match="frozen weights"):
        push(tmp_path / "run/checkpoint-1", "me/model", token=TOKEN)
    export_model(str(tmp_path / "run/checkpoint-1"), tmp_path / "whole", "pipeline")
    push(tmp_path / "whole", "me/model", token=TOKEN)
    assert "model.safetensors" in hub.files and str(checkpoint("xlm-roberta")).encode() not in hub.files["config.json"]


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


def test_the_trainer_pushes_an_adapter_privately_to_a_branch_without_its_bases_path(hub, checkpoint, tmp_path):
    model, tokenizer = load(checkpoint("nllb"))
    trainer = ZeroShotTrainer(
        model=peft.get_peft_model(model, peft.LoraConfig(task_type="SEQ_2_SEQ_LM", target_modules=["q_proj"])),
        args=ZeroShotTrainingArguments(output_dir=str(tmp_path), max_steps=1, hub_model_id="me/model", use_cpu=True),
        processing_class=tokenizer,
        train_dataset=Dataset.from_list([{"translation": {"en": "a", "de": "i"}}]),
    )
    trainer.train()
    trainer.push_to_hub(token=TOKEN, private=True, revision="exp", license="mit")
    files = hub.branches["exp"]
    assert hub.private and not hub.files and "adapter_model.safetensors" in files
    assert not [name for name, content in files.items() if str(checkpoint("nllb")).encode() in content]
    card = card_of(files)
    assert (card.data.license, card.data.library_name) == ("mit", "peft") and "en→de" in card.text
    example = re.search(r"```python\n(.*?)```", card.text, re.S)[1].replace("me/model", str(tmp_path))
    exec(example.replace("path/to/the/base/model", str(checkpoint("nllb"))), names := {"print": str})
    assert names["model"].peft_config


@pytest.mark.parametrize("name", ["marian", "mbart25", "m2m100", "nllb", "t5", "encoder", "source", "target"])
def test_the_cards_examples_run(name, checkpoint, corpus, recipe, command, tmp_path):
    run = tmp_path / "run"
    if name == "encoder":
        command("train", recipe, *on_encoder(checkpoint))
    elif name not in FAMILIES:
        command("train", recipe, f"model.encoder_tag={name}", "model.config.init_std=0.5", "training.max_steps=1")
    model, tokenizer = load(checkpoint(name) if name in FAMILIES else run)
    detect_family(model.config, tokenizer).with_directions([("de", "en"), ("en", "fr")]).metadata.write(model.config)
    model.save_pretrained(run)
    tokenizer.save_pretrained(run)
    # The small tokenizers can't spell the card's own sentence.
    text, printed = lines_of(corpus / "test.de")[0], []
    for example in re.findall(r"```python\n(.*?)```", model_card(run, str(run)), re.S):
        # Too short for a random model to loop, which only `translate` would stop.
        example = re.sub(r'(\*\*inputs|tgt_lang="fr")', r"\1, max_length=8", example)
        exec(example.replace(EXAMPLE_TEXT, text), {"print": printed.append})
    # A random model also writes tags that its tokenizer does not count as special.
    without_tags = [" ".join(re.sub(r">>...<<|__[a-z]{2,3}__", "", line).split()) for line in printed]
    assert without_tags == Translator(run).translate([text], "de", "fr", max_length=8) * 2
    assert name in FAMILIES or all(without_tags)
