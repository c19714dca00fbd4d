"""Serves a model over LibreTranslate's API."""

import asyncio
import heapq
import hmac
import ipaddress
import json
import logging
import signal
import socket
import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice
from typing import Any
from urllib.parse import parse_qsl

import uvicorn
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse

from hf_zeroshot.common.changes import handling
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
MAX_BODY_BYTES = 1_000_000
MAX_TEXTS = 1000
MAX_CHARACTERS = 50_000
MAX_WAITING_REQUESTS = 256
MAX_WAITING_CHARACTERS = 1_000_000
_BODY_SECONDS = 30
_DISCARDING_SECONDS = 1
# A round takes about so long, so that a small request soon gets its turn beside a large one.
_ROUND_SECONDS = 1.0
_ROUND_PASSAGES, _PASSAGE_CHARACTERS = 256, 300
_GATHERING_SECONDS = 0.02
# Weblate sends this when its settings are saved, and will not add a server that refuses it.
_WEBLATE_PROBE = {"q": ["test"], "source": "en", "target": "de"}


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


async def _fields(request: Request) -> Mapping[str, object]:
    body = await _body(request)
    content_type = request.headers.get("content-type", "").lower()
    if "json" in content_type:
        try:
            fields = json.loads(body)
        except (ValueError, RecursionError):
            raise UsageError("The body is not valid JSON.") from None
        if not isinstance(fields, dict):
            raise UsageError("The body must be a JSON object, with the field q.")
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
        raise UsageError("The body is not a valid form in UTF-8.") from None
    if sum(name == "q" for name, _ in pairs) > 1:
        raise UsageError("A form has one q. To send several texts, send JSON with a list.")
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
        raise UsageError(f"The body did not arrive within {_BODY_SECONDS} seconds.") from None
    if is_too_large:
        # A client that is still sending would see a broken connection, and not the answer.
        with suppress(TimeoutError, ClientDisconnect):
            async with asyncio.timeout(_DISCARDING_SECONDS):
                async for _ in chunks:
                    pass
        raise UsageError(f"The body is over the limit of {MAX_BODY_BYTES:,} bytes. Send less at a time.")
    return bytes(body)


def _texts_in(fields: Mapping[str, object]) -> list[str]:
    """Returns `q` as a list."""
    given = fields.get("q")
    if given is None:
        raise UsageError("The field q is missing. It holds the text.")
    texts: list[Any] = given if isinstance(given, list) else [given]
    if not all(isinstance(text, str) for text in texts):
        raise UsageError("The field q must be a string or a list of strings.")
    if len(texts) > MAX_TEXTS or sum(map(len, texts)) > MAX_CHARACTERS:
        raise UsageError(f"A request's limit is {MAX_TEXTS:,} texts and {MAX_CHARACTERS:,} characters. Send less.")
    try:
        "".join(texts).encode()
    except UnicodeEncodeError:
        raise UsageError("The field q holds half of a character (a lone surrogate). Remove it.") from None
    return texts


@dataclass(order=True)
class _Passage:
    """A part of a client's text. Those of one request have successive turns, and the earliest turn is served first."""

    turn: int
    text: str = field(compare=False)
    source: str | None = field(compare=False)
    target: str = field(compare=False)
    translation: asyncio.Future[str] = field(compare=False, default_factory=asyncio.Future)


