"""Serves a model over LibreTranslate's API."""

import asyncio
import hmac
import ipaddress
import json
import logging
import signal
import socket
import threading
import time
from collections import deque
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, Self
from urllib.parse import parse_qsl

import uvicorn
from fastapi import Depends, FastAPI
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request

from hf_zeroshot.common.errors import RunError, UsageError
from hf_zeroshot.common.languages import full_english_name, parse_code
from hf_zeroshot.documents.messages import CHOICE, MessageTranslator, is_same
from hf_zeroshot.formats.document import Text, language_tag
from hf_zeroshot.text.identification import AUTO, Detection, each_language, main_language
from hf_zeroshot.text.language_data import plain_code
from hf_zeroshot.text.segments import joined_passages, passages
from hf_zeroshot.text.spans import unwrapped

logger = logging.getLogger(__name__)


KEY_VARIABLE = "HF_ZEROSHOT_API_KEY"


@dataclass(frozen=True)
class Access:
    """The API key, which is empty if none is needed, and the web origins whose pages may call the server."""

    key: str = field(repr=False)
    origins: Sequence[str] = ()

    def check_key(self, given: object) -> None:
        if self.key and not hmac.compare_digest(str(given).encode(errors="replace"), self.key.encode(errors="replace")):
            raise HTTPException(403, "The API key is wrong or missing. Send it as api_key.")

    def check_headers(self, headers: Mapping[str, str]) -> None:
        """Refuses what a foreign web page can make a browser on this machine send.

        Such a page names itself in Origin, or has pointed its own host name at this machine.
        """
        origin = headers.get("origin")
        if origin and origin not in self.origins and "*" not in self.origins:
            raise HTTPException(403, "Pages of this origin may not use the server. Start it with --allow-origin.")
        host = headers.get("host", "localhost").lower()
        name = host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]
        if not (self.key or name == "localhost" or is_loopback(name)):
            raise HTTPException(403, f"Without a key, the server answers only as localhost. Set {KEY_VARIABLE}.")


def is_loopback(address: str) -> bool:
    try:
        return ipaddress.ip_address(address).is_loopback
    except ValueError:
        return False


MAX_BODY_BYTES = 1_000_000
MAX_TEXTS = 1000
MAX_CHARACTERS = 50_000
_BODY_SECONDS = 30
_DISCARDING_SECONDS = 1


def refusal(message: str) -> HTTPException:
    """Makes a 400, for limits too: after a 429 or a 503, Weblate leaves a server alone for half an hour."""
    return HTTPException(400, message)


async def read_fields(request: Request) -> Mapping[str, object]:
    body = await _body(request)
    content_type = request.headers.get("content-type", "").lower()
    if "json" in content_type:
        try:
            fields = json.loads(body)
        except (ValueError, RecursionError):
            raise refusal("The body is not valid JSON.") from None
        if not isinstance(fields, dict):
            raise refusal("The body must be a JSON object, with the field q.")
        return fields

    async def replay() -> dict[str, object]:
        return {"type": "http.request", "body": body}

    try:
        if "multipart" in content_type:
            async with Request(request.scope, replay).form(max_files=0) as form:
                pairs: Sequence[tuple[str, object]] = form.multi_items()
        else:
            # Starlette would read bytes that are not percent-encoded, as `curl -d` sends them, as Latin-1.
            pairs = parse_qsl(body.decode(), keep_blank_values=True, errors="strict", max_num_fields=MAX_TEXTS)
    except ValueError:
        raise refusal("The body is not a valid form in UTF-8.") from None
    if sum(name == "q" for name, _ in pairs) > 1:
        raise refusal("A form has one q. To send several texts, send JSON with a list.")
    return dict(pairs)


async def _body(request: Request) -> bytes:
    body, chunks = bytearray(), request.stream()
    is_too_large = int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES
    try:
        async with asyncio.timeout(_BODY_SECONDS):
            while not is_too_large and (chunk := await anext(chunks, None)) is not None:
                body += chunk
                is_too_large = len(body) > MAX_BODY_BYTES
    except (TimeoutError, ClientDisconnect):
        raise refusal(f"The body did not arrive within {_BODY_SECONDS} seconds.") from None
    if is_too_large:
        # A client that is still sending would see a broken connection, and not the answer.
        with suppress(TimeoutError, ClientDisconnect):
            async with asyncio.timeout(_DISCARDING_SECONDS):
                async for _ in chunks:
                    pass
        raise refusal(f"The body is over the limit of {MAX_BODY_BYTES:,} bytes. Send less at a time.")
    return bytes(body)


