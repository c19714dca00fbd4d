"""`serve` as a real process on 127.0.0.1, with libretranslatepy and requests of the shape that Weblate sends."""

import asyncio
import json
import os
import re
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection
from types import SimpleNamespace
from urllib.error import HTTPError

import pytest
import requests
from libretranslatepy import LibreTranslateAPI
from starlette.testclient import TestClient

from hf_zeroshot import Translator
from hf_zeroshot.decoding.text_translator import TextTranslator, Translation
from hf_zeroshot.documents.messages import MessageTranslator
from hf_zeroshot.documents.server import (
    MAX_BODY_BYTES,
    MAX_CHARACTERS,
    MAX_TEXTS,
    MAX_WAITING_CHARACTERS,
    Access,
    Api,
    Worker,
)
from tests.scripted import ASCII, Scripted

KEY = "a-key-for-this-test"
ORIGIN = "https://editor.example"


def test_one_server_serves_its_clients_and_stops_cleanly(trained, small_demo, tmp_path):
    """All in one test, since starting the process takes longer than the rest."""
    sentences = (small_demo / "data" / "test.qab").read_text().splitlines()[:20]
    (tmp_path / "terms.csv").write_text("qab,qac\nremembered text,as approved\n")
    arguments = [
        "serve",
        trained,
        "--port",
        "0",
        "--beams",
        "1",
        "--glossary",
        tmp_path / "terms.csv",
        "--allow-origin",
        ORIGIN,
    ]
    with subprocess.Popen(
        [sys.executable, "-m", "hf_zeroshot", *arguments],
        env={**os.environ, "HF_ZEROSHOT_API_KEY": KEY},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ) as process:
        try:
            expected = Translator(trained).translate(sentences, "qab", "qac", via="auto", beams=1)
            port = next(int(found[1]) for line in process.stdout if (found := re.search(r"127.0.0.1:(\d+)", line)))
            server = SimpleNamespace(port=port, url=f"http://127.0.0.1:{port}", sentences=sentences, expected=expected)
            for check in (
                check_library,
                check_weblate,
                check_forms,
                check_refusals,
                check_origins,
                check_crowd,
                check_full_queue,
            ):
                check(server)
            in_hand = sent(server, sentences * 10)
            requests.get(f"{server.url}/health?api_key={KEY}")
            process.send_signal(signal.SIGTERM)
            assert json.load(in_hand.getresponse()) == {"translatedText": expected * 10}
            log = process.communicate(timeout=60)[0]
        finally:
            process.kill()
    assert process.returncode == 0 and log == ""


def post(server, headers=None, **fields):
    fields = {"source": "qab", "target": "qac", "api_key": KEY, **fields}
    return requests.post(f"{server.url}/translate", json=fields, headers=headers, timeout=60)


def sent(server, texts):
    """Sends a request without waiting for its answer."""
    connection = HTTPConnection("127.0.0.1", server.port, timeout=60)
    body = json.dumps({"q": texts, "source": "qab", "target": "qac", "api_key": KEY})
    connection.request("POST", "/translate", body, {"Content-Type": "application/json"})
    return connection


def check_library(server):
    client = LibreTranslateAPI(server.url, KEY)
    assert {entry["code"]: entry["targets"] for entry in client.languages()}["qab"] == ["qaa", "qab", "qac"]
    assert client.translate(server.sentences[0], "QAB", "qac") == server.expected[0]
    assert client.translate("remembered text", "qab", "qac") == "as approved"
    assert client.translate(server.sentences[0], "qab", "qaa") not in (server.sentences[0], server.expected[0])
    with pytest.raises(HTTPError, match="403"):
        LibreTranslateAPI(server.url, "wrong").translate("a", "qab", "qac")
    form = {"q": server.sentences[1], "source": "qab", "target": "qac", "api_key": KEY, "alternatives": "3"}
    answer = requests.post(f"{server.url}/translate", files={name: (None, value) for name, value in form.items()})
    assert answer.json() == {"translatedText": server.expected[1], "alternatives": []}