class Worker:
    """Shares the model among requests. In each round they take turns to give a passage to one batch."""

    def __init__(self, translator: MessageTranslator) -> None:
        self._translator = translator
        self._thread = ThreadPoolExecutor(max_workers=1)
        self._task: asyncio.Task[None] | None = None
        self._queue: list[_Passage] = []  # a heap
        self._request_sizes: list[int] = []
        self._turn = self._last_clients = 0
        self._round_characters: float = _PASSAGE_CHARACTERS

    async def translate(self, texts: Sequence[str], sources: Sequence[str | None], target: str) -> list[str]:
        """Translates each text from its language, or leaves it if that is None. Cancelling drops what is not done."""
        size = sum(map(len, texts))
        if len(self._request_sizes) >= MAX_WAITING_REQUESTS or sum(self._request_sizes) + size > MAX_WAITING_CHARACTERS:
            raise UsageError(
                f"The queue is full: it holds {MAX_WAITING_REQUESTS} requests or {MAX_WAITING_CHARACTERS:,} "
                "characters. Try again shortly."
            )
        cut = [self._cut(text, source, target) for text, source in zip(texts, sources, strict=True)]
        own: list[_Passage] = []
        for parts, source in zip(cut, sources, strict=True):
            for part in parts:
                own.append(_Passage(self._turn + 1 + len(own), part, source, target))
                heapq.heappush(self._queue, own[-1])
        if self._task is None or self._task.done():
            self._task = asyncio.create_task(self._work())
        self._request_sizes.append(size)
        try:
            translated = iter(await asyncio.gather(*(passage.translation for passage in own)))
        finally:
            self._request_sizes.remove(size)
            for passage in own:
                passage.translation.cancel()
        return [joined_passages(list(islice(translated, len(parts)))) for parts in cut]

    def _cut(self, text: str, source: str | None, target: str) -> list[str]:
        """Cuts a long text, so that others can be served between its parts. One that must stay whole is not cut."""
        if source is None or CHOICE.search(text) or self._translator.recall(Text(text), "", source, target, {}):
            return [text]
        return passages(text, plain_code(source), _PASSAGE_CHARACTERS)

    async def _work(self) -> None:
        while self._queue:
            # Clients that were answered together send their next requests together, and are worth waiting for.
            deadline = time.monotonic() + _GATHERING_SECONDS
            while len(self._queue) < self._last_clients and time.monotonic() < deadline:
                await asyncio.sleep(_GATHERING_SECONDS / 10)
            batch, began = list(islice(self._next_round(), _ROUND_PASSAGES)), time.monotonic()
            for target in {passage.target for passage in batch}:
                await self._serve([passage for passage in batch if passage.target == target])
            characters = sum(len(passage.text) for passage in batch)
            # Text that needed no model says nothing of its speed, so a round at most doubles.
            in_a_round = characters * _ROUND_SECONDS / max(time.monotonic() - began, 1e-3)
            self._round_characters = min(in_a_round, max(self._round_characters, 2 * characters))
            self._last_clients = len(self._request_sizes)

    def _next_round(self) -> Iterator[_Passage]:
        """Takes a round's passages from the queue. All of the earliest turn are among them, however slow the model."""
        first_turn, characters = self._queue[0].turn, 0
        while self._queue and (self._queue[0].turn == first_turn or characters <= self._round_characters):
            if not (passage := heapq.heappop(self._queue)).translation.done():
                self._turn, characters = passage.turn, characters + len(passage.text)
                yield passage

    async def _serve(self, batch: Sequence[_Passage]) -> None:
        """Translates passages into their one target. After an error it tries each half, so that others go on."""
        texts, sources = [passage.text for passage in batch], [passage.source for passage in batch]
        try:
            job = self._thread.submit(self._translator.translate_texts, texts, sources, batch[0].target)
            for passage, translation in zip(batch, await asyncio.wrap_future(job), strict=True):
                if not passage.translation.done():
                    passage.translation.set_result(translation.text)
        except Exception as error:
            if len(batch) == 1 and not batch[0].translation.done():
                batch[0].translation.set_exception(error)
            for half in (batch[::2], batch[1::2]):
                if waiting := [passage for passage in half if not passage.translation.done()]:
                    await self._serve(waiting)