def texts_in(fields: Mapping[str, object]) -> list[str]:
    """Returns `q` as a list."""
    given = fields.get("q")
    if given is None:
        raise refusal("The field q is missing. It holds the text.")
    texts: list[Any] = given if isinstance(given, list) else [given]
    if not all(isinstance(text, str) for text in texts):
        raise refusal("The field q must be a string or a list of strings.")
    if len(texts) > MAX_TEXTS or sum(map(len, texts)) > MAX_CHARACTERS:
        raise refusal(
            f"A request's limit is {MAX_TEXTS:,} texts and {MAX_CHARACTERS:,} characters. Send less at a time."
        )
    try:
        "".join(texts).encode()
    except UnicodeEncodeError:
        raise refusal("The field q holds half of a character (a lone surrogate). Remove it.") from None
    return texts


def word_in(fields: Mapping[str, object], name: str) -> str:
    """Returns a field that must hold a string."""
    word = fields.get(name)
    if not isinstance(word, str) or not word.strip():
        raise refusal(f"The field {name} is missing. It holds a code from /languages.")
    return word.strip()


class ServedLanguages:
    """Asks the model once which of its languages it reads and writes, before the worker has it to itself."""

    def __init__(self, translator: MessageTranslator) -> None:
        self._languages = list(dict.fromkeys([*translator.languages, *translator.sources]))
        self._targets = [code for code in translator.languages if translator.can_translate(code, code)]
        self.sources = translator.sources if self._targets else []
        translator.check_glossary(self.sources, self._targets)

    def listing(self) -> list[dict[str, object]]:
        """Returns the answer to `GET /languages`."""
        targets = sorted(set(map(language_tag, self._targets)))
        entries = {language_tag(code): targets if code in self.sources else [] for code in reversed(self._languages)}
        return [{"code": tag, "name": full_english_name(tag), "targets": entries[tag]} for tag in sorted(entries)]

    def resolved(self, given: str) -> str:
        """Returns the model's spelling of a client's code. One that is not listed is left for the model to judge."""
        code = parse_code(given) if len(given) < 40 else None
        own = next((language for language in self._languages if language.lower() == given.lower()), None)
        if own:
            return own
        if code is None:
            raise UsageError(f"That language is not supported. These are: {_listed(self._languages)}.")
        alike = {
            other.full: name for name in self._languages if (other := parse_code(name)) and other.plain == code.plain
        }
        return alike.get(code.full) or alike.get(code.plain) or next(iter(alike.values()), code.plain)


def _listed(languages: Sequence[str]) -> str:
    return ", ".join(sorted(set(map(language_tag, languages))))


MAX_WAITING_REQUESTS = 256
MAX_WAITING_CHARACTERS = 1_000_000
# A round takes about so long, so that a small request soon gets its turn beside a large one.
_ROUND_SECONDS = 1.0
_ROUND_PASSAGES, _PASSAGE_CHARACTERS = 256, 300
# Clients that were answered together send their next requests together, and are worth waiting for.
_GATHERING_SECONDS = 0.02


class QueueFullError(RuntimeError):
    """More is waiting than the limits allow."""


@dataclass(eq=False)
class _Request:
    """A client's passages, each with its language, and their translations so far."""

    texts: Sequence[str]
    sources: Sequence[str | None]
    target: str
    answer: Future[list[str]] = field(default_factory=Future)
    translations: list[str] = field(default_factory=list)

    def end(self, error: Exception | None = None) -> None:
        # The client may have gone at any moment.
        with suppress(InvalidStateError):
            if error:
                self.answer.set_exception(error)
            else:
                self.answer.set_result(self.translations)