def check_weblate(server):
    assert post(server, q=["test"], source="en", target="de").json() == {"translatedText": ["test"]}
    assert post(server, q=server.sentences).json() == {"translatedText": server.expected}
    placeholder, blank = post(server, q=[f"[X6X] {server.sentences[0]}", ""]).json()["translatedText"]
    assert placeholder.count("[X6X]") == 1 and blank == ""
    assert post(server, q=[]).json() == {"translatedText": []}


def check_forms(server):
    """Text that needs no translation comes back as it was sent, in raw UTF-8 as from `curl -d` or percent-encoded."""
    for text in ("The café costs 5 €", "The+caf%C3%A9+costs+5+%E2%82%AC"):
        body = f"source=qab&target=qab&api_key={KEY}&q={text}".encode()
        headers = {"Content-Type": "application/x-www-form-urlencoded"}
        assert requests.post(f"{server.url}/translate", body, headers=headers).json() == {
            "translatedText": "The café costs 5 €"
        }
    assert "UTF-8" in requests.post(f"{server.url}/translate", b"q=caf\xe9", headers=headers).json()["error"]
    kept = f'<div translate="no">{" ".join(server.sentences)}</div>'
    wrapped = server.sentences[0].replace(" ", "\n  ", 1)
    assert post(server, q=kept + wrapped, format="html").json() == {"translatedText": kept + server.expected[0]}
    assert post(server, q="\n".join(server.sentences * 3)).json() == {"translatedText": "\n".join(server.expected * 3)}


def check_refusals(server):
    for fields, cause in [
        ({}, "q is missing"),
        ({"q": [1]}, "list of strings"),
        ({"q": "\ud83d"}, "half of a character"),
        ({"q": "a", "target": None}, "target is missing"),
        ({"q": "a", "target": "de"}, "does not know"),
        ({"q": "a", "source": "no such"}, "These are: qaa, qab, qac"),
        ({"q": "a", "format": "pdf"}, "text or html"),
        ({"q": ["a"] * (MAX_TEXTS + 1)}, "limit"),
        ({"q": "a" * (MAX_CHARACTERS + 1)}, "limit"),
        ({"q": "a", "padding": "a" * 3 * MAX_BODY_BYTES}, "limit"),
    ]:
        answer = post(server, **fields)
        assert answer.status_code == 400 and cause in answer.json()["error"], cause
    for body in (b"{", b"[]", b"\xff", b"[" * 100_000):
        answer = requests.post(f"{server.url}/translate", body, headers={"Content-Type": "application/json"})
        assert answer.status_code == 400 and "JSON" in answer.json()["error"]
    assert post(server, q="a", api_key="").status_code == 403
    assert "error" in requests.get(f"{server.url}/docs").json()
    with socket.create_connection(("127.0.0.1", server.port)) as cut_short:
        cut_short.sendall(b"POST /translate HTTP/1.1\r\nHost: localhost\r\nContent-Length: 99\r\n\r\nq=")


def check_origins(server):
    assert post(server, {"Origin": ORIGIN}, q="").headers["Access-Control-Allow-Origin"] == ORIGIN
    foreign = post(server, {"Origin": "https://other.example"}, q="")
    assert foreign.status_code == 403 and "Access-Control-Allow-Origin" not in foreign.headers


def check_crowd(server):
    """Each client gets its own answer, beside clients that ask for a language which the model lacks."""
    asked = [{"q": text, "source": "de" if n % 5 == 4 else "qab"} for n, text in enumerate(server.sentences)]
    with ThreadPoolExecutor(len(asked)) as clients:
        answers = list(clients.map(lambda fields: post(server, **fields).json().get("translatedText"), asked))
    assert answers == [None if n % 5 == 4 else text for n, text in enumerate(server.expected)]