class Api:
    """Answers LibreTranslate's routes. It asks the model for its languages once, before the worker needs it."""

    def __init__(self, translator: MessageTranslator, access: Access) -> None:
        self._access, self._worker = access, Worker(translator)
        self._languages = list(dict.fromkeys([*translator.languages, *translator.sources]))
        self._targets = [code for code in translator.languages if translator.can_translate(code, code)]
        self._sources = translator.sources if self._targets else []
        translator.check_glossary(self._sources, self._targets)
        if not self._sources:
            logger.warning("This model does not say which languages it has learnt, so /languages is empty.")

    def app(self) -> Starlette:
        app = Starlette(exception_handlers=dict.fromkeys([HTTPException, UsageError, RunError], _error_response))
        origins = self._access.origins
        app.add_middleware(CORSMiddleware, allow_origins=origins, allow_methods=["GET", "POST"], allow_headers=["*"])
        app.add_route("/health", self.health)
        app.add_route("/languages", self.languages)
        app.add_route("/detect", self.detect, ["POST"])
        app.add_route("/translate", self.translate, ["POST"])
        return app

    async def health(self, request: Request) -> JSONResponse:
        self._access.check_headers(request.headers)
        return JSONResponse({"status": "ok"})

    async def languages(self, request: Request) -> JSONResponse:
        self._access.check_headers(request.headers)
        sources, targets = _tags(self._sources), _tags(self._targets)
        listed = {tag: targets if tag in sources else [] for tag in _tags(self._languages)}
        return JSONResponse([{"code": tag, "name": full_english_name(tag), "targets": listed[tag]} for tag in listed])

    async def detect(self, request: Request) -> JSONResponse:
        texts = _texts_in(await self._admitted(request))
        return JSONResponse([_shown(await asyncio.to_thread(main_language, texts, self._sources))])

    async def translate(self, request: Request) -> JSONResponse:
        """Answers a request, and takes the rest of it out of the queue if its client goes away."""
        fields = await self._admitted(request)
        answer = asyncio.create_task(self._answer(fields))
        # The body has been read, so the next message says that the connection has closed.
        gone = asyncio.ensure_future(request.receive())
        gone.add_done_callback(lambda _: answer.cancel())
        try:
            return JSONResponse(await answer)
        except asyncio.CancelledError:
            raise UsageError("The connection was closed.") from None
        except UsageError:
            if all(fields.get(name) == value for name, value in _WEBLATE_PROBE.items()):
                return JSONResponse({"translatedText": fields["q"]})
            raise
        except Exception as error:
            # Its message could quote the text.
            logger.error(f"error: a translation failed with {type(error).__name__}.")
            raise RunError("The translation failed. The server's log names the kind of error.") from None
        finally:
            gone.cancel()

    async def _admitted(self, request: Request) -> Mapping[str, object]:
        self._access.check_headers(request.headers)
        fields = await _fields(request)
        self._access.check_key(fields.get("api_key", ""))
        return fields

    async def _answer(self, fields: Mapping[str, object]) -> dict[str, object]:
        texts, source, target = _texts_in(fields), self._language(fields, "source"), self._language(fields, "target")
        if fields.get("format") not in (None, "", "text", "html"):
            raise UsageError("The field format must be text or html.")
        has_alternatives = fields.get("alternatives") not in (None, "", 0, "0")
        answer: dict[str, Sequence[object]] = {"alternatives": [[] for _ in texts]} if has_alternatives else {}
        languages = [source] * len(texts)
        if source == AUTO:
            detected = await asyncio.to_thread(each_language, texts, self._sources)
            answer["detectedLanguage"], languages = list(map(_shown, detected)), [each.language for each in detected]
            if foreign := next((language for language in languages if language not in self._sources), None):
                raise UsageError(
                    f"The text seems to be in {full_english_name(foreign)}, which is not among this model's languages. "
                    "If that is wrong, name its language as source."
                )
        sources = [None if is_same(language, target) else language for language in languages]
        is_html = fields.get("format") == "html"
        texts = [unwrapped(text, is_html=is_html) if code else text for text, code in zip(texts, sources, strict=True)]
        answer["translatedText"] = await self._worker.translate(texts, sources, target)
        return {name: values if isinstance(fields["q"], list) else values[0] for name, values in answer.items()}

    def _language(self, fields: Mapping[str, object], name: str) -> str:
        """Returns the model's spelling of a client's code. One that is not listed is left for the model to judge."""
        given = fields.get(name)
        if not (isinstance(given, str) and given.strip()):
            raise UsageError(f"The field {name} is missing. It holds a code from /languages.")
        offered = [*self._languages, AUTO] if name == "source" else self._targets
        if own := next((language for language in offered if language.lower() == given.strip().lower()), None):
            return own
        if len(given) > 40 or (code := parse_code(given)) is None:
            raise UsageError(f"That language is not supported. These are: {', '.join(_tags(self._languages))}.")
        alike = {other.full: own for own in offered if (other := parse_code(own)) and other.plain == code.plain}
        return alike.get(code.full) or alike.get(code.plain) or next(iter(alike.values()), code.plain)


def _tags(languages: Sequence[str]) -> list[str]:
    return sorted(set(map(language_tag, languages)))


def _shown(detection: Detection) -> dict[str, object]:
    return {"confidence": round(100 * detection.probability, 1), "language": language_tag(detection.language)}


async def _error_response(request: Request, error: Exception) -> JSONResponse:
    """Gives 400 for a limit too: after a 429 or a 503, Weblate leaves a server alone for half an hour."""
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
    # An access log would hold whatever a client puts in an address, a key included.
    config = uvicorn.Config(Api(translator, access).app(), log_config=None, access_log=False, lifespan="off")
    server = uvicorn.Server(config)
    host, port = listener.getsockname()[:2]
    # uvicorn sends the signal again when it has finished, which would otherwise kill the process.
    with handling(signal.SIGTERM, lambda number, _: server.handle_exit(number, None)):
        logger.info(f"Serving on http://{f'[{host}]' if ':' in host else host}:{port}. Ctrl-C stops it.")
        server.run([listener])