class Worker:
    """Owns the model, in a thread. In each round the waiting requests take turns to give a passage to one batch.

    Use it as a context manager.
    """

    def __init__(self, translator: MessageTranslator) -> None:
        self._translator = translator
        self._waiting: deque[_Request] = deque()
        self._changed = threading.Condition()
        self._is_closed = False
        self._round_characters: float = _PASSAGE_CHARACTERS
        self._thread = threading.Thread(target=self._work, name="hf-zeroshot-worker")

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        with self._changed:
            self._is_closed = True
            self._changed.notify()
        self._thread.join()

    def passages(self, text: str, source: str | None, target: str) -> list[str]:
        """Cuts a long text, so that others can be served between its parts. One that must stay whole is not cut."""
        if len(text) <= _PASSAGE_CHARACTERS or source is None or CHOICE.search(text):
            return [text]
        is_remembered = self._translator.recall(Text(text), "", source, target, {})
        return [text] if is_remembered else passages(text, plain_code(source), _PASSAGE_CHARACTERS)

    def submit(self, texts: Sequence[str], sources: Sequence[str | None], target: str) -> Future[list[str]]:
        """Queues texts, each with its language, or None to leave it as it is. Cancelling the future drops the rest."""
        request = _Request(texts, sources, target)
        with self._changed:
            self._drop_ended()
            characters = sum(len(text) for each in (*self._waiting, request) for text in each.texts)
            if len(self._waiting) >= MAX_WAITING_REQUESTS or characters > MAX_WAITING_CHARACTERS:
                raise QueueFullError(
                    f"The queue is full: it holds {MAX_WAITING_REQUESTS} requests or {MAX_WAITING_CHARACTERS:,} "
                    "characters. Try again shortly."
                )
            self._waiting.append(request)
            self._changed.notify()
        return request.answer

    def _drop_ended(self) -> None:
        self._waiting = deque(request for request in self._waiting if not request.answer.done())

    def _work(self) -> None:
        counts: dict[_Request, int] = {}
        while counts := self._next_round(len(counts)):
            began, characters = time.monotonic(), 0
            for request, count in counts.items():
                characters += sum(map(len, request.texts[len(request.translations) :][:count]))
            for target in {request.target for request in counts}:
                self._translate({request: count for request, count in counts.items() if request.target == target})
            # Text that needed no model says nothing of its speed, so a round at most doubles.
            in_a_round = characters * _ROUND_SECONDS / max(time.monotonic() - began, 1e-3)
            self._round_characters = min(in_a_round, max(self._round_characters, 2 * characters))

    def _next_round(self, last_size: int) -> dict[_Request, int]:
        """Waits for work, and returns how many passages to take from each request. Nothing means that it is closed."""
        with self._changed:
            self._drop_ended()
            while not (self._waiting or self._is_closed):
                self._changed.wait()
            self._changed.wait_for(lambda: len(self._waiting) >= last_size, _GATHERING_SECONDS)
            counts: dict[_Request, int] = {}
            turns, characters = deque(self._waiting), 0
            for _ in range(_ROUND_PASSAGES):
                # Each request gets one turn, however slow the model is.
                if not turns or (turns[0] in counts and characters >= self._round_characters):
                    break
                request = turns.popleft()
                position = len(request.translations) + counts.get(request, 0)
                counts[request] = counts.get(request, 0) + 1
                characters += len(request.texts[position])
                if position + 1 < len(request.texts):
                    turns.append(request)
            self._waiting.rotate(-len(counts))
            return {} if self._is_closed else counts

    def _translate(self, counts: dict[_Request, int]) -> None:
        counts = {request: count for request, count in counts.items() if not request.answer.done()}
        if not counts:
            return
        places = [(each, len(each.translations) + n) for each, count in counts.items() for n in range(count)]
        texts, sources = [each.texts[n] for each, n in places], [each.sources[n] for each, n in places]
        first = next(iter(counts))
        try:
            translations = self._translator.translate_texts(texts, sources, first.target)
        except Exception as error:
            if len(counts) > 1:
                # Only the request that is at fault fails.
                for request, count in counts.items():
                    self._translate({request: count})
            elif isinstance(error, UsageError):
                first.end(error)
            else:
                # Its message could quote the text.
                logger.error(f"error: a translation failed with {type(error).__name__}.")
                first.end(RunError("The translation failed. The server's log names the kind of error."))
            return
        for (request, _), translation in zip(places, translations, strict=True):
            request.translations.append(translation.text)
            if len(request.translations) == len(request.texts):
                request.end()


# Weblate sends this when its settings are saved, and will not add a server that refuses it.
_WEBLATE_PROBE = {"q": ["test"], "source": "en", "target": "de"}


def make_app(worker: Worker, served: ServedLanguages, access: Access) -> FastAPI:
    """Builds the application. Every error is answered as `{"error": "…"}`."""

    async def check_headers(request: Request) -> None:
        access.check_headers(request.headers)

    app = FastAPI(openapi_url=None, dependencies=[Depends(check_headers)])
    app.add_middleware(CORSMiddleware, allow_origins=access.origins, allow_methods=["GET", "POST"], allow_headers=["*"])
    for kind in (HTTPException, UsageError, QueueFullError, RunError):
        app.add_exception_handler(kind, _error_response)
    listing = served.listing()

    @app.get("/health")
    async def health() -> JSONResponse:
        return JSONResponse({"status": "ok"})

    @app.get("/languages")
    async def languages() -> JSONResponse:
        return JSONResponse(listing)

    @app.post("/detect")
    async def detect(request: Request) -> JSONResponse:
        fields = await read_fields(request)
        access.check_key(fields.get("api_key", ""))
        return JSONResponse([_shown(await asyncio.to_thread(main_language, texts_in(fields), served.sources))])

    @app.post("/translate")
    async def translate(request: Request) -> JSONResponse:
        fields = await read_fields(request)
        access.check_key(fields.get("api_key", ""))
        try:
            return JSONResponse(await _answer(request, fields, worker, served))
        except UsageError:
            if all(fields.get(name) == value for name, value in _WEBLATE_PROBE.items()):
                return JSONResponse({"translatedText": fields["q"]})
            raise

    return app


