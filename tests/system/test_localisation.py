"""The walk-through in docs/translating.md, with a tiny checkpoint and made-up text."""

import os
import re
import shlex
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import polib
import requests
from libretranslatepy import LibreTranslateAPI

from tests.recipes import ROOT, lines_of

SHRUNK = ["training.max_steps=2", "decoding.beams=1", "evaluation.max_sentences=2"]
GERMAN = "Bitte schließen Sie die Tür, wenn Sie das Haus verlassen."


def write_catalogue(name, language, pairs):
    catalogue = polib.POFile()
    catalogue.metadata = {"Language": language, "Content-Type": "text/plain; charset=UTF-8"}
    catalogue.extend(polib.POEntry(msgid=msgid, msgstr=msgstr) for msgid, msgstr in pairs)
    catalogue.save(name)


def ask_and_stop(url, approved):
    """Plays the clients of a server that runs in this process's main thread."""
    for _ in range(600):
        with suppress(requests.ConnectionError):
            requests.get(f"{url}/health", timeout=60)
            break
        time.sleep(0.1)
    else:
        raise TimeoutError("The server did not start.")
    try:
        client = LibreTranslateAPI(url)
        assert client.languages()[0] == {"code": "de", "name": "German", "targets": ["de", "en", "fr"]}
        assert client.translate(approved.msgid, "en", "fr") == approved.msgstr
        (detected,) = client.detect(GERMAN)
        assert detected["language"] == "de" and 50 < detected["confidence"] <= 100
        answer = requests.post(f"{url}/translate", json={"q": [GERMAN], "source": "auto", "target": "de"}).json()
        assert answer == {"translatedText": [GERMAN], "detectedLanguage": [detected]}
        assert requests.get(f"{url}/languages", headers={"Host": "other.example"}).status_code == 403
    finally:
        os.kill(os.getpid(), signal.SIGTERM)


def test_catalogues_become_a_model_a_filled_catalogue_and_a_server(corpus, checkpoint, command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("HF_ZEROSHOT_API_KEY", raising=False)
    Path("po").mkdir()
    german, french = (
        list(dict(zip(*(lines_of(corpus / f"train.en-{x}.{side}") for side in ("en", x)), strict=True)).items())[:40]
        for x in ("de", "fr")
    )
    missing = [msgid for msgid, _ in german[:2]]
    write_catalogue("po/app.pot", "", [(msgid, "") for msgid in missing])
    write_catalogue("po/de.po", "de", german)
    write_catalogue("po/fr.po", "fr", [(missing[0], ""), *french])
    page = (ROOT / "docs" / "translating.md").read_text(encoding="utf-8").partition("## From catalogues")[2]
    init, train, translate, serve = (shlex.split(line) for line in re.findall(r"^hf-zeroshot (.*)", page, re.M))

    command(*init, "--model", checkpoint("nllb"))
    command(*train, *SHRUNK)
    command(*translate)
    catalogue = polib.pofile("po/fr.po")
    assert [(entry.msgid, entry.msgstr) for entry in catalogue.translated_entries()] == french
    assert [entry.msgid for entry in catalogue.fuzzy_entries() if entry.msgstr] == missing

    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with ThreadPoolExecutor(1) as clients:
        asked = clients.submit(ask_and_stop, f"http://127.0.0.1:{port}", catalogue.translated_entries()[0])
        command(*serve, "--port", port)
    asked.result()