def check_full_queue(server):
    """Clients that go away give their places up."""
    texts = [min(server.sentences, key=len).ljust(MAX_CHARACTERS // MAX_TEXTS)] * MAX_TEXTS
    # With some to spare, as the first may be done before the last is sent.
    waiting = [sent(server, texts) for _ in range(MAX_WAITING_CHARACTERS // MAX_CHARACTERS + 10)]
    refused = post(server, q=texts)
    assert refused.status_code == 400 and "queue is full" in refused.json()["error"]
    for connection in waiting:
        connection.close()
    assert requests.get(f"{server.url}/health").json() == {"status": "ok"}
    assert (
        post(server, q=server.sentences[0].ljust(MAX_CHARACTERS)).json()["translatedText"].strip() == server.expected[0]
    )


def test_another_address_needs_a_key_and_a_taken_port_is_named(command, monkeypatch):
    monkeypatch.delenv("HF_ZEROSHOT_API_KEY", raising=False)
    assert "needs an API key" in command("serve", "no/model", "--host", "0.0.0.0", expect=2).err
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "Choose another" in command("serve", "no/model", "--port", taken.getsockname()[1], expect=2).err


@pytest.mark.parametrize("has_gone", [False, True])
def test_a_long_text_shares_the_model_and_is_dropped_when_its_client_has_gone(has_gone):
    started, may_go_on = threading.Event(), threading.Event()

    def write(text, config):
        started.set()
        may_go_on.wait(60)
        return text

    engine, text = Scripted(write), " ".join(f"This is sentence {number} of many." for number in range(400))

    async def clients():
        worker = Worker(MessageTranslator(TextTranslator(engine)))
        long = asyncio.create_task(worker.translate([text], ["en"], "en"))
        await asyncio.to_thread(started.wait, 60)
        short = asyncio.create_task(worker.translate(["Thank you."], ["en"], "en"))
        if has_gone:
            long.cancel()
        may_go_on.set()
        assert await short == ["Thank you."] and engine.seen.index("Thank you.") < 100
        assert len(engine.seen) < 30 if has_gone else await long == [text]

    asyncio.run(clients())


def test_clients_share_a_batch_and_only_the_one_at_fault_fails():
    engine = Scripted()

    async def clients(sources):
        worker = Worker(MessageTranslator(TextTranslator(engine)))
        asked = [worker.translate([f"Client {number}."], [source], "en") for number, source in enumerate(sources)]
        return await asyncio.gather(*asked, return_exceptions=True)

    expected = [[f"Client {number}."] for number in range(16)]
    assert asyncio.run(clients(["en"] * 16)) == expected and len(engine.directions) == 1
    *answers, refusal = asyncio.run(clients(["en"] * 16 + ["ru"]))
    assert answers == expected and "does not know" in str(refusal)


def client_of(engine):
    translator = MessageTranslator(TextTranslator(engine, warns=True))
    return TestClient(Api(translator, Access("")).app(), "http://localhost")


def test_auto_names_a_language_that_the_model_lacks_and_finds_a_retained_one():
    client = client_of(Scripted(family=ASCII.with_directions([("en", "de")]).with_metadata(retained=("fr",))))
    spanish, french = "No sé dónde está la estación de tren.", "Je ne sais pas où est la gare."
    assert [entry["code"] for entry in client.get("/languages").json()] == ["de", "en", "fr"]
    assert client.post("/detect", json={"q": spanish}).json()[0]["language"] == "es"
    refused = client.post("/translate", json={"q": spanish, "source": "auto", "target": "fr"})
    assert refused.status_code == 400 and "Spanish" in refused.json()["error"]
    answer = client.post("/translate", json={"q": french, "source": "auto", "target": "en"})
    assert answer.json()["detectedLanguage"]["language"] == "fr"


def test_a_target_finds_the_variety_that_the_model_writes_and_not_the_language_that_it_only_reads():
    def translate_checked(texts, source, target, via, **options):
        return [Translation(target, frozenset()) for _ in texts]

    model = SimpleNamespace(
        languages=["en", "pt_BR"], sources=["en", "pt_BR", "pt"], translate_checked=translate_checked
    )
    client = TestClient(Api(MessageTranslator(model), Access("")).app(), "http://localhost")
    answer = client.post("/translate", json={"q": "Hello", "source": "en", "target": "pt"})
    assert answer.json() == {"translatedText": "pt_BR"}


def test_the_log_names_an_unusable_direction_and_a_failure_but_no_text(caplog):
    def fail(text, config):
        raise KeyError(text)

    client = client_of(Scripted(fail, ASCII.with_metadata(unusable=(("de", "fr"),))))
    answer = client.post("/translate", json={"q": "Geheimnis", "source": "de", "target": "fr"})
    assert answer.status_code == 500 and "Geheimnis" not in answer.text + caplog.text
    assert "de→fr unusable" in caplog.text and "failed with KeyError" in caplog.text