async def _answer(
    request: Request, fields: Mapping[str, object], worker: Worker, served: ServedLanguages
) -> dict[str, object]:
    texts, source, target = texts_in(fields), word_in(fields, "source"), served.resolved(word_in(fields, "target"))
    if fields.get("format") not in (None, "", "text", "html"):
        raise refusal("The field format must be text or html.")
    alternatives = str(fields.get("alternatives") or 0)
    if not alternatives.isdecimal():
        raise refusal("The field alternatives must be a whole number.")
    answer: dict[str, Sequence[object]] = {}
    if source.lower() == AUTO:
        detected = await asyncio.to_thread(each_language, texts, served.sources)
        answer["detectedLanguage"] = list(map(_shown, detected))
        languages = [guess.language for guess in detected]
        if foreign := next((language for language in languages if language not in served.sources), None):
            raise refusal(
                f"The text seems to be in {full_english_name(foreign)}, which is not among this model's languages. "
                "If that is wrong, name its language as source."
            )
    else:
        languages = [served.resolved(source)] * len(texts)
    sources = [None if is_same(language, target) else language for language in languages]
    is_html = fields.get("format") == "html"
    cut = [
        worker.passages(unwrapped(text, is_html=is_html) if language else text, language, target)
        for text, language in zip(texts, sources, strict=True)
    ]
    translated = iter(await _unless_gone(request, worker, cut, sources, target) if texts else ())
    answer["translatedText"] = [joined_passages(list(islice(translated, len(parts)))) for parts in cut]
    if alternatives.strip("0"):
        answer["alternatives"] = [[] for _ in texts]
    return {name: values if isinstance(fields["q"], list) else values[0] for name, values in answer.items()}


async def _unless_gone(
    request: Request, worker: Worker, cut: list[list[str]], sources: list[str | None], target: str
) -> list[str]:
    """Waits for the translation of each text's passages, and takes them out of the queue if the client goes away."""
    languages = [language for parts, language in zip(cut, sources, strict=True) for _ in parts]
    translations = asyncio.wrap_future(worker.submit([part for parts in cut for part in parts], languages, target))
    # The body has been read, so the next message says that the connection has closed.
    gone: asyncio.Future[Any] = asyncio.ensure_future(request.receive())
    try:
        await asyncio.wait([translations, gone], return_when=asyncio.FIRST_COMPLETED)
        if not translations.done():
            raise refusal("The connection was closed.")
        return translations.result()
    finally:
        gone.cancel()
        translations.cancel()


def _shown(detection: Detection) -> dict[str, object]:
    return {"confidence": round(100 * detection.probability, 1), "language": language_tag(detection.language)}


async def _error_response(request: Request, error: Exception) -> JSONResponse:
    if isinstance(error, HTTPException):
        return JSONResponse({"error": error.detail}, error.status_code, error.headers)
    return JSONResponse({"error": str(error)}, 500 if isinstance(error, RunError) else 400)


def bound_socket(host: str, port: int, access: Access) -> socket.socket:
    """Takes the port. Call it before the model is loaded, so that a mistake shows at once."""
    try:
        # Clients of `localhost` try IPv4 too, while those of 127.0.0.1 try nothing else.
        family, *_, address = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM), key=lambda found: found[0])
        if not (access.key or is_loopback(str(address[0]))):
            raise UsageError(
                f"Other machines could reach the server on {host}, so it needs an API key. Set {KEY_VARIABLE} to a "
                "long random text, or leave --host out."
            )
        listener = socket.create_server(address, family=family)
    except (OSError, UnicodeError) as error:
        raise UsageError(f"Can't listen on {host}, port {port}: {error}. Choose another --host or --port.") from None
    # Otherwise the body of each answer waits for the client to acknowledge its header.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def run_server(translator: MessageTranslator, listener: socket.socket, access: Access) -> None:
    """Serves until SIGTERM or Ctrl-C, and then answers the requests that it has accepted."""
    served = ServedLanguages(translator)
    if not served.sources:
        logger.warning("This model does not say which languages it has learnt, so /languages is empty.")
    with Worker(translator) as worker:
        # An access log would hold whatever a client puts in an address, a key included.
        config = uvicorn.Config(make_app(worker, served, access), log_config=None, access_log=False, lifespan="off")
        server = uvicorn.Server(config)
        # uvicorn sends the signal again when it has finished, which would otherwise kill the process.
        previous = signal.signal(signal.SIGTERM, server.handle_exit)
        host, port = listener.getsockname()[:2]
        logger.info(f"Serving on http://{f'[{host}]' if ':' in host else host}:{port}. Ctrl-C stops it.")
        try:
            server.run([listener])
        finally:
            signal.signal(signal.SIGTERM, previous)
